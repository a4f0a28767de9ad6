//! Gives scheduled sessions their turn with the device. All sending but the shortcuts' happens here.

use cambric_hal::{Capabilities, Device, Error, Full, Path, PeerFault, PeerSlot, View, Wait};

use super::handshake::Reply;
use super::session::{Phase, SessionFlags};
use super::{Engine, Life};
use crate::events::{Lane, Place};
use crate::features::{FAST_PATHS, NEED_RDMA, RDMA};
use crate::matching::Stored;
use crate::storage::{QueueLink, Queued};
use crate::wire::{Answer, Control, Header, handshake_trigger};

/// Packets from one lane of one session in one turn, so that others are not kept waiting.
const TURN: usize = 64;
/// The longest payload of a note: a libfabric peer's longest atomic.
pub(super) const MAX_NOTE_PAYLOAD: usize = if cfg!(target_os = "none") { 1024 } else { 9216 };

/// A packet that belongs to no operation, or outlives its own.
#[derive(Clone, Copy, Debug, Default)]
pub(super) enum Word {
    Control(Control),
    Answer(Answer),
    Hello(Reply),
    #[default]
    Trigger,
}

#[derive(Debug, Default)]
pub(super) struct Note {
    link: QueueLink,
    len: u32,
    word: Word,
    payload: Stored,
}

impl Queued for Note {
    #[inline]
    fn queue_link(&mut self) -> &mut QueueLink {
        &mut self.link
    }
}

/// What one attempt to send for an operation came to.
#[derive(PartialEq, Eq)]
pub(super) enum Progress {
    Made,
    /// Its lane waits for the peer, whose answer will schedule the session.
    Waiting,
}

impl Engine {
    /// Queues a packet, ahead of all operations' packets.
    #[inline]
    pub(super) fn note(&mut self, session: u32, word: Word) {
        self.note_with(session, word, Stored::default(), 0);
    }

    /// Queues a packet with `len` bytes of scratch as its payload.
    #[inline]
    pub(super) fn note_with(&mut self, session: u32, word: Word, payload: Stored, len: usize) {
        match self.notes.insert(Note { link: QueueLink::default(), len: len as u32, word, payload })
        {
            Ok(note) => {
                let state = &mut self.sessions[session];
                state.hellos_queued += u8::from(matches!(word, Word::Hello(_)));
                state.notes.push_back(&mut self.notes, note.index());
            }
            Err(mut note) => {
                self.scratch.release(&mut note.payload);
                // Failing it here would pull the session from under the caller.
                self.sessions[session].flags.insert(SessionFlags::OVERFLOWED);
            }
        }
        self.schedule(session);
    }

    #[inline]
    fn pop_note(&mut self, session: u32) {
        let state = &mut self.sessions[session];
        if let Some(note) = state.notes.pop_front(&mut self.notes) {
            let note = self.notes.release(note);
            state.hellos_queued -= u8::from(matches!(note.word, Word::Hello(_)));
            self.scratch.release(&mut note.payload);
        }
    }

    pub(super) fn drop_notes(&mut self, session: u32) {
        while !self.sessions[session].notes.is_empty() {
            self.pop_note(session);
        }
    }

    /// Gives every scheduled session of an endpoint its turn, and says when the next is needed.
    #[inline(never)]
    pub(crate) fn transmit<D: Device>(&mut self, device: &mut D, endpoint: u32) -> Wait {
        let mut wait = Wait::FOREVER;
        self.newly_scheduled = false;
        let mut next = self.endpoints[endpoint].scheduled.front();
        while let Some(session) = next {
            next = self.next_scheduled(session);
            wait = wait.min(self.serve(device, session));
        }
        self.release_operations(device, endpoint);
        device.flush();
        if self.newly_scheduled { Wait::Ready } else { wait }
    }

    /// Sends what it can for an operation that has just been posted.
    #[inline]
    pub(super) fn kick<D: Device>(&mut self, device: &mut D, session: u32, op: u32, more: bool) {
        // Behind a message that waits for credit, it cannot leave before the next poll.
        let is_stuck = self.sessions[session].epoch.credits == 0
            && self.ops[op].place == Place::Lane(Lane::Messages)
            && self.ops[op].link.previous().is_some();
        if !is_stuck {
            self.serve(device, session);
        }
        if !more {
            device.flush();
        }
    }

