//! Altered and made-up packets into an endpoint that is talking to a real peer. Whatever they say,
//! read-only memory stays as it was, and closing returns every buffer and empties every pool.
#![no_main]

use std::time::Duration;

use cambric_core::{
    Access, Atomic, AtomicOp, Domain, Level, Limits, Match, Options, Peer, ReadyEndpoint, Region,
    RegionOptions, RemoteRegion,
};
use cambric_fuzz::{HEAP, Script};
use cambric_hal_sim::{Naming, Network, Profile, Reliable};

struct Node {
    domain: Domain<Reliable>,
    own: ReadyEndpoint,
    regions: [Region; 2],
    unfinished: usize,
}

impl Node {
    fn new(device: Reliable, seed: u128) -> Self {
        let mut domain = Domain::new(*HEAP, &Limits::SMALL, seed).unwrap();
        let own = domain.open_ready(device).unwrap();
        let regions = [Access::READ, Access::all()]
            .map(|access| domain.register(vec![7; 2048], RegionOptions::new(access)).unwrap());
        Self { domain, own, regions, unfinished: 0 }
    }

    fn meet(&mut self, other: &mut Self) -> (Peer, [RemoteRegion; 2]) {
        let (domain, endpoint) = (&mut other.domain, other.own.endpoint);
        let peer = self.domain.insert(self.own.addresses, &domain.address(endpoint).unwrap());
        (peer.unwrap(), other.regions.map(|region| domain.describe(region, endpoint).unwrap()))
    }

    fn post(&mut self, (peer, regions): &(Peer, [RemoteRegion; 2]), script: &mut Script<'_>) {
        let (domain, own, peer) = (&mut self.domain, self.own.endpoint, *peer);
        let (action, bits, buffer) = (script.byte(), script.byte(), vec![1; script.size()]);
        let has = |bit: u8| bits >> bit & 1 != 0;
        let options = Options::new().level(if has(0) { Level::Delivery } else { Level::Inject });
        let options = if has(1) { options.data(9) } else { options };
        let wanted = if has(2) { Match::any_tag() } else { Match::untagged() };
        let region = regions[usize::from(has(3))];
        // Without the device's key, the access goes in packets.
        let region = if has(4) { region } else { RemoteRegion::from_key(region.key(), 0) };
        let (target, add) = ((&region, 8), Atomic::fetch(AtomicOp::Sum, &[1u64; 6]));
        let posted = match action % 7 {
            0 => domain.send(own, peer, has(2).then_some(5), buffer, options),
            1 => domain.receive(own, wanted, buffer, options),
            2 => domain.receive_many(own, wanted, buffer, 16, options),
            3 => domain.write(own, peer, target, buffer, options),
            4 => domain.read(own, peer, target, buffer, options),
            5 => domain.atomic(own, peer, target, add, buffer, options),
            _ => match domain.claim(own, wanted).unwrap() {
                Some((claim, _)) => domain.receive_claimed(claim, buffer, options),
                None => return,
            },
        };
        self.unfinished += usize::from(posted.is_ok());
    }

    fn take_completions(&mut self) {
        while let Some(done) = self.domain.next_completion(self.own.completions).unwrap() {
            let was_posted =
                done.offset.is_none() && done.kind != cambric_core::OperationKind::Immediate;
            self.unfinished -= usize::from(was_posted);
        }
    }

    fn close(mut self, network: &Network) {
        self.domain.close_endpoint(self.own.endpoint).unwrap();
        self.take_completions();
        assert_eq!(self.unfinished, 0, "operations never completed");
        let [read_only, _] = self.regions.map(|region| self.domain.revoke(region).unwrap());
        assert_eq!(*read_only, [7; 2048]);
        let (device, kind) = (network.reliable(9, Profile::ORDERED), Default::default());
        let witness = self.domain.open_endpoint(device, kind).unwrap();
        let left = self.domain.stats(witness).unwrap();
        let operations = [left.sends, left.receives, left.pieces, left.responses];
        let storage = [left.peers, left.injects, left.unexpected_messages, left.unexpected_chunks];
        assert!(operations.iter().chain(&storage).all(|pool| pool.in_use == 0), "{left:?}");
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (mut script, network) = (Script(input), Network::new(1));
    network.keep_trace(64);
    let efa = Profile { naming: Naming::Efa, ..Profile::EFA };
    let profile =
        Profile { max_packet: 600, ..[Profile::ORDERED, efa][usize::from(script.byte() & 1)] };
    let [mut ours, mut theirs] =
        [0, 1].map(|node| Node::new(network.reliable(node, profile), node.into()));
    let (their_side, our_side) = (ours.meet(&mut theirs), theirs.meet(&mut ours));
    let pass = |nodes: [&mut Node; 2], time| {
        network.advance(time);
        for node in nodes {
            node.domain.poll(network.now(), 64);
        }
    };
    if script.byte() % 4 != 1 {
        theirs.domain.reach(theirs.own.endpoint, our_side.0).unwrap();
        (0..6).for_each(|_| pass([&mut ours, &mut theirs], Duration::from_micros(10)));
    }
    while let Some(step) = script.step(9) {
        match step {
            0 => ours.post(&their_side, &mut script),
            1 => theirs.post(&our_side, &mut script),
            2 => network.inject((script.byte() % 2 + 1).into(), 0, script.bytes()),
            3 | 4 => network.inject(1, 0, &script.altered_packet(&network, 1)),
            5 => network.hold(1, 0, usize::from(script.byte() % 4)),
            6 => drop(network.release(1, 0)),
            7 => ours.take_completions(),
            _ => pass([&mut ours, &mut theirs], Duration::from_micros(10 << (script.byte() % 20))),
        }
    }
    (0..3).for_each(|_| pass([&mut ours, &mut theirs], Duration::from_micros(10)));
    ours.close(&network);
    theirs.close(&network);
});
