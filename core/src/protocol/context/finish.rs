//! How an operation ends, exactly once.
//!
//! Its buffer goes back to its owner only once it is reported. One that has a transfer gets
//! there only through [`Context::end`], which waits until the device holds no token and no
//! registration of that transfer; and a parent only after its last child.

use cambric_hal::Error;

use super::Context;
use crate::features::{COUNTERS, FAST_PATHS, LOANS, RDMA};
use crate::handles::{OpId, TransferId};
use crate::matching::Class;
use crate::operation::{Count, Counted, Op, OpFlags, OperationKind, Place};
use crate::protocol::transfer::{Bytes, Stage};

impl Context<'_> {
    /// Ends an operation that is on no connection.
    pub(in crate::protocol) fn finish(&mut self, op: OpId, result: Result<(), Error>) {
        let ops = &mut self.pools.ops;
        match ops[op].place {
            Place::Posted => {
                let class = Class::of(&ops[op]);
                self.endpoint.matcher.unpost(&mut ops.records, &mut self.pools.index, class, op);
            }
            Place::Deferred | Place::Due if COUNTERS => ops.counters.withdraw(&mut ops.records, op),
            _ => {}
        }
        ops.clear_deadline(op);
        let record = &mut ops[op];
        if let Err(error) = result {
            record.fail(error);
            self.endpoint.has_stray_failures |= record.kind.is_outgoing();
        }
        let has_children = record.children().is_some_and(|children| *children > 0);
        record.place = if has_children { Place::Held } else { Place::Active };
        match record.transfer.some() {
            _ if has_children => {}
            Some(transfer) => self.end(transfer),
            None => self.reborrow().report(op),
        }
    }

    pub(in crate::protocol) fn mark_failed(&mut self, transfer: TransferId, error: Error) {
        match self.pools.transfers[transfer].op.some() {
            Some(op) => self.pools.ops[op].fail(error),
            None => self.endpoint.reporting.errors.count(error),
        }
    }

    /// Ends a transfer that is on no connection.
    pub(in crate::protocol) fn end_as(&mut self, transfer: TransferId, result: Result<(), Error>) {
        result.unwrap_or_else(|error| self.mark_failed(transfer, error));
        self.end(transfer);
    }

    /// Ends a transfer that is on no lane. Its completion follows once the device has let go.
    #[inline]
    pub(in crate::protocol) fn end(&mut self, transfer: TransferId) {
        let record = &mut self.pools.transfers[transfer];
        if !(LOANS && (record.loan.holds > 0 || record.loan.pin.is_held())) {
            return self.reborrow().release(transfer);
        }
        record.stage = Stage::Over { is_undecided: false };
        self.reborrow().await_release(transfer);
    }

    /// Has the endpoint's next turn with the device take back what that has of a transfer.
    #[cfg_attr(feature = "fast-paths", inline(never))]
    pub(in crate::protocol) fn await_release(self, transfer: TransferId) {
        self.endpoint.releasing.push_back(&mut self.pools.transfers.records, transfer.0);
        let record = &mut self.pools.transfers[transfer];
        record.is_releasing = true;
        record.op.some().inspect(|&op| self.pools.ops.clear_deadline(op));
        self.pools.agenda.hurry();
    }

    /// Frees a transfer that no device has, and reports its operation.
    #[cfg_attr(feature = "fast-paths", inline(never))]
    pub(in crate::protocol) fn release(mut self, transfer: TransferId) {
        if let Some(op) = self.free(transfer) {
            self.complete(op, self.pools.ops[op].kind, |_| ());
        }
    }

    /// Frees a transfer that no device has, and returns its operation.
    #[cfg_attr(feature = "fast-paths", inline)]
    pub(in crate::protocol) fn free(&mut self, transfer: TransferId) -> Option<OpId> {
        let transfers = &mut self.pools.transfers;
        if LOANS && transfers[transfer].is_releasing {
            self.endpoint.releasing.unlink(&mut transfers.records, transfer.0);
        }
        transfers.note_left(transfer);
        let record = transfers.records.release(transfer.0);
        match record.bytes {
            Bytes::Staged { index, .. } => _ = self.pools.staging.release(index),
            Bytes::Region { region, .. } if RDMA => self.pools.regions.slab[region].users -= 1,
            _ => {}
        }
        transfers.served.in_use -= u32::from(record.is_served());
        record.op.some().inspect(|&op| self.pools.ops[op].transfer = TransferId::NONE)
    }

    /// Reports an operation of this kind that is on no list, and has no transfer or children, once
    /// `fill` has had its record.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub(in crate::protocol) fn complete(
        &mut self,
        op: OpId,
        kind: OperationKind,
        fill: impl FnOnce(&mut Op),
    ) {
        let record = &mut self.pools.ops[op];
        fill(record);
        if !FAST_PATHS || record.has(OpFlags::NOT_PLAIN) {
            return self.reborrow().report(op);
        }
        record.mark_finished();
        self.pools.ops.queue(op, kind, &self.endpoint.reporting);
        self.count(kind.counted(), true);
    }

    /// Counts an operation that is over, and queues its completion.
    #[cfg_attr(feature = "fast-paths", inline(never))]
    fn report(mut self, op: OpId) {
        self.pools.ops.clear_deadline(op);
        let record = &mut self.pools.ops[op];
        let (kind, error, parent, peer) = (record.kind, record.error, record.parent(), record.peer);
        let is_silent = record.has(OpFlags::SILENT);
        record.release_source(&mut self.pools.book);
        if let Some(error) = error.filter(|_| !is_silent) {
            self.endpoint.reporting.errors.count(error);
            if !matches!(error, Error::Truncated { .. }) {
                record.len = 0;
            }
        }
        if is_silent || (error.is_none() && record.has(OpFlags::QUIET)) {
            drop(self.pools.ops.release(op).buffer.take());
        } else {
            record.mark_finished();
            self.pools.ops.queue(op, kind, &self.endpoint.reporting);
        }
        if !is_silent {
            self.count(kind.counted(), error.is_none());
        }
        let Some(parent) = parent else { return };
        if kind.is_outgoing() {
            self.pools.ops.parts.remove(op);
        }
        // A batch reports its first error, and the peer that it concerned.
        let record = &mut self.pools.ops[parent.id()];
        if let Some(error) = error.filter(|_| is_silent && record.error.is_none()) {
            record.fail(error);
            record.peer = peer;
        }
        self.let_go_of(parent.id());
    }

    /// One of a parent's children has ended.
    pub(in crate::protocol) fn let_go_of(&mut self, parent: OpId) {
        let record = &mut self.pools.ops[parent];
        let is_held = record.place == Place::Held;
        let Some(children) = record.children() else { return };
        *children -= 1;
        if *children == 0 && is_held {
            self.finish(parent, Ok(()));
        }
    }

    /// Tells the endpoint's counter for this kind of operation, if it has one.
    #[inline]
    pub(in crate::protocol) fn count(&mut self, kind: Counted, succeeded: bool) {
        if self.pools.ops.count(kind, Count::of(1, succeeded), &self.endpoint.reporting) {
            self.pools.agenda.hurry();
        }
    }
}
