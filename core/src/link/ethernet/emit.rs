//! The frames that an interface sends.

use cambric_hal::ViewMut;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::checksum::{Folded, Sum};
use super::interface::{Interface, Ip, Layout, Mac, Socket, ipv4};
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
    ip_sum: Folded,
    pseudo_sum: Folded,
}

impl Template {
    pub(super) fn empty() -> Self {
        Self { bytes: [0; _], ip_sum: Folded::default(), pseudo_sum: Folded::default() }
    }

    /// The ports are used only by UDP.
    pub(super) fn new(own: &Interface, mac: Mac, to: Socket, protocol: u8) -> Self {
        let mut new = Self::empty();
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
                from: ipv4(own.socket.ip).into(),
                to: ipv4(to.ip).into(),
                ..Ipv4Header::new_zeroed()
            };
            room.copy_from(ip.as_bytes().into());
            new.ip_sum = Sum::ZERO.add(ip.as_bytes()).fold();
            Sum::ZERO.add(&ip.as_bytes()[12..])
        };
        let ports = [own.socket.port, to.port].map(u16::to_be_bytes);
        room.skip(own.layout().ip_header_len()).copy_from(ports.as_flattened().into());
        new.pseudo_sum = addresses.add_word(protocol.into()).fold();
        new
    }

    /// Writes the headers before a body of `len` bytes. Returns the first bytes of the body, which
    /// hold the ports, and the rest of the frame.
    #[inline]
    fn start<'a>(&self, layout: Layout, frame: &'a mut [u8], len: u16) -> Body<'a> {
        const ROOM: &str = "a frame has room for its headers";
        frame[..SHORT].copy_from_slice(&self.bytes[..SHORT]);
        let start = layout.packet_start();
        if layout.is_ipv6 {
            let rest = SHORT..layout.datagram_start();
            frame[rest.clone()].copy_from_slice(&self.bytes[rest]);
            let (ip, rest) = Ipv6Header::mut_from_prefix(&mut frame[start..]).expect(ROOM);
            ip.len = len.into();
            UdpHeader::mut_from_prefix(rest).expect(ROOM)
        } else {
            let (ip, rest) = Ipv4Header::mut_from_prefix(&mut frame[start..]).expect(ROOM);
            let total = len.wrapping_add(size_of::<Ipv4Header>() as u16);
            ip.len = total.into();
            ip.checksum = self.ip_sum.add_word(total).checksum();
            UdpHeader::mut_from_prefix(rest).expect(ROOM)
        }
    }

    /// Writes the headers before a datagram of `len` bytes, with a partial checksum.
    #[inline]
    pub(super) fn datagram<'a>(&self, layout: Layout, frame: &'a mut [u8], len: usize) -> Body<'a> {
        let len = (UDP_HEADER + len) as u16;
        let (udp, rest) = self.start(layout, frame, len);
        udp.len = len.into();
        udp.checksum = self.pseudo_sum.add_word(len).partial();
        (udp, rest)
    }
}

type Body<'a> = (&'a mut UdpHeader, &'a mut [u8]);

impl UdpHeader {
    /// Does what a card does to a partial checksum, given the sum of the datagram.
    #[inline]
    pub(super) fn finish(&mut self, datagram: Sum) {
        self.checksum = match datagram.add(self.as_bytes()).fold().checksum() {
            // Zero would mean that there is none.
            [0, 0] => [0xff; 2],
            checksum => checksum,
        };
    }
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
    template.start(own.layout(), frame, message.len() as u16);
    let (body, padding) = frame[own.layout().body_start()..].split_at_mut(message.len());
    padding.fill(0);
    body.copy_from_slice(message);
    let pseudo = template.pseudo_sum.add_word(body.len() as u16).partial();
    let start = if own.is_ipv6() { pseudo } else { [0; 2] };
    body[..4].copy_from_slice([kind, start].as_flattened());
    let checksum = Sum::ZERO.add(body).fold().checksum();
    body[2..4].copy_from_slice(&checksum);
    own.layout().body_start() + message.len()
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
            ip: ipv4(own.socket.ip).into(),
            to_mac: mac.unwrap_or_default(),
            to_ip: ipv4(ip).into(),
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
