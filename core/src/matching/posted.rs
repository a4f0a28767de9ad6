//! Receives that wait for a message.

use core::iter;

use super::{Class, FRONT, Mask, Match};
use crate::events::{Op, OpFlags};
use crate::features::FAST_PATHS;
use crate::handles::Peer;
use crate::storage::{HashIndex, List, Slab, Supply};

/// How many distinct masks are matched in constant time. More are matched by a scan.
const MASKS: usize = 8;

/// The index that a domain's posted queues share.
pub(crate) struct PostedIndex {
    by_match: HashIndex,
    next_order: u64,
}

impl PostedIndex {
    pub(crate) fn reserve(supply: &mut Supply, operations: u32) -> Self {
        Self { by_match: HashIndex::reserve(supply, operations), next_order: 0 }
    }
}

/// One endpoint's receives of one class. Those that are indexed come first.
#[derive(Debug, Default)]
pub(crate) struct Posted {
    pub(crate) list: List,
    /// Differs between queues.
    pub(crate) seed: u64,
    /// Each mask in the index, and how many receives have it.
    masks: heapless::Vec<(Mask, u32), MASKS>,
    unindexable: u32,
}

impl Posted {
    pub(crate) fn iter<'a>(&self, ops: &'a Slab<Op>) -> impl Iterator<Item = u32> + use<'a> {
        iter::successors(self.list.front(), |&index| ops[index].link.next())
    }

    /// The oldest receive that accepts a message.
    pub(crate) fn find(
        &mut self,
        ops: &mut Slab<Op>,
        index: &mut PostedIndex,
        (tag, source): (u64, Peer),
        comparisons: &mut u64,
    ) -> Option<u32> {
        let mut accepts = |ops: &Slab<Op>, op: u32| {
            *comparisons += 1;
            Match::of(&ops[op]).accepts(tag, source)
        };
        let mut next = self.list.front();
        // Once there is an index, the rest of the front is no quicker to try.
        for _ in 0..if self.masks.is_empty() { FRONT } else { 1 } {
            if accepts(ops, next?) {
                return next;
            }
            next = ops[next?].link.next();
        }
        if FAST_PATHS && !ops[self.list.back()?].has(OpFlags::INDEXED) {
            self.index_the_rest(ops, index);
        }
        if !FAST_PATHS || self.unindexable > 0 {
            return self.iter(ops).find(|&op| accepts(ops, op));
        }
        let mut oldest: Option<u32> = None;
        for (mask, _) in self.masks.iter().filter(|(_, count)| *count > 0) {
            let mut candidates = index.by_match.candidates(mask.hash(self.seed, tag, source));
            let found = candidates.find(|&op| self.holds(&ops[op], ops) && accepts(ops, op));
            if found.is_some_and(|op| oldest.is_none_or(|other| ops[op].order < ops[other].order)) {
                oldest = found;
            }
        }
        oldest
    }

    /// Tells this queue's receives from others' that share their hash.
    fn holds(&self, op: &Op, ops: &Slab<Op>) -> bool {
        self.list.front().is_some_and(|first| {
            op.endpoint == ops[first].endpoint && Class::of(op) == Class::of(&ops[first])
        })
    }

    #[inline(never)]
    fn index_the_rest(&mut self, ops: &mut Slab<Op>, index: &mut PostedIndex) {
        let newest_first = iter::successors(self.list.back(), |&op| ops[op].link.previous());
        let mut next = newest_first
            .take_while(|&op| !ops[op].has(OpFlags::INDEXED | OpFlags::UNINDEXABLE))
            .last();
        while let Some(at) = next {
            let op = &mut ops[at];
            let mask = Match::of(op).mask();
            if let Some(place) = self.count_mask(mask) {
                op.mask = place as u8;
                index.by_match.insert(mask.hash(self.seed, op.tag, op.peer), at);
                index.next_order += 1;
                op.order = index.next_order;
                op.flags.insert(OpFlags::INDEXED);
            } else {
                self.unindexable += 1;
                op.flags.insert(OpFlags::UNINDEXABLE);
            }
            next = op.link.next();
        }
    }

    /// Counts a receive with this mask, and returns the mask's place, if it has or gets one.
    fn count_mask(&mut self, mask: Mask) -> Option<usize> {
        let known = self.masks.iter().position(|&(known, _)| known == mask);
        let place = known
            .or_else(|| self.masks.iter().position(|&(_, count)| count == 0))
            .or_else(|| self.masks.push((mask, 0)).ok().map(|()| self.masks.len() - 1))?;
        self.masks[place] = (mask, self.masks[place].1 + 1);
        Some(place)
    }

    pub(crate) fn remove(&mut self, ops: &mut Slab<Op>, index: &mut PostedIndex, at: u32) {
        self.list.unlink(ops, at);
        let op = &mut ops[at];
        if op.has(OpFlags::INDEXED) {
            index.by_match.remove(at);
            self.masks[usize::from(op.mask)].1 -= 1;
            if self.list.is_empty() {
                self.masks.clear();
            }
        }
        self.unindexable -= u32::from(op.has(OpFlags::UNINDEXABLE));
        op.flags.remove(OpFlags::INDEXED | OpFlags::UNINDEXABLE);
    }
}
