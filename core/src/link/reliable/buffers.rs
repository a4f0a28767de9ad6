//! Buffers of one size, each with a record that says what it holds.

use crate::storage::{Slab, Supply, Table};

pub(super) struct Buffers<T> {
    pub(super) records: Slab<T>,
    bytes: Table<u8>,
    size: usize,
    left: u32,
}

impl<T: Default> Buffers<T> {
    pub(super) const fn footprint(count: u32, size: usize) -> usize {
        let bytes = Table::<u8>::footprint(size.saturating_mul(count as usize));
        bytes.saturating_add(Slab::<T>::footprint(count))
    }

    pub(super) fn reserve(supply: &mut Supply, count: u32, size: usize) -> Self {
        let bytes = Table::reserve(supply, size.saturating_mul(count as usize));
        Self { records: Slab::reserve(supply, count), bytes, size, left: count }
    }

    #[inline]
    pub(super) fn size(&self) -> usize {
        self.size
    }

    pub(super) fn left(&self) -> u32 {
        self.left
    }

    pub(super) fn take(&mut self, record: T) -> Option<u32> {
        let index = self.records.insert(record).ok()?.index();
        self.bytes.reach((index as usize + 1) * self.size - 1);
        self.left -= 1;
        Some(index)
    }

    pub(super) fn release(&mut self, index: u32) -> T {
        self.left += 1;
        self.records.remove(index)
    }

    #[inline]
    pub(super) fn bytes(&self, index: u32) -> &[u8] {
        &self.bytes[index as usize * self.size..][..self.size]
    }

    #[inline]
    pub(super) fn bytes_mut(&mut self, index: u32) -> &mut [u8] {
        &mut self.bytes[index as usize * self.size..][..self.size]
    }
}
