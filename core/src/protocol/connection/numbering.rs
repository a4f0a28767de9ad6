//! The numbers that put messages, and atomics, in the order in which they were sent.

use core::mem;

use super::Connection;
use crate::features::FAST_PATHS;

/// Numbers between Cambric peers start just short of their wrap, so that every connection crosses it.
const FIRST: u32 = u32::MAX - 7;

/// Atomics are numbered apart from messages, so they never wait for a message's credit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Run {
    Messages,
    Atomics,
}

impl Run {
    /// What an open arrival is found by.
    pub(super) fn sequence(self, number: u32) -> u64 {
        (self as u64) << 32 | u64::from(number)
    }
}

#[derive(Debug, Default)]
pub(super) struct Numbering {
    /// Each is indexed by run.
    next: [u64; 2],
    expected: [u32; 2],
    /// The message that was expected when one of ours was last planned.
    expected_at_plan: u32,
    /// Arrivals that wait for their turn.
    pub(super) early: [u32; 2],
}

impl Numbering {
    pub(super) fn new(is_foreign: bool) -> Self {
        let first = if is_foreign { 0 } else { FIRST };
        Self {
            next: [first.into(); 2],
            expected: [first; 2],
            expected_at_plan: !first,
            early: [0; 2],
        }
    }

    #[inline]
    pub(super) fn expected(&self, run: Run) -> u32 {
        self.expected[run as usize]
    }

    /// How many numbers come before this one, unless its turn has passed.
    #[inline]
    pub(super) fn ahead(&self, run: Run, number: u32) -> Option<u32> {
        Some(number.wrapping_sub(self.expected(run))).filter(|&ahead| ahead < 1 << 31)
    }

    /// Notes that a message of ours is planned, and says whether none has come since the last was.
    pub(super) fn note_plan(&mut self) -> bool {
        let expected = self.expected(Run::Messages);
        FAST_PATHS && mem::replace(&mut self.expected_at_plan, expected) == expected
    }

    #[inline]
    pub(super) fn pass(&mut self, run: Run) {
        self.expected[run as usize] = self.expected(run).wrapping_add(1);
    }
}

impl Connection {
    /// A foreign peer numbers its atomics with its messages.
    #[inline]
    pub(super) fn atomic_run(&self) -> Run {
        if self.is_foreign() { Run::Messages } else { Run::Atomics }
    }

    #[inline]
    pub(super) fn next_number(&self, run: Run) -> u32 {
        self.numbering.next[run as usize] as u32
    }

    #[inline]
    pub(super) fn take_number(&mut self, run: Run) {
        self.numbering.next[run as usize] += 1;
    }

    pub(in crate::protocol) fn messages_sent(&self) -> u64 {
        let first = Numbering::new(self.is_foreign()).next[Run::Messages as usize];
        self.numbering.next[Run::Messages as usize].saturating_sub(first)
    }

    /// Whether something waits for an earlier packet, which a sender that has gone never sends.
    pub(in crate::protocol) fn has_gap(&self) -> bool {
        self.numbering.early != [0; 2]
    }

    /// A number that changes with any traffic.
    pub(in crate::protocol) fn activity(&self) -> u32 {
        let messages =
            self.next_number(Run::Messages).wrapping_add(self.numbering.expected(Run::Messages));
        messages.wrapping_add(self.next_id())
    }
}
