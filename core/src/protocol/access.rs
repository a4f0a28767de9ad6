//! What writes, reads and atomics share: posting, the choice of how they travel, and counting.

use cambric_hal::{
    Access, AccessFault, Capabilities, Device, Error, Full, PeerSlot, Verdict, View,
};

use super::Engine;
use super::bytes::copy_into;
use super::credit::Allowance;
use super::send::Posted;
use super::transmit::{Progress, Word};
use crate::events::{Count, Counted, Lane, OpFlags, OperationKind, Options, Place, Quota, Step};
use crate::features::{COUNTERS, FAST_PATHS, RDMA};
use crate::handles::{Operation, Peer};
use crate::memory::{Buffer, DeviceKey, Refused, RemoteRegion};
use crate::wire::{Action, Control, Features, Iov, Iovs, Protocol, Refusal};

/// The place in a peer's memory that an access is aimed at.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub(crate) endpoint: u32,
    pub(crate) peer: Peer,
    pub(crate) region: &'a RemoteRegion,
    pub(crate) offset: u64,
}

impl Engine {
    /// Posts a write or a read. An injected write has its bytes in `copied`.
    #[inline(always)]
    pub(crate) fn post_access<D: Device>(
        &mut self,
        device: &mut D,
        kind: OperationKind,
        target: Target<'_>,
        mut buffer: Buffer,
        copied: &[&[u8]],
        options: &Options,
    ) -> Result<Operation, Refused> {
        let bytes = copied.first().map_or(buffer.view(0), |&bytes| bytes.into());
        let (is_plain, rights, action, payload) = match kind {
            OperationKind::Read => {
                (buffer.is_flat_and_writable(), Access::READ, Action::Read, View::EMPTY)
            }
            _ => (buffer.is_flat(), Access::WRITE, Action::Write, bytes),
        };
        let fits = copied.is_empty() || bytes.len() <= self.limits.inject_bytes as usize;
        let mut options = *options;
        if FAST_PATHS
            && is_plain
            && fits
            && let Some(clear) = self.clear_way(target, bytes.len(), rights, &options)
        {
            if let Some(mut memory) = self.mapped_range(device, clear) {
                match kind {
                    OperationKind::Read => buffer.view_mut(0).copy_from(memory.as_view()),
                    _ => memory.copy_from(payload),
                };
                return Ok(self.complete_mapped(clear, (kind, None), buffer, &options));
            }
            options = self.send_briefly(device, clear, (action, 0, 0), payload, &options);
        }
        self.queue_access(device, kind, target, buffer, copied, &options)
    }

    #[inline(never)]
    fn queue_access<D: Device>(
        &mut self,
        device: &mut D,
        kind: OperationKind,
        target: Target<'_>,
        buffer: Buffer,
        copied: &[&[u8]],
        options: &Options,
    ) -> Result<Operation, Refused> {
        let len = copied.first().map_or(buffer.len(), |bytes| bytes.len());
        let checked = match kind == OperationKind::Read && options.flags.has(OpFlags::DATA) {
            true => Err(Error::Invalid("a read carries no immediate data")),
            false => buffer.check(kind == OperationKind::Read),
        };
        let posted = checked.and_then(|()| {
            self.new_outgoing((target.endpoint, target.peer), kind, len, copied, options)
        });
        self.launch_access(
            device,
            posted,
            target,
            if kind == OperationKind::Read { Access::READ } else { Access::WRITE },
            buffer,
            options,
        )
    }

    /// Aims a new access and starts it. One that its descriptor rules out fails without a packet.
    #[inline]
    pub(super) fn launch_access<D: Device>(
        &mut self,
        device: &mut D,
        posted: Result<Posted, Error>,
        target: Target<'_>,
        access: Access,
        buffer: Buffer,
        options: &Options,
    ) -> Result<Operation, Refused> {
        let Ok(Posted { operation, session }) = posted else {
            return self.launch_with(device, posted, buffer, options);
        };
        let (op, region) = (operation.0.index(), target.region);
        let record = &mut self.ops[op];
        record.flags.insert(OpFlags::of_buffer(&buffer));
        let located = region.locate(target.offset, record.len, access);
        (record.remote, record.incarnation) =
            (Iovs::one(located.unwrap_or_default()), region.incarnation);
        record.device = region
            .device
            .map(|at| DeviceKey { address: at.address.wrapping_add(target.offset), ..at });
        (record.offset, record.rights) =
            (usize::try_from(target.offset).unwrap_or(usize::MAX), access);
        if let Some(session) = session.filter(|_| record.has(OpFlags::BRIEF)) {
            record.buffer.fill(buffer);
            self.await_answer(op, session);
            return Ok(operation);
        }
        let Err(fault) = located else { return self.launch_with(device, posted, buffer, options) };
        record.buffer.fill(buffer);
        record.flags.remove(OpFlags::DEADLINE);
        record.error = Some(fault.into());
        self.report(op);
        Ok(operation)
    }

