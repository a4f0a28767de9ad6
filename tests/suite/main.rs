//! The suites that run in one process, as one program so that the engine is linked once.

mod conformance;
mod ethernet;
mod faults;
mod limits;
mod linux;
mod matching_model;
mod memory;
mod migration;
mod registration;
mod stock_peer;

use cambric_core::Limits;
use cambric_hal_sim::Network;
use cambric_tests::{Fabric, LIMITS, Link, Rig, Simulated};

const LINKS: [Link; 3] = [Link::ORDERED, Link::EFA, Link::LOSSY];

/// Runs a script on a simulated network.
fn on(fabric: Simulated, script: impl FnOnce(&Rig, &Network)) {
    let network = fabric.network.clone();
    script(&Rig::new(fabric), &network);
}

/// Runs a script on each kind of simulated link, with no faults but those that it brings about.
fn on_each_link(script: impl Fn(&Rig, &Network)) {
    LINKS.into_iter().for_each(|link| on(Simulated::clean(link), &script));
}

/// The usual limits, with a change.
fn limits(change: impl FnOnce(&mut Limits)) -> Limits {
    let mut limits = LIMITS;
    change(&mut limits);
    limits
}

fn shared_memory() -> impl Fabric {
    cambric_tests::linux(cambric::Config::new(cambric::Transport::Shm))
}
