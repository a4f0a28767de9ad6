//! The examples in the manual, which run as this crate's doctests, and the lines that they share.

use std::time::Duration;

use cambric::{Config, Domain, Error, Peer, ReadyEndpoint, Transport};

/// How long an example waits for anything.
pub const WAIT: Duration = Duration::from_secs(30);

/// A domain with one endpoint, and that endpoint as its own peer.
pub fn talk_to_myself() -> Result<(Domain, ReadyEndpoint, Peer), Error> {
    let mut domain = Domain::new()?;
    let own = domain.open(&Config::new(Transport::Shm))?;
    let address = domain.address(own.endpoint)?;
    let peer = domain.insert(own.addresses, &address)?;
    Ok((domain, own, peer))
}

#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../../docs/guide.md")]
    mod guide {}

    #[doc = include_str!("../../../docs/services.md")]
    mod services {}

    #[doc = include_str!("../../../docs/debugging.md")]
    mod debugging {}

    #[doc = include_str!("../../../docs/limits.md")]
    mod limits {}
}
