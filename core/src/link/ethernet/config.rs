//! Where an Ethernet link is on its network, and what it has dropped.

use core::net::{Ipv4Addr, Ipv6Addr, SocketAddrV4, SocketAddrV6};

/// How an [`Ethernet`](super::Ethernet) link is set up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EthernetConfig {
    /// Its IPv4 address and UDP port. Links on one card share the address and differ in the port.
    pub address: SocketAddrV4,
    /// How many leading bits the addresses on its own network share.
    pub prefix_len: u8,
    /// The router to every other IPv4 network.
    pub gateway: Option<Ipv4Addr>,
    /// With this it speaks IPv6 in place of IPv4, at the port of `address`.
    pub ipv6: Option<Ipv6Config>,
    /// The 802.1Q tag of its frames: the VLAN's id, and a priority in the top three bits.
    pub vlan: Option<u16>,
    /// The IP traffic class: DSCP in the top six bits, and ECN in the others.
    pub traffic_class: u8,
    /// How many further source ports, from its own upwards, its data take turns in. A fabric that
    /// picks a path by the ports then spreads one connection over several.
    pub spread: u8,
    /// The largest IP packet, if the card's is not smaller: from 576, or 1,280 with IPv6.
    pub mtu: u16,
    /// How many hardware addresses it remembers. A new one displaces one that was learnt.
    pub neighbours: u32,
    /// How many of the largest datagrams it can have on their way to itself.
    pub loopback_depth: u16,
    /// Whether it announces its address, and answers pings and neighbours' requests for it. Of all
    /// that share an address, only one should.
    pub answers_arp: bool,
}

/// The addresses of a link that speaks IPv6.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ipv6Config {
    /// Its own.
    pub ip: Ipv6Addr,
    /// The router to every other network, which may be link-local.
    pub gateway: Option<Ipv6Addr>,
}

impl EthernetConfig {
    /// Settings for a host with 1,500-byte packets, no gateway and up to 1,024 neighbours.
    pub const fn new(address: SocketAddrV4, prefix_len: u8) -> Self {
        Self {
            address,
            prefix_len,
            gateway: None,
            ipv6: None,
            vlan: None,
            traffic_class: 0,
            spread: 0,
            mtu: 1500,
            neighbours: 1024,
            loopback_depth: 16,
            answers_arp: true,
        }
    }

    /// As [`new`](Self::new), for IPv6.
    pub const fn new_ipv6(address: SocketAddrV6, prefix_len: u8) -> Self {
        let ipv6 = Some(Ipv6Config { ip: *address.ip(), gateway: None });
        Self {
            ipv6,
            ..Self::new(SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, address.port()), prefix_len)
        }
    }

    /// Settings for a microcontroller with four peers.
    pub const fn small(address: SocketAddrV4, prefix_len: u8) -> Self {
        Self { neighbours: 5, loopback_depth: 1, ..Self::new(address, prefix_len) }
    }
}

/// Counts the frames that an [`Ethernet`](super::Ethernet) link has not delivered or not sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Drops {
    /// For its address, with a wrong checksum. A veth or tap sends those until `ethtool -K tx off`.
    pub bad_checksum: u64,
    /// For its address, and shorter than their headers say.
    pub truncated: u64,
    /// For someone else, or fragments. They went back to the application.
    pub not_ours: u64,
    /// Not sent: the next hop's hardware address was unknown, or there is no route.
    pub no_neighbour: u64,
    /// Not sent: longer than the MTU.
    pub too_long: u64,
    /// Not sent: too many answers to neighbours or pings were waiting.
    pub no_room: u64,
}
