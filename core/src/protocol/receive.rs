//! Posts receives, pairs them with messages, and puts the bytes in their buffers.

use cambric_hal::{Error, View};

use super::Engine;
use super::bytes::{copy_into, extent};
use super::names::OWN_NAME;
use super::transmit::Word;
use super::zero_copy::PLAIN_RECEIVES_ONLY;
use crate::events::{Lane, OpFlags, OperationKind, Options, Place, Quota};
use crate::features::{BULK, RDMA};
use crate::handles::{Claim, Operation, Peer};
use crate::matching::{Class, Content, Match, Standing};
use crate::memory::{Buffer, Refused};
use crate::wire::{Control, Envelope, Iovs, Protocol, Receipt};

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
}

impl Engine {
    /// Posts any receive. `room` is a multi-receive's least free space, or a tally's count.
    #[inline(never)]
    pub(crate) fn post_receive(
        &mut self,
        endpoint: u32,
        wanted: Match,
        (kind, room): (OperationKind, usize),
        buffer: Buffer,
        options: Options,
    ) -> Result<Operation, Refused> {
        let checked = match self.endpoints[endpoint].landing() {
            Some(_) if kind != OperationKind::Tally => Err(PLAIN_RECEIVES_ONLY),
            _ => wanted.source().map_or(Ok(()), |peer| self.check_peer(endpoint, peer)),
        };
        if let Err(error) = checked.and_then(|()| self.check_receive(&buffer, &options)) {
            return Err(Refused { error, buffer });
        }

        let mut flags = (options.flags & OpFlags::OF_RECEIVES) | OpFlags::of_buffer(&buffer);
        let is_plain = flags.is_empty()
            && kind == OperationKind::Receive
            && buffer.is_flat()
            && self.endpoints[endpoint].takes_shortcuts();
        flags.set(OpFlags::INTRICATE, !is_plain);
        let operation = self.new_receive(endpoint, &wanted, kind, flags, buffer, options.context);
        let record = &mut self.ops[operation.0.index()];
        (record.len, record.room, record.exchange.holds) = (0, room, 0);
        if self.arm(operation.0.index(), &options) {
            self.start_receive(operation.0.index());
        }
        Ok(operation)
    }

    pub(super) fn check_receive(&self, buffer: &Buffer, options: &Options) -> Result<(), Error> {
        buffer.check(true)?;
        self.check_options(options)?;
        if self.ops.has_room(Quota::Receives) { Ok(()) } else { Err(Error::Busy("receives")) }
    }

    #[inline(always)]
    pub(super) fn new_receive(
        &mut self,
        endpoint: u32,
        wanted: &Match,
        kind: OperationKind,
        flags: OpFlags,
        buffer: Buffer,
        context: u64,
    ) -> Operation {
        let flags = flags | wanted.flags();
        let (operation, record) =
            self.ops.acquire(Quota::Receives, kind, flags).expect("there was room");
        (record.endpoint, record.peer, record.context) = (endpoint, wanted.source, context);
        (record.tag, record.ignore) = (wanted.tag, wanted.ignore);
        record.buffer.fill(buffer);
        if wanted.source().is_some() {
            self.tick_wanted = true;
        }
        operation
    }

    #[inline(always)]
    pub(super) fn wait_for_message(&mut self, endpoint: u32, class: Class, op: u32) {
        self.ops[op].place = Place::Posted;
        self.endpoints[endpoint].posted[class as usize].list.push_back(&mut self.ops.slab, op);
    }

    pub(super) fn start_receive(&mut self, op: u32) {
        let record = &self.ops[op];
        let (endpoint, wanted) = (record.endpoint, Match::of(record));
        self.tick_wanted = true;
        if BULK && record.kind == OperationKind::Tally {
            return self.start_tally(op);
        }
        if record.is_multi_receive() {
            self.wait_for_message(endpoint, wanted.class, op);
            return self.fill_from_unexpected(op);
        }
        match self.find_unexpected(endpoint, &wanted) {
            Some(arrival) => self.adopt(op, arrival),
            None => self.wait_for_message(endpoint, wanted.class, op),
        }
    }

    pub(super) fn find_unexpected(&mut self, endpoint: u32, wanted: &Match) -> Option<u32> {
        let state = &mut self.endpoints[endpoint];
        let queue = &mut state.unexpected[wanted.class as usize];
        queue.find(
            &mut self.arrivals.slab,
            &mut self.unexpected_index,
            wanted,
            &mut state.stats.comparisons,
        )
    }

