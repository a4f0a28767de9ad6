//! The protocol of a ring of records between two processes that do not trust each other.
//!
//! A record starts with a stamp, written last, that is its position plus its length, so a short
//! record reaches the reader in one cache line. The reader never writes to the ring; it reports its
//! position in a word of its own, which the writer reads only when it is short of room. A writer
//! that dies in the middle of a record leaves no trace.
//!
//! A record never wraps. It runs on past the ring's end, so the memory must go on for as long as
//! the longest record. This module owns the stamps and says where the bytes go; the caller copies them.

use core::hint::cold_path;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::sync::AtomicU32;
use crate::hint::likely;

/// The bytes in a cache line.
pub const LINE: usize = 64;
/// The shortest records take this much, so two share a line.
pub const UNIT: usize = 32;
/// Where a record's bytes start.
pub const BODY: usize = 4;
/// The length of a marked record.
pub const MARKED_LEN: usize = UNIT - BODY;

/// The memory of a ring, zeroed before its first use.
pub trait Lines {
    /// The size in bytes: a power of two, from one line to 1 GiB.
    fn size(&self) -> u32;

    /// The first word of the unit at `offset`, which is below [`size`](Self::size).
    fn stamp(&self, offset: u32) -> &AtomicU32;
}

/// How many bytes have gone by, in whole units. It wraps, and starts at the second lap so that
/// zeros are no record.
pub type Position = u32;

#[inline]
fn offset_of(ring: &impl Lines, position: Position) -> u32 {
    position & (ring.size() - UNIT as u32)
}

#[inline]
fn stamp_at(ring: &impl Lines, position: Position) -> &AtomicU32 {
    ring.stamp(offset_of(ring, position))
}

/// What the stamp at `position` adds to it, if that makes it a record of this lap.
#[inline]
fn code_at(ring: &impl Lines, position: Position) -> Option<u32> {
    Some(stamp_at(ring, position).load(Acquire).wrapping_sub(position))
        .filter(|&it| it < ring.size())
}

/// The code of a marked record, which no length can be.
#[inline]
fn mark(ring: &impl Lines) -> u32 {
    ring.size() - 1
}

/// Where a record ends. One of several units runs to the end of a line, so that the next has as few
/// lines to cross as it can.
#[inline]
fn end_of(start: Position, len: usize) -> Position {
    if likely(len <= UNIT - BODY) {
        start.wrapping_add(UNIT as u32)
    } else {
        start.wrapping_add((BODY + len + LINE - 1) as u32) & !(LINE as u32 - 1)
    }
}

/// The writing end.
#[derive(Debug)]
pub struct Writer {
    tail: Position,
    /// One lap past the reader's position, when that was last read.
    limit: Position,
    /// Before this, a unit may start with a longer record's bytes, and not with an old stamp.
    littered_until: Position,
}

/// Room for one record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Room {
    /// Where the record starts. Its bytes go [`BODY`] further on.
    pub offset: u32,
    start: Position,
    end: Position,
    len: u32,
}

impl Room {
    /// The bytes of the ring that it takes.
    #[inline]
    pub fn span(self) -> u32 {
        self.end.wrapping_sub(self.start)
    }
}

impl Writer {
    /// The writer of a ring that has not been used.
    pub fn new(ring: &impl Lines) -> Self {
        Self { tail: ring.size(), limit: 2 * ring.size(), littered_until: 0 }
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
        if progress <= self.tail.wrapping_sub(known) && progress.is_multiple_of(UNIT as u32) {
            self.limit = self.limit.wrapping_add(progress);
        }
    }

    /// How many bytes are known to be free.
    #[inline]
    pub fn free(&self) -> usize {
        self.limit.wrapping_sub(self.tail) as usize
    }

    /// Room for the next record, of `len` bytes, if there is known to be some.
    #[inline]
    pub fn reserve(&self, ring: &impl Lines, len: usize) -> Option<Room> {
        let (start, end) = (self.tail, end_of(self.tail, len));
        let room = Room { offset: offset_of(ring, start), start, end, len: len as u32 };
        (len < ring.size() as usize && self.limit.wrapping_sub(end) as i32 >= 0).then_some(room)
    }

