//! A userfaultfd that reports changes to mappings, and never sees a fault.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{io, ptr};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous};
use rustix::param::page_size;

const API: u64 = 0xaa;
/// Lets an unprivileged process have a userfaultfd.
const USER_MODE_ONLY: libc::c_int = 1;

const FEATURE_WRITE_PROTECT: u64 = 1;
const FEATURE_REMAP: u64 = 1 << 2;
const FEATURE_REMOVE: u64 = 1 << 3;
const FEATURE_UNMAP: u64 = 1 << 6;
/// Unused, but it marks a kernel new enough to count overlapping changes rather than flag them.
const FEATURE_EXACT_ADDRESS: u64 = 1 << 11;

const IOCTL_REGISTER: u32 = 0x00;
const IOCTL_WRITE_PROTECT: u32 = 0x06;
const IOCTL_API: u32 = 0x3f;
/// We protect no page, so in this mode no access ever faults.
const MODE_WRITE_PROTECT: u64 = 1 << 1;
const DO_NOT_WAKE: u64 = 1 << 1;

const EVENT_REMAP: u8 = 0x14;

pub(super) struct Userfault {
    descriptor: OwnedFd,
    /// The start of a watched page of its own, which a fork clears.
    marker: &'static AtomicBool,
}

impl Userfault {
    pub(super) fn open() -> io::Result<Self> {
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | USER_MODE_ONLY;
        // SAFETY: the call takes no pointer, and a descriptor that it returns is new.
        let descriptor = unsafe {
            match libc::syscall(libc::SYS_userfaultfd, flags) {
                -1 => return Err(io::Error::last_os_error()),
                descriptor => OwnedFd::from_raw_fd(descriptor as i32),
            }
        };
        let events = FEATURE_REMAP | FEATURE_REMOVE | FEATURE_UNMAP;
        let features = events | FEATURE_WRITE_PROTECT | FEATURE_EXACT_ADDRESS;
        control(&descriptor, IOCTL_API, [API, features, 0])?;

        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the page is new and zeroed, and is never unmapped.
        let marker = unsafe {
            let page = mmap_anonymous(ptr::null_mut(), page_size(), protection, MapFlags::PRIVATE)?;
            madvise(page, page_size(), Advice::LinuxWipeOnFork)?;
            AtomicBool::from_ptr(page.cast())
        };
        marker.store(true, Relaxed);
        let userfault = Self { descriptor, marker };
        match userfault.watch(marker.as_ptr().addr(), 1) && userfault.is_quiet() {
            true => Ok(userfault),
            false => Err(io::Error::last_os_error()),
        }
    }

    /// Whether this is the process that opened it. A child's mappings are not watched.
    pub(super) fn is_ours(&self) -> bool {
        self.marker.load(Relaxed)
    }

    /// Watches the pages that hold a range. The kernel refuses most mappings of files.
    pub(super) fn watch(&self, start: usize, len: usize) -> bool {
        let first = start - start % page_size();
        let end = start.checked_add(len).and_then(|end| end.checked_next_multiple_of(page_size()));
        end.is_some_and(|end| {
            let arguments = [first as u64, (end - first) as u64, MODE_WRITE_PROTECT, 0];
            control(&self.descriptor, IOCTL_REGISTER, arguments).is_ok()
        })
    }

    /// Whether no change is under way. From before a watched page goes until its event has been
    /// read, the kernel refuses to change any page's protection, even to what it already is.
    pub(super) fn is_quiet(&self) -> bool {
        let arguments = [self.marker.as_ptr().addr() as u64, page_size() as u64, DO_NOT_WAKE];
        control(&self.descriptor, IOCTL_WRITE_PROTECT, arguments).is_ok()
    }

    /// Sleeps until there may be an event.
    pub(super) fn wait(&self) {
        _ = poll(&mut [PollFd::new(&self.descriptor, PollFlags::IN)], None);
    }

    /// Reads an event, as the start and length of the range that lost its pages.
    pub(super) fn next_change(&self) -> Option<(usize, usize)> {
        let mut message = [[0; 8]; 4];
        rustix::io::read(&self.descriptor, message.as_flattened_mut()).ok()?;
        let [_, start, end, moved_len] = message.map(|word| u64::from_ne_bytes(word) as usize);
        Some((start, if message[0][0] == EVENT_REMAP { moved_len } else { end - start }))
    }
}

/// Makes one of the requests above. Each takes a structure of 64-bit fields.
fn control<const N: usize>(
    descriptor: &OwnedFd,
    number: u32,
    mut fields: [u64; N],
) -> io::Result<()> {
    let request = libc::_IOWR::<[u64; N]>(API as u32, number);
    // SAFETY: the request carries the size of `fields`, and none of ours touches other memory.
    match unsafe { libc::ioctl(descriptor.as_raw_fd(), request, fields.as_mut_ptr()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
