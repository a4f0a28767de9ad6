//! The pair of rings behind an open slot.

use std::time::Instant;

use cambric_core::storage::Table;
use cambric_core::storage::bell::{Duty, Request};
use cambric_core::storage::record_ring::{Front, LINE, Position, Reader, Record, Writer};
use cambric_hal::View;

use super::chunks::Held;
use super::copy::{claim, prefetch};
use super::direct::Imports;
use super::layout::{Inbox, Outbox};
use super::tuner::Tuner;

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

/// Why reading stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stop {
    /// The ring is empty, or the budget is spent.
    Done,
    /// A packet was not taken, and stays.
    Refused,
    /// The peer has written nonsense.
    Corrupt,
}

#[derive(Debug)]
pub(super) struct Channel {
    pub(super) outbox: Outbox,
    pub(super) writer: Writer,
    pub(super) inbox: Inbox,
    reader: Reader,
    /// Owed after every record until the peer has answered.
    pub(super) duty: Duty,
    pub(super) held: Held,
    pub(super) tuner: Tuner,
    pub(super) imports: Box<Imports>,
    pub(super) connection: u32,
    pub(super) attention: Attention,
    request: Request,
    /// The reader's position at the last review.
    reviewed: Position,
    /// The reader's position when the writer last began a stretch.
    heard: Position,
    /// How far the peer had read when a packet was refused, until the caller is told of room.
    pub(super) refused_at: Option<Position>,
}

impl Channel {
    pub(super) fn new(outbox: Outbox, connection: u32) -> Self {
        Self {
            writer: Writer::new(&outbox.post),
            inbox: Inbox::default(),
            reader: Reader::new(&outbox.post),
            outbox,
            duty: Duty::OWED,
            held: Held::default(),
            tuner: Tuner::new(),
            imports: Box::default(),
            connection,
            attention: Attention::Idle,
            request: Request::default(),
            reviewed: 0,
            heard: 0,
            refused_at: None,
        }
    }

    /// Puts a packet in the ring, if there is known to be room.
    #[inline(always)]
    pub(super) fn write(&mut self, header: &[u8], payload: View<'_>, marked: bool) -> bool {
        let len = header.len() + payload.len();
        let Some(offset) = self.writer.reserve(&self.outbox.post, len) else { return false };
        let mut body = self.outbox.body(offset, len);
        body.copy_from(header.into());
        body.skip(header.len()).copy_from(payload);
        self.writer.publish(&self.outbox.post, len, marked);
        if self.writer.begins_stretch(len) {
            self.claim_if_streaming();
        }
        true
    }

    /// A peer that answers each packet is waiting on the next line, so that one is left to it.
    #[cold]
    #[inline(never)]
    fn claim_if_streaming(&mut self) {
        let before = std::mem::replace(&mut self.heard, self.reader.position());
        if self.heard.wrapping_sub(before) <= LINE as u32 {
            self.writer.claim_stretch(&self.outbox.post);
        }
    }

    /// Whether the peer has asked to hear of the record just written.
    #[inline(always)]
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

    /// Whether [`read`](Self::read) has anything to do.
    #[inline(always)]
    pub(super) fn has_records(&self) -> bool {
        !self.reader.is_empty(&self.inbox.post)
    }

    /// Offers packets to `take` while `budget`, which is not zero, lasts. [`report`](Self::report)
    /// must follow.
    #[inline(always)]
    pub(super) fn read(
        &mut self,
        budget: &mut usize,
        mut take: impl FnMut(View<'_>) -> bool,
    ) -> Stop {
        let Self { inbox, outbox, reader, .. } = self;
        loop {
            let (packet, after) = match reader.short_front(&inbox.post) {
                Some(Front::Record(record)) => (inbox.body(record), reader.past(record)),
                Some(_) => return Stop::Done,
                None => match long_front(reader, inbox, outbox) {
                    Ok((record, packet)) => (packet, reader.past(record)),
                    Err(Front::Corrupt) => return Stop::Corrupt,
                    Err(_) => return Stop::Done,
                },
            };
            if !take(packet) {
                return Stop::Refused;
            }
            *reader = after;
            *budget -= 1;
            if *budget == 0 {
                return Stop::Done;
            }
        }
    }

    /// Starts to take the line that an answer would go in from the peer, who is watching it. That
    /// lasts about as long as dealing with a packet, and so the two overlap.
    #[inline(always)]
    pub(super) fn prepare_answer(&mut self) {
        claim(self.outbox.body(self.writer.position(), 0));
    }

    /// Lets the peer reuse what has been read. True if it has asked to hear of that.
    #[inline(always)]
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

/// The next record and its packet, where that is not a short one.
#[inline(always)]
fn long_front<'a>(
    reader: &mut Reader,
    inbox: &'a Inbox,
    outbox: &Outbox,
) -> Result<(Record, View<'a>), Front> {
    let mut front = reader.front(&inbox.post);
    if front == Front::Skipped {
        front = reader.front(&inbox.post);
    }
    let Front::Record(record) = front else { return Err(front) };
    let packet = inbox.packet(record).ok_or(Front::Corrupt)?;
    if record.marked {
        // Long packets take time, and their sender may be waiting for the last one's room.
        reader.report(&outbox.post.control().consumed.0);
        prefetch(packet);
    }
    Ok((record, packet))
}

/// The channels, by slot.
#[derive(Debug)]
pub(super) struct Channels(pub(super) Table<Option<Channel>>);

impl Channels {
    #[inline(always)]
    pub(super) fn get(&self, slot: u32) -> Option<&Channel> {
        self.0.get(slot as usize)?.as_ref()
    }

    #[inline(always)]
    pub(super) fn get_mut(&mut self, slot: u32) -> Option<&mut Channel> {
        self.0.get_mut(slot as usize)?.as_mut()
    }
}
