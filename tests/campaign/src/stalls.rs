//! Nobody waits behind a stranger: while one peer is stopped or greedy, another is served.

use std::time::Duration;

use cambric_core::{Instant, Level, OperationKind};

use crate::journal::{note, reach};
use crate::operations::Id;
use crate::order::Wish;
use crate::plan::{Dice, Fabric};
use crate::world::World;

/// Far longer than a message takes, and too short for a timeout to end the stall.
const LONGEST: Duration = Duration::from_secs(8);

/// Stations on three hosts.
#[derive(Clone, Copy)]
pub(crate) struct Cast {
    server: usize,
    culprit: usize,
    bystander: usize,
}

impl World {
    /// A stock peer has no credit, and a stopped one keeps a crowded host's slot.
    pub(crate) fn pick_three(&mut self) -> Option<Cast> {
        let mut stations = Vec::from_iter(0..self.hosts.len());
        stations.retain(|&station| !self.stations[station].is_datagram);
        self.rng.shuffle(&mut stations);
        let &[server, culprit, bystander] = stations.first_chunk()?;
        let is_fair = self.plan.fabric != Fabric::Stock && !self.plan.is_crowded;
        is_fair.then_some(Cast { server, culprit, bystander })
    }

    /// Connects the server with the culprit, and perhaps with the bystander.
    pub(crate) fn meet(&mut self, Cast { server, culprit, bystander }: Cast) {
        self.send(culprit, server, 0, Level::Transmit, false);
        if self.rng.bool() {
            self.send(bystander, server, 0, Level::Transmit, false);
        }
    }

    pub(crate) fn stall(&mut self, Cast { server, culprit, bystander }: Cast) {
        // The spare records are a sixteenth of the limit.
        if self.plan.limits[server].sends >= 16 && self.rng.bool() {
            note!(self, "host {culprit} stops, and {server} floods it");
            reach("a stopped peer held all of a host's sends");
            self.hosts[culprit].computes_until = Instant::NEVER;
            (0..self.stations.len()).for_each(|other| self.break_pair(culprit, other));
            self.flood(server, culprit, Level::Delivery);
            self.get_through(server, bystander);
            self.hosts[culprit].computes_until = Instant::ZERO;
        } else {
            note!(self, "{culprit} floods {server}, which receives none of it");
            reach("a greedy peer filled a host's store");
            self.flood(culprit, server, Level::Inject);
            // The first few may go on credit that it had before.
            (0..=self.rng.size(40)).for_each(|_| self.get_through(bystander, server));
        }
    }

    /// Sends until no more is taken, though time passes.
    fn flood(&mut self, from: usize, to: usize, level: Level) {
        let (longest, mut refusals) = (self.rng.pick(&[8, 600, 3000]), 0);
        while refusals < 3 {
            let len = self.rng.size(longest);
            let id = self.send(from, to, len, level, false);
            refusals = if self.ops[id].handle.is_some() { 0 } else { refusals + 1 };
            if refusals > 0 {
                self.pass(self.latency() * 10);
            }
        }
    }

    /// Sends a message to a receive that waits for it.
    fn get_through(&mut self, from: usize, to: usize) {
        // A bad link may take seconds over a long one.
        let len = self.length().min(10_000);
        let send = self.send(from, to, len, Level::Inject, false);
        let message = self.messages.get(&send);
        let tag =
            message.unwrap_or_else(|| panic!("#{send} was refused for another's stall")).label.tag;
        let (receive, draft) = (self.ops.len(), self.draft(OperationKind::Receive, to, None, len));
        self.receive(draft, Wish { tag, ignore: 0, source: Some(from) });
        let (start, mut pause) = (self.network.now(), self.latency());
        let is_over =
            |world: &Self, ids: [Id; 2]| ids.iter().all(|&id| world.ops[id].has_succeeded());
        while !is_over(self, [send, receive]) {
            assert!(
                self.network.now().since(start) < LONGEST,
                "#{send} waits behind another's stall"
            );
            self.pass(pause);
            pause += pause / 4;
        }
    }
}
