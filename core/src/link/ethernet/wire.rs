//! The headers of Ethernet, ARP, both versions of IP and ICMP, and UDP.

use zerocopy::network_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::interface::Mac;

pub(super) const BROADCAST: Mac = [0xff; 6];
/// Shorter frames are padded to this.
pub(super) const MIN_FRAME: usize = 60;
pub(super) const FRAME_HEADER: usize = size_of::<FrameHeader>();
pub(super) const TAG_LEN: usize = size_of::<Tag>();
pub(super) const UDP_HEADER: usize = size_of::<UdpHeader>();

pub(super) mod ether_type {
    pub(crate) const IPV4: u16 = 0x0800;
    pub(crate) const ARP: u16 = 0x0806;
    pub(crate) const TAGGED: u16 = 0x8100;
    pub(crate) const IPV6: u16 = 0x86dd;
}

pub(super) mod protocol {
    pub(crate) const ICMP: u8 = 1;
    pub(crate) const UDP: u8 = 17;
    pub(crate) const ICMPV6: u8 = 58;
}

/// Types and codes.
pub(super) mod icmp {
    pub(crate) const ECHO_REPLY: [u8; 2] = [0, 0];
    pub(crate) const PORT_UNREACHABLE: [u8; 2] = [3, 3];
    pub(crate) const FRAGMENTATION_NEEDED: [u8; 2] = [3, 4];
    pub(crate) const ECHO: [u8; 2] = [8, 0];
    pub(crate) const V6_PORT_UNREACHABLE: [u8; 2] = [1, 4];
    pub(crate) const V6_TOO_BIG: [u8; 2] = [2, 0];
    pub(crate) const V6_ECHO: [u8; 2] = [128, 0];
    pub(crate) const V6_ECHO_REPLY: [u8; 2] = [129, 0];
    pub(crate) const SOLICITATION: [u8; 2] = [135, 0];
    pub(crate) const ADVERTISEMENT: [u8; 2] = [136, 0];
}

/// Hardware type, protocol and their two lengths.
pub(super) const ARP_FOR_IPV4: [u8; 6] = [0, 1, 8, 0, 6, 4];
pub(super) const ARP_REQUEST: u16 = 1;
pub(super) const ARP_REPLY: u16 = 2;
/// Neighbour discovery has this hop limit, which shows that no router has passed it on.
pub(super) const UNROUTED: u8 = 255;
/// The options that give the hardware address of a solicitor and of a target: type and length.
pub(super) const SOURCE_MAC: [u8; 2] = [1, 1];
pub(super) const TARGET_MAC: [u8; 2] = [2, 1];

macro_rules! headers {
    ($($name:ident { $($field:ident: $type:ty),* })*) => {$(
        #[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
        #[repr(C)]
        pub(super) struct $name { $(pub(super) $field: $type),* }
    )*};
}

headers! {
    FrameHeader { to: Mac, from: Mac, kind: U16 }
    Tag { vlan: U16, kind: U16 }
    Arp { format: [u8; 6], operation: U16, mac: Mac, ip: U32, to_mac: Mac, to_ip: U32 }
    Ipv4Header {
        version_and_words: u8, class: u8, len: U16, id: U16, fragment: U16, hops: u8, protocol: u8,
        checksum: [u8; 2], from: U32, to: U32
    }
    Ipv6Header {
        version_and_class: U32, len: U16, protocol: u8, hops: u8, from: [u8; 16], to: [u8; 16]
    }
    UdpHeader { from: U16, to: U16, len: U16, checksum: [u8; 2] }
    IcmpHeader { kind: [u8; 2], checksum: [u8; 2], value: U32 }
    Discovery { icmp: IcmpHeader, target: [u8; 16], option: [u8; 2], mac: Mac }
}
