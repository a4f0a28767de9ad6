//! The public face: a domain checks handles, and hands the engine the right device.

mod addresses;
mod bare;
mod bulk;
mod endpoints;
mod messages;
mod queues;
mod remote;

use core::fmt;
use core::sync::atomic::AtomicU32;

use cambric_hal::{Device, Error, Instant, MemorySource, Wait};

pub use bare::{BareConfig, BareDomain};
pub use endpoints::{Binding, ReadyEndpoint};

use crate::features::FAST_PATHS;
use crate::handles::{Endpoint, EndpointId};
use crate::hint::{likely, rarely};
use crate::limits::Limits;
use crate::memory::Watcher;
use crate::protocol::{Engine, Unready};
use crate::storage::{Handle, Supply, Table};

/// Owns endpoints, address vectors, queues, counters and regions, and does their work when polled.
///
/// It belongs to one thread at a time and takes no lock. Threads scale by having a domain each.
/// Dropping it ends everything at once; [`shut_down`](Self::shut_down) first to drain sends.
pub struct Domain<D> {
    /// By endpoint index. They are declared first so that they stop before any buffer is dropped.
    ports: Table<Port<D>>,
    engine: Engine,
}

struct Port<D> {
    device: Option<D>,
    /// Its endpoint, once that takes packets.
    polled_as: EndpointId,
    /// Its endpoint, while that takes posts.
    posted_as: Endpoint,
}

impl<D> Default for Port<D> {
    fn default() -> Self {
        Self { device: None, polled_as: EndpointId::NONE, posted_as: Endpoint(Handle::NONE) }
    }
}

impl<D: Device> Port<D> {
    #[cfg_attr(feature = "fast-paths", inline(always))]
    fn poll(&mut self, engine: &mut Engine, now: Instant, budget: usize) {
        let Some(endpoint) = self.polled_as.some() else { return rarely(()) };
        if let Some(device) = &mut self.device {
            device.poll(now, budget, engine.sink(endpoint));
        }
    }

    #[cfg_attr(feature = "fast-paths", inline(never))]
    fn poll_all(ports: &mut [Self], engine: &mut Engine, now: Instant, budget: usize) {
        for port in ports {
            port.poll(engine, now, budget);
        }
    }
}

impl<D: Device> Domain<D> {
    /// The most bytes that a domain takes from its memory source, with every endpoint open and one
    /// address vector that is a table. What its devices take comes on top.
    pub const fn footprint(limits: &Limits) -> usize {
        Table::<Port<D>>::footprint(limits.endpoints as usize)
            .saturating_add(Engine::footprint(limits))
    }

    /// Makes an empty domain. Keys and connection tokens come from `seed`, which must differ on
    /// every start and be unknown to others.
    pub fn new(
        memory: &'static dyn MemorySource,
        limits: &Limits,
        seed: u128,
    ) -> Result<Self, Error> {
        limits.check()?;
        Supply::build(memory, |supply| Self {
            ports: Table::reserve(supply.growing(), limits.endpoints as usize),
            engine: Engine::reserve(supply, limits, seed),
        })
    }

    /// The limits that it was made with.
    pub fn limits(&self) -> &Limits {
        &self.engine.pools.limits
    }

    /// Lets device registrations of any memory be kept, not only of permanent memory.
    pub fn watch_memory(&mut self, watcher: &'static dyn Watcher) {
        self.engine.pools.watcher = Some(watcher);
    }

    /// Refuses sends once `forks` has changed, as it is to in a forked child.
    #[doc(hidden)]
    pub fn watch_forks(&mut self, forks: &'static AtomicU32) {
        self.engine.watch_forks(forks);
    }

    /// Keeps `count` raised by one while any inject has yet to leave.
    #[doc(hidden)]
    pub fn count_held_injects(&mut self, count: &'static AtomicU32) {
        self.engine.pools.transfers.held_injects.domains = Some(count);
    }

    /// Gives the time to a post that would be refused until later, whose caller may never poll.
    #[doc(hidden)]
    pub fn consult_clock(&mut self, clock: fn() -> Instant) {
        self.engine.clock = Some(clock);
    }

