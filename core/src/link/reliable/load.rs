//! Whether a packet leaves at once, or waits to share a datagram.

use cambric_hal::Instant;

use super::nanos::Nanos;

/// This many packets between two polls are a burst.
const BURST: u32 = 8;
/// Another burst is expected for this long after one.
const LULL: Nanos = Nanos::micros(100);

/// What a peer was sent since a poll.
#[derive(Default)]
pub(super) struct Load {
    /// The count of polls at that one, and its time.
    poll: (u64, Instant),
    packets: u32,
}

impl Load {
    /// Counts a packet. The peer is idle unless this follows another since the last poll, or
    /// comes hard on the heels of a burst.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub(super) fn is_idle_before_packet(&mut self, polls: u64, now: Instant) -> bool {
        if self.poll.0 == polls {
            self.packets = self.packets.saturating_add(1);
            return false;
        }
        let before = core::mem::replace(self, Self { poll: (polls, now), packets: 1 });
        before.packets < BURST || now >= LULL.after(before.poll.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_recent_burst_holds_the_first_packet_after_a_poll() {
        let mut load = Load::default();
        let mut leaves_at_once = |poll, micros: u64, packets| {
            let now = Instant::from_nanos(1000 * micros);
            (0..packets).filter(|_| load.is_idle_before_packet(poll, now)).count()
        };
        let rounds = [(1, 0, 7), (2, 10, 8), (3, 20, 8), (4, 120, 8), (5, 130, 1), (6, 140, 1)];
        let at_once = rounds.map(|(poll, micros, packets)| leaves_at_once(poll, micros, packets));
        assert_eq!(at_once, [1, 1, 0, 1, 0, 1]);
    }
}
