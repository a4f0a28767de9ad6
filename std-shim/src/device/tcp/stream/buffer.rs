//! A queue of bytes that stays in one piece.

use cambric_hal::{Error, View, ViewMut};

use crate::memory::Zeroed;

/// It starts again from its first byte whenever it is empty, so a connection that carries only
/// small messages touches one page.
#[derive(Debug)]
pub(super) struct Buffer {
    all: Zeroed,
    start: usize,
    end: usize,
}

impl Buffer {
    pub(super) fn new(capacity: usize) -> Result<Self, Error> {
        Ok(Self { all: Zeroed::new(capacity)?, start: 0, end: 0 })
    }

    /// The bytes that are queued.
    #[inline]
    pub(super) fn bytes(&self) -> &[u8] {
        &self.all[self.start..self.end]
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.end - self.start
    }

    #[inline]
    pub(super) fn capacity(&self) -> usize {
        self.all.len()
    }

    /// Moves the queued bytes to a buffer of this capacity, if there is memory for one.
    #[cold]
    pub(super) fn resize(&mut self, capacity: usize) {
        if let Ok(mut other) = Self::new(capacity) {
            other.push(self.bytes().into());
            *self = other;
        }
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
        if self.all.len() - self.end < needed {
            self.make_room(needed)?;
        }
        Some(&mut self.all[self.end..])
    }

    #[cold]
    fn make_room(&mut self, needed: usize) -> Option<()> {
        let (queued, len) = (self.start..self.end, self.len());
        (len + needed <= self.all.len()).then(|| {
            self.all.copy_within(queued, 0);
            (self.start, self.end) = (0, len);
        })
    }

    /// Queues bytes that were written into the room.
    #[inline]
    pub(super) fn commit(&mut self, count: usize) {
        assert!(count <= self.all.len() - self.end);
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