    /// Takes in up to about `budget` packets for each endpoint, runs timers, and sends what is due.
    /// Nothing happens between polls. It says whether any packet came.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub fn poll(&mut self, now: Instant, budget: usize) -> bool {
        let engine = &mut self.engine;
        engine.pools.now = now;
        match &mut self.ports[..] {
            [only] if FAST_PATHS => only.poll(engine, now, budget),
            ports => Port::poll_all(ports, engine, now, budget),
        }
        if !likely(now < engine.pools.agenda.due) {
            self.do_work();
        }
        core::mem::take(&mut self.engine.pools.agenda.has_packets)
    }

    /// Whether the next poll has something to do even if no packet has come, such as to send a
    /// receipt or credit that a receive has freed.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.engine.pools.now >= self.engine.pools.agenda.due
    }

    /// Runs the timers, and lets every endpoint send.
    #[inline(never)]
    fn do_work(&mut self) {
        let engine = &mut self.engine;
        engine.catch_up();
        for (index, port) in (0..).zip(self.ports.iter_mut()) {
            if let Some(device) =
                port.device.as_mut().filter(|_| engine.endpoints[index].has_work())
            {
                engine.transmit(device, EndpointId(index));
            }
        }
        // One endpoint's turn can give work to another.
        let mut open = (0..).zip(self.ports.iter()).filter(|(_, port)| port.device.is_some());
        let is_left = open.any(|(index, _)| engine.endpoints[index].has_work());
        engine.plan(is_left || engine.pools.agenda.has_scheduled);
        engine.pools.agenda.has_scheduled = false;
    }

    /// Flushes, arms every device's signal, and says whether and until when the caller may sleep.
    /// It may itself finish operations, so look at the queues between this and sleeping.
    pub fn prepare_wait(&mut self) -> Wait {
        let (engine, mut wait) = (&mut self.engine, Wait::FOREVER);
        engine.catch_up();
        for port in self.ports.iter_mut() {
            if let (Some(device), Some(endpoint)) = (&mut port.device, port.polled_as.some()) {
                let due = engine.transmit(device, endpoint);
                wait = wait.min(Wait::Until(due)).min(device.prepare_wait());
            }
        }
        match wait.min(Wait::Until(engine.wake_time())) {
            Wait::Until(time) if time <= engine.pools.now => Wait::Ready,
            wait => wait,
        }
    }

    /// Panics unless the domain's state agrees with itself. It takes time for each record.
    #[doc(hidden)]
    pub fn check(&self) {
        self.engine.check();
    }

    /// An endpoint's device.
    pub fn device(&self, endpoint: Endpoint) -> Result<&D, Error> {
        let device =
            self.engine.endpoints.get(endpoint.0).and(self.ports.get(endpoint.0.index() as usize));
        device.and_then(|port| port.device.as_ref()).ok_or(Error::Stale("endpoint"))
    }

    /// An endpoint's device, to reach what lies under it. Replacing the device, or sending through
    /// it, breaks the endpoint.
    ///
    /// # Safety
    /// The device must stay in place: the engine relies on dropping it to end its access to buffers.
    #[allow(unsafe_code)]
    pub unsafe fn device_mut(&mut self, endpoint: Endpoint) -> Result<&mut D, Error> {
        Ok(self.parts(endpoint)?.1)
    }

    fn parts(&mut self, endpoint: Endpoint) -> Result<(&mut Engine, &mut D, EndpointId), Error> {
        self.engine.endpoint(endpoint)?;
        self.parts_at(endpoint.id())
    }

    /// As `parts`, for an endpoint that takes posts.
    #[inline]
    fn posting(
        &mut self,
        endpoint: Endpoint,
    ) -> Result<(&mut Engine, &mut D, EndpointId), Unready> {
        match self.ports.get_mut(endpoint.0.index() as usize) {
            Some(Port { device: Some(device), posted_as, .. }) if *posted_as == endpoint => {
                Ok((&mut self.engine, device, endpoint.id()))
            }
            _ => rarely(Err(self.engine.unready(endpoint))),
        }
    }

    #[inline]
    fn parts_at(&mut self, id: EndpointId) -> Result<(&mut Engine, &mut D, EndpointId), Error> {
        match self.ports.get_mut(id.0 as usize) {
            Some(Port { device: Some(device), .. }) => Ok((&mut self.engine, device, id)),
            _ => rarely(Err(Error::Stale("endpoint"))),
        }
    }
}

impl<D: Device> fmt::Debug for Domain<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let devices = self.ports.iter().filter_map(|port| port.device.as_ref());
        f.write_str("Domain")?;
        f.debug_list().entries(devices.map(D::address)).finish()
    }
}

/// Hands the buffer back if the endpoint takes no posts.
macro_rules! or_refuse {
    ($result:expr, $buffer:ident) => {
        match $result {
            Ok(value) => value,
            Err(error) => return Err($crate::Refused { error: error.into(), buffer: $buffer }),
        }
    };
}
use or_refuse;
