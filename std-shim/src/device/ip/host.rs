//! What a device needs to know of a host that has several addresses.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use cambric_hal::{Address, Path};

use super::{Interface, is_link_local};

/// This host's addresses, as they were when the device opened.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Host {
    /// Those that peers are given beside the first, best first.
    further: Vec<IpAddr>,
    own: Vec<IpAddr>,
    /// The interfaces on which a peer's link-local address may be.
    scopes: Vec<u32>,
}

impl Host {
    /// `is_further` picks the addresses that peers may be given beside the first.
    pub(super) fn new(all: &[Interface], is_further: impl Fn(&Interface) -> bool) -> Self {
        let mut live: Vec<_> = all.iter().filter(|it| it.has_carrier).collect();
        live.sort_by_key(|it| it.rank());
        let is_useful = |it: &Interface| !it.ip.is_loopback() && !it.is_redundant(all);
        let further = live.iter().filter(|it| is_useful(it) && is_further(it));
        let links = live.iter().filter(|it| is_link_local(it.ip) && !it.is_port);
        Self {
            further: further.map(|it| it.ip).collect(),
            own: all.iter().map(|it| it.ip).collect(),
            scopes: links.map(|it| it.index).collect(),
        }
    }

    /// Adds to a device's address as many of the further ones as fit.
    pub(crate) fn with_further_paths(&self, address: Address) -> Address {
        let Path::Ip(first) = address.identity() else { return address };
        let paths = self.further.iter().map(|&ip| Path::Ip((ip, first.port()).into()));
        paths.fold(address, with_path_if_it_fits)
    }

    /// A peer's address as this host should dial it. Only its IP paths are kept.
    pub(crate) fn localise(&self, address: &Address) -> Address {
        let sockets = address.paths().filter_map(|path| match path {
            Path::Ip(socket) => Some(socket),
            _ => None,
        });
        // A bridge has the same address on many hosts, and from here that leads to this one.
        let is_own = |socket: &SocketAddr| self.own.contains(&socket.ip());
        let is_near = sockets.clone().next().is_some_and(|first| is_own(&first));
        let mut paths = sockets
            .filter(|socket| is_near || !is_own(socket) || is_link_local(socket.ip()))
            .flat_map(|socket| self.scoped(socket))
            .map(Path::Ip);
        paths.next().map_or(*address, |first| paths.fold(address.by(first), with_path_if_it_fits))
    }

    /// A scope means nothing on another host, so an endpoint gives none, and each is tried.
    fn scoped(&self, socket: SocketAddr) -> Vec<SocketAddr> {
        match socket {
            SocketAddr::V6(it) if is_link_local(socket.ip()) && it.scope_id() == 0 => {
                let on = |&scope: &u32| SocketAddrV6::new(*it.ip(), it.port(), 0, scope).into();
                self.scopes.iter().map(on).collect()
            }
            _ => vec![socket],
        }
    }
}

fn with_path_if_it_fits(address: Address, path: Path) -> Address {
    address.with_path(path).unwrap_or(address)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dial_skips_our_own_bridge_and_tries_each_link() {
        let own = ["192.0.2.1", "172.17.0.1"].map(|ip| ip.parse().unwrap()).into();
        let host = Host { further: Vec::new(), own, scopes: vec![2, 3] };
        for (given, dialled) in [
            ("ip=192.0.2.2:1/ip=172.17.0.1:1/shm=1-1", "ip=192.0.2.2:1"),
            ("ip=192.0.2.1:1/ip=172.17.0.1:1", "ip=192.0.2.1:1/ip=172.17.0.1:1"),
            ("ip=[fe80::1]:1", "ip=[fe80::1%2]:1/ip=[fe80::1%3]:1"),
            ("ip=[fe80::1%3]:1", "ip=[fe80::1%3]:1"),
            ("node=1", "node=1"),
        ] {
            let parse = |paths| format!("cambric2/{paths}").parse::<Address>().unwrap();
            assert_eq!(host.localise(&parse(given)), parse(dialled));
        }
    }
}
