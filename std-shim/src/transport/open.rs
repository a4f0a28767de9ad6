//! Opens and joins the devices that a [`Config`] asks for.
//!
//! Each kind is opened out of line. Inlined, their frames would add up to pages of stack, and the
//! code of those not in use would lie among that of the rest: both stay resident.

use std::env;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use cambric_core::link::{NearFar, NearFarConfig, Rails, RailsConfig, ReliableConfig};
use cambric_hal::{Address, Device, Error, Incarnation};
use rustix::fs::{self, Dir, Mode, OFlags};

use super::any::{AnyDevice, Extras, Inner};
use super::boxed::{Boxed, boxed};
use super::config::NO_PORT;
use super::{Config, Transport, driver};
use crate::capture::{Capture, Tap};
use crate::clock;
use crate::device::ip;
use crate::device::rdma::{PortChoice, Rdma, RdmaConfig};
use crate::device::shm::{Shm, ShmConfig};
use crate::device::signals::Signals;
use crate::device::tcp::{Tcp, TcpConfig};
use crate::device::udp::Udp;
use crate::device::xdp::Xdp;
use crate::device::{Attended, Efa, Lingering};
use crate::memory::System;

/// How long a dial over verbs may take, when UDP can take over.
const VERBS_DIAL_TIMEOUT: Duration = Duration::from_millis(500);

struct Opener<'a> {
    config: &'a Config,
    /// Also has what the other devices need: the incarnation, whom to admit and the most peers.
    link: ReliableConfig,
    extras: Extras,
}

impl AnyDevice {
    #[inline(never)]
    pub(crate) fn open(config: &Config, max_peers: u32, seed: u128) -> Result<Self, Error> {
        check_zero_copy(config)?;
        check_order(config)?;
        check_driver(config)?;
        // The incarnation is public, so the link's secrets come from a seed of their own.
        let incarnation = Incarnation::from_seed(seed as u64);
        let mut link = ReliableConfig::new(incarnation, clock::seed()?);
        (link.key, link.max_peers) = (config.key_bytes()?, max_peers);
        link.secret = Some(clock::secret()?);
        link.admit_anyone = config.admit_anyone;
        let mut opener = Opener { config, link, extras: Extras::default() };
        let inner = match config.transport {
            Transport::Shm if config.ip.port != 0 => return Err(NO_PORT),
            Transport::Shm => Inner::Shm(opener.shm()?),
            Transport::Auto | Transport::Xdp if config.shared_memory => opener.auto()?,
            _ if config.name.is_some() => {
                return Err(Error::Invalid("an endpoint's name needs shared memory"));
            }
            // The card has the timers, and the device reads the precise clock when it must.
            Transport::Efa if is_one_card(config) => Inner::Network(opener.network()?),
            _ => Inner::Network(opener.network()?.with_precise_clock()),
        };
        let registers_buffers = opener.extras.registers_buffers;
        let device = Self { inner, extras: Box::new(opener.extras) };
        let Some(capture) = Capture::open(config.pcap.as_deref())? else { return Ok(device) };
        let inner = Inner::Network(boxed(Tap::new(device, capture)));
        Ok(Self { inner, extras: Box::new(Extras { registers_buffers, ..Extras::default() }) })
    }
}

