//! Two or three simulated devices as the rails of each endpoint.

use std::os::fd::RawFd;
use std::time::Duration;

use cambric_core::link::{Rails, RailsConfig, Reliable, ReliableConfig};
use cambric_core::{Match, OperationKind, Options};
use cambric_hal::{Capabilities, Error, Incarnation, Instant, PeerFault};
use cambric_hal_sim::{Heap, Naming, Network, Profile};
use cambric_tests::{Erased, Fabric, LIMITS, Link, Node, Rig, Simulated, assert_pattern, pattern};

const EFA: Link = Link::Reliable(Profile { naming: Naming::Efa, ..Profile::EFA });
/// Connections and transfers together, as on InfiniBand.
const VERBS: Link = Link::Reliable(Profile {
    capabilities: Profile::EFA
        .capabilities
        .difference(Capabilities::FOREIGN_PEERS)
        .union(Capabilities::ORDERED),
    max_transfer: 1 << 30,
    ..Profile::ORDERED
});
const LINKS: [Link; 3] = [Link::LOSSY, VERBS, EFA];
const LONG: usize = 3 << 20;
const SECOND: Duration = Duration::from_secs(1);

/// Rail `r` of node `n` is the network's node `10 * n + r`.
struct OnRails {
    plain: Simulated,
    link: Link,
    /// By node, the last for all further ones. A node with none has a plain device.
    counts: &'static [u64],
    random: fastrand::Rng,
}

impl OnRails {
    fn new(plain: fn(Link) -> Simulated, link: Link, counts: &'static [u64]) -> Self {
        Self { plain: plain(link), link, counts, random: fastrand::Rng::with_seed(1) }
    }

    fn rail(&mut self, node: u64, incarnation: Incarnation, slots: u32) -> Erased {
        let network = &self.plain.network;
        match self.link {
            Link::Reliable(profile) => {
                Erased::new(network.reliable_as(node, profile, Some(incarnation)))
            }
            Link::Lossy(interface) => {
                let mut config = ReliableConfig::new(incarnation, self.random.u128(..));
                config.secret = Some(cambric::Secret::new([incarnation.get() as u8; 8]));
                (config.max_peers, config.send_buffers, config.receive_buffers) = (slots, 256, 256);
                Erased::new(
                    Reliable::new(Heap::leak(), network.lossy(node, interface), &config).unwrap(),
                )
            }
        }
    }
}

impl Fabric for OnRails {
    fn open(&mut self, node: u64) -> Erased {
        let count = self.counts[(node as usize).min(self.counts.len() - 1)];
        if count == 0 {
            return self.plain.open(10 * node);
        }
        let mut config = RailsConfig::new(LIMITS.peers, self.random.u64(..));
        (config.max_registrations, config.stripe) = (4096, 64 << 10);
        let incarnation = Incarnation::from_seed(self.random.u64(..));
        let rails = (0..count)
            .map(|rail| self.rail(10 * node + rail, incarnation, config.slots_per_rail()));
        Erased::new(Rails::new(Heap::leak(), rails, &config).unwrap())
    }

    fn now(&self) -> Instant {
        self.plain.now()
    }

    fn sleep(&mut self, until: Instant, descriptors: &[Option<RawFd>]) {
        self.plain.sleep(until, descriptors);
    }

    fn spin(&mut self) {
        self.plain.spin();
    }

    fn kill(&mut self, node: u64) {
        (0..3).for_each(|rail| self.plain.kill(10 * node + rail));
    }

    fn post_mortem(&self) -> String {
        self.plain.post_mortem()
    }
}

/// Two nodes that have met, and their network.
fn pair(link: Link, counts: &'static [u64]) -> (Rig, Network, [Node; 2]) {
    let fabric = OnRails::new(Simulated::clean, link, counts);
    let network = fabric.plain.network.clone();
    println!("{link:?}");
    let rig = Rig::new(fabric);
    let [a, b] = rig.nodes();
    [&a, &b].iter().for_each(|node| node.configure(|it| it.retry_after = Duration::ZERO));
    a.deliver(&b, 8);
    rig.settle();
    (rig, network, [a, b])
}

/// The share of the packets and transfers of `work` that each rail carried, in percent.
fn shares(network: &Network, work: impl FnOnce()) -> [usize; 3] {
    network.keep_trace(1 << 20);
    let before = network.trace().len();
    work();
    let trace = network.trace().split_off(before);
    let on = |rail| trace.iter().filter(|it| it.from % 10 == rail).map(|it| it.len).sum::<usize>();
    [0, 1, 2].map(|rail| 100 * on(rail) / (0..3).map(on).sum::<usize>())
}

