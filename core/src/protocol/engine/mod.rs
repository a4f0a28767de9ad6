//! The engine: all of a domain's state except its devices, and the work that concerns more than one
//! connection. Each file uses only the files above it.

mod table;

mod migration;
mod pairing;
mod receives;

mod failure;

mod close;
mod identity;
mod turn;

mod hello;
mod posts;

mod accesses;
mod batch;
mod inbound;
mod messages;

mod diagnosis;
mod endpoints;
mod timers;

use core::sync::atomic::{AtomicU32, Ordering};

pub(crate) use accesses::{Intent, Target};
use cambric_hal::{Instant, Keyed};
pub use diagnosis::{Awaited, EarlyImmediates, Pending};
pub(crate) use endpoints::Unready;
pub(crate) use messages::Patience;
pub use receives::Peeked;
pub(crate) use receives::Wanted;
use table::Occupancy;
use timers::Timers;

use super::connection::Connection;
use super::context::Context;
use super::endpoint::EndpointState;
use super::pools::Pools;
use crate::features::HOSTED;
use crate::handles::{ConnectionId, EndpointId};
use crate::limits::Limits;
use crate::memory::Registrations;
use crate::storage::{Slab, Supply};

pub(crate) struct Engine {
    pub(crate) endpoints: Slab<EndpointState>,
    connections: Slab<Connection>,
    pub(crate) pools: Pools,
    /// The endpoint whose device is reporting.
    polled: EndpointId,
    forks: Forks,
    pub(crate) clock: Option<fn() -> Instant>,
    occupancy: Occupancy,
    timers: Timers,
    secret: Keyed,
    draws: u64,
}

/// Tells a forked child that its domain is its parent's.
struct Forks {
    count: &'static AtomicU32,
    at_birth: u32,
}

impl Engine {
    /// The most bytes taken from the memory source, with every endpoint open and one table of
    /// addresses.
    pub(crate) const fn footprint(limits: &Limits) -> usize {
        let caches = Registrations::footprint(limits).saturating_mul(limits.endpoints as usize);
        Pools::footprint(limits)
            .saturating_add(Slab::<Connection>::footprint(limits.peers))
            .saturating_add(Slab::<EndpointState>::footprint(limits.endpoints))
            .saturating_add(caches)
    }

    /// The limits have been checked.
    pub(crate) fn reserve(supply: &mut Supply, limits: &Limits, seed: u128) -> Self {
        static NO_FORKS: AtomicU32 = AtomicU32::new(0);
        let secret = Keyed::new(seed);
        supply.salted(secret.hash(b"handles") as u32);
        Self {
            endpoints: Slab::reserve(supply, limits.endpoints),
            connections: Slab::reserve(supply, limits.peers),
            pools: Pools::reserve(supply, limits, &secret),
            polled: EndpointId::NONE,
            forks: Forks { count: &NO_FORKS, at_birth: 0 },
            clock: None,
            occupancy: Occupancy::default(),
            timers: Timers::default(),
            secret,
            draws: 0,
        }
    }

    pub(crate) fn watch_forks(&mut self, count: &'static AtomicU32) {
        self.forks = Forks { count, at_birth: count.load(Ordering::Relaxed) };
    }

    #[inline]
    fn is_inherited(&self) -> bool {
        HOSTED && self.forks.count.load(Ordering::Relaxed) != self.forks.at_birth
    }

    /// A number that peers cannot predict.
    fn draw(&mut self) -> u64 {
        self.draws += 1;
        self.secret.hash(&self.draws.to_le_bytes())
    }

    #[inline]
    pub(crate) fn context(&mut self, endpoint: EndpointId) -> Context<'_> {
        Context { endpoint: &mut self.endpoints[endpoint], pools: &mut self.pools }
    }

    /// A connection, and what it is lent.
    #[inline]
    fn connection(&mut self, id: ConnectionId) -> (&mut Connection, Context<'_>) {
        let connection = &mut self.connections[id];
        let endpoint = &mut self.endpoints[connection.endpoint];
        (connection, Context { endpoint, pools: &mut self.pools })
    }

    fn for_each_endpoint(&mut self, mut visit: impl FnMut(&mut Self, EndpointId)) {
        let mut from = 0;
        while let Some(index) = self.endpoints.next_taken(&mut from) {
            visit(self, EndpointId(index));
        }
    }

    /// Calls `visit` for each connection, which it may end.
    fn for_each_connection(&mut self, mut visit: impl FnMut(&mut Self, ConnectionId)) {
        let mut from = 0;
        while let Some(index) = self.connections.next_taken(&mut from) {
            visit(self, ConnectionId(index));
        }
    }

    /// Panics unless the engine's state agrees with itself.
    pub(crate) fn check(&self) {
        let connections = || self.connections.iter().map(|(_, connection)| connection);
        connections().for_each(|connection| connection.check(&self.pools));
        self.pools.budgets.messages.check(connections().map(|it| it.grants()[0]));
        self.pools.budgets.chunks.check(connections().map(|it| it.grants()[1]));
        assert_eq!(self.pools.transfers.posted, connections().map(Connection::posted).sum());
        for (index, transfer) in self.pools.transfers.records.iter() {
            assert!(transfer.op.some().is_none_or(|op| self.pools.ops[op].transfer.0 == index));
        }
    }
}
