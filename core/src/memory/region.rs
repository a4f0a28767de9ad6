//! Regions and windows, found by key.

use core::ops::Range;

use cambric_hal::{Access, AccessFault, Error, Keyed, Registration, View, ViewMut};

use super::{Buffer, Extent, Refused};
use crate::features::RDMA;
use crate::handles::{Counter, Endpoint, EndpointId, Region};
use crate::storage::{HashIndex, Slab, Supply, mix};
use crate::wire::Iov;

/// How many endpoints' devices can reach one region directly. Others use packets.
const MAX_DEVICES: usize = 2;

/// Who chooses a region's key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeyChoice {
    /// The domain, so that it cannot be guessed.
    #[default]
    Random,
    /// The caller. Peers reach the region by packets only.
    Chosen(u64),
    /// This endpoint's device, which also chooses the address. A libfabric peer on EFA needs this.
    /// Where such peers may come, a NIC may give the same key to a later region on the same pages.
    Device(Endpoint),
}

/// How peers may reach a region or a window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RegionOptions {
    access: Access,
    pub(crate) key: KeyChoice,
    virtual_addresses: bool,
}

impl RegionOptions {
    /// A random key, and addresses that are offsets. Atomics need both rights if they fetch and
    /// change.
    pub const fn new(access: Access) -> Self {
        Self { access, key: KeyChoice::Random, virtual_addresses: false }
    }

    /// Sets who chooses the key.
    #[must_use]
    pub const fn key(self, key: KeyChoice) -> Self {
        Self { key, ..self }
    }

    /// Addresses the region by its virtual address rather than from 0.
    #[must_use]
    pub const fn virtual_addresses(self) -> Self {
        Self { virtual_addresses: true, ..self }
    }
}

#[derive(Debug, Default)]
pub(crate) struct RegionState {
    /// Empty in a window, whose bytes are its owner's.
    buffer: Buffer,
    /// The region that has the buffer, which is this one unless it is a window.
    owner: u32,
    /// The region or window that a window was made from.
    parent: u32,
    offset: usize,
    pub(crate) len: usize,
    pub(crate) key: u64,
    pub(crate) address: u64,
    pub(crate) access: Access,
    pub(crate) counter: Option<Counter>,
    /// Whether a device may be let at it.
    pub(crate) allows_devices: bool,
    /// Whether it is for libfabric peers, who name it by its own address, as our device then may.
    pub(crate) has_device_key: bool,
    pub(crate) registrations: heapless::Vec<(EndpointId, Registration), MAX_DEVICES>,
    /// Its place in the order in which regions were added.
    serial: u64,
    /// A device could not register all of it for our own operations.
    pub(crate) is_refused: bool,
    /// Windows onto it, and device reads into it.
    pub(crate) users: u32,
}

impl RegionState {
    pub(crate) fn registration(&self, endpoint: EndpointId) -> Option<Registration> {
        self.registrations.iter().find(|(with, _)| *with == endpoint).map(|&(_, found)| found)
    }
}

pub(crate) struct Regions {
    pub(crate) slab: Slab<RegionState>,
    /// How many regions have a counter.
    pub(crate) counted: u32,
    /// How many regions are of opaque memory.
    pub(crate) opaque: u32,
    by_key: HashIndex,
    /// Regions by their [order](order_of), and the aligned range of that size that they start in.
    by_place: HashIndex,
    /// A bit for each order that a region has had.
    orders: u64,
    hash_seed: u64,
    key_secret: Keyed,
    keys_made: u64,
    /// How many there have been, windows included.
    pub(crate) added: u64,
}

/// The least power of two that is as long as a region, unless that is empty or stands for all of memory.
fn order_of(bytes: Extent<'_>) -> Option<u32> {
    let order = usize::BITS - bytes.len().checked_sub(1)?.leading_zeros();
    (RDMA && order < 46.min(usize::BITS)).then_some(order)
}

impl Regions {
    pub(crate) const fn footprint(capacity: u32) -> usize {
        Slab::<RegionState>::footprint(capacity)
            .saturating_add(HashIndex::footprint(capacity))
            .saturating_add(HashIndex::footprint(if RDMA { capacity } else { 0 }))
    }

    pub(crate) fn reserve(supply: &mut Supply, capacity: u32, key_secret: Keyed) -> Self {
        let (slab, by_key) =
            (Slab::reserve(supply, capacity), HashIndex::reserve(supply, capacity));
        Self {
            slab,
            counted: 0,
            opaque: 0,
            by_key,
            by_place: HashIndex::reserve(supply, if RDMA { capacity } else { 0 }),
            orders: 0,
            hash_seed: key_secret.hash(b"hash"),
            key_secret,
            keys_made: 0,
            added: 0,
        }
    }

