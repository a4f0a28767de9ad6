//! What a received frame means to one interface.

use zerocopy::{FromBytes, IntoBytes};

use super::checksum::Sum;
use super::interface::{Interface, Ip, Mac, Socket};
use super::wire::{
    self, Arp, FrameHeader, IcmpHeader, Ipv4Header, Ipv6Header, Tag, UDP_HEADER, UdpHeader,
    ether_type, icmp, protocol,
};
use crate::features::PING;

/// The more-fragments bit and the offset.
const FRAGMENT: u16 = 0x3fff;
/// The ECN bits of a packet that has met congestion.
const MARKED: u8 = 3;

pub(super) enum Parsed<'a> {
    Datagram {
        from: Socket,
        mac: Mac,
        bytes: &'a [u8],
        is_marked: bool,
    },
    /// `ip` is at `mac`, says a packet that `is_to_us` and may be a request.
    Neighbour {
        ip: Ip,
        mac: Mac,
        is_to_us: bool,
        is_request: bool,
    },
    Ping {
        ip: Ip,
        mac: Mac,
        message: &'a [u8],
    },
    Unreachable(Socket),
    TooBig {
        to: Socket,
        mtu: usize,
    },
    BadChecksum,
    Truncated,
}

/// An IP header of either version.
struct Packet<'a> {
    from: Ip,
    to: Ip,
    /// The bytes of both addresses.
    addresses: &'a [u8],
    protocol: u8,
    hops: u8,
    class: u8,
    /// What follows the header, and how long it says that is.
    rest: &'a [u8],
    len: usize,
    is_intact: bool,
}

impl<'a> Packet<'a> {
    /// `None` for a fragment too.
    #[inline]
    fn parse(bytes: &'a [u8], own: &Interface) -> Option<Self> {
        if own.is_ipv6() {
            let (ip, rest) = Ipv6Header::ref_from_prefix(bytes).ok()?;
            return (ip.version_and_class.get() >> 28 == 6).then(|| Self {
                from: u128::from_be_bytes(ip.from) as Ip,
                to: u128::from_be_bytes(ip.to) as Ip,
                addresses: &ip.as_bytes()[8..],
                protocol: ip.protocol,
                hops: ip.hops,
                class: (ip.version_and_class.get() >> 20) as u8,
                rest,
                len: ip.len.get().into(),
                is_intact: true,
            });
        }
        let (ip, mut rest) = Ipv4Header::ref_from_prefix(bytes).ok()?;
        let mut sum = Sum::ZERO.add(ip.as_bytes());
        if ip.version_and_words != 0x45 {
            let words = ip.version_and_words.checked_sub(0x45).filter(|&words| words <= 10)?;
            sum = sum.add(rest.split_off(..4 * usize::from(words))?);
        }
        (ip.fragment.get() & FRAGMENT == 0).then(|| Self {
            from: ip.from.get() as Ip,
            to: ip.to.get() as Ip,
            addresses: &ip.as_bytes()[12..],
            protocol: ip.protocol,
            hops: ip.hops,
            class: ip.class,
            rest,
            len: usize::from(ip.len.get()).wrapping_sub(bytes.len() - rest.len()),
            is_intact: sum.is_right(),
        })
    }

    /// The sum of `body` and of its pseudo-header.
    fn sum(&self, body: &[u8]) -> Sum {
        let sum = Sum::ZERO.add(self.addresses).add_word(self.protocol.into());
        sum.add_word(body.len() as u16).add(body)
    }
}

