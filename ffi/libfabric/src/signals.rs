//! Lets signals in only while a thread sleeps, so that none comes unnoticed between two sleeps.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;
use std::{io, ptr};

use crate::status::{Errno, Result};

/// Blocks this thread's signals while it lives. It holds the mask from before.
pub(crate) struct HeldSignals(libc::sigset_t);

impl HeldSignals {
    pub(crate) fn new() -> Self {
        let (mut held, mut before) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
        // SAFETY: zero is a valid set, and none of these can fail with these arguments.
        unsafe {
            libc::sigfillset(held.as_mut_ptr());
            for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE] {
                libc::sigdelset(held.as_mut_ptr(), fault);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, held.as_ptr(), before.as_mut_ptr());
            Self(before.assume_init())
        }
    }

    /// Sleeps until a descriptor is readable or `limit` has passed, or fails once a handler has run.
    pub(crate) fn poll<'a>(
        &self,
        descriptors: impl Iterator<Item = BorrowedFd<'a>>,
        limit: Duration,
    ) -> Result {
        let watch = |it: BorrowedFd<'_>| libc::pollfd {
            fd: it.as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        };
        let mut watched: Vec<_> = descriptors.map(watch).collect();
        // The kernel delivers no signal to a poll that finds something, so ask for them again.
        if self.poll_once(&mut watched, limit)? {
            self.poll_once(&mut [], Duration::ZERO)?;
        }
        Ok(())
    }

    fn poll_once(&self, watched: &mut [libc::pollfd], limit: Duration) -> Result<bool> {
        let limit =
            libc::timespec { tv_sec: limit.as_secs() as _, tv_nsec: limit.subsec_nanos().into() };
        // SAFETY: the count is the slice's.
        match unsafe { libc::ppoll(watched.as_mut_ptr(), watched.len() as _, &limit, &self.0) } {
            ..0 => Err(Errno(io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO))),
            found => Ok(found > 0),
        }
    }
}

impl Drop for HeldSignals {
    fn drop(&mut self) {
        // SAFETY: the set came from the same call.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, ptr::null_mut()) };
    }
}
