//! Atomics: one request, applied in the order posted, and one answer.

use cambric_hal::{
    Access, AccessFault, Device, Error, Full, PeerSlot, Route, Verdict, View, ViewMut,
};
use zerocopy::IntoBytes;

use super::Engine;
use super::access::Target;
use super::bytes::copy_into;
use super::ordering::{ATOMICS, MESSAGES, sequence};

use super::transmit::{MAX_NOTE_PAYLOAD, Word};
use crate::events::{Counted, OpFlags, OperationKind, Options};
use crate::features::FAST_PATHS;
use crate::handles::Operation;
use crate::matching::{Content, Stored};
use crate::memory::{AtomicKind, AtomicOp, Buffer, Datatype, Element, Refused, apply};
use crate::wire::{Action, AtomicRequest, Brief, Control, Header, Iovs, Receipt};

/// Bytes applied at a time, through the stack.
const BLOCK: usize = 64;
const ON_OPAQUE: Error = Error::Unsupported("an atomic on memory that the CPU cannot touch");

/// An atomic operation on one value or a vector of them. Each value changes atomically.
///
/// ```
/// # use cambric_core::{Atomic, AtomicOp};
/// let fetch_add = Atomic::fetch(AtomicOp::Sum, &[1u64]);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Atomic<'a> {
    kind: AtomicKind,
    op: AtomicOp,
    datatype: Datatype,
    operands: &'a [u8],
    compares: &'a [u8],
}

impl<'a> Atomic<'a> {
    /// The most bytes of operands. With any compare values they must also fit the limit on inject
    /// bytes and, with a 52-byte header, one packet.
    pub const MAX_LEN: usize = 1024;

    /// Applies `op` with each operand.
    #[inline]
    pub fn apply<T: Element>(op: AtomicOp, operands: &'a [T]) -> Self {
        Self::untyped(AtomicKind::Plain, op, T::DATATYPE, operands.as_bytes(), &[])
    }

    /// Applies `op` and fetches the old values. To read, only the number of operands matters.
    #[inline]
    pub fn fetch<T: Element>(op: AtomicOp, operands: &'a [T]) -> Self {
        Self::untyped(AtomicKind::Fetch, op, T::DATATYPE, operands.as_bytes(), &[])
    }

    /// Stores each operand where the comparison holds, and fetches the old values.
    #[inline]
    pub fn compare<T: Element>(op: AtomicOp, operands: &'a [T], compares: &'a [T]) -> Self {
        Self::untyped(
            AtomicKind::Compare,
            op,
            T::DATATYPE,
            operands.as_bytes(),
            compares.as_bytes(),
        )
    }

    /// Any of the above, for a type that is known only at run time.
    #[inline]
    pub fn untyped(
        kind: AtomicKind,
        op: AtomicOp,
        datatype: Datatype,
        operands: &'a [u8],
        compares: &'a [u8],
    ) -> Self {
        Self { kind, op, datatype, operands, compares }
    }

    #[inline(always)]
    fn check(&self, results: &Buffer, options: &Options) -> Result<(), Error> {
        let len = self.operands.len();
        let compares = if self.kind == AtomicKind::Compare { len } else { 0 };
        Err(match () {
            _ if !self.op.is_valid(self.datatype, self.kind) => {
                Error::Unsupported("this atomic operation on this type")
            }
            _ if len == 0 || !len.is_multiple_of(self.datatype.size()) => {
                Error::Invalid("an atomic needs one or more whole operands")
            }
            _ if self.compares.len() != compares => {
                Error::Invalid("a comparing atomic needs one compare value for each operand")
            }
            _ if len > Self::MAX_LEN => {
                Error::Limit("an atomic has at most 1,024 bytes of operands")
            }
            _ if options.flags.has(OpFlags::DATA) => {
                Error::Unsupported("immediate data on an atomic")
            }
            _ if results.is_opaque() => ON_OPAQUE,
            _ if self.kind == AtomicKind::Plain => return Ok(()),
            _ if results.len() < len && !(results.is_empty() && len <= 8) => {
                Error::Invalid("the buffer is too short for the values fetched")
            }
            _ => return results.check(!results.is_empty()),
        })
    }
}

#[inline]
pub(super) fn rights(op: AtomicOp, fetches: bool) -> Access {
    match (op, fetches) {
        (AtomicOp::Read, _) => Access::READ,
        (_, true) => Access::all(),
        (_, false) => Access::WRITE,
    }
}

