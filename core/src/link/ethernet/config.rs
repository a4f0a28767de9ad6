//! Where an Ethernet link is on its network.

use core::net::{Ipv4Addr, SocketAddrV4};

use cambric_hal::Error;

/// How an [`Ethernet`](super::Ethernet) link is set up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EthernetConfig {
    /// Its IP address and UDP port. Links on one card share the address and differ in the port.
    pub address: SocketAddrV4,
    /// How many leading bits the addresses on its own network share.
    pub prefix_len: u8,
    /// The router to every other network.
    pub gateway: Option<Ipv4Addr>,
    /// The largest IP packet, if the card's is not smaller: from 576 to 65,535 bytes.
    pub mtu: u16,
    /// How many hardware addresses it remembers. A new one displaces one that was learnt.
    pub neighbours: u32,
    /// How many of the largest datagrams it can have on their way to itself.
    pub loopback_depth: u16,
    /// Whether it announces its address and answers ARP requests for it. Of all that share an
    /// address, only one should.
    pub answers_arp: bool,
}

impl EthernetConfig {
    /// The smallest packet that every IPv4 host takes.
    pub(super) const MIN_MTU: usize = 576;

    /// Settings for a host with 1,500-byte packets, no gateway and up to 1,024 neighbours.
    pub const fn new(address: SocketAddrV4, prefix_len: u8) -> Self {
        Self {
            address,
            prefix_len,
            gateway: None,
            mtu: 1500,
            neighbours: 1024,
            loopback_depth: 16,
            answers_arp: true,
        }
    }

    /// Settings for a microcontroller with four peers.
    pub const fn small(address: SocketAddrV4, prefix_len: u8) -> Self {
        Self { neighbours: 5, loopback_depth: 1, ..Self::new(address, prefix_len) }
    }

    #[inline]
    fn host_bits(&self) -> u32 {
        u32::MAX.unbounded_shr(self.prefix_len.into())
    }

    #[inline]
    pub(super) fn is_on_link(&self, ip: Ipv4Addr) -> bool {
        (ip.to_bits() ^ self.address.ip().to_bits()) & !self.host_bits() == 0
    }

    /// Whether `ip` can be one host on a wire.
    pub(super) fn is_host(&self, ip: Ipv4Addr) -> bool {
        let is_broadcast =
            self.prefix_len < 31 && ip.to_bits() == self.address.ip().to_bits() | self.host_bits();
        matches!(ip.octets()[0], 1..=126 | 128..=223) && !is_broadcast
    }

    /// The neighbour that takes frames for `ip`.
    #[inline]
    pub(super) fn next_hop(&self, ip: Ipv4Addr) -> Option<Ipv4Addr> {
        if self.is_on_link(ip) { Some(ip) } else { self.gateway }
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        let own = *self.address.ip();
        let is_router = |ip| self.is_on_link(ip) && self.is_host(ip) && ip != own;
        let complaint = if self.prefix_len > 32 {
            "the prefix length is above 32"
        } else if !self.is_host(own) {
            "the IP address is not that of one host"
        } else if self.address.port() == 0 {
            "the UDP port is 0"
        } else if !self.gateway.is_none_or(is_router) {
            "the gateway is not another host on this network"
        } else if usize::from(self.mtu) < Self::MIN_MTU {
            "the MTU is below 576"
        } else if self.neighbours == 0 || self.loopback_depth == 0 {
            "the link needs room for a neighbour and a datagram to itself"
        } else {
            return Ok(());
        };
        Err(Error::Invalid(complaint))
    }
}
