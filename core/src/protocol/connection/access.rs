//! Writes, reads and atomics at their initiator: by loads and stores where the region is mapped
//! here, by the device where both ends can, and otherwise as a request and its answer.

use core::sync::atomic::{Ordering, fence};

use cambric_hal::{
    AccessFault, Capabilities, Copier, Device, Error, Full, View, ViewMut, WithRdma,
};

use super::bulk::READ_WINDOW;
use super::credit::Allowance;
use super::lanes::Progress;
use super::{Connection, Handled, Reject};
use crate::features::{ACCESSES, LISTS, RDMA};
use crate::handles::{OpId, TransferId};
use crate::hint::{likely, rarely};
use crate::memory::{Buffer, Cursor, Inputs, RemoteRegion};
use crate::operation::OpFlags;
use crate::protocol::atomic::Form;
use crate::protocol::context::Context;
use crate::protocol::pages::{Span, Spans};
use crate::protocol::transfer::{Access, Action, INLINE, Lane, Role, Stage};
use crate::stats::Stats;
use crate::wire::{
    AtomicRequest, Control, Features, Header, Iov, Iovs, Protocol, ReadRequest, Receipt, Refusal,
    Targets, WriteRequest,
};

/// Our side of an access, in memory that the CPU can touch.
pub(in crate::protocol) struct Local<'a> {
    /// What an injected write writes, or an atomic's operands and then its compare values.
    pub(in crate::protocol) copy: Option<[&'a [u8]; 2]>,
    /// Otherwise the bytes are here, from `start` on. What is fetched goes here too.
    pub(in crate::protocol) buffer: &'a mut Buffer,
    pub(in crate::protocol) start: usize,
}

/// How an access ended, and the first bytes that it fetched.
type Outcome = Result<Option<u64>, Error>;

impl Connection {
    /// Whether a new access has nothing ahead of it, and is meant for this peer.
    #[inline]
    pub(in crate::protocol) fn can_start(&self, access: &Access) -> bool {
        likely(self.is_ready())
            && likely(self.is_clear(Lane::Accesses))
            && likely(self.owns(access))
    }

    /// Whether the peer has this region, and takes lists of its ranges.
    pub(in crate::protocol) fn takes_lists(&self, region: &RemoteRegion) -> bool {
        let is_its = region.incarnation.is_some() && region.incarnation == self.remote.incarnation;
        LISTS && is_its && self.remote.parameters.is_some_and(|it| it.takes_lists)
    }

    /// Whether accesses wait for earlier ones to be answered.
    pub(in crate::protocol) fn lacks_window(&self) -> bool {
        ACCESSES
            && self.is_open()
            && self.has_full_window()
            && self.first_in(Lane::Accesses).is_some()
    }

    #[inline]
    fn owns(&self, access: &Access) -> bool {
        access.incarnation.is_none() || access.incarnation == self.remote.incarnation
    }

