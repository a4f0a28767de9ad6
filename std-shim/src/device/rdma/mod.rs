//! InfiniBand and RoCE.
//!
//! Packets travel over one datagram queue pair, under the reliable link, so a peer costs the NIC
//! nothing. Remote reads and writes travel over reliable connections, made on first use.
#![allow(unsafe_code)]

mod relay;
mod setup;

use std::collections::HashMap;
use std::os::fd::{BorrowedFd, RawFd};

use cambric_core::link::{Reliable, ReliableConfig};
use cambric_hal::{
    Address, Capabilities, Datagram, Device, Error, Full, Instant, Lent, Memory, OwnRdma, PeerSlot,
    Policy, Registration, Route, Sink, Token, Transfer, View, Wait,
};
use cambric_hal_verbs::infiniband::{Connections, MemoryRegion, Port, Ud};
pub use cambric_hal_verbs::infiniband::{
    ConnectionsConfig, Fabric, PortChoice, PortConfig, PortInfo, RelaxedOrdering, UdConfig, ports,
};

use rustix::event::epoll;

use self::relay::Relay;
use super::Attended;
use crate::memory::System;

/// How an [`Rdma`] device is set up.
#[derive(Clone)]
#[non_exhaustive]
pub struct RdmaConfig {
    /// Which port to use.
    pub port: PortConfig,
    /// The incarnation, the job's key and the most peers, among others.
    pub link: ReliableConfig,
    /// The queue pair for packets.
    pub datagrams: UdConfig,
    /// The queue pairs for remote reads and writes.
    pub connections: ConnectionsConfig,
}

impl RdmaConfig {
    /// The variable that chooses the port, as `DEVICE[/PORT[/GID_INDEX]]`.
    pub const PORT_VARIABLE: &str = "CAMBRIC_VERBS_PORT";

    /// The usual sizes, on the best port that [`PORT_VARIABLE`](Self::PORT_VARIABLE) allows.
    pub fn new(link: ReliableConfig) -> Result<Self, Error> {
        let mut port = PortConfig::default();
        if let Some(text) = std::env::var_os(Self::PORT_VARIABLE) {
            let bad = "CAMBRIC_VERBS_PORT is not DEVICE[/PORT[/GID_INDEX]], such as mlx5_0/1/3";
            port.choice = text.to_string_lossy().parse().map_err(|_| Error::Invalid(bad))?;
        }
        Ok(Self { port, link, datagrams: UdConfig::default(), connections: Default::default() })
    }
}

/// The reliable [`Device`] on an InfiniBand or RoCE port.
pub struct Rdma {
    link: Attended<Reliable<Ud>>,
    connections: Connections,
    /// By local key.
    regions: HashMap<u64, MemoryRegion>,
    port: Port,
    /// The port's descriptors that the wait descriptor watches.
    watched: [Option<RawFd>; 3],
}

impl Rdma {
    /// Opens the port. If the machine lacks something, the error says what.
    pub fn new(config: &RdmaConfig) -> Result<Self, Error> {
        let port = Port::open(&config.port)?;
        let mut datagrams = Ud::new(&port, &config.datagrams, &System)?;
        let connections = Connections::new(&port, &config.connections)?;
        datagrams.serve(&connections);
        let watched =
            [datagrams.wait_descriptor(), Some(connections.descriptor()), port.event_descriptor()];
        let link = Attended::new(Reliable::new(&System, datagrams, &config.link)?)?;
        // The link watches the first itself.
        watched[1..].iter().try_for_each(|&descriptor| link.signals().add(descriptor))?;
        Ok(Self { link, connections, regions: HashMap::new(), port, watched })
    }

    /// The port that was chosen.
    pub fn port(&self) -> &PortInfo {
        self.port.info()
    }

    /// The port's settings, with the traffic class and the partition that the defaults came to.
    pub fn port_config(&self) -> &PortConfig {
        self.port.config()
    }

    /// How many queue pairs it has for reads and writes, of both directions together.
    pub fn pairs(&self) -> usize {
        self.connections.pairs()
    }

    #[inline]
    fn send_setups(&mut self) {
        let link = &mut self.link;
        let carry = |peer, step| link.send(peer, &setup::emit(step), View::EMPTY, false).is_ok();
        self.connections.send_setups(carry);
    }

    #[cold]
    fn lose(&mut self, peer: PeerSlot, cause: Error, sink: &mut impl Sink) {
        self.link.close(peer);
        Relay { connections: &mut self.connections, engine: sink }.down(peer, cause);
    }

    #[cold]
    fn lose_all(&mut self, cause: Error, sink: &mut impl Sink) {
        for peer in self.connections.open_slots().collect::<Vec<_>>() {
            self.lose(peer, cause, sink);
        }
    }