    /// A session's turn. It stays scheduled if it needs another without anything arriving.
    fn serve<D: Device>(&mut self, device: &mut D, session: u32) -> Wait {
        let state = &self.sessions[session];
        let is_unusual = state.phase != Phase::Open
            || state.has(SessionFlags::CHORES | SessionFlags::OVERFLOWED);
        if is_unusual && let Some(wait) = self.do_chores(device, session) {
            return wait;
        }
        let outcome = self.send_due(device, session);
        let state = &mut self.sessions[session];
        state.update_shortcuts();
        let is_draining = self.endpoints[state.endpoint].life == Life::Draining;
        if is_draining && state.phase != Phase::Parting && !state.has_operations() {
            self.take_leave(session);
        }
        let state = &self.sessions[session];
        let has_more = !state.notes.is_empty()
            || state
                .has(SessionFlags::CHORES | SessionFlags::OVERFLOWED | SessionFlags::FAREWELL_DUE);
        let wait = match outcome {
            Err(Full) => Wait::FOREVER,
            Ok(is_cut_short) if is_cut_short || has_more || state.phase == Phase::Parting => {
                Wait::Ready
            }
            Ok(_) => {
                self.unschedule(session);
                return Wait::FOREVER;
            }
        };
        self.schedule(session);
        wait
    }

    /// Opens, closes and probes the slot. If the session cannot send now, says how long for.
    #[cold]
    fn do_chores<D: Device>(&mut self, device: &mut D, session: u32) -> Option<Wait> {
        let slot = PeerSlot(session);
        let state = &mut self.sessions[session];
        if state.has(SessionFlags::OVERFLOWED) {
            state.flags.remove(SessionFlags::OVERFLOWED);
            self.fail_session(
                session,
                Error::Limit("answers queued for peers that do not read them"),
            );
        } else if state.phase == Phase::Resting && state.rest_until <= self.now {
            self.redial(session);
        }
        let state = &mut self.sessions[session];
        let (phase, chores) = (state.phase, state.flags);
        state.flags.remove(SessionFlags::CHORES);
        let is_reachable = chores.intersects(SessionFlags::SLOT_OPEN | SessionFlags::OPEN_DUE);
        let is_over =
            phase == Phase::Parting && !(chores.contains(SessionFlags::LINGERS) && is_reachable);
        if (is_over || chores.contains(SessionFlags::CLOSE_DUE))
            && state.has(SessionFlags::SLOT_OPEN)
        {
            device.close(slot);
            state.flags.remove(SessionFlags::SLOT_OPEN);
        }
        if is_over {
            self.remove_session(session);
            return Some(Wait::FOREVER);
        }
        if phase == Phase::Resting {
            return Some(Wait::Until(state.rest_until));
        }
        if chores.contains(SessionFlags::OPEN_DUE) {
            match device.open(slot, &state.address) {
                Ok(()) => state.flags.insert(SessionFlags::SLOT_OPEN),
                Err(cause) => {
                    state.flags.remove(SessionFlags::LINGERS);
                    self.fail_session(session, cause);
                    return Some(Wait::Ready);
                }
            }
        }
        if !state.has(SessionFlags::SLOT_OPEN) {
            state.flags.remove(SessionFlags::LINGERS);
            self.fail_session(session, PeerFault::Unreachable.into());
            return Some(Wait::Ready);
        }
        if chores.contains(SessionFlags::ROUTE_DUE) || phase == Phase::Greeting {
            state.route = device.route(slot);
            if let (true, Err(cause)) =
                (state.route.capabilities.contains(Capabilities::FOREIGN_PEERS), NEED_RDMA)
            {
                state.flags.remove(SessionFlags::LINGERS);
                self.fail_session(session, cause);
                return Some(Wait::Ready);
            }
        }
        if chores.contains(SessionFlags::PROBE_DUE) {
            device.probe(slot);
        }
        None
    }

    /// Sends until there is nothing more, the device is full, or (true) the turn is used up.
    #[inline]
    fn send_due<D: Device>(&mut self, device: &mut D, session: u32) -> Result<bool, Full> {
        while let Some(note) = self.sessions[session].notes.front() {
            self.send_note(device, session, note)?;
            self.pop_note(session);
        }
        let state = &self.sessions[session];
        match state.phase {
            Phase::Open => {}
            Phase::Retiring if state.lane(Lane::Bulk).is_empty() => {
                return self.say_farewell(device, session).map(|()| false);
            }
            Phase::Retiring => return self.send_lane(device, session, Lane::Bulk, Self::send_bulk),
            Phase::Parting => return self.say_farewell(device, session).map(|()| false),
            _ => return Ok(false),
        }
        if state.has(SessionFlags::CREDIT_DUE) {
            self.send_control(device, session, self.credit_owed(session), View::EMPTY)?;
            self.credit_sent(session);
        }
        let mut is_cut_short = false;
        // The peer may be out of room for as long as our answers wait behind our own requests.
        if self.sessions[session].epoch.is_put_off {
            is_cut_short |= self.send_lane(device, session, Lane::Bulk, Self::send_bulk)?;
        }
        if self.sessions[session].is_ready() {
            is_cut_short |= self.send_lane(device, session, Lane::Accesses, Self::send_access)?;
            is_cut_short |= self.send_lane(device, session, Lane::Messages, Self::send_message)?;
        }
        Ok(self.send_lane(device, session, Lane::Bulk, Self::send_bulk)? || is_cut_short)
    }

