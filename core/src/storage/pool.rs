//! Equal buffers, taken from a source a region at a time.
#![allow(unsafe_code)]

use core::ptr::NonNull;
use core::{fmt, mem, slice};

use cambric_hal::{Block, Error, MemorySource, Pages};

use super::bitmap::Bitmap;
use super::regions::Regions;
use super::{Hooks, PageChoice, Supply, Table};
use crate::features::{FAST_PATHS, NEED_POOL_OPTIONS, POOL_OPTIONS};

const NONE: u32 = u32::MAX;
/// A buffer that is out has `NONE` less the length of its run, which is 1 unless it was taken as one.
const TAKEN: u32 = NONE - 1;
const LONGEST_RUN: u32 = if FAST_PATHS { 256 } else { 1 };

/// The shape of a [`Pool`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolConfig {
    /// The bytes in a buffer.
    pub buffer_size: usize,
    /// How many buffers one growth adds. The last region may be shorter, and a huge page longer.
    pub per_region: u32,
    /// The most buffers there will ever be.
    pub max_buffers: u32,
    /// Every buffer starts at a multiple of this power of two. The default is 8.
    pub align: usize,
    /// Takes every region at once, so that acquiring never needs memory.
    pub fixed: bool,
    /// Hands out the lowest free index, in place of the one released last.
    pub ordered: bool,
    /// The pages behind the regions.
    pub pages: PageChoice,
}

impl PoolConfig {
    /// A pool that grows on demand, on huge pages of 2 MiB [once it is large](PageChoice::HugeOnceLarge).
    pub const fn new(buffer_size: usize, per_region: u32, max_buffers: u32) -> Self {
        let (align, fixed, ordered) = (8, false, false);
        let pages =
            if POOL_OPTIONS { PageChoice::HugeOnceLarge(2 << 20) } else { PageChoice::Base };
        Self { buffer_size, per_region, max_buffers, align, fixed, ordered, pages }
    }

    /// The most bytes that a pool without hooks takes from an arena, fully grown.
    pub const fn footprint(&self) -> usize {
        let slack = self.align.saturating_add(Table::<u8>::footprint(0));
        (self.stride().saturating_mul(self.max_buffers as usize))
            .saturating_add(slack.saturating_mul(self.regions() as usize))
            .saturating_add(Regions::<()>::footprint(self.regions()))
            .saturating_add(Table::<Entry>::footprint(self.max_buffers as usize))
            .saturating_add(Bitmap::footprint(self.ordered_buffers()))
    }

    const fn stride(&self) -> usize {
        match self.buffer_size.checked_next_multiple_of(self.align) {
            Some(stride) => stride,
            None => usize::MAX,
        }
    }

    const fn regions(&self) -> u32 {
        if self.per_region == 0 { 0 } else { self.max_buffers.div_ceil(self.per_region) }
    }

    const fn ordered_buffers(&self) -> u32 {
        if POOL_OPTIONS && self.ordered { self.max_buffers } else { 0 }
    }

    fn check(&self) -> Result<(), Error> {
        if self.buffer_size == 0 || self.per_region == 0 {
            Err(Error::Invalid("a pool's buffers and regions must not be empty"))
        } else if !self.align.is_power_of_two() {
            Err(Error::Invalid("a pool's alignment must be a power of two"))
        } else if self.max_buffers > 1 << 31 {
            Err(Error::Limit("a pool holds at most 2^31 buffers"))
        } else if self.ordered {
            NEED_POOL_OPTIONS
        } else {
            Ok(())
        }
    }
}

struct Entry {
    start: NonNull<u8>,
    /// The next free buffer, `NONE` or `TAKEN`.
    next: u32,
    region: u32,
}

// SAFETY: an entry points into a block that the same pool owns.
unsafe impl Send for Entry {}
// SAFETY: a shared pool yields only shared slices.
unsafe impl Sync for Entry {}

/// Buffers of one size, each known by an index and at an address that never change.
///
/// A new buffer is zeroed; a reused one keeps what it held.
pub struct Pool<H: Hooks = ()> {
    entries: Table<Entry>,
    first_free: u32,
    free_in_order: Bitmap,
    in_use: u32,
    high_water: u32,
    config: PoolConfig,
    regions: Regions<H>,
}

