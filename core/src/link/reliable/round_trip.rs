//! Measures the time to a peer and back, and how much of it is this host's own doing.

use cambric_hal::Instant;

use super::acks::ACK_DELAY;
use super::nanos::Nanos;
use crate::features::SHORT_QUEUES;
use crate::hint::likely;

/// The timeout until there is a measurement.
const FIRST_TIMEOUT_NANOS: u32 = 1_000_000;
/// Measurements stop here, so that sums of them fit.
const LONGEST_NANOS: u32 = 500_000_000;
/// A shorter gap between polls is below what a header can say.
const SHORTEST_GAP_NANOS: u64 = 512;
const LONGEST_GAP_NANOS: u64 = 4_000_000;

/// Times are in nanoseconds, and zero before the first measurement.
#[derive(Default)]
pub(super) struct RoundTrip {
    smoothed: u32,
    deviation: u32,
}

impl RoundTrip {
    /// Takes a measurement, and returns it as far as it is believable.
    pub(super) fn add(&mut self, nanos: u32) -> u32 {
        let measured = nanos.clamp(1, LONGEST_NANOS);
        if self.smoothed == 0 {
            *self = Self { smoothed: measured, deviation: measured / 2 };
        }
        // An end that was not polling makes a round trip look as long as its absence. So the
        // estimate rises only by steps, and falls fast.
        let sample = measured.min(4 * self.smoothed + 10_000);
        if sample < self.smoothed / 4 {
            *self = Self { smoothed: self.smoothed / 2, deviation: self.deviation / 2 };
        }
        self.deviation = (3 * self.deviation + self.smoothed.abs_diff(sample)) / 4;
        self.smoothed = (7 * self.smoothed + sample) / 8;
        sample
    }

    /// How long to wait for an acknowledgement before probing.
    pub(super) fn timeout(&self) -> Nanos {
        let nanos = match self.smoothed {
            0 => FIRST_TIMEOUT_NANOS,
            smoothed => smoothed + (4 * self.deviation).max(smoothed / 4),
        };
        Nanos(u64::from(nanos) + ACK_DELAY.0 * 3 / 2)
    }
}

/// How long a datagram may lately have waited for a poll.
#[derive(Default)]
pub(super) struct HostDelay {
    /// A shorter gap before the next poll needs no note. It is zero once the link has prepared to wait.
    least_gap: u64,
    /// When the longest gap between polls will have faded away.
    faded_at: u64,
}

impl HostDelay {
    /// Returns the time of a poll, which is never before the `last`. A gap between polls is
    /// remembered for four times its length. A sleeper wakes for a datagram.
    #[inline]
    pub(super) fn note_poll(&mut self, last: Instant, now: Instant) -> Instant {
        if SHORT_QUEUES && likely(now.as_nanos().wrapping_sub(last.as_nanos()) < self.least_gap) {
            return now;
        }
        if SHORT_QUEUES && core::mem::replace(&mut self.least_gap, SHORTEST_GAP_NANOS) != 0 {
            let life = 4 * Nanos::between(last, now).0.min(LONGEST_GAP_NANOS);
            self.faded_at = self.faded_at.max(now.as_nanos().wrapping_add(life));
        }
        now.max(last)
    }

    pub(super) fn note_rest(&mut self) {
        self.least_gap = 0;
    }

    /// Whether any time may have passed since the last poll.
    #[inline]
    pub(super) fn has_rested(&self) -> bool {
        self.least_gap == 0
    }

    /// The delay as of the last poll, which was at `now`.
    #[inline]
    pub(super) fn nanos(&self, now: Instant) -> u32 {
        if SHORT_QUEUES { self.faded_at.saturating_sub(now.as_nanos()) as u32 / 4 } else { 0 }
    }
}
