//! Every promise to a device that memory will stay, and the keeping of it.
//!
//! An operation's buffer goes back to its owner only from [`Engine::report`]. An operation that
//! has lent or registered it gets there only through this file, after the device has reported
//! every token and every registration has ended.
#![allow(unsafe_code)]

use core::ptr::NonNull;

use cambric_hal::{
    Access, Capabilities, Device, Direction, Error, Full, Lent, PeerSlot, Registration, Token,
    Transfer,
};

use super::Engine;
use super::bytes::{extent, span};
use super::send::whole_lines;
use super::session::SessionFlags;
use crate::events::{OpFlags, Pin, Place, Quota};
use crate::features::{NEED_RDMA, RDMA};
use crate::memory::{
    BufferTraits, Cache, DeviceKey, Extent, MemoryKind, PeerToPeer, Registrar, Watcher, describe,
};
use crate::wire::{Control, Iov};

/// Below this, a device that needs registered memory does better to copy.
const MIN_LEND_REGISTERED: u64 = 32 << 10;

/// Registers memory for a cache.
struct ForCache<'a, D> {
    device: &'a mut D,
    /// The range being asked for, which is where a pointer to it comes from.
    within: NonNull<u8>,
    kind: Option<&'static dyn MemoryKind>,
    /// It must watch a range before that is registered, unless the range is permanent.
    watcher: Option<&'static dyn Watcher>,
    is_watched: bool,
}

impl<D: Device> Registrar for ForCache<'_, D> {
    fn register(&mut self, start: usize, len: usize, writable: bool) -> Result<u64, Error> {
        self.is_watched = self.watcher.is_none_or(|watcher| watcher.watch(start, len));
        let start = NonNull::new(self.within.as_ptr().with_addr(start))
            .ok_or(Error::Invalid("a null buffer"))?;
        let memory = describe((start, len), self.kind, writable, Access::empty())?;
        // SAFETY: no peer may reach it, and our own device does so only for an operation that
        // owns the bytes. The pages are permanent or watched, so a stale entry is never used.
        unsafe { self.device.register(memory) }.map(|done| done.local_key)
    }

    fn deregister(&mut self, local_key: u64) {
        self.device.deregister(local_key);
    }
}

impl<'a, D> ForCache<'a, D> {
    fn to_deregister(device: &'a mut D) -> Self {
        Self { device, within: NonNull::dangling(), kind: None, watcher: None, is_watched: true }
    }
}

impl Engine {
    /// Registers an operation's buffer for our own device, once, and returns its local key.
    pub(super) fn pin<D: Device>(
        &mut self,
        device: &mut D,
        op: u32,
        writable: bool,
    ) -> Option<u64> {
        // One registration of a batch's buffer serves all of its parts.
        let op = if self.ops[op].has(OpFlags::PART) { self.ops[op].parent.0.index() } else { op };
        if self.ops[op].exchange.pin == Pin::None {
            self.ops[op].exchange.pin =
                self.register_locally(device, op, writable).unwrap_or(Pin::Failed);
        }
        self.ops[op].exchange.pin.key()
    }

    fn register_locally<D: Device>(
        &mut self,
        device: &mut D,
        op: u32,
        writable: bool,
    ) -> Option<Pin> {
        let record = &self.ops[op];
        let longest = if record.has(OpFlags::BATCH) { usize::MAX } else { record.len as usize };
        let bytes = extent(&self.ops, &self.regions, op, 0).take(longest);
        if record.quota == Quota::Responses || !self.is_for_device(record.endpoint, bytes) {
            return None;
        }
        let (start, len, kind, endpoint) =
            (bytes.start(), bytes.len(), bytes.kind(), record.endpoint);
        let traits = self.ops[span(record, op, 0).0].buffer.traits();
        let is_permanent = traits.contains(BufferTraits::PERMANENT);
        let watcher = self.watcher.filter(|_| !is_permanent && kind.is_none());
        let may_cache = watcher.is_some() || is_permanent;
        let mut registrar = ForCache { device, within: start, kind, watcher, is_watched: true };
        if may_cache
            && let Some(pin) = self.register_cached(&mut registrar, endpoint, len, writable)
        {
            return Some(pin);
        }
        let memory = describe((start, len), kind, writable, Access::empty()).ok()?;
        // SAFETY: the operation owns the bytes until `release_operations` has deregistered them.
        Some(Pin::Own { key: unsafe { device.register(memory) }.ok()?.local_key })
    }

