//! Gives a message to its receive, or stores it until there is one.

use cambric_hal::{Capabilities, Error, View};

use super::arrivals::{release_arrival, turn_away};
use super::lanes::OWN_ID;
use super::{Connection, Handled, Reject};
use crate::features::{HOSTED, RDMA};
use crate::handles::{ArrivalId, OpId, TransferId};
use crate::matching::{Content, Standing};
use crate::operation::OpFlags;
use crate::protocol::context::{Context, NO_MEMORY};
use crate::protocol::options::EndpointKind;
use crate::protocol::transfer::{Lane, Role, Stage};
use crate::wire::{Envelope, Iovs, Protocol};

/// One request packet of a message.
#[derive(Clone, Copy)]
pub(super) struct Piece<'a> {
    pub(super) envelope: Envelope,
    /// The sender's ranges, if the receiver is to read them.
    pub(super) sources: View<'a>,
    pub(super) offset: u64,
    pub(super) payload: View<'a>,
}

impl Piece<'_> {
    /// The bytes that storing its message takes.
    #[inline]
    pub(super) fn stored_len(&self) -> u64 {
        self.envelope.eager_len.saturating_add(self.sources.len() as u64)
    }

    /// Whether it has all of its message's bytes, which were not waiting to be asked for.
    #[inline]
    pub(super) fn is_whole(&self) -> bool {
        self.payload.len() as u64 == self.envelope.len && self.envelope.is_pushed()
    }
}

impl Connection {
    /// Gives a receive the first piece of a message that has more.
    #[cfg_attr(feature = "fast-paths", inline(never))]
    pub(super) fn receive_first(&mut self, mut cx: Context<'_>, op: OpId, piece: &Piece<'_>) {
        let (cx, envelope) = (&mut cx, &piece.envelope);
        cx.pools.ops[op].label(self.sender, envelope.label, envelope.len);
        if let Some(transfer) = self.begin_receive(cx, op, envelope, piece.sources) {
            self.deposit(cx, transfer, piece.offset, piece.payload);
        }
    }

    /// Takes on a labelled receive, and asks for the part of its message that does not come by
    /// itself. From here on it has no deadline, which could only lose the message.
    fn begin_receive(
        &mut self,
        cx: &mut Context<'_>,
        op: OpId,
        envelope: &Envelope,
        sources: View<'_>,
    ) -> Option<TransferId> {
        cx.pools.ops.clear_deadline(op);
        let role = Role::Receive { id: envelope.id, protocol: envelope.protocol, source: None };
        let Some((transfer, record)) =
            cx.pools.transfers.add(self.endpoint, op, role, envelope.len)
        else {
            cx.finish(op, Err(NO_MEMORY));
            self.doom(cx, NO_MEMORY);
            return None;
        };
        cx.pools.ops[op].transfer = transfer;
        record.is_opaque = cx.pools.ops[op].buffer.is_opaque();
        record.eager_len = envelope.eager_len;
        record.receipt = envelope.receipt;
        record.peer_id = envelope.is_answered().then_some(envelope.send_id);
        record.stage = Stage::Gathering;
        cx.pools.transfers.note_stored_up_to(transfer, envelope.eager_len);
        self.attach(cx, transfer, Lane::Waiting);
        cx.pools.transfers.set_id(transfer, envelope.id & !OWN_ID);
        let is_discarded = HOSTED && cx.pools.ops[op].has(OpFlags::SILENT) && !self.is_foreign();
        match envelope.protocol {
            Protocol::Rendezvous if is_discarded => {
                self.decline_bytes(cx, transfer);
                return None;
            }
            Protocol::Rendezvous => self.clear_to_send(cx, transfer),
            Protocol::Read if self.offers(Capabilities::FETCH) => {
                self.begin_fetch(cx, transfer, Iovs::parse(sources).at(0).unwrap_or_default())
            }
            Protocol::Read if RDMA => {
                cx.pools.transfers.note_stored_up_to(transfer, envelope.len);
                self.begin_rdma(cx, transfer, Iovs::parse(sources))
            }
            _ => {}
        }
        Some(transfer)
    }

    /// The receive that has the message with this id.
    pub(super) fn receive_of(&self, cx: &Context<'_>, message_id: u32) -> Option<TransferId> {
        cx.pools.transfers.find(self.id, message_id & !OWN_ID)
    }

