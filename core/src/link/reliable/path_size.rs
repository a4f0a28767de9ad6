//! The largest datagram that reaches a peer.
//!
//! A router usually says when a datagram is too big. Where that message is filtered, the sign is
//! that probes are answered while nothing else arrives.

use core::time::Duration;

use cambric_hal::Instant;

use super::wire::MIN_DATAGRAM;

/// UDP payloads that fit jumbo frames, Ethernet, common tunnels and every IPv6 path.
const STEPS: [u32; 6] = [8952, 4048, 1452, 1352, 1232, MIN_DATAGRAM];
/// How long a smaller size is kept before the largest is tried again.
const RETRY_AFTER: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct PathSize {
    pub(super) current: u32,
    agreed: u32,
    retry_at: Instant,
    /// How many acknowledgements in a row showed only loss.
    strikes: u8,
    /// Whether the current size seems to have got through.
    proven: bool,
}

impl PathSize {
    pub(super) fn new(agreed: u32) -> Self {
        Self { current: agreed, agreed, ..Self::default() }
    }

    pub(super) fn limit(&mut self, size: u32, now: Instant) {
        if size < self.current {
            let (current, retry_at) = (size.max(MIN_DATAGRAM), now + RETRY_AFTER);
            *self = Self { current, retry_at, ..Self::new(self.agreed) };
        }
    }

    /// All that was sent is lost, in datagrams of at most `size` bytes.
    pub(super) fn strike(&mut self, size: u32, now: Instant) {
        self.strikes = self.strikes.saturating_add(1);
        if self.strikes >= if self.proven { 10 } else { 4 }
            && let Some(step) = STEPS.into_iter().find(|&step| step < size.min(self.current))
        {
            self.limit(step, now);
        }
    }

    /// Datagrams of at most `len` bytes arrived.
    #[inline]
    pub(super) fn progress(&mut self, len: u32, now: Instant) {
        self.strikes = 0;
        self.proven |= len >= self.current;
        if self.current != self.agreed && now >= self.retry_at {
            *self = Self::new(self.agreed);
        }
    }
}
