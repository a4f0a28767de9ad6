//! Counters, and the operations that wait on them.

use cambric_hal::Error;

use super::{Op, Place};
use crate::features::COUNTERS;
use crate::handles::{Counter, OpId};
use crate::limits::Limits;
use crate::storage::{Heap, HeapNodes, List, Slab, Supply, Table};

/// A counter's reading.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Count {
    /// Operations that succeeded.
    pub successes: u64,
    /// Operations that failed.
    pub errors: u64,
}

impl Count {
    /// So many operations, which all ended one way.
    #[inline]
    pub(crate) fn of(count: u32, succeeded: bool) -> Self {
        let [successes, errors] = if succeeded { [count, 0] } else { [0, count] }.map(u64::from);
        Self { successes, errors }
    }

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

impl Counted {
    /// The place of one kind among them all.
    #[inline]
    pub(crate) fn index(self) -> usize {
        self.bits().trailing_zeros() as usize
    }
}

#[derive(Debug, Default)]
pub(crate) struct CounterState {
    pub(crate) count: Count,
    /// By threshold.
    pub(crate) deferred: Heap,
    pub(crate) bindings: u32,
}

/// A domain's counters. Operations that fall due start at the end of the poll, so that a chain of
/// them is a loop.
pub(crate) struct Counters {
    pub(crate) states: Slab<CounterState>,
    thresholds: HeapNodes,
    /// The counter that each deferred operation waits on.
    triggers: Table<u32>,
    due: List,
    /// All that are due wait for a peer's slot, and nothing has happened that could free one.
    pub(crate) is_stalled: bool,
    /// How many operations are deferred or due.
    waiting: u32,
}

const fn most_deferred(limits: &Limits) -> u32 {
    if COUNTERS { limits.operations() } else { 0 }
}

impl Counters {
    pub(super) const fn footprint(limits: &Limits) -> usize {
        Slab::<CounterState>::footprint(limits.queues)
            .saturating_add(HeapNodes::footprint(most_deferred(limits)))
            .saturating_add(Table::<u32>::footprint(most_deferred(limits) as usize))
    }

    pub(super) fn reserve(supply: &mut Supply, limits: &Limits) -> Self {
        Self {
            states: Slab::reserve(supply, limits.queues),
            thresholds: HeapNodes::reserve(supply, most_deferred(limits)),
            triggers: Table::reserve(supply, most_deferred(limits) as usize),
            due: List::new(),
            is_stalled: false,
            waiting: 0,
        }
    }

    #[inline]
    pub(crate) fn get(&mut self, counter: Counter) -> Result<&mut CounterState, Error> {
        self.states.get_mut(counter.0).filter(|_| COUNTERS).ok_or(Error::Stale("counter"))
    }

    pub(super) fn check_trigger(&mut self, op: OpId, counter: Counter) -> Result<(), Error> {
        self.get(counter)?;
        let room = self.thresholds.make_room(op.0).and(self.triggers.reach(op.0 as usize));
        room.map(drop).ok_or(Error::Busy("memory for triggers"))
    }

    pub(super) fn defer(&mut self, ops: &mut Slab<Op>, op: OpId, counter: Counter, threshold: u64) {
        let counter = counter.0.index();
        ops[op].place = Place::Deferred;
        self.triggers[op.0 as usize] = counter;
        self.waiting += 1;
        self.thresholds.insert(&mut self.states[counter].deferred, op.0, threshold);
        self.trigger(ops, counter);
    }

    /// The threshold that a deferred operation waits for.
    pub(crate) fn threshold(&self, op: OpId) -> u64 {
        self.thresholds.key(op.0)
    }

    /// Counts operations, and says whether anything is due.
    #[inline]
    pub(crate) fn add(&mut self, ops: &mut Slab<Op>, counter: u32, more: Count) -> bool {
        let state = &mut self.states[counter];
        state.count = state.count.plus(more);
        !state.deferred.is_empty() && self.trigger(ops, counter)
    }

    pub(crate) fn set(&mut self, ops: &mut Slab<Op>, counter: Counter, count: Count) {
        self.states[counter.0.index()].count = count;
        self.trigger(ops, counter.0.index());
    }

    #[inline(never)]
    fn trigger(&mut self, ops: &mut Slab<Op>, counter: u32) -> bool {
        let state = &mut self.states[counter];
        while let Some((op, threshold)) = self.thresholds.first(&state.deferred)
            && threshold <= state.count.total()
        {
            self.thresholds.remove(&mut state.deferred, op);
            ops[op].place = Place::Due;
            self.due.push_back(ops, op);
            self.is_stalled = false;
        }
        !self.due.is_empty()
    }

    pub(crate) fn first_due(&self) -> Option<OpId> {
        self.due.front().filter(|_| COUNTERS && !self.is_stalled).map(OpId)
    }

    pub(crate) fn has_waiting(&self) -> bool {
        COUNTERS && self.waiting > 0
    }

    /// Takes back an operation that is deferred or due.
    pub(crate) fn withdraw(&mut self, ops: &mut Slab<Op>, op: OpId) {
        if core::mem::take(&mut ops[op].place) == Place::Due {
            self.due.unlink(ops, op.0);
        } else {
            let state = &mut self.states[self.triggers[op.0 as usize]];
            self.thresholds.remove(&mut state.deferred, op.0);
        }
        self.waiting -= 1;
    }
}
