//! Carries out what the [handshake](crate::protocol::handshake) calls for, with Cambric peers and
//! with those that speak plain v4.

use cambric_hal::{Address, Capabilities, Incarnation, PeerFault, Route, View};

use super::Engine;
use crate::features::RDMA;
use crate::handles::ConnectionId;
use crate::protocol::connection::{Actions, Connection, Handled, Reject, State};
use crate::protocol::handshake::{Reply, Step};
use crate::wire::{Handshake, Hello, HelloKind, Parameters, Stamp};

/// What libfabric can be assumed to take.
const FOREIGN: Parameters =
    Parameters { max_packet: u32::MAX, eager_bytes: 64 << 10, accesses: 64, takes_lists: false };

impl Engine {
    pub(super) fn on_handshake(&mut self, id: ConnectionId, bytes: View<'_>) -> Handled {
        let handshake = Handshake::parse(bytes).ok_or(Reject::Drop)?;
        let connection = &self.connections[id];
        match handshake.hello {
            Some(Ok(hello)) => return self.on_hello(id, &handshake, hello),
            Some(Err(_)) if connection.state() == State::Connecting => {
                // Whoever dialled hears our version, and so learns why.
                let answer =
                    connection.dial.is_none().then(|| connection.handshake.hello(HelloKind::Offer));
                self.report_failure(id, PeerFault::WrongVersion.into());
                self.dismiss(id, answer.is_some());
                answer.inspect(|&answer| self.send_hello(id, answer));
            }
            None if RDMA && self.is_from_foreign(id, Incarnation::new(handshake.connid), None) => {
                self.learn(id, &handshake, FOREIGN)
            }
            _ => return Err(Reject::Drop),
        }
        Ok(())
    }

    fn on_hello(&mut self, id: ConnectionId, handshake: &Handshake, mut hello: Hello) -> Handled {
        let (connection, cx) = self.connection(id);
        let is_offer = hello.kind == HelloKind::Offer;
        match connection.state() {
            // Without connections, a peer that dials again finds the slot that is closing.
            State::Closed { .. }
                if is_offer && !connection.path.is_stream && cx.endpoint.is_open() =>
            {
                self.restart(id)
            }
            State::Closed { .. } | State::Backoff { .. } => return Err(Reject::Drop),
            _ if connection.slot.actions.contains(Actions::CLOSE) => return Err(Reject::Drop),
            _ => {}
        }
        if is_offer && self.connections[id].contact.some().is_none() {
            // Whether it has given up the other takes a hello from the present to tell.
            let came_second = self.has_open_connection(id, &hello.address);
            self.connections[id].remote.came_second = came_second;
            hello.is_final &= !came_second;
        }
        let connection = &self.connections[id];
        let is_restart = hello.address.incarnation() != connection.remote.incarnation;
        let fault = if is_restart { PeerFault::Restarted } else { PeerFault::Reset };
        match connection.handshake.on_hello(&hello) {
            Step::Ignore => return Err(Reject::Drop),
            Step::Offer(reply) => self.send_hello(id, reply),
            Step::Believe => return self.believe(id, handshake, &hello),
            Step::Replace { token } => {
                self.replace(id, fault, Some(token));
                return self.believe(id, handshake, &hello);
            }
            Step::Forgotten => self.fail(id, fault.into()),
            Step::Disown(reply) => {
                if !connection.state().is_established() && !connection.is_wanted() {
                    self.dismiss(id, true);
                }
                self.send_hello(id, reply);
            }
        }
        Ok(())
    }

    fn has_open_connection(&self, id: ConnectionId, address: &Address) -> bool {
        let vector = self.endpoints[self.connections[id].endpoint].vector;
        let process = vector.and_then(|vector| self.pools.book.find(vector, address));
        process.is_some_and(|process| self.find_beside(id, process, Connection::is_open).is_some())
    }