    /// Does an access by loads and stores, if the peer's region is mapped here.
    #[inline]
    fn access_mapped<D: Device>(
        &mut self,
        device: &mut D,
        session: u32,
        op: u32,
    ) -> Option<Result<(), Error>> {
        let (state, record) = (&self.sessions[session], &self.ops[op]);
        if record.has(OpFlags::DATA | OpFlags::OPAQUE)
            || record.incarnation != state.epoch.incarnation
        {
            return None;
        }
        let len = record.len as usize;
        let mut memory = device
            .mapped(PeerSlot(session), record.device?.key, record.rights)?
            .skip(record.offset)
            .take(len);
        if memory.len() < len {
            return Some(Err(AccessFault::Range.into()));
        }
        let stats = &mut self.endpoints[state.endpoint].stats;
        *(if record.kind == OperationKind::Read {
            &mut stats.bytes_received
        } else {
            &mut stats.bytes_sent
        }) += record.len;
        match record.kind {
            OperationKind::Read => copy_into(&mut self.ops, op, 0, memory.as_view()),
            OperationKind::Write => {
                while !memory.is_empty() {
                    let copied = memory.copy_from(self.source(op, (len - memory.len()) as u64));
                    memory = memory.skip(copied);
                }
            }
            _ => return Some(self.apply_mapped(op, memory)),
        }
        Some(Ok(()))
    }

    /// Starts the first access in a session's lane.
    pub(super) fn send_access<D: Device>(
        &mut self,
        device: &mut D,
        session: u32,
        op: u32,
    ) -> Result<Progress, Full> {
        let (state, record) = (&self.sessions[session], &self.ops[op]);
        if record.incarnation.is_some() && record.incarnation != state.epoch.incarnation {
            self.finish(op, Err(AccessFault::Key.into()));
            return Ok(Progress::Made);
        }
        let (kind, has_data) = (record.kind, record.has(OpFlags::DATA));
        // A load or store must not overtake an atomic that is still in a packet.
        if state.offers(Capabilities::MAPPED)
            && state.epoch.accesses == 0
            && let Some(result) = self.access_mapped(device, session, op)
        {
            self.finish(op, result);
            return Ok(Progress::Made);
        }
        let epoch = &self.sessions[session].epoch;
        if epoch.has_full_window() || (has_data && self.allowance(session, 0) == Allowance::Wait) {
            return Ok(Progress::Waiting);
        }
        if !self.access_by_device(device, session, op) {
            let may_go = if kind == OperationKind::Write {
                self.load_source(op)
            } else {
                self.may_use_packets(op)
            };
            let is_sent = match kind {
                _ if !may_go => Ok(false),
                OperationKind::Write => self.request_write(device, session, op).map(|()| true),
                OperationKind::Read => self.request_read(device, session, op).map(|()| true),
                _ => self.request_atomic(device, session, op),
            };
            if !is_sent? {
                return Ok(Progress::Made);
            }
            self.name_anew(op, session);
            self.ops[op].flags.insert(OpFlags::IN_WINDOW);
            self.sessions[session].epoch.accesses += 1;
            self.move_to(op, Lane::Waiting);
        }
        self.ops[op].flags.insert(OpFlags::STARTED);
        self.sessions[session].epoch.credits -= u32::from(has_data);
        Ok(Progress::Made)
    }

    /// Hands a write or read to the device, if both ends can do it that way.
    fn access_by_device<D: Device>(&mut self, device: &mut D, session: u32, op: u32) -> bool {
        let (state, record) = (&self.sessions[session], &self.ops[op]);
        // A device moves at least a byte, and only from the user's own buffer.
        let is_suited = RDMA && record.len > 0 && !record.has(OpFlags::INLINE | OpFlags::STAGED);
        let Some(at) = record.device.filter(|_| is_suited) else { return false };
        let is_one_transfer = record.len <= state.route.max_transfer as u64;
        let is_able = match (record.kind, record.data()) {
            (OperationKind::Read, _) => self.can_read(session),
            (OperationKind::Write, None) => {
                state.offers(Capabilities::WRITE)
                    && (!state.is_foreign()
                        || state.epoch.features.contains(Features::DEVICE_WRITE))
            }
            (OperationKind::Write, Some(data)) => {
                state.epoch.features & (Features::DEVICE_WRITE | Features::UNSOLICITED_IMMEDIATES)
                    == Features::DEVICE_WRITE
                    && state.offers(Capabilities::WRITE_IMMEDIATE)
                    && is_one_transfer
                    && u32::try_from(data).is_ok()
            }
            _ => false,
        };
        if !is_able || self.pin(device, op, record.kind == OperationKind::Read).is_none() {
            return false;
        }
        let record = &mut self.ops[op];
        (record.remote, record.exchange.step) =
            (Iovs::one(Iov { address: at.address, len: record.len, key: at.key }), Step::Transfer);
        // It has no id, and the token says whose credit it takes, should it outlast the session.
        let epoch = &mut self.sessions[session].epoch;
        record.exchange.message_id = epoch.token;
        epoch.has_sent_immediate |= record.has(OpFlags::DATA);
        self.move_to(op, Lane::Bulk);
        true
    }

