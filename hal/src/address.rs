//! Addresses, and their binary form.

use core::net::{IpAddr, SocketAddr};
use core::num::NonZeroU32;

use crate::Error;

/// Tells one start of an endpoint from the next at the same place. It is protocol v4's connid,
/// and on EFA the Q_Key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Incarnation(NonZeroU32);

impl Incarnation {
    /// The incarnation with this number. Zero stands for none.
    pub const fn new(number: u32) -> Option<Self> {
        match NonZeroU32::new(number) {
            Some(number) => Some(Self(number)),
            None => None,
        }
    }

    /// An incarnation made from a seed that differs on every start. Its top bit is clear, as a
    /// Q_Key's must be.
    pub const fn from_seed(seed: u64) -> Self {
        let mixed = (seed ^ (seed >> 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 33;
        match Self::new(mixed as u32) {
            Some(incarnation) => incarnation,
            None => Self(NonZeroU32::MIN),
        }
    }

    /// Its number.
    pub const fn get(self) -> u32 {
        self.0.get()
    }
}

/// One way to reach an endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Path {
    /// A UDP or TCP port. An IPv6 scope and flow label are not kept.
    Ip(SocketAddr),
    /// Shared memory.
    Shm {
        /// Equal for processes that can share memory. Zero means the reader's own host.
        host: u64,
        /// The endpoint on that host.
        name: u64,
    },
    /// An InfiniBand or RoCE datagram queue pair.
    Verbs {
        /// The port's GID.
        gid: [u8; 16],
        /// The port's LID, or 0 on RoCE.
        lid: u16,
        /// The queue-pair number.
        qpn: u32,
    },
    /// An EFA queue pair.
    Efa {
        /// The device's GID.
        gid: [u8; 16],
        /// The queue-pair number.
        qpn: u16,
    },
    /// A numbered node: on the simulator, or on a device of your own.
    Node(u64),
}

const IPV4: u8 = 1;
const IPV6: u8 = 2;
const SHM: u8 = 3;
const VERBS: u8 = 4;
const EFA: u8 = 5;
const NODE: u8 = 6;

impl Path {
    /// The shared-memory endpoint that was opened on this host under `name`.
    pub fn shm_named(name: &str) -> Self {
        // FNV-1a. It is part of the address format, so it must never change.
        let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        Self::Shm { host: 0, name: name.bytes().fold(0xcbf2_9ce4_8422_2325, step) }
    }

    /// Whether both paths are of one transport.
    pub fn same_kind(&self, other: &Self) -> bool {
        core::mem::discriminant(self) == core::mem::discriminant(other)
    }

    fn encode<R>(&self, put: impl FnOnce(&[&[u8]]) -> R) -> R {
        match self {
            Self::Ip(socket) => match socket.ip().to_canonical() {
                IpAddr::V4(ip) => put(&[&[IPV4], &ip.octets(), &socket.port().to_le_bytes()]),
                IpAddr::V6(ip) => put(&[&[IPV6], &ip.octets(), &socket.port().to_le_bytes()]),
            },
            Self::Shm { host, name } => put(&[&[SHM], &host.to_le_bytes(), &name.to_le_bytes()]),
            Self::Verbs { gid, lid, qpn } => {
                put(&[&[VERBS], gid, &lid.to_le_bytes(), &qpn.to_le_bytes()])
            }
            Self::Efa { gid, qpn } => put(&[&[EFA], gid, &qpn.to_le_bytes()]),
            Self::Node(node) => put(&[&[NODE], &node.to_le_bytes()]),
        }
    }

