//! Chooses how a link copies long packets, by timing the ways there are.
//!
//! The best way depends on the caches between the two cores and on what else is in them. Threads
//! move, and a virtual machine hides where its cores are, so each link tries again now and then.

use std::time::Instant;

use super::chunks::Reuse;
use super::copy::Stores;

/// Packets are timed this many bytes at once.
const LAP: usize = 1 << 20;
/// A method is judged by its last laps. The slowest is left out, since it may have been interrupted.
const JUDGED_LAPS: usize = 4;
/// Before its judged laps, a trial goes round the whole pool.
const TRIAL_LAPS: u32 = 2 + JUDGED_LAPS as u32;
/// The laps between trials, from just after a change to when the answer has stopped changing.
const SHORTEST_RUN: u32 = 48;
const LONGEST_RUN: u32 = 768;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Method {
    pub(super) stores: Stores,
    pub(super) reuse: Reuse,
}

impl Method {
    /// It leaves the most cache and memory bandwidth to the program.
    const MODEST: Self = Self { stores: Stores::Cached, reuse: Reuse::Soon };

    /// Any other method must be clearly better.
    fn handicap(self) -> f32 {
        let for_stores = if self.stores == Self::MODEST.stores { 1.0 } else { 1.1 };
        for_stores * if self.reuse == Self::MODEST.reuse { 1.0 } else { 1.05 }
    }

    fn with_other_stores(self) -> Self {
        let stores = if self.stores == Stores::Cached { Stores::Streaming } else { Stores::Cached };
        Self { stores, ..self }
    }

    fn with_other_reuse(self) -> Self {
        Self { reuse: if self.reuse == Reuse::Soon { Reuse::Late } else { Reuse::Soon }, ..self }
    }
}

#[derive(Clone, Copy, Debug)]
enum Phase {
    Running,
    TryingStores,
    TryingReuse,
}

/// Judges a method by the time that passes for each byte sent, which includes the reader's part.
/// Where something else sets the pace all look alike, and the modest one is kept.
#[derive(Debug)]
pub(super) struct Tuner {
    pub(super) method: Method,
    bytes: usize,
    lap_started: Instant,
    /// The last laps' nanoseconds a byte.
    costs: [f32; JUDGED_LAPS],
    phase: Phase,
    laps_left: u32,
    next_run: u32,
    /// During trials, the best method so far and its cost.
    best: (Method, f32),
}

impl Tuner {
    pub(super) fn new() -> Self {
        Self {
            method: Method::MODEST,
            bytes: 0,
            lap_started: Instant::now(),
            costs: [0.0; JUDGED_LAPS],
            phase: Phase::Running,
            laps_left: TRIAL_LAPS,
            next_run: SHORTEST_RUN,
            best: (Method::MODEST, 0.0),
        }
    }

    #[inline]
    pub(super) fn count(&mut self, len: usize) {
        self.bytes += len;
        if self.bytes >= LAP {
            let now = Instant::now();
            let cost = (now - self.lap_started).as_nanos() as f32 / self.bytes as f32;
            (self.bytes, self.lap_started) = (0, now);
            self.end_lap(cost);
        }
    }

    #[cold]
    fn end_lap(&mut self, cost: f32) {
        self.laps_left -= 1;
        self.costs[self.laps_left as usize % JUDGED_LAPS] = cost;
        if self.laps_left > 0 {
            return;
        }
        let slowest = self.costs.into_iter().fold(0.0, f32::max);
        let cost = (self.costs.iter().sum::<f32>() - slowest) * self.method.handicap();
        match self.phase {
            Phase::Running => self.best = (self.method, cost),
            _ if cost < self.best.1 => {
                (self.best, self.next_run) = ((self.method, cost), SHORTEST_RUN)
            }
            _ => {}
        }
        let (best, _) = self.best;
        (self.phase, self.method, self.laps_left) = match self.phase {
            Phase::Running => (Phase::TryingStores, best.with_other_stores(), TRIAL_LAPS),
            Phase::TryingStores => (Phase::TryingReuse, best.with_other_reuse(), TRIAL_LAPS),
            Phase::TryingReuse => {
                let run = self.next_run;
                self.next_run = LONGEST_RUN.min(4 * run);
                (Phase::Running, best, run)
            }
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_the_fastest_method_through_interruptions_and_is_modest_in_a_tie() {
        let mut tuner = Tuner::new();
        for (streaming, late, stores, reuse) in [
            (0.6, 1.4, Stores::Streaming, Reuse::Soon),
            (2.0, 0.8, Stores::Cached, Reuse::Late),
            (0.95, 0.98, Stores::Cached, Reuse::Soon),
            (0.6, 0.8, Stores::Streaming, Reuse::Late),
            (2.0, 1.4, Stores::Cached, Reuse::Soon),
        ] {
            let laps = (0..10_000).filter(|lap| {
                let cost = if tuner.method.stores == Stores::Streaming { streaming } else { 1.0 }
                    * if tuner.method.reuse == Reuse::Late { late } else { 1.0 };
                tuner.end_lap(if lap % 7 == 0 { 50.0 } else { cost });
                tuner.method == Method { stores, reuse }
            });
            assert!(laps.count() > 9000, "{stores:?}, {reuse:?}");
        }
    }
}
