//! Records with stable indices and generations.

use core::ops::{Index, IndexMut};
use core::{fmt, mem};

use cambric_hal::{Error, MemorySource};

use super::{Nodes, Supply, Table};
use crate::hint::rarely;

const NONE: u32 = u32::MAX;

/// An index and the generation of the record it named, so that a stale one finds nothing.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Handle(u64);

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, generation {:#x}", self.index(), self.generation())
    }
}

impl Handle {
    /// A handle that names no record.
    pub const NONE: Self = Self(u64::MAX - 1);

    #[inline]
    const fn new(index: u32, generation: u32) -> Self {
        Self((generation as u64) << 32 | index as u64)
    }

    /// The record's place in its slab.
    #[inline]
    pub const fn index(self) -> u32 {
        self.0 as u32
    }

    /// How many times that place had been taken or released.
    #[inline]
    pub const fn generation(self) -> u32 {
        (self.0 >> 32) as u32
    }

    /// The handle as a number.
    #[inline]
    pub const fn to_bits(self) -> u64 {
        self.0
    }

    /// The handle that gave this number. A number that none gave, such as 0, names nothing.
    #[inline]
    pub const fn from_bits(bits: u64) -> Self {
        // A taken record's generation is odd, and so a handle's must be.
        Self(if Self(bits).generation() % 2 == 1 { bits } else { u64::MAX })
    }
}

/// In this order, so that the generation shares a cache line with the front of its record.
#[derive(Debug, Default)]
#[repr(C)]
struct Entry<T> {
    /// Its own while it is taken, so that these two are its handle. Otherwise the next free one's.
    index: u32,
    /// Odd while the record is taken.
    generation: u32,
    record: T,
}

impl<T> Entry<T> {
    #[inline]
    fn handle(&self) -> Handle {
        Handle::new(self.index, self.generation)
    }
}

/// A bounded set of records, each known by an index that lasts until it is released.
///
/// The place released last is taken first, so a busy slab stays in cache and a large one touches
/// only as much memory as it has needed at once.
#[derive(Debug)]
pub struct Slab<T> {
    entries: Table<Entry<T>>,
    first_free: u32,
    first_generation: u32,
}

impl<T: Default> Slab<T> {
    /// The most bytes that a slab takes from an arena.
    pub const fn footprint(capacity: u32) -> usize {
        Table::<Entry<T>>::footprint(capacity as usize)
    }

    /// An empty slab with room for `capacity` records.
    pub fn new(source: &'static dyn MemorySource, capacity: u32) -> Result<Self, Error> {
        Supply::build(source, |supply| Self::reserve(supply, capacity))
    }

    pub(crate) fn reserve(supply: &mut Supply, capacity: u32) -> Self {
        let entries = Table::reserve(supply, capacity.min(NONE - 1) as usize);
        Self { entries, first_free: NONE, first_generation: supply.first_generation }
    }

    /// Makes sure that the next [`acquire`](Self::acquire) succeeds, and gives its index.
    #[inline]
    pub(crate) fn make_room(&mut self) -> Option<u32> {
        if self.first_free as usize >= self.entries.len() {
            self.grow()?;
        }
        Some(self.first_free)
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self) -> Option<()> {
        let generation = self.first_generation - 1;
        self.entries.push_with(|| Entry { generation, index: NONE, record: T::default() })?;
        self.first_free = self.entries.len() as u32 - 1;
        Some(())
    }

    /// Takes a record as it was left when it was last released, which saves rewriting it.
    #[inline]
    pub fn acquire(&mut self) -> Option<(Handle, &mut T)> {
        self.make_room()?;
        self.reuse()
    }

    /// As [`acquire`](Self::acquire), if the slab need not grow.
    #[inline]
    pub(crate) fn reuse(&mut self) -> Option<(Handle, &mut T)> {
        let index = self.first_free;
        let entry = self.entries.get_mut(index as usize)?;
        self.first_free = mem::replace(&mut entry.index, index);
        entry.generation = entry.generation.wrapping_add(1);
        Some((Handle::new(index, entry.generation), &mut entry.record))
    }

    /// Stores a record, or hands it back if the slab is full.
    #[inline]
    pub fn insert(&mut self, record: T) -> Result<Handle, T> {
        let Some((handle, place)) = self.acquire() else { return Err(record) };
        *place = record;
        Ok(handle)
    }

    /// Frees a place and returns its record.
    ///
    /// # Panics
    /// If the place is not taken.
    pub fn remove(&mut self, index: u32) -> T {
        mem::take(self.release(index))
    }
}

impl<T> Slab<T> {
    /// Frees a place, leaving its record for the next [`acquire`](Self::acquire).
    ///
    /// # Panics
    /// If the place is not taken.
    #[inline]
    pub fn release(&mut self, index: u32) -> &mut T {
        assert!(self.handle(index).is_some(), "released a slab record twice");
        self.release_taken(index).1
    }

    /// Frees a place that is known to be taken, and returns the handle that it had.
    #[inline]
    pub(crate) fn release_taken(&mut self, index: u32) -> (Handle, &mut T) {
        let entry = &mut self.entries[index as usize];
        let handle = entry.handle();
        debug_assert!(entry.generation % 2 == 1, "released a slab record twice");
        entry.generation = entry.generation.wrapping_add(1);
        entry.index = mem::replace(&mut self.first_free, index);
        (handle, &mut entry.record)
    }

