//! Bytes that the device moves: long messages that their receiver reads, and remote access.

use cambric_hal::{Capabilities, Device, Direction, Error, Full};

use super::Engine;
use super::transmit::Word;
use crate::events::{Exchange, Lane, OpFlags, OperationKind, Place, Quota, Step};
use crate::features::RDMA;
use crate::wire::{Control, Envelope, Features, Iov, Iovs, Protocol, Receipt};

/// Below this, registering a message's memory costs more than copying it.
const MIN_READ_MESSAGE: u64 = 128 << 10;
/// The first EFA part cannot read from, or be read by, any other.
const FIRST_EFA: u32 = 0xefa0;

impl Engine {
    /// Whether both devices can read each other's memory.
    pub(super) fn can_read(&self, session: u32) -> bool {
        let state = &self.sessions[session];
        let (ours, theirs) = (state.route.device_version, state.epoch.device_version);
        let parts_agree = theirs == 0 || (ours == FIRST_EFA) == (theirs == FIRST_EFA);
        state.offers(Capabilities::READ)
            && state.epoch.features.contains(Features::DEVICE_READ)
            && parts_agree
    }

    /// Opens a long message's buffer to the peer's device, if that is the better way.
    pub(super) fn expose<D: Device>(&mut self, device: &mut D, session: u32, op: u32) -> bool {
        let record = &self.ops[op];
        let is_suited = (record.len >= MIN_READ_MESSAGE || self.needs_device(op))
            && !record.has(OpFlags::STAGED)
            && !record.buffer.is_list();
        is_suited && self.can_read(session) && self.pin_for_peer(device, op)
    }

    /// Has the device fetch the rest of a message or write from the peer's `sources`.
    pub(super) fn fetch(&mut self, op: u32, sources: Iovs) {
        let record = &mut self.ops[op];
        (record.remote, record.exchange.step, record.exchange.sent) =
            (sources, Step::Transfer, record.exchange.unasked);
        let session = record.exchange.session;
        self.move_to(op, Lane::Bulk);
        self.schedule(session);
    }

    /// Hands the device the next part of an operation's transfer.
    pub(super) fn start_transfer<D: Device>(
        &mut self,
        device: &mut D,
        session: u32,
        op: u32,
    ) -> Result<(), Full> {
        let record = &self.ops[op];
        let (sent, end) = (record.exchange.sent, record.len.min(self.capacity(op)));
        let is_fetch = record.exchange.protocol == Protocol::Read && record.quota != Quota::Sends;
        if sent >= end {
            self.move_to(op, Lane::Waiting);
            self.on_transferred(op);
            return Ok(());
        }
        let (is_write, data, remote) = (
            record.kind == OperationKind::Write && !is_fetch,
            record.data(),
            record.remote.at(sent),
        );
        let is_able = is_write || self.sessions[session].offers(Capabilities::READ);
        let key = is_able.then(|| self.pin(device, op, !is_write)).flatten();
        let (Some(key), Some(remote)) = (key, remote) else {
            if self.may_use_packets(op) {
                self.decline_read(op);
            }
            return Ok(());
        };
        let len = (end - sent)
            .min(remote.len)
            .min(self.sessions[session].route.max_transfer.max(1) as u64);
        let direction = if is_write {
            Direction::Write { immediate: data.map(|data| data as u32) }
        } else {
            Direction::Read
        };
        match self.transfer(device, session, op, direction, key, Iov { len, ..remote }) {
            Ok(()) => {
                let stats = &mut self.endpoints[self.sessions[session].endpoint].stats;
                *(if is_write { &mut stats.bytes_sent } else { &mut stats.bytes_received }) += len;
                self.ops[op].exchange.sent += len;
                if sent + len == end {
                    self.move_to(op, Lane::Waiting);
                }
            }
            Err(Error::Busy(_)) => return Err(Full),
            Err(error) => self.fail_transfer(op, error),
        }
        Ok(())
    }

    /// Asks the sender to use data packets instead.
    fn decline_read(&mut self, op: u32) {
        let record = &mut self.ops[op];
        let exchange = &mut record.exchange;
        let Some(send_id) =
            exchange.peer_name.filter(|_| exchange.holds == 0 && exchange.sent == exchange.unasked)
        else {
            return self.abandon(op, Error::Invalid("the peer's ranges do not cover its message"));
        };
        let (session, declined) =
            (exchange.session, Control::ReadDeclined { send_id, recv_id: exchange.name });
        (exchange.step, exchange.peer_name) = (Step::Resume, None);
        if record.quota == Quota::Responses {
            // The peer starts the write again from its request.
            record.flags.remove(OpFlags::DATA);
            self.finish(op, Ok(()));
        } else {
            self.move_to(op, Lane::Waiting);
        }
        self.note(session, Word::Control(declined));
    }

