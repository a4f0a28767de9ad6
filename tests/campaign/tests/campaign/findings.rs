//! Faults that the campaign found, each brought about directly, since a seed's meaning changes
//! with the engine.

use std::time::Duration;

use cambric_core::link::{NearFar, NearFarConfig, Rails, RailsConfig, Reliable, ReliableConfig};
use cambric_core::{
    Address, Binding, EndpointKind, EndpointOptions, Error, Event, Instant, Level, Match,
    OperationKind, Options, PeerFault, Scatter, Wait,
};
use cambric_hal::{Device, Path};
use cambric_hal_sim::{Interface, Naming, Network, Profile};
use cambric_tests::{Domain, Erased, Fabric, LIMITS, Link, Rig, Simulated};

/// Too long for a request to carry.
const LONG: usize = 100_000;

fn rig(link: Link) -> (Rig, Network) {
    let fabric = Simulated::clean(link);
    let network = fabric.network.clone();
    (Rig::new(fabric), network)
}

#[test]
fn all_that_waits_behind_several_fences_ends_with_its_connection() {
    let [a, b] = rig(Link::ORDERED).0.nodes();
    a.reach(&b);
    let (plain, fenced) = (Options::new(), Options::new().fence());
    for options in [plain.level(Level::Delivery), fenced, plain, fenced, plain] {
        a.send_with(&b, 1, vec![0; 8], options);
    }
    a.assert_quiet();
    b.kill();
    (0..5).for_each(|_| assert_eq!(a.failure(), PeerFault::Dead.into()));
}

#[test]
fn removing_a_peer_fails_what_is_deferred_for_it() {
    let [a, b] = rig(Link::ORDERED).0.nodes();
    let (peer, trigger) = (a.peer(&b), a.domain().open_counter().unwrap());
    let deferred = Options::new().after(trigger, 1);
    a.send_with(&b, 1, vec![0; 8], deferred);
    a.receive_with(Match::any_tag().from(peer), vec![0; 8].into(), deferred);
    a.domain().remove(peer).unwrap();
    assert_eq!([a.failure(), a.failure()], [PeerFault::Removed.into(); 2]);
}

#[test]
fn a_send_that_moves_to_the_peers_own_connection_leaves_at_once() {
    let (rig, _) = rig(Link::ORDERED);
    let a = rig.node(&LIMITS);
    let absent = a.domain().insert(a.addresses, &Address::new(Path::Node(1))).unwrap();
    a.try_send(absent, None, vec![0; 8].into(), Options::new()).unwrap();
    rig.run_for(Duration::from_millis(300));
    let (b, start) = (rig.node(&LIMITS), rig.now());
    b.reach(&a);
    a.success();
    assert!(rig.now().since(start) < Duration::from_millis(110), "it outlasted the longest rest");
}

#[test]
fn a_refusal_ends_for_a_domain_that_is_polled_only_when_it_asks() {
    let [a, b] = rig(Link::ORDERED).0.nodes();
    let peer = a.peer(&b);
    a.send_with(&b, 1, vec![0; 8], Options::new().level(Level::Delivery));
    a.assert_quiet();
    b.kill();
    assert_eq!(a.failure(), PeerFault::Dead.into());
    let mut domain = a.domain();
    assert_eq!(domain.reach(a.endpoint, peer), Err(Error::Peer(PeerFault::Dead)));
    while let Wait::Until(time) = domain.prepare_wait()
        && time != Instant::NEVER
    {
        domain.poll(time, 64);
    }
    assert_eq!(domain.reach(a.endpoint, peer), Ok(None));
}

#[test]
fn a_stock_peers_immediate_may_overtake_its_handshake() {
    let (rig, network) = rig(Link::Reliable(Profile { naming: Naming::Efa, ..Profile::EFA }));
    let [ours, stock] = rig.nodes();
    let (_, region) = ours.expose(vec![0; 64]);
    network.hold(ours.number, stock.number, 2);
    stock.write(&ours, (&region, 0), vec![1; 64].into(), Options::new().data(7)).unwrap();
    rig.settle();
    // A handshake without extensions makes the writer behave as libfabric does.
    let connid = ours.address.incarnation().unwrap().get();
    let handshake = [0x8000_0409, 4, 0x6b, 0, connid, 0].map(u32::to_le_bytes);
    network.hold(stock.number, ours.number, 1);
    network.inject(ours.number, stock.number, handshake.as_flattened());
    stock.success();
    network.release(stock.number, ours.number);
    let done = ours.success();
    assert_eq!((done.kind, done.data), (OperationKind::Immediate, Some(7)));
}

