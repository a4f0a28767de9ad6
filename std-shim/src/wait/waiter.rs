//! The one way in which a thread waits for a domain: a short spin, then a sleep.

use std::os::fd::RawFd;
use std::time::Duration;
use std::{hint, thread};

use cambric_core::{Error, Instant, Wait};

use super::Interrupter;
use super::alarm::{self, Woken};
use super::crowd::Crowd;
use super::spin::{self, Spin};
use crate::{Domain, clock};

/// How a [`Waiter::pause`] ended. In each case the caller may go round again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pause {
    /// There may be work for a poll.
    Over,
    /// The [`Interrupter`] was used.
    Interrupted,
    /// A signal's handler has run on this thread.
    Signalled,
}

/// One thread's wait for a domain, in steps, so that a lock can be released between them.
///
/// [`Domain::wait_for`] and [`Node`](crate::Node) are built on it. A thread that uses the domain
/// while another sleeps undoes the preparation, and must [interrupt](Interrupter) the sleeper.
///
/// ```
/// # use std::{sync::Mutex, time::Duration};
/// # use cambric::{Config, Domain, Error, Transport, Waiter};
/// # let mut domain = Domain::new()?;
/// # let own = domain.open(&Config::new(Transport::Shm))?;
/// let (shared, mut waiter) = (Mutex::new(domain), Waiter::new());
/// let mut next_completion = || -> Result<_, Error> {
///     waiter.begin(Duration::from_millis(5));
///     loop {
///         let mut domain = shared.lock().unwrap();
///         waiter.poll(&mut domain);
///         waiter.prepare(&mut domain);
///         if let Some(completion) = domain.next_completion(own.completions)? {
///             return Ok(completion);
///         }
///         drop(domain);
///         waiter.pause(None)?;
///     }
/// };
/// assert_eq!(next_completion().err(), Some(Error::TimedOut));
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, Default)]
pub struct Waiter {
    began: Instant,
    now: Instant,
    deadline: Instant,
    spin: Spin,
    crowd: Option<Box<Crowd>>,
    /// Until when the next pause sleeps, unless it spins.
    sleep: Option<Instant>,
    /// A place for the interrupter's descriptor, then the devices'.
    descriptors: Vec<libc::pollfd>,
}

impl Waiter {
    /// A waiter, which serves any number of waits in turn.
    pub fn new() -> Self {
        // The first sleep may come long after warm-up, and should not allocate then.
        let mut waiter = Self { descriptors: Vec::with_capacity(8), ..Self::default() };
        waiter.spin.length = spin::nanos(spin::USUAL);
        waiter
    }

    /// Starts a wait.
    pub fn begin(&mut self, timeout: Duration) {
        self.read_clock();
        self.began = self.now;
        self.deadline = self.now + timeout;
        self.keep_spinning();
    }

    /// Polls the domain. This is the first step of each round.
    pub fn poll(&mut self, domain: &mut Domain) {
        self.spin.length = domain.waits.spin_nanos;
        self.sleep = None;
        if domain.poll_at(self.now) {
            self.keep_spinning();
        }
    }

    /// Once the spin is over, prepares the devices for a sleep. That may finish operations, so look
    /// at the queues after it.
    pub fn prepare(&mut self, domain: &mut Domain) {
        if self.is_spinning() {
            return;
        }
        if let Wait::Until(time) = domain.prepare_wait() {
            domain.publish_stats();
            self.sleep_until(time);
            self.descriptors.extend(domain.wait_descriptors().map(alarm::readable));
        }
    }

    /// Stands in for [`poll`](Self::poll) and [`prepare`](Self::prepare), for a caller who waits on
    /// several domains. Once the [spin](Self::is_spinning) is over, prepare each of them, and give
    /// their descriptors and the longest that they let you sleep.
    pub fn sleep_on(&mut self, descriptors: impl IntoIterator<Item = RawFd>, limit: Duration) {
        self.sleep_until(self.now + limit);
        self.descriptors.extend(descriptors.into_iter().map(alarm::readable));
    }

