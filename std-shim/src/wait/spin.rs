//! How long to keep polling before a sleep, without keeping the core from those who need it.
//!
//! A peer that shares our core cannot answer while we spin, so a spin that finds nothing offers
//! the core up. If a stranger takes it for a whole time slice, sleeping is better: the kernel lets
//! a thread that wakes go first, but not one that has yielded.

use std::thread;
use std::time::Duration;

use cambric_core::Instant;

use crate::clock;

/// A little more than it takes to wake a peer, so that two that answer each other stay awake.
pub(super) const USUAL: Duration = Duration::from_micros(50);
/// A peer on a core of its own usually answers within this time, so the core is offered no more often.
const UNSHARED: Duration = Duration::from_micros(2);
/// An offer that takes longer than this was accepted, and the next is made at once.
const ACCEPTED: Duration = Duration::from_nanos(1500);
/// Losing the core for longer than this means that something else is computing on it.
pub(super) const SLICE: Duration = Duration::from_micros(500);
/// Spinning then stops for this many times the loss, so that trying it again costs little.
const PAUSE_PER_LOSS: u32 = 32;
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

pub(super) fn nanos(time: Duration) -> u64 {
    (Instant::ZERO + time).as_nanos()
}

#[derive(Debug, Default)]
pub(super) struct Spin {
    /// In nanoseconds, since it is added up in every round.
    pub(super) length: u64,
    started: Instant,
    paused_until: Instant,
    /// When the last offer of the core ended.
    pub(super) offered: Instant,
    pub(super) is_shared: bool,
}

impl Spin {
    /// Something has happened, so more may follow soon.
    pub(super) fn restart(&mut self, now: Instant) {
        self.started = now;
    }

    pub(super) fn is_on(&self, now: Instant) -> bool {
        now.as_nanos() < self.started.as_nanos().saturating_add(self.length)
            && now >= self.paused_until
    }

    /// Whether it is time to [give way](Self::give_way).
    pub(super) fn is_fruitless(&self, now: Instant) -> bool {
        let last = self.started.max(self.offered);
        (if self.is_shared { now > last } else { now >= last + UNSHARED }) && self.is_on(now)
    }

    /// Lets others have this core.
    #[cold]
    pub(super) fn give_way(&mut self) {
        let start = clock::precise();
        thread::yield_now();
        self.note_offer(start, clock::precise());
    }

    fn note_offer(&mut self, start: Instant, end: Instant) {
        let loss = end.since(start);
        self.offered = end;
        self.is_shared = (ACCEPTED..=SLICE).contains(&loss);
        if loss > SLICE {
            self.paused_until = end + (loss * PAUSE_PER_LOSS).min(LONGEST_PAUSE);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spin_gives_way_sooner_on_a_shared_core_and_pauses_only_after_a_long_loss() {
        let (mut spin, at) = (Spin { length: nanos(USUAL), ..Spin::default() }, |micros| {
            Instant::ZERO + Duration::from_micros(micros)
        });
        let state = |spin: &Spin, micros| (spin.is_on(at(micros)), spin.is_fruitless(at(micros)));
        let (spins, yields, sleeps) = ((true, false), (true, true), (false, false));
        spin.restart(at(100));
        assert_eq!([101, 110, 150].map(|it| state(&spin, it)), [spins, yields, sleeps]);
        spin.note_offer(at(110), at(111));
        assert_eq!([112, 113].map(|it| state(&spin, it)), [spins, yields]);
        spin.note_offer(at(113), at(120));
        assert_eq!(state(&spin, 121), yields);

        for (loss, pause) in [(1000, 32_000), (9_000_000, 200_000)] {
            spin.note_offer(at(0), at(loss));
            spin.restart(at(loss + pause - 1));
            assert_eq!([1, 0].map(|early| state(&spin, loss + pause - early)), [sleeps, spins]);
        }
    }
}
