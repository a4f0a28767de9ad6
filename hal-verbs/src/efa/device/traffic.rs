//! What is under way on a queue pair, and the completions that end it.

use core::hint::cold_path;

use cambric_hal::{Error, Instant, Landed, PeerSlot, Sink};

use super::inbox::{Inbox, ring_order};
use super::landing::Landing;
use super::outbox::Outbox;
use super::peers::Peers;
use super::queues::Driver;
use crate::efa::ring::Completion;

pub(super) struct Traffic {
    pub(super) outbox: Outbox,
    pub(super) inbox: Inbox,
    pub(super) landing: Landing,
    pub(super) peers: Peers,
    pub(super) failures: Vec<Failure>,
    /// How many receives can be posted, on both queue pairs together.
    pub(super) receives: usize,
    /// The time of the last poll.
    pub(super) now: Instant,
}

/// A peer that is down, and is not yet reported so.
pub(super) struct Failure {
    pub(super) slot: PeerSlot,
    pub(super) cause: Error,
    /// How many more completions may still be its packets.
    pub(super) horizon: usize,
}

impl Traffic {
    /// Deals with completions until `budget` of them were receives. Sends cost no budget: there
    /// are only so many, and none is posted meanwhile.
    #[inline(always)]
    pub(super) fn poll(
        &mut self,
        driver: &mut impl Driver,
        mut budget: usize,
        sink: &mut impl Sink,
    ) {
        driver.flush_sends();
        if self.inbox.has_deferred() {
            budget = self.inbox.offer_again(budget, driver, &mut self.peers, sink);
        }
        let mut left = budget;
        while left > 0
            && let Some(done) = driver.pop()
        {
            if !done.is_receive() {
                let (id, status) = (done.id(), done.status());
                let lost = self.outbox.complete(id, status, &mut self.peers, self.now, sink);
                if let Some((slot, cause)) = lost {
                    cold_path();
                    let horizon = self.receives + (budget - left);
                    self.failures.push(Failure { slot, cause, horizon });
                }
                continue;
            }
            left -= 1;
            match self.inbox.has_packet(&done) {
                true => self.inbox.complete(&done, driver, &mut self.peers, sink),
                false => self.complete_other_receive(&{ done }, driver, sink),
            }
        }
        driver.replenish();
        if !self.failures.is_empty() {
            cold_path();
            let polled = if driver.is_empty() { usize::MAX } else { budget - left };
            self.failures.iter_mut().for_each(|it| it.horizon = it.horizon.saturating_sub(polled));
            self.report_failures(sink);
        }
    }

    /// Out of line, it leaves the registers to the loop over the rings.
    #[inline(never)]
    pub(super) fn poll_apart(
        &mut self,
        driver: &mut impl Driver,
        budget: usize,
        sink: &mut impl Sink,
    ) {
        self.poll(driver, budget, sink);
    }

    /// An immediate, a zero-copy message, or a receive that has failed.
    #[cold]
    #[inline(never)]
    fn complete_other_receive(
        &mut self,
        done: &Completion,
        driver: &mut dyn Driver,
        sink: &mut impl Sink,
    ) {
        if self.inbox.owns(done) {
            return self.inbox.complete(done, driver, &mut self.peers, sink);
        }
        let (from, arrival) = (self.peers.find(done), done.arrival());
        let landed = Landed::new(from, arrival.len as usize, arrival.immediate.map(ring_order));
        self.landing.complete(done.id(), done.status(), landed, sink);
    }

    /// Reports the failed peers whose packets have all been handed over.
    #[inline(never)]
    fn report_failures(&mut self, sink: &mut impl Sink) {
        while let Some(&Failure { slot, cause, .. }) = self.failures.iter().find(|failure| {
            failure.horizon == 0 && !self.inbox.has_deferred_from(failure.slot, &mut self.peers)
        }) {
            self.close(slot);
            sink.down(slot, cause);
        }
    }

    /// Whether a poll would report something, even with no new completion.
    pub(super) fn has_news(&mut self) -> bool {
        let is_reportable =
            |failure: &Failure| !self.inbox.has_deferred_from(failure.slot, &mut self.peers);
        self.failures.iter().any(is_reportable)
            || self.inbox.is_worth_offering()
            || self.outbox.due <= self.now
    }

    pub(super) fn close(&mut self, slot: PeerSlot) {
        if let Some(peer) = self.peers.remove(slot) {
            self.failures.retain(|failure| failure.slot != slot);
            self.outbox.orphan(slot, peer);
        }
    }

    /// Ends everything, in a process whose memory the card does not reach.
    #[cold]
    #[inline(never)]
    pub(super) fn abandon(&mut self, cause: Error, sink: &mut impl Sink) {
        self.outbox.abandon(cause, &mut self.peers, sink);
        while let Some(slot) = self.peers.any() {
            self.close(slot);
            sink.down(slot, cause);
        }
    }
}
