//! The settings of a freestanding domain.

use core::ffi::c_char;
use core::mem::offset_of;
use core::net::{Ipv4Addr, SocketAddrV4};

use cambric_core::link::ReliableConfig;
use cambric_core::{BareConfig, Error};
use cambric_hal::Card;

use crate::limits::{self, cambric_limits};
use crate::pointers::{Growable, text};

/// In a configuration: the card finishes UDP checksums, so frames may be `CAMBRIC_FRAME_PARTIAL`.
pub const CAMBRIC_OFFLOAD_CHECKSUMS: u32 = 1;
/// In a configuration: something else answers ARP requests for this IP address.
pub const CAMBRIC_NO_ARP_ANSWERS: u32 = 2;
/// In a configuration: peers need neither the domain's full address nor a job's secret.
pub const CAMBRIC_ADMIT_ANYONE: u32 = 4;

/// The limits that a freestanding domain starts from.
#[derive(Clone, Copy, Debug)]
#[repr(u32)]
pub enum cambric_profile {
    /// For a microcontroller: 4 peers, and 4 operations each way.
    CAMBRIC_PROFILE_SMALL,
    /// For one core of a server: 256 peers, and 1,024 operations each way.
    CAMBRIC_PROFILE_LARGE,
}

/// The settings of a freestanding domain.
#[derive(Debug)]
#[repr(C)]
pub struct cambric_frames_config {
    /// The size of this structure.
    pub size: u32,
    /// A `cambric_profile`.
    pub profile: u32,
    /// Any of `CAMBRIC_OFFLOAD_CHECKSUMS`, `CAMBRIC_NO_ARP_ANSWERS` and `CAMBRIC_ADMIT_ANYONE`.
    pub flags: u32,
    /// How many frames can arrive between two polls without one being dropped.
    pub receive_depth: u32,
    /// Bytes that differ on every boot, and that others cannot guess.
    pub seed: [u8; 16],
    /// The card's hardware address.
    pub mac: [u8; 6],
    /// The UDP port. Domains that share a card and an IP address differ in this.
    pub port: u16,
    /// The IPv4 address.
    pub ip: [u8; 4],
    /// Optional: the router to other networks.
    pub gateway: [u8; 4],
    /// How many leading bits the addresses on this network share.
    pub prefix_len: u16,
    /// Optional: the largest IP packet, if it is not 1,500 bytes.
    pub mtu: u16,
    /// Optional: how many peers there can be at once.
    pub peers: u32,
    /// Optional: how many sends, writes, reads and atomics.
    pub sends: u32,
    /// Optional: how many receives.
    pub receives: u32,
    /// Optional: the job's secret, as Linux peers have it in `CAMBRIC_KEY`.
    pub secret: *const c_char,
    /// Optional: any other limits. They override the profile and the three above.
    pub limits: *const cambric_limits,
    /// Optional: the IP traffic class, with DSCP in its top six bits and ECN in the others.
    pub traffic_class: u16,
    /// Optional: the 802.1Q tag, with the VLAN's id and a priority in the top three bits.
    pub vlan: u16,
    /// Optional: how many further source ports, from `port` upwards, data is spread over.
    pub spread: u32,
}

// SAFETY: it is `repr(C)`, starts with its size, and holds only numbers and raw pointers.
unsafe impl Growable for cambric_frames_config {
    const FIRST_SIZE: usize = offset_of!(Self, limits);
}

impl cambric_frames_config {
    /// # Safety
    /// `secret` and `limits` are null or valid.
    pub(super) unsafe fn convert(&self) -> Result<(BareConfig, Card), Error> {
        if self.flags & !(CAMBRIC_OFFLOAD_CHECKSUMS | CAMBRIC_NO_ARP_ANSWERS | CAMBRIC_ADMIT_ANYONE)
            != 0
        {
            return Err(Error::Unsupported("one of the configuration's flags"));
        }
        let address = SocketAddrV4::new(self.ip.into(), self.port);
        let prefix_len = self.prefix_len.try_into().unwrap_or(u8::MAX);
        let mut config = match self.profile {
            0 => BareConfig::small(address, prefix_len),
            1 => BareConfig::large(address, prefix_len),
            _ => return Err(Error::Invalid("the profile is neither small nor large")),
        };
        let BareConfig { limits, link, ethernet, .. } = &mut config;
        let or = |given, default| if given == 0 { default } else { given };
        limits.peers = or(self.peers, limits.peers);
        limits.sends = or(self.sends, limits.sends);
        limits.receives = or(self.receives, limits.receives);
        // SAFETY: as the caller promises.
        *limits = unsafe { limits::change(*limits, self.limits) }?;
        limits.addresses = limits.addresses.max(limits.peers);
        ethernet.neighbours = ethernet.neighbours.max(limits.peers.saturating_add(1));
        ethernet.mtu = or(self.mtu.into(), ethernet.mtu.into()) as u16;
        ethernet.gateway = Some(Ipv4Addr::from(self.gateway)).filter(|ip| !ip.is_unspecified());
        let byte = |value: u32| {
            u8::try_from(value).or(Err(Error::Invalid("traffic_class or spread is above 255")))
        };
        ethernet.traffic_class = byte(self.traffic_class.into())?;
        ethernet.spread = byte(self.spread)?;
        ethernet.vlan = Some(self.vlan).filter(|&tag| tag != 0);
        ethernet.answers_arp = self.flags & CAMBRIC_NO_ARP_ANSWERS == 0;
        link.admit_anyone = self.flags & CAMBRIC_ADMIT_ANYONE != 0;
        if !self.secret.is_null() {
            // SAFETY: as the caller promises.
            link.key = ReliableConfig::key_for(unsafe { text(self.secret) }?.as_bytes());
        }
        let mut card = Card::new(self.mac, self.receive_depth as usize);
        card.mtu = ethernet.mtu.into();
        card.finishes_checksums = self.flags & CAMBRIC_OFFLOAD_CHECKSUMS != 0;
        Ok((config, card))
    }
}
