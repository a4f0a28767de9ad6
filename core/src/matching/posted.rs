//! Receives that wait for a message.

use core::iter;

use super::{Class, FRONT, Filter, Mask};
use crate::features::FAST_PATHS;
use crate::handles::{ContactId, OpId};
use crate::operation::{Op, OpFlags};
use crate::storage::{HashIndex, List, Slab, Supply, Table, mix};

/// How many distinct masks are matched in constant time. More are matched by a scan.
const MASKS: usize = if FAST_PATHS { 8 } else { 1 };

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
}

/// One endpoint's receives of one class. Those that are indexed come first.
#[derive(Debug, Default)]
pub(super) struct Posted {
    pub(super) list: List,
    /// Differs between queues.
    pub(super) seed: u64,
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

    /// The oldest receive that accepts a message.
    pub(super) fn find(
        &mut self,
        ops: &mut Slab<Op>,
        index: &mut PostedIndex,
        tag: u64,
        source: ContactId,
    ) -> Option<u32> {
        // Once there is an index, the rest of the front is no quicker to try.
        let mut next = self.list.front();
        let front = if self.masks.is_empty() { FRONT } else { 1 };
        for tried in (0..front).filter(|_| FAST_PATHS) {
            self.comparisons += u64::from(tried > 0);
            if Filter::of(&ops[next?]).accepts(tag, source) {
                return next;
            }
            next = ops[next?].link.next();
        }
        let is_indexed = self.index_the_rest(ops, index).is_some() && self.maskless == 0;
        let (first, mut compared) = (&ops[self.list.front()?], 0);
        let mut accepts = |op: u32| {
            compared += 1;
            Filter::of(&ops[op]).accepts(tag, source) && is_beside(&ops[op], first)
        };
        let mut oldest = if is_indexed { None } else { self.iter(ops).find(|&op| accepts(op)) };
        let age = |op: u32| index.entries[op as usize].age;
        for (mask, _) in self.masks.iter().filter(|(_, count)| is_indexed && *count > 0) {
            for op in index.by_match.candidates(mask.hash(self.seed, tag, source)) {
                if accepts(op) {
                    oldest = oldest.filter(|&it| age(it) < age(op)).or(Some(op));
                    break;
                }
            }
        }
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
    #[inline]
    fn index_the_rest(&mut self, ops: &mut Slab<Op>, index: &mut PostedIndex) -> Option<()> {
        match self.list.back().filter(|_| FAST_PATHS)? {
            newest if ops[newest].has(OpFlags::INDEXED) => Some(()),
            _ => self.index_the_newest(ops, index),
        }
    }

    #[inline(never)]
    fn index_the_newest(&mut self, ops: &mut Slab<Op>, index: &mut PostedIndex) -> Option<()> {
        let mut next = self.list.front().filter(|&oldest| !ops[oldest].has(OpFlags::INDEXED));
        if next.is_none() {
            let newest_first = self.list.backwards(|op| ops[op].link);
            next = newest_first.take_while(|&op| !ops[op].has(OpFlags::INDEXED)).last();
        }
        index.make_room(ops.high_water() - 1)?;
        while let Some(at) = next {
            let op = &mut ops[at];
            let mask = Filter::of(op).mask();
            let place = self.count_mask(mask);
            index.next_age += 1;
            index.entries[at as usize] = Entry { age: index.next_age, mask: place };
            index.by_match.insert(mask.hash(self.seed, op.tag, op.source), at);
            if mask.directed {
                index.by_source.insert(mix(self.seed, op.source.0.into()), at);
            }
            self.maskless += u32::from(place.is_none());
            op.flags.insert(OpFlags::INDEXED);
            next = op.link.next();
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
        self.list.unlink(ops, op.0);
        if FAST_PATHS && ops[op].has(OpFlags::INDEXED) {
            self.unindex(&mut ops[op], index, op.0);
        }
    }

    #[inline(never)]
    fn unindex(&mut self, op: &mut Op, index: &mut PostedIndex, at: u32) {
        op.flags.remove(OpFlags::INDEXED);
        index.by_match.remove(at);
        if op.source != ContactId::NONE {
            index.by_source.remove(at);
        }
        match index.entries[at as usize].mask {
            Some(place) => self.masks[usize::from(place)].1 -= 1,
            None => self.maskless -= 1,
        }
        if self.list.is_empty() {
            self.masks.clear();
        }
    }

    /// Empties the index, so that receives can be given another source.
    pub(super) fn unindex_all(&mut self, ops: &mut Slab<Op>, index: &mut PostedIndex) {
        let mut next = self.list.front();
        while let Some(at) = next.filter(|&at| FAST_PATHS && ops[at].has(OpFlags::INDEXED)) {
            self.unindex(&mut ops[at], index, at);
            next = ops[at].link.next();
        }
    }
}

/// Tells one queue's receives from others' that share their hash.
fn is_beside(op: &Op, other: &Op) -> bool {
    !FAST_PATHS || (op.endpoint == other.endpoint && Class::of(op) == Class::of(other))
}
