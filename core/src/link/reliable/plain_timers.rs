//! One alarm for each slot, found by a scan. It stands for the heap without `fast-paths`.

use cambric_hal::Instant;

use crate::storage::{Supply, Table};

pub(super) struct Timers(Table<Alarm>);

struct Alarm(Instant);

impl Default for Alarm {
    fn default() -> Self {
        Self(Instant::NEVER)
    }
}

impl Timers {
    pub(super) const fn footprint(slots: usize) -> usize {
        Table::<Alarm>::footprint(slots)
    }

    pub(super) fn reserve(supply: &mut Supply, slots: usize) -> Self {
        Self(Table::reserve(supply, slots))
    }

    pub(super) fn next(&self) -> Instant {
        self.0.iter().fold(Instant::NEVER, |next, alarm| next.min(alarm.0))
    }

    /// Makes the slot's alarm ring at `due` at the latest.
    pub(super) fn ring_by(&mut self, slot: u32, due: Instant) {
        if let Some(alarm) = self.0.reach(slot as usize) {
            alarm.0 = alarm.0.min(due);
        }
    }

    /// Removes an alarm that has rung, and returns its slot.
    pub(super) fn pop(&mut self, now: Instant) -> Option<u32> {
        let slot = self.0.iter().position(|alarm| alarm.0 <= now && alarm.0 != Instant::NEVER)?;
        self.0[slot] = Alarm::default();
        Some(slot as u32)
    }
}