/// What a request asks for, if that is valid.
#[inline(always)]
pub(super) fn decode(request: &AtomicRequest) -> Result<(AtomicOp, Datatype), Error> {
    let kind = match (request.compares, request.fetches) {
        (true, _) => AtomicKind::Compare,
        (_, true) => AtomicKind::Fetch,
        _ => AtomicKind::Plain,
    };
    let decoded = AtomicOp::from_code(request.op).zip(Datatype::from_code(request.datatype));
    decoded
        .filter(|&(op, datatype)| op.is_valid(datatype, kind))
        .ok_or(Error::Unsupported("this atomic operation"))
}

/// Where a request's payload is.
#[derive(Clone, Copy)]
enum Payload<'a> {
    Packet(View<'a>),
    Stored { arrival: u32, start: usize, len: usize },
}

impl Engine {
    #[inline(always)]
    pub(crate) fn post_atomic<D: Device>(
        &mut self,
        device: &mut D,
        target: Target<'_>,
        atomic: Atomic<'_>,
        mut results: Buffer,
        options: &Options,
    ) -> Result<Operation, Refused> {
        let Atomic { op, datatype, operands, compares, .. } = atomic;
        let (kind, action) = match atomic.kind {
            AtomicKind::Plain => (OperationKind::Atomic, Action::Atomic),
            AtomicKind::Fetch => (OperationKind::Fetch, Action::Fetch),
            AtomicKind::Compare => (OperationKind::Fetch, Action::Compare),
        };
        let (len, total, fetches) =
            (operands.len(), operands.len() + compares.len(), kind == OperationKind::Fetch);
        let (mut bytes, mut options) = ([0; Brief::MAX_BYTES], *options);
        if FAST_PATHS
            && total <= bytes.len().min(self.limits.inject_bytes as usize)
            && results.is_flat_and_writable()
            && atomic.check(&results, &options).is_ok()
            && let Some(clear) = self.clear_way(target, len, rights(op, fetches), &options)
        {
            if let Some(memory) = self.mapped_range(device, clear)
                && apply(op, datatype, memory, operands, compares, &mut bytes).is_ok()
            {
                let fetched = fetches.then(|| {
                    results.view_mut(0).copy_from(bytes[..len].into());
                    u128::from_le_bytes(bytes) as u64
                });
                return Ok(self.complete_mapped(clear, (kind, fetched), results, &options));
            }
            bytes[..len].copy_from_slice(operands);
            bytes[len..total].copy_from_slice(compares);
            let what = (action, datatype as u8, op as u8);
            options = self.send_briefly(device, clear, what, bytes[..total].into(), &options);
        }
        self.queue_atomic(device, target, atomic, results, &options)
    }

    #[inline(never)]
    fn queue_atomic<D: Device>(
        &mut self,
        device: &mut D,
        target: Target<'_>,
        atomic: Atomic<'_>,
        results: Buffer,
        options: &Options,
    ) -> Result<Operation, Refused> {
        let (fetches, compares) =
            (atomic.kind != AtomicKind::Plain, atomic.kind == AtomicKind::Compare);
        let (kind, copied) = (
            if fetches { OperationKind::Fetch } else { OperationKind::Atomic },
            [atomic.operands, atomic.compares],
        );
        let posted = atomic.check(&results, options).and_then(|()| {
            self.new_outgoing(
                (target.endpoint, target.peer),
                kind,
                atomic.operands.len(),
                &copied,
                options,
            )
        });
        if let Ok(posted) = &posted {
            let (datatype, op) = (atomic.datatype as u32, atomic.op as u32);
            self.ops[posted.operation.0.index()].atomic =
                AtomicRequest { id: 0, answer_id: None, datatype, op, fetches, compares };
        }
        self.launch_access(device, posted, target, rights(atomic.op, fetches), results, options)
    }

    fn atomic_run(&self, session: u32) -> usize {
        if self.sessions[session].is_foreign() { MESSAGES } else { ATOMICS }
    }

    /// Sends the request, unless it fails for not fitting a packet.
    pub(super) fn request_atomic<D: Device>(
        &mut self,
        device: &mut D,
        session: u32,
        op: u32,
    ) -> Result<bool, Full> {
        let (state, record, run) =
            (&self.sessions[session], &self.ops[op], self.atomic_run(session));
        let payload = self.source(op, 0);
        if payload.len() > state.max_packet() - AtomicRequest::LEN {
            self.finish(op, Err(Error::Limit("an atomic must fit one packet of its route")));
            return Ok(false);
        }
        let id = state.epoch.next_id[run];
        let mut header = Header::new();
        AtomicRequest { id, answer_id: Some(self.next_name(session)), ..record.atomic }.emit(
            state.epoch.outbound,
            record.remote.as_slice()[0],
            &mut header,
        );
        device.send(PeerSlot(session), header.as_bytes(), payload, true)?;
        self.count_sent(state.endpoint, payload.len());
        self.sessions[session].epoch.next_id[run] = id.wrapping_add(1);
        let record = &mut self.ops[op];
        record.exchange.sent = record.len;
        record.exchange.receipt =
            if record.kind == OperationKind::Atomic { Receipt::OnDelivery } else { Receipt::Never };
        Ok(true)
    }

