//! A peer's writes, reads and atomics, served here.

use cambric_hal::{Access, AccessFault, Error, Route, View};

use super::bulk::count_remote;
use super::{Connection, Handled, Reject};
use crate::features::RDMA;
use crate::handles::{OpId, TransferId};
use crate::matching::{FREE_BYTES, Stored};
use crate::memory::{AtomicOp, Datatype, apply};
use crate::operation::Counted;
use crate::protocol::atomic::{BLOCK, ON_OPAQUE, decode, rights};
use crate::protocol::context::Context;
use crate::protocol::control::{Header, MAX_PAYLOAD};
use crate::protocol::transfer::{Bytes, Lane, Pin, Role, Stage};
use crate::wire::{
    AtomicRequest, Control, Iovs, Protocol, ReadRequest, Receipt, Refusal, WriteRequest,
};

impl Connection {
    /// Checks every range of an access before any of it is done.
    #[inline]
    fn check_targets(
        &self,
        cx: &Context<'_>,
        targets: &Iovs,
        len: u64,
        rights: Access,
    ) -> Result<(), Error> {
        if !cx.admits(self.contact) {
            return Err(AccessFault::Rights.into());
        }
        targets
            .as_slice()
            .iter()
            .try_for_each(|&range| cx.pools.regions.check(range, rights).map(drop))?;
        if targets.total().is_some_and(|total| total >= len) {
            Ok(())
        } else {
            Err(AccessFault::Range.into())
        }
    }

    /// Counts an access that is not served, and tells its initiator.
    #[cold]
    pub(super) fn refuse(&mut self, cx: &mut Context<'_>, id: Option<u32>, error: Error) {
        cx.endpoint.reporting.errors.count(error);
        if let Some(id) = id {
            self.queue_refusal(cx, id, error.into());
        }
    }

    /// Takes a record for serving a long access. If there is none, a Cambric peer asks again and
    /// any other is held back.
    fn serve(
        &mut self,
        cx: &mut Context<'_>,
        role: Role,
        peer_id: u32,
        len: u64,
        targets: &Iovs,
    ) -> Result<Option<TransferId>, Reject> {
        let transfers = &mut cx.pools.transfers;
        let has_room = transfers.served.in_use < transfers.served.limit;
        let Some((transfer, record)) =
            has_room.then(|| transfers.add(self.endpoint, OpId::NONE, role, len)).flatten()
        else {
            self.queue_refusal(cx, peer_id, Refusal::Retry);
            return if self.is_foreign() { Err(Reject::Later) } else { Ok(None) };
        };
        let regions = &cx.pools.regions;
        record.peer_id = Some(peer_id);
        record.bytes = Bytes::Ranges(targets.clone());
        record.is_opaque = RDMA
            && regions.opaque > 0
            && targets.as_slice().iter().any(|&range| regions.extent_of(range).kind().is_some());
        transfers.served.in_use += 1;
        transfers.served.high_water = transfers.served.high_water.max(transfers.served.in_use);
        self.attach(cx, transfer, Lane::Waiting);
        self.assign_id(cx, transfer);
        Ok(Some(transfer))
    }

    #[inline]
    pub(super) fn on_write(
        &mut self,
        cx: &mut Context<'_>,
        request: &WriteRequest,
        targets: &Iovs,
        sources: View<'_>,
        payload: View<'_>,
    ) -> Handled {
        let mut result = self.check_targets(cx, targets, request.len, Access::WRITE);
        if result.is_ok() && request.protocol != Protocol::Eager {
            return self.on_long_write(cx, request, targets, sources, payload);
        }
        if result.is_ok() && request.data.is_some() {
            self.check_room(cx, 0)?;
        }
        result = result.and_then(|()| write_ranges(cx, targets, payload));
        if let Err(error) = result {
            if request.data.is_some() {
                self.forfeit_immediate(cx);
            }
            self.refuse(cx, Some(request.send_id), error);
            return Ok(());
        }
        if request.receipt {
            self.queue_control(cx, Control::Receipt { send_id: request.send_id, message_id: 0 });
        }
        count_remote(cx, Counted::REMOTE_WRITES, targets.as_slice());
        request.data.map_or(Ok(()), |data| self.on_immediate(cx, data, request.len))
    }

    #[inline(never)]
    fn on_long_write(
        &mut self,
        cx: &mut Context<'_>,
        request: &WriteRequest,
        targets: &Iovs,
        sources: View<'_>,
        payload: View<'_>,
    ) -> Handled {
        let role = Role::ServeWrite { data: request.data };
        let Some(transfer) = self.serve(cx, role, request.send_id, request.len, targets)? else {
            // Its sender may have given it up by now, so each try is paid for.
            if request.data.is_some() {
                self.forfeit_immediate(cx);
            }
            return Ok(());
        };
        let (record, regions) = (&mut cx.pools.transfers[transfer], &mut cx.pools.regions);
        record.eager_len = payload.len() as u64;
        record.receipt = if request.receipt { Receipt::OnDelivery } else { Receipt::Never };
        if RDMA && request.protocol == Protocol::Read {
            // The region is kept while the device reads into it. If the device does not know it,
            // the read will be declined.
            if let [range] = *targets.as_slice()
                && let Ok((region, offset)) = regions.check(range, Access::WRITE)
                && let Some(registration) = regions.slab[region].registration(self.endpoint)
            {
                record.loan.pin = Pin::Region { key: registration.local_key };
                record.bytes = Bytes::Region { region, offset };
                regions.slab[region].users += 1;
            }
            self.begin_rdma(cx, transfer, Iovs::parse(sources));
        } else {
            self.clear_to_send(cx, transfer);
        }
        self.deposit(cx, transfer, 0, payload);
        Ok(())
    }

