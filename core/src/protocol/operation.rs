//! An operation's life: how it joins a session, moves between lists, and ends exactly once.

use cambric_hal::{Error, PeerFault};

use super::transmit::Word;
use super::{Engine, Life};
use crate::events::{Exchange, Lane, OpFlags, OperationKind, Options, Place, Quota};
use crate::features::COUNTERS;
use crate::handles::Operation;
use crate::matching::{Class, chunks_for};
use crate::wire::{Control, Protocol, Refusal};

impl Engine {
    /// Refuses options that cannot be honoured.
    #[inline]
    pub(super) fn check_options(&self, options: &Options) -> Result<(), Error> {
        if options.flags.has(OpFlags::COMMIT) {
            return Err(Error::Unsupported("the commit completion level"));
        }
        if options.flags.contains(OpFlags::DEFERRED)
            && self.counters.get(options.counter.0).is_none()
        {
            return Err(Error::Stale("counter"));
        }
        Ok(())
    }

    /// Applies a new operation's deadline and trigger, and says whether it may start now.
    #[inline]
    pub(super) fn arm(&mut self, op: u32, options: &Options) -> bool {
        if options.flags.has(OpFlags::DEADLINE) {
            self.add_deadline(op, options.deadline);
        }
        if options.flags.has(OpFlags::DEFERRED) {
            self.defer(op, options.counter, options.threshold);
        }
        !options.flags.has(OpFlags::DEFERRED)
    }

    #[inline]
    pub(super) fn attach(&mut self, op: u32, session: u32) {
        let record = &mut self.ops[op];
        record.exchange = Exchange { session, ..Exchange::default() };
        record.flags.insert(OpFlags::ATTACHED);
        self.tick_wanted = true;
    }

    /// Queues an operation that was posted here on its session.
    #[inline]
    pub(super) fn enqueue(&mut self, op: u32, session: u32) {
        self.attach(op, session);
        let state = &self.sessions[session];
        let is_fenced = self.ops[op].has(OpFlags::FENCE) && state.outgoing > 0;
        if is_fenced || !state.lane(Lane::Fenced).is_empty() {
            self.enter_lane(op, Lane::Fenced);
        } else {
            self.enter_request_lane(op, session);
        }
    }

    #[inline]
    fn enter_request_lane(&mut self, op: u32, session: u32) {
        self.sessions[session].outgoing += 1;
        self.enter_lane(
            op,
            if self.ops[op].kind == OperationKind::Send { Lane::Messages } else { Lane::Accesses },
        );
    }

    /// Lets fenced operations go, up to the next fence, once nothing is ahead of them.
    pub(super) fn lift_fence(&mut self, session: u32) {
        while let Some(op) = self.sessions[session].lane(Lane::Fenced).front() {
            if self.ops[op].has(OpFlags::FENCE) && self.sessions[session].outgoing > 0 {
                break;
            }
            self.unlink(op);
            self.enter_request_lane(op, session);
            self.schedule(session);
        }
    }

    /// Puts an attached operation that is on no list at the back of a lane.
    #[inline]
    pub(super) fn enter_lane(&mut self, op: u32, lane: Lane) {
        let record = &mut self.ops[op];
        record.place = Place::Lane(lane);
        let state = &mut self.sessions[record.exchange.session];
        state.lanes[lane as usize].push_back(&mut self.ops.slab, op);
        if matches!(lane, Lane::Messages | Lane::Fenced) {
            state.epoch.direct_len = 0;
        }
    }

    #[inline]
    pub(super) fn move_to(&mut self, op: u32, lane: Lane) {
        self.unlink(op);
        self.enter_lane(op, lane);
    }

    /// Takes an operation off whichever list it is on.
    pub(super) fn unlink(&mut self, op: u32) {
        let record = &mut self.ops[op];
        let (place, endpoint, counter) =
            (core::mem::take(&mut record.place), record.endpoint, record.counter);
        let (session, class) = (record.exchange.session, Class::of(record));
        let ops = &mut self.ops.slab;
        match place {
            Place::Lane(lane) => self.sessions[session].lanes[lane as usize].unlink(ops, op),
            Place::Posted => self.endpoints[endpoint].posted[class as usize].remove(
                ops,
                &mut self.posted_index,
                op,
            ),
            Place::Deferred | Place::Due if !COUNTERS => {}
            Place::Deferred => self.counters[counter].deferred.unlink(ops, op),
            Place::Due => self.due.unlink(ops, op),
            Place::Releasing => self.endpoints[endpoint].releasing.unlink(ops, op),
            Place::Nowhere | Place::Held | Place::Finished => {}
        }
    }

    /// Forgets that the peer has been sent the request.
    #[inline]
    pub(super) fn unstart(&mut self, op: u32) {
        let record = &mut self.ops[op];
        if record.has(OpFlags::NAMED) {
            self.names.remove(op);
        }
        if record.has(OpFlags::IN_WINDOW) {
            let epoch = &mut self.sessions[record.exchange.session].epoch;
            (epoch.accesses, epoch.is_put_off) = (epoch.accesses - 1, false);
        }
        record
            .flags
            .remove(OpFlags::NAMED | OpFlags::IN_WINDOW | OpFlags::STARTED | OpFlags::BRIEF);
    }

