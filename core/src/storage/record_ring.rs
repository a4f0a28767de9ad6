//! The protocol of a ring of records between two processes that do not trust each other.
//!
//! A record fills whole cache lines. It starts with a stamp, written last, that holds its position
//! and length, so a short record reaches the reader in one line. The reader never writes to the
//! ring; it reports its position in a word of its own, which the writer reads only when it is short
//! of room. A writer that dies in the middle of a record leaves no trace.
//!
//! This module owns the stamps and says where the bytes go; the caller copies them.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::sync::AtomicU32;

/// The bytes in a line.
pub const LINE: usize = 64;
/// Where a record's bytes start in its first line.
pub const BODY: usize = 8;
/// The longest record that fits one line.
pub const SHORT: usize = LINE - BODY;
/// The bytes that a writer claims at once. The reader's prefetcher would take back any more.
const STRETCH: u32 = 8 * LINE as u32;

// A stamp is the record's position plus its length, if it is short and unmarked, or one of these.
// The first two have the length in the second word.
const LONG: u32 = 61;
const MARKED: u32 = 62;
const SKIP: u32 = 63;

/// The memory of a ring, zeroed before its first use.
pub trait Lines {
    /// The size in bytes: a power of two, from one line to 1 GiB.
    fn size(&self) -> u32;

    /// The first two words of the line at `offset`, which is below [`size`](Self::size).
    fn words(&self, offset: u32) -> &[AtomicU32; 2];
}

/// How many bytes have gone by, in whole lines. It wraps, and starts at the second lap so that
/// zeros are no record.
pub type Position = u32;

#[inline(always)]
fn offset_of(ring: &impl Lines, position: Position) -> u32 {
    position & (ring.size() - LINE as u32)
}

/// What the stamp at `position` adds to it. There is a record only if that is less than a line.
#[inline(always)]
fn code_at(ring: &impl Lines, position: Position) -> u32 {
    ring.words(offset_of(ring, position))[0].load(Acquire).wrapping_sub(position)
}

#[inline(always)]
const fn span_of(len: usize) -> u32 {
    (if len <= SHORT { LINE } else { (BODY + len + LINE - 1) & !(LINE - 1) }) as u32
}

/// The writing end.
#[derive(Debug)]
pub struct Writer {
    tail: Position,
    /// One lap past the reader's position, when that was last read.
    limit: Position,
    /// For this many more bytes, the previous lap may have left something other than stamps.
    unstamped: u32,
}

impl Writer {
    /// The writer of a ring that has not been used.
    pub fn new(ring: &impl Lines) -> Self {
        Self { tail: ring.size(), limit: 2 * ring.size(), unstamped: 0 }
    }

    /// The position after the last record.
    #[inline]
    pub fn position(&self) -> Position {
        self.tail
    }

    /// The reader's position, as of the last [`refresh`](Self::refresh).
    #[inline]
    pub fn read_up_to(&self, ring: &impl Lines) -> Position {
        self.limit.wrapping_sub(ring.size())
    }

    /// Learns how far the reader has come. An impossible position is ignored.
    #[inline]
    pub fn refresh(&mut self, ring: &impl Lines, reported: &AtomicU32) {
        let known = self.read_up_to(ring);
        let progress = reported.load(Acquire).wrapping_sub(known);
        if progress <= self.tail.wrapping_sub(known) && progress.is_multiple_of(LINE as u32) {
            self.limit = self.limit.wrapping_add(progress);
        }
    }

    /// The offset at which to write a record of `len` bytes, if there is known to be room.
    ///
    /// A record never wraps. Even a refusal may tell the reader to skip to the ring's start.
    #[inline(always)]
    pub fn reserve(&mut self, ring: &impl Lines, len: usize) -> Option<u32> {
        if len <= SHORT {
            return (self.tail != self.limit).then(|| offset_of(ring, self.tail));
        }
        let fits = |writer: &Self, span| span <= writer.limit.wrapping_sub(writer.tail) as usize;
        let to_end = ring.size() - offset_of(ring, self.tail);
        if len > to_end as usize - BODY {
            if len > ring.size() as usize - BODY || !fits(self, to_end as usize) {
                return None;
            }
            self.stamp(ring, SKIP, to_end);
        }
        fits(self, BODY + len).then(|| offset_of(ring, self.tail))
    }

