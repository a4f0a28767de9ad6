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
/// The longest record that a stamp can describe.
pub const MAX_RECORD: usize = MARK as usize - 2;

/// In the upper half of a stamp: the caller's bit, and the value for "go to the ring's start".
const MARK: u16 = 1 << 15;
const SKIP: u16 = u16::MAX;

/// The memory of a ring, zeroed before its first use.
pub trait Lines {
    /// How many lines there are: a power of two, at most 2^15.
    fn count(&self) -> u32;

    /// The first word of a line, whose number is below [`count`](Self::count).
    fn stamp(&self, line: u32) -> &AtomicU32;
}

/// How many lines have gone by. It wraps.
pub type Position = u32;

#[inline(always)]
fn line_at(ring: &impl Lines, position: Position) -> u32 {
    position & (ring.count() - 1)
}

/// The lower half of a stamp. It counts from the second lap, so that zeros are no record.
#[inline(always)]
fn tag(ring: &impl Lines, position: Position) -> u16 {
    position.wrapping_add(ring.count()) as u16
}

#[inline(always)]
const fn lines_for(len: usize) -> u32 {
    (BODY + len).div_ceil(LINE) as u32
}

/// The writing end.
#[derive(Debug, Default)]
pub struct Writer {
    tail: Position,
    /// The reader's position, when it was last read.
    head: Position,
    /// For this many more lines, the previous lap may have left something other than stamps.
    unstamped: u32,
}

impl Writer {
    /// The position after the last record.
    #[inline]
    pub fn position(&self) -> Position {
        self.tail
    }

    /// The reader's position, as of the last [`refresh`](Self::refresh).
    #[inline]
    pub fn read_up_to(&self) -> Position {
        self.head
    }

    /// Learns how far the reader has come. An impossible position is ignored.
    #[inline]
    pub fn refresh(&mut self, reported: &AtomicU32) {
        let head = reported.load(Acquire);
        if head.wrapping_sub(self.head) <= self.tail.wrapping_sub(self.head) {
            self.head = head;
        }
    }

    #[inline(always)]
    fn has_room(&self, ring: &impl Lines, lines: u32) -> bool {
        self.tail.wrapping_sub(self.head) + lines <= ring.count()
    }

    /// The line at which to write a record of `len` bytes, if there is known to be room.
    ///
    /// A record never wraps. Even a refusal may tell the reader to skip to the ring's start.
    #[inline(always)]
    pub fn reserve(&mut self, ring: &impl Lines, len: usize) -> Option<u32> {
        let (lines, to_end) = (lines_for(len), ring.count() - line_at(ring, self.tail));
        if lines > 1 && lines > to_end {
            if !self.has_room(ring, to_end) {
                return None;
            }
            self.stamp(ring, SKIP, to_end);
        }
        self.has_room(ring, lines).then(|| line_at(ring, self.tail))
    }

    /// Shows the reader the record that was reserved with this `len`, with one bit of the
    /// caller's own.
    #[inline(always)]
    pub fn publish(&mut self, ring: &impl Lines, len: usize, marked: bool) {
        debug_assert!(len <= MAX_RECORD);
        self.stamp(ring, len as u16 | if marked { MARK } else { 0 }, lines_for(len));
    }

    #[inline(always)]
    fn stamp(&mut self, ring: &impl Lines, upper: u16, lines: u32) {
        let at = self.tail;
        self.tail = at.wrapping_add(lines);
        if self.unstamped > 0 {
            // The reader looks at the next line as soon as it has this record, and old bytes
            // there might pass for a stamp.
            let (next, tag) = (ring.stamp(line_at(ring, self.tail)), tag(ring, self.tail));
            if next.load(Relaxed) as u16 == tag {
                next.store(u32::from(!tag), Relaxed);
            }
            self.unstamped = self.unstamped.saturating_sub(lines);
        }
        if lines > 1 {
            self.unstamped = ring.count();
        }
        let stamp = u32::from(upper) << 16 | u32::from(tag(ring, at));
        ring.stamp(line_at(ring, at)).store(stamp, Release);
    }
}