#[test]
fn an_empty_part_of_a_scatter_brings_its_immediate() {
    let [a, b] = rig(Link::EFA).0.nodes();
    let (peer, (_, region)) = (a.peer(&b), b.expose(vec![0; 64]));
    let parts = [0..0, 0..64].map(|bytes| Scatter::new(bytes, peer, (&region, 0)));
    a.domain().scatter(a.endpoint, &parts, vec![1; 64], Options::new().data(7)).unwrap();
    a.success();
    assert_eq!(b.success().len + b.success().len, 64);
}

#[test]
fn a_multi_receive_without_pieces_lets_no_message_overtake() {
    let ((rig, _), mut limits) = (rig(Link::ORDERED), LIMITS);
    limits.pieces = 1;
    let (a, b) = (rig.node(&LIMITS), rig.node(&limits));
    b.domain().receive_many(b.endpoint, Match::tag(1), vec![0; 64], 1, Options::new()).unwrap();
    let any = b.receive(Match::any_tag(), 8);
    for (tag, byte) in [(1, 1), (1, 2), (2, 3)] {
        a.inject(&b, tag, &[byte]);
    }
    rig.settle();
    let [_piece, whole] = [b.success(), b.success()];
    assert_eq!((whole.operation, whole.bytes()), (any, &[2][..]));
}

#[test]
fn a_dial_that_runs_out_of_time_on_the_near_path_fails_with_its_peer() {
    let (rig, network) = rig(Link::ORDERED);
    let near = network.reliable(1, Profile { naming: Naming::Shm, ..Profile::ORDERED });
    let config = ReliableConfig::small(near.address().incarnation().unwrap(), 1);
    let far = Reliable::new(rig.heap(), network.lossy(2, Interface::ETHERNET), &config).unwrap();
    // SAFETY: the simulator and the link report only the tokens that they hold.
    #[allow(unsafe_code)]
    let both = unsafe { NearFar::new(rig.heap(), near, far, NearFarConfig::new(4)) }.unwrap();
    let mut domain = Domain::new(rig.heap(), &LIMITS, 1).unwrap();
    let (own, mut options) =
        (domain.open_ready(Erased::new(both)).unwrap(), EndpointOptions::DEFAULT);
    options.connect_timeout = Duration::ZERO;
    domain.set_options(own.endpoint, options).unwrap();
    let absent = Address::new(Path::Node(3)).with_path(Path::Shm { host: 1, name: 4 }).unwrap();
    let peer = domain.insert(own.addresses, &absent).unwrap();
    domain.send(own.endpoint, peer, 1, vec![0; 8], Options::new()).unwrap();
    network.advance(Duration::from_millis(1));
    domain.poll(network.now(), 64);
    let done = domain.next_completion(own.completions).unwrap().unwrap();
    assert_eq!(done.result, Err(PeerFault::Unreachable.into()));
}

#[test]
fn a_write_that_times_out_keeps_the_credit_for_an_immediate_that_never_lands() {
    let ((rig, network), mut limits) = (rig(Link::EFA), LIMITS);
    limits.unexpected_messages = 0;
    let (a, b) = (rig.node(&LIMITS), rig.node(&limits));
    let (region, remote) = b.expose(vec![0; 64]);
    b.domain().revoke(region).unwrap();
    a.deliver(&b, 8);
    // The first never leaves, and the second is refused after its deadline.
    for is_jammed in [true, false] {
        rig.settle();
        network.jam(a.number, is_jammed);
        network.hold(a.number, b.number, 1);
        let options = Options::new().data(7).deadline(rig.now() + Duration::from_millis(1));
        a.write(&b, (&remote, 0), vec![1; 64].into(), options).unwrap();
        rig.settle();
        network.jam(a.number, false);
        network.release(a.number, b.number);
        assert_eq!(a.failure(), Error::TimedOut);
        a.deliver(&b, 8);
    }
}

