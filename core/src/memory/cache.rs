//! Keeps registrations after their last use, because making one costs far more than a transfer.

use core::ops::Range;

use cambric_hal::{Error, MemorySource};

use crate::storage::{Link, Linked, List, Slab, Table};

/// Makes and ends the registrations that a [`Cache`] holds.
pub(crate) trait Registrar {
    /// Registers a range, and returns its local key.
    fn register(&mut self, start: usize, len: usize, writable: bool) -> Result<u64, Error>;

    fn deregister(&mut self, local_key: u64);
}

/// One use of a cached registration. It lasts until `index` is [released](Cache::release).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub(crate) index: u32,
    pub(crate) local_key: u64,
}

#[derive(Debug, Default)]
struct Record {
    range: Range<usize>,
    writable: bool,
    local_key: u64,
    users: u32,
    /// Invalidated while in use: no lookup finds it, and it ends with its last user.
    doomed: bool,
    unused: Link,
}

impl Linked for Record {
    fn link(&mut self) -> &mut Link {
        &mut self.unused
    }
}

/// How far a record reaches.
#[derive(Clone, Copy, Debug, Default)]
struct Reach {
    end: usize,
    index: u32,
}

/// A record's place in the order of starting addresses.
#[derive(Clone, Copy, Debug)]
struct Place {
    start: usize,
    index: u32,
    /// Of the records up to this one, that which reaches furthest: of all, and of the writable.
    /// So one binary search finds a covering record, however the ranges overlap.
    furthest: [Reach; 2],
}

/// Registrations by address range, within limits on their number and their bytes.
///
/// A hit takes logarithmic time. A miss takes linear time, which is small beside registering.
#[derive(Debug)]
pub(crate) struct Cache {
    records: Slab<Record>,
    places: Table<Place>,
    /// Least recently used first.
    unused: List,
    entries: u32,
    bytes: usize,
    bytes_in_use: usize,
    max_bytes: usize,
}

impl Cache {
    /// The most bytes that a cache takes from an arena.
    pub(crate) const fn footprint(max_entries: u32) -> usize {
        let places = Table::<Place>::footprint(max_entries as usize);
        Slab::<Record>::footprint(max_entries).saturating_add(places)
    }

    pub(crate) fn new(
        source: &'static dyn MemorySource,
        max_entries: u32,
        max_bytes: usize,
    ) -> Result<Self, Error> {
        let records = Slab::new(source, max_entries)?;
        let places = Table::new(source, max_entries as usize)?;
        let unused = List::new();
        Ok(Self { records, places, unused, entries: 0, bytes: 0, bytes_in_use: 0, max_bytes })
    }

    /// Takes a registration that covers the range, making one if there is none.
    ///
    /// Unused ones are evicted for room, and also when the registrar refuses, since it may have
    /// run out of what they hold.
    pub(crate) fn acquire(
        &mut self,
        start: usize,
        len: usize,
        writable: bool,
        registrar: &mut impl Registrar,
    ) -> Result<Entry, Error> {
        let end = start.checked_add(len).filter(|_| len > 0);
        let end = end.ok_or(Error::Invalid("a registration needs a range of addresses"))?;
        let before = self.places.partition_point(|place| place.start <= start);
        let index = match self.furthest(before)[usize::from(writable)] {
            reach if reach.end >= end => reach.index,
            _ => self.insert(start..end, writable, registrar)?,
        };
        if self.records[index].users == 0 {
            self.unused.unlink(&mut self.records, index);
            self.bytes_in_use += self.records[index].range.len();
        }
        self.records[index].users += 1;
        Ok(Entry { index, local_key: self.records[index].local_key })
    }

    /// Ends one use of an entry.
    pub(crate) fn release(&mut self, index: u32, registrar: &mut impl Registrar) {
        let record = &mut self.records[index];
        record.users -= 1;
        if record.users == 0 {
            self.bytes_in_use -= record.range.len();
            match record.doomed {
                true => self.end(index, registrar),
                false => self.unused.push_back(&mut self.records, index),
            }
        }
    }

    /// Forgets every registration that overlaps the range. Those in use end when released.
    pub(crate) fn invalidate(&mut self, start: usize, len: usize, registrar: &mut impl Registrar) {
        let before = self.places.partition_point(|place| place.start < start.saturating_add(len));
        let first = self.places[..before].partition_point(|place| place.furthest[0].end <= start);
        if len == 0 || first == before {
            return;
        }
        let mut kept = first;
        for at in first..self.places.len() {
            let place = self.places[at];
            let record = &mut self.records[place.index];
            if at >= before || record.range.end <= start {
                self.places[kept] = place;
                kept += 1;
            } else if record.users > 0 {
                record.doomed = true;
            } else {
                self.unused.unlink(&mut self.records, place.index);
                self.end(place.index, registrar);
            }
        }
        while self.places.len() > kept {
            self.places.pop();
        }
        self.measure_from(first);
    }

    /// The furthest reaches among the first `count` places.
    fn furthest(&self, count: usize) -> [Reach; 2] {
        self.places[..count].last().map(|place| place.furthest).unwrap_or_default()
    }

    fn measure_from(&mut self, first: usize) {
        let mut furthest = self.furthest(first);
        for place in &mut self.places[first..] {
            let record = &self.records[place.index];
            for reach in &mut furthest[..=usize::from(record.writable)] {
                if record.range.end > reach.end {
                    *reach = Reach { end: record.range.end, index: place.index };
                }
            }
            place.furthest = furthest;
        }
    }

    /// Registers a range, as an unused record.
    #[cold]
    fn insert(
        &mut self,
        range: Range<usize>,
        writable: bool,
        registrar: &mut impl Registrar,
    ) -> Result<u32, Error> {
        let (start, len) = (range.start, range.len());
        let out_of_entries = Error::Limit("the registration cache's entries are all in use");
        if len > self.max_bytes - self.bytes_in_use {
            return Err(Error::Limit("the registration cache's bytes are all in use"));
        }
        while self.entries == self.records.capacity() || len > self.max_bytes - self.bytes {
            self.evict(registrar).ok_or(out_of_entries)?;
        }
        let local_key = loop {
            match registrar.register(start, len, writable) {
                Ok(local_key) => break local_key,
                Err(refusal) => self.evict(registrar).ok_or(refusal)?,
            }
        };
        let record = Record { range, writable, local_key, ..Record::default() };
        let index = self.records.insert(record).expect("room was made").index();
        (self.entries, self.bytes) = (self.entries + 1, self.bytes + len);
        self.unused.push_back(&mut self.records, index);

        let at = self.places.partition_point(|place| place.start <= start);
        let place = Place { start, index, furthest: Default::default() };
        self.places.push(place).expect("there are no more places than records");
        let last = self.places.len() - 1;
        self.places.copy_within(at..last, at + 1);
        self.places[at] = place;
        self.measure_from(at);
        Ok(index)
    }

    /// Ends the least recently used of the unused registrations, if there is one.
    fn evict(&mut self, registrar: &mut impl Registrar) -> Option<()> {
        let index = self.unused.pop_front(&mut self.records)?;
        let at = self.places.iter().position(|place| place.index == index)?;
        self.places.copy_within(at + 1.., at);
        self.places.pop();
        self.end(index, registrar);
        self.measure_from(at);
        Some(())
    }

    fn end(&mut self, index: u32, registrar: &mut impl Registrar) {
        let record = self.records.remove(index);
        (self.entries, self.bytes) = (self.entries - 1, self.bytes - record.range.len());
        registrar.deregister(record.local_key);
    }
}

#[cfg(test)]
mod tests;