    /// Does an access that has no immediate by loads and stores, if its region is mapped here.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub(in crate::protocol) fn try_mapped(
        &self,
        stats: &mut Stats,
        link: &mut impl Device,
        access: &Access,
        local: Local<'_>,
    ) -> Option<Outcome> {
        let (offset, len) = (usize::try_from(access.offset).ok()?, access.range.len as usize);
        let mut memory = self.mapping(link, access)?.skip(offset).take(len);
        if memory.len() < len {
            return rarely(Some(Err(AccessFault::Range.into())));
        }
        let mut outcome = Ok(None);
        match (access.action, local.copy) {
            (Action::Write, Some([bytes, _])) => _ = memory.copy_from(bytes.into()),
            (Action::Write, None) => _ = local.buffer.gather(local.start, memory),
            (Action::Read, _) => {
                _ = local.buffer.scatter(local.start, memory.as_view(), &Cursor::default())
            }
            (Action::Atomic(form), inputs) => {
                outcome = apply_mapped(form, memory, inputs.unwrap_or_default(), local.buffer)
            }
        }
        end_mapped(stats, access);
        Some(outcome)
    }

    /// As [`try_mapped`](Self::try_mapped), for parts of a batch.
    fn try_mapped_spans(
        &self,
        stats: &mut Stats,
        link: &mut impl Device,
        access: &Access,
        (spans, is_cold): (&[Span], bool),
        buffer: &mut Buffer,
    ) -> Option<Outcome> {
        let mut memory = self.mapping(link, access)?;
        if spans.iter().any(|span| span.offset + span.len as u64 > memory.len() as u64) {
            return Some(Err(AccessFault::Range.into()));
        }
        let is_read = access.action == Action::Read;
        let (mut target, source) = match is_read {
            true => (buffer.flat_mut(), memory.as_view()),
            false => (memory.reborrow(), buffer.flat()),
        };
        let ends = |&Span { start, offset, .. }: &Span| match is_read {
            true => (start, offset as usize),
            false => (offset as usize, start),
        };
        let parts: heapless::Vec<_, { Targets::MAX }> =
            spans.iter().map(|span| source.skip(ends(span).1).take(span.len)).collect();
        let mut copier = Copier::new(is_cold, is_cold);
        for (index, span) in spans.iter().enumerate() {
            copier.copy(target.reborrow().skip(ends(span).0), parts[index], &parts[index + 1..]);
        }
        drop(copier);
        end_mapped(stats, access);
        Some(Ok(None))
    }

    /// All of an access's region, if that is mapped here and may be used now.
    #[inline]
    fn mapping<'a>(&self, link: &'a mut impl Device, access: &Access) -> Option<ViewMut<'a>> {
        let key = access.device?.key;
        // A load or store must not overtake an atomic that is still in a packet.
        let may_map = self.offers(Capabilities::MAPPED)
            & access.incarnation.is_some()
            & !self.has_unanswered_accesses();
        let rdma = link.rdma().filter(|_| may_map)?;
        rdma.mapped(self.peer_slot(), key, access.action.rights()).or_else(|| rarely(None))
    }

    /// Whether an access with this immediate is the device's to do, given memory that suits it.
    #[inline]
    pub(in crate::protocol) fn suits_device(&self, access: &Access, data: Option<u64>) -> bool {
        let features = self.remote.features;
        // A device moves at least a byte.
        RDMA && access.device.is_some()
            && access.range.len > 0
            && match (access.action, data) {
                (Action::Read, _) => self.can_read(),
                (Action::Write, None) => {
                    self.offers(Capabilities::WRITE)
                        && (!self.is_foreign() || features.contains(Features::DEVICE_WRITE))
                }
                (Action::Write, Some(data)) => {
                    self.offers(Capabilities::WRITE_IMMEDIATE)
                        && features.contains(Features::DEVICE_WRITE)
                        && features.contains(Features::UNSOLICITED_IMMEDIATES)
                            == self.offers(Capabilities::UNSOLICITED_IMMEDIATES)
                        && access.range.len <= self.path.route.max_transfer as u64
                        && u32::try_from(data).is_ok()
                }
                (Action::Atomic(_), _) => false,
            }
    }

    /// Whether all of these bytes can go with a request.
    #[inline]
    fn fits(&self, payload: View<'_>) -> bool {
        payload.len() <= self.path.max_packet - AtomicRequest::LEN.max(WriteRequest::MAX_EAGER_LEN)
    }

    /// Sends an access's request, and returns how many bytes went with it. `source` is the first of
    /// them. [`await_answer`](Self::await_answer) must follow, which can be while the packet travels.
    #[inline]
    fn send_request(
        &mut self,
        stats: &mut Stats,
        link: &mut impl Device,
        access: &Access,
        data: Option<u64>,
        source: View<'_>,
    ) -> Result<u64, Full> {
        let (id, len, stamp) = (self.next_id(), access.range.len, self.remote.outbound);
        let (mut header, mut payload) = (Header::<{ WriteRequest::MAX_LEN }>::new(), source);
        match access.action {
            Action::Write => {
                let is_whole = source.take(self.path.max_packet - WriteRequest::MAX_EAGER_LEN).len()
                    as u64
                    == len;
                let protocol = if is_whole { Protocol::Eager } else { Protocol::Rendezvous };
                payload = if is_whole { source } else { View::EMPTY };
                WriteRequest { send_id: id, len, data, protocol, receipt: true }.emit(
                    stamp,
                    &[access.range],
                    &mut header,
                );
            }
            Action::Read => {
                let is_long = len > (self.path.max_packet - Control::MAX_LEN) as u64;
                let window = is_long.then_some(len.min(READ_WINDOW) as u32);
                payload = View::EMPTY;
                ReadRequest { recv_id: id, len, window }.emit(stamp, &[access.range], &mut header);
            }
            Action::Atomic(form) => {
                let request = form.request(self.next_number(self.atomic_run()), id);
                request.emit(stamp, access.range, &mut header);
            }
        }
        self.send_packet(stats, link, header.as_bytes(), payload)?;
        if let Action::Atomic(_) = access.action {
            self.take_number(self.atomic_run());
        }
        if data.is_some() {
            self.credit.spend(0);
        }
        Ok(len.min(payload.len() as u64))
    }

    /// As [`send_request`](Self::send_request), for parts of a batch. No bytes go with it.
    fn request_spans(
        &self,
        stats: &mut Stats,
        link: &mut impl Device,
        access: &Access,
        spans: &[Span],
    ) -> Result<u64, Full> {
        let (id, len, stamp) = (self.next_id(), access.range.len, self.remote.outbound);
        let targets: Targets =
            spans.iter().map(|it| Iov { key: it.key, ..it.within(access.range) }).collect();
        let mut request = Header::<{ WriteRequest::MAX_LEN + Targets::MAX_LEN }>::new();
        if access.action == Action::Read {
            let read = ReadRequest { recv_id: id, len, window: Some(len as u32) };
            read.emit(stamp, targets.as_slice(), &mut request);
        } else {
            let protocol = Protocol::Rendezvous;
            let write = WriteRequest { send_id: id, len, data: None, protocol, receipt: true };
            write.emit(stamp, targets.as_slice(), &mut request);
        }
        // It may be longer than a device takes as a header.
        let (front, rest) = request.as_bytes().split_at(8);
        link.send(self.peer_slot(), front, rest.into(), true)?;
        stats.count_sent(0);
        Ok(0)
    }

    /// Sends the request of a new access that [can start](Self::can_start), if that may go now. Its
    /// transfer is made while the packet travels.
    #[inline(never)]
    pub(in crate::protocol) fn try_request(
        &mut self,
        mut cx: Context<'_>,
        link: &mut impl Device,
        op: OpId,
        access: Access,
        copy: Option<[&[u8]; 2]>,
    ) -> bool {
        let (record, mut joined) = (&cx.pools.ops[op], [0; INLINE]);
        let (data, more) = (record.data(), record.has(OpFlags::MORE));
        // A copy is gone once the post returns, so all of it has to leave with the request.
        let source = match copy {
            Some(parts) => join(parts, &mut joined).filter(|&whole| self.fits(whole)),
            None => Some(record.buffer.flat()),
        };
        let may_go = !self.has_full_window()
            && (data.is_none() || self.credit.covers(0))
            && !self.suits_device(&access, data)
            && cx.pools.transfers.make_room().is_some();
        let Some(source) = source.filter(|_| may_go) else { return rarely(false) };
        let Ok(sent) = self.send_request(&mut cx.endpoint.stats, link, &access, data, source)
        else {
            return rarely(false);
        };
        if !more {
            link.flush();
        }
        let transfer = cx.new_transfer(op, Role::Access(access), &[]).expect("there was room");
        self.attach(&mut cx, transfer, Lane::Waiting);
        self.await_answer(&mut cx, transfer, sent);
        true
    }

    #[inline]
    fn await_answer(&mut self, cx: &mut Context<'_>, transfer: TransferId, sent: u64) {
        self.enter_window(cx, transfer);
        cx.pools.transfers.note_left(transfer);
        let record = &mut cx.pools.transfers[transfer];
        record.sent = sent;
        (record.stage, record.receipt) = match record.action() {
            Some(Action::Read) => {
                (Stage::Receiving { granted: record.len.min(READ_WINDOW) }, Receipt::Never)
            }
            Some(Action::Atomic(form)) if form.fetches() => (Stage::AwaitingAnswer, Receipt::Never),
            _ if sent < record.len => (Stage::AwaitingCts, Receipt::OnDelivery),
            _ => (Stage::AwaitingAnswer, Receipt::OnDelivery),
        };
    }

    /// Starts the first access in the backlog.
    pub(super) fn send_access(
        &mut self,
        cx: &mut Context<'_>,
        link: &mut impl Device,
        transfer: TransferId,
    ) -> Result<Progress, Full> {
        let record = &cx.pools.transfers[transfer];
        let (Role::Access(access), op) = (record.role, record.op) else {
            unreachable!("the lane has only accesses")
        };
        let data = cx.pools.ops[op].data();
        if !self.owns(&access) {
            return Ok(self.give_up(cx, transfer, AccessFault::Key.into()));
        }
        let ((owner, start, _), is_copy) = (cx.pools.ops[op].span(op), record.is_copy());
        let copy = is_copy.then(|| record.copy(&cx.pools.staging));
        let copy = copy.map(|it| it.split_at(it.len().min(record.len as usize)).into());
        let local = Local { copy, buffer: &mut cx.pools.ops[owner].buffer, start };
        let stats = &mut cx.endpoint.stats;
        if let Some(outcome) = match record.spans().map(Spans::as_slice) {
            _ if data.is_some() || record.is_opaque => None,
            Some(spans) => {
                self.try_mapped_spans(stats, link, &access, (spans, record.is_cold()), local.buffer)
            }
            None => self.try_mapped(stats, link, &access, local),
        } {
            cx.pools.ops[op].set_data(outcome.unwrap_or(None));
            self.finish(cx, transfer, outcome.map(drop));
            return Ok(Progress::Made);
        }
        if self.has_full_window() || (data.is_some() && self.allowance(cx, 0) == Allowance::Wait) {
            return Ok(Progress::Waiting);
        }
        if let Some(at) = access.device.filter(|_| self.suits_device(&access, data))
            && link
                .rdma()
                .and_then(|rdma| cx.pin(rdma, transfer, access.action == Action::Read))
                .is_some()
        {
            if data.is_some() {
                self.credit.spend(0);
                cx.pools.transfers[transfer].loan.has_credit = true;
            }
            let address = at.address.wrapping_add(access.offset);
            self.begin_rdma(
                cx,
                transfer,
                Iovs::one(Iov { address, len: access.range.len, key: at.key }),
            );
            return Ok(Progress::Made);
        }
        let checked = match access.action {
            Action::Write => cx.load_source(transfer),
            Action::Read => cx.check_packets(transfer),
            _ if self.fits(cx.pools.source(transfer, 0)) => Ok(()),
            _ => Err(Error::Limit("an atomic must fit one packet of its route")),
        };
        if let Err(error) = checked {
            return Ok(self.give_up(cx, transfer, error));
        }
        let stats = &mut cx.endpoint.stats;
        let sent = match cx.pools.transfers[transfer].spans() {
            Some(spans) => self.request_spans(stats, link, &access, spans.as_slice())?,
            None => self.send_request(stats, link, &access, data, cx.pools.source(transfer, 0))?,
        };
        self.move_to(cx, transfer, Lane::Waiting);
        self.await_answer(cx, transfer, sent);
        Ok(Progress::Made)
    }

    #[inline]
    pub(super) fn on_read_response(
        &mut self,
        cx: &mut Context<'_>,
        recv_id: u32,
        send_id: u32,
        payload: View<'_>,
    ) -> Handled {
        let transfer = self.data_target(cx, recv_id, 0, payload.len());
        let Some(transfer) = transfer.filter(|&it| cx.pools.transfers[it].is_outgoing()) else {
            return self.disown(cx, send_id);
        };
        cx.pools.transfers[transfer].peer_id = Some(send_id);
        self.deposit(cx, transfer, 0, payload);
        Ok(())
    }

    #[inline]
    pub(super) fn on_atomic_response(
        &mut self,
        cx: &mut Context<'_>,
        recv_id: u32,
        values: View<'_>,
    ) -> Handled {
        let transfer = cx.pools.transfers.find(self.id, recv_id).ok_or(Reject::Drop)?;
        let record = &cx.pools.transfers[transfer];
        let fetches = matches!(record.action(), Some(Action::Atomic(form)) if form.fetches());
        if !fetches || record.len != values.len() as u64 {
            return Err(Reject::Drop);
        }
        let op = &mut cx.pools.ops[record.op];
        op.set_data(Some(first_word(values)));
        if !op.buffer.is_empty() {
            op.buffer.scatter(0, values, &Cursor::default());
        }
        self.finish(cx, transfer, Ok(()));
        Ok(())
    }

    /// The peer will not serve a transfer, or has given up its half.
    pub(super) fn on_refused(
        &mut self,
        cx: &mut Context<'_>,
        id: u32,
        refusal: Refusal,
    ) -> Handled {
        let transfer = cx.pools.transfers.find(self.id, id).ok_or(Reject::Drop)?;
        let record = &cx.pools.transfers[transfer];
        let can_retry = ACCESSES
            && record.is_in_window
            && record.peer_id.is_none()
            && matches!(record.stage, Stage::AwaitingCts | Stage::Receiving { .. });
        match refusal {
            Refusal::Retry if can_retry => self.requeue(cx, transfer, true),
            Refusal::Retry => return Err(Reject::Misbehaved),
            _ => self.finish(cx, transfer, Err(refusal.into())),
        }
        Ok(())
    }
}

