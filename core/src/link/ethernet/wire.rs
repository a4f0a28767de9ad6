//! Ethernet, ARP, IPv4, UDP and the ICMP errors that concern a UDP sender.

use core::net::{Ipv4Addr, SocketAddrV4};

use cambric_hal::Checksum;
use zerocopy::network_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub(super) type Mac = [u8; 6];

pub(super) const BROADCAST: Mac = [0xff; 6];
/// Shorter frames are padded to this.
pub(super) const MIN_FRAME: usize = 60;
pub(super) const FRAME_HEADER: usize = size_of::<FrameHeader>();
/// What IPv4 and UDP add to a datagram.
pub(super) const PACKET_HEADERS: usize = size_of::<IpHeader>() + size_of::<UdpHeader>();
pub(super) const HEADERS: usize = FRAME_HEADER + PACKET_HEADERS;

const IPV4: u16 = 0x0800;
const ARP: u16 = 0x0806;
const ICMP: u8 = 1;
const UDP: u8 = 17;
const DONT_FRAGMENT: u16 = 0x4000;
/// The more-fragments bit and the offset.
const FRAGMENT: u16 = 0x3fff;
/// Hardware type, protocol and their two lengths.
const ARP_FOR_IPV4: [u8; 6] = [0, 1, 8, 0, 6, 4];
const ARP_REQUEST: u16 = 1;
const ARP_REPLY: u16 = 2;
/// ICMP's type and code.
const PORT_UNREACHABLE: [u8; 2] = [3, 3];
const FRAGMENTATION_NEEDED: [u8; 2] = [3, 4];

macro_rules! headers {
    ($($name:ident { $($field:ident: $type:ty),* })*) => {$(
        #[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
        #[repr(C)]
        struct $name { $($field: $type),* }
    )*};
}

headers! {
    FrameHeader { to: Mac, from: Mac, kind: U16 }
    ArpBody { format: [u8; 6], operation: U16, mac: Mac, ip: [u8; 4], to_mac: Mac, to_ip: [u8; 4] }
    IpHeader {
        version_and_words: u8, class: u8, len: U16, id: U16, fragment: U16, hops: u8, protocol: u8,
        checksum: [u8; 2], from: [u8; 4], to: [u8; 4]
    }
    UdpHeader { from: U16, to: U16, len: U16, checksum: [u8; 2] }
    IcmpHeader { kind: [u8; 2], checksum: [u8; 2], unused: U16, mtu: U16 }
}

/// One end of a datagram.
#[derive(Clone, Copy)]
pub(super) struct Station {
    pub(super) mac: Mac,
    pub(super) address: SocketAddrV4,
}

/// What a frame means to one station.
pub(super) enum Parsed<'a> {
    Datagram(Station, &'a [u8]),
    /// `ip` is at `mac`, says a packet that `is_to_us` and may be a request.
    Arp {
        ip: Ipv4Addr,
        mac: Mac,
        is_to_us: bool,
        is_request: bool,
    },
    Unreachable(SocketAddrV4),
    TooBig(SocketAddrV4, usize),
    /// It is for the station's port, and its length or checksum is wrong.
    Damaged,
}

/// Reads a frame. `None` means that it is somebody else's.
#[inline]
pub(super) fn parse<'a>(frame: &'a [u8], own: &Station, is_verified: bool) -> Option<Parsed<'a>> {
    let (header, packet) = FrameHeader::ref_from_prefix(frame).ok()?;
    match header.kind.get() {
        ARP => return parse_arp(packet, own),
        IPV4 if header.to == own.mac => {}
        _ => return None,
    }
    let (ip, header_len) = parse_ip(packet)?;
    let is_whole = ip.fragment.get() & FRAGMENT == 0;
    if ip.to != own.address.ip().octets() || !is_whole || sum(packet.get(..header_len)?) != !0 {
        return None;
    }
    let body = packet.get(header_len..ip.len.get().into())?;
    match ip.protocol {
        UDP => {}
        ICMP => return parse_icmp(body, own),
        _ => return None,
    }
    let (udp, _) = UdpHeader::ref_from_prefix(body).ok()?;
    if udp.to.get() != own.address.port() {
        return None;
    }
    let Some(datagram) = body.get(size_of::<UdpHeader>()..udp.len.get().into()) else {
        return Some(Parsed::Damaged);
    };
    let is_intact = is_verified
        || udp.checksum == [0; 2]
        || add(add(pseudo_header(ip, udp), sum(udp.as_bytes())), sum(datagram)) == !0;
    let address = SocketAddrV4::new(ip.from.into(), udp.from.get());
    let from = Station { mac: header.from, address };
    Some(if is_intact { Parsed::Datagram(from, datagram) } else { Parsed::Damaged })
}

#[inline]
fn parse_ip(packet: &[u8]) -> Option<(&IpHeader, usize)> {
    let (ip, _) = IpHeader::ref_from_prefix(packet).ok()?;
    let len = usize::from(ip.version_and_words & 0xf) * 4;
    (ip.version_and_words >> 4 == 4 && len >= size_of::<IpHeader>()).then_some((ip, len))
}

