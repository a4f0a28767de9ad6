//! What goes wrong, and which failures that excuses.

use std::time::Duration;

use cambric_core::{Error, Instant, PeerFault};

use crate::journal::{note, reach};
use crate::memory::forget_released;
use crate::plan::Dice;
use crate::site::node;
use crate::world::World;

/// A fault that is over within this time must go unnoticed.
const BRIEF: Duration = Duration::from_millis(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Trouble {
    None,
    /// Operations may fail, but a send that succeeded arrives.
    Upset,
    /// Messages may be lost too.
    Broken,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Fault {
    Partition(u64, u64),
    Cut(u64, u64),
    Hold(u64, u64),
    Jam(u64),
    NoRegistrations(u64),
}

impl World {
    /// Raises the trouble of all that goes to a station, and of all that comes from it.
    pub(crate) fn upset(&mut self, station: usize, inward: Trouble, outward: Trouble) {
        for other in 0..self.stations.len() {
            self.trouble[other][station] = self.trouble[other][station].max(inward);
            self.trouble[station][other] = self.trouble[station][other].max(outward);
        }
    }

    pub(crate) fn break_pair(&mut self, a: usize, b: usize) {
        (self.trouble[a][b], self.trouble[b][a]) = (Trouble::Broken, Trouble::Broken);
    }

    /// Whether a station has cause to find that a peer, if it is known which, has failed.
    pub(crate) fn may_lose_peer(&self, station: usize, peer: Option<usize>, cause: Error) -> bool {
        let is_troubled = |a: usize, b: usize| self.trouble[a][b] != Trouble::None;
        // Endpoints that share an address vector share what they know of a peer.
        let mut sharers = self.stations_of(self.stations[station].host);
        peer.is_none_or(|peer| sharers.any(|own| is_troubled(own, peer) || is_troubled(peer, own)))
            || (self.plan.is_crowded && cause == PeerFault::Full.into())
    }

    /// Starts a fault of the network. Only with `may_last` can it outlast a peer's patience.
    pub(crate) fn start_fault(&mut self, a: usize, may_last: bool) {
        let b = self.rng.usize(..self.stations.len());
        let device = self.rng.usize(..self.plan.devices());
        let (from, to) = (node(a, device), node(b, device));
        let is_long = may_last && self.rng.bool();
        let time = if is_long {
            Duration::from_millis(self.rng.u64(..15_000))
        } else {
            BRIEF / self.rng.u32(1..9)
        };
        let fault = self.rng.pick(&[
            Fault::Partition(from, to),
            Fault::Cut(from, to),
            Fault::Hold(from, to),
            Fault::Jam(from),
            Fault::NoRegistrations(from),
        ]);
        note!(self, "{fault:?} for {time:?}");
        match fault {
            Fault::Partition(..) => self.network.partition(from, to),
            Fault::Cut(..) => self.network.cut(from, to),
            Fault::Hold(..) => self.network.hold(from, to, self.rng.usize(1..4)),
            Fault::Jam(_) => self.network.jam(from, true),
            Fault::NoRegistrations(_) => self.network.limit_registrations(from, Some(0)),
        }
        match fault {
            Fault::Jam(_) if is_long => self.upset(a, Trouble::Broken, Trouble::Broken),
            Fault::Partition(..) | Fault::Cut(..) | Fault::Hold(..) if is_long => {
                self.break_pair(a, b)
            }
            _ => {}
        }
        self.faults.push((self.network.now() + time, fault));
    }

    pub(crate) fn end_faults(&mut self, now: Instant) {
        for (_, fault) in self.faults.extract_if(.., |(until, _)| *until <= now) {
            match fault {
                Fault::Partition(a, b) | Fault::Cut(a, b) => self.network.heal(a, b),
                Fault::Hold(from, to) => _ = self.network.release(from, to),
                Fault::Jam(node) => self.network.jam(node, false),
                Fault::NoRegistrations(node) => self.network.limit_registrations(node, None),
            }
        }
    }

    /// Has a host stop polling, or stop taking completions, for a while.
    pub(crate) fn distract(&mut self, station: usize) {
        let (host, until) =
            (self.stations[station].host, self.network.now() + BRIEF / self.rng.u32(1..9));
        let computes = self.rng.bool();
        note!(
            self,
            "host {host} {} until {until:?}",
            if computes { "computes" } else { "ignores its queue" }
        );
        let host = &mut self.hosts[host];
        *(if computes { &mut host.computes_until } else { &mut host.ignores_queue_until }) = until;
    }

    /// Kills a station's process, or switches its host off.
    pub(crate) fn kill(&mut self, station: usize) {
        let (host, powers_off) = (self.stations[station].host, self.rng.one_in(3));
        note!(self, "host {host} is {}", if powers_off { "switched off" } else { "killed" });
        reach(if powers_off { "a host was switched off" } else { "a process was killed" });
        self.take_news(host);
        self.lose_regions(host);
        for station in self.stations_of(host) {
            for node in self.nodes_of(station) {
                if powers_off { self.network.power_off(node) } else { self.network.kill(node) }
            }
            self.upset(station, Trouble::Broken, Trouble::Broken);
            self.forget_operations(station);
            self.stations[station].endpoint = None;
        }
        self.hosts[host].process = None;
        forget_released();
    }

    pub(crate) fn close_abruptly(&mut self, station: usize) {
        self.upset(station, Trouble::Broken, Trouble::Broken);
        self.stations[station].drain_deadline = Some(Instant::NEVER);
        self.close(station);
    }

    /// Starts to close a station in good order. Without a deadline, all that it sent must arrive.
    pub(crate) fn shut_down(&mut self, station: usize, deadline: Instant) {
        note!(self, "{station} shuts down, by {deadline:?}");
        let outward = if deadline == Instant::NEVER { Trouble::None } else { Trouble::Broken };
        self.upset(station, Trouble::Broken, outward);
        self.stations[station].drain_deadline = Some(deadline);
        self.forget_claims(station);
        let (domain, endpoint) = self.at(station);
        domain.shut_down(endpoint, deadline).unwrap();
    }

    pub(crate) fn remove_peer(&mut self, station: usize) {
        let (host, other) = (self.stations[station].host, self.rng.usize(..self.stations.len()));
        let Some(peer) = self.process(host).peers[other].take() else { return };
        note!(self, "host {host} removes {other}");
        reach("an address was removed");
        // What was posted with the handle fails, but nobody is hung up on and nothing is lost.
        for own in self.stations_of(host) {
            self.trouble[own][other] = self.trouble[own][other].max(Trouble::Upset);
            self.trouble[other][own] = self.trouble[other][own].max(Trouble::Upset);
        }
        self.at(station).0.remove(peer).unwrap();
    }
}
