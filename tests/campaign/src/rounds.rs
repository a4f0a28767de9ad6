//! A run: rounds of random work and faults. After each, everything heals and all work must end.

use std::time::Duration;

use cambric_core::{Instant, Level, OperationKind, Stats};

use crate::faults::Trouble;
use crate::hosts::Process;
use crate::journal::note;
use crate::operations::Id;
use crate::plan::{Dice, Fabric};
use crate::world::World;

/// Far longer than any timeout.
const PATIENCE: Duration = Duration::from_secs(90);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Weather {
    /// Only what a stock peer can bear.
    Calm,
    /// Nothing that excuses a peer's failure.
    Rough,
    Stormy,
}

/// Something that a station does: its usual weight, and the weather that it needs.
type Action = (u32, Weather, fn(&mut World, usize));

const ACTIONS: &[Action] = {
    use Weather::{Calm, Rough, Stormy};
    &[
        (60, Calm, World::send_any),
        (50, Calm, World::receive_any),
        (6, Calm, World::receive_many),
        (2, Calm, World::receive_unexpected),
        (3, Calm, World::await_message),
        (6, Calm, World::claim),
        (6, Calm, World::redeem_claim),
        (20, Calm, |world, station| world.access_any(station, OperationKind::Write)),
        (14, Calm, |world, station| world.access_any(station, OperationKind::Read)),
        (20, Calm, World::atomic_any),
        (3, Calm, |world, station| world.expect_immediate(station, false)),
        (3, Calm, World::register),
        (10, Calm, World::cancel_any),
        (5, Calm, |world, station| world.pull_trigger(station, 1)),
        (2, Calm, World::defer_count),
        (1, Calm, World::watch_any),
        (3, Calm, World::distract),
        (3, Calm, |world, station| world.start_fault(station, false)),
        (2, Rough, World::revoke_any),
        (2, Stormy, |world, station| world.start_fault(station, true)),
        (1, Stormy, World::kill),
        (1, Stormy, World::close_abruptly),
        (1, Stormy, |world, station| {
            let soon = world.network.now() + world.latency() * world.rng.u32(..40);
            let deadline = world.rng.pick(&[soon, Instant::NEVER, Instant::NEVER]);
            world.shut_down(station, deadline);
        }),
        (2, Stormy, World::remove_peer),
        (2, Stormy, |world, station| {
            let other = world.other_than(station);
            world.insert(world.stations[station].host, other);
        }),
        (1, Stormy, |world, _| {
            let time = Duration::from_millis(world.rng.size(4000) as u64);
            world.pass(time);
        }),
    ]
};

fn pools(stats: &Stats) -> [u32; 7] {
    let Stats {
        sends,
        receives,
        pieces,
        responses,
        injects,
        unexpected_messages,
        unexpected_chunks,
        ..
    } = stats;
    [sends, receives, pieces, responses, injects, unexpected_messages, unexpected_chunks]
        .map(|pool| pool.in_use)
}

impl World {
    pub(crate) fn run(mut self) {
        for station in 0..self.stations.len() {
            self.open(station);
            self.register(station);
        }
        let is_stock = self.plan.fabric == Fabric::Stock;
        for odds_of_calm in [3, 1] {
            let worst =
                if self.rng.one_in(odds_of_calm) { Weather::Rough } else { Weather::Stormy };
            self.play(if is_stock { Weather::Calm } else { worst });
            self.settle();
            self.recover();
        }
        if !is_stock && self.rng.one_in(4) {
            self.stream_through_outage();
            self.settle();
            self.recover();
        }
        if let Some(stations) = self.pick_three().filter(|_| self.rng.one_in(4)) {
            self.meet(stations);
            self.settle();
            self.stall(stations);
            self.settle();
            self.recover();
        }
        self.end_run();
    }

    /// Each round leaves some actions out and favours others, which finds more than an even mix.
    fn play(&mut self, weather: Weather) {
        let mut deck = Vec::new();
        for &(weight, needs, action) in ACTIONS {
            let copies = weight * self.rng.pick(&[0, 1, 1, 3]) * u32::from(needs <= weather);
            deck.extend((0..copies).map(|_| action));
        }
        let (pace, mut station) = (self.rng.pick(&[1, 3, 10, 40]), 0);
        for _ in 0..self.rng.usize(20..140) {
            if self.rng.one_in(3) {
                station = self.rng.usize(..self.stations.len());
            }
            if self.takes_posts(station) {
                self.rng.choice(&deck).inspect(|action| action(self, station));
                self.take_releases();
            } else if self.stations[station].endpoint.is_none() && self.rng.one_in(5) {
                self.open(station);
            }
            if self.rng.one_in(pace) {
                let time = self.latency() * self.rng.size(16) as u32 / 2;
                self.pass(time);
            }
        }
    }