#[cold]
fn parse_arp(packet: &[u8], own: &Station) -> Option<Parsed<'static>> {
    let (arp, _) = ArpBody::ref_from_prefix(packet).ok()?;
    (arp.format == ARP_FOR_IPV4).then(|| Parsed::Arp {
        ip: arp.ip.into(),
        mac: arp.mac,
        is_to_us: arp.to_ip == own.address.ip().octets(),
        is_request: arp.operation.get() == ARP_REQUEST,
    })
}

/// An error quotes the packet that caused it, which says whose it is.
#[cold]
fn parse_icmp(message: &[u8], own: &Station) -> Option<Parsed<'static>> {
    let (icmp, quoted) = IcmpHeader::ref_from_prefix(message).ok()?;
    let (ip, header_len) = parse_ip(quoted)?;
    let (udp, _) = UdpHeader::ref_from_prefix(quoted.get(header_len..)?).ok()?;
    let from = SocketAddrV4::new(ip.from.into(), udp.from.get());
    if sum(message) != !0 || ip.protocol != UDP || from != own.address {
        return None;
    }
    let to = SocketAddrV4::new(ip.to.into(), udp.to.get());
    match icmp.kind {
        PORT_UNREACHABLE => Some(Parsed::Unreachable(to)),
        FRAGMENTATION_NEEDED => Some(Parsed::TooBig(to, icmp.mtu.get().into())),
        _ => None,
    }
}

/// Writes the headers before a datagram of `len` bytes that is in place, and pads the frame.
#[inline]
pub(super) fn seal(frame: &mut [u8], len: usize, from: &Station, to: &Station, how: Checksum) {
    let (headers, rest) = frame.split_at_mut(HEADERS);
    let (datagram, padding) = rest.split_at_mut(len);
    padding.fill(0);
    let mut ip = IpHeader {
        version_and_words: 0x45,
        class: 0,
        len: ((PACKET_HEADERS + len) as u16).into(),
        id: 0.into(),
        fragment: DONT_FRAGMENT.into(),
        hops: 64,
        protocol: UDP,
        checksum: [0; 2],
        from: from.address.ip().octets(),
        to: to.address.ip().octets(),
    };
    ip.checksum = (!sum(ip.as_bytes())).to_ne_bytes();
    let mut udp = UdpHeader {
        from: from.address.port().into(),
        to: to.address.port().into(),
        len: ((size_of::<UdpHeader>() + len) as u16).into(),
        checksum: [0; 2],
    };
    let partial = pseudo_header(&ip, &udp);
    let checksum = match how {
        Checksum::Partial => partial,
        // Zero would mean that there is none.
        Checksum::Complete => match !add(add(partial, sum(udp.as_bytes())), sum(datagram)) {
            0 => !0,
            checksum => checksum,
        },
    };
    udp.checksum = checksum.to_ne_bytes();
    let header = FrameHeader { to: to.mac, from: from.mac, kind: IPV4.into() };
    concatenate(headers, &[header.as_bytes(), ip.as_bytes(), udp.as_bytes()]);
}

/// Writes a reply to `ip` if its hardware address is given, and otherwise a request for that.
pub(super) fn emit_arp(frame: &mut [u8], own: &Station, ip: Ipv4Addr, mac: Option<Mac>) {
    let header = FrameHeader { to: mac.unwrap_or(BROADCAST), from: own.mac, kind: ARP.into() };
    let body = ArpBody {
        format: ARP_FOR_IPV4,
        operation: if mac.is_some() { ARP_REPLY } else { ARP_REQUEST }.into(),
        mac: own.mac,
        ip: own.address.ip().octets(),
        to_mac: mac.unwrap_or_default(),
        to_ip: ip.octets(),
    };
    frame.fill(0);
    concatenate(frame, &[header.as_bytes(), body.as_bytes()]);
}

#[inline(always)]
fn concatenate(mut target: &mut [u8], parts: &[&[u8]]) {
    for part in parts {
        let place;
        (place, target) = target.split_at_mut(part.len());
        place.copy_from_slice(part);
    }
}

#[inline]
fn pseudo_header(ip: &IpHeader, udp: &UdpHeader) -> u16 {
    let [high, low] = udp.len.to_bytes();
    sum([ip.from, ip.to, [0, UDP, high, low]].as_flattened())
}

/// The ones' complement sum of 16-bit words. It comes out right in either byte order, so it is
/// taken in the CPU's own, 32 bits at a time.
#[inline]
fn sum(bytes: &[u8]) -> u16 {
    let (words, tail) = bytes.as_chunks::<4>();
    let last = core::array::from_fn(|at| tail.get(at).copied().unwrap_or(0));
    let widen = |word: &[u8; 4]| u64::from(u32::from_ne_bytes(*word));
    let total = words.iter().map(widen).sum::<u64>() + widen(&last);
    let (low, carry) = (total as u32).overflowing_add((total >> 32) as u32);
    let folded = low + u32::from(carry);
    add(folded as u16, (folded >> 16) as u16)
}

#[inline]
fn add(left: u16, right: u16) -> u16 {
    let (total, carry) = left.overflowing_add(right);
    total + u16::from(carry)
}
