//! Turns operations that are over into completions and counts.

use cambric_hal::Error;

use super::{Engine, RECEIVE_QUEUE, SEND_QUEUE};
use crate::events::{Completion, Count, Counted, OpFlags, OperationKind, Place, Quota};
use crate::features::COUNTERS;
use crate::handles::CompletionQueue;
use crate::storage::Nodes;

impl Engine {
    /// Counts an operation that is over, and queues its completion.
    pub(super) fn report(&mut self, op: u32) {
        let record = &mut self.ops[op];
        let (endpoint, kind, flags, error) =
            (record.endpoint, record.kind, record.flags, record.error);
        let (is_served, parent, peer) =
            (record.quota == Quota::Responses, record.parent.0.index(), record.peer);
        if flags.has(OpFlags::STAGED) {
            self.staging.release(record.staged).expect("the operation had this buffer");
        }
        if COUNTERS && kind == OperationKind::Count {
            return self.discard(op);
        }
        if flags.has(OpFlags::PART) {
            self.discard(op);
            return self.on_part_finished(parent, peer, error);
        }
        if let Some(error) = error {
            self.endpoints[endpoint].stats.errors.count(error);
            if !matches!(error, Error::Truncated { .. }) {
                record.len = 0;
            }
        }
        let counted = kind.counted();
        let is_outgoing = counted.intersects(Counted::SENDS | Counted::WRITES | Counted::READS);
        let queue = if is_outgoing { SEND_QUEUE } else { RECEIVE_QUEUE };
        let is_wanted = !is_served && !flags.has(OpFlags::SILENT);
        let is_shown = is_wanted && (error.is_some() || !flags.has(OpFlags::QUIET));
        match is_shown {
            true => self.queue_completion(op, self.endpoints[endpoint].queues[queue]),
            false => self.discard(op),
        }
        if is_wanted {
            self.count(endpoint, counted, error.is_none());
        }
        if flags.has(OpFlags::PIECE) {
            self.on_piece_finished(parent);
        }
    }

    #[inline(always)]
    pub(super) fn queue_completion(&mut self, op: u32, queue: u32) {
        let mut ops = self.ops.slab.records();
        ops.node(op).place = Place::Finished;
        self.queues[queue].finished.push_back(&mut ops, op);
    }

    fn discard(&mut self, op: u32) {
        let record = self.ops.release(op);
        record.error = None;
        drop(record.buffer.take());
        self.on_record_freed();
    }

    #[inline(always)]
    fn on_record_freed(&mut self) {
        if self.pieces_wanted {
            self.hurry();
        }
    }

    /// Tells the endpoint's counter for this kind of operation, if it has one.
    #[inline(always)]
    pub(super) fn count(&mut self, endpoint: u32, counted: Counted, succeeded: bool) {
        if COUNTERS && self.endpoints[endpoint].counted.intersects(counted) {
            self.tell_counter(endpoint, counted, succeeded);
        }
    }

    #[inline(never)]
    fn tell_counter(&mut self, endpoint: u32, counted: Counted, succeeded: bool) {
        if let Some(counter) =
            self.endpoints[endpoint].counters[counted.bits().trailing_zeros() as usize]
        {
            self.add_count(
                counter.0.index(),
                Count { successes: succeeded.into(), errors: (!succeeded).into() },
            );
        }
    }

    #[inline(always)]
    pub(crate) fn take_completion(
        &mut self,
        queue: CompletionQueue,
    ) -> Result<Option<Completion>, Error> {
        let state = self.queues.get_mut(queue.0).ok_or(Error::Stale("completion queue"))?;
        let Some((operation, record)) = self.ops.release_front(&mut state.finished) else {
            return Ok(None);
        };
        let completion = Completion::take(operation, record);
        self.on_record_freed();
        Ok(Some(completion))
    }
}
