//! Registered buffers for packets: a pool to send from, and mailboxes to receive in.

use core::ops::Range;
use core::ptr::{self, NonNull};
use std::collections::BTreeMap;

use cambric_core::storage::{Hooks, MailboxConfig, Mailboxes, PageChoice, Pool, PoolConfig};
use cambric_hal::{Access, Block, Error, Memory, MemorySource, Pages, View, ViewMut};
use rdma_core_sys::ibv_sge;

use super::origin::Local;
use super::{Keys, MemoryRegion, ProtectionDomain, page_size};

const CACHE_LINE: usize = 64;
/// The most that is registered at once, which is the usual huge page.
const REGION: usize = 2 << 20;

/// Registers each region as it is added. Its handle is the local key.
struct Registrar {
    domain: ProtectionDomain,
    regions: Vec<MemoryRegion>,
}

impl Registrar {
    fn new(domain: &ProtectionDomain) -> Self {
        Self { domain: domain.clone(), regions: Vec::new() }
    }
}

impl Hooks for Registrar {
    type Handle = u32;

    fn granule(&self) -> usize {
        page_size()
    }

    fn added(&mut self, block: &Block) -> Result<u32, Error> {
        let memory = Memory::new(block.start(), block.size(), true, Access::empty());
        // SAFETY: the block stays in place until `released` has dropped the region.
        let region = unsafe { MemoryRegion::new(&self.domain, memory, Keys::Narrow) }?;
        // `fork` would copy pinned pages at once, and fail for want of huge ones.
        advise(block.start(), block.size(), libc::MADV_DONTFORK);
        Ok(self.regions.push_mut(region).local_key())
    }

    fn released(&mut self, block: &Block, key: u32) {
        self.regions.retain(|region| region.local_key() != key);
        advise(block.start(), block.size(), libc::MADV_DOFORK);
    }
}

fn advise(start: NonNull<u8>, len: usize, advice: i32) {
    // SAFETY: the block is whole pages, and a forked child neither touches nor frees it.
    unsafe { libc::madvise(start.as_ptr().cast(), len, advice) };
}

/// How many of `count` buffers go in each region, and on which pages.
fn split(count: u32, stride: usize) -> (u32, PageChoice) {
    let regions = count.div_ceil((REGION / stride).max(1) as u32);
    let each = count.div_ceil(regions.max(1));
    let is_worth_a_huge_page = each as usize * stride >= REGION / 2;
    (each, if is_worth_a_huge_page { PageChoice::PreferHuge(REGION) } else { PageChoice::Base })
}

/// Numbered buffers that grow with the traffic, each on its own cache lines.
pub(crate) struct SendBuffers {
    pool: Local<Pool<Registrar>>,
    /// Lowered when a region cannot be had, so that not every send asks for it again.
    most: u32,
    per_region: u32,
}

impl SendBuffers {
    /// Up to `most` buffers of `size` bytes. The first region is registered at once.
    pub(crate) fn new(
        domain: &ProtectionDomain,
        source: &'static dyn MemorySource,
        most: u32,
        size: usize,
    ) -> Result<Self, Error> {
        let (per_region, pages) = split(most, size.next_multiple_of(CACHE_LINE));
        let mut config = PoolConfig::new(size, per_region, most);
        config.align = CACHE_LINE;
        config.pages = pages;
        let mut pool = Pool::with_hooks(source, config, Registrar::new(domain))?;
        pool.acquire().and_then(|first| pool.release(first))?;
        Ok(Self { pool: Local::new(pool), most, per_region })
    }

    /// How many one registration adds.
    pub(crate) fn per_region(&self) -> u32 {
        self.per_region
    }

    /// How many more may be taken.
    #[inline]
    pub(crate) fn available(&self) -> u32 {
        self.most - self.pool.in_use()
    }

    /// Takes one of those that are [available](Self::available), unless the pool fails to grow.
    #[inline]
    pub(crate) fn acquire(&mut self) -> Option<u32> {
        self.pool.acquire().map_err(|why| self.stop_growing(why)).ok()
    }

    #[cold]
    fn stop_growing(&mut self, why: Error) {
        self.most = self.pool.in_use();
        log::warn!("at most {} packets will be sent at once: {why}", self.most);
    }

    /// Gives a buffer back. Like [`stage`](Self::stage), it panics if that is not out.
    #[inline]
    pub(crate) fn release(&mut self, index: u32) {
        self.pool.release(index).expect("the buffer is out");
    }

