//! The binary form: a version, the incarnation, perhaps the secret, the paths, then zeros.
//!
//! A path is a tag and its fields. Version 2 adds the secret, and the high bits of a tag, which
//! mostly say what is left out. An address that version 1 can hold is always in version 1, so that
//! one address has one form, and its bytes can be compared and hashed.

use core::net::{IpAddr, SocketAddr, SocketAddrV6};

use super::process::Process;
use super::{Address, Incarnation, Path, Secret};

pub(super) type Bytes = [u8; Address::LEN];

pub(super) const VERSION_1: u8 = 1;
const VERSION_2: u8 = 2;
/// Beside version 2: the secret follows the incarnation.
const HAS_SECRET: u8 = 0x80;
const INCARNATION_END: usize = 5;

const IPV4: u8 = 1;
const IPV6: u8 = 2;
const SHM: u8 = 3;
const VERBS: u8 = 4;
const EFA: u8 = 5;
const NODE: u8 = 6;
const KIND: u8 = 0x0f;

/// An IPv6 address or GID starts with [`LINK_LOCAL_PREFIX`].
const LINK_LOCAL: u8 = 0x10;
/// A GID starts with [`MAPPED_PREFIX`], as RoCE's do on IPv4.
const MAPPED: u8 = 0x20;
/// The port is the last one's, the shared-memory name is the secret's, or the LID is zero.
const IMPLIED: u8 = 0x40;
/// The shared-memory host, or the verbs queue pair, takes three bytes.
const NARROW: u8 = 0x80;
/// An IPv6 scope follows the port.
const SCOPED: u8 = 0x80;

const LINK_LOCAL_PREFIX: [u8; 8] = [0xfe, 0x80, 0, 0, 0, 0, 0, 0];
const MAPPED_PREFIX: [u8; 12] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff];
const NARROW_LEN: usize = 3;

pub(super) fn has_known_version(bytes: &Bytes) -> bool {
    bytes[0] == VERSION_1 || bytes[0] & !HAS_SECRET == VERSION_2
}

pub(super) fn process(bytes: &Bytes) -> Process {
    let incarnation =
        Incarnation::new(u32::from_le_bytes([bytes[1], bytes[2], bytes[3], bytes[4]]));
    let has_secret = bytes[0] & HAS_SECRET != 0 && incarnation.is_some();
    let secret = bytes[INCARNATION_END..].first_chunk().filter(|_| has_secret);
    Process { incarnation, secret: secret.copied().map(Secret::new) }
}

/// `None` if the paths do not fit.
pub(super) fn encode(process: Process, paths: impl Iterator<Item = Path> + Clone) -> Option<Bytes> {
    Writer::write(VERSION_1, process, &mut paths.clone())
        .or_else(|| Writer::write(VERSION_2, process, &mut paths.clone()))
}

struct Writer {
    bytes: Bytes,
    len: usize,
    /// Where the tag of the path in hand is.
    tag: usize,
    port: Option<u16>,
    /// Implies one name at most, so that an address still fits when it loses its secret.
    secret: Option<Secret>,
}

impl Writer {
    fn write(
        version: u8,
        process: Process,
        paths: &mut dyn Iterator<Item = Path>,
    ) -> Option<Bytes> {
        let secret = process.secret;
        let mut writer = Self { bytes: [0; Address::LEN], len: 0, tag: 0, port: None, secret };
        writer.number(version.into(), 1);
        writer.number(process.incarnation.map_or(0, Incarnation::get).into(), 4);
        if let Some(secret) = secret {
            writer.flag(HAS_SECRET, true).then_some(())?;
            writer.put(&secret.to_bytes());
        }
        for path in paths {
            writer.path(path)?;
        }
        (writer.len <= Address::LEN).then_some(writer.bytes)
    }

    fn path(&mut self, path: Path) -> Option<()> {
        match path {
            Path::Ip(socket) => return self.socket(socket),
            Path::Shm { host, name } => {
                self.start(SHM);
                self.narrow_number(host, 8);
                let is_implied = self.secret.take_if(|secret| secret.shm_name() == name).is_some();
                self.number_unless(is_implied, name, 8);
            }
            Path::Verbs { gid, lid, qpn } => {
                self.start(VERBS);
                self.gid(&gid);
                self.number_unless(lid == 0, lid.into(), 2);
                self.narrow_number(qpn.into(), 4);
            }
            Path::Efa { gid, qpn } => {
                self.start(EFA);
                self.gid(&gid);
                self.number(qpn.into(), 2);
            }
            Path::Node(node) => {
                self.start(NODE);
                self.number(node, 8);
            }
        }
        Some(())
    }

    fn socket(&mut self, socket: SocketAddr) -> Option<()> {
        match socket.ip().to_canonical() {
            IpAddr::V4(ip) => {
                self.start(IPV4);
                self.put(&ip.octets());
            }
            IpAddr::V6(ip) => {
                self.start(IPV6);
                self.gid(&ip.octets());
            }
        }
        let is_same = self.port.replace(socket.port()) == Some(socket.port());
        self.number_unless(is_same, socket.port().into(), 2);
        if let SocketAddr::V6(socket) = socket
            && socket.ip().is_unicast_link_local()
            && socket.scope_id() != 0
        {
            self.flag(SCOPED, true).then_some(())?;
            self.number(socket.scope_id().into(), 4);
        }
        Some(())
    }

