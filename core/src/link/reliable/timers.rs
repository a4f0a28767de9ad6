//! One alarm for each slot. They are ordered in a heap, or without `fast-paths` scanned.

use cambric_hal::Instant;

use crate::features::FAST_PATHS;
use crate::storage::{Heap, HeapNodes, Supply, Table};

pub(super) struct Timers {
    alarms: Table<Alarm>,
    order: Option<(HeapNodes, Heap)>,
    /// The earliest alarm, and its slot.
    next: (Instant, u32),
}

struct Alarm(Instant);

impl Default for Alarm {
    fn default() -> Self {
        Self(Instant::NEVER)
    }
}

const NO_ALARM: (Instant, u32) = (Instant::NEVER, 0);

impl Timers {
    pub(super) const fn footprint(slots: u32) -> usize {
        let order = if FAST_PATHS { HeapNodes::footprint(slots) } else { 0 };
        Table::<Alarm>::footprint(slots as usize) + order
    }

    pub(super) fn reserve(supply: &mut Supply, slots: u32) -> Self {
        let order = FAST_PATHS.then(|| (HeapNodes::reserve(supply, slots), Heap::default()));
        Self { alarms: Table::reserve(supply, slots as usize), order, next: NO_ALARM }
    }

    #[inline]
    pub(super) fn next(&self) -> Instant {
        self.next.0
    }

    /// Makes the slot's alarm ring at `due` at the latest. An earlier alarm stays, so a deadline
    /// that keeps receding costs nothing until that one rings.
    #[inline]
    pub(super) fn ring_by(&mut self, slot: u32, due: Instant) {
        if self.alarms.reach(slot as usize).is_some_and(|alarm| due < alarm.0) {
            self.set(slot, due);
        }
    }

    /// Removes an alarm that has rung, and returns its slot.
    #[inline]
    pub(super) fn pop(&mut self, now: Instant) -> Option<u32> {
        let (due, slot) = self.next;
        (due <= now && due != Instant::NEVER).then(|| self.set(slot, Instant::NEVER))?;
        Some(slot)
    }

    #[inline(never)]
    fn set(&mut self, slot: u32, due: Instant) {
        let was = core::mem::replace(&mut self.alarms[slot as usize].0, due);
        let first = if let Some((nodes, heap)) = self.order.as_mut().filter(|_| FAST_PATHS) {
            if was != Instant::NEVER {
                nodes.remove(heap, slot);
            }
            if due != Instant::NEVER && nodes.make_room(slot).is_some() {
                nodes.insert(heap, slot, due.as_nanos());
            }
            nodes.first(heap).map(|(slot, due)| (Instant::from_nanos(due), slot))
        } else {
            let sooner = |first: (Instant, u32), (slot, alarm): (usize, &Alarm)| {
                if alarm.0 < first.0 { (alarm.0, slot as u32) } else { first }
            };
            Some(self.alarms.iter().enumerate().fold(NO_ALARM, sooner))
        };
        self.next = first.unwrap_or(NO_ALARM);
    }
}

#[cfg(test)]
mod tests {
    use std::vec::Vec;

    use super::*;

    #[test]
    fn each_slot_rings_once_at_its_earliest_time() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut timers =
            Supply::build(cambric_hal_sim::Heap::leak(), |it| Timers::reserve(it, 100)).unwrap();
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
        let times =
            |slots: &[u32]| slots.iter().map(|&slot| earliest[slot as usize]).collect::<Vec<_>>();
        assert_eq!(times(&rung), times(&expected));
        assert!(expected.iter().all(|slot| rung.contains(slot)));
    }
}
