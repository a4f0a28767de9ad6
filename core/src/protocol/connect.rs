//! Connections. A client sends its request to a listener; the endpoint that accepts it, in any
//! domain, answers the client directly. Sessions make each step reliable, and a nonce ties them.

use core::time::Duration;

use cambric_hal::{Address, Error, PeerFault, View};

use super::session::{Phase, SessionFlags};
use super::timers::TICK;
use super::transmit::Word;
use super::{EndpointKind, Engine, Life};
use crate::address::ContactFlags;
use crate::events::{ConnectionRequest, ErrorEvent, Event, PrivateData};
use crate::features::CONNECTIONS;
use crate::handles::Peer;
use crate::wire::{Connect, Control};

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "there is no heap to box it in")]
pub(crate) enum Connection {
    None,
    /// `step` goes to `peer`, once there is a session, and the answer is awaited.
    Pending {
        step: Connect,
        peer: Peer,
        nonce: u64,
        data: PrivateData,
        is_sent: bool,
        waited: Duration,
    },
    Connected(Peer),
    Ended(Error),
}

impl Engine {
    /// Starts a client's side, or with the request's nonce a server's.
    pub(crate) fn connect(
        &mut self,
        endpoint: u32,
        address: &Address,
        nonce: Option<u64>,
        data: &[u8],
    ) -> Result<(), Error> {
        let (state, data) = (&self.endpoints[endpoint], PrivateData::new(data)?);
        let Some(vector) = state.vector.filter(|_| state.kind == EndpointKind::Connected) else {
            return Err(Error::Invalid(
                "only an endpoint of the connected kind connects or accepts",
            ));
        };
        if !matches!(state.connection, Connection::None) {
            return Err(Error::Invalid("an endpoint makes only one connection"));
        }
        let peer = self.insert_address(vector, address)?;
        let session = self.session_to(endpoint, peer)?;
        let (step, nonce) =
            nonce.map_or_else(|| (Connect::Request, self.draw()), |nonce| (Connect::Accept, nonce));
        self.endpoints[endpoint].connection =
            Connection::Pending { step, peer, nonce, data, is_sent: false, waited: Duration::ZERO };
        self.tick_wanted = true;
        self.on_session_open(session);
        Ok(())
    }

    pub(crate) fn insert_address(&mut self, vector: u16, address: &Address) -> Result<Peer, Error> {
        let peer = self.book.insert(vector, address)?;
        let contact = self.book.get_mut(peer)?;
        // Inserting an address again is how a user tells us of a restart, or lifts a refusal.
        // After a failure, another endpoint's idle session says nothing of who is there now.
        if address.incarnation().is_some()
            && (contact.session().is_none() || contact.fault.is_some())
        {
            if contact.address.incarnation() != address.incarnation() {
                contact.fault = None;
            }
            contact.address = *address;
            contact.flags.insert(ContactFlags::PINNED);
        }
        Ok(peer)
    }

    pub(super) fn on_session_open(&mut self, session: u32) {
        let state = &self.sessions[session];
        if CONNECTIONS
            && let Connection::Pending { step, peer, nonce, data, is_sent, .. } =
                &mut self.endpoints[state.endpoint].connection
            && (*peer, *is_sent, state.phase) == (state.peer, false, Phase::Open)
        {
            *is_sent = true;
            let (step, nonce, data) = (*step, *nonce, data.clone());
            if let Err(error) = self.send_step(session, step, nonce, &data) {
                self.fail_connection(
                    self.sessions[session].endpoint,
                    error,
                    PrivateData::default(),
                );
            }
        }
    }

    fn send_step(
        &mut self,
        session: u32,
        step: Connect,
        nonce: u64,
        data: &[u8],
    ) -> Result<(), Error> {
        let mut stored =
            self.scratch.take(data.len() as u64).ok_or(Error::Busy("scratch memory"))?;
        self.scratch.write(&mut stored, 0, data.into());
        self.note_with(
            session,
            Word::Control(Control::Connect { step, nonce }),
            stored,
            data.len(),
        );
        Ok(())
    }

    fn send_bare_step(&mut self, session: u32, step: Connect, nonce: u64) {
        self.note(session, Word::Control(Control::Connect { step, nonce }));
    }

    /// Turns a request down. If the client has gone, there is nobody to tell.
    pub(crate) fn reject(
        &mut self,
        listener: u32,
        request: &ConnectionRequest,
        data: &[u8],
    ) -> Result<(), Error> {
        let data = PrivateData::new(data)?;
        let peer = self.endpoints[listener]
            .vector
            .and_then(|vector| self.book.find(vector, request.address.identity()));
        match peer
            .and_then(|peer| self.find_session(listener, peer))
            .filter(|&session| self.sessions[session].is_established())
        {
            Some(session) => self.send_step(session, Connect::Reject, request.nonce, &data),
            None => Ok(()),
        }
    }

