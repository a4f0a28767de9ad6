//! Shared memory between the processes of one user on one host.

mod channel;
mod chunks;
mod config;
mod connection;
mod direct;
mod layout;
mod meet;
mod message;
mod offers;
mod poll;
mod process;
mod send;
mod socket;
#[cfg(test)]
mod tests;
mod trial;

use std::fmt;

use cambric_core::storage::{Slab, Table};
use cambric_hal::{
    Access, Address, Capabilities, Device, Effort, Error, Full, Instant, Memory, OwnRdma, Rdma,
};
use cambric_hal::{Lent, PeerSlot, Registration, Route, Sink, Token, View, ViewMut, Wait};

use self::channel::{Channel, Channels};
use self::chunks::Chunks;
use self::config::Identity;
pub use self::config::ShmConfig;
use self::connection::{Chores, Connections};
use self::direct::Exports;
use self::layout::{LONG_PACKET, MAX_PACKET, MAX_PEERS, Segment};
use self::poll::Schedule;
use self::socket::Switchboard;
use crate::memory::System;

/// The shared-memory [`Device`].
///
/// Packets go through a ring for each peer and direction, and long ones through a pool that the
/// sender owns. A Unix socket to each peer passes the memory, wakes a sleeper and reports death.
/// It takes four file descriptors, and one more for each peer.
pub struct Shm {
    // The channels point into the segment, so they are dropped first.
    channels: Channels,
    /// The slots whose rings every poll looks at.
    watched: Vec<u32>,
    schedule: Schedule,
    segment: Segment,
    chunks: Chunks,
    is_pool_narrow: bool,
    // Regions are revoked before peers hear the hang-up.
    exports: Exports,
    // The name is free before they hear it, too.
    switchboard: Switchboard,
    connections: Connections,
    chores: Chores,
    identity: Identity,
}

impl Shm {
    /// Opens an endpoint. A name that a live endpoint of this user has is [`Error::InUse`].
    pub fn new(config: ShmConfig) -> Result<Self, Error> {
        if config.max_peers > MAX_PEERS {
            return Err(Error::Limit("shared memory serves at most 262,144 peers"));
        }
        // A connection has no slot while it opens and while it closes.
        let max_connections = 2 * config.max_peers + 64;
        let (identity, switchboard) = Identity::claim(&config)?;
        let mut schedule = Schedule::default();
        schedule.stir();
        Ok(Self {
            channels: Channels(Table::new(&System, config.max_peers as usize)?),
            watched: Vec::with_capacity(config.max_peers as usize),
            schedule,
            segment: Segment::new(max_connections)?,
            chunks: Chunks::new(),
            is_pool_narrow: false,
            exports: Exports::new()?,
            connections: Connections(Slab::new(&System, max_connections)?),
            chores: Chores::default(),
            switchboard,
            identity,
        })
    }
}

impl Device for Shm {
    fn address(&self) -> Address {
        self.identity.address()
    }

    /// Fails at once with [`PeerFault::Unreachable`](cambric_hal::PeerFault::Unreachable) unless
    /// an endpoint of this user listens at the address, on this host.
    fn open(&mut self, peer: PeerSlot, address: &Address) -> Result<(), Error> {
        if self.channels.get(peer.0).is_some() { Ok(()) } else { self.dial(peer.0, address) }
    }

    fn close(&mut self, peer: PeerSlot) {
        self.close_slot(peer.0);
    }

    #[inline]
    fn route(&self, peer: PeerSlot) -> Route {
        let capabilities = Capabilities::ORDERED
            | Capabilities::DURABLE
            | Capabilities::MAPPED
            | Capabilities::FETCH
            | Capabilities::GATHERS;
        let has_home = self.channels.get(peer.0).is_some_and(|channel| channel.held.has_home());
        Route::new("shm", capabilities, if has_home { LONG_PACKET } else { MAX_PACKET })
    }

    fn send(
        &mut self,
        peer: PeerSlot,
        header: &[u8],
        payload: View<'_>,
        _more: bool,
    ) -> Result<(), Full> {
        self.send_packet(peer.0, header, &[payload])
    }

    #[allow(unsafe_code)]
    unsafe fn send_parts(
        &mut self,
        peer: PeerSlot,
        header: &[u8],
        parts: &[View<'_>],
        _token: Option<Token>,
    ) -> Option<Result<Lent, Full>> {
        Some(self.send_packet(peer.0, header, parts).map(|()| Lent::Copied))
    }

    fn poll(&mut self, now: Instant, budget: usize, sink: &mut impl Sink) {
        if self.is_tick_due(now) {
            self.tick(now, sink);
        }
        self.read_rings(budget, sink);
    }

    fn probe(&mut self, peer: PeerSlot) {
        self.glance(peer.0);
    }

    fn is_settled(&mut self, peer: PeerSlot) -> bool {
        self.channels.get(peer.0).is_none_or(|channel| self.connections[channel.connection].greeted)
    }

    fn prepare_wait(&mut self) -> Wait {
        self.prepare_sleep()
    }

    fn wait_descriptor(&self) -> Option<i32> {
        Some(self.switchboard.descriptor())
    }

    #[allow(unsafe_code)]
    fn own_rdma(&mut self) -> Option<OwnRdma<'_, Self>> {
        // SAFETY: it holds no token, and a drop revokes its registrations.
        Some(unsafe { OwnRdma::new(self) })
    }
}

impl Rdma for Shm {
    /// Succeeds only for a range inside a [`Shared`](crate::memory::Shared) that peers may reach.
    #[expect(unsafe_code, reason = "the trait's signature; the body needs none of its promises")]
    unsafe fn register(&mut self, memory: Memory) -> Result<Registration, Error> {
        self.exports.add(memory)
    }

    fn deregister(&mut self, local_key: u64) {
        self.revoke(local_key);
    }

    fn offer_bytes(&mut self, peer: PeerSlot, bytes: View<'_>, effort: Effort) -> Option<u64> {
        self.make_offer(peer.0, bytes, effort).map(u64::from)
    }

    fn withdraw_bytes(&mut self, peer: PeerSlot, key: u64) -> bool {
        self.withdraw_offer(peer.0, key as u32)
    }

    fn fetch_bytes(
        &mut self,
        peer: PeerSlot,
        key: u64,
        address: u64,
        room: ViewMut<'_>,
        effort: Effort,
    ) -> bool {
        key as u32 != 0 && self.fetch_offered(peer.0, key as u32, address, room, effort).is_some()
    }

    #[inline]
    fn mapped(&mut self, peer: PeerSlot, remote_key: u64, access: Access) -> Option<ViewMut<'_>> {
        self.import(peer.0, remote_key, access)
    }
}

impl Drop for Shm {
    fn drop(&mut self) {
        self.channels.0.iter().flatten().for_each(Channel::close);
    }
}

impl fmt::Debug for Shm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Shm({:?})", self.address())
    }
}
