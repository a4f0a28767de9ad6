//! The core without its default features, as a microcontroller has it. `make test-targets` runs this.

#![cfg(not(feature = "default"))]

use core::time::Duration;

use cambric_core::{
    Access, Atomic, AtomicOp, Buffer, Completion, Domain, EndpointKind, Error, Level, Limits,
    Match, Options, Peer, ReadyEndpoint, RegionOptions,
};
use cambric_hal::Instant;
use cambric_hal_sim::{Heap, Network, Profile, Reliable};

struct Pair {
    network: Network,
    domains: [Domain<Reliable>; 2],
    own: [ReadyEndpoint; 2],
    /// The second, as the first knows it.
    peer: Peer,
}

impl Pair {
    fn new(profile: Profile) -> Self {
        let network = Network::new(1);
        let mut domains =
            [1, 2].map(|seed| Domain::new(Heap::leak(), &Limits::SMALL, seed).unwrap());
        let own =
            [0, 1].map(|i| domains[i].open_ready(network.reliable(i as u64, profile)).unwrap());
        let address = domains[1].address(own[1].endpoint).unwrap();
        let peer = domains[0].insert(own[0].addresses, &address).unwrap();
        Self { network, domains, own, peer }
    }

    fn completion(&mut self, side: usize) -> Completion {
        for _ in 0..100_000 {
            self.domains.iter_mut().for_each(|domain| _ = domain.poll(self.network.now(), 8));
            if let Some(done) =
                self.domains[side].next_completion(self.own[side].completions).unwrap()
            {
                return done;
            }
            self.network.advance(Duration::from_micros(10));
        }
        panic!("nothing completed");
    }

    fn receive(&mut self, tag: u64) {
        let (endpoint, room) = (self.own[1].endpoint, vec![0; 200_000].leak());
        self.domains[1]
            .receive(endpoint, Match::tag(tag), room, Options::new().context(tag))
            .unwrap();
    }

    fn send(&mut self, tag: u64, len: usize, level: Level) {
        let (endpoint, bytes) = (self.own[0].endpoint, vec![tag as u8; len].leak());
        self.domains[0].send(endpoint, self.peer, tag, bytes, Options::new().level(level)).unwrap();
        assert_eq!(self.completion(0).result, Ok(()));
    }
}

#[test]
fn messages_are_matched_beyond_the_front_of_either_queue() {
    let mut pair = Pair::new(Profile::ORDERED);
    (0..7).for_each(|tag| pair.receive(tag));
    for (tag, len) in (0..7).rev().zip([0, 8, 33, 1000, 5000, 70_000, 200_000]) {
        pair.send(tag, len, Level::Inject);
        let done = pair.completion(1);
        assert_eq!((done.context, done.bytes()), (tag, &vec![tag as u8; len][..]));
    }
    (0..6).for_each(|tag| pair.send(tag, 8, Level::Transmit));
    for tag in (0..6).rev() {
        pair.receive(tag);
        assert_eq!(pair.completion(1).bytes(), [tag as u8; 8]);
    }
}

#[test]
#[cfg(feature = "accesses")]
fn writes_atomics_and_reads_go_in_packets() {
    let mut pair = Pair::new(Profile::ORDERED);
    let (endpoint, peer, plain) = (pair.own[0].endpoint, pair.peer, Options::new());
    let memory = zerocopy::IntoBytes::as_mut_bytes(vec![0_u64; 4096].leak());
    let region = pair.domains[1].register(memory, RegionOptions::new(Access::all())).unwrap();
    let at = (&pair.domains[1].describe(region, pair.own[1].endpoint).unwrap(), 0);

    pair.domains[0].write(endpoint, peer, at, vec![1; 32_768].leak(), plain).unwrap();
    assert_eq!(pair.completion(0).result, Ok(()));
    let add = Atomic::fetch(AtomicOp::Sum, &[2_u8]);
    pair.domains[0].atomic(endpoint, peer, at, add, Buffer::empty(), plain).unwrap();
    assert_eq!(pair.completion(0).data, Some(1));
    pair.domains[0].read(endpoint, peer, at, vec![0; 3].leak(), plain).unwrap();
    assert_eq!(pair.completion(0).bytes(), [3, 1, 1]);
}

#[test]
fn what_is_not_built_is_refused_by_its_features_name() {
    let mut pair = Pair::new(Profile::EFA);
    let (endpoint, plain, domain) = (pair.own[0].endpoint, Options::new(), &mut pair.domains[0]);
    let device = pair.network.reliable(2, Profile::ORDERED);
    let (room, mut options) = (vec![0; 8].leak(), domain.options(endpoint).unwrap());
    options.tally_immediates = true;
    let region = domain.register(vec![0; 8].leak(), RegionOptions::new(Access::all())).unwrap();
    let (at, peer) = ((&domain.describe(region, endpoint).unwrap(), 0), pair.peer);
    let (timed, sum) = (plain.deadline(Instant::NEVER), Atomic::apply(AtomicOp::Sum, &[1_f32]));
    domain.inject(endpoint, pair.peer, 0, b"", plain).unwrap();
    let refusals = [
        #[cfg(not(feature = "accesses"))]
        ("accesses", domain.inject_write(endpoint, peer, at, b"x", plain).unwrap_err()),
        (
            "bulk",
            domain.receive_many(endpoint, Match::any_tag(), room, 1, plain).unwrap_err().error,
        ),
        ("bulk", domain.scatter(endpoint, &[], Buffer::empty(), plain).unwrap_err().error),
        ("bulk", domain.set_options(endpoint, options).unwrap_err()),
        ("connections", domain.open_endpoint(device, EndpointKind::Listener).unwrap_err()),
        ("counters", domain.open_counter().unwrap_err()),
        ("deadlines", domain.send(endpoint, peer, 0, Buffer::empty(), timed).unwrap_err().error),
        (
            "deadlines",
            domain.receive(endpoint, Match::tag(0), Buffer::empty(), timed).unwrap_err().error,
        ),
        (
            "floats",
            domain.atomic(endpoint, peer, at, sum, Buffer::empty(), plain).unwrap_err().error,
        ),
        ("rdma", pair.completion(0).result.unwrap_err()),
    ];
    for (feature, error) in refusals {
        assert!(matches!(error, Error::Unsupported(why) if why.contains(feature)), "{error}");
    }
}
