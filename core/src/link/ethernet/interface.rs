//! The link's own place on its network, in one form for both versions of IP.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddrV4, SocketAddrV6};

use cambric_hal::{Error, Path};

use super::EthernetConfig;
use super::wire::{FRAME_HEADER, Ipv4Header, Ipv6Header, TAG_LEN, UDP_HEADER};
use crate::features::{FAST_PATHS, HOSTED, IPV6, VLAN};

/// The bits of an address of the link's own version of IP.
#[cfg(feature = "ipv6")]
pub(super) type Ip = u128;
#[cfg(not(feature = "ipv6"))]
pub(super) type Ip = u32;

#[inline]
#[allow(clippy::unnecessary_cast, reason = "it is needed with IPv6")]
pub(super) fn ipv4(ip: Ip) -> u32 {
    ip as u32
}

pub(super) type Mac = [u8; 6];

/// One end of a datagram.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Socket {
    pub(super) ip: Ip,
    pub(super) port: u16,
}

impl Socket {
    #[inline]
    pub(super) fn path(self, is_ipv6: bool) -> Path {
        Path::Ip(match is_ipv6 {
            true => SocketAddrV6::new(Ipv6Addr::from_bits(self.ip as _), self.port, 0, 0).into(),
            false => SocketAddrV4::new(Ipv4Addr::from_bits(self.ip as _), self.port).into(),
        })
    }
}

/// How the headers of a frame are laid out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Layout {
    pub(super) is_ipv6: bool,
    pub(super) is_tagged: bool,
}

impl Layout {
    /// Untagged IPv4. Code that is given this constant has every field at a fixed place.
    pub(super) const PLAIN: Self = Self { is_ipv6: false, is_tagged: false };

    /// Where the IP header starts in a frame.
    #[inline]
    pub(super) const fn packet_start(self) -> usize {
        FRAME_HEADER + TAG_LEN * self.is_tagged as usize
    }

    #[inline]
    pub(super) const fn ip_header_len(self) -> usize {
        if self.is_ipv6 { size_of::<Ipv6Header>() } else { size_of::<Ipv4Header>() }
    }

    /// Where the header of UDP or ICMP starts.
    #[inline]
    pub(super) const fn body_start(self) -> usize {
        self.packet_start() + self.ip_header_len()
    }

    #[inline]
    pub(super) const fn datagram_start(self) -> usize {
        self.body_start() + UDP_HEADER
    }

    #[inline]
    pub(super) fn is_same(self, one: Ip, other: Ip) -> bool {
        if self.is_ipv6 { one == other } else { ipv4(one) == ipv4(other) }
    }

    /// `None` if it is of the other version.
    #[inline]
    pub(super) fn ip_of(self, ip: IpAddr) -> Option<Ip> {
        match ip {
            IpAddr::V4(ip) if !self.is_ipv6 => Some(ip.to_bits() as Ip),
            IpAddr::V6(ip) if self.is_ipv6 => Some(ip.to_bits() as Ip),
            _ => None,
        }
    }

    #[inline]
    pub(super) fn socket_of(self, path: &Path) -> Option<Socket> {
        let Path::Ip(address) = path else { return None };
        Some(Socket { ip: self.ip_of(address.ip())?, port: address.port() })
    }
}

pub(super) struct Interface {
    pub(super) mac: Mac,
    pub(super) socket: Socket,
    pub(super) traffic_class: u8,
    /// How many further ports it sends from.
    pub(super) spread: u8,
    /// Whether it speaks for its address.
    pub(super) answers: bool,
    layout: Layout,
    /// The tag, if the layout has one.
    vlan: u16,
    host_mask: Ip,
    gateway: Option<Ip>,
}

#[inline]
pub(super) fn is_unicast(mac: Mac) -> bool {
    mac[0] & 1 == 0 && mac != [0; 6]
}

