//! Takes what a device reports, and hands each packet to its connection.

use core::iter;

use cambric_hal::{
    Address, Capabilities, Error, Incarnation, Incident, Landed, Path, PeerFault, PeerSlot, Sink,
    Token, Verdict, View, ViewMut,
};

use super::Engine;
use super::table::living;
use crate::features::RDMA;
use crate::handles::{ConnectionId, EndpointId, TransferId};
use crate::hint::{likely, rarely};
use crate::operation::Parts;
use crate::protocol::connection::{Actions, Handled, Reject, State, through_stack};
use crate::protocol::context::{Context, NO_MEMORY};
use crate::protocol::transfer::Stage;
use crate::wire::{Body, Control, Label, Packet, Stamp, parse_data_header};

const SENDER_UNAWARE: Error = Error::Unsupported(
    "messages from a peer that ignores zero-copy receive, as libfabric does before 1.22 or with \
     tags, atomics or ordering",
);

impl Engine {
    /// What an endpoint's device reports to.
    #[inline]
    pub(crate) fn sink(&mut self, endpoint: EndpointId) -> &mut impl Sink {
        self.polled = endpoint;
        self
    }

    /// The connection in a slot, unless the device has named one that is not its own.
    #[inline]
    fn in_slot(&self, endpoint: EndpointId, slot: PeerSlot) -> Option<ConnectionId> {
        self.connections
            .at(slot.0)
            .filter(|it| it.endpoint == endpoint)
            .map(|_| ConnectionId(slot.0))
    }

    /// The transfer that a token names, if this endpoint's device holds it.
    fn held_by(&self, endpoint: EndpointId, token: Token) -> Option<TransferId> {
        let record =
            self.pools.transfers.records.get(self.pools.transfers.records.handle(token.0)?)?;
        (record.endpoint == endpoint && record.loan.holds > 0).then_some(TransferId(token.0))
    }

    /// A whole message that no plain receive awaits. A connection has given credit only while it is
    /// established, so that needs no test here.
    #[inline(never)]
    fn on_whole(&mut self, id: ConnectionId, label: Label, payload: View<'_>) -> Verdict {
        let (connection, mut cx) = self.connection(id);
        if !likely(cx.endpoint.landing().is_none()) {
            self.fail(id, SENDER_UNAWARE);
            return Verdict::Taken;
        }
        let handled = connection.on_whole(&mut cx, label, payload);
        self.judge(id, handled, payload.len())
    }

    #[inline(never)]
    fn on_other(&mut self, id: ConnectionId, packet: View<'_>) -> Verdict {
        Packet::parse_with(
            packet,
            (self, id),
            #[cfg_attr(feature = "fast-paths", inline(always))]
            |(engine, id), packet| {
                let Some(packet) = packet else { return engine.drop_packet() };
                let handled = engine.handle(id, &packet);
                engine.judge(id, handled, packet.payload.len())
            },
        )
    }

    /// Counts a packet that has been dealt with.
    #[inline]
    fn judge(&mut self, id: ConnectionId, handled: Handled, len: usize) -> Verdict {
        if handled != Err(Reject::Later) {
            self.endpoints[self.polled].count_received(len);
        }
        handled.map_or_else(|reject| self.reject_packet(id, reject), |()| Verdict::Taken)
    }

    #[cold]
    #[inline(never)]
    fn reject_packet(&mut self, id: ConnectionId, reject: Reject) -> Verdict {
        match reject {
            Reject::Later => return Verdict::Later,
            _ if !self.connections[id].state().is_established() => {}
            Reject::Misbehaved => self.fail(id, PeerFault::Misbehaved.into()),
            Reject::NoMemory => self.fail(id, NO_MEMORY),
            Reject::Drop => {}
        }
        self.drop_packet()
    }

    #[cold]
    fn drop_packet(&mut self) -> Verdict {
        self.endpoints[self.polled].stats.dropped += 1;
        Verdict::Taken
    }

    #[cfg_attr(feature = "fast-paths", inline(always))]
    fn handle(&mut self, id: ConnectionId, packet: &Packet<'_>) -> Handled {
        let (connection, stamp) = (&self.connections[id], packet.stamp);
        match packet.body {
            Body::Handshake(bytes) => return self.on_handshake(id, bytes),
            Body::Trigger if RDMA => self.on_trigger(id, packet.sender()),
            Body::Control(Control::Disconnect(reason))
                if connection.state().is_closed() && connection.remote.inbound == Some(stamp) =>
            {
                return self.on_disconnect(id, reason, packet.payload);
            }
            _ if !self.is_current(id, stamp, packet.sender) => return Err(Reject::Drop),
            Body::Control(Control::Disconnect(reason)) => {
                return self.on_disconnect(id, reason, packet.payload);
            }
            Body::Control(Control::Connect { step, nonce }) => {
                return self.on_connect(id, step, nonce, packet.payload);
            }
            Body::Control(Control::Loss) => self.on_loss(id),
            Body::Message { .. } if self.endpoints[self.polled].landing().is_some() => {
                self.fail(id, SENDER_UNAWARE)
            }
            _ => {
                let (connection, mut cx) = self.connection(id);
                return connection.on_packet(&mut cx, packet);
            }
        }
        Ok(())
    }