    fn start(&mut self, kind: u8) {
        self.tag = self.len;
        self.put(&[kind]);
    }

    /// Sets a flag if it `applies` and the version has flags, and says whether it did.
    fn flag(&mut self, flag: u8, applies: bool) -> bool {
        let is_set = applies && self.bytes[0] != VERSION_1;
        if let Some(tag) = self.bytes.get_mut(self.tag).filter(|_| is_set) {
            *tag |= flag;
        }
        is_set
    }

    fn gid(&mut self, gid: &[u8; 16]) {
        if self.flag(LINK_LOCAL, gid.starts_with(&LINK_LOCAL_PREFIX)) {
            self.put(&gid[LINK_LOCAL_PREFIX.len()..]);
        } else if self.flag(MAPPED, gid.starts_with(&MAPPED_PREFIX)) {
            self.put(&gid[MAPPED_PREFIX.len()..]);
        } else {
            self.put(gid);
        }
    }

    fn narrow_number(&mut self, number: u64, len: usize) {
        let is_narrow = self.flag(NARROW, number >> (8 * NARROW_LEN) == 0);
        self.number(number, if is_narrow { NARROW_LEN } else { len });
    }

    fn number_unless(&mut self, is_implied: bool, number: u64, len: usize) {
        if !self.flag(IMPLIED, is_implied) {
            self.number(number, len);
        }
    }

    fn number(&mut self, number: u64, len: usize) {
        self.put(&number.to_le_bytes()[..len]);
    }

    /// What does not fit is only counted.
    fn put(&mut self, field: &[u8]) {
        if let Some(room) = self.bytes.get_mut(self.len..self.len + field.len()) {
            room.copy_from_slice(field);
        }
        self.len += field.len();
    }
}

/// Reads paths, until the zeros or the first that is damaged.
#[derive(Clone)]
pub(super) struct Reader<'a> {
    rest: &'a [u8],
    tag: u8,
    port: u16,
    secret: Option<Secret>,
}

impl<'a> Reader<'a> {
    pub(super) fn new(bytes: &'a Bytes) -> Self {
        let secret = process(bytes).secret;
        let rest = &bytes[INCARNATION_END + secret.map_or(0, |_| Secret::LEN)..];
        Self { rest, tag: 0, port: 0, secret }
    }

    /// How many bytes come before the zeros.
    pub(super) fn used(mut self) -> usize {
        self.by_ref().for_each(drop);
        Address::LEN - self.rest.len()
    }

    fn path(&mut self) -> Option<Path> {
        self.tag = self.number(1)? as u8;
        Some(match self.tag & KIND {
            IPV4 => Path::Ip(((self.number(4)? as u32).to_le_bytes(), self.port()?).into()),
            IPV6 => {
                let (ip, port) = (self.gid()?, self.port()?);
                let scope = self.number(if self.has(SCOPED) { 4 } else { 0 })?;
                Path::Ip(SocketAddrV6::new(ip.into(), port, 0, scope as u32).into())
            }
            SHM => Path::Shm {
                host: self.narrow_number(8)?,
                name: if self.has(IMPLIED) { self.secret?.shm_name() } else { self.number(8)? },
            },
            VERBS => Path::Verbs {
                gid: self.gid()?,
                lid: self.number(if self.has(IMPLIED) { 0 } else { 2 })? as u16,
                qpn: self.narrow_number(4)? as u32,
            },
            EFA => Path::Efa { gid: self.gid()?, qpn: self.number(2)? as u16 },
            NODE => Path::Node(self.number(8)?),
            _ => return None,
        })
    }

    fn has(&self, flag: u8) -> bool {
        self.tag & flag != 0
    }

    fn port(&mut self) -> Option<u16> {
        if !self.has(IMPLIED) {
            self.port = self.number(2)? as u16;
        }
        Some(self.port)
    }

    fn gid(&mut self) -> Option<[u8; 16]> {
        let prefix: &[u8] = match self.tag & (LINK_LOCAL | MAPPED) {
            LINK_LOCAL => &LINK_LOCAL_PREFIX,
            MAPPED => &MAPPED_PREFIX,
            _ => &[],
        };
        let mut gid = [0; 16];
        let (front, back) = gid.split_at_mut(prefix.len());
        front.copy_from_slice(prefix);
        back.copy_from_slice(self.rest.split_off(..back.len())?);
        Some(gid)
    }

    fn narrow_number(&mut self, len: usize) -> Option<u64> {
        self.number(if self.has(NARROW) { NARROW_LEN } else { len })
    }

    fn number(&mut self, len: usize) -> Option<u64> {
        let bytes = self.rest.split_off(..len)?;
        Some(bytes.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
    }
}

impl Iterator for Reader<'_> {
    type Item = Path;

    fn next(&mut self) -> Option<Path> {
        let start = self.rest;
        let path = self.path();
        if path.is_none() {
            self.rest = start;
        }
        path
    }
}
