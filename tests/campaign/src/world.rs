//! The cluster and its model, and the passing of time.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use cambric_hal::{Instant, Wait};
use cambric_hal_sim::Network;
use fastrand::Rng;

use crate::accesses::{Reach, Scope};
use crate::atomics::Change;
use crate::faults::{Fault, Trouble};
use crate::hosts::{Host, Station};
use crate::memory::Arena;
use crate::messages::{Label, Message};
use crate::nic::Nic;
use crate::operations::{Id, Op};
use crate::order::Wish;
use crate::plan::{Dice, Plan};
use crate::regions::{Area, Door};
use crate::site::Site;

/// A host that asks to be polled again this many times running, while nothing moves, spins.
const MAX_IDLE_POLLS: u32 = 2000;

pub(crate) struct World {
    pub(crate) network: Network,
    pub(crate) plan: Plan,
    pub(crate) rng: Rng,
    pub(crate) site: Site,
    pub(crate) arena: Arena,
    pub(crate) hosts: Vec<Host>,
    pub(crate) stations: Vec<Station>,
    /// Faults that are in force, and when each ends.
    pub(crate) faults: Vec<(Instant, Fault)>,
    /// What may have befallen traffic from one station to another since they last recovered.
    pub(crate) trouble: Vec<Vec<Trouble>>,

    /// The stations, and their lives, whose close said that nothing was lost.
    pub(crate) clean_closes: Vec<(usize, u32)>,
    /// Everything that was ever posted, in order.
    pub(crate) ops: Vec<Op>,
    /// The first operation of this round.
    pub(crate) round_start: Id,
    pub(crate) messages: BTreeMap<Id, Message>,
    pub(crate) labels: HashMap<Label, Id>,
    pub(crate) wishes: BTreeMap<Id, Wish>,
    pub(crate) reaches: BTreeMap<Id, Reach>,
    pub(crate) changes: BTreeMap<Id, Change>,
    pub(crate) areas: Vec<Area>,
    pub(crate) doors: Vec<Door>,
    /// The ranges of regions that are in use, or whose bytes are unknown for good.
    pub(crate) scopes: BTreeMap<Id, Scope>,
}

impl World {
    pub(crate) fn new(network: Network, plan: Plan, mut rng: Rng) -> Self {
        network.set_conditions(plan.conditions);
        Self {
            site: Site::new(&network),
            arena: Arena::new(),
            hosts: plan.limits.iter().map(|_| Host::default()).collect(),
            stations: plan.stations.iter().map(|&host| Station::on(host, rng.one_in(5))).collect(),
            faults: Vec::new(),
            trouble: vec![vec![Trouble::None; plan.stations.len()]; plan.stations.len()],
            clean_closes: Vec::new(),
            ops: Vec::new(),
            round_start: 0,
            messages: BTreeMap::new(),
            labels: HashMap::new(),
            wishes: BTreeMap::new(),
            reaches: BTreeMap::new(),
            changes: BTreeMap::new(),
            areas: Vec::new(),
            doors: Vec::new(),
            scopes: BTreeMap::new(),
            network,
            plan,
            rng,
        }
    }

    pub(crate) fn latency(&self) -> Duration {
        self.plan.conditions.latency
    }

    pub(crate) fn pass(&mut self, time: Duration) {
        let end = self.network.now() + time;
        while self.step(end) {}
    }

    /// Polls the hosts that are due, and lets time pass until more is. Says whether `end` is
    /// still to come. A host that nothing wakes is not polled, so a lost wake-up is a hang.
    pub(crate) fn step(&mut self, end: Instant) -> bool {
        let now = self.network.now();
        self.end_faults(now);
        let mut next = self.faults.iter().map(|&(until, _)| until).fold(end, Instant::min);
        for host in 0..self.hosts.len() {
            next = next.min(self.attend(host, now));
        }
        // Events that are close together are taken together, as by a real poll.
        let next = next.min(self.network.next_event().unwrap_or(Instant::NEVER));
        self.network.advance_to(next.max(now + self.latency() / 4));
        next < end
    }

    /// Polls a host if it is due, and returns when it next is.
    fn attend(&mut self, host: usize, now: Instant) -> Instant {
        let mut nodes = self.stations_of(host).flat_map(|at| self.nodes_of(at));
        let is_signalled = nodes.any(|node| self.network.is_signalled(node));
        let Host { process: Some(process), computes_until, .. } = &mut self.hosts[host] else {
            return Instant::NEVER;
        };
        if now < *computes_until {
            Nic::tend(&mut process.domain, now);
            process.wait = Some(Wait::Ready);
            return *computes_until;
        }
        if is_signalled || process.wait.is_some_and(|wait| wait <= Wait::Until(now)) {
            let was_busy = process.domain.poll(now, self.rng.pick(&[1, 8, 64, 64]));
            let is_idle = process.wait == Some(Wait::Ready) && !was_busy && !is_signalled;
            process.idle_polls = if is_idle { process.idle_polls + 1 } else { 0 };
            assert!(process.idle_polls < MAX_IDLE_POLLS, "host {host} spins");
            process.wait = None;
            process.domain.check();
        }
        // Taking completions, or preparing to wait, may each give the other more to do.
        while self.process(host).wait.is_none() {
            let process = self.process(host);
            process.wait = Some(process.domain.prepare_wait());
            process.domain.check();
            if now >= self.hosts[host].ignores_queue_until {
                self.take_news(host);
            }
            self.close_drained(host);
        }
        match self.process(host).wait {
            Some(Wait::Until(time)) => time,
            _ => now,
        }
    }
}
