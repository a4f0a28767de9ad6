//! A long path, which is probably shared with TCP.
//!
//! TCP fills any queue that others leave empty, so here a queue is no reason to yield. As in BBR,
//! slow start lasts until more window stops bringing more speed, which tells our own queue from one
//! that others hold. After that cwnd gives up 20 or 30% at each overflow, and wins that back at a
//! pace between Reno's and Cubic's.

use super::{Congestion, Flight, Round, WARY_ROUNDS};
use crate::link::reliable::nanos::Nanos;
use crate::link::reliable::pacer::share;

/// cwnd grows by a datagram in each round for each [`PACE_NANOS`] that a round lasts beyond this.
const RENO_NANOS: u32 = 32_000_000;
const PACE_NANOS: u32 = 40_000_000;
/// A queue that is shorter, or has stood for fewer rounds, may come and go by chance.
const STANDING_NANOS: u32 = 2_000_000;
const STANDING_ROUNDS: u8 = 8;
/// Slow start outlasts this many overflows of a deep queue, which TCP's own slow start may cause.
const OVERFLOWS: u8 = 3;

#[derive(Default)]
pub(super) struct LongPath {
    /// A cwnd at which the queue is full, or nearly. Up to there it grows slowly.
    brim: u32,
    /// The windows that would carry what the last two rounds did, with a short queue.
    carried: [u32; 2],
    /// Whether the last round carried no more than the one before, though nothing was lost.
    was_flat: bool,
    /// How many rounds in a row have shown a queue.
    queued_rounds: u8,
    /// Counts those of slow start. One of a shallow queue counts as many.
    overflows: u8,
}

impl Congestion {
    /// Takes a round that has ended. The trip of the one before took `old_nanos`.
    pub(super) fn end_long_round(&mut self, round: &Round, old_nanos: u32, flight: Flight) {
        let (took, ideal) = (Nanos::between(round.began, flight.now), self.base_nanos / 20 * 21);
        let took = took.0.clamp(u64::from(ideal / 2) + 1, u32::MAX.into()) as u32;
        let carried = share(round.arrived.saturating_mul(2), ideal / 2, took);
        self.long.carried = [carried, self.long.carried[0]];
        let is_flat = self.is_calm() && carried.abs_diff(self.long.carried[1]) < carried / 8;
        let was_flat = core::mem::replace(&mut self.long.was_flat, is_flat);
        let has_queue = self.empty_rounds == 0;
        let has_stood = self.long.queued_rounds >= STANDING_ROUNDS;
        self.long.queued_rounds = self.long.queued_rounds.saturating_add(1) * u8::from(has_queue);
        if !self.is_slow_start && self.is_calm() {
            if has_stood && !has_queue && old_nanos > self.nanos + STANDING_NANOS {
                // TCP has backed off from an overflow that spared us.
                self.start_recovery(flight);
                self.wary_rounds = WARY_ROUNDS;
                self.yield_queue(true);
            } else if has_queue {
                self.long.brim = self.long.brim.max(self.cwnd + self.cwnd / 8);
            }
        } else if self.is_slow_start && has_queue && is_flat && was_flat {
            // What these two rounds have added only sits in the queue.
            self.start_recovery(flight);
            self.floor = self.floor.max(carried).min(self.cwnd);
            self.shrink(self.cwnd / 3);
        }
    }

    /// What cwnd is to grow by in the next round, unless the path is empty and nobody's to share.
    pub(super) fn long_step(&self, datagram: u32) -> Option<u32> {
        let sixteenths = self.nanos.saturating_sub(RENO_NANOS) / (PACE_NANOS / 16);
        let steady = datagram * sixteenths.clamp(8, 128) / 16;
        let brim = self.long.brim;
        match self.is_slow_start {
            true if brim != 0 && self.wary_rounds == WARY_ROUNDS => Some(steady),
            true => (brim != 0).then_some(self.cwnd / 4),
            false if self.cwnd < brim => Some(steady.max(self.cwnd / 1024)),
            false => (self.empty_rounds == 0).then_some(steady),
        }
    }

    /// Takes the first loss of a window.
    pub(super) fn on_long_loss(&mut self, was_calm: bool, was_slow_start: bool) {
        if was_slow_start && self.has_queue() {
            self.long.overflows += if self.has_deep_queue() { 1 } else { OVERFLOWS };
        }
        // The queue was measured a round ago, so cuts in proportion to it would overshoot, and cwnd
        // falls to what the path has carried instead.
        let ([last, before], least) = (self.long.carried, self.cwnd - self.cwnd / 3);
        self.floor = last.max(before).clamp(self.floor.max(least), self.cwnd);
        if self.has_queue() {
            self.yield_queue(was_calm);
        } else {
            // Frequent losses without a queue are the path's own.
            self.long.brim *= u32::from(was_calm);
        }
        self.is_slow_start = was_slow_start && self.long.overflows <= OVERFLOWS;
    }

    fn has_deep_queue(&self) -> bool {
        self.queue_nanos > self.base_nanos / 2
    }

    fn yield_queue(&mut self, was_calm: bool) {
        if was_calm {
            let tenths = if self.has_deep_queue() { 3 } else { 2 };
            (self.long.brim, self.floor) = (self.cwnd, self.cwnd - self.cwnd / 10 * tenths);
        }
        self.step = self.step.min(self.cwnd / 256);
        self.shrink(self.cwnd);
    }
}
