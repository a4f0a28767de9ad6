//! Hosts, each with a domain, and their stations, each with an endpoint on nodes of its own.

use std::collections::HashMap;
use std::time::Duration;

use cambric_core::{
    Address, AddressVector, AddressVectorKind, Binding, Claim, CompletionQueue, Count, Counted,
    Counter, Domain, Endpoint, EndpointKind, EndpointOptions, Event, EventQueue, Instant, Peer,
    Stall, Stats, Wait,
};
use cambric_hal::Path;

use crate::accesses::Bounds;
use crate::faults::Trouble;
use crate::journal::{note, reach};
use crate::nic::Nic;
use crate::operations::Id;
use crate::plan::{Dice, Fabric};
use crate::site::{node, station_at};
use crate::world::World;

#[derive(Default)]
pub(crate) struct Host {
    pub(crate) process: Option<Process>,
    pub(crate) computes_until: Instant,
    pub(crate) ignores_queue_until: Instant,
}

pub(crate) struct Process {
    pub(crate) domain: Domain<Nic>,
    /// What the domain last said about sleeping, unless it has been used since.
    pub(crate) wait: Option<Wait>,
    pub(crate) idle_polls: u32,
    pub(crate) vector: AddressVector,
    pub(crate) queue: CompletionQueue,
    events: EventQueue,
    pub(crate) peers: Vec<Option<Peer>>,
    /// The life that each handle of a full address stands for.
    pub(crate) lives: HashMap<Peer, u32>,
    /// The life that was at each bare name when it was first inserted.
    names: HashMap<Peer, u32>,
    /// Whose failure it has heard of since all last recovered, or may have missed hearing of.
    pub(crate) heard_down: Vec<bool>,
    pub(crate) claims: Vec<(Claim, Id)>,
    /// Counts its operations of these kinds, and should stand at `expected`.
    pub(crate) own: (Counter, Counted),
    pub(crate) expected: Count,
    /// Counted injects that have not failed, and so may have succeeded unseen.
    pub(crate) unseen: u64,
    /// Counts peers' accesses, if it is bound to the endpoints or to the regions.
    pub(crate) served: Counter,
    pub(crate) serving: Serving,
    pub(crate) served_bounds: Bounds,
    /// Starts deferred operations, and one of those adds to `sum`.
    pub(crate) trigger: Counter,
    pub(crate) sum: Counter,
    pub(crate) expected_sum: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Serving {
    Uncounted,
    ByEndpoint,
    ByRegion,
}

pub(crate) struct Station {
    pub(crate) host: usize,
    pub(crate) endpoint: Option<Endpoint>,
    pub(crate) address: Address,
    /// Counts the endpoints that have been at this place.
    pub(crate) life: u32,
    pub(crate) is_datagram: bool,
    /// Whether it counts immediates, how many it has, and how many it should have.
    pub(crate) tallies: bool,
    pub(crate) tallied: u64,
    pub(crate) tally_bounds: Bounds,
    /// When a shutdown that is under way gives up.
    pub(crate) drain_deadline: Option<Instant>,
}

impl Station {
    pub(crate) fn on(host: usize, tallies: bool) -> Self {
        Self {
            host,
            endpoint: None,
            address: Address::new(Path::Node(0)),
            life: 0,
            is_datagram: false,
            tallies,
            tallied: 0,
            tally_bounds: Bounds::default(),
            drain_deadline: None,
        }
    }
}

impl World {
    pub(crate) fn process(&mut self, host: usize) -> &mut Process {
        self.hosts[host].process.as_mut().expect("the host runs")
    }

    /// A station's domain and endpoint, for a call that may give them work.
    pub(crate) fn at(&mut self, station: usize) -> (&mut Domain<Nic>, Endpoint) {
        let Station { host, endpoint, .. } = self.stations[station];
        let process = self.process(host);
        process.wait = None;
        (&mut process.domain, endpoint.expect("the station is open"))
    }

    pub(crate) fn stats(&self, station: usize) -> Option<Stats> {
        let Station { host, endpoint, .. } = self.stations[station];
        self.hosts[host].process.as_ref()?.domain.stats(endpoint?).ok()
    }

    /// A host has the station with its own number, and the first may have the last one too.
    pub(crate) fn stations_of(&self, host: usize) -> impl Iterator<Item = usize> + use<> {
        let last = self.stations.len() - 1;
        [host].into_iter().chain((last != host && self.stations[last].host == host).then_some(last))
    }

    pub(crate) fn nodes_of(&self, station: usize) -> impl Iterator<Item = u64> + use<> {
        (0..self.plan.devices()).map(move |device| node(station, device))
    }

    pub(crate) fn takes_posts(&self, station: usize) -> bool {
        self.stations[station].endpoint.is_some() && self.stations[station].drain_deadline.is_none()
    }

