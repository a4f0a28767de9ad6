//! The largest datagram that reaches a peer.
//!
//! A router usually says when a datagram is too big. Where that message is filtered, the sign is
//! that probes are answered while the same bytes are lost again and again. The size then falls to
//! one that works, so that the stream moves, and larger ones are tried from time to time. Heavy
//! congestion can look the same, so the first of those is the full size.

use cambric_hal::Instant;

use super::nanos::Nanos;
use super::round_trip::RoundTrip;
use super::wire::MIN_DATAGRAM;
use crate::features::FAST_PATHS;

/// UDP payloads that fit jumbo frames, InfiniBand, Ethernet, tunnels and every IPv6 path.
const STEPS: [u16; 5] = [8952, 4048, 1452, 1352, 1232];
const STRIKES: u8 = 4;
/// A size that fails costs some timeouts, so the next is tried only after 2⁴ of them.
const PAUSE_BITS: u8 = 4;
/// The wait for the full size is four times longer for each of its failures, up to this many.
const MOST_FAILURES: u8 = 7;
const LONGEST_PAUSE: Nanos = Nanos::micros(600_000_000);

#[derive(Default)]
pub(super) struct PathSize {
    pub(super) current: u32,
    /// The largest that both ends take.
    pub(super) agreed: u32,
    /// The bytes of a datagram that are not the stream's, and the most that are.
    overhead: u32,
    pub(super) payload: u32,
    /// The peer's window allows no larger payload.
    ceiling: u32,
    /// The size that was used before a larger one was tried.
    fallback: u32,
    /// The size to try next, and when.
    next: u32,
    try_at: Instant,
    /// How often in a row the first byte that the peer lacks was lost.
    strikes: u8,
    /// How often the agreed size was given up since it last got through.
    failures: u8,
}

impl PathSize {
    pub(super) fn new(agreed: u32, overhead: u32, ceiling: u32) -> Self {
        let mut new = Self { agreed, overhead, ceiling, ..Self::default() };
        new.set(agreed);
        new
    }

    fn set(&mut self, size: u32) {
        self.current = size;
        self.payload = self.ceiling.min(size - self.overhead);
    }

    /// Changes to `size`, and plans to try `step`, or else the full size.
    pub(super) fn limit(&mut self, size: u32, step: u32, round_trip: &RoundTrip, now: Instant) {
        let pause = 2 * self.failures * u8::from(step <= size) + PAUSE_BITS;
        self.try_at = Nanos(round_trip.timeout().0 << pause).min(LONGEST_PAUSE).after(now);
        self.next = if step > size { step } else { self.agreed };
        self.failures = MOST_FAILURES.min(self.failures + u8::from(self.current == self.agreed));
        self.strikes = 0;
        self.set(size);
    }

    /// The first `len` bytes that the peer lacks are lost.
    pub(super) fn strike(&mut self, len: u32, round_trip: &RoundTrip, now: Instant) {
        self.strikes = self.strikes.saturating_add(1);
        let failed = self.current.min(len + self.overhead);
        if self.strikes >= STRIKES && failed > MIN_DATAGRAM {
            let fallback = core::mem::take(&mut self.fallback);
            let is_usable = FAST_PATHS && (MIN_DATAGRAM..failed).contains(&fallback);
            let size = if is_usable { fallback } else { MIN_DATAGRAM };
            let below = |&step: &u32| FAST_PATHS && step < failed && self.failures > 0;
            let step = STEPS.iter().map(|&step| step.into()).find(below);
            self.limit(size, step.unwrap_or(0), round_trip, now);
        }
    }

    /// A datagram of the agreed size has arrived.
    #[inline]
    pub(super) fn confirm(&mut self) {
        (self.strikes, self.failures) = (0, 0);
    }

    /// The peer has more of the stream.
    #[inline]
    pub(super) fn progress(&mut self, round_trip: &RoundTrip, now: Instant) {
        self.strikes = 0;
        if self.current < self.next && now >= self.try_at {
            self.fallback = self.current;
            self.limit(self.next, 0, round_trip, now);
        }
    }
}
