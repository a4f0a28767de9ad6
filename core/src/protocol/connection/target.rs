//! A peer's writes, reads and atomics, served here.

use cambric_hal::{Access, AccessFault, Error, Route, View};

use super::bulk::count_remote;
use super::{Connection, Handled, Reject};
use crate::features::RDMA;
use crate::handles::{OpId, TransferId};
use crate::matching::{FREE_BYTES, Stored};
use crate::memory::{AtomicOp, Inputs};
use crate::operation::Counted;
use crate::protocol::atomic::{Form, ON_OPAQUE};
use crate::protocol::context::Context;
use crate::protocol::control::{Header, MAX_PAYLOAD};
use crate::protocol::pools::Pools;
use crate::protocol::transfer::{Bytes, Lane, Pin, Role, Stage};
use crate::wire::{
    AtomicRequest, Control, Iov, Iovs, Protocol, ReadRequest, Receipt, Refusal, Targets,
    WriteRequest,
};

impl Connection {
    /// Checks all of an access before any of it is done, but for its first `unchecked` ranges.
    /// Using a range checks it too.
    #[cfg_attr(feature = "fast-paths", inline)]
    fn check_targets(
        &self,
        cx: &Context<'_>,
        targets: impl Iterator<Item = Iov>,
        unchecked: usize,
        (len, rights): (u64, Access),
    ) -> Result<(), AccessFault> {
        if !cx.admits(self.contact) {
            return Err(AccessFault::Rights);
        }
        let mut total = 0_u64;
        for (index, range) in targets.enumerate() {
            if index >= unchecked {
                cx.pools.regions.check(range, rights)?;
            }
            total = total.saturating_add(range.len);
        }
        if total >= len { Ok(()) } else { Err(AccessFault::Range) }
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
        targets: &Targets,
    ) -> Result<Option<TransferId>, Reject> {
        let rights = if matches!(role, Role::ServeRead) { Access::READ } else { Access::WRITE };
        if let Err(fault) =
            self.check_targets(cx, targets.as_slice().iter().copied(), 0, (len, rights))
        {
            self.refuse(cx, Some(peer_id), fault.into());
            return Ok(None);
        }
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
        record.regions_added = regions.added;
        record.is_opaque = RDMA
            && regions.opaque > 0
            && targets.as_slice().iter().any(|&range| regions.extent_of(range).kind().is_some());
        transfers.served.in_use += 1;
        transfers.served.high_water = transfers.served.high_water.max(transfers.served.in_use);
        self.attach(cx, transfer, Lane::Waiting);
        self.assign_id(cx, transfer);
        Ok(Some(transfer))
    }

    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub(super) fn on_write(
        &mut self,
        cx: &mut Context<'_>,
        request: WriteRequest,
        targets: View<'_>,
        sources: View<'_>,
        payload: View<'_>,
    ) -> Handled {
        if request.protocol != Protocol::Eager {
            return self.on_long_write(
                &mut cx.reborrow(),
                &{ request },
                &Targets::parse(targets),
                sources,
                payload,
            );
        }
        if request.data.is_some() {
            self.check_room(cx, 0)?;
        }
        let written =
            match self.check_targets(cx, Iov::all(targets), 1, (request.len, Access::WRITE)) {
                Ok(()) => write_ranges(cx, targets, payload),
                Err(fault) => Err(fault.into()),
            };
        if let Err(error) = written {
            let cx = &mut cx.reborrow();
            if request.data.is_some() {
                self.forfeit_immediate(cx);
            }
            self.refuse(cx, Some(request.send_id), error);
            return Ok(());
        }
        if request.receipt {
            self.queue_control(cx, Control::Receipt { send_id: request.send_id, message_id: 0 });
        }
        count_remote(cx, Counted::REMOTE_WRITES, Iov::all(targets));
        request.data.map_or(Ok(()), |data| self.on_immediate(&mut cx.reborrow(), data, request.len))
    }

