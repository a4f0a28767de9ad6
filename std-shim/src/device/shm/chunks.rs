//! Who holds which chunk of the sender's pool.

use std::collections::VecDeque;
use std::ops::Range;

use cambric_core::storage::record_ring::Position;
use cambric_core::storage::{Queue, QueueLink, Queued};

use super::layout::{CHUNK, CHUNKS, NARROW_CHUNKS};

/// The most chunks that one peer holds.
const SHARE: u32 = 32;

/// When a freed chunk is taken again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reuse {
    /// A peer goes round only its share, which leaves a small cache to the buffers.
    Soon,
    /// It goes round the pool: a line that has left the reader's cache is quicker to write again.
    Late,
}

#[derive(Clone, Copy, Debug, Default)]
struct Chunk {
    link: QueueLink,
    /// The slot that took it last.
    holder: u32,
    /// The position of the last record that points into it.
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
    /// The unused front of the newest chunk, as offsets in the pool.
    room: Range<usize>,
}

impl Held {
    pub(super) fn is_empty(&self) -> bool {
        self.count == 0
    }
}

#[derive(Debug)]
pub(super) struct Chunks {
    all: [Chunk; CHUNKS as usize],
    /// In the order in which they were freed.
    free: VecDeque<u32>,
    /// Chunks from this one on are put out of use as they are freed.
    end: u32,
    /// How many of those are still held.
    stragglers: u32,
}

impl Chunks {
    pub(super) fn new() -> Self {
        Self {
            all: [Chunk::default(); CHUNKS as usize],
            free: (0..CHUNKS).collect(),
            end: CHUNKS,
            stragglers: 0,
        }
    }

    /// Stops using all but the first [`NARROW_CHUNKS`]. True once the last of the rest is free.
    pub(super) fn narrow(&mut self) -> bool {
        if self.end == CHUNKS {
            let before = self.free.len();
            self.free.retain(|&index| index < NARROW_CHUNKS);
            self.end = NARROW_CHUNKS;
            self.stragglers = CHUNKS - NARROW_CHUNKS - (before - self.free.len()) as u32;
        }
        self.stragglers == 0
    }

    pub(super) fn is_exhausted(&self) -> bool {
        self.free.is_empty()
    }

    /// The slot that may be holding a chunk.
    pub(super) fn holder(&self, chunk: u32) -> u32 {
        self.all[chunk as usize].holder
    }

    /// Takes `span` bytes for the record that `slot` writes at this position, and returns their
    /// offset. Short packets share a chunk.
    #[inline]
    pub(super) fn take(
        &mut self,
        slot: u32,
        record: Position,
        span: usize,
        reuse: Reuse,
        held: &mut Held,
    ) -> Option<usize> {
        let index = match held.chunks.back() {
            Some(newest) if held.room.len() >= span => newest,
            _ if held.count == SHARE => return None,
            _ => {
                let passed_over = match reuse {
                    Reuse::Soon => self.free.len().saturating_sub((SHARE - held.count) as usize),
                    Reuse::Late => 0,
                };
                let index = self.free.remove(passed_over)?;
                held.chunks.push_back(&mut self.all[..], index);
                held.count += 1;
                held.room = index as usize * CHUNK..(index as usize + 1) * CHUNK;
                index
            }
        };
        let chunk = &mut self.all[index as usize];
        (chunk.holder, chunk.record) = (slot, record);
        // Downwards, since the reader's processor fetches on past the end of each packet. It would
        // otherwise take the next one's lines while they are written.
        held.room.end -= span;
        Some(held.room.end)
    }

    /// Frees the chunks that no record in the `unread` positions points into.
    pub(super) fn reclaim(&mut self, held: &mut Held, unread: Range<Position>) {
        let ahead = |position: Position| position.wrapping_sub(unread.start);
        self.free_while(held, |record| ahead(record) >= ahead(unread.end));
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
            match index < self.end {
                true => self.free.push_back(index),
                false => self.stragglers -= 1,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_peer_goes_round_its_share_or_the_whole_pool_and_never_holds_a_chunk_twice() {
        for (reuse, expected) in [(Reuse::Soon, SHARE), (Reuse::Late, CHUNKS)] {
            let (mut chunks, mut held) = (Chunks::new(), Held::default());
            let mut used = BTreeSet::new();
            for _ in 0..8 {
                let taken = std::iter::from_fn(|| chunks.take(0, 0, CHUNK, reuse, &mut held));
                let taken: BTreeSet<_> = taken.collect();
                assert_eq!(taken.len(), SHARE as usize);
                used.extend(taken);
                chunks.release(&mut held);
            }
            assert_eq!(used.len(), expected as usize);
        }
    }
}
