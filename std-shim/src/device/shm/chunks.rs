//! Who holds which chunk of the sender's pool.

use cambric_core::storage::record_ring::{Position, Writer};
use cambric_core::storage::{Queue, QueueLink, Queued};

use super::layout::CHUNKS;

/// The most chunks that one peer holds.
const SHARE: u32 = 32;

#[derive(Clone, Copy, Debug, Default)]
struct Chunk {
    link: QueueLink,
    /// The slot that took it last.
    holder: u32,
    /// The position of the record that points to it.
    record: Position,
}

impl Queued for Chunk {
    #[inline]
    fn queue_link(&mut self) -> &mut QueueLink {
        &mut self.link
    }
}

/// The chunks that one peer has yet to read, oldest first.
#[derive(Debug, Default)]
pub(super) struct Held {
    chunks: Queue,
    count: u32,
}

impl Held {
    pub(super) fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub(super) fn has_its_share(&self) -> bool {
        self.count == SHARE
    }
}

#[derive(Debug)]
pub(super) struct Chunks {
    all: [Chunk; CHUNKS as usize],
    /// The one freed last comes first, so that a quiet endpoint touches few.
    free: Vec<u32>,
}

impl Chunks {
    pub(super) fn new() -> Self {
        Self { all: [Chunk::default(); CHUNKS as usize], free: (0..CHUNKS).rev().collect() }
    }

    pub(super) fn is_exhausted(&self) -> bool {
        self.free.is_empty()
    }

    /// The slot that may be holding a chunk.
    pub(super) fn holder(&self, chunk: u32) -> u32 {
        self.all[chunk as usize].holder
    }

    /// Takes a chunk for the record that `slot` writes at this position.
    #[inline]
    pub(super) fn take(&mut self, slot: u32, record: Position, held: &mut Held) -> Option<u32> {
        if held.has_its_share() {
            return None;
        }
        let index = self.free.pop()?;
        self.all[index as usize] = Chunk { holder: slot, record, ..Chunk::default() };
        held.chunks.push_back(&mut self.all[..], index);
        held.count += 1;
        Some(index)
    }

    /// Frees the chunks whose records the peer has read.
    pub(super) fn reclaim(&mut self, held: &mut Held, writer: &Writer) {
        let ahead = |position: Position| position.wrapping_sub(writer.read_up_to());
        self.free_while(held, |record| ahead(record) >= ahead(writer.position()));
    }

    /// Frees the chunks of a peer that has gone.
    pub(super) fn release(&mut self, held: &mut Held) {
        self.free_while(held, |_| true);
    }

    fn free_while(&mut self, held: &mut Held, is_read: impl Fn(Position) -> bool) {
        while let Some(index) =
            held.chunks.front().filter(|&i| is_read(self.all[i as usize].record))
        {
            held.chunks.pop_front(&mut self.all[..]);
            held.count -= 1;
            self.free.push(index);
        }
    }
}
