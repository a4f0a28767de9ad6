//! Ends sessions without losing anything: idle ones by consent, when their slots are needed, and
//! all of an endpoint's when it shuts down.
//!
//! A farewell is sent only once everything before it has arrived, so it is always the last word.

use cambric_hal::{Device, Error, Full, Instant, PeerFault, PeerSlot, View};

use super::ordering::MESSAGES;
use super::session::{Phase, SessionFlags};
use super::transmit::Word;
use super::{EndpointKind, Engine, Life, NO_QUEUE};
use crate::address::ContactFlags;
use crate::events::{Exchange, Lane, OpFlags, Place, Quota, Step};
use crate::handles::Endpoint;
use crate::storage::Handle;
use crate::wire::{Control, Farewell, Protocol, Receipt};

impl Engine {
    /// Asks some idle peers for their slots back, sparing those that were active since last time.
    pub(super) fn retire_idle_sessions(&mut self) {
        let count = self.sessions.high_water();
        let mut wanted = count.div_ceil(8);
        let leaving = self
            .sessions
            .iter()
            .filter(|(_, state)| state.phase > Phase::Open && state.epoch.unanswered < 2);
        wanted = wanted.saturating_sub(leaving.count() as u32);
        for _ in 0..2 * count {
            if wanted == 0 {
                break;
            }
            self.eviction_hand = (self.eviction_hand + 1) % count;
            let session = self.eviction_hand;
            let state = &mut self.sessions[session];
            let epoch = &mut state.epoch;
            let activity = epoch.next_id[MESSAGES]
                .wrapping_add(epoch.expected_id[MESSAGES])
                .wrapping_add(state.next_name);
            if core::mem::replace(&mut epoch.activity, activity) == activity
                && self.is_idle(session)
            {
                self.begin_retiring(session, SessionFlags::empty());
                wanted -= 1;
            }
        }
    }

    fn is_idle(&self, session: u32) -> bool {
        let state = &self.sessions[session];
        let is_needed =
            state.has_operations() || !state.open_arrivals.is_empty() || state.is_foreign();
        let is_kept = self.endpoints[state.endpoint].kind == EndpointKind::Connected
            || self
                .book
                .get(state.peer)
                .is_ok_and(|contact| contact.flags.contains(ContactFlags::WATCHED));
        // Sends would go back to the session that it replaced.
        let has_forerunner =
            self.find_sibling(session, |other| other.has(SessionFlags::SUPERSEDED)).is_some();
        state.phase == Phase::Open && !is_needed && !is_kept && !has_forerunner
    }

    fn begin_retiring(&mut self, session: u32, flags: SessionFlags) {
        let state = &mut self.sessions[session];
        (state.phase, state.epoch.unanswered) = (Phase::Retiring, 0);
        state.update_shortcuts();
        self.flag(session, flags | SessionFlags::FAREWELL_DUE);
        self.tick_wanted = true;
    }

    pub(super) fn on_farewell(&mut self, session: u32, farewell: Farewell) {
        let is_retiring = self.sessions[session].phase == Phase::Retiring;
        match farewell {
            Farewell::Closing => {
                self.sessions[session].flags.remove(SessionFlags::FAREWELL_HEARD);
                self.spare_what_is_handed_over(session);
                self.fail_session(session, PeerFault::Closed.into());
            }
            Farewell::Idle if is_retiring => self.flag(session, SessionFlags::FAREWELL_HEARD),
            Farewell::Idle if self.is_idle(session) => {
                self.begin_retiring(session, SessionFlags::FAREWELL_HEARD)
            }
            Farewell::Idle => self.note(session, Word::Control(Control::Farewell(Farewell::Stay))),
            Farewell::Stay if is_retiring => {
                let state = &mut self.sessions[session];
                state.phase = Phase::Open;
                state.flags.remove(
                    SessionFlags::FAREWELL_DUE
                        | SessionFlags::FAREWELL_SENT
                        | SessionFlags::FAREWELL_HEARD,
                );
                self.flag(session, SessionFlags::ROUTE_DUE);
            }
            Farewell::Stay => self.drop_packet(session),
        }
    }

    /// A peer may close as soon as it has our last bytes, and its farewell may overtake our device's
    /// report of them. That must not fail the operations that wait for nothing but this report.
    fn spare_what_is_handed_over(&mut self, session: u32) {
        let mut next = self.sessions[session].lane(Lane::Waiting).front();
        while let Some(op) = next {
            let record = &mut self.ops[op];
            next = record.link.next();
            let Exchange { holds, sent, step, protocol, receipt, .. } = record.exchange;
            if record.quota != Quota::Sends || sent != record.len || holds == 0 {
                continue;
            } else if step == Step::Transfer || protocol == Protocol::Eager {
                // Only the device knows how a transfer or a zero-copy send ended.
                record.flags.insert(OpFlags::UNDECIDED);
            } else if receipt == Receipt::Never {
                // It would have succeeded already, had the device copied its bytes.
                self.finish(op, Ok(()));
            }
        }
    }

