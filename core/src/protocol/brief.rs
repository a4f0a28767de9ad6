//! The shortcuts for remote access: loads and stores where the region is mapped, and one brief
//! packet each way for a few bytes. Each either does its job or changes nothing and leaves it to
//! the general path.

use cambric_hal::{Access, Capabilities, Device, Full, PeerSlot, View, ViewMut};

use super::access::Target;
use super::atomic::{decode, rights};

use super::ordering::ATOMICS;
use super::transmit::Word;
use super::{Engine, Life, SEND_QUEUE};
use crate::events::{Counted, Lane, OpFlags, OperationKind, Options, Quota};
use crate::handles::Operation;
use crate::memory::{AtomicOp, Buffer, apply};
use crate::wire::{Action, Answer, Brief, Iov, Protocol, Receipt, Stamp};

/// The options that leave a shortcut open. Every access completes on delivery anyway.
const HARMLESS: OpFlags =
    OpFlags::MORE.union(OpFlags::QUIET).union(OpFlags::TRANSMIT).union(OpFlags::DELIVERY);

/// An access that will be accepted, and that nothing is queued ahead of.
#[derive(Clone, Copy)]
pub(super) struct Clear<'a> {
    target: Target<'a>,
    session: u32,
    range: Iov,
    rights: Access,
}

/// An answer that waits for the device's poll to end. It is void if its session ends first.
#[derive(Clone, Copy)]
pub(super) struct FirstAnswer {
    session: u32,
    stamp: Stamp,
    answer: Answer,
}

/// Sends a packet of one line, in place if the device can.
#[inline(always)]
fn send<const N: usize>(
    device: &mut impl Device,
    session: u32,
    header: [u8; N],
    payload: View<'_>,
    more: bool,
) -> Result<(), Full> {
    let payload = payload.take(Brief::MAX_BYTES);
    let is_sent = device.send_in_place(
        PeerSlot(session),
        N + payload.len(),
        #[inline(always)]
        move |mut room| {
            room.write(header);
            room.copy_from(payload);
        },
    );
    if is_sent { Ok(()) } else { device.send(PeerSlot(session), &header, payload, more) }
}