    pub(super) fn on_atomic_response(&mut self, session: u32, recv_id: u32, values: View<'_>) {
        let is_awaited = |&op: &u32| {
            self.ops[op].kind == OperationKind::Fetch && self.ops[op].len == values.len() as u64
        };
        let Some(op) = self.named(session, recv_id).filter(is_awaited) else {
            return self.drop_packet(session);
        };
        self.keep_fetched(op, 0, values);
        self.finish(op, Ok(()));
    }

    #[inline]
    pub(super) fn keep_fetched(&mut self, op: u32, offset: usize, values: View<'_>) {
        if offset == 0 {
            let mut first = [0; 8];
            values.copy_to(&mut first);
            self.ops[op].set_data(Some(u64::from_le_bytes(first)));
        }
        copy_into(&mut self.ops, op, offset as u64, values);
    }

    /// Applies one of our own atomics to a peer's mapped memory.
    #[inline]
    pub(super) fn apply_mapped(&mut self, op: u32, mut memory: ViewMut<'_>) -> Result<(), Error> {
        let (request, len) = (self.ops[op].atomic, memory.len());
        let (atomic_op, datatype) = decode(&request)?;
        for at in (0..len).step_by(BLOCK) {
            let (record, count, mut previous) = (&self.ops[op], BLOCK.min(len - at), [0; BLOCK]);
            let copied = if record.has(OpFlags::STAGED) {
                self.staging.get(record.staged).unwrap_or_default()
            } else {
                &record.inline
            };
            let compares = if request.compares { &copied[len + at..][..count] } else { &[] };
            apply(
                atomic_op,
                datatype,
                memory.reborrow().skip(at).take(count),
                &copied[at..][..count],
                compares,
                &mut previous[..count],
            )?;
            if request.fetches {
                self.keep_fetched(op, at, previous[..count].into());
            }
        }
        Ok(())
    }

    pub(super) fn on_atomic(
        &mut self,
        session: u32,
        request: AtomicRequest,
        targets: View<'_>,
        payload: View<'_>,
    ) -> Verdict {
        let run = self.atomic_run(session);
        match self.ahead(session, run, request.id) {
            Some(0) => {
                self.serve_atomic(
                    session,
                    &request,
                    &Iovs::parse(targets),
                    Payload::Packet(payload),
                );
                self.pass_turn(session, run);
            }
            Some(_) if self.arrivals.find(session, sequence(run, request.id)).is_none() => {
                return self.keep_early_atomic(session, request, targets, payload);
            }
            _ => self.drop_packet(session),
        }
        Verdict::Taken
    }

    #[cold]
    fn keep_early_atomic(
        &mut self,
        session: u32,
        request: AtomicRequest,
        targets: View<'_>,
        payload: View<'_>,
    ) -> Verdict {
        let (run, len) = (self.atomic_run(session), targets.len() + payload.len());
        let is_foreign = self.sessions[session].is_foreign();
        // Twice the window, since a peer stops counting an atomic that has timed out.
        let is_in_window = is_foreign
            || self.sessions[session].epoch.early[run] / 2 < self.limits.accesses_per_peer;
        let Some(arrival) =
            is_in_window.then(|| self.new_arrival(session, Content::RefusedAtomic)).flatten()
        else {
            return self.no_room(session);
        };
        match self.scratch.take(len as u64) {
            Some(mut stored) => {
                self.scratch.write(&mut stored, 0, targets);
                self.scratch.write(&mut stored, targets.len(), payload);
                let record = &mut self.arrivals[arrival];
                (record.content, record.stored, record.prefix) =
                    (Content::Atomic { request, len: len as u32 }, stored, targets.len() as u8);
            }
            None if is_foreign => {
                self.release_arrival(arrival);
                return Verdict::Later;
            }
            None => self.refuse(session, request.answer_id, Error::Busy("scratch").into()),
        }
        self.open_arrival(arrival, run, request.id, true);
        Verdict::Taken
    }

