//! An address vector, and the numbers that a table gives its entries.

use super::contact::EndpointSet;
use crate::handles::ContactId;
use crate::storage::Table;

/// How an address vector's entries are named.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AddressVectorKind {
    /// By handle only.
    Map,
    /// Also by a small number: each new entry takes the lowest that is free.
    Table,
}

/// A row of a table. Its two columns are unrelated, but there are never more gaps than numbers.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Row {
    /// The contact with this row's number.
    pub(super) contact: ContactId,
    /// A node of a binary heap of the free numbers, with the lowest at its root.
    gap: u32,
}

#[derive(Debug, Default)]
pub(crate) struct Vector {
    /// A map has none.
    pub(super) rows: Option<Table<Row>>,
    /// How many numbers are free below the highest that has been given.
    pub(super) gaps: u32,
    pub(crate) endpoints: u32,
    pub(crate) seats: EndpointSet,
}

impl Vector {
    /// Gives a contact the lowest free number or, in a map, one that no table has.
    pub(super) fn number(&mut self, contact: ContactId) -> Option<u32> {
        let Some(rows) = &mut self.rows else { return Some(u32::MAX) };
        let mut number = rows.len() as u32;
        if self.gaps > 0 {
            self.gaps -= 1;
            number = pop_lowest(&mut rows[..=self.gaps as usize]);
        }
        rows.reach(number as usize)?.contact = contact;
        Some(number)
    }

    pub(super) fn free_number(&mut self, number: u32) {
        if let Some(rows) = &mut self.rows {
            rows[number as usize].contact = ContactId::NONE;
            rise(rows, self.gaps as usize, number);
            self.gaps += 1;
        }
    }
}

/// Fills a hole in a heap with `gap`, which rises past the higher numbers above it.
fn rise(heap: &mut [Row], mut hole: usize, gap: u32) {
    while hole > 0 && heap[(hole - 1) / 2].gap > gap {
        heap[hole].gap = heap[(hole - 1) / 2].gap;
        hole = (hole - 1) / 2;
    }
    heap[hole].gap = gap;
}

/// Takes a heap's root. The hole sinks to a leaf, where the last node fills it.
fn pop_lowest(heap: &mut [Row]) -> u32 {
    let (lowest, last, mut hole) = (heap[0].gap, heap.len() - 1, 0);
    while 2 * hole + 1 < last {
        let child = 2 * hole + 1 + usize::from(heap[2 * hole + 2].gap < heap[2 * hole + 1].gap);
        heap[hole].gap = heap[child].gap;
        hole = child;
    }
    rise(heap, hole, heap[last].gap);
    lowest
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn gaps_come_out_lowest_first() {
        let (mut heap, mut model) = ([Row::default(); 64], BTreeSet::new());
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let (gap, len) = (rng.u32(..64), model.len());
            if model.insert(gap) {
                rise(&mut heap, len, gap);
            } else {
                assert_eq!(Some(pop_lowest(&mut heap[..len])), model.pop_first());
            }
        }
    }
}