#[test]
fn the_connection_with_an_earlier_incarnation_ends_unprompted() {
    let (rig, _) = rig(Link::LOSSY);
    let [a, b] = rig.nodes();
    b.deliver(&a, 8);
    rig.settle();
    let number = b.number;
    b.kill();
    let b = rig.restart(number, &LIMITS);
    b.deliver(&a, 8);
    rig.until_true("the old connection to end", || a.stats().peers.in_use < 2);
}

#[test]
fn a_write_that_times_out_while_told_to_ask_again_loses_no_credit() {
    let ((rig, network), mut limits) = (rig(Link::ORDERED), LIMITS);
    (limits.responses, limits.unexpected_messages) = (1, 0);
    let ([a, hog], b) = (rig.nodes(), rig.node(&limits));
    let (_, remote) = b.expose(vec![0; LONG]);
    hog.write(&b, (&remote, 0), vec![1; LONG].into(), Options::new()).unwrap();
    rig.until_true("the write to be taken up", || b.stats().responses.in_use == 1);
    hog.pause(true);
    a.reach(&b);
    rig.settle();
    network.hold(b.number, a.number, 1);
    let options = Options::new().data(7).deadline(rig.now() + Duration::from_millis(1));
    a.write(&b, (&remote, 0), vec![1; LONG].into(), options).unwrap();
    assert_eq!(a.failure(), Error::TimedOut);
    network.release(b.number, a.number);
    a.deliver(&b, 8);
}

#[test]
fn asking_again_does_not_starve_the_access_that_is_being_served() {
    let (rig, _) = rig(Link::Reliable(Profile { send_depth: 1, ..Profile::ORDERED }));
    let mut limits = LIMITS;
    limits.responses = 1;
    let (a, b) = (rig.node(&LIMITS), rig.node(&limits));
    let (_, remote) = b.expose(vec![0; LONG]);
    for _ in 0..4 {
        let options = Options::new().deadline(rig.now() + Duration::from_millis(100));
        a.write(&b, (&remote, 0), vec![1; LONG].into(), options).unwrap();
    }
    a.successes(4);
}

#[test]
fn a_stale_offer_cannot_leave_two_ends_with_different_tokens() {
    let (rig, network) = rig(Link::EFA);
    let [a, b] = rig.nodes();
    let (a_to_b, b_to_a) = (a.peer(&b), b.peer(&a));
    // `a` gives up a dial whose offer is delayed.
    network.hold(a.number, b.number, 1);
    a.domain().reach(a.endpoint, a_to_b).unwrap();
    a.domain().remove(a_to_b).unwrap();
    rig.settle();
    // `b` dials and agrees, and answers the stale offer before `a` has heard that.
    b.domain().reach(b.endpoint, b_to_a).unwrap();
    network.hold(b.number, a.number, 1);
    rig.settle();
    network.release(a.number, b.number);
    network.hold(a.number, b.number, 1);
    for (from, to) in [(&b, &a), (&a, &b)] {
        rig.settle();
        network.release(from.number, to.number);
    }
    rig.settle();
    b.deliver(&a, 8);
}

#[test]
fn a_restart_lets_nothing_overtake_what_waits_for_a_dial() {
    let (rig, network) = rig(Link::ORDERED);
    let [a, b] = rig.nodes();
    let (name, number) = (Address::new(b.address.identity()), b.number);
    let peer = a.domain().insert(a.addresses, &name).unwrap();
    b.kill();
    let b = rig.restart(number, &LIMITS);
    network.hold(a.number, b.number, 1);
    a.try_inject(peer, Some(1), &[], Options::new()).unwrap();
    b.reach(&a);
    rig.settle();
    a.try_inject(peer, Some(2), &[], Options::new()).unwrap();
    rig.settle();
    network.release(a.number, b.number);
    assert_eq!(b.await_unexpected(Match::any_tag()).tag, Some(1));
}

