//! The peers that a shared context's receives are directed at.
//!
//! The engine has none of those receives, so it must be asked to dial and probe their peers.

use std::collections::HashMap;
use std::sync::Arc;

use cambric::{Endpoint, Error, Peer, PeerFault};

struct Watch {
    /// Each receive holds a count of it.
    peer: Arc<Peer>,
    /// The process that it last stood for, and whether that had answered.
    known: (Option<Peer>, bool),
}

#[derive(Default)]
pub(super) struct Watches(HashMap<Peer, Watch>);

#[derive(Default)]
pub(super) struct Review {
    /// Whether a peer has been dialled, or has answered and may be the sender of stored messages.
    pub(super) has_changed: bool,
    pub(super) failed: HashMap<Peer, Error>,
}

impl Watches {
    /// It is watched until the result is dropped.
    pub(super) fn add(&mut self, peer: Peer) -> Arc<Peer> {
        let new = || Watch { peer: peer.into(), known: (None, false) };
        self.0.entry(peer).or_insert_with(new).peer.clone()
    }

    pub(super) fn end(self, core: &mut cambric::Domain) {
        self.0.into_keys().for_each(|peer| _ = core.watch(peer, false));
    }

    pub(super) fn review(
        &mut self,
        core: &mut cambric::Domain,
        endpoints: impl Iterator<Item = Endpoint> + Clone,
    ) -> Review {
        let mut review = Review::default();
        self.0.retain(|&peer, watch| {
            let is_awaited = Arc::strong_count(&watch.peer) > 1;
            if core.watch(peer, is_awaited).is_err() {
                review.failed.insert(peer, PeerFault::Removed.into());
            } else if is_awaited {
                match reach(core, endpoints.clone(), peer) {
                    Ok(has_answered) => {
                        let known = (core.process_of(peer).ok(), has_answered);
                        review.has_changed |= std::mem::replace(&mut watch.known, known) != known;
                    }
                    Err(error) => _ = review.failed.insert(peer, error),
                }
            }
            is_awaited
        });
        review
    }
}

/// Says whether a peer has answered. It has failed only once no endpoint has a connection to it,
/// by which a message might still come.
pub(super) fn reach(
    core: &mut cambric::Domain,
    endpoints: impl Iterator<Item = Endpoint>,
    peer: Peer,
) -> Result<bool, Error> {
    let mut outcome = Ok(false);
    for endpoint in endpoints {
        match core.reach(endpoint, peer) {
            Ok(route) => return Ok(route.is_some()),
            Err(error @ Error::Peer(_))
                if core.options(endpoint).is_ok_and(|it| it.fail_directed_receives) =>
            {
                outcome = Err(error);
            }
            Err(_) => {}
        }
    }
    outcome
}
