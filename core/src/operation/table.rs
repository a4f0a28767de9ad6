//! Every operation of a domain, and the queues that they finish in.

use cambric_hal::{Error, Instant};

use super::parts::Parts;
use super::{
    Completion, Count, Counted, Counters, Detail, Op, OpFlags, OperationKind, Options, Place, Quota,
};
use crate::features::{COUNTERS, DEADLINES, NEED_DEADLINES};
use crate::handles::{CompletionQueue, OpId, Operation};
use crate::hint::{likely, rarely};
use crate::limits::{Limits, spare};
use crate::stats::{ErrorCounts, Usage};
use crate::storage::{Heap, HeapNodes, Queue, Queued, Slab, Supply};

pub(crate) const NO_QUEUE: u32 = u32::MAX;

/// A completion queue: the finished operations themselves, so it cannot overrun.
#[derive(Debug, Default)]
pub(crate) struct QueueState {
    pub(crate) finished: Queue,
    pub(crate) bindings: u32,
}

/// Where one endpoint's operations are reported.
#[derive(Debug)]
pub(crate) struct Reporting {
    /// [`NO_QUEUE`] until they are bound.
    pub(crate) sends: u32,
    pub(crate) receives: u32,
    pub(crate) counted: Counted,
    /// The counter for each bit of `counted`.
    pub(crate) counters: [u32; 6],
    pub(crate) errors: ErrorCounts,
}

impl Default for Reporting {
    fn default() -> Self {
        let (counted, errors) = (Counted::empty(), ErrorCounts::default());
        Self { sends: NO_QUEUE, receives: NO_QUEUE, counted, counters: [0; 6], errors }
    }
}

pub(crate) struct Operations {
    pub(crate) records: Slab<Op>,
    /// For each quota, the most that it has had in use, and how many of those are not now.
    high_water: [u32; 4],
    idle: [u32; 4],
    limits: [u32; 4],
    pub(crate) queues: Slab<QueueState>,
    pub(crate) counters: Counters,
    pub(crate) parts: Parts,
    deadlines: Heap,
    deadline_nodes: HeapNodes,
}

/// How many operations may have a deadline.
const fn timed(limits: &Limits) -> u32 {
    if DEADLINES { limits.operations() } else { 0 }
}

impl Operations {
    pub(crate) const fn footprint(limits: &Limits) -> usize {
        Slab::<Op>::footprint(limits.operations())
            .saturating_add(Slab::<QueueState>::footprint(limits.queues))
            .saturating_add(Counters::footprint(limits))
            .saturating_add(Parts::footprint(limits.operations()))
            .saturating_add(HeapNodes::footprint(timed(limits)))
    }

    pub(crate) fn reserve(supply: &mut Supply, limits: &Limits) -> Self {
        Self {
            records: Slab::reserve(supply, limits.operations()),
            high_water: [0; 4],
            idle: [0; 4],
            limits: [limits.sends, limits.receives, limits.pieces, spare(limits.sends)],
            queues: Slab::reserve(supply, limits.queues),
            counters: Counters::reserve(supply, limits),
            parts: Parts::reserve(supply, limits.operations()),
            deadlines: Heap::default(),
            deadline_nodes: HeapNodes::reserve(supply, timed(limits)),
        }
    }

    #[inline]
    pub(crate) fn usage(&self, quota: Quota) -> Usage {
        let high_water = self.high_water[quota as usize];
        Usage::new(high_water - self.idle[quota as usize], high_water, self.limits[quota as usize])
    }

