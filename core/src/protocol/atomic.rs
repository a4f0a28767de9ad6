//! Atomics at their initiator: one request, and one answer.

use cambric_hal::{Access, Device, Error, Full, PeerSlot, View, ViewMut};
use zerocopy::IntoBytes;

use super::Engine;
use super::access::Target;
use super::bytes::copy_into;
use super::ordering::{ATOMICS, MESSAGES};

use crate::events::{OpFlags, OperationKind, Options};
use crate::features::FAST_PATHS;
use crate::handles::Operation;
use crate::memory::{AtomicKind, AtomicOp, Buffer, Datatype, Element, Refused, apply};
use crate::wire::{Action, AtomicRequest, Brief, Header, Receipt};

/// Bytes applied at a time, through the stack.
pub(super) const BLOCK: usize = 64;
pub(super) const ON_OPAQUE: Error =
    Error::Unsupported("an atomic on memory that the CPU cannot touch");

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
                if fetches && !results.is_empty() {
                    results.view_mut(0).copy_from(bytes[..len].into());
                }
                let fetched = fetches.then_some(u128::from_le_bytes(bytes) as u64);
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

    pub(super) fn atomic_run(&self, session: u32) -> usize {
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
}
