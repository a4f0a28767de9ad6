//! The settings of a shared-memory endpoint, and what it is known by.

use std::hash::Hasher;

use cambric_hal::{Error, Incarnation, Path};
use rustix::fs::{self, Mode, OFlags};
use siphasher::sip::SipHasher13;

use crate::memory::file::os_error;

/// The settings of a [`Shm`](super::Shm).
#[derive(Clone)]
#[non_exhaustive]
pub struct ShmConfig {
    /// Tells this start of the endpoint from others.
    pub incarnation: Incarnation,
    /// Lets peers find the endpoint at [`Path::shm_named`]. Without one, its name is random.
    pub name: Option<String>,
    /// Only peers with the same key are talked to. Zeros by default.
    pub key: [u8; 16],
    /// Slots are below this. The default is 16,384, and the limit 262,144.
    pub max_peers: u32,
    /// The identity of the host, if it is not to be taken from the kernel. Peers with another one
    /// are unreachable. It is never zero.
    pub host: Option<u64>,
}

impl ShmConfig {
    /// The defaults.
    pub fn new(incarnation: Incarnation) -> Self {
        Self { incarnation, name: None, key: [0; 16], max_peers: 16_384, host: None }
    }
}

impl std::fmt::Debug for ShmConfig {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ShmConfig").field("name", &self.name).finish_non_exhaustive()
    }
}

pub(super) struct Identity {
    pub(super) host: u64,
    pub(super) name: u64,
    pub(super) incarnation: Incarnation,
    key: [u8; 16],
}

impl Identity {
    pub(super) fn new(config: &ShmConfig) -> Result<Self, Error> {
        let name = match config.name.as_deref().map(Path::shm_named) {
            Some(Path::Shm { name, .. }) => name,
            _ => random()?,
        };
        match config.host.unwrap_or_else(this_host) {
            0 => Err(Error::Invalid("a host identity must not be zero")),
            host => Ok(Self { host, name, incarnation: config.incarnation, key: config.key }),
        }
    }

    /// What the endpoint called `name` says to show that it has our key.
    pub(super) fn proof(&self, name: u64) -> u64 {
        SipHasher13::new_with_key(&self.key).hash(&name.to_le_bytes())
    }
}

pub(super) fn random() -> Result<u64, Error> {
    let mut bytes = [0; 8];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
        .map_err(|errno| os_error("cannot get random bytes", errno))?;
    Ok(u64::from_le_bytes(bytes))
}

/// Equal for processes that see the same abstract sockets: one boot, one network namespace.
fn this_host() -> u64 {
    let mut hasher = SipHasher13::new();
    // Without /proc every host looks alike, and a dial to another finds nobody.
    let boot = fs::open("/proc/sys/kernel/random/boot_id", OFlags::CLOEXEC, Mode::empty());
    let mut id = [0; 64];
    let len = boot.and_then(|file| rustix::io::read(file, &mut id)).unwrap_or(0);
    hasher.write(&id[..len]);
    hasher.write_u64(fs::stat("/proc/thread-self/ns/net").map_or(0, |net| net.st_ino));
    hasher.finish().max(1)
}
