//! The table of connections: finding, making, dialling and freeing them.

use core::iter;
use core::time::Duration;

use cambric_hal::{Address, Error, PeerFault, Route};

use super::Engine;
use crate::address::{Contact, ContactFlags};
use crate::features::{EVICTION, HOSTED};
use crate::handles::{ConnectionId, ContactId, EndpointId, Peer};
use crate::hint::rarely;
use crate::matching::Origin;
use crate::protocol::connection::{Actions, Connection, Dial, Predecessor, State};
use crate::protocol::endpoint::Life;
use crate::protocol::handshake::{Handshake, Reply};
use crate::stats::Usage;
use crate::storage::Slab;
use crate::wire::HelloKind;

#[derive(Default)]
pub(super) struct Occupancy {
    count: u32,
    /// Whether a peer or a post has found no free slot since the last tick.
    pub(super) lacks_slots: bool,
    /// Where the search for an idle connection goes on.
    hand: u32,
}

/// The first connection of an endpoint in the chain that starts at `id`.
#[inline]
pub(super) fn first_of(
    connections: &Slab<Connection>,
    mut id: ConnectionId,
    endpoint: EndpointId,
) -> Option<ConnectionId> {
    loop {
        let Some(connection) = connections.at(id.0) else { return rarely(None) };
        if connection.endpoint == endpoint {
            return Some(id);
        }
        id = rarely(connection.sibling);
    }
}

/// The connection that something came by, unless that has ended.
#[inline]
pub(super) fn living(
    connections: &mut Slab<Connection>,
    origin: Origin,
) -> Option<&mut Connection> {
    connections.at_mut(origin.connection.0).filter(|it| it.handshake.token() == origin.token)
}

impl Engine {
    /// The connection by which `endpoint` sends to a process.
    pub(super) fn find(&self, endpoint: EndpointId, process: ContactId) -> Option<ConnectionId> {
        first_of(&self.connections, self.pools.book[process].connection, endpoint)
    }

