//! The host's addresses where netlink is denied, as by systemd's `RestrictAddressFamilies`.
#![allow(unsafe_code)]

use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::AsRawFd;
use std::{fs, mem};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use super::interfaces::{Interface, text};

/// Routes and MTUs are not known, so each looks like an Ethernet port without a default route.
pub(super) fn interfaces() -> Vec<Interface> {
    let table = fs::read_to_string("/proc/thread-self/net/if_inet6").unwrap_or_default();
    ipv4().into_iter().flatten().chain(table.lines().filter_map(ipv6)).collect()
}

fn ipv4() -> Option<Vec<Interface>> {
    let socket =
        net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)
            .ok()?;
    // SAFETY: zeros are a valid `ifreq`.
    let mut rows = vec![unsafe { mem::zeroed::<libc::ifreq>() }; 256];
    let ifc_ifcu = libc::__c_anonymous_ifc_ifcu { ifcu_req: rows.as_mut_ptr() };
    let mut request = libc::ifconf { ifc_len: size_of_val(&rows[..]) as _, ifc_ifcu };
    // SAFETY: the kernel writes at most `ifc_len` bytes of rows, and then their length.
    if unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFCONF as _, &mut request) } != 0 {
        return None;
    }
    rows.truncate(request.ifc_len as usize / size_of::<libc::ifreq>());
    let describe = |row: &libc::ifreq| {
        // SAFETY: this request fills in the address.
        let [_, _, a, b, c, d, ..] = unsafe { row.ifr_ifru.ifru_addr }.sa_data.map(|it| it as u8);
        Some(Interface::plain(text(&row.ifr_name.map(|it| it as u8))?, [a, b, c, d].into(), 0))
    };
    Some(rows.iter().filter_map(describe).collect())
}

/// A line is the address, the interface's index, three more numbers and the interface's name.
fn ipv6(line: &str) -> Option<Interface> {
    let mut words = line.split_whitespace();
    let ip = Ipv6Addr::from_bits(u128::from_str_radix(words.next()?, 16).ok()?);
    let index = u32::from_str_radix(words.next()?, 16).ok()?;
    Some(Interface::plain(words.last()?.into(), IpAddr::V6(ip), index))
}