    /// Both sides have consented. Operations posted meanwhile get a new session.
    pub(super) fn conclude(&mut self, session: u32) {
        self.fail_operations(session, PeerFault::Reset.into(), false);
        if self.sessions[session].has_operations() {
            self.clear_epoch(session);
            self.begin_epoch(session);
            self.dial(session);
        } else {
            self.dismiss(session, false);
        }
    }

    /// Ends a session that has no operations, telling the peer once all else has arrived.
    pub(super) fn take_leave(&mut self, session: u32) {
        let state = &mut self.sessions[session];
        let says_so = state.is_established() && !state.is_foreign();
        let (lingers, last_words) = (state.is_established(), core::mem::take(&mut state.notes));
        let hellos = core::mem::take(&mut state.hellos_queued);
        self.dismiss(session, lingers);
        let state = &mut self.sessions[session];
        (state.notes, state.hellos_queued) = (last_words, hellos);
        state.flags.set(SessionFlags::FAREWELL_DUE, says_so);
    }

    /// Takes a retiring or parting session as far as it can go. Its notes have been sent.
    pub(super) fn say_farewell<D: Device>(
        &mut self,
        device: &mut D,
        session: u32,
    ) -> Result<(), Full> {
        let (state, slot) = (&mut self.sessions[session], PeerSlot(session));
        if state.has(SessionFlags::FAREWELL_DUE) {
            if !device.is_settled(slot) {
                return Err(Full);
            }
            let farewell =
                if state.phase == Phase::Parting { Farewell::Closing } else { Farewell::Idle };
            self.send_control(device, session, Control::Farewell(farewell), View::EMPTY)?;
            device.flush();
            self.sessions[session].flags.toggle(SessionFlags::FAREWELL_DUE);
            self.sessions[session].flags.insert(SessionFlags::FAREWELL_SENT);
        }
        let state = &self.sessions[session];
        if state.phase == Phase::Retiring && !state.has(SessionFlags::FAREWELL_HEARD) {
            return Ok(());
        }
        if !device.is_settled(slot) {
            return Err(Full);
        }
        match state.phase {
            Phase::Retiring => self.conclude(session),
            _ => self.sessions[session].flags.remove(SessionFlags::LINGERS),
        }
        Ok(())
    }

    /// Stops taking posts and messages. Sessions end as their operations finish.
    pub(crate) fn begin_draining(&mut self, endpoint: u32, deadline: Instant) {
        let state = &mut self.endpoints[endpoint];
        (state.life, state.takes_posts, state.drain_deadline) = (Life::Draining, false, deadline);
        state.shortcut_key = Endpoint(Handle::NONE);
        self.next_timer = self.next_timer.min(deadline);
        self.abandon_connecting(endpoint);
        self.fail_receives(endpoint, Error::Cancelled, |_| true);
        self.fail_deferred(Error::Cancelled, |record| record.endpoint == endpoint);
        self.drop_arrivals_of(endpoint);
        self.for_each_session(|engine, session| {
            if engine.sessions[session].endpoint == endpoint {
                engine.schedule(session);
            }
        });
    }

    /// Ends every session of an endpoint at once.
    pub(crate) fn cut_sessions(&mut self, endpoint: u32, cause: Error) {
        self.endpoints[endpoint].drain_deadline = Instant::NEVER;
        self.for_each_session(|engine, session| {
            if engine.sessions[session].endpoint == endpoint {
                engine.fail_operations(session, cause, true);
                engine.dismiss(session, false);
            }
        });
    }

    /// Finishes an endpoint whose device has been dropped, and so holds nothing.
    pub(crate) fn remove_endpoint(&mut self, endpoint: u32) {
        self.for_each_session(|engine, session| {
            if engine.sessions[session].endpoint == endpoint {
                engine.remove_session(session);
            }
        });
        self.for_each_op_of(endpoint, Self::release_without_device);
        while let Some(batch) = self.endpoints[endpoint].releasing.front() {
            self.release_without_device(batch);
        }
        for region in 0..self.regions.slab.high_water() {
            if self.regions.slab.handle(region).is_some() {
                self.regions.slab[region].registrations.retain(|&(with, _)| with != endpoint);
            }
        }
        let state = self.endpoints.remove(endpoint);
        state
            .queues
            .into_iter()
            .filter(|&queue| queue != NO_QUEUE)
            .for_each(|queue| self.queues[queue].bindings -= 1);
        state
            .counters
            .into_iter()
            .flatten()
            .for_each(|counter| self.counters[counter.0.index()].bindings -= 1);
        state
            .events
            .into_iter()
            .for_each(|queue| self.events.queues[queue.0.index()].bindings -= 1);
        if let Some(vector) = state.vector {
            self.book.vectors[vector.into()].endpoints -= 1;
            if state.kind.has_connections() {
                self.book.close(vector);
            }
        }
    }

    fn for_each_op_of(&mut self, endpoint: u32, mut visit: impl FnMut(&mut Self, u32)) {
        for op in 0..self.ops.slab.high_water() {
            let is_taken = self.ops.slab.handle(op).is_some();
            if is_taken
                && self.ops[op].endpoint == endpoint
                && self.ops[op].place != Place::Finished
            {
                visit(self, op);
            }
        }
    }
}
