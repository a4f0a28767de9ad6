//! A userfaultfd that reports changes to mappings.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{array, io, ptr};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous};
use rustix::param::page_size;

const API: u64 = 0xaa;
/// From Linux 5.11 on, an unprivileged process needs this.
const USER_MODE_ONLY: libc::c_int = 1;

const FEATURE_REMAP: u64 = 1 << 2;
const FEATURE_REMOVE: u64 = 1 << 3;
const FEATURE_UNMAP: u64 = 1 << 6;

const IOCTL_REGISTER: u32 = 0x00;
const IOCTL_UNREGISTER: u32 = 0x01;
const IOCTL_WAKE: u32 = 0x02;
const IOCTL_ZERO_PAGE: u32 = 0x04;
const IOCTL_API: u32 = 0x3f;

const EVENT_FAULT: u8 = 0x12;
const EVENT_REMAP: u8 = 0x14;
const EVENT_REMOVE: u8 = 0x15;

/// The faults to ask for. None is wanted, but the kernel watches a range only for some.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    /// Those on pages that are not there, which every kernel offers. We must serve them, the
    /// kernel's own too, or a `read` into such a page would fail. So it can need a privilege.
    Missing = 1,
    /// Those on protected pages, of which there are none. It came to x86-64 in Linux 5.7, and to
    /// arm64 in 6.10.
    WriteProtect = 2,
}

pub(super) struct Userfault {
    descriptor: OwnedFd,
    mode: Mode,
    /// The start of a watched page of its own, which a fork clears.
    marker: &'static AtomicBool,
}

impl Userfault {
    pub(super) fn open(mode: Mode) -> io::Result<Self> {
        let descriptor = match mode {
            Mode::Missing => create(0),
            Mode::WriteProtect => create(USER_MODE_ONLY).or_else(|_| create(0)),
        }?;
        let features = FEATURE_REMAP | FEATURE_REMOVE | FEATURE_UNMAP;
        exchange(&descriptor, IOCTL_API, [API, features, 0])?;

        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the page is new and zeroed, and is never unmapped.
        let marker = unsafe {
            let page = mmap_anonymous(ptr::null_mut(), page_size(), protection, MapFlags::PRIVATE)?;
            madvise(page, page_size(), Advice::LinuxWipeOnFork)?;
            AtomicBool::from_ptr(page.cast())
        };
        marker.store(true, Relaxed);
        let userfault = Self { descriptor, mode, marker };
        match userfault.watch(marker.as_ptr().addr(), 1) && userfault.is_quiet() {
            true => Ok(userfault),
            false => Err(io::Error::last_os_error()),
        }
    }

    /// Whether this is the process that opened it. A child's mappings are not watched.
    pub(super) fn is_ours(&self) -> bool {
        self.marker.load(Relaxed)
    }

    /// Whether watching pages that nobody asked about is harmless: none is touched, or made slow.
    pub(super) fn can_watch_more(&self) -> bool {
        self.mode == Mode::WriteProtect
    }

    /// Watches the pages that hold a range.
    pub(super) fn watch(&self, start: usize, len: usize) -> bool {
        let first = start - start % page_size();
        let end = start.checked_add(len).and_then(|end| end.checked_next_multiple_of(page_size()));
        // On older kernels, pinning fails at a missing page rather than wait for us.
        let Some(end) = end.filter(|&end| self.mode != Mode::Missing || populate(first..end))
        else {
            return false;
        };
        let arguments = [first as u64, (end - first) as u64, self.mode as u64, 0];
        let Ok([.., offered]) = exchange(&self.descriptor, IOCTL_REGISTER, arguments) else {
            return false;
        };
        // A missing huge page could not be supplied.
        let can_serve = self.mode != Mode::Missing || offered & 1 << IOCTL_ZERO_PAGE != 0;
        if !can_serve {
            self.tell(IOCTL_UNREGISTER, first, end - first);
        }
        can_serve
    }

    /// Whether no change is under way. From before a watched page goes until its event has been
    /// read, the kernel refuses to supply any page without looking whether it is there.
    pub(super) fn is_quiet(&self) -> bool {
        let supplied = self.supply(self.marker.as_ptr().addr());
        supplied.is_err_and(|error| error.kind() == io::ErrorKind::AlreadyExists)
    }

    /// Whether [`is_quiet`](Self::is_quiet) is right when several threads make changes at once.
    /// Before Linux 5.15 the kernel kept one flag, which the first of two changes cleared.
    pub(super) fn counts_changes() -> bool {
        is_at_least((5, 15))
    }

