//! What an endpoint keeps registered with its device, so that few operations have to register.
#![allow(unsafe_code)]

use core::ops::Range;

use cambric_hal::{Access, Error, MemorySource, Rdma, Registration};

use super::cache::{Cache, Entry, Purpose, Registrar};
use super::{Extent, Watcher};
use crate::features::RDMA;
use crate::limits::Limits;
use crate::storage::{PageChoice, Pool, PoolConfig};

/// Up to this length, copying through a bounce buffer costs less than registering.
pub(crate) const MAX_BOUNCED: usize = 64 << 10;
const BOUNCE_SIZES: [usize; 2] = [4 << 10, MAX_BOUNCED];

/// Why a range's pages stay where they are.
#[derive(Clone, Copy)]
pub(crate) enum Tenure<'a> {
    /// They are never freed.
    Permanent,
    /// This would report it if they moved.
    Watched(&'static dyn Watcher),
    /// They are part of this region, which stays until it is [forgotten](Registrations::forget_region).
    Region(Extent<'a>),
}

/// One use of a cached registration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Cached {
    index: u32,
    is_of_region: bool,
}

/// A buffer from one of the bounce pools.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BounceBuffer {
    pool: u8,
    index: u32,
}

/// Each part takes memory only once it is needed.
#[derive(Default)]
pub(crate) struct Registrations {
    /// Of loose memory, and of regions. No watcher and no limit of the cache applies to those.
    caches: [Option<Cache>; 2],
    /// How far the watcher's changes have been applied.
    watch_cursor: u64,
    bounce_pools: [Option<Pool>; 2],
}

/// Registers parts of `within`.
struct ForCache<'a> {
    rdma: &'a mut dyn Rdma,
    within: Extent<'a>,
}

impl Registrar for ForCache<'_> {
    fn register(&mut self, range: Range<usize>, purpose: Purpose) -> Result<Registration, Error> {
        let bytes = self.within.skip(range.start - self.within.addresses().start).take(range.len());
        let remote = if purpose == Purpose::Exposure { Access::READ } else { Access::empty() };
        let memory = bytes.describe(purpose == Purpose::Sink, remote)?;
        // SAFETY: no peer may write it, and our own device reaches it only for an operation that
        // owns the bytes. The pages have a tenure, so a stale entry is never used.
        unsafe { self.rdma.register(memory) }
    }

    fn deregister(&mut self, local_key: u64) {
        self.rdma.deregister(local_key);
    }
}

const fn bounce_config(limits: &Limits, size: usize) -> PoolConfig {
    let count = limits.bounce_bytes / size;
    let count = if count > 1 << 30 { 1 << 30 } else { count as u32 };
    let mut config = PoolConfig::new(size, (MAX_BOUNCED / size) as u32, count);
    // A fork copies pinned pages at once, and would fail for want of huge ones.
    config.pages = PageChoice::Base;
    config
}

/// Each region may have a registration for us and one for receivers, and each bounce block one.
const fn region_entries(limits: &Limits) -> u32 {
    let blocks = bounce_config(limits, MAX_BOUNCED).max_buffers.saturating_add(1);
    limits.regions.saturating_add(blocks).saturating_mul(2)
}

impl Registrations {
    pub(crate) const fn footprint(limits: &Limits) -> usize {
        if !RDMA {
            return 0;
        }
        Cache::footprint(limits.cached_registrations)
            .saturating_add(Cache::footprint(region_entries(limits)))
            .saturating_add(bounce_config(limits, BOUNCE_SIZES[0]).footprint())
            .saturating_add(bounce_config(limits, BOUNCE_SIZES[1]).footprint())
    }

