//! Addresses.

mod binary;
#[cfg(feature = "std")]
mod lookup;
mod path;
mod process;
#[cfg(test)]
mod tests;
mod text;

use core::iter;
use core::net::SocketAddr;

pub use self::path::Path;
use self::process::Process;
pub use self::process::{Incarnation, Secret};
use crate::Error;

const TOO_LONG: Error = Error::Limit("the paths do not fit in an address");

/// Where an endpoint is: one or more [`Path`]s, of which the first identifies it.
///
/// A *full* address, as an endpoint gives it, also has the [`Incarnation`] that names one process
/// and the [`Secret`] that admits whoever holds it. A *bare* one, such as `HOST:PORT`, has neither.
///
/// It prints and parses as text, secret and all. For a log, use `{:?}` or [`public`](Self::public).
///
/// ```
/// # use cambric_hal::Address;
/// let server: Address = "192.0.2.1:7000".parse()?;
/// assert_eq!(server.to_string(), "cambric1/ip=192.0.2.1:7000");
/// assert_eq!(Address::from_bytes(server.as_bytes()), Ok(server));
/// # Ok::<(), cambric_hal::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Address(binary::Bytes);

impl Address {
    /// The size of the binary form, which ends in zeros.
    pub const LEN: usize = 64;
    /// The size of the [short form](Self::to_short_bytes).
    pub const SHORT_LEN: usize = 48;

    /// A bare address with one path.
    pub fn new(path: Path) -> Self {
        Self::of_one(Process::default(), path)
    }

    /// A full address with one path.
    pub fn full(path: Path, incarnation: Incarnation, secret: Secret) -> Self {
        Self::of_one(Process { incarnation: Some(incarnation), secret: Some(secret) }, path)
    }

    /// The same process, by this path alone.
    pub fn by(&self, path: Path) -> Self {
        Self::of_one(self.process(), path)
    }

    fn of_one(process: Process, path: Path) -> Self {
        Self::of(process, iter::once(path)).expect("any one path fits")
    }

    fn of(process: Process, paths: impl Iterator<Item = Path> + Clone) -> Option<Self> {
        binary::encode(process, paths).map(Self)
    }

    fn process(&self) -> Process {
        binary::process(&self.0)
    }

    /// Adds a further path. The first of its kind may take the room of those that repeat a kind.
    pub fn with_path(mut self, path: Path) -> Result<Self, Error> {
        let is_new = !self.paths().any(|own| own.same_kind(&path));
        loop {
            match self.followed_by(path) {
                Some(longer) => return Ok(longer),
                None => self = self.without(self.last_spare().filter(|_| is_new).ok_or(TOO_LONG)?),
            }
        }
    }

    fn followed_by(&self, path: Path) -> Option<Self> {
        Self::of(self.process(), self.paths().chain(iter::once(path)))
    }

    /// The index of the last path that repeats a kind.
    fn last_spare(&self) -> Option<usize> {
        let repeats = |(index, path): (usize, Path)| {
            self.paths().take(index).any(|earlier| earlier.same_kind(&path)).then_some(index)
        };
        self.paths().enumerate().filter_map(repeats).last()
    }

    fn without(&self, index: usize) -> Self {
        let others = self.paths().enumerate().filter(|&(at, _)| at != index);
        Self::of(self.process(), others.map(|(_, path)| path)).expect("fewer paths fit")
    }

    /// The same paths with another incarnation, or with none: the bare name. The secret belongs to
    /// its own incarnation, and stays only with that.
    pub fn with_incarnation(self, incarnation: impl Into<Option<Incarnation>>) -> Self {
        match incarnation.into() {
            same if same == self.incarnation() => self,
            other => self.without_secret(other),
        }
    }

    /// The address without its secret, which is safe to show. With an EFA path it loses its
    /// incarnation too, since that is the Q_Key.
    pub fn public(&self) -> Self {
        self.without_secret(self.incarnation().filter(|_| self.to_efa_bytes().is_none()))
    }

    fn without_secret(&self, incarnation: Option<Incarnation>) -> Self {
        let process = Process { incarnation, secret: None };
        Self::of(process, self.paths()).expect("the secret leaves room for the name it implied")
    }

    /// The incarnation, unless the address is bare.
    pub fn incarnation(&self) -> Option<Incarnation> {
        self.process().incarnation
    }

    /// The secret, if the address has one.
    pub fn secret(&self) -> Option<Secret> {
        self.process().secret
    }

    /// The first path, which identifies the endpoint.
    pub fn identity(&self) -> Path {
        self.paths().next().expect("an address has a path")
    }

    /// Every path, in order.
    pub fn paths(&self) -> impl Iterator<Item = Path> + Clone + '_ {
        binary::Reader::new(&self.0)
    }

    /// The binary form.
    pub fn as_bytes(&self) -> &[u8; Self::LEN] {
        &self.0
    }

    /// How many bytes of the binary form come before its zeros.
    fn used_bytes(&self) -> usize {
        binary::Reader::new(&self.0).used()
    }

    /// The binary form in 48 bytes. An address that needs more leaves out paths from the end, first
    /// those that repeat a kind. A dialler learns of them from the endpoint itself.
    pub fn to_short_bytes(&self) -> [u8; Self::SHORT_LEN] {
        let mut short = *self;
        while short.used_bytes() > Self::SHORT_LEN {
            short = short.without(short.last_spare().unwrap_or(short.paths().count() - 1));
        }
        core::array::from_fn(|index| short.0[index])
    }

    /// Reads the binary form, long or short.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        if bytes.len() != Self::LEN && bytes.len() != Self::SHORT_LEN {
            return Err(Error::Invalid("an address is 48 or 64 bytes"));
        }
        let mut raw = Self([0; Self::LEN]);
        raw.0[..bytes.len()].copy_from_slice(bytes);
        if !binary::has_known_version(&raw.0) {
            return Err(Error::Invalid("the address has an unknown version"));
        }
        let is_whole = raw.paths().next().is_some() && raw.used_bytes() <= bytes.len();
        Self::of(raw.process(), raw.paths())
            .filter(|&clean| is_whole && clean == raw)
            .ok_or(Error::Invalid("the address is damaged"))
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
            bytes[20..24]
                .copy_from_slice(&self.incarnation().map_or(0, Incarnation::get).to_le_bytes());
            Some(bytes)
        })
    }
}

impl From<SocketAddr> for Address {
    fn from(socket: SocketAddr) -> Self {
        Self::new(Path::Ip(socket))
    }
}
