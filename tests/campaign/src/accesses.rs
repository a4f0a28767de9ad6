//! Writes and reads. No two that could race overlap, so the model knows every byte.

use std::ops::Range;

use cambric_core::{
    Access, Completion, Error, OperationKind, Options, PageMap, Peer, RemoteRegion, Scatter,
};

use crate::atomics::CELLS;
use crate::faults::Trouble;
use crate::hosts::Serving;
use crate::journal::{note, reach};
use crate::memory::{BLANK, pattern};
use crate::operations::{Id, Op};
use crate::plan::{Dice, Fabric};
use crate::regions::Door;
use crate::world::World;

/// The immediate of every write to a station that counts them.
const TALLIED: u32 = 1 << 31;

/// What a count must lie between, given that a failed access may have taken effect.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Bounds {
    pub(crate) least: u64,
    pub(crate) most: u64,
}

#[derive(Clone, Debug)]
pub(crate) struct Scope {
    pub(crate) area: usize,
    pub(crate) range: Range<usize>,
}

/// Where an access or an atomic is aimed.
#[derive(Clone, Debug)]
pub(crate) struct Reach {
    pub(crate) door: usize,
    pub(crate) scope: Scope,
    /// Its key, range or rights are wrong.
    pub(crate) must_fail: bool,
    /// How many writes it is to its target, and whether they can change anything.
    pub(crate) parts: u64,
    pub(crate) changes: bool,
    is_tallied: bool,
    /// Its target is yet to see its immediate.
    owes_immediate: bool,
    /// A message that was fenced behind it arrived before its bytes.
    was_overtaken: bool,
}

impl World {
    /// Aims at a range of a door. Says `None` where a stock peer would have to refuse.
    pub(crate) fn aim(&self, door: usize, range: Range<usize>, rights: Access) -> Option<Reach> {
        let Door { area, range: ref open, access, region, .. } = self.doors[door];
        let is_sound = region.is_some() && access.contains(rights) && range.end <= open.end;
        (is_sound || self.plan.fabric != Fabric::Stock).then_some(Reach {
            door,
            scope: Scope { area, range },
            must_fail: !is_sound,
            parts: 1,
            changes: rights.contains(Access::WRITE),
            is_tallied: false,
            owes_immediate: false,
            was_overtaken: false,
        })
    }

    fn is_free(&self, Scope { area, range }: &Scope) -> bool {
        let meets = |other: &Range<usize>| other.start < range.end && range.start < other.end;
        !self.scopes.values().any(|other| other.area == *area && meets(&other.range))
    }

    pub(crate) fn access_any(&mut self, station: usize, kind: OperationKind) {
        let (to, is_odd) = (self.other_than(station), self.is_odd());
        let Some((door, remote)) = self.door_at(to, is_odd) else { return };
        let open = self.doors[door].range.clone();
        let (first, wanted) =
            (open.start.max(CELLS), if open.len() > 150_000 { 50_000 } else { self.length() });
        let len = self.rng.pick(&[wanted, wanted / 8]).min(open.end - first);
        let start = match self.rng.one_in(30) {
            true => open.end - len + 1,
            false => self.rng.usize(first..=open.end - len),
        };
        let rights = if kind == OperationKind::Read { Access::READ } else { Access::WRITE };
        let Some(mut aim) = self.aim(door, start..start + len, rights) else { return };
        if !(aim.must_fail || self.is_free(&aim.scope)) {
            return;
        }
        let draft = self.vary(self.draft(kind, station, Some(to), len));
        let target = (&remote, (start - open.start) as u64);
        let posted = match kind {
            OperationKind::Read => self.read(draft, target, &mut aim),
            _ => self.write(draft, target, &mut aim),
        };
        let Some(id) = posted else { return };
        if !aim.must_fail {
            self.scopes.insert(id, aim.scope.clone());
        }
        self.note_reach(id, aim);
    }

    pub(crate) fn note_reach(&mut self, id: Id, aim: Reach) {
        note!(self, "#{id} is aimed: {aim:?}");
        self.add_to_bounds(id, &aim, |bounds| &mut bounds.most);
        self.reaches.insert(id, aim);
    }

