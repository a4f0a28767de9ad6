//! The host's network interfaces. Reading them sends nothing.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::{fs, iter, mem, ptr};

use rustix::net::{self, AddressFamily, SocketAddrAny, SocketFlags, SocketType};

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
    let routes = fs::read_to_string("/proc/thread-self/net/route").unwrap_or_default();
    let mut first = ptr::null_mut();
    // SAFETY: it writes one pointer.
    if unsafe { libc::getifaddrs(&mut first) } != 0 {
        return Vec::new();
    }
    // SAFETY: the entries form a list that ends in null, and last until they are freed.
    let entries = unsafe { iter::successors(first.as_ref(), |entry| entry.ifa_next.as_ref()) };
    // SAFETY: each entry is from `getifaddrs`.
    let mut all: Vec<_> = entries.filter_map(|entry| unsafe { describe(entry, &routes) }).collect();
    // SAFETY: nothing refers to the list any more.
    unsafe { libc::freeifaddrs(first) };
    // An address keeps no scope, which a link-local one needs.
    all.retain(|it| !matches!(it.ip, IpAddr::V6(ip) if ip.is_unicast_link_local()));
    all.sort_by_key(Interface::rank);
    all
}

/// # Safety
/// `entry` is from `getifaddrs`.
unsafe fn describe(entry: &libc::ifaddrs, routes: &str) -> Option<Interface> {
    // SAFETY: an entry has a name, and either no address or one as long as its family says.
    let (name, address) = unsafe {
        let len = match entry.ifa_addr.as_ref()?.sa_family.into() {
            libc::AF_INET => size_of::<libc::sockaddr_in>(),
            libc::AF_INET6 => size_of::<libc::sockaddr_in6>(),
            _ => return None,
        };
        (CStr::from_ptr(entry.ifa_name), SocketAddrAny::read(entry.ifa_addr.cast(), len as u32))
    };
    let has = |flag: libc::c_int| entry.ifa_flags & flag as u32 != 0;
    let (mtu, name) = (mtu_of(name)?, name.to_string_lossy().into_owned());
    let is_default = |route: &str| route.split_whitespace().take(2).eq([&*name, "00000000"]);
    has(libc::IFF_UP).then_some(Interface {
        ip: SocketAddr::try_from(address).ok()?.ip(),
        mtu,
        // The first of these follows the second by up to a second.
        has_carrier: has(libc::IFF_RUNNING | libc::IFF_LOWER_UP),
        has_default_route: routes.lines().any(is_default),
        name,
    })
}

fn mtu_of(name: &CStr) -> Option<usize> {
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
    // SAFETY: zeros are a valid request.
    let mut request: libc::ifreq = unsafe { mem::zeroed() };
    iter::zip(&mut request.ifr_name, name.to_bytes()).for_each(|(to, &from)| *to = from as _);
    // SAFETY: the request has a terminated name, and the call fills in this member of its union.
    unsafe {
        let status = libc::ioctl(socket.as_ref().ok()?.as_raw_fd(), libc::SIOCGIFMTU, &mut request);
        usize::try_from(request.ifr_ifru.ifru_mtu).ok().filter(|_| status == 0)
    }
}