#[track_caller]
fn assert_even(shares: [usize; 3], rails: &[usize]) {
    let least = 75 / rails.len();
    assert!(rails.iter().all(|&rail| shares[rail] >= least), "{shares:?}");
    assert!(rails.iter().map(|&rail| shares[rail]).sum::<usize>() >= 97, "{shares:?}");
}

#[test]
fn long_messages_writes_and_reads_are_striped_both_ways() {
    for link in LINKS {
        let (_rig, network, [a, b]) = pair(link, &[3]);
        for (from, to) in [(&a, &b), (&b, &a)] {
            assert_even(shares(&network, || from.deliver(to, LONG)), &[0, 1, 2]);
            let (region, remote) = to.expose(vec![0; LONG]);
            let write = || from.write(to, (&remote, 0), pattern(7, LONG).into(), Options::new());
            assert_even(shares(&network, || drop(from.outcome(write()).unwrap())), &[0, 1, 2]);
            assert_pattern(&to.contents(region), 7, LONG);
            let read = || from.read(to, (&remote, 0), vec![0; LONG].into(), Options::new());
            let check = || assert_pattern(from.outcome(read()).unwrap().bytes(), 7, LONG);
            // A read in packets is copied from its region, and copies keep to the lead.
            let rails: &[_] = if matches!(link, Link::Lossy(_)) { &[0] } else { &[0, 1, 2] };
            assert_even(shares(&network, check), rails);
        }
    }
}

#[test]
fn ends_with_different_counts_use_the_rails_that_both_have() {
    for link in LINKS {
        for (counts, shared) in
            [(&[3, 2], &[0, 1][..]), (&[2, 3], &[0, 1]), (&[2, 0], &[0]), (&[0, 2], &[0])]
        {
            let (_rig, network, [a, b]) = pair(link, counts);
            assert_even(shares(&network, || a.deliver(&b, LONG)), shared);
            assert_even(shares(&network, || b.deliver(&a, LONG)), shared);
        }
    }
}

#[test]
fn a_batch_is_flushed_on_every_rail_by_polling_alone() {
    for link in LINKS {
        let (_rig, network, [a, b]) = pair(link, &[2]);
        let (_, remote) = b.expose(vec![0; 17 << 12]);
        for count in [10, 15, 16, 17] {
            let shares = shares(&network, || {
                for page in 0..count {
                    let options = Options::new().data(page).more();
                    a.write(&b, (&remote, page << 12), pattern(page, 4096).into(), options)
                        .unwrap();
                }
                let arrived = b.successes(count as usize);
                assert!(arrived.iter().all(|done| done.kind == OperationKind::Immediate));
                let pages = arrived.iter().fold(0, |pages, done| pages | 1 << done.data.unwrap());
                assert_eq!(pages, (1 << count) - 1);
                a.successes(count as usize);
            });
            // The first batch finds out the second rail's key. Packets this short keep to the lead.
            if count > 10 && !matches!(link, Link::Lossy(_)) {
                assert_even(shares, &[0, 1]);
            }
        }
    }
}

#[test]
fn a_failed_rail_fails_its_own_operations_and_is_left_out_until_it_heals() {
    for link in LINKS {
        let (rig, network, [a, b]) = pair(link, &[3]);
        let (_, remote) = b.expose(vec![0; LONG]);
        let write = || a.write(&b, (&remote, 0), pattern(1, LONG).into(), Options::new());
        a.outcome(write()).unwrap();
        network.partition(1, 11);
        write().unwrap();
        a.deliver(&b, 8);
        assert_eq!(a.failure(), Error::Peer(PeerFault::Silent), "{link:?}");
        assert_even(shares(&network, || drop(a.outcome(write()).unwrap())), &[0, 2]);
        assert_eq!((a.try_event(), b.try_event()), (None, None));

        network.heal(1, 11);
        for _ in 0..2 {
            rig.run_for(11 * SECOND);
            a.outcome(write()).unwrap();
        }
        assert_even(shares(&network, || a.deliver(&b, LONG)), &[0, 1, 2]);
        assert_even(shares(&network, || b.deliver(&a, LONG)), &[0, 1, 2]);
    }
}

fn hear_of_loss(a: &Node, b: &Node) {
    assert_eq!(a.try_inject(a.peer(b), None, &[], Options::new()), Err(PeerFault::Lost.into()));
}

