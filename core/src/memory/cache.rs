//! Keeps registrations after their last use, because making one costs far more than a transfer.

use core::ops::Range;

use cambric_hal::{Error, MemorySource, Registration};

use crate::storage::{Link, Linked, List, Slab, Supply, Table};

/// What a registration is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Our device reads the memory.
    #[default]
    Source,
    /// Our device reads and writes it.
    Sink,
    /// A peer's device reads it. Ours never uses such a registration, so it can be revoked at once.
    Exposure,
}

impl Purpose {
    fn serves(self, other: Self) -> bool {
        self == other || (self, other) == (Self::Sink, Self::Source)
    }
}

/// Makes and ends the registrations that a [`Cache`] holds.
pub(crate) trait Registrar {
    fn register(&mut self, range: Range<usize>, purpose: Purpose) -> Result<Registration, Error>;

    fn deregister(&mut self, local_key: u64);
}

/// One use of a cached registration. It lasts until `index` is [released](Cache::release).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub(crate) index: u32,
    /// Its remote address is that of the range in use.
    pub(crate) keys: Registration,
}

#[derive(Debug, Default)]
struct Record {
    range: Range<usize>,
    purpose: Purpose,
    /// `None` once it has been revoked.
    keys: Option<Registration>,
    users: u32,
    /// The range that its users use, unless they differ.
    in_use: Option<Range<usize>>,
    /// No lookup finds it, and it ends with its last user.
    is_doomed: bool,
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
#[derive(Clone, Copy, Debug, Default)]
struct Place {
    start: usize,
    index: u32,
    /// Of the records up to this one, that which reaches furthest, for each purpose. So one
    /// binary search finds a covering record, however the ranges overlap.
    furthest: [Reach; 3],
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
        let (records, places) = Supply::build(source, |supply| {
            let records = Slab::reserve(supply.growing(), max_entries);
            (records, Table::reserve(supply, max_entries as usize))
        })?;
        let unused = List::new();
        Ok(Self { records, places, unused, entries: 0, bytes: 0, bytes_in_use: 0, max_bytes })
    }

    /// Takes a registration that covers a range, which is not empty, if there is one.
    pub(crate) fn find(&mut self, range: Range<usize>, purpose: Purpose) -> Option<Entry> {
        let before = self.places.partition_point(|place| place.start <= range.start);
        let Reach { end, index } = self.furthest(before)[purpose as usize];
        let record = self.records.at_mut(index).filter(|_| end >= range.end)?;
        let mut keys = record.keys?;
        keys.remote_address += (range.start - record.range.start) as u64;
        record.users += 1;
        if record.users > 1 {
            record.in_use.take_if(|it| *it != range);
        } else {
            record.in_use = Some(range);
            self.bytes_in_use += record.range.len();
            self.unused.unlink(&mut self.records, index);
        }
        Some(Entry { index, keys })
    }

    /// Ends one use of an entry.
    pub(crate) fn release(&mut self, index: u32, registrar: &mut impl Registrar) {
        let record = &mut self.records[index];
        record.users -= 1;
        if record.users == 0 {
            self.bytes_in_use -= record.range.len();
            match record.is_doomed {
                true => self.end(index, registrar),
                false => self.unused.push_back(&mut self.records, index),
            }
        }
    }

    /// Shuts peers out of an exposure's range before its user, which still has to release it, gives
    /// the memory back. Other users of the same range keep the bytes as they are, so there is no
    /// hurry. Users of other ranges lose the key.
    pub(crate) fn revoke(&mut self, index: u32, registrar: &mut impl Registrar) {
        let record = &mut self.records[index];
        if let Some(keys) = record.keys.take_if(|_| record.in_use.is_none()) {
            registrar.deregister(keys.local_key);
        }
        if !core::mem::replace(&mut record.is_doomed, true) {
            self.unplace(index);
        }
    }

    /// Forgets every registration that overlaps the range. Those in use end when released.
    pub(crate) fn invalidate(&mut self, start: usize, len: usize, registrar: &mut impl Registrar) {
        let before = self.places.partition_point(|place| place.start < start.saturating_add(len));
        let ends_before = |place: &Place| place.furthest.iter().all(|reach| reach.end <= start);
        let first = self.places[..before].partition_point(ends_before);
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
                record.is_doomed = true;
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
    fn furthest(&self, count: usize) -> [Reach; 3] {
        self.places[..count].last().map(|place| place.furthest).unwrap_or_default()
    }

    fn measure_from(&mut self, first: usize) {
        let mut furthest = self.furthest(first);
        for place in &mut self.places[first..] {
            let record = &self.records[place.index];
            for purpose in [Purpose::Source, Purpose::Sink, Purpose::Exposure] {
                let reach = &mut furthest[purpose as usize];
                if record.purpose.serves(purpose) && record.range.end > reach.end {
                    *reach = Reach { end: record.range.end, index: place.index };
                }
            }
            place.furthest = furthest;
        }
    }

    /// Registers a range, for [`find`](Self::find) to take.
    ///
    /// Unused ones are evicted for room, and also when the registrar refuses, since it may have
    /// run out of what they hold.
    #[cold]
    pub(crate) fn insert(
        &mut self,
        range: Range<usize>,
        purpose: Purpose,
        registrar: &mut impl Registrar,
    ) -> Result<(), Error> {
        let (start, len) = (range.start, range.len());
        let out_of_entries = Error::Limit("the registration cache's entries are all in use");
        if len > self.max_bytes - self.bytes_in_use {
            return Err(Error::Limit("the registration cache's bytes are all in use"));
        }
        while self.entries == self.records.capacity() || len > self.max_bytes - self.bytes {
            self.evict(registrar).ok_or(out_of_entries)?;
        }
        // The tables grow before anything is registered, since that can fail.
        let no_memory = Error::NoMemory { needed: size_of::<Record>() };
        self.records.make_room().ok_or(no_memory)?;
        self.places.push(Place::default()).or(Err(no_memory))?;
        self.places.pop();
        let keys = loop {
            match registrar.register(range.clone(), purpose) {
                Ok(keys) => break Some(keys),
                Err(refusal @ Error::Unsupported(_)) => return Err(refusal),
                Err(refusal) => self.evict(registrar).ok_or(refusal)?,
            }
        };
        let record = Record { range, purpose, keys, ..Record::default() };
        let index = self.records.insert(record).expect("room was made").index();
        self.entries += 1;
        self.bytes += len;
        self.unused.push_back(&mut self.records, index);

        let at = self.places.partition_point(|place| place.start <= start);
        let place = Place { start, index, furthest: Default::default() };
        self.places.push(place).expect("room was made");
        let last = self.places.len() - 1;
        self.places.copy_within(at..last, at + 1);
        self.places[at] = place;
        self.measure_from(at);
        Ok(())
    }

    /// Ends the least recently used of the unused registrations, if there is one.
    fn evict(&mut self, registrar: &mut impl Registrar) -> Option<()> {
        let index = self.unused.pop_front(&mut self.records)?;
        self.unplace(index);
        self.end(index, registrar);
        Some(())
    }

    fn unplace(&mut self, index: u32) {
        if let Some(at) = self.places.iter().position(|place| place.index == index) {
            self.places.copy_within(at + 1.., at);
            self.places.pop();
            self.measure_from(at);
        }
    }

    fn end(&mut self, index: u32, registrar: &mut impl Registrar) {
        let record = self.records.remove(index);
        self.entries -= 1;
        self.bytes -= record.range.len();
        record.keys.inspect(|keys| registrar.deregister(keys.local_key));
    }
}

#[cfg(test)]
mod tests;
