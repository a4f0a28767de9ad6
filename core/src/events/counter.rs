//! Counters, and the operations that wait on them.

use crate::storage::List;

/// A counter's reading.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Count {
    /// Operations that succeeded.
    pub successes: u64,
    /// Operations that failed.
    pub errors: u64,
}

impl Count {
    /// Successes and errors together, which is what a threshold is compared with.
    pub const fn total(self) -> u64 {
        self.successes.saturating_add(self.errors)
    }

    pub(crate) fn plus(self, more: Self) -> Self {
        let successes = self.successes.wrapping_add(more.successes);
        Self { successes, errors: self.errors.wrapping_add(more.errors) }
    }
}

bitflags::bitflags! {
    /// The kinds of operation that an endpoint reports to a counter.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Counted: u8 {
        /// Sends and injects.
        const SENDS = 1;
        /// Receives.
        const RECEIVES = 1 << 1;
        /// Writes, and atomics that fetch nothing.
        const WRITES = 1 << 2;
        /// Reads, and atomics that fetch.
        const READS = 1 << 3;
        /// Peers' writes here, and their atomics that fetch nothing.
        const REMOTE_WRITES = 1 << 4;
        /// Peers' reads here, and their atomics that fetch.
        const REMOTE_READS = 1 << 5;
    }
}

#[derive(Debug, Default)]
pub(crate) struct CounterState {
    pub(crate) count: Count,
    /// By threshold, then by age.
    pub(crate) deferred: List,
    pub(crate) bindings: u32,
}