    #[inline(always)]
    fn send_lane<D: Device>(
        &mut self,
        device: &mut D,
        session: u32,
        lane: Lane,
        send: impl Fn(&mut Self, &mut D, u32, u32) -> Result<Progress, Full>,
    ) -> Result<bool, Full> {
        for _ in 0..TURN {
            let Some(op) = self.sessions[session].lane(lane).front() else { return Ok(false) };
            if send(self, device, session, op)? == Progress::Waiting {
                return Ok(false);
            }
        }
        Ok(true)
    }

    #[inline]
    fn send_note<D: Device>(
        &mut self,
        device: &mut D,
        session: u32,
        note: u32,
    ) -> Result<(), Full> {
        let Note { word, len, .. } = self.notes[note];
        match word {
            Word::Answer(_) if !FAST_PATHS => Ok(()),
            Word::Answer(answer) => self.send_answer(device, session, answer, true),
            Word::Control(control) if len <= 32 => {
                let mut payload = [0; 32];
                if len > 0 {
                    self.scratch.read(&self.notes[note].payload, 0, &mut payload);
                }
                self.send_control(device, session, control, payload[..len as usize].into())
            }
            Word::Control(control) => self.send_long_note(device, session, note, control),
            Word::Hello(_) | Word::Trigger => self.send_greeting(device, session, word),
        }
    }

    #[inline(never)]
    fn send_long_note<D: Device>(
        &mut self,
        device: &mut D,
        session: u32,
        note: u32,
        control: Control,
    ) -> Result<(), Full> {
        let (note, mut payload) = (&self.notes[note], [0; MAX_NOTE_PAYLOAD]);
        let payload = &mut payload[..note.len as usize];
        self.scratch.read(&note.payload, 0, payload);
        self.send_control(device, session, control, (&*payload).into())
    }

    #[cold]
    fn send_greeting<D: Device>(
        &mut self,
        device: &mut D,
        session: u32,
        word: Word,
    ) -> Result<(), Full> {
        let (state, slot, mut header) = (&self.sessions[session], PeerSlot(session), Header::new());
        let (endpoint, address) = (state.endpoint, state.address);
        let mut other = None;
        match (word, RDMA.then(|| self.endpoints[endpoint].address.to_efa_bytes()).flatten()) {
            (Word::Hello(reply), ours) => {
                self.compose_handshake(session, reply).emit(&mut header);
                // On EFA an answer reaches only the incarnation whose Q_Key it carries.
                other = reply.to.filter(|&to| ours.is_some() && Some(to) != address.incarnation());
            }
            (_, Some(ours)) if state.offers(Capabilities::FOREIGN_PEERS) => {
                let name = self.endpoints[endpoint].address.identity();
                handshake_trigger(&ours, !matches!(name, Path::Efa { .. }), &mut header)
            }
            _ => return Ok(()),
        }
        let redirected =
            other.is_some_and(|other| device.open(slot, &address.with_incarnation(other)).is_ok());
        let sent = device.send(slot, header.as_bytes(), View::EMPTY, true);
        if redirected && self.sessions[session].is_established() {
            self.sessions[session].flags.insert(SessionFlags::OPEN_DUE);
            self.do_chores(device, session);
        } else if redirected {
            self.sessions[session].address = address.with_incarnation(other);
        }
        sent.map(|()| self.count_sent(endpoint, 0))
    }

    #[inline]
    pub(super) fn send_control<D: Device>(
        &mut self,
        device: &mut D,
        session: u32,
        control: Control,
        payload: View<'_>,
    ) -> Result<(), Full> {
        let state = &self.sessions[session];
        device.send(
            PeerSlot(session),
            control.emit(state.epoch.outbound).as_bytes(),
            payload,
            true,
        )?;
        self.count_sent(state.endpoint, payload.len());
        Ok(())
    }

    #[inline]
    pub(super) fn count_sent(&mut self, endpoint: u32, bytes: usize) {
        let stats = &mut self.endpoints[endpoint].stats;
        stats.packets_sent += 1;
        stats.bytes_sent += bytes as u64;
    }
}