    /// Takes a registration that covers `bytes`, making one if there is none and it can be kept.
    pub(crate) fn acquire(
        &mut self,
        rdma: &mut dyn Rdma,
        (source, limits): (&'static dyn MemorySource, &Limits),
        bytes: Extent<'_>,
        tenure: Tenure<'_>,
        mut purpose: Purpose,
    ) -> Result<(Cached, Registration), Error> {
        const UNFIT: Error = Error::Unsupported("keeping a registration of this memory");
        let (is_of_region, within, max_entries, max_bytes) = match tenure {
            Tenure::Region(whole) => (true, whole, region_entries(limits), usize::MAX),
            _ => (false, bytes, limits.cached_registrations, limits.cached_bytes),
        };
        let cache = &mut self.caches[usize::from(is_of_region)];
        if cache.is_none() {
            *cache = Cache::new(source, max_entries, max_bytes).ok();
        }
        let (cache, registrar) = (cache.as_mut().ok_or(UNFIT)?, &mut ForCache { rdma, within });
        if is_of_region && purpose == Purpose::Source && within.is_writable() {
            purpose = Purpose::Sink;
        }
        let mut found = cache.find(bytes.addresses(), purpose);
        if found.is_none() {
            if matches!(tenure, Tenure::Watched(it) if !it.watch(bytes.addresses().start, bytes.len()))
            {
                return Err(UNFIT);
            }
            cache.insert(within.addresses(), purpose, registrar)?;
            found = cache.find(bytes.addresses(), purpose);
        }
        found.map(|Entry { index, keys }| (Cached { index, is_of_region }, keys)).ok_or(UNFIT)
    }

    /// Forgets the registrations of loose memory that has been unmapped or moved, and all of them
    /// unless the buffer to look up `is_settled`.
    pub(crate) fn catch_up(
        &mut self,
        rdma: &mut dyn Rdma,
        watcher: &dyn Watcher,
        is_settled: bool,
    ) {
        let registrar = &mut ForCache { rdma, within: Extent::EMPTY };
        if let Some(cache) = &mut self.caches[0] {
            if !is_settled {
                cache.invalidate(0, usize::MAX, registrar);
            }
            watcher.changes(&mut self.watch_cursor, &mut |start, len| {
                cache.invalidate(start, len, registrar)
            });
        }
    }

    /// Ends one use. If it `revokes`, no peer reads the range once its bytes can have changed.
    pub(crate) fn release(&mut self, rdma: &mut dyn Rdma, cached: Cached, revokes: bool) {
        let registrar = &mut ForCache { rdma, within: Extent::EMPTY };
        if let Some(cache) = &mut self.caches[usize::from(cached.is_of_region)] {
            if revokes {
                cache.revoke(cached.index, registrar);
            }
            cache.release(cached.index, registrar);
        }
    }

    /// A region is added or revoked here. An operation that still uses it owns its own bytes, and so may go on.
    pub(crate) fn forget_region(&mut self, rdma: &mut dyn Rdma, range: Range<usize>) {
        if let Some(cache) = &mut self.caches[1] {
            cache.invalidate(
                range.start,
                range.len(),
                &mut ForCache { rdma, within: Extent::EMPTY },
            );
        }
    }

    /// Takes a registered bounce buffer of at least `len` bytes, and gives its local key too.
    pub(crate) fn take_bounce(
        &mut self,
        rdma: &mut dyn Rdma,
        (source, limits): (&'static dyn MemorySource, &Limits),
        len: usize,
    ) -> Option<(BounceBuffer, Cached, u64)> {
        let kind = BOUNCE_SIZES.iter().position(|&size| len <= size)?;
        let pool = &mut self.bounce_pools[kind];
        if pool.is_none() {
            *pool = Pool::new(source, bounce_config(limits, BOUNCE_SIZES[kind])).ok();
        }
        let pool = pool.as_mut()?;
        let buffer = BounceBuffer { pool: kind as u8, index: pool.acquire().ok()? };
        let block = pool.block(buffer.index)?;
        // SAFETY: a pool's blocks are initialised, and stay until it is dropped after the device.
        let block = unsafe { Extent::new(block.start(), block.size(), None, true) };
        let found =
            self.acquire(rdma, (source, limits), block, Tenure::Region(block), Purpose::Sink).ok();
        if found.is_none() {
            self.free_bounce(buffer);
        }
        found.map(|(cached, keys)| (buffer, cached, keys.local_key))
    }

    pub(crate) fn bounce(&mut self, buffer: BounceBuffer) -> &mut [u8] {
        let pool = self.bounce_pools[usize::from(buffer.pool)].as_mut();
        pool.and_then(|pool| pool.get_mut(buffer.index)).unwrap_or_default()
    }

    pub(crate) fn free_bounce(&mut self, buffer: BounceBuffer) {
        if let Some(pool) = &mut self.bounce_pools[usize::from(buffer.pool)] {
            _ = pool.release(buffer.index);
        }
    }
}