    /// A packet of a message that has been matched, or given up.
    pub(super) fn on_later_piece(&mut self, cx: &mut Context<'_>, piece: Piece<'_>) -> Handled {
        let envelope = &piece.envelope;
        let Some(transfer) = self.receive_of(cx, envelope.id) else {
            // A receive that ended after it had declined to read had no id to say so by.
            let is_resumed = envelope.protocol == Protocol::Resumed;
            return if is_resumed { self.disown(cx, envelope.send_id) } else { Err(Reject::Drop) };
        };
        let record = &mut cx.pools.transfers[transfer];
        let belongs = (record.len, record.eager_len) == (envelope.len, envelope.eager_len)
            && piece.payload.len() as u64 <= record.len - record.received
            && matches!(record.role, Role::Receive { protocol, .. } if protocol == envelope.protocol);
        match envelope.protocol {
            Protocol::Resumed if RDMA && record.stage == Stage::Declined => {
                record.receipt = envelope.receipt;
                record.peer_id = Some(envelope.send_id);
                self.clear_to_send(cx, transfer);
            }
            Protocol::Medium | Protocol::Read if belongs => {
                self.deposit(cx, transfer, piece.offset, piece.payload)
            }
            _ => return Err(Reject::Drop),
        }
        Ok(())
    }

    /// Stores the first piece of a message, under its credit.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub(super) fn store(
        &mut self,
        cx: &mut Context<'_>,
        piece: Piece<'_>,
    ) -> Result<ArrivalId, Reject> {
        let Piece { envelope, sources, offset, payload } = piece;
        let content = Content::Message {
            envelope,
            prefix: sources.len() as u8,
            received: payload.len() as u64,
        };
        let arrival = self.new_arrival(cx, content, piece.stored_len())?;
        let (payloads, stored) = (&mut cx.pools.payloads, &mut cx.pools.arrivals[arrival].stored);
        payloads.write(stored, 0, sources);
        payloads.write(stored, sources.len() + offset as usize, payload);
        Ok(arrival)
    }

    /// Adds a further piece to a stored message.
    pub(super) fn store_more(
        &mut self,
        cx: &mut Context<'_>,
        arrival: ArrivalId,
        piece: Piece<'_>,
    ) -> Handled {
        let shape = |it: &Envelope| (it.len, it.eager_len, it.protocol);
        match &cx.pools.arrivals[arrival].content {
            Content::Message { envelope, .. } if shape(envelope) != shape(&piece.envelope) => {
                Err(Reject::Drop)
            }
            _ => self.store_bytes(cx, arrival, piece.offset, piece.payload),
        }
    }

    /// Has a stored message whose turn has come wait for a receive.
    #[inline]
    pub(super) fn keep_unexpected(&mut self, cx: &mut Context<'_>, arrival: ArrivalId) {
        if cx.endpoint.kind != EndpointKind::Datagram && cx.endpoint.is_open() {
            return cx.keep(arrival, Standing::Unexpected);
        }
        cx.endpoint.stats.dropped += 1;
        turn_away(Some(self), &mut cx.reborrow(), arrival);
    }
}

/// Gives a receive a message that was stored. `connection` is its sender's, unless that has ended.
#[cfg_attr(feature = "fast-paths", inline(always))]
pub(in crate::protocol) fn adopt(
    mut connection: Option<&mut Connection>,
    cx: &mut Context<'_>,
    op: OpId,
    arrival: ArrivalId,
) {
    let record = &cx.pools.arrivals[arrival];
    let sender =
        connection.as_ref().map_or_else(|| cx.pools.book.sender(record.source), |it| it.sender);
    match record.content {
        Content::Message { envelope, received, .. }
            if received == envelope.len && (connection.is_none() || envelope.is_pushed()) =>
        {
            let is_copied = cx.deliver_stored(op, sender, &envelope, arrival);
            if let Some(connection) = &mut connection {
                connection.answer(cx, &envelope, is_copied);
            }
            release_arrival(connection, cx, arrival);
        }
        _ => adopt_unfinished(connection, cx.reborrow(), op, arrival),
    }
}

/// As [`adopt`], where the sender has more to send, or has given the message up.
#[inline(never)]
fn adopt_unfinished(
    connection: Option<&mut Connection>,
    mut cx: Context<'_>,
    op: OpId,
    arrival: ArrivalId,
) {
    let cx = &mut cx;
    let record = &cx.pools.arrivals[arrival];
    let (content, sender) = (record.content, cx.pools.book.sender(record.source));
    let (connection, envelope, prefix, received) = match (connection, content) {
        (Some(connection), Content::Message { envelope, prefix, received }) => {
            (connection, envelope, prefix, received)
        }
        (connection, _) => {
            cx.pools.ops[op].peer = sender;
            release_arrival(connection, cx, arrival);
            return cx.finish(op, Err(Error::Abandoned));
        }
    };
    let sources = &mut [0; Iovs::MAX_LEN][..usize::from(prefix)];
    cx.pools.payloads.read(&record.stored, 0, sources);
    cx.pools.ops[op].label(sender, envelope.label, envelope.len);
    let filled =
        cx.reborrow().fill_from_store(op, arrival, sources.len(), envelope.eager_len as usize);
    release_arrival(Some(connection), cx, arrival);
    if let Some(transfer) = connection.begin_receive(cx, op, &envelope, (&*sources).into()) {
        match filled {
            Err(error) if RDMA => connection.abandon(cx, transfer, error),
            _ => connection.on_bytes_in(cx, transfer, received),
        }
    }
}