    /// Copies `parts` into a buffer, and describes it up to their end.
    #[inline]
    pub(crate) fn stage(&mut self, index: u32, parts: &[View<'_>]) -> ibv_sge {
        let lkey = *self.pool.handle(index).expect("the buffer is out");
        let buffer = self.pool.get_mut(index).expect("the buffer is out");
        let addr = buffer.as_mut_ptr().expose_provenance() as u64;
        let (mut room, mut len) = (ViewMut::from(buffer), 0);
        for &part in parts {
            debug_assert!(len + part.len() <= room.len(), "the packet is too long");
            len += room.reborrow().skip(len).copy_from(part);
        }
        ibv_sge { addr, length: len as u32, lkey }
    }

    /// The pages of the first region.
    pub(crate) fn pages(&self) -> Pages {
        self.pool.pages(0).unwrap_or(Pages::Base)
    }
}

/// Blocks of the link's pool, each registered when a payload is first sent from it.
pub(crate) struct Homes {
    domain: ProtectionDomain,
    /// By address.
    regions: BTreeMap<usize, MemoryRegion>,
    /// Cleared when a registration fails, so that not every send asks for one again.
    may_grow: bool,
}

impl Homes {
    pub(crate) fn new(domain: &ProtectionDomain) -> Self {
        Self { domain: domain.clone(), regions: BTreeMap::new(), may_grow: true }
    }

    /// Describes `payload`, which lies in `block`, unless that cannot be registered.
    ///
    /// # Safety
    /// The block stays in place for as long as this lives.
    #[inline]
    pub(crate) unsafe fn describe(&mut self, payload: View, block: View) -> Option<ibv_sge> {
        let lkey = match self.regions.get(&block.start().addr().get()) {
            Some(region) => region.local_key(),
            // SAFETY: the caller makes the same promise.
            None => unsafe { self.add(block)? },
        };
        let addr = payload.start().expose_provenance().get() as u64;
        Some(ibv_sge { addr, length: payload.len() as u32, lkey })
    }

    #[cold]
    unsafe fn add(&mut self, block: View) -> Option<u32> {
        self.may_grow.then_some(())?;
        // Writable, so that pages not yet touched are pinned themselves, and not the page of zeros.
        let memory = Memory::new(block.start(), block.len(), true, Access::empty());
        // SAFETY: the block outlasts the region.
        let region = unsafe { MemoryRegion::new(&self.domain, memory, Keys::Narrow) };
        self.may_grow = region.is_ok();
        if region.is_ok() && (block.start().addr().get() | block.len()).is_multiple_of(REGION) {
            // It is a huge page, which `fork` must not copy.
            advise(block.start(), block.len(), libc::MADV_DONTFORK);
        }
        let region = region.inspect_err(|why| log::warn!("packets will be copied twice: {why}"));
        Some(self.regions.entry(block.start().addr().get()).or_insert(region.ok()?).local_key())
    }
}

/// Numbered mailboxes for one packet each. They are the device's for as long as this lives.
pub(crate) struct ReceiveBuffers {
    mailboxes: Local<Mailboxes<Registrar>>,
    taken: Vec<ibv_sge>,
    size: u32,
}

impl ReceiveBuffers {
    /// None so far, of what may become `most` buffers of `size` bytes.
    pub(crate) fn new(
        domain: &ProtectionDomain,
        source: &'static dyn MemorySource,
        most: u32,
        size: usize,
    ) -> Result<Self, Error> {
        let stride = size.next_multiple_of(CACHE_LINE);
        let (per_slab, pages) = split(most, stride);
        let mut config = MailboxConfig::new(stride, per_slab, most.div_ceil(per_slab.max(1)));
        config.pages = pages;
        let mailboxes = Local::new(Mailboxes::new(source, config, Registrar::new(domain))?);
        Ok(Self { mailboxes, taken: Vec::new(), size: size as u32 })
    }

    /// The numbers of the buffers so far.
    #[inline]
    pub(crate) fn all(&self) -> Range<u32> {
        0..self.taken.len() as u32
    }

    /// Adds buffers until there are `count`. After an error, some may have been added.
    pub(crate) fn grow_to(&mut self, count: u32) -> Result<(), Error> {
        for _ in self.all().end..count {
            let mailbox = self.mailboxes.allocate()?;
            let start = self.mailboxes.start(&mailbox).expect("the mailbox is ours");
            let addr = start.expose_provenance().get() as u64;
            self.taken.push(ibv_sge { addr, length: self.size, lkey: mailbox.handle() });
        }
        Ok(())
    }

    /// Describes a buffer to the device. Like [`view`](Self::view), it panics if there is none.
    #[inline]
    pub(crate) fn sge(&self, index: u32) -> ibv_sge {
        self.taken[index as usize]
    }

    /// The first `len` bytes of a buffer.
    ///
    /// # Safety
    /// The device has written them.
    #[inline]
    pub(crate) unsafe fn view(&self, index: u32, len: u32) -> View<'_> {
        let buffer = self.sge(index);
        let start = ptr::with_exposed_provenance_mut(buffer.addr as usize);
        // SAFETY: the bytes are initialised, and lie in a mailbox that lives as long as `self`.
        unsafe { View::from_raw(NonNull::new_unchecked(start), len.min(buffer.length) as usize) }
    }

    /// The pages of the first slab.
    pub(crate) fn pages(&self) -> Pages {
        self.mailboxes.pages(0).unwrap_or(Pages::Base)
    }
}
