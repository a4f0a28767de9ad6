//! The record of something that has arrived and cannot be dealt with yet.

use super::{ANYONE, Class, Stored};
use crate::handles::Peer;
use crate::storage::{HashIndex, Link, Linked, Slab, Supply, mix};
use crate::wire::{AtomicRequest, Envelope};

#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum Content {
    /// Its payload is `prefix` bytes of source ranges, then the bytes that came unasked.
    Message(Envelope),
    /// Its payload, `len` bytes of scratch, is `prefix` bytes of target ranges, then the operands.
    Atomic { request: AtomicRequest, len: u32 },
    /// An atomic that was refused. It still takes its turn.
    RefusedAtomic,
    /// A write's immediate data.
    Immediate { data: u64, len: u64 },
    /// A message that will never be whole. It still takes its turn.
    #[default]
    Tombstone,
}

/// What an arrival waits for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Standing {
    /// Its turn. It is on no list but its session's.
    #[default]
    Early,
    /// A receive.
    Unexpected,
    /// The receive of the user who claimed it.
    Claimed,
    /// Room for its completion.
    Backlogged,
}

#[derive(Debug)]
pub(crate) struct Arrival {
    pub(crate) link: Link,
    session_link: Link,
    pub(crate) standing: Standing,
    /// Whether it is on its session's list and can be found by `sequence`: while it is early or
    /// its sender has more to do with it.
    pub(crate) is_open: bool,
    /// One bit for each index of unexpected messages that has it.
    pub(super) indexed: u8,
    pub(crate) prefix: u8,
    pub(crate) endpoint: u32,
    pub(crate) session: u32,
    /// The session's token, which tells whether the slot is still that session.
    pub(crate) token: u32,
    /// Its id, and above that 1 if the id counts atomics alone.
    pub(crate) sequence: u64,
    pub(crate) peer: Peer,
    pub(crate) received: u64,
    pub(crate) content: Content,
    pub(crate) stored: Stored,
}

impl Arrival {
    #[inline]
    pub(super) fn tag(&self) -> u64 {
        match &self.content {
            Content::Message(envelope) => envelope.tag.unwrap_or(0),
            Content::Immediate { data, .. } => *data,
            _ => 0,
        }
    }

    pub(crate) fn class(&self) -> Class {
        match &self.content {
            Content::Message(envelope) => Class::of_message(envelope.tag),
            Content::Immediate { .. } => Class::Immediates,
            _ => Class::Untagged,
        }
    }

    pub(crate) fn new(
        endpoint: u32,
        (session, token): (u32, u32),
        peer: Peer,
        content: Content,
    ) -> Self {
        Self { endpoint, session, token, peer, content, ..Self::default() }
    }
}

impl Default for Arrival {
    fn default() -> Self {
        Self {
            link: Link::default(),
            session_link: Link::default(),
            standing: Standing::Early,
            is_open: false,
            indexed: 0,
            prefix: 0,
            endpoint: 0,
            session: 0,
            token: 0,
            sequence: 0,
            peer: ANYONE,
            received: 0,
            content: Content::Tombstone,
            stored: Stored::default(),
        }
    }
}

impl Linked for Arrival {
    #[inline]
    fn link(&mut self) -> &mut Link {
        &mut self.link
    }
}

/// Tags a session's list of open arrivals.
pub(crate) struct BySession;

impl Linked<BySession> for Arrival {
    fn link(&mut self) -> &mut Link {
        &mut self.session_link
    }
}

pub(crate) struct Arrivals {
    pub(crate) slab: Slab<Arrival>,
    pub(crate) in_use: u32,
    open: HashIndex,
    seed: u64,
}

impl Arrivals {
    pub(crate) const fn footprint(capacity: u32) -> usize {
        Slab::<Arrival>::footprint(capacity).saturating_add(HashIndex::footprint(capacity))
    }

    pub(crate) fn reserve(supply: &mut Supply, capacity: u32, seed: u64) -> Self {
        let (slab, open) = (Slab::reserve(supply, capacity), HashIndex::reserve(supply, capacity));
        Self { slab, in_use: 0, open, seed }
    }

    fn hash(&self, session: u32, sequence: u64) -> u64 {
        mix(mix(self.seed, session.into()), sequence)
    }

    pub(crate) fn open(&mut self, index: u32, sequence: u64) {
        let arrival = &mut self.slab[index];
        (arrival.is_open, arrival.sequence) = (true, sequence);
        let session = arrival.session;
        self.open.insert(self.hash(session, sequence), index);
    }

    pub(crate) fn close(&mut self, index: u32) {
        self.slab[index].is_open = false;
        self.open.remove(index);
    }

    pub(crate) fn find(&self, session: u32, sequence: u64) -> Option<u32> {
        self.open.candidates(self.hash(session, sequence)).find(|&index| {
            (self.slab[index].session, self.slab[index].sequence) == (session, sequence)
        })
    }
}

impl core::ops::Index<u32> for Arrivals {
    type Output = Arrival;

    fn index(&self, index: u32) -> &Arrival {
        &self.slab[index]
    }
}

impl core::ops::IndexMut<u32> for Arrivals {
    fn index_mut(&mut self, index: u32) -> &mut Arrival {
        &mut self.slab[index]
    }
}
