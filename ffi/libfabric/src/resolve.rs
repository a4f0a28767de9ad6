//! Turns a node and a service, as fi_getinfo(3) describes them, into addresses.

use std::ffi::{CStr, CString, c_int};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ptr;

use cambric::Address;

use crate::abi::*;
use crate::name::{Format, socket_of};
use crate::status::{Errno, Result, no_data};

/// The addresses of a host and a service, IPv4 first. Without a service, the node may also be
/// libfabric's text for a socket address, or Cambric's for an address.
pub(crate) fn resolve(
    node: Option<&str>,
    service: Option<&str>,
    flags: u64,
) -> Result<Vec<Address>> {
    let (node, service) = (node.map(str::trim), service.map(str::trim));
    if let Some((scheme, rest)) = node.and_then(|node| node.split_once("://")) {
        if service.is_some() {
            return Err(no_data("a node such as fi_sockaddr_in://HOST:PORT takes no service"));
        }
        let (node, service) = split_place(rest);
        return look_up(node, service, family_of(scheme)?, flags);
    }
    match node.filter(|_| service.is_none()).and_then(|text| text.parse().ok()) {
        Some(address) => Ok(vec![address]),
        None => look_up(node, service, libc::AF_UNSPEC, flags),
    }
}

fn family_of(scheme: &str) -> Result<c_int> {
    match scheme.to_ascii_lowercase().as_str() {
        "fi_sockaddr_in" => Ok(libc::AF_INET),
        "fi_sockaddr_in6" => Ok(libc::AF_INET6),
        "fi_sockaddr" | "fi_sockaddr_ip" => Ok(libc::AF_UNSPEC),
        _ => Err(no_data(format_args!("{scheme}:// is not a form of socket address"))),
    }
}

/// Splits `[NODE][:[SERVICE]][/FIELD...][?KEY=VALUE]`. An IPv6 node is in brackets.
fn split_place(text: &str) -> (Option<&str>, Option<&str>) {
    let place = text.split(['/', '?']).next().unwrap_or_default();
    let (node, service) = match place.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        Some((node, rest)) => (node, rest.strip_prefix(':').unwrap_or(rest)),
        None => place.split_once(':').unwrap_or((place, "")),
    };
    (Some(node).filter(|it| !it.is_empty()), Some(service).filter(|it| !it.is_empty()))
}

fn look_up(
    node: Option<&str>,
    service: Option<&str>,
    family: c_int,
    flags: u64,
) -> Result<Vec<Address>> {
    let service = service.unwrap_or("0");
    // The C library would take the low 16 bits.
    if service.parse::<i128>().is_ok() && service.parse::<u16>().is_err() {
        return Err(no_data("a service is a name, or a port number from 0 to 65535"));
    }
    let text = |text: &str| CString::new(text).map_err(|_| Errno::NO_DATA);
    let option = |flag, option| if flags & flag == 0 { 0 } else { option };
    let options =
        option(FI_SOURCE, libc::AI_PASSIVE) | option(FI_NUMERICHOST, libc::AI_NUMERICHOST);
    let found =
        get_addresses(node.map(text).transpose()?.as_deref(), &text(service)?, family, options);
    let mut found = found.map_err(|why| {
        no_data(format_args!("the node {}, service {service}: {why}", node.unwrap_or("(none)")))
    })?;
    found.sort_by_key(|address| socket_of(address).is_some_and(|socket| socket.is_ipv6()));
    Ok(found)
}

#[allow(unsafe_code)]
fn get_addresses(
    node: Option<&CStr>,
    service: &CStr,
    family: c_int,
    options: c_int,
) -> Result<Vec<Address>, String> {
    // SAFETY: zero is valid for every field of the hints, and the list is read before it is freed.
    unsafe {
        let hints = libc::addrinfo {
            ai_flags: options,
            ai_family: family,
            ai_socktype: libc::SOCK_STREAM,
            ..std::mem::zeroed()
        };
        let (node, mut list) = (node.map_or(ptr::null(), CStr::as_ptr), ptr::null_mut());
        let code = libc::getaddrinfo(node, service.as_ptr(), &hints, &mut list);
        if code != 0 {
            return Err(CStr::from_ptr(libc::gai_strerror(code)).to_string_lossy().into());
        }
        let read = |it: &libc::addrinfo| {
            Format::read_any(FI_SOCKADDR, Ptr::new(it.ai_addr.cast()), it.ai_addrlen as usize)
                .ok()?
        };
        let entries = std::iter::successors(list.as_ref(), |it| it.ai_next.as_ref());
        let found = entries.filter_map(read).collect();
        libc::freeaddrinfo(list);
        Ok(found)
    }
}

/// The node or service that is `steps` after this one, for `fi_av_insertsym`: an IP address, or a
/// text that ends in a number.
pub(crate) fn nth_after(first: &str, steps: usize) -> Option<String> {
    match first.trim().parse() {
        _ if steps == 0 => Some(first.into()),
        Ok(IpAddr::V4(ip)) => {
            Some(Ipv4Addr::from_bits(ip.to_bits().checked_add(steps.try_into().ok()?)?).to_string())
        }
        Ok(IpAddr::V6(ip)) => {
            Some(Ipv6Addr::from_bits(ip.to_bits().checked_add(steps as u128)?).to_string())
        }
        Err(_) => {
            let stem = first.trim().trim_end_matches(|it: char| it.is_ascii_digit());
            let digits = &first.trim()[stem.len()..];
            let number = digits.parse::<usize>().ok()?.checked_add(steps)?;
            Some(format!("{stem}{number:0width$}", width = digits.len()))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_addresses_count_on() {
        for (first, third) in [
            ("10.1.1.254", Some("10.1.2.0")),
            ("fe80::ff", Some("fe80::101")),
            ("host008", Some("host010")),
            ("5000", Some("5002")),
            ("host", None),
            ("255.255.255.254", None),
        ] {
            assert_eq!(nth_after(first, 2).as_deref(), third);
        }
    }
}
