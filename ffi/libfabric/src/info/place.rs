//! Turns a node, a service and the hints' addresses into places where an endpoint can be.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use cambric::{Address, Config, Transport};

use super::nic::{self, Nic};
use crate::abi::*;
use crate::name::{Format, socket_of};
use crate::resolve::resolve;
use crate::status::{Errno, Result, no_data};

/// A NIC, with the addresses that its entries carry.
pub(super) struct Site {
    pub(super) nic: Nic,
    pub(super) format: Format,
    pub(super) source: Option<Address>,
    pub(super) destination: Option<Address>,
}

pub(super) struct Request {
    format: u32,
    domain: Option<String>,
    source: Option<Address>,
    destination: Option<Address>,
}

fn unspecified(like: IpAddr) -> IpAddr {
    if like.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

/// The address from which the kernel would reach `peer`. Connecting a datagram socket sends nothing.
fn route_to(mut peer: SocketAddr) -> Option<IpAddr> {
    let socket = UdpSocket::bind((unspecified(peer.ip()), 0)).ok()?;
    peer.set_port(peer.port().max(1));
    socket.connect(peer).and_then(|()| socket.local_addr()).ok().map(|own| own.ip())
}

impl Request {
    pub(super) fn new(node: Text, service: Text, flags: u64, hints: &fi_info) -> Result<Self> {
        let format = hints.addr_format;
        let hinted = |start, len| Format::read_any(format, start, len).map_err(|_| Errno::NO_DATA);
        let (node, service, is_source) = (node.text(), service.text(), flags & FI_SOURCE != 0);
        let named = match node.is_some() || service.is_some() {
            false => None,
            true => {
                let found = resolve(node.as_deref(), service.as_deref(), flags)?;
                let fits = |address: &Address| {
                    Format::ALL.iter().any(|it| it.suits(format) && it.encode(address).is_some())
                };
                Some(found.into_iter().find(fits).ok_or(Errno::NO_DATA)?)
            }
        };
        let source = match named {
            Some(_) if is_source => named,
            _ => hinted(hints.src_addr, hints.src_addrlen)?,
        };
        let destination = match named {
            Some(_) if !is_source => named,
            _ => hinted(hints.dest_addr, hints.dest_addrlen)?,
        };
        let domain = hints.domain_attr.get().and_then(|attributes| attributes.name.text());
        Ok(Self { format, domain, source, destination })
    }

    pub(super) fn sites(&self, config: &Config) -> Result<Vec<Site>> {
        let socket = |address: Option<Address>| address.as_ref().and_then(socket_of);
        let (own, peer) = (socket(self.source), socket(self.destination));
        let is_chosen =
            config.ip.interface.is_some() || config.ip.bind.is_some() || self.domain.is_some();
        let ip = own.map(|own| own.ip()).or_else(|| peer.filter(|_| !is_chosen).and_then(route_to));
        let hinted_ip = ip.or(peer.map(|peer| peer.ip()));
        let is_ipv6 = hinted_ip.map_or(self.format == FI_SOCKADDR_IN6, |ip| ip.is_ipv6());
        let (format, has_ip) =
            self.choose_format(config.transport, hinted_ip.is_some(), is_ipv6)?;
        let exact = ip.filter(|ip| !ip.is_unspecified());
        let site = |nic: Nic| {
            // A service without a node listens on every interface.
            let ip = if is_chosen { exact } else { ip };
            // Cambric's own format can carry several addresses, so only its domain narrows them.
            let usual = nic.ip.map(|ip| {
                if format == Format::Native && own.is_none() && !nic.is_card() {
                    unspecified(ip)
                } else {
                    ip
                }
            });
            let ip = ip.or(usual).filter(|_| has_ip);
            let source = ip.map(|ip| SocketAddr::new(ip, own.map_or(0, |own| own.port())).into());
            Site { nic, format, source, destination: self.destination }
        };
        let nics = nic::list(config, self.domain.as_deref(), exact, is_ipv6)?;
        Ok(nics.into_iter().map(site).collect())
    }

    /// The format, and whether endpoints listen on an IP address.
    fn choose_format(
        &self,
        transport: Transport,
        names_ip: bool,
        is_ipv6: bool,
    ) -> Result<(Format, bool)> {
        let sockets = if is_ipv6 { Format::Ipv6 } else { Format::Ipv4 };
        let choices: &[_] = match transport {
            Transport::Shm if names_ip => return Err(no_data("shm has no IP address: use auto")),
            Transport::Shm => &[(Format::Native, false)],
            Transport::Efa if !names_ip => {
                &[(Format::Efa, false), (Format::Native, false), (sockets, true)]
            }
            Transport::Verbs if !names_ip => &[(Format::Native, false), (sockets, true)],
            _ => &[(Format::Native, true), (sockets, true)],
        };
        let fits = |(format, _): &(Format, bool)| {
            format.suits(self.format)
                && self.destination.is_none_or(|it| format.encode(&it).is_some())
        };
        choices.iter().copied().find(fits).ok_or(Errno::NO_DATA)
    }
}