    /// Ends an operation. Its completion follows once nothing uses its buffer.
    pub(super) fn finish(&mut self, op: u32, result: Result<(), Error>) {
        let was_fenced = self.ops[op].place == Place::Lane(Lane::Fenced);
        self.unlink(op);
        let record = &mut self.ops[op];
        if let Err(error) = result {
            record.error.get_or_insert(error);
        }
        if record.has(OpFlags::DEADLINE) {
            record.flags.remove(OpFlags::DEADLINE);
            self.deadlines.unlink(&mut self.ops.slab, op);
        }
        if self.ops[op].has(OpFlags::ATTACHED) {
            self.detach(op, was_fenced);
            let record = &mut self.ops[op];
            if record.exchange.holds > 0 || record.exchange.pin.key().is_some() {
                return self.await_release(op);
            }
        } else if self.ops[op].is_multi_receive() && self.ops[op].exchange.holds > 0 {
            self.ops[op].place = Place::Held;
            return;
        }
        self.report(op);
    }

    pub(super) fn await_release(&mut self, op: u32) {
        let record = &mut self.ops[op];
        (record.place, self.has_work) = (Place::Releasing, true);
        self.endpoints[record.endpoint].releasing.push_back(&mut self.ops.slab, op);
    }

    #[inline]
    fn detach(&mut self, op: u32, was_fenced: bool) {
        self.unstart(op);
        let record = &self.ops[op];
        let (session, quota) = (record.exchange.session, record.quota);
        let state = &mut self.sessions[session];
        state.outgoing -= u32::from(quota == Quota::Sends && !was_fenced);
        let is_blocking =
            !(state.lane(Lane::Accesses).is_empty() && state.lane(Lane::Messages).is_empty());
        if is_blocking || self.endpoints[state.endpoint].life == Life::Draining {
            self.schedule(session);
        }
        self.lift_fence(session);
        if quota == Quota::Responses && self.ops[op].has(OpFlags::DATA) {
            // A write that failed brings no immediate, but its sender has paid for one.
            self.forfeit_immediate(session);
        }
    }

    /// Ends an operation early, and tells the peer if it has a half to end.
    pub(super) fn abandon(&mut self, op: u32, error: Error) {
        if self.ops[op].has(OpFlags::STARTED) && self.ops[op].exchange.sent == 0 {
            self.refund_immediate(op);
        }
        let record = &self.ops[op];
        let Exchange { session, message_id, peer_name, unasked, .. } = record.exchange;
        let word = match record.kind {
            _ if !record.has(OpFlags::STARTED) || self.sessions[session].is_foreign() => None,
            OperationKind::Send if self.sessions[session].landing().is_some() => None,
            OperationKind::Send => {
                Some(Control::Tombstone { message_id, chunks: chunks_for(unasked) })
            }
            _ => peer_name.map(|id| Control::Refused { id, refusal: error.into() }),
        };
        self.finish(op, Err(error));
        if let Some(word) = word {
            self.note(session, Word::Control(word));
        }
    }

    /// Cancels an operation if that loses nothing, and says whether it did.
    pub(crate) fn cancel(&mut self, operation: Operation) -> bool {
        let Some(record) = self.ops.slab.get(operation.0) else { return false };
        let can = match record.place {
            Place::Held if record.has(OpFlags::BATCH) => return self.cancel_batch(operation),
            Place::Deferred | Place::Due | Place::Posted => true,
            Place::Lane(_) if !record.has(OpFlags::STARTED) => true,
            // A long message that nobody has asked for yet can still be taken back.
            Place::Lane(Lane::Waiting) if record.kind == OperationKind::Send => {
                let exchange = &record.exchange;
                let is_unasked = matches!(exchange.protocol, Protocol::Long | Protocol::Read)
                    && exchange.peer_name.is_none();
                is_unasked && !self.sessions[exchange.session].is_foreign()
            }
            _ => false,
        };
        if can {
            self.abandon(operation.0.index(), Error::Cancelled);
        }
        can
    }

    /// The peer will not serve an operation, or has given up its half.
    pub(super) fn on_refused(&mut self, session: u32, name: u32, refusal: Refusal) {
        let Some(op) = self.named(session, name) else { return self.drop_packet(session) };
        let record = &self.ops[op];
        let can_retry = matches!(record.kind, OperationKind::Write | OperationKind::Read)
            && record.has(OpFlags::IN_WINDOW);
        match refusal {
            Refusal::Retry if can_retry && record.exchange.peer_name.is_none() => {
                self.retry_access(op)
            }
            Refusal::Retry => self.fail_session(session, PeerFault::Misbehaved.into()),
            _ => self.finish(op, Err(refusal.into())),
        }
    }
}
