//! Sleeping outside a domain's lock, in a blocking read or on a descriptor in the caller's loop.

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use cambric::{Error, Interrupter, Pause, Waiter};
use rustix::event::{EventfdFlags, epoll, eventfd};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use crate::abi::*;
use crate::status::{Errno, Result};
use crate::sync::lock;

const LONGEST_SLEEP: Duration = Duration::from_secs(86_400);

type Wake = dyn Fn() + Send + Sync;

/// Wakes one sleeper from another thread, if it still sleeps.
pub(crate) struct Waker(Weak<Wake>);

impl Waker {
    pub(crate) fn wake(&self) {
        if let Some(wake) = self.0.upgrade() {
            wake();
        }
    }

    pub(crate) fn is_awaited(&self) -> bool {
        self.0.strong_count() > 0
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
        self.0.ptr_eq(&other.0)
    }
}

/// What ends a sleep: its waker, a device's descriptor or the time.
pub(crate) struct WaitSet {
    wake: Arc<Wake>,
    devices: Vec<RawFd>,
    limit: Duration,
}

impl WaitSet {
    fn new(wake: impl Fn() + Send + Sync + 'static) -> Self {
        Self { wake: Arc::new(wake), devices: Vec::new(), limit: LONGEST_SLEEP }
    }

    fn arm(&mut self, object: &impl Waitable) -> Result<bool> {
        self.devices.clear();
        self.limit = LONGEST_SLEEP;
        object.arm(self)
    }

    pub(crate) fn waker(&self) -> Waker {
        Waker(Arc::downgrade(&self.wake))
    }

    pub(crate) fn watch(&mut self, devices: impl Iterator<Item = RawFd>) {
        self.devices.extend(devices);
    }

    pub(crate) fn shorten(&mut self, limit: Duration) {
        self.limit = self.limit.min(limit);
    }
}

/// A queue or a counter.
pub(crate) trait Waitable {
    /// Whether a signal's handler ends a blocking call, with `-FI_EINTR`.
    const ENDS_AT_SIGNAL: bool = true;

    /// Fills in the set and says that the caller may sleep, unless there is something to read.
    fn arm(&self, set: &mut WaitSet) -> Result<bool>;
}

/// Repeats `attempt` while it fails with `-FI_EAGAIN`, for up to `milliseconds` unless negative.
/// It fails with `-FI_ETIMEDOUT` after that.
pub(crate) fn block<T: Waitable, Found>(
    object: &T,
    milliseconds: c_int,
    mut attempt: impl FnMut() -> Result<Found>,
) -> Result<Found> {
    match attempt() {
        Err(Errno::AGAIN) if milliseconds == 0 => return Err(Errno::TIMED_OUT),
        Err(Errno::AGAIN) => {}
        outcome => return outcome,
    }
    // Most waits end while they spin, and never need the descriptor of an interrupter.
    let (mut waiter, mut sleeper) = (Waiter::new(), None);
    waiter.begin(u64::try_from(milliseconds).map_or(Duration::MAX, Duration::from_millis));
    loop {
        if !waiter.is_spinning() {
            let (_, set) = match &mut sleeper {
                Some(sleeper) => sleeper,
                None => sleeper.insert(new_sleeper()?),
            };
            if set.arm(object)? {
                waiter.sleep_on(set.devices.drain(..), set.limit);
            }
        }
        match waiter.pause(sleeper.as_ref().map(|(interrupter, _)| interrupter)) {
            Err(Error::TimedOut) => return Err(Errno::TIMED_OUT),
            Ok(Pause::Signalled) if T::ENDS_AT_SIGNAL => return Err(Errno::INTERRUPTED),
            paused => _ = paused?,
        }
        match attempt() {
            Err(Errno::AGAIN) => {}
            outcome => return outcome,
        }
    }
}

fn new_sleeper() -> Result<(Interrupter, WaitSet)> {
    let interrupter = Interrupter::new()?;
    Ok((interrupter.clone(), WaitSet::new(move || interrupter.interrupt())))
}

/// As [`block`], for a queue, whose reads say no more than that they found nothing.
pub(crate) fn block_on_queue<T>(
    queue: &impl Waitable,
    milliseconds: c_int,
    attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    match block(queue, milliseconds, attempt) {
        Err(Errno::TIMED_OUT | Errno::INTERRUPTED) => Err(Errno::AGAIN),
        outcome => outcome,
    }
}

/// One descriptor that is readable when a sleep would end.
struct Descriptor {
    all: OwnedFd,
    timer: OwnedFd,
    event: Arc<OwnedFd>,
    set: WaitSet,
}

impl Descriptor {
    fn new() -> Result<Self> {
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        let all = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let event = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let signal = event.clone();
        // It fails only if the count is at its maximum, when it is readable anyway.
        let set = WaitSet::new(move || _ = rustix::io::write(&signal, &1u64.to_ne_bytes()));
        let made = Self { all, timer, event, set };
        made.watch_all().map(|()| made)
    }

    #[allow(unsafe_code)]
    fn watch_all(&self) -> Result {
        // SAFETY: they are only waited on. One that another thread has closed is an error.
        let devices = self.set.devices.iter().map(|&raw| unsafe { BorrowedFd::borrow_raw(raw) });
        devices.chain([self.event.as_fd(), self.timer.as_fd()]).try_for_each(|descriptor| {
            let nothing = epoll::EventData::new_u64(0);
            match epoll::add(&self.all, descriptor, nothing, epoll::EventFlags::IN) {
                Ok(()) | Err(rustix::io::Errno::EXIST) => Ok(()),
                Err(errno) => Err(errno.into()),
            }
        })
    }

    fn arm(&mut self, object: &impl Waitable) -> Result {
        _ = rustix::io::read(&self.event, &mut [0; 8]);
        if !self.set.arm(object)? {
            return Err(Errno::AGAIN);
        }
        // A timer takes zero for never.
        let it_value = self.set.limit.max(Duration::from_nanos(1)).try_into().unwrap_or_default();
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once)?;
        self.watch_all()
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

    pub(crate) fn control(&self, command: c_int, argument: Void) -> Result {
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
        self.with_descriptor(|descriptor| descriptor.arm(object))
    }
}
