//! The registered blocks that pools and mailbox allocators grow by.

use core::alloc::Layout;

use cambric_hal::{Block, Error, MemorySource, Pages};

use super::{Supply, Table};
use crate::features::{NEED_POOL_OPTIONS, POOL_OPTIONS};

/// Told when a [`Pool`](super::Pool) or [`Mailboxes`](super::Mailboxes) takes or gives up a
/// block, so that it can be registered with a device. `()` does nothing.
pub trait Hooks {
    /// What a registration is known by.
    type Handle;

    /// A power of two that the start and size of each block must be multiples of: the page size,
    /// say, if registering a block affects all that shares its pages.
    fn granule(&self) -> usize {
        1
    }

    /// A block was added. It stays in place until `released`; an error gives it back.
    fn added(&mut self, block: &Block) -> Result<Self::Handle, Error>;

    /// A block is about to return to its source.
    fn released(&mut self, _block: &Block, _handle: Self::Handle) {}

    /// Prepares a zeroed buffer of a pool's new region, once. An error undoes the growth.
    fn initialise(&mut self, _index: u32, _buffer: &mut [u8]) -> Result<(), Error> {
        Ok(())
    }
}

impl Hooks for () {
    type Handle = ();

    fn added(&mut self, _: &Block) -> Result<(), Error> {
        Ok(())
    }
}

/// The pages to ask a source for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PageChoice {
    /// Base pages.
    Base,
    /// Huge pages of this size, or base pages when the source has none.
    PreferHuge(usize),
    /// For a pool, base pages until it fills half a huge page of this size. From then on it grows
    /// by a huge page at a time, while the source has one. So a small pool stays small.
    HugeOnceLarge(usize),
    /// Huge pages of this size, or an error.
    RequireHuge(usize),
}

impl PageChoice {
    pub(super) fn check(self, source: &dyn MemorySource) -> Result<(), Error> {
        match self {
            Self::RequireHuge(size) if !source.huge_page_sizes().contains(&size) => {
                Err(Error::Unsupported("huge pages of this size"))
            }
            Self::RequireHuge(_) => NEED_POOL_OPTIONS,
            _ => Ok(()),
        }
    }
}

pub(super) struct Regions<H: Hooks> {
    blocks: Table<(Block, H::Handle)>,
    source: &'static dyn MemorySource,
    pages: PageChoice,
    pub(super) hooks: H,
}

impl<H: Hooks> Regions<H> {
    pub(super) const fn footprint(count: u32) -> usize {
        Table::<(Block, H::Handle)>::footprint(count as usize)
    }

    pub(super) fn reserve(supply: &mut Supply, count: u32, pages: PageChoice, hooks: H) -> Self {
        Self { blocks: Table::reserve(supply, count as usize), source: supply.source, pages, hooks }
    }

    pub(super) fn len(&self) -> u32 {
        self.blocks.len() as u32
    }

    pub(super) fn get(&self, region: u32) -> Option<&(Block, H::Handle)> {
        self.blocks.get(region as usize)
    }

    /// A block of at least `needed` bytes, which is yet to be [added](Self::add).
    pub(super) fn take(&self, needed: usize, align: usize, pages: Pages) -> Result<Block, Error> {
        let granule = if let Pages::Huge(size) = pages { size } else { self.hooks.granule() };
        let layout = needed.checked_next_multiple_of(granule);
        let layout = layout.and_then(|size| Layout::from_size_align(size, align.max(granule)).ok());
        Block::new(self.source, layout.ok_or(Error::NoMemory { needed })?, pages)
    }

    /// Adds a block of at least `count` times `stride` bytes. The caller keeps within the capacity.
    pub(super) fn push(
        &mut self,
        count: u32,
        stride: usize,
        align: usize,
    ) -> Result<&Block, Error> {
        let take = |pages| self.take(stride.saturating_mul(count as usize), align, pages);
        let block = match self.pages {
            PageChoice::PreferHuge(size) if POOL_OPTIONS => {
                take(Pages::Huge(size)).or_else(|_| take(Pages::Base))
            }
            PageChoice::RequireHuge(size) if POOL_OPTIONS => take(Pages::Huge(size)),
            _ => take(Pages::Base),
        }?;
        self.add(block)
    }

    pub(super) fn add(&mut self, block: Block) -> Result<&Block, Error> {
        let handle = self.hooks.added(&block)?;
        if let Err((block, handle)) = self.blocks.push((block, handle)) {
            self.hooks.released(&block, handle);
            return Err(Error::NoMemory { needed: size_of::<Block>() });
        }
        Ok(&self.blocks[self.blocks.len() - 1].0)
    }

    /// Releases the newest block. False if there is none.
    pub(super) fn pop(&mut self) -> bool {
        self.blocks.pop().map(|(block, handle)| self.hooks.released(&block, handle)).is_some()
    }
}

impl<H: Hooks> Drop for Regions<H> {
    fn drop(&mut self) {
        while self.pop() {}
    }
}