    #[inline]
    pub(super) fn on_read(
        &mut self,
        cx: &mut Context<'_>,
        request: ReadRequest,
        targets: &Iovs,
    ) -> Handled {
        let ReadRequest { recv_id, len, window } = request;
        if let Err(error) = self.check_targets(cx, targets, len, Access::READ) {
            self.refuse(cx, Some(recv_id), error);
            return Ok(());
        }
        // A few bytes fit the control queue, and so need no transfer.
        let (mut short, first) = ([0; FREE_BYTES], targets.at(0).unwrap_or_default());
        if len <= FREE_BYTES as u64
            && cx.pools.regions.readable(first).is_ok_and(|it| it.copy_to(&mut short) as u64 >= len)
        {
            let response = Control::ReadResponse { recv_id, send_id: self.take_id(), len };
            self.queue(cx, Header::Control(response), short.into(), len as usize);
            count_remote(cx, Counted::REMOTE_READS, &[]);
        } else if let Some(transfer) = self.serve(cx, Role::ServeRead, recv_id, len, targets)? {
            let granted = window.map_or(len, |window| len.min(window.into()));
            cx.pools.transfers[transfer].stage = Stage::Sending { granted, responds: true };
            self.move_to(cx, transfer, Lane::Bulk);
            self.schedule(cx);
        }
        Ok(())
    }

    /// Applies an atomic whose turn it is. `inputs` are its operands, then any compare values.
    #[inline]
    pub(super) fn serve_atomic(
        &mut self,
        cx: &mut Context<'_>,
        request: &AtomicRequest,
        targets: &Iovs,
        inputs: View<'_>,
    ) {
        let mut results = Stored::default();
        let (op, datatype, len) =
            match self.check_atomic(cx, request, targets, inputs, &mut results) {
                Ok(checked) => checked,
                Err(error) => return self.refuse(cx, request.answer_id, error),
            };
        let (regions, mut at) = (&mut cx.pools.regions, 0);
        while let Some(range) = targets.at(at as u64)
            && let Ok((region, offset)) = regions.check(range, Access::empty())
        {
            let count = BLOCK.min(range.len as usize);
            let [mut operands, mut compares, mut previous] = [[0; BLOCK]; 3];
            let compares = &mut compares[..if request.compares { count } else { 0 }];
            inputs.skip(at).copy_to(&mut operands[..count]);
            inputs.skip(len + at).copy_to(compares);
            let memory = regions.view_mut(region).skip(offset).take(count);
            if memory.is_empty() {
                // Memory that is read-only cannot change, so copying it reads it atomically.
                regions.view(region).skip(offset).copy_to(&mut previous[..count]);
            } else {
                apply(op, datatype, memory, &operands[..count], compares, &mut previous[..count])
                    .expect("alignment was checked");
            }
            if request.fetches {
                cx.pools.scratch.write(&mut results, at, previous[..count].into());
            }
            at += count;
        }
        match request.answer_id {
            Some(recv_id) if request.fetches => {
                let response = Control::AtomicResponse { recv_id, len: len as u64 };
                self.queue(cx, Header::Control(response), results, len)
            }
            Some(send_id) => {
                self.queue_control(cx, Control::Receipt { send_id, message_id: request.id })
            }
            None => {}
        }
        let kind = if request.fetches { Counted::REMOTE_READS } else { Counted::REMOTE_WRITES };
        count_remote(cx, kind, if op == AtomicOp::Read { &[] } else { targets.as_slice() });
    }

    /// Checks all of an atomic, and takes room for its results, before any of it is applied.
    #[inline]
    fn check_atomic(
        &self,
        cx: &mut Context<'_>,
        request: &AtomicRequest,
        targets: &Iovs,
        inputs: View<'_>,
        results: &mut Stored,
    ) -> Result<(AtomicOp, Datatype, usize), Error> {
        let (op, datatype) = decode(request)?;
        self.check_targets(cx, targets, 0, rights(op, request.fetches))?;
        let len =
            targets.total().and_then(|len| usize::try_from(len).ok()).ok_or(AccessFault::Range)?;
        let longest = match request.fetches && !self.is_foreign() {
            true => self.path.max_packet.clamp(Route::MIN_PACKET, MAX_PAYLOAD) - Control::MAX_LEN,
            false => MAX_PAYLOAD,
        };
        let is_short = op != AtomicOp::Read && inputs.len() >> u8::from(request.compares) < len;
        if is_short || len > longest {
            return Err(AccessFault::Range.into());
        }
        for &range in targets.as_slice() {
            let extent = cx.pools.regions.extent_of(range);
            if extent.kind().is_some() {
                return Err(ON_OPAQUE);
            } else if (extent.start().addr().get() | range.len as usize) & (datatype.size() - 1)
                != 0
            {
                return Err(AccessFault::Alignment.into());
            }
        }
        let fetched = if request.fetches { len as u64 } else { 0 };
        cx.pools.scratch.take(results, fetched).ok_or(Error::Busy("scratch"))?;
        Ok((op, datatype, len))
    }
}

/// Copies `bytes` into ranges that have been checked.
#[inline]
fn write_ranges(cx: &mut Context<'_>, targets: &Iovs, mut bytes: View<'_>) -> Result<(), Error> {
    let pools = &mut *cx.pools;
    for &range in targets.as_slice() {
        let copied = match pools.regions.writable(range)?.copy_from(bytes) {
            0 if RDMA => pools.bounce.copy(pools.regions.extent_of(range), bytes)?,
            copied => copied,
        };
        bytes = bytes.skip(copied);
    }
    Ok(())
}
