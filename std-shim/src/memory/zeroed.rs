//! Bytes that cost nothing until they are written.
#![allow(unsafe_code)]

use std::alloc::Layout;
use std::ops::{Deref, DerefMut};
use std::slice;

use cambric_hal::{Block, Error, Pages};

use super::System;

/// Like a zeroed `Box<[u8]>`, which the allocator may clear by hand and so commit whole.
#[derive(Debug)]
pub(crate) struct Zeroed(Block);

impl Zeroed {
    pub(crate) fn new(len: usize) -> Result<Self, Error> {
        let layout = Layout::array::<u8>(len).or(Err(Error::NoMemory { needed: len }))?;
        Block::new(&System, layout, Pages::Base).map(Self)
    }
}

impl Deref for Zeroed {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: `System` maps zeroed pages, and only this owns them.
        unsafe { slice::from_raw_parts(self.0.start().as_ptr(), self.0.size()) }
    }
}

impl DerefMut for Zeroed {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and it is borrowed uniquely.
        unsafe { slice::from_raw_parts_mut(self.0.start().as_ptr(), self.0.size()) }
    }
}

impl AsMut<[u8]> for Zeroed {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}
