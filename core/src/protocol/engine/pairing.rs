//! Connected endpoints. A client sends its request to a listener; the endpoint that accepts it, in
//! any domain, answers the client directly. Each step arrives once, and a nonce ties them.

use core::time::Duration;

use cambric_hal::{Address, Error, PeerFault, View};

use super::Engine;
use crate::address::ContactFlags;
use crate::event::{ConnectionRequest, ErrorEvent, Event, PrivateData};
use crate::features::{CONNECTIONS, EVICTION};
use crate::handles::{ConnectionId, ContactId, EndpointId};
use crate::protocol::connection::{Handled, Reject};
use crate::protocol::endpoint::{Life, Pairing};
use crate::protocol::options::EndpointKind;
use crate::wire::{Connect, Control};

impl Engine {
    /// Starts a client's side, or with the request's nonce a server's.
    pub(crate) fn pair(
        &mut self,
        endpoint: EndpointId,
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
        if !matches!(state.pairing, Pairing::None) {
            return Err(Error::Invalid("an endpoint makes only one connection"));
        }
        let peer = self.pools.book.insert(vector, address)?;
        let id = self.connect(endpoint, peer)?;
        let (step, nonce) =
            nonce.map_or_else(|| (Connect::Request, self.draw()), |it| (Connect::Accept, it));
        self.endpoints[endpoint].pairing =
            Pairing::Pending { step, peer, nonce, data, is_sent: false, ticks_waited: 0 };
        self.pools.agenda.wants_tick = true;
        self.send_pending_step(id);
        Ok(())
    }

    /// Sends the step that has waited for this connection to open.
    pub(super) fn send_pending_step(&mut self, id: ConnectionId) {
        let (connection, mut cx) = self.connection(id);
        if CONNECTIONS
            && let Pairing::Pending { step, peer, nonce, data, is_sent: is_sent @ false, .. } =
                &mut cx.endpoint.pairing
            && connection.is_open()
            && cx.pools.book.stands_for(*peer, connection.contact)
        {
            *is_sent = true;
            let (control, data, endpoint) = (
                Control::Connect { step: *step, nonce: *nonce },
                data.clone(),
                connection.endpoint,
            );
            if let Err(error) = connection.queue_control_with(&mut cx, control, (*data).into()) {
                self.fail_pairing(endpoint, error, PrivateData::default());
            }
        }
    }

    fn send_step(&mut self, id: ConnectionId, step: Connect, nonce: u64) {
        let (connection, mut cx) = self.connection(id);
        connection.queue_control(&mut cx, Control::Connect { step, nonce });
    }

    /// Turns a request down. If the client has gone, there is nobody to tell.
    pub(crate) fn reject(
        &mut self,
        listener: EndpointId,
        request: &ConnectionRequest,
        data: &[u8],
    ) -> Result<(), Error> {
        let data = PrivateData::new(data)?;
        let client = self.endpoints[listener]
            .vector
            .and_then(|it| self.pools.book.find(it, &request.address));
        let id = client.and_then(|client| self.find(listener, client));
        let Some(id) = id.filter(|&id| self.connections[id].state().is_established()) else {
            return Ok(());
        };
        let (connection, mut cx) = self.connection(id);
        connection.queue_control_with(
            &mut cx,
            Control::Connect { step: Connect::Reject, nonce: request.nonce },
            (*data).into(),
        )
    }

    pub(super) fn on_connect(
        &mut self,
        id: ConnectionId,
        step: Connect,
        nonce: u64,
        payload: View<'_>,
    ) -> Handled {
        let (endpoint, data) =
            (self.connections[id].endpoint, PrivateData::copied(payload).ok_or(Reject::Drop)?);
        let state = &self.endpoints[endpoint];
        let sent = match state.pairing {
            Pairing::Pending { step, nonce: ours, .. } if CONNECTIONS && ours == nonce => {
                Some(step)
            }
            _ => None,
        };
        match (step, sent) {
            (Connect::Request, _) if CONNECTIONS && state.life == Life::Listening => {
                self.on_request(id, nonce, data)
            }
            (Connect::Accept, Some(Connect::Request)) => {
                self.send_step(id, Connect::Ready, nonce);
                self.on_paired(id, data);
            }
            (Connect::Ready, Some(Connect::Accept)) => self.on_paired(id, PrivateData::default()),
            (Connect::Reject, Some(_)) => {
                self.fail_pairing(endpoint, PeerFault::Rejected.into(), data)
            }
            // A listener says this to every caller, since it takes no message.
            (Connect::Reject, None) if nonce == 0 => {
                if !state.kind.has_connections() {
                    let (connection, mut cx) = self.connection(id);
                    connection.doom(&mut cx, PeerFault::Rejected.into());
                }
            }
            (Connect::Overflow, Some(_)) => {
                self.fail_pairing(endpoint, PeerFault::Full.into(), data)
            }
            // This is no listener; or the client has given up, or another endpoint accepted first.
            (Connect::Request | Connect::Accept, _) => self.send_step(id, Connect::Reject, nonce),
            _ => return Err(Reject::Drop),
        }
        Ok(())
    }