impl Opener<'_> {
    /// Does without whichever half this host does not allow, unless the settings name a place there.
    fn auto(&mut self) -> Result<Inner, Error> {
        let near = match self.shm() {
            Err(why) if is_denial(why) && self.config.name.is_none() => {
                log::warn!("shared memory is not used: {why}");
                return Ok(Inner::Network(self.network()?.with_precise_clock()));
            }
            near => near?,
        };
        let far = match self.network() {
            Err(why)
                if is_denial(why)
                    && !self.config.ip.has_place()
                    && self.config.driver.is_none() =>
            {
                log::warn!("the network is not used: {why}");
                return Ok(Inner::Shm(near));
            }
            far => far?.with_precise_clock(),
        };
        let joined = self.join(near, far, |peer, why| {
            log::info!("{peer:?} is not reached by shared memory, but by the network: {why}");
        });
        joined.map(Inner::Auto)
    }

    fn network(&mut self) -> Result<Boxed, Error> {
        let Config { transport, ip, rails, driver, .. } = self.config;
        if let Some(driver) = driver {
            return driver.open(&self.link, self.config.ip.traffic_class);
        }
        let has_udp = *transport == Transport::Auto || ip.has_place();
        let rdma = match transport {
            Transport::Tcp => return self.tcp(),
            Transport::Xdp => return self.xdp(),
            Transport::Efa => Some(self.efa(has_udp)?),
            Transport::Verbs => Some(self.verbs(has_udp)?),
            Transport::Auto if self.config.rdma && !are_interfaces(rails) => self.any_rdma()?,
            _ => None,
        };
        self.extras.registers_buffers = rdma.is_some();
        match rdma {
            None if rails.is_empty() => Udp::bind(ip, &self.link).map(boxed),
            None => self.udp_rails(),
            Some(rdma) if !has_udp => Ok(rdma),
            Some(rdma) => {
                let udp = boxed(Udp::bind(ip, &self.link)?);
                Ok(boxed(self.join(rdma, udp, |peer, why| {
                    log::warn!("{peer:?} is not reached by RDMA, but by UDP: {why}");
                })?))
            }
        }
    }

    /// A device that the settings name must open. Any other is passed over if it does not.
    #[inline(never)]
    fn any_rdma(&mut self) -> Result<Option<Boxed>, Error> {
        let Config { efa, verbs, rails, .. } = self.config;
        if efa.card.is_some() {
            return self.efa(true).map(Some);
        } else if verbs.choice != PortChoice::default() {
            return self.verbs(true).map(Some);
        } else if !has_rdma_devices() {
            return Ok(None);
        }
        match self.efa(true).or_else(|efa| self.verbs(true).map_err(|verbs| (efa, verbs))) {
            Ok(device) => Ok(Some(device)),
            Err((efa, verbs)) => {
                log::warn!("RDMA is not used: {efa}; {verbs}");
                if rails.is_empty() { Ok(None) } else { Err(verbs) }
            }
        }
    }

    /// Opens one device, or one for each rail. An address has no room for two RDMA paths beside
    /// UDP's, which then serves as the spare.
    fn on_rails(
        &mut self,
        advertises_spare: bool,
        open: impl Fn(Option<&str>, ReliableConfig) -> Result<Boxed, Error>,
    ) -> Result<Boxed, Error> {
        let names = &self.config.rails;
        if names.len() <= 1 {
            return open(names.first().map(String::as_str), self.link);
        }
        let mut config = RailsConfig::new(self.link.max_peers, clock::seed()? as u64);
        let rails = names.iter().map(|name| {
            let mut link = self.link;
            (link.max_peers, link.seed) = (config.slots_per_rail(), clock::seed()?);
            open(Some(name), link).inspect_err(|why| log::error!("rail {name}: {why}"))
        });
        let rails = rails.collect::<Result<Vec<_>, _>>()?;
        config.wait_descriptor = Some(self.watch(rails.iter().map(Device::wait_descriptor))?);
        config.advertises_spare = advertises_spare;
        Rails::new(&System, rails, &config).map(boxed)
    }

    #[allow(unsafe_code)]
    fn join<N: Device>(
        &mut self,
        near: N,
        far: Boxed,
        on_fallback: fn(&Address, Error),
    ) -> Result<NearFar<N, Boxed>, Error> {
        let mut config = NearFarConfig::new(self.link.max_peers);
        config.wait_descriptor = Some(self.watch([near.wait_descriptor(), far.wait_descriptor()])?);
        config.on_fallback = on_fallback;
        // SAFETY: these are our own devices, which report only the tokens that they hold.
        unsafe { NearFar::new(&System, near, far, config) }
    }

    /// One descriptor that is readable when any of these is.
    fn watch(&mut self, descriptors: impl IntoIterator<Item = Option<i32>>) -> Result<i32, Error> {
        let signals = Signals::new()?;
        descriptors.into_iter().try_for_each(|descriptor| signals.add(descriptor))?;
        Ok(self.extras.signals.push_mut(signals).descriptor())
    }

    #[inline(never)]
    fn shm(&self) -> Result<Shm, Error> {
        let mut shm = ShmConfig::new(self.link.incarnation);
        (shm.key, shm.max_peers) = (self.link.key, self.link.max_peers);
        shm.secret = self.link.secret;
        shm.name.clone_from(&self.config.name);
        Shm::new(shm)
    }

    #[inline(never)]
    fn udp_rails(&mut self) -> Result<Boxed, Error> {
        let ip = &self.config.ip;
        if ip.interface.is_some() || ip.advertise.is_some() {
            return Err(Error::Invalid("UDP rails replace interface and advertise: unset those"));
        }
        let own = ip.bind.filter(|ip| !ip.is_unspecified());
        if own.is_some_and(|own| !self.config.rails.iter().any(|rail| has_address(rail, own))) {
            return Err(Error::Invalid("UDP rails listen at 0.0.0.0:PORT or at a rail's address"));
        }
        self.on_rails(true, |name, link| {
            let mut ip = ip.clone();
            // The other rails take only the port.
            ip.bind.take_if(|_| own.zip(name).is_some_and(|(own, rail)| !has_address(rail, own)));
            match name.map(str::parse) {
                Some(Ok(address)) => ip.bind = Some(address),
                _ => ip.interface = name.map(str::to_owned),
            }
            Udp::bind(&ip, &link).map(boxed)
        })
    }

    #[inline(never)]
    fn tcp(&self) -> Result<Boxed, Error> {
        if !self.config.rails.is_empty() {
            return Err(Error::Unsupported("rails on TCP, which cannot tell what has arrived"));
        }
        let (mut tcp, place) = (TcpConfig::new(self.link.incarnation), self.config.ip.place()?);
        (tcp.key, tcp.max_peers) = (self.link.key, self.link.max_peers);
        (tcp.bind, tcp.advertise) = (place.bind, Some(place.advertise));
        tcp.secret = self.link.secret;
        tcp.admit_anyone = self.link.admit_anyone;
        tcp.traffic_class = self.config.ip.traffic_class;
        Attended::new(Tcp::on_host(tcp, place.host)?).map(boxed)
    }

    #[inline(never)]
    fn xdp(&self) -> Result<Boxed, Error> {
        let (frames, place) = Xdp::open(&self.config.ip)?;
        driver::stack(frames, &place, &self.link)
    }

    #[inline(never)]
    fn verbs(&mut self, has_udp: bool) -> Result<Boxed, Error> {
        let Config { verbs: port, verbs_datagrams, verbs_connections, .. } = self.config;
        self.on_rails(!has_udp, |name, link| {
            let mut rdma = RdmaConfig::new(link)?;
            rdma.datagrams = *verbs_datagrams;
            rdma.connections = *verbs_connections;
            rdma.link.dial_timeout = has_udp.then_some(VERBS_DIAL_TIMEOUT);
            let from_variable = std::mem::replace(&mut rdma.port, port.clone()).choice;
            if let Some(name) = name {
                rdma.port.choice = name.parse()?;
            } else if port.choice == PortChoice::default() {
                rdma.port.choice = from_variable;
            }
            Rdma::new(&rdma).map(boxed)
        })
    }

    #[inline(never)]
    fn efa(&mut self, has_udp: bool) -> Result<Boxed, Error> {
        let settings = &self.config.efa;
        self.on_rails(!has_udp, |name, link| {
            let mut efa = settings.clone();
            (efa.incarnation, efa.key, efa.max_peers) =
                (link.incarnation, link.key, link.max_peers);
            efa.card = name.map(str::to_owned).or(efa.card);
            Efa::new(&System, &efa).map(|efa| boxed(Lingering::new(efa.with_clock(clock::precise))))
        })
    }
}

