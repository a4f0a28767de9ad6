//! Peers that greet the far end and then stay quiet.

use std::time::Duration;

use cambric::{Address, Config, Domain, Error, Limits};
use rustix::process::{Resource, getrlimit, setrlimit};

const TIMEOUT: Duration = Duration::from_secs(30);

/// They last as long as this does.
pub(super) struct IdlePeers(Domain);

impl IdlePeers {
    pub(super) fn open(config: &Config, far_end: &Address, count: usize) -> Result<Self, Error> {
        let mut descriptors = getrlimit(Resource::Nofile);
        descriptors.current = descriptors.maximum;
        // If this fails, so may an open below, with an error that names the limit.
        let _ = setrlimit(Resource::Nofile, descriptors);

        let mut limits = Limits::DEFAULT;
        limits.endpoints = limits.endpoints.max(count as u32);
        let mut peers = Self(Domain::with_limits(&limits)?);
        for _ in 0..count {
            let own = peers.0.open(config)?;
            let peer = peers.0.insert(own.addresses, far_end)?;
            peers.0.wait_for(TIMEOUT, |core| core.reach(own.endpoint, peer))?;
        }
        Ok(peers)
    }
}
