//! Measures the time to a peer and back.

use cambric_hal::Instant;

use super::nanos::Nanos;
use super::sequence::Seq;

/// How long an acknowledgement that was not asked for waits for a datagram to ride on.
pub(super) const ACK_DELAY: Nanos = Nanos::micros(100);

/// The timeout until there is a measurement.
const FIRST_TIMEOUT_NANOS: u32 = 1_000_000;
/// Measurements stop here, so that sums of them fit.
const LONGEST_NANOS: u32 = 500_000_000;

/// Times are in nanoseconds, and zero before the first measurement.
#[derive(Default)]
pub(super) struct RoundTrip {
    /// The numbers of datagrams that asked for an acknowledgement, and when they left.
    timed: heapless::Vec<(Seq, Instant), 4>,
    smoothed: u32,
    deviation: u32,
    pub(super) latest: u32,
    pub(super) shortest: u32,
}

impl RoundTrip {
    pub(super) fn is_known(&self) -> bool {
        self.smoothed != 0
    }

    pub(super) fn start(&mut self, number: Seq, now: Instant) {
        if self.timed.is_full() {
            self.timed.pop();
        }
        self.timed.extend([(number, now)]);
    }

    /// The peer has seen the datagram `echoed`. That is a measurement if it said so `promptly`.
    #[inline]
    pub(super) fn stop(&mut self, echoed: Seq, promptly: bool, now: Instant) {
        let seen = self.timed.iter().take_while(|(number, _)| *number <= echoed).last();
        if let Some(&(_, sent)) = seen {
            self.timed.retain(|(number, _)| *number > echoed);
            if promptly {
                self.add(Nanos::between(sent, now));
            }
        }
    }

    fn add(&mut self, Nanos(nanos): Nanos) {
        let mut sample = nanos.clamp(1, LONGEST_NANOS.into()) as u32;
        if !self.is_known() {
            (self.smoothed, self.deviation, self.shortest) = (sample, sample / 2, sample);
        }
        // An end that was not polling makes a round trip look as long as its absence. So the
        // estimate rises only by steps, and falls fast.
        sample = sample.min(4 * self.smoothed + 10_000);
        if sample < self.smoothed / 4 {
            (self.smoothed, self.deviation) = (self.smoothed / 2, self.deviation / 2);
        }
        self.deviation = (3 * self.deviation + self.smoothed.abs_diff(sample)) / 4;
        self.smoothed = (7 * self.smoothed + sample) / 8;
        (self.latest, self.shortest) = (sample, self.shortest.min(sample));
    }

    /// How long to wait for an acknowledgement before probing.
    #[inline]
    pub(super) fn timeout(&self) -> Nanos {
        let nanos = match self.smoothed {
            0 => FIRST_TIMEOUT_NANOS,
            smoothed => smoothed + (4 * self.deviation).max(smoothed / 4),
        };
        Nanos(u64::from(nanos) + ACK_DELAY.0 * 3 / 2)
    }

    /// How long an overtaken datagram may still arrive, on a path that reorders.
    pub(super) fn reordering(&self) -> Nanos {
        Nanos((self.smoothed / 2 + self.deviation).into())
    }
}