    /// Whether a packet belongs to the connection as it is now. `sender` is the address that it
    /// gives, if any.
    #[inline]
    fn is_current(&mut self, id: ConnectionId, stamp: Stamp, sender: View<'_>) -> bool {
        let connection = &self.connections[id];
        likely(connection.is_open() && connection.remote.inbound == Some(stamp))
            || self.becomes_current(id, stamp, sender)
    }

    #[inline(never)]
    fn becomes_current(&mut self, id: ConnectionId, stamp: Stamp, sender: View<'_>) -> bool {
        let connection = &self.connections[id];
        if connection.remote.inbound == Some(stamp) && connection.state().is_established() {
            self.confirm(id);
            return true;
        } else if !RDMA || stamp.is_token() {
            return false;
        }
        let sender = Packet::raw_sender(sender);
        let claimed =
            stamp.connid().and_then(Incarnation::new).or(sender.and_then(|it| it.incarnation()));
        self.is_from_foreign(id, claimed, sender)
    }

    /// The connection of a sender that gave its address, made if there is none.
    fn connection_for(&mut self, endpoint: EndpointId, sender: &Address) -> Option<ConnectionId> {
        let process = self.pools.book.meet(self.endpoints[endpoint].vector?, sender)?;
        // Under `auto` it may have a connection by another device, and paths that it did not take.
        let is_here = |&id: &ConnectionId| {
            let connection = &self.connections[id];
            connection.endpoint == endpoint && connection.offers(Capabilities::FOREIGN_PEERS)
        };
        if let Some(id) = self.chain(process).find(is_here) {
            return Some(id);
        }
        let by_efa = sender.paths().find(|path| matches!(path, Path::Efa { .. }));
        let id = self.admit(endpoint, by_efa.map_or(*sender, |path| sender.by(path)))?;
        self.bind(id, process);
        let came_second = self.find_sibling(id, |other| other.is_open()).is_some();
        let connection = &mut self.connections[id];
        connection.remote.came_second = came_second;
        connection.slot.actions.insert(Actions::OPEN);
        Some(id)
    }

    fn on_device_done(&mut self, transfer: TransferId, result: Result<(), Error>) {
        let record = &mut self.pools.transfers[transfer];
        record.loan.holds -= 1;
        let refunds = core::mem::take(&mut record.loan.has_credit) && result.is_err();
        let (endpoint, origin, op, is_last) =
            (record.endpoint, record.origin, record.op, record.loan.holds == 0);
        let mut cx = Context { endpoint: &mut self.endpoints[endpoint], pools: &mut self.pools };
        let mut connection = living(&mut self.connections, origin);
        if let Some(connection) = connection.as_mut().filter(|_| refunds) {
            connection.add_message_credit(&mut cx, 1);
        }
        let record = &mut cx.pools.transfers[transfer];
        match (&mut record.stage, connection) {
            (Stage::Over { is_undecided }, _) => {
                *is_undecided &= result.is_ok();
                let (has_succeeded, is_releasing) = (is_last && *is_undecided, record.is_releasing);
                if RDMA && has_succeeded {
                    cx.pools.ops[op].error = cx.unbounce(transfer).err();
                }
                if is_last && !is_releasing {
                    cx.reborrow().await_release(transfer);
                }
            }
            (_, Some(connection)) => connection.on_device_done(&mut cx, transfer, result),
            // A buffer that was posted to the device ends as `landed`, and only so.
            (_, None) => record.loan.holds += 1,
        }
    }
}

impl Sink for Engine {
    fn accept(&mut self, path: &Path) -> Option<PeerSlot> {
        let id = self.admit(self.polled, Address::new(*path))?;
        self.connections[id].slot.is_open = true;
        Some(PeerSlot(id.0))
    }

    #[inline(never)]
    fn packet(&mut self, from: PeerSlot, packet: View<'_>) -> Verdict {
        self.packets(from, iter::once(packet))
    }

