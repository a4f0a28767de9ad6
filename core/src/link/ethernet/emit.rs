//! The frames that an interface sends.

use cambric_hal::{Checksum, View, ViewMut};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::checksum::Sum;
use super::interface::{Interface, Ip, Mac, Socket};
use super::wire::{
    self, Arp, BROADCAST, Discovery, FRAME_HEADER, FrameHeader, IcmpHeader, Ipv4Header, Ipv6Header,
    TAG_LEN, Tag, UDP_HEADER, UdpHeader, ether_type, icmp, protocol,
};
use crate::features::IPV6;

const DONT_FRAGMENT: u16 = 0x4000;
const HOPS: u8 = 64;
/// Every frame has room for this much, so that the usual headers are copied without a length.
const SHORT: usize = 48;
const LONGEST: usize = if IPV6 { FRAME_HEADER + TAG_LEN + 40 + UDP_HEADER } else { SHORT };
/// A frame that has room for any request or answer about a neighbour.
pub(super) const NEIGHBOUR_FRAME: usize = LONGEST + size_of::<Discovery>();

impl Interface {
    /// Where the IP header starts in a frame.
    #[inline]
    pub(super) fn packet_start(&self) -> usize {
        FRAME_HEADER + self.vlan().map_or(0, |_| TAG_LEN)
    }

    #[inline]
    pub(super) fn ip_header_len(&self) -> usize {
        if self.is_ipv6() { size_of::<Ipv6Header>() } else { size_of::<Ipv4Header>() }
    }

    /// Where the header of UDP or ICMP starts.
    #[inline]
    pub(super) fn body_start(&self) -> usize {
        self.packet_start() + self.ip_header_len()
    }

    /// Writes the Ethernet header, and returns the room after it.
    fn start_frame<'a>(&self, frame: &'a mut [u8], to: Mac, kind: u16) -> ViewMut<'a> {
        let mut room = ViewMut::from(frame);
        let outer = self.vlan().map_or(kind, |_| ether_type::TAGGED);
        let header = FrameHeader { to, from: self.mac, kind: outer.into() };
        room.write::<FRAME_HEADER>(zerocopy::transmute!(header));
        if let Some(vlan) = self.vlan() {
            room.write::<TAG_LEN>(zerocopy::transmute!(Tag {
                vlan: vlan.into(),
                kind: kind.into()
            }));
        }
        room
    }
}

/// The headers of every packet to one place, but for their lengths and checksums.
#[derive(Clone, Copy)]
pub(super) struct Template {
    bytes: [u8; LONGEST],
    /// Of the IPv4 header, and of the pseudo-header.
    ip_sum: Sum,
    pseudo_sum: Sum,
}

impl Template {
    pub(super) const EMPTY: Self = Self { bytes: [0; _], ip_sum: Sum::ZERO, pseudo_sum: Sum::ZERO };

    /// The ports are used only by UDP.
    pub(super) fn new(own: &Interface, mac: Mac, to: Socket, protocol: u8) -> Self {
        let mut new = Self::EMPTY;
        let kind = if own.is_ipv6() { ether_type::IPV6 } else { ether_type::IPV4 };
        let mut room = own.start_frame(&mut new.bytes, mac, kind);
        let class = if protocol == protocol::UDP { own.traffic_class } else { 0 };
        let addresses = if own.is_ipv6() {
            let ip = Ipv6Header {
                version_and_class: (6 << 28 | u32::from(class) << 20).into(),
                len: 0.into(),
                protocol,
                hops: if protocol == protocol::UDP { HOPS } else { wire::UNROUTED },
                from: octets(own.socket.ip),
                to: octets(to.ip),
            };
            room.copy_from(ip.as_bytes().into());
            Sum::ZERO.add(&ip.as_bytes()[8..])
        } else {
            let ip = Ipv4Header {
                version_and_words: 0x45,
                class,
                fragment: DONT_FRAGMENT.into(),
                hops: HOPS,
                protocol,
                from: (own.socket.ip as u32).into(),
                to: (to.ip as u32).into(),
                ..Ipv4Header::new_zeroed()
            };
            room.copy_from(ip.as_bytes().into());
            new.ip_sum = Sum::ZERO.add(ip.as_bytes());
            Sum::ZERO.add(&ip.as_bytes()[12..])
        };
        let ports = [own.socket.port, to.port].map(u16::to_be_bytes);
        room.skip(own.ip_header_len()).copy_from(ports.as_flattened().into());
        new.pseudo_sum = addresses.add_word(protocol.into());
        new
    }

    #[inline]
    pub(super) fn mac(&self) -> &[u8] {
        &self.bytes[..size_of::<Mac>()]
    }

