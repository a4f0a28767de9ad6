//! Several descriptors to wait on, as one.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use cambric_hal::Error;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;

use crate::memory::file::os_error;
use crate::memory::fork::Descriptor;

/// A descriptor that is readable while any of those added to it is.
#[derive(Debug)]
pub(crate) struct Signals(Descriptor);

pub(crate) fn failure(errno: Errno) -> Error {
    os_error("cannot make a descriptor to wait on", errno)
}

impl Signals {
    pub(crate) fn new() -> Result<Self, Error> {
        Descriptor::open(|| epoll::create(CreateFlags::CLOEXEC)).map(Self).map_err(failure)
    }

    /// Adds a device's wait descriptor, if it has one.
    #[allow(unsafe_code)]
    pub(crate) fn add(&self, descriptor: Option<i32>) -> Result<(), Error> {
        let Some(descriptor) = descriptor else { return Ok(()) };
        // SAFETY: a device keeps its descriptor open, and watching one does nothing to it.
        let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
        epoll::add(&self.0, descriptor, EventData::new_u64(0), EventFlags::IN).map_err(failure)
    }

    /// Stops watching a descriptor. That wakes nobody who sleeps on this one.
    #[allow(unsafe_code)]
    pub(crate) fn remove(&self, descriptor: i32) {
        // SAFETY: as above.
        let _ = epoll::delete(&self.0, unsafe { BorrowedFd::borrow_raw(descriptor) });
    }

    pub(crate) fn descriptor(&self) -> i32 {
        self.0.as_fd().as_raw_fd()
    }
}