    pub(super) fn on_connect(
        &mut self,
        session: u32,
        step: Connect,
        nonce: u64,
        payload: View<'_>,
    ) {
        if !self.endpoints[self.sessions[session].endpoint].kind.has_connections() {
            return match step {
                Connect::Request | Connect::Accept => {
                    self.send_bare_step(session, Connect::Reject, nonce)
                }
                _ => self.drop_packet(session),
            };
        }
        let Some(data) = PrivateData::copied(payload) else { return self.drop_packet(session) };
        let (endpoint, from) = (self.sessions[session].endpoint, self.sessions[session].peer);
        let sent = match self.endpoints[endpoint].connection {
            Connection::Pending { step, nonce: ours, .. } if ours == nonce => Some(step),
            _ => None,
        };
        match (step, sent) {
            (Connect::Request, _) => self.on_request(session, nonce, data),
            (Connect::Accept, Some(Connect::Request)) => {
                self.send_bare_step(session, Connect::Ready, nonce);
                self.on_connected(session, endpoint, from, data);
            }
            (Connect::Ready, Some(Connect::Accept)) => {
                self.on_connected(session, endpoint, from, PrivateData::default())
            }
            (Connect::Reject, Some(_)) => {
                self.fail_connection(endpoint, PeerFault::Rejected.into(), data)
            }
            (Connect::Overflow, Some(_)) => {
                self.fail_connection(endpoint, PeerFault::Full.into(), data)
            }
            // The client has given up, or another endpoint accepted first.
            (Connect::Accept, _) => self.send_bare_step(session, Connect::Reject, nonce),
            _ => self.drop_packet(session),
        }
    }

    fn on_request(&mut self, session: u32, nonce: u64, data: PrivateData) {
        let (endpoint, peer) = (self.sessions[session].endpoint, self.sessions[session].peer);
        let (listener, address) =
            (self.endpoint_handle(endpoint), self.book.contacts[peer.0.index()].address);
        let state = &mut self.endpoints[endpoint];
        let Some(queue) = state
            .events
            .filter(|_| state.kind == EndpointKind::Listener && state.life == Life::Enabled)
        else {
            return self.send_bare_step(session, Connect::Reject, nonce);
        };
        let event = Event::ConnectionRequest {
            listener,
            request: ConnectionRequest { address, data, nonce },
        };
        if state.requests < state.options.backlog && self.events.try_push(queue, Ok(event)).is_ok()
        {
            state.requests += 1;
        } else {
            self.send_bare_step(session, Connect::Overflow, nonce);
        }
    }

    fn on_connected(&mut self, session: u32, endpoint: u32, peer: Peer, data: PrivateData) {
        self.endpoints[endpoint].connection = Connection::Connected(peer);
        self.book.contacts[peer.0.index()].flags.insert(ContactFlags::WATCHED);
        self.grant_first_credit(session);
        self.announce(endpoint, |endpoint| Event::Connected { endpoint, peer, data });
    }

    fn fail_connection(&mut self, endpoint: u32, error: Error, data: PrivateData) {
        self.endpoints[endpoint].connection = Connection::Ended(error);
        self.fail_receives(endpoint, error, |_| true);
        if let Some(queue) = self.endpoints[endpoint].events {
            self.events.push(
                queue,
                Err(ErrorEvent { endpoint: Some(self.endpoint_handle(endpoint)), error, data }),
            );
        }
    }

    pub(super) fn on_peer_lost(&mut self, endpoint: u32, lost: Peer, cause: Error) {
        let state = &mut self.endpoints[endpoint];
        match state.connection {
            // A listener may close as soon as it has handed the request on.
            Connection::Pending { step: Connect::Request, is_sent: true, .. }
                if cause == PeerFault::Closed.into() => {}
            Connection::Pending { peer, .. } if peer == lost => {
                self.fail_connection(endpoint, cause, PrivateData::default())
            }
            Connection::Connected(peer) if peer == lost => {
                state.connection = Connection::Ended(cause);
                if state.options.fail_directed_receives {
                    self.fail_receives(endpoint, cause, |_| true);
                }
                self.announce(endpoint, |endpoint| Event::Shutdown { endpoint, cause });
            }
            _ => {}
        }
    }

    pub(super) fn tick_connection(&mut self, endpoint: u32) {
        let state = &mut self.endpoints[endpoint];
        let Connection::Pending { peer, waited, .. } = &mut state.connection else { return };
        let (peer, is_late) = (*peer, *waited >= state.options.connect_timeout);
        (*waited, self.tick_wanted) = (*waited + TICK, true);
        if is_late {
            self.fail_connection(endpoint, Error::TimedOut, PrivateData::default());
        } else if let Some(session) = self.find_session(endpoint, peer) {
            self.sessions[session].flags.insert(SessionFlags::AWAITED);
        }
    }

    pub(super) fn abandon_connecting(&mut self, endpoint: u32) {
        let connection = &mut self.endpoints[endpoint].connection;
        if matches!(connection, Connection::Pending { .. }) {
            *connection = Connection::Ended(Error::Cancelled);
        }
    }

    /// Whether the peer of a session may send messages and reach regions.
    #[inline]
    pub(super) fn takes_messages_from(&self, session: u32) -> bool {
        let session = &self.sessions[session];
        let state = &self.endpoints[session.endpoint];
        match state.connection {
            _ if !state.kind.has_connections() => true,
            Connection::Connected(peer)
            | Connection::Pending { step: Connect::Accept, peer, .. } => peer == session.peer,
            _ => false,
        }
    }

    /// Refuses a post on a connected endpoint that has no connection.
    #[inline]
    pub(super) fn check_connected(&self, endpoint: u32) -> Result<(), Error> {
        match self.endpoints[endpoint].kind {
            EndpointKind::Connected if CONNECTIONS => self.connected_peer(endpoint).map(drop),
            _ => Ok(()),
        }
    }

    pub(crate) fn connected_peer(&self, endpoint: u32) -> Result<Peer, Error> {
        match self.endpoints[endpoint].connection {
            Connection::Connected(peer) => Ok(peer),
            Connection::Ended(cause) => Err(cause),
            _ => Err(Error::Invalid("the endpoint is not connected")),
        }
    }
}