/// `None` means that the frame is somebody else's.
#[inline]
pub(super) fn parse<'a>(frame: &'a [u8], own: &Interface, is_verified: bool) -> Option<Parsed<'a>> {
    let (header, mut bytes) = FrameHeader::ref_from_prefix(frame).ok()?;
    let mut kind = header.kind.get();
    if let Some(vlan) = own.vlan() {
        let (tag, rest) = Tag::ref_from_prefix(bytes).ok()?;
        (kind == ether_type::TAGGED && (tag.vlan.get() ^ vlan) & 0xfff == 0).then_some(())?;
        kind = tag.kind.get();
        bytes = rest;
    }
    if kind != if own.is_ipv6() { ether_type::IPV6 } else { ether_type::IPV4 } {
        return (kind == ether_type::ARP && !own.is_ipv6()).then(|| parse_arp(bytes, own))?;
    }
    let packet = Packet::parse(bytes, own)?;
    let is_to_us = header.to == own.mac && packet.to == own.socket.ip;
    if packet.protocol != protocol::UDP {
        return parse_icmp(bytes, header.from, is_to_us, own);
    }
    let (udp, _) = UdpHeader::ref_from_prefix(packet.rest).ok()?;
    (is_to_us && udp.to.get() == own.socket.port).then_some(())?;
    let body = packet.rest.get(..packet.len).and_then(|body| body.get(..udp.len.get().into()));
    let Some((body, bytes)) = body.and_then(|body| Some((body, body.get(UDP_HEADER..)?))) else {
        return Some(Parsed::Truncated);
    };
    let is_unsummed = || udp.checksum == [0; 2] && !own.is_ipv6();
    if !packet.is_intact || !(is_verified || is_unsummed() || packet.sum(body).is_right()) {
        return Some(Parsed::BadChecksum);
    }
    let from = Socket { ip: packet.from, port: udp.from.get() };
    let is_marked = packet.class & MARKED == MARKED;
    Some(Parsed::Datagram { from, mac: header.from, bytes, is_marked })
}

#[cold]
fn parse_arp(bytes: &[u8], own: &Interface) -> Option<Parsed<'static>> {
    let (arp, _) = Arp::ref_from_prefix(bytes).ok()?;
    (arp.format == wire::ARP_FOR_IPV4).then(|| Parsed::Neighbour {
        ip: arp.ip.get() as Ip,
        mac: arp.mac,
        is_to_us: arp.to_ip.get() as Ip == own.socket.ip,
        is_request: arp.operation.get() == wire::ARP_REQUEST,
    })
}

#[cold]
fn parse_icmp<'a>(
    bytes: &'a [u8],
    mac: Mac,
    is_to_us: bool,
    own: &Interface,
) -> Option<Parsed<'a>> {
    let packet = Packet::parse(bytes, own)?;
    let message = packet.rest.get(..packet.len)?;
    let (header, rest) = IcmpHeader::ref_from_prefix(message).ok()?;
    let (expected, sum) = match own.is_ipv6() {
        true => (protocol::ICMPV6, packet.sum(message)),
        false => (protocol::ICMP, Sum::ZERO.add(message)),
    };
    (packet.protocol == expected && packet.is_intact && sum.is_right()).then_some(())?;
    match (own.is_ipv6(), header.kind) {
        (true, icmp::SOLICITATION | icmp::ADVERTISEMENT) if packet.hops == wire::UNROUTED => {
            let (target, options) = rest.split_first_chunk()?;
            let target = u128::from_be_bytes(*target) as Ip;
            let is_request = header.kind == icmp::SOLICITATION;
            let option = if is_request { wire::SOURCE_MAC } else { wire::TARGET_MAC };
            let given = options.strip_prefix(&option).and_then(<[u8]>::first_chunk);
            Some(Parsed::Neighbour {
                ip: if is_request { packet.from } else { target },
                mac: given.copied().unwrap_or(mac),
                is_to_us: if is_request { target == own.socket.ip } else { is_to_us },
                is_request,
            })
        }
        _ if !is_to_us => None,
        (false, icmp::ECHO) | (true, icmp::V6_ECHO) if PING && own.answers => {
            Some(Parsed::Ping { ip: packet.from, mac, message })
        }
        (false, icmp::PORT_UNREACHABLE) | (true, icmp::V6_PORT_UNREACHABLE) => {
            quoted_peer(rest, own).map(Parsed::Unreachable)
        }
        (false, icmp::FRAGMENTATION_NEEDED) | (true, icmp::V6_TOO_BIG) => {
            let mtu = header.value.get() as usize & 0xffff;
            quoted_peer(rest, own).map(|to| Parsed::TooBig { to, mtu })
        }
        _ => None,
    }
}

/// An error quotes the packet that caused it, which says whose it is.
fn quoted_peer(quoted: &[u8], own: &Interface) -> Option<Socket> {
    let packet = Packet::parse(quoted, own)?;
    let (udp, _) = UdpHeader::ref_from_prefix(packet.rest).ok()?;
    let is_ours = Socket { ip: packet.from, port: udp.from.get() } == own.socket;
    (is_ours && packet.protocol == protocol::UDP)
        .then(|| Socket { ip: packet.to, port: udp.to.get() })
}