impl Pool {
    /// A pool without hooks. Unless it is fixed, it takes no region until the first `acquire`.
    pub fn new(source: &'static dyn MemorySource, config: PoolConfig) -> Result<Self, Error> {
        Self::with_hooks(source, config, ())
    }
}

impl<H: Hooks> Pool<H> {
    /// A pool that tells `hooks` of each region and each new buffer.
    pub fn with_hooks(
        source: &'static dyn MemorySource,
        config: PoolConfig,
        hooks: H,
    ) -> Result<Self, Error> {
        config.check()?;
        config.pages.check(source)?;
        let mut pool = Supply::build(source, |supply| Self::reserve(supply, config, hooks))?;
        while config.fixed && pool.entries.len() < config.max_buffers as usize {
            pool.grow()?;
        }
        Ok(pool)
    }

    /// Makes a pool that has yet to grow, from settings that are known to be sound.
    pub(crate) fn reserve(supply: &mut Supply, config: PoolConfig, hooks: H) -> Self {
        Self {
            entries: Table::reserve(supply, config.max_buffers as usize),
            first_free: NONE,
            free_in_order: Bitmap::reserve(supply, config.ordered_buffers()),
            in_use: 0,
            high_water: 0,
            config,
            regions: Regions::reserve(supply, config.regions(), config.pages, hooks),
        }
    }

    /// Takes a buffer. Fails with [`Error::Busy`] at the maximum, and with the source's or the
    /// hooks' error if a growth fails, which leaves the pool as it was.
    #[inline]
    pub fn acquire(&mut self) -> Result<u32, Error> {
        let mut index = self.first_free;
        if index as usize >= self.entries.len() {
            index = self.find_free()?;
        }
        let entry = &mut self.entries[index as usize];
        self.first_free = mem::replace(&mut entry.next, TAKEN);
        self.in_use += 1;
        self.high_water = self.high_water.max(self.in_use);
        Ok(index)
    }

    /// Finds a buffer when the list is empty, as that of an ordered pool always is.
    #[cold]
    fn find_free(&mut self) -> Result<u32, Error> {
        if self.in_use as usize == self.entries.len() {
            self.grow()?;
        }
        Ok(POOL_OPTIONS
            .then(|| self.free_in_order.take_lowest())
            .flatten()
            .unwrap_or(self.first_free))
    }

    /// Gives a buffer back. Fails if it is not out.
    #[inline]
    pub fn release(&mut self, index: u32) -> Result<(), Error> {
        self.taken(index).ok_or(Error::Invalid("the buffer is not out of this pool"))?;
        self.free(index);
        self.in_use -= 1;
        Ok(())
    }

    /// The bytes of a buffer that is out.
    #[inline]
    pub fn get(&self, index: u32) -> Option<&[u8]> {
        let start = self.taken(index)?.start;
        // SAFETY: the buffer is initialised, and lives as long as the pool.
        Some(unsafe { slice::from_raw_parts(start.as_ptr(), self.config.buffer_size) })
    }

    /// The bytes of a buffer that is out.
    #[inline]
    pub fn get_mut(&mut self, index: u32) -> Option<&mut [u8]> {
        let start = self.taken(index)?.start;
        // SAFETY: as in `get`, and the pool is borrowed uniquely.
        Some(unsafe { slice::from_raw_parts_mut(start.as_ptr(), self.config.buffer_size) })
    }

    /// What [`Hooks::added`] returned for the region of a buffer that is out.
    #[inline]
    pub fn handle(&self, index: u32) -> Option<&H::Handle> {
        self.regions.get(self.taken(index)?.region).map(|(_, handle)| handle)
    }

    /// The region of a buffer that is out.
    pub(crate) fn block(&self, index: u32) -> Option<&Block> {
        self.regions.get(self.taken(index)?.region).map(|(block, _)| block)
    }

    /// The pages that a region was given.
    pub fn pages(&self, region: u32) -> Option<Pages> {
        self.regions.get(region).map(|(block, _)| block.pages())
    }

