//! Cuts a stream into packets.

use std::iter;

use cambric_hal::{PeerFault, PeerSlot, Route, Sink, View, ViewMut};

use super::buffer::Buffer;
use super::{Ended, Frame, MAX_PACKET, PREFIX, Stream};

const CAPACITY: usize = 256 << 10;
/// Well above what a peer's credit lets it send unasked.
const LARGEST_HOARD: usize = 64 << 20;
/// After a bulk packet another is likely. Reading only this far ahead leaves its payload in the
/// stream, from where it can go straight to its place.
const AFTER_BULK: usize = 256;

/// Why [`Inbox::receive`] stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in super::super) enum Reading {
    /// The stream had nothing.
    Idle,
    /// Everything that had arrived was delivered.
    Drained,
    /// The budget ran out.
    Interrupted,
}

/// The bulk packet whose payload is arriving.
#[derive(Clone, Copy, Debug, Default)]
struct Bulk {
    header: [u8; Route::MAX_BULK_HEADER],
    header_len: usize,
    offset: usize,
    left: usize,
}

#[derive(Debug)]
pub(in super::super) struct Inbox {
    buffer: Buffer,
    bulk: Bulk,
    read_ahead: usize,
    /// What the end of the stream would mean now.
    ending: PeerFault,
    /// Whether a hoard has come to that end, so that nothing sent from now on would be read.
    pub(in super::super) has_ended: bool,
}

impl Inbox {
    /// `early_ending` is the fault if the stream ends before its first frame.
    pub(in super::super) fn new(early_ending: PeerFault) -> Result<Self, cambric_hal::Error> {
        let buffer = Buffer::new(CAPACITY)?;
        Ok(Self {
            buffer,
            bulk: Bulk::default(),
            read_ahead: CAPACITY,
            ending: early_ending,
            has_ended: false,
        })
    }

    /// Changes the fault for a stream that has had no frame yet.
    pub(in super::super) fn set_early_ending(&mut self, fault: PeerFault) {
        self.ending = fault;
    }

    /// Delivers what has arrived. Each packet, and each read of bulk data, takes one from `budget`.
    #[inline]
    pub(in super::super) fn receive(
        &mut self,
        stream: &impl Stream,
        from: PeerSlot,
        budget: &mut usize,
        sink: &mut impl Sink,
    ) -> Result<Reading, PeerFault> {
        let (first_budget, mut has_read, mut is_dry) = (*budget, false, false);
        loop {
            while *budget > 0
                && let count @ 1.. = self.deliver(from, *budget, sink)?
            {
                *budget -= count;
            }
            if *budget == 0 {
                return Ok(Reading::Interrupted);
            }
            if is_dry {
                let is_idle = !has_read && *budget == first_budget;
                return Ok(if is_idle { Reading::Idle } else { Reading::Drained });
            }
            let outcome = match self.bulk.left {
                0 => self.read_frames(stream),
                _ => {
                    *budget -= usize::from(has_read);
                    self.read_bulk(stream, from, sink)
                }
            };
            let (count, asked) = outcome.map_err(|Ended| self.ending)?;
            has_read |= count > 0;
            is_dry = count < asked;
        }
    }

    /// Keeps what has arrived for a later [`receive`](Self::receive), and says if there was any.
    pub(in super::super) fn hoard(&mut self, stream: &impl Stream) -> bool {
        let before = self.buffer.len();
        loop {
            let capacity = self.buffer.capacity();
            if self.buffer.len() == capacity && capacity < LARGEST_HOARD {
                self.buffer.resize(2 * capacity);
            }
            let read = |room: &mut [u8]| stream.read(room.into(), (&mut [][..]).into());
            match self.buffer.room(1).map(read) {
                Some(Ok(count @ 1..)) => self.buffer.commit(count),
                Some(Err(Ended)) if !self.has_ended => {
                    self.has_ended = true;
                    return true;
                }
                _ => return self.buffer.len() > before,
            }
        }
    }

