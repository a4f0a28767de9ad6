//! What a benchmark measures, and the message that tells the other end.

use std::time::Duration;

use super::test::Test::{self, *};
use crate::quantity::MAX_SIZE;

const MATCH_DEPTH: usize = 10_000;
/// The senders of `fan-in`, and the messages that each sends in a round.
pub(super) const SENDERS: usize = 24;
const SENDS_EACH: usize = 8;
const BURST_LEN: usize = 3;
/// How long the far end computes after a burst.
pub(super) const BURST_WORK: Duration = Duration::from_millis(1);

impl Test {
    pub(crate) fn usual_sizes(self) -> &'static [usize] {
        if self == Bandwidth { &[4 << 10, 64 << 10, 1 << 20] } else { &[8] }
    }

    pub(crate) fn is_stream(self) -> bool {
        matches!(self, Rate | Bandwidth)
    }

    pub(crate) fn is_remote_access(self) -> bool {
        matches!(self, Put | Get | Atomic)
    }

    /// How long the near end computes, untimed, before each round. In such a test it only asks,
    /// and the far end sends the data.
    pub(super) fn pause(self) -> Option<Duration> {
        match self {
            Quiet => Some(Duration::from_millis(25)),
            Burst => Some(BURST_WORK * 3 / 2),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Workload {
    pub(crate) test: Test,
    pub(crate) size: usize,
    /// The peer maps the region that it reaches, or the buffers that it is sent.
    pub(crate) is_mapped: bool,
    /// Matching ignores some bits of the tag.
    pub(crate) is_masked: bool,
    /// Each end sends windows to the other.
    pub(crate) is_both_ways: bool,
    /// Buffers take turns, so that none is in a cache when it is used.
    pub(crate) is_cold: bool,
}

impl Workload {
    pub(crate) const fn new(test: Test, size: usize) -> Self {
        Self { test, size, is_mapped: false, is_masked: false, is_both_ways: false, is_cold: false }
    }

    /// Whether only the near end sends data.
    pub(crate) fn is_one_way(&self) -> bool {
        matches!(self.test, Rate | Bandwidth | Match | Unexpected | FanIn) && !self.is_both_ways
    }

    pub(crate) fn check(&self) -> Result<(), &'static str> {
        match (self.test, self.size) {
            (_, size) if size > MAX_SIZE => Err("a size is at most 1 GiB"),
            (Atomic, size) if size != 8 => Err("the atomic test takes only the size 8"),
            (Put | Get, 0) => Err("a put or get takes a size of at least 1"),
            (Match | Overhead, 4097..) => Err("match and overhead take sizes of up to 4 KiB"),
            (Unexpected | FanIn, 4097..) => Err("unexpected and fan-in take sizes of up to 4 KiB"),
            _ => Ok(()),
        }
    }

    /// The messages that an end sends in one round.
    pub(crate) fn window(&self) -> usize {
        match self.test {
            Match => MATCH_DEPTH,
            Burst => BURST_LEN,
            FanIn => SENDERS * SENDS_EACH,
            Rate | Bandwidth | Unexpected if self.size <= 64 << 10 => 64,
            Rate | Bandwidth if self.size <= 16 << 20 => 16,
            Rate | Bandwidth if self.size <= 256 << 20 => 4,
            _ => 1,
        }
    }

    /// The messages in one round that count towards a rate.
    pub(crate) fn messages(&self) -> usize {
        self.window() * (1 + usize::from(self.is_both_ways))
    }

    /// Converts the seconds that a round took into the test's unit.
    pub(crate) fn value(&self, seconds: f64) -> f64 {
        let messages = self.messages() as f64;
        match self.test {
            Latency => seconds * 1e6 / 2.0,
            Rate | Unexpected | FanIn => messages / seconds / 1e6,
            Bandwidth => messages * self.size as f64 / seconds / 1e9,
            Put | Get | Atomic | Quiet | Burst => seconds * 1e6,
            Match | Overhead => seconds * 1e9 / messages,
        }
    }
}

/// Announces a batch of rounds to the follower.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Plan {
    pub(crate) workload: Workload,
    pub(crate) rounds: u32,
    /// Makes this batch's bytes differ from the last one's.
    pub(crate) seed: u8,
}

impl Plan {
    const VERSION: u8 = 1;

    pub(crate) fn emit(&self) -> [u8; 12] {
        let Workload { test, size, is_mapped, is_masked, is_both_ways, is_cold } = self.workload;
        let flags = [is_cold, is_both_ways, is_masked, is_mapped]
            .into_iter()
            .fold(0, |flags, is_set| flags << 1 | u8::from(is_set));
        let words = [
            [Self::VERSION, test as u8, flags, self.seed],
            (size as u32).to_le_bytes(),
            self.rounds.to_le_bytes(),
        ];
        words.as_flattened().try_into().expect("three words are twelve bytes")
    }

    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, &'static str> {
        let (&[[Self::VERSION, test, flags @ ..16, seed], size, rounds], []) = bytes.as_chunks()
        else {
            return Err("the two ends run different versions of cambric bench");
        };
        let workload = Workload {
            test: *Test::ALL.get(usize::from(test)).ok_or("the test is unknown")?,
            size: u32::from_le_bytes(size) as usize,
            is_mapped: flags & 1 != 0,
            is_masked: flags & 2 != 0,
            is_both_ways: flags & 4 != 0,
            is_cold: flags & 8 != 0,
        };
        workload.check()?;
        match u32::from_le_bytes(rounds) {
            0 => Err("a batch has at least one round"),
            rounds => Ok(Self { workload, rounds, seed }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOLDEN: [u8; 12] = [1, 3, 1, 9, 0, 1, 0, 0, 5, 0, 0, 0];

    #[test]
    fn version_1_of_the_plan_is_fixed() {
        let workload = Workload { is_mapped: true, ..Workload::new(Put, 256) };
        let plan = Plan { workload, rounds: 5, seed: 9 };
        assert_eq!((plan.emit(), Plan::parse(&GOLDEN)), (GOLDEN, Ok(plan)));
    }

    #[test]
    fn a_plan_that_is_foreign_or_too_large_is_refused() {
        assert!(Plan::parse(&GOLDEN[..11]).is_err());
        for (at, byte) in [(0, 2), (1, 12), (2, 16), (5, 0), (7, 0x41), (8, 0)] {
            let mut wrong = GOLDEN;
            wrong[at] = byte;
            assert!(Plan::parse(&wrong).is_err(), "byte {at}");
        }
    }
}
