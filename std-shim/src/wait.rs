//! Blocking waits: a short spin, then a sleep on the devices' descriptors.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use cambric_core::{
    Completion, CompletionQueue, Count, Counter, Error, Event, EventQueue, Instant, Wait,
};
use cambric_hal::Device;
use rustix::event::{EventfdFlags, eventfd};

use crate::{AnyDevice, Domain, clock};

/// About what going to sleep and being woken costs, so waiting never takes twice what it must.
const SPIN: Duration = Duration::from_micros(20);

type Core = cambric_core::Domain<AnyDevice>;

/// Ends a domain's wait from another thread.
#[derive(Clone, Debug)]
pub struct Waker(Arc<(OwnedFd, AtomicBool)>);

impl Waker {
    /// Makes the wait that is under way, or else the next one that would block, return
    /// [`Cancelled`](Error::Cancelled).
    pub fn wake(&self) {
        self.0.1.store(true, Ordering::Release);
        // It fails only if the count is at its maximum, when it is readable anyway.
        let _ = rustix::io::write(&self.0.0, &1u64.to_ne_bytes());
    }

    fn take(&self) -> bool {
        self.0.1.swap(false, Ordering::Acquire)
    }
}

#[derive(Default)]
pub(crate) struct Sleeper {
    waker: Option<Waker>,
    descriptors: Vec<libc::pollfd>,
}

impl Domain {
    /// A handle by which other threads end this domain's waits.
    pub fn waker(&mut self) -> Result<Waker, Error> {
        if let Some(waker) = &self.sleeper.waker {
            return Ok(waker.clone());
        }
        let descriptor =
            eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(|errno| {
                Error::Device {
                    what: "no descriptor could be opened for a waker",
                    code: errno.raw_os_error(),
                }
            })?;
        Ok(self.sleeper.waker.insert(Waker(Arc::new((descriptor, false.into())))).clone())
    }

    /// Waits for the next completion. Like every wait, it polls meanwhile, uses no CPU when idle,
    /// and ends in [`TimedOut`](Error::TimedOut) or, if [woken](Waker), [`Cancelled`](Error::Cancelled).
    pub fn wait_completion(
        &mut self,
        queue: CompletionQueue,
        timeout: Duration,
    ) -> Result<Completion, Error> {
        self.wait_for(timeout, |core| core.next_completion(queue))
    }

    /// Waits for the next event. If an error comes first, that is taken and its cause returned.
    pub fn wait_event(&mut self, queue: EventQueue, timeout: Duration) -> Result<Event, Error> {
        self.wait_for(timeout, |core| match core.next_event(queue)? {
            None => core.next_event_error(queue)?.map_or(Ok(None), |failure| Err(failure.error)),
            event => Ok(event),
        })
    }

    /// Waits until a counter's successes and errors together reach `total`.
    pub fn wait_count(
        &mut self,
        counter: Counter,
        total: u64,
        timeout: Duration,
    ) -> Result<Count, Error> {
        self.wait_for(timeout, |core| {
            Ok(Some(core.count(counter)?).filter(|count| count.total() >= total))
        })
    }

    /// Waits until `ready` yields something or fails.
    pub fn wait_for<T>(
        &mut self,
        timeout: Duration,
        mut ready: impl FnMut(&mut Core) -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        if let Some(found) = ready(self)? {
            return Ok(found);
        }
        let mut now = clock::precise();
        let (deadline, mut spin_until) = (now + timeout, now + SPIN);
        loop {
            self.read_clock(now);
            self.poll();
            let wait =
                if now < spin_until.min(deadline) { Wait::Ready } else { self.prepare_wait() };
            if let Some(found) = ready(self)? {
                return Ok(found);
            }
            if now >= deadline {
                return Err(Error::TimedOut);
            }
            if now >= spin_until && self.sleeper.waker.as_ref().is_some_and(Waker::take) {
                return Err(Error::Cancelled);
            }
            if let Wait::Until(time) = wait
                && self.sleep(time.min(deadline))?
            {
                spin_until = clock::precise() + SPIN;
            }
            now = clock::precise();
        }
    }

    /// A wait that a waker does not end.
    pub(crate) fn wait_through_wakes(
        &mut self,
        timeout: Duration,
        ready: impl FnMut(&mut Core) -> Result<Option<()>, Error>,
    ) -> Result<(), Error> {
        let waker = self.sleeper.waker.take();
        let result = self.wait_for(timeout, ready);
        self.sleeper.waker = waker;
        result
    }

    /// The descriptors to sleep on, in an event loop of your own, after
    /// [`prepare_wait`](cambric_core::Domain::prepare_wait) has allowed it. There is one for each
    /// endpoint, and it stays the same.
    pub fn wait_descriptors(&self) -> impl Iterator<Item = RawFd> + '_ {
        self.endpoints().filter_map(|endpoint| self.device(endpoint).ok()?.wait_descriptor())
    }

    /// Says whether a descriptor ended the sleep.
    fn sleep(&mut self, until: Instant) -> Result<bool, Error> {
        self.publish_stats();
        let mut descriptors = std::mem::take(&mut self.sleeper.descriptors);
        let waker = self.sleeper.waker.as_ref().map(|waker| &waker.0.0);
        let all = waker.map(AsRawFd::as_raw_fd).into_iter().chain(self.wait_descriptors());
        descriptors.clear();
        descriptors.extend(all.map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 }));
        let left = until.since(clock::precise()).min(Duration::from_secs(86_400));
        let timeout =
            libc::timespec { tv_sec: left.as_secs() as _, tv_nsec: left.subsec_nanos() as _ };
        // SAFETY: the array and the timeout are valid for the call.
        let count = unsafe {
            libc::ppoll(
                descriptors.as_mut_ptr(),
                descriptors.len() as _,
                &timeout,
                std::ptr::null(),
            )
        };
        let failure = std::io::Error::last_os_error()
            .raw_os_error()
            .filter(|&code| count < 0 && code != libc::EINTR);
        if let Some(waker) = waker.filter(|_| descriptors[0].revents != 0) {
            // The flag says that it was woken. The count only made it readable.
            let _ = rustix::io::read(waker, &mut [0; 8]);
        }
        self.sleeper.descriptors = descriptors;
        failure.map_or(Ok(count > 0), |code| {
            Err(Error::Device { what: "sleeping on the devices failed", code })
        })
    }
}