    /// The most buffers there will ever be.
    pub fn capacity(&self) -> u32 {
        self.config.max_buffers
    }

    /// How many buffers are out.
    #[inline]
    pub fn in_use(&self) -> u32 {
        self.in_use
    }

    /// The most buffers that were out at once.
    pub fn high_water(&self) -> u32 {
        self.high_water
    }

    #[inline]
    fn taken(&self, index: u32) -> Option<&Entry> {
        self.entries.get(index as usize).filter(|entry| entry.next == TAKEN)
    }

    #[inline]
    fn free(&mut self, index: u32) {
        if POOL_OPTIONS && self.config.ordered {
            self.entries[index as usize].next = NONE;
            self.free_in_order.insert(index);
        } else {
            self.entries[index as usize].next = self.first_free;
            self.first_free = index;
        }
    }

    /// A huge page to grow by and how many buffers it holds, if the pool is large and can fill it.
    fn take_huge_page(&self) -> Option<(Block, u32)> {
        let PageChoice::HugeOnceLarge(size) = self.config.pages else { return None };
        let (made, count) = (self.entries.len(), size / self.config.stride());
        let counts = self.config.per_region as usize..=self.config.max_buffers as usize - made;
        (made >= count / 2 && counts.contains(&count)).then_some(())?;
        Some((self.regions.take(size, self.config.align, Pages::Huge(size)).ok()?, count as u32))
    }

    #[cold]
    fn grow(&mut self) -> Result<(), Error> {
        let (first, stride) = (self.entries.len() as u32, self.config.stride());
        let count = self.config.per_region.min(self.config.max_buffers - first);
        if count == 0 {
            return Err(Error::Busy("pool buffers"));
        }
        let region = self.regions.len();
        let (block, count) = match POOL_OPTIONS.then(|| self.take_huge_page()).flatten() {
            Some((page, count)) => (self.regions.add(page)?, count),
            None => (self.regions.push(count, stride, self.config.align)?, count),
        };
        let start = block.start();
        // SAFETY: the block is new and the pool's alone, and is zeroed before it is viewed.
        let bytes = unsafe {
            block.start().write_bytes(0, block.size());
            slice::from_raw_parts_mut(block.start().as_ptr(), block.size())
        };
        for (index, buffer) in (first..first + count).zip(bytes.chunks_exact_mut(stride)) {
            let buffer = &mut buffer[..self.config.buffer_size];
            let address = NonNull::from(&*buffer).addr();
            let added = self.regions.hooks.initialise(index, buffer).and_then(|()| {
                // From the block's own pointer, which reaches all of a run.
                let entry = Entry { start: start.with_addr(address), next: NONE, region };
                self.entries.push(entry).or(Err(Error::NoMemory { needed: size_of::<Entry>() }))
            });
            if let Err(error) = added {
                while self.entries.len() > first as usize {
                    self.entries.pop();
                }
                self.regions.pop();
                return Err(error);
            }
        }
        (first..first + count).rev().for_each(|index| self.free(index));
        Ok(())
    }
}

/// Runs: buffers that follow one another in memory, and are out as one. Those after the first keep
/// their free list's links, so giving a run back takes one step and leaves it in order.
impl Pool {
    /// Takes from one to `wanted` buffers, and returns the first and their number.
    #[inline]
    pub(crate) fn acquire_run(&mut self, wanted: u32) -> Result<(u32, u32), Error> {
        let (first, mut count) = (self.acquire()?, 1);
        let region = self.entries[first as usize].region;
        while count < wanted.min(LONGEST_RUN)
            && self.first_free == first + count
            && let Some(entry) = self.entries.get(self.first_free as usize)
            && entry.region == region
        {
            self.first_free = entry.next;
            count += 1;
        }
        self.entries[first as usize].next = NONE - count;
        self.in_use += count - 1;
        self.high_water = self.high_water.max(self.in_use);
        Ok((first, count))
    }

    /// Gives back a run, if it is out.
    #[inline]
    pub(crate) fn release_run(&mut self, first: u32) {
        let Some((_, count)) = self.taken_run(first) else { return };
        self.entries[first as usize].next = first + 1;
        self.entries[(first + count - 1) as usize].next = mem::replace(&mut self.first_free, first);
        self.in_use -= count;
    }

