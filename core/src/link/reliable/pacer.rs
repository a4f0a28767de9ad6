//! Spaces datagrams out in time.

use cambric_hal::Instant;

use super::nanos::Nanos;
use crate::features::SHORT_QUEUES;

#[derive(Default)]
pub(super) struct Pacer {
    /// The time for a full datagram, or zero if there is no pacing.
    pub(super) interval_nanos: u32,
    /// How much unused time can be made up for.
    pub(super) burst_nanos: u32,
    release: Instant,
}

impl Pacer {
    /// How many full datagrams may leave.
    pub(super) fn allowance(&self, now: Instant) -> u32 {
        if self.is_holding(now) {
            return 0;
        }
        let unused = Nanos::between(self.release, now).0.min(self.burst_nanos.into()) as u32;
        let count = unused.checked_div(self.interval_nanos).filter(|_| SHORT_QUEUES);
        count.map_or(u32::MAX, |count| count + 1)
    }

    #[inline]
    pub(super) fn is_holding(&self, now: Instant) -> bool {
        SHORT_QUEUES && now < self.release
    }

    /// When a sender that it holds should come back.
    pub(super) fn deadline(&self) -> Instant {
        Nanos((self.burst_nanos / 2).into()).after(self.release)
    }

    #[inline]
    pub(super) fn charge(&mut self, len: u32, datagram: u32, now: Instant) {
        if SHORT_QUEUES && self.interval_nanos != 0 {
            let earliest = now.as_nanos().saturating_sub(self.burst_nanos.into());
            let whole = u64::from(self.interval_nanos) * u64::from(len / datagram);
            let time =
                Nanos(whole + u64::from(share(self.interval_nanos, len % datagram, datagram)));
            self.release = time.after(self.release.max(Instant::from_nanos(earliest)));
        }
    }
}

/// `value * part / whole`, where `part` is at most `whole`, to about 15 bits. It spares a 32-bit
/// processor the routine for long division.
pub(super) fn share(value: u32, part: u32, whole: u32) -> u32 {
    let shift = 16_u32.saturating_sub(whole.leading_zeros());
    let fraction = (part >> shift << 16) / (whole >> shift);
    ((u64::from(value) * u64::from(fraction)) >> 16) as u32
}
