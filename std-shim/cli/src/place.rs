//! Addresses as people give them.

use std::net::{SocketAddr, ToSocketAddrs};

use std::time::Duration;

use cambric::{Address, Config, Domain, Error, Peer, Ready, Route, Transport};

/// Looks `HOST:PORT` up. IPv4 is preferred, so that both ends make the same choice.
pub(crate) fn socket(text: &str) -> Result<SocketAddr, String> {
    if !text.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok()) {
        return Err(format!("`{text}` is not HOST:PORT, with a port of at most 65535"));
    }
    let found = text.to_socket_addrs().map_err(|error| format!("`{text}`: {error}"))?;
    found.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| format!("`{text}` has no IP address"))
}

/// Reads `HOST:PORT`, or any text form of an [`Address`].
pub(crate) fn address(text: &str) -> Result<Address, String> {
    match text.parse() {
        Ok(address) => Ok(address),
        Err(why) if text.contains('/') => Err(format!("`{text}`: {why}")),
        Err(_) => socket(text.trim()).map(Address::from),
    }
}

pub(crate) fn name(transport: Transport) -> String {
    format!("{transport:?}").to_lowercase()
}

/// The settings of an endpoint that only this host needs to reach.
pub(crate) fn local(transport: Transport) -> Config {
    Config::new(transport)
}

/// The settings of an endpoint that others reach at `HOST:PORT` or `shm:NAME`.
pub(crate) fn listening(transport: Transport, at: &str) -> Result<Config, String> {
    let mut config = Config::new(transport);
    config.name = Some(at.strip_prefix("shm:").ok_or("--listen takes shm:NAME")?.into());
    Ok(config)
}

pub(crate) fn cannot_open(config: &Config, why: Error) -> String {
    format!("cannot open an endpoint on {}: {why}", name(config.transport))
}

/// Inserts an address, and waits for its handshake.
pub(crate) fn reach(
    domain: &mut Domain,
    own: Ready,
    address: &Address,
    timeout: Duration,
) -> Result<(Peer, Route), String> {
    let reached = domain.insert(own.addresses, address).and_then(|peer| {
        Ok((peer, domain.wait_for(timeout, |core| core.reach(own.endpoint, peer))?))
    });
    reached.map_err(|why| match why {
        Error::TimedOut => format!(
            "no answer from {address} in {timeout:?}: is it listening and polling, on this \
             transport, with the same CAMBRIC_KEY?"
        ),
        _ => format!("cannot reach {address}: {why}"),
    })
}
