//! What is measured, whoever runs it.

use crate::test::Test;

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

impl Test {
    pub(crate) fn more_is_better(self) -> bool {
        matches!(self, Self::Rate | Self::Bandwidth | Self::Unexpected | Self::FanIn)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Workload {
    pub(crate) link: Link,
    pub(crate) test: Test,
    pub(crate) size: usize,
    /// Further flags that both programs take.
    pub(crate) flags: &'static [&'static str],
    /// Both ends run on the same CPU.
    pub(crate) has_one_cpu: bool,
}

impl Workload {
    pub(crate) fn new(link: Link, test: Test, size: usize) -> Self {
        Self { link, test, size, flags: &[], has_one_cpu: false }
    }

    pub(crate) fn with(self, flags: &'static [&'static str]) -> Self {
        Self { flags, ..self }
    }

    pub(crate) fn on_one_cpu(self) -> Self {
        Self { has_one_cpu: true, ..self }
    }

    /// The overhead test is not timed here: callgrind counts its instructions.
    pub(crate) fn is_counted(self) -> bool {
        self.test == Test::Overhead
    }

    pub(crate) fn unit(self) -> &'static str {
        if self.is_counted() { "instr." } else { self.test.unit() }
    }
}
