//! Gives scheduled connections their turns with the device.

use cambric_hal::{Device, Error, Full, Instant, PeerFault, PeerSlot};

use super::Engine;
use crate::features::{LOANS, NEED_RDMA};
use crate::handles::{ConnectionId, EndpointId, TransferId};
use crate::protocol::connection::{Actions, State, Turn};
use crate::protocol::endpoint::Life;

impl Engine {
    /// Gives every scheduled connection of an endpoint its turn, and says when the next is needed.
    #[inline(never)]
    pub(crate) fn transmit(&mut self, link: &mut impl Device, endpoint: EndpointId) -> Instant {
        let (mut due, mut next) = (Instant::NEVER, self.endpoints[endpoint].scheduled.front());
        self.pools.agenda.has_scheduled = false;
        while let Some(index) = next {
            next = self.pools.schedule_links[index as usize].next();
            due = due.min(self.take_turn(link, ConnectionId(index)));
        }
        while LOANS
            && let Some(transfer) = self.endpoints[endpoint].releasing.front().map(TransferId)
        {
            let connection =
                self.connections.at(self.pools.transfers[transfer].origin.connection.0);
            let slot = connection
                .filter(|it| it.endpoint == endpoint && it.slot.is_open)
                .map(|it| it.peer_slot());
            self.context(endpoint).end_loan(link, transfer, slot);
        }
        link.flush();
        if self.pools.agenda.has_scheduled { Instant::ZERO } else { due }
    }

    /// A connection's turn. It stays scheduled if it needs another without anything arriving.
    pub(super) fn take_turn(&mut self, link: &mut impl Device, id: ConnectionId) -> Instant {
        let connection = &self.connections[id];
        if !(connection.is_open() && connection.slot.actions.is_empty())
            && let Some(due) = self.tend_slot(link, id)
        {
            return due;
        }
        let (connection, mut cx) = self.connection(id);
        let turn = connection.transmit(&mut cx, link);
        let may_leave = cx.endpoint.life == Life::Draining
            && !connection.state().is_closed()
            && !connection.has_transfers();
        match turn {
            Ok(Turn::Concluded) => self.conclude(id),
            _ if may_leave => {
                connection.take_leave(&mut cx);
                self.disband(id);
            }
            Ok(Turn::More) => {}
            Ok(Turn::Done) => {
                connection.unschedule(&mut cx);
                return Instant::NEVER;
            }
            Err(Full) => {
                connection.schedule(&mut cx);
                return Instant::NEVER;
            }
        }
        let (connection, mut cx) = self.connection(id);
        connection.schedule(&mut cx);
        Instant::ZERO
    }

    /// Opens, closes and probes the slot. If the connection cannot send now, says when it may.
    #[cold]
    fn tend_slot(&mut self, link: &mut impl Device, id: ConnectionId) -> Option<Instant> {
        let connection = &mut self.connections[id];
        match (connection.slot.doom.take(), connection.state()) {
            (Some(cause), _) => self.fail(id, cause),
            (None, State::Backoff { until }) if until <= self.pools.now => self.redial(id),
            _ => {}
        }
        let (connection, slot) = (&mut self.connections[id], PeerSlot(id.0));
        let (state, actions) = (connection.state(), core::mem::take(&mut connection.slot.actions));
        let is_reachable = connection.slot.is_open || actions.contains(Actions::OPEN);
        let is_over = matches!(state, State::Closed { lingers, .. } if !(lingers && is_reachable));
        if (is_over || actions.contains(Actions::CLOSE))
            && core::mem::take(&mut connection.slot.is_open)
        {
            link.close(slot);
        }
        if is_over {
            self.remove_connection(id);
            return Some(Instant::NEVER);
        } else if let State::Backoff { until } = state {
            return Some(until);
        }
        let Err(cause) = self.ready_slot(link, id, actions) else { return None };
        self.fail(id, cause);
        Some(Instant::ZERO)
    }

    fn ready_slot(
        &mut self,
        link: &mut impl Device,
        id: ConnectionId,
        actions: Actions,
    ) -> Result<(), Error> {
        let (connection, slot) = (&mut self.connections[id], PeerSlot(id.0));
        if actions.contains(Actions::OPEN) {
            link.open(slot, &connection.path.address)?;
            connection.slot.is_open = true;
        }
        if !connection.slot.is_open {
            return Err(PeerFault::Unreachable.into());
        }
        if actions.contains(Actions::ROUTE) || connection.state() == State::Connecting {
            connection.path.set_route(link.route(slot), &connection.remote);
            // Only that feature puts packets back in order.
            if !connection.path.is_stream {
                NEED_RDMA?;
            }
        }
        // This comes first, since a probe that is under way may keep the device from saying so.
        if actions.contains(Actions::SETTLE) {
            _ = connection.settle(link);
        }
        if actions.contains(Actions::PROBE) {
            link.probe(slot);
        }
        Ok(())
    }
}
