//! Messages that wait for a receive.

use core::iter;

use super::{Arrival, FRONT, Mask, Match};
use crate::features::FAST_PATHS;
use crate::storage::{HashIndex, List, Slab, Supply};

/// How many distinct masks are matched in constant time. Each needs every message indexed anew.
const MASKS: usize = 4;
/// How many scans it takes before a further mask displaces one that has an index.
const SCANS_TO_DISPLACE: usize = 16;

/// The indices that a domain's unexpected queues share: one for each of a queue's masks.
pub(crate) struct UnexpectedIndex([HashIndex; MASKS]);

impl UnexpectedIndex {
    pub(crate) const fn footprint(arrivals: u32) -> usize {
        HashIndex::footprint(arrivals).saturating_mul(MASKS)
    }

    pub(crate) fn reserve(supply: &mut Supply, arrivals: u32) -> Self {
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
}

impl Unexpected {
    /// The oldest message that `wanted` accepts.
    pub(crate) fn find(
        &mut self,
        arrivals: &mut Slab<Arrival>,
        indices: &mut UnexpectedIndex,
        wanted: &Match,
        comparisons: &mut u64,
    ) -> Option<u32> {
        let mut accepts = |arrival: &Arrival| {
            *comparisons += 1;
            wanted.accepts(arrival.tag(), arrival.peer)
        };
        let mut next = self.list.front();
        for _ in 0..FRONT {
            if accepts(&arrivals[next?]) {
                return next;
            }
            next = arrivals[next?].link.next();
        }
        let mask = wanted.mask();
        let Some(slot) = FAST_PATHS.then(|| self.slot_for(mask, arrivals, indices)).flatten()
        else {
            let mut rest = iter::successors(next, |&at| arrivals[at].link.next());
            return rest.find(|&at| accepts(&arrivals[at]));
        };
        self.index_the_rest(slot, arrivals, &mut indices.0[slot]);
        let endpoint = arrivals[self.list.front()?].endpoint;
        indices.0[slot].candidates(mask.hash(self.seed, wanted.tag, wanted.source)).find(|&at| {
            let arrival = &arrivals[at];
            arrival.endpoint == endpoint && arrival.class() == wanted.class && accepts(arrival)
        })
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
        let slot = self.scans / SCANS_TO_DISPLACE % MASKS;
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
        let newest_first = iter::successors(self.list.back(), |&at| arrivals[at].link.previous());
        let mut next = newest_first.take_while(|&at| arrivals[at].indexed & 1 << slot == 0).last();
        while let Some(at) = next {
            let arrival = &mut arrivals[at];
            index.insert(self.masks[slot].hash(self.seed, arrival.tag(), arrival.peer), at);
            arrival.indexed |= 1 << slot;
            next = arrival.link.next();
        }
    }

    pub(crate) fn remove(
        &mut self,
        arrivals: &mut Slab<Arrival>,
        indices: &mut UnexpectedIndex,
        at: u32,
    ) {
        self.list.unlink(arrivals, at);
        let indexed = core::mem::take(&mut arrivals[at].indexed);
        (0..MASKS)
            .filter(|slot| FAST_PATHS && indexed & 1 << slot != 0)
            .for_each(|slot| indices.0[slot].remove(at));
        if self.list.is_empty() {
            self.masks.clear();
        }
    }
}
