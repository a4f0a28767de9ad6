//! Sleeping on descriptors until another thread rings.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::task::Wake;
use std::time::Duration;

use cambric_core::{Error, Instant};
use rustix::event::{EventfdFlags, eventfd};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

use crate::clock;
use crate::memory::file::os_error;
use crate::memory::fork::Descriptor;

const LONGEST_SLEEP: Duration = Duration::from_secs(86_400);

const QUIET: u8 = 0;
const ASLEEP: u8 = 1;
const RUNG: u8 = 2;

/// Wakes one thread. Ringing costs a system call only while that thread sleeps.
#[derive(Debug)]
pub(crate) struct Alarm {
    state: AtomicU8,
    signal: OwnedFd,
}

impl Alarm {
    pub(crate) fn new() -> Result<Arc<Self>, Error> {
        let signal = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|errno| os_error("cannot open a descriptor to wake a thread by", errno))?;
        Ok(Arc::new(Self { state: AtomicU8::new(QUIET), signal }))
    }

    pub(crate) fn ring(&self) {
        if self.state.swap(RUNG, Ordering::AcqRel) == ASLEEP {
            // It fails only if the count is at its maximum, when it is readable anyway.
            let _ = rustix::io::write(&self.signal, &1u64.to_ne_bytes());
        }
    }

    /// Whether it has rung since the last call.
    pub(crate) fn take(&self) -> bool {
        self.state.load(Ordering::Relaxed) == RUNG && self.change(RUNG, QUIET)
    }

    fn change(&self, from: u8, to: u8) -> bool {
        self.state.compare_exchange(from, to, Ordering::AcqRel, Ordering::Acquire).is_ok()
    }

    /// What goes first in the list given to [`sleep`](Self::sleep).
    pub(crate) fn entry(&self) -> libc::pollfd {
        readable(self.signal.as_raw_fd())
    }

    /// As [`sleep`], but not past a ring that has not been taken.
    pub(crate) fn sleep(&self, list: &mut [libc::pollfd], until: Instant) -> Result<Woken, Error> {
        if !self.change(QUIET, ASLEEP) {
            return Ok(Woken::Descriptor);
        }
        let woken = sleep(list, until);
        self.change(ASLEEP, QUIET);
        if list[0].revents != 0 {
            // The state says that it rang. The count only made it readable.
            let _ = rustix::io::read(&self.signal, &mut [0; 8]);
        }
        woken
    }
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.ring();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.ring();
    }
}

/// A descriptor that turns readable at a time, and stays so until it is set again or cleared.
#[derive(Debug)]
pub(crate) struct Timer(Descriptor);

impl Timer {
    pub(crate) fn new() -> Result<Self, Error> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let opened = Descriptor::open(|| timerfd_create(TimerfdClockId::Monotonic, flags));
        opened.map(Self).map_err(|errno| os_error("cannot open a timer", errno))
    }

    pub(crate) fn ring_in(&self, time: Duration) {
        // No time at all would stop it.
        let time = time.clamp(Duration::from_nanos(1), LONGEST_SLEEP);
        let it_value =
            Timespec { tv_sec: time.as_secs() as _, tv_nsec: time.subsec_nanos().into() };
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        // It fails only in a forked child, which has no thread to wake.
        let _ = timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &once);
    }

    /// Says whether it had rung.
    pub(crate) fn clear(&self) -> bool {
        rustix::io::read(&self.0, &mut [0; 8]).is_ok()
    }
}

impl AsRawFd for Timer {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }
}

pub(crate) fn readable(fd: RawFd) -> libc::pollfd {
    libc::pollfd { fd, events: libc::POLLIN, revents: 0 }
}

/// What ended a sleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Woken {
    Descriptor,
    Time,
    Signal,
}

pub(crate) fn sleep(list: &mut [libc::pollfd], until: Instant) -> Result<Woken, Error> {
    let left = until.since(clock::precise()).min(LONGEST_SLEEP);
    let timeout = libc::timespec { tv_sec: left.as_secs() as _, tv_nsec: left.subsec_nanos() as _ };
    // SAFETY: the array and the timeout are valid for the call.
    let count =
        unsafe { libc::ppoll(list.as_mut_ptr(), list.len() as _, &timeout, std::ptr::null()) };
    if count >= 0 {
        return Ok(if count > 0 { Woken::Descriptor } else { Woken::Time });
    }
    match std::io::Error::last_os_error().raw_os_error().unwrap_or(0) {
        libc::EINTR => Ok(Woken::Signal),
        code => Err(Error::Device { what: "sleeping on the devices failed", code }),
    }
}

/// A descriptor for the same thing as a device's, that may outlive the device.
#[cfg(feature = "tokio")]
pub(crate) fn duplicate(descriptor: RawFd) -> Result<OwnedFd, Error> {
    // SAFETY: the caller's node keeps its device open, and duplicating does nothing to it.
    let descriptor = unsafe { std::os::fd::BorrowedFd::borrow_raw(descriptor) };
    rustix::io::fcntl_dupfd_cloexec(descriptor, 0)
        .map_err(|errno| os_error("cannot duplicate the device's descriptor", errno))
}
