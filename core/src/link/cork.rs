//! Whether a packet leaves at once, or waits to share a datagram or a segment.

use cambric_hal::Instant;

use crate::hint::likely;

/// This many packets between two polls leave at once.
const FEW: u64 = 3;
/// This many are a burst.
const BURST: u64 = 8;
/// Another burst is expected for this long after one.
const LULL_NANOS: u64 = 100_000;

/// Tells a few packets to a peer, which should leave at once, from a burst, which should wait for
/// the next flush.
#[derive(Debug, Default)]
pub struct Cork {
    /// The count of polls when the last packet came, and the time of that poll.
    polls: u64,
    polled_at: Instant,
    /// How many packets have come since then, and how many of them leave at once.
    packets: u64,
    at_once: u64,
}

impl Cork {
    /// Counts a packet, given how many polls there have been and the time of the last.
    #[inline]
    pub fn holds(&mut self, polls: u64, now: Instant) -> bool {
        if self.polls != polls {
            let lull = now.as_nanos().wrapping_sub(self.polled_at.as_nanos());
            let expects_burst = !likely(self.packets < BURST) && lull < LULL_NANOS;
            let at_once = if expects_burst { 0 } else { FEW };
            *self = Self { polls, polled_at: now, packets: 0, at_once };
        }
        self.packets += 1;
        self.packets > self.at_once
    }
}
