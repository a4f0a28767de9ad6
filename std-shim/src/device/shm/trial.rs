//! Chooses between the usual way to move bytes and another, by timing both.
//!
//! Which is faster depends on the caches between the two cores and on what else is in them. Threads
//! move, and a virtual machine hides where its cores are, so each link tries again now and then.

use std::time::Instant;

/// The laps between trials, from just after a change to when the answer has stopped changing.
const SHORTEST_RUN: u32 = 16;
const LONGEST_RUN: u32 = 256;
/// A trial's first lap has bytes that began the other way, and is not judged.
const TRIAL_LAPS: u32 = 3;
/// The other way must be clearly better.
const HANDICAP: f32 = 1.08;
/// A trial of it ends at a lap that is this much slower.
const HOPELESS: f32 = 1.25;

/// Judges a way by the time that passes for each byte sent, which includes the reader's part. Where
/// something else sets the pace both look alike, and the usual one is kept.
#[derive(Debug)]
pub(super) struct Trial {
    pub(super) takes_other: bool,
    lap_bytes: usize,
    lap_started: Instant,
    /// The last two laps' nanoseconds a byte.
    costs: [f32; 2],
    laps_left: u32,
    next_run: u32,
    /// During a trial, the cost of the way before it.
    to_beat: Option<f32>,
}

impl Default for Trial {
    fn default() -> Self {
        Self::after(TRIAL_LAPS)
    }
}

impl Trial {
    /// It takes the usual way for this many laps before it first tries the other.
    pub(super) fn after(laps: u32) -> Self {
        Self {
            takes_other: false,
            lap_bytes: 0,
            lap_started: Instant::now(),
            costs: [0.0; 2],
            laps_left: laps,
            next_run: SHORTEST_RUN,
            to_beat: None,
        }
    }

    /// Counts bytes that were sent, and returns how many the lap has.
    #[inline]
    pub(super) fn count(&mut self, len: usize) -> usize {
        self.lap_bytes = self.lap_bytes.saturating_add(len);
        self.lap_bytes
    }

    #[cold]
    pub(super) fn end_lap(&mut self) {
        let now = Instant::now();
        self.judge((now - self.lap_started).as_nanos() as f32 / self.lap_bytes as f32);
        self.lap_bytes = 0;
        self.lap_started = now;
    }

    fn judge(&mut self, cost: f32) {
        self.laps_left -= 1;
        self.costs = [self.costs[1], cost * if self.takes_other { HANDICAP } else { 1.0 }];
        let is_hopeless = self.to_beat.is_some_and(|it| self.costs[1] > HOPELESS * it);
        if self.laps_left > 0 && !(is_hopeless && self.takes_other) {
            return;
        }
        // The slower lap may have been interrupted.
        let cost =
            if self.laps_left > 0 { self.costs[1] } else { self.costs[0].min(self.costs[1]) };
        let Some(to_beat) = self.to_beat.take() else {
            self.to_beat = Some(cost);
            self.laps_left = TRIAL_LAPS;
            return self.takes_other ^= true;
        };
        if cost < to_beat {
            self.next_run = SHORTEST_RUN;
        } else {
            self.takes_other ^= true;
        }
        self.laps_left = self.next_run;
        self.next_run = LONGEST_RUN.min(4 * self.next_run);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_the_faster_way_through_interruptions_and_keeps_the_usual_one_in_a_tie() {
        let mut trial = Trial::default();
        for (other, laps_by_other) in
            [(0.8, 9000..10_000), (0.97, 1..500), (0.6, 9000..10_000), (1.5, 1..500)]
        {
            let laps = (0..10_000).filter(|lap| {
                let cost = if trial.takes_other { other } else { 1.0 };
                trial.judge(if lap % 7 == 0 { 50.0 } else { cost });
                trial.takes_other
            });
            assert!(laps_by_other.contains(&laps.count()), "{other}");
        }
    }
}