impl Interface {
    pub(super) fn new(config: &EthernetConfig, mac: Mac) -> Result<Self, Error> {
        let (ip, gateway, bits) = match config.ipv6.filter(|_| IPV6) {
            Some(it) => (it.ip.to_bits() as Ip, it.gateway.map(|ip| ip.to_bits() as Ip), 128_u32),
            None => (
                config.address.ip().to_bits() as Ip,
                config.gateway.map(|ip| ip.to_bits() as Ip),
                32,
            ),
        };
        let host_bits = bits.saturating_sub(config.prefix_len.into());
        let own = Self {
            mac,
            socket: Socket { ip, port: config.address.port() },
            traffic_class: config.traffic_class,
            spread: if FAST_PATHS { config.spread } else { 0 },
            answers: config.answers_arp,
            layout: Layout { is_ipv6: config.ipv6.is_some(), is_tagged: config.vlan.is_some() },
            vlan: config.vlan.unwrap_or(0),
            host_mask: !Ip::MAX.unbounded_shl(host_bits),
            gateway,
        };
        let complaint = if !IPV6 && config.ipv6.is_some() {
            return Err(Error::Unsupported("this, without the `ipv6` feature"));
        } else if !VLAN && config.vlan.is_some() {
            return Err(Error::Unsupported("this, without the `vlan` feature"));
        } else if u32::from(config.prefix_len) > bits {
            "the prefix is longer than the address"
        } else if !own.is_host(ip) {
            "the IP address is not that of one host"
        } else if own.socket.port == 0 {
            "the UDP port is 0"
        } else if own.socket.port.checked_add(own.spread.into()).is_none() {
            "the ports to spread over go past 65,535"
        } else if !gateway.is_none_or(|ip| own.is_neighbour(ip)) {
            "the gateway is not another host on this network"
        } else if own.vlan().is_some_and(|tag| matches!(tag & 0xfff, 0 | 0xfff)) {
            "the VLAN's id is not from 1 to 4,094"
        } else if !is_unicast(mac) {
            "the card's hardware address is zero or a group's"
        } else {
            return Ok(own);
        };
        Err(Error::Invalid(complaint))
    }

    #[inline]
    pub(super) fn is_ipv6(&self) -> bool {
        IPV6 && self.layout.is_ipv6
    }

    #[inline]
    pub(super) fn vlan(&self) -> Option<u16> {
        (VLAN && self.layout.is_tagged).then_some(self.vlan)
    }

    #[inline]
    pub(super) fn layout(&self) -> Layout {
        Layout { is_ipv6: self.is_ipv6(), is_tagged: self.vlan().is_some() }
    }

    #[inline]
    pub(super) fn path_of(&self, socket: Socket) -> Path {
        socket.path(self.is_ipv6())
    }

    fn is_on_link(&self, ip: Ip) -> bool {
        (ip ^ self.socket.ip) & !self.host_mask == 0
            // A host that is a network by itself, as in some clouds, has its gateway outside.
            || HOSTED && self.host_mask == 0 && self.gateway == Some(ip)
            || self.is_ipv6() && Ipv6Addr::from_bits(ip as _).is_unicast_link_local()
    }

    /// Whether `ip` can be one host on a wire.
    pub(super) fn is_host(&self, ip: Ip) -> bool {
        if self.is_ipv6() {
            return ip > 1 && !Ipv6Addr::from_bits(ip as _).is_multicast();
        }
        let is_broadcast = self.host_mask > 1 && ip == self.socket.ip | self.host_mask;
        matches!(ip >> 24, 1..=126 | 128..=223) && !is_broadcast
    }

    pub(super) fn is_neighbour(&self, ip: Ip) -> bool {
        self.is_on_link(ip) && self.is_host(ip) && ip != self.socket.ip
    }

    /// The neighbour that takes frames for `ip`.
    pub(super) fn next_hop(&self, ip: Ip) -> Option<Ip> {
        if self.is_on_link(ip) { Some(ip) } else { self.gateway }
    }
}