    /// The peer has proved that it has begun anew, so the slot serves a new connection.
    fn replace(&mut self, id: ConnectionId, fault: PeerFault, token: Option<u32>) {
        let state = self.connections[id].state();
        if !state.is_opening() && !state.has_consent() {
            self.report_failure(id, fault.into());
        }
        self.restart_with(id, token);
        self.reopen_slot(id);
    }

    /// A device without connections has no other way to learn that the peer's slot may be new.
    fn reopen_slot(&mut self, id: ConnectionId) {
        let (connection, mut cx) = self.connection(id);
        if connection.offers(Capabilities::FOREIGN_PEERS) && connection.path.is_known() {
            connection.request(&mut cx, Actions::OPEN);
        }
    }

    /// A hello is from the present.
    fn believe(&mut self, id: ConnectionId, handshake: &Handshake, hello: &Hello) -> Handled {
        if self.connections[id].state() == State::Connecting {
            if self.upgrade(id, &hello.address) || !self.identify(id, &hello.address) {
                return Ok(());
            }
            self.agree(id, handshake, hello);
        }
        let connection = &mut self.connections[id];
        if !connection.handshake.is_agreed_with(hello) {
            return Err(Reject::Drop);
        }
        connection.liveness.unanswered = 0;
        let agreed = connection.handshake.hello(HelloKind::Agreed);
        if hello.kind != HelloKind::Agreed {
            self.send_hello(id, agreed);
        }
        if hello.kind != HelloKind::Offer {
            self.confirm(id);
        } else if hello.is_final {
            // The dialler can send at once. We wait to hear from it, since it may have given up.
            self.grant_first_credit(id, false);
        }
        Ok(())
    }

    fn agree(&mut self, id: ConnectionId, handshake: &Handshake, hello: &Hello) {
        let Parameters { max_packet, accesses, .. } = hello.parameters;
        let (max_packet, accesses) = (max_packet.max(Route::MIN_PACKET as u32), accesses.max(1));
        self.learn(id, handshake, Parameters { max_packet, accesses, ..hello.parameters });
        let connection = &mut self.connections[id];
        connection.handshake.agree(hello);
        connection.remote.inbound = Some(Stamp::token(connection.handshake.token()));
        connection.remote.outbound = Stamp::token(hello.token);
        connection.set_incarnation(&hello.address);
        connection.set_state(State::Agreed);
        if connection.remote.came_second && hello.is_sole {
            self.supersede_siblings(id);
        }
        // Until now the device may have heard from a slot that the peer gave up.
        self.reopen_slot(id);
        self.note_rival(id);
    }

    fn learn(&mut self, id: ConnectionId, handshake: &Handshake, parameters: Parameters) {
        let (connection, mut cx) = self.connection(id);
        let remote = &mut connection.remote;
        remote.parameters = Some(parameters);
        remote.features = handshake.features;
        remote.device_version = handshake.device_version;
        remote.landing = handshake.landing;
        // A later connection by UDP names no host.
        if let Some(process) = connection.contact.some().filter(|_| handshake.host_id != 0) {
            cx.pools.book[process].host_id.fill(handshake.host_id);
        }
        connection.request(&mut cx, Actions::ROUTE);
    }

    /// The peer gave up its older connections in a partition, so replies must not take those. They
    /// may still hold last words, so they are left for the device to end.
    fn supersede_siblings(&mut self, id: ConnectionId) {
        // One that is dialling or draining keeps its place, or what waits on it would be overtaken.
        let is_older = |other: &Connection| {
            matches!(other.state(), State::Agreed | State::Open) && !other.liveness.is_superseded
        };
        while let Some(older) = self.find_sibling(id, is_older) {
            let (connection, mut cx) = self.connection(older);
            connection.liveness.is_superseded = true;
            connection.request(&mut cx, Actions::PROBE);
            cx.pools.agenda.wants_tick = true;
            let (process, has_sent) = (connection.contact, connection.messages_sent() > 0);
            if has_sent {
                cx.pools.book[process].note_loss(cx.endpoint.seat);
                connection.liveness.has_reported_loss = true;
            }
            if core::mem::take(&mut connection.liveness.has_announced_loss) {
                cx.pools.book[process].unannounced.insert(cx.endpoint.seat);
            }
            self.bind(older, process);
        }
    }

