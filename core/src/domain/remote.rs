//! Regions, and access to peers' regions.

use core::ops::Range;

use cambric_hal::{Device, Error, View, ViewMut, WithRdma};

use super::{Domain, or_refuse};
use crate::features::RDMA;
use crate::handles::{Counter, Endpoint, Operation, Peer, Region};
use crate::memory::{
    Buffer, DeviceKey, KeyChoice, PeerToPeer, Refused, RegionOptions, RemoteRegion,
};
use crate::operation::{Counted, Options};
use crate::protocol::{Atomic, Intent, Target};

impl<D: Device> Domain<D> {
    /// Opens a buffer to the peers of all of this domain's endpoints, until it is
    /// [revoked](Self::revoke). To serve several domains, give each an aliased buffer of it. A NIC
    /// registers it once for all the operations whose buffers lie in it.
    pub fn register(
        &mut self,
        buffer: impl Into<Buffer>,
        options: RegionOptions,
    ) -> Result<Region, Refused> {
        let region = self.engine.pools.regions.add(buffer.into(), options)?;
        self.forget_registrations(region);
        self.choose_key(region, options)
    }

    /// Gives a new region its device's key, if it asks for that.
    fn choose_key(&mut self, region: Region, options: RegionOptions) -> Result<Region, Refused> {
        let KeyChoice::Device(endpoint) = options.key else { return Ok(region) };
        let keyed = self.parts(endpoint).and_then(|(engine, device, index)| {
            let registration = engine.context(index).register_region(device, region.0.index())?;
            engine.pools.regions.rekey(region.0.index(), registration)
        });
        keyed
            .map(|()| region)
            .map_err(|error| Refused { error, buffer: self.revoke(region).unwrap_or_default() })
    }

    /// Lends part of a region under a key and rights of its own. Revoking the window takes that
    /// part back without disturbing the region. A NIC serves a window by a registration of its own,
    /// and shared memory by packets.
    pub fn window(
        &mut self,
        region: Region,
        range: Range<usize>,
        options: RegionOptions,
    ) -> Result<Region, Error> {
        let window = self.engine.pools.regions.add_window(region, range, options)?;
        Ok(self.choose_key(window, options)?)
    }

    /// Counts peers' writes and atomics that change a region. Do this before describing it. Without
    /// immediate data, a paged write counts once for each run of pages that follow one another.
    pub fn count_writes(&mut self, region: Region, counter: Counter) -> Result<(), Error> {
        let state = self.engine.pools.regions.get(region)?;
        let found = self.engine.pools.ops.counters.get(counter)?;
        if state.counter.is_some() || !state.registrations.is_empty() {
            return Err(Error::Invalid(
                "a region gets one counter, before any device can reach it",
            ));
        }
        state.counter = Some(counter);
        state.allows_devices = false;
        found.bindings += 1;
        self.engine.pools.regions.counted += 1;
        Ok(())
    }

    /// What a peer of `endpoint` needs to reach a region. Where the device can serve it by itself
    /// and nothing has to be counted, this registers it there.
    pub fn describe(&mut self, region: Region, endpoint: Endpoint) -> Result<RemoteRegion, Error> {
        let (engine, device, index) = self.parts(endpoint)?;
        let is_counted = engine.endpoints[index]
            .reporting
            .counted
            .intersects(Counted::REMOTE_WRITES | Counted::REMOTE_READS);
        let may_register = engine.pools.regions.get(region)?.allows_devices && !is_counted;
        let is_required = engine.endpoints[index].options.peer_to_peer == PeerToPeer::Required
            && engine.pools.regions.extent(region.0.index()).kind().is_some();
        let registered = match may_register {
            true => engine.context(index).register_region(device, region.0.index()),
            false => Err(Error::Invalid(
                "no device can reach a region that is counted or has a chosen key",
            )),
        };
        let registration = if is_required { Some(registered?) } else { registered.ok() };
        let state = engine.pools.regions.get(region)?;
        Ok(RemoteRegion {
            key: state.key,
            address: state.address,
            len: state.len as u64,
            access: state.access,
            incarnation: device.address().incarnation(),
            device: registration
                .map(|done| DeviceKey { key: done.remote_key, address: done.remote_address }),
        })
    }

    /// Ends all access to a region and returns its buffer, which for a window is empty. An access
    /// that was under way fails. It is [`InUse`](Error::InUse) while it has windows, or while the
    /// device is reading into it for a libfabric peer.
    pub fn revoke(&mut self, region: Region) -> Result<Buffer, Error> {
        let state = self.engine.pools.regions.get(region)?;
        if state.users > 0 {
            return Err(Error::InUse("region"));
        }
        while let Some((endpoint, registration)) = state.registrations.pop() {
            if let Some(rdma) =
                self.ports[endpoint.0 as usize].device.as_mut().and_then(WithRdma::rdma)
            {
                rdma.deregister(registration.local_key);
            }
        }
        if let Some(counter) = state.counter {
            self.engine.pools.ops.counters.states[counter.0.index()].bindings -= 1;
            self.engine.pools.regions.counted -= 1;
        }
        self.forget_registrations(region);
        Ok(self.engine.pools.regions.remove(region.0.index()))
    }

