//! The core's domain, with the kernel's memory, clock and devices.

use std::collections::VecDeque;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use cambric_core::{Endpoint, Error, Event, Instant, Limits, PeerFault, ReadyEndpoint, Stall};

use crate::device::exit;
use crate::memory::{System, fork, watch};
use crate::stats::Publisher;
use crate::wait::Waits;
use crate::{AnyDevice, Config, StatsReader, clock};

/// Packets taken for each endpoint in one poll.
const BUDGET: usize = 64;
/// The most polls that make up for an absence.
const CATCH_UP_POLLS: u32 = 4;
/// While packets keep coming and the clock stands still, ever more polls go without reading it, up
/// to this many.
const MOST_UNTIMED_POLLS: i32 = 64;

/// Owns endpoints and all that they use, and does their work when it is polled or waited on.
///
/// It dereferences to [`cambric_core::Domain`], which has the methods for posting, address
/// vectors, queues, counters and regions. It belongs to one thread at a time and takes no lock.
///
/// Dropping it drains its endpoints' sends, for up to [`LINGER`](Self::LINGER).
pub struct Domain {
    core: cambric_core::Domain<AnyDevice>,
    now: Instant,
    polls_to_reading: i32,
    untimed_polls: i32,
    publisher: Publisher,
    pub(crate) waits: Waits,
    origin: fork::Origin,
    /// What `open` has made, oldest first.
    opened: VecDeque<ReadyEndpoint>,
}

impl Domain {
    /// How long dropping a domain waits for unfinished sends.
    pub const LINGER: Duration = Duration::from_secs(5);

    /// A domain with the [default limits](Limits::DEFAULT), which cost only what is used.
    pub fn new() -> Result<Self, Error> {
        Self::with_limits(&Limits::DEFAULT)
    }

    /// A domain with these limits.
    // Inlined, its large frame would stay under the frames that open a device.
    #[inline(never)]
    pub fn with_limits(limits: &Limits) -> Result<Self, Error> {
        let mut core = cambric_core::Domain::new(&System, limits, clock::seed()?)?;
        let (now, origin) = (clock::precise(), fork::Origin::here());
        core.watch_forks(origin.forks());
        core.count_held_injects(exit::held_injects());
        core.consult_clock(clock::precise);
        core.poll(now, BUDGET);
        Ok(Self {
            core,
            now,
            polls_to_reading: 0,
            untimed_polls: 0,
            publisher: Publisher::default(),
            waits: Waits::default(),
            origin,
            opened: VecDeque::new(),
        })
    }

    /// Opens and enables a reliable endpoint with an address vector and queues of its own.
    ///
    /// Those outlast the endpoint, so that its last completions can be taken. Once half the limit
    /// on endpoints has been opened, this closes those of the oldest that has been closed.
    pub fn open(&mut self, config: &Config) -> Result<ReadyEndpoint, Error> {
        let device = self.open_device(config)?;
        self.reclaim_oldest();
        let ready = self.core.open_ready(device)?;
        self.opened.push_back(ready);
        Ok(ready)
    }

    fn reclaim_oldest(&mut self) {
        let (limits, core) = (*self.core.limits(), &mut self.core);
        if self.opened.len() >= limits.endpoints.min(limits.queues) as usize / 2
            && let Some(at) = self.opened.iter().position(|it| core.device(it.endpoint).is_err())
            && let Some(closed) = self.opened.remove(at)
        {
            // Each is refused if the user has closed it, or has bound it to another endpoint.
            _ = core.close_address_vector(closed.addresses);
            _ = core.close_completion_queue(closed.completions);
            _ = core.close_event_queue(closed.events);
        }
    }

    /// Opens a device, for an endpoint that you [open](cambric_core::Domain::open_endpoint) and
    /// bind yourself.
    pub fn open_device(&mut self, config: &Config) -> Result<AnyDevice, Error> {
        let device = AnyDevice::open(config, self.limits().peers, clock::seed()?)?;
        if device.registers_buffers()
            && let Some(watcher) = watch::watcher()
        {
            self.core.watch_memory(watcher);
        }
        Ok(device)
    }

    /// The time, for deadlines: `domain.now() + timeout`.
    pub fn now(&self) -> Instant {
        clock::precise()
    }

    /// Takes in packets, runs timers and sends what is due, without blocking. Its timers may run
    /// a few milliseconds late.
    #[inline(always)]
    pub fn poll(&mut self) {
        self.polls_to_reading -= 1;
        if self.polls_to_reading < 0 {
            self.read_coarse_clock();
        }
        if !self.core.poll(self.now, BUDGET) {
            self.polls_to_reading = 0;
        }
    }

