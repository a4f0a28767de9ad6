//! What a received frame means to one interface.

use zerocopy::{FromBytes, IntoBytes};

use super::checksum::Sum;
use super::interface::{Interface, Ip, Layout, Mac, Socket};
use super::wire::{
    self, Arp, FRAME_HEADER, FrameHeader, IcmpHeader, Ipv4Header, Ipv6Header, Tag, UDP_HEADER,
    UdpHeader, ether_type, icmp, protocol,
};
use crate::features::PING;
use crate::hint::{likely, rarely};

/// The more-fragments bit and the offset.
const FRAGMENT: u16 = 0x3fff;
/// The first byte of an IPv4 header of five words.
const NO_OPTIONS: u8 = 0x45;
/// The ECN bits of a packet that has met congestion.
const MARKED: u8 = 3;

/// A datagram for the interface.
pub(super) struct Arrival<'a> {
    pub(super) from: Socket,
    /// The frame's header from its source's hardware address on.
    pub(super) source: &'a [u8; 8],
    pub(super) bytes: &'a [u8],
    pub(super) is_marked: bool,
}

/// Why a frame holds none.
#[derive(Clone, Copy)]
pub(super) enum Flaw {
    NotOurs,
    BadChecksum,
    Truncated,
}

/// What another frame may mean.
pub(super) enum Parsed<'a> {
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
    /// All of an IPv4 header, which has a checksum.
    summed: Option<&'a [u8]>,
}

impl<'a> Packet<'a> {
    /// `None` for a fragment too.
    #[inline]
    fn parse(bytes: &'a [u8], is_ipv6: bool) -> Option<Self> {
        if is_ipv6 {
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
                summed: None,
            });
        }
        let (ip, _) = Ipv4Header::ref_from_prefix(bytes).ok()?;
        let header_len = match ip.version_and_words {
            NO_OPTIONS => size_of::<Ipv4Header>(),
            longer @ 0x46..=0x4f => rarely(4 * usize::from(longer & 0xf)),
            _ => return None,
        };
        let (header, rest) = bytes.split_at_checked(header_len)?;
        (ip.fragment.get() & FRAGMENT == 0).then(|| Self {
            from: ip.from.get() as Ip,
            to: ip.to.get() as Ip,
            addresses: &ip.as_bytes()[12..],
            protocol: ip.protocol,
            hops: ip.hops,
            class: ip.class,
            rest,
            len: usize::from(ip.len.get()).wrapping_sub(header_len),
            summed: Some(header),
        })
    }

    #[inline]
    fn is_intact(&self) -> bool {
        self.summed.is_none_or(|header| Sum::ZERO.add(header).is_right())
    }

    /// The sum of `body` and of its pseudo-header.
    #[inline]
    fn sum(&self, body: &[u8]) -> Sum {
        let sum = Sum::ZERO.add(self.addresses).add_word(self.protocol.into());
        sum.add_word(body.len() as u16).add(body)
    }
}

/// The header of a frame on the interface's VLAN, the type of its contents, and those.
#[inline]
fn untag(frame: &[u8], vlan: Option<u16>) -> Option<(&FrameHeader, u16, &[u8])> {
    let (header, bytes) = FrameHeader::ref_from_prefix(frame).ok()?;
    let Some(vlan) = vlan else { return Some((header, header.kind.get(), bytes)) };
    let (tag, bytes) = Tag::ref_from_prefix(rarely(bytes)).ok()?;
    let is_ours = header.kind.get() == ether_type::TAGGED && (tag.vlan.get() ^ vlan) & 0xfff == 0;
    is_ours.then_some((header, tag.kind.get(), bytes))
}

#[inline]
fn ip_type(is_ipv6: bool) -> u16 {
    if is_ipv6 { ether_type::IPV6 } else { ether_type::IPV4 }
}

#[inline]
fn require(condition: bool, otherwise: Flaw) -> Result<(), Flaw> {
    if likely(condition) { Ok(()) } else { Err(otherwise) }
}