    pub(crate) fn add_to_bounds(&mut self, id: Id, aim: &Reach, side: fn(&mut Bounds) -> &mut u64) {
        let Some(to) = self.ops[id].peer.filter(|_| !aim.must_fail) else { return };
        // A process that has lost the door may have been replaced, with its counters.
        let is_there = self.doors[aim.door].region.is_some();
        if let Some(process) =
            self.hosts[self.stations[to].host].process.as_mut().filter(|_| is_there)
        {
            let counts = match process.serving {
                Serving::Uncounted => false,
                Serving::ByEndpoint => true,
                Serving::ByRegion => aim.changes,
            };
            *side(&mut process.served_bounds) += aim.parts * u64::from(counts);
        }
        *side(&mut self.stations[to].tally_bounds) += aim.parts * u64::from(aim.is_tallied);
    }

    fn read(
        &mut self,
        (mut op, options): (Op, Options),
        target: (&RemoteRegion, u64),
        aim: &mut Reach,
    ) -> Option<Id> {
        let is_split = op.len >= 2 && !aim.must_fail && self.rng.one_in(4);
        let (cut, len) = (self.rng.usize(..=op.len), op.len);
        let (peer, blank) = (self.peer(op.station, op.peer?), vec![BLANK; op.len]);
        let buffer = self.lend(&mut op, &blank);
        let (domain, endpoint) = self.at(op.station);
        aim.parts += u64::from(is_split);
        let outcome = match is_split {
            true => domain.gather(endpoint, &halves(peer, target, cut, len), buffer, options),
            false => domain.read(endpoint, peer, target, buffer, options),
        };
        self.record_with_buffer(op, outcome)
    }

    fn write(
        &mut self,
        (mut op, mut options): (Op, Options),
        target: (&RemoteRegion, u64),
        aim: &mut Reach,
    ) -> Option<Id> {
        let (id, to, len) = (self.ops.len(), op.peer?, op.len);
        let (peer, bytes) = (self.peer(op.station, to), pattern(id, len));
        let is_split = len >= 2 && !aim.must_fail && self.rng.one_in(6);
        if self.rng.one_in(3) && self.stations[to].tallies {
            (aim.is_tallied, options) = (true, options.data(TALLIED.into()));
        } else if self.rng.one_in(3) && !is_split {
            // Only an immediate of 32 bits can go by a device, or be counted.
            let high = u64::from(self.stations[to].tallies || self.rng.one_in(4)) << 32;
            (aim.owes_immediate, options) = (true, options.data(high | id as u64));
        }
        if !is_split && len < 1100 && self.rng.one_in(5) {
            op.is_inject = true;
            let (domain, endpoint) = self.at(op.station);
            let outcome = domain.inject_write(endpoint, peer, target, bytes, options);
            return self.record(op, outcome.map(|()| None));
        }
        let (buffer, cut) = (self.lend(&mut op, bytes), self.rng.usize(..=len));
        let (domain, endpoint) = self.at(op.station);
        aim.parts += u64::from(is_split);
        let outcome = if !is_split {
            domain.write(endpoint, peer, target, buffer, options)
        } else if len.is_multiple_of(2) {
            let pages = PageMap::new(len / 2, &[1, 0], &[1, 0]);
            domain.write_pages(endpoint, peer, target, pages, buffer, options)
        } else {
            domain.scatter(endpoint, &halves(peer, target, cut, len), buffer, options)
        };
        self.record_with_buffer(op, outcome)
    }

    pub(crate) fn may_be_refused(&self, id: Id) -> bool {
        reach("an access failed its checks");
        self.reaches.get(&id).is_some_and(|aim| {
            let is_renewed =
                self.ops[id].peer.is_some_and(|to| self.trouble[to][to] != Trouble::None);
            aim.must_fail || self.doors[aim.door].region.is_none() || is_renewed
        })
    }

    fn has_landed(&self, id: Id) -> bool {
        let Scope { area, range } = self.reaches[&id].scope.clone();
        self.area_bytes(area, range.clone()) == pattern(id, range.len())
    }

