//! The buffer at the end of an outbox, which packets are written to and sent from without a search.
#![allow(unsafe_code)]

use core::ptr::NonNull;

use cambric_hal::{View, ViewMut};

use super::sequence::Seq;

/// The end of a stream, and the buffer that has room after it, if there is one.
pub(super) struct Tail {
    buffer: NonNull<u8>,
    /// The place in the stream of the buffer's first byte.
    start: Seq,
    used: u32,
    size: u32,
}

// SAFETY: nothing else touches the buffer while the tail has it.
unsafe impl Send for Tail {}

impl Default for Tail {
    fn default() -> Self {
        Self::closed(Seq::default())
    }
}

impl Tail {
    /// One without a buffer.
    pub(super) fn closed(end: Seq) -> Self {
        Self { buffer: NonNull::dangling(), start: end, used: 0, size: 0 }
    }

    /// # Safety
    /// `buffer` stays in place, and is used only through the tail, for as long as that is used.
    pub(super) unsafe fn open(end: Seq, buffer: &mut [u8]) -> Self {
        Self {
            size: buffer.len() as u32,
            buffer: NonNull::from(buffer).cast(),
            start: end,
            used: 0,
        }
    }

    #[inline]
    pub(super) fn end(&self) -> Seq {
        self.start + self.used
    }

    /// How many bytes its buffer holds, if it has one.
    #[inline]
    pub(super) fn used(&self) -> Option<u32> {
        (self.size != 0).then_some(self.used)
    }

    /// Lengthens the stream by `len` bytes if they fit, and returns them to be written.
    #[inline]
    pub(super) fn extend(&mut self, len: usize) -> Option<ViewMut<'_>> {
        let at = self.used as usize;
        self.used = at.checked_add(len).filter(|&used| used <= self.size as usize)? as u32;
        // SAFETY: the range lies within the buffer.
        Some(unsafe { ViewMut::from_raw(self.buffer.add(at), len) })
    }

    /// The stream from `offset` to its end, if that is all in the buffer.
    #[inline]
    pub(super) fn from(&self, offset: Seq) -> Option<View<'_>> {
        let at = Some(offset - self.start).filter(|&at| at < self.used)?;
        // SAFETY: the range lies within the buffer.
        Some(unsafe { View::from_raw(self.buffer.add(at as usize), (self.used - at) as usize) })
    }
}
