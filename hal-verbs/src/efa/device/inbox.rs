//! Receive buffers: posted, filled, offered to the engine, and posted again.
#![allow(unsafe_code)]

use core::mem;

use cambric_hal::{Error, Incident, MemorySource, PeerSlot, Sink, Verdict, View};

use super::card::Card;
use super::peers::Peers;
use super::queues::{Driver, Queues};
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
    mailboxes: Box<[Receive]>,
    /// What the engine had no room for, oldest first. Once every buffer is here, senders meet
    /// receiver-not-ready.
    deferred: Vec<Completion>,
    /// Whether the engine has taken something since it was last offered all of `deferred`.
    pub(super) has_changed: bool,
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
        let describe = |id: u32| Receive::new(id as u16, span_of(buffers.sge(id)));
        let mailboxes: Box<[_]> = buffers.all().map(describe).collect();
        for mailbox in &mailboxes {
            // SAFETY: there are as many buffers as the depth. Dropping them deregisters them first.
            unsafe { queues.any().post_receive(mailbox) };
        }
        queues.any().flush_receives();
        let deferred = Vec::with_capacity(count as usize);
        Ok(Self { buffers, mailboxes, deferred, has_changed: false })
    }

    /// Whether a completed receive is one of these, or used up none.
    pub(super) fn owns(&self, done: &Completion) -> bool {
        usize::from(done.id()) < self.mailboxes.len() || done.arrival().is_unsolicited
    }

    /// The buffer and the packet in it, if that is what a completion is of.
    #[inline]
    pub(super) fn packet(&self, done: &Completion) -> Option<(&Receive, View<'_>)> {
        let (len, receive) = (done.packet_len()?, self.mailboxes.get(usize::from(done.id()))?);
        // SAFETY: the card has put this many bytes in the buffer, and has finished with it.
        Some((receive, unsafe { View::from_raw(start_of(receive.buffer()), len as usize) }))
    }

    /// Offers the engine what a receive that it [owns](Self::owns) has brought, and posts its
    /// buffer again if that is taken.
    pub(super) fn offer(
        &mut self,
        done: &Completion,
        driver: &mut dyn Driver,
        peers: &mut Peers,
        sink: &mut impl Sink,
    ) -> Verdict {
        let verdict = match self.packet(done) {
            Some((_, packet)) => offer_packet(peers.find(done), packet, sink),
            None => offer_immediate(done, peers, sink),
        };
        // A queue pair that has stopped would flush the buffer again, for ever.
        let is_used = !done.arrival().is_unsolicited && done.status() != Status::FLUSHED;
        if verdict == Verdict::Taken && is_used {
            // SAFETY: its receive has finished. Dropping the buffers deregisters them first.
            unsafe { driver.post_receive(&self.mailboxes[usize::from(done.id())]) };
        }
        self.has_changed |= verdict == Verdict::Taken;
        verdict
    }

    /// Keeps what the engine had no room for.
    pub(super) fn defer(&mut self, done: Completion) {
        self.deferred.push(done);
    }

    pub(super) fn has_deferred(&self) -> bool {
        !self.deferred.is_empty()
    }

    /// Offers what was deferred, until `budget` have been taken. Returns what is left of that.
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

#[inline]
pub(super) fn offer_packet(
    from: Option<PeerSlot>,
    packet: View<'_>,
    sink: &mut impl Sink,
) -> Verdict {
    match from {
        Some(slot) => sink.packet(slot, packet),
        None => sink.unidentified(packet),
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