/// The datagram in a frame. A verified UDP checksum vouches for the addresses and the length too.
///
/// With `IS_PLAIN`, the interface is plain, and a packet with IP options is not taken.
#[cfg_attr(feature = "fast-paths", inline(always))]
pub(super) fn datagram<'a, const IS_PLAIN: bool>(
    frame: &'a [u8],
    own: &Interface,
    is_verified: bool,
) -> Result<Arrival<'a>, Flaw> {
    let (layout, vlan) = if IS_PLAIN { (Layout::PLAIN, None) } else { (own.layout(), own.vlan()) };
    require(frame.len() >= Layout::PLAIN.datagram_start(), Flaw::NotOurs)?;
    require(!IS_PLAIN || frame[FRAME_HEADER] == NO_OPTIONS, Flaw::NotOurs)?;
    let not_ours = || rarely(Flaw::NotOurs);
    let (header, kind, ip) = untag(frame, vlan).ok_or_else(not_ours)?;
    require(kind == ip_type(layout.is_ipv6) && header.to[..4] == own.mac[..4], Flaw::NotOurs)?;
    require(header.to[4..] == own.mac[4..], Flaw::NotOurs)?;
    let packet = Packet::parse(ip, layout.is_ipv6).ok_or_else(not_ours)?;
    let (udp, _) = UdpHeader::ref_from_prefix(packet.rest).map_err(|_| not_ours())?;
    require(packet.protocol == protocol::UDP, Flaw::NotOurs)?;
    require(layout.is_same(packet.to, own.socket.ip), Flaw::NotOurs)?;
    require(udp.to.get() == own.socket.port, Flaw::NotOurs)?;
    let body = packet.rest.get(..packet.len).and_then(|it| it.get(..udp.len.get().into()));
    let body = body.filter(|it| it.len() >= UDP_HEADER).ok_or_else(|| rarely(Flaw::Truncated))?;
    let bytes = &body[UDP_HEADER..];
    require(is_verified || has_right_sums(ip, body, layout.is_ipv6), Flaw::BadChecksum)?;
    let from = Socket { ip: packet.from, port: udp.from.get() };
    let source = header.as_bytes().last_chunk().ok_or_else(not_ours)?;
    Ok(Arrival { from, source, bytes, is_marked: packet.class & MARKED == MARKED })
}

/// Does what a card does to verify the IP packet in `bytes`, whose UDP `body` is whole.
#[cfg_attr(feature = "fast-paths", inline(never))]
fn has_right_sums(bytes: &[u8], body: &[u8], is_ipv6: bool) -> bool {
    let is_unsummed = !is_ipv6 && body[6..UDP_HEADER] == [0; 2];
    Packet::parse(bytes, is_ipv6)
        .is_some_and(|packet| packet.is_intact() && (is_unsummed || packet.sum(body).is_right()))
}

/// As [`datagram`], for any interface and packet.
#[cfg_attr(feature = "fast-paths", inline(never))]
pub(super) fn any_datagram<'a>(
    frame: &'a [u8],
    own: &Interface,
    is_verified: bool,
) -> Result<Arrival<'a>, Flaw> {
    datagram::<false>(frame, own, is_verified)
}

/// What a frame that holds no datagram for the interface means to it, if anything.
pub(super) fn other<'a>(frame: &'a [u8], own: &Interface) -> Option<Parsed<'a>> {
    match untag(frame, own.vlan())? {
        (_, ether_type::ARP, bytes) if !own.is_ipv6() => parse_arp(bytes, own),
        (header, kind, bytes) if kind == ip_type(own.is_ipv6()) => parse_icmp(header, bytes, own),
        _ => None,
    }
}

fn parse_arp(bytes: &[u8], own: &Interface) -> Option<Parsed<'static>> {
    let (arp, _) = Arp::ref_from_prefix(bytes).ok()?;
    (arp.format == wire::ARP_FOR_IPV4).then(|| Parsed::Neighbour {
        ip: arp.ip.get() as Ip,
        mac: arp.mac,
        is_to_us: arp.to_ip.get() as Ip == own.socket.ip,
        is_request: arp.operation.get() == wire::ARP_REQUEST,
    })
}

fn parse_icmp<'a>(frame: &FrameHeader, bytes: &'a [u8], own: &Interface) -> Option<Parsed<'a>> {
    let expected = if own.is_ipv6() { protocol::ICMPV6 } else { protocol::ICMP };
    let packet = Packet::parse(bytes, own.is_ipv6()).filter(|it| it.protocol == expected)?;
    let (mac, is_to_us) = (frame.from, frame.to == own.mac && packet.to == own.socket.ip);
    let message = packet.rest.get(..packet.len)?;
    let (header, rest) = IcmpHeader::ref_from_prefix(message).ok()?;
    let sum = if own.is_ipv6() { packet.sum(message) } else { Sum::ZERO.add(message) };
    (packet.is_intact() && sum.is_right()).then_some(())?;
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
    let packet = Packet::parse(quoted, own.is_ipv6())?;
    let (udp, _) = UdpHeader::ref_from_prefix(packet.rest).ok()?;
    let is_ours = packet.from == own.socket.ip
        && udp.from.get().wrapping_sub(own.socket.port) <= own.spread.into();
    (is_ours && packet.protocol == protocol::UDP)
        .then(|| Socket { ip: packet.to, port: udp.to.get() })
}