    /// Delivers up to `most` packets or one other thing, if the buffer holds any, and counts them.
    #[inline]
    fn deliver(
        &mut self,
        from: PeerSlot,
        most: usize,
        sink: &mut impl Sink,
    ) -> Result<usize, PeerFault> {
        if self.bulk.left > 0 {
            return Ok(self.place_buffered(from, sink).into());
        }
        let Some((prefix, mut rest)) = self.buffer.bytes().split_first_chunk() else {
            return Ok(0);
        };
        let mut count = 1;
        match Frame::parse(*prefix).ok_or(PeerFault::Misbehaved)? {
            Frame::Packet { len } if len > rest.len() => return Ok(0),
            Frame::Packet { .. } => {
                (rest, count) = (self.buffer.bytes(), 0);
                let packets = iter::from_fn(|| take_packet(&mut rest)).take(most);
                // Only foreign peers are ever told to wait.
                let _ = sink.packets(from, packets.inspect(|_| count += 1));
                self.read_ahead = CAPACITY;
            }
            Frame::Bulk { header_len, len } => {
                let Some(header) = rest.split_off(..header_len) else { return Ok(0) };
                self.bulk = Bulk { header_len, left: len, ..Bulk::default() };
                self.bulk.header[..header_len].copy_from_slice(header);
                self.read_ahead = AFTER_BULK;
            }
            Frame::Ping => {}
            Frame::Goodbye => return Err(PeerFault::Closed),
        }
        self.ending = PeerFault::Dead;
        self.buffer.consume(self.buffer.len() - rest.len());
        Ok(count)
    }

    fn place_buffered(&mut self, from: PeerSlot, sink: &mut impl Sink) -> bool {
        let bytes = &self.buffer.bytes()[..self.bulk.left.min(self.buffer.len())];
        if bytes.is_empty() {
            return false;
        }
        let count =
            self.bulk.place(from, bytes.len(), sink, |mut room| room.copy_from(bytes.into()));
        self.buffer.consume(count);
        true
    }

    /// Returns how many bytes came, and how many were asked for.
    #[inline]
    fn read_frames(&mut self, stream: &impl Stream) -> Result<(usize, usize), Ended> {
        if self.buffer.capacity() > CAPACITY {
            self.buffer.resize(CAPACITY);
        }
        let limit = self.read_ahead;
        let room = self.buffer.room(MAX_PACKET).expect("it holds less than a frame");
        let asked = room.len().min(limit);
        let count = stream.read((&mut room[..asked]).into(), (&mut [][..]).into())?;
        self.buffer.commit(count);
        if count == asked {
            self.read_ahead = CAPACITY.min(4 * limit);
        }
        Ok((count, asked))
    }

    /// Reads a payload straight into its place, and the start of the next frame with it.
    fn read_bulk(
        &mut self,
        stream: &impl Stream,
        from: PeerSlot,
        sink: &mut impl Sink,
    ) -> Result<(usize, usize), Ended> {
        let (left, buffer) = (self.bulk.left, &mut self.buffer);
        let mut outcome = Ok((0, 1));
        self.bulk.place(from, left, sink, |room| {
            let fits = room.len();
            let beyond = if fits == left { AFTER_BULK } else { 0 };
            let next = &mut buffer.room(beyond).expect("it is empty")[..beyond];
            outcome = stream.read(room, next.into()).map(|count| (count, fits + beyond));
            let count = outcome.map_or(0, |(count, _)| count);
            buffer.commit(count.saturating_sub(fits));
            count.min(fits)
        });
        outcome
    }
}

impl Bulk {
    /// Offers the sink the next `len` bytes, and moves past those that `fill` wrote.
    fn place(
        &mut self,
        from: PeerSlot,
        len: usize,
        sink: &mut impl Sink,
        fill: impl FnOnce(ViewMut<'_>) -> usize,
    ) -> usize {
        let mut count = 0;
        sink.place(from, &self.header[..self.header_len], self.offset, len, |room| {
            count = fill(room.take(len));
            count
        });
        self.offset += count;
        self.left -= count;
        count
    }
}

/// Takes the packet that `bytes` start with, if they start with a whole one.
#[inline]
fn take_packet<'a>(bytes: &mut &'a [u8]) -> Option<View<'a>> {
    let Frame::Packet { len } = Frame::parse(*bytes.first_chunk()?)? else { return None };
    Some(bytes.split_off(..PREFIX + len)?[PREFIX..].into())
}
