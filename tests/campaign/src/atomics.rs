//! Atomics. Each station has a lane of every region to itself, where the model replays its atomics
//! in the order posted. All stations add to one shared word, each atomic with a bit of its own.

use cambric_core::{
    Access, Atomic, AtomicKind, AtomicOp, Buffer, Completion, Datatype, Error, OperationKind,
};

use crate::accesses::Scope;
use crate::journal::note;
use crate::memory::BLANK;
use crate::operations::Id;
use crate::plan::{Dice, Fabric};
use crate::world::World;

const LANE: usize = 96;
/// The shared word, and a lane for each station that there can be.
pub(crate) const CELLS: usize = 8 + 6 * LANE;

#[derive(Clone, Debug)]
pub(crate) struct Change {
    op: AtomicOp,
    datatype: Datatype,
    operands: Vec<u8>,
    compares: Vec<u8>,
    fetched: Option<Vec<u8>>,
}

fn number(bytes: &[u8], is_signed: bool) -> i128 {
    let fill = if is_signed && bytes[bytes.len() - 1] >= 0x80 { 0xff } else { 0 };
    i128::from_le_bytes(std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(fill)))
}

impl Change {
    fn apply(&self, target: &mut [u8]) {
        use AtomicOp::*;
        let size = self.datatype.size();
        let is_signed =
            matches!(self.datatype, Datatype::I8 | Datatype::I16 | Datatype::I32 | Datatype::I64);
        for (index, element) in target.chunks_mut(size).enumerate() {
            let nth =
                |bytes: &[u8]| bytes.chunks(size).nth(index).map_or(0, |it| number(it, is_signed));
            let (old, given, wanted) =
                (number(element, is_signed), nth(&self.operands), nth(&self.compares));
            let swap_if = |holds| if holds { given } else { old };
            let new = match self.op {
                Min => old.min(given),
                Max => old.max(given),
                Sum => old + given,
                Product => old.wrapping_mul(given),
                LogicalOr => (old != 0 || given != 0).into(),
                LogicalAnd => (old != 0 && given != 0).into(),
                LogicalXor => ((old != 0) ^ (given != 0)).into(),
                BitOr => old | given,
                BitAnd => old & given,
                BitXor => old ^ given,
                Write => given,
                SwapIfEqual => swap_if(wanted == old),
                SwapIfNotEqual => swap_if(wanted != old),
                SwapIfLessOrEqual => swap_if(wanted <= old),
                SwapIfLess => swap_if(wanted < old),
                SwapIfGreaterOrEqual => swap_if(wanted >= old),
                SwapIfGreater => swap_if(wanted > old),
                SwapMasked => given & wanted | old & !wanted,
                _ => old,
            };
            element.copy_from_slice(&new.to_le_bytes()[..size]);
        }
    }
}

impl World {
    /// A random atomic on integers, and its offset in a lane.
    fn any_change(&mut self) -> (AtomicKind, Change, usize) {
        let (op, datatype) = (self.rng.pick(&AtomicOp::ALL), self.rng.pick(&Datatype::ALL[..8]));
        let mut kinds = [AtomicKind::Plain, AtomicKind::Fetch, AtomicKind::Compare];
        self.rng.shuffle(&mut kinds);
        let kind = kinds.into_iter().find(|&kind| op.is_valid(datatype, kind)).unwrap();
        let len = datatype.size() * self.rng.size((LANE - 8) / datatype.size()).max(1);
        let mut bytes =
            |len| (0..len).map(|_| self.rng.pick(&[0, 1, 2, 0x7f, 0x80, 0xff])).collect();
        let (operands, compares) =
            (bytes(len), bytes(if kind == AtomicKind::Compare { len } else { 0 }));
        let is_skewed = self.plan.fabric != Fabric::Stock && self.rng.one_in(30);
        (kind, Change { op, datatype, operands, compares, fetched: None }, usize::from(is_skewed))
    }

    /// The atomics that have been aimed at an area's shared word.
    fn adders(&self, area: usize) -> Vec<Id> {
        let is_adder = |id: &Id| matches!(&self.reaches[id].scope, at if at.area == area && at.range.start == 0);
        self.changes.keys().copied().filter(is_adder).collect()
    }