    fn on_request(&mut self, id: ConnectionId, nonce: u64, data: PrivateData) {
        let (connection, cx) = self.connection(id);
        let (state, address) = (cx.endpoint, cx.pools.book[connection.contact].address);
        let event = Event::ConnectionRequest {
            listener: state.handle,
            request: ConnectionRequest { address, data, nonce },
        };
        let queue = state.events.filter(|_| state.requests < state.options.backlog);
        match queue.map(|queue| cx.pools.events.try_push(queue, Ok(event))) {
            Some(Ok(())) => state.requests += 1,
            _ => self.send_step(id, Connect::Overflow, nonce),
        }
    }

    fn on_paired(&mut self, id: ConnectionId, data: PrivateData) {
        let (connection, mut cx) = self.connection(id);
        let (peer, endpoint) = (connection.sender, connection.endpoint);
        let before = core::mem::replace(&mut cx.endpoint.pairing, Pairing::Paired(peer));
        cx.pools.book[connection.contact].flags.insert(ContactFlags::WATCHED);
        connection.grant_first_credit(&mut cx);
        cx.announce(|endpoint| Event::Connected { endpoint, peer, data });
        // A client is done with the listener.
        if EVICTION
            && let Pairing::Pending { peer: listener, .. } = before
            && let Some(id) = self.connection_to(endpoint, listener)
            && self.is_idle(id)
        {
            let (connection, mut cx) = self.connection(id);
            connection.drain(&mut cx, false);
        }
    }

    /// Whether a connected endpoint needs this connection: to its partner, or to find one.
    pub(super) fn serves_pairing(&self, id: ConnectionId) -> bool {
        let connection = &self.connections[id];
        match self.endpoints[connection.endpoint].pairing {
            Pairing::Pending { .. } => CONNECTIONS,
            Pairing::Paired(peer) => {
                CONNECTIONS && self.pools.book.stands_for(peer, connection.contact)
            }
            Pairing::None | Pairing::Ended(_) => false,
        }
    }

    fn fail_pairing(&mut self, endpoint: EndpointId, error: Error, data: PrivateData) {
        let mut cx = self.context(endpoint);
        cx.endpoint.pairing = Pairing::Ended(error);
        cx.fail_posted(error, |_| true);
        if let Some(queue) = cx.endpoint.events {
            cx.pools
                .events
                .push(queue, Err(ErrorEvent { endpoint: Some(cx.endpoint.handle), error, data }));
        }
    }

    pub(super) fn on_partner_lost(&mut self, endpoint: EndpointId, lost: ContactId, cause: Error) {
        let mut cx = self.context(endpoint);
        match cx.endpoint.pairing {
            // A listener may close as soon as it has handed the request on.
            Pairing::Pending { step: Connect::Request, is_sent: true, .. }
                if cause == PeerFault::Closed.into() => {}
            Pairing::Pending { peer, .. } if cx.pools.book.stands_for(peer, lost) => {
                self.fail_pairing(endpoint, cause, PrivateData::default())
            }
            Pairing::Paired(peer) if cx.pools.book.stands_for(peer, lost) => {
                cx.endpoint.pairing = Pairing::Ended(cause);
                if cx.endpoint.options.fail_directed_receives {
                    cx.fail_posted(cause, |_| true);
                }
                cx.announce(|endpoint| Event::Shutdown { endpoint, cause });
            }
            _ => {}
        }
    }

    /// A tick of this length has passed.
    pub(super) fn tick_pairing(&mut self, endpoint: EndpointId, tick: Duration) {
        let state = &mut self.endpoints[endpoint];
        // Failing later receives here keeps that off the posting path.
        if let Pairing::Ended(cause) = state.pairing
            && state.options.fail_directed_receives
        {
            self.pools.agenda.wants_tick = true;
            self.context(endpoint).fail_posted(cause, |_| true);
            return;
        }
        let Pairing::Pending { peer, ticks_waited, .. } = &mut state.pairing else { return };
        let (peer, is_late) = (*peer, tick * *ticks_waited >= state.options.connect_timeout);
        *ticks_waited = ticks_waited.saturating_add(1);
        self.pools.agenda.wants_tick = true;
        if is_late {
            self.fail_pairing(endpoint, Error::TimedOut, PrivateData::default());
        } else if let Some(id) = self.connection_to(endpoint, peer) {
            self.connections[id].liveness.is_awaited = true;
        }
    }
}
