//! Where endpoints are, and how they are reached.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use cambric::{Address, Config, Domain, Error, Path, Peer, ReadyEndpoint, Route, Transport};

/// An endpoint to reach, and what to call it in a message.
pub(crate) struct Target {
    pub(crate) address: Address,
    pub(crate) name: String,
}

/// Reads `HOST:PORT`, or any text form of an [`Address`].
pub(crate) fn target(text: &str) -> Result<Target, String> {
    // A mistyped full address still has most of its secret.
    let shown = text.to_ascii_lowercase().find("/secret").map_or(text, |at| &text[..at]);
    let address: Address = text.parse().map_err(|why| format!("`{shown}`: {why}"))?;
    // A short form is not printed as it was typed: `shm:NAME` becomes a hash.
    let name = if address.incarnation().is_none() { shown.into() } else { format!("{address:?}") };
    Ok(Target { address, name })
}

/// The settings in the environment, with the transport of a flag if there was one.
pub(crate) fn config(transport: Option<Transport>) -> Result<Config, String> {
    let mut config = Config::from_env().map_err(|why| why.to_string())?;
    config.transport = transport.unwrap_or(config.transport);
    Ok(config)
}

/// The settings of one of several endpoints that only this host needs to reach.
pub(crate) fn local(config: &Config) -> Config {
    let mut config = config.clone();
    let uses_ip = !matches!(config.transport, Transport::Verbs | Transport::Efa);
    if uses_ip && config.ip.interface.is_none() && config.rails.is_empty() {
        config.ip.bind.get_or_insert(Ipv4Addr::LOCALHOST.into());
    }
    (config.ip.port, config.ip.advertise) = (0, None);
    config
}

/// The settings of an endpoint that is to dial `address`. An RDMA transport finds a peer at
/// `HOST:PORT` by UDP, which it opens only if it is told where.
pub(crate) fn dialling(config: &Config, address: &Address) -> Config {
    let mut config = config.clone();
    let is_rdma = matches!(config.transport, Transport::Verbs | Transport::Efa);
    if is_rdma && address.incarnation().is_none() && config.ip.interface.is_none() {
        config.ip.bind = config.ip.bind.or(match address.identity() {
            Path::Ip(place) if place.is_ipv4() => Some(Ipv4Addr::UNSPECIFIED.into()),
            Path::Ip(_) => Some(Ipv6Addr::UNSPECIFIED.into()),
            _ => None,
        });
    }
    config
}

pub(crate) fn cannot_open(config: &Config, why: Error) -> String {
    format!("cannot open an endpoint on {}: {why}", config.transport)
}

/// Inserts an address, and waits for its handshake.
pub(crate) fn reach(
    domain: &mut Domain,
    own: ReadyEndpoint,
    Target { address, name }: &Target,
    timeout: Duration,
) -> Result<(Peer, Route), String> {
    let reached = domain.insert(own.addresses, address).and_then(|peer| {
        Ok((peer, domain.wait_for(timeout, |core| core.reach(own.endpoint, peer))?))
    });
    reached.map_err(|why| match why {
        Error::TimedOut => format!(
            "no answer from {name} in {timeout:?}: is it listening and polling, on this transport?"
        ),
        _ => format!("cannot reach {name}: {why}"),
    })
}
