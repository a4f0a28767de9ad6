//! Posts receives of every kind, and pairs them with what has been stored.

use cambric_hal::{Device, Error, Instant, Landed};

use super::Engine;
use super::table::living;
use crate::address::{AddressBook, ContactFlags};
use crate::features::{BULK, FAST_PATHS, RDMA};
use crate::handles::{
    ArrivalId, Claim, ConnectionId, ContactId, Endpoint, EndpointId, OpId, Operation, Peer,
    TransferId,
};
use crate::hint::{likely, rarely};
use crate::matching::{Arrival, Class, Content, Filter, Match, Standing};
use crate::memory::{Buffer, Refused};
use crate::operation::{
    Completion, Contributors, Detail, Op, OpFlags, OperationKind, Options, Place, Quota,
};
use crate::protocol::connection::{Connection, adopt, release_arrival, turn_away};
use crate::protocol::context::{Context, NO_MEMORY};
use crate::protocol::endpoint::Life;
use crate::protocol::transfer::{Role, Stage};
use crate::wire::Envelope;

/// An unexpected message, seen without being received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Peeked {
    /// Who sent it.
    pub peer: Peer,
    /// Its whole length.
    pub len: u64,
    /// Its tag.
    pub tag: Option<u64>,
    /// Its immediate data.
    pub data: Option<u64>,
    /// Whether all of its bytes are here, so that a receive of it completes at once.
    pub is_whole: bool,
}

impl Peeked {
    #[inline]
    pub(crate) fn of(arrival: &Arrival, book: &AddressBook) -> Option<Self> {
        let Content::Message { envelope, received, .. } = &arrival.content else { return None };
        let (peer, is_whole) =
            (book.sender(arrival.source), *received == envelope.len && envelope.is_pushed());
        let Envelope { label, len, .. } = *envelope;
        Some(Self { peer, len, tag: label.tag(), data: label.data(), is_whole })
    }
}

/// The message that a receive has taken whole.
impl From<&Completion> for Peeked {
    #[inline]
    fn from(&Completion { peer, len, tag, data, .. }: &Completion) -> Self {
        Self { peer: peer.unwrap_or_default(), len: len as u64, tag, data, is_whole: true }
    }
}

/// What is known of a receive when it is posted.
#[derive(Clone, Copy)]
pub(crate) struct Wanted {
    pub(crate) kind: OperationKind,
    pub(crate) messages: Match,
    pub(crate) options: Options,
}

impl Wanted {
    #[inline]
    fn flags(&self) -> OpFlags {
        let mut flags = self.options.flags & OpFlags::QUIET | self.messages.flags();
        flags.set(OpFlags::INTRICATE, self.kind == OperationKind::Peek);
        flags
    }

    #[inline]
    fn fill(
        &self,
        op: &mut Op,
        endpoint: EndpointId,
        source: ContactId,
        now: Instant,
        buffer: Buffer,
    ) {
        op.endpoint = endpoint;
        op.source = source;
        op.peer = self.messages.source;
        op.context = self.options.context;
        op.tag = self.messages.tag;
        op.ignore = self.messages.ignore;
        op.posted_at = now;
        op.buffer.fill(buffer);
        if self.kind != OperationKind::Receive {
            op.len = 0;
        }
    }
}

