//! The host's network interfaces. Reading them sends nothing.

use std::ffi::CStr;
use std::fs;
use std::net::IpAddr;

use rustix::net::AddressFamily;

use super::netlink::{self, Row};

/// One IP address of an interface that is up.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Interface {
    /// Its name, such as `eth0`.
    pub name: String,
    /// The address.
    pub ip: IpAddr,
    /// The most bytes in an IP packet.
    pub mtu: usize,
    /// Whether its link is up.
    pub has_carrier: bool,
    /// Whether the default IPv4 route leaves by it.
    pub has_default_route: bool,
}

impl Interface {
    /// Its PCI address, such as `0000:3b:00.0`. A virtual interface has none.
    pub fn pci_address(&self) -> Option<String> {
        let device = fs::canonicalize(format!("/sys/class/net/{}/device", self.name)).ok()?;
        let mut names = device.iter().rev().filter_map(|name| name.to_str());
        names.find(|name| name.split([':', '.']).count() == 4).map(str::to_owned)
    }

    /// Less for one that is likely to reach more peers.
    pub(super) fn rank(&self) -> impl Ord + use<> {
        (!self.has_carrier, self.ip.is_loopback(), !self.has_default_route, self.ip.is_ipv6())
    }
}

/// The addresses that an endpoint can use, best first. It is empty where the kernel will not tell,
/// as in some sandboxes.
pub fn interfaces() -> Vec<Interface> {
    let mut all = unsorted();
    all.sort_by_key(Interface::rank);
    all
}

pub(crate) fn unsorted() -> Vec<Interface> {
    let (mut exits, mut links, mut all) = (Vec::new(), Vec::new(), Vec::new());
    let (ipv4, any) = (AddressFamily::INET, AddressFamily::UNSPEC);
    let _ = netlink::dump(libc::RTM_GETROUTE, ipv4, |row| exits.extend(default_exit(&row)));
    let _ = netlink::dump(libc::RTM_GETLINK, any, |row| links.extend(Link::parse(&row, &exits)));
    let _ = netlink::dump(libc::RTM_GETADDR, any, |row| all.extend(describe(&row, &links)));
    all
}

/// The index of the link that a default route leaves by: the first, if it has several.
fn default_exit(route: &Row<'_, 12>) -> Option<[u8; 4]> {
    let [_, 0, _, _, libc::RT_TABLE_MAIN, ..] = *route.fixed else { return None };
    let first_hop = || route.attribute(libc::RTA_MULTIPATH)?.get(4..);
    route.attribute(libc::RTA_OIF).or_else(first_hop)?.first_chunk().copied()
}

/// An interface that is up, apart from its addresses.
struct Link {
    index: [u8; 4],
    name: String,
    mtu: usize,
    has_carrier: bool,
    has_default_route: bool,
}

impl Link {
    fn parse(row: &Row<'_, 16>, default_exits: &[[u8; 4]]) -> Option<Self> {
        let [_, index, flags, _] = *row.fixed.as_chunks().0 else { return None };
        let has = |flag: libc::c_int| i32::from_ne_bytes(flags) & flag != 0;

        has(libc::IFF_UP).then_some(Self {
            index,
            mtu: u32::from_ne_bytes(*row.attribute(libc::IFLA_MTU)?.first_chunk()?) as usize,
            // The first of these follows the second by up to a second.
            has_carrier: has(libc::IFF_RUNNING | libc::IFF_LOWER_UP),
            has_default_route: default_exits.contains(&index),
            name: text(row.attribute(libc::IFLA_IFNAME)?)?,
        })
    }
}

fn describe(row: &Row<'_, 8>, links: &[Link]) -> Option<Interface> {
    let link = links.iter().find(|link| row.fixed.ends_with(&link.index))?;
    // On a point-to-point link the second of these is the other end's.
    let ip = row.attribute(libc::IFA_LOCAL).or(row.attribute(libc::IFA_ADDRESS))?;
    let ip = match row.fixed[0].into() {
        libc::AF_INET => IpAddr::from(*ip.first_chunk::<4>()?),
        libc::AF_INET6 => IpAddr::from(*ip.first_chunk::<16>()?),
        _ => return None,
    };
    // An address keeps no scope, which a link-local one needs.
    if matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()) {
        return None;
    }
    let name = row.attribute(libc::IFA_LABEL).and_then(text).unwrap_or_else(|| link.name.clone());
    let Link { mtu, has_carrier, has_default_route, .. } = *link;
    Some(Interface { name, ip, mtu, has_carrier, has_default_route })
}

fn text(terminated: &[u8]) -> Option<String> {
    Some(CStr::from_bytes_until_nul(terminated).ok()?.to_string_lossy().into_owned())
}
