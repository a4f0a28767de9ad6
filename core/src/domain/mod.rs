//! The public face: a domain checks handles, and hands the engine the right device.

mod addresses;
mod bare;
mod bulk;
mod endpoints;
mod messages;
mod queues;
mod remote;

use cambric_hal::{Device, Error, Instant, MemorySource, Wait};

pub use bare::{BareConfig, BareDomain};
pub use endpoints::{Binding, Ready};

use crate::handles::Endpoint;
use crate::limits::Limits;
use crate::memory::Watcher;
use crate::protocol::Engine;
use crate::storage::Table;

/// Owns endpoints, address vectors, queues, counters and regions, and does their work when polled.
///
/// It belongs to one thread at a time and takes no lock. Threads scale by having a domain each.
/// Dropping it ends everything at once; [`shut_down`](Self::shut_down) first to drain sends.
pub struct Domain<D> {
    /// By endpoint index. They are declared first so that they stop before any buffer is dropped.
    devices: Table<Option<D>>,
    engine: Engine,
}

impl<D: Device> Domain<D> {
    /// The most bytes that a domain takes from its memory source, with every endpoint open and one
    /// address vector that is a table. What its devices take comes on top.
    pub const fn footprint(limits: &Limits) -> usize {
        Table::<Option<D>>::footprint(limits.endpoints as usize)
            .saturating_add(Engine::footprint(limits))
    }

    /// Makes an empty domain. Keys and session tokens come from `seed`, which must differ on
    /// every start and be unknown to others.
    pub fn new(
        memory: &'static dyn MemorySource,
        limits: &Limits,
        seed: u128,
    ) -> Result<Self, Error> {
        let engine = Engine::new(memory, limits, seed)?;
        Ok(Self { devices: Table::new(memory, limits.endpoints as usize)?, engine })
    }

    /// The limits that it was made with.
    pub fn limits(&self) -> &Limits {
        &self.engine.limits
    }

    /// Lets device registrations of any memory be kept, not only of permanent memory.
    pub fn watch_memory(&mut self, watcher: &'static dyn Watcher) {
        self.engine.watcher = Some(watcher);
    }

    /// Takes in up to about `budget` packets for each endpoint, runs timers, and sends what is due.
    /// Nothing happens between polls. It says whether any packet came.
    #[inline]
    pub fn poll(&mut self, now: Instant, budget: usize) -> bool {
        let (engine, mut is_busy) = (&mut self.engine, false);
        engine.now = now;
        for (endpoint, device) in (0..).zip(self.devices.iter_mut()) {
            let Some(device) = device else { continue };
            if engine.endpoints[endpoint].is_polled() {
                let mut inbound = engine.inbound(endpoint);
                device.poll(now, budget, &mut inbound);
                is_busy |= inbound.has_packets;
            }
            if now >= engine.next_timer {
                engine.run_timers();
            }
            if engine.endpoints[endpoint].has_work() {
                engine.transmit(device, endpoint);
            }
        }
        if now >= engine.next_timer {
            engine.run_timers();
        }
        is_busy
    }

    /// Flushes, arms every device's signal, and says whether and until when the caller may sleep.
    /// It may itself finish operations, so look at the queues between this and sleeping.
    pub fn prepare_wait(&mut self) -> Wait {
        let (engine, mut wait) = (&mut self.engine, Wait::FOREVER);
        for (endpoint, device) in (0..).zip(self.devices.iter_mut()) {
            if let Some(device) = device.as_mut().filter(|_| engine.endpoints[endpoint].is_polled())
            {
                wait = wait.min(engine.transmit(device, endpoint)).min(device.prepare_wait());
            }
        }
        match wait.min(Wait::Until(engine.wake_time())) {
            Wait::Until(time) if time <= engine.now => Wait::Ready,
            wait => wait,
        }
    }

    /// An endpoint's device.
    pub fn device(&self, endpoint: Endpoint) -> Result<&D, Error> {
        let device = self
            .engine
            .endpoints
            .get(endpoint.0)
            .and(self.devices.get(endpoint.0.index() as usize));
        device.and_then(Option::as_ref).ok_or(Error::Stale("endpoint"))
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

    #[inline]
    fn parts(&mut self, endpoint: Endpoint) -> Result<(&mut Engine, &mut D, u32), Error> {
        self.engine.endpoint(endpoint)?;
        self.parts_at(endpoint.0.index())
    }

    /// As `parts`, for an endpoint that takes posts.
    #[inline(always)]
    fn posting(&mut self, endpoint: Endpoint) -> Result<(&mut Engine, &mut D, u32), Error> {
        let index = self.engine.posting_endpoint(endpoint)?;
        self.parts_at(index)
    }

    #[inline(always)]
    fn parts_at(&mut self, index: u32) -> Result<(&mut Engine, &mut D, u32), Error> {
        let device = self.devices.get_mut(index as usize).and_then(Option::as_mut);
        Ok((&mut self.engine, device.ok_or(Error::Stale("endpoint"))?, index))
    }
}

/// Hands the buffer back if the endpoint takes no posts.
macro_rules! or_refuse {
    ($result:expr, $buffer:ident) => {
        match $result {
            Ok(value) => value,
            Err(error) => return Err($crate::Refused { error, buffer: $buffer }),
        }
    };
}
use or_refuse;
