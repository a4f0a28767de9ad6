//! A vector with a capacity fixed at run time.
#![allow(unsafe_code)]

use core::alloc::Layout;
use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};
use core::{ptr, slice};

use cambric_hal::{Block, Error, MemorySource};

use super::Supply;

/// A vector in one block. Memory past its length is not touched, so where pages are committed
/// lazily it costs only what has been used. One made by [`new`](Self::new) never moves.
#[derive(Debug)]
pub struct Table<T> {
    block: Block,
    len: usize,
    /// How many items the block holds, which is below the capacity until it has grown.
    room: usize,
    capacity: usize,
    owns: PhantomData<T>,
}

impl<T> Table<T> {
    /// The most bytes that a table takes from an arena, alignment and bookkeeping included.
    pub const fn footprint(capacity: usize) -> usize {
        let slack = align_of::<T>() + 4 * size_of::<usize>();
        capacity.saturating_mul(size_of::<T>()).saturating_add(slack)
    }

    /// An empty table with room for `capacity` items.
    pub fn new(source: &'static dyn MemorySource, capacity: usize) -> Result<Self, Error> {
        Supply::build(source, |supply| Self::reserve(supply, capacity))
    }

    #[inline(never)]
    pub(crate) fn reserve(supply: &mut Supply, capacity: usize) -> Self {
        let (block, room) = supply.block(Layout::new::<T>(), capacity);
        Self { block, len: 0, room, capacity, owns: PhantomData }
    }

    /// How many items it can hold.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Appends an item, or hands it back if the table is full.
    #[inline]
    pub fn push(&mut self, item: T) -> Result<(), T> {
        if self.len == self.room && self.grow().is_none() {
            return Err(item);
        }
        // SAFETY: the block has `room` for items, and this place is vacant.
        unsafe { self.block.start().cast::<T>().add(self.len).write(item) };
        self.len += 1;
        Ok(())
    }

    #[cold]
    fn grow(&mut self) -> Option<()> {
        let room = self.room.saturating_mul(2).min(self.capacity);
        self.block.grow(room.checked_mul(size_of::<T>())?)?;
        self.room = room;
        Some(())
    }

    /// Removes the last item.
    pub fn pop(&mut self) -> Option<T> {
        self.len = self.len.checked_sub(1)?;
        // SAFETY: this place held an item, and the table no longer counts it.
        Some(unsafe { self.block.start().cast::<T>().add(self.len).read() })
    }

    /// The item at `index`, after filling the table up to it with defaults. `None` if that is
    /// past the capacity.
    #[inline]
    pub fn reach(&mut self, index: usize) -> Option<&mut T>
    where
        T: Default,
    {
        if index >= self.len {
            self.fill_to(index)?;
        }
        self.get_mut(index)
    }

    #[cold]
    fn fill_to(&mut self, index: usize) -> Option<()>
    where
        T: Default,
    {
        while self.len <= index && index < self.capacity {
            self.push(T::default()).ok()?;
        }
        Some(())
    }
}

impl<T> Deref for Table<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the first `len` items are initialised.
        unsafe { slice::from_raw_parts(self.block.start().cast().as_ptr(), self.len) }
    }
}

impl<T> DerefMut for Table<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the first `len` items are initialised, and the table is borrowed uniquely.
        unsafe { slice::from_raw_parts_mut(self.block.start().cast().as_ptr(), self.len) }
    }
}

impl<T> Drop for Table<T> {
    fn drop(&mut self) {
        // SAFETY: the items are initialised and never used again.
        unsafe { ptr::drop_in_place::<[T]>(&mut **self) }
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use cambric_hal_sim::Heap;

    use super::*;

    #[test]
    fn a_table_stops_at_its_capacity_and_drops_what_it_holds() {
        let (heap, item) = (Heap::leak(), Rc::new(()));
        let mut table = Table::new(heap, 3).unwrap();
        *table.reach(1).unwrap() = Some(item.clone());
        assert_eq!(table.len(), 2);
        assert!(table.reach(3).is_none());
        assert!(table.push(Some(item.clone())).is_ok());
        assert!(table.push(None).is_err());
        assert_eq!(table.pop(), Some(Some(item.clone())));
        drop(table);
        assert_eq!((Rc::strong_count(&item), heap.bytes_out()), (1, 0));
    }
}
