//! What happens when a session breaks: who is told, and whether it is dialled again.

use core::time::Duration;

use cambric_hal::{Capabilities, Error, Incarnation, Instant, PeerFault};

use super::session::{Phase, Session, SessionFlags};
use super::{Engine, Life};
use crate::address::ContactFlags;
use crate::events::{Event, Lane, OpFlags, OperationKind, Place};
use crate::handles::Peer;
use crate::matching::Class;
use crate::storage::List;

/// Rests between dials double from the first to the longest.
const FIRST_REST: Duration = Duration::from_millis(1);
const LONGEST_REST: Duration = Duration::from_millis(100);

impl Engine {
    /// Ends a session that cannot go on. If nothing was lost and there is hope, it dials again.
    pub(super) fn fail_session(&mut self, session: u32, cause: Error) {
        let state = &self.sessions[session];
        let has_left =
            matches!(cause, Error::Peer(PeerFault::Closed | PeerFault::Dead | PeerFault::Reset));
        match state.phase {
            Phase::Parting => {}
            Phase::Retiring if has_left && state.has(SessionFlags::FAREWELL_HEARD) => {
                self.conclude(session)
            }
            phase if phase < Phase::Open && self.is_worth_redialling(session, cause) => {
                self.rest(session)
            }
            // From a device that means "dial again", which is now over.
            _ if matches!(cause, Error::Busy(_)) => {
                self.give_up(session, PeerFault::Unreachable.into())
            }
            _ => self.give_up(session, cause),
        }
    }

    pub(super) fn give_up(&mut self, session: u32, cause: Error) {
        self.report_failure(session, cause);
        self.dismiss(session, false);
    }

    fn is_worth_redialling(&self, session: u32, cause: Error) -> bool {
        let state = &self.sessions[session];
        let Ok(contact) = self.book.get(state.peer) else { return false };
        let has_not_started = contact.address.incarnation().is_none()
            && contact.fault.is_none()
            && self.endpoints[state.endpoint].options.await_listener;
        let is_passing = match cause {
            Error::Busy(_)
            | Error::Peer(PeerFault::Full | PeerFault::Reset | PeerFault::Closed) => true,
            Error::Peer(PeerFault::Unreachable | PeerFault::Dead) => has_not_started,
            _ => false,
        };
        let is_wanted = state.has(SessionFlags::DIALLED) || state.has_operations();
        is_passing
            && is_wanted
            && !state.has(SessionFlags::SUPERSEDED)
            && state.rested < self.endpoints[state.endpoint].options.connect_timeout
    }

    fn rest(&mut self, session: u32) {
        self.clear_epoch(session);
        self.begin_epoch(session);
        let state = &mut self.sessions[session];
        let rest = state.rested.clamp(FIRST_REST, LONGEST_REST);
        (state.phase, state.rest_until, state.rested) =
            (Phase::Resting, self.now + rest, state.rested + rest);
        state.flags.remove(SessionFlags::CHORES);
        self.flag(session, SessionFlags::CLOSE_DUE);
    }

    /// Ends a rest. If the peer has come to us meanwhile, that session takes over.
    pub(super) fn redial(&mut self, session: u32) {
        let Some(heir) = self.find_sibling(session, |other| other.phase == Phase::Open) else {
            return self.dial(session);
        };
        for lane in Lane::ALL {
            while let Some(op) = self.sessions[session].lane(lane).front() {
                self.unlink(op);
                self.ops[op].exchange.session = heir;
                self.enter_lane(op, lane);
            }
        }
        self.sessions[heir].outgoing += core::mem::take(&mut self.sessions[session].outgoing);
        self.lift_fence(heir);
        self.schedule(heir);
        self.dismiss(session, false);
        self.on_session_open(heir);
    }

    /// The peer says that it has no session with us.
    pub(super) fn on_forgotten(&mut self, session: u32, incarnation: Option<Incarnation>) {
        let Session { peer, ref epoch, .. } = self.sessions[session];
        let restarted = incarnation != epoch.incarnation;
        self.fail_session(
            session,
            if restarted { PeerFault::Restarted } else { PeerFault::Reset }.into(),
        );
        if let (true, Ok(contact)) = (restarted, self.book.get_mut(peer)) {
            contact.address = contact.address.with_incarnation(incarnation);
        }
    }

    /// The peer has proved that it has begun anew, so the slot serves a new session.
    pub(super) fn replace_epoch(&mut self, session: u32, incarnation: Option<Incarnation>) {
        let Session { peer, phase, ref epoch, .. } = self.sessions[session];
        let restarted = incarnation != epoch.incarnation;
        let by_consent =
            phase == Phase::Retiring && self.sessions[session].has(SessionFlags::FAREWELL_HEARD);
        if phase >= Phase::Open && !by_consent {
            self.report_failure(
                session,
                if restarted { PeerFault::Restarted } else { PeerFault::Reset }.into(),
            );
            let contact = &mut self.book.contacts[peer.0.index()];
            contact.address = contact.address.with_incarnation(incarnation);
        }
        self.clear_epoch(session);
        self.begin_epoch(session);
        self.sessions[session].flags.remove(SessionFlags::DIALLED);
        self.tell_device_of_epoch(session);
    }

    /// A device without connections has no other way to learn that the peer's slot may be new.
    pub(super) fn tell_device_of_epoch(&mut self, session: u32) {
        if self.sessions[session].offers(Capabilities::FOREIGN_PEERS) {
            self.flag(session, SessionFlags::OPEN_DUE);
        }
    }

