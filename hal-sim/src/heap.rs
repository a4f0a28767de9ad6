//! A memory source for tests.
#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use cambric_hal::{Error, MemorySource, Pages};

/// A [`MemorySource`] on the global allocator that counts what is out and can be told to fail.
#[derive(Debug)]
pub struct Heap {
    allocations: AtomicUsize,
    bytes_out: AtomicUsize,
    fail_at: AtomicUsize,
}

impl Heap {
    /// A fresh source that lives for the rest of the program.
    pub fn leak() -> &'static Self {
        let (allocations, bytes_out, fail_at) = (0.into(), 0.into(), usize::MAX.into());
        Box::leak(Box::new(Self { allocations, bytes_out, fail_at }))
    }

    /// Refuses the allocation with this number, counted from 0 since the source was made.
    pub fn fail_at(&self, allocation: usize) {
        self.fail_at.store(allocation, Relaxed);
    }

    /// How many allocations were asked for, refused ones included.
    pub fn allocations(&self) -> usize {
        self.allocations.load(Relaxed)
    }

    /// Bytes allocated and not yet released.
    pub fn bytes_out(&self) -> usize {
        self.bytes_out.load(Relaxed)
    }
}

// SAFETY: blocks come from the global allocator with the layout asked for.
unsafe impl MemorySource for Heap {
    fn allocate(&self, layout: Layout, pages: Pages) -> Result<NonNull<u8>, Error> {
        let refused = Error::NoMemory { needed: layout.size() };
        let number = self.allocations.fetch_add(1, Relaxed);
        if number == self.fail_at.load(Relaxed) || pages != Pages::Base || layout.size() == 0 {
            return Err(refused);
        }
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc(layout) }).ok_or(refused)?;
        self.bytes_out.fetch_add(layout.size(), Relaxed);
        Ok(start)
    }

    unsafe fn release(&self, start: NonNull<u8>, layout: Layout, _: Pages) {
        self.bytes_out.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller returns a block from `allocate` with its layout.
        unsafe { alloc::dealloc(start.as_ptr(), layout) }
    }
}