    /// Makes a record's handle stale, and keeps the record.
    pub(crate) fn renew(&mut self, index: u32) {
        let entry = &mut self.entries[index as usize];
        entry.generation = entry.generation.wrapping_add(2);
    }

    /// The record at `index`, taken or not. The end of a list is out of range, so one test serves
    /// for both.
    #[inline]
    pub(crate) fn at(&self, index: u32) -> Option<&T> {
        Some(&self.entries.get(index as usize)?.record)
    }

    /// As [`at`](Self::at).
    #[inline]
    pub(crate) fn at_mut(&mut self, index: u32) -> Option<&mut T> {
        Some(&mut self.entries.get_mut(index as usize)?.record)
    }

    /// The handle of a record that is known to be taken.
    #[inline]
    pub(crate) fn handle_of(&self, index: u32) -> Handle {
        self.entries[index as usize].handle()
    }

    /// The first place in use at or after `from`, which moves past it. It serves loops that change
    /// the slab.
    pub(crate) fn next_taken(&self, from: &mut u32) -> Option<u32> {
        let index = (*from..self.high_water()).find(|&index| self.handle(index).is_some())?;
        *from = index + 1;
        Some(index)
    }

    /// The record that `handle` names, unless it has been released.
    #[inline]
    pub fn get(&self, handle: Handle) -> Option<&T> {
        match self.entries.get(handle.index() as usize) {
            Some(entry) if entry.handle() == handle => Some(&entry.record),
            _ => rarely(None),
        }
    }

    /// The record that `handle` names, unless it has been released.
    #[inline]
    pub fn get_mut(&mut self, handle: Handle) -> Option<&mut T> {
        match self.entries.get_mut(handle.index() as usize) {
            Some(entry) if entry.handle() == handle => Some(&mut entry.record),
            _ => rarely(None),
        }
    }

    /// The handle of the record at `index`, if that place is taken.
    #[inline]
    pub fn handle(&self, index: u32) -> Option<Handle> {
        let generation = self.entries.get(index as usize)?.generation;
        (generation % 2 == 1).then_some(Handle::new(index, generation))
    }

    /// How many records it can hold.
    pub fn capacity(&self) -> u32 {
        self.entries.capacity() as u32
    }

    /// Whether it holds as many as it can.
    pub fn is_full(&self) -> bool {
        self.first_free == NONE && self.entries.len() == self.entries.capacity()
    }

    /// The most records it has held at once. Every index in use is below this.
    pub fn high_water(&self) -> u32 {
        self.entries.len() as u32
    }

    /// The records in use, with their indices.
    pub fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        let taken = (0..).zip(self.entries.iter()).filter(|(_, entry)| entry.generation % 2 == 1);
        taken.map(|(index, entry)| (index, &entry.record))
    }
}

impl<T> Index<u32> for Slab<T> {
    type Output = T;

    #[inline]
    fn index(&self, index: u32) -> &T {
        let entry = &self.entries[index as usize];
        debug_assert!(entry.generation % 2 == 1, "used a released slab record");
        &entry.record
    }
}

impl<T> IndexMut<u32> for Slab<T> {
    #[inline]
    fn index_mut(&mut self, index: u32) -> &mut T {
        let entry = &mut self.entries[index as usize];
        debug_assert!(entry.generation % 2 == 1, "used a released slab record");
        &mut entry.record
    }
}

impl<T> Nodes for Slab<T> {
    type Node = T;

    #[inline]
    fn node(&mut self, index: u32) -> &mut T {
        &mut self[index]
    }

    #[inline]
    fn linked(&mut self, index: u32) -> Option<&mut T> {
        self.at_mut(index)
    }
}

#[cfg(test)]
mod tests {
    use cambric_hal_sim::Heap;

    use super::*;

    #[test]
    fn a_stale_handle_finds_nothing_after_its_place_is_reused() {
        let mut slab = Slab::new(Heap::leak(), 2).unwrap();
        let (first, second) = (slab.insert('a').unwrap(), slab.insert('b').unwrap());
        assert_eq!(slab.insert('c'), Err('c'));
        assert_eq!(slab.remove(first.index()), 'a');
        assert_eq!((slab.get(first), slab.handle(first.index())), (None, None));
        let third = slab.insert('c').unwrap();
        assert_eq!(third.index(), first.index());
        assert_eq!([first, second, third].map(|h| slab.get(h)), [None, Some(&'b'), Some(&'c')]);
        assert_eq!(slab.get(Handle::NONE), None);
    }

    #[test]
    fn a_number_that_no_handle_gave_finds_nothing() {
        let mut slab = Slab::new(Heap::leak(), 1).unwrap();
        let handle = slab.insert('a').unwrap();
        assert_eq!(slab.get(Handle::from_bits(handle.to_bits())), Some(&'a'));
        assert_eq!(slab.get(Handle::from_bits(0)), None);
        slab.remove(0);
        assert_eq!(slab.get(Handle::from_bits(2 << 32)), None);
    }
}