/// A record that lies wholly inside its ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    /// Its first line.
    pub line: u32,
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
    /// A record, to be [consumed](Reader::consume).
    Record(Record),
    /// The rest of the lap was unused, and the reader has moved past it.
    Skipped,
    /// A stamp that no writer would make.
    Corrupt,
}

/// The reading end.
#[derive(Debug, Default)]
pub struct Reader {
    head: Position,
}

impl Reader {
    /// The position of the next record.
    #[inline]
    pub fn position(&self) -> Position {
        self.head
    }

    /// Whether [`front`](Self::front) would find nothing.
    #[inline(always)]
    pub fn is_empty(&self, ring: &impl Lines) -> bool {
        ring.stamp(line_at(ring, self.head)).load(Relaxed) as u16 != tag(ring, self.head)
    }

    /// Looks at the next stamp, reading it once.
    #[inline(always)]
    pub fn front(&mut self, ring: &impl Lines) -> Front {
        let line = line_at(ring, self.head);
        let stamp = ring.stamp(line).load(Acquire);
        if stamp as u16 != tag(ring, self.head) {
            return Front::Empty;
        }
        let upper = (stamp >> 16) as u16;
        let len = usize::from(upper & !MARK);
        if upper == SKIP {
            self.head = self.head.wrapping_add(ring.count() - line);
            Front::Skipped
        } else if line + lines_for(len) > ring.count() {
            Front::Corrupt
        } else {
            Front::Record(Record { line, len, marked: upper & MARK != 0 })
        }
    }

    /// Moves past the record at the front.
    #[inline(always)]
    pub fn consume(&mut self, record: Record) {
        self.head = self.head.wrapping_add(lines_for(record.len));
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
    struct Eight([AtomicU32; 8]);

    impl Lines for Eight {
        fn count(&self) -> u32 {
            8
        }

        fn stamp(&self, line: u32) -> &AtomicU32 {
            &self.0[line as usize]
        }
    }

    #[test]
    fn records_agree_with_a_deque_even_when_their_bytes_look_like_stamps() {
        let (ring, reported, mut rng) = (Eight::default(), 0.into(), fastrand::Rng::with_seed(1));
        // A whole number of stamp cycles before the wrap, so that zeros are still no record.
        let start = 0u32.wrapping_sub(1 << 16);
        let mut writer = Writer { tail: start, head: start, unstamped: 0 };
        let (mut reader, mut model) = (Reader { head: start }, VecDeque::new());
        for _ in 0..400_000 {
            let len =
                if rng.u8(..8) == 0 { rng.usize(..=8 * LINE - BODY) } else { rng.usize(..57) };
            if rng.bool() {
                match reader.front(&ring) {
                    Front::Record(record) => {
                        assert_eq!(Some(record), model.pop_front());
                        reader.consume(record);
                    }
                    Front::Skipped => {}
                    front => assert_eq!((front, model.len()), (Front::Empty, 0)),
                }
                reader.report(&reported);
            } else if let Some(line) = writer.reserve(&ring, len) {
                for inner in 1..lines_for(len) {
                    let next_lap = tag(&ring, writer.position().wrapping_add(inner + 8));
                    ring.stamp(line + inner).store(next_lap.into(), Relaxed);
                }
                let marked = rng.bool();
                writer.publish(&ring, len, marked);
                model.push_back(Record { line, len, marked });
            } else {
                writer.refresh(&reported);
            }
        }
        assert!(reader.position() < start, "the positions wrapped");
    }

    #[test]
    fn version_1_stamps_are_fixed_and_nonsense_is_told() {
        let (ring, mut writer) = (Eight::default(), Writer::default());
        writer.publish(&ring, 0x21, true);
        assert_eq!(ring.0[0].load(Relaxed), 0x8021_0008);
        ring.0[0].store(505 << 16 | 8, Relaxed);
        assert_eq!(Reader::default().front(&ring), Front::Corrupt);
        writer.refresh(&2.into());
        assert_eq!(writer.read_up_to(), 0);
    }
}
