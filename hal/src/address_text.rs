//! The text form of an address: `cambric1/ip=192.0.2.1:7000/shm=HOST-NAME/id=INCARNATION`.

use core::fmt;
use core::net::Ipv6Addr;
use core::str::FromStr;

use crate::{Address, Error, Incarnation, Path};

const PREFIX: &str = "cambric1";

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Ip(socket) => write!(f, "ip={socket}"),
            Self::Shm { host, name } => write!(f, "shm={host:x}-{name:x}"),
            Self::Verbs { gid, lid, qpn } => write!(f, "verbs={}-{lid}-{qpn}", Ipv6Addr::from(gid)),
            Self::Efa { gid, qpn } => write!(f, "efa={}-{qpn}", Ipv6Addr::from(gid)),
            Self::Node(node) => write!(f, "node={node}"),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(PREFIX)?;
        self.paths().try_for_each(|path| write!(f, "/{path}"))?;
        self.incarnation().map_or(Ok(()), |id| write!(f, "/id={:08x}", id.get()))
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Reads what `Display` prints, and the short forms `IP:PORT` and `shm:NAME`. Surrounding white
/// space and quotes are ignored, and so is case, except in a name.
impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim_matches(|c: char| c.is_whitespace() || "\"'`\u{feff}".contains(c));
        if let Ok(socket) = text.parse() {
            return Ok(Self::new(Path::Ip(socket)));
        }
        if let Some(name) = strip_prefix(text, "shm:").filter(|name| !name.is_empty()) {
            return Ok(Self::new(Path::shm_named(name)));
        }
        match strip_prefix(text, PREFIX).and_then(|rest| rest.strip_prefix('/')) {
            Some(parts) => parse_parts(parts),
            None if strip_prefix(text, "cambric").is_some() && text.contains('/') => {
                Err(Error::Invalid("the address has an unknown version"))
            }
            None => Err(Error::Invalid("an address is cambric1/..., IP:PORT or shm:NAME")),
        }
    }
}

fn strip_prefix<'a>(text: &'a str, prefix: &str) -> Option<&'a str> {
    let (front, rest) = text.split_at_checked(prefix.len())?;
    front.eq_ignore_ascii_case(prefix).then_some(rest)
}

fn parse_parts(parts: &str) -> Result<Address, Error> {
    let mut address: Option<Address> = None;
    let mut incarnation = None;
    for part in parts.split('/') {
        if let Some(id) = strip_prefix(part, "id=") {
            // A fixed width catches an address that was cut short when it was copied.
            let number = u32::from_str_radix(id, 16).ok().filter(|_| id.len() == 8);
            let bad = Error::Invalid("the address's id= part is not 8 hexadecimal digits");
            incarnation = Some(number.and_then(Incarnation::new).ok_or(bad)?);
        } else {
            let path = parse_path(part)?;
            address =
                Some(address.map_or(Ok(Address::new(path)), |so_far| so_far.with_path(path))?);
        }
    }
    Ok(address.ok_or(Error::Invalid("the address has no path"))?.with_incarnation(incarnation))
}

fn parse_path(part: &str) -> Result<Path, Error> {
    type Parser = fn(&str) -> Option<Path>;
    const KINDS: [(&str, Parser, &str); 5] = [
        ("ip=", |text| text.parse().ok().map(Path::Ip), "the address's ip= part is not IP:PORT"),
        ("shm=", parse_shm, "the address's shm= part is not HOST-NAME in hexadecimal"),
        ("verbs=", parse_verbs, "the address's verbs= part is not GID-LID-QPN"),
        ("efa=", parse_efa, "the address's efa= part is not GID-QPN"),
        ("node=", |text| text.parse().ok().map(Path::Node), "the address's node= is no number"),
    ];
    let parsed = KINDS.iter().find_map(|(kind, parse, complaint)| {
        Some(parse(strip_prefix(part, kind)?).ok_or(Error::Invalid(complaint)))
    });
    parsed.unwrap_or(Err(Error::Invalid("the address has a part of an unknown kind")))
}

fn parse_shm(text: &str) -> Option<Path> {
    let (host, name) = text.split_once('-')?;
    let hex = |text| u64::from_str_radix(text, 16).ok();
    Some(Path::Shm { host: hex(host)?, name: hex(name)? })
}

fn parse_verbs(text: &str) -> Option<Path> {
    let (gid, rest) = split_gid(text)?;
    let (lid, qpn) = rest.split_once('-')?;
    Some(Path::Verbs { gid, lid: lid.parse().ok()?, qpn: qpn.parse().ok()? })
}

fn parse_efa(text: &str) -> Option<Path> {
    let (gid, qpn) = split_gid(text)?;
    Some(Path::Efa { gid, qpn: qpn.parse().ok()? })
}

fn split_gid(text: &str) -> Option<([u8; 16], &str)> {
    let (gid, rest) = text.split_once('-')?;
    Some((gid.parse::<Ipv6Addr>().ok()?.octets(), rest))
}

#[cfg(test)]
mod tests {
    use std::format;
    use std::string::ToString;

    use super::*;

    #[test]
    fn version_1_text_round_trips_however_it_was_pasted() {
        for text in [
            "cambric1/ip=192.0.2.1:7000/shm=1f-abc/id=0000002a",
            "cambric1/ip=[2001:db8::1]:1/verbs=fe80::1-3-17",
            "cambric1/efa=fe80::2-20/id=7fffffff",
            "cambric1/node=9",
        ] {
            for pasted in [text.to_string(), text.to_uppercase(), format!(" \"{text}\"\r\n")] {
                assert_eq!(pasted.parse::<Address>().unwrap().to_string(), text);
            }
        }
        let named: Address = "shm:a".parse().unwrap();
        assert_eq!(named.to_string(), "cambric1/shm=0-af63dc4c8601ec8c");
    }

    #[test]
    fn a_wrong_address_is_refused_by_its_part() {
        for (text, named) in [
            ("", "IP:PORT"),
            ("é", "IP:PORT"),
            ("cambric2/node=1", "version"),
            ("cambric1/id=0000002a", "no path"),
            ("cambric1/node=1/id=2a", "id="),
            ("cambric1/ip=1.2.3.4", "ip="),
            ("cambric1/shm=1", "shm="),
            ("cambric1/pigeon=1", "unknown kind"),
        ] {
            let error = text.parse::<Address>().unwrap_err().to_string();
            assert!(error.contains(named), "{text}: {error}");
        }
    }
}
