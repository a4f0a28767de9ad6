//! `HOST:PORT` with names, by the system's resolver.

use std::fs;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::vec::Vec;

use super::{Address, Path};
use crate::Error;

/// A bare address with as many of the host's IP addresses as fit, IPv4 first. `None` if the text is
/// not of this form.
pub(super) fn look_up(text: &str) -> Option<Result<Address, Error>> {
    let is_word = |word: &str| !word.is_empty() && !word.contains(['/', ':', ' ']);
    if text.contains("://") {
        return Some(Err(Error::Invalid(
            "an address is HOST:PORT, without its transport in front",
        )));
    }
    let Some((host, port)) = text.rsplit_once(':') else {
        let lack = Error::Invalid("the address has no port for HOST:PORT, and is not shm:NAME");
        return is_word(text).then_some(Err(lack));
    };
    let (host, port) = (host.trim_end(), port.trim_start());
    let bracketed = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    let is_place = (bracketed.is_some() || is_word(host)) && is_word(port);
    is_place.then(|| resolve(bracketed.unwrap_or(host), port))
}

fn resolve(host: &str, port: &str) -> Result<Address, Error> {
    let bad_port = Error::Invalid("the PORT of HOST:PORT is neither 0 to 65535 nor a service");
    let port = port.parse().ok().or_else(|| service(port)).ok_or(bad_port)?;
    // The resolver would read a mistyped `10.0.1` as 10.0.0.1.
    if host.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.')
        && host.parse::<IpAddr>().is_err()
    {
        return Err(Error::Invalid("the HOST of HOST:PORT is not an IP address"));
    }
    let mut found: Vec<_> = (host, port).to_socket_addrs().into_iter().flatten().collect();
    found.sort_by_key(SocketAddr::is_ipv6);
    let mut paths = found.into_iter().map(Path::Ip);
    let first = paths.next().ok_or(Error::Invalid("no host has the name in HOST:PORT"))?;
    Ok(paths.fold(Address::new(first), |address, path| {
        let is_new = address.paths().all(|known| known != path);
        address.followed_by(path).filter(|_| is_new).unwrap_or(address)
    }))
}

/// The standard library's resolver takes only a number for the port.
fn service(name: &str) -> Option<u16> {
    port_in(&fs::read_to_string("/etc/services").ok()?, name)
}

/// A line of the table is a name, `PORT/PROTOCOL`, and other names.
fn port_in(services: &str, wanted: &str) -> Option<u16> {
    services.lines().find_map(|line| {
        let mut words = line.split('#').next()?.split_whitespace();
        let (name, (port, _)) = (words.next()?, words.next()?.split_once('/')?);
        let is_wanted = words.chain([name]).any(|name| name.eq_ignore_ascii_case(wanted));
        port.parse().ok().filter(|_| is_wanted)
    })
}

#[cfg(test)]
mod tests {
    use std::string::ToString;

    use super::*;

    #[test]
    fn a_host_and_an_interface_may_be_given_by_name() {
        let first = |text: &str| text.parse::<Address>().map(|it| it.identity().to_string());
        assert_eq!(first(" localhost:7000\n").unwrap(), "ip=127.0.0.1:7000");
        assert_eq!(first("[fe80::1%lo]:7000").unwrap(), "ip=[fe80::1%1]:7000");
        assert_eq!(first("localhost : 7000").unwrap(), "ip=127.0.0.1:7000");
        assert_eq!(first("shm: name"), first("shm:name"));
        assert!(first("localhost").unwrap_err().to_string().contains("no port"));
        assert!(first("tcp://localhost:7000").unwrap_err().to_string().contains("transport"));
        assert!(first("localhost:70000").unwrap_err().to_string().contains("PORT"));
        assert!(first("10.0.1:7000").unwrap_err().to_string().contains("HOST"));
        assert!(Address::parse_numeric("localhost:7000").is_err());
    }

    #[test]
    fn a_service_is_found_by_any_of_its_names() {
        let services = "# ssh 1/tcp\n\nssh\t22/tcp # shell\nhttp 80/tcp www\n";
        let ports = ["SSH", "www", "shell"].map(|name| port_in(services, name));
        assert_eq!(ports, [Some(22), Some(80), None]);
    }
}