    /// The peer had no room for an access and has done nothing, so it goes first again.
    pub(super) fn retry_access(&mut self, op: u32) {
        self.unstart(op);
        self.unlink(op);
        let record = &mut self.ops[op];
        (record.place, record.exchange.sent) = (Place::Lane(Lane::Accesses), 0);
        let session = record.exchange.session;
        let state = &mut self.sessions[session];
        state.epoch.is_put_off = true;
        state.lanes[Lane::Accesses as usize].push_front(&mut self.ops.slab, op);
        self.schedule(session);
    }

    /// Checks every range of a peer's access before any of it is done.
    #[inline]
    pub(super) fn check_targets(
        &self,
        session: u32,
        targets: &Iovs,
        len: u64,
        access: Access,
    ) -> Result<(), Error> {
        if !self.takes_messages_from(session) {
            return Err(AccessFault::Rights.into());
        }
        targets.as_slice().iter().try_for_each(|&iov| self.regions.check(iov, access).map(drop))?;
        if targets.total().is_some_and(|total| total >= len) {
            Ok(())
        } else {
            Err(AccessFault::Range.into())
        }
    }

    /// Tells a peer that its access is not served. A foreign peer cannot be told.
    #[cold]
    pub(super) fn refuse(&mut self, session: u32, id: Option<u32>, refusal: Refusal) {
        let state = &self.sessions[session];
        if refusal != Refusal::Retry {
            self.endpoints[state.endpoint].stats.errors.count(refusal.into());
        }
        if let Some(id) = id.filter(|_| !state.is_foreign()) {
            self.note(session, Word::Control(Control::Refused { id, refusal }));
        }
    }

    /// Counts a peer's access that has been served. A region's counter counts only changes.
    #[inline]
    pub(super) fn count_remote(&mut self, endpoint: u32, counted: Counted, changed: &[Iov]) {
        self.count(endpoint, counted, true);
        if COUNTERS && self.regions.counted > 0 {
            for &iov in changed {
                let region = self
                    .regions
                    .check(iov, Access::empty())
                    .map(|(region, _)| &self.regions.slab[region]);
                if let Some(counter) = region.ok().and_then(|region| region.counter) {
                    self.add_count(counter.0.index(), Count { successes: 1, errors: 0 });
                }
            }
        }
    }

    pub(super) fn count_served(&mut self, op: u32) {
        let record = &self.ops[op];
        match record.kind {
            OperationKind::Read => self.count_remote(record.endpoint, Counted::REMOTE_READS, &[]),
            _ => self.count_remote(
                record.endpoint,
                Counted::REMOTE_WRITES,
                record.remote.clone().as_slice(),
            ),
        }
    }

    /// Takes a record for serving a peer's read or long write.
    #[inline]
    pub(super) fn new_response(
        &mut self,
        session: u32,
        kind: OperationKind,
        peer_name: u32,
        len: u64,
        targets: Iovs,
    ) -> Option<u32> {
        let (operation, record) = self.ops.acquire(Quota::Responses, kind, OpFlags::STARTED)?;
        let (op, state) = (operation.0.index(), &self.sessions[session]);
        (record.endpoint, record.peer, record.len, record.remote) =
            (state.endpoint, state.peer, len, targets);
        self.attach(op, session);
        self.name_anew(op, session);
        let exchange = &mut self.ops[op].exchange;
        (exchange.peer_name, exchange.protocol) = (Some(peer_name), Protocol::Long);
        Some(op)
    }

    /// There is no record for an access: a Cambric peer asks again, and any other is held back.
    pub(super) fn put_off(&mut self, session: u32, id: u32) -> Verdict {
        self.refuse(session, Some(id), Refusal::Retry);
        if self.sessions[session].is_foreign() { Verdict::Later } else { Verdict::Taken }
    }
}