    /// The bytes of a run that is out.
    #[inline]
    pub(crate) fn run(&self, first: u32) -> Option<&[u8]> {
        // SAFETY: the buffers are initialised, and live as long as the pool.
        Some(unsafe { self.taken_run(first)?.0.as_ref() })
    }

    /// The bytes of a run that is out.
    #[inline]
    pub(crate) fn run_mut(&mut self, first: u32) -> Option<&mut [u8]> {
        // SAFETY: as in `run`, and the pool is borrowed uniquely.
        Some(unsafe { self.taken_run(first)?.0.as_mut() })
    }

    #[inline]
    fn taken_run(&self, first: u32) -> Option<(NonNull<[u8]>, u32)> {
        let entry = self.entries.get(first as usize)?;
        let count = Some(NONE - entry.next).filter(|it| (1..=LONGEST_RUN).contains(it))?;
        let len = count as usize * self.config.buffer_size;
        Some((NonNull::slice_from_raw_parts(entry.start, len), count))
    }
}

impl<H: Hooks> fmt::Debug for Pool<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pool({} of {} buffers out)", self.in_use, self.config.max_buffers)
    }
}

#[cfg(test)]
mod tests {
    use std::alloc::Layout;
    use std::boxed::Box;
    use std::cell::Cell;
    use std::collections::BTreeMap;
    use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

    use cambric_hal::Block;
    use cambric_hal_sim::Heap;

    use super::*;
    use crate::storage::Arena;

