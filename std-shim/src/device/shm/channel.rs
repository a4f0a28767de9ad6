//! The pair of rings behind an open slot.

use std::time::Instant;

use cambric_core::storage::Table;
use cambric_core::storage::bell::{Duty, Request};
use cambric_core::storage::record_ring::{Front, Position, Reader, Writer};
use cambric_hal::{PeerSlot, Sink, Verdict, View};

use super::chunks::Held;
use super::copy::Tuner;
use super::direct::Imports;
use super::layout::{Inbox, Outbox};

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

/// Why a channel stopped reading.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stop {
    Empty,
    Budget,
    Corrupt,
}

#[derive(Debug)]
pub(super) struct Channel {
    pub(super) outbox: Outbox,
    pub(super) writer: Writer,
    /// The peer's memory, once it has greeted us.
    pub(super) inbox: Option<Inbox>,
    reader: Reader,
    duty: Duty,
    pub(super) held: Held,
    pub(super) tuner: Tuner,
    pub(super) imports: Imports,
    pub(super) connection: u32,
    pub(super) attention: Attention,
    request: Request,
    /// The reader's position at the last review.
    reviewed: Position,
    /// How far the peer had read when a packet was refused, until the caller is told of room.
    pub(super) refused_at: Option<Position>,
}

impl Channel {
    pub(super) fn new(outbox: Outbox, connection: u32) -> Self {
        Self {
            outbox,
            writer: Writer::default(),
            inbox: None,
            reader: Reader::default(),
            duty: Duty::default(),
            held: Held::default(),
            tuner: Tuner::new(),
            imports: Imports::default(),
            connection,
            attention: Attention::Idle,
            request: Request::default(),
            reviewed: 0,
            refused_at: None,
        }
    }

    /// Puts a packet in the ring, if there is known to be room.
    #[inline(always)]
    pub(super) fn write(&mut self, header: &[u8], payload: View<'_>, marked: bool) -> bool {
        let len = header.len() + payload.len();
        let Some(line) = self.writer.reserve(&self.outbox.post, len) else { return false };
        let mut body = self.outbox.body(line, len);
        body.copy_from(header.into());
        body.skip(header.len()).copy_from(payload);
        self.writer.publish(&self.outbox.post, len, marked);
        true
    }

    /// Whether the peer has asked to hear of the record just written.
    #[inline(always)]
    pub(super) fn owes_ring(&mut self) -> bool {
        let Some(inbox) = &self.inbox else { return false };
        self.duty.after_writing(&inbox.post.control().request.0)
    }

    /// Learns how far the peer has read.
    pub(super) fn refresh(&mut self) {
        if let Some(inbox) = &self.inbox {
            self.writer.refresh(&inbox.post.control().consumed.0);
        }
    }

    /// Whether [`read`](Self::read) has anything to do.
    #[inline(always)]
    pub(super) fn has_records(&self) -> bool {
        self.inbox.as_ref().is_some_and(|inbox| !self.reader.is_empty(&inbox.post))
    }

    /// Hands packets to `sink` while `budget`, which is not zero, lasts. Also says whether the
    /// peer has asked to hear of the room that this makes.
    #[inline(always)]
    pub(super) fn read(
        &mut self,
        slot: PeerSlot,
        budget: &mut usize,
        sink: &mut impl Sink,
    ) -> (Stop, bool) {
        let Some(inbox) = &self.inbox else { return (Stop::Empty, false) };
        let stop = loop {
            match self.reader.front(&inbox.post) {
                Front::Empty => break Stop::Empty,
                Front::Corrupt => break Stop::Corrupt,
                Front::Skipped => {}
                Front::Record(record) => {
                    let Some(packet) = inbox.packet(record) else { break Stop::Corrupt };
                    if sink.packet(slot, packet) == Verdict::Later {
                        break Stop::Empty;
                    }
                    self.reader.consume(record);
                    // At once, since the sender is probably waiting to fill the chunk again.
                    if record.marked {
                        self.reader.report(&self.outbox.post.control().consumed.0);
                    }
                }
            }
            *budget -= 1;
            if *budget == 0 {
                break Stop::Budget;
            }
        };
        self.reader.report(&self.outbox.post.control().consumed.0);
        (stop, self.duty.after_reading(&inbox.post.control().request.0))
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
            self.refused_at.take_if(|&mut at| at != self.writer.read_up_to()).is_some()
        }
    }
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