    #[inline(never)]
    fn on_long_write(
        &mut self,
        cx: &mut Context<'_>,
        request: &WriteRequest,
        targets: &Targets,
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
                && regions.slab[region].has_device_key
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

    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub(super) fn on_read(
        &mut self,
        cx: &mut Context<'_>,
        ReadRequest { recv_id, len, window }: ReadRequest,
        targets: View<'_>,
    ) -> Handled {
        // A few bytes fit the control queue, and so need no transfer.
        let mut short = [0; FREE_BYTES];
        if len <= FREE_BYTES as u64
            && targets.len() == Iov::LEN
            && self.check_targets(cx, Iov::all(targets), 1, (len, Access::READ)).is_ok()
            && let Some(Ok(bytes)) =
                Iov::all(targets).next().map(|it| cx.pools.regions.readable(it))
            && bytes.copy_to(&mut short) as u64 >= len
        {
            let response = Control::ReadResponse { recv_id, send_id: self.take_id(), len };
            self.queue(cx, Header::Control(response), short.into(), len as usize);
            count_remote(cx, Counted::REMOTE_READS, []);
        } else if let cx = &mut cx.reborrow()
            && let Some(transfer) =
                self.serve(cx, Role::ServeRead, recv_id, len, &Targets::parse(targets))?
        {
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
        targets: View<'_>,
        inputs: View<'_>,
    ) {
        let mut results = Stored::default();
        let (op, len) = match self.apply_atomic(cx, request, targets, inputs, &mut results) {
            Ok(applied) => applied,
            Err(error) => return self.refuse(cx, request.answer_id, error),
        };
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
        count_remote(cx, kind, Iov::all(targets).filter(|_| op != AtomicOp::Read));
    }

    /// Checks all of an atomic, and takes room for its results, before any of it is applied.
    #[inline]
    fn apply_atomic(
        &self,
        cx: &mut Context<'_>,
        request: &AtomicRequest,
        targets: View<'_>,
        inputs: View<'_>,
        results: &mut Stored,
    ) -> Result<(AtomicOp, usize), Error> {
        let form @ Form { op, datatype, .. } = Form::of(request)?;
        if !cx.admits(self.contact) {
            return Err(AccessFault::Rights.into());
        }
        let Pools { regions, scratch, .. } = &mut *cx.pools;
        let (mut places, mut len) = (heapless::Vec::<_, { Iovs::MAX }>::new(), 0_usize);
        for range in Iov::all(targets) {
            let (region, offset) = regions.check(range, form.rights())?;
            let extent = regions.extent(region).skip(offset);
            if extent.kind().is_some() {
                return Err(ON_OPAQUE);
            } else if (extent.addresses().start | range.len as usize) & (datatype.size() - 1) != 0 {
                return Err(AccessFault::Alignment.into());
            }
            _ = places.push((region, offset, range.len as usize));
            len = len.saturating_add(range.len as usize);
        }
        let longest = match request.fetches && !self.is_foreign() {
            true => self.path.max_packet.clamp(Route::MIN_PACKET, MAX_PAYLOAD) - Control::MAX_LEN,
            false => MAX_PAYLOAD,
        };
        let is_short = op != AtomicOp::Read && inputs.len() >> u8::from(request.compares) < len;
        if is_short || len > longest {
            return Err(AccessFault::Range.into());
        }
        let fetched = if request.fetches { len as u64 } else { 0 };
        scratch.take(results, fetched).ok_or(Error::Busy("scratch"))?;
        let mut start = 0;
        for &(region, offset, count) in &places {
            let mut keep =
                |at, old: View<'_>| scratch.write(results, start + at, old.take(fetched as usize));
            let (operands, compares) = (inputs.skip(start), inputs.skip(len + start));
            match regions.view_mut(region).skip(offset).take(count) {
                // Memory that is read-only cannot change, so copying it reads it atomically.
                memory if memory.is_empty() => {
                    keep(0, regions.view(region).skip(offset).take(count))
                }
                memory => Inputs { op, datatype, operands, compares }.apply(memory, keep)?,
            }
            start += count;
        }
        Ok((op, len))
    }
}

#[cfg_attr(feature = "fast-paths", inline)]
fn write_ranges(cx: &mut Context<'_>, targets: View<'_>, mut bytes: View<'_>) -> Result<(), Error> {
    let pools = &mut *cx.pools;
    for range in Iov::all(targets) {
        let copied = match pools.regions.writable(range)?.copy_from(bytes) {
            0 if RDMA => pools.bounce.copy(pools.regions.extent_of(range), bytes)?,
            copied => copied,
        };
        bytes = bytes.skip(copied);
    }
    Ok(())
}
