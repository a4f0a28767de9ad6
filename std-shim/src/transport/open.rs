//! Opens and joins the devices that a [`Config`] asks for.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use cambric_core::link::{NearFar, NearFarConfig, ReliableConfig};
use cambric_hal::{Address, Device, Error, Incarnation};

use super::any::{AnyDevice, Extras, Inner};
use super::boxed::Boxed;
use super::{Config, Transport};
use crate::capture::{Capture, Tap};
use crate::device::Efa;
use crate::device::ip::IpConfig;
use crate::device::rdma::{PortChoice, Rdma, RdmaConfig};
use crate::device::shm::{Shm, ShmConfig};
use crate::device::signals::Signals;
use crate::device::tcp::{Tcp, TcpConfig};
use crate::device::udp::Udp;
use crate::memory::System;

/// How long a dial over verbs may take, when UDP can take over.
const VERBS_DIAL_TIMEOUT: Duration = Duration::from_millis(500);

struct Opener<'a> {
    config: &'a Config,
    /// Also has what the other devices need: the incarnation, the key and the most peers.
    link: ReliableConfig,
    extras: Extras,
}

impl AnyDevice {
    pub(crate) fn open(config: &Config, max_peers: u32, seed: u128) -> Result<Self, Error> {
        // The incarnation is public, so the link's secrets come from a seed of their own.
        let incarnation = Incarnation::from_seed(seed as u64);
        let mut link = ReliableConfig::new(incarnation, crate::clock::seed()?);
        (link.key, link.max_peers) = (config.key_bytes()?, max_peers);
        let mut opener = Opener { config, link, extras: Extras::default() };
        let inner = match config.transport {
            Transport::Shm => Inner::Shm(opener.shm()?),
            Transport::Auto if config.shared_memory => {
                let (near, far) = (opener.shm()?, opener.network()?.with_precise_clock());
                Inner::Auto(opener.join(near, far, |peer, why| {
                    log::info!("{peer} is not reached by shared memory, but by the network: {why}");
                })?)
            }
            _ if config.name.is_some() => {
                return Err(Error::Invalid("an endpoint's name needs shared memory"));
            }
            _ => Inner::Network(opener.network()?.with_precise_clock()),
        };
        let registers_buffers = opener.extras.registers_buffers;
        let device = Self { inner, extras: Box::new(opener.extras) };
        let Some(capture) = Capture::open(config.pcap.as_deref())? else { return Ok(device) };
        let inner = Inner::Network(Boxed::new(Tap::new(device, capture)));
        Ok(Self { inner, extras: Box::new(Extras { registers_buffers, ..Extras::default() }) })
    }
}

impl Opener<'_> {
    fn network(&mut self) -> Result<Boxed, Error> {
        let Config { transport, ip, .. } = self.config;
        let has_place = *ip != IpConfig { traffic_class: ip.traffic_class, ..IpConfig::default() };
        let rdma = match transport {
            Transport::Tcp => return self.tcp(),
            Transport::Efa => Some(self.efa()?),
            Transport::Verbs => Some(self.verbs(has_place)?),
            Transport::Auto if self.config.rdma => self.any_rdma()?,
            _ => None,
        };
        self.extras.registers_buffers = rdma.is_some();
        match rdma {
            None => self.udp(),
            Some(rdma) if *transport != Transport::Auto && !has_place => Ok(rdma),
            Some(rdma) => Ok(Boxed::new(self.join(rdma, self.udp()?, |peer, why| {
                log::warn!("{peer} is not reached by RDMA, but by UDP: {why}");
            })?)),
        }
    }

    /// A card that the settings name must open. Any other is passed over if it does not.
    fn any_rdma(&self) -> Result<Option<Boxed>, Error> {
        if self.config.efa.card.is_some() {
            return self.efa().map(Some);
        } else if self.config.verbs.choice != PortChoice::default() {
            return self.verbs(true).map(Some);
        } else if !has_rdma_devices() {
            return Ok(None);
        }
        Ok(self.efa().map(Some).unwrap_or_else(|efa| {
            let complain = |verbs: &Error| log::warn!("RDMA is not used: {efa}; {verbs}");
            self.verbs(true).inspect_err(complain).ok()
        }))
    }

    fn join<N: Device>(
        &mut self,
        near: N,
        far: Boxed,
        on_fallback: fn(&Address, Error),
    ) -> Result<NearFar<N, Boxed>, Error> {
        let mut config = NearFarConfig::new(self.link.max_peers);
        config.wait_descriptor = Some(self.watch([near.wait_descriptor(), far.wait_descriptor()])?);
        config.on_fallback = on_fallback;
        NearFar::new(&System, near, far, config)
    }

    /// One descriptor that is readable when any of these is.
    fn watch(&mut self, descriptors: impl IntoIterator<Item = Option<i32>>) -> Result<i32, Error> {
        let signals = Signals::new()?;
        descriptors.into_iter().try_for_each(|descriptor| signals.add(descriptor))?;
        Ok(self.extras.signals.push_mut(signals).descriptor())
    }

    fn shm(&self) -> Result<Shm, Error> {
        let mut shm = ShmConfig::new(self.link.incarnation);
        (shm.key, shm.max_peers) = (self.link.key, self.link.max_peers);
        shm.name.clone_from(&self.config.name);
        Shm::new(shm)
    }

    fn udp(&self) -> Result<Boxed, Error> {
        Udp::bind(&self.config.ip, &self.link).map(Boxed::new)
    }

    fn tcp(&self) -> Result<Boxed, Error> {
        let (mut tcp, place) = (TcpConfig::new(self.link.incarnation), self.config.ip.resolve()?);
        (tcp.key, tcp.max_peers) = (self.link.key, self.link.max_peers);
        (tcp.bind, tcp.advertise) = (place.bind, Some(place.advertise));
        tcp.traffic_class = self.config.ip.traffic_class;
        Tcp::new(tcp).map(Boxed::new)
    }

    fn verbs(&self, has_fallback: bool) -> Result<Boxed, Error> {
        let mut rdma = RdmaConfig::new(self.link)?;
        rdma.link.dial_timeout = has_fallback.then_some(VERBS_DIAL_TIMEOUT);
        let from_variable = std::mem::replace(&mut rdma.port, self.config.verbs.clone()).choice;
        if rdma.port.choice == PortChoice::default() {
            rdma.port.choice = from_variable;
        }
        Rdma::new(&rdma).map(Boxed::new)
    }

    fn efa(&self) -> Result<Boxed, Error> {
        let mut efa = self.config.efa.clone();
        (efa.key, efa.max_peers) = (self.link.key, self.link.max_peers);
        efa.incarnation = self.link.incarnation;
        Efa::new(&System, &efa).map(Boxed::new)
    }
}

/// Looks where libibverbs would, because loading that takes milliseconds and megabytes.
fn has_rdma_devices() -> bool {
    let sysfs = PathBuf::from(env::var_os("SYSFS_PATH").unwrap_or("/sys".into()));
    fs::read_dir(sysfs.join("class/infiniband")).is_ok_and(|mut devices| devices.next().is_some())
}