    /// The peer has the connection too, so packets sent now cannot overtake the handshake.
    pub(super) fn confirm(&mut self, id: ConnectionId) {
        let connection = &mut self.connections[id];
        if connection.state() == State::Agreed {
            connection.set_state(State::Open);
            if let Some(dial) = &mut connection.dial {
                dial.waited = core::time::Duration::ZERO;
            }
            self.grant_first_credit(id, false);
            self.announce_loss(id);
            self.send_pending_step(id);
        }
    }

    /// Dials again if the peer has paths that the address left out, and we have them too.
    fn upgrade(&mut self, id: ConnectionId, advertised: &Address) -> bool {
        let (connection, cx) = self.connection(id);
        let dialled = connection.path.address;
        let is_expected =
            dialled.incarnation().is_none_or(|it| Some(it) == advertised.incarnation());
        let has_kind = |path: &_| cx.endpoint.address.paths().any(|own| own.same_kind(path));
        let further = || connection.missing_paths(advertised).filter(has_kind);
        if !(connection.may_upgrade() && is_expected) || further().next().is_none() {
            return false;
        }
        let paths = dialled.paths().skip(1).chain(further());
        let fuller = paths.fold(advertised.by(dialled.identity()), |all, path| {
            all.with_path(path).unwrap_or(all)
        });
        if let Some(dial) = &mut connection.dial {
            dial.is_upgraded = true;
        }
        self.dial_address(id, fuller);
        true
    }

    /// A request for a handshake, which Cambric and libfabric both send.
    pub(super) fn on_trigger(&mut self, id: ConnectionId, sender: Option<Address>) {
        let (connection, to) = (&self.connections[id], sender.and_then(|it| it.incarnation()));
        if connection.is_foreign() {
            self.is_from_foreign(id, to, sender);
        } else if connection.state() == State::Connecting && sender.is_some() {
            self.send_hello(id, Reply { to, ..connection.handshake.hello(HelloKind::Offer) });
        }
    }

    /// Whether a plain v4 packet belongs to this connection, which it may thereby open or restart.
    pub(super) fn is_from_foreign(
        &mut self,
        id: ConnectionId,
        claimed: Option<Incarnation>,
        sender: Option<Address>,
    ) -> bool {
        let connection = &mut self.connections[id];
        let is_open = connection.is_open() && connection.is_foreign();
        match connection.state() {
            _ if is_open && (claimed.is_none() || claimed == connection.remote.incarnation) => {
                return true;
            }
            _ if is_open && sender.is_some() && claimed != connection.slot.former => {
                connection.slot.former = connection.remote.incarnation;
                self.replace(id, PeerFault::Restarted, None);
            }
            State::Connecting if connection.offers(Capabilities::FOREIGN_PEERS) => {}
            _ => return false,
        }
        let address = sender.unwrap_or(self.connections[id].path.address);
        let address = address.with_incarnation(claimed.or(address.incarnation()));
        if !self.identify(id, &address) {
            return false;
        }
        let (connection, mut cx) = self.connection(id);
        let stamp = |address: &Address| {
            Stamp::incarnation(address.incarnation().map_or(0, Incarnation::get))
        };
        connection.remote.outbound = stamp(&cx.endpoint.address);
        connection.remote.inbound = Some(stamp(&address));
        let has_moved = connection.path.address.incarnation() != address.incarnation();
        connection.set_incarnation(&address);
        connection.open_as_foreign(&mut cx);
        connection.request(
            &mut cx,
            if has_moved { Actions::OPEN | Actions::ROUTE } else { Actions::ROUTE },
        );
        let hello = connection.handshake.hello(HelloKind::Offer);
        self.send_hello(id, hello);
        true
    }
}
