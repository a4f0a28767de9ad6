//! A memory source over one fixed block.
#![allow(unsafe_code)]

use core::alloc::Layout;
use core::fmt;
use core::mem::MaybeUninit;
use core::ptr::NonNull;

use cambric_hal::{Error, MemorySource, Pages};
use linked_list_allocator::Heap;
use spin::mutex::SpinMutex;

/// A [`MemorySource`] for a program without an operating system. It is not a global allocator.
///
/// Size its block by adding up the `footprint`s of what will live in it. It takes a spin lock, so
/// an interrupt handler must not open or grow anything in it.
///
/// ```
/// # use cambric_core::storage::{Arena, Table};
/// # let block = Box::leak(Box::new([core::mem::MaybeUninit::uninit(); 1024]));
/// static ARENA: Arena = Arena::empty();
/// ARENA.provide(block)?;
/// assert!(Table::<u64>::new(&ARENA, 100).is_ok());
/// assert!(Table::<u64>::new(&ARENA, 200).is_err());
/// # Ok::<(), cambric_hal::Error>(())
/// ```
pub struct Arena(SpinMutex<Heap>);

impl Arena {
    /// Room for the allocator's first record, however the block is aligned.
    const MIN_BLOCK: usize = 3 * size_of::<usize>();

    /// An arena that refuses everything until it is [provided](Self::provide) with a block.
    pub const fn empty() -> Self {
        Self(SpinMutex::new(Heap::empty()))
    }

    /// Gives the arena its one block.
    pub fn provide(&self, block: &'static mut [MaybeUninit<u8>]) -> Result<(), Error> {
        let mut heap = self.0.lock();
        if !heap.bottom().is_null() {
            return Err(Error::Invalid("the arena already has its block"));
        }
        if block.len() < Self::MIN_BLOCK {
            return Err(Error::NoMemory { needed: Self::MIN_BLOCK });
        }
        heap.init_from_slice(block);
        Ok(())
    }

    /// The bytes that are handed out now.
    pub fn used(&self) -> usize {
        self.0.lock().used()
    }

    #[cfg(test)]
    pub(super) fn leak(size: usize) -> &'static Self {
        let arena = std::boxed::Box::leak(std::boxed::Box::new(Self::empty()));
        arena.provide(std::vec![MaybeUninit::uninit(); size].leak()).unwrap();
        arena
    }
}

// SAFETY: the heap hands out disjoint ranges, fit for their layouts, of a block that it owns for
// good.
unsafe impl MemorySource for Arena {
    fn allocate(&self, layout: Layout, pages: Pages) -> Result<NonNull<u8>, Error> {
        let refused = Error::NoMemory { needed: layout.size() };
        if pages != Pages::Base {
            return Err(refused);
        }
        self.0.lock().allocate_first_fit(layout).map_err(|()| refused)
    }

    unsafe fn release(&self, start: NonNull<u8>, layout: Layout, _: Pages) {
        // SAFETY: the caller returns a block from `allocate` with its layout.
        unsafe { self.0.lock().deallocate(start, layout) }
    }
}

impl fmt::Debug for Arena {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Arena({} bytes used)", self.used())
    }
}

#[cfg(test)]
mod tests {
    use std::vec::Vec;

    use cambric_hal::Block;

    use super::*;

    #[test]
    fn blocks_never_overlap_and_all_the_room_comes_back() {
        let (arena, mut rng) = (Arena::leak(4096), fastrand::Rng::with_seed(1));
        let range = |block: &Block| (block.start().addr().get(), block.size());
        let mut blocks = Vec::<Block>::new();
        for _ in 0..2000 {
            let layout = Layout::from_size_align(rng.usize(1..500), 1 << rng.u32(0..8)).unwrap();
            let Ok(block) = Block::new(arena, layout, Pages::Base) else {
                blocks.swap_remove(rng.usize(..blocks.len()));
                continue;
            };
            let (start, size) = range(&block);
            assert_eq!(start % layout.align(), 0);
            assert!(blocks.iter().map(range).all(|(at, n)| at + n <= start || start + size <= at));
            blocks.push(block);
        }
        blocks.clear();
        assert_eq!(arena.used(), 0);
        assert!(Block::new(arena, Layout::new::<[u8; 4080]>(), Pages::Base).is_ok());
    }

    #[test]
    fn an_arena_takes_one_block_of_a_usable_size() {
        let block = |size| std::vec![MaybeUninit::uninit(); size].leak();
        let arena = Arena::empty();
        assert!(arena.allocate(Layout::new::<u8>(), Pages::Base).is_err());
        assert!(matches!(arena.provide(block(1)), Err(Error::NoMemory { .. })));
        assert_eq!(arena.provide(block(64)), Ok(()));
        assert!(matches!(arena.provide(block(64)), Err(Error::Invalid(_))));
    }
}