    /// Takes a record. The caller fills in the fields that its kind has.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub(crate) fn acquire(
        &mut self,
        quota: Quota,
        kind: OperationKind,
        flags: OpFlags,
    ) -> Option<(Operation, &mut Op)> {
        self.records.make_room()?;
        if !likely(self.idle[quota as usize] > 0) {
            let high_water = &mut self.high_water[quota as usize];
            (*high_water < self.limits[quota as usize]).then(|| *high_water += 1)?;
            self.idle[quota as usize] = 1;
        }
        self.reuse(quota, kind, flags)
    }

    /// As [`acquire`](Self::acquire), if nothing has to grow for that.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub(crate) fn reuse(
        &mut self,
        quota: Quota,
        kind: OperationKind,
        flags: OpFlags,
    ) -> Option<(Operation, &mut Op)> {
        likely(self.idle[quota as usize] > 0).then_some(())?;
        let (handle, op) = self.records.reuse().or_else(|| rarely(None))?;
        self.idle[quota as usize] -= 1;
        op.flags = flags;
        op.place = Place::Active;
        op.kind = kind;
        op.quota = quota;
        Some((Operation(handle), op))
    }

    /// Frees a record that is on no list. Its buffer is still in it.
    pub(crate) fn release(&mut self, op: OpId) -> &mut Op {
        let record = self.records.release(op.0);
        self.idle[record.quota as usize] += 1;
        record.error = None;
        record.detail = Detail::None;
        record
    }

    #[inline]
    pub(crate) fn handle(&self, op: OpId) -> Operation {
        Operation(self.records.handle_of(op.0))
    }

    /// Refuses options that cannot be honoured, and makes room for [`arm`](Self::arm).
    #[inline]
    pub(crate) fn check(&mut self, op: OpId, options: &Options) -> Result<(), Error> {
        if options.flags.has(OpFlags::COMMIT) {
            return Err(Error::Unsupported("the commit completion level"));
        }
        if options.flags.has(OpFlags::DEADLINE) {
            NEED_DEADLINES?;
            self.deadline_nodes.make_room(op.0).ok_or(Error::Busy("memory for deadlines"))?;
        }
        if options.flags.contains(OpFlags::DEFERRED) {
            self.counters.check_trigger(op, options.counter)?;
        }
        Ok(())
    }

    /// Applies a new operation's deadline and trigger, and says whether it may start now.
    #[inline]
    pub(crate) fn arm(&mut self, op: OpId, options: &Options) -> bool {
        if DEADLINES && options.flags.has(OpFlags::DEADLINE) {
            self.records[op].flags.insert(OpFlags::DEADLINE);
            self.deadline_nodes.insert(&mut self.deadlines, op.0, options.deadline.as_nanos());
        }
        if options.flags.has(OpFlags::DEFERRED) {
            self.counters.defer(&mut self.records, op, options.counter, options.threshold);
        }
        !options.flags.has(OpFlags::DEFERRED)
    }

    #[inline]
    pub(crate) fn clear_deadline(&mut self, op: OpId) {
        let record = &mut self.records[op];
        if DEADLINES && record.has(OpFlags::DEADLINE) {
            record.flags.remove(OpFlags::DEADLINE);
            self.deadline_nodes.remove(&mut self.deadlines, op.0);
        }
    }

    /// The operation whose deadline is the first.
    pub(crate) fn first_deadline(&self) -> Option<(OpId, Instant)> {
        let (op, nanos) = self.deadline_nodes.first(&self.deadlines).filter(|_| DEADLINES)?;
        Some((OpId(op), Instant::from_nanos(nanos)))
    }

    /// Puts an operation that is [marked](Op::mark_finished) on its completion queue.
    #[inline]
    pub(crate) fn queue(&mut self, op: OpId, kind: OperationKind, reporting: &Reporting) {
        self.queue_run(
            op,
            op,
            if kind.is_outgoing() { reporting.sends } else { reporting.receives },
        );
    }

    /// As [`queue`](Self::queue), for those that are linked from `first` to `last`.
    #[inline]
    pub(crate) fn queue_run(&mut self, first: OpId, last: OpId, queue: u32) {
        self.queues[queue].finished.append(&mut self.records, first.0, last.0);
    }

    /// Tells the endpoint's counter for this one kind of operation, if it has one. It says whether
    /// that triggered anything.
    #[inline]
    pub(crate) fn count(&mut self, kind: Counted, more: Count, reporting: &Reporting) -> bool {
        COUNTERS && reporting.counted.intersects(kind) && {
            let counter = reporting.counters[kind.index()];
            self.counters.add(&mut self.records, counter, more)
        }
    }

    /// A queue's completions, or only the simple ones at its front.
    #[inline]
    pub(crate) fn finished(
        &mut self,
        queue: CompletionQueue,
        is_simple: bool,
    ) -> Option<Finished<'_>> {
        let queue = &mut self.queues.get_mut(queue.0)?.finished;
        Some(Finished { queue, records: &mut self.records, idle: &mut self.idle, is_simple })
    }
}

/// Takes completions from one queue.
pub(crate) struct Finished<'a> {
    queue: &'a mut Queue,
    records: &'a mut Slab<Op>,
    idle: &'a mut [u32; 4],
    is_simple: bool,
}

impl Iterator for Finished<'_> {
    type Item = Completion;

    #[cfg_attr(feature = "fast-paths", inline(always))]
    fn next(&mut self) -> Option<Completion> {
        let first = self.queue.front_or_none();
        let is_left =
            |op: &Op| self.is_simple && (op.has(OpFlags::INTRICATE) || op.buffer.is_owned());
        self.records.at(first).filter(|op| !is_left(op))?;
        let (handle, record) = self.records.release_taken(first);
        let done = Completion::take(Operation(handle), record, self.is_simple);
        self.queue.advance(*record.queue_link());
        self.idle[record.quota as usize] += 1;
        Some(done)
    }
}

impl core::ops::Index<OpId> for Operations {
    type Output = Op;

    #[inline]
    fn index(&self, op: OpId) -> &Op {
        &self.records[op]
    }
}

impl core::ops::IndexMut<OpId> for Operations {
    #[inline]
    fn index_mut(&mut self, op: OpId) -> &mut Op {
        &mut self.records[op]
    }
}
