//! Deadlines, and the slow tick that looks after peers that something waits for.

use core::mem;
use core::time::Duration;

use cambric_hal::{Error, Instant, PeerFault};

use super::Engine;
use crate::address::ContactFlags;
use crate::event::Stall;
use crate::features::{BULK, EVICTION};
use crate::handles::{ConnectionId, ContactId};
use crate::operation::{Contributors, Detail, Quota};
use crate::protocol::connection::{Actions, State};
use crate::wire::HelloKind;

const TICK: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Timers {
    /// No timer is due before this.
    next: Instant,
    next_tick: Instant,
    /// Until then some peer is refused, and only a poll can show that its time is up.
    refuses_until: Instant,
    /// This tick has found a tally with several writers, and so probes all that it may have counted.
    awaits_writers: bool,
}

impl Timers {
    pub(super) fn advance_to(&mut self, time: Instant) {
        self.next = self.next.min(time);
    }

    pub(super) fn refuse_until(&mut self, time: Instant) -> Instant {
        if time != Instant::NEVER {
            self.refuses_until = self.refuses_until.max(time);
        }
        time
    }
}

impl Engine {
    /// Does all that is due and needs no device.
    #[inline]
    pub(crate) fn catch_up(&mut self) {
        if self.pools.now >= self.timers.next {
            self.run_timers();
        }
        if self.can_resume_pieces() {
            self.resume_pieces();
        }
        if self.pools.ops.counters.first_due().is_some() {
            self.start_due();
        }
        if !self.pools.starved.is_empty() {
            self.feed_starved();
        }
    }

    /// Sets when a poll next has more to do than read the devices. `is_left` if some connection
    /// needs another turn.
    #[inline]
    pub(crate) fn plan(&mut self, is_left: bool) {
        let is_busy = is_left
            || self.pools.agenda.wants_pieces
            || self.pools.ops.counters.first_due().is_some();
        self.pools.agenda.due = if is_busy { Instant::ZERO } else { self.timers.next };
    }

    #[inline]
    fn can_resume_pieces(&self) -> bool {
        let pieces = self.pools.ops.usage(Quota::Pieces);
        self.pools.agenda.wants_pieces && pieces.in_use < pieces.limit
    }

    /// Offers credit that has come back to peers that have none, in turn.
    #[cold]
    fn feed_starved(&mut self) {
        while let Some(index) = self.pools.starved.front() {
            let (connection, mut cx) = self.connection(ConnectionId(index));
            connection.grant_messages(&mut cx);
            if connection.is_starved() {
                let pools = cx.pools;
                pools.starved.unlink(&mut *pools.starved_links, index);
                return pools.starved.push_back(&mut *pools.starved_links, index);
            }
        }
    }

    #[cold]
    #[cfg_attr(feature = "fast-paths", inline(never))]
    fn run_timers(&mut self) {
        let now = self.pools.now;
        while let Some((op, _)) = self.pools.ops.first_deadline().filter(|&(_, time)| time <= now) {
            self.pools.ops.clear_deadline(op);
            self.stop(self.pools.ops.handle(op), Error::TimedOut, true);
        }
        self.for_each_endpoint(|engine, endpoint| {
            if engine.endpoints[endpoint].drain.deadline <= now {
                engine.cut_connections(endpoint, Error::TimedOut);
            }
        });
        if self.timers.next_tick <= now {
            self.timers.next_tick = now + TICK;
            if mem::take(&mut self.pools.agenda.wants_tick) {
                self.tick();
            }
        }
        self.timers.next = self.timers.next_tick.min(self.next_deadline());
    }

    fn next_deadline(&self) -> Instant {
        let drains = self.endpoints.iter().map(|(_, state)| state.drain.deadline);
        drains
            .chain(self.pools.ops.first_deadline().map(|(_, time)| time))
            .min()
            .unwrap_or(Instant::NEVER)
    }

    /// When a sleeper must wake, if nothing arrives before.
    pub(crate) fn wake_time(&self) -> Instant {
        if self.pools.ops.counters.first_due().is_some() || self.can_resume_pieces() {
            return Instant::ZERO;
        }
        self.next_deadline().min(if self.pools.agenda.wants_tick {
            self.timers.next_tick
        } else {
            Instant::NEVER
        })
    }