fn is_one_card(config: &Config) -> bool {
    config.driver.is_none() && config.rails.len() <= 1 && !config.ip.has_place()
}

/// Whether a system call was denied or is missing, as in a sandbox.
fn is_denial(error: Error) -> bool {
    use libc::{EACCES, EAFNOSUPPORT, ENOSYS, EPERM, EPROTONOSUPPORT};
    matches!(
        error,
        Error::Device { code: EPERM | EACCES | ENOSYS | EAFNOSUPPORT | EPROTONOSUPPORT, .. }
    )
}

fn check_driver(config: &Config) -> Result<(), Error> {
    let Config { transport, driver, rails, .. } = config;
    if driver.is_some() && !matches!(transport, Transport::Auto | Transport::Udp) {
        Err(Error::Invalid("a driver of your own needs the auto or udp transport"))
    } else if driver.is_some() && config.ip.has_place() {
        Err(Error::Invalid("a driver of your own has its own address, port and interface"))
    } else if (driver.is_some() || *transport == Transport::Xdp) && !rails.is_empty() {
        Err(Error::Unsupported("rails on xdp, or on a driver of your own"))
    } else {
        Ok(())
    }
}

/// The card has the posted buffers, so no other device could deliver into them.
fn check_zero_copy(config: &Config) -> Result<(), Error> {
    Err(Error::Unsupported(match config {
        _ if !config.efa.zero_copy => return Ok(()),
        _ if config.transport != Transport::Efa => "zero-copy receive on any transport but efa",
        _ if config.ip.has_place() => {
            "zero-copy receive together with an interface, an IP address or a port"
        }
        _ if config.rails.len() > 1 => "zero-copy receive on several rails",
        _ => return Ok(()),
    }))
}

/// Any other transport may carry a write by the processor, which keeps no order.
fn check_order(config: &Config) -> Result<(), Error> {
    if config.efa.in_order_writes && config.transport != Transport::Efa {
        return Err(Error::Unsupported("in-order writes on any transport but efa"));
    }
    Ok(())
}

/// Whether the first rail is named as only UDP's can be.
fn are_interfaces(rails: &[String]) -> bool {
    rails.first().is_some_and(|name| {
        name.parse::<IpAddr>().is_ok()
            || ip::unsorted_interfaces().iter().any(|it| it.name == *name)
    })
}

/// Whether a UDP rail is `address`, or an interface that has it.
fn has_address(rail: &str, address: IpAddr) -> bool {
    rail.parse() == Ok(address)
        || ip::unsorted_interfaces().iter().any(|it| it.name == rail && it.ip == address)
}

/// Looks where libibverbs would, because loading that takes milliseconds and megabytes.
fn has_rdma_devices() -> bool {
    let sysfs = PathBuf::from(env::var_os("SYSFS_PATH").unwrap_or("/sys".into()));
    let (flags, mode) = (OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
    // Unlike the standard library's, this listing has `.` and `..`, and stays out of the C library.
    let entries = fs::open(sysfs.join("class/infiniband"), flags, mode).and_then(Dir::new);
    entries.is_ok_and(|entries| entries.flatten().count() > 2)
}