    pub(super) fn chain(&self, contact: ContactId) -> impl Iterator<Item = ConnectionId> + use<'_> {
        let first = contact.some().and_then(|it| self.pools.book[it].connection.some());
        iter::successors(first, |&id| self.connections[id].sibling.some())
    }

    /// Another connection between the same two, for which `wanted` holds.
    pub(super) fn find_sibling(
        &self,
        id: ConnectionId,
        wanted: impl Fn(&Connection) -> bool,
    ) -> Option<ConnectionId> {
        self.find_beside(id, self.connections[id].contact, wanted)
    }

    /// Whether it is the only connection between the two.
    pub(super) fn is_sole(&self, id: ConnectionId) -> bool {
        self.find_sibling(id, |_| true).is_none()
    }

    /// Another connection of the same endpoint, to `contact`, for which `wanted` holds.
    pub(super) fn find_beside(
        &self,
        id: ConnectionId,
        contact: ContactId,
        wanted: impl Fn(&Connection) -> bool,
    ) -> Option<ConnectionId> {
        let endpoint = self.connections[id].endpoint;
        let fits =
            |other: &Connection| other.id != id && other.endpoint == endpoint && wanted(other);
        self.chain(contact).find(|&other| fits(&self.connections[other]))
    }

    /// The process that a handle stands for, if the endpoint may use that handle.
    #[inline]
    pub(super) fn process_of(&self, endpoint: EndpointId, peer: Peer) -> Result<ContactId, Error> {
        let (book, vector) = (&self.pools.book, self.endpoints[endpoint].vector);
        book.member(vector, peer).map(|it| it.process).ok_or_else(|| book.refusal(peer))
    }

    /// The connection by which `endpoint` sends to `peer`, if it has one.
    pub(super) fn connection_to(&self, endpoint: EndpointId, peer: Peer) -> Option<ConnectionId> {
        self.find(endpoint, self.process_of(endpoint, peer).ok()?)
    }

    /// The connection by which `endpoint` sends to `peer`, dialling one if there is none.
    pub(crate) fn connect(
        &mut self,
        endpoint: EndpointId,
        peer: Peer,
    ) -> Result<ConnectionId, Error> {
        let process = self.process_of(endpoint, peer)?;
        if let Some(id) = self.find(endpoint, process) {
            return Ok(id);
        }
        let contact = &mut self.pools.book[process];
        // A name can be dialled for its next process, however final the last one's fate.
        let is_final = contact.down_until == Contact::FOR_EVER;
        let clock = self.clock.filter(|_| HOSTED && contact.fault.is_some());
        let now = clock.map_or(self.pools.now, |read| read());
        let is_refused = now < contact.down_until && !(is_final && process != peer.id());
        if let Some(fault) = contact.fault.filter(|_| is_refused) {
            contact.flags.insert(ContactFlags::TOLD);
            return Err(fault.into());
        }
        let id = self.may_dial().then(|| self.add_connection(endpoint)).flatten();
        let id = id.ok_or(Error::Busy("room for peers"))?;
        self.bind(id, process);
        self.aim(id, peer);
        self.dial(id);
        Ok(id)
    }

    /// Where there are more peers than slots, the last is kept from a dial while dials have all the
    /// others. Peers that dial each other could otherwise answer none.
    fn may_dial(&self) -> bool {
        let slots = self.pools.limits.peers;
        let is_last = EVICTION && slots > 1 && self.occupancy.count + 1 == slots;
        !(is_last
            && self.pools.book.contacts.high_water() > slots
            && self.connections.iter().all(|(_, it)| it.dial.is_some() && it.state().is_opening()))
    }

    /// Refuses the first post after a loss, unless the process is gone and so can see no gap.
    pub(super) fn check_no_loss(
        &mut self,
        endpoint: EndpointId,
        process: ContactId,
    ) -> Result<(), Error> {
        let contact = &mut self.pools.book[process];
        if contact.has(ContactFlags::GONE) || !contact.untold.take(self.endpoints[endpoint].seat) {
            return Ok(());
        }
        contact.flags.insert(ContactFlags::TOLD);
        self.endpoints[endpoint].drain.forget_loss(process);
        Err(PeerFault::Lost.into())
    }

    /// Makes a connection for a peer that has come to us from `address`.
    pub(super) fn admit(&mut self, endpoint: EndpointId, address: Address) -> Option<ConnectionId> {
        let state = &mut self.endpoints[endpoint];
        if !state.is_open() {
            state.drain.has_turned_away |= state.life == Life::Draining;
            return None;
        }
        let id = self.add_connection(endpoint)?;
        let (connection, mut cx) = self.connection(id);
        connection.path.address = address;
        connection.request(&mut cx, Actions::ROUTE);
        Some(id)
    }

    pub(super) fn add_connection(&mut self, endpoint: EndpointId) -> Option<ConnectionId> {
        let pools = &mut self.pools;
        let index = self.connections.make_room().filter(|&index| {
            pools
                .schedule_links
                .reach(index as usize)
                .and(pools.starved_links.reach(index as usize))
                .is_some()
        });
        let Some(id) = index.map(ConnectionId) else {
            self.occupancy.lacks_slots = true;
            self.drain_idle_connections();
            return None;
        };
        *self.connections.acquire()?.1 = Connection::new(id, endpoint);
        self.occupancy.count += 1;
        self.endpoints[endpoint].connections += 1;
        self.restart(id);
        Some(id)
    }

    /// Frees a connection that has closed, and whose slot has.
    pub(super) fn remove_connection(&mut self, id: ConnectionId) {
        let (connection, mut cx) = self.connection(id);
        connection.drop_control(&mut cx);
        connection.unschedule(&mut cx);
        connection.endpoint = EndpointId::NONE;
        cx.endpoint.connections -= 1;
        self.occupancy.count -= 1;
        self.pools.ops.counters.is_stalled = false;
        self.connections.release(id.0);
    }

    pub(crate) fn connection_usage(&self) -> Usage {
        Usage::new(self.occupancy.count, self.connections.high_water(), self.pools.limits.peers)
    }

    /// Gives a connection fresh tokens and counts.
    pub(super) fn restart(&mut self, id: ConnectionId) {
        self.restart_with(id, None);
    }

    /// As [`restart`](Self::restart), with a token that the peer has seen already.
    pub(super) fn restart_with(&mut self, id: ConnectionId, token: Option<u32>) {
        let mut handshake = Handshake::new(self.draw());
        token.inspect(|&token| handshake.set_token(token));
        let (connection, mut cx) = self.connection(id);
        connection.restart(&mut cx, handshake);
    }

    /// Has a connection dial the address that `peer` was inserted with, or else its process's.
    pub(super) fn aim(&mut self, id: ConnectionId, peer: Peer) {
        let contact = self.pools.book.get(peer).map_or(self.connections[id].contact, |_| peer.id());
        self.pools.book.hold(contact);
        self.forget_dial(id);
        self.connections[id].dial =
            Some(Dial { contact, waited: Duration::ZERO, is_upgraded: false });
    }

    /// Opens the slot afresh to the address that the connection is [aimed](Self::aim) at.
    pub(super) fn dial(&mut self, id: ConnectionId) {
        let connection = &mut self.connections[id];
        let Some(dial) = &mut connection.dial else { return self.dismiss(id, false) };
        dial.is_upgraded = false;
        let contact = &self.pools.book[dial.contact];
        let address = contact.address;
        // A device without connections has one slot for a place, which a dead process may hold.
        let resident = self.pools.book.resident(contact.vector, address.identity());
        if let Some(resident) = resident.filter(|&it| it != connection.contact) {
            self.suspect(resident);
        }
        self.dial_address(id, address);
    }

    pub(super) fn dial_address(&mut self, id: ConnectionId, address: Address) {
        self.restart(id);
        let (connection, mut cx) = self.connection(id);
        connection.path.address = address;
        connection.request(&mut cx, Actions::CLOSE | Actions::OPEN | Actions::ROUTE);
        self.offer(id);
    }

    /// Offers a connection's token.
    pub(super) fn offer(&mut self, id: ConnectionId) {
        let (connection, mut cx) = self.connection(id);
        let may_upgrade = connection.may_upgrade()
            && connection.missing_paths(&cx.endpoint.address).next().is_some();
        let reply =
            Reply { is_final: !may_upgrade, ..connection.handshake.hello(HelloKind::Offer) };
        connection.queue_trigger(&mut cx);
        self.send_hello(id, reply);
    }

    pub(super) fn send_hello(&mut self, id: ConnectionId, reply: Reply) {
        let is_sole = self.is_sole(id);
        let (connection, mut cx) = self.connection(id);
        connection.queue_hello(&mut cx, Reply { is_sole, ..reply });
    }

    /// Has a process's connections probed, since another seems to have taken its place.
    pub(super) fn suspect(&mut self, process: ContactId) {
        let mut next = self.pools.book[process].connection.some();
        while let Some(id) = next {
            let (connection, mut cx) = self.connection(id);
            connection.liveness.is_awaited = true;
            connection.request(&mut cx, Actions::PROBE);
            cx.pools.agenda.wants_tick = true;
            next = connection.sibling.some();
        }
    }

    /// Joins a connection to its contact, behind any others. Sends take the first.
    pub(super) fn bind(&mut self, id: ConnectionId, contact: ContactId) {
        self.pools.book.hold(contact);
        self.unbind(id);
        match self.chain(contact).last() {
            Some(last) => self.connections[last].sibling = id,
            None => self.pools.book[contact].connection = id,
        }
        self.connections[id].contact = contact;
        self.connections[id].sender = self.pools.book.sender(contact);
    }

    fn unbind(&mut self, id: ConnectionId) {
        let Some(contact) = self.connections[id].contact.some() else { return };
        let before = self.chain(contact).find(|&other| self.connections[other].sibling == id);
        let connection = &mut self.connections[id];
        let next = core::mem::take(&mut connection.sibling);
        connection.contact = ContactId::NONE;
        match before {
            Some(before) => self.connections[before].sibling = next,
            None => self.pools.book[contact].connection = next,
        }
        self.pools.book.let_go(contact);
    }

    /// Takes a connection from its contact, and forgets that it was dialled.
    pub(super) fn disband(&mut self, id: ConnectionId) {
        self.unbind(id);
        self.forget_dial(id);
    }

    pub(super) fn forget_dial(&mut self, id: ConnectionId) {
        if let Some(dial) = self.connections[id].dial.take() {
            self.pools.book.let_go(dial.contact);
        }
    }

    /// Ends a connection that has no transfers. If it `lingers`, what was sent still arrives.
    pub(super) fn dismiss(&mut self, id: ConnectionId, lingers: bool) {
        let (connection, mut cx) = self.connection(id);
        connection.close(&mut cx, lingers);
        self.admit_successors(id);
        self.disband(id);
    }

    /// Another connection with the same peer that is ending, but may have messages left to hand over.
    fn predecessor(&self, id: ConnectionId) -> Option<ConnectionId> {
        self.find_sibling(id, |other| {
            other.liveness.is_superseded
                || matches!(other.state(), State::Draining { peer_consents: false, .. })
        })
    }

    /// Lets a new connection's peer send, unless its messages could overtake a predecessor's. Then
    /// it must wait until that ends, or brings nothing for a whole tick.
    pub(super) fn grant_first_credit(&mut self, id: ConnectionId, is_tick: bool) {
        let activity = EVICTION
            .then(|| self.predecessor(id))
            .flatten()
            .map(|it| self.connections[it].activity());
        let (connection, mut cx) = self.connection(id);
        let liveness = &mut connection.liveness;
        liveness.predecessor = match (activity, liveness.predecessor) {
            (None, _) => Predecessor::None,
            (Some(_), Predecessor::None) => Predecessor::Unwatched,
            (Some(_), known) if !is_tick => known,
            (Some(now), Predecessor::Watched(before)) if now == before => Predecessor::None,
            (Some(now), _) => Predecessor::Watched(now),
        };
        cx.pools.agenda.wants_tick |= liveness.awaits_predecessor();
        connection.grant_first_credit(&mut cx);
    }

    /// A connection has handed over all that it will.
    pub(super) fn admit_successors(&mut self, id: ConnectionId) {
        let waits = |other: &Connection| other.liveness.awaits_predecessor();
        if EVICTION && let Some(successor) = self.find_sibling(id, waits) {
            self.grant_first_credit(successor, false);
        }
    }

    /// Moves the backlog of a connection that has started nothing to another.
    pub(super) fn hand_over(&mut self, from: ConnectionId, to: ConnectionId) {
        while let (connection, mut cx) = self.connection(from)
            && let Some(transfer) = connection.give_up_transfer(&mut cx)
        {
            let (heir, mut cx) = self.connection(to);
            heir.enqueue(&mut cx, transfer);
            heir.schedule(&mut cx);
        }
    }

    /// Tells a process's connections by which handle the user now knows it.
    pub(super) fn refresh_sender(&mut self, process: ContactId) {
        let (sender, mut next) =
            (self.pools.book.sender(process), self.pools.book[process].connection);
        while let Some(connection) = self.connections.at_mut(next.0) {
            connection.sender = sender;
            next = connection.sibling;
        }
    }

    /// Asks some idle peers for their slots back, sparing those that were active since last time.
    fn drain_idle_connections(&mut self) {
        let count = self.connections.high_water();
        let is_leaving = |it: &Connection| {
            !(it.state().is_opening() || it.is_open()) && it.liveness.unanswered < 2
        };
        let leaving = self.connections.iter().filter(|(_, it)| is_leaving(it)).count();
        let mut wanted = count.div_ceil(8).saturating_sub(leaving as u32);
        for _ in 0..2 * count {
            self.occupancy.hand = (self.occupancy.hand + 1) % count;
            let id = ConnectionId(self.occupancy.hand);
            if wanted == 0 {
                break;
            } else if self.connections.handle(id.0).is_none() {
                continue;
            }
            let activity = self.connections[id].activity();
            if core::mem::replace(&mut self.connections[id].liveness.at_search, activity)
                == activity
                && self.is_idle(id)
            {
                let (connection, mut cx) = self.connection(id);
                connection.drain(&mut cx, false);
                wanted -= 1;
            }
        }
    }

    pub(super) fn is_idle(&self, id: ConnectionId) -> bool {
        let connection = &self.connections[id];
        connection.is_quiet()
            && !self.serves_pairing(id)
            && (connection.is_moving() || !self.pools.book.is_watched(connection.contact))
            // Sends would go back to the connection that it replaced.
            && self.find_sibling(id, |other| other.liveness.is_superseded).is_none()
    }

    /// The route to a peer, once requests can go to it.
    pub(crate) fn route_of(&self, id: ConnectionId) -> Option<Route> {
        let connection = self.connections.at(id.0)?;
        connection.is_ready().then_some(connection.path.route)
    }
}