    /// Lets time pass until `missing` names nothing, with `help` on every step.
    fn wait_for(&mut self, help: impl Fn(&mut Self), missing: impl Fn(&Self) -> Option<String>) {
        let (mut start, mut taken) = (self.network.now(), self.taken());
        loop {
            help(self);
            let Some(what) = missing(self) else { return };
            if std::mem::replace(&mut taken, self.taken()) != taken {
                start = self.network.now();
            }
            let waited = self.network.now().since(start);
            if waited >= PATIENCE {
                self.note_pending();
                panic!("a hang: {what}");
            }
            // A few steps at a time, and longer ones as the wait goes on.
            self.pass(self.latency() * 4 + waited / 4);
        }
    }

    /// How many messages and counted immediates have been taken, which measures progress.
    fn taken(&self) -> u64 {
        let messages = self.messages.range(self.round_start..);
        let tallied: u64 = self.stations.iter().map(|station| station.tallied).sum();
        tallied + messages.filter(|(_, message)| message.taker.is_some()).count() as u64
    }

    /// The engine can say what each unfinished operation waits for.
    fn check_pending(&mut self, station: usize) {
        let Some(endpoint) = self.stations[station].endpoint else { return };
        let host = self.stations[station].host;
        self.take_news(host);
        let pending = self.process(host).domain.pending(endpoint).unwrap();
        let listed: Vec<Id> = pending.map(|it| it.context as Id).collect();
        let is_due = |id: &Id| self.ops[*id].station == station && !self.ops[*id].is_inject;
        let unlisted = self.open_ops().filter(is_due).find(|id| !listed.contains(id));
        assert_eq!(unlisted, None, "an operation is neither pending nor complete");
    }

    fn note_pending(&mut self) {
        for station in 0..self.stations.len() {
            let Some(stats) = self.stats(station) else { continue };
            let (domain, endpoint) = self.at(station);
            let pending: Vec<String> =
                domain.pending(endpoint).unwrap().map(|it| it.to_string()).collect();
            note!(self, "{station} waits: {pending:?}, {stats:?}");
        }
    }

    fn settle(&mut self) {
        note!(self, "everything heals");
        self.end_faults(Instant::NEVER);
        let time = self.latency() * self.rng.u32(..30);
        self.pass(time);
        (0..self.stations.len()).for_each(|station| self.check_pending(station));
        let receives: Vec<Id> = self.open_ops().filter(|&id| self.ops[id].is_passive()).collect();
        receives.into_iter().for_each(|id| self.cancel(id));
        let stations = 0..self.stations.len();
        self.wait_for(
            |world| stations.clone().for_each(|station| world.drain(station)),
            Self::unfinished,
        );
        let injects: Vec<Id> = self.open_ops().collect();
        injects.into_iter().for_each(|id| self.end(id, Ok(()), None));
        self.wait_for(
            |world| stations.clone().for_each(|station| world.drain(station)),
            Self::unfinished,
        );
        self.check_order();
        self.check_no_silent_hole();
        self.check_atomics();
        self.check_areas();
        (0..self.hosts.len()).for_each(|host| self.check_counters(host));
        for station in &mut self.stations {
            station.tally_bounds.least = station.tallied;
        }
        self.round_start = self.ops.len();
    }

    /// Restarts a station if it is down, and has it take whatever waits for it.
    fn drain(&mut self, station: usize) {
        if self.stations[station].endpoint.is_none() {
            self.open(station);
        }
        let Some(stats) = self.stats(station).filter(|_| self.takes_posts(station)) else { return };
        self.take_news(self.stations[station].host);
        if stats.sends.in_use > 0 {
            self.pull_trigger(station, 3);
        }
        if stats.unexpected_messages.in_use > 0 {
            (0..4).for_each(|_| self.redeem_claim(station));
            self.receive_unexpected(station);
            self.expect_immediate(station, true);
        }
    }