    /// Most packets are a whole message whose turn it is, and meet a plain receive.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    fn packets<'a>(
        &mut self,
        PeerSlot(slot): PeerSlot,
        mut packets: impl Iterator<Item = View<'a>>,
    ) -> Verdict {
        let mut front = packets.next();
        while let Some(packet) = front {
            self.pools.agenda.has_packets = true;
            let connection = self.connections.at_mut(slot).filter(|it| it.endpoint == self.polled);
            let verdict = match connection.map(|it| (it.parse_whole(packet), it)) {
                Some((Some((label, payload)), connection)) => {
                    let endpoint = &mut self.endpoints[self.polled];
                    let mut cx = Context { endpoint, pools: &mut self.pools };
                    let next = || {
                        front = packets.next();
                        Label::parse_compact(front?)
                    };
                    if likely(cx.deliver_run(connection, (label, payload), next)) {
                        continue;
                    }
                    let id = connection.id;
                    self.on_whole(id, label, payload)
                }
                Some(_) => rarely(self.on_other(ConnectionId(slot), packet)),
                None => self.drop_packet(),
            };
            if verdict == Verdict::Later {
                return verdict;
            }
            front = packets.next();
        }
        Verdict::Taken
    }

    fn packet_in_parts(&mut self, from: PeerSlot, parts: &[View<'_>]) -> bool {
        let (Some(id), [first, rest @ ..]) = (self.in_slot(self.polled, from), parts) else {
            return false;
        };
        let (connection, mut cx) = self.connection(id);
        cx.pools.agenda.has_packets = true;
        Label::parse_compact(*first).is_some_and(|(label, front)| {
            cx.deliver_run(connection, (label, Parts::new(front, rest)), || None)
        })
    }

    fn unidentified(&mut self, packet: View<'_>) -> Verdict {
        let parsed = RDMA.then(|| Packet::parse(packet)).flatten();
        let sender = parsed.as_ref().and_then(Packet::sender);
        let id = sender.and_then(|sender| self.connection_for(self.polled, &sender));
        match (id, parsed) {
            (None, Some(Packet { body: Body::Trigger, .. })) => Verdict::Taken,
            (Some(id), _) => self.packet(PeerSlot(id.0), packet),
            (None, _) => self.drop_packet(),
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
        self.pools.agenda.has_packets = true;
        let data = self.in_slot(self.polled, from).zip(parse_data_header(header));
        let Some((id, (_, recv_id, start))) =
            data.filter(|&(id, (stamp, ..))| self.is_current(id, stamp, View::EMPTY))
        else {
            through_stack(len, fill, |_| {});
            return;
        };
        let (connection, mut cx) = self.connection(id);
        let filled =
            connection.place(&mut cx, recv_id, start.saturating_add(offset as u64), len, fill);
        cx.endpoint.stats.packets_received += u64::from(offset == 0 && filled > 0);
        cx.endpoint.stats.bytes_received += filled as u64;
    }

    fn immediate(&mut self, from: PeerSlot, data: u32, len: usize) -> Verdict {
        let Some(id) = self.in_slot(self.polled, from).filter(|_| RDMA) else {
            return Verdict::Taken;
        };
        self.confirm(id);
        let (connection, mut cx) = self.connection(id);
        let handled = match connection.state() {
            state if state.is_established() => {
                connection.on_immediate(&mut cx, data.into(), len as u64)
            }
            // A foreign peer writes once it has our handshake, and the write may overtake its own.
            State::Connecting if connection.offers(Capabilities::FOREIGN_PEERS) => {
                Err(Reject::Later)
            }
            _ => Err(Reject::Drop),
        };
        handled.map_or_else(|reject| self.reject_packet(id, reject), |()| Verdict::Taken)
    }

    fn done(&mut self, token: Token, result: Result<(), Error>) {
        if let Some(transfer) = self.held_by(self.polled, token) {
            self.on_device_done(transfer, result);
        }
    }

    fn landed(&mut self, token: Token, outcome: Result<Landed, Error>) {
        if let Some(transfer) = self.held_by(self.polled, token) {
            self.pools.agenda.has_packets = true;
            self.on_landed(transfer, outcome);
        }
    }

    fn down(&mut self, peer: PeerSlot, cause: Error) {
        let Some(id) = self.in_slot(self.polled, peer) else { return };
        let (connection, mut cx) = self.connection(id);
        connection.slot.is_open = false;
        connection.schedule(&mut cx);
        // A slot that we were about to close anyway says nothing of the next one.
        if !connection.slot.actions.contains(Actions::CLOSE) {
            connection.slot.actions.remove(Actions::OPEN);
            self.fail(id, cause);
        }
    }

    fn count(&mut self, incident: Incident) {
        let stats = &mut self.endpoints[self.polled].stats;
        *match incident {
            Incident::Retransmit => &mut stats.retransmits,
            Incident::NotReady => &mut stats.not_ready,
            Incident::Stranger => &mut stats.strangers,
            _ => &mut stats.dropped,
        } += 1;
    }
}
