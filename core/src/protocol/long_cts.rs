//! Bytes that go in data packets once their receiver is clear for them: long messages, long
//! writes, and the answers to reads.

use cambric_hal::{Device, Full, View};

use super::Engine;
use super::transmit::{Progress, Word};
use crate::events::{Exchange, Lane, Op, OperationKind, Place, Quota, Step};
use crate::features::RDMA;
use crate::wire::{Control, Protocol, Refusal};

/// A transfer goes to the back of its lane after this many bytes, so a huge one shares the link.
const BYTES_PER_TURN: u64 = 4 << 20;

impl Op {
    fn has_the_bytes(&self) -> bool {
        matches!(
            (self.quota, self.kind),
            (Quota::Sends, OperationKind::Send | OperationKind::Write)
                | (Quota::Responses, OperationKind::Read)
        )
    }

    fn takes_the_bytes(&self) -> bool {
        matches!(
            (self.quota, self.kind),
            (_, OperationKind::Receive)
                | (Quota::Sends, OperationKind::Read)
                | (Quota::Responses, OperationKind::Write)
        )
    }

    fn goes_in_data_packets(&self) -> bool {
        matches!(self.exchange.protocol, Protocol::Long | Protocol::Resumed)
    }
}

impl Engine {
    /// Clears the peer to send all that is still to come. It goes straight into its buffer, and
    /// the device has its own flow control, so there is no reason to hold any back.
    pub(super) fn grant_rest(&mut self, op: u32) {
        let record = &self.ops[op];
        let (exchange, window) = (&record.exchange, record.len - record.exchange.unasked);
        if let Some(send_id) = exchange.peer_name.filter(|_| window > 0) {
            let grant =
                Control::ClearToSend { send_id, recv_id: exchange.name, window, for_read: false };
            self.note(exchange.session, Word::Control(grant));
        }
    }

    pub(super) fn on_clear_to_send(
        &mut self,
        session: u32,
        send_id: u32,
        recv_id: u32,
        window: u64,
    ) {
        let Some(op) = self.named(session, send_id) else { return self.disown(session, recv_id) };
        let record = &mut self.ops[op];
        if !(record.has_the_bytes()
            && record.goes_in_data_packets()
            && record.exchange.step == Step::Data)
        {
            return self.drop_packet(session);
        }
        let exchange = &mut record.exchange;
        (exchange.peer_name, exchange.granted) =
            (Some(recv_id), exchange.sent.saturating_add(window).min(record.len));
        if exchange.granted > exchange.sent {
            self.move_to(op, Lane::Bulk);
            self.schedule(session);
        }
    }

    /// Tells the peer that its operation has lost its other half here.
    pub(super) fn disown(&mut self, session: u32, id: u32) {
        self.drop_packet(session);
        if !self.sessions[session].is_foreign() {
            self.note(session, Word::Control(Control::Refused { id, refusal: Refusal::Abandoned }));
        }
    }

    /// Takes the first operation in a session's bulk lane one step on.
    pub(super) fn send_bulk<D: Device>(
        &mut self,
        device: &mut D,
        session: u32,
        op: u32,
    ) -> Result<Progress, Full> {
        let Op { quota, exchange: Exchange { step, granted, sent, .. }, .. } = self.ops[op];
        let sent = match (step, quota) {
            (Step::Transfer, _) if RDMA => {
                return self.start_transfer(device, session, op).map(|()| Progress::Made);
            }
            (Step::Resume, _) if RDMA => {
                return self.resume(device, session, op).map(|()| Progress::Made);
            }
            (Step::Data, _) if granted <= sent => 0,
            _ if !self.load_source(op) => return Ok(Progress::Made),
            (_, Quota::Responses) => match self.send_read_data(device, session, op)? {
                Some(sent) => sent,
                None => return Ok(Progress::Made),
            },
            _ => self.lend_data(device, session, op)?,
        };
        let record = &mut self.ops[op];
        let before = record.exchange.sent;
        record.exchange.sent += sent;
        if record.exchange.sent >= record.exchange.granted {
            self.move_to(op, Lane::Waiting);
            if self.ops[op].quota == Quota::Responses
                && self.ops[op].exchange.sent == self.ops[op].len
            {
                self.count_served(op);
            }
            self.finish_if_sent(op);
        } else if before / BYTES_PER_TURN != record.exchange.sent / BYTES_PER_TURN {
            self.move_to(op, Lane::Bulk);
        }
        Ok(Progress::Made)
    }

    /// The operation that a data packet's bytes belong to, if they lie within it.
    #[inline]
    pub(super) fn data_target(
        &self,
        session: u32,
        recv_id: u32,
        offset: u64,
        len: usize,
    ) -> Option<u32> {
        let op = self.named(session, recv_id)?;
        let (record, len) = (&self.ops[op], len as u64);
        let is_expected = record.takes_the_bytes()
            && record.goes_in_data_packets()
            && record.place == Place::Lane(Lane::Waiting);
        (is_expected
            && offset.checked_add(len)? <= record.len
            && len <= record.len - record.exchange.received)
            .then_some(op)
    }

    pub(super) fn on_data(&mut self, session: u32, recv_id: u32, offset: u64, payload: View<'_>) {
        match self.data_target(session, recv_id, offset, payload.len()) {
            Some(op) => self.deposit(op, offset, payload),
            None => self.drop_packet(session),
        }
    }
}
