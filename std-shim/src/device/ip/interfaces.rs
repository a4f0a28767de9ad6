//! The host's network interfaces. Reading them sends nothing.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::{fs, iter, mem, ptr};

use rustix::net::{self, AddressFamily, SocketAddrAny, SocketFlags, SocketType};

/// One IP address of an interface that is up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Interface {
    pub(super) name: String,
    pub(super) ip: IpAddr,
    pub(super) mtu: usize,
    pub(super) has_carrier: bool,
    pub(super) has_default_route: bool,
}

/// Empty where the kernel will not tell, as in some sandboxes.
pub(super) fn list() -> Vec<Interface> {
    let routes = fs::read_to_string("/proc/thread-self/net/route").unwrap_or_default();
    let mut first = ptr::null_mut();
    // SAFETY: it writes one pointer.
    if unsafe { libc::getifaddrs(&mut first) } != 0 {
        return Vec::new();
    }
    // SAFETY: the entries form a list that ends in null, and last until they are freed.
    let entries = unsafe { iter::successors(first.as_ref(), |entry| entry.ifa_next.as_ref()) };
    // SAFETY: each entry is from `getifaddrs`.
    let interfaces = entries.filter_map(|entry| unsafe { describe(entry, &routes) }).collect();
    // SAFETY: nothing refers to the list any more.
    unsafe { libc::freeifaddrs(first) };
    interfaces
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
        has_carrier: has(libc::IFF_RUNNING),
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
