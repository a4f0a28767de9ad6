//! The pair of rings behind an open slot.

use std::sync::atomic::{Ordering, fence};
use std::time::Instant;

use cambric_core::storage::Table;
use cambric_core::storage::bell::{Duty, Request};
use cambric_core::storage::record_ring::{
    BODY, LINE, MARKED_LEN, Position, Reader, Record, Room, UNIT, Writer,
};
use cambric_hal::{Copier, PeerSlot, Sink, View};

use super::chunks::Held;
use super::direct::Imports;
use super::layout::{Inbox, MAX_PACKET, Outbox};
use super::offers::Offers;
use super::send::RING_PACKET;
use super::trial::Trial;

/// In a stream of the shortest records, how far ahead each end fetches lines. Any further, and the
/// other end would take them back.
const WRITE_AHEAD: usize = 320;
const READ_AHEAD: usize = 128;
/// How much of a pooled packet is fetched at once, so that its header and payload arrive together.
const FRONT: usize = 1024;
/// The next is fetched meanwhile too, unless it is long enough for the processor to see a stream.
const NEXT_FRONT: usize = 4096;
const MIDDLING: usize = 12 << 10;
/// Longer packets leave this much of the ring for pointers to the pool, so that a window of them
/// need not wait for the peer to read.
const SHORT_PACKET: usize = 508;
const POINTER_ROOM: usize = 6 << 10;
/// These bytes count as a packet in a poll's budget, so that sending gets its turn in between.
const BUDGETED_BYTES: usize = 2048;
/// Watching a longer answer would take its lines from the peer while it writes them.
const WATCHED_LINES: u8 = 4;

/// How we learn of a peer's next record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Attention {
    /// Every poll looks at its ring.
    Watched,
    /// It was asked to ring the bell at this time, and is watched until it must have seen that.
    Asked(Instant),
    /// It will ring the bell.
    Idle,
}

/// The peer has written nonsense.
pub(super) struct Corrupt;

#[derive(Debug)]
pub(super) struct Channel {
    pub(super) outbox: Outbox,
    pub(super) writer: Writer,
    pub(super) inbox: Inbox,
    reader: Reader,
    /// Owed after every record until the peer has answered.
    pub(super) duty: Duty,
    pub(super) held: Held,
    /// Whether long packets are written with streaming stores. Between cores that share no cache, an
    /// ordinary store must first take its line back from the reader.
    pub(super) streaming: Trial,
    pub(super) imports: Box<Imports>,
    pub(super) offers: Box<Offers>,
    pub(super) connection: u32,
    pub(super) attention: Attention,
    request: Request,
    /// The reader's position at the last review.
    reviewed: Position,
    /// Whether a record has been written since the last was read.
    has_written: bool,
    /// Whether one had been before this poll, so that what comes is no stream that we keep up with.
    is_answered: bool,
    /// The lines beyond its first of the last record that a poll began with. The next, and any
    /// answer, are likely to be as long.
    further_lines: u8,
    /// How far the peer had read when a packet was refused, until the caller is told of room.
    pub(super) refused_at: Option<Position>,
}

impl Channel {
    pub(super) fn new(outbox: Outbox, held: Held, connection: u32) -> Self {
        Self {
            writer: Writer::new(&outbox.post),
            inbox: Inbox::default(),
            reader: Reader::new(&outbox.post),
            outbox,
            duty: Duty::OWED,
            held,
            streaming: Trial::default(),
            imports: Box::default(),
            offers: Box::default(),
            connection,
            attention: Attention::Idle,
            request: Request::default(),
            reviewed: 0,
            has_written: false,
            is_answered: false,
            further_lines: 0,
            refused_at: None,
        }
    }

    /// Tells the peer that we hang up on purpose, and that no offer stands.
    pub(super) fn close(&self) {
        self.outbox.post.control().closed.0.store(1, Ordering::Release);
        fence(Ordering::SeqCst);
    }

    /// Whether the peer has hung up without reading the last record. It is then asked after each.
    pub(super) fn was_abandoned(&mut self) -> bool {
        self.inbox.post.control().closed.0.load(Ordering::Acquire) != 0 && {
            self.duty = Duty::OWED;
            self.refresh();
            self.read_up_to() != self.writer.position()
        }
    }

    /// Puts a packet whose header has at least a word in the ring, if there is known to be room.
    #[inline(always)]
    pub(super) fn write(&mut self, header: &[u8], payload: View<'_>) -> bool {
        // In the pieces that a compact header was stored in, or the loads would wait for the stores.
        let Some((&kind, rest)) = header.split_first_chunk::<4>() else { return false };
        let len = header.len() + payload.len();
        let Some(room) = self.writer.reserve(&self.outbox.post, len) else { return false };
        let mut body = self.outbox.body(room.offset, len);
        body.write(kind);
        body.copy_from(rest.into());
        body.skip(rest.len()).copy_from(payload);
        self.publish(room, false);
        true
    }

