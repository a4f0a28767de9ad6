//! Ends connections in good order: idle ones by consent, and all of an endpoint's when it shuts down.

use cambric_hal::{Error, Instant, PeerFault, View};

use super::Engine;
use crate::features::EVICTION;
use crate::handles::{ConnectionId, ContactId, EndpointId};
use crate::protocol::connection::{Handled, Reject, State};
use crate::protocol::endpoint::{Life, Pairing};
use crate::wire::{Control, Disconnect};

impl Engine {
    pub(super) fn on_disconnect(
        &mut self,
        id: ConnectionId,
        reason: Disconnect,
        payload: View<'_>,
    ) -> Handled {
        let was_caught_up = EVICTION && self.connections[id].was_caught_up(payload);
        // Later messages would take any other connection at once, and could overtake the last ones.
        let is_idle =
            reason == Disconnect::Idle && self.is_idle(id) && (was_caught_up || self.is_sole(id));
        let (connection, mut cx) = self.connection(id);
        match (reason, connection.state()) {
            (Disconnect::Closing, state) => {
                connection.on_peer_closing(&mut cx);
                connection.liveness.has_reported_loss |= was_caught_up;
                if !state.is_closed() {
                    self.give_up(id, PeerFault::Closed.into());
                }
                return Ok(());
            }
            (_, State::Closed { .. }) => return Err(Reject::Drop),
            (Disconnect::Evicted, _) => {
                match was_caught_up {
                    true => self.conclude(id),
                    false => self.give_up(id, PeerFault::Reset.into()),
                }
                return Ok(());
            }
            (Disconnect::Idle, State::Draining { has_consented, .. }) => {
                connection.set_state(State::Draining { has_consented, peer_consents: true })
            }
            (Disconnect::Idle, _) if is_idle => connection.drain(&mut cx, true),
            (Disconnect::Idle, _) => {
                connection.queue_control(&mut cx, Control::Disconnect(Disconnect::Stay))
            }
            (Disconnect::Stay, State::Draining { .. }) => connection.set_state(State::Open),
            (Disconnect::Stay, _) => return Err(Reject::Drop),
        }
        connection.schedule(&mut cx);
        self.admit_successors(id);
        Ok(())
    }

    /// Takes the slot of an idle peer that does not poll. Its device refuses further sends once the
    /// hang-up has come, so that they wait for the next connection.
    pub(super) fn evict(&mut self, id: ConnectionId) {
        let expected = self.connections[id].next_expected();
        self.dismiss(id, true);
        let (connection, mut cx) = self.connection(id);
        let eviction = Control::Disconnect(Disconnect::Evicted);
        // So short a payload needs no scratch memory.
        _ = connection.queue_control_with(&mut cx, eviction, expected[..].into());
    }

    /// Stops taking posts and messages. Connections end as their transfers finish.
    pub(crate) fn begin_draining(&mut self, endpoint: EndpointId, deadline: Instant) {
        self.timers.advance_to(deadline);
        let mut cx = self.context(endpoint);
        cx.pools.agenda.hurry();
        cx.endpoint.life = Life::Draining;
        cx.endpoint.drain.deadline = deadline;
        if matches!(cx.endpoint.pairing, Pairing::Pending { .. }) {
            cx.endpoint.pairing = Pairing::Ended(Error::Cancelled);
        }
        cx.fail_posted(Error::Cancelled, |_| true);
        self.fail_deferred(Error::Cancelled, |op| op.endpoint == endpoint);
        while let Some(arrival) = { self.endpoints[endpoint].matcher.fronts().next() } {
            self.drop_arrival(arrival);
        }
        self.for_each_connection_of(endpoint, |engine, id| {
            let (connection, mut cx) = engine.connection(id);
            connection.schedule(&mut cx);
        });
    }

    /// Ends every connection of an endpoint at once.
    pub(crate) fn cut_connections(&mut self, endpoint: EndpointId, cause: Error) {
        self.endpoints[endpoint].drain.deadline = Instant::NEVER;
        self.for_each_connection_of(endpoint, |engine, id| {
            let (connection, mut cx) = engine.connection(id);
            if connection.posted() > 0 || connection.is_unsettled() {
                cx.endpoint.drain.note_loss(ContactId::NONE, cause);
            }
            connection.fail_transfers(&mut cx, cause, true);
            engine.dismiss(id, false);
        });
    }

    pub(super) fn for_each_connection_of(
        &mut self,
        endpoint: EndpointId,
        mut visit: impl FnMut(&mut Self, ConnectionId),
    ) {
        self.for_each_connection(|engine, id| {
            if engine.connections[id].endpoint == endpoint {
                visit(engine, id);
            }
        });
    }
}
