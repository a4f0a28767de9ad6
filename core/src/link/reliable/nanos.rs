//! Spans of time as one integer, which takes far less code than a `Duration`.

use core::time::Duration;

use cambric_hal::Instant;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Nanos(pub(super) u64);

impl Nanos {
    pub(super) const FOREVER: Self = Self(u64::MAX);

    pub(super) const fn micros(count: u64) -> Self {
        Self(count * 1000)
    }

    #[inline]
    pub(super) const fn after(self, start: Instant) -> Instant {
        Instant::from_nanos(start.as_nanos().saturating_add(self.0))
    }

    /// Zero if `later` is the earlier.
    pub(super) const fn between(earlier: Instant, later: Instant) -> Self {
        Self(later.as_nanos().saturating_sub(earlier.as_nanos()))
    }
}

/// `None` is for ever.
impl From<Option<Duration>> for Nanos {
    fn from(span: Option<Duration>) -> Self {
        span.map_or(Self::FOREVER, |span| Self((Instant::ZERO + span).as_nanos()))
    }
}
