//! A queue of bytes that stays in one piece.
#![allow(unsafe_code)]

use std::alloc::Layout;
use std::slice;

use cambric_hal::{Block, Error, Pages, View, ViewMut};

use crate::memory::System;

/// It starts again from its first byte whenever it is empty, so a connection that carries only
/// small messages touches one page.
#[derive(Debug)]
pub(super) struct Buffer {
    block: Block,
    start: usize,
    end: usize,
}

impl Buffer {
    pub(super) fn new(capacity: usize) -> Result<Self, Error> {
        let layout = Layout::from_size_align(capacity, 64).expect("a buffer is at most a few MiB");
        Ok(Self { block: Block::new(&System, layout, Pages::Base)?, start: 0, end: 0 })
    }

    #[inline]
    fn all(&mut self) -> &mut [u8] {
        // SAFETY: `System` maps zeroed pages, and the block is borrowed uniquely.
        unsafe { slice::from_raw_parts_mut(self.block.start().as_ptr(), self.block.size()) }
    }

    /// The bytes that are queued.
    #[inline]
    pub(super) fn bytes(&self) -> &[u8] {
        // SAFETY: as in `all`, and `start <= end <= size`.
        unsafe { slice::from_raw_parts(self.block.start().as_ptr().add(self.start), self.len()) }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.end - self.start
    }

    /// Removes bytes from the front.
    #[inline]
    pub(super) fn consume(&mut self, count: usize) {
        assert!(count <= self.len());
        self.start += count;
        if self.start == self.end {
            (self.start, self.end) = (0, 0);
        }
    }

    /// The room after the queued bytes, unless it cannot be made `needed` bytes long.
    #[inline]
    pub(super) fn room(&mut self, needed: usize) -> Option<&mut [u8]> {
        if self.block.size() - self.end < needed {
            self.make_room(needed)?;
        }
        let end = self.end;
        Some(&mut self.all()[end..])
    }

    #[cold]
    fn make_room(&mut self, needed: usize) -> Option<()> {
        let (queued, len) = (self.start..self.end, self.len());
        (len + needed <= self.block.size()).then(|| {
            self.all().copy_within(queued, 0);
            (self.start, self.end) = (0, len);
        })
    }

    /// Queues bytes that were written into the room.
    #[inline]
    pub(super) fn commit(&mut self, count: usize) {
        assert!(count <= self.block.size() - self.end);
        self.end += count;
    }

    /// Queues bytes, for which there is room.
    #[inline]
    pub(super) fn push(&mut self, bytes: View<'_>) {
        let room = self.room(bytes.len()).expect("the caller made sure of the room");
        let count = ViewMut::from(room).copy_from(bytes);
        self.commit(count);
    }
}
