//! Reads in packets. The target copies straight from its region as it sends, so it holds nothing
//! that would keep the region from being revoked.

use cambric_hal::{Access, Device, Full, PeerSlot, Verdict, View};

use super::Engine;
use super::send::whole_lines;
use super::transmit::Word;
use crate::events::{Lane, OpFlags, OperationKind, Step};
use crate::features::RDMA;
use crate::wire::{Control, Header, Iovs, Protocol, ReadRequest};

/// A request's window has 32 bits, so a longer read is granted in steps.
const WINDOW: u64 = 1 << 30;

impl Engine {
    pub(super) fn request_read<D: Device>(
        &mut self,
        device: &mut D,
        session: u32,
        op: u32,
    ) -> Result<(), Full> {
        let (state, record) = (&self.sessions[session], &self.ops[op]);
        let granted = record.len.min(WINDOW);
        let window =
            (record.len > (state.max_packet() - Control::MAX_LEN) as u64).then_some(granted as u32);
        let mut header = Header::new();
        ReadRequest { recv_id: self.next_name(session), len: record.len, window }.emit(
            state.epoch.outbound,
            record.remote.as_slice()[0],
            &mut header,
        );
        device.send(PeerSlot(session), header.as_bytes(), View::EMPTY, true)?;
        self.count_sent(state.endpoint, 0);
        let exchange = &mut self.ops[op].exchange;
        (exchange.protocol, exchange.granted) = (Protocol::Long, granted);
        Ok(())
    }

    pub(super) fn on_read(&mut self, session: u32, request: ReadRequest, targets: Iovs) -> Verdict {
        if let Err(error) = self.check_targets(session, &targets, request.len, Access::READ) {
            self.refuse(session, Some(request.recv_id), error.into());
            return Verdict::Taken;
        }
        let is_opaque = RDMA
            && self.regions.opaque > 0
            && targets.as_slice().iter().any(|&iov| self.regions.extent_of(iov).kind().is_some());
        let Some(op) =
            self.new_response(session, OperationKind::Read, request.recv_id, request.len, targets)
        else {
            return self.put_off(session, request.recv_id);
        };
        self.ops[op].flags.set(OpFlags::OPAQUE, is_opaque);
        let exchange = &mut self.ops[op].exchange;
        (exchange.step, exchange.granted) = (
            Step::Respond,
            request.window.map_or(request.len, |window| request.len.min(window.into())),
        );
        self.enter_lane(op, Lane::Bulk);
        self.schedule(session);
        Verdict::Taken
    }

    /// Sends the next packet in answer to a read, and returns its bytes. `None` if the region has
    /// been revoked, which ends the read.
    pub(super) fn send_read_data<D: Device>(
        &mut self,
        device: &mut D,
        session: u32,
        op: u32,
    ) -> Result<Option<u64>, Full> {
        let (state, record) = (&self.sessions[session], &self.ops[op]);
        let (exchange, packet) = (&record.exchange, state.max_packet());
        let room = if record.len <= (packet - Control::MAX_LEN) as u64 {
            packet
        } else {
            whole_lines(packet)
        };
        let payload = match record
            .remote
            .at(exchange.sent)
            .map_or(Ok(View::EMPTY), |iov| self.regions.readable(iov))
        {
            Ok(bytes) => (if bytes.is_empty() { self.source(op, exchange.sent) } else { bytes })
                .take((exchange.granted - exchange.sent).min(room as u64) as usize),
            Err(fault) => {
                self.abandon(op, fault.into());
                return Ok(None);
            }
        };
        let (recv_id, len) = (exchange.peer_name.unwrap_or(0), payload.len());
        let control = match exchange.step {
            Step::Respond => {
                Control::ReadResponse { recv_id, send_id: exchange.name, len: len as u64 }
            }
            _ => Control::Data { recv_id, len: len as u64, offset: exchange.sent },
        };
        device.send(
            PeerSlot(session),
            control.emit(state.epoch.outbound).as_bytes(),
            payload,
            true,
        )?;
        self.count_sent(state.endpoint, len);
        self.ops[op].exchange.step = Step::Data;
        Ok(Some(len as u64))
    }

    pub(super) fn on_read_response(
        &mut self,
        session: u32,
        recv_id: u32,
        send_id: u32,
        payload: View<'_>,
    ) {
        match self
            .data_target(session, recv_id, 0, payload.len())
            .filter(|&op| self.ops[op].kind == OperationKind::Read)
        {
            Some(op) => {
                self.ops[op].exchange.peer_name = Some(send_id);
                self.deposit(op, 0, payload);
            }
            None => self.disown(session, send_id),
        }
    }

    pub(super) fn renew_read_window(&mut self, op: u32) {
        let record = &mut self.ops[op];
        let exchange = &mut record.exchange;
        if let Some(send_id) = exchange.peer_name.filter(|_| exchange.received >= exchange.granted)
        {
            let window = WINDOW.min(record.len - exchange.received);
            exchange.granted = exchange.received + window;
            let (session, grant) = (
                exchange.session,
                Control::ClearToSend { send_id, recv_id: exchange.name, window, for_read: true },
            );
            self.note(session, Word::Control(grant));
        }
    }
}