#[test]
fn a_failed_lead_fails_its_peer_and_later_operations_use_the_rest() {
    for link in LINKS {
        let (rig, network, [a, b]) = pair(link, &[3]);
        network.partition(0, 10);
        a.send(&b, 1, pattern(1, LONG));
        assert_eq!(a.failure(), Error::Peer(PeerFault::Silent), "{link:?}");
        hear_of_loss(&a, &b);
        a.deliver(&b, 8);
        b.deliver(&a, 8);
        rig.settle();
        assert_even(shares(&network, || a.deliver(&b, LONG)), &[1, 2]);
    }
}

#[test]
fn a_peer_whose_first_rail_has_always_been_down_is_reached_on_the_second() {
    for link in LINKS {
        let fabric = OnRails::new(Simulated::clean, link, &[2]);
        fabric.plain.network.partition(0, 10);
        let [a, b] = Rig::new(fabric).nodes();
        a.deliver(&b, LONG);
        b.deliver(&a, LONG);
    }
}

#[test]
fn a_peer_that_restarts_is_told_again_which_rail_leads() {
    let (rig, network, [a, b]) = pair(EFA, &[2]);
    network.partition(0, 10);
    a.send(&b, 1, pattern(1, LONG));
    a.failure();
    hear_of_loss(&a, &b);
    a.deliver(&b, 8);
    network.heal(0, 10);
    rig.run_for(2 * SECOND);
    let number = b.number;
    b.kill();
    let b = rig.restart(number, &LIMITS);
    b.deliver(&a, 8);
    a.deliver(&b, 8);
}

#[test]
fn a_late_detour_does_not_reset_a_session() {
    let fabric = OnRails::new(Simulated::clean, EFA, &[2]);
    let network = fabric.plain.network.clone();
    let rig = Rig::new(fabric);
    let [a, b, c] = rig.nodes();
    // Once its first rail has failed, `a` dials on the second.
    a.deliver(&c, 8);
    network.partition(0, 20);
    a.send(&c, 1, pattern(1, LONG));
    a.failure();
    network.hold(1, 11, 1);
    a.send(&b, 1, vec![0; 8]);
    let peer = b.peer(&a);
    b.domain().reach(b.endpoint, peer).unwrap();
    b.receive(Match::tag(2).from(peer), 8);
    rig.run_for(SECOND / 10);
    assert_eq!(network.release(1, 11), 1);
    a.success();
    a.send(&b, 2, vec![0; 8]);
    a.success();
    b.success();
}

/// A card without connections sends on a rail whether or not the receiver still knows the sender.
#[test]
fn a_join_does_not_outlive_the_peers_record_of_it() {
    let fabric = OnRails::new(Simulated::clean, EFA, &[2]);
    let network = fabric.plain.network.clone();
    let rig = Rig::new(fabric);
    let [a, b] = rig.nodes();
    // They meet and join by a repeated greeting, and part while the first one is still on its way.
    network.hold(10, 0, 2);
    let peers = [a.peer(&b), b.peer(&a)];
    b.domain().reach(b.endpoint, peers[1]).unwrap();
    rig.run_for(SECOND * 6 / 10);
    a.domain().remove(peers[0]).unwrap();
    b.domain().remove(peers[1]).unwrap();
    rig.run_for(SECOND / 5);
    assert_eq!(network.release(10, 0), 2);
    rig.run_for(SECOND);

    for (from, to) in [(&a, &b), (&b, &a)] {
        let (_, remote) = to.expose(vec![0; 4096]);
        // The first batch finds out the second rail's key, if that rail counts as joined.
        for _ in 0..2 {
            for data in 0..8 {
                from.write(to, (&remote, 0), vec![1; 4096].into(), Options::new().data(data))
                    .unwrap();
            }
            from.successes(8);
            to.successes(8);
        }
    }
}

#[test]
fn a_dialler_is_told_that_a_peer_is_full() {
    for (link, counts) in [(Link::LOSSY, &[2][..]), (VERBS, &[2]), (VERBS, &[2, 2, 0])] {
        let (rig, mut limits) = (Rig::new(OnRails::new(Simulated::clean, link, counts)), LIMITS);
        limits.peers = 1;
        let full = rig.node(&limits);
        let [first, second] = rig.nodes();
        first.deliver(&full, 8);
        // A peer that is watched keeps its slot.
        let peer = full.peer(&first);
        full.domain().watch(peer, true).unwrap();
        second.send(&full, 1, vec![0; 8]);
        assert_eq!(second.failure(), PeerFault::Full.into(), "{link:?}");
    }
}

