//! Listeners and connections: every attempt has one outcome, and every connection one end.

use std::time::Duration;

use cambric_core::{
    Binding, CompletionQueue, Domain, Endpoint, EndpointKind, EndpointOptions, Error, Event,
    EventQueue, Instant, Limits, Match, Options, PeerFault,
};
use cambric_hal_sim::Network;
use fastrand::Rng;

use crate::journal::{note, reach};
use crate::memory::pattern;
use crate::nic::Nic;
use crate::plan::{Dice, Plan};
use crate::site::Site;

const CLIENTS: usize = 4;
/// Clients are on the nodes below this, and each one's server is this far above it.
const LISTENER: usize = CLIENTS;
const SERVERS: usize = CLIENTS + 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Connecting,
    Connected,
    Ended(Error),
}

struct Side {
    domain: Domain<Nic>,
    endpoint: Endpoint,
    queue: CompletionQueue,
    events: EventQueue,
    state: State,
    /// Whether it has received the other end's message.
    has_heard: bool,
    unfinished: u32,
}

struct Scene<'a> {
    network: &'a Network,
    site: Site,
    plan: &'a Plan,
    rng: Rng,
    sides: [Option<Side>; SERVERS + CLIENTS],
    /// Whether ends have started to close, which excuses any failure.
    is_stormy: bool,
}

/// What a node says as it connects, accepts or rejects, and then as its message.
fn words(node: usize) -> Vec<u8> {
    [&[node as u8], pattern(node, node * 31)].concat()
}

