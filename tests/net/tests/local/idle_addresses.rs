//! What 100,000 addresses cost while nothing is sent to them.

use std::time::Duration;

use cambric_hal::{Address, Path};
use cambric_tests::{Domain, LIMITS, Link, Node, Rig, Simulated};
use rustix::time::{ClockId, clock_gettime};

const COUNT: u32 = 100_000;

/// The least processor time that a burst of polls took, with a tick in each.
fn cost_of_polls(rig: &Rig, node: &Node) -> Duration {
    let spent = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap();
    let burst = |_| {
        let start = spent();
        for _ in 0..100 {
            node.configure(|_| ());
            rig.run_for(Duration::from_millis(250));
        }
        spent() - start
    };
    (0..20).map(burst).min().unwrap()
}

#[test]
fn an_idle_address_takes_at_most_344_bytes_and_no_poll_looks_at_it() {
    let mut limits = LIMITS;
    limits.addresses += COUNT;
    let each = (Domain::footprint(&limits) - Domain::footprint(&LIMITS)) / COUNT as usize;
    assert!(each <= 344, "{each} bytes");

    let rig = Rig::new(Simulated::clean(Link::LOSSY));
    let (node, other) = (rig.node(&limits), rig.node(&LIMITS));
    node.deliver(&other, 8);
    let (before, bytes) = (cost_of_polls(&rig, &node), rig.heap().bytes_out());
    for number in 0..COUNT {
        let address = Address::new(Path::Node(1000 + u64::from(number)));
        node.domain().insert(node.addresses, &address).unwrap();
    }
    let after = cost_of_polls(&rig, &node);
    println!("{each} bytes each; polls took {before:?}, then {after:?}");
    assert_eq!((rig.heap().bytes_out(), node.stats().peers.high_water), (bytes, 1));
    // Looking at each address once a tick would take a hundred times as long.
    assert!(after < 10 * before);
}