    fn tick(&mut self) {
        self.pools.agenda.wants_tick = self.pools.now < self.timers.refuses_until;
        self.for_each_endpoint(|engine, endpoint| {
            if engine.endpoints[endpoint].kind.has_connections() {
                engine.tick_pairing(endpoint, TICK);
            }
            // Finding the peers that receives wait for here keeps that off the posting path.
            engine.for_each_posted(endpoint, |engine, op| match engine.pools.ops[op].detail {
                _ if engine.pools.ops[op].source != ContactId::NONE => engine.watch_source(op),
                Detail::Tally { contributors: Contributors::One(process), .. }
                    if BULK && engine.pools.book.contacts.handle(process.0).is_some() =>
                {
                    engine.suspect(process)
                }
                Detail::Tally { contributors: Contributors::Many, .. } if BULK => {
                    engine.timers.awaits_writers = true
                }
                _ => {}
            });
        });
        self.for_each_connection(|engine, id| {
            engine.connections[id].skip_ids_in_use(&engine.pools.transfers);
            engine.tick_credit(id);
            engine.tick_migration(id);
            engine.tick_liveness(id);
        });
        self.occupancy.lacks_slots = false;
        self.pools.ops.counters.is_stalled = false;
        self.timers.awaits_writers = false;
    }

    /// Takes back what is idle, and reports a peer that has been out of credit either way for two ticks.
    fn tick_credit(&mut self, id: ConnectionId) {
        if EVICTION && self.connections[id].liveness.awaits_predecessor() {
            self.grant_first_credit(id, true);
        }
        let lacks_slots = EVICTION && self.occupancy.lacks_slots;
        let (connection, mut cx) = self.connection(id);
        let activity = connection.activity();
        if mem::replace(&mut connection.liveness.at_tick, activity) == activity {
            // By then a peer that polls, and cannot get through, has given up its messages anyway.
            let is_late = |timeout| TICK * connection.liveness.unanswered >= timeout;
            let timeout = cx.endpoint.options.policy.silence_timeout;
            if lacks_slots && connection.awaits_consent() && timeout.is_some_and(is_late) {
                return self.evict(id);
            }
            connection.recall_credit(&mut cx);
        } else {
            cx.pools.agenda.wants_tick |= cx.pools.budgets.is_crowded();
        }
        if connection.is_starved() {
            connection.grant_messages(&mut cx);
        }
        let stall = match (connection.is_starved(), connection.lacks_credit()) {
            (true, _) => Stall::UnexpectedFull,
            (_, true) => Stall::NoCredit,
            _ => return connection.liveness.stalled = 0,
        };
        if connection.liveness.stalled == 0 {
            connection.liveness.stalled = 1;
            cx.pools.agenda.wants_tick = true;
        } else {
            connection.report_stall(&mut cx, stall);
        }
    }

    fn tick_liveness(&mut self, id: ConnectionId) {
        let lacks_slots = self.occupancy.lacks_slots;
        let awaits_writers = BULK && self.timers.awaits_writers;
        let (connection, mut cx) = self.connection(id);
        if connection.is_unsettled() {
            cx.pools.agenda.wants_tick = true;
            connection.request(&mut cx, Actions::SETTLE);
        }
        let (may_be_forgotten, sent) = (connection.may_be_forgotten(), connection.messages_sent());
        let is_watched = connection.contact.some().is_some_and(|it| {
            cx.pools.book.is_watched(it)
                || (awaits_writers && cx.pools.book[it].has(ContactFlags::TALLIED))
        });
        let is_awaited = mem::take(&mut connection.liveness.is_awaited)
            || is_watched
            || connection.liveness.is_superseded
            || connection.has_transfers()
            || connection.has_gap()
            || !connection.is_open();
        let ticks = connection.liveness.unanswered;
        if !(is_awaited || (may_be_forgotten && (ticks > 0 || connection.liveness.pinged != sent)))
        {
            return;
        }
        connection.liveness.unanswered = ticks.saturating_add(1);
        cx.pools.agenda.wants_tick = true;
        connection.request(&mut cx, Actions::PROBE);
        let waited = Instant::from_nanos(TICK.as_nanos() as u64 * u64::from(ticks));
        let is_late = waited > Instant::ZERO + cx.endpoint.options.connect_timeout;
        match connection.state() {
            State::Connecting if is_late && !connection.is_wanted() => self.dismiss(id, false),
            // Without connections a full peer cannot say so, and may be waiting for this very slot.
            State::Connecting if is_late && may_be_forgotten && lacks_slots => {
                self.give_up(id, PeerFault::Full.into())
            }
            // Nor can one that is closing, which may be waiting for us as we are for it.
            State::Connecting
                if is_late && may_be_forgotten && cx.endpoint.drain.has_turned_away =>
            {
                self.give_up(id, PeerFault::Unreachable.into())
            }
            // A peer that is busy computing finds only a few of these waiting.
            _ if !may_be_forgotten || !(ticks <= 2 || ticks.is_multiple_of(8)) => {}
            State::Connecting if ticks > 0 => self.offer(id),
            state if state.is_established() => {
                connection.liveness.pinged = sent;
                let ping = connection.handshake.hello(HelloKind::Ping);
                self.send_hello(id, ping);
            }
            _ => {}
        }
    }
}
