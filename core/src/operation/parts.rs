//! Which accesses are the unfinished parts of which batch.

use crate::features::BULK;
use crate::handles::OpId;
use crate::storage::{Supply, Table};

/// A batch and its parts form a ring, in the order of their posts.
#[derive(Clone, Copy, Default)]
struct Neighbours {
    previous: u32,
    next: u32,
}

pub(crate) struct Parts(Option<Table<Neighbours>>);

impl Parts {
    pub(super) const fn footprint(operations: u32) -> usize {
        if BULK { Table::<Neighbours>::footprint(operations as usize) } else { 0 }
    }

    pub(super) fn reserve(supply: &mut Supply, operations: u32) -> Self {
        Self(BULK.then(|| Table::reserve(supply, operations as usize)))
    }

    /// Begins a batch, which has no parts yet. Only the memory source can refuse.
    pub(crate) fn begin(&mut self, OpId(batch): OpId) -> Option<()> {
        *self.0.as_mut()?.reach(batch as usize)? = Neighbours { previous: batch, next: batch };
        Some(())
    }

    pub(crate) fn add(&mut self, OpId(batch): OpId, OpId(part): OpId) -> Option<()> {
        let ring = self.0.as_mut()?;
        let previous = ring[batch as usize].previous;
        *ring.reach(part as usize)? = Neighbours { previous, next: batch };
        (ring[previous as usize].next, ring[batch as usize].previous) = (part, part);
        Some(())
    }

    pub(crate) fn remove(&mut self, OpId(part): OpId) {
        let Some(ring) = &mut self.0 else { return };
        let Neighbours { previous, next } = ring[part as usize];
        (ring[previous as usize].next, ring[next as usize].previous) = (next, previous);
    }

    /// The part after `op`, which is `batch` or one of its parts.
    pub(crate) fn after(&self, batch: OpId, op: OpId) -> Option<OpId> {
        Some(OpId(self.0.as_ref()?[op.0 as usize].next)).filter(|&next| next != batch)
    }
}