/// The initiator's side.
impl Engine {
    #[inline(always)]
    pub(super) fn clear_way<'a>(
        &self,
        target: Target<'a>,
        len: usize,
        rights: Access,
        options: &Options,
    ) -> Option<Clear<'a>> {
        let session = self.find_session(target.endpoint, target.peer)?;
        let state = &self.sessions[session];
        let is_clear = HARMLESS.contains(options.flags)
            && state.is_ready()
            && state.lane(Lane::Accesses).is_empty()
            && state.lane(Lane::Fenced).is_empty()
            && target.region.incarnation.is_none_or(|it| Some(it) == state.epoch.incarnation)
            && self.ops.has_room(Quota::Sends)
            && self.check_connected(target.endpoint).is_ok();
        let range = target.region.locate(target.offset, len as u64, rights).ok()?;
        is_clear.then_some(Clear { target, session, range, rights })
    }

    /// The peer's bytes, if they are mapped here and no packet could still be on its way to them.
    #[inline(always)]
    pub(super) fn mapped_range<'d, D: Device>(
        &self,
        device: &'d mut D,
        Clear { target, session, range, rights }: Clear<'_>,
    ) -> Option<ViewMut<'d>> {
        let (state, key) = (&self.sessions[session], target.region.device?.key);
        if !state.offers(Capabilities::MAPPED)
            || state.epoch.accesses != 0
            || target.region.incarnation.is_none()
        {
            return None;
        }
        let (offset, len) = (usize::try_from(target.offset).ok()?, range.len as usize);
        let memory = device.mapped(PeerSlot(session), key, rights)?.skip(offset).take(len);
        (memory.len() == len).then_some(memory)
    }

    /// Gives an access that has been done on mapped memory its completion.
    #[inline(always)]
    pub(super) fn complete_mapped(
        &mut self,
        Clear { target, range, .. }: Clear<'_>,
        (kind, fetched): (OperationKind, Option<u64>),
        buffer: Buffer,
        options: &Options,
    ) -> Operation {
        let (operation, record) =
            self.ops.acquire(Quota::Sends, kind, options.flags).expect("there was room");
        (record.endpoint, record.peer) = (target.endpoint, target.peer);
        (record.context, record.len) = (options.context, range.len);
        record.set_data(fetched);
        record.buffer.fill(buffer);
        let state = &mut self.endpoints[target.endpoint];
        match kind {
            OperationKind::Read => state.stats.bytes_received += range.len,
            _ => state.stats.bytes_sent += range.len,
        }
        self.report_access(operation.0.index(), target.endpoint, kind, options.flags);
        operation
    }

    /// As `report`, for an access that has succeeded and holds nothing but its buffer.
    #[inline(always)]
    fn report_access(&mut self, op: u32, endpoint: u32, kind: OperationKind, flags: OpFlags) {
        let queue = self.endpoints[endpoint].queues[SEND_QUEUE];
        if flags.has(OpFlags::QUIET) {
            return self.report(op);
        }
        self.queue_completion(op, queue);
        self.count(endpoint, kind.counted(), true);
    }

    /// Sends an access before it has a record, which is then made while the packet travels. It
    /// returns the options to make that with. `what` is the action, and an atomic's type and op.
    #[inline(always)]
    pub(super) fn send_briefly<D: Device>(
        &mut self,
        device: &mut D,
        Clear { target, session, range, .. }: Clear<'_>,
        (action, datatype, op): (Action, u8, u8),
        payload: View<'_>,
        options: &Options,
    ) -> Options {
        let (state, mut options) = (&self.sessions[session], *options);
        let is_brief = (range.len as usize).max(payload.len()) <= Brief::MAX_BYTES
            && target.region.device.is_none()
            && !state.is_foreign()
            && !state.epoch.has_full_window();
        if !is_brief {
            return options;
        }
        let is_atomic = !matches!(action, Action::Write | Action::Read);
        let id = if is_atomic { state.epoch.next_id[ATOMICS] } else { 0 };
        let brief =
            Brief { action, name: self.next_name(session), id, datatype, op, target: range };
        let (header, more) = (brief.emit(state.epoch.outbound), options.flags.has(OpFlags::MORE));
        if send(device, session, header, payload, more).is_ok() {
            if is_atomic {
                self.sessions[session].epoch.next_id[ATOMICS] = id.wrapping_add(1);
            }
            self.count_sent(target.endpoint, payload.len());
            options.flags.insert(OpFlags::BRIEF);
        }
        options
    }

    /// Leaves an access that went briefly as its v4 request would have, since the target may
    /// answer it as one.
    #[inline]
    pub(super) fn await_answer(&mut self, op: u32, session: u32) {
        self.attach(op, session);
        self.name_anew(op, session);
        let record = &mut self.ops[op];
        record.flags.insert(OpFlags::IN_WINDOW | OpFlags::STARTED);
        let exchange = &mut record.exchange;
        match record.kind {
            OperationKind::Read => {
                (exchange.protocol, exchange.granted) = (Protocol::Long, record.len)
            }
            OperationKind::Fetch => exchange.sent = record.len,
            _ => (exchange.sent, exchange.receipt) = (record.len, Receipt::OnDelivery),
        }
        let state = &mut self.sessions[session];
        state.outgoing += 1;
        state.epoch.accesses += 1;
        self.enter_lane(op, Lane::Waiting);
    }

    /// Takes an answer that came while the shortcuts were shut.
    #[cold]
    pub(super) fn on_late_answer(&mut self, session: u32, name: u32, bytes: View<'_>) {
        if !self.on_answer(session, name, bytes) {
            self.drop_packet(session);
        }
    }

    /// Says whether an access awaited this answer.
    #[inline(always)]
    fn on_answer(&mut self, session: u32, name: u32, bytes: View<'_>) -> bool {
        let Some(op) = self.named(session, name) else { return false };
        let record = &mut self.ops[op];
        let (kind, flags, endpoint) = (record.kind, record.flags, record.endpoint);
        let due = if kind.counted() == Counted::READS { record.len } else { 0 };
        if !flags.has(OpFlags::BRIEF) || bytes.len() as u64 != due {
            return false;
        }
        match kind {
            OperationKind::Read => _ = record.buffer.view_mut(0).copy_from(bytes),
            OperationKind::Fetch => self.keep_fetched(op, 0, bytes),
            _ => {}
        }
        let state = &mut self.sessions[session];
        let holds_none_up = [Lane::Fenced, Lane::Messages, Lane::Accesses, Lane::Bulk]
            .iter()
            .all(|&lane| state.lane(lane).is_empty());
        if holds_none_up && self.endpoints[endpoint].life == Life::Enabled {
            state.lanes[Lane::Waiting as usize].unlink(&mut self.ops.slab, op);
            state.outgoing -= 1;
            self.unstart(op);
            self.report_access(op, endpoint, kind, flags);
        } else {
            self.finish(op, Ok(()));
        }
        true
    }
}

/// The target's side, and the way in for both.
impl Engine {
    /// Takes a brief request or an answer, and says whether it did.
    #[inline(never)]
    pub(super) fn receive_briefly(
        &mut self,
        endpoint: u32,
        from: PeerSlot,
        packet: View<'_>,
    ) -> bool {
        let session = self.session_in(endpoint, from);
        let Some(len) = session.and_then(|session| self.take_briefly(session, packet)) else {
            return false;
        };
        self.count_received(endpoint, len);
        true
    }

