//! The largest datagram that reaches a peer.
//!
//! A router usually says when a datagram is too big. Where that message is filtered, the sign is
//! that probes are answered while nothing else arrives. Heavy congestion can look the same, so the
//! full size is soon tried again, and ever more rarely if it keeps failing.

use cambric_hal::Instant;

use super::nanos::Nanos;
use super::wire::MIN_DATAGRAM;

/// UDP payloads that fit jumbo frames, InfiniBand, Ethernet, tunnels and every IPv6 path.
const STEPS: [u32; 6] = [8952, 4048, 1452, 1352, 1232, MIN_DATAGRAM];
const STRIKES: u8 = 6;
const FIRST_RETRY: Nanos = Nanos::micros(2000);
/// The wait before a retry is four times longer for each failure up to this: half a minute.
const MOST_FAILURES: u8 = 7;

#[derive(Default)]
pub(super) struct PathSize {
    pub(super) current: u32,
    /// The largest that both ends take.
    pub(super) agreed: u32,
    /// The bytes of a datagram that are not the stream's, and the most that are.
    pub(super) overhead: u32,
    pub(super) payload: u32,
    /// The peer's window allows no larger payload.
    ceiling: u32,
    retry_at: Instant,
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

    #[inline]
    fn set(&mut self, size: u32) {
        self.current = size;
        self.payload = self.ceiling.min(size - self.overhead);
    }

    pub(super) fn limit(&mut self, size: u32, now: Instant) {
        self.retry_at = Nanos(FIRST_RETRY.0 << (2 * self.failures)).after(now);
        self.failures = MOST_FAILURES.min(self.failures + u8::from(self.current == self.agreed));
        self.strikes = 0;
        self.set(size);
    }

    /// The first byte that the peer lacks is lost, in a datagram of at most `size` bytes.
    pub(super) fn strike(&mut self, size: u32, now: Instant) {
        self.strikes = self.strikes.saturating_add(1);
        if self.strikes >= STRIKES
            && let Some(step) = STEPS.into_iter().find(|&step| step < size.min(self.current))
        {
            self.limit(step, now);
        }
    }

    /// Something arrived, and perhaps it was of the agreed size.
    #[inline]
    pub(super) fn progress(&mut self, was_whole: bool, now: Instant) {
        self.strikes = 0;
        if was_whole {
            self.failures = 0;
        } else if now >= self.retry_at {
            self.set(self.agreed);
        }
    }
}
