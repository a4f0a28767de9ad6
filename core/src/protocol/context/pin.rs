//! Every promise to a device that memory will stay, and the keeping of it.
//!
//! Each promise is counted in a transfer's [`Loan`](crate::protocol::transfer::Loan), and
//! [`Context::end`] keeps the buffer until the loan is over.

#![allow(unsafe_code)]

use core::ptr::NonNull;

use cambric_hal::{
    Access, Device, Direction, Error, Full, Lent, PeerSlot, Rdma, Registration, Token, WithRdma,
};

use super::Context;
use crate::features::{NEED_RDMA, RDMA};
use crate::handles::{OpId, TransferId};
use crate::memory::{
    BufferTraits, Cached, DeviceKey, Extent, MAX_BOUNCED, PeerToPeer, Purpose, Tenure,
};
use crate::protocol::transfer::{Pin, Role};
use crate::wire::{Header, Iov};

impl Context<'_> {
    /// Registers a transfer's buffer for our own device, once, and returns its local key.
    pub(in crate::protocol) fn pin(
        &mut self,
        rdma: &mut dyn Rdma,
        transfer: TransferId,
        writable: bool,
    ) -> Option<u64> {
        let transfer = self.pin_holder(transfer)?;
        if self.pools.transfers[transfer].loan.pin == Pin::None {
            let pin = self.register_locally(rdma, transfer, writable);
            self.pools.transfers[transfer].loan.pin = pin.unwrap_or(Pin::Failed);
        }
        self.pools.transfers[transfer].loan.pin.key()
    }

    /// One registration of a batch's buffer serves all of its parts.
    fn pin_holder(&mut self, transfer: TransferId) -> Option<TransferId> {
        let record = &self.pools.transfers[transfer];
        let part = record.op.some().filter(|_| record.is_outgoing());
        let Some(batch) = part.and_then(|op| self.pools.ops[op].parent()) else {
            return Some(transfer);
        };
        let op = &mut self.pools.ops[batch.id()];
        if op.transfer == TransferId::NONE {
            let len = op.buffer.len() as u64;
            op.transfer =
                self.pools.transfers.add(op.endpoint, batch.id(), Role::Registration, len)?.0;
        }
        Some(op.transfer)
    }

    fn register_locally(
        &mut self,
        rdma: &mut dyn Rdma,
        transfer: TransferId,
        writable: bool,
    ) -> Option<Pin> {
        let purpose = if writable { Purpose::Sink } else { Purpose::Source };
        if let Some((cached, keys)) = self.register_cached(rdma, transfer, purpose) {
            return Some(Pin::Cached { key: keys.local_key, cached });
        }
        let record = &self.pools.transfers[transfer];
        let is_short = !record.is_opaque && record.len <= MAX_BOUNCED as u64;
        let role = record.role;
        match role {
            // The device copies packets through buffers of its own.
            Role::Send { .. } if is_short => return None,
            Role::Access(access) if is_short && access.device.is_none() => return None,
            Role::Access(_)
                if is_short && let Some(pin) = self.bounce(rdma, transfer, writable) =>
            {
                return Some(pin);
            }
            _ => {}
        }
        let memory = self.registrable(transfer)?.describe(writable, Access::empty()).ok()?;
        // SAFETY: the operation owns the bytes until `unpin` has deregistered them.
        Some(Pin::Own { key: unsafe { rdma.register(memory) }.ok()?.local_key })
    }

    /// The bytes of an operation's transfer, if the device may be asked to register them.
    fn registrable(&self, transfer: TransferId) -> Option<Extent<'_>> {
        let record = &self.pools.transfers[transfer];
        let bytes = record.op.some().map(|_| self.pools.extent(transfer, 0))?;
        Some(bytes.take(record.len as usize)).filter(|&it| self.is_for_device(it))
    }

    /// Whether the endpoint's device may be asked to register these bytes.
    fn is_for_device(&self, bytes: Extent<'_>) -> bool {
        let is_disabled = self.endpoint.options.peer_to_peer == PeerToPeer::Disabled;
        bytes.len() > 0 && !(is_disabled && bytes.kind().is_some())
    }

    /// The operation whose buffer holds a transfer's bytes.
    fn owner(&self, transfer: TransferId) -> OpId {
        let op = self.pools.transfers[transfer].op;
        self.pools.ops[op].span(op).0
    }

    /// The region that a transfer's bytes lie in.
    fn region_of(&self, transfer: TransferId, writable: bool) -> Option<u32> {
        let bytes = self.registrable(transfer)?;
        let traits = self.pools.ops[self.owner(transfer)].buffer.traits();
        let is_sole_owner =
            traits & (BufferTraits::WRITABLE | BufferTraits::ALIASED) == BufferTraits::WRITABLE;
        (!is_sole_owner && !traits.contains(BufferTraits::UNDESCRIBED)).then_some(())?;
        self.pools.regions.around(bytes, writable)
    }

    fn register_cached(
        &mut self,
        rdma: &mut dyn Rdma,
        transfer: TransferId,
        purpose: Purpose,
    ) -> Option<(Cached, Registration)> {
        let len = self.registrable(transfer)?.len();
        let region = self.region_of(transfer, purpose == Purpose::Sink);
        let tenure = match region {
            Some(region) => Tenure::Region(self.pools.regions.extent(region)),
            None => self.loose_tenure(rdma, transfer)?,
        };
        let (pools, registrations) = (&*self.pools, &mut self.endpoint.registrations);
        let (bytes, memory) = (pools.extent(transfer, 0).take(len), (pools.source, &pools.limits));
        let found = registrations.acquire(rdma, memory, bytes, tenure, purpose);
        if let Some(region) = region {
            self.pools.regions.slab[region].is_refused = matches!(found, Err(Error::Device { .. }));
        }
        found.ok()
    }

    /// Why a transfer's pages, which are in no region, stay. It brings the cache up to date.
    fn loose_tenure(
        &mut self,
        rdma: &mut dyn Rdma,
        transfer: TransferId,
    ) -> Option<Tenure<'static>> {
        (self.pools.limits.cached_registrations > 0).then_some(())?;
        let (owner, watcher) = (self.owner(transfer), self.pools.watcher);
        let buffer = &mut self.pools.ops[owner].buffer;
        let tenure = match buffer.traits().contains(BufferTraits::PERMANENT) {
            true => Tenure::Permanent,
            false => Tenure::Watched(watcher.filter(|_| !buffer.is_opaque())?),
        };
        if let Some(watcher) = watcher {
            self.endpoint.registrations.catch_up(rdma, watcher, buffer.settle(watcher));
        }
        Some(tenure)
    }

    /// Takes a bounce buffer for an access, with a copy of its bytes unless it `is_read`.
    fn bounce(&mut self, rdma: &mut dyn Rdma, transfer: TransferId, is_read: bool) -> Option<Pin> {
        let (pools, registrations) = (&*self.pools, &mut self.endpoint.registrations);
        let len = pools.transfers[transfer].len as usize;
        let (buffer, cached, key) =
            registrations.take_bounce(rdma, (pools.source, &pools.limits), len)?;
        let (copy, mut at) = (registrations.bounce(buffer), 0);
        while !is_read
            && let copied @ 1.. = pools.source(transfer, at as u64).copy_to(&mut copy[at..len])
        {
            at += copied;
        }
        Some(Pin::Bounced { key, cached, buffer })
    }

    /// Gives a read what the device has put in its bounce buffer, if it has one.
    pub(in crate::protocol) fn unbounce(&mut self, transfer: TransferId) -> Result<(), Error> {
        let record = &self.pools.transfers[transfer];
        match record.loan.pin {
            Pin::Bounced { buffer, .. } if record.takes_bytes() => {
                let bytes = &self.endpoint.registrations.bounce(buffer)[..record.len as usize];
                self.pools.deposit(transfer, 0, bytes.into())
            }
            _ => Ok(()),
        }
    }

    /// Lets the peer's device read a send's buffer. If the send fails, it can no longer.
    pub(in crate::protocol) fn expose(
        &mut self,
        rdma: &mut dyn Rdma,
        transfer: TransferId,
    ) -> Option<DeviceKey> {
        (self.pools.transfers[transfer].loan.pin == Pin::None).then_some(())?;
        // With no cache, no key outlasts its send. A region's bytes then go in packets, from the
        // registration that it has.
        let keeps_keys = self.pools.limits.cached_registrations > 0;
        if !keeps_keys && !self.needs_device(transfer) && self.region_of(transfer, false).is_some()
        {
            return None;
        }
        let cached = keeps_keys.then(|| self.register_cached(rdma, transfer, Purpose::Exposure));
        let found =
            cached.flatten().map(|(cached, keys)| (Pin::Exposed(cached), keys)).or_else(|| {
                let memory = self.registrable(transfer)?.describe(false, Access::READ).ok()?;
                // SAFETY: the operation owns the bytes until `unpin` has deregistered them.
                let keys = unsafe { rdma.register(memory) }.ok()?;
                Some((Pin::ExposedOnce { key: keys.local_key }, keys))
            });
        self.pools.transfers[transfer].loan.pin = found.map_or(Pin::Failed, |(pin, _)| pin);
        found.map(|(_, keys)| DeviceKey { key: keys.remote_key, address: keys.remote_address })
    }

    /// Registers a region with the endpoint's device, once.
    pub(crate) fn register_region(
        &mut self,
        link: &mut impl Device,
        region: u32,
    ) -> Result<Registration, Error> {
        NEED_RDMA?;
        let (endpoint, regions) = (self.endpoint.id(), &self.pools.regions);
        let (state, bytes) = (&regions.slab[region], regions.extent(region));
        if let Some(registration) = state.registration(endpoint) {
            return Ok(registration);
        }
        if state.registrations.is_full() {
            return Err(Error::Limit("a region is registered with at most 2 devices"));
        }
        if !self.is_for_device(bytes) {
            return Err(Error::Invalid("the region is empty, or peer-to-peer access is disabled"));
        }
        let mut memory = bytes.describe(bytes.is_writable(), state.access)?;
        // A peer that maps a window would map all of its region.
        memory.is_mappable = !regions.is_window(region);
        memory.is_for_peers_only = !state.has_device_key;
        // SAFETY: the region owns the bytes and shows no slice of them. Revoking it deregisters
        // them first, and closing the endpoint or the domain drops the device first.
        let registration = unsafe { link.rdma().register(memory) }?;
        _ = self.pools.regions.slab[region].registrations.push((endpoint, registration));
        Ok(registration)
    }

    /// Sends `len` of a transfer's bytes from `sent` on, without a copy if the device can.
    pub(in crate::protocol) fn lend(
        &mut self,
        link: &mut impl Device,
        transfer: TransferId,
        header: &[u8],
        len: usize,
        key: Option<u64>,
    ) -> Result<(), Full> {
        let record = &self.pools.transfers[transfer];
        let (slot, payload) = (record.slot(), self.pools.source(transfer, record.sent).take(len));
        if !record.can_lend() {
            return link.send(slot, header, payload, true);
        }
        let key = key.filter(|_| !matches!(record.loan.pin, Pin::Bounced { .. }));
        // SAFETY: they are an operation's buffer, which the hold counted below keeps, with its key.
        let lent = unsafe { link.lend(slot, header, payload, key, Token(transfer.0)) }?;
        self.pools.transfers[transfer].loan.holds += u32::from(lent == Lent::Held);
        Ok(())
    }

    /// As [`lend`](Self::lend), for the parts of up to `room` bytes. It returns how many went, if the
    /// device takes parts.
    pub(in crate::protocol) fn lend_parts<const N: usize>(
        &mut self,
        link: &mut impl Device,
        transfer: TransferId,
        header: impl FnOnce(usize) -> Header<N>,
        room: usize,
    ) -> Option<Result<usize, Full>> {
        let record = &self.pools.transfers[transfer];
        let token = record.can_lend().then_some(Token(transfer.0));
        let (parts, len) = self.pools.sources(transfer, room);
        // SAFETY: with a token they are an operation's buffer, which the hold counted below keeps.
        let lent = unsafe { link.send_parts(record.slot(), header(len).as_bytes(), &parts, token) };
        drop(parts);
        self.pools.transfers[transfer].loan.holds += u32::from(lent == Some(Ok(Lent::Held)));
        Some(lent?.map(|_| len))
    }

    /// Has the device move bytes between `remote` and a transfer's pinned ones from `sent` on.
    pub(in crate::protocol) fn start_rdma(
        &mut self,
        rdma: &mut dyn Rdma,
        transfer: TransferId,
        direction: Direction,
        local_key: u64,
        remote: Iov,
    ) -> Result<(), Error> {
        let record = &self.pools.transfers[transfer];
        let (start, room) = match record.loan.pin {
            Pin::Bounced { buffer, .. } => {
                let copy = &mut self.endpoint.registrations.bounce(buffer)[record.sent as usize..];
                (NonNull::from(&mut *copy).cast(), copy.len())
            }
            _ => {
                let bytes = self.pools.extent(transfer, record.sent);
                (bytes.start(), bytes.len())
            }
        };
        let len = usize::try_from(remote.len).ok().filter(|&len| len <= room);
        let len = len.ok_or(Error::Invalid("the transfer is longer than its buffer"))?;
        let local = (start, len, local_key);
        let work = cambric_hal::Transfer::new(direction, local, (remote.key, remote.address));
        // SAFETY: the range is within the pinned bytes, which the hold counted below keeps, and
        // which nothing refers to while the operation has them.
        unsafe { rdma.transfer(record.slot(), work, Token(transfer.0)) }?;
        self.pools.transfers[transfer].loan.holds += 1;
        Ok(())
    }

    /// Posts a receive's buffer to the device's own queue.
    pub(in crate::protocol) fn give_buffer(
        &mut self,
        link: &mut impl Device,
        transfer: TransferId,
    ) -> Result<(), Error> {
        let unfit = Error::Unsupported("zero-copy receive into memory that cannot be registered");
        let rdma = link.rdma().ok_or(unfit)?;
        let key = self.pin(rdma, transfer, true).ok_or(unfit)?;
        let (bytes, queue) = (self.pools.extent(transfer, 0), rdma.zero_copy().ok_or(unfit)?);
        // SAFETY: the hold counted below keeps the bytes and their key until the token is back.
        unsafe { queue.post(bytes.start(), bytes.len(), key, Token(transfer.0)) }?;
        self.pools.transfers[transfer].loan.holds += 1;
        Ok(())
    }

    /// Ends the loan of a transfer that is over, or else asks the device to let go. `slot` is its
    /// connection's, if that is still open.
    pub(in crate::protocol) fn end_loan(
        &mut self,
        link: &mut impl Device,
        transfer: TransferId,
        slot: Option<PeerSlot>,
    ) {
        if self.pools.transfers[transfer].loan.holds == 0 {
            self.unpin(link, transfer);
            return self.reborrow().release(transfer);
        }
        if let Some(slot) = slot {
            link.recall(slot, Token(transfer.0));
        }
        self.endpoint.releasing.unlink(&mut self.pools.transfers.records, transfer.0);
        self.pools.transfers[transfer].is_releasing = false;
    }

    /// Ends the registration of a transfer that the device does not hold.
    pub(in crate::protocol) fn unpin(&mut self, link: &mut impl Device, transfer: TransferId) {
        let Some(rdma) = link.rdma().filter(|_| RDMA) else { return };
        let (record, registrations) =
            (&self.pools.transfers[transfer], &mut self.endpoint.registrations);
        match record.loan.pin {
            Pin::Own { key } | Pin::ExposedOnce { key } => rdma.deregister(key),
            Pin::Offered { key } => _ = rdma.withdraw_bytes(record.slot(), key),
            Pin::Cached { cached, .. } => registrations.release(rdma, cached, false),
            Pin::Bounced { cached, buffer, .. } => {
                registrations.release(rdma, cached, false);
                registrations.free_bounce(buffer);
            }
            Pin::Exposed(cached) => {
                // The receiver of a send that has failed may yet read, and would take any bytes.
                let has_failed = self.pools.ops[record.op].error.is_some();
                registrations.release(rdma, cached, has_failed);
            }
            _ => {}
        }
    }
}
