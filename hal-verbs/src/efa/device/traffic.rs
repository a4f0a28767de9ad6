//! What is under way on a queue pair, and the completions that end it.
#![allow(unsafe_code)]

use cambric_hal::{Error, Full, Instant, Landed, PeerSlot, Sink, Verdict};

use super::inbox::{Inbox, offer_packet, ring_order};
use super::landing::Landing;
use super::outbox::{Outbox, Share, Ticket};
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
    /// Whether anything may be deferred, refused or failed, so that a poll tests only this.
    pub(super) has_chores: bool,
}

/// A peer that is down, and is not yet reported so.
pub(super) struct Failure {
    pub(super) slot: PeerSlot,
    pub(super) cause: Error,
    /// How many more completions may still be its packets.
    pub(super) horizon: usize,
}

impl Traffic {
    #[inline]
    pub(super) fn admit(&mut self, slot: PeerSlot, share: Share) -> Result<Ticket<'_>, Full> {
        self.outbox.admit(&mut self.peers, slot, share, &mut self.has_chores)
    }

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
        if self.has_chores {
            budget = self.begin_chores(driver, budget, sink);
        }
        while let Some(done) = driver.peek() {
            if done.is_sent() {
                self.outbox.complete(done.id(), &mut self.peers, sink);
                driver.advance();
                continue;
            }
            let Some(left) = budget.checked_sub(1) else { break };
            budget = left;
            match self.inbox.packet(done) {
                None => budget += usize::from(!self.complete_other(&{ *done }, driver, sink)),
                Some((receive, packet)) => {
                    match offer_packet(done, packet, &mut self.peers, sink) {
                        Verdict::Later => self.defer(done),
                        Verdict::Taken => {
                            // SAFETY: its receive has finished, and the queues are dropped first.
                            unsafe { driver.post_receive(receive) };
                            self.inbox.has_changed = true;
                        }
                    }
                }
            }
            driver.advance();
        }
        if self.has_chores {
            self.end_chores(driver, sink);
        }
    }

    /// For verbs calls. Out of line, it leaves the registers to the loop over the rings.
    #[inline(never)]
    pub(super) fn poll_apart(
        &mut self,
        driver: &mut impl Driver,
        budget: usize,
        sink: &mut impl Sink,
    ) {
        self.poll(driver, budget, sink);
        driver.flush_receives();
    }

    #[cold]
    #[inline(never)]
    fn defer(&mut self, done: &Completion) {
        self.inbox.defer(*done);
        self.has_chores = true;
    }

    /// An immediate, a zero-copy message, or a request that has failed. Says whether it is a receive.
    #[cold]
    #[inline(never)]
    fn complete_other(
        &mut self,
        done: &Completion,
        driver: &mut dyn Driver,
        sink: &mut impl Sink,
    ) -> bool {
        let (id, status) = (done.id(), done.status());
        if !done.is_receive() {
            let lost = self.outbox.fail(id, status, &mut self.peers, self.now, sink);
            let horizon = self.receives;
            self.failures.extend(lost.map(|(slot, cause)| Failure { slot, cause, horizon }));
            self.has_chores = true;
        } else if self.inbox.owns(done) {
            if self.inbox.offer(done, driver, &mut self.peers, sink) == Verdict::Later {
                self.defer(done);
            }
        } else {
            let (from, arrival) = (self.peers.find(done), done.arrival());
            let landed = Landed::new(from, arrival.len as usize, arrival.immediate.map(ring_order));
            self.landing.complete(id, status, landed, sink);
        }
        done.is_receive()
    }

    /// Returns the budget that is left. The poll takes that many receives, or all that there are.
    #[cold]
    #[inline(never)]
    fn begin_chores(
        &mut self,
        driver: &mut dyn Driver,
        budget: usize,
        sink: &mut impl Sink,
    ) -> usize {
        let left = self.inbox.offer_again(budget, driver, &mut self.peers, sink);
        self.failures.iter_mut().for_each(|it| it.horizon = it.horizon.saturating_sub(left));
        left
    }

    #[cold]
    #[inline(never)]
    fn end_chores(&mut self, driver: &mut dyn Driver, sink: &mut impl Sink) {
        // The few receives that wait for others may be all that are not deferred.
        driver.flush_receives();
        if !self.failures.is_empty() && driver.peek().is_none() {
            self.failures.iter_mut().for_each(|it| it.horizon = 0);
        }
        self.report_failures(sink);
        self.outbox.retry(driver, &mut self.peers, self.now, sink);
        self.has_chores = self.inbox.has_deferred()
            || !self.failures.is_empty()
            || self.outbox.due != Instant::NEVER;
    }

    /// Reports the failed peers whose packets have all been handed over.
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
            self.has_chores = true;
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
