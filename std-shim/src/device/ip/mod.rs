//! Where a UDP or TCP device listens, and which address it gives its peers.

mod attachment;
mod host;
mod interfaces;
mod netlink;
mod sandboxed;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

pub(crate) use attachment::Attachment;
use cambric_hal::{Address, Error, Path};
pub(crate) use host::Host;
pub(crate) use interfaces::unsorted as unsorted_interfaces;
pub use interfaces::{Interface, interfaces};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

const ETHERNET_MTU: usize = 1500;

/// An endpoint's place on an IP network. By default it listens on a free port of every
/// interface, and advertises their addresses, first the one with the default route.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct IpConfig {
    /// Listen on, and advertise, an address of the interface with this name.
    pub interface: Option<String>,
    /// Listen on this address only. `0.0.0.0` stands for every IPv4 one, and `::` for all.
    pub bind: Option<IpAddr>,
    /// The port to listen on, or 0 for a free one.
    pub port: u16,
    /// Give peers this address, as behind a forwarded port. Port 0 stands for the one bound.
    pub advertise: Option<SocketAddr>,
    /// The IPv4 type of service, or the IPv6 traffic class.
    pub traffic_class: u8,
}

/// What an [`IpConfig`] comes to on this host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Placement {
    /// What to bind.
    pub(crate) bind: SocketAddr,
    /// What to give peers. Port 0 stands for the one bound.
    pub(crate) advertise: SocketAddr,
    /// The MTU of the interface that peers are expected on.
    pub(crate) mtu: usize,
    pub(crate) host: Host,
}

pub(crate) fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

impl IpConfig {
    /// Whether it says where to listen. If so, `verbs` and `efa` open UDP as well.
    pub fn has_place(&self) -> bool {
        *self != Self { traffic_class: self.traffic_class, ..Self::default() }
    }

    /// Listens at `address`: of a name's several, at the first that this host has. Port 0 leaves the
    /// port as it is. `None` if it has no IP path.
    pub(crate) fn listen_at(&mut self, address: &Address) -> Option<()> {
        let sockets = address.paths().filter_map(|path| match path {
            Path::Ip(socket) => Some(socket),
            _ => None,
        });
        let own = unsorted_interfaces();
        let socket = sockets.min_by_key(|socket| own.iter().all(|it| it.ip != socket.ip()))?;
        self.bind = Some(socket.ip());
        if socket.port() != 0 {
            self.port = socket.port();
        }
        if let SocketAddr::V6(socket) = socket
            && let Some(scope) =
                own.iter().find(|it| it.index == socket.scope_id() && it.index != 0)
        {
            self.interface = Some(scope.name.clone());
        }
        Some(())
    }

    /// Chooses the addresses, from the host's own tables.
    pub(crate) fn place(&self) -> Result<Placement, Error> {
        let (family, flags) = (AddressFamily::INET6, SocketFlags::CLOEXEC);
        let has_ipv6 = net::socket_with(family, SocketType::DGRAM, flags, None).is_ok();
        self.choose(&unsorted_interfaces(), has_ipv6)
    }

    fn choose(&self, interfaces: &[Interface], has_ipv6: bool) -> Result<Placement, Error> {
        let bind = self.bind.map(|ip| ip.to_canonical());
        let exact = bind.filter(|ip| !ip.is_unspecified());
        if self.advertise.is_some_and(|address| address.ip().is_unspecified()) {
            return Err(Error::Invalid("the advertised address must not be 0.0.0.0 or ::"));
        }
        let fits = |interface: &&Interface| {
            self.interface.as_ref().is_none_or(|name| *name == interface.name)
                && bind.is_none_or(|ip| ip.is_ipv6() || interface.ip.is_ipv4())
                && exact.is_none_or(|ip| ip == interface.ip)
        };
        let advertised = self.advertise.map(|address| address.ip().to_canonical());
        let chosen =
            interfaces.iter().filter(fits).min_by_key(|it| (Some(it.ip) != advertised, it.rank()));
        if self.interface.is_some() && chosen.is_none() {
            return Err(Error::Invalid(
                "the network interface does not exist, is down, or lacks a suitable IP address",
            ));
        }
        let own = exact.or(chosen.map(|it| it.ip)).unwrap_or(Ipv4Addr::LOCALHOST.into());
        let any =
            if has_ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        let bind = if self.interface.is_some() { own } else { bind.unwrap_or(any) };
        let mut bind = SocketAddr::new(bind, self.port);
        if let (SocketAddr::V6(bind), Some(chosen), true) = (&mut bind, chosen, is_link_local(own))
        {
            bind.set_scope_id(chosen.index);
        }
        let is_everywhere = bind.ip().is_unspecified() && self.advertise.is_none();
        if is_everywhere && own.is_loopback() {
            log::warn!(
                "this host has no network address, so other hosts cannot reach the endpoint"
            );
        }
        let is_further = |it: &Interface| is_everywhere && fits(&it) && it.ip != own;
        Ok(Placement {
            bind,
            advertise: self.advertise.unwrap_or(SocketAddr::new(own, 0)),
            mtu: chosen.map_or(ETHERNET_MTU, |it| it.mtu),
            host: Host::new(interfaces, is_further),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(adjust: impl FnOnce(&mut IpConfig)) -> Result<String, String> {
        let interfaces = [
            ("lo", "127.0.0.1", 65536),
            ("docker0", "172.17.0.1", 1500),
            ("ib0", "2001:db8::2", 4092),
            ("eth0", "2001:db8::1", 9000),
            ("eth0", "192.0.2.1", 9000),
        ];
        let interfaces = interfaces.map(|(name, ip, mtu)| Interface {
            mtu,
            has_default_route: name == "eth0",
            ..Interface::plain(name.into(), ip.parse().unwrap(), 1)
        });
        let mut config = IpConfig::default();
        adjust(&mut config);
        let chosen = config.choose(&interfaces, true).map_err(|error| error.to_string())?;
        Ok(format!("{} {} {}", chosen.bind, chosen.advertise, chosen.mtu))
    }

    #[test]
    fn each_setting_decides_what_it_names() {
        assert_eq!(choose(|_| ()).unwrap(), "[::]:0 192.0.2.1:0 9000");
        assert_eq!(choose(|it| it.port = 7000).unwrap(), "[::]:7000 192.0.2.1:0 9000");
        let named = choose(|it| it.interface = Some("ib0".into()));
        assert_eq!(named.unwrap(), "[2001:db8::2]:0 [2001:db8::2]:0 4092");
        let bound = choose(|it| it.bind = "127.0.0.1".parse().ok());
        assert_eq!(bound.unwrap(), "127.0.0.1:0 127.0.0.1:0 65536");
        let forwarded = choose(|it| it.advertise = "198.51.100.1:80".parse().ok());
        assert_eq!(forwarded.unwrap(), "[::]:0 198.51.100.1:80 9000");
    }

    #[test]
    fn a_wrong_setting_is_refused_by_name() {
        assert!(choose(|it| it.interface = Some("eth9".into())).unwrap_err().contains("interface"));
        let nowhere = choose(|it| it.advertise = "0.0.0.0:1".parse().ok());
        assert!(nowhere.unwrap_err().contains("advertised"));
    }

    #[test]
    fn the_host_has_a_loopback_interface() {
        let is_loopback = |it: &Interface| it.ip == Ipv4Addr::LOCALHOST && it.mtu >= ETHERNET_MTU;
        assert!(interfaces().iter().any(is_loopback));
    }
}
