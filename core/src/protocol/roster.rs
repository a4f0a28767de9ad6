//! The table of sessions: finding, making, dialling, scheduling and freeing them.

use core::iter;

use cambric_hal::{Address, Error, Route};

use super::session::{Epoch, Phase, Session, SessionFlags};
use super::transmit::Word;
use super::{Engine, Life};
use crate::address::ContactFlags;
use crate::handles::Peer;
use crate::storage::Handle;
use crate::wire::Stamp;

/// Ids between Cambric peers start just short of their wrap, so that every session crosses it.
const FIRST_ID: u32 = u32::MAX - 7;

impl Engine {
    /// The session by which `endpoint` sends to `peer`.
    #[inline]
    pub(super) fn find_session(&self, endpoint: u32, peer: Peer) -> Option<u32> {
        self.sessions_of(peer).find(|&session| self.sessions[session].endpoint == endpoint)
    }

    #[inline]
    pub(super) fn sessions_of(&self, peer: Peer) -> impl Iterator<Item = u32> + use<'_> {
        let first = self.book.contacts.get(peer.0).and_then(|contact| contact.session());
        iter::successors(first, |&session| self.sessions[session].sibling)
    }

    /// Another session between the same two, for which `wanted` holds.
    pub(super) fn find_sibling(
        &self,
        session: u32,
        wanted: impl Fn(&Session) -> bool,
    ) -> Option<u32> {
        let Session { endpoint, peer, .. } = self.sessions[session];
        self.sessions_of(peer).find(|&other| {
            other != session
                && self.sessions[other].endpoint == endpoint
                && wanted(&self.sessions[other])
        })
    }

    /// The session by which `endpoint` sends to `peer`, dialling one if there is none.
    pub(crate) fn session_to(&mut self, endpoint: u32, peer: Peer) -> Result<u32, Error> {
        if let Some(session) = self.find_session(endpoint, peer) {
            return Ok(session);
        }
        self.check_peer(endpoint, peer)?;
        let contact = self.book.get(peer)?;
        if let Some(fault) = contact.fault.filter(|_| self.now < contact.down_until) {
            return Err(fault.into());
        }
        let session = self.add_session(endpoint).ok_or(Error::Busy("room for peers"))?;
        self.bind_session(session, peer);
        self.dial(session);
        Ok(session)
    }

    #[inline]
    pub(super) fn check_peer(&self, endpoint: u32, peer: Peer) -> Result<(), Error> {
        if Some(self.book.get(peer)?.vector) != self.endpoints[endpoint].vector {
            return Err(Error::Invalid("the peer is not in the endpoint's address vector"));
        }
        Ok(())
    }

    /// Makes a session for a peer that has come to us.
    pub(super) fn admit(
        &mut self,
        endpoint: u32,
        address: Address,
        slot: SessionFlags,
    ) -> Option<u32> {
        let state = &mut self.endpoints[endpoint];
        if state.life != Life::Enabled {
            state.has_turned_away |= state.life == Life::Draining;
            return None;
        }
        let session = self.add_session(endpoint)?;
        self.sessions[session].address = address;
        self.flag(session, slot | SessionFlags::ROUTE_DUE);
        Some(session)
    }

    fn add_session(&mut self, endpoint: u32) -> Option<u32> {
        let Ok(handle) = self.sessions.insert(Session { endpoint, ..Session::default() }) else {
            self.lacks_slots = true;
            self.retire_idle_sessions();
            return None;
        };
        self.session_count += 1;
        self.endpoints[endpoint].sessions += 1;
        self.begin_epoch(handle.index());
        Some(handle.index())
    }

    /// Frees a session that has parted and whose slot is closed.
    pub(super) fn remove_session(&mut self, session: u32) {
        self.drop_notes(session);
        self.unschedule(session);
        self.session_count -= 1;
        let state = self.sessions.release(session);
        self.endpoints[state.endpoint].sessions -= 1;
    }

    /// Gives a new or emptied session fresh tokens and counters.
    pub(super) fn begin_epoch(&mut self, session: u32) {
        let tokens = self.draw();
        let (token, candidate) = ((tokens as u32).max(1), ((tokens >> 32) as u32).max(1));
        let state = &mut self.sessions[session];
        state.epoch = Epoch {
            token,
            candidate,
            inbound: Stamp::NONE,
            direct_inbound: Stamp::NONE,
            next_id: [FIRST_ID; 2],
            expected_id: [FIRST_ID; 2],
            confirmed_id: FIRST_ID,
            ..Epoch::default()
        };
        state.phase = Phase::Greeting;
        let lasting = SessionFlags::SCHEDULED
            | SessionFlags::SLOT_OPEN
            | SessionFlags::DIALLED
            | SessionFlags::UPGRADED;
        state.flags &= lasting | SessionFlags::CHORES;
        self.tick_wanted = true;
    }

    /// Opens the slot afresh to the contact's address, and greets.
    pub(super) fn dial(&mut self, session: u32) {
        let contact = &self.book.contacts[self.sessions[session].peer.0.index()];

        let keeps = contact.flags.contains(ContactFlags::PINNED)
            || contact.is_on_efa()
            || contact.address.secret().is_some();
        let address =
            contact.address.with_incarnation(contact.address.incarnation().filter(|_| keeps));
        self.sessions[session].flags.remove(SessionFlags::UPGRADED);
        self.dial_address(session, address);
    }

    pub(super) fn dial_address(&mut self, session: u32, address: Address) {
        let state = &mut self.sessions[session];
        (state.address, state.phase) = (address, Phase::Greeting);
        let reopen = SessionFlags::CLOSE_DUE | SessionFlags::OPEN_DUE | SessionFlags::ROUTE_DUE;
        self.flag(session, SessionFlags::DIALLED | reopen);
        self.note(session, Word::Trigger);
        self.offer_token(session, 0);
    }

    /// Joins a session to its contact, behind any others. Sends take the first.
    pub(super) fn bind_session(&mut self, session: u32, peer: Peer) {
        let last = self.sessions_of(peer).last();
        let contact = &mut self.book.contacts[peer.0.index()];
        match last {
            Some(last) => self.sessions[last].sibling = Some(session),
            None => contact.set_session(Some(session)),
        }
        self.sessions[session].peer = peer;
        self.book.hold(peer);
    }

    pub(super) fn unbind_session(&mut self, session: u32) {
        let Session { peer, sibling, .. } = self.sessions[session];
        let before =
            self.sessions_of(peer).find(|&other| self.sessions[other].sibling == Some(session));
        match (before, self.book.get_mut(peer)) {
            (Some(before), _) => self.sessions[before].sibling = sibling,
            (None, Ok(contact)) => contact.set_session(sibling),
            (None, Err(_)) => return,
        }
        (self.sessions[session].peer, self.sessions[session].sibling) = (Peer(Handle::NONE), None);
        self.book.let_go(peer);
    }

    /// Sets flags that call for a turn with the device.
    pub(super) fn flag(&mut self, session: u32, flags: SessionFlags) {
        self.sessions[session].flags.insert(flags);
        self.schedule(session);
    }

    /// Gives the session a turn with the device after this poll.
    #[inline]
    pub(super) fn schedule(&mut self, session: u32) {
        let state = &mut self.sessions[session];
        if !state.has(SessionFlags::SCHEDULED) {
            state.flags.insert(SessionFlags::SCHEDULED);
            (self.newly_scheduled, self.has_work) = (true, true);
            self.endpoints[state.endpoint].scheduled.push_back(&mut self.sessions, session);
        }
    }

    #[inline]
    pub(super) fn unschedule(&mut self, session: u32) {
        let state = &mut self.sessions[session];
        if state.has(SessionFlags::SCHEDULED) {
            state.flags.remove(SessionFlags::SCHEDULED);
            self.endpoints[state.endpoint].scheduled.unlink(&mut self.sessions, session);
        }
    }

    /// The session after this one on its endpoint's schedule.
    pub(super) fn next_scheduled(&self, session: u32) -> Option<u32> {
        self.sessions[session].link.next()
    }

    /// Calls `visit` for each session, which it may end.
    pub(super) fn for_each_session(&mut self, mut visit: impl FnMut(&mut Self, u32)) {
        for session in 0..self.sessions.high_water() {
            if self.sessions.handle(session).is_some() {
                visit(self, session);
            }
        }
    }

    /// The route to a peer, once requests can go to it.
    pub(crate) fn route_to(&self, endpoint: u32, peer: Peer) -> Option<Route> {
        let state = &self.sessions[self.find_session(endpoint, peer)?];
        state.is_ready().then_some(state.route)
    }
}
