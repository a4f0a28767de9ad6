//! Deadlines, and the slow tick that looks after peers that something waits for.

use core::time::Duration;

use cambric_hal::{Capabilities, Error, Instant, PeerFault};

use super::ordering::MESSAGES;
use super::session::{Phase, SessionFlags};
use super::transmit::Word;
use super::{Engine, Life};
use crate::address::ContactFlags;
use crate::events::{ByDeadline, Event, Lane, Quota, Stall};
use crate::matching::Match;
use crate::storage::Linked;
use crate::wire::Greeting;

pub(super) const TICK: Duration = Duration::from_millis(250);

impl Engine {
    /// Makes the next poll run the timers.
    #[inline]
    pub(super) fn hurry(&mut self) {
        self.next_timer = Instant::ZERO;
    }

    pub(crate) fn want_ticks(&mut self) {
        self.tick_wanted = true;
    }

    pub(super) fn add_deadline(&mut self, op: u32, deadline: Instant) {
        self.ops[op].deadline = deadline;
        let is_soonest =
            self.deadlines.front().is_none_or(|first| deadline < self.ops[first].deadline);
        let mut before = self.deadlines.back().filter(|_| !is_soonest);
        while let Some(later) = before.filter(|&other| self.ops[other].deadline > deadline) {
            before = Linked::<ByDeadline>::link(&mut self.ops[later]).previous();
        }
        self.deadlines.insert_after(&mut self.ops.slab, before, op);
        self.next_timer = self.next_timer.min(deadline);
    }

    #[inline]
    pub(crate) fn run_due_timers(&mut self) {
        if self.now >= self.next_timer {
            self.run_timers();
        }
    }

    #[cold]
    fn run_timers(&mut self) {
        while let Some(op) = self.deadlines.front().filter(|&op| self.ops[op].deadline <= self.now)
        {
            self.abandon(op, Error::TimedOut);
        }
        self.for_each_endpoint(|engine, endpoint| {
            if engine.endpoints[endpoint].drain_deadline <= engine.now {
                engine.cut_sessions(endpoint, Error::TimedOut);
            }
        });
        if self.next_tick <= self.now {
            self.next_tick = self.now + TICK;
            if core::mem::take(&mut self.tick_wanted) {
                self.tick();
            }
        }
        self.resume_pieces();
        self.start_due();
        self.next_timer = self.next_tick.min(self.next_deadline());
    }

    fn next_deadline(&self) -> Instant {
        if !self.due.is_empty() || (self.pieces_wanted && self.ops.has_room(Quota::Pieces)) {
            return Instant::ZERO;
        }
        let drains = self.endpoints.iter().map(|(_, state)| state.drain_deadline);
        drains
            .chain(self.deadlines.front().map(|op| self.ops[op].deadline))
            .min()
            .unwrap_or(Instant::NEVER)
    }

    /// When a sleeper must wake, if nothing arrives before.
    pub(crate) fn wake_time(&self) -> Instant {
        self.next_deadline().min(if self.tick_wanted { self.next_tick } else { Instant::NEVER })
    }

    pub(super) fn for_each_endpoint(&mut self, mut visit: impl FnMut(&mut Self, u32)) {
        for endpoint in 0..self.endpoints.high_water() {
            if self.endpoints.handle(endpoint).is_some() {
                visit(self, endpoint);
            }
        }
    }

    fn tick(&mut self) {
        self.tick_wanted = self.now < self.refuses_until;
        self.for_each_endpoint(|engine, endpoint| {
            if engine.endpoints[endpoint].kind.has_connections() {
                engine.tick_connection(endpoint);
            }
            engine.watch_sources(endpoint);
        });
        self.for_each_session(Self::tick_session);
        self.lacks_slots = false;
    }

    /// Finds the peers that receives are directed at. Doing so here keeps it off the posting path.
    fn watch_sources(&mut self, endpoint: u32) {
        let state = &self.endpoints[endpoint];
        if !state.options.fail_directed_receives || state.life != Life::Enabled {
            return;
        }
        self.for_each_posted(endpoint, |engine, op| {
            let Some(source) = Match::of(&engine.ops[op]).source() else { return };
            engine.tick_wanted = true;
            match engine.session_to(endpoint, source) {
                Ok(session) => engine.sessions[session].flags.insert(SessionFlags::AWAITED),
                Err(Error::Busy(_)) => {}
                Err(error) => engine.finish(op, Err(error)),
            }
        });
    }

