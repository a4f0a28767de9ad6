//! A peer that fell back to a slower route moves when the better one comes up.

use std::time::Duration;

use cambric_core::link::{NearFar, NearFarConfig};
use cambric_core::{Instant, Match};
use cambric_hal::Device;
use cambric_hal_sim::{Conditions, Heap, Naming, Network, Profile};
use cambric_tests::{Erased, Fabric, LIMITS, Link, Node, Rig, Simulated};

/// A node's near device is this much further on in the network.
const NEAR: u64 = 100;

struct TwoRoutes(Simulated, Profile);

impl Fabric for TwoRoutes {
    #[allow(unsafe_code)]
    fn open(&mut self, node: u64) -> Erased {
        let far = self.0.open(node);
        let near = self.0.network.reliable_as(NEAR + node, self.1, far.address().incarnation());
        // SAFETY: simulated devices report only the tokens that they hold.
        let both =
            unsafe { NearFar::new(Heap::leak(), near, far, NearFarConfig::new(LIMITS.peers)) };
        Erased::new(both.unwrap())
    }

    fn now(&self) -> Instant {
        self.0.now()
    }

    fn sleep(&mut self, until: Instant, descriptors: &[Option<i32>]) {
        self.0.sleep(until, descriptors);
    }

    fn spin(&mut self) {
        self.0.spin();
    }

    fn post_mortem(&self) -> String {
        self.0.post_mortem()
    }
}

/// Passes numbered messages for a while, from each sender to the other, and checks their order.
fn stream(rig: &Rig, ways: &[(&Node, &Node)], next: &mut u32, time: Duration) {
    let end = rig.now() + time;
    while rig.now() < end {
        let numbers = *next..*next + 100;
        *next = numbers.end;
        for number in numbers.clone() {
            ways.iter().for_each(|(from, to)| from.inject(to, 1, &number.to_le_bytes()));
            rig.run_for(Duration::from_micros(500));
        }
        for (number, (_, to)) in numbers.flat_map(|it| ways.iter().map(move |way| (it, way))) {
            to.receive(Match::tag(1), 4);
            assert_eq!(to.success().bytes(), number.to_le_bytes());
        }
    }
}

#[test]
fn a_peer_moves_to_the_better_route_when_it_comes_up_and_nothing_is_reordered() {
    let connected = Profile { name: "better", naming: Naming::Shm, ..Profile::ORDERED };
    let efa = Profile { name: "better", naming: Naming::Efa, ..Profile::EFA };
    for (near, seed) in
        [connected, efa].into_iter().flat_map(|it| (0..6).map(move |seed| (it, seed)))
    {
        println!("{:?}, seed {seed}", near.naming);
        let fabric = Simulated::seeded(Link::LOSSY, seed);
        let network: Network = fabric.network.clone();
        let rig = Rig::new(TwoRoutes(fabric, near));
        let [a, b] = rig.nodes();
        let slow = Conditions { jitter: Duration::from_millis(2), ..Conditions::CLEAN };
        [(0, 1), (1, 0)].into_iter().for_each(|(from, to)| network.set_way(from, to, slow));
        network.partition(NEAR + a.number, NEAR + b.number);
        a.deliver(&b, 8);
        for (node, peer) in [(&a, a.peer(&b)), (&b, b.peer(&a))] {
            node.domain().watch(peer, seed > 2).unwrap();
        }

        let both = [(&a, &b), (&b, &a)];
        let (ways, next) = ([&both[..1], &both[1..], &both][seed as usize % 3], &mut 0);
        stream(&rig, ways, next, Duration::from_secs(12));
        assert_ne!(a.reach(&b).name, "better");
        network.heal(NEAR + a.number, NEAR + b.number);
        stream(&rig, ways, next, Duration::from_secs(12));
        assert_eq!([a.reach(&b).name, b.reach(&a).name], ["better"; 2]);
        assert_eq!((a.try_event(), b.try_event()), (None, None));
    }
}
