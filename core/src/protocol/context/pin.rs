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
use crate::handles::TransferId;
use crate::memory::{
    BufferTraits, Cache, DeviceKey, Extent, MemoryKind, PeerToPeer, Registrar, Watcher, describe,
};
use crate::protocol::transfer::{Pin, Role};
use crate::wire::Iov;

/// Registers memory for a cache.
struct ForCache<'a> {
    rdma: &'a mut dyn Rdma,
    /// The range being asked for, which is where a pointer to it comes from.
    within: NonNull<u8>,
    kind: Option<&'static dyn MemoryKind>,
    /// It must watch a range before that is registered, unless the range is permanent.
    watcher: Option<&'static dyn Watcher>,
    is_watched: bool,
}

impl Registrar for ForCache<'_> {
    fn register(&mut self, start: usize, len: usize, writable: bool) -> Result<u64, Error> {
        self.is_watched = self.watcher.is_none_or(|watcher| watcher.watch(start, len));
        let start = NonNull::new(self.within.as_ptr().with_addr(start))
            .ok_or(Error::Invalid("a null buffer"))?;
        let memory = describe((start, len), self.kind, writable, Access::empty())?;
        // SAFETY: no peer may reach it, and our own device does so only for an operation that
        // owns the bytes. The pages are permanent or watched, so a stale entry is never used.
        unsafe { self.rdma.register(memory) }.map(|done| done.local_key)
    }

    fn deregister(&mut self, local_key: u64) {
        self.rdma.deregister(local_key);
    }
}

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
        let record = &self.pools.transfers[transfer];
        let bytes = self.pools.extent(transfer, 0).take(record.len as usize);
        let op = record.op.some().filter(|_| self.is_for_device(bytes))?;
        let (start, len, kind) = (bytes.start(), bytes.len(), bytes.kind());
        let traits = self.pools.ops[self.pools.ops[op].span(op).0].buffer.traits();
        let is_permanent = traits.contains(BufferTraits::PERMANENT);
        let watcher = self.pools.watcher.filter(|_| !is_permanent && kind.is_none());
        let mut registrar = ForCache { rdma, within: start, kind, watcher, is_watched: true };
        if (watcher.is_some() || is_permanent)
            && let Some(pin) = self.register_cached(&mut registrar, len, writable)
        {
            return Some(pin);
        }
        let memory = describe((start, len), kind, writable, Access::empty()).ok()?;
        // SAFETY: the operation owns the bytes until `unpin` has deregistered them.
        Some(Pin::Own { key: unsafe { rdma.register(memory) }.ok()?.local_key })
    }

    /// Whether the endpoint's device may be asked to register these bytes.
    fn is_for_device(&self, bytes: Extent<'_>) -> bool {
        let is_disabled = self.endpoint.options.peer_to_peer == PeerToPeer::Disabled;
        bytes.len() > 0 && !(is_disabled && bytes.kind().is_some())
    }

    fn register_cached(
        &mut self,
        registrar: &mut ForCache<'_>,
        len: usize,
        writable: bool,
    ) -> Option<Pin> {
        let (state, limits) = (&mut self.endpoint.registrations, &self.pools.limits);
        if state.cache.is_none() && limits.cached_registrations > 0 {
            state.cache =
                Cache::new(self.pools.source, limits.cached_registrations, limits.cached_bytes)
                    .ok();
        }
        let (cache, start) = (state.cache.as_mut()?, registrar.within.addr().get());
        if let Some(watcher) = self.pools.watcher {
            watcher.changes(&mut state.watch_cursor, &mut |start, len| {
                cache.invalidate(start, len, registrar)
            });
        }
        let entry = cache.acquire(start, len, writable, registrar).ok()?;
        if !registrar.is_watched {
            cache.invalidate(start, len, registrar);
        }
        Some(Pin::Cached { key: entry.local_key, entry: entry.index })
    }

    /// Lets the peer's device read a send's buffer, until the send ends.
    pub(in crate::protocol) fn expose(
        &mut self,
        rdma: &mut dyn Rdma,
        transfer: TransferId,
    ) -> Option<DeviceKey> {
        let bytes = self.pools.extent(transfer, 0);
        if self.pools.transfers[transfer].loan.pin != Pin::None || !self.is_for_device(bytes) {
            return None;
        }
        let registered = describe((bytes.start(), bytes.len()), bytes.kind(), false, Access::READ)
            // SAFETY: the operation owns the bytes until `unpin` has deregistered them.
            .and_then(|memory| unsafe { rdma.register(memory) });
        self.pools.transfers[transfer].loan.pin =
            registered.map_or(Pin::Failed, |done| Pin::Own { key: done.local_key });
        registered.ok().map(|done| DeviceKey { key: done.remote_key, address: done.remote_address })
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
        let range = (bytes.start(), bytes.len());
        let memory = describe(range, bytes.kind(), regions.is_writable(region), state.access)?;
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
        // SAFETY: they are an operation's buffer, which the hold counted below keeps, with its key.
        let lent = unsafe { link.lend(slot, header, payload, key, Token(transfer.0)) }?;
        self.pools.transfers[transfer].loan.holds += u32::from(lent == Lent::Held);
        Ok(())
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
        let bytes = self.pools.extent(transfer, record.sent);
        let len = usize::try_from(remote.len).ok().filter(|&len| len <= bytes.len());
        let len = len.ok_or(Error::Invalid("the transfer is longer than its buffer"))?;
        let local = (bytes.start(), len, local_key);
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
            return self.release(transfer);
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
        match (self.pools.transfers[transfer].loan.pin, &mut self.endpoint.registrations.cache) {
            (Pin::Own { key }, _) => rdma.deregister(key),
            (Pin::Offered { key }, _) => {
                _ = rdma.withdraw_bytes(self.pools.transfers[transfer].slot(), key)
            }
            (Pin::Cached { entry, .. }, Some(cache)) => {
                let within = NonNull::dangling();
                cache.release(
                    entry,
                    &mut ForCache { rdma, within, kind: None, watcher: None, is_watched: true },
                )
            }
            _ => {}
        }
    }
}
