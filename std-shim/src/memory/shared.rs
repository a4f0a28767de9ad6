//! Memory that peers on this host may map and reach directly.
//!
//! Each allocation is one memory file: a header, then the bytes. A mapping cannot be taken back,
//! so revoking raises a flag in the header and moves the owner to a fresh file.
#![allow(unsafe_code)]

use std::alloc::Layout;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cambric_core::Buffer;
use cambric_hal::{Error, MemorySource, Pages, ViewMut};
use rustix::io::Errno;
use rustix::mm::{self, MremapFlags};

use super::file::{HEADER, Mapping, MemoryFile, allocation_error};
use super::fork::{self, Origin};
use super::{System, alias};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Zeroed, page-aligned memory that opts in to direct mapping.
///
/// Peers on this host read and write a region inside it with plain loads and stores, without the
/// owner polling. They must be trusted: a peer that is given the region maps the whole allocation.
///
/// One region at a time is reached directly; further ones use packets. When that region is
/// revoked, every page that was touched is copied to a fresh one at the same address, so no other
/// thread may write to it during that call. A forked child sees zeros. It takes one file descriptor.
#[derive(Debug)]
pub struct Shared(Arc<Allocation>);

#[derive(Debug)]
struct Allocation {
    mapping: Mapping,
    /// The file behind the mapping, unless an [`Export`] has it or there was none to move to.
    file: Mutex<Option<MemoryFile>>,
}

#[expect(clippy::len_without_is_empty, reason = "it is never empty")]
impl Shared {
    /// Allocates `len` bytes, which take memory only once they are touched.
    pub fn new(len: usize) -> Result<Self, Error> {
        if len == 0 {
            return Err(Error::Invalid("shared memory must not be empty"));
        }
        if len > isize::MAX as usize - HEADER {
            return Err(Error::NoMemory { needed: len });
        }
        let failed = |errno| allocation_error(len, errno);
        let file = new_file(len).map_err(failed)?;
        let mapping = file.map(HEADER, len, true).map_err(failed)?;
        let allocation = Arc::new(Allocation { mapping, file: Mutex::new(Some(file)) });
        fork::set_owner(allocation.mapping.start(), &allocation);
        Ok(Self(allocation))
    }

    /// The first byte. It never moves.
    pub fn start(&self) -> NonNull<u8> {
        self.0.mapping.start()
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.0.mapping.len()
    }
}

/// Peers change the bytes at any time, so the buffer is copied from and to, and shows no slice.
impl From<Shared> for Buffer {
    fn from(shared: Shared) -> Self {
        let (start, len) = (shared.start(), shared.len());
        // SAFETY: the allocation keeps the pages mapped, and gives out no slice of them.
        unsafe { alias(shared.0, start, len) }
    }
}

fn new_file(len: usize) -> Result<MemoryFile, Errno> {
    MemoryFile::new(c"cambric-shared", HEADER + len)
}

impl Allocation {
    /// The ranges of the bytes that take memory in `file`. Reading any other would commit it.
    fn touched(&self, file: &MemoryFile) -> Vec<Range<usize>> {
        let (len, mut ranges, mut at) = (self.mapping.len(), Vec::new(), 0);
        while at < len
            && let Some(range) = file.touched_from(HEADER + at)
        {
            at = (range.end - HEADER).min(len);
            ranges.push((range.start - HEADER).min(at)..at);
        }
        ranges
    }

    /// # Safety
    /// `copy` has room for the whole allocation, and the ranges are inside that.
    unsafe fn copy_to(&self, copy: NonNull<u8>, ranges: &[Range<usize>]) {
        for range in ranges {
            // SAFETY: as the caller promises.
            unsafe {
                let from = self.mapping.start().add(range.start);
                copy.add(range.start).copy_from_nonoverlapping(from, range.len());
            }
        }
    }

    /// Copies what is `touched` to a fresh file, and maps that in place of the bytes.
    fn move_to_file(&self, touched: &[Range<usize>]) -> Result<MemoryFile, Errno> {
        let (start, len) = (self.mapping.start(), self.mapping.len());
        let file = new_file(len)?;
        let copy = file.map(HEADER, len, true)?;
        // SAFETY: both mappings hold `len` bytes, and ours unguards its pages when it is dropped.
        unsafe {
            self.copy_to(copy.start(), touched);
            file.map_over(start, HEADER, len)?;
        }
        Ok(file)
    }

    /// The same with private pages, which need no descriptor.
    fn move_to_private_pages(&self, touched: &[Range<usize>]) -> Option<()> {
        let (start, len) = (self.mapping.start(), self.mapping.len());
        let layout = Layout::array::<u8>(len).ok()?;
        let copy = System.allocate(layout, Pages::Base).ok()?;
        // SAFETY: the block holds `len` bytes, and is either moved over our own pages or released.
        unsafe {
            self.copy_to(copy, touched);
            let (from, to) = (copy.as_ptr().cast(), start.as_ptr().cast());
            let moved = mm::mremap_fixed(from, len, len, MremapFlags::MAYMOVE, to);
            moved.map(drop).map_err(|_| System.release(copy, layout, Pages::Base)).ok()
        }
    }
}

