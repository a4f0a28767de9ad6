//! Who holds which chunk of the sender's pool.
//!
//! Stopped peers may hold all that is shared. So a packet must have another place that only its own
//! peer can keep it from: the ring, or for a longer one that peer's *home* in the pool.

use std::mem;
use std::ops::Range;

use cambric_core::storage::record_ring::Position;
use cambric_core::storage::{Queue, QueueLink, Queued};

use super::layout::{CHUNK, CHUNKS, LONG_PACKET, NARROW_CHUNKS};

/// The chunks that one peer may hold, and beyond those how many for each that it leaves free. Ends
/// that share a core change places whenever the sender is refused.
const SHARE: u32 = 32;
const HELD_PER_FREE: u32 = 3;
/// The chunks of a home.
const HOME: u32 = LONG_PACKET.div_ceil(CHUNK) as u32;
/// How many peers have a home.
const HOMES: u32 = 8;

/// A set of chunks.
type Set = u128;

const fn first(count: u32) -> Set {
    (1 << count) - 1
}

/// The chunks of `set` that start a run of `count` in it.
fn run_starts(set: Set, count: u32) -> Set {
    (1..count).fold(set, |starts, _| starts & starts >> 1)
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
    /// The first chunk of its home.
    home: Option<u8>,
}

impl Held {
    pub(super) fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub(super) fn has_home(&self) -> bool {
        self.home.is_some()
    }

    fn home(&self) -> Set {
        self.home.map_or(0, |start| first(HOME) << start)
    }
}

#[derive(Debug)]
pub(super) struct Chunks {
    all: [Chunk; CHUNKS as usize],
    free: Set,
    /// Those that are in use, and nobody's home.
    shared: Set,
    /// The next are taken below this one. Going round the whole pool lets a line leave its reader's
    /// cache before it is written again, which is up to twice as fast.
    cursor: u32,
    /// The next peer's, set aside lest a busy one fill every vacant home.
    next: Held,
}

impl Chunks {
    pub(super) fn new() -> Self {
        let (all, set) = ([Chunk::default(); CHUNKS as usize], first(CHUNKS));
        let mut chunks =
            Self { all, free: set, shared: set, cursor: CHUNKS, next: Held::default() };
        chunks.next = chunks.find_home();
        chunks
    }

    /// A new peer's chunks: none, but a home if one is vacant.
    pub(super) fn admit(&mut self) -> Held {
        let after = self.find_home();
        if self.next.has_home() { mem::replace(&mut self.next, after) } else { after }
    }

    fn find_home(&mut self) -> Held {
        let vacant = run_starts(self.free & self.shared, HOME);
        let home = (0..HOMES).map(|it| (it * HOME) as u8).find(|start| vacant >> start & 1 != 0);
        let held = Held { home, ..Held::default() };
        self.shared &= !held.home();
        held
    }

    /// Stops using all but the first [`NARROW_CHUNKS`]. True once the last of the rest is free.
    pub(super) fn narrow(&mut self) -> bool {
        self.shared &= first(NARROW_CHUNKS);
        self.free | first(NARROW_CHUNKS) == first(CHUNKS)
    }

    /// Whether there is no shared room for the longest packet.
    pub(super) fn is_exhausted(&self) -> bool {
        run_starts(self.free & self.shared, HOME) == 0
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
        held: &mut Held,
    ) -> Option<usize> {
        match held.chunks.back() {
            Some(newest) if held.room.len() >= span => self.all[newest as usize].record = record,
            _ => {
                for index in self.take_run(span.div_ceil(CHUNK) as u32, held)?.rev() {
                    self.all[index as usize] = Chunk { holder: slot, record, ..Chunk::default() };
                    held.chunks.push_back(&mut self.all[..], index);
                }
            }
        }
        // Downwards, since the reader's processor fetches on past the end of each packet. It would
        // otherwise take the next one's lines while they are written.
        held.room.end -= span;
        Some(held.room.end)
    }

    fn take_run(&mut self, count: u32, held: &mut Held) -> Option<Range<u32>> {
        let share = || HELD_PER_FREE * (self.free & self.shared).count_ones();
        (held.count + count <= SHARE || held.count + count <= share()).then_some(())?;
        let starts = run_starts(self.free & (self.shared | held.home()), count);
        let start = (starts & first(self.cursor)).checked_ilog2().or(starts.checked_ilog2())?;
        self.cursor = start;
        self.free &= !(first(count) << start);
        held.count += count;
        held.room = start as usize * CHUNK..(start + count) as usize * CHUNK;
        Some(start..start + count)
    }

    /// Frees the chunks that no record in the `unread` positions points into.
    pub(super) fn reclaim(&mut self, held: &mut Held, unread: Range<Position>) {
        let ahead = |position: Position| position.wrapping_sub(unread.start);
        self.free_while(held, |record| ahead(record) >= ahead(unread.end));
    }

    /// Frees the chunks and the home of a peer that has gone.
    pub(super) fn release(&mut self, mut held: Held) {
        self.free_while(&mut held, |_| true);
        self.shared |= held.home();
    }

    fn free_while(&mut self, held: &mut Held, is_read: impl Fn(Position) -> bool) {
        while let Some(index) =
            held.chunks.front().filter(|&i| is_read(self.all[i as usize].record))
        {
            held.chunks.pop_front(&mut self.all[..]);
            held.count -= 1;
            self.free |= 1 << index;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_bytes_are_lent_twice_and_a_peer_with_a_home_always_has_room() {
        let (mut chunks, mut rng) = (Chunks::new(), fastrand::Rng::with_seed(1));
        let mut peers = [(); 12].map(|()| (chunks.admit(), Vec::<Range<usize>>::new()));
        assert_eq!(peers.iter().filter(|(held, _)| held.has_home()).count(), HOMES as usize);
        let mut refusals = 0;
        for _ in 0..20_000 {
            let (slot, span) = (rng.usize(..peers.len()), rng.usize(1..=LONG_PACKET));
            let span = span >> rng.u32(..4) | 1;
            if rng.u32(..12) == 0 {
                chunks.release(mem::take(&mut peers[slot].0));
                peers[slot] = (chunks.admit(), Vec::new());
            } else if let Some(start) = chunks.take(slot as u32, 0, span, &mut peers[slot].0) {
                let mut lent = peers.iter().flat_map(|(_, lent)| lent);
                assert!(lent.all(|it| it.end <= start || start + span <= it.start));
                assert!(start + span <= CHUNKS as usize * CHUNK);
                peers[slot].1.push(start..start + span);
            } else {
                assert!(!(peers[slot].0.has_home() && peers[slot].0.is_empty()));
                refusals += 1;
            }
        }
        assert!(refusals > 1000);
    }

    #[test]
    fn a_lone_peer_takes_most_of_the_pool_and_leaves_the_rest() {
        let mut chunks = Chunks::new();
        let taken = [(); 2].map(|()| {
            let mut held = Held::default();
            std::iter::from_fn(|| chunks.take(0, 0, CHUNK, &mut held)).count()
        });
        assert_eq!(taken, [93, 30]);
    }

    #[test]
    fn a_peer_that_has_all_that_it_may_leaves_the_next_a_home() {
        for head_start in 0..CHUNKS {
            let mut chunks = Chunks::new();
            let mut held = chunks.admit();
            for _ in 0..head_start {
                chunks.take(0, 0, CHUNK, &mut held).unwrap();
                chunks.free_while(&mut held, |_| true);
            }
            while chunks.take(0, 0, CHUNK, &mut held).is_some() {}
            assert!(chunks.admit().has_home(), "{head_start}");
        }
    }
}
