//! A vector with a capacity fixed at run time.
#![allow(unsafe_code)]

use core::alloc::Layout;
use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};
use core::ptr::{self, NonNull};
use core::{fmt, slice};

use cambric_hal::{Error, MemorySource, Pages};

use super::Supply;
use crate::features::GROWTH;

/// A vector in one block. Memory past its length is not touched, so where pages are committed
/// lazily it costs only what has been used. One made by [`new`](Self::new) never moves.
pub struct Table<T> {
    raw: Raw,
    owns: PhantomData<T>,
}

/// The part that is the same for every type of item, so that its code is there only once.
struct Raw {
    start: NonNull<u8>,
    len: usize,
    /// How many items the block holds, which is below the capacity until it has grown.
    room: usize,
    capacity: usize,
    source: &'static dyn MemorySource,
}

// SAFETY: it owns its block, and its source is `Sync`. `Table::owns` speaks for the items.
unsafe impl Send for Raw {}
// SAFETY: likewise.
unsafe impl Sync for Raw {}

impl Raw {
    #[inline(never)]
    fn reserve(supply: &mut Supply, item: Layout, capacity: usize) -> Self {
        let (start, room) = supply.block(item, capacity);
        Self { start, len: 0, room, capacity, source: supply.source }
    }

    /// The block's layout, unless it is empty and so came from no source.
    fn layout(&self, item: Layout) -> Option<Layout> {
        Layout::from_size_align(self.room * item.size(), item.align())
            .ok()
            .filter(|it| it.size() > 0)
    }

    /// # Safety
    /// `item` is what it was reserved with.
    #[cold]
    unsafe fn grow(&mut self, item: Layout) -> Option<()> {
        let room = self.room.saturating_mul(2).min(self.capacity);
        let size = room.checked_mul(item.size()).filter(|_| room > self.room)?;
        Layout::from_size_align(size, item.align()).ok()?;
        // SAFETY: it is this source's block, and its old start is forgotten here.
        self.start = unsafe { self.source.grow(self.start, self.layout(item)?, size) }?;
        self.room = room;
        Some(())
    }

    /// # Safety
    /// `item` is what it was reserved with, and the block is not used again.
    #[inline(never)]
    unsafe fn release(&mut self, item: Layout) {
        if let Some(layout) = self.layout(item) {
            // SAFETY: the source gave the block with this layout.
            unsafe { self.source.release(self.start, layout, Pages::Base) }
        }
    }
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

    #[inline(always)]
    pub(crate) fn reserve(supply: &mut Supply, capacity: usize) -> Self {
        Self { raw: Raw::reserve(supply, Layout::new::<T>(), capacity), owns: PhantomData }
    }

    /// How many items it can hold.
    pub fn capacity(&self) -> usize {
        self.raw.capacity
    }

    /// Appends an item, or hands it back if the table is full.
    #[inline]
    pub fn push(&mut self, item: T) -> Result<(), T> {
        if !self.make_room() {
            return Err(item);
        }
        self.push_with(|| item);
        Ok(())
    }

    /// Appends an item, unless the table is full. A large one is built in its place.
    #[inline]
    pub(crate) fn push_with(&mut self, make: impl FnOnce() -> T) -> Option<()> {
        self.make_room().then_some(())?;
        // SAFETY: the block has `room` for items, and this place is vacant.
        unsafe { self.raw.start.cast::<T>().add(self.raw.len).write(make()) };
        self.raw.len += 1;
        Some(())
    }

    #[inline]
    fn make_room(&mut self) -> bool {
        self.raw.len < self.raw.room
            // SAFETY: it was reserved for these items.
            || (GROWTH && unsafe { self.raw.grow(Layout::new::<T>()) }.is_some())
    }

    /// Removes the last item.
    pub fn pop(&mut self) -> Option<T> {
        self.raw.len = self.raw.len.checked_sub(1)?;
        // SAFETY: this place held an item, and the table no longer counts it.
        Some(unsafe { self.raw.start.cast::<T>().add(self.raw.len).read() })
    }

    /// The item at `index`, after filling the table up to it with defaults. `None` if that is
    /// past the capacity.
    #[inline]
    pub fn reach(&mut self, index: usize) -> Option<&mut T>
    where
        T: Default,
    {
        if index >= self.raw.len {
            self.fill_to(index)?;
        }
        self.get_mut(index)
    }

    #[cold]
    fn fill_to(&mut self, index: usize) -> Option<()>
    where
        T: Default,
    {
        while self.raw.len <= index && index < self.raw.capacity {
            self.push_with(fresh)?;
        }
        Some(())
    }
}

/// A default, from one copy of the code. That of a large record is hundreds of bytes of flash.
#[inline(never)]
pub(crate) fn fresh<T: Default>() -> T {
    T::default()
}

impl<T> Deref for Table<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the first `len` items are initialised.
        unsafe { slice::from_raw_parts(self.raw.start.cast().as_ptr(), self.raw.len) }
    }
}

impl<T> DerefMut for Table<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the first `len` items are initialised, and the table is borrowed uniquely.
        unsafe { slice::from_raw_parts_mut(self.raw.start.cast().as_ptr(), self.raw.len) }
    }
}

impl<T> Drop for Table<T> {
    fn drop(&mut self) {
        // SAFETY: the items are initialised, and neither they nor their block is used again.
        unsafe {
            ptr::drop_in_place::<[T]>(&mut **self);
            self.raw.release(Layout::new::<T>());
        }
    }
}

impl<T> fmt::Debug for Table<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Table({} of {})", self.raw.len, self.raw.capacity)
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