    fn start_process(&mut self, host: usize) {
        let (rng, seed) = (&mut self.rng.fork(), self.rng.u64(..).into());
        let mut domain = Domain::new(self.site.heap, &self.plan.limits[host], seed).unwrap();
        domain.poll(self.network.now(), 1);
        let [own, served, trigger, sum] = [(); 4].map(|()| domain.open_counter().unwrap());
        let expected = Count { successes: u64::MAX - 3, errors: u64::MAX };
        domain.set_count(own, expected).unwrap();
        let kind = rng.pick(&[AddressVectorKind::Map, AddressVectorKind::Table]);
        self.hosts[host].process = Some(Process {
            wait: None,
            idle_polls: 0,
            vector: domain.open_address_vector(kind).unwrap(),
            queue: domain.open_completion_queue().unwrap(),
            events: domain.open_event_queue().unwrap(),
            peers: vec![None; self.stations.len()],
            lives: HashMap::new(),
            names: HashMap::new(),
            heard_down: vec![false; self.stations.len()],
            claims: Vec::new(),
            own: (own, Counted::from_bits_truncate(if rng.bool() { rng.u8(..16) } else { 0 })),
            expected,
            unseen: 0,
            served,
            serving: match rng.u8(..6) {
                0 => Serving::ByEndpoint,
                1 => Serving::ByRegion,
                _ => Serving::Uncounted,
            },
            served_bounds: Bounds::default(),
            trigger,
            sum,
            expected_sum: 0,
            domain,
        });
    }

    /// Opens a station's endpoint, after starting its host if that is down.
    pub(crate) fn open(&mut self, station: usize) {
        let host = self.stations[station].host;
        if self.hosts[host].process.is_none() {
            self.start_process(host);
        }
        let nic = self.site.nic(station, &self.plan, &mut self.rng);
        let tallies = self.stations[station].tallies;
        let is_datagram = self.plan.fabric != Fabric::Stock && !tallies && self.rng.one_in(30);
        let mut options = EndpointOptions::DEFAULT;
        (options.connect_timeout, options.retry_after) =
            (Duration::from_secs(2), self.latency() * 50);
        (options.tally_immediates, options.fail_directed_receives) = (tallies, !self.rng.one_in(5));
        let Process { domain, vector, queue, events, own, served, serving, .. } =
            self.process(host);
        let kind = if is_datagram { EndpointKind::Datagram } else { EndpointKind::Reliable };
        let endpoint = domain.open_endpoint(nic, kind).unwrap();
        let remote = Counted::REMOTE_READS | Counted::REMOTE_WRITES;
        for binding in [
            Binding::Addresses(*vector),
            Binding::Sends(*queue),
            Binding::Receives(*queue),
            Binding::Events(*events),
            Binding::Counter(own.0, own.1),
            Binding::Counter(
                *served,
                if *serving == Serving::ByEndpoint { remote } else { Counted::empty() },
            ),
        ] {
            domain.bind(endpoint, binding).unwrap();
        }
        domain.set_options(endpoint, options).unwrap();
        domain.enable(endpoint).unwrap();
        let address = domain.address(endpoint).unwrap();
        note!(self, "{station} opens at {address}: {kind:?}, {options:?}");
        let state = &mut self.stations[station];
        (state.endpoint, state.address, state.drain_deadline) = (Some(endpoint), address, None);
        state.is_datagram = is_datagram;
        state.life += 1;
    }

    /// Closes a station's endpoint at once.
    pub(crate) fn close(&mut self, station: usize) {
        note!(self, "{station} closes");
        self.note_incidents(station);
        let (domain, endpoint) = self.at(station);
        domain.close_endpoint(endpoint).unwrap();
        self.stations[station].endpoint = None;
        self.upset(station, Trouble::Broken, Trouble::Upset);
        self.forget_claims(station);
        self.take_news(self.stations[station].host);
        let left =
            self.open_ops().find(|&id| self.ops[id].station == station && !self.ops[id].is_inject);
        assert_eq!(left, None, "an operation outlived its endpoint");
        self.forget_operations(station);
    }

    pub(crate) fn close_drained(&mut self, host: usize) {
        for station in self.stations_of(host) {
            if let Station { endpoint: Some(endpoint), drain_deadline: Some(_), .. } =
                self.stations[station]
                && let drained @ (Ok(true) | Err(_)) =
                    self.process(host).domain.is_drained(endpoint)
            {
                if let Err(error) = drained {
                    reach("a close said that something may be lost");
                    let has_cause = (0..self.stations.len())
                        .any(|it| self.may_lose_peer(station, Some(it), error));
                    assert!(has_cause, "{station} could not deliver: {error}");
                } else {
                    self.clean_closes.push((station, self.stations[station].life));
                }
                self.close(station);
            }
        }
    }

