//! Decides which sockets a poll reads.

use std::mem::{self, MaybeUninit};
use std::time::Duration;

use cambric_hal::{Error, Instant, PeerSlot, Sink};

use super::peers::Stage;
use super::poller::{EVENTS_PER_LOOK, Events, Source};
use super::stream::Reading;
use super::{Tcp, open_peer};

/// A peer becomes the favourite when it alone has spoken this many times running.
const STREAK: u32 = 4;
/// It stops being so after this many polls without a word.
const PATIENCE: u32 = 2048;
/// While there is one, the other sockets are looked at after this many polls or this long.
const LOOK_POLLS: u64 = 16;
const LOOK_INTERVAL: Duration = Duration::from_micros(20);

/// The peer that spoke last. While it keeps speaking, its socket leaves the poller and is read
/// directly, which saves each packet a wake-up and a system call.
#[derive(Debug, Default)]
pub(super) struct Favourite {
    slot: u32,
    streak: u32,
    silent_polls: u32,
    next_look: Instant,
}

impl Favourite {
    fn get(&self) -> Option<u32> {
        (self.streak >= STREAK).then_some(self.slot)
    }

    pub(super) fn forget(&mut self, slot: u32) {
        if self.slot == slot {
            self.streak = 0;
        }
    }
}

impl Tcp {
    #[inline]
    pub(super) fn receive(&mut self, now: Instant, mut budget: usize, sink: &mut impl Sink) {
        self.now = now;
        let first_budget = budget;
        for _ in 0..self.backlogged.len() {
            let Some(slot) = (budget > 0).then(|| self.backlogged.pop()).flatten() else { break };
            self.serve(slot, &mut budget, sink);
        }
        if let Some(slot) = self.favourite.get() {
            let has_spoken = self.serve(slot, &mut budget, sink);
            self.favourite.silent_polls =
                if has_spoken { 0 } else { self.favourite.silent_polls + 1 };
            if self.favourite.silent_polls > PATIENCE {
                self.dismiss_favourite();
            }
            // What has just arrived is not kept waiting for the look, unless that is overdue.
            let is_due = self.polls.is_multiple_of(LOOK_POLLS) && budget == first_budget;
            if !is_due
                && now < self.favourite.next_look
                && !self.polls.is_multiple_of(4 * LOOK_POLLS)
            {
                return;
            }
        }
        self.favourite.next_look = now + LOOK_INTERVAL;
        self.look(budget, sink);
    }

    fn look(&mut self, mut budget: usize, sink: &mut impl Sink) {
        let mut events: Events = [MaybeUninit::uninit(); _];
        for (source, has_room) in self.poller.look(&mut events) {
            match source {
                Source::Listener => self.answer_door(sink),
                Source::Stranger(index) => self.hear_stranger(index, sink),
                Source::Peer(slot) => {
                    if has_room {
                        self.try_write(slot);
                    }
                    if self.serve(slot, &mut budget, sink) {
                        self.note_speaker(slot);
                    }
                }
            }
        }
    }

    /// Moves a slot on as far as its socket allows. Returns whether it delivered anything.
    #[inline]
    fn serve(&mut self, slot: u32, budget: &mut usize, sink: &mut impl Sink) -> bool {
        let Some(peer) = open_peer(&mut self.peers, slot) else { return false };
        match &peer.stage {
            Stage::Established(socket) => {
                match peer.inbox.receive(socket, PeerSlot(slot), budget, sink) {
                    Ok(Reading::Idle) => {}
                    Ok(Reading::Drained) => return true,
                    Ok(Reading::Interrupted) => {
                        self.backlogged.insert(slot);
                        return true;
                    }
                    Err(fault) => self.report_down(slot, fault.into(), sink),
                }
            }
            &Stage::Failed(cause) => self.report_down(slot, cause, sink),
            _ => self.continue_call(slot),
        }
        false
    }

    /// Empties the sockets while nobody polls, and says whether any had something. Bytes that wait
    /// in a sender's kernel would be lost if it exited.
    pub(super) fn hoard(&mut self) -> bool {
        let mut has_read = self.favourite.get().is_some_and(|slot| self.hoard_from(slot));
        let mut events: Events = [MaybeUninit::uninit(); _];
        // Sockets that have ended stay ready, so one look may show no others. The next goes on.
        for _ in 0..=self.peers.len() / EVENTS_PER_LOOK {
            let mut count = 0;
            for (source, _) in self.poller.look(&mut events) {
                count += 1;
                has_read |= matches!(source, Source::Peer(slot) if self.hoard_from(slot));
            }
            if count < EVENTS_PER_LOOK {
                break;
            }
        }
        has_read
    }

    fn hoard_from(&mut self, slot: u32) -> bool {
        let has_read = open_peer(&mut self.peers, slot).is_some_and(
            |peer| matches!(&peer.stage, Stage::Established(socket) if peer.inbox.hoard(socket)),
        );
        if has_read {
            self.backlogged.insert(slot);
        }
        has_read
    }

    /// Whether the wait descriptor is readable.
    pub(super) fn has_news(&self) -> bool {
        self.poller.look(&mut [MaybeUninit::uninit(); _]).next().is_some()
    }

    #[cold]
    pub(super) fn report_down(&mut self, slot: u32, cause: Error, sink: &mut impl Sink) {
        self.remove(slot, cause);
        self.report_tokens(sink);
        sink.down(PeerSlot(slot), cause);
    }

    fn note_speaker(&mut self, slot: u32) {
        if self.favourite.slot != slot {
            self.dismiss_favourite();
            self.favourite.slot = slot;
        }
        self.favourite.streak = self.favourite.streak.saturating_add(1);
        if self.favourite.streak == STREAK
            && let Some(peer) = open_peer(&mut self.peers, slot)
            && let (Stage::Established(socket), false) = (&peer.stage, peer.is_blocked)
        {
            self.favourite.silent_polls = 0;
            self.poller.remove(socket);
        }
    }

    pub(super) fn dismiss_favourite(&mut self) {
        if mem::take(&mut self.favourite.streak) >= STREAK {
            self.listen_to(self.favourite.slot);
        }
    }
}
