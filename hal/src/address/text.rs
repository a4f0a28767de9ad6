//! The text form of an address: `cambric1/ip=192.0.2.1:7000/shm=HOST-NAME/id=INCARNATION`.
//! Version 2 may add `/secret=SECRET`, and a scope to an IPv6 address.

use core::fmt;
use core::net::Ipv6Addr;
use core::str::FromStr;

use super::process::Process;
use super::{Address, Incarnation, Path, Secret, TOO_LONG, binary};
use crate::Error;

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
        f.write_str(if self.0[0] == binary::VERSION_1 { "cambric1" } else { "cambric2" })?;
        self.paths().try_for_each(|path| write!(f, "/{path}"))?;
        self.incarnation().map_or(Ok(()), |id| write!(f, "/id={:08x}", id.get()))?;
        let secret = self.secret().map(|secret| u64::from_be_bytes(secret.to_bytes()));
        secret.map_or(Ok(()), |secret| write!(f, "/secret={secret:016x}"))
    }
}

/// Leaves out the secret.
impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.public(), f)
    }
}

/// Reads what `Display` prints, and the short forms `IP:PORT` and `shm:NAME`. Surrounding white
/// space and quotes are ignored, and so is case, except in a name.
///
/// With the standard library, `HOST:PORT` may also name a host, a service or an interface, as in
/// `localhost:http` and `[fe80::1%eth0]:7000`. Looking a host up may block.
impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parsed = Self::parse_numeric(text);
        #[cfg(feature = "std")]
        let parsed = parsed.or_else(|error| super::lookup::look_up(trim(text)).ok_or(error)?);
        parsed
    }
}

impl Address {
    /// As `parse`, but it looks up no name, and so never blocks.
    pub fn parse_numeric(text: &str) -> Result<Self, Error> {
        let text = trim(text);
        if let Ok(socket) = text.parse() {
            return Ok(Self::new(Path::Ip(socket)));
        }
        if let Some(name) = strip_prefix(text, "shm:").map(trim).filter(|name| !name.is_empty()) {
            return Ok(Self::new(Path::shm_named(name)));
        }
        match strip_prefix(text, "cambric").and_then(|rest| rest.split_once('/')) {
            Some(("1" | "2", parts)) => parse_parts(parts),
            Some(_) => Err(Error::Invalid("the address has an unknown version")),
            None => Err(Error::Invalid(
                "an address is cambric1/..., cambric2/..., HOST:PORT or shm:NAME",
            )),
        }
    }
}

fn trim(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || "\"'`\u{feff}".contains(c))
}

fn strip_prefix<'a>(text: &'a str, prefix: &str) -> Option<&'a str> {
    let (front, rest) = text.split_at_checked(prefix.len())?;
    front.eq_ignore_ascii_case(prefix).then_some(rest)
}

fn parse_parts(parts: &str) -> Result<Address, Error> {
    let mut process = Process::default();
    let mut paths: Option<Address> = None;
    for part in parts.split('/') {
        if let Some(id) = strip_prefix(part, "id=") {
            let incarnation = hexadecimal(id, 8).and_then(|id| Incarnation::new(id as u32));
            let bad = Error::Invalid("the address's id= part is not 8 hexadecimal digits");
            process.incarnation = Some(incarnation.ok_or(bad)?);
        } else if let Some(secret) = strip_prefix(part, "secret=") {
            let bad = Error::Invalid("the address's secret= part is not 16 hexadecimal digits");
            process.secret = Some(Secret::new(hexadecimal(secret, 16).ok_or(bad)?.to_be_bytes()));
        } else {
            let path = parse_path(part)?;
            let longer = paths.map_or(Some(Address::new(path)), |so_far| so_far.followed_by(path));
            paths = Some(longer.ok_or(TOO_LONG)?);
        }
    }
    if process.secret.is_some() && process.incarnation.is_none() {
        return Err(Error::Invalid("the address has a secret= part but no id= part"));
    }
    let paths = paths.ok_or(Error::Invalid("the address has no path"))?;
    Address::of(process, paths.paths()).ok_or(TOO_LONG)
}

/// A fixed width catches an address that was cut short when it was copied.
fn hexadecimal(text: &str, digits: usize) -> Option<u64> {
    u64::from_str_radix(text, 16).ok().filter(|_| text.len() == digits)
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