    fn unfinished(&self) -> Option<String> {
        let in_use = |station| match self.stats(station).filter(|_| self.takes_posts(station)) {
            Some(stats) if pools(&stats) == [0; 7] => None,
            Some(stats) => {
                Some(format!("station {station} has {:?} of its pools in use", pools(&stats)))
            }
            None => Some(format!("station {station} does not finish closing")),
        };
        let open = self.open_ops().find(|&id| !self.ops[id].is_inject);
        open.map(|id| format!("#{id}, a {:?}, does not end", self.ops[id].kind))
            .or_else(|| (0..self.stations.len()).find_map(in_use))
            .or_else(|| {
                self.missing_message().map(|id| format!("#{id} succeeded, and never arrived"))
            })
            .or_else(|| {
                self.missing_immediate().map(|id| format!("#{id}'s immediate never arrived"))
            })
    }

    fn check_counters(&mut self, host: usize) {
        let Process { domain, served, served_bounds, sum, expected_sum, .. } = self.process(host);
        let [served, sum] = [*served, *sum].map(|counter| domain.count(counter).unwrap().successes);
        assert_eq!(sum, *expected_sum, "host {host}'s deferred counts");
        let bounds = served_bounds.least..=served_bounds.most;
        assert!(
            bounds.contains(&served),
            "host {host} served {served} accesses, and not {bounds:?}"
        );
    }

    /// Whatever happened, every pair must get through again, within a few tries.
    fn recover(&mut self) {
        let count = self.stations.len();
        let pairs = (0..count * count).map(|pair| (pair / count, pair % count));
        let troubled: Vec<_> =
            pairs.filter(|&(from, to)| self.trouble[from][to] != Trouble::None).collect();
        let mut left = troubled.clone();
        for attempt in 0.. {
            let Some(&(from, to)) = left.first() else { break };
            assert!(attempt < 8 + 4 * troubled.len(), "{from} never gets through to {to} again");
            // A peer's failure may take a timeout to show, and a peer is refused for a while after.
            self.pass(Duration::from_millis(300));
            // Dials that cross may take all of a crowded host's slots, and so fail each other.
            let at_once = if self.plan.is_crowded && attempt > 1 { 1 } else { left.len() };
            let sent: Vec<Id> = left[..at_once]
                .iter()
                .map(|&(from, to)| {
                    self.insert(self.stations[from].host, to);
                    self.send(from, to, 0, Level::Transmit, false)
                })
                .collect();
            self.settle();
            let mut sent = sent.into_iter().map(|id| self.ops[id].end.and_then(|end| end.result));
            left.retain(|&(_, to)| match sent.next().flatten() {
                Some(Ok(())) => false,
                result => {
                    !(self.stations[to].is_datagram
                        && result == Some(Err(cambric_core::Error::Abandoned)))
                }
            });
        }
        (0..self.hosts.len()).for_each(|host| self.take_news(host));
        self.trouble.iter_mut().flatten().for_each(|trouble| *trouble = Trouble::None);
        (0..self.hosts.len()).for_each(|host| self.process(host).heard_down.fill(false));
    }

    /// Closes everything in good order. No memory or registration may be left.
    fn end_run(mut self) {
        let stations = 0..self.stations.len();
        (0..self.doors.len()).rev().for_each(|door| self.revoke(door));
        self.check_areas();
        for station in stations.clone() {
            // Each of the two sizes of bounce buffer has at most one block here.
            let limits = &self.plan.limits[self.stations[station].host];
            let cached = limits.cached_registrations + if limits.bounce_bytes > 0 { 2 } else { 0 };
            let most = self.nodes_of(station).map(|node| self.network.registrations(node)).max();
            assert!(most <= Some(cached as usize), "a registration leaked");
        }
        stations.clone().for_each(|station| self.shut_down(station, Instant::NEVER));
        self.wait_for(
            |_| (),
            |world| {
                let open =
                    stations.clone().find(|&station| world.stations[station].endpoint.is_some());
                open.map(|station| format!("station {station} does not finish closing"))
            },
        );
        self.hosts.clear();
        assert_eq!(self.site.heap.bytes_out(), 0, "a domain kept memory");
        self.arena.check_untouched();
    }
}
