//! Device memory, reached through the copy functions that a caller gives its domain, or by a card
//! through its dmabuf.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, Weak};

use cambric::{Error, MemoryKind};
use cambric_hal::Dmabuf;

use crate::abi::*;
use crate::buffers::{Memory, one};
use crate::object::{lend, lend_mut};
use crate::status::{Errno, Required, Result};
use crate::sync::lock;

/// What `fi_set_ops` calls the table.
pub(crate) const HOOKS_NAME: &str = "hmem_override_ops";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[allow(unpredictable_function_pointer_comparisons, reason = "a miss only makes a second class")]
pub(crate) struct Hooks {
    copy_from: CopyFromDevice,
    copy_to: CopyToDevice,
}

impl Hooks {
    pub(crate) fn new(table: Ptr<fi_hmem_override_ops>) -> Result<Self> {
        let table = table.get().required()?;
        let lacking = || Errno::INVALID.because("fi_hmem_override_ops lacks a function");
        let both = table.copy_from_hmem_iov.zip(table.copy_to_hmem_iov);
        both.map(|(copy_from, copy_to)| Self { copy_from, copy_to }).ok_or_else(lacking)
    }

    /// One device's memory. A buffer's class must last for ever, so each is made only once.
    pub(crate) fn memory(self, interface: u32, number: u64) -> &'static Memory {
        static KNOWN: Mutex<BTreeMap<Device, &'static Memory>> = Mutex::new(BTreeMap::new());
        let device = Device { hooks: self, interface, number };
        lock(&KNOWN)
            .entry(device)
            .or_insert_with(|| Box::leak(Memory::of_kind(Box::leak(Box::new(device))).into()))
    }
}

/// The dmabufs of the regions that are open, oldest first.
static EXPORTS: Mutex<Vec<Weak<Export>>> = Mutex::new(Vec::new());

/// A range of a device's memory that lies in a dmabuf. Cards reach it while this lives.
pub(crate) struct Export {
    device: (u32, u64),
    addresses: Range<usize>,
    /// Where the first of them is in the dmabuf.
    offset: u64,
    /// A copy, since a card registers it later and the caller may have closed its own.
    file: OwnedFd,
}

impl Export {
    pub(crate) fn new(device: (u32, u64), range: iovec, given: &fi_mr_dmabuf) -> Result<Arc<Self>> {
        if given.fd < 0 {
            return Err(Errno(libc::EBADF).because("the dmabuf has no descriptor"));
        }
        // SAFETY: the caller keeps it open during the call.
        let file = rustix::io::fcntl_dupfd_cloexec(unsafe { BorrowedFd::borrow_raw(given.fd) }, 0)?;
        let start = range.iov_base.address();
        let addresses = start..start.saturating_add(range.iov_len);
        let export = Arc::new(Self { device, addresses, offset: given.offset, file });
        let mut all = lock(&EXPORTS);
        all.retain(|export| export.strong_count() > 0);
        all.push(Arc::downgrade(&export));
        Ok(export)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Device {
    hooks: Hooks,
    interface: u32,
    number: u64,
}

fn range(start: NonNull<u8>, len: usize) -> [iovec; 1] {
    // SAFETY: only the caller's own function follows it.
    one(unsafe { Ptr::new(start.as_ptr()) }, len)
}

fn check(copied: isize, len: usize) -> Result<(), Error> {
    let code = copied.min(0).saturating_neg().try_into().unwrap_or(0);
    let failure = Error::Device { what: "a copy function of fi_hmem_override_ops failed", code };
    if usize::try_from(copied) == Ok(len) { Ok(()) } else { Err(failure) }
}

impl MemoryKind for Device {
    unsafe fn copy_to_host(&self, from: NonNull<u8>, to: &mut [u8]) -> Result<(), Error> {
        let (from, len, copy) = (range(from, to.len()), to.len(), self.hooks.copy_from);
        check(copy(lend_mut(to), len, self.interface, self.number, lend(&from), 1, 0), len)
    }

    unsafe fn copy_from_host(&self, to: NonNull<u8>, from: &[u8]) -> Result<(), Error> {
        let (to, len, copy) = (range(to, from.len()), from.len(), self.hooks.copy_to);
        check(copy(self.interface, self.number, lend(&to), 1, 0, lend(from), len), len)
    }

    fn dmabuf(&self, start: NonNull<u8>, len: usize) -> Option<Dmabuf> {
        lock(&EXPORTS).iter().rev().filter_map(Weak::upgrade).find_map(|export| {
            let skipped = start.addr().get().checked_sub(export.addresses.start)?;
            let fits = skipped.checked_add(len)? <= export.addresses.len();
            let offset = export.offset + skipped as u64;
            (fits && export.device == (self.interface, self.number))
                .then_some(Dmabuf { descriptor: export.file.as_raw_fd(), offset })
        })
    }
}
