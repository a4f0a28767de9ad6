//! The pair of rings behind an open slot.

use std::sync::atomic::{Ordering, fence};
use std::time::Instant;

use cambric_core::storage::Table;
use cambric_core::storage::bell::{Duty, Request};
use cambric_core::storage::record_ring::{
    BODY, LINE, MARKED_LEN, Position, Reader, Record, Room, UNIT, Writer,
};
use cambric_hal::View;

use super::chunks::Held;
use super::direct::Imports;
use super::layout::{Inbox, MAX_PACKET, Outbox};
use super::offers::Offers;
use super::send::RING_PACKET;
use super::trial::Trial;

/// In a stream of the shortest records, how far ahead each end fetches lines. Any further, and the
/// other end would take them back.
const WRITE_AHEAD: u32 = 320;
const READ_AHEAD: u32 = 128;
/// How much of a pooled packet is fetched at once, so that its header and payload arrive together.
const FRONT: usize = 1024;
/// The next is fetched meanwhile too, unless it is long enough for the processor to see a stream.
const NEXT_FRONT: usize = 4096;
const MIDDLING: usize = 12 << 10;
/// These bytes count as a packet in a poll's budget, so that sending gets its turn in between.
const BUDGETED_BYTES: usize = 2048;
/// Watching a longer answer would take its lines from the peer while it writes them.
const WATCHED_LINES: u32 = 4;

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
    /// The lines beyond its first of the last record that a poll began with. The next, and any
    /// answer, are likely to be as long.
    further_lines: u32,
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
        body.skip(header.len()).gather(parts, false);
        self.publish(room, false);
        true
    }

    #[inline]
    pub(super) fn publish(&mut self, room: Room, marked: bool) {
        self.writer.publish(&self.outbox.post, room, marked);
        // A peer that answers each packet is waiting on the next line, so that one is left to it.
        if std::mem::replace(&mut self.has_written, true) {
            self.claim_ahead(room);
        }
    }

    /// Starts to take the lines for a stream's next records from the reader's cache. Record by record,
    /// each would wait for the one before, since stores leave a core in order.
    #[inline]
    fn claim_ahead(&mut self, last: Room) {
        if last.span() == UNIT as u32 {
            // A reader that keeps up has taken the next line back since it was claimed.
            self.outbox.body(last.offset + LINE as u32, 0).claim_line();
            return self.outbox.body(last.offset + WRITE_AHEAD, 0).claim_line();
        }
        for ahead in (0..last.span().min(RING_PACKET as u32)).step_by(LINE) {
            self.outbox.body(self.writer.position().wrapping_add(ahead), 0).claim_line();
        }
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

    /// Offers packets to `take`, from the `front` on, while `budget`, which is not zero, lasts.
    /// [`report`](Self::report) must follow.
    #[inline(always)]
    pub(super) fn read(
        &mut self,
        mut front: Record,
        budget: &mut usize,
        mut take: impl FnMut(View<'_>) -> bool,
    ) -> Result<(), Corrupt> {
        loop {
            let (packet, len) = match front.len {
                len @ ..=MAX_PACKET => (self.inbox.body(front), len),
                _ => {
                    let packet = self.pooled(front).ok_or(Corrupt)?;
                    *budget = budget.saturating_sub(packet.len() / BUDGETED_BYTES).max(1);
                    (packet, MARKED_LEN)
                }
            };
            if !take(packet) {
                return Ok(());
            }
            self.reader = self.reader.past(len);
            *budget -= 1;
            match self.front() {
                Some(next) if *budget > 0 => front = next,
                _ => return Ok(()),
            }
            if front.len <= UNIT - BODY {
                self.inbox
                    .body(Record { offset: front.offset + READ_AHEAD, len: 0 })
                    .prefetch_line();
            }
        }
    }

    #[inline(never)]
    fn pooled(&self, record: Record) -> Option<View<'_>> {
        // Long packets take time, and their sender may be waiting for the last one's room.
        self.reader.report(&self.outbox.post.control().consumed.0);
        let packet = self.inbox.pooled(record).inspect(|it| it.take(FRONT).prefetch());
        let next = self.reader.past(MARKED_LEN).front(&self.inbox.post);
        let next = next.filter(|it| it.len > MAX_PACKET).and_then(|it| self.inbox.pooled(it));
        next.filter(|it| it.len() <= MIDDLING).inspect(|it| it.take(NEXT_FRONT).prefetch());
        packet
    }

    /// Starts to take the line that an answer would go in from the peer, who is watching it. That
    /// lasts about as long as dealing with a packet, and so the two overlap.
    #[inline]
    pub(super) fn prepare_answer(&mut self, asked: Record) {
        self.has_written = false;
        self.outbox.body(self.writer.position(), 0).claim_line();
        self.further_lines = 0;
        if (LINE - BODY + 1..=RING_PACKET).contains(&asked.len) {
            self.further_lines = ((BODY + asked.len - 1) / LINE) as u32;
            self.lines_after(self.writer.position())
                .for_each(|at| self.outbox.body(at, 0).claim_line());
        }
    }

    /// Watches all the lines of an answer, so that they cross together and not after the first. In
    /// a stream that would only take them from their writer.
    #[inline]
    pub(super) fn await_record(&self) {
        if self.has_written && self.further_lines <= WATCHED_LINES {
            for offset in self.lines_after(self.reader.position()) {
                self.inbox.body(Record { offset, len: 0 }).prefetch_line();
            }
        }
    }

    #[inline]
    fn lines_after(&self, first: Position) -> impl Iterator<Item = Position> + use<> {
        (0..self.further_lines).map(move |line| first.wrapping_add((line + 1) * LINE as u32))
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