    /// The handle by which a station's host knows another, which is inserted if need be.
    pub(crate) fn peer(&mut self, station: usize, other: usize) -> Peer {
        let known = self.process(self.stations[station].host).peers[other];
        known.unwrap_or_else(|| self.insert(self.stations[station].host, other))
    }

    pub(crate) fn insert(&mut self, host: usize, other: usize) -> Peer {
        let address = self.stations[other].address;
        // A well-known address has no incarnation, except on EFA, which cannot do without.
        let is_bare = address.to_efa_bytes().is_none() && self.rng.bool();
        let address = if is_bare { address.with_incarnation(None) } else { address };
        note!(self, "host {host} inserts {address}");
        let (life, process) = (self.stations[other].life, self.process(host));
        let peer = process.domain.insert(process.vector, &address).unwrap();
        if is_bare {
            process.names.entry(peer).or_insert(life);
        } else {
            assert_eq!(
                *process.lives.entry(peer).or_insert(life),
                life,
                "two processes are one peer"
            );
        }
        process.wait = None;
        // Until a name has been answered, what is posted with it has no order with other handles'.
        let is_unanswered = |&name: &Peer| {
            process.domain.address_of(name).is_ok_and(|address| address.incarnation().is_none())
        };
        let peer = process.peers[other].filter(is_unanswered).unwrap_or(peer);
        *process.peers[other].insert(peer)
    }

    pub(crate) fn watch_any(&mut self, station: usize) {
        let other = self.other_than(station);
        // A peer that is watched keeps its slot, which a crowded host needs back.
        let (peer, is_watched) =
            (self.peer(station, other), !self.plan.is_crowded && self.rng.bool());
        self.at(station).0.watch(peer, is_watched).unwrap();
    }

    /// The station that a handle names, unless it has been forgotten.
    pub(crate) fn station_of(&mut self, host: usize, peer: Peer) -> Option<usize> {
        Some(station_at(self.process(host).domain.address_of(peer).ok()?.identity()))
    }

    /// An idle connection may learn of its process's end long after a successor has been reached.
    fn is_predecessor(&mut self, host: usize, peer: Peer) -> bool {
        let Ok(address) = self.process(host).domain.address_of(peer) else { return false };
        let present = self.stations[station_at(address.identity())].address.incarnation();
        address.incarnation().is_some_and(|it| Some(it) != present)
    }

    fn has_restarted(&mut self, host: usize, name: Peer) -> bool {
        let first = self.process(host).names.get(&name).copied();
        let now = self.station_of(host, name).map(|station| self.stations[station].life);
        first.zip(now).is_some_and(|(first, now)| first < now)
    }

    pub(crate) fn take_events(&mut self, host: usize) {
        let queue = self.process(host).events;
        while let Some(event) = self.process(host).domain.next_event(queue).unwrap() {
            note!(self, "host {host} hears {event:?}");
            let (peer, cause) = match event {
                Event::Stalled { stall, .. } => {
                    let is_ours = stall == Stall::NoCredit;
                    reach(if is_ours { "a sender stalled" } else { "a receiver held a peer back" });
                    continue;
                }
                Event::PeerDown { peer, cause, .. } => (peer, cause),
                // A name that is not in use may learn of a restart long after it.
                Event::PeerRestarted { peer, .. } if self.has_restarted(host, peer) => continue,
                Event::PeerRestarted { peer, .. } => {
                    (peer, cambric_core::PeerFault::Restarted.into())
                }
                _ => panic!("host {host} had no reason for {event:?}"),
            };
            let other = self.station_of(host, peer);
            let is_due = self.stations_of(host).any(|at| self.may_lose_peer(at, other, cause));
            let is_due = is_due || self.is_predecessor(host, peer);
            assert!(is_due, "host {host} was told of a healthy peer: {cause}");
            // A name is given to whoever is connected from there, who may have died unnoticed.
            let former = other.map(|it| self.stations[it].life - 1).filter(|&life| life > 0);
            if let (Some(former), Some(first)) = (former, self.process(host).names.get_mut(&peer)) {
                *first = former.min(*first);
            }
            let heard = &mut self.process(host).heard_down;
            match other {
                Some(other) => heard[other] = true,
                None => heard.fill(true),
            }
        }
        while self.process(host).domain.next_event_error(queue).unwrap().is_some() {
            reach("an event queue overflowed");
            self.process(host).heard_down.fill(true);
        }
    }

    pub(crate) fn note_incidents(&self, station: usize) {
        let stats = self.stats(station).unwrap_or_default();
        let incidents = [
            (stats.retransmits, "the link sent a datagram again"),
            (stats.not_ready, "a packet met receiver-not-ready"),
            (stats.dropped, "a stale packet was dropped"),
        ];
        incidents.into_iter().filter(|&(count, _)| count > 0).for_each(|(_, name)| reach(name));
    }
}
