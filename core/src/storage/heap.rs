//! Priority queues over records that are stored elsewhere: pairing heaps, whose links are indices.

use super::{Supply, Table};

const NONE: u32 = u32::MAX;

/// One queue. Its nodes are in a [`HeapNodes`], which many queues may share.
#[derive(Debug)]
pub(crate) struct Heap {
    root: u32,
}

impl Default for Heap {
    fn default() -> Self {
        Self { root: NONE }
    }
}

impl Heap {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.root == NONE
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Node {
    /// The key, and then the order of insertion.
    rank: (u64, u64),
    child: u32,
    next: u32,
    /// The sibling before it or, for a first child, its parent.
    previous: u32,
}

/// A node for each record. Adding takes constant time, and removing logarithmic time, amortised.
#[derive(Debug)]
pub(crate) struct HeapNodes {
    nodes: Table<Node>,
    inserted: u64,
}

impl HeapNodes {
    pub(crate) const fn footprint(capacity: u32) -> usize {
        Table::<Node>::footprint(capacity as usize)
    }

    pub(crate) fn reserve(supply: &mut Supply, capacity: u32) -> Self {
        Self { nodes: Table::reserve(supply, capacity as usize), inserted: 0 }
    }

    /// Makes sure that the record with this index can be inserted.
    pub(crate) fn make_room(&mut self, index: u32) -> Option<()> {
        self.nodes.reach(index as usize).map(drop)
    }

    /// The record with the least key, and that key. Of equal ones it is the oldest.
    pub(crate) fn first(&self, heap: &Heap) -> Option<(u32, u64)> {
        Some((heap.root, self.nodes.get(heap.root as usize)?.rank.0))
    }

    pub(crate) fn key(&self, index: u32) -> u64 {
        self.nodes[index as usize].rank.0
    }

    /// Adds a record that has room and is in no heap.
    pub(crate) fn insert(&mut self, heap: &mut Heap, index: u32, key: u64) {
        self.inserted += 1;
        let rank = (key, self.inserted);
        self.nodes[index as usize] = Node { rank, child: NONE, next: NONE, previous: NONE };
        heap.root = self.meld(heap.root, index);
    }

    /// Removes a record that is in this heap.
    pub(crate) fn remove(&mut self, heap: &mut Heap, index: u32) {
        let Node { child, next, previous, .. } = self.nodes[index as usize];
        if index == heap.root {
            heap.root = NONE;
        } else {
            let before = &mut self.nodes[previous as usize];
            *(if before.child == index { &mut before.child } else { &mut before.next }) = next;
            self.set_previous(next, previous);
        }
        let children = self.meld_siblings(child);
        heap.root = self.meld(heap.root, children);
    }

    fn set_previous(&mut self, index: u32, previous: u32) {
        if let Some(node) = self.nodes.get_mut(index as usize) {
            node.previous = previous;
        }
    }

    /// Makes one tree of two, either of which may be absent. A root's sibling links mean nothing.
    fn meld(&mut self, a: u32, b: u32) -> u32 {
        let (Some(first), Some(second)) = (self.nodes.get(a as usize), self.nodes.get(b as usize))
        else {
            return a.min(b);
        };
        let (parent, child) = if first.rank < second.rank { (a, b) } else { (b, a) };
        let next = core::mem::replace(&mut self.nodes[parent as usize].child, child);
        self.nodes[child as usize].next = next;
        self.set_previous(child, parent);
        self.set_previous(next, child);
        parent
    }

    /// Melds siblings in pairs from the left, and then the pairs from the right.
    fn meld_siblings(&mut self, mut first: u32) -> u32 {
        let mut pairs = NONE;
        while let Some(&Node { next: second, .. }) = self.nodes.get(first as usize) {
            let rest = self.nodes.get(second as usize).map_or(NONE, |node| node.next);
            let pair = self.meld(first, second);
            self.nodes[pair as usize].next = pairs;
            pairs = pair;
            first = rest;
        }
        let mut root = NONE;
        while let Some(&Node { next, .. }) = self.nodes.get(pairs as usize) {
            root = self.meld(root, pairs);
            pairs = next;
        }
        root
    }
}

#[cfg(test)]
mod tests {
    use std::vec::Vec;

    use super::*;

    #[test]
    fn a_heap_agrees_with_a_sorted_list() {
        let source = cambric_hal_sim::Heap::leak();
        let mut nodes = Supply::build(source, |supply| HeapNodes::reserve(supply, 64)).unwrap();
        let (mut heap, mut rng) = (Heap::default(), fastrand::Rng::with_seed(1));
        let mut model: Vec<(u32, u64)> = Vec::new();
        for _ in 0..10_000 {
            let index = rng.u32(..64);
            if let Some(place) = model.iter().position(|&(other, _)| other == index) {
                model.remove(place);
                nodes.remove(&mut heap, index);
            } else {
                model.push((index, rng.u64(..16)));
                nodes.make_room(index).unwrap();
                nodes.insert(&mut heap, index, model[model.len() - 1].1);
            }
            assert_eq!(nodes.first(&heap), model.iter().copied().min_by_key(|&(_, key)| key));
        }
    }
}
