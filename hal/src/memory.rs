//! Where tables and pools get their memory.
#![allow(unsafe_code)]

use core::alloc::Layout;
use core::fmt;
use core::ptr::NonNull;

use crate::Error;

/// The pages that back a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pages {
    /// Whatever the source normally uses.
    Base,
    /// Huge pages of this many bytes, or nothing.
    Huge(usize),
}

/// Hands out large blocks: a static arena on bare metal, mapped pages on Linux.
///
/// A table asks for its full size at once, unless the source can grow it as it fills.
///
/// # Safety
/// A block must fit its layout, overlap no other, and stay valid until it is released.
pub unsafe trait MemorySource: Sync {
    /// Allocates an uninitialised block. The layout's size is never zero.
    fn allocate(&self, layout: Layout, pages: Pages) -> Result<NonNull<u8>, Error>;

    /// Takes a block back.
    ///
    /// # Safety
    /// The block came from `allocate` on this source with the same arguments, and is unused.
    unsafe fn release(&self, start: NonNull<u8>, layout: Layout, pages: Pages);

    /// Whether [`grow`](Self::grow) can work. If so, tables start small.
    fn can_grow(&self) -> bool {
        false
    }

    /// Enlarges a block of base pages to `size` bytes, keeping its contents. It may move.
    ///
    /// # Safety
    /// The block came from this source with this layout, and no pointer into it is used again if
    /// this succeeds.
    unsafe fn grow(
        &self,
        _start: NonNull<u8>,
        _layout: Layout,
        _size: usize,
    ) -> Option<NonNull<u8>> {
        None
    }

    /// The huge-page sizes on offer, smallest first.
    fn huge_page_sizes(&self) -> &[usize] {
        &[]
    }
}

/// An uninitialised block that returns to its source when dropped.
pub struct Block {
    start: NonNull<u8>,
    layout: Layout,
    pages: Pages,
    source: &'static dyn MemorySource,
}

// SAFETY: a block owns its bytes, and its source is `Sync`.
unsafe impl Send for Block {}
// SAFETY: a shared block yields only its address and size.
unsafe impl Sync for Block {}

impl Block {
    /// Takes a block from `source`. An empty one costs nothing.
    pub fn new(
        source: &'static dyn MemorySource,
        layout: Layout,
        pages: Pages,
    ) -> Result<Self, Error> {
        let start = match layout.size() {
            0 => layout.dangling_ptr(),
            _ => source.allocate(layout, pages)?,
        };
        Ok(Self { start, layout, pages, source })
    }

    /// Enlarges it to `size` bytes, if its source can. It may move, which nothing else makes it do.
    pub fn grow(&mut self, size: usize) -> Option<()> {
        let layout = Layout::from_size_align(size, self.layout.align()).ok()?;
        if self.size() == 0 || size <= self.size() || self.pages != Pages::Base {
            return None;
        }
        // SAFETY: it is this source's block, and its old start is forgotten here.
        self.start = unsafe { self.source.grow(self.start, self.layout, size) }?;
        self.layout = layout;
        Some(())
    }

    /// The first byte.
    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.layout.size()
    }

    /// The pages behind it.
    pub fn pages(&self) -> Pages {
        self.pages
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.layout.size() != 0 {
            // SAFETY: `new` allocated it with these arguments, and this is its only owner.
            unsafe { self.source.release(self.start, self.layout, self.pages) }
        }
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Block({} bytes at {:p})", self.size(), self.start)
    }
}
