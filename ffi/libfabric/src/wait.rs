//! Sleeping outside a domain's gate, in a blocking read or on a descriptor in the caller's loop.

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use cambric::{CompletionQueue, Count, Counter, EventQueue, Wait};
use rustix::event::{EventfdFlags, PollFd, PollFlags, epoll, eventfd, poll};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use crate::abi::*;
use crate::gate::lock;
use crate::status::{Errno, Result};

/// About what going to sleep and being woken costs.
const SPIN: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_secs(86_400);

/// Wakes one sleeper from another thread.
pub(crate) struct Bell(OwnedFd);

impl Bell {
    pub(crate) fn ring(bell: &Weak<Self>) {
        // It fails only if the count is at its maximum, when it is readable anyway.
        let _ = bell.upgrade().map(|bell| rustix::io::write(&bell.0, &1u64.to_ne_bytes()));
    }
}

/// What ends a sleep: the bell, a device's descriptor or the time.
pub(crate) struct Nap {
    bell: Arc<Bell>,
    devices: Vec<RawFd>,
    limit: Duration,
}

impl Nap {
    fn new() -> Result<Self> {
        let bell = Bell(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        Ok(Self { bell: bell.into(), devices: Vec::new(), limit: LONGEST_NAP })
    }

    fn arm(&mut self, object: &impl Waitable) -> Result<bool> {
        let _ = rustix::io::read(&self.bell.0, &mut [0; 8]);
        self.devices.clear();
        self.limit = LONGEST_NAP;
        object.arm(self)
    }

    pub(crate) fn bell(&self) -> Weak<Bell> {
        Arc::downgrade(&self.bell)
    }

    pub(crate) fn shorten(&mut self, limit: Duration) {
        self.limit = self.limit.min(limit);
    }

    #[allow(unsafe_code)]
    fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        // SAFETY: they are only waited on. One that another thread has closed ends a nap early.
        let devices = self.devices.iter().map(|&raw| unsafe { BorrowedFd::borrow_raw(raw) });
        devices.chain([self.bell.0.as_fd()])
    }

    fn timespec(&self) -> Timespec {
        // A timer takes zero for never.
        self.limit.max(Duration::from_nanos(1)).try_into().unwrap_or_default()
    }
}

/// What a sleeper waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Interest {
    Completion(CompletionQueue),
    Change(Counter, Count),
    Event(EventQueue),
}

impl Interest {
    fn has_come(self, core: &cambric::Domain) -> bool {
        match self {
            Self::Completion(queue) => core.has_completion(queue) != Ok(false),
            Self::Change(counter, seen) => core.count(counter) != Ok(seen),
            Self::Event(queue) => core.has_event(queue) != Ok(false),
        }
    }
}

struct Sleeper {
    bell: Weak<Bell>,
    interest: Interest,
    until: Wait,
}

/// The threads that sleep on one domain.
#[derive(Default)]
pub(crate) struct Sleepers(Vec<Sleeper>);

impl Sleepers {
    /// Says whether the caller may sleep.
    pub(crate) fn arm(
        &mut self,
        core: &mut cambric::Domain,
        interest: Interest,
        nap: &mut Nap,
    ) -> bool {
        core.poll();
        let (wait, bell) = (core.prepare_wait(), nap.bell());
        self.0.retain(|sleeper| !sleeper.bell.ptr_eq(&bell));
        self.wake_those_due(core, wait);
        let (Wait::Until(time), false) = (wait, interest.has_come(core)) else { return false };
        nap.devices.extend(core.wait_descriptors());
        nap.shorten(time.since(core.now()));
        self.0.push(Sleeper { bell, interest, until: wait });
        true
    }

    /// Another thread's call may have finished a sleeper's work, or disarmed the devices.
    #[inline]
    pub(crate) fn review(&mut self, core: &mut cambric::Domain) {
        if !self.0.is_empty() {
            self.0.retain(|sleeper| sleeper.bell.strong_count() > 0);
            let wait = if self.0.is_empty() { Wait::Ready } else { core.prepare_wait() };
            self.wake_those_due(core, wait);
        }
    }

    fn wake_those_due(&mut self, core: &cambric::Domain, wait: Wait) {
        let is_due = |sleeper: &mut Sleeper| {
            wait < sleeper.until
                || sleeper.interest.has_come(core)
                || sleeper.bell.strong_count() == 0
        };
        self.0.extract_if(.., is_due).for_each(|sleeper| Bell::ring(&sleeper.bell));
    }

