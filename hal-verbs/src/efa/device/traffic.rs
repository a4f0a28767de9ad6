//! What is under way on a queue pair, and the completions that end it.
#![allow(unsafe_code)]

use cambric_hal::{Error, Instant, Landed, PeerSlot, Sink, Verdict};

use super::inbox::{Inbox, offer_packet, ring_order};
use super::landing::Landing;
use super::outbox::Outbox;
use super::peers::Peers;
use super::queues::Driver;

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
    /// Deals with completions until `budget` of them were receives. Sends cost no budget: there
    /// are only so many, and none is posted meanwhile.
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
        let granted = budget;
        while !self.take_plain(driver, &mut budget, sink) {
            budget -= usize::from(self.complete_other(driver, sink));
            driver.advance();
        }
        self.inbox.has_changed |= budget < granted;
        if self.has_chores {
            self.end_chores(driver, sink);
        }
    }

    /// Deals with plain packets that have gone, or have come and are taken. Answers `false` if it
    /// has stopped at anything else that the budget allows.
    #[inline(always)]
    pub(super) fn take_plain(
        &mut self,
        driver: &mut impl Driver,
        budget: &mut usize,
        sink: &mut impl Sink,
    ) -> bool {
        while let Some(done) = driver.peek() {
            if done.is_sent() {
                if !self.outbox.finish_packet(done.id(), &mut self.peers) {
                    return false;
                }
            } else if *budget == 0 {
                break;
            } else if let from = self.peers.find(done)
                && let Some((receive, packet)) = self.inbox.packet(done)
                && offer_packet(from, packet, sink) == Verdict::Taken
            {
                // SAFETY: its receive has finished, and the queues are dropped first.
                unsafe { driver.post_receive(receive) };
                *budget -= 1;
            } else {
                return false;
            }
            driver.advance();
        }
        true
    }

    /// Frees the requests of packets that have gone, and makes more if they are still short.
    pub(super) fn make_room(&mut self, driver: &mut impl Driver) {
        let mut has_freed = false;
        while let Some(done) = driver.peek().filter(|done| done.is_sent())
            && self.outbox.finish_packet(done.id(), &mut self.peers)
        {
            driver.advance();
            has_freed = true;
        }
        // No completion will tell the peers that were refused.
        if has_freed || self.outbox.grow() {
            self.outbox.due = Instant::ZERO;
            self.has_chores = true;
        }
    }

    /// Deals with the completion that `take_plain` has stopped at. Says whether it is a receive.
    #[inline(never)]
    fn complete_other(&mut self, driver: &mut impl Driver, sink: &mut impl Sink) -> bool {
        let done = &{ *driver.peek().expect("it has not advanced") };
        let (id, status) = (done.id(), done.status());
        if done.is_sent() {
            self.outbox.finish(id, &Ok(()), &mut self.peers, sink);
        } else if !done.is_receive() {
            let lost = self.outbox.fail(id, status, &mut self.peers, self.now, sink);
            let horizon = self.receives;
            self.failures.extend(lost.map(|(slot, cause)| Failure { slot, cause, horizon }));
            self.has_chores = true;
        } else if self.inbox.owns(done) {
            if self.inbox.offer(done, driver, &mut self.peers, sink) == Verdict::Later {
                self.inbox.defer(*done);
                self.has_chores = true;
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
