//! What stands for the hash index without the `fast-paths` feature.

use core::iter;

use cambric_hal::{Error, MemorySource};

use super::{Link, List, Supply, Table};

/// Has every record in one list, oldest first, and ignores hashes. The caller compares the keys.
#[derive(Debug)]
pub(crate) struct HashIndex {
    links: Table<Link>,
    records: List,
}

impl HashIndex {
    pub(crate) const fn footprint(capacity: u32) -> usize {
        Table::<Link>::footprint(capacity as usize)
    }

    pub(crate) fn new(source: &'static dyn MemorySource, capacity: u32) -> Result<Self, Error> {
        Supply::build(source, |supply| Self::reserve(supply, capacity))
    }

    pub(crate) fn reserve(supply: &mut Supply, capacity: u32) -> Self {
        Self { links: Table::reserve(supply, capacity as usize), records: List::new() }
    }

    pub(crate) fn make_room(&mut self, index: u32) -> Option<()> {
        self.links.reach(index as usize).map(drop)
    }

    pub(crate) fn insert(&mut self, _hash: u64, index: u32) {
        self.make_room(index).expect("the index is within capacity");
        self.records.push_back(&mut *self.links, index);
    }

    pub(crate) fn remove(&mut self, index: u32) {
        self.records.unlink(&mut *self.links, index);
    }

    pub(crate) fn candidates(&self, _hash: u64) -> impl Iterator<Item = u32> + '_ {
        iter::successors(self.records.front(), |&index| self.links[index as usize].next())
    }
}