    pub(crate) fn on_accessed(&mut self, id: Id, result: Result<(), Error>) {
        let (op, aim) = (self.ops[id].clone(), self.reaches[&id].clone());
        let Scope { area, range } = aim.scope.clone();
        if result.is_ok() {
            assert!(!aim.must_fail, "#{id} should have been refused");
            assert!(!aim.was_overtaken, "a message that was fenced behind #{id} overtook it");
            self.add_to_bounds(id, &aim, |bounds| &mut bounds.least);
            let shadow = &mut self.areas[area].shadow[range];
            if op.kind == OperationKind::Read {
                assert!(self.arena.read(&op.block, 0..op.len) == shadow, "#{id} read wrong bytes");
            } else {
                shadow.copy_from_slice(pattern(id, op.len));
                assert!(self.has_landed(id), "#{id} completed before its bytes were there");
            }
        }
        // Any other write that failed may yet land, so its bytes stay unknown.
        let never_started = op.is_cancelled && aim.parts == 1;
        if op.kind == OperationKind::Read
            || never_started
            || (result.is_ok() && !aim.owes_immediate)
        {
            self.scopes.remove(&id);
        }
    }

    pub(crate) fn on_immediate(&mut self, host: usize, done: &Completion) {
        let id = done.data.expect("an immediate has data") as u32 as Id;
        let (op, sender) =
            (self.ops[id].clone(), self.station_of(host, done.peer.expect("it has a peer")));
        let aim = self.reaches.get_mut(&id).filter(|aim| aim.owes_immediate && !aim.must_fail);
        aim.unwrap_or_else(|| panic!("#{id} brought an immediate too many")).owes_immediate = false;
        assert!(done.len == op.len && sender.is_none_or(|sender| sender == op.station), "#{id}");
        assert!(
            !op.is_cancelled && self.has_landed(id),
            "#{id}'s immediate came without its bytes"
        );
        if op.has_succeeded() {
            self.scopes.remove(&id);
        }
    }

    /// A fenced message has arrived, so the writes before it must have landed.
    pub(crate) fn check_fence(&mut self, message: Id) {
        let Op { station, peer: Some(to), is_fenced: true, threshold: None, .. } =
            self.ops[message]
        else {
            return;
        };
        let is_ahead = |op: &Op| {
            (op.kind, op.station, op.peer, op.threshold)
                == (OperationKind::Write, station, Some(to), None)
        };
        let ahead: Vec<Id> =
            self.open_ops().filter(|&id| id < message && is_ahead(&self.ops[id])).collect();
        for id in ahead {
            let is_late = self.scopes.contains_key(&id) && !self.has_landed(id);
            let is_calm = self.trouble[station][to] == Trouble::None;
            self.reaches.entry(id).and_modify(|aim| aim.was_overtaken |= is_late && is_calm);
        }
    }

    /// Waits for one counted immediate, or with `at_once` takes one only if it has come.
    pub(crate) fn expect_immediate(&mut self, station: usize, at_once: bool) {
        if self.stations[station].tallies {
            let (op, options) = self.draft(OperationKind::Tally, station, None, 0);
            let (domain, endpoint) = self.at(station);
            let outcome = domain.expect_immediates(endpoint, TALLIED, 1, None, options);
            if let Some(id) = self.record(op, outcome.map(Some)).filter(|_| at_once) {
                self.cancel(id);
            }
        }
    }

    pub(crate) fn on_tallied(&mut self, id: Id) {
        let station = &mut self.stations[self.ops[id].station];
        station.tallied += u64::from(self.ops[id].has_succeeded());
        assert!(
            station.tallied <= station.tally_bounds.most,
            "#{id} counted an immediate too many"
        );
    }

    /// A write of this round whose immediate must yet arrive.
    pub(crate) fn missing_immediate(&self) -> Option<Id> {
        let is_missing = |id: Id, aim: &Reach| {
            let Op { station, peer: Some(to), .. } = self.ops[id] else { return false };
            let is_uncounted =
                aim.is_tallied && self.stations[to].tallied < self.stations[to].tally_bounds.least;
            let may_be_lost = self.trouble[station][to] != Trouble::None;
            self.ops[id].has_succeeded()
                && !may_be_lost
                && (aim.owes_immediate || (is_uncounted && self.is_calm()))
        };
        self.reaches
            .range(self.round_start..)
            .find(|&(&id, aim)| is_missing(id, aim))
            .map(|(&id, _)| id)
    }

    pub(crate) fn is_calm(&self) -> bool {
        self.trouble.iter().flatten().all(|&trouble| trouble == Trouble::None)
    }
}

/// The two parts of `len` bytes, the later one first.
fn halves(peer: Peer, target: (&RemoteRegion, u64), cut: usize, len: usize) -> [Scatter<'_>; 2] {
    [cut..len, 0..cut]
        .map(|bytes| Scatter::new(bytes.clone(), peer, (target.0, target.1 + bytes.start as u64)))
}
