//! Takes what a device reports, and hands each packet to its exchange.

use cambric_hal::{
    Address, Capabilities, Device, Error, Incarnation, Incident, Landed, Path, PeerSlot, Sink,
    Token, Verdict, View, ViewMut,
};

use super::Engine;
use super::session::{Phase, SessionFlags};
use super::zero_copy::SENDER_UNAWARE;
use crate::features::{FAST_PATHS, RDMA};
use crate::wire::{Body, Control, Iovs, Packet, Stamp, parse_data_header};

/// The engine, as one endpoint's device sees it.
struct Inbound<'a> {
    engine: &'a mut Engine,
    endpoint: u32,
}

impl Engine {
    /// Takes what a device has to report.
    #[inline]
    pub(crate) fn poll_device<D: Device>(&mut self, device: &mut D, endpoint: u32, budget: usize) {
        device.poll(self.now, budget, &mut Inbound { engine: self, endpoint });
    }

    /// The session in a slot, unless the device has named one that is not its own.
    #[inline]
    pub(super) fn session_in(&self, endpoint: u32, slot: PeerSlot) -> Option<u32> {
        self.sessions.handle(slot.0)?;
        (self.sessions[slot.0].endpoint == endpoint).then_some(slot.0)
    }

    #[inline]
    pub(super) fn count_received(&mut self, endpoint: u32, bytes: usize) {
        let stats = &mut self.endpoints[endpoint].stats;
        stats.packets_received += 1;
        stats.bytes_received += bytes as u64;
    }

    #[cold]
    pub(super) fn drop_packet(&mut self, session: u32) {
        self.endpoints[self.sessions[session].endpoint].stats.dropped += 1;
    }

    /// Whether a packet belongs to the session as it is now.
    #[inline]
    fn is_current(
        &mut self,
        session: u32,
        stamp: Stamp,
        sender: impl FnOnce() -> Option<Address>,
    ) -> bool {
        let state = &self.sessions[session];
        if stamp == state.epoch.inbound && state.is_established() {
            if state.phase == Phase::Agreed {
                self.confirm(session);
            }
            return true;
        }
        if !RDMA || stamp.is_session() {
            return false;
        }
        let sender = sender();
        let claimed = stamp
            .connid()
            .and_then(Incarnation::new)
            .or(sender.and_then(|sender| sender.incarnation()));
        self.is_from_foreign(session, claimed, sender)
    }

    #[inline]
    fn on_packet(&mut self, session: u32, packet: &Packet<'_>) -> Verdict {
        let payload = packet.payload;
        match packet.body {
            Body::Handshake(bytes) => self.on_handshake(session, bytes),
            Body::Trigger if !RDMA => {}
            Body::Trigger => self.on_trigger(session, packet),
            _ if !self.is_current(session, packet.stamp, || packet.sender()) => {
                self.drop_packet(session)
            }
            Body::Message { .. }
                if self.endpoints[self.sessions[session].endpoint].landing().is_some() =>
            {
                self.fail_session(session, SENDER_UNAWARE);
            }
            Body::Message { ref envelope, offset, sources } => {
                return self.on_message(session, envelope, offset, sources, payload);
            }
            Body::Write { ref request, targets, sources } => {
                return self.on_write(session, request, &Iovs::parse(targets), sources, payload);
            }
            Body::Read { request, targets } => {
                return self.on_read(session, request, Iovs::parse(targets));
            }
            Body::Atomic { request, targets } => {
                return self.on_atomic(session, request, targets, payload);
            }
            Body::Control(control) => self.on_control(session, control, payload),
            Body::Answer { .. } if !FAST_PATHS => self.drop_packet(session),
            Body::Answer { name } => self.on_late_answer(session, name, payload),
        }
        Verdict::Taken
    }

    #[inline]
    fn on_control(&mut self, session: u32, control: Control, payload: View<'_>) {
        match control {
            Control::ClearToSend { send_id, recv_id, window, .. } => {
                self.on_clear_to_send(session, send_id, recv_id, window)
            }
            Control::Data { recv_id, len, offset } if len == payload.len() as u64 => {
                self.on_data(session, recv_id, offset, payload)
            }
            Control::ReadResponse { recv_id, send_id, len } if len == payload.len() as u64 => {
                self.on_read_response(session, recv_id, send_id, payload);
            }
            Control::AtomicResponse { recv_id, len } if len == payload.len() as u64 => {
                self.on_atomic_response(session, recv_id, payload)
            }
            Control::Data { .. }
            | Control::ReadResponse { .. }
            | Control::AtomicResponse { .. } => self.drop_packet(session),
            Control::EndOfRead { .. } | Control::ReadDeclined { .. } if !RDMA => {
                self.drop_packet(session)
            }
            Control::EndOfRead { send_id, .. } => self.on_end_of_read(session, send_id),
            Control::ReadDeclined { send_id, .. } => self.on_read_declined(session, send_id),
            Control::Receipt { send_id, .. } => self.on_receipt(session, send_id),
            Control::Credit { messages, chunks, scarce } => {
                self.on_credit(session, messages, chunks, scarce)
            }
            Control::CreditWanted { chunks } => self.grant_chunks(session, chunks),
            Control::Tombstone { message_id, chunks } => {
                self.on_tombstone(session, message_id, chunks)
            }
            Control::Refused { id, refusal } => self.on_refused(session, id, refusal),
            Control::Farewell(farewell) => self.on_farewell(session, farewell),
            Control::Connect { step, nonce } => self.on_connect(session, step, nonce, payload),
        }
    }
}

