//! The closed set of Linux devices, and the settings that choose one.
// Forwarding the trait's unsafe methods.
#![allow(unsafe_code)]

use std::str::FromStr;

use cambric_hal::{
    Access, Address, Device, Error, Full, Incarnation, Instant, Lent, Memory, PeerSlot, Policy,
    Registration, Route, Sink, Token, Transfer, View, ViewMut, Wait,
};

use crate::device::shm::{Shm, ShmConfig};

/// How an endpoint reaches its peers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory, to processes of this user on this host.
    #[default]
    Shm,
}

impl FromStr for Transport {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        match name.trim().to_ascii_lowercase().as_str() {
            "shm" => Ok(Self::Shm),
            _ => Err(Error::Invalid("the transport must be shm")),
        }
    }
}

/// The settings of an endpoint's device.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Config {
    /// The transport.
    pub transport: Transport,
    /// A name by which processes on this host reach the endpoint, as `shm:NAME`.
    pub name: Option<String>,
}

impl Config {
    /// The default settings for a transport.
    pub fn new(transport: Transport) -> Self {
        Self { transport, ..Self::default() }
    }
}

/// Any of the Linux devices. [`Domain::open_device`](crate::Domain::open_device) makes one.
pub struct AnyDevice(Inner);

enum Inner {
    Shm(Shm),
}

macro_rules! each {
    ($any:expr, $device:ident => $call:expr) => {
        match $any {
            Inner::Shm($device) => $call,
        }
    };
}

impl AnyDevice {
    pub(crate) fn open(config: &Config, max_peers: u32, seed: u128) -> Result<Self, Error> {
        let mut shm = ShmConfig::new(Incarnation::from_seed(seed as u64));
        (shm.name, shm.max_peers) = (config.name.clone(), max_peers);
        Ok(Self(Inner::Shm(Shm::new(shm)?)))
    }

    /// Whether it registers users' buffers, so that watching them pays.
    pub(crate) fn registers_buffers(&self) -> bool {
        false
    }
}

impl Device for AnyDevice {
    fn address(&self) -> Address {
        each!(&self.0, device => device.address())
    }

    fn set_policy(&mut self, policy: Policy) {
        each!(&mut self.0, device => device.set_policy(policy));
    }

    fn open(&mut self, peer: PeerSlot, address: &Address) -> Result<(), Error> {
        each!(&mut self.0, device => device.open(peer, address))
    }

    fn close(&mut self, peer: PeerSlot) {
        each!(&mut self.0, device => device.close(peer));
    }

    fn route(&self, peer: PeerSlot) -> Route {
        each!(&self.0, device => device.route(peer))
    }

    #[inline(always)]
    fn send(
        &mut self,
        peer: PeerSlot,
        header: &[u8],
        payload: View<'_>,
        more: bool,
    ) -> Result<(), Full> {
        each!(&mut self.0, device => device.send(peer, header, payload, more))
    }

    unsafe fn lend(
        &mut self,
        peer: PeerSlot,
        header: &[u8],
        payload: View<'_>,
        local_key: Option<u64>,
        token: Token,
    ) -> Result<Lent, Full> {
        // SAFETY: the caller's promise is passed on.
        each!(&mut self.0, device => unsafe { device.lend(peer, header, payload, local_key, token) })
    }

    fn recall(&mut self, peer: PeerSlot, token: Token) {
        each!(&mut self.0, device => device.recall(peer, token));
    }

    #[inline]
    fn flush(&mut self) {
        each!(&mut self.0, device => device.flush());
    }

    #[inline(always)]
    fn poll(&mut self, now: Instant, budget: usize, sink: &mut impl Sink) {
        each!(&mut self.0, device => device.poll(now, budget, sink));
    }

    fn probe(&mut self, peer: PeerSlot) {
        each!(&mut self.0, device => device.probe(peer));
    }

    fn is_settled(&mut self, peer: PeerSlot) -> bool {
        each!(&mut self.0, device => device.is_settled(peer))
    }

    fn prepare_wait(&mut self) -> Wait {
        each!(&mut self.0, device => device.prepare_wait())
    }

    fn wait_descriptor(&self) -> Option<i32> {
        each!(&self.0, device => device.wait_descriptor())
    }

    unsafe fn register(&mut self, memory: Memory) -> Result<Registration, Error> {
        // SAFETY: the caller's promise is passed on.
        each!(&mut self.0, device => unsafe { device.register(memory) })
    }

    fn deregister(&mut self, local_key: u64) {
        each!(&mut self.0, device => device.deregister(local_key));
    }

    unsafe fn transfer(
        &mut self,
        peer: PeerSlot,
        transfer: Transfer,
        token: Token,
    ) -> Result<(), Error> {
        // SAFETY: the caller's promise is passed on.
        each!(&mut self.0, device => unsafe { device.transfer(peer, transfer, token) })
    }

    #[inline]
    fn mapped(&mut self, peer: PeerSlot, remote_key: u64, access: Access) -> Option<ViewMut<'_>> {
        each!(&mut self.0, device => device.mapped(peer, remote_key, access))
    }
}