/// The right to hand a range of a [`Shared`] to peers. Dropping it revokes their mappings.
#[derive(Debug)]
pub(crate) struct Export {
    allocation: Arc<Allocation>,
    file: Option<MemoryFile>,
    handed_out: bool,
    origin: Origin,
    /// Where the range lies in the allocation.
    pub(crate) offset: usize,
    pub(crate) len: usize,
}

impl Export {
    pub(crate) fn new(start: NonNull<u8>, len: usize) -> Result<Self, Error> {
        let start = start.addr().get();
        let allocation = fork::owner_of::<Allocation>(start..start.saturating_add(len))
            .ok_or(Error::Unsupported("direct mapping of memory that is not `Shared`"))?;
        let offset = start - allocation.mapping.start().addr().get();
        let file = lock(&allocation.file).take();
        if file.is_none() {
            return Err(Error::Unsupported("direct mapping of two regions in one `Shared`"));
        }
        Ok(Self { allocation, file, handed_out: false, origin: Origin::here(), offset, len })
    }

    /// The file, to be sent to a peer.
    pub(crate) fn hand_out(&mut self) -> Option<&MemoryFile> {
        self.handed_out = true;
        self.file.as_ref()
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        // A forked child has other pages already.
        if self.origin.is_inherited() {
            return;
        }
        let mut file = self.file.take();
        if let Some(old) = file.take_if(|_| self.handed_out) {
            // A failure leaves peers with the old pages, which can no longer harm us.
            let _ = rustix::io::pwrite(&old, &[1], 0);
            let touched = self.allocation.touched(&old);
            drop(old);
            file = self.allocation.move_to_file(&touched).ok();
            if file.is_none() && self.allocation.move_to_private_pages(&touched).is_none() {
                log::error!("no memory to move a revoked region to: its peers still map it");
            }
        }
        *lock(&self.allocation.file) = file;
    }
}

/// A range of a peer's [`Shared`], mapped here.
#[derive(Debug)]
pub(crate) struct Import {
    /// From the header to the end of the range.
    mapping: Mapping,
    /// Where the range starts in the mapping.
    first: usize,
}

impl Import {
    pub(crate) fn new(file: &MemoryFile, offset: u64, len: u64) -> Option<Self> {
        let first = HEADER.checked_add(offset.try_into().ok()?)?;
        let mapping = file.map(0, first.checked_add(len.try_into().ok()?)?, true).ok()?;
        Some(Self { mapping, first })
    }

    #[inline]
    pub(crate) fn is_revoked(&self) -> bool {
        self.mapping.flag().load(Ordering::Acquire) != 0
    }

    #[inline]
    pub(crate) fn view(&mut self) -> ViewMut<'_> {
        let len = self.mapping.len() - self.first;
        // SAFETY: the range is the end of a writable mapping, to which no reference is ever made.
        unsafe { ViewMut::from_raw(self.mapping.start().add(self.first), len) }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::sync::atomic::AtomicU8;

    use super::*;

    #[test]
    fn impossible_sizes_are_errors() {
        assert!(matches!(Shared::new(0), Err(Error::Invalid(_))));
        for needed in [isize::MAX as usize / 2, usize::MAX] {
            assert_eq!(Shared::new(needed).unwrap_err(), Error::NoMemory { needed });
        }
    }

    #[test]
    fn revoking_commits_only_the_pages_that_were_touched() {
        let (len, marked) = ((1 << 30) + 5, [0, 1 << 29, (1 << 30) + 4]);
        let shared = Shared::new(len).unwrap();
        // SAFETY: the bytes are inside the allocation.
        let byte = |at| unsafe { AtomicU8::from_ptr(shared.start().add(at).as_ptr()) };
        marked.iter().for_each(|&at| byte(at).store(7, Ordering::Relaxed));
        let mut export = Export::new(shared.start(), len).unwrap();
        let old = export.hand_out().unwrap().as_fd().try_clone_to_owned().unwrap();
        drop(export);

        let new = lock(&shared.0.file).take().unwrap();
        for file in [old.as_fd(), new.as_fd()] {
            // A page may be a huge one.
            assert!(rustix::fs::fstat(file).unwrap().st_blocks * 512 <= 8 << 20);
        }
        assert_eq!(marked.map(|at| byte(at).load(Ordering::Relaxed)), [7; 3]);
    }

    #[test]
    fn without_a_descriptor_to_spare_the_owner_moves_to_private_pages() {
        let shared = Shared::new(5000).unwrap();
        let mut export = Export::new(shared.start(), 5000).unwrap();
        let mut import = Import::new(export.hand_out().unwrap(), 4999, 1).unwrap();
        import.view().copy_from([7].as_slice().into());
        let touched = shared.0.touched(export.hand_out().unwrap());
        shared.0.move_to_private_pages(&touched).unwrap();
        import.view().copy_from([8].as_slice().into());
        // SAFETY: the byte is inside the allocation.
        assert_eq!(unsafe { shared.start().add(4999).read() }, 7);
    }
}