    pub(super) fn on_read_declined(&mut self, session: u32, send_id: u32) {
        let Some(op) = self.exposed(session, send_id) else { return self.drop_packet(session) };
        let exchange = &mut self.ops[op].exchange;
        (exchange.protocol, exchange.step) = (Protocol::Resumed, Step::Resume);
        self.move_to(op, Lane::Bulk);
        self.schedule(session);
    }

    pub(super) fn resume<D: Device>(
        &mut self,
        device: &mut D,
        session: u32,
        op: u32,
    ) -> Result<(), Full> {
        self.send_envelope(device, session, op)?;
        self.ops[op].exchange.step = Step::Data;
        self.move_to(op, Lane::Waiting);
        Ok(())
    }

    pub(super) fn on_resumed(&mut self, op: u32, envelope: &Envelope) {
        let exchange = &mut self.ops[op].exchange;
        if exchange.step != Step::Resume {
            let session = exchange.session;
            return self.drop_packet(session);
        }
        (exchange.protocol, exchange.step, exchange.receipt) =
            (Protocol::Resumed, Step::Data, envelope.receipt);
        exchange.peer_name = Some(envelope.send_id);
        self.grant_rest(op);
    }

    pub(super) fn on_end_of_read(&mut self, session: u32, send_id: u32) {
        let Some(op) = self.exposed(session, send_id) else { return self.drop_packet(session) };
        self.endpoints[self.ops[op].endpoint].stats.bytes_sent += self.ops[op].len;
        self.finish(op, Ok(()));
    }

    fn exposed(&self, session: u32, send_id: u32) -> Option<u32> {
        self.named(session, send_id).filter(|&op| {
            self.ops[op].kind == OperationKind::Send
                && self.ops[op].exchange.protocol == Protocol::Read
        })
    }

    /// The device has let go of one of an operation's tokens.
    pub(super) fn on_device_done(&mut self, op: u32, result: Result<(), Error>) {
        let is_held = self.ops.slab.handle(op).is_some()
            && self.ops[op].has(OpFlags::ATTACHED)
            && self.ops[op].exchange.holds > 0;
        if !is_held {
            return;
        }
        if result.is_err() {
            self.refund_immediate(op);
        }
        let record = &mut self.ops[op];
        record.exchange.holds -= 1;
        if result.is_err() {
            record.flags.remove(OpFlags::UNDECIDED);
        } else if record.exchange.holds == 0 && record.has(OpFlags::UNDECIDED) {
            record.error = None;
        }
        match (record.place, result) {
            (Place::Held, _) if record.exchange.holds == 0 => self.await_release(op),
            (Place::Lane(_), Err(error)) => self.fail_transfer(op, error),
            (Place::Lane(Lane::Waiting), Ok(()))
                if RDMA && record.exchange.step == Step::Transfer =>
            {
                self.on_transferred(op)
            }
            (Place::Lane(Lane::Waiting), Ok(())) => self.finish_if_sent(op),
            _ => {}
        }
    }

    /// A transfer failed or never left. If it had an immediate, the credit for that is still ours.
    #[cold]
    pub(super) fn refund_immediate(&mut self, op: u32) {
        let record = &self.ops[op];
        let Exchange { session, step, message_id: token, .. } = record.exchange;
        if RDMA
            && (record.quota, step) == (Quota::Sends, Step::Transfer)
            && record.has(OpFlags::DATA)
            && self.sessions.handle(session).is_some()
            && self.sessions[session].epoch.token == token
        {
            self.add_message_credits(session, 1);
        }
    }

    fn fail_transfer(&mut self, op: u32, error: Error) {
        let record = &self.ops[op];
        let was_withdrawn =
            record.kind == OperationKind::Receive && matches!(error, Error::Access(_));
        self.abandon(op, if was_withdrawn { Error::Abandoned } else { error });
    }

    /// Every part has been handed over. If every part is done too, so is the transfer.
    fn on_transferred(&mut self, op: u32) {
        let record = &mut self.ops[op];
        let exchange = &mut record.exchange;
        match exchange.peer_name.take_if(|_| exchange.holds == 0) {
            Some(send_id) => {
                let (session, rest) = (exchange.session, record.len - exchange.unasked);
                // Any runts still on their way end it as a medium message's pieces would.
                (exchange.protocol, exchange.receipt, exchange.step) =
                    (Protocol::Medium, Receipt::Never, Step::Data);
                let end = Control::EndOfRead { send_id, recv_id: exchange.name };
                let rest = rest.min(record.len - exchange.received);
                self.note(session, Word::Control(end));
                self.on_bytes_in(op, rest);
            }
            None if exchange.holds == 0 && exchange.pin.region().is_none() => {
                self.finish(op, Ok(()))
            }
            None => {}
        }
    }
}
