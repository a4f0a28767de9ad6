//! Completions that no post asked for: the messages in a multi-receive buffer, and immediates.
//! They share one pool of pieces. When it is empty they wait as arrivals, under credit.

use cambric_hal::{Verdict, View};

use super::{Engine, Life};
use crate::events::{OpFlags, OperationKind, Place, Quota};
use crate::features::BULK;
use crate::handles::{Operation, Peer};
use crate::matching::{Content, Match, Standing};

impl Engine {
    fn take_piece(&mut self, endpoint: u32, kind: OperationKind, flags: OpFlags) -> Option<u32> {
        let piece =
            if self.pieces_wanted { None } else { self.ops.acquire(Quota::Pieces, kind, flags) };
        let Some((operation, record)) = piece else {
            self.pieces_wanted = true;
            return None;
        };
        (record.endpoint, record.context) = (endpoint, 0);
        Some(operation.0.index())
    }

    /// Whether a message may go into a posted multi-receive. If not, the buffer is released: only
    /// a message too long for all of it is ever truncated.
    pub(super) fn has_room_for(&mut self, multi: u32, len: u64) -> bool {
        let record = &self.ops[multi];
        let fits = record.len == 0 || len <= record.buffer.len() as u64 - record.len;
        if !fits {
            self.finish(multi, Ok(()));
        }
        fits
    }

    /// Makes a receive for the next `len` bytes of a multi-receive buffer.
    pub(super) fn cut_piece(&mut self, multi: u32, len: u64) -> Option<u32> {
        let record = &self.ops[multi];
        let (flags, context) = ((record.flags & OpFlags::TAGGED) | OpFlags::PIECE, record.context);
        let piece = self.take_piece(record.endpoint, OperationKind::Receive, flags)?;
        let parent = Operation(self.ops.slab.handle(multi)?);
        let record = &mut self.ops[multi];
        let offset = record.len as usize;
        let room = len.min((record.buffer.len() - offset) as u64) as usize;
        record.len += room as u64;
        record.exchange.holds += 1;
        let is_used_up = record.buffer.len() - offset - room < record.room.max(1);
        let record = &mut self.ops[piece];
        (record.parent, record.context, record.start, record.room) =
            (parent, context, offset, room);
        if is_used_up {
            self.finish(multi, Ok(()));
        }
        Some(piece)
    }

    pub(super) fn on_piece_finished(&mut self, multi: u32) {
        let record = &mut self.ops[multi];
        record.exchange.holds -= 1;
        if record.exchange.holds == 0 && record.place == Place::Held {
            self.report(multi);
        }
    }

    /// Fills a posted multi-receive with the unexpected messages that it accepts.
    pub(super) fn fill_from_unexpected(&mut self, multi: u32) {
        let (endpoint, wanted) = (self.ops[multi].endpoint, Match::of(&self.ops[multi]));
        let is_posted = |engine: &Self| {
            engine.ops.slab.handle(multi).is_some() && engine.ops[multi].place == Place::Posted
        };
        while is_posted(self)
            && let Some((arrival, message)) = self.peek(endpoint, &wanted)
        {
            if !self.has_room_for(multi, message.len) {
                return;
            }
            let Some(piece) = self.cut_piece(multi, message.len) else { return };
            self.adopt(piece, arrival);
        }
    }

    /// The bytes of a multi-receive buffer, until its own completion is taken.
    pub(crate) fn multi_receive_bytes(
        &self,
        operation: Operation,
        offset: usize,
    ) -> Option<View<'_>> {
        let record = self
            .ops
            .slab
            .get(operation.0)
            .filter(|record| record.kind == OperationKind::MultiReceive)?;
        Some(record.buffer.view(offset))
    }

    /// Reports a write's immediate data, which has cost its sender one credit.
    pub(super) fn on_immediate(&mut self, session: u32, data: u64, len: u64) -> Verdict {
        if !self.is_in_credit(session, 0) {
            return Verdict::Taken;
        }
        let (endpoint, peer) = (self.sessions[session].endpoint, self.sessions[session].peer);
        let state = &self.endpoints[endpoint];
        if BULK && state.options.tally_immediates && u32::try_from(data).is_ok() {
            return self.tally(session, peer, data, len);
        }
        if state.life != Life::Enabled || self.complete_immediate(endpoint, peer, data, len) {
            self.charge(session, 0, false);
            return Verdict::Taken;
        }
        let Some(arrival) = self.store(session, Content::Immediate { data, len }, 0) else {
            return self.no_room(session);
        };
        self.arrivals[arrival].standing = Standing::Backlogged;
        self.backlog.push_back(&mut self.arrivals.slab, arrival);
        Verdict::Taken
    }

    pub(super) fn forfeit_immediate(&mut self, session: u32) {
        if self.sessions[session].epoch.messages.left > 0 {
            self.charge(session, 0, false);
        }
    }

    fn complete_immediate(&mut self, endpoint: u32, peer: Peer, data: u64, len: u64) -> bool {
        let Some(op) = self.take_piece(endpoint, OperationKind::Immediate, OpFlags::DATA) else {
            return false;
        };
        let record = &mut self.ops[op];
        (record.peer, record.data, record.len) = (peer, data, len);
        self.report(op);
        true
    }

    /// Gives pieces that have been freed to what has waited longest for them.
    pub(super) fn resume_pieces(&mut self) {
        if !self.pieces_wanted || !self.ops.has_room(Quota::Pieces) {
            return;
        }
        self.pieces_wanted = false;
        while let Some(arrival) = self.backlog.front() {
            let record = &self.arrivals[arrival];
            if let Content::Immediate { data, len } = record.content
                && !self.complete_immediate(record.endpoint, record.peer, data, len)
            {
                return;
            }
            self.release_arrival(arrival);
        }
        self.for_each_endpoint(|engine, endpoint| {
            engine.for_each_posted(endpoint, |engine, op| {
                if engine.ops[op].is_multi_receive() && !engine.pieces_wanted {
                    engine.fill_from_unexpected(op);
                }
            });
        });
    }
}