#[test]
fn a_message_has_not_arrived_while_an_earlier_one_is_missing() {
    let (rig, network) = rig(Link::EFA);
    let [a, b] = rig.nodes();
    a.deliver(&b, 8);
    network.hold(a.number, b.number, 1);
    a.inject(&b, 1, &[]);
    a.send_with(&b, 2, vec![0; 8], Options::new().level(Level::Transmit));
    a.assert_quiet();
    network.release(a.number, b.number);
    a.success();
}

#[test]
fn a_receive_that_has_declined_to_read_outlasts_its_deadline() {
    let (rig, network) = rig(Link::EFA);
    let [a, b] = rig.nodes();
    network.limit_registrations(b.number, Some(0));
    a.send(&b, 1, vec![0; 2 * LONG]);
    b.await_unexpected(Match::any_tag());
    network.hold(a.number, b.number, 1);
    let options = Options::new().deadline(rig.now() + Duration::from_millis(1));
    b.receive_with(Match::any_tag(), vec![0; 2 * LONG].into(), options);
    rig.run_for(Duration::from_millis(10));
    network.release(a.number, b.number);
    assert_eq!([a.success().len, b.success().len], [2 * LONG; 2]);
}

#[test]
fn dials_that_hold_the_slots_which_they_wait_for_end() {
    let ((rig, _), mut limits) = (rig(Link::EFA), LIMITS);
    limits.peers = 1;
    let ring = [(); 3].map(|()| rig.node(&limits));
    (0..3).for_each(|at| _ = ring[at].send(&ring[(at + 1) % 3], 1, vec![0; 8]));
    let results = ring.each_ref().map(|node| node.next().result);
    assert!(results.contains(&Err(PeerFault::Full.into())), "{results:?}");
}

#[test]
fn closing_endpoints_that_dial_each_other_in_a_ring_end() {
    let ring: [_; 3] = rig(Link::EFA).0.nodes();
    for (at, node) in ring.iter().enumerate() {
        node.send(&ring[(at + 1) % 3], 1, vec![0; 8]);
        node.domain().shut_down(node.endpoint, Instant::NEVER).unwrap();
    }
    ring.iter().for_each(|node| assert_eq!(node.failure(), PeerFault::Unreachable.into()));
}

#[test]
fn a_restarted_peers_address_is_taken_though_another_endpoint_has_an_old_connection() {
    let (rig, _) = rig(Link::Reliable(Profile { naming: Naming::Efa, ..Profile::EFA }));
    let [a, b] = rig.nodes();
    let (peer, number, mut domain) = (a.peer(&b), b.number, a.domain());
    let other = domain.open_endpoint(rig.device(), EndpointKind::Reliable).unwrap();
    let queues = [Binding::Sends(a.completions), Binding::Receives(a.completions)];
    for binding in queues.into_iter().chain([Binding::Addresses(a.addresses)]) {
        domain.bind(other, binding).unwrap();
    }
    domain.enable(other).unwrap();
    drop(domain);
    rig.until("a handshake", || a.domain().reach(other, peer).unwrap());
    rig.run_for(Duration::from_secs(1));
    b.kill();
    let b = rig.restart(number, &LIMITS);
    a.try_send(peer, None, vec![0; 8].into(), Options::new()).unwrap();
    assert_eq!(a.failure(), PeerFault::Restarted.into());
    a.deliver(&b, 8);
}

#[test]
fn a_dead_incarnations_late_handshake_is_not_a_restart() {
    let (rig, network) = rig(Link::ORDERED);
    let [a, b] = rig.nodes();
    let (peer, number) = (b.peer(&a), b.number);
    b.domain().reach(b.endpoint, peer).unwrap();
    network.hold(number, a.number, 1);
    rig.settle();
    network.power_off(number);
    b.kill();
    let b = rig.restart(number, &LIMITS);
    b.deliver(&a, 8);
    while a.try_event().is_some() {}
    network.release(number, a.number);
    rig.settle();
    assert!(a.try_event().is_none());
    a.deliver(&b, 8);
}