    /// Polls at a time that the caller has read, and says whether any packet came.
    pub(crate) fn poll_at(&mut self, now: Instant) -> bool {
        self.read_clock(now);
        self.polls_to_reading = 0;
        self.core.poll(self.now, BUDGET)
    }

    pub(crate) fn polled_at(&self) -> Instant {
        self.now
    }

    /// Polls if the kernel has ticked since the last poll. A caller whose operations all end at once
    /// would otherwise never learn that its peer has died.
    #[inline]
    pub(crate) fn poll_if_due(&mut self) {
        let now = clock::coarse();
        if now > self.now {
            self.catch_up(now);
        }
    }

    /// A peer's death shows only once its last packets have been taken.
    #[cold]
    fn catch_up(&mut self, now: Instant) {
        _ = (0..CATCH_UP_POLLS).all(|_| self.poll_at(now));
    }

    #[cold]
    #[inline(never)]
    fn read_coarse_clock(&mut self) {
        let now = clock::coarse();
        self.untimed_polls =
            if now > self.now { 0 } else { (self.untimed_polls + 1).min(MOST_UNTIMED_POLLS) };
        self.polls_to_reading = self.untimed_polls;
        self.read_clock(now);
    }

    #[inline]
    fn read_clock(&mut self, now: Instant) {
        self.now = self.now.max(now);
        if self.now >= self.publisher.due {
            self.publisher.publish(&self.core, self.now);
        }
    }

    pub(crate) fn publish_stats(&mut self) {
        self.publisher.publish(&self.core, self.now);
    }

    /// A copy of an endpoint's statistics that any thread can read without stopping this one.
    pub fn stats_reader(&mut self, endpoint: Endpoint) -> Result<StatsReader, Error> {
        Ok(self.publisher.add(endpoint, self.core.stats(endpoint)?))
    }

    /// Drains an endpoint's sends for up to `timeout`, tells its peers, and closes it. Every
    /// operation completes, in queues that stay open. It is an error, and closed all the same, if
    /// something may be lost: [`TimedOut`](Error::TimedOut) if the time was not enough.
    pub fn close(&mut self, endpoint: Endpoint, timeout: Duration) -> Result<(), Error> {
        let drained = self.drain(&[endpoint], timeout);
        self.publish_stats();
        self.core.close_endpoint(endpoint).and(drained)
    }

    /// Shuts endpoints down and waits for their sends. It reports the first loss.
    pub(crate) fn drain(&mut self, endpoints: &[Endpoint], timeout: Duration) -> Result<(), Error> {
        // A forked child has no business saying farewell to its parent's peers.
        if self.origin.is_inherited() {
            return Ok(());
        }
        for &endpoint in endpoints {
            self.core.shut_down(endpoint, Instant::NEVER)?;
        }
        let deadline = self.now() + timeout;
        let mut result = Ok(());
        for &endpoint in endpoints {
            let left = deadline.since(self.now());
            let drained =
                self.wait(left, None, |core| Ok(core.is_drained(endpoint)?.then_some(())));
            result = result.and(drained);
        }
        result
    }

    pub(crate) fn log(&self, event: &Event) {
        let name = |peer| match self.address_of(peer) {
            Ok(address) => format!("{address:?}"),
            Err(_) => "a forgotten peer".into(),
        };
        match *event {
            Event::PeerDown { peer, cause: Error::Peer(PeerFault::Closed), .. } => {
                log::debug!("{} has closed", name(peer));
            }
            Event::PeerDown { peer, cause, .. } => log::warn!("{} is down: {cause}", name(peer)),
            Event::PeerRestarted { peer, .. } => log::info!("{} has restarted", name(peer)),
            Event::Stalled { peer, stall: Stall::NoCredit, .. } => {
                log::warn!("sends to {} are stalled: it is not receiving them", name(peer));
            }
            Event::Stalled { peer, .. } => {
                log::warn!("{} is held back: too many messages await a receive here", name(peer));
            }
            _ => {}
        }
    }
}

impl fmt::Debug for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.core.fmt(f)
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        let endpoints: Vec<_> = self.core.endpoints().collect();
        if let Err(error) = self.drain(&endpoints, Self::LINGER) {
            log::warn!("a domain was dropped before its sends had drained: {error}");
        }
    }
}

impl Deref for Domain {
    type Target = cambric_core::Domain<AnyDevice>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.core
    }
}

impl DerefMut for Domain {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.core
    }
}
