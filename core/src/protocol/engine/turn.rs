//! Gives scheduled connections their turns with the device.

use cambric_hal::{Device, Error, Full, PeerFault, PeerSlot, Wait};

use super::Engine;
use crate::features::{LOANS, NEED_RDMA};
use crate::handles::{ConnectionId, EndpointId, TransferId};
use crate::protocol::connection::{Actions, State, Turn};
use crate::protocol::endpoint::Life;

impl Engine {
    /// Gives every scheduled connection of an endpoint its turn, and says when the next is needed.
    #[inline(never)]
    pub(crate) fn transmit(&mut self, link: &mut impl Device, endpoint: EndpointId) -> Wait {
        let (mut wait, mut next) = (Wait::FOREVER, self.endpoints[endpoint].scheduled.front());
        self.pools.agenda.has_scheduled = false;
        while let Some(index) = next {
            next = self.pools.schedule_links[index as usize].next();
            wait = wait.min(self.take_turn(link, ConnectionId(index)));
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
        if self.pools.agenda.has_scheduled { Wait::Ready } else { wait }
    }

    /// A connection's turn. It stays scheduled if it needs another without anything arriving.
    pub(super) fn take_turn(&mut self, link: &mut impl Device, id: ConnectionId) -> Wait {
        let connection = &self.connections[id];
        if !(connection.is_open() && connection.slot.actions.is_empty())
            && let Some(wait) = self.tend_slot(link, id)
        {
            return wait;
        }
        let (connection, mut cx) = self.connection(id);
        let mut turn = connection.transmit(&mut cx, link);
        if turn == Ok(Turn::Concluded) {
            self.conclude(id);
        } else if cx.endpoint.life == Life::Draining
            && !connection.state().is_closed()
            && !connection.has_transfers()
        {
            connection.take_leave(&mut cx);
            self.disband(id);
            turn = Ok(Turn::More);
        }
        let (connection, mut cx) = self.connection(id);
        if turn == Ok(Turn::Done) {
            connection.unschedule(&mut cx);
        } else {
            connection.schedule(&mut cx);
        }
        if matches!(turn, Ok(Turn::Done) | Err(Full)) { Wait::FOREVER } else { Wait::Ready }
    }

    /// Opens, closes and probes the slot. If the connection cannot send now, says how long for.
    #[cold]
    fn tend_slot(&mut self, link: &mut impl Device, id: ConnectionId) -> Option<Wait> {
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
            return Some(Wait::FOREVER);
        } else if let State::Backoff { until } = state {
            return Some(Wait::Until(until));
        }
        let Err(cause) = self.ready_slot(link, id, actions) else { return None };
        self.fail(id, cause);
        Some(Wait::Ready)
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
        if actions.contains(Actions::PROBE) {
            link.probe(slot);
        }
        if actions.contains(Actions::SETTLE) {
            _ = connection.settle(link);
        }
        Ok(())
    }
}
