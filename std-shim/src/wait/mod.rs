//! Blocking waits: a short spin, then a sleep on the devices' descriptors.

pub(crate) mod alarm;
mod crowd;
mod spin;
mod waiter;

use std::mem;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use cambric_core::{Completion, CompletionQueue, Count, Counter, Error, Event, EventQueue};
use cambric_hal::Device;

use self::alarm::Alarm;
pub use self::waiter::{Pause, Waiter};
use crate::{AnyDevice, Domain};

type Core = cambric_core::Domain<AnyDevice>;

/// Ends one thread's wait from another thread.
#[derive(Clone, Debug)]
pub struct Interrupter(Arc<Alarm>);

impl Interrupter {
    /// One for a [`Waiter`] of your own. A domain's waits have [theirs](Domain::interrupter).
    pub fn new() -> Result<Self, Error> {
        Alarm::new().map(Self)
    }

    /// Makes the wait that is under way, or else the next one that would block, return
    /// [`Cancelled`](Error::Cancelled). A [`Waiter`]'s pause is [interrupted](Pause::Interrupted).
    pub fn interrupt(&self) {
        self.0.ring();
    }
}

/// Waking it interrupts.
impl From<Interrupter> for Waker {
    fn from(interrupter: Interrupter) -> Self {
        interrupter.0.into()
    }
}

/// What a domain keeps for its own waits.
pub(crate) struct Waits {
    spin_nanos: u64,
    interrupter: Option<Interrupter>,
    waiter: Waiter,
}

impl Default for Waits {
    fn default() -> Self {
        Self { spin_nanos: spin::nanos(spin::USUAL), interrupter: None, waiter: Waiter::new() }
    }
}

impl Domain {
    /// Sets how long a wait keeps polling after the last packet, before it sleeps: 50 µs unless
    /// set. Zero trades latency for CPU time.
    pub fn set_spin(&mut self, spin: Duration) {
        self.waits.spin_nanos = spin::nanos(spin);
    }

    /// A handle by which other threads end this domain's waits.
    pub fn interrupter(&mut self) -> Result<Interrupter, Error> {
        if let Some(interrupter) = &self.waits.interrupter {
            return Ok(interrupter.clone());
        }
        Ok(self.waits.interrupter.insert(Interrupter::new()?).clone())
    }

    /// Waits for the next completion. Like every wait, it polls meanwhile, uses no CPU when idle,
    /// and ends in [`TimedOut`](Error::TimedOut) or, if [interrupted](Interrupter), [`Cancelled`](Error::Cancelled).
    pub fn wait_completion(
        &mut self,
        queue: CompletionQueue,
        timeout: Duration,
    ) -> Result<Completion, Error> {
        self.wait_for(timeout, |core| core.next_completion(queue))
    }

    /// Waits for the next event, and logs it. If an error comes first, that is taken and its cause returned.
    pub fn wait_event(&mut self, queue: EventQueue, timeout: Duration) -> Result<Event, Error> {
        self.wait_for(timeout, |core| match core.next_event(queue)? {
            None => core.next_event_error(queue)?.map_or(Ok(None), |failure| Err(failure.error)),
            event => Ok(event),
        })
        .inspect(|event| self.log(event))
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
        self.poll_if_due();
        if let Some(found) = ready(self)? {
            return Ok(found);
        }
        let interrupter = self.waits.interrupter.clone();
        self.wait(timeout, interrupter.as_ref(), ready)
    }

    pub(crate) fn wait<T>(
        &mut self,
        timeout: Duration,
        interrupter: Option<&Interrupter>,
        mut ready: impl FnMut(&mut Core) -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        let mut waiter = mem::take(&mut self.waits.waiter);
        waiter.begin(timeout);
        let mut rounds = || loop {
            waiter.poll(self);
            waiter.prepare(self);
            if let Some(found) = ready(self)? {
                return Ok(found);
            }
            if waiter.pause(interrupter.filter(|_| waiter.is_idle()))? == Pause::Interrupted {
                return Err(Error::Cancelled);
            }
        };
        let result = rounds();
        self.waits.waiter = waiter;
        result
    }

    /// The descriptors to sleep on, in an event loop of your own, after
    /// [`prepare_wait`](cambric_core::Domain::prepare_wait) has allowed it. There is one for each
    /// endpoint, and it stays the same.
    pub fn wait_descriptors(&self) -> impl Iterator<Item = RawFd> + '_ {
        self.endpoints().filter_map(|endpoint| self.device(endpoint).ok()?.wait_descriptor())
    }
}
