//! The record of something that has arrived and cannot be dealt with yet.

use super::{Class, Stored};
use crate::handles::{ArrivalId, ConnectionId, ContactId, EndpointId, indexed_by};
use crate::storage::{HashIndex, Link, Linked, Slab, Supply, mix};
use crate::wire::{AtomicRequest, Envelope};

#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum Content {
    /// Its payload is `prefix` bytes of source ranges, then the eager bytes.
    Message { envelope: Envelope, prefix: u8, received: u64 },
    /// Its payload, `len` bytes of scratch, is `prefix` bytes of target ranges, then the operands.
    Atomic { request: AtomicRequest, prefix: u8, len: u32 },
    /// An atomic that was refused. It still takes its turn.
    RefusedAtomic,
    /// `count` writes with this immediate data, of `each` bytes.
    Immediates { data: u64, count: u32, each: u64 },
    /// A message that will never be whole. It still takes its turn.
    #[default]
    Tombstone,
}

impl Content {
    #[inline]
    pub(crate) fn is_atomic(&self) -> bool {
        matches!(self, Self::Atomic { .. } | Self::RefusedAtomic)
    }

    /// Where in its payload `len` bytes from `offset` of a message go, if it still lacks so many.
    pub(crate) fn place_of(&self, offset: u64, len: usize) -> Option<usize> {
        let Self::Message { envelope, prefix, received } = self else { return None };
        let fits = len as u64 <= envelope.eager_len.saturating_sub(offset.max(*received));
        fits.then(|| usize::from(*prefix).saturating_add(offset as usize))
    }

    #[inline]
    pub(crate) fn class(&self) -> Class {
        match self {
            Self::Message { envelope, .. } => Class::of_message(envelope.label.tag()),
            Self::Immediates { .. } => Class::Immediates,
            _ => Class::Untagged,
        }
    }
}

/// Which of the matcher's lists an arrival is on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Standing {
    /// None: its turn has not come.
    #[default]
    Unlisted,
    Unexpected,
    Claimed,
    /// It waits for room for its completion.
    Backlogged,
}

/// The connection that something came by. The token tells whether the slot is still that one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Origin {
    pub(crate) connection: ConnectionId,
    pub(crate) token: u32,
}

#[derive(Debug, Default)]
pub(crate) struct Arrival {
    pub(crate) link: Link,
    connection_link: Link,
    pub(crate) standing: Standing,
    pub(crate) class: Class,
    /// One bit for each index of unexpected messages that has it.
    pub(super) indexed: u8,
    pub(crate) endpoint: EndpointId,
    pub(crate) origin: Origin,
    pub(crate) source: ContactId,
    /// What it is found by while it is open: early, or with more to come from its sender.
    sequence: Option<u64>,
    pub(crate) content: Content,
    pub(crate) stored: Stored,
}

indexed_by!(Arrival, ArrivalId);

impl Arrival {
    #[inline]
    pub(crate) fn tag(&self) -> u64 {
        match &self.content {
            Content::Message { envelope, .. } => envelope.label.tag,
            Content::Immediates { data, .. } => *data,
            _ => 0,
        }
    }

    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.sequence.is_some()
    }
}

impl Linked for Arrival {
    #[inline]
    fn link(&mut self) -> &mut Link {
        &mut self.link
    }
}

/// Tags a connection's list of open arrivals.
pub(crate) struct ByConnection;

impl Linked<ByConnection> for Arrival {
    fn link(&mut self) -> &mut Link {
        &mut self.connection_link
    }
}

pub(crate) struct Arrivals {
    pub(crate) records: Slab<Arrival>,
    pub(crate) in_use: u32,
    open: HashIndex,
    seed: u64,
}

impl Arrivals {
    pub(crate) const fn footprint(capacity: u32) -> usize {
        Slab::<Arrival>::footprint(capacity).saturating_add(HashIndex::footprint(capacity))
    }

    pub(crate) fn reserve(supply: &mut Supply, capacity: u32, seed: u64) -> Self {
        let records = Slab::reserve(supply, capacity);
        Self { records, in_use: 0, open: HashIndex::reserve(supply, capacity), seed }
    }

    fn hash(&self, connection: ConnectionId, sequence: u64) -> u64 {
        mix(mix(self.seed, connection.0.into()), sequence)
    }

    /// Lets an arrival be found by its sequence number, if there is memory for that.
    pub(crate) fn open(&mut self, arrival: ArrivalId, sequence: u64) -> Option<()> {
        self.open.make_room(arrival.0)?;
        self.records[arrival].sequence = Some(sequence);
        self.open.insert(self.hash(self.records[arrival].origin.connection, sequence), arrival.0);
        Some(())
    }

    pub(crate) fn close(&mut self, arrival: ArrivalId) {
        self.records[arrival].sequence = None;
        self.open.remove(arrival.0);
    }

    pub(crate) fn find(&self, connection: ConnectionId, sequence: u64) -> Option<ArrivalId> {
        let found = self.open.candidates(self.hash(connection, sequence)).find(|&index| {
            let record = &self.records[index];
            (record.origin.connection, record.sequence) == (connection, Some(sequence))
        });
        found.map(ArrivalId)
    }
}

impl core::ops::Index<ArrivalId> for Arrivals {
    type Output = Arrival;

    #[inline]
    fn index(&self, arrival: ArrivalId) -> &Arrival {
        &self.records[arrival]
    }
}

impl core::ops::IndexMut<ArrivalId> for Arrivals {
    #[inline]
    fn index_mut(&mut self, arrival: ArrivalId) -> &mut Arrival {
        &mut self.records[arrival]
    }
}
