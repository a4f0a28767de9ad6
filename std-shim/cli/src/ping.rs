//! `cambric ping`.

use std::time::Instant;

use cambric::{Domain, Error, Options, Peer, ReadyEndpoint, RemoteRegion};

use crate::arguments::Ping;
use crate::quantity::number_text;
use crate::{place, say};

pub(crate) fn run(options: &Ping) -> Result<(), String> {
    let target = place::target(&options.address)?;
    let config = place::dialling(&place::config(options.transport)?, &target.address);
    let cannot_open = |why| place::cannot_open(&config, why);
    let mut domain = Domain::new().map_err(cannot_open)?;
    let own = domain.open(&config).map_err(cannot_open)?;
    let outcome =
        place::reach(&mut domain, own, &target, options.timeout).and_then(|(peer, route)| {
            let found = domain.address_of(peer).unwrap_or(target.address);
            (0..options.count).try_for_each(|_| {
                let start = Instant::now();
                round_trip(&mut domain, own, peer, options)
                    .map_err(|why| format!("{}: {why}", target.name))?;
                let micros = number_text(start.elapsed().as_secs_f64() * 1e6);
                say(&format!("{found:?} answered by {} in {micros} us", route.name))
            })
        });
    if outcome.is_err() {
        // There is nobody to say farewell to.
        let _ = domain.close_endpoint(own.endpoint);
    }
    outcome
}

/// Reads from a region that does not exist: the peer's engine refuses, and its program sees nothing.
fn round_trip(
    domain: &mut Domain,
    own: ReadyEndpoint,
    peer: Peer,
    options: &Ping,
) -> Result<(), Error> {
    let nowhere = RemoteRegion::from_key(u64::MAX, 0);
    domain.read(own.endpoint, peer, (&nowhere, 0), vec![0], Options::new())?;
    match domain.wait_completion(own.completions, options.timeout)?.result {
        Err(Error::Access(_)) => Ok(()),
        outcome => outcome,
    }
}
