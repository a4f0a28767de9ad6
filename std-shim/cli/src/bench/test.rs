//! The tests of `cambric bench`. The race includes this file, and its C harness has the same names.

use std::str::FromStr;

/// A test's number is on the wire, so a new one goes last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Test {
    Latency,
    Rate,
    Bandwidth,
    Put,
    Get,
    Atomic,
    Match,
    Overhead,
    Quiet,
    Burst,
    Unexpected,
    FanIn,
}

use Test::*;

impl Test {
    pub(crate) const ALL: [Self; 12] = [
        Latency, Rate, Bandwidth, Put, Get, Atomic, Match, Overhead, Quiet, Burst, Unexpected,
        FanIn,
    ];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Latency => "latency",
            Rate => "rate",
            Bandwidth => "bandwidth",
            Put => "put",
            Get => "get",
            Atomic => "atomic",
            Match => "match",
            Overhead => "overhead",
            Quiet => "quiet",
            Burst => "burst",
            Unexpected => "unexpected",
            FanIn => "fan-in",
        }
    }

    pub(crate) fn unit(self) -> &'static str {
        match self {
            Latency | Put | Get | Atomic | Quiet | Burst => "us",
            Rate | Unexpected | FanIn => "Mmsg/s",
            Bandwidth => "GB/s",
            Match | Overhead => "ns",
        }
    }
}

impl FromStr for Test {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::ALL.into_iter().find(|test| test.name().eq_ignore_ascii_case(text)).ok_or_else(|| {
            format!(
                "there is no test `{text}`; the tests are {}",
                Self::ALL.map(Self::name).join(", ")
            )
        })
    }
}
