//! Receives that wait for a message.

use core::iter;

use super::{Class, Filter, Mask};
use crate::features::FAST_PATHS;
use crate::handles::{ContactId, OpId};
use crate::hint::likely;
use crate::operation::{Op, OpFlags};
use crate::storage::{HashIndex, List, Slab, Supply, Table, mix};

/// How many distinct masks are matched in constant time. More are matched by a scan.
const MASKS: usize = if FAST_PATHS { 8 } else { 1 };

/// Indexing a receive costs about as much as comparing this many, so each packet pays for a scan
/// that long. What is not spent is saved, up to the longest scan.
const SCAN_PER_PACKET: u64 = 16;
const LONGEST_SCAN: u64 = 512;

/// What is known of an indexed receive.
#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    age: u64,
    /// The place of its mask among its queue's, if that found one.
    mask: Option<u8>,
}

/// The index that a domain's posted queues share.
pub(super) struct PostedIndex {
    by_match: HashIndex,
    by_source: HashIndex,
    entries: Table<Entry>,
    next_age: u64,
}

impl PostedIndex {
    pub(super) const fn footprint(operations: u32) -> usize {
        let operations = if FAST_PATHS { operations } else { 0 };
        let entries = Table::<Entry>::footprint(operations as usize);
        HashIndex::footprint(operations).saturating_mul(2).saturating_add(entries)
    }

    pub(super) fn reserve(supply: &mut Supply, operations: u32) -> Self {
        let operations = if FAST_PATHS { operations } else { 0 };
        Self {
            by_match: HashIndex::reserve(supply, operations),
            by_source: HashIndex::reserve(supply, operations),
            entries: Table::reserve(supply, operations as usize),
            next_age: 0,
        }
    }

    fn make_room(&mut self, op: u32) -> Option<()> {
        self.entries.reach(op as usize)?;
        self.by_match.make_room(op).and(self.by_source.make_room(op))
    }

    #[inline]
    fn insert(&mut self, seed: u64, op: &Op, at: u32) {
        self.by_match.insert(Filter::of(op).mask().hash(seed, op.tag, op.source), at);
        if op.source != ContactId::NONE {
            self.by_source.insert(mix(seed, op.source.0.into()), at);
        }
    }

    #[inline]
    fn remove(&mut self, op: &Op, at: u32) {
        self.by_match.remove(at);
        if op.source != ContactId::NONE {
            self.by_source.remove(at);
        }
    }
}

/// One endpoint's receives of one class. Those that are indexed come first.
#[derive(Debug, Default)]
pub(super) struct Posted {
    pub(super) list: List,
    /// Differs between queues.
    pub(super) seed: u64,
    last_indexed: Option<OpId>,
    /// How much of what packets have paid for scans is gone.
    spent: u64,
    /// Each mask in the index, and how many receives have it.
    masks: heapless::Vec<(Mask, u32), MASKS>,
    /// Indexed receives whose mask found no place.
    maskless: u32,
    pub(super) comparisons: u64,
}

