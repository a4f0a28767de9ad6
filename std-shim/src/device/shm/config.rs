//! The settings of a shared-memory endpoint, and what it is known by.

use std::fs;
use std::hash::Hasher;
use std::os::unix::fs::MetadataExt;

use cambric_core::link::handshake::Listener;
use cambric_hal::{Address, Error, Incarnation, Path, Secret};
use rustix::io::Errno;
use siphasher::sip::SipHasher13;

use super::socket::Switchboard;
use crate::memory::file::os_error;

/// The settings of a [`Shm`](super::Shm).
#[derive(Clone)]
#[non_exhaustive]
pub struct ShmConfig {
    /// Tells this start of the endpoint from others.
    pub incarnation: Incarnation,
    /// Lets peers find the endpoint at [`Path::shm_named`]. Without one, its name is random.
    pub name: Option<String>,
    /// The secret in the address that it shares with other devices, which then need no room for a
    /// random name. Processes of the same user are admitted without it.
    pub secret: Option<Secret>,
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
        Self { incarnation, name: None, secret: None, key: [0; 16], max_peers: 16_384, host: None }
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
    secret: Option<Secret>,
    pub(super) listener: Listener,
}

impl Identity {
    /// Takes a name, and listens at it.
    pub(super) fn claim(config: &ShmConfig) -> Result<(Self, Switchboard), Error> {
        let host = config.host.unwrap_or_else(this_host);
        if host == 0 {
            return Err(Error::Invalid("a host identity must not be zero"));
        }
        let mut name = match (config.name.as_deref().map(Path::shm_named), config.secret) {
            (Some(Path::Shm { name, .. }), _) => name,
            (_, Some(secret)) => secret.shm_name(),
            _ => random()?,
        };
        let switchboard = loop {
            match Switchboard::listen(name) {
                Ok(switchboard) => break switchboard,
                Err(Errno::ADDRINUSE) if config.name.is_none() => name = random()?,
                Err(Errno::ADDRINUSE) => return Err(Error::NAME_IN_USE),
                Err(errno) => return Err(os_error("cannot listen on a Unix socket", errno)),
            }
        };
        // The kernel vouches for the user, who could read the secret out of this process anyway.
        let ShmConfig { incarnation, secret, key: job_key, .. } = *config;
        let listener = Listener { incarnation, secret: None, job_key, admit_anyone: true };
        Ok((Self { host, name, secret, listener }, switchboard))
    }

    pub(super) fn address(&self) -> Address {
        let path = Path::Shm { host: self.host, name: self.name };
        match self.secret {
            Some(secret) => Address::full(path, self.listener.incarnation, secret),
            None => Address::new(path).with_incarnation(self.listener.incarnation),
        }
    }
}

pub(super) fn random() -> Result<u64, Error> {
    crate::clock::seed().map(|bits| bits as u64)
}

/// Equal for processes that see the same abstract sockets: one boot, one network namespace.
///
/// It has 24 bits, to keep addresses short. Two hosts that look alike only cost a dial in vain.
fn this_host() -> u64 {
    let mut hasher = SipHasher13::new();
    // Without /proc every host looks alike.
    hasher.write(&fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default());
    hasher.write_u64(fs::metadata("/proc/thread-self/ns/net").map_or(0, |net| net.ino()));
    (hasher.finish() >> 40).max(1)
}