    /// Counts live registrations, and fails the step that `fuse` counts down to.
    struct Fused<'a> {
        fuse: &'a Cell<i32>,
        registered: &'a Cell<u32>,
    }

    impl Fused<'_> {
        fn step(&self) -> Result<(), Error> {
            if self.fuse.replace(self.fuse.get() - 1) == 0 { Err(Error::Cancelled) } else { Ok(()) }
        }
    }

    impl Hooks for Fused<'_> {
        type Handle = u32;

        fn added(&mut self, _: &Block) -> Result<u32, Error> {
            self.step().map(|()| self.registered.replace(self.registered.get() + 1))
        }

        fn released(&mut self, _: &Block, handle: u32) {
            assert_eq!(self.registered.replace(handle), handle + 1);
        }

        fn initialise(&mut self, index: u32, buffer: &mut [u8]) -> Result<(), Error> {
            buffer[0] = index as u8;
            self.step()
        }
    }

    #[test]
    fn a_pool_agrees_with_a_map() {
        for seed in 0..64 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut config = PoolConfig::new(rng.usize(1..99), rng.u32(1..9), rng.u32(0..80));
            (config.align, config.ordered, config.fixed) =
                (1 << rng.u32(0..8), rng.bool(), rng.bool());
            let mut pool = Pool::new(Arena::leak(config.footprint()), config).unwrap();
            let (mut model, mut most) = (BTreeMap::new(), 0);
            for _ in 0..600 {
                let index = rng.u32(0..=config.max_buffers);
                if rng.u8(..3) > 0 {
                    let held = model.remove(&index).map(|byte| [byte].repeat(config.buffer_size));
                    assert_eq!(pool.get(index), held.as_deref(), "seed {seed}");
                    assert_eq!(pool.release(index).is_ok(), held.is_some(), "seed {seed}");
                } else if model.len() as u32 == config.max_buffers {
                    assert_eq!(pool.acquire(), Err(Error::Busy("pool buffers")), "seed {seed}");
                } else {
                    let (lowest, byte) = ((0..).find(|i| !model.contains_key(i)), rng.u8(..));
                    let index = pool.acquire().unwrap();
                    assert!(!config.ordered || Some(index) == lowest, "seed {seed}");
                    assert_eq!(model.insert(index, byte), None, "seed {seed}");
                    let buffer = pool.get_mut(index).unwrap();
                    assert_eq!(buffer.as_ptr().addr() % config.align, 0, "seed {seed}");
                    buffer.fill(byte);
                }
                most = most.max(model.len() as u32);
                assert_eq!((pool.in_use(), pool.high_water()), (model.len() as u32, most));
            }
        }
    }

    #[test]
    fn a_growth_that_fails_at_any_step_undoes_itself() {
        // Step -1 is the source, 0 the registration, and the rest are the buffers.
        for step in -1..=3 {
            let (heap, fuse, registered) = (Heap::leak(), &Cell::new(-1), &Cell::new(0));
            let hooks = Fused { fuse, registered };
            let mut pool = Pool::with_hooks(heap, PoolConfig::new(5, 3, 6), hooks).unwrap();
            assert_eq!(registered.get(), 0);
            assert_eq!([(); 3].map(|()| pool.acquire()), [Ok(0), Ok(1), Ok(2)]);
            let before = heap.bytes_out();
            fuse.set(step);
            if step < 0 {
                heap.fail_at(heap.allocations());
            }
            assert!(pool.acquire().is_err());
            assert_eq!((heap.bytes_out(), registered.get(), pool.in_use()), (before, 1, 3));
            assert_eq!(pool.acquire(), Ok(3));
            assert_eq!((pool.get(3), pool.handle(3)), (Some(&[3, 0, 0, 0, 0][..]), Some(&1)));
            drop(pool);
            assert_eq!((heap.bytes_out(), registered.get()), (0, 0));
        }
    }

    /// Has this many huge pages.
    struct Reserve(&'static Heap, AtomicU32);

    // SAFETY: every block is the heap's.
    unsafe impl MemorySource for Reserve {
        fn allocate(&self, layout: Layout, pages: Pages) -> Result<NonNull<u8>, Error> {
            if pages != Pages::Base {
                assert_eq!((layout.size(), layout.align()), (HUGE, HUGE));
                let taken = self.1.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1));
                taken.or(Err(Error::NoMemory { needed: HUGE }))?;
            }
            self.0.allocate(layout, Pages::Base)
        }

        unsafe fn release(&self, start: NonNull<u8>, layout: Layout, _: Pages) {
            // SAFETY: the caller's promise.
            unsafe { self.0.release(start, layout, Pages::Base) }
        }
    }

    const HUGE: usize = 1 << 16;

    #[test]
    fn regions_take_whole_huge_pages_until_there_are_none() {
        let source = Box::leak(Box::new(Reserve(Heap::leak(), 1.into())));
        let pages = PageChoice::PreferHuge(HUGE);
        let mut pool =
            Pool::new(source, PoolConfig { pages, ..PoolConfig::new(999, 2, 4) }).unwrap();
        assert_eq!(
            [(); 5].map(|()| pool.acquire().ok()),
            [Some(0), Some(1), Some(2), Some(3), None]
        );
        assert_eq!([pool.pages(0), pool.pages(1)], [Some(Pages::Huge(HUGE)), Some(Pages::Base)]);
    }

    #[test]
    fn a_pool_takes_huge_pages_only_once_it_is_large_and_falls_back() {
        let source = Box::leak(Box::new(Reserve(Heap::leak(), 1.into())));
        let pages = PageChoice::HugeOnceLarge(HUGE);
        let config = PoolConfig { pages, fixed: true, ..PoolConfig::new(HUGE / 8, 2, 23) };
        let mut pool = Pool::new(source, config).unwrap();
        let huge: std::vec::Vec<_> =
            (0..).map_while(|it| pool.pages(it)).map(|it| it != Pages::Base).collect();
        assert_eq!(huge, [false, false, true, false, false, false, false, false, false]);
        assert_eq!(std::iter::from_fn(|| pool.acquire().ok()).count(), 23);
    }

    #[test]
    fn nonsense_settings_are_refused() {
        let (heap, good) = (Heap::leak(), PoolConfig::new(8, 1, 1));
        for bad in [
            PoolConfig { buffer_size: 0, ..good },
            PoolConfig { per_region: 0, ..good },
            PoolConfig { align: 3, ..good },
            PoolConfig { max_buffers: u32::MAX, ..good },
            PoolConfig { buffer_size: usize::MAX, fixed: true, ..good },
        ] {
            assert!(Pool::new(heap, bad).is_err(), "{bad:?}");
        }
    }
}
