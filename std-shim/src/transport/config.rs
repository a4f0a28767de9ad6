//! What can be chosen about an endpoint's device.

use std::fmt;
use std::str::FromStr;

use cambric_hal::{Error, Incarnation};

use crate::device::ip::IpConfig;
use crate::device::rdma::{ConnectionsConfig, PortConfig, UdConfig};
use crate::device::{EfaConfig, JobKey};

pub(super) const NO_PORT: Error =
    Error::Invalid("the shm transport opens no port: it listens only at shm:NAME");

/// How an endpoint reaches its peers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// For each peer, the first that reaches it of shared memory, EFA or verbs, and UDP.
    #[default]
    Auto,
    /// Shared memory, to processes of this user on this host.
    Shm,
    /// UDP, made reliable.
    Udp,
    /// TCP, for networks that block UDP.
    Tcp,
    /// InfiniBand or RoCE.
    Verbs,
    /// Amazon's Elastic Fabric Adapter.
    Efa,
    /// UDP past the kernel's stack, on AF_XDP, with shared memory for processes on this host.
    Xdp,
}

impl Transport {
    /// Every transport, whether or not this host has it.
    pub const ALL: &[Self] =
        &[Self::Auto, Self::Shm, Self::Udp, Self::Tcp, Self::Verbs, Self::Efa, Self::Xdp];

    /// The name that it prints as, and is parsed from.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Shm => "shm",
            Self::Udp => "udp",
            Self::Tcp => "tcp",
            Self::Verbs => "verbs",
            Self::Efa => "efa",
            Self::Xdp => "xdp",
        }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Transport {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let found = Self::ALL.iter().find(|it| it.name().eq_ignore_ascii_case(name.trim()));
        found
            .copied()
            .ok_or(Error::Invalid("the transport must be auto, shm, udp, tcp, verbs, efa or xdp"))
    }
}

/// The settings of an endpoint's device. Each transport ignores those that do not concern it.
///
/// Set the fields, [set](Self::set) them from text, or take them from
/// [`CAMBRIC_*` variables](Self::from_env).
///
/// ```
/// use cambric::{Config, Domain, Transport};
///
/// let mut config = Config::new(Transport::Udp);
/// config.ip.interface = Some("lo".into());
/// config.set("traffic-class", "0x28")?;
/// Domain::new()?.open(&config)?;
/// # Ok::<(), cambric::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The transport.
    pub transport: Transport,
    /// A name by which processes on this host reach the endpoint, as `shm:NAME`. It needs shared
    /// memory.
    pub name: Option<String>,
    /// Whether `auto` and `xdp` use shared memory. They do by default.
    pub shared_memory: bool,
    /// Whether `auto` uses EFA or verbs, where the host has one. It does by default.
    pub rdma: bool,
    /// The job's key, which peers must share. Without one here, `CAMBRIC_KEY` is used if it is set.
    pub key: Option<JobKey>,
    /// Whether to admit anyone who can reach the port. Otherwise a peer needs this endpoint's full
    /// address, or the job's key. A key, if there is one, is needed either way.
    pub admit_anyone: bool,
    /// Where UDP or TCP listens. `verbs` and `efa` listen on UDP as well if this names an
    /// interface, an address or a port, so that they can be found at `IP:PORT`.
    pub ip: IpConfig,
    /// Your own Ethernet driver, for `auto` or `udp` to use in place of the kernel and of RDMA.
    pub driver: Option<super::Driver>,
    /// The InfiniBand or RoCE port.
    pub verbs: PortConfig,
    /// The depths of its queue pair for packets.
    pub verbs_datagrams: UdConfig,
    /// The depths and timing of its queue pairs for reads and writes.
    pub verbs_connections: ConnectionsConfig,
    /// The EFA card and its queues. The incarnation, key and `max_peers` in it are not used.
    pub efa: EfaConfig,
    /// A file to [capture](crate::capture) packets in. Without one here, `CAMBRIC_PCAP` is used if
    /// it is set.
    pub pcap: Option<std::path::PathBuf>,
    /// Up to eight devices to [stripe](cambric_core::link::Rails) long transfers over: network
    /// interfaces or their IP addresses for `udp`, ports for `verbs`, cards for `efa`, and any one
    /// of those kinds for `auto`. List them in the same order on every host.
    pub rails: Vec<String>,
}

impl Config {
    /// The default settings for a transport.
    pub fn new(transport: Transport) -> Self {
        Self {
            transport,
            name: None,
            shared_memory: true,
            rdma: true,
            key: None,
            admit_anyone: false,
            ip: IpConfig::default(),
            driver: None,
            verbs: PortConfig::default(),
            verbs_datagrams: UdConfig::default(),
            verbs_connections: ConnectionsConfig::default(),
            efa: EfaConfig::new(Incarnation::from_seed(0)),
            pcap: None,
            rails: Vec::new(),
        }
    }

    /// These settings, for an endpoint that peers find at `place`: `shm:NAME`, or `HOST:PORT` with
    /// a name or address of this host. `0.0.0.0` stands for every IPv4 one, and `[::]` for all.
    ///
    /// Peers that know only `HOST:PORT` need the job's [`key`](Self::key), unless the endpoint is to
    /// [`admit_anyone`](Self::admit_anyone).
    pub fn at(mut self, place: &str) -> Result<Self, Error> {
        match place.trim().split_once(':') {
            Some((kind, name)) if kind.eq_ignore_ascii_case("shm") && !name.is_empty() => {
                self.name = Some(name.into());
            }
            _ if self.transport == Transport::Shm => return Err(NO_PORT),
            _ => {
                self.ip.port = 0;
                let bad = Error::Invalid("an endpoint listens at shm:NAME or HOST:PORT");
                self.ip.listen_at(&place.parse()?).ok_or(bad)?;
            }
        }
        Ok(self)
    }

    /// The settings for a transport whose UDP or TCP port only this host can reach.
    pub fn loopback(transport: Transport) -> Self {
        let mut config = Self::new(transport);
        config.ip.bind = Some(std::net::Ipv4Addr::LOCALHOST.into());
        config
    }
}

impl Default for Config {
    fn default() -> Self {
        Self::new(Transport::default())
    }
}