/// Both parts in one piece, if they are so already or fit `room`.
#[inline]
fn join<'a>([first, second]: [&'a [u8]; 2], room: &'a mut [u8]) -> Option<View<'a>> {
    if second.is_empty() {
        return Some(first.into());
    }
    let room = room.get_mut(..first.len() + second.len())?;
    let (front, back) = room.split_at_mut(first.len());
    front.copy_from_slice(first);
    back.copy_from_slice(second);
    Some((&*room).into())
}

#[inline]
fn end_mapped(stats: &mut Stats, access: &Access) {
    // Whatever follows, such as a flag that says "done", must not overtake it.
    fence(Ordering::AcqRel);
    match access.action {
        Action::Read => stats.bytes_received += access.range.len,
        _ => stats.bytes_sent += access.range.len,
    }
}

#[inline]
fn first_word(values: View<'_>) -> u64 {
    let mut first = [0; 8];
    values.copy_to(&mut first);
    u64::from_le_bytes(first)
}

/// Applies one of our own atomics to a peer's mapped memory.
#[cfg_attr(feature = "fast-paths", inline(always))]
fn apply_mapped(
    form: Form,
    memory: ViewMut<'_>,
    inputs: [&[u8]; 2],
    results: &mut Buffer,
) -> Outcome {
    let (Form { op, datatype, .. }, [operands, compares]) = (form, inputs.map(View::from));
    let (cursor, mut first) = (Cursor::default(), [0; 8]);
    let inputs = Inputs { op, datatype, operands, compares };
    inputs.apply(memory, |at, old| {
        if form.fetches() {
            ViewMut::from(&mut first[..]).skip(at).copy_from(old);
        }
        if form.fetches() && !results.is_empty() {
            results.scatter(at, old, &cursor);
        }
    })?;
    Ok(form.fetches().then_some(u64::from_le_bytes(first)))
}
