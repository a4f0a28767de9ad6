//! The host's network interfaces. Reading them sends nothing.

use std::ffi::CStr;
use std::fs;
use std::net::IpAddr;

use rustix::io::Errno;
use rustix::net::AddressFamily;

use super::netlink::{self, Row};
use super::{ETHERNET_MTU, is_link_local, sandboxed};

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
    /// Whether a default route of the address's family leaves by it.
    pub has_default_route: bool,
    /// That route's metric.
    pub(super) metric: u32,
    /// The scope of a link-local address.
    pub(super) index: u32,
    /// Whether it is a bridge, which most often leads only to this host's containers.
    pub(super) is_bridge: bool,
    /// Whether it is a port of a bridge or a bond, which has the addresses that count.
    pub(super) is_port: bool,
    /// Whether the address is temporary, on its way out, or not yet confirmed.
    pub(super) is_fleeting: bool,
}

impl Interface {
    pub(super) fn plain(name: String, ip: IpAddr, index: u32) -> Self {
        Self {
            name,
            ip,
            mtu: ETHERNET_MTU,
            has_carrier: true,
            has_default_route: false,
            metric: 0,
            index,
            is_bridge: false,
            is_port: false,
            is_fleeting: false,
        }
    }

    /// Its PCI address, such as `0000:3b:00.0`. A virtual interface has none.
    pub fn pci_address(&self) -> Option<String> {
        let device = fs::canonicalize(format!("/sys/class/net/{}/device", self.name)).ok()?;
        let mut names = device.iter().rev().filter_map(|name| name.to_str());
        names.find(|name| name.split([':', '.']).count() == 4).map(str::to_owned)
    }

    /// Less for one that is likely to reach more peers.
    pub(super) fn rank(&self) -> impl Ord + use<> {
        let reach = (!self.has_carrier, self.ip.is_loopback(), is_link_local(self.ip));
        let route = (!self.has_default_route, !self.has_default_route && self.is_bridge);
        (reach, route, self.is_fleeting, self.ip.is_ipv6(), self.metric)
    }

    /// Whether it reaches nobody whom a better address of `all` does not.
    pub(super) fn is_redundant(&self, all: &[Self]) -> bool {
        let is_better = |other: &Self| {
            let is_lasting = !other.is_fleeting && other.ip.is_ipv6() == self.ip.is_ipv6();
            other.name == self.name
                && !is_link_local(other.ip)
                && (is_link_local(self.ip) || self.is_fleeting && is_lasting)
        };
        self.is_port && is_link_local(self.ip) || all.iter().any(is_better)
    }
}

/// The addresses that an endpoint can use, best first.
pub fn interfaces() -> Vec<Interface> {
    let all = unsorted();
    let mut useful: Vec<_> = all.iter().filter(|it| !it.is_redundant(&all)).cloned().collect();
    useful.sort_by_key(Interface::rank);
    useful
}

pub(crate) fn unsorted() -> Vec<Interface> {
    by_netlink().unwrap_or_else(|errno| {
        log::warn!("netlink is not available, so routes and MTUs are not known: {errno}");
        sandboxed::interfaces()
    })
}

fn by_netlink() -> Result<Vec<Interface>, Errno> {
    let (mut exits, mut links, mut all) = (Vec::new(), Vec::new(), Vec::new());
    for family in [AddressFamily::INET, AddressFamily::INET6] {
        // A kernel may lack either family.
        let _ = netlink::dump(libc::RTM_GETROUTE, family, |row| exits.extend(Exit::parse(&row)));
    }
    let any = AddressFamily::UNSPEC;
    netlink::dump(libc::RTM_GETLINK, any, |row| links.extend(link(&row)))?;
    netlink::dump(libc::RTM_GETADDR, any, |row| all.extend(describe(&row, &links, &exits)))?;
    Ok(all)
}

/// Where a default route leaves: by its first link, if it has several.
struct Exit {
    family: u8,
    index: u32,
    metric: u32,
}

impl Exit {
    fn parse(route: &Row<'_, 12>) -> Option<Self> {
        let [family, 0, _, _, libc::RT_TABLE_MAIN, _, _, libc::RTN_UNICAST, ..] = *route.fixed
        else {
            return None;
        };
        let first_hop = || route.attribute(libc::RTA_MULTIPATH)?.get(4..)?.first_chunk().copied();
        let index = u32::from_ne_bytes(route.word(libc::RTA_OIF).or_else(first_hop)?);
        let metric = route.number(libc::RTA_PRIORITY).unwrap_or(0);
        Some(Self { family, index, metric })
    }
}

/// An interface that is up, with no address yet.
fn link(row: &Row<'_, 16>) -> Option<Interface> {
    let [_, index, flags, _] = *row.fixed.as_chunks().0 else { return None };
    let has = |flag: libc::c_int| i32::from_ne_bytes(flags) & flag != 0;
    let name = text(row.attribute(libc::IFLA_IFNAME)?)?;
    has(libc::IFF_UP).then_some(Interface {
        mtu: row.number(libc::IFLA_MTU)? as usize,
        // The first of these follows the second by up to a second.
        has_carrier: has(libc::IFF_RUNNING | libc::IFF_LOWER_UP),
        is_bridge: row.is_kind(c"bridge"),
        is_port: row.attribute(libc::IFLA_MASTER).is_some(),
        ..Interface::plain(name, [0; 4].into(), u32::from_ne_bytes(index))
    })
}

fn describe(row: &Row<'_, 8>, links: &[Interface], exits: &[Exit]) -> Option<Interface> {
    let [family, _, flags, _, index @ ..] = *row.fixed;
    let link = links.iter().find(|link| link.index == u32::from_ne_bytes(index))?;
    let has = |flag: u32| u32::from(flags) & flag != 0;
    // On a point-to-point link the second of these is the other end's.
    let ip = row.attribute(libc::IFA_LOCAL).or(row.attribute(libc::IFA_ADDRESS))?;
    let ip = match family.into() {
        libc::AF_INET => IpAddr::from(*ip.first_chunk::<4>()?),
        libc::AF_INET6 if !has(libc::IFA_F_DADFAILED) => IpAddr::from(*ip.first_chunk::<16>()?),
        _ => return None,
    };
    let exits = exits.iter().filter(|exit| exit.family == family && exit.index == link.index);
    let metric = exits.map(|exit| exit.metric).min();
    let fleeting = libc::IFA_F_TEMPORARY | libc::IFA_F_DEPRECATED | libc::IFA_F_TENTATIVE;
    Some(Interface {
        name: row.attribute(libc::IFA_LABEL).and_then(text).unwrap_or_else(|| link.name.clone()),
        ip,
        has_default_route: metric.is_some(),
        metric: metric.unwrap_or(0),
        is_fleeting: ip.is_ipv6() && has(fleeting),
        ..*link
    })
}

pub(super) fn text(terminated: &[u8]) -> Option<String> {
    Some(CStr::from_bytes_until_nul(terminated).ok()?.to_string_lossy().into_owned())
}
