//! Messages that wait for a receive.

use core::iter;

use super::{Arrival, Filter, Mask};
use crate::features::FAST_PATHS;
use crate::handles::ArrivalId;
use crate::storage::{HashIndex, List, Slab, Supply};

/// How many messages are tried in order before an index is used.
const FRONT: usize = 4;
/// How many distinct masks are matched in constant time. Each needs every message indexed anew.
const MASKS: usize = if FAST_PATHS { 4 } else { 1 };
/// How many scans it takes before a further mask displaces one that has an index.
const SCANS_TO_DISPLACE: usize = 16;

/// The indices that a domain's unexpected queues share: one for each of a queue's masks.
pub(crate) struct UnexpectedIndex([HashIndex; MASKS]);

impl UnexpectedIndex {
    pub(crate) const fn footprint(arrivals: u32) -> usize {
        HashIndex::footprint(if FAST_PATHS { arrivals } else { 0 }).saturating_mul(MASKS)
    }

    pub(crate) fn reserve(supply: &mut Supply, arrivals: u32) -> Self {
        let arrivals = if FAST_PATHS { arrivals } else { 0 };
        Self(core::array::from_fn(|_| HashIndex::reserve(supply, arrivals)))
    }
}

/// One endpoint's messages of one class. In each index, those that it has come first.
#[derive(Debug, Default)]
pub(crate) struct Unexpected {
    pub(crate) list: List,
    /// Differs between queues.
    pub(crate) seed: u64,
    masks: heapless::Vec<Mask, MASKS>,
    scans: usize,
    pub(super) comparisons: u64,
}

impl Unexpected {
    /// The oldest message that `wanted` accepts.
    #[inline]
    pub(super) fn find(
        &mut self,
        arrivals: &mut Slab<Arrival>,
        indices: &mut UnexpectedIndex,
        wanted: Filter,
    ) -> Option<ArrivalId> {
        let oldest = self.list.front()?;
        if wanted.accepts(arrivals[oldest].tag(), arrivals[oldest].source) {
            return Some(ArrivalId(oldest));
        }
        self.search(arrivals, indices, wanted).map(ArrivalId)
    }

    #[inline(never)]
    fn search(
        &mut self,
        arrivals: &mut Slab<Arrival>,
        indices: &mut UnexpectedIndex,
        wanted: Filter,
    ) -> Option<u32> {
        let (mut next, mask) = (self.list.front(), wanted.mask());
        for _ in (0..FRONT).filter(|_| FAST_PATHS) {
            let arrival = &arrivals[next?];
            self.comparisons += 1;
            if wanted.accepts(arrival.tag(), arrival.source) {
                return next;
            }
            next = arrival.link.next();
        }
        let slot = FAST_PATHS.then(|| self.slot_for(mask, arrivals, indices)).flatten();
        let slot = slot.filter(|&at| indices.0[at].make_room(arrivals.high_water() - 1).is_some());
        if let Some(slot) = slot {
            self.index_the_rest(slot, arrivals, &mut indices.0[slot]);
        }
        let first = &arrivals[self.list.front()?];
        let accepts = |&at: &u32| {
            let arrival = &arrivals[at];
            self.comparisons += 1;
            (!FAST_PATHS || (arrival.endpoint, arrival.class) == (first.endpoint, first.class))
                && wanted.accepts(arrival.tag(), arrival.source)
        };
        match slot {
            Some(slot) => indices.0[slot]
                .candidates(mask.hash(self.seed, wanted.tag, wanted.source))
                .find(accepts),
            None => iter::successors(next, |&at| arrivals[at].link.next()).find(accepts),
        }
    }

    fn slot_for(
        &mut self,
        mask: Mask,
        arrivals: &mut Slab<Arrival>,
        indices: &mut UnexpectedIndex,
    ) -> Option<usize> {
        if let Some(slot) = self.masks.iter().position(|&known| known == mask) {
            return Some(slot);
        }
        if self.masks.push(mask).is_ok() {
            return Some(self.masks.len() - 1);
        }
        self.scans = self.scans.wrapping_add(1);
        if !self.scans.is_multiple_of(SCANS_TO_DISPLACE) {
            return None;
        }
        let slot = self.scans / SCANS_TO_DISPLACE % indices.0.len();
        let mut next = self.list.front();
        while let Some(at) = next.filter(|&at| arrivals[at].indexed & 1 << slot != 0) {
            indices.0[slot].remove(at);
            arrivals[at].indexed &= !(1 << slot);
            next = arrivals[at].link.next();
        }
        self.masks[slot] = mask;
        Some(slot)
    }

    fn index_the_rest(&self, slot: usize, arrivals: &mut Slab<Arrival>, index: &mut HashIndex) {
        let newest_first = self.list.backwards(|at| arrivals[at].link);
        let mut next = newest_first.take_while(|&at| arrivals[at].indexed & 1 << slot == 0).last();
        while let Some(at) = next {
            let arrival = &mut arrivals[at];
            index.insert(self.masks[slot].hash(self.seed, arrival.tag(), arrival.source), at);
            arrival.indexed |= 1 << slot;
            next = arrival.link.next();
        }
    }

    #[inline]
    pub(super) fn remove(
        &mut self,
        arrivals: &mut Slab<Arrival>,
        indices: &mut UnexpectedIndex,
        ArrivalId(at): ArrivalId,
    ) {
        self.list.unlink(arrivals, at);
        if FAST_PATHS && !self.masks.is_empty() {
            self.unindex(&mut arrivals[at], indices, at);
        }
    }

    #[inline(never)]
    fn unindex(&mut self, arrival: &mut Arrival, indices: &mut UnexpectedIndex, at: u32) {
        let indexed = core::mem::take(&mut arrival.indexed);
        (0..MASKS)
            .filter(|slot| indexed & 1 << slot != 0)
            .for_each(|slot| indices.0[slot].remove(at));
        if self.list.is_empty() {
            self.masks.clear();
        }
    }
}