impl Engine {
    /// Posts a receive with no more than a flat buffer to check, or hands that back. It makes no
    /// call before its arguments are in their record, so that they can stay in registers.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub(crate) fn try_post_receive(
        &mut self,
        endpoint: Endpoint,
        wanted: &Wanted,
        buffer: Buffer,
    ) -> Result<Operation, Buffer> {
        let (Some(state), pools) = (self.endpoints.get_mut(endpoint.0), &mut self.pools) else {
            return Err(buffer);
        };
        let (Wanted { kind, messages, options }, class) = (wanted, wanted.messages.class);
        let is_plain = FAST_PATHS
            && state.life == Life::Enabled
            && state.landing().is_none()
            && buffer.is_flat_and_writable()
            && !options.flags.has(OpFlags::TIMED);
        if !likely(is_plain) {
            return Err(buffer);
        }
        let source = match messages.source().map(|it| pools.book.member(state.vector, it)) {
            Some(None) => return rarely(Err(buffer)),
            source => source.flatten(),
        };
        let Some((operation, op)) = pools.ops.reuse(Quota::Receives, *kind, wanted.flags()) else {
            return rarely(Err(buffer));
        };
        let process = source.map_or(ContactId::NONE, |it| it.process);
        wanted.fill(op, endpoint.id(), process, pools.now, buffer);
        // Waiting for a name, or for a peer that has no connection, takes more care.
        let is_at_hand = source.is_none_or(|it| it.connection != ConnectionId::NONE);
        if !likely(is_at_hand && !state.matcher.has_unexpected(class)) {
            self.start_receive(endpoint.id(), operation.id(), *kind, class);
            return Ok(operation);
        }
        if let Some(source) = source {
            pools.agenda.wants_tick = true;
            if !likely(source.has(ContactFlags::INSERTED)) {
                op.hold_source(&mut pools.book);
            }
        }
        state.matcher.prepare(op, class);
        state.matcher.append(&mut pools.ops.records, class, operation.id());
        Ok(operation)
    }

    /// Takes a receive's record.
    #[inline]
    fn new_receive(
        &mut self,
        endpoint: EndpointId,
        wanted: &Wanted,
        buffer: Buffer,
    ) -> Result<Operation, Refused> {
        let source = wanted.messages.source();
        let source = match source.map_or(Ok(ContactId::NONE), |it| self.process_of(endpoint, it)) {
            Ok(source) => source,
            Err(error) => return Err(Refused { error, buffer }),
        };
        let pools = &mut self.pools;
        let Some((operation, op)) = pools.ops.acquire(Quota::Receives, wanted.kind, wanted.flags())
        else {
            return Err(Refused { error: Error::Busy("receives"), buffer });
        };
        wanted.fill(op, endpoint, source, pools.now, buffer);
        Ok(operation)
    }

    /// Takes back a new operation, and hands its buffer to the caller.
    #[cold]
    pub(super) fn refuse(&mut self, op: OpId, error: Error) -> Refused {
        Refused { error, buffer: self.pools.ops.release(op).buffer.take() }
    }

    /// Applies a new operation's deadline and trigger, and says whether it may start now.
    #[inline]
    pub(super) fn arm(&mut self, op: OpId, options: &Options) -> bool {
        if options.flags.has(OpFlags::DEADLINE | OpFlags::DEFERRED) {
            self.timers.advance_to(options.deadline);
            self.pools.agenda.due = self.pools.agenda.due.min(options.deadline);
        }
        if options.flags.has(OpFlags::DEFERRED) {
            self.pools.agenda.hurry();
            if let Some(contact) = self.pools.book.contacts.get_mut(self.pools.ops[op].peer.0) {
                contact.flags.insert(ContactFlags::DEFERRED);
            }
        }
        self.pools.ops.arm(op, options)
    }

    /// Checks a new receive's buffer and options, and says whether it may start now.
    #[inline(never)]
    fn arm_receive(&mut self, op: OpId, options: &Options) -> Result<bool, Refused> {
        let checked =
            self.pools.ops[op].buffer.check(true).and_then(|()| self.pools.ops.check(op, options));
        checked.map_err(|error| self.refuse(op, error))?;
        Ok(self.arm(op, options))
    }

    /// Posts a receive, or a wait for a message, in any case.
    pub(crate) fn post_receive(
        &mut self,
        endpoint: EndpointId,
        wanted: &Wanted,
        buffer: Buffer,
    ) -> Result<Operation, Refused> {
        let operation = self.new_receive(endpoint, wanted, buffer)?;
        if self.arm_receive(operation.id(), &wanted.options)? {
            self.start_receive(endpoint, operation.id(), wanted.kind, wanted.messages.class);
        }
        Ok(operation)
    }

    #[inline]
    fn start_receive(&mut self, endpoint: EndpointId, op: OpId, kind: OperationKind, class: Class) {
        match kind {
            OperationKind::Receive if FAST_PATHS => self.match_or_post(endpoint, op, class),
            _ => self.start_any_receive(op),
        }
    }

    #[inline(never)]
    fn match_or_post(&mut self, endpoint: EndpointId, op: OpId, class: Class) {
        let filter = Filter::of(&self.pools.ops[op]);
        let mut cx = Context { endpoint: &mut self.endpoints[endpoint], pools: &mut self.pools };
        if let Some(arrival) = cx.find_unexpected(class, filter) {
            let connection = living(&mut self.connections, cx.pools.arrivals[arrival].origin);
            return adopt(connection, &mut cx, op, arrival);
        }
        cx.endpoint.matcher.post(&mut cx.pools.ops.records, class, op);
        if filter.source != ContactId::NONE {
            self.await_source(op);
        }
    }

    /// Looks after a posted receive whose source may be a stranger, a name, or not connected.
    fn await_source(&mut self, op: OpId) {
        self.pools.agenda.wants_tick = true;
        let Op { peer, source, .. } = self.pools.ops[op];
        if !self.pools.book[peer.id()].has(ContactFlags::INSERTED) {
            self.pools.ops[op].hold_source(&mut self.pools.book);
        }
        if self.pools.book[source].is_name() || self.pools.book[source].fault.is_some() {
            self.watch_source(op);
        }
    }

    /// Sees to it that a posted receive's source is dialled and probed, or fails the receive.
    pub(super) fn watch_source(&mut self, op: OpId) {
        let record = &self.pools.ops[op];
        let (endpoint, may_fail) =
            (record.endpoint, self.endpoints[record.endpoint].options.fail_directed_receives);
        // A name has to be dialled to learn who has it.
        if !may_fail
            && record.peer.id() == record.source
            && !self.pools.book[record.source].is_name()
        {
            return;
        }
        self.pools.agenda.wants_tick = true;
        match self.connect(endpoint, record.peer) {
            Ok(id) => self.connections[id].liveness.is_awaited = true,
            Err(error) if may_fail && !matches!(error, Error::Busy(_)) => {
                self.context(endpoint).finish(op, Err(error))
            }
            Err(_) => {}
        }
    }

    /// What an arrival's handlers are lent: its connection, unless that has ended.
    fn origin_of(&mut self, arrival: ArrivalId) -> (Option<&mut Connection>, Context<'_>) {
        let Arrival { endpoint, origin, .. } = self.pools.arrivals[arrival];
        let cx = Context { endpoint: &mut self.endpoints[endpoint], pools: &mut self.pools };
        (living(&mut self.connections, origin), cx)
    }

    #[inline(never)]
    fn adopt(&mut self, op: OpId, arrival: ArrivalId) {
        let (connection, mut cx) = self.origin_of(arrival);
        adopt(connection, &mut cx, op, arrival);
    }

    pub(super) fn drop_arrival(&mut self, arrival: ArrivalId) {
        let (connection, mut cx) = self.origin_of(arrival);
        turn_away(connection, &mut cx, arrival);
    }

    /// Posts a multi-receive or a tally.
    pub(crate) fn post_watcher(
        &mut self,
        endpoint: EndpointId,
        wanted: Match,
        detail: Detail,
        buffer: Buffer,
        options: Options,
    ) -> Result<Operation, Refused> {
        let kind = match detail {
            Detail::Tally { .. } => OperationKind::Tally,
            _ if self.endpoints[endpoint].landing().is_some() => {
                let error = Error::Unsupported("a multi-receive with zero-copy receive");
                return Err(Refused { error, buffer });
            }
            _ => OperationKind::MultiReceive,
        };
        let operation =
            self.new_receive(endpoint, &Wanted { kind, messages: wanted, options }, buffer)?;
        let op = &mut self.pools.ops[operation.id()];
        op.set_detail(detail);
        if kind == OperationKind::MultiReceive {
            // Its messages are read from its buffer, which therefore has to come back.
            op.flags.remove(OpFlags::QUIET);
        }
        op.set_data((kind == OperationKind::Tally).then_some(wanted.tag));
        if self.arm_receive(operation.id(), &options)? {
            self.start_any_receive(operation.id());
        }
        Ok(operation)
    }

    /// Starts a receive of any kind, which may have been deferred.
    pub(super) fn start_any_receive(&mut self, op: OpId) {
        let record = &mut self.pools.ops[op];
        let (endpoint, class) = (record.endpoint, Class::of(record));
        match record.peer.some().map(|peer| self.pools.book.get(peer)) {
            Some(Ok(contact)) => record.source = contact.process,
            Some(Err(error)) => return self.context(endpoint).finish(op, Err(error)),
            None => {}
        }
        let (source, handle) = (record.source, self.pools.ops.handle(op));
        self.endpoints[endpoint].matcher.post(&mut self.pools.ops.records, class, op);
        self.match_posted(op);
        if self.is_posted(handle) && source != ContactId::NONE {
            self.await_source(op);
        }
    }

    fn is_posted(&self, operation: Operation) -> bool {
        self.pools.ops.records.get(operation.0).is_some_and(|op| op.place == Place::Posted)
    }

    /// Gives a posted operation all that it takes of what has been stored.
    pub(super) fn match_posted(&mut self, op: OpId) {
        let record = &self.pools.ops[op];
        let (endpoint, class, filter, handle) =
            (record.endpoint, Class::of(record), Filter::of(record), self.pools.ops.handle(op));
        while self.is_posted(handle) {
            let mut cx = self.context(endpoint);
            let found = cx.find_unexpected(class, filter);
            let content = found.map(|arrival| (arrival, cx.pools.arrivals[arrival].content));
            match (cx.pools.ops[op].detail, content) {
                (Detail::Tally { lacking: 0, .. }, _) => cx.finish(op, Ok(())),
                (_, None) => return,
                (
                    Detail::Tally { lacking, contributors },
                    Some((arrival, Content::Immediates { count, each, .. })),
                ) if BULK => self.tally_stored(
                    op,
                    arrival,
                    count.min(lacking),
                    each,
                    count >= lacking && contributors == Contributors::Nobody,
                ),
                (
                    Detail::MultiReceive { .. },
                    Some((arrival, Content::Message { envelope, .. })),
                ) if BULK => {
                    let piece =
                        cx.has_room_for(op, envelope.len).then(|| cx.cut_piece(op, envelope.len));
                    let Some(Some(piece)) = piece else { return };
                    self.adopt(piece, arrival);
                }
                (_, Some(_)) if cx.pools.ops[op].kind == OperationKind::Peek => {
                    cx.finish(op, Ok(()))
                }
                (_, Some((arrival, _))) => {
                    cx.unpost(class, op);
                    self.adopt(op, arrival);
                }
            }
        }
    }

    /// Moves `count` early immediates into a tally. Those of a process that has died are added to
    /// no other's, since its successor may be writing the same pages; they count only if they are
    /// `all` that the tally wants.
    fn tally_stored(&mut self, op: OpId, arrival: ArrivalId, count: u32, each: u64, all: bool) {
        let (connection, mut cx) = self.origin_of(arrival);
        let source = cx.pools.arrivals[arrival].source;
        let is_void = !all && cx.pools.ops[op].source != source && cx.pools.book.has_died(source);
        if !is_void {
            cx.add_to_tally(op, source, count, each);
        }
        match &mut cx.pools.arrivals[arrival].content {
            Content::Immediates { count: left, .. } if !is_void && *left > count => *left -= count,
            _ => release_arrival(connection, &mut cx, arrival),
        }
    }

    /// Drops the early immediates with this value, and returns how many there were.
    pub(crate) fn forget_immediates(&mut self, endpoint: EndpointId, data: u32) -> u64 {
        let (filter, mut total) =
            (Filter { tag: data.into(), ignore: 0, source: ContactId::NONE }, 0);
        while BULK
            && let Some(arrival) = self.context(endpoint).find_unexpected(Class::Immediates, filter)
        {
            if let Content::Immediates { count, .. } = self.pools.arrivals[arrival].content {
                total += u64::from(count);
            }
            self.drop_arrival(arrival);
        }
        total
    }

    /// Calls `visit` for each posted receive of an endpoint. It may finish that one.
    pub(super) fn for_each_posted(&mut self, endpoint: EndpointId, visit: fn(&mut Self, OpId)) {
        let mut next = self.endpoints[endpoint].matcher.next_posted(&self.pools.ops.records, None);
        while let Some(op) = next {
            next = self.endpoints[endpoint].matcher.next_posted(&self.pools.ops.records, next);
            visit(self, op);
        }
    }

    /// Gives pieces that have been freed to what has waited longest for them.
    #[cfg_attr(feature = "fast-paths", inline(never))]
    pub(super) fn resume_pieces(&mut self) {
        self.pools.agenda.wants_pieces = false;
        self.for_each_endpoint(|engine, endpoint| {
            while let Some(arrival) = engine.endpoints[endpoint].matcher.first_backlogged() {
                let (connection, mut cx) = engine.origin_of(arrival);
                let Arrival { source, content, .. } = cx.pools.arrivals[arrival];
                if let Content::Immediates { data, each, .. } = content
                    && !cx.complete_immediate(cx.pools.book.sender(source), data, each)
                {
                    return;
                }
                release_arrival(connection, &mut cx, arrival);
            }
            engine.for_each_posted(endpoint, |engine, op| {
                if BULK
                    && engine.pools.ops[op].kind == OperationKind::MultiReceive
                    && !engine.pools.agenda.wants_pieces
                {
                    engine.match_posted(op);
                }
            });
        });
    }

    /// Looks at the oldest unexpected message that `wanted` accepts and, if it `claims` it, sets it
    /// aside.
    #[inline]
    pub(crate) fn peek(
        &mut self,
        endpoint: EndpointId,
        wanted: &Match,
        claims: bool,
    ) -> Result<Option<(Claim, Peeked)>, Error> {
        let source =
            wanted.source().map_or(Ok(ContactId::NONE), |peer| self.process_of(endpoint, peer))?;
        let filter = Filter { tag: wanted.tag, ignore: wanted.ignore, source };
        let mut cx = self.context(endpoint);
        let Some(arrival) = cx.find_unexpected(wanted.class, filter) else {
            // Until a name has been dialled, its messages cannot be told from others'.
            if self.pools.book.contacts.at(filter.source.0).is_some_and(|it| it.is_name()) {
                _ = self.connect(endpoint, wanted.source);
            }
            return Ok(None);
        };
        if claims {
            cx.unlist(arrival);
            cx.keep(arrival, Standing::Claimed);
        }
        let claim = Claim(cx.pools.arrivals.records.handle_of(arrival.0));
        let peeked = Peeked::of(&cx.pools.arrivals[arrival], &cx.pools.book);
        Ok(peeked.map(|it| (claim, Peeked { peer: wanted.source().unwrap_or(it.peer), ..it })))
    }

    #[inline]
    pub(crate) fn claimed(&self, claim: Claim) -> Option<&Arrival> {
        self.pools.arrivals.records.get(claim.0).filter(|it| it.standing == Standing::Claimed)
    }

    /// Receives a claimed message. With `discards`, not even an error is reported.
    #[inline]
    pub(crate) fn receive_claimed(
        &mut self,
        claim: Claim,
        buffer: Buffer,
        options: Options,
        discards: bool,
    ) -> Result<Operation, Refused> {
        let (endpoint, class) = match self.claimed(claim) {
            _ if options.flags.has(OpFlags::DEFERRED) => {
                return Err(Refused {
                    error: Error::Unsupported("deferring the receive of a claimed message"),
                    buffer,
                });
            }
            Some(arrival) => (arrival.endpoint, arrival.class),
            None => return Err(Refused { error: Error::Stale("claim"), buffer }),
        };
        let is_plain = buffer.is_flat_and_writable() && !options.flags.has(OpFlags::TIMED);
        let (kind, messages) = (OperationKind::Receive, Match { class, ..Match::any_tag() });
        let operation = self.new_receive(endpoint, &Wanted { kind, messages, options }, buffer)?;
        if !is_plain {
            self.arm_receive(operation.id(), &options)?;
        }
        self.pools.ops[operation.id()].flags.set(OpFlags::SILENT, discards);
        self.adopt(operation.id(), ArrivalId(claim.0.index()));
        Ok(operation)
    }

    /// Swaps `buffer` with that of a receive whose message is arriving, unless a device has that.
    pub(crate) fn replace_buffer(&mut self, receive: Operation, buffer: &mut Buffer) -> bool {
        let Some(op) = self.pools.ops.records.get_mut(receive.0) else { return false };
        let Some(transfer) = op.transfer.some().map(|it| &self.pools.transfers[it]) else {
            return false;
        };
        let is_free = matches!(transfer.role, Role::Receive { .. })
            && transfer.loan.holds == 0
            && !transfer.loan.pin.is_held()
            && op.buffer.is_flat_and_writable()
            && buffer.is_flat_and_writable()
            && op.parent().is_none()
            && buffer.len() as u64 == transfer.len.min(op.buffer.len() as u64);
        if is_free {
            op.buffer.gather(0, buffer.flat_mut().take(transfer.reach()));
            core::mem::swap(&mut op.buffer, buffer);
        }
        is_free
    }

    /// Hands a receive's buffer to a device with zero-copy receive. Its messages have no header,
    /// and so no tag, order or credit.
    #[cold]
    #[inline(never)]
    pub(crate) fn post_to_device(
        &mut self,
        link: &mut impl Device,
        endpoint: EndpointId,
        wanted: &Wanted,
        buffer: Buffer,
    ) -> Result<Operation, Refused> {
        let Wanted { kind, messages, options } = wanted;
        let checked = Error::unsupported_if([
            (*kind == OperationKind::Peek, "awaiting a message with zero-copy receive"),
            (messages.class != Class::Untagged, "a tag with zero-copy receive"),
            (messages.source().is_some(), "choosing the sender with zero-copy receive"),
            (
                options.flags.has(OpFlags::DEADLINE | OpFlags::DEFERRED),
                "a deadline or trigger with zero-copy receive",
            ),
            (buffer.is_list(), "a list of buffers with zero-copy receive"),
            (buffer.is_empty(), "an empty buffer with zero-copy receive"),
        ]);
        if let Err(error) = checked {
            return Err(Refused { error, buffer });
        }
        let len = buffer.len() as u64;
        let operation = self.new_receive(endpoint, wanted, buffer)?;
        let op = operation.id();
        self.arm_receive(op, options)?;
        let mut cx = self.context(endpoint);
        let Some((transfer, record)) =
            cx.pools.transfers.add(endpoint, op, Role::Registration, len)
        else {
            return Err(self.refuse(op, NO_MEMORY));
        };
        record.stage = Stage::Landing;
        cx.pools.ops[op].transfer = transfer;
        if let Err(error) = cx.give_buffer(link, transfer) {
            cx.unpin(link, transfer);
            cx.free(transfer);
            return Err(self.refuse(op, error));
        }
        Ok(operation)
    }

    /// The device has let go of a buffer that was posted to it.
    pub(super) fn on_landed(&mut self, transfer: TransferId, outcome: Result<Landed, Error>) {
        let record = &mut self.pools.transfers[transfer];
        if !(RDMA && matches!(record.role, Role::Registration)) {
            return;
        }
        record.loan.holds = 0;
        let (endpoint, op) = (record.endpoint, &mut self.pools.ops[record.op]);
        if let Ok(Landed { from, len, data, .. }) = outcome {
            let connection = from
                .and_then(|slot| self.connections.at(slot.0))
                .filter(|it| it.endpoint == endpoint);
            op.peer = connection.map_or(Peer::NONE, |it| it.sender);
            op.len = record.len.min(len as u64);
            op.set_data(data.map(u64::from));
            self.endpoints[endpoint].count_received(op.len as usize);
        }
        self.context(endpoint).end_as(transfer, outcome.map(drop));
    }
}
