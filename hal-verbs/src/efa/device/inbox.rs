//! Receive buffers: posted, filled, offered to the engine, and posted again.
#![allow(unsafe_code)]

use core::hint::cold_path;
use core::mem;

use cambric_hal::{Error, Incident, MemorySource, PeerSlot, Sink, Verdict, View};

use super::card::Card;
use super::peers::Peers;
use super::queues::{Driver, Mailbox, Queues};
use super::{span_of, start_of};
use crate::efa::Status;
use crate::efa::ring::{Completion, Receive};
use crate::object::ReceiveBuffers;

/// Turns an immediate into what a ring holds, or back. libfabric hands rdma-core a host-order
/// number where a big-endian one is due, so its peers must do the same.
pub(super) fn ring_order(immediate: u32) -> u32 {
    u32::from_be(immediate)
}

pub(super) struct Inbox {
    pub(super) buffers: ReceiveBuffers,
    /// By request id.
    mailboxes: Box<[Mailbox]>,
    /// What the engine had no room for, oldest first. Once every buffer is here, senders meet
    /// receiver-not-ready.
    deferred: Vec<Completion>,
    /// Whether the engine has taken something since it was last offered all of `deferred`.
    has_changed: bool,
}

impl Inbox {
    /// Makes the buffers and posts them. The queues must be dropped before the inbox.
    pub(super) fn new(
        card: &Card,
        source: &'static dyn MemorySource,
        queues: &mut Queues,
    ) -> Result<Self, Error> {
        let count = queues.shape().receives;
        let mut buffers = ReceiveBuffers::new(&card.domain, source, count, card.route.max_packet)?;
        buffers.grow_to(count)?;
        let describe = |id: u32| {
            let span = span_of(buffers.sge(id));
            Mailbox { entry: Receive::new(id as u16, span), span }
        };
        let mailboxes: Box<[_]> = buffers.all().map(describe).collect();
        for (id, mailbox) in (0..).zip(&mailboxes) {
            // SAFETY: there are as many buffers as the depth. Dropping them deregisters them first.
            unsafe { queues.any().post_receive(id, mailbox) };
        }
        queues.any().replenish();
        let deferred = Vec::with_capacity(count as usize);
        Ok(Self { buffers, mailboxes, deferred, has_changed: false })
    }

    /// Whether a completed receive is one of these, or used up none.
    pub(super) fn owns(&self, done: &Completion) -> bool {
        usize::from(done.id()) < self.mailboxes.len() || done.arrival().is_unsolicited
    }

    /// Whether it is one of these, and has brought a packet.
    #[inline]
    pub(super) fn has_packet(&self, done: &Completion) -> bool {
        usize::from(done.id()) < self.mailboxes.len() && done.packet_len().is_some()
    }

    /// Deals with a completed receive that it [owns](Self::owns).
    #[inline(always)]
    pub(super) fn complete(
        &mut self,
        done: &Completion,
        driver: &mut (impl Driver + ?Sized),
        peers: &mut Peers,
        sink: &mut impl Sink,
    ) {
        if self.offer(done, driver, peers, sink) == Verdict::Taken {
            self.has_changed = true;
        } else {
            cold_path();
            self.deferred.push(*done);
        }
    }

    /// Offers what arrived to the engine, and posts its buffer again if that takes it.
    #[inline(always)]
    fn offer(
        &self,
        done: &Completion,
        driver: &mut (impl Driver + ?Sized),
        peers: &mut Peers,
        sink: &mut impl Sink,
    ) -> Verdict {
        let mailbox = self.mailboxes.get(usize::from(done.id()));
        let (verdict, used) = match mailbox.zip(done.packet_len()) {
            Some((&Mailbox { span, .. }, len)) => {
                // SAFETY: the card has put the packet in this buffer, and has finished with it.
                let packet = unsafe { View::from_raw(start_of(span), len.min(span.len) as usize) };
                match peers.find(done) {
                    Some(slot) => (sink.packet(slot, packet), mailbox),
                    None => (sink.unidentified(packet), mailbox),
                }
            }
            // A queue pair that has stopped would flush the buffer again, for ever.
            None if done.arrival().is_unsolicited || done.status() == Status::FLUSHED => {
                (offer_immediate(done, peers, sink), None)
            }
            None => (offer_immediate(done, peers, sink), mailbox),
        };
        if let (Verdict::Taken, Some(mailbox)) = (verdict, used) {
            // SAFETY: its receive has finished. Dropping the buffers deregisters them first.
            unsafe { driver.post_receive(done.id(), mailbox) };
        }
        verdict
    }

    #[inline]
    pub(super) fn has_deferred(&self) -> bool {
        !self.deferred.is_empty()
    }

    /// Offers what was deferred, until `budget` have been taken. Returns what is left of that.
    #[cold]
    #[inline(never)]
    pub(super) fn offer_again(
        &mut self,
        mut budget: usize,
        driver: &mut dyn Driver,
        peers: &mut Peers,
        sink: &mut impl Sink,
    ) -> usize {
        let (mut deferred, before) = (mem::take(&mut self.deferred), budget);
        deferred.retain(|done| {
            let is_taken = budget > 0 && self.offer(done, driver, peers, sink) == Verdict::Taken;
            budget -= usize::from(is_taken);
            !is_taken
        });
        self.deferred = deferred;
        self.has_changed = budget < before || budget == 0;
        budget
    }

    /// Whether offering the deferred packets again might get one taken.
    pub(super) fn is_worth_offering(&self) -> bool {
        self.has_deferred() && self.has_changed
    }

    pub(super) fn has_deferred_from(&self, slot: PeerSlot, peers: &mut Peers) -> bool {
        self.deferred.iter().any(|done| peers.find(done) == Some(slot))
    }
}

/// Offers an immediate, or counts what has failed.
fn offer_immediate(done: &Completion, peers: &mut Peers, sink: &mut impl Sink) -> Verdict {
    let (status, arrival) = (done.status(), done.arrival());
    match arrival.immediate.filter(|_| status == Status::OK).zip(peers.find(done)) {
        Some((data, slot)) => sink.immediate(slot, ring_order(data), arrival.len as usize),
        None => {
            sink.count(Incident::Dropped);
            Verdict::Taken
        }
    }
}