    /// Shows the reader the record in the room that was reserved last. One of [`MARKED_LEN`] bytes
    /// may be `marked`, which is for the caller to give a meaning.
    #[inline]
    pub fn publish(&mut self, ring: &impl Lines, room: Room, marked: bool) {
        if !likely(room.len as usize <= UNIT - BODY) {
            self.littered_until = room.end.wrapping_add(ring.size());
        }
        // The reader looks at the next unit as soon as it has this record, and old bytes there
        // might pass for a stamp.
        let is_littered = (room.end.wrapping_sub(self.littered_until) as i32) < 0;
        if is_littered && code_at(ring, room.end).is_some() {
            cold_path();
            stamp_at(ring, room.end).store(room.end.wrapping_sub(1), Relaxed);
        }
        let code = if marked { mark(ring) } else { room.len };
        stamp_at(ring, room.start).store(room.start.wrapping_add(code), Release);
        self.tail = room.end;
    }
}

/// A record, which stays in the ring until the reader moves [past](Reader::past) it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    /// Where it starts.
    pub offset: u32,
    /// The length of its bytes, which the reader must hold against the longest that it allows. If
    /// it is [marked](Self::is_marked), this is longer than any.
    pub len: usize,
}

impl Record {
    /// Whether the writer marked it. It then has [`MARKED_LEN`] bytes.
    #[inline]
    pub fn is_marked(self, ring: &impl Lines) -> bool {
        self.len == mark(ring) as usize
    }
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
    pub fn position(self) -> Position {
        self.head
    }

    /// The next record, if there is one yet.
    #[inline]
    pub fn front(self, ring: &impl Lines) -> Option<Record> {
        Some(Record { offset: offset_of(ring, self.head), len: code_at(ring, self.head)? as usize })
    }

    /// The reader that has consumed the record at the front, which has `len` bytes.
    #[inline]
    #[must_use]
    pub fn past(self, len: usize) -> Self {
        Self { head: end_of(self.head, len) }
    }

    /// Lets the writer reuse everything that has been consumed.
    #[inline]
    pub fn report(self, reported: &AtomicU32) {
        reported.store(self.head, Release);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[derive(Default)]
    struct Sixteen([AtomicU32; 16]);

    impl Lines for Sixteen {
        fn size(&self) -> u32 {
            512
        }

        fn stamp(&self, offset: u32) -> &AtomicU32 {
            &self.0[offset as usize / UNIT]
        }
    }

    #[test]
    fn records_agree_with_a_deque_even_when_their_bytes_look_like_stamps() {
        let (ring, mut rng) = (Sixteen::default(), fastrand::Rng::with_seed(1));
        let start = 0u32.wrapping_sub(1 << 16);
        let mut writer = Writer { tail: start, limit: start + 512, littered_until: start };
        let (mut reader, reported, mut model) =
            (Reader { head: start }, start.into(), VecDeque::new());
        for _ in 0..100_000 {
            let marked = rng.u8(..4) == 0;
            let longest = if rng.u8(..8) == 0 { 520 } else { 60 };
            let len = if marked { MARKED_LEN } else { rng.usize(..longest) };
            if rng.bool() {
                let front = reader.front(&ring).map(|record| {
                    let marked = record.is_marked(&ring);
                    (record.offset, if marked { MARKED_LEN } else { record.len }, marked)
                });
                assert_eq!(front, model.pop_front());
                reader = front.map_or(reader, |(_, len, _)| reader.past(len));
                reader.report(&reported);
            } else if let Some(room) = writer.reserve(&ring, len) {
                let within = room.span().min(512 - room.offset);
                for inner in (0..within).step_by(UNIT).skip(1) {
                    let next_lap = writer.position().wrapping_add(inner + 512);
                    ring.stamp(room.offset + inner).store(next_lap, Relaxed);
                }
                writer.publish(&ring, room, marked);
                model.push_back((room.offset, len, marked));
            } else {
                writer.refresh(&ring, &reported);
            }
        }
        assert!(reader.position() < start, "the positions wrapped");
    }

    #[test]
    fn stamps_are_fixed_and_impossible_reports_are_ignored() {
        let ring = Sixteen::default();
        let mut writer = Writer::new(&ring);
        for (len, marked) in [(29, false), (9, false), (MARKED_LEN, true)] {
            writer.publish(&ring, writer.reserve(&ring, len).unwrap(), marked);
        }
        assert_eq!(writer.reserve(&ring, 381), None);
        let stamps = [0, 2, 3].map(|unit| ring.0[unit].load(Relaxed));
        assert_eq!(stamps, [512 + 29, 576 + 9, 608 + 511]);
        [0, 513, 672].into_iter().for_each(|position| writer.refresh(&ring, &position.into()));
        assert_eq!(writer.read_up_to(&ring), 512);
    }
}
