//! Faults that users of messaging libraries have met, each ruled out on the simulator.
//! Truncation is in the conformance suite, and what needs real processes is in `tests/stress`.

mod buffers;
mod devices;
mod fairness;
mod fences;
mod flow;
mod identity;
mod loss;
mod peers;
mod tallies;

use std::time::Duration;

use cambric_core::{Address, Event, Peer};
use cambric_hal::Policy;
use cambric_hal_sim::Network;
use cambric_tests::{Node, Rig};

/// The silence timeout, and a little for the ticks that notice it.
fn timeout() -> Duration {
    Policy::DEFAULT.silence_timeout.unwrap() + Duration::from_secs(2)
}

/// Cuts two nodes off from each other for longer than either waits, and than it refuses after.
fn outage(rig: &Rig, network: &Network, a: &Node, b: &Node) {
    network.partition(a.number, b.number);
    rig.run_for(2 * timeout());
    network.heal(a.number, b.number);
}

fn events(node: &Node) -> Vec<Event> {
    std::iter::from_fn(|| node.try_event()).collect()
}

fn insert(node: &Node, address: &Address) -> Peer {
    node.domain().insert(node.addresses, address).unwrap()
}

/// A node's handle for the place where another is, whoever is there.
fn name(node: &Node, other: &Node) -> Peer {
    insert(node, &Address::new(other.address.identity()))
}

/// The two ways to know a peer: by its full address, and by its place.
const HANDLES: [fn(&Node, &Node) -> Peer; 2] = [Node::peer, name];
