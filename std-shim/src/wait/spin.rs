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
/// A peer on a core of its own usually answers within this time.
const UNSHARED: Duration = Duration::from_micros(2);
/// Losing the core for longer than this means that something else is computing on it.
const SLICE: Duration = Duration::from_micros(500);
/// Spinning then stops for this many times the loss, so that trying it again costs little.
const PAUSE_PER_LOSS: u32 = 32;
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

#[derive(Debug, Default)]
pub(super) struct Spin {
    pub(super) length: Duration,
    started: Instant,
    paused_until: Instant,
}

impl Spin {
    /// Something has happened, so more may follow soon.
    pub(super) fn restart(&mut self, now: Instant) {
        self.started = now;
    }

    pub(super) fn is_on(&self, now: Instant) -> bool {
        now < self.started + self.length && now >= self.paused_until
    }

    /// Whether it is time to [`give_way`].
    pub(super) fn is_fruitless(&self, now: Instant) -> bool {
        self.is_on(now) && now >= self.started + UNSHARED
    }

    pub(super) fn pause(&mut self, until: Instant) {
        self.paused_until = until;
    }
}

/// Lets others have this core, and says until when to [`pause`](Spin::pause) if they kept it long.
pub(super) fn give_way() -> Option<Instant> {
    let start = clock::precise();
    thread::yield_now();
    let now = clock::precise();
    pause_after(now.since(start)).map(|pause| now + pause)
}

fn pause_after(loss: Duration) -> Option<Duration> {
    (loss > SLICE).then(|| (loss * PAUSE_PER_LOSS).min(LONGEST_PAUSE))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spin_gives_way_then_ends_and_pauses_only_after_a_long_loss() {
        let (mut spin, at) = (Spin { length: USUAL, ..Spin::default() }, |micros| {
            Instant::ZERO + Duration::from_micros(micros)
        });
        let state = |spin: &Spin, micros| (spin.is_on(at(micros)), spin.is_fruitless(at(micros)));
        spin.restart(at(100));
        assert_eq!(
            [101, 110, 150].map(|it| state(&spin, it)),
            [(true, false), (true, true), (false, false)]
        );
        spin.pause(at(120));
        assert_eq!([110, 120].map(|it| state(&spin, it)), [(false, false), (true, true)]);

        let pauses = [20, 1000, 9_000_000].map(|micros| pause_after(Duration::from_micros(micros)));
        assert_eq!(pauses, [None, Some(Duration::from_millis(32)), Some(LONGEST_PAUSE)]);
    }
}