    /// A failed port's descriptors may stay readable for ever, which would keep a sleeper awake.
    #[cold]
    fn wait_after_fault(&mut self) -> Wait {
        for descriptor in self.watched.iter_mut().filter_map(Option::take) {
            // SAFETY: this device keeps both open.
            let [all, one] = [self.link.signals().descriptor(), descriptor]
                .map(|raw| unsafe { BorrowedFd::borrow_raw(raw) });
            let _ = epoll::delete(all, one);
        }
        let has_news =
            self.connections.open_slots().next().is_some() || self.connections.arm() == Wait::Ready;
        if has_news { Wait::Ready } else { Wait::FOREVER }
    }
}

impl Device for Rdma {
    fn address(&self) -> Address {
        self.link.address()
    }

    fn set_policy(&mut self, policy: Policy) {
        self.link.set_policy(policy);
        self.connections.set_policy(policy);
    }

    fn open(&mut self, peer: PeerSlot, address: &Address) -> Result<(), Error> {
        self.port.fault().map_or(Ok(()), Err)?;
        let path = address.paths().find(|path| self.port.reaches(path));
        self.link.open(peer, address)?;
        path.inspect(|path| self.connections.open(peer, path));
        self.send_setups();
        Ok(())
    }

    fn close(&mut self, peer: PeerSlot) {
        self.link.close(peer);
        self.connections.close(peer, Error::Cancelled);
    }

    fn route(&self, peer: PeerSlot) -> Route {
        let mut route = self.link.route(peer);
        route.capabilities |=
            Capabilities::READ | Capabilities::WRITE | Capabilities::WRITE_IMMEDIATE;
        route.max_transfer = self.connections.max_transfer_to(peer);
        route
    }

    #[inline]
    fn send(
        &mut self,
        peer: PeerSlot,
        header: &[u8],
        payload: View<'_>,
        more: bool,
    ) -> Result<(), Full> {
        self.link.send(peer, header, payload, more)
    }

    unsafe fn lend(
        &mut self,
        peer: PeerSlot,
        header: &[u8],
        payload: View<'_>,
        local_key: Option<u64>,
        token: Token,
    ) -> Result<Lent, Full> {
        // SAFETY: the caller makes the same promise.
        unsafe { self.link.lend(peer, header, payload, local_key, token) }
    }

    fn recall(&mut self, peer: PeerSlot, token: Token) {
        self.link.recall(peer, token);
        self.connections.recall(peer, token);
    }

    #[inline]
    fn flush(&mut self) {
        self.connections.flush();
        self.send_setups();
        self.link.flush();
    }

    #[inline]
    fn poll(&mut self, now: Instant, budget: usize, sink: &mut impl Sink) {
        // The link goes first, so an immediate is never reported in a later poll than a packet
        // that was sent after it had arrived.
        self.link.poll(
            now,
            budget,
            &mut Relay { connections: &mut self.connections, engine: sink },
        );
        while let Some((peer, fault)) = self.connections.poll(now, sink) {
            self.lose(peer, fault.into(), sink);
        }
        self.send_setups();
        if let Some(cause) = self.port.fault() {
            self.lose_all(cause, sink);
        }
    }

    fn probe(&mut self, peer: PeerSlot) {
        self.link.probe(peer);
    }

    fn is_settled(&mut self, peer: PeerSlot) -> bool {
        self.link.is_settled(peer) && self.connections.is_settled(peer)
    }

    fn prepare_wait(&mut self) -> Wait {
        self.send_setups();
        let wait = self.link.prepare_wait();
        match self.port.fault() {
            Some(_) => self.wait_after_fault(),
            None => wait.min(self.connections.arm()),
        }
    }

    fn wait_descriptor(&self) -> Option<i32> {
        self.link.wait_descriptor()
    }

    fn own_rdma(&mut self) -> Option<OwnRdma<'_, Self>> {
        // SAFETY: tokens follow the card's completions, and a drop destroys the queue pairs.
        Some(unsafe { OwnRdma::new(self) })
    }
}

impl cambric_hal::Rdma for Rdma {
    unsafe fn register(&mut self, memory: Memory) -> Result<Registration, Error> {
        self.port.fault().map_or(Ok(()), Err)?;
        // SAFETY: the region is dropped by `deregister`, or with the device.
        let region = unsafe { self.port.register(memory)? };
        let registration = region.registration();
        self.regions.insert(registration.local_key, region);
        Ok(registration)
    }

    fn deregister(&mut self, local_key: u64) {
        self.regions.remove(&local_key);
    }

    unsafe fn transfer(
        &mut self,
        peer: PeerSlot,
        transfer: Transfer,
        token: Token,
    ) -> Result<(), Error> {
        // SAFETY: the caller makes the same promise.
        let outcome = unsafe { self.connections.transfer(peer, transfer, token) };
        if outcome.is_err() {
            // It may have dialled.
            self.flush();
        }
        outcome
    }
}