    /// Spins for a moment, or sleeps if the devices were prepared. It is
    /// [`TimedOut`](Error::TimedOut) once a round has been made after the deadline.
    pub fn pause(&mut self, interrupter: Option<&Interrupter>) -> Result<Pause, Error> {
        if self.is_late() {
            return Err(Error::TimedOut);
        }
        let alarm = interrupter.map(|interrupter| &*interrupter.0);
        let woken = match (self.sleep.take().map(|time| time.min(self.deadline)), alarm) {
            (Some(until), Some(alarm)) => {
                self.descriptors[0] = alarm.entry();
                alarm.sleep(&mut self.descriptors, until).unwrap_or_else(nap)
            }
            (Some(until), None) => {
                alarm::sleep(&mut self.descriptors[1..], until).unwrap_or_else(nap)
            }
            (None, _) => {
                self.spin_once();
                Woken::Time
            }
        };
        self.read_clock();
        if woken == Woken::Descriptor {
            self.keep_spinning();
        }
        Ok(match woken {
            Woken::Signal => Pause::Signalled,
            _ if alarm.is_some_and(|alarm| alarm.take()) => Pause::Interrupted,
            _ => Pause::Over,
        })
    }

    /// Stands in for a wait, in a call that must return to a loop of polls: offers the core to
    /// others, and naps if they compute. Call it after a poll that found nothing, and again after as
    /// many more as it returns. `progress` gives a number that changes with each packet.
    pub fn give_way(&mut self, progress: impl FnOnce() -> u64) -> u32 {
        self.crowd.get_or_insert_default().give_way(&mut self.spin, progress)
    }

    pub(crate) fn read_clock(&mut self) {
        self.now = clock::precise();
    }

    /// Says whether it has offered the core to others.
    pub(crate) fn spin_once(&mut self) -> bool {
        let is_fruitless = self.spin.is_fruitless(self.now);
        if is_fruitless {
            self.spin.give_way()
        } else {
            hint::spin_loop()
        }
        is_fruitless
    }

    /// The time at which this round began.
    pub(crate) fn now(&self) -> Instant {
        self.now
    }

    pub(crate) fn is_late(&self) -> bool {
        self.now >= self.deadline
    }

    /// Whether it is too early to prepare for a sleep.
    pub fn is_spinning(&self) -> bool {
        !self.is_late() && self.spin.is_on(self.now)
    }

    /// Whether the wait has lasted longer than an answer that was on its way would take.
    pub(crate) fn is_idle(&self) -> bool {
        !self.is_spinning() || self.now >= self.began + spin::USUAL
    }

    /// Something has happened, so more may follow soon.
    pub(crate) fn keep_spinning(&mut self) {
        self.spin.restart(self.now);
    }

    /// Until when the next pause sleeps, unless it spins.
    pub(crate) fn planned_sleep(&self) -> Option<Instant> {
        self.sleep
    }

    /// Makes the next pause a sleep that no device ends.
    pub(crate) fn sleep_until(&mut self, time: Instant) {
        self.sleep = Some(time);
        self.descriptors.clear();
        self.descriptors.push(alarm::readable(-1));
    }

    /// As [`sleep_until`](Self::sleep_until), for as long as the wait has lasted, within bounds.
    pub(crate) fn sleep_as_long_again(&mut self) {
        let waited = self.now.since(self.began);
        self.sleep_until(self.now + waited.clamp(Duration::from_millis(1), Duration::from_secs(1)));
    }

    /// Ends the next pause by `time`.
    pub(crate) fn wake_by(&mut self, time: Instant) {
        self.sleep = self.sleep.map(|until| until.min(time)).filter(|&until| until > self.now);
    }
}

/// Stands in for a sleep that the kernel has refused, so that a wait ends only as its caller expects.
#[cold]
fn nap(error: Error) -> Woken {
    log::error!("{error}");
    thread::sleep(Duration::from_millis(10));
    Woken::Time
}
