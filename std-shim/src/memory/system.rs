//! The kernel as a memory source.
#![allow(unsafe_code)]

use std::alloc::Layout;
use std::path::Path;
use std::ptr::{self, NonNull};
use std::sync::LazyLock;

use cambric_hal::{Error, MemorySource, Pages};
use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};

/// The [`MemorySource`] of a Linux process: each block is a private mapping of its own.
///
/// Base pages are committed as they are touched, and a domain's tables grow as they fill.
/// A block shares no page with other data, so it can be registered with a NIC, and a forked child
/// gets a copy that it may drop.
#[derive(Clone, Copy, Debug, Default)]
pub struct System;

/// The size of the pages asked for, and the flags that ask for them.
fn page_kind(pages: Pages) -> Option<(usize, MapFlags)> {
    match pages {
        Pages::Base => Some((rustix::param::page_size(), MapFlags::NORESERVE)),
        // These are reserved at once: a shortage is then an error here, and never a SIGBUS later.
        Pages::Huge(size) if size.is_power_of_two() && size > rustix::param::page_size() => {
            Some((size, MapFlags::hugetlb_with_size_log2(size.ilog2())?))
        }
        _ => None,
    }
}

fn map(layout: Layout, pages: Pages) -> Option<NonNull<u8>> {
    let (page, flags) = page_kind(pages)?;
    let len = layout.size().checked_next_multiple_of(page)?;
    let slack = layout.align().saturating_sub(page);
    let (total, rights) = (len.checked_add(slack)?, ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the kernel chooses the place, so nothing is replaced.
    let base =
        unsafe { mm::mmap_anonymous(ptr::null_mut(), total, rights, flags | MapFlags::PRIVATE) };
    let base = base.ok()?.cast::<u8>();
    if pages == Pages::Base {
        // SAFETY: the advice changes no bytes. Without it, one touch could commit 2 MiB.
        let _ = unsafe { mm::madvise(base.cast(), total, Advice::LinuxNoHugepage) };
    }
    let before = base.align_offset(layout.align());
    // SAFETY: both ends are whole pages of the new mapping, outside the block.
    unsafe {
        unmap(base, before);
        unmap(base.add(before + len), slack - before);
        NonNull::new(base.add(before))
    }
}

/// # Safety
/// The range is mapped, and nothing will use it again.
pub(super) unsafe fn unmap(start: *mut u8, len: usize) {
    if len > 0 {
        // SAFETY: the caller gives the range up. A failure only leaks it.
        let _ = unsafe { mm::munmap(start.cast(), len) };
    }
}

// SAFETY: each block is a fresh, aligned mapping that lasts until it is released.
unsafe impl MemorySource for System {
    fn allocate(&self, layout: Layout, pages: Pages) -> Result<NonNull<u8>, Error> {
        map(layout, pages).ok_or(Error::NoMemory { needed: layout.size() })
    }

    unsafe fn release(&self, start: NonNull<u8>, layout: Layout, pages: Pages) {
        if let Some((page, _)) = page_kind(pages) {
            // SAFETY: this is the range that `map` kept, and the caller is done with it.
            unsafe { unmap(start.as_ptr(), layout.size().next_multiple_of(page)) }
        }
    }

    fn can_grow(&self) -> bool {
        true
    }

    unsafe fn grow(&self, start: NonNull<u8>, layout: Layout, size: usize) -> Option<NonNull<u8>> {
        if layout.align() > rustix::param::page_size() {
            return None;
        }
        // SAFETY: this is the range that `map` kept, and the caller forgets where it was.
        let moved =
            unsafe { mm::mremap(start.as_ptr().cast(), layout.size(), size, MremapFlags::MAYMOVE) };
        NonNull::new(moved.ok()?.cast())
    }

    fn huge_page_sizes(&self) -> &[usize] {
        static SIZES: LazyLock<Vec<usize>> = LazyLock::new(|| {
            let folder =
                |size: usize| format!("/sys/kernel/mm/hugepages/hugepages-{}kB", size >> 10);
            let sizes = (16..usize::BITS.min(35)).map(|shift| 1 << shift);
            sizes.filter(|&size| Path::new(&folder(size)).exists()).collect()
        });
        &SIZES
    }
}

#[cfg(test)]
mod tests {
    use cambric_hal::Block;

    use super::*;

    #[test]
    fn blocks_are_aligned_and_writable_to_their_last_byte() {
        for (size, align) in [(1, 1), (5000, 64), (1 << 20, 1 << 21), (4 << 30, 8)] {
            let layout = Layout::from_size_align(size, align).unwrap();
            let block = Block::new(&System, layout, Pages::Base).unwrap();
            assert_eq!(block.start().addr().get() % align.max(4096), 0);
            // SAFETY: the last byte is inside the block.
            assert_eq!(unsafe { block.start().add(size - 1).replace(1) }, 0);
        }
    }

    #[test]
    fn impossible_requests_are_errors() {
        let refused = |size, pages| {
            let result = System.allocate(Layout::from_size_align(size, 1).unwrap(), pages);
            result == Err(Error::NoMemory { needed: size })
        };
        assert!(refused(isize::MAX as usize, Pages::Base));
        assert!([0, 1, 12345, 1 << 50].into_iter().all(|size| refused(1, Pages::Huge(size))));
    }

    #[test]
    fn every_huge_page_size_of_the_kernels_is_found() {
        let folders = std::fs::read_dir("/sys/kernel/mm/hugepages").map_or(0, Iterator::count);
        assert_eq!(System.huge_page_sizes().len(), folders);
    }
}