    pub(crate) fn get(&mut self, region: Region) -> Result<&mut RegionState, Error> {
        self.slab.get_mut(region.0).ok_or(Error::Stale("region"))
    }

    #[inline]
    fn find(&self, key: u64) -> Option<u32> {
        self.by_key.candidates(mix(self.hash_seed, key)).find(|&index| self.slab[index].key == key)
    }

    fn hash_place(&self, order: u32, cell: usize) -> u64 {
        mix(self.hash_seed ^ u64::from(order), cell as u64)
    }

    /// A region that holds these bytes, and is writable if they are to be written. It is the newest,
    /// since a caller may close that of freed memory late.
    pub(crate) fn around(&self, bytes: Extent<'_>, writable: bool) -> Option<u32> {
        let (wanted, least) = (bytes.addresses(), order_of(bytes)?);
        let last = u64::BITS - self.orders.leading_zeros();
        let orders = (least..last).filter(|order| self.orders >> order & 1 != 0);
        let cells = orders.flat_map(|order| {
            [0, 1].map(|back| self.hash_place(order, (wanted.start >> order).wrapping_sub(back)))
        });
        let regions = cells.flat_map(|hash| self.by_place.candidates(hash));
        let holding = regions.filter(|&index| {
            let whole = self.extent(index);
            let holds =
                whole.addresses().start <= wanted.start && wanted.end <= whole.addresses().end;
            holds
                && whole.kind().is_some() == bytes.kind().is_some()
                && (whole.is_writable() || !writable)
        });
        holding.max_by_key(|&index| self.slab[index].serial).filter(|&it| !self.slab[it].is_refused)
    }

    pub(crate) fn add(
        &mut self,
        buffer: Buffer,
        options: RegionOptions,
    ) -> Result<Region, Refused> {
        let usable = match buffer.is_list() {
            true => Err(Error::Invalid("a region is one range of memory, not a list")),
            false => buffer.check(options.access.contains(Access::WRITE)),
        };
        match usable.and_then(|()| self.insert(buffer.extent(), options)) {
            Ok(region) => {
                self.opaque += u32::from(buffer.is_opaque());
                if let Some(order) = order_of(buffer.extent()) {
                    let cell = buffer.extent().addresses().start >> order;
                    self.by_place.insert(self.hash_place(order, cell), region.0.index());
                    self.orders |= 1 << order;
                }
                let state = &mut self.slab[region.0.index()];
                state.buffer = buffer;
                state.owner = region.0.index();
                Ok(region)
            }
            Err(error) => Err(Refused { error, buffer }),
        }
    }

    pub(crate) fn add_window(
        &mut self,
        region: Region,
        range: Range<usize>,
        options: RegionOptions,
    ) -> Result<Region, Error> {
        let &mut RegionState { owner, offset, len, .. } = self.get(region)?;
        if range.start > range.end || range.end > len {
            return Err(Error::Invalid("the window is not inside its region"));
        }
        let buffer = self.slab[owner].buffer.take();
        let offset = offset + range.start;
        let window = buffer
            .check(options.access.contains(Access::WRITE))
            .and_then(|()| self.insert(buffer.extent().skip(offset).take(range.len()), options));
        self.slab[owner].buffer.fill(buffer);
        let state = &mut self.slab[window?.0.index()];
        state.owner = owner;
        state.offset = offset;
        state.parent = region.0.index();
        self.slab[region.0.index()].users += 1;
        window
    }

    fn insert(&mut self, bytes: Extent<'_>, options: RegionOptions) -> Result<Region, Error> {
        let key = match options.key {
            KeyChoice::Chosen(key) if self.find(key).is_some() => return Err(Error::InUse("key")),
            KeyChoice::Chosen(key) => key,
            KeyChoice::Random | KeyChoice::Device(_) => self.unused_key(),
        };
        let address = if options.virtual_addresses { bytes.start().addr().get() as u64 } else { 0 };
        let (len, access) = (bytes.len(), options.access);
        let allows_devices = !matches!(options.key, KeyChoice::Chosen(_));
        self.added += 1;
        let serial = self.added;
        let state = RegionState {
            len,
            key,
            address,
            access,
            allows_devices,
            has_device_key: RDMA && matches!(options.key, KeyChoice::Device(_)),
            serial,
            ..RegionState::default()
        };
        let full = Error::Limit("regions");
        let index = self.slab.make_room().ok_or(full)?;
        self.by_key.make_room(index).ok_or(full)?;
        if RDMA {
            self.by_place.make_room(index).ok_or(full)?;
        }
        let handle = self.slab.insert(state).map_err(|_| full)?;
        self.by_key.insert(mix(self.hash_seed, key), handle.index());
        Ok(Region(handle))
    }