    /// Sleeps until there may be an event.
    pub(super) fn wait(&self) {
        _ = poll(&mut [PollFd::new(&self.descriptor, PollFlags::IN)], None);
    }

    /// Reads an event, as the start and length of the range that lost its pages.
    pub(super) fn next_change(&self) -> Option<(usize, usize)> {
        let mut message = [[0; 8]; 4];
        rustix::io::read(&self.descriptor, message.as_flattened_mut()).ok()?;
        let [_, first, second, third] = message.map(|word| u64::from_ne_bytes(word) as usize);
        Some(match message[0][0] {
            EVENT_FAULT => {
                let page = second - second % page_size();
                if self.supply(page).is_err() {
                    // The thread faults again if it has to.
                    self.tell(IOCTL_WAKE, page, page_size());
                }
                (page, page_size())
            }
            EVENT_REMAP => {
                self.avoid_faults(second, third);
                (first, third)
            }
            EVENT_REMOVE => {
                self.avoid_faults(first, second - first);
                (first, second - first)
            }
            _ => (first, second - first),
        })
    }

    /// Stops watching a range that no cache knows any more, whose faults would only be slow.
    fn avoid_faults(&self, start: usize, len: usize) {
        if self.mode == Mode::Missing {
            self.tell(IOCTL_UNREGISTER, start, len);
        }
    }

    /// Puts zeros where a page is missing, as the kernel would have, and wakes whoever waits.
    fn supply(&self, page: usize) -> io::Result<[u64; 4]> {
        exchange(&self.descriptor, IOCTL_ZERO_PAGE, [page as u64, page_size() as u64, 0, 0])
    }

    /// Makes a request that takes only a range, and whose failure leaves nothing to do.
    fn tell(&self, number: u32, start: usize, len: usize) {
        let request = libc::_IOR::<[u64; 2]>(API as u32, number);
        _ = control(&self.descriptor, request, [start as u64, len as u64]);
    }
}

/// Whether the kernel has this version or a later one.
pub(super) fn is_at_least(version: (u32, u32)) -> bool {
    rustix::system::uname().release().to_str().ok().and_then(version_of) >= Some(version)
}

pub(super) fn version_of(release: &str) -> Option<(u32, u32)> {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|it| it.parse::<u32>().ok());
    Some((numbers.next()??, numbers.next()??))
}

fn create(flags: libc::c_int) -> io::Result<OwnedFd> {
    // SAFETY: the call takes no pointer, and a descriptor that it returns is new.
    unsafe {
        match libc::syscall(libc::SYS_userfaultfd, flags | libc::O_CLOEXEC | libc::O_NONBLOCK) {
            -1 => Err(io::Error::last_os_error()),
            descriptor => Ok(OwnedFd::from_raw_fd(descriptor as i32)),
        }
    }
}

/// Has the kernel read a byte of each page, so that none is missing. A bad address only fails.
fn populate(range: Range<usize>) -> bool {
    const BATCH: usize = 256;
    let mut scratch = [0_u8; BATCH];
    range.clone().step_by(BATCH * page_size()).all(|first| {
        let count = BATCH.min((range.end - first) / page_size());
        let pages: [_; BATCH] = array::from_fn(|index| libc::iovec {
            iov_base: ptr::without_provenance_mut(first.wrapping_add(index * page_size())),
            iov_len: 1,
        });
        let to = libc::iovec { iov_base: scratch.as_mut_ptr().cast(), iov_len: count };
        // SAFETY: only `scratch` is written, and the kernel checks the other addresses.
        let read = unsafe {
            libc::process_vm_readv(libc::getpid(), &to, 1, pages.as_ptr(), count as _, 0)
        };
        read == count as isize
    })
}

/// Makes a request whose structure the kernel also writes.
fn exchange<const N: usize>(
    descriptor: &OwnedFd,
    number: u32,
    fields: [u64; N],
) -> io::Result<[u64; N]> {
    control(descriptor, libc::_IOWR::<[u64; N]>(API as u32, number), fields)
}

fn control<const N: usize>(
    descriptor: &OwnedFd,
    request: libc::Ioctl,
    mut fields: [u64; N],
) -> io::Result<[u64; N]> {
    // SAFETY: the request carries the size of `fields`. Beyond them, ours write only zeros where
    // no page was, which changes no byte.
    match unsafe { libc::ioctl(descriptor.as_raw_fd(), request, fields.as_mut_ptr()) } {
        0 => Ok(fields),
        _ => Err(io::Error::last_os_error()),
    }
}
