//! One alarm for each slot, in a binary heap.

use cambric_hal::Instant;

use crate::storage::{Supply, Table};

pub(super) struct Timers {
    heap: Table<(Instant, u32)>,
    /// Where in the heap each slot is.
    places: Table<Option<u32>>,
}

impl Timers {
    pub(super) const fn footprint(slots: usize) -> usize {
        Table::<(Instant, u32)>::footprint(slots) + Table::<Option<u32>>::footprint(slots)
    }

    pub(super) fn reserve(supply: &mut Supply, slots: usize) -> Self {
        Self { heap: Table::reserve(supply, slots), places: Table::reserve(supply, slots) }
    }

    #[inline]
    pub(super) fn next(&self) -> Instant {
        self.heap.first().map_or(Instant::NEVER, |&(due, _)| due)
    }

    /// Makes the slot's alarm ring at `due` at the latest. An earlier alarm stays, so a deadline
    /// that keeps receding costs nothing until that one rings.
    #[inline]
    pub(super) fn ring_by(&mut self, slot: u32, due: Instant) {
        match self.places.reach(slot as usize).copied() {
            Some(Some(place)) if due < self.heap[place as usize].0 => {
                self.rise(place as usize, (due, slot));
            }
            Some(None) if due != Instant::NEVER && self.heap.push((due, slot)).is_ok() => {
                self.rise(self.heap.len() - 1, (due, slot));
            }
            _ => {}
        }
    }

    /// Removes an alarm that has rung, and returns its slot.
    #[inline]
    pub(super) fn pop(&mut self, now: Instant) -> Option<u32> {
        let &(_, slot) = self.heap.first().filter(|(due, _)| *due <= now)?;
        self.places[slot as usize] = None;
        let last = self.heap.pop()?;
        if !self.heap.is_empty() {
            self.sink(last);
        }
        Some(slot)
    }

    fn rise(&mut self, mut place: usize, alarm: (Instant, u32)) {
        while let Some(parent) = place.checked_sub(1).map(|before| before / 2)
            && alarm < self.heap[parent]
        {
            self.put(place, self.heap[parent]);
            place = parent;
        }
        self.put(place, alarm);
    }

    fn sink(&mut self, alarm: (Instant, u32)) {
        let mut place = 0;
        while let children = (2 * place + 1..self.heap.len().min(2 * place + 3))
            && let Some(child) = children.min_by_key(|&child| self.heap[child])
            && self.heap[child] < alarm
        {
            self.put(place, self.heap[child]);
            place = child;
        }
        self.put(place, alarm);
    }

    fn put(&mut self, place: usize, alarm: (Instant, u32)) {
        self.heap[place] = alarm;
        self.places[alarm.1 as usize] = Some(place as u32);
    }
}

#[cfg(test)]
mod tests {
    use std::vec::Vec;

    use cambric_hal_sim::Heap;

    use super::*;

    #[test]
    fn each_slot_rings_once_at_its_earliest_time() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut timers = Supply::build(Heap::leak(), |it| Timers::reserve(it, 100)).unwrap();
        let mut earliest = [u64::MAX; 100];
        for slot in (0..100).cycle().take(500) {
            let due = random.u64(..1000);
            earliest[slot] = earliest[slot].min(due);
            timers.ring_by(slot as u32, Instant::from_nanos(due));
        }
        let mut expected: Vec<u32> =
            (0..100).filter(|&slot| earliest[slot as usize] <= 200).collect();
        expected.sort_by_key(|&slot| earliest[slot as usize]);
        let rung: Vec<_> = core::iter::from_fn(|| timers.pop(Instant::from_nanos(200))).collect();
        assert_eq!(rung, expected);
    }
}
