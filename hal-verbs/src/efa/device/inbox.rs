//! Receive buffers: posted, filled, offered to the engine, and posted again.
#![allow(unsafe_code)]

use core::hint::cold_path;
use core::mem;

use cambric_hal::{Error, Incident, MemorySource, PeerSlot, Sink, Verdict};

use super::card::Card;
use super::peers::Peers;
use super::queues::Queues;
use super::span_of;
use crate::efa::Status;
use crate::efa::ring::Arrival;
use crate::object::ReceiveBuffers;

/// Turns an immediate into what a ring holds, or back. libfabric hands rdma-core a host-order
/// number where a big-endian one is due, so its peers must do the same.
pub(super) fn ring_order(immediate: u32) -> u32 {
    u32::from_be(immediate)
}

pub(super) struct Inbox {
    pub(super) buffers: ReceiveBuffers,
    /// What the engine had no room for, oldest first. Once every buffer is here, senders meet
    /// receiver-not-ready.
    deferred: Vec<(u16, Arrival)>,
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
        let inbox =
            Self { buffers, deferred: Vec::with_capacity(count as usize), has_changed: false };
        (0..count).for_each(|id| inbox.post(id as u16, queues));
        queues.replenish();
        Ok(inbox)
    }

    #[inline(always)]
    fn post(&self, id: u16, queues: &mut Queues) {
        // SAFETY: there are as many buffers as the depth. Dropping them deregisters them first.
        unsafe { queues.post_receive(id, span_of(self.buffers.sge(id.into()))) }
    }

    /// Posts the buffer that an arrival used up, if it did.
    #[inline(always)]
    fn replace(&self, id: u16, arrival: Arrival, queues: &mut Queues) {
        if !arrival.is_unsolicited {
            self.post(id, queues);
        }
    }

    /// Deals with a completed receive.
    #[inline(always)]
    pub(super) fn complete(
        &mut self,
        id: u16,
        status: Status,
        arrival: Arrival,
        queues: &mut Queues,
        peers: &mut Peers,
        sink: &mut impl Sink,
    ) {
        if status != Status::OK {
            sink.count(Incident::Dropped);
            // A queue pair that has stopped would flush the buffer again, for ever.
            if status != Status::FLUSHED {
                self.replace(id, arrival, queues);
            }
        } else if self.offer(id, arrival, peers, sink) == Verdict::Taken {
            self.has_changed = true;
            self.replace(id, arrival, queues);
        } else {
            cold_path();
            self.deferred.push((id, arrival));
        }
    }

    #[inline(always)]
    fn offer(&self, id: u16, arrival: Arrival, peers: &mut Peers, sink: &mut impl Sink) -> Verdict {
        let len = arrival.len as usize;
        // SAFETY: it is called for a packet, which the card has put in this buffer.
        let packet = || unsafe { self.buffers.view(id.into(), arrival.len) };
        match (peers.find(arrival.origin, arrival.qpn), arrival.immediate) {
            (Some(slot), None) => sink.packet(slot, packet()),
            (Some(slot), Some(data)) => sink.immediate(slot, ring_order(data), len),
            (None, None) => sink.unidentified(packet()),
            (None, Some(_)) => {
                sink.count(Incident::Dropped);
                Verdict::Taken
            }
        }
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
        queues: &mut Queues,
        peers: &mut Peers,
        sink: &mut impl Sink,
    ) -> usize {
        let (mut deferred, before) = (mem::take(&mut self.deferred), budget);
        deferred.retain(|&(id, arrival)| {
            let is_taken = budget > 0 && self.offer(id, arrival, peers, sink) == Verdict::Taken;
            if is_taken {
                budget -= 1;
                self.replace(id, arrival, queues);
            }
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
        self.deferred
            .iter()
            .any(|(_, arrival)| peers.find(arrival.origin, arrival.qpn) == Some(slot))
    }
}
