//! Moves a peer off a provisional route, such as UDP where RDMA did not answer in time.
//!
//! A second connection, the scout, tries the better route while the first goes on carrying all
//! traffic. If it opens, both end by consent, so that nothing is reordered, and the next dial takes
//! the better route.

use cambric_hal::Capabilities;

use super::Engine;
use crate::features::MULTIPATH;
use crate::handles::ConnectionId;
use crate::protocol::connection::{Connection, Migration};

/// The ticks between scouts double from the first pause to the longest.
const FIRST_PAUSE: u16 = 2;
const LONGEST_PAUSE: u16 = 256;

impl Engine {
    /// A connection is agreed. If it is a scout's, at either end, the one before it may move.
    pub(super) fn note_rival(&mut self, id: ConnectionId) {
        if !MULTIPATH {
            return;
        }
        let name = self.connections[id].path.route.name;
        let is_other = |other: &Connection| other.is_open() && other.path.route.name != name;
        let Some(first) = self.find_sibling(id, is_other) else { return };
        self.connections[first].liveness.migration = Migration::Ready;
        self.connections[id].liveness.migration = Migration::Scout;
        self.pools.agenda.wants_tick = true;
    }

    pub(super) fn tick_migration(&mut self, id: ConnectionId) {
        let connection = &self.connections[id];
        if !(MULTIPATH && connection.is_open()) {
            return;
        }
        let is_provisional =
            |it: &Connection| it.path.route.capabilities.contains(Capabilities::PROVISIONAL);
        let is_alone = self.is_sole(id);
        let (left, pause) = match connection.liveness.migration {
            Migration::Scout if self.find_sibling(id, is_provisional).is_some() => {
                return self.leave(id, true);
            }
            _ if !is_provisional(connection) => return,
            Migration::Ready => return self.leave(id, is_alone),
            Migration::Due { left, pause } if left > 0 || !is_alone => {
                (left.saturating_sub(1), pause)
            }
            Migration::Due { pause, .. } => {
                self.send_scout(id);
                (pause, LONGEST_PAUSE.min(2 * pause))
            }
            Migration::Untried | Migration::Scout => (0, FIRST_PAUSE),
        };
        self.connections[id].liveness.migration = Migration::Due { left, pause };
        // Once the pauses are long, only traffic brings a tick.
        self.pools.agenda.wants_tick |= pause < LONGEST_PAUSE;
    }

    fn send_scout(&mut self, id: ConnectionId) {
        let Connection { endpoint, contact, sender, .. } = self.connections[id];
        let address = self.connections[id].path.address;
        let has_room = !self.connections.is_full() && self.endpoints[endpoint].is_open();
        if let Some(scout) = has_room.then(|| self.add_connection(endpoint)).flatten() {
            self.bind(scout, contact);
            self.aim(scout, sender);
            self.dial_address(scout, address);
        }
    }

    /// Starts to end a connection by consent, if it `may` and is quiet, or else looks again later.
    fn leave(&mut self, id: ConnectionId, may: bool) {
        let (connection, mut cx) = self.connection(id);
        cx.pools.agenda.wants_tick = true;
        if may && connection.is_quiet() {
            connection.drain(&mut cx, false);
        }
    }
}