    /// As [`write`](Self::write), for a packet of `len` bytes whose payload is in parts.
    pub(super) fn write_parts(&mut self, header: &[u8], parts: &[View<'_>], len: usize) -> bool {
        let Some(room) = self.writer.reserve(&self.outbox.post, len) else { return false };
        let mut body = self.outbox.body(room.offset, len);
        body.copy_from(header.into());
        body.skip(header.len()).gather(parts, Copier::new(false, false));
        self.publish(room, false);
        true
    }

    #[inline]
    pub(super) fn publish(&mut self, room: Room, marked: bool) {
        self.writer.publish(&self.outbox.post, room, marked);
        // A peer that answers each packet is waiting on the next line, so that one is left to it.
        if self.has_written {
            self.claim_ahead(room);
        } else {
            self.has_written = true;
        }
    }

    /// Starts to take the lines for a stream's next records from the reader's cache. Record by record,
    /// each would wait for the one before, since stores leave a core in order.
    #[inline]
    fn claim_ahead(&mut self, last: Room) {
        let mut onward = self.outbox.body(last.offset, MAX_PACKET);
        if last.span() == UNIT as u32 {
            // A reader that keeps up has taken the next line back since it was claimed.
            onward.reborrow().skip(LINE).claim_line();
            return onward.skip(WRITE_AHEAD).claim_line();
        }
        let lines = (last.span() as usize).min(RING_PACKET).div_ceil(LINE);
        (lines..2 * lines).for_each(|line| onward.reborrow().skip(line * LINE).claim_line());
    }

    /// Whether a packet may go in the ring itself, as full as that is known to be.
    #[inline]
    pub(super) fn may_fill(&self, len: usize) -> bool {
        len <= SHORT_PACKET || self.writer.free() >= POINTER_ROOM
    }

    /// Whether the peer has asked to hear of the record just written.
    #[inline]
    pub(super) fn owes_ring(&mut self) -> bool {
        self.duty.after_writing(&self.inbox.post.control().request.0)
    }

    /// How far the peer had read at the last [`refresh`](Self::refresh).
    pub(super) fn read_up_to(&self) -> Position {
        self.writer.read_up_to(&self.outbox.post)
    }

    /// Learns how far the peer has read.
    pub(super) fn refresh(&mut self) {
        self.writer.refresh(&self.outbox.post, &self.inbox.post.control().consumed.0);
    }

    #[inline]
    pub(super) fn front(&self) -> Option<Record> {
        self.reader.front(&self.inbox.post)
    }

    pub(super) fn has_records(&self) -> bool {
        self.front().is_some()
    }

    /// Gives `sink` the packets from the `front` on, while `budget`, which is not zero, lasts.
    /// [`report`](Self::report) must follow.
    #[inline]
    pub(super) fn read(
        &mut self,
        front: Record,
        budget: &mut usize,
        from: PeerSlot,
        sink: &mut impl Sink,
    ) -> Result<(), Corrupt> {
        // Most polls find one short packet, which need not pay for setting up a burst.
        if front.len <= MAX_PACKET {
            self.reader = self.reader.past(front.len);
            *budget -= 1;
            sink.packet(from, self.inbox.body(front));
            if !self.has_records() {
                return Ok(());
            }
        }
        self.read_burst(budget, from, sink)
    }

    #[inline(never)]
    fn read_burst(
        &mut self,
        budget: &mut usize,
        from: PeerSlot,
        sink: &mut impl Sink,
    ) -> Result<(), Corrupt> {
        let Self { inbox, outbox, reader, is_answered, .. } = self;
        let mut packets = Packets {
            inbox,
            outbox,
            reader: *reader,
            budget: *budget,
            prefetches: *is_answered,
            is_corrupt: false,
        };
        sink.packets(from, &mut packets);
        *reader = packets.reader;
        *budget = packets.budget;
        if packets.is_corrupt { Err(Corrupt) } else { Ok(()) }
    }

    /// Starts to take the line that an answer would go in from the peer, who is watching it. That
    /// lasts about as long as dealing with a packet, and so the two overlap.
    #[inline]
    pub(super) fn prepare_answer(&mut self, asked: Record) {
        self.is_answered = std::mem::take(&mut self.has_written);
        self.further_lines = 0;
        self.outbox.body(self.writer.position(), 0).claim_line();
        if (LINE - BODY + 1..=RING_PACKET).contains(&asked.len) {
            self.further_lines = ((BODY + asked.len - 1) / LINE) as u8;
            let mut answer = self.outbox.body(self.writer.position(), MAX_PACKET);
            lines_after_first(self.further_lines)
                .for_each(|at| answer.reborrow().skip(at).claim_line());
        }
    }

    /// Watches all the lines of an answer, so that they cross together and not after the first. In
    /// a stream that would only take them from their writer.
    #[inline]
    pub(super) fn await_record(&self) {
        if (1..=WATCHED_LINES).contains(&self.further_lines) && self.has_written {
            let answer =
                self.inbox.body(Record { offset: self.reader.position(), len: MAX_PACKET });
            lines_after_first(self.further_lines).for_each(|at| answer.skip(at).prefetch_line());
        }
    }

    /// Lets the peer reuse what has been read. True if it has asked to hear of that.
    #[inline]
    pub(super) fn report(&mut self) -> bool {
        self.reader.report(&self.outbox.post.control().consumed.0);
        self.duty.after_reading(&self.inbox.post.control().request.0)
    }

    /// Whether anything was read since the last call.
    pub(super) fn was_busy(&mut self) -> bool {
        std::mem::replace(&mut self.reviewed, self.reader.position()) != self.reviewed
    }

    /// Asks the peer to ring the bell at its next record and, after a refusal, when it makes room.
    pub(super) fn ask(&mut self, now: Instant) {
        self.request.make(&self.outbox.post.control().request.0, self.refused_at.is_some());
        self.attention = Attention::Asked(now);
    }

    /// Whether the peer has made room since a packet was refused. True once for each refusal.
    pub(super) fn take_room(&mut self) -> bool {
        self.refused_at.is_some() && {
            self.refresh();
            let read_up_to = self.read_up_to();
            self.refused_at.take_if(|&mut at| at != read_up_to).is_some()
        }
    }
}

#[inline]
fn lines_after_first(count: u8) -> impl Iterator<Item = usize> {
    (0..usize::from(count)).map(|line| (line + 1) * LINE)
}

/// Reads a ring.
struct Packets<'a> {
    inbox: &'a Inbox,
    outbox: &'a Outbox,
    reader: Reader,
    budget: usize,
    prefetches: bool,
    is_corrupt: bool,
}