    /// Shows the reader the record that was reserved with this `len`, with one bit of the
    /// caller's own.
    #[inline(always)]
    pub fn publish(&mut self, ring: &impl Lines, len: usize, marked: bool) {
        let mut code = len as u32;
        if marked || len > SHORT {
            ring.words(offset_of(ring, self.tail))[1].store(code, Relaxed);
            code = if marked { MARKED } else { LONG };
        }
        self.stamp(ring, code, span_of(len));
    }

    /// Whether the last record, of `len` bytes, ran into a new stretch of the ring.
    #[inline(always)]
    pub fn begins_stretch(&self, len: usize) -> bool {
        self.tail % STRETCH < span_of(len)
    }

    /// Takes the next free lines from the reader's cache, all at once. Record by record, each
    /// would wait for the one before, since stores leave a core in order. Some processors ignore
    /// a prefetch here, so it is done by stores that mean nothing.
    #[inline]
    pub fn claim_stretch(&self, ring: &impl Lines) {
        for ahead in (0..STRETCH.min(self.limit.wrapping_sub(self.tail))).step_by(LINE) {
            ring.words(offset_of(ring, self.tail.wrapping_add(ahead)))[1].store(0, Relaxed);
        }
    }

    #[inline(always)]
    fn stamp(&mut self, ring: &impl Lines, code: u32, span: u32) {
        let (at, next) = (self.tail, self.tail.wrapping_add(span));
        let stamp = &ring.words(offset_of(ring, at))[0];
        self.tail = next;
        if self.unstamped > 0 {
            core::hint::cold_path();
            // The reader looks at the next line as soon as it has this record, and old bytes
            // there might pass for a stamp.
            if code_at(ring, next) < LINE as u32 {
                ring.words(offset_of(ring, next))[0].store(!next, Relaxed);
            }
            self.unstamped = self.unstamped.saturating_sub(span);
        }
        if span > LINE as u32 {
            self.unstamped = ring.size();
        }
        stamp.store(at + code, Release);
    }
}

/// A record that lies wholly inside its ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    /// The offset of its first line.
    pub offset: u32,
    /// Its length in bytes, from [`BODY`] on.
    pub len: usize,
    /// The writer's bit.
    pub marked: bool,
}

/// What is at the front of a ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Front {
    /// Nothing yet.
    Empty,
    /// A record, which stays there until the reader moves [past](Reader::past) it.
    Record(Record),
    /// The rest of the lap was unused, and the reader has moved past it.
    Skipped,
    /// A stamp that no writer would make.
    Corrupt,
}

/// The reading end.
#[derive(Clone, Copy, Debug)]
pub struct Reader {
    head: Position,
}

impl Reader {
    /// The reader of a ring that has not been read.
    pub fn new(ring: &impl Lines) -> Self {
        Self { head: ring.size() }
    }

    /// The position of the next record.
    #[inline]
    pub fn position(&self) -> Position {
        self.head
    }

    /// Whether [`front`](Self::front) would find nothing.
    #[inline(always)]
    pub fn is_empty(&self, ring: &impl Lines) -> bool {
        code_at(ring, self.head) >= LINE as u32
    }

    /// The commonest results of [`front`](Self::front), for less: nothing, or a record that is
    /// short and unmarked.
    #[inline(always)]
    pub fn short_front(&self, ring: &impl Lines) -> Option<Front> {
        let (offset, len) = (offset_of(ring, self.head), code_at(ring, self.head) as usize);
        if len <= SHORT {
            Some(Front::Record(Record { offset, len, marked: false }))
        } else {
            (len >= LINE).then_some(Front::Empty)
        }
    }