#[test]
fn asking_again_does_not_starve_our_answers_to_that_peer() {
    let (rig, _) = rig(Link::Reliable(Profile { send_depth: 1, ..Profile::ORDERED }));
    let mut limits = LIMITS;
    limits.responses = 1;
    let ([a, hog], b) = (rig.nodes(), rig.node(&limits));
    let [(_, at_a), (_, at_b)] = [&a, &b].map(|node| node.expose(vec![0; LONG]));
    hog.write(&b, (&at_b, 0), vec![1; LONG].into(), Options::new()).unwrap();
    rig.until_true("the write to be taken up", || b.stats().responses.in_use == 1);
    hog.pause(true);
    a.reach(&b);
    a.read(&b, (&at_b, 0), vec![0; LONG].into(), Options::new()).unwrap();
    let options = Options::new().deadline(rig.now() + Duration::from_millis(100));
    b.read(&a, (&at_a, 0), vec![0; LONG].into(), options).unwrap();
    b.success();
}

#[test]
fn a_writer_finds_out_that_its_target_has_forgotten_it() {
    let (rig, network) = rig(Link::Reliable(Profile { naming: Naming::Efa, ..Profile::EFA }));
    let [a, b] = rig.nodes();
    a.configure(|options| options.retry_after = Duration::ZERO);
    a.deliver(&b, 8);
    rig.run_for(Duration::from_secs(1));
    // `b` gives `a` up in an outage of which `a` knows nothing.
    network.partition(a.number, b.number);
    b.send_with(&a, 1, vec![0; 8], Options::new().level(Level::Delivery));
    b.failure();
    network.heal(a.number, b.number);

    let (_, remote) = b.expose(vec![0; 8]);
    let write =
        |data| a.outcome(a.write(&b, (&remote, 0), vec![1; 8].into(), Options::new().data(data)));
    // The card finishes the first, though its immediate is dropped.
    assert!(matches!(write(1), Err(Error::Peer(_))));
    assert!(matches!(a.try_event(), Some(Event::PeerDown { .. })));
    assert_eq!(write(2).err(), Some(PeerFault::Lost.into()));
    write(3).unwrap();
    assert_eq!(b.success().data, Some(3));
}

/// Two rails without connections for each node. The second is at its number plus 100.
struct TwoRails(Simulated, Profile);

impl Fabric for TwoRails {
    fn open(&mut self, node: u64) -> Erased {
        let incarnation = Some(cambric_hal::Incarnation::from_seed(node));
        let rails =
            [node, node + 100].map(|at| self.0.network.reliable_as(at, self.1, incarnation));
        let config = RailsConfig::new(LIMITS.peers, node);
        Erased::new(Rails::new(cambric_hal_sim::Heap::leak(), rails, &config).unwrap())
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
}

#[test]
fn asking_for_a_revoked_keys_other_rails_leaves_the_write_room_to_be_refused() {
    let mut shallow = Profile::EFA;
    shallow.send_depth = 1;
    let rig = Rig::new(TwoRails(Simulated::clean(Link::EFA), shallow));
    let [a] = rig.nodes();
    a.deliver(&a, LONG);
    let (region, remote) = a.expose(vec![0; 8]);
    a.domain().revoke(region).unwrap();
    let written = a.write(&a, (&remote, 0), vec![1; 8].into(), Options::new());
    assert_eq!(a.outcome(written).err(), Some(cambric_core::AccessFault::Key.into()));
}

#[test]
fn a_peer_that_leads_on_the_second_rail_answers_one_that_has_gone_back_to_the_first() {
    let fabric = Simulated::clean(Link::EFA);
    let (network, outage) = (fabric.network.clone(), Duration::from_secs(15));
    let rig = Rig::new(TwoRails(fabric, Profile::EFA));
    let [a, b] = rig.nodes();
    network.partition(0, 1);
    a.deliver(&b, 8);
    network.heal(0, 1);
    rig.run_for(outage);
    a.deliver(&b, LONG);

    // Only the sender notices this.
    network.partition(100, 101);
    a.inject(&b, 1, &[]);
    rig.run_for(outage);
    network.heal(100, 101);
    assert_eq!(a.try_inject(a.peer(&b), Some(1), &[], Options::new()), Err(PeerFault::Lost.into()));
    a.deliver(&b, 8);
}
