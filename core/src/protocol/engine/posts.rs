//! What every outgoing post shares: its record, its connection, the backlog, and being cancelled.

use cambric_hal::{Device, Error, PeerSlot};

use super::Engine;
use super::table::first_of;
use crate::features::{BULK, CONNECTIONS, COUNTERS, RDMA};
use crate::handles::{ConnectionId, Counter, EndpointId, OpId, Operation, Peer, TransferId};
use crate::hint::likely;
use crate::memory::Buffer;
use crate::operation::{Count, Detail, Op, OpFlags, OperationKind, Options, Place, Quota};
use crate::protocol::connection::Connection;
use crate::protocol::context::Context;
use crate::protocol::options::EndpointKind;
use crate::protocol::transfer::{INLINE, Pin, Role, Stage};

/// What is known of an outgoing operation when it is posted.
#[derive(Clone, Copy)]
pub(super) struct Post {
    pub(super) endpoint: EndpointId,
    pub(super) peer: Peer,
    pub(super) kind: OperationKind,
    pub(super) tag: Option<u64>,
    pub(super) len: usize,
    pub(super) options: Options,
}

impl Post {
    /// Fills in a new record, which can be done after its packet has left.
    #[inline]
    pub(super) fn fill(&self, record: &mut Op, buffer: Buffer) {
        record.endpoint = self.endpoint;
        record.peer = self.peer;
        record.context = self.options.context;
        record.tag = self.tag.unwrap_or(0);
        record.data = self.options.data;
        record.len = self.len as u64;
        record.buffer.fill(buffer);
    }
}