    /// Looks at the next stamp.
    #[inline]
    pub fn front(&mut self, ring: &impl Lines) -> Front {
        if let Some(front) = self.short_front(ring) {
            return front;
        }
        let (offset, code) = (offset_of(ring, self.head), code_at(ring, self.head));
        let (to_end, len) = (ring.size() - offset, ring.words(offset)[1].load(Relaxed) as usize);
        match code {
            SKIP => {
                self.head = self.head.wrapping_add(to_end);
                Front::Skipped
            }
            LONG | MARKED if len <= to_end as usize - BODY => {
                Front::Record(Record { offset, len, marked: code == MARKED })
            }
            _ => Front::Corrupt,
        }
    }

    /// The reader that has consumed the record at the front.
    #[inline(always)]
    #[must_use]
    pub fn past(self, record: Record) -> Self {
        Self { head: self.head.wrapping_add(span_of(record.len)) }
    }

    /// Lets the writer reuse everything that has been consumed.
    #[inline(always)]
    pub fn report(&self, reported: &AtomicU32) {
        reported.store(self.head, Release);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[derive(Default)]
    struct Eight([[AtomicU32; 2]; 8]);

    impl Lines for Eight {
        fn size(&self) -> u32 {
            512
        }

        fn words(&self, offset: u32) -> &[AtomicU32; 2] {
            &self.0[offset as usize / LINE]
        }
    }

    #[test]
    fn records_agree_with_a_deque_even_when_their_bytes_look_like_stamps() {
        let (ring, mut rng) = (Eight::default(), fastrand::Rng::with_seed(1));
        let start = 0u32.wrapping_sub(1 << 16);
        let mut writer = Writer { tail: start, limit: start + 512, unstamped: 0 };
        let (mut reader, reported, mut model) =
            (Reader { head: start }, start.into(), VecDeque::new());
        for _ in 0..100_000 {
            let len = if rng.u8(..8) == 0 { rng.usize(..520) } else { rng.usize(..=SHORT) };
            if rng.bool() {
                match reader.front(&ring) {
                    Front::Record(record) => {
                        assert_eq!(Some(record), model.pop_front());
                        reader = reader.past(record);
                    }
                    Front::Skipped => {}
                    front => assert_eq!((front, model.len()), (Front::Empty, 0)),
                }
                reader.report(&reported);
            } else if let Some(offset) = writer.reserve(&ring, len) {
                for inner in (0..span_of(len)).step_by(LINE).skip(1) {
                    let next_lap = writer.position().wrapping_add(inner + 512);
                    ring.words(offset + inner)[0].store(next_lap, Relaxed);
                }
                let marked = rng.bool();
                writer.publish(&ring, len, marked);
                writer.claim_stretch(&ring);
                model.push_back(Record { offset, len, marked });
            } else {
                writer.refresh(&ring, &reported);
            }
        }
        assert!(reader.position() < start, "the positions wrapped");
    }

    #[test]
    fn version_1_stamps_are_fixed_and_nonsense_is_told() {
        let ring = Eight::default();
        let mut writer = Writer::new(&ring);
        for (len, marked) in [(57, false), (9, false), (8, true)] {
            writer.publish(&ring, len, marked);
        }
        assert_eq!(writer.reserve(&ring, 400), None);
        let words = [0, 2, 3, 4].map(|line| ring.0[line].each_ref().map(|word| word.load(Relaxed)));
        assert_eq!(words, [[512 + 61, 57], [640 + 9, 0], [704 + 62, 8], [768 + 63, 0]]);
        ring.0[0][1].store(505, Relaxed);
        assert_eq!(Reader::new(&ring).front(&ring), Front::Corrupt);
        [0, 513, 1088].into_iter().for_each(|position| writer.refresh(&ring, &position.into()));
        assert_eq!(writer.read_up_to(&ring), 512);
    }
}
