//! Writes in packets: in the request if they fit, or else once the target is clear for them.

use cambric_hal::{Access, Device, Error, Full, PeerSlot, Verdict, View};

use super::Engine;

use super::transmit::Word;
use crate::events::{Counted, Lane, OpFlags, OperationKind, Pin};
use crate::features::RDMA;
use crate::wire::{Control, Header, Iov, Iovs, Protocol, Receipt, WriteRequest};

impl Engine {
    pub(super) fn request_write<D: Device>(
        &mut self,
        device: &mut D,
        session: u32,
        op: u32,
    ) -> Result<(), Full> {
        let (state, record) = (&self.sessions[session], &self.ops[op]);
        let whole = self.source(op, 0).take(state.max_packet() - WriteRequest::MAX_EAGER_LEN);
        let (protocol, payload) = if whole.len() as u64 == record.len {
            (Protocol::Eager, whole)
        } else {
            (Protocol::Long, View::EMPTY)
        };
        let request = WriteRequest {
            send_id: self.next_name(session),
            len: record.len,
            data: record.data(),
            protocol,
            receipt: true,
        };
        let mut header = Header::new();
        request.emit(state.epoch.outbound, record.remote.as_slice()[0], &mut header);
        device.send(PeerSlot(session), header.as_bytes(), payload, true)?;
        let sent = payload.len();
        self.count_sent(state.endpoint, sent);
        let exchange = &mut self.ops[op].exchange;
        (exchange.protocol, exchange.receipt, exchange.sent) =
            (protocol, Receipt::OnDelivery, sent as u64);
        Ok(())
    }

    pub(super) fn on_write(
        &mut self,
        session: u32,
        request: &WriteRequest,
        targets: &Iovs,
        sources: View<'_>,
        payload: View<'_>,
    ) -> Verdict {
        if let Err(error) = self.check_targets(session, targets, request.len, Access::WRITE) {
            return self.refuse_write(session, request, error);
        }
        if request.protocol != Protocol::Eager {
            return self.on_long_write(session, request, targets, sources, payload);
        }
        if request.data.is_some() && !self.can_store(session, 0) {
            return self.no_room(session);
        }
        let mut rest = payload;
        for &iov in targets.as_slice() {
            let stored = match self.regions.writable(iov).map_or(0, |mut room| room.copy_from(rest))
            {
                0 if RDMA => self.bounce.copy(self.regions.extent_of(iov), rest),
                copied => Ok(copied),
            };
            match stored {
                Ok(copied) => rest = rest.skip(copied),
                Err(error) => return self.refuse_write(session, request, error),
            }
        }
        if request.receipt {
            self.note(
                session,
                Word::Control(Control::Receipt { send_id: request.send_id, message_id: 0 }),
            );
        }
        self.count_remote(
            self.sessions[session].endpoint,
            Counted::REMOTE_WRITES,
            targets.as_slice(),
        );
        request.data.map_or(Verdict::Taken, |data| self.on_immediate(session, data, request.len))
    }

    #[cold]
    fn refuse_write(&mut self, session: u32, request: &WriteRequest, error: Error) -> Verdict {
        if request.data.is_some() {
            self.forfeit_immediate(session);
        }
        self.refuse(session, Some(request.send_id), error.into());
        Verdict::Taken
    }

    fn on_long_write(
        &mut self,
        session: u32,
        request: &WriteRequest,
        targets: &Iovs,
        sources: View<'_>,
        payload: View<'_>,
    ) -> Verdict {
        let Some(op) = self.new_response(
            session,
            OperationKind::Write,
            request.send_id,
            request.len,
            targets.clone(),
        ) else {
            // Its sender may have given it up by now, so each try is paid for.
            if request.data.is_some() {
                self.forfeit_immediate(session);
            }
            return self.put_off(session, request.send_id);
        };
        self.enter_lane(op, Lane::Waiting);
        let record = &mut self.ops[op];
        record.set_data(request.data);
        (record.exchange.protocol, record.exchange.unasked) =
            (request.protocol, payload.len() as u64);
        record.exchange.receipt =
            if request.receipt { Receipt::OnDelivery } else { Receipt::Never };
        if RDMA && request.protocol == Protocol::Read {
            self.pin_target(op);
        }
        self.ask_for_rest(op, request.protocol, sources);
        self.deposit(op, 0, payload);
        Verdict::Taken
    }

    /// Keeps a write's region while the device reads into it. If the device does not know the
    /// region, the read will be declined.
    fn pin_target(&mut self, op: u32) {
        let record = &mut self.ops[op];
        if let [iov] = *record.remote.as_slice()
            && let Ok((region, offset)) = self.regions.check(iov, Access::WRITE)
            && let Some(registration) = self.regions.slab[region].registration(record.endpoint)
        {
            (record.exchange.pin, record.start) =
                (Pin::Region { key: registration.local_key, region }, offset);
            self.regions.slab[region].users += 1;
        }
    }

    pub(super) fn finish_served_write(&mut self, op: u32) {
        self.send_receipt(op);
        let record = &mut self.ops[op];
        if let Some(region) = record.exchange.pin.region() {
            let state = &self.regions.slab[region];
            record.remote = Iovs::one(Iov { address: state.address, len: 0, key: state.key });
        }
        let (session, data, len) = (record.exchange.session, record.data(), record.len);
        record.flags.remove(OpFlags::DATA);
        self.count_served(op);
        self.finish(op, Ok(()));
        if data.is_some_and(|data| self.on_immediate(session, data, len) == Verdict::Later) {
            self.fail_session(session, Error::Limit("immediates whose completions are not taken"));
        }
    }
}
