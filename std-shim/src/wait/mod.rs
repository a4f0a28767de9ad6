//! Blocking waits: a short spin, then a sleep on the devices' descriptors.

pub(crate) mod alarm;
pub(crate) mod spin;

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use cambric_core::{
    Completion, CompletionQueue, Count, Counter, Error, Event, EventQueue, Instant, Wait,
};
use cambric_hal::Device;

use self::alarm::Alarm;
use self::spin::Spin;
use crate::{AnyDevice, Domain, clock};

type Core = cambric_core::Domain<AnyDevice>;

/// Ends a domain's wait from another thread.
#[derive(Clone, Debug)]
pub struct Interrupter(Arc<Alarm>);

impl Interrupter {
    /// Makes the wait that is under way, or else the next one that would block, return
    /// [`Cancelled`](Error::Cancelled).
    pub fn interrupt(&self) {
        self.0.ring();
    }
}

pub(crate) struct Sleeper {
    interrupter: Option<Interrupter>,
    descriptors: Vec<libc::pollfd>,
    pub(crate) spin: Spin,
}

impl Default for Sleeper {
    fn default() -> Self {
        // The first sleep may come long after warm-up, and should not allocate then.
        Self { interrupter: None, descriptors: Vec::with_capacity(8), spin: Spin::default() }
    }
}

impl Domain {
    /// Sets how long a wait keeps polling after the last packet, before it sleeps: 50 µs unless
    /// set. Zero trades latency for CPU time.
    pub fn set_spin(&mut self, spin: Duration) {
        self.sleeper.spin.length = spin;
    }

    /// A handle by which other threads end this domain's waits.
    pub fn interrupter(&mut self) -> Result<Interrupter, Error> {
        if let Some(interrupter) = &self.sleeper.interrupter {
            return Ok(interrupter.clone());
        }
        Ok(self.sleeper.interrupter.insert(Interrupter(Alarm::new()?)).clone())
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
        if let Some(found) = ready(self)? {
            return Ok(found);
        }
        let mut now = clock::precise();
        let (deadline, would_block) = (now + timeout, now + spin::USUAL);
        self.sleeper.spin.restart(now);
        loop {
            if self.poll_at(now) {
                self.sleeper.spin.restart(now);
            }
            let spins = now < deadline && self.sleeper.spin.is_on(now);
            let wait = if spins { Wait::Ready } else { self.prepare_wait() };
            if let Some(found) = ready(self)? {
                return Ok(found);
            }
            if now >= deadline {
                return Err(Error::TimedOut);
            }
            let is_idle = !spins || now >= would_block;
            if is_idle && self.sleeper.interrupter.as_ref().is_some_and(|it| it.0.take()) {
                return Err(Error::Cancelled);
            }
            if let Wait::Until(time) = wait
                && self.sleep(time.min(deadline))?
            {
                self.sleeper.spin.restart(clock::precise());
            } else if self.sleeper.spin.is_fruitless(now)
                && let Some(until) = spin::give_way()
            {
                self.sleeper.spin.pause(until);
            }
            now = clock::precise();
        }
    }

    /// A wait that an interrupter does not end.
    pub(crate) fn wait_through_wakes(
        &mut self,
        timeout: Duration,
        ready: impl FnMut(&mut Core) -> Result<Option<()>, Error>,
    ) -> Result<(), Error> {
        let interrupter = self.sleeper.interrupter.take();
        let result = self.wait_for(timeout, ready);
        self.sleeper.interrupter = interrupter;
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
        let alarm = self.sleeper.interrupter.as_ref().map(|interrupter| &interrupter.0);
        descriptors.clear();
        descriptors.extend(alarm.map(|alarm| alarm.entry()));
        descriptors.extend(self.wait_descriptors().map(alarm::readable));
        let woken = match alarm {
            Some(alarm) => alarm.sleep(&mut descriptors, until),
            None => alarm::sleep(&mut descriptors, until),
        };
        self.sleeper.descriptors = descriptors;
        woken
    }
}