    /// The endpoint whose device [`send_first_answer`](Self::send_first_answer) needs.
    #[inline]
    pub(crate) fn answering_endpoint(&self) -> Option<u32> {
        self.first_answer.map(|first| self.sessions[first.session].endpoint)
    }

    /// Sends the poll's first answer ahead of all other work, since its initiator may be spinning.
    #[inline]
    pub(crate) fn send_first_answer<D: Device>(&mut self, device: &mut D) {
        let Some(FirstAnswer { session, stamp, answer }) = self.first_answer.take() else { return };
        let state = &self.sessions[session];
        if state.epoch.outbound != stamp {
            return;
        }
        if !(state.is_ready() && self.send_answer(device, session, answer, false).is_ok()) {
            self.note(session, Word::Answer(answer));
        }
    }

    #[inline(always)]
    pub(super) fn send_answer<D: Device>(
        &mut self,
        device: &mut D,
        session: u32,
        answer: Answer,
        more: bool,
    ) -> Result<(), Full> {
        let state = &self.sessions[session];
        let (header, bytes) = answer.emit(state.epoch.outbound);
        send(device, session, header, bytes, more)?;
        self.count_sent(state.endpoint, bytes.len());
        Ok(())
    }

    /// Returns the length of the payload.
    #[inline(always)]
    fn take_briefly(&mut self, session: u32, packet: View<'_>) -> Option<usize> {
        let current = self.sessions[session].epoch.direct_inbound;
        if let Some((stamp, name, bytes)) = Answer::parse(packet) {
            return (stamp == current && self.on_answer(session, name, bytes))
                .then_some(bytes.len());
        }
        let (stamp, brief, payload) = Brief::parse(packet)?;
        let is_allowed = stamp == current
            && brief.target.len <= Brief::MAX_BYTES as u64
            && self.takes_messages_from(session);
        (is_allowed && self.serve_briefly(session, brief, payload).is_some())
            .then_some(payload.len())
    }

    /// Serves a request that is in order and valid, on memory that the CPU can reach.
    #[inline(always)]
    fn serve_briefly(&mut self, session: u32, brief: Brief, payload: View<'_>) -> Option<()> {
        let (target, len) = (brief.target, brief.target.len as usize);
        let mut answer = Answer { name: brief.name, ..Answer::default() };
        let changes = match brief.action {
            Action::Write => {
                let is_whole = |memory: &ViewMut<'_>| memory.len() == len && payload.len() == len;
                self.regions.writable(target).ok().filter(is_whole)?.copy_from(payload);
                true
            }
            Action::Read => {
                let memory = self.regions.readable(target).ok().filter(|it| it.len() == len)?;
                answer.len = memory.copy_to(&mut answer.bytes) as u8;
                false
            }
            _ => self.apply_briefly(session, brief, payload, &mut answer)?,
        };
        if self.first_answer.is_some() {
            self.note(session, Word::Answer(answer));
        } else {
            let stamp = self.sessions[session].epoch.outbound;
            (self.first_answer, self.has_work) =
                (Some(FirstAnswer { session, stamp, answer }), true);
        }
        let is_write = matches!(brief.action, Action::Write | Action::Atomic);
        let counted = if is_write { Counted::REMOTE_WRITES } else { Counted::REMOTE_READS };
        let changed = &[target][..usize::from(changes)];
        self.count_remote(self.sessions[session].endpoint, counted, changed);
        if !matches!(brief.action, Action::Write | Action::Read) {
            self.pass_turn(session, ATOMICS);
        }
        Some(())
    }

    /// Applies an atomic, and says whether it is of a kind that changes memory.
    #[inline(always)]
    fn apply_briefly(
        &mut self,
        session: u32,
        brief: Brief,
        payload: View<'_>,
        answer: &mut Answer,
    ) -> Option<bool> {
        let (request, len) = (brief.as_atomic(), brief.target.len as usize);
        let ((op, datatype), mut inputs) = (decode(&request).ok()?, [0; Brief::MAX_BYTES]);
        let count = payload.copy_to(&mut inputs);
        let (region, offset) =
            self.regions.check(brief.target, rights(op, request.fetches)).ok()?;
        let memory = self.regions.view_mut(region).skip(offset).take(len);
        let is_whole = memory.len() == len && count == len << u8::from(request.compares);
        if !is_whole || brief.id != self.sessions[session].epoch.expected_id[ATOMICS] {
            return None;
        }
        let (operands, compares) = inputs[..count].split_at(len);
        apply(op, datatype, memory, operands, compares, &mut answer.bytes).ok()?;
        answer.len = if request.fetches { len as u8 } else { 0 };
        Some(op != AtomicOp::Read)
    }
}