    pub(crate) fn wake_all(&mut self) {
        self.0.drain(..).for_each(|sleeper| Bell::ring(&sleeper.bell));
    }
}

/// A queue or a counter.
pub(crate) trait Waitable {
    /// Fills in the nap and says that it may be taken, unless there is something to read.
    fn arm(&self, nap: &mut Nap) -> Result<bool>;
}

/// Repeats `attempt` while it fails with `-FI_EAGAIN`, for up to `milliseconds` unless negative.
pub(crate) fn block<T>(
    object: &impl Waitable,
    milliseconds: c_int,
    mut attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    let timeout = u64::try_from(milliseconds).map_or(Duration::MAX, Duration::from_millis);
    let (start, mut nap) = (Instant::now(), None);
    loop {
        let waited = match attempt() {
            Err(Errno::AGAIN) => start.elapsed(),
            outcome => return outcome,
        };
        let left = timeout.checked_sub(waited).ok_or(Errno::AGAIN)?;
        if waited < SPIN {
            continue;
        }
        let nap = match &mut nap {
            Some(nap) => nap,
            None => nap.insert(Nap::new()?),
        };
        if nap.arm(object)? {
            nap.shorten(left);
            let watch = |descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN);
            match poll(&mut nap.descriptors().map(watch).collect::<Vec<_>>(), Some(&nap.timespec()))
            {
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
    }
}

/// One descriptor that is readable when a nap would end.
struct Descriptor {
    all: OwnedFd,
    timer: OwnedFd,
    nap: Nap,
}

impl Descriptor {
    fn new() -> Result<Self> {
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        let made =
            Self { all: epoll::create(epoll::CreateFlags::CLOEXEC)?, timer, nap: Nap::new()? };
        made.watch_all().map(|()| made)
    }

    fn watch_all(&self) -> Result {
        self.nap.descriptors().chain([self.timer.as_fd()]).try_for_each(|descriptor| {
            let nothing = epoll::EventData::new_u64(0);
            match epoll::add(&self.all, descriptor, nothing, epoll::EventFlags::IN) {
                Ok(()) | Err(rustix::io::Errno::EXIST) => Ok(()),
                Err(errno) => Err(errno.into()),
            }
        })
    }
}

/// What a queue or a counter has for `FI_GETWAIT` and `fi_trywait`.
pub(crate) struct WaitObject {
    kind: u32,
    descriptor: Mutex<Option<Descriptor>>,
}

impl WaitObject {
    pub(crate) fn new(kind: u32) -> Result<Self> {
        let kind = match kind {
            FI_WAIT_UNSPEC => FI_WAIT_FD,
            FI_WAIT_NONE | FI_WAIT_FD | FI_WAIT_YIELD => kind,
            _ => return Err(Errno::NOT_OFFERED.because("the only wait object is FI_WAIT_FD")),
        };
        Ok(Self { kind, descriptor: Mutex::default() })
    }

    /// The descriptor is made when it is first needed, since most callers never ask.
    fn with_descriptor<T>(&self, call: impl FnOnce(&mut Descriptor) -> Result<T>) -> Result<T> {
        if self.kind != FI_WAIT_FD {
            return Err(Errno::NO_DATA.because("the object was opened without a wait object"));
        }
        match &mut *lock(&self.descriptor) {
            Some(descriptor) => call(descriptor),
            none => call(none.insert(Descriptor::new()?)),
        }
    }

    pub(crate) fn control(&self, command: c_int, argument: Ptr<u8>) -> Result {
        let answer = match command {
            FI_GETWAITOBJ => self.kind as c_int,
            FI_GETWAIT => self.with_descriptor(|descriptor| Ok(descriptor.all.as_raw_fd()))?,
            _ => return Err(Errno::NOT_OFFERED),
        };
        argument.cast().put(answer);
        Ok(())
    }

    /// Fails with `-FI_EAGAIN` unless the caller may sleep on the descriptor.
    pub(crate) fn try_wait(&self, object: &impl Waitable) -> Result {
        self.with_descriptor(|descriptor| {
            if !descriptor.nap.arm(object)? {
                return Err(Errno::AGAIN);
            }
            let once = Itimerspec {
                it_interval: Timespec::default(),
                it_value: descriptor.nap.timespec(),
            };
            time::timerfd_settime(&descriptor.timer, TimerfdTimerFlags::empty(), &once)?;
            descriptor.watch_all()
        })
    }
}
