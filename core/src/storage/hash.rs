//! A hash index over records that are stored elsewhere.

use core::hash::{Hash, Hasher};
use core::{iter, mem};

use cambric_hal::{Error, MemorySource};

use super::{Link, Linked, List, Supply, Table};

/// Folds `word` into a running hash. Start from a seed that peers cannot guess.
#[inline]
pub(crate) fn mix(hash: u64, word: u64) -> u64 {
    let product = u128::from(hash ^ word) * 0x9e37_79b9_7f4a_7c15;
    product as u64 ^ (product >> 64) as u64
}

/// Hashes any value with [`mix`].
pub(crate) fn hash_of(seed: u64, value: &impl Hash) -> u64 {
    struct Mixer(u64);

    impl Hasher for Mixer {
        fn finish(&self) -> u64 {
            self.0
        }

        fn write(&mut self, bytes: &[u8]) {
            for chunk in bytes.chunks(8) {
                let mut word = [0; 8];
                word[..chunk.len()].copy_from_slice(chunk);
                self.0 = mix(self.0, u64::from_le_bytes(word));
            }
        }
    }

    let mut mixer = Mixer(seed);
    value.hash(&mut mixer);
    mixer.finish()
}

#[derive(Debug, Default)]
struct Node {
    link: Link,
    hash: u32,
}

impl Linked for Node {
    #[inline]
    fn link(&mut self) -> &mut Link {
        &mut self.link
    }
}

/// Finds record indices by hash, oldest first. The caller compares the keys.
///
/// It adds one bucket at a time as it fills (linear hashing), so no insertion pays for a rehash
/// and a large, empty index touches no memory.
#[derive(Debug)]
pub(crate) struct HashIndex {
    nodes: Table<Node>,
    buckets: Table<List>,
    len: usize,
    /// Covers every bucket's number.
    mask: u32,
}

impl HashIndex {
    /// The most bytes that an index takes from an arena.
    pub(crate) const fn footprint(capacity: u32) -> usize {
        let capacity = capacity as usize;
        Table::<Node>::footprint(capacity).saturating_add(Table::<List>::footprint(capacity))
    }

    /// An empty index for record indices below `capacity`.
    pub(crate) fn new(source: &'static dyn MemorySource, capacity: u32) -> Result<Self, Error> {
        Supply::build(source, |supply| Self::reserve(supply, capacity))
    }

    pub(crate) fn reserve(supply: &mut Supply, capacity: u32) -> Self {
        let nodes = Table::reserve(supply, capacity as usize);
        Self { nodes, buckets: Table::reserve(supply, capacity as usize), len: 0, mask: 0 }
    }

    #[inline]
    fn bucket_of(&self, hash: u32) -> usize {
        let bucket = (hash & self.mask) as usize;
        if bucket < self.buckets.len() { bucket } else { (hash & self.mask >> 1) as usize }
    }

    /// Makes sure that a record with this index can be added.
    #[inline]
    pub(crate) fn make_room(&mut self, index: u32) -> Option<()> {
        self.nodes.reach(index as usize).map(drop)
    }

    /// Adds a record that is not in the index.
    ///
    /// # Panics
    /// If there is no [room](Self::make_room) for it.
    #[inline]
    pub(crate) fn insert(&mut self, hash: u64, index: u32) {
        self.nodes.reach(index as usize).expect("the index is within capacity").hash = hash as u32;
        self.len += 1;
        if self.len > self.buckets.len() {
            self.split();
        }
        self.file(index);
    }

    #[inline]
    fn file(&mut self, index: u32) {
        let bucket = self.bucket_of(self.nodes[index as usize].hash);
        self.buckets[bucket].push_back(&mut *self.nodes, index);
    }

    /// Adds a bucket, and shares the records of its twin between the two.
    #[cold]
    fn split(&mut self) {
        let added = self.buckets.len();
        if self.buckets.push(List::new()).is_ok() && added > 0 {
            self.mask |= added as u32;
            let mut twin = mem::take(&mut self.buckets[added - (1 << added.ilog2())]);
            while let Some(index) = twin.pop_front(&mut *self.nodes) {
                self.file(index);
            }
        }
    }

    /// Removes a record that is in the index.
    #[inline]
    pub(crate) fn remove(&mut self, index: u32) {
        let bucket = self.bucket_of(self.nodes[index as usize].hash);
        self.buckets[bucket].unlink(&mut *self.nodes, index);
        self.len -= 1;
    }

    /// The records that may have this hash, in the order in which they were inserted.
    #[inline]
    pub(crate) fn candidates(&self, hash: u64) -> impl Iterator<Item = u32> + '_ {
        let hash = hash as u32;
        let first = self.buckets.get(self.bucket_of(hash)).and_then(List::front);
        iter::successors(first, |&index| self.nodes[index as usize].link.next())
            .filter(move |&index| self.nodes[index as usize].hash == hash)
    }
}

#[cfg(test)]
mod tests {
    use std::vec::Vec;

    use cambric_hal_sim::Heap;

    use super::*;

    #[test]
    fn records_with_one_key_come_back_oldest_first_as_the_index_grows() {
        let mut random = fastrand::Rng::with_seed(2);
        let mut index = HashIndex::new(Heap::leak(), 300).unwrap();
        let mut model: Vec<(u32, u64)> = Vec::new();
        for step in 0..10_000 {
            let (record, hash) = (random.u32(..300), mix(7, random.u64(..40)));
            match model.iter().position(|&(held, _)| held == record) {
                Some(at) => index.remove(model.remove(at).0),
                None => (index.insert(hash, record), model.push((record, hash))).0,
            }
            let expected = model.iter().filter(|entry| entry.1 == hash).map(|entry| entry.0);
            assert!(index.candidates(hash).eq(expected), "step {step}");
        }
    }
}