    fn tick_session(&mut self, session: u32) {
        self.retry_starved(session);
        self.report_stall(session);
        let state = &mut self.sessions[session];
        let is_watched = self
            .book
            .get(state.peer)
            .is_ok_and(|contact| contact.flags.contains(ContactFlags::WATCHED));
        let is_awaited = is_watched
            || state.has(SessionFlags::AWAITED | SessionFlags::SUPERSEDED)
            || state.has_operations()
            || state.phase != Phase::Open;
        state.flags.remove(SessionFlags::AWAITED);
        // Without connections, nothing tells us that the peer has forgotten the session.
        let may_be_forgotten = state.offers(Capabilities::FOREIGN_PEERS) && !state.is_foreign();
        let has_sent = may_be_forgotten
            && (state.epoch.confirmed_id != state.epoch.next_id[MESSAGES]
                || state.epoch.has_sent_immediate);
        if !(is_awaited || has_sent || (may_be_forgotten && state.epoch.unanswered > 0)) {
            return;
        }
        let ticks = state.epoch.unanswered;
        state.epoch.unanswered = ticks.saturating_add(1);
        let (phase, is_wanted) =
            (state.phase, state.has(SessionFlags::DIALLED) || state.has_operations());
        let patience = self.endpoints[state.endpoint].options.connect_timeout;
        let is_late = Instant::from_nanos(TICK.as_nanos() as u64 * u64::from(ticks))
            > Instant::ZERO + patience;
        let has_turned_away = self.endpoints[state.endpoint].has_turned_away;
        self.tick_wanted = true;
        self.flag(session, SessionFlags::PROBE_DUE);
        match phase {
            Phase::Greeting if !is_wanted && is_late => self.dismiss(session, false),
            // Without connections a full peer cannot say so, and may be waiting for this very slot.
            Phase::Greeting if may_be_forgotten && self.lacks_slots && is_late => {
                self.give_up(session, PeerFault::Full.into())
            }
            // Nor can one that is closing, which may be waiting for us as we are for it.
            Phase::Greeting if may_be_forgotten && has_turned_away && is_late => {
                self.give_up(session, PeerFault::Unreachable.into())
            }
            // A peer that is busy computing finds only a few of these waiting.
            _ if !may_be_forgotten || !(ticks <= 2 || ticks.is_multiple_of(8)) => {}
            Phase::Greeting if ticks > 0 => {
                self.note(session, Word::Trigger);
                self.offer_token(session, 0);
            }
            Phase::Agreed | Phase::Open | Phase::Retiring => {
                let epoch = &mut self.sessions[session].epoch;
                (epoch.confirmed_id, epoch.has_sent_immediate) = (epoch.next_id[MESSAGES], false);
                self.greet(session, Greeting::Ping);
            }
            _ => {}
        }
    }

    /// Reports, once, a peer that has been out of credit either way for two ticks running.
    fn report_stall(&mut self, session: u32) {
        let state = &mut self.sessions[session];
        let is_blocked = state.phase == Phase::Open
            && state.epoch.credits == 0
            && !state.is_foreign()
            && !state.lane(Lane::Messages).is_empty();
        let stall = match (state.has(SessionFlags::STARVED), is_blocked) {
            (true, _) => Stall::UnexpectedFull,
            (_, true) => Stall::NoCredit,
            _ => {
                return state.flags.remove(SessionFlags::STALL_SEEN | SessionFlags::STALL_REPORTED);
            }
        };
        if state.has(SessionFlags::STALL_REPORTED) {
            return;
        }
        self.tick_wanted = true;
        if !state.has(SessionFlags::STALL_SEEN) {
            return state.flags.insert(SessionFlags::STALL_SEEN);
        }
        self.announce_stall(session, stall);
    }

    /// A foreign peer has no credit to run out of: it is held back by its packets being left.
    pub(super) fn report_foreign_stall(&mut self, session: u32) {
        if !self.sessions[session].has(SessionFlags::STALL_REPORTED) {
            self.announce_stall(session, Stall::UnexpectedFull);
        }
    }

    fn announce_stall(&mut self, session: u32, stall: Stall) {
        let state = &mut self.sessions[session];
        state.flags.insert(SessionFlags::STALL_REPORTED);
        let (endpoint, peer) = (state.endpoint, state.peer);
        self.endpoints[endpoint].stats.stalls += 1;
        self.announce(endpoint, |endpoint| Event::Stalled { endpoint, peer, stall });
    }
}