    /// Decodes the path at the front of `bytes` and moves past it.
    fn decode(bytes: &mut &[u8]) -> Option<Self> {
        fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
            let (front, rest) = bytes.split_first_chunk()?;
            *bytes = rest;
            Some(*front)
        }
        let short = |bytes: &mut &[u8]| take(bytes).map(u16::from_le_bytes);
        let long = |bytes: &mut &[u8]| take(bytes).map(u64::from_le_bytes);
        Some(match take::<1>(bytes)?[0] {
            IPV4 => Self::Ip((take::<4>(bytes)?, short(bytes)?).into()),
            IPV6 => Self::Ip((take::<16>(bytes)?, short(bytes)?).into()),
            SHM => Self::Shm { host: long(bytes)?, name: long(bytes)? },
            VERBS => {
                let (gid, lid) = (take(bytes)?, short(bytes)?);
                Self::Verbs { gid, lid, qpn: u32::from_le_bytes(take(bytes)?) }
            }
            EFA => Self::Efa { gid: take(bytes)?, qpn: short(bytes)? },
            NODE => Self::Node(long(bytes)?),
            _ => return None,
        })
    }
}

/// Where an endpoint is: one or more [`Path`]s and, unless the address is a well-known one, its
/// [`Incarnation`]. The first path identifies the endpoint.
///
/// An address prints and parses as text that is safe to paste into a shell:
///
/// ```
/// # use cambric_hal::Address;
/// let server: Address = "192.0.2.1:7000".parse()?;
/// assert_eq!(server.to_string(), "cambric1/ip=192.0.2.1:7000");
/// assert_eq!(Address::from_bytes(server.as_bytes()), Ok(server));
/// # Ok::<(), cambric_hal::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Address([u8; Self::LEN]);

impl Address {
    /// The size of the binary form: a version, the incarnation, the paths, then zeros.
    pub const LEN: usize = 64;
    const VERSION: u8 = 1;
    const FIRST_PATH: usize = 5;

    /// An address with one path and no incarnation.
    pub fn new(path: Path) -> Self {
        let mut address = Self([0; Self::LEN]);
        address.0[0] = Self::VERSION;
        address.put(Self::FIRST_PATH, path).expect("any one path fits");
        address
    }

    /// Adds a further path. An IP, a shared-memory and an RDMA path fit together.
    pub fn with_path(mut self, path: Path) -> Result<Self, Error> {
        let mut rest = &self.0[Self::FIRST_PATH..];
        let mut end = Self::FIRST_PATH;
        while Path::decode(&mut rest).is_some() {
            end = Self::LEN - rest.len();
        }
        self.put(end, path).ok_or(Error::Limit("an address holds 59 bytes of paths"))?;
        Ok(self)
    }

    fn put(&mut self, mut at: usize, path: Path) -> Option<()> {
        path.encode(|fields| {
            fields.iter().try_for_each(|field| {
                self.0.get_mut(at..at + field.len())?.copy_from_slice(field);
                at += field.len();
                Some(())
            })
        })
    }

    /// The same paths with another incarnation, or with none.
    pub fn with_incarnation(self, incarnation: impl Into<Option<Incarnation>>) -> Self {
        self.with_number(incarnation.into().map_or(0, Incarnation::get))
    }

    // Inlined, it turns into calls to `memmove`, which a microcontroller can otherwise do without.
    #[inline(never)]
    fn with_number(mut self, number: u32) -> Self {
        self.0[1..Self::FIRST_PATH].copy_from_slice(&number.to_le_bytes());
        self
    }

    /// The incarnation, unless the address leaves it out.
    pub fn incarnation(&self) -> Option<Incarnation> {
        Incarnation::new(u32::from_le_bytes([self.0[1], self.0[2], self.0[3], self.0[4]]))
    }

    /// The first path, which identifies the endpoint.
    pub fn identity(&self) -> Path {
        self.paths().next().expect("an address has a path")
    }