    pub(crate) fn atomic_any(&mut self, station: usize) {
        // Atomics are ordered between two endpoints, so a lane is always reached by the same one.
        let other = self.other_than(station);
        let (to, is_odd) = (self.stations[other].host, self.is_odd());
        let Some((door, remote)) =
            self.door_at(to, is_odd).filter(|&(door, _)| self.doors[door].range.start == 0)
        else {
            return;
        };
        if self.areas[self.doors[door].area].is_opaque {
            return;
        }
        let (mut kind, mut change, skew) = self.any_change();
        let (mut start, adders) =
            (8 + station * LANE + skew, self.adders(self.doors[door].area).len());
        if adders < 32 && self.rng.one_in(3) {
            let operands = (1u64 << (2 * adders)).to_le_bytes().into();
            change = Change {
                op: AtomicOp::Sum,
                datatype: Datatype::U64,
                operands,
                compares: Vec::new(),
                fetched: None,
            };
            (kind, start) = (self.rng.pick(&[AtomicKind::Plain, AtomicKind::Fetch]), 0);
        }
        let (len, fetches) = (change.operands.len(), kind != AtomicKind::Plain);
        let rights = match (change.op, fetches) {
            (AtomicOp::Read, _) => Access::READ,
            (_, true) => Access::all(),
            (_, false) => Access::WRITE,
        };
        let Some(mut aim) = self.aim(door, start..start + len, rights) else { return };
        aim.must_fail |= !start.is_multiple_of(change.datatype.size());
        let draft = self.draft(
            if fetches { OperationKind::Fetch } else { OperationKind::Atomic },
            station,
            Some(to),
            len,
        );
        let (mut op, options) = self.vary(draft);
        if op.threshold.is_some() && start > 0 {
            return;
        }
        let has_buffer = op.is_quiet || (fetches && (len > 8 || self.rng.bool()));
        let results =
            if has_buffer { self.lend(&mut op, &vec![BLANK; len]) } else { Buffer::empty() };
        let (peer, atomic) = (
            self.peer(station, to),
            Atomic::untyped(kind, change.op, change.datatype, &change.operands, &change.compares),
        );
        let (domain, endpoint) = self.at(station);
        let outcome =
            domain.atomic(endpoint, peer, (&remote, start as u64), atomic, results, options);
        if let Some(id) = self.record(op, outcome.map(Some).map_err(Error::from)) {
            note!(self, "#{id} is {change:?}");
            self.note_reach(id, aim);
            self.changes.insert(id, change);
        }
    }

    pub(crate) fn on_fetched(&mut self, id: Id, done: &Completion) {
        let (op, Some(first)) = (&self.ops[id], done.data.filter(|_| done.result.is_ok())) else {
            return;
        };
        let first = &first.to_le_bytes()[..op.len.min(8)];
        let fetched = if done.buffer.is_empty() {
            first.to_vec()
        } else {
            self.arena.read(&op.block, 0..op.len)
        };
        assert!(fetched.starts_with(first), "#{id}'s buffer and data differ");
        self.changes.entry(id).and_modify(|change| change.fetched = Some(fetched));
    }

    /// Whether an atomic that has ended took effect, if that can be known.
    fn took_effect(&self, id: Id) -> Option<bool> {
        match self.ops[id].end?.result {
            Some(Ok(())) => Some(true),
            Some(Err(Error::Access(_) | Error::Busy(_))) => Some(false),
            _ => (self.ops[id].is_cancelled || self.reaches[&id].must_fail).then_some(false),
        }
    }

    /// Replays the round's atomics on the shadows.
    pub(crate) fn check_atomics(&mut self) {
        let round: Vec<Id> = self.changes.range(self.round_start..).map(|(&id, _)| id).collect();
        for id in round {
            let (aim, change) = (self.reaches[&id].clone(), self.changes[&id].clone());
            let Scope { area, ref range } = aim.scope;
            let took_effect = self.took_effect(id);
            if took_effect == Some(true) {
                assert!(!aim.must_fail, "#{id} should have been refused");
                assert_eq!(
                    change.fetched.is_some(),
                    self.ops[id].kind == OperationKind::Fetch,
                    "#{id}"
                );
                self.add_to_bounds(id, &aim, |bounds| &mut bounds.least);
            }
            let lane = 8 + self.ops[id].station * LANE;
            let is_lost =
                self.scopes.values().any(|lost| (lost.area, lost.range.start) == (area, lane));
            match took_effect {
                _ if range.start == 0 || is_lost => {}
                None => _ = self.scopes.insert(id, Scope { area, range: lane..lane + LANE }),
                Some(false) => {}
                Some(true) => {
                    let target = &mut self.areas[area].shadow[range.clone()];
                    assert!(
                        change.fetched.as_ref().is_none_or(|old| old == target),
                        "#{id} fetched wrong values"
                    );
                    change.apply(target);
                }
            }
        }
        (0..self.areas.len()).for_each(|area| self.check_shared_word(area));
    }

    fn check_shared_word(&self, area: usize) {
        let word = |bytes: &[u8]| number(bytes, false);
        let (mut rest, adders) = (word(&self.area_bytes(area, 0..8)), self.adders(area));
        let bit = |id: &Id| word(&self.changes[id].operands);
        let saw =
            |id: &Id, other: &Id| Some(word(self.changes[id].fetched.as_ref()?) & bit(other) != 0);
        for id in &adders {
            let is_there = rest & bit(id) != 0;
            assert!(
                self.took_effect(*id).is_none_or(|did| did == is_there),
                "#{id} was applied: {is_there}"
            );
            rest &= !bit(id);
            for (other, both) in adders
                .iter()
                .filter_map(|other| Some((other, saw(id, other)?, saw(other, id)?)))
                .map(|(other, a, b)| (other, u8::from(a) + u8::from(b)))
            {
                assert_eq!(both, u8::from(id != other), "#{id} and #{other} came in no order");
            }
        }
        assert_eq!(rest, 0, "an atomic was applied twice to area {area}");
    }
}