    /// Writes the headers before a body of `len` bytes, and returns the body, which starts with the
    /// ports. What follows it in the frame is cleared.
    #[inline]
    fn start<'a>(&self, own: &Interface, frame: &'a mut [u8], len: usize) -> &'a mut [u8] {
        frame[..SHORT].copy_from_slice(&self.bytes[..SHORT]);
        let packet = &mut frame[own.packet_start()..];
        let rest = if own.is_ipv6() {
            let start = own.packet_start();
            View::from(&self.bytes[start..]).copy_to(packet);
            let (ip, rest) = Ipv6Header::mut_from_prefix(packet).expect("it has room for headers");
            ip.len = (len as u16).into();
            rest
        } else {
            let (ip, rest) = Ipv4Header::mut_from_prefix(packet).expect("it has room for headers");
            ip.len = ((size_of::<Ipv4Header>() + len) as u16).into();
            ip.checksum = self.ip_sum.add_word(ip.len.get()).checksum();
            rest
        };
        let (body, padding) = rest.split_at_mut(len);
        if !padding.is_empty() {
            padding.fill(0);
        }
        body
    }

    /// Writes a frame around a datagram of `len` bytes.
    #[inline]
    pub(super) fn datagram(
        &self,
        own: &Interface,
        frame: &mut [u8],
        parts: &[View<'_>],
        len: usize,
        checksum: Checksum,
    ) {
        let body = self.start(own, frame, UDP_HEADER + len);
        let sum = self.pseudo_sum.add_word(body.len() as u16);
        let (udp, datagram) = UdpHeader::mut_from_prefix(body).expect("it has room for headers");
        udp.len = ((UDP_HEADER + len) as u16).into();
        gather(parts, datagram);
        udp.checksum = match checksum {
            Checksum::Partial => sum.fold().to_ne_bytes(),
            Checksum::Complete => match sum.add(udp.as_bytes()).add(datagram).checksum() {
                // Zero would mean that there is none.
                [0, 0] => [0xff; 2],
                checksum => checksum,
            },
        };
    }
}

/// Copies as much of `parts` as fits, and returns how much that was.
#[inline]
pub(super) fn gather(parts: &[View<'_>], target: &mut [u8]) -> usize {
    let (len, mut room) = (target.len(), ViewMut::from(target));
    for &part in parts {
        let copied = room.copy_from(part);
        room = room.skip(copied);
    }
    len - room.len()
}

fn octets(ip: Ip) -> [u8; 16] {
    core::net::Ipv6Addr::from_bits(ip as _).octets()
}

/// Writes a frame with an ICMP message of this kind, and returns its length.
fn icmp(
    own: &Interface,
    frame: &mut [u8],
    (ip, mac): (Ip, Mac),
    kind: [u8; 2],
    message: &[u8],
) -> usize {
    let protocol = if own.is_ipv6() { protocol::ICMPV6 } else { protocol::ICMP };
    let template = Template::new(own, mac, Socket { ip, port: 0 }, protocol);
    let body = template.start(own, frame, message.len());
    body.copy_from_slice(message);
    body[..4].copy_from_slice([kind, [0; 2]].as_flattened());
    let pseudo =
        if own.is_ipv6() { template.pseudo_sum.add_word(body.len() as u16) } else { Sum::ZERO };
    let checksum = pseudo.add(body).checksum();
    body[2..4].copy_from_slice(&checksum);
    own.body_start() + message.len()
}

/// Writes the answer to a ping, and returns its length.
pub(super) fn echo_reply(
    own: &Interface,
    frame: &mut [u8],
    to: (Ip, Mac),
    request: &[u8],
) -> usize {
    icmp(
        own,
        frame,
        to,
        if own.is_ipv6() { icmp::V6_ECHO_REPLY } else { icmp::ECHO_REPLY },
        request,
    )
}

/// Writes an answer to `ip` if its hardware address is given, and otherwise a request for that. A
/// request for our own address tells everyone of it. Returns the frame's length.
pub(super) fn neighbour(own: &Interface, frame: &mut [u8], ip: Ip, mac: Option<Mac>) -> usize {
    if !own.is_ipv6() {
        let arp = Arp {
            format: wire::ARP_FOR_IPV4,
            operation: if mac.is_some() { wire::ARP_REPLY } else { wire::ARP_REQUEST }.into(),
            mac: own.mac,
            ip: (own.socket.ip as u32).into(),
            to_mac: mac.unwrap_or_default(),
            to_ip: (ip as u32).into(),
        };
        let mut room = own.start_frame(frame, mac.unwrap_or(BROADCAST), ether_type::ARP);
        room.copy_from(arp.as_bytes().into());
        return wire::MIN_FRAME;
    }
    const ALL_NODES: u128 = 0xff02 << 112 | 1;
    const SOLICITED_NODE: u128 = 0xff02 << 112 | 0x1_ff00_0000;
    const SOLICITED: u32 = 1 << 30;
    const OVERRIDE: u32 = 1 << 29;
    let group = |ip: Ip| {
        let [.., a, b, c, d] = ip.to_be_bytes();
        (ip, [0x33, 0x33, a, b, c, d])
    };
    let is_request = mac.is_none() && ip != own.socket.ip;
    // A host that is checking whether an address is free has none to be answered at.
    let (to, flags) = match mac.filter(|_| ip != 0) {
        Some(mac) => ((ip, mac), SOLICITED | OVERRIDE),
        None if is_request => (group(SOLICITED_NODE as Ip | ip & 0xff_ffff), 0),
        None => (group(ALL_NODES as Ip), OVERRIDE),
    };
    let (kind, target, option) = match is_request {
        true => (icmp::SOLICITATION, ip, wire::SOURCE_MAC),
        false => (icmp::ADVERTISEMENT, own.socket.ip, wire::TARGET_MAC),
    };
    let header = IcmpHeader { kind, checksum: [0; 2], value: flags.into() };
    let message = Discovery { icmp: header, target: octets(target), option, mac: own.mac };
    icmp(own, frame, to, kind, message.as_bytes())
}