#[test]
fn a_dialler_on_a_rail_that_is_offered_for_joining_is_told_that_a_peer_is_full() {
    for link in [Link::LOSSY, VERBS] {
        let fabric = OnRails::new(Simulated::clean, link, &[2]);
        fabric.plain.network.partition(0, 20);
        let (rig, mut limits) = (Rig::new(fabric), LIMITS);
        limits.peers = 1;
        let full = rig.node(&limits);
        let [first, second] = rig.nodes();
        first.deliver(&full, 8);
        let peer = full.peer(&first);
        full.domain().watch(peer, true).unwrap();
        // More refusals than a rail has slots, so each must give its own back.
        second.configure(|it| it.retry_after = Duration::ZERO);
        for _ in 0..2 * LIMITS.peers {
            second.send(&full, 1, vec![0; 8]);
            assert_eq!(second.failure(), PeerFault::Full.into(), "{link:?}");
        }
        full.domain().watch(peer, false).unwrap();
        second.deliver(&full, 8);
    }
}

#[test]
fn what_a_sender_finished_on_any_rail_survives_its_close() {
    for link in [Link::LOSSY, VERBS] {
        let (rig, _, [a, b]) = pair(link, &[2]);
        let (_, remote) = b.expose(vec![0; 1 << 20]);
        let write =
            |page| a.write(&b, (&remote, 0), vec![1; 4096].into(), Options::new().data(page));
        a.outcome(write(0)).unwrap();
        b.success();
        // More than one poll takes, so the farewell on the lead would be read first.
        b.pause(matches!(link, Link::Reliable(_)));
        (0..40).for_each(|page| _ = write(page).unwrap());
        a.successes(40);
        a.domain().shut_down(a.endpoint, Instant::NEVER).unwrap();
        rig.settle();
        b.pause(false);
        b.successes(40);
        b.receive(Match::tag(1).from(b.peer(&a)), 8);
        assert!(matches!(b.failure(), Error::Peer(_)));
    }
}

#[test]
fn so_it_does_when_senders_that_lead_on_different_rails_close_together() {
    for has_hung_up in [false, true] {
        let (rig, network, [a, b]) = pair(VERBS, &[2]);
        let [c] = rig.nodes();
        network.partition(10 * c.number, 10 * b.number);
        c.deliver(&b, 8);
        network.heal(10 * c.number, 10 * b.number);
        rig.until_true("a join", || shares(&network, || c.deliver(&b, LONG))[0] > 30);
        let (_, remote) = b.expose(vec![0; 1 << 20]);
        let write = |from: &Node, page| {
            from.write(&b, (&remote, 0), vec![1; 4096].into(), Options::new().data(page)).unwrap()
        };
        for sender in [&a, &c] {
            write(sender, 0);
            sender.success();
            b.success();
        }
        b.pause(true);
        for sender in [&a, &c] {
            (0..10).for_each(|page| _ = write(sender, page));
            sender.successes(10);
            sender.domain().shut_down(sender.endpoint, Instant::NEVER).unwrap();
            rig.settle();
        }
        if has_hung_up {
            [a, c].into_iter().for_each(Node::kill);
            rig.settle();
        }
        b.pause(false);
        b.successes(20);
    }
}

#[test]
fn keys_are_forgotten_with_their_region() {
    for link in [VERBS, EFA] {
        let (rig, _, [a, b]) = pair(link, &[2]);
        let (region, remote) = b.expose(vec![0; LONG]);
        let write =
            || a.outcome(a.write(&b, (&remote, 0), pattern(1, LONG).into(), Options::new()));
        write().unwrap();
        b.domain().revoke(region).unwrap();
        rig.settle();
        assert!(matches!(write(), Err(Error::Access(_))));
    }
}

#[test]
fn a_target_that_does_not_poll_is_still_written_to() {
    for link in [VERBS, EFA] {
        let (_rig, _, [a, b]) = pair(link, &[2]);
        let (region, remote) = b.expose(vec![0; LONG]);
        b.pause(true);
        a.outcome(a.write(&b, (&remote, 0), pattern(1, LONG).into(), Options::new())).unwrap();
        assert_pattern(&b.contents(region), 1, LONG);
    }
}

macro_rules! conformance {
    ($($name:ident: $link:expr;)*) => {$(
        mod $name {
            use super::*;
            cambric_tests::conformance_tests!(OnRails::new(Simulated::rough, $link, &[2]));
        }
    )*};
}

conformance! {
    sim_lossy: Link::LOSSY;
    sim_verbs: VERBS;
    sim_efa: EFA;
}

mod udp {
    use cambric::{Config, Transport};

    fn on_two_addresses() -> Config {
        let mut config = Config::new(Transport::Udp);
        config.set("rails", "127.0.0.1, 127.0.0.2").unwrap();
        config
    }

    cambric_tests::conformance_tests!(cambric_tests::linux(on_two_addresses()));
}