    pub(super) fn find_posted(
        &mut self,
        endpoint: u32,
        class: Class,
        message: (u64, Peer),
    ) -> Option<u32> {
        let state = &mut self.endpoints[endpoint];
        let (ops, index) = (&mut self.ops.slab, &mut self.posted_index);
        state.posted[class as usize].find(ops, index, message, &mut state.stats.comparisons)
    }

    /// Takes the receive, or the piece of a multi-receive, that a message goes into.
    pub(super) fn take_receive(
        &mut self,
        endpoint: u32,
        peer: Peer,
        envelope: &Envelope,
    ) -> Option<u32> {
        loop {
            let message = (envelope.tag.unwrap_or(0), peer);
            let op = self.find_posted(endpoint, Class::of_message(envelope.tag), message)?;
            if self.ops[op].kind == OperationKind::Receive {
                self.unlink(op);
                return Some(op);
            }
            if self.ops[op].kind == OperationKind::Peek {
                self.finish(op, Ok(()));
            } else if BULK && self.has_room_for(op, envelope.len) {
                let piece = self.cut_piece(op, envelope.len);
                return piece.or_else(|| self.take_receive_behind(op, message));
            }
        }
    }

    /// Passes over a multi-receive that is out of pieces. If the message waited instead, a later
    /// one could overtake it into a receive that accepts both.
    #[cold]
    fn take_receive_behind(&mut self, multi: u32, (tag, peer): (u64, Peer)) -> Option<u32> {
        let mut next = self.ops[multi].link.next();
        while let Some(op) = next {
            let record = &self.ops[op];
            next = record.link.next();
            match record.kind {
                _ if !Match::of(record).accepts(tag, peer) => {}
                OperationKind::Receive => {
                    self.unlink(op);
                    return Some(op);
                }
                OperationKind::Peek => self.finish(op, Ok(())),
                _ => {}
            }
        }
        None
    }

    /// Gives a receive its message. `session` is the sender's, unless that has ended.
    pub(super) fn begin_receive(
        &mut self,
        op: u32,
        session: Option<u32>,
        peer: Peer,
        envelope: &Envelope,
    ) {
        let record = &mut self.ops[op];
        (record.peer, record.tag, record.len) = (peer, envelope.tag.unwrap_or(0), envelope.len);
        record.set_data(envelope.data);
        record.exchange.received = 0;
        let is_over_at_once =
            envelope.protocol == Protocol::Eager && envelope.receipt == Receipt::Never;
        let Some(session) = session.filter(|_| !is_over_at_once) else { return };
        self.attach(op, session);
        self.name(op, envelope.id & !OWN_NAME);
        self.enter_lane(op, Lane::Waiting);
        let record = &mut self.ops[op];
        record.flags.insert(OpFlags::STARTED);
        let is_awaited = envelope.receipt != Receipt::Never
            || !matches!(envelope.protocol, Protocol::Eager | Protocol::Medium);
        let exchange = &mut record.exchange;
        (exchange.protocol, exchange.receipt, exchange.unasked) =
            (envelope.protocol, envelope.receipt, envelope.unasked);
        (exchange.message_id, exchange.peer_name) =
            (envelope.id, is_awaited.then_some(envelope.send_id));
    }

    /// Asks for the part of a message that does not come by itself.
    pub(super) fn ask_for_rest(&mut self, op: u32, protocol: Protocol, sources: View<'_>) {
        match protocol {
            Protocol::Long => self.grant_rest(op),
            Protocol::Read if RDMA => self.fetch(op, Iovs::parse(sources)),
            _ => {}
        }
    }

    /// Gives a receive a message that was stored.
    pub(super) fn adopt(&mut self, op: u32, arrival: u32) {
        if self.ops[op].kind == OperationKind::Peek {
            return self.finish(op, Ok(()));
        }
        let session = self.session_of(arrival);
        let record = &mut self.arrivals[arrival];
        let (peer, prefix, received) = (record.peer, usize::from(record.prefix), record.received);
        let Content::Message(envelope) = record.content else {
            self.ops[op].peer = peer;
            self.release_arrival(arrival);
            return self.finish(op, Err(Error::Abandoned));
        };
        self.begin_receive(op, session, peer, &envelope);
        let stored = &self.arrivals[arrival].stored;
        let mut sources = [0; Iovs::MAX_LEN];
        self.payloads.read(stored, 0, &mut sources[..prefix]);
        let mut offset = 0;
        for view in self.payloads.views(stored, prefix) {
            let view = view.take((envelope.unasked - offset) as usize);
            if self.ops[op].has(OpFlags::OPAQUE) {
                let copied = self.bounce.copy(extent(&self.ops, &self.regions, op, offset), view);
                self.ops[op].error = self.ops[op].error.or(copied.err());
            } else {
                copy_into(&mut self.ops, op, offset, view);
            }
            offset += view.len() as u64;
        }
        self.release_arrival(arrival);
        self.ask_for_rest(op, envelope.protocol, sources[..prefix].into());
        self.on_bytes_in(op, received);
    }