    /// Every path, in order.
    pub fn paths(&self) -> impl Iterator<Item = Path> + '_ {
        let mut rest = &self.0[Self::FIRST_PATH..];
        core::iter::from_fn(move || Path::decode(&mut rest)).fuse()
    }

    /// The binary form.
    pub fn as_bytes(&self) -> &[u8; Self::LEN] {
        &self.0
    }

    /// Reads the binary form.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let raw = Self(bytes.try_into().map_err(|_| Error::Invalid("an address is 64 bytes"))?);
        if raw.0[0] != Self::VERSION {
            return Err(Error::Invalid("the address has an unknown version"));
        }
        // One address has one form, so that its bytes can be compared and hashed.
        let (mut rest, mut count) = (&raw.0[Self::FIRST_PATH..], 0);
        while rest.iter().any(|&byte| byte != 0) || count == 0 {
            match Path::decode(&mut rest) {
                Some(Path::Ip(socket)) if socket.ip() != socket.ip().to_canonical() => None,
                path => path,
            }
            .ok_or(Error::Invalid("the address is damaged"))?;
            count += 1;
        }
        Ok(raw)
    }

    /// Reads libfabric's 32-byte EFA address: GID, queue pair, padding, connid, padding.
    pub fn from_efa_bytes(bytes: &[u8; 32]) -> Self {
        let gid = core::array::from_fn(|i| bytes[i]);
        let qpn = u16::from_le_bytes([bytes[16], bytes[17]]);
        let connid = u32::from_le_bytes([bytes[20], bytes[21], bytes[22], bytes[23]]);
        Self::new(Path::Efa { gid, qpn }).with_incarnation(Incarnation::new(connid))
    }

    /// The EFA path and incarnation as libfabric writes them, if there is such a path.
    pub fn to_efa_bytes(&self) -> Option<[u8; 32]> {
        self.paths().find_map(|path| {
            let Path::Efa { gid, qpn } = path else { return None };
            let mut bytes = [0; 32];
            bytes[..16].copy_from_slice(&gid);
            bytes[16..18].copy_from_slice(&qpn.to_le_bytes());
            bytes[20..24].copy_from_slice(&self.0[1..Self::FIRST_PATH]);
            Some(bytes)
        })
    }
}

impl From<SocketAddr> for Address {
    fn from(socket: SocketAddr) -> Self {
        Self::new(Path::Ip(socket))
    }
}

#[cfg(test)]
mod tests {
    use std::vec::Vec;

    use super::*;

    #[test]
    fn the_three_largest_paths_fit_and_a_fourth_does_not() {
        let paths = [
            Path::Ip("[2001:db8::1]:7000".parse().unwrap()),
            Path::Shm { host: 1, name: 2 },
            Path::Verbs { gid: [3; 16], lid: 4, qpn: 5 },
        ];
        let address = Address::new(paths[0]).with_path(paths[1]).unwrap();
        let address = address.with_path(paths[2]).unwrap();
        assert_eq!(address.paths().collect::<Vec<_>>(), paths);
        assert_eq!(Address::from_bytes(address.as_bytes()), Ok(address));
        assert!(matches!(address.with_path(Path::Node(1)), Err(Error::Limit(_))));
    }

    #[test]
    fn version_1_bytes_are_fixed() {
        let address = Address::new(Path::Ip("192.0.2.1:7000".parse().unwrap()));
        let address = address.with_incarnation(Incarnation::new(0x0a0b_0c0d));
        assert_eq!(address.as_bytes()[..13], [1, 13, 12, 11, 10, 1, 192, 0, 2, 1, 0x58, 0x1b, 0]);
    }

    #[test]
    fn damaged_bytes_are_refused() {
        let good = *Address::new(Path::Node(7)).as_bytes();
        assert!(Address::from_bytes(&good[..63]).is_err());
        for (at, byte) in [(0, 2), (5, 0), (5, 99), (14, 99), (63, 1)] {
            let mut bad = good;
            bad[at] = byte;
            assert!(Address::from_bytes(&bad).is_err(), "byte {at} = {byte}");
        }
        let mut mapped = *Address::new(Path::Ip("[::1:0]:1".parse().unwrap())).as_bytes();
        mapped[16..18].fill(0xff);
        assert!(Address::from_bytes(&mapped).is_err(), "an IPv4 address in IPv6's form");
    }

    #[test]
    fn efa_bytes_round_trip() {
        let address = Address::new(Path::Efa { gid: [9; 16], qpn: 20 });
        let address = address.with_incarnation(Incarnation::from_seed(1));
        assert_eq!(Address::from_efa_bytes(&address.to_efa_bytes().unwrap()), address);
        assert_eq!(Address::new(Path::Node(1)).to_efa_bytes(), None);
    }
}
