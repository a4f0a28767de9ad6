//! Counters, and the operations that start when one reaches a threshold.

use core::iter;

use cambric_hal::Error;

use super::Engine;
use crate::events::{Count, Op, OpFlags, OperationKind, Options, Place, Quota};
use crate::features::COUNTERS;
use crate::handles::{Counter, Operation, Peer};

impl Engine {
    pub(super) fn defer(&mut self, op: u32, counter: Counter, threshold: u64) {
        let record = &mut self.ops[op];
        (record.place, record.counter, record.order) =
            (Place::Deferred, counter.0.index(), threshold);
        let deferred = &mut self.counters[counter.0.index()].deferred;
        let mut newest_first =
            iter::successors(deferred.back(), |&other| self.ops[other].link.previous());
        let before = newest_first.find(|&other| self.ops[other].order <= threshold);
        deferred.insert_after(&mut self.ops.slab, before, op);
        self.add_count(counter.0.index(), Count::default());
    }

    pub(crate) fn add_count(&mut self, counter: u32, more: Count) {
        self.set_count(counter, self.counters[counter].count.plus(more));
    }

    /// Operations that fall due start at the end of the poll, so that a chain of them is a loop.
    pub(crate) fn set_count(&mut self, counter: u32, count: Count) {
        self.counters[counter].count = count;
        while let Some(op) = self.counters[counter]
            .deferred
            .front()
            .filter(|&op| self.ops[op].order <= count.total())
        {
            self.unlink(op);
            self.ops[op].place = Place::Due;
            self.due.push_back(&mut self.ops.slab, op);
            self.hurry();
        }
    }

    pub(crate) fn post_count(
        &mut self,
        counter: Counter,
        count: Count,
        sets: bool,
        options: &Options,
    ) -> Result<Operation, Error> {
        self.check_options(options)?;
        self.counters.get(counter.0).ok_or(Error::Stale("counter"))?;
        let flags = if sets { options.flags | OpFlags::SETS } else { options.flags };
        let (operation, record) = self
            .ops
            .acquire(Quota::Sends, OperationKind::Count, flags)
            .ok_or(Error::Busy("sends"))?;
        // It has no endpoint or peer, and keeps its counter in the peer's place.
        (record.endpoint, record.peer) = (u32::MAX, Peer(counter.0));
        (record.len, record.data) = (count.successes, count.errors);
        if self.arm(operation.0.index(), options) {
            self.start(operation.0.index());
        }
        Ok(operation)
    }

    /// Fails those operations, among all that are yet to be triggered or started, that are `doomed`.
    pub(super) fn fail_deferred(&mut self, cause: Error, doomed: impl Fn(&Op) -> bool) {
        let is_any = self.counters.iter().any(|(_, state)| !state.deferred.is_empty());
        if !COUNTERS || (!is_any && self.due.is_empty()) {
            return;
        }
        // A failure is counted, and so may move others from one list to the other.
        for op in 0..self.ops.slab.high_water() {
            let is_waiting = |record: &&Op| matches!(record.place, Place::Deferred | Place::Due);
            if self.ops.slab.get(self.op_handle(op)).filter(is_waiting).is_some_and(&doomed) {
                self.finish(op, Err(cause));
            }
        }
    }

    pub(super) fn start_due(&mut self) {
        while COUNTERS && let Some(op) = self.due.front() {
            self.unlink(op);
            self.start(op);
        }
    }

    fn start(&mut self, op: u32) {
        let record = &self.ops[op];
        match record.kind {
            OperationKind::Count => {
                let (counter, sets) = (record.peer.0, record.has(OpFlags::SETS));
                let count = Count { successes: record.len, errors: record.data };
                self.finish(op, Ok(()));
                match self.counters.get(counter) {
                    Some(_) if sets => self.set_count(counter.index(), count),
                    Some(_) => self.add_count(counter.index(), count),
                    None => {}
                }
            }
            OperationKind::Receive
            | OperationKind::MultiReceive
            | OperationKind::Tally
            | OperationKind::Peek => self.start_receive(op),
            _ => match self.session_to(record.endpoint, record.peer) {
                Ok(session) => {
                    self.enqueue(op, session);
                    self.schedule(session);
                }
                Err(error) => self.finish(op, Err(error)),
            },
        }
    }
}
