//! Whether two ends that both send long messages do better to read them through the kernel.
//!
//! Its one copy is slower than either of our two. It wins when no core is spare for the second, the
//! cores are distant, and the bytes stay in the reader's cache. Only a trial can tell all that.

use std::time::Instant;

/// A lap ends after this many of our messages, or bytes.
const LAP_MESSAGES: u32 = 32;
const LAP_BYTES: usize = 64 << 20;
/// The laps between trials, from just after a change to when the answer has stopped changing.
const SHORTEST_RUN: u32 = 16;
const LONGEST_RUN: u32 = 256;
/// A trial's first lap has messages that began the other way, and is not judged.
const TRIAL_LAPS: u32 = 3;
/// The kernel must be clearly better.
const HANDICAP: f32 = 1.08;
/// A trial of it ends at a lap that is this much slower.
const HOPELESS: f32 = 1.25;

/// Judges each way by the time that passes for each byte sent. Either end's wish for the kernel
/// binds both, since one that reads it alone has more to do than before.
#[derive(Debug)]
pub(super) struct Exchange {
    pub(super) wishes_kernel: bool,
    /// In this lap, one of the peer's messages has crossed one of ours.
    pub(super) is_mutual: bool,
    messages: u32,
    bytes: usize,
    lap_started: Instant,
    /// The last two laps' nanoseconds a byte.
    costs: [f32; 2],
    laps_left: u32,
    next_run: u32,
    /// During a trial, the cost of the way before it.
    to_beat: Option<f32>,
}

impl Default for Exchange {
    fn default() -> Self {
        Self {
            wishes_kernel: false,
            is_mutual: false,
            messages: 0,
            bytes: 0,
            lap_started: Instant::now(),
            costs: [0.0; 2],
            laps_left: TRIAL_LAPS,
            next_run: SHORTEST_RUN,
            to_beat: None,
        }
    }
}

impl Exchange {
    /// One of our messages is over.
    pub(super) fn count(&mut self, len: usize) {
        (self.messages, self.bytes) = (self.messages + 1, self.bytes.saturating_add(len));
        if self.messages == LAP_MESSAGES || self.bytes >= LAP_BYTES {
            let now = Instant::now();
            self.end_lap((now - self.lap_started).as_nanos() as f32 / self.bytes as f32);
            (self.messages, self.bytes, self.lap_started) = (0, 0, now);
        }
    }

    fn end_lap(&mut self, cost: f32) {
        if !std::mem::take(&mut self.is_mutual) {
            return *self = Self { next_run: self.next_run, ..Self::default() };
        }
        self.laps_left -= 1;
        self.costs = [self.costs[1], cost * if self.wishes_kernel { HANDICAP } else { 1.0 }];
        let is_hopeless = self.to_beat.is_some_and(|it| self.costs[1] > HOPELESS * it);
        if self.laps_left > 0 && !(is_hopeless && self.wishes_kernel) {
            return;
        }
        // The slower lap may have been interrupted.
        let cost =
            if self.laps_left > 0 { self.costs[1] } else { self.costs[0].min(self.costs[1]) };
        let Some(to_beat) = self.to_beat.take() else {
            (self.to_beat, self.laps_left) = (Some(cost), TRIAL_LAPS);
            return self.wishes_kernel ^= true;
        };
        if cost < to_beat {
            self.next_run = SHORTEST_RUN;
        } else {
            self.wishes_kernel ^= true;
        }
        self.laps_left = self.next_run;
        self.next_run = LONGEST_RUN.min(4 * self.next_run);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_the_faster_way_and_never_tries_the_kernel_one_way() {
        let mut exchange = Exchange::default();
        for (kernel, is_mutual, laps_by_kernel) in [
            (0.8, true, 9000..10_000),
            (0.97, true, 1..500),
            (0.8, true, 9000..10_000),
            (0.8, false, 0..1),
            (1.5, true, 1..500),
        ] {
            let laps = (0..10_000).filter(|lap| {
                let cost = if exchange.wishes_kernel { kernel } else { 1.0 };
                exchange.is_mutual = is_mutual;
                exchange.end_lap(if lap % 7 == 0 { 50.0 } else { cost });
                exchange.wishes_kernel
            });
            assert!(laps_by_kernel.contains(&laps.count()), "{kernel}, {is_mutual}");
        }
    }
}