impl Engine {
    /// The connection that a post can use at once, if there is one.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub(super) fn open_way(
        &mut self,
        endpoint: EndpointId,
        peer: Peer,
        options: &Options,
    ) -> Option<(&mut Connection, Context<'_>)> {
        let book = &self.pools.book;
        let mut process = book.contacts.get(peer.0)?;
        if !likely(process.process == peer.id()) {
            process = &book[process.process];
        }
        if options.flags.has(OpFlags::HELD_BACK)
            || (!process.untold.is_empty()
                && process.untold.contains(self.endpoints[endpoint].seat))
            || self.is_inherited()
        {
            core::hint::cold_path();
            return None;
        }
        let id = first_of(&self.connections, process.connection, endpoint)?;
        let connection = self.connections.at_mut(id.0)?;
        let cx = Context { endpoint: &mut self.endpoints[endpoint], pools: &mut self.pools };
        Some((connection, cx))
    }

    /// Takes an outgoing operation's record. [`fill`](Post::fill) must follow.
    #[inline]
    pub(super) fn acquire(&mut self, post: &Post) -> Result<Operation, Error> {
        let flags = post.options.record_flags() | OpFlags::of_tag(post.tag);
        match self.pools.ops.acquire(Quota::Sends, post.kind, flags) {
            Some((operation, _)) => Ok(operation),
            None => self
                .acquire_spare(post.endpoint, post.peer, post.kind, flags)
                .ok_or(Error::Busy("sends")),
        }
    }

    #[cold]
    #[inline(never)]
    fn acquire_spare(
        &mut self,
        endpoint: EndpointId,
        peer: Peer,
        kind: OperationKind,
        flags: OpFlags,
    ) -> Option<Operation> {
        self.is_crowded_out(endpoint, peer, self.pools.limits.sends).then_some(())?;
        Some(self.pools.ops.acquire(Quota::SpareSends, kind, flags)?.0)
    }

    /// Whether other peers hold most of a limit, while this one has little waiting. It may then have
    /// some of the spare records, so that a peer that has stopped holds up only its own operations.
    pub(super) fn is_crowded_out(&self, endpoint: EndpointId, peer: Peer, limit: u32) -> bool {
        let Ok(process) = self.process_of(endpoint, peer) else { return false };
        let own = self.find(endpoint, process).map_or(0, |id| self.connections[id].posted());
        own < 16 && self.pools.transfers.posted - own > limit / 2
    }

    /// Refuses a post that cannot go to a peer. Unless it is deferred, this gives its connection.
    pub(super) fn way_to(
        &mut self,
        endpoint: EndpointId,
        peer: Peer,
        is_deferred: bool,
    ) -> Result<Option<ConnectionId>, Error> {
        if self.is_inherited() {
            return Err(Error::Invalid("a forked child cannot use its parent's endpoint"));
        } else if CONNECTIONS && self.endpoints[endpoint].kind == EndpointKind::Connected {
            self.endpoints[endpoint].paired_peer()?;
        }
        self.follow_restart(peer);
        let process = self.process_of(endpoint, peer)?;
        if is_deferred {
            return Ok(None);
        }
        self.check_no_loss(endpoint, process)?;
        self.connect(endpoint, peer).map(Some)
    }

    /// Puts a new operation that has not left at once in its connection's backlog.
    #[inline(never)]
    pub(super) fn queue(
        &mut self,
        link: &mut impl Device,
        op: OpId,
        role: Role,
        copy: &[&[u8]],
        options: &Options,
    ) -> Result<(), Error> {
        let (transfer, way) = self.prepare(op, role, copy, options)?;
        self.start(link, transfer, way, options);
        Ok(())
    }

    /// The half of [`queue`](Self::queue) that may refuse. Unless it is deferred, it gives the connection.
    #[inline]
    pub(super) fn prepare(
        &mut self,
        op: OpId,
        role: Role,
        copy: &[&[u8]],
        options: &Options,
    ) -> Result<(TransferId, Option<ConnectionId>), Error> {
        let len: usize = copy.iter().map(|part| part.len()).sum();
        self.pools.ops.check(op, options)?;
        if len > self.pools.limits.inject_bytes as usize {
            return Err(Error::Limit("bytes that one inject or atomic may copy"));
        }
        let record = &self.pools.ops[op];
        let (endpoint, peer, injects) = (record.endpoint, record.peer, self.pools.limits.injects);
        let id = self.way_to(endpoint, peer, options.flags.has(OpFlags::DEFERRED))?;
        if len > INLINE
            && self.pools.staging.in_use() >= injects
            && !self.is_crowded_out(endpoint, peer, injects)
        {
            return Err(Error::Busy("injects"));
        }
        Ok((self.context(endpoint).new_transfer(op, role, copy)?, id))
    }

    #[inline]
    pub(super) fn start(
        &mut self,
        link: &mut impl Device,
        transfer: TransferId,
        way: Option<ConnectionId>,
        options: &Options,
    ) {
        let op = self.pools.transfers[transfer].op;
        let (true, Some(id)) = (self.arm(op, options), way) else { return };
        let (connection, mut cx) = self.connection(id);
        // Behind one that waits for the peer, another cannot leave before the next poll.
        let is_stuck = match cx.pools.transfers[transfer].role {
            Role::Send { .. } => connection.lacks_credit(),
            _ => connection.lacks_window(),
        };
        connection.enqueue(&mut cx, transfer);
        if !is_stuck {
            self.take_turn(link, id);
        }
        if !options.flags.has(OpFlags::MORE) {
            link.flush();
        }
    }

    /// Posts a change to a counter, which waits for its trigger.
    pub(crate) fn post_count(
        &mut self,
        counter: Counter,
        count: Count,
        sets: bool,
        options: &Options,
    ) -> Result<Operation, Error> {
        let ops = &mut self.pools.ops;
        ops.counters.get(counter)?;
        let (operation, op) = ops
            .acquire(Quota::Sends, OperationKind::Count, OpFlags::SILENT)
            .ok_or(Error::Busy("sends"))?;
        op.endpoint = EndpointId::NONE;
        op.set_detail(Detail::Count { counter, count, sets });
        ops.check(operation.id(), options).map_err(|error| self.refuse(operation.id(), error))?;
        self.arm(operation.id(), options);
        Ok(operation)
    }

    /// Starts the operations that have been triggered. Those whose peers find no slot stay due.
    #[inline(never)]
    pub(super) fn start_due(&mut self) {
        let mut passed_over: Option<OpId> = None;
        while let Some(op) = match passed_over {
            Some(last) => self.pools.ops[last].link.next().map(OpId),
            None => self.pools.ops.counters.first_due(),
        } {
            let Op { endpoint, peer, transfer, detail, .. } = self.pools.ops[op];
            let way = transfer.some().map(|_| self.way_to(endpoint, peer, false));
            if let Some(Err(Error::Busy(_))) = way {
                passed_over = Some(op);
                continue;
            }
            let ops = &mut self.pools.ops;
            ops.counters.withdraw(&mut ops.records, op);
            match (detail, way) {
                (Detail::Count { counter, count, sets }, _) => {
                    ops.release(op);
                    if let Ok(state) = ops.counters.get(counter) {
                        let count = if sets { count } else { state.count.plus(count) };
                        ops.counters.set(&mut ops.records, counter, count);
                    }
                }
                (_, None) => self.start_any_receive(op),
                (_, Some(Ok(Some(id)))) => {
                    let (connection, mut cx) = self.connection(id);
                    connection.enqueue(&mut cx, transfer);
                    connection.schedule(&mut cx);
                }
                (_, Some(outcome)) => self.context(endpoint).finish(op, outcome.map(drop)),
            }
        }
        self.pools.ops.counters.is_stalled = passed_over.is_some();
        self.pools.agenda.wants_tick |= passed_over.is_some();
    }

    /// The unfinished parts of a batch.
    pub(super) fn parts_of(&self, batch: OpId) -> impl Iterator<Item = OpId> + '_ {
        let parts = &self.pools.ops.parts;
        core::iter::successors(parts.after(batch, batch), move |&part| parts.after(batch, part))
    }

    /// The endpoint, slot and key of what an operation offers to its peer.
    pub(crate) fn offer_of(&self, operation: Operation) -> Option<(EndpointId, PeerSlot, u64)> {
        let transfer = self.pools.ops.records.get(operation.0)?.transfer.some().filter(|_| RDMA)?;
        let record = &self.pools.transfers[transfer];
        let Pin::Offered { key } = record.loan.pin else { return None };
        (record.stage == Stage::Exposed).then(|| (record.endpoint, record.slot(), key))
    }

    /// Ends an operation early with `error`, and says whether it did. Unless it `insists`, that is
    /// only if nothing is lost. A receive that has its message always finishes.
    pub(crate) fn stop(&mut self, operation: Operation, error: Error, insists: bool) -> bool {
        let (op, ops) = (operation.id(), &mut self.pools.ops);
        let Some(record) = ops.records.get(operation.0) else { return false };
        let endpoint = record.endpoint;
        match (record.place, record.detail) {
            (_, Detail::Count { .. }) if COUNTERS => {
                ops.counters.withdraw(&mut ops.records, op);
                ops.release(op);
            }
            (Place::Held, Detail::Batch { .. }) if BULK => {
                return self.stop_parts(op, error, insists);
            }
            (Place::Deferred | Place::Due | Place::Posted, _) => {
                self.context(endpoint).finish(op, Err(error))
            }
            (Place::Active, _) if record.transfer != TransferId::NONE => {
                let (transfer, state) = (record.transfer, &self.pools.transfers[record.transfer]);
                if state.lane.is_none() || !state.is_outgoing() {
                    return false;
                }
                let (connection, mut cx) = self.connection(state.origin.connection);
                if !insists && !connection.can_cancel(&cx.pools.transfers[transfer]) {
                    return false;
                }
                connection.abandon(&mut cx, transfer, error);
            }
            _ => return false,
        }
        true
    }

    fn stop_parts(&mut self, batch: OpId, error: Error, insists: bool) -> bool {
        let (mut next, mut any) = (self.pools.ops.parts.after(batch, batch), false);
        while let Some(part) = next {
            next = self.pools.ops.parts.after(batch, part);
            any |= self.stop(self.pools.ops.handle(part), error, insists);
        }
        any
    }
}