impl Posted {
    fn iter<'a>(&self, ops: &'a Slab<Op>) -> impl Iterator<Item = u32> + use<'a> {
        iter::successors(self.list.front(), |&index| ops[index].link.next())
    }

    #[inline]
    fn first_unindexed(&self, ops: &Slab<Op>) -> u32 {
        match self.last_indexed.filter(|_| FAST_PATHS) {
            Some(last) => ops[last].link.next_or_none(),
            None => self.list.front_or_none(),
        }
    }

    /// The oldest receive that accepts a message, which follows this many `packets`.
    #[inline]
    pub(super) fn find(
        &mut self,
        ops: &mut Slab<Op>,
        index: &mut PostedIndex,
        tag: u64,
        source: ContactId,
        packets: u64,
    ) -> Option<u32> {
        if FAST_PATHS
            && !likely(self.last_indexed.is_none())
            && let Some(op) = self.look_up(ops, index, tag, source)
        {
            return Some(op);
        }
        let paid = LONGEST_SCAN + SCAN_PER_PACKET * packets;
        let allowed = if FAST_PATHS { LONGEST_SCAN.min(paid - self.spent) } else { 0 };
        let (mut next, mut left) = (self.first_unindexed(ops), allowed);
        while let Some(op) = ops.at(next).filter(|op| !Filter::of(op).accepts(tag, source)) {
            next = op.link.next_or_none();
            if likely(left > 0) {
                left -= 1;
            } else if self.index_the_rest(ops, index).is_some() {
                self.spent = paid;
                self.comparisons += allowed;
                return self.look_up(ops, index, tag, source);
            }
        }
        if FAST_PATHS {
            self.spent = paid - left;
            self.comparisons += allowed - left;
        }
        OpId(next).some().map(|op| op.0)
    }

    /// The oldest indexed receive that accepts a message.
    #[inline(never)]
    fn look_up(
        &mut self,
        ops: &Slab<Op>,
        index: &PostedIndex,
        tag: u64,
        source: ContactId,
    ) -> Option<u32> {
        let (first, mut compared) = (&ops[self.list.front()?], 0);
        let mut accepts = |&op: &u32| {
            compared += 1;
            Filter::of(&ops[op]).accepts(tag, source) && is_beside(&ops[op], first)
        };
        let oldest = if self.maskless > 0 {
            self.iter(ops).take_while(|&op| ops[op].has(OpFlags::INDEXED)).find(accepts)
        } else {
            let masks = self.masks.iter().filter(|(_, count)| *count > 0);
            // Masks may share a hash, and only receives with the same one are filed in order.
            let has = |op: u32, mask: Mask| Filter::of(&ops[op]).mask() == mask;
            masks
                .filter_map(|&(mask, _)| {
                    let mut candidates =
                        index.by_match.candidates(mask.hash(self.seed, tag, source));
                    candidates.find(|op| accepts(op) && has(*op, mask))
                })
                .min_by_key(|&op| index.entries[op as usize].age)
        };
        self.comparisons += compared;
        oldest
    }

    /// The oldest receive that is directed at `source`, and for which `wanted` holds.
    pub(super) fn find_directed(
        &mut self,
        ops: &mut Slab<Op>,
        index: &mut PostedIndex,
        source: ContactId,
        wanted: impl Fn(&Op) -> bool,
    ) -> Option<OpId> {
        let is_indexed = self.index_the_rest(ops, index).is_some();
        let first = &ops[self.list.front()?];
        let fits = |&op: &u32| {
            let record = &ops[op];
            record.source == source && is_beside(record, first) && wanted(record)
        };
        let found = match is_indexed {
            true => index.by_source.candidates(mix(self.seed, source.0.into())).find(fits),
            false => self.iter(ops).find(fits),
        };
        found.map(OpId)
    }

    /// Indexes the receives that have been posted since last time, if that can be done.
    #[cfg_attr(feature = "fast-paths", cold)]
    fn index_the_rest(&mut self, ops: &mut Slab<Op>, index: &mut PostedIndex) -> Option<()> {
        self.list.front().filter(|_| FAST_PATHS)?;
        index.make_room(ops.high_water() - 1)?;
        while let at = self.first_unindexed(ops)
            && let Some(op) = ops.at_mut(at)
        {
            let place = self.count_mask(Filter::of(op).mask());
            index.next_age += 1;
            index.entries[at as usize] = Entry { age: index.next_age, mask: place };
            index.insert(self.seed, op, at);
            self.maskless += u32::from(place.is_none());
            op.flags.insert(OpFlags::INDEXED);
            self.last_indexed = Some(OpId(at));
        }
        Some(())
    }

    /// Counts a receive with this mask, and returns the mask's place, if it has or gets one.
    fn count_mask(&mut self, mask: Mask) -> Option<u8> {
        let place = self.masks.iter().position(|&(known, _)| known == mask);
        let place = place.or_else(|| self.add_mask(mask))?;
        self.masks[place].1 += 1;
        Some(place as u8)
    }

    #[cold]
    fn add_mask(&mut self, mask: Mask) -> Option<usize> {
        let vacant = self.masks.iter().position(|&(_, count)| count == 0);
        let place =
            vacant.or_else(|| self.masks.push((mask, 0)).ok().map(|()| self.masks.len() - 1))?;
        self.masks[place].0 = mask;
        Some(place)
    }

    #[inline]
    pub(super) fn remove(&mut self, ops: &mut Slab<Op>, index: &mut PostedIndex, op: OpId) {
        if ops[op].has(OpFlags::INDEXED) {
            self.unindex(&mut ops[op], index, op.0);
        }
        self.list.unlink(ops, op.0);
    }

    #[cold]
    fn unindex(&mut self, op: &mut Op, index: &mut PostedIndex, at: u32) {
        op.flags.remove(OpFlags::INDEXED);
        index.remove(op, at);
        match index.entries[at as usize].mask {
            Some(place) => self.masks[usize::from(place)].1 -= 1,
            None => self.maskless -= 1,
        }
        if self.last_indexed != Some(OpId(at)) {
            return;
        }
        let previous = op.link.previous().filter(|_| self.list.front() != Some(at));
        self.last_indexed = previous.map(OpId);
        if previous.is_none() {
            self.masks.clear();
        }
    }

    /// Directs at `to` the receives for which `wanted` holds, which are all from `from`.
    pub(super) fn redirect(
        &mut self,
        ops: &mut Slab<Op>,
        index: &mut PostedIndex,
        [from, to]: [ContactId; 2],
        wanted: impl Fn(&Op) -> bool,
    ) {
        if self.index_the_rest(ops, index).is_none() {
            while let Some(op) = self.last_indexed.filter(|_| FAST_PATHS) {
                self.unindex(&mut ops[op], index, op.0);
            }
            let mut next = self.list.front();
            while let Some(op) = next.map(|at| &mut ops[at]) {
                if wanted(op) {
                    op.source = to;
                }
                next = op.link.next();
            }
            return;
        }
        // The index lists the oldest first, so those that `to` has already are filed again too.
        let mut first = None;
        while from != to
            && let moved = self.find_directed(ops, index, from, &wanted)
            && let own =
                self.find_directed(ops, index, to, |_| true).filter(|&it| Some(it) != first)
            && let Some(op) =
                moved.into_iter().chain(own).min_by_key(|it| index.entries[it.0 as usize].age)
        {
            first.get_or_insert(op);
            index.remove(&ops[op], op.0);
            ops[op].source = to;
            index.insert(self.seed, &ops[op], op.0);
        }
    }
}

/// Tells one queue's receives from others' that share their hash.
fn is_beside(op: &Op, other: &Op) -> bool {
    !FAST_PATHS || (op.endpoint == other.endpoint && Class::of(op) == Class::of(other))
}

#[cfg(test)]
mod tests;