    #[inline]
    pub(super) fn on_bytes_in(&mut self, op: u32, count: u64) {
        let record = &mut self.ops[op];
        record.exchange.received += count;
        let is_fetching =
            record.has(OpFlags::ATTACHED) && record.exchange.protocol == Protocol::Read;
        match (record.exchange.received == record.len && !is_fetching, record.kind) {
            (true, OperationKind::Receive) => self.finish_receive(op),
            (true, OperationKind::Write) => self.finish_served_write(op),
            (true, _) => self.finish(op, Ok(())),
            (false, OperationKind::Read) => self.renew_read_window(op),
            (false, _) => {}
        }
    }

    pub(super) fn capacity(&self, op: u32) -> u64 {
        let record = &self.ops[op];
        match record.quota {
            _ if record.has(OpFlags::PIECE | OpFlags::PART) => record.room as u64,
            Quota::Responses => record.len,
            _ => record.buffer.len() as u64,
        }
    }

    fn finish_receive(&mut self, op: u32) {
        self.send_receipt(op);
        let (message_len, buffer_len) = (self.ops[op].len, self.capacity(op));
        self.ops[op].len = message_len.min(buffer_len);
        let is_cut = message_len > buffer_len && !self.ops[op].has(OpFlags::SILENT);
        self.finish(
            op,
            if is_cut { Err(Error::Truncated { message_len, buffer_len }) } else { Ok(()) },
        );
    }

    pub(super) fn send_receipt(&mut self, op: u32) {
        let record = &self.ops[op];
        let exchange = &record.exchange;
        if record.has(OpFlags::ATTACHED)
            && exchange.receipt != Receipt::Never
            && let Some(send_id) = exchange.peer_name
        {
            self.note(
                exchange.session,
                Word::Control(Control::Receipt { send_id, message_id: exchange.message_id }),
            );
        }
    }

    pub(crate) fn peek(&mut self, endpoint: u32, wanted: &Match) -> Option<(u32, Peeked)> {
        let arrival = self.find_unexpected(endpoint, wanted)?;
        let Content::Message(Envelope { len, tag, data, .. }) = self.arrivals[arrival].content
        else {
            return None;
        };
        Some((arrival, Peeked { peer: self.arrivals[arrival].peer, len, tag, data }))
    }

    pub(crate) fn claim(&mut self, endpoint: u32, wanted: &Match) -> Option<(Claim, Peeked)> {
        let (arrival, peeked) = self.peek(endpoint, wanted)?;
        self.unlist_arrival(arrival);
        self.arrivals[arrival].standing = Standing::Claimed;
        self.endpoints[endpoint].claimed.push_back(&mut self.arrivals.slab, arrival);
        Some((Claim(self.arrivals.slab.handle(arrival)?), peeked))
    }

    /// Receives a claimed message. With `discard`, not even an error is reported.
    pub(crate) fn receive_claimed(
        &mut self,
        claim: Claim,
        buffer: Buffer,
        options: &Options,
        discard: bool,
    ) -> Result<Operation, Refused> {
        let arrival =
            self.arrivals.slab.get(claim.0).filter(|arrival| arrival.standing == Standing::Claimed);
        let checked = match options.flags.has(OpFlags::DEFERRED) {
            true => Err(Error::Unsupported("deferring the receive of a claimed message")),
            false => self.check_receive(&buffer, options),
        };
        let (endpoint, class) = match checked.and(arrival.ok_or(Error::Stale("claim"))) {
            Ok(arrival) => (arrival.endpoint, arrival.class()),
            Err(error) => return Err(Refused { error, buffer }),
        };
        let flags = if discard { OpFlags::SILENT } else { options.flags & OpFlags::OF_RECEIVES };
        let flags = flags | OpFlags::of_buffer(&buffer);
        let wanted = Match { class, ..Match::any_tag() };
        let operation = self.new_receive(
            endpoint,
            &wanted,
            OperationKind::Receive,
            flags,
            buffer,
            options.context,
        );
        self.arm(operation.0.index(), options);
        self.adopt(operation.0.index(), claim.0.index());
        Ok(operation)
    }
}
