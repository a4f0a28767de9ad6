//! Further peers of the far end, which greet it and then send or stay quiet.

use std::time::Duration;

use cambric::{Address, Config, Domain, Endpoint, Error, Limits, Options, Peer};
use rustix::process::{Resource, getrlimit, setrlimit};

const TIMEOUT: Duration = Duration::from_secs(30);

/// They last as long as this does.
pub(super) struct Crowd {
    domain: Domain,
    /// Each with its handle for the far end.
    members: Vec<(Endpoint, Peer)>,
}

impl Crowd {
    pub(super) fn open(config: &Config, far_end: &Address, count: usize) -> Result<Self, Error> {
        let mut descriptors = getrlimit(Resource::Nofile);
        descriptors.current = descriptors.maximum;
        // If this fails, so may an open below, with an error that names the limit.
        let _ = setrlimit(Resource::Nofile, descriptors);

        let mut limits = Limits::DEFAULT;
        limits.endpoints = limits.endpoints.max(count as u32);
        let mut domain = Domain::with_limits(&limits)?;
        let greet = |_| {
            let own = domain.open(config)?;
            let peer = domain.insert(own.addresses, far_end)?;
            domain.wait_for(TIMEOUT, |core| core.reach(own.endpoint, peer))?;
            Ok((own.endpoint, peer))
        };
        Ok(Self { members: (0..count).map(greet).collect::<Result<_, Error>>()?, domain })
    }

    /// The members send `count` messages in all, in turn.
    pub(super) fn send(&mut self, count: usize, tag: u64, bytes: &[u8]) -> Result<(), Error> {
        for &(endpoint, peer) in self.members.iter().cycle().take(count) {
            loop {
                match self.domain.inject(endpoint, peer, tag, bytes, Options::new()) {
                    Err(Error::Busy(_)) => self.domain.poll(),
                    sent => break sent?,
                }
            }
        }
        Ok(())
    }

    pub(super) fn poll(&mut self) {
        self.domain.poll();
    }
}