impl Scene<'_> {
    fn open(&mut self, node: usize, kind: EndpointKind) -> &mut Side {
        let mut limits = Limits::SMALL;
        (limits.peers, limits.events, limits.scratch_bytes) = (8, 8, 4096);
        let nic = self.site.nic(node, self.plan, &mut self.rng);
        let mut domain = Domain::new(self.site.heap, &limits, self.rng.u64(..).into()).unwrap();
        domain.poll(self.network.now(), 1);
        let endpoint = domain.open_endpoint(nic, kind).unwrap();
        let (queue, events) =
            (domain.open_completion_queue().unwrap(), domain.open_event_queue().unwrap());
        for binding in [Binding::Sends(queue), Binding::Receives(queue), Binding::Events(events)] {
            domain.bind(endpoint, binding).unwrap();
        }
        let mut options = EndpointOptions::DEFAULT;
        (options.backlog, options.connect_timeout) =
            (self.rng.pick(&[1, 8]), Duration::from_secs(8));
        domain.set_options(endpoint, options).and_then(|()| domain.enable(endpoint)).unwrap();
        let unfinished = domain
            .receive(endpoint, Match::untagged(), vec![0; 300], Options::new())
            .is_ok()
            .into();
        self.sides[node].insert(Side {
            domain,
            endpoint,
            queue,
            events,
            state: State::Connecting,
            has_heard: false,
            unfinished,
        })
    }

    fn attend(&mut self, node: usize) {
        let Some(side) = &mut self.sides[node] else { return };
        side.domain.poll(self.network.now(), 64);
        let other = if node < CLIENTS { node + SERVERS } else { node.wrapping_sub(SERVERS) };
        while let Some(side) = &mut self.sides[node]
            && let Some(event) = side.domain.next_event(side.events).unwrap()
        {
            note!(self, "{node} hears {event:?}");
            match (event, side.state) {
                (Event::ConnectionRequest { request, .. }, _) => self.answer(&request),
                (Event::Connected { peer, data, .. }, State::Connecting) => {
                    reach("a connection was made");
                    assert!(node > LISTENER || *data == words(other), "{node} got wrong data");
                    let sent =
                        side.domain.send(side.endpoint, peer, None, words(node), Options::new());
                    (side.state, side.unfinished) =
                        (State::Connected, side.unfinished + u32::from(sent.is_ok()));
                }
                (Event::Shutdown { cause, .. }, State::Connected) => {
                    assert!(self.is_stormy, "{node}'s connection ended: {cause}");
                    side.state = State::Ended(cause);
                }
                // On a slow enough network the first credit comes late.
                (Event::Stalled { .. }, State::Connected) => {}
                (event, state) => panic!("{node} heard {event:?} when it was {state:?}"),
            }
        }
        let Some(side) = &mut self.sides[node] else { return };
        while let Some(failure) = side.domain.next_event_error(side.events).unwrap() {
            note!(self, "{node} hears {failure:?}");
            reach("a connection was refused");
            let is_rejected =
                failure.error == PeerFault::Rejected.into() && *failure.data == words(LISTENER);
            assert!(
                is_rejected || failure.error == PeerFault::Full.into() || self.is_stormy,
                "{failure:?}"
            );
            assert_eq!(
                std::mem::replace(&mut side.state, State::Ended(failure.error)),
                State::Connecting
            );
        }
        while let Some(done) = side.domain.next_completion(side.queue).unwrap() {
            side.unfinished -= 1;
            if done.kind == cambric_core::OperationKind::Receive && done.result.is_ok() {
                assert_eq!(done.bytes(), words(other), "{node} received another's message");
                side.has_heard = true;
            }
        }
    }

    fn answer(&mut self, request: &cambric_core::ConnectionRequest) {
        let client = usize::from(request.data[0]);
        assert!(
            *request.data == words(client) && self.sides[client + SERVERS].is_none(),
            "{request:?}"
        );
        if let Some(listener) = self.sides[LISTENER].as_mut().filter(|_| self.rng.one_in(4)) {
            return listener.domain.reject(listener.endpoint, request, &words(LISTENER)).unwrap();
        }
        let server = self.open(client + SERVERS, EndpointKind::Connected);
        server.domain.accept(server.endpoint, request, &words(client + SERVERS)).unwrap();
    }

    /// Closes a node, in good order or not.
    fn close(&mut self, node: usize) {
        self.is_stormy = true;
        note!(self, "{node} closes");
        let Some(mut side) = self.sides[node].take() else { return };
        if self.rng.bool() {
            side.domain.shut_down(side.endpoint, Instant::NEVER).unwrap();
            (0..20).for_each(|_| {
                self.network.advance(self.plan.conditions.latency);
                side.domain.poll(self.network.now(), 64);
            });
        }
        side.domain.close_endpoint(side.endpoint).unwrap();
        let returned = std::iter::from_fn(|| side.domain.next_completion(side.queue).unwrap());
        assert_eq!(returned.count(), side.unfinished as usize, "{node} kept a buffer");
    }

    /// Lets time pass until `is_done` holds for every node but the listener.
    fn wait_for(&mut self, is_done: impl Fn(&Side) -> bool) {
        let start = self.network.now();
        let is_late = |scene: &Self, node: usize| {
            node != LISTENER && scene.sides[node].as_ref().is_some_and(|side| !is_done(side))
        };
        while let Some(node) = (0..self.sides.len()).find(|&node| is_late(self, node)) {
            let waited = self.network.now().since(start);
            assert!(waited < Duration::from_secs(60), "a hang: node {node} of a connection");
            self.network.advance(self.plan.conditions.latency.max(waited / 64));
            (0..self.sides.len()).for_each(|node| self.attend(node));
            if self.is_stormy && self.rng.one_in(30) {
                let node = self.rng.usize(..self.sides.len());
                self.close(node);
            }
        }
    }
}

pub(crate) fn run(network: &Network, plan: &Plan, mut rng: Rng) {
    network.set_conditions(plan.conditions);
    let (site, is_stormy) = (Site::new(network), rng.one_in(3));
    let mut scene = Scene { network, site, plan, is_stormy, rng, sides: Default::default() };
    let listener = scene.open(LISTENER, EndpointKind::Listener);
    let address = listener.domain.address(listener.endpoint).unwrap();
    for node in 0..CLIENTS {
        let client = scene.open(node, EndpointKind::Connected);
        client.domain.connect(client.endpoint, &address, &words(node)).unwrap();
    }
    scene.wait_for(|side| {
        (side.has_heard && side.state == State::Connected) || matches!(side.state, State::Ended(_))
    });
    for client in 0..CLIENTS {
        let node = client + scene.rng.pick(&[0, SERVERS]);
        scene.close(node);
    }
    scene.wait_for(|side| matches!(side.state, State::Ended(_)) && side.unfinished == 0);
}