    fn unused_key(&mut self) -> u64 {
        loop {
            self.keys_made += 1;
            let key = self.key_secret.hash(&self.keys_made.to_le_bytes());
            if self.find(key).is_none() {
                return key;
            }
        }
    }

    /// Gives a region the key and address that its device chose.
    pub(crate) fn rekey(&mut self, index: u32, registration: Registration) -> Result<(), Error> {
        if self.find(registration.remote_key).is_some() {
            return Err(Error::InUse("key"));
        }
        self.by_key.remove(index);
        self.by_key.insert(mix(self.hash_seed, registration.remote_key), index);
        let state = &mut self.slab[index];
        (state.key, state.address) = (registration.remote_key, registration.remote_address);
        Ok(())
    }

    /// Removes a region that has no users and no registrations.
    pub(crate) fn remove(&mut self, index: u32) -> Buffer {
        self.by_key.remove(index);
        let state = self.slab.remove(index);
        if state.owner != index {
            self.slab[state.parent].users -= 1;
        }
        if order_of(state.buffer.extent()).is_some() {
            self.by_place.remove(index);
        }
        self.opaque -= u32::from(state.buffer.is_opaque());
        state.buffer
    }

    /// Refuses ranges whose key has gone to another region since `added` had this value.
    #[inline]
    pub(crate) fn check_unchanged(&self, ranges: &[Iov], added: u64) -> Result<(), AccessFault> {
        let is_newer = |it: &Iov| self.find(it.key).is_some_and(|it| self.slab[it].serial > added);
        if self.added > added && ranges.iter().any(is_newer) {
            Err(AccessFault::Key)
        } else {
            Ok(())
        }
    }

    /// Checks a peer's access, and returns the region and the offset in it.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub(crate) fn check(&self, iov: Iov, access: Access) -> Result<(u32, usize), AccessFault> {
        let index = self.find(iov.key).ok_or(AccessFault::Key)?;
        let state = &self.slab[index];
        if !state.access.contains(access) {
            return Err(AccessFault::Rights);
        }
        let offset = iov.address.checked_sub(state.address).ok_or(AccessFault::Range)?;
        match offset.checked_add(iov.len) {
            Some(end) if end <= state.len as u64 => Ok((index, offset as usize)),
            _ => Err(AccessFault::Range),
        }
    }

    #[inline]
    pub(crate) fn view(&self, index: u32) -> View<'_> {
        let state = &self.slab[index];
        self.slab[state.owner].buffer.flat().skip(state.offset).take(state.len)
    }

    #[inline]
    pub(crate) fn extent(&self, index: u32) -> Extent<'_> {
        let state = &self.slab[index];
        self.slab[state.owner].buffer.extent().skip(state.offset).take(state.len)
    }

    /// Where a range is whose rights have been checked.
    pub(crate) fn extent_of(&self, iov: Iov) -> Extent<'_> {
        self.check(iov, Access::empty()).map_or(Extent::EMPTY, |(index, offset)| {
            self.extent(index).skip(offset).take(iov.len as usize)
        })
    }

    /// Empty if the memory is read-only.
    #[inline]
    pub(crate) fn view_mut(&mut self, index: u32) -> ViewMut<'_> {
        let RegionState { owner, offset, len, .. } = self.slab[index];
        self.slab[owner].buffer.flat_mut().skip(offset).take(len)
    }

    pub(crate) fn is_window(&self, index: u32) -> bool {
        self.slab[index].owner != index
    }

    /// The bytes that a peer asks to read.
    #[inline]
    pub(crate) fn readable(&self, iov: Iov) -> Result<View<'_>, AccessFault> {
        let (index, offset) = self.check(iov, Access::READ)?;
        Ok(self.view(index).skip(offset).take(iov.len as usize))
    }

    /// The bytes that a peer asks to write.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub(crate) fn writable(&mut self, iov: Iov) -> Result<ViewMut<'_>, AccessFault> {
        let (index, offset) = self.check(iov, Access::WRITE)?;
        Ok(self.view_mut(index).skip(offset).take(iov.len as usize))
    }
}