impl<'a> Iterator for Packets<'a> {
    type Item = View<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<View<'a>> {
        let front = self.reader.front(&self.inbox.post)?;
        self.budget = self.budget.checked_sub(1)?;
        if front.len <= UNIT - BODY {
            self.inbox.body(Record { len: MAX_PACKET, ..front }).skip(READ_AHEAD).prefetch_line();
        } else if front.len > MAX_PACKET {
            std::hint::cold_path();
            let packet = pooled(self.inbox, self.outbox, self.reader, front, self.prefetches);
            self.is_corrupt |= packet.is_none();
            self.budget = self.budget.saturating_sub(packet?.len() / BUDGETED_BYTES);
            self.reader = self.reader.past(MARKED_LEN);
            return packet;
        }
        self.reader = self.reader.past(front.len);
        Some(self.inbox.body(front))
    }
}

/// The packet in the peer's pool that the record at the front points to.
#[inline(never)]
fn pooled<'a>(
    inbox: &'a Inbox,
    outbox: &Outbox,
    reader: Reader,
    front: Record,
    prefetches: bool,
) -> Option<View<'a>> {
    // Long packets take time, and their sender may be waiting for the last one's room.
    reader.report(&outbox.post.control().consumed.0);
    let packet = inbox.pooled(front);
    if !prefetches {
        return packet;
    }
    packet.inspect(|it| it.take(FRONT).prefetch());
    let next = reader.past(MARKED_LEN).front(&inbox.post).filter(|it| it.len > MAX_PACKET);
    let next = next.and_then(|it| inbox.pooled(it)).filter(|it| it.len() <= MIDDLING);
    next.inspect(|it| it.take(NEXT_FRONT).prefetch());
    packet
}

/// The channels, by slot.
#[derive(Debug)]
pub(super) struct Channels(pub(super) Table<Option<Channel>>);

impl Channels {
    #[inline]
    pub(super) fn get(&self, slot: u32) -> Option<&Channel> {
        self.0.get(slot as usize)?.as_ref()
    }

    #[inline]
    pub(super) fn get_mut(&mut self, slot: u32) -> Option<&mut Channel> {
        self.0.get_mut(slot as usize)?.as_mut()
    }
}