    /// Fails a session's operations and, if it was the last hope of its peer, all that waits on that.
    fn report_failure(&mut self, session: u32, cause: Error) {
        let state = &self.sessions[session];
        let (endpoint, peer, is_foreign) = (state.endpoint, state.peer, state.is_foreign());
        let mattered = state.phase >= Phase::Open
            || state.has(SessionFlags::DIALLED)
            || state.has_operations();
        self.fail_operations(session, cause, true);
        // Only a session that was dialled or agreed says that the peer is still there.
        let vouches = |other: &Session| other.is_established() || other.has(SessionFlags::DIALLED);
        if !mattered
            || self.find_sibling(session, vouches).is_some()
            || self.endpoints[endpoint].life != Life::Enabled
        {
            return;
        }
        let retry_after = self.endpoints[endpoint].options.retry_after;
        let Ok(contact) = self.book.get_mut(peer) else { return };
        let fault = if let Error::Peer(fault) = cause { fault } else { PeerFault::Unreachable };
        let is_news = contact.fault.replace(fault).is_none();
        contact.flags.remove(ContactFlags::PINNED);
        contact.down_until = match fault {
            PeerFault::Restarted | PeerFault::Reset => Instant::ZERO,
            // It would go on counting from where we have forgotten, so it is lost until it restarts.
            _ if is_foreign => Instant::NEVER,
            _ => {
                self.refuses_until = self.refuses_until.max(self.now + retry_after);
                self.tick_wanted = true;
                self.now + retry_after
            }
        };
        if fault == PeerFault::Restarted && !contact.is_on_efa() {
            contact.address = contact.address.with_incarnation(None);
        }
        self.fail_directed_receives(endpoint, peer, cause);
        if self.endpoints[endpoint].kind.has_connections() {
            self.on_peer_lost(endpoint, peer, cause);
        } else if fault == PeerFault::Restarted {
            self.announce(endpoint, |endpoint| Event::PeerRestarted { endpoint, peer });
        } else if is_news {
            self.announce(endpoint, |endpoint| Event::PeerDown { endpoint, peer, cause });
        }
    }

    /// Fails the operations that the peer knows of and, with `all`, the rest too.
    pub(super) fn fail_operations(&mut self, session: u32, cause: Error, all: bool) {
        for lane in Lane::ALL.into_iter().filter(|&lane| lane != Lane::Fenced) {
            let mut next = self.sessions[session].lane(lane).front();
            while let Some(op) = next {
                next = self.ops[op].link.next();
                if self.ops[op].has(OpFlags::STARTED) {
                    self.finish(op, Err(cause));
                }
            }
        }
        // Each end may lift a fence, which moves others to another lane.
        while all && let Some(op) = self.sessions[session].lanes.iter().find_map(List::front) {
            self.finish(op, Err(cause));
        }
    }

    pub(super) fn fail_directed_receives(&mut self, endpoint: u32, peer: Peer, cause: Error) {
        if self.endpoints[endpoint].options.fail_directed_receives {
            self.fail_receives(endpoint, cause, |source| source == peer);
        }
    }

    pub(super) fn fail_receives(
        &mut self,
        endpoint: u32,
        cause: Error,
        from: impl Fn(Peer) -> bool,
    ) {
        self.for_each_posted(endpoint, |engine, op| {
            if from(engine.ops[op].peer) {
                engine.finish(op, Err(cause));
            }
        });
    }

    /// Calls `visit` for each posted receive, which it may finish.
    pub(super) fn for_each_posted(&mut self, endpoint: u32, mut visit: impl FnMut(&mut Self, u32)) {
        for class in 0..Class::COUNT {
            let mut next = self.endpoints[endpoint].posted[class].list.front();
            while let Some(op) = next {
                debug_assert_eq!(self.ops[op].place, Place::Posted);
                next = self.ops[op].link.next();
                visit(self, op);
            }
        }
    }

    /// Gives back all that belongs to the present epoch. Operations not yet started stay.
    pub(super) fn clear_epoch(&mut self, session: u32) {
        self.fail_operations(session, PeerFault::Reset.into(), false);
        // From here on, what it has stored is nobody's.
        (self.sessions[session].epoch.token, self.sessions[session].phase) = (0, Phase::Parting);
        while let Some(arrival) = self.sessions[session].open_arrivals.front() {
            self.void_arrival(arrival);
        }
        self.drop_notes(session);
        self.take_back_credit(session);
        self.sessions[session].update_shortcuts();
    }

    /// Ends a session that has no operations. With `linger`, what was sent still arrives.
    pub(super) fn dismiss(&mut self, session: u32, linger: bool) {
        self.clear_epoch(session);
        self.unbind_session(session);
        let flags = &mut self.sessions[session].flags;
        *flags &= SessionFlags::SCHEDULED | SessionFlags::SLOT_OPEN | SessionFlags::CHORES;
        if !linger {
            flags.remove(SessionFlags::OPEN_DUE);
        }
        self.flag(session, if linger { SessionFlags::LINGERS } else { SessionFlags::empty() });
    }

    /// Takes a peer out of its address vector, and ends all that concerns it.
    pub(crate) fn remove_peer(&mut self, peer: Peer) -> Result<(), Error> {
        let vector = self.book.get(peer)?.vector;
        let removed = PeerFault::Removed.into();
        while let Some(session) = self.book.get(peer)?.session() {
            self.fail_operations(session, removed, true);
            self.take_leave(session);
        }
        for endpoint in 0..self.endpoints.high_water() {
            if self.endpoints.handle(endpoint).is_some()
                && self.endpoints[endpoint].vector == Some(vector)
            {
                self.fail_receives(endpoint, removed, |source| source == peer);
            }
        }
        self.fail_deferred(removed, |record| {
            record.kind != OperationKind::Count && record.peer == peer
        });
        self.book.remove(peer.0.index());
        Ok(())
    }
}
