//! Buffers of one size, each with a record that says what it holds.

use core::ops::{Index, IndexMut};

use cambric_hal::View;

use crate::storage::{Nodes, Pool, PoolConfig, Supply, Table};

/// How many buffers a pool takes from its source at a time.
const PER_REGION: u32 = 16;
const OUT: &str = "the buffer is out of its pool";

pub(super) struct Buffers<T> {
    records: Table<T>,
    pool: Pool,
    size: usize,
}

impl<T: Default> Buffers<T> {
    pub(super) const fn footprint(count: u32, size: usize) -> usize {
        let records = Table::<T>::footprint(count as usize);
        PoolConfig::new(size, PER_REGION, count).footprint().saturating_add(records)
    }

    pub(super) fn reserve(supply: &mut Supply, count: u32, size: usize) -> Self {
        let pool = Pool::reserve(supply, PoolConfig::new(size, PER_REGION, count), ());
        Self { records: Table::reserve(supply, count as usize), pool, size }
    }

    #[inline]
    pub(super) fn size(&self) -> usize {
        self.size
    }

    /// How many more can be taken, if the source has the memory.
    pub(super) fn left(&self) -> u32 {
        self.pool.capacity() - self.pool.in_use()
    }

    /// Takes one, with a default record.
    pub(super) fn take(&mut self) -> Option<u32> {
        let index = self.pool.acquire().ok()?;
        *self.records.reach(index as usize)? = T::default();
        Some(index)
    }

    /// Its record stays as it is until the buffer is taken again.
    pub(super) fn release(&mut self, index: u32) {
        let released = self.pool.release(index);
        debug_assert!(released.is_ok(), "{OUT}");
    }

    #[inline]
    pub(super) fn bytes(&self, index: u32) -> &[u8] {
        self.pool.get(index).expect(OUT)
    }

    /// All the memory that a buffer was taken from its source with.
    #[allow(unsafe_code)]
    pub(super) fn block(&self, index: u32) -> Option<View<'_>> {
        // SAFETY: the pool has zeroed the block, and keeps it.
        self.pool.block(index).map(|block| unsafe { View::from_raw(block.start(), block.size()) })
    }

    #[inline]
    pub(super) fn bytes_mut(&mut self, index: u32) -> &mut [u8] {
        self.pool.get_mut(index).expect(OUT)
    }
}

impl<T> Index<u32> for Buffers<T> {
    type Output = T;

    #[inline]
    fn index(&self, index: u32) -> &T {
        &self.records[index as usize]
    }
}

impl<T> IndexMut<u32> for Buffers<T> {
    #[inline]
    fn index_mut(&mut self, index: u32) -> &mut T {
        &mut self.records[index as usize]
    }
}

impl<T> Nodes for Buffers<T> {
    type Node = T;

    #[inline]
    fn node(&mut self, index: u32) -> &mut T {
        &mut self[index]
    }
}
