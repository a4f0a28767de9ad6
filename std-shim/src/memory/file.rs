//! Nameless memory files, and mappings of them.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU8;

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags, SeekFrom};
use rustix::io::{Errno, Result};
use rustix::mm::{self, MapFlags, ProtFlags};

use super::fork::{self, Descriptor};
use super::system::unmap;

/// What goes before the bytes in a file that is lent to peers: a multiple of every page size. Its
/// first byte is 1 once the loan is over.
pub(super) const HEADER: usize = 64 << 10;

/// A memfd that can never shrink, so that touching a mapping of it can never raise SIGBUS.
#[derive(Debug)]
pub(crate) struct MemoryFile(Descriptor);

impl MemoryFile {
    /// A file of `len` zeros, which take memory only once they are touched.
    pub(crate) fn new(label: &CStr, len: usize) -> Result<Self> {
        let file = Self::unsealed(label, len)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
        Ok(file)
    }

    /// As [`new`](Self::new), with the only mapping that will ever be able to write to it.
    pub(crate) fn with_sole_writer(label: &CStr, len: usize) -> Result<(Self, Mapping)> {
        let file = Self::unsealed(label, len)?;
        let mapping = file.map(0, len, true)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::FUTURE_WRITE | SealFlags::SEAL)?;
        Ok((file, mapping))
    }

    fn unsealed(label: &CStr, len: usize) -> Result<Self> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = Self(Descriptor::open(|| fs::memfd_create(label, flags))?);
        file.grow(len)?;
        Ok(file)
    }

    /// Checks a descriptor that a peer sent.
    pub(crate) fn from_peer(descriptor: Descriptor) -> Result<Self> {
        let sealed = fs::fcntl_get_seals(&descriptor)?.contains(SealFlags::SHRINK);
        // A file of huge pages raises SIGBUS when they run out.
        let plain = i128::from(fs::fstatfs(&descriptor)?.f_type) == i128::from(libc::TMPFS_MAGIC);
        if sealed && plain { Ok(Self(descriptor)) } else { Err(Errno::INVAL) }
    }

    pub(crate) fn grow(&self, len: usize) -> Result<()> {
        // Past this limit the kernel would send SIGXFSZ, which kills.
        let limit = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
        if limit.is_some_and(|limit| len as u64 > limit) {
            return Err(Errno::FBIG);
        }
        fs::ftruncate(self, len as u64)
    }

    /// Turns a range back into zeros, and frees its pages.
    pub(crate) fn erase(&self, offset: usize, len: usize) -> Result<()> {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        fs::fallocate(self, flags, offset as u64, len as u64)
    }

    /// The first range from `offset` on whose pages have been touched, if any.
    pub(crate) fn touched_from(&self, offset: usize) -> Option<Range<usize>> {
        let start = match fs::seek(self, SeekFrom::Data(offset as u64)) {
            Err(Errno::NXIO) => return None,
            // Where the kernel will not tell, any page may have been.
            start => start.unwrap_or(offset as u64),
        };
        let end = fs::seek(self, SeekFrom::Hole(start)).map_or(usize::MAX, |end| end as usize);
        Some(start as usize..end)
    }

    /// Maps a range, which must start on a page and lie inside the file.
    pub(crate) fn map(&self, offset: usize, len: usize, writable: bool) -> Result<Mapping> {
        let size = usize::try_from(fs::fstat(self)?.st_size).unwrap_or(usize::MAX);
        if offset.checked_add(len).is_none_or(|end| end > size) {
            return Err(Errno::INVAL);
        }
        let rights = if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        // SAFETY: the kernel chooses the place, and the mapping unguards it when dropped.
        let start = unsafe { self.mmap(ptr::null_mut(), offset, len, rights, MapFlags::empty()) }?;
        Ok(Mapping { start, len })
    }

    /// Puts a range of the file in place of the pages at `start`.
    ///
    /// # Safety
    /// The range is inside the file. The caller owns the pages, lets their contents change at any
    /// time, and calls [`fork::unguard_mapping`] before unmapping them.
    pub(crate) unsafe fn map_over(
        &self,
        start: NonNull<u8>,
        offset: usize,
        len: usize,
    ) -> Result<()> {
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: as the caller promises.
        unsafe { self.mmap(start.as_ptr(), offset, len, rights, MapFlags::FIXED) }.map(drop)
    }

    /// # Safety
    /// As for `map_over`, where `flags` fix the place.
    unsafe fn mmap(
        &self,
        at: *mut u8,
        offset: usize,
        len: usize,
        rights: ProtFlags,
        flags: MapFlags,
    ) -> Result<NonNull<u8>> {
        // SAFETY: as the caller promises.
        unsafe {
            fork::guard_mapping(len, || {
                let flags = flags | MapFlags::SHARED;
                let start = mm::mmap(at.cast(), len, rights, flags, self, offset as u64)?;
                NonNull::new(start.cast()).ok_or(Errno::NOMEM)
            })
        }
    }
}

impl AsFd for MemoryFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Part of a [`MemoryFile`], which another process may be writing. It outlives the descriptor.
#[derive(Debug)]
pub(crate) struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping belongs to the process, and yields only its address and length.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    #[inline]
    pub(crate) fn start(&self) -> NonNull<u8> {
        self.start
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The first byte, as of a [`HEADER`].
    #[inline]
    pub(super) fn flag(&self) -> &AtomicU8 {
        // SAFETY: a mapping is never empty, and no other reference is made to a header.
        unsafe { AtomicU8::from_ptr(self.start.as_ptr()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        fork::unguard_mapping(self.start);
        // SAFETY: this is the only owner of the range.
        unsafe { unmap(self.start.as_ptr(), self.len) }
    }
}

/// Names the cause of a failed system call, and the remedy for the usual shortages.
pub(crate) fn os_error(what: &'static str, errno: Errno) -> cambric_hal::Error {
    let what = match errno {
        Errno::MFILE => "out of file descriptors: raise `ulimit -n`",
        Errno::NFILE => "the system is out of file descriptors: raise fs.file-max",
        Errno::NOMEM => "out of memory or mappings: see `ulimit -v` and vm.max_map_count",
        Errno::FBIG => "shared memory exceeds the file size limit: raise `ulimit -f`",
        _ => what,
    };
    cambric_hal::Error::Device { what, code: errno.raw_os_error() }
}

/// Why `len` bytes that a user asked for could not be had.
pub(crate) fn allocation_error(len: usize, errno: Errno) -> cambric_hal::Error {
    match errno {
        Errno::NOMEM => cambric_hal::Error::NoMemory { needed: len },
        _ => os_error("cannot create shared memory", errno),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_could_raise_sigbus_is_refused() {
        let unsealed = Descriptor::open(|| fs::memfd_create(c"test", MemfdFlags::CLOEXEC));
        assert!(MemoryFile::from_peer(unsealed.unwrap()).is_err());
        let file = MemoryFile::from_peer(MemoryFile::new(c"test", 100).unwrap().0).unwrap();
        assert_eq!(fs::ftruncate(&file, 0), Err(Errno::PERM));
        assert!(file.map(0, 101, false).is_err() && file.map(1, usize::MAX, false).is_err());
        assert_eq!(file.map(0, 100, false).unwrap().len(), 100);
    }
}