    /// Whether an endpoint's device may be asked to register these bytes.
    fn is_for_device(&self, endpoint: u32, bytes: Extent<'_>) -> bool {
        let is_disabled = self.endpoints[endpoint].options.peer_to_peer == PeerToPeer::Disabled;
        bytes.len() > 0 && !(is_disabled && bytes.kind().is_some())
    }

    fn register_cached<D: Device>(
        &mut self,
        registrar: &mut ForCache<'_, D>,
        endpoint: u32,
        len: usize,
        writable: bool,
    ) -> Option<Pin> {
        let (state, limits) = (&mut self.endpoints[endpoint], &self.limits);
        if state.cache.is_none() && limits.cached_registrations > 0 {
            state.cache =
                Cache::new(self.source, limits.cached_registrations, limits.cached_bytes).ok();
        }
        let (cache, start) = (state.cache.as_mut()?, registrar.within.addr().get());
        if let Some(watcher) = self.watcher {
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
    pub(super) fn pin_for_peer<D: Device>(&mut self, device: &mut D, op: u32) -> bool {
        let record = &self.ops[op];
        let bytes = record.buffer.extent();
        if record.exchange.pin == Pin::None && self.is_for_device(record.endpoint, bytes) {
            let registered =
                describe((bytes.start(), bytes.len()), bytes.kind(), false, Access::READ)
                    // SAFETY: the operation owns the bytes until `release_operations` deregisters them.
                    .and_then(|memory| unsafe { device.register(memory) });
            let record = &mut self.ops[op];
            record.device = registered
                .ok()
                .map(|done| DeviceKey { key: done.remote_key, address: done.remote_address });
            record.exchange.pin =
                registered.map_or(Pin::Failed, |done| Pin::Own { key: done.local_key });
        }
        matches!(self.ops[op].exchange.pin, Pin::Own { .. })
    }

    /// Registers a region with an endpoint's device, once.
    pub(crate) fn register_region<D: Device>(
        &mut self,
        device: &mut D,
        endpoint: u32,
        region: u32,
    ) -> Result<Registration, Error> {
        NEED_RDMA?;
        let (state, bytes) = (&self.regions.slab[region], self.regions.extent(region));
        if let Some(registration) = state.registration(endpoint) {
            return Ok(registration);
        }
        if state.registrations.is_full() {
            return Err(Error::Limit("a region is registered with at most 2 devices"));
        }
        if !self.is_for_device(endpoint, bytes) {
            return Err(Error::Invalid("the region is empty, or peer-to-peer access is disabled"));
        }
        let range = (bytes.start(), bytes.len());
        let memory = describe(range, bytes.kind(), self.regions.is_writable(region), state.access)?;
        // SAFETY: the region owns the bytes and shows no slice of them. Revoking it deregisters
        // them first, and closing the endpoint or the domain drops the device first.
        let registration = unsafe { device.register(memory) }?;
        self.regions.slab[region]
            .registrations
            .push((endpoint, registration))
            .expect("there was room");
        Ok(registration)
    }

    /// Sends an operation's next data packet, and returns how many bytes it carries.
    pub(super) fn lend_data<D: Device>(
        &mut self,
        device: &mut D,
        session: u32,
        op: u32,
    ) -> Result<u64, Full> {
        // A bounce slot may be reloaded at any time, so it is copied and never lent.
        let is_opaque = self.ops[op].has(OpFlags::OPAQUE);
        let wants_key = !is_opaque
            && self.sessions[session].offers(Capabilities::LENDS_REGISTERED)
            && self.ops[op].len >= MIN_LEND_REGISTERED;
        let key = wants_key.then(|| self.pin(device, op, false)).flatten();
        let (state, record) = (&self.sessions[session], &self.ops[op]);
        let longest = if state.route.max_bulk > state.route.max_packet && !is_opaque {
            state.route.max_bulk
        } else {
            state.route.max_bulk.min(state.max_packet())
        };
        let exchange = &record.exchange;
        let room = (exchange.granted - exchange.sent).min(whole_lines(longest) as u64);
        let payload = self.source(op, exchange.sent).take(room as usize);
        let (len, endpoint) = (payload.len(), state.endpoint);
        let data = Control::Data {
            recv_id: exchange.peer_name.unwrap_or(0),
            len: len as u64,
            offset: exchange.sent,
        };
        let (slot, header) = (PeerSlot(session), data.emit(state.epoch.outbound));
        let lent = match is_opaque {
            true => device.send(slot, header.as_bytes(), payload, true).map(|()| Lent::Copied),
            // SAFETY: the hold counted below keeps the bytes and their key until the token is back.
            false => unsafe { device.lend(slot, header.as_bytes(), payload, key, Token(op)) },
        }?;
        self.ops[op].exchange.holds += u32::from(lent == Lent::Held);
        self.count_sent(endpoint, len);
        Ok(len as u64)
    }

    /// Starts a transfer between `remote` and the operation's pinned bytes from `sent` on.
    pub(super) fn transfer<D: Device>(
        &mut self,
        device: &mut D,
        session: u32,
        op: u32,
        direction: Direction,
        local_key: u64,
        remote: Iov,
    ) -> Result<(), Error> {
        let bytes = extent(&self.ops, &self.regions, op, self.ops[op].exchange.sent);
        let len = usize::try_from(remote.len)
            .ok()
            .filter(|&len| len <= bytes.len())
            .ok_or(Error::Invalid("the transfer is longer than its buffer"))?;
        let transfer =
            Transfer::new(direction, (bytes.start(), len, local_key), (remote.key, remote.address));
        // SAFETY: the range is within the pinned bytes, which the hold counted below keeps, and
        // which nothing refers to while the operation has them.
        unsafe { device.transfer(PeerSlot(session), transfer, Token(op)) }?;
        self.ops[op].exchange.holds += 1;
        Ok(())
    }

    /// Posts a receive's buffer to the device's own queue.
    pub(super) fn give_buffer<D: Device>(&mut self, device: &mut D, op: u32) -> Result<(), Error> {
        let unfit = Error::Unsupported("zero-copy receive into memory that cannot be registered");
        let key = self.pin(device, op, true).ok_or(unfit)?;
        let bytes = self.ops[op].buffer.extent();
        let device = device.zero_copy().ok_or(unfit)?;
        // SAFETY: the hold counted below keeps the bytes and their key until the token is back.
        unsafe { device.post(bytes.start(), bytes.len(), key, Token(op)) }?;
        self.ops[op].exchange.holds += 1;
        Ok(())
    }

    /// Reports the operations that are over, once the device has let go of them.
    pub(super) fn release_operations<D: Device>(&mut self, device: &mut D, endpoint: u32) {
        while let Some(op) = self.endpoints[endpoint].releasing.front() {
            let exchange = &self.ops[op].exchange;
            if exchange.holds > 0 {
                let state = self
                    .sessions
                    .handle(exchange.session)
                    .map(|_| &self.sessions[exchange.session]);
                if state.is_some_and(|state| {
                    state.endpoint == endpoint && state.has(SessionFlags::SLOT_OPEN)
                }) {
                    device.recall(PeerSlot(exchange.session), Token(op));
                }
                self.unlink(op);
                self.ops[op].place = Place::Held;
                continue;
            }
            if RDMA {
                self.unpin(device, op);
            }
            self.release_without_device(op);
        }
    }

    /// Ends the registration of an operation that the device does not hold.
    pub(super) fn unpin<D: Device>(&mut self, device: &mut D, op: u32) {
        let record = &self.ops[op];
        match (record.exchange.pin, &mut self.endpoints[record.endpoint].cache) {
            (Pin::Own { key }, _) => device.deregister(key),
            (Pin::Cached { entry, .. }, Some(cache)) => {
                cache.release(entry, &mut ForCache::to_deregister(device))
            }
            _ => {}
        }
    }

    /// Reports an operation that is over and that no device holds, or whose device is dropped.
    pub(super) fn release_without_device(&mut self, op: u32) {
        // A multi-receive or a batch that is still held is reported by its last piece or part.
        let record = &self.ops[op];
        if record.has(OpFlags::ATTACHED) || record.place == Place::Releasing {
            self.unlink(op);
            if let Some(region) = self.ops[op].exchange.pin.region() {
                self.regions.slab[region].users -= 1;
            }
            self.report(op);
        }
    }
}
