//! The public face: a domain checks handles, and hands the engine the right device.

mod addresses;
mod bare;
mod bulk;
mod endpoints;
mod messages;
mod queues;
mod remote;

use core::fmt;
use core::hint::cold_path;

use cambric_hal::{Device, Error, Instant, MemorySource, Wait};

pub use bare::{BareConfig, BareDomain};
pub use endpoints::{Binding, ReadyEndpoint};

use crate::features::FAST_PATHS;
use crate::handles::Endpoint;
use crate::limits::Limits;
use crate::memory::Watcher;
use crate::protocol::Engine;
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

/// An endpoint's device, and beside it what the shortcuts need to know of the endpoint.
struct Port<D> {
    device: Option<D>,
    is_polled: bool,
    /// The endpoint's handle, while it may send by the shortcuts.
    shortcut_key: Endpoint,
    /// The packets and bytes sent that way.
    sent: (u64, u64),
}

impl<D> Default for Port<D> {
    fn default() -> Self {
        Self { device: None, is_polled: false, shortcut_key: Endpoint(Handle::NONE), sent: (0, 0) }
    }
}

impl<D: Device> Domain<D> {
    /// The most bytes that a domain takes from its memory source, with every endpoint open and one
    /// address vector that is a table. What its devices take comes on top.
    pub const fn footprint(limits: &Limits) -> usize {
        Table::<Port<D>>::footprint(limits.endpoints as usize)
            .saturating_add(Engine::footprint(limits))
    }

    /// Makes an empty domain. Keys and session tokens come from `seed`, which must differ on
    /// every start and be unknown to others.
    pub fn new(
        memory: &'static dyn MemorySource,
        limits: &Limits,
        seed: u128,
    ) -> Result<Self, Error> {
        limits.check()?;
        Supply::build(memory, |supply| Self {
            ports: Table::reserve(supply, limits.endpoints as usize),
            engine: Engine::reserve(supply, limits, seed),
        })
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
    #[inline(always)]
    pub fn poll(&mut self, now: Instant, budget: usize) -> bool {
        let engine = &mut self.engine;
        (engine.now, engine.has_packets) = (now, false);
        // The usual case has no loop, so that it is short enough to be inlined.
        let is_done = match &mut *self.ports {
            [Port { device: Some(device), is_polled: true, .. }] if FAST_PATHS => device
                .poll_in_place(
                    now,
                    budget,
                    #[inline(always)]
                    move |from, packet| {
                        engine.has_packets = true;
                        engine.receive_in_place(from, packet)
                    },
                ),
            _ => false,
        };
        if !is_done {
            cold_path();
            self.poll_devices(budget);
        }
        if self.engine.has_work || now >= self.engine.next_timer {
            cold_path();
            self.do_work();
        }
        self.engine.has_packets
    }

    #[inline(never)]
    fn poll_devices(&mut self, budget: usize) {
        for (endpoint, port) in (0..).zip(self.ports.iter_mut()) {
            if let Port { device: Some(device), is_polled: true, .. } = port {
                self.engine.poll_device(device, endpoint, budget);
            }
        }
    }

    /// Runs the timers, and lets every endpoint send.
    #[inline(never)]
    fn do_work(&mut self) {
        let (engine, mut is_left) = (&mut self.engine, false);
        if FAST_PATHS
            && let Some(endpoint) = engine.answering_endpoint()
            && let Some(device) = &mut self.ports[endpoint as usize].device
        {
            engine.send_first_answer(device);
        }
        engine.run_due_timers();
        engine.has_work = false;
        for (endpoint, port) in (0..).zip(self.ports.iter_mut()) {
            if let Some(device) = &mut port.device
                && engine.endpoints[endpoint].has_work()
            {
                engine.transmit(device, endpoint);
                is_left |= engine.endpoints[endpoint].has_work();
            }
        }
        engine.has_work |= is_left;
        engine.run_due_timers();
    }

    /// Flushes, arms every device's signal, and says whether and until when the caller may sleep.
    /// It may itself finish operations, so look at the queues between this and sleeping.
    pub fn prepare_wait(&mut self) -> Wait {
        let (engine, mut wait) = (&mut self.engine, Wait::FOREVER);
        for (endpoint, port) in (0..).zip(self.ports.iter_mut()) {
            if let Port { device: Some(device), is_polled: true, .. } = port {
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
        let device = self.ports.get_mut(index as usize).and_then(|port| port.device.as_mut());
        Ok((&mut self.engine, device.ok_or(Error::Stale("endpoint"))?, index))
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
            Err(error) => return Err($crate::Refused { error, buffer: $buffer }),
        }
    };
}
use or_refuse;