    pub(super) fn serve_stored_atomic(&mut self, arrival: u32) {
        let record = &self.arrivals[arrival];
        if let Content::Atomic { request, len } = record.content {
            let (start, mut targets) = (usize::from(record.prefix), [0; Iovs::MAX_LEN]);
            self.scratch.read(&record.stored, 0, &mut targets[..start]);
            let payload = Payload::Stored { arrival, start, len: len as usize - start };
            self.serve_atomic(
                record.session,
                &request,
                &Iovs::parse(targets[..start].into()),
                payload,
            );
        }
        self.release_arrival(arrival);
    }

    #[inline]
    fn serve_atomic(
        &mut self,
        session: u32,
        request: &AtomicRequest,
        targets: &Iovs,
        payload: Payload<'_>,
    ) {
        let (op, datatype, len, mut results) =
            match self.check_atomic(session, request, targets, payload) {
                Ok(checked) => checked,
                Err(error) => return self.refuse(session, request.answer_id, error.into()),
            };
        let mut at = 0;
        while let Some(iov) = targets.at(at as u64) {
            let count = BLOCK.min(iov.len as usize);
            let [mut operands, mut compares, mut previous] = [[0; BLOCK]; 3];
            self.read_payload(payload, at, &mut operands[..count]);
            let compares = &mut compares[..if request.compares { count } else { 0 }];
            self.read_payload(payload, len + at, compares);
            if let Ok((region, offset)) = self.regions.check(iov, Access::empty()) {
                let memory = self.regions.view_mut(region).skip(offset).take(count);
                if memory.is_empty() {
                    // Memory that is read-only cannot change, so copying it reads it atomically.
                    self.regions.view(region).skip(offset).copy_to(&mut previous[..count]);
                } else {
                    apply(
                        op,
                        datatype,
                        memory,
                        &operands[..count],
                        compares,
                        &mut previous[..count],
                    )
                    .expect("alignment was checked");
                }
            }
            if request.fetches {
                self.scratch.write(&mut results, at, previous[..count].into());
            }
            at += count;
        }
        match request.answer_id {
            Some(recv_id) if request.fetches => self.note_with(
                session,
                Word::Control(Control::AtomicResponse { recv_id, len: len as u64 }),
                results,
                len,
            ),
            Some(send_id) => self
                .note(session, Word::Control(Control::Receipt { send_id, message_id: request.id })),
            None => {}
        }
        let counted = if request.fetches { Counted::REMOTE_READS } else { Counted::REMOTE_WRITES };
        self.count_remote(
            self.sessions[session].endpoint,
            counted,
            if op == AtomicOp::Read { &[] } else { targets.as_slice() },
        );
    }

    /// Checks all of an atomic, and takes room for its results, before any of it is applied.
    #[inline]
    fn check_atomic(
        &mut self,
        session: u32,
        request: &AtomicRequest,
        targets: &Iovs,
        payload: Payload<'_>,
    ) -> Result<(AtomicOp, Datatype, usize, Stored), Error> {
        let (op, datatype) = decode(request)?;
        self.check_targets(session, targets, 0, rights(op, request.fetches))?;
        let longest =
            MAX_NOTE_PAYLOAD.min(self.sessions[session].max_packet().max(Route::MIN_PACKET));
        let len =
            targets.total().and_then(|len| usize::try_from(len).ok()).ok_or(AccessFault::Range)?;
        let carried = match payload {
            Payload::Packet(view) => view.len(),
            Payload::Stored { len, .. } => len,
        };
        let is_short = op != AtomicOp::Read && carried / (1 + usize::from(request.compares)) < len;
        if is_short
            || (request.fetches
                && len > longest - Control::MAX_LEN
                && !self.sessions[session].is_foreign())
            || len > MAX_NOTE_PAYLOAD
        {
            return Err(AccessFault::Range.into());
        }
        for &iov in targets.as_slice() {
            let (region, offset) = self.regions.check(iov, Access::empty())?;
            let extent = self.regions.extent(region);
            if extent.kind().is_some() {
                return Err(ON_OPAQUE);
            }
            let start = extent.skip(offset).start().addr().get();
            if (start | iov.len as usize) & (datatype.size() - 1) != 0 {
                return Err(AccessFault::Alignment.into());
            }
        }
        let results = self
            .scratch
            .take(if request.fetches { len as u64 } else { 0 })
            .ok_or(Error::Busy("scratch"))?;
        Ok((op, datatype, len, results))
    }

    #[inline]
    fn read_payload(&self, payload: Payload<'_>, offset: usize, target: &mut [u8]) {
        match payload {
            _ if target.is_empty() => {}
            Payload::Packet(view) => drop(view.skip(offset).copy_to(target)),
            Payload::Stored { arrival, start, .. } => {
                self.scratch.read(&self.arrivals[arrival].stored, start + offset, target)
            }
        }
    }
}