impl Inbound<'_> {
    #[inline]
    fn session(&self, slot: PeerSlot) -> Option<u32> {
        self.engine.session_in(self.endpoint, slot)
    }

    #[inline]
    fn dispatch(&mut self, session: Option<u32>, packet: Option<&Packet<'_>>) -> Verdict {
        let (Some(session), Some(packet)) = (session, packet) else {
            self.count(Incident::Dropped);
            return Verdict::Taken;
        };
        let verdict = self.engine.on_packet(session, packet);
        if verdict == Verdict::Taken {
            self.engine.count_received(self.endpoint, packet.payload.len());
        }
        verdict
    }

    #[inline(never)]
    fn any_packet(&mut self, from: PeerSlot, packet: View<'_>) -> Verdict {
        self.dispatch(self.session(from), Packet::parse(packet).as_ref())
    }

    /// The session of a sender that gave its address, made if there is none.
    fn session_for(&mut self, sender: Address) -> Option<u32> {
        let (engine, endpoint) = (&mut *self.engine, self.endpoint);
        let peer = engine.contact_for(endpoint, sender.identity(), &sender)?;
        // Under `auto` it may have a session by another device, and paths that it did not take.
        let is_here = |&session: &u32| {
            let state = &engine.sessions[session];
            state.endpoint == endpoint && state.offers(Capabilities::FOREIGN_PEERS)
        };
        if let Some(session) = engine.sessions_of(peer).find(is_here) {
            return Some(session);
        }
        let taken = sender.to_efa_bytes().map_or(sender, |raw| Address::from_efa_bytes(&raw));
        let session = engine.admit(endpoint, taken, SessionFlags::OPEN_DUE)?;
        engine.bind_session(session, peer);
        Some(session)
    }
}

impl Sink for Inbound<'_> {
    fn accept(&mut self, path: &Path) -> Option<PeerSlot> {
        self.engine.admit(self.endpoint, Address::new(*path), SessionFlags::SLOT_OPEN).map(PeerSlot)
    }

    #[inline(always)]
    fn packet(&mut self, from: PeerSlot, packet: View<'_>) -> Verdict {
        self.engine.has_packets = true;
        if FAST_PATHS && self.engine.receive_directly(self.endpoint, from, packet) {
            Verdict::Taken
        } else {
            self.any_packet(from, packet)
        }
    }

    fn unidentified(&mut self, packet: View<'_>) -> Verdict {
        let packet = Packet::parse(packet);
        let session =
            packet.as_ref().and_then(Packet::sender).and_then(|sender| self.session_for(sender));
        match packet {
            Some(Packet { body: Body::Trigger, .. }) if session.is_none() => Verdict::Taken,
            _ => self.dispatch(session, packet.as_ref()),
        }
    }

    fn place(
        &mut self,
        from: PeerSlot,
        header: &[u8],
        offset: usize,
        len: usize,
        fill: impl FnOnce(ViewMut<'_>) -> usize,
    ) {
        let target = self.session(from).and_then(|session| {
            let (stamp, recv_id, start) = parse_data_header(header)?;
            let at = start.checked_add(offset as u64)?;
            self.engine.is_current(session, stamp, || None).then_some(())?;
            Some((self.engine.data_target(session, recv_id, at, len)?, at))
        });
        let filled = self.engine.place_data(target, len, fill);
        let stats = &mut self.engine.endpoints[self.endpoint].stats;
        stats.packets_received += u64::from(offset == 0 && filled > 0);
        stats.bytes_received += filled as u64;
    }

    fn immediate(&mut self, from: PeerSlot, data: u32, len: usize) -> Verdict {
        let Some(session) = self.session(from) else { return Verdict::Taken };
        self.engine.confirm(session);
        let state = &self.engine.sessions[session];
        match state.phase {
            _ if state.is_established() => {
                self.engine.on_immediate(session, data.into(), len as u64)
            }
            // A foreign peer writes once it has our handshake, and the write may overtake its own.
            Phase::Greeting if state.offers(Capabilities::FOREIGN_PEERS) => Verdict::Later,
            _ => Verdict::Taken,
        }
    }

    fn done(&mut self, token: Token, result: Result<(), Error>) {
        self.engine.on_device_done(token.0, result);
    }

    fn landed(&mut self, token: Token, outcome: Result<Landed, Error>) {
        self.engine.has_packets = true;
        self.engine.on_landed(token.0, outcome);
    }

    fn down(&mut self, peer: PeerSlot, cause: Error) {
        let Some(session) = self.session(peer) else { return };
        let state = &mut self.engine.sessions[session];
        // A slot that we were about to close anyway says nothing of the next one.
        let is_news = !state.has(SessionFlags::CLOSE_DUE);
        state.flags.remove(SessionFlags::SLOT_OPEN);
        if is_news {
            state.flags.remove(SessionFlags::OPEN_DUE);
            self.engine.fail_session(session, cause);
        }
        self.engine.schedule(session);
    }

    fn count(&mut self, incident: Incident) {
        let stats = &mut self.engine.endpoints[self.endpoint].stats;
        *match incident {
            Incident::Retransmit => &mut stats.retransmits,
            Incident::NotReady => &mut stats.not_ready,
            Incident::Stranger => &mut stats.strangers,
            _ => &mut stats.dropped,
        } += 1;
    }
}