    /// Ends what devices keep of a region's addresses for our own operations.
    fn forget_registrations(&mut self, region: Region) {
        let (regions, index) = (&self.engine.pools.regions, region.0.index());
        let range = regions.extent(index).addresses();
        let is_owner = RDMA && !regions.is_window(index);
        for (endpoint, port) in (0..).zip(self.ports.iter_mut()).filter(|_| is_owner) {
            if let Some(rdma) = port.device.as_mut().and_then(WithRdma::rdma) {
                self.engine.endpoints[endpoint].registrations.forget_region(rdma, range.clone());
            }
        }
    }

    #[inline]
    fn check_visible(&mut self, region: Region) -> Result<(), Error> {
        self.engine.pools.regions.get(region)?;
        match self.engine.pools.regions.extent(region.0.index()).kind() {
            Some(_) => Err(Error::Unsupported("a view of memory that the CPU cannot touch")),
            None => Ok(()),
        }
    }

    /// A region's bytes, to copy from. A peer may be changing them.
    #[inline]
    pub fn view(&mut self, region: Region) -> Result<View<'_>, Error> {
        self.check_visible(region)?;
        Ok(self.engine.pools.regions.view(region.0.index()))
    }

    /// A region's bytes, to copy into. A peer may be reading or changing them.
    #[inline]
    pub fn view_mut(&mut self, region: Region) -> Result<ViewMut<'_>, Error> {
        self.check_visible(region)?;
        if !self.engine.pools.regions.extent(region.0.index()).is_writable() {
            return Err(Error::Invalid("the region is read-only"));
        }
        Ok(self.engine.pools.regions.view_mut(region.0.index()))
    }

    /// Writes a buffer at `offset` of a peer's region. It completes once the bytes are there. With
    /// [`Options::data`], the peer gets a completion too.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub fn write(
        &mut self,
        endpoint: Endpoint,
        peer: Peer,
        (region, offset): (&RemoteRegion, u64),
        buffer: impl Into<Buffer>,
        options: Options,
    ) -> Result<Operation, Refused> {
        let buffer = buffer.into();
        let (engine, device, endpoint) = or_refuse!(self.posting(endpoint), buffer);
        let target = Target { endpoint, peer, region, offset };
        engine.post_access(device, target, Intent::write(None), buffer, options)
    }

    /// Writes a copy of `bytes`, up to the limit on inject bytes. Only failure brings a completion.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub fn inject_write(
        &mut self,
        endpoint: Endpoint,
        peer: Peer,
        (region, offset): (&RemoteRegion, u64),
        bytes: &[u8],
        options: Options,
    ) -> Result<(), Error> {
        let (engine, device, endpoint) = self.posting(endpoint)?;
        let (target, intent) =
            (Target { endpoint, peer, region, offset }, Intent::write(Some(bytes)));
        engine.post_access(device, target, intent, Buffer::empty(), options.quiet())?;
        Ok(())
    }

    /// Fills a buffer from `offset` of a peer's region.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub fn read(
        &mut self,
        endpoint: Endpoint,
        peer: Peer,
        (region, offset): (&RemoteRegion, u64),
        buffer: impl Into<Buffer>,
        options: Options,
    ) -> Result<Operation, Refused> {
        let buffer = buffer.into();
        let (engine, device, endpoint) = or_refuse!(self.posting(endpoint), buffer);
        let intent = or_refuse!(Intent::read(&options), buffer);
        let target = Target { endpoint, peer, region, offset };
        engine.post_access(device, target, intent, buffer, options)
    }

    /// Applies an atomic at `offset` of a peer's region. Atomics to one peer apply in the order
    /// posted. Fetched values go into `results`, which may be [empty](Buffer::empty) if they fit
    /// the completion's 8 bytes of [`data`](crate::Completion::data).
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub fn atomic(
        &mut self,
        endpoint: Endpoint,
        peer: Peer,
        (region, offset): (&RemoteRegion, u64),
        atomic: Atomic<'_>,
        results: impl Into<Buffer>,
        options: Options,
    ) -> Result<Operation, Refused> {
        let buffer = results.into();
        let (engine, device, endpoint) = or_refuse!(self.posting(endpoint), buffer);
        let intent = or_refuse!(Intent::atomic(atomic, &buffer, &options), buffer);
        let target = Target { endpoint, peer, region, offset };
        engine.post_access(device, target, intent, buffer, options)
    }
}
