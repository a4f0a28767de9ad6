//! What is measured, whoever runs it.

/// What lies between the two ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Link {
    Shm,
    Loopback,
    /// A veth with 1,500-byte frames, into a second network namespace.
    Veth,
    /// The software EFA, whose own instructions are not counted.
    SoftEfa,
}

impl Link {
    /// The interface, as `isolate` names it.
    pub(crate) fn interface(self) -> &'static str {
        if self == Self::Veth { "race0" } else { "lo" }
    }
}

/// A test of `cambric bench` and of the C harness.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Test {
    Latency,
    Rate,
    Bandwidth,
    Put,
    Get,
    Atomic,
    Match,
    /// The overhead test, counted by callgrind.
    Instructions,
}

impl Test {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Latency => "latency",
            Self::Rate => "rate",
            Self::Bandwidth => "bandwidth",
            Self::Put => "put",
            Self::Get => "get",
            Self::Atomic => "atomic",
            Self::Match => "match",
            Self::Instructions => "overhead",
        }
    }

    pub(crate) fn unit(self) -> &'static str {
        match self {
            Self::Latency | Self::Put | Self::Get | Self::Atomic => "µs",
            Self::Rate => "M/s",
            Self::Bandwidth => "GB/s",
            Self::Match => "ns",
            Self::Instructions => "instr.",
        }
    }

    pub(crate) fn more_is_better(self) -> bool {
        matches!(self, Self::Rate | Self::Bandwidth)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Workload {
    pub(crate) link: Link,
    pub(crate) test: Test,
    pub(crate) size: usize,
    /// Further flags that both programs take.
    pub(crate) flags: &'static [&'static str],
}

impl Workload {
    pub(crate) fn new(link: Link, test: Test, size: usize) -> Self {
        Self { link, test, size, flags: &[] }
    }

    pub(crate) fn with(self, flags: &'static [&'static str]) -> Self {
        Self { flags, ..self }
    }
}
