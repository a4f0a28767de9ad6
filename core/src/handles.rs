//! The `Copy` names by which users hold a domain's objects.

use crate::storage::Handle;

macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        ///
        /// A handle is an index and a generation. Once its object is gone, using it is an error.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $name(pub(crate) Handle);

        impl $name {
            /// The handle as a number, to keep in a C structure or a context.
            #[inline]
            pub const fn to_bits(self) -> u64 {
                self.0.to_bits()
            }

            /// The handle that gave this number.
            #[inline]
            pub const fn from_bits(bits: u64) -> Self {
                Self(Handle::from_bits(bits))
            }
        }
    )*};
}

handles! {
    /// Sends and receives through one device, at one address.
    Endpoint,
    /// A set of peers' addresses.
    AddressVector,
    /// An entry of an address vector.
    Peer,
    /// Where finished operations wait to be taken.
    CompletionQueue,
    /// Counts operations that succeeded and that failed.
    Counter,
    /// Where news of peers and connections waits to be taken.
    EventQueue,
    /// Memory that peers may reach, or a window onto part of it.
    Region,
    /// A posted operation, until its completion is taken.
    Operation,
    /// An unexpected message that has been set aside for its claimant.
    Claim,
}

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) struct $name(pub(crate) u32);

        #[allow(dead_code, reason = "not every kind is ever absent")]
        impl $name {
            /// An index that no table has.
            pub(crate) const NONE: Self = Self(u32::MAX);

            #[inline]
            pub(crate) fn some(self) -> Option<Self> {
                (self != Self::NONE).then_some(self)
            }
        }

        impl Default for $name {
            fn default() -> Self {
                Self::NONE
            }
        }
    )*};
}

// Inside, whoever has an index keeps its record alive, so it needs no generation.
ids! {
    /// An endpoint's place in its domain.
    EndpointId,
    /// An entry of the address book.
    ContactId,
    /// A connection, and its slot in the device.
    ConnectionId,
    /// An operation's record.
    OpId,
    /// A transfer's record, and its token in the device.
    TransferId,
    /// The record of something that arrived and is kept.
    ArrivalId,
    /// A chunk of a stored payload.
    ChunkId,
}

/// Lets a slab of these records be indexed by their id.
macro_rules! indexed_by {
    ($record:ty, $id:ty) => {
        impl core::ops::Index<$id> for $crate::storage::Slab<$record> {
            type Output = $record;

            #[inline]
            fn index(&self, id: $id) -> &$record {
                &self[id.0]
            }
        }

        impl core::ops::IndexMut<$id> for $crate::storage::Slab<$record> {
            #[inline]
            fn index_mut(&mut self, id: $id) -> &mut $record {
                &mut self[id.0]
            }
        }
    };
}
pub(crate) use indexed_by;

impl Peer {
    pub(crate) const NONE: Self = Self(Handle::NONE);

    #[inline]
    pub(crate) fn some(self) -> Option<Self> {
        (self != Self::NONE).then_some(self)
    }

    #[inline]
    pub(crate) fn id(self) -> ContactId {
        ContactId(self.0.index())
    }
}

impl Default for Peer {
    /// A handle that names no peer.
    fn default() -> Self {
        Self::NONE
    }
}

impl Endpoint {
    #[inline]
    pub(crate) fn id(self) -> EndpointId {
        EndpointId(self.0.index())
    }
}

impl Operation {
    #[inline]
    pub(crate) fn id(self) -> OpId {
        OpId(self.0.index())
    }
}
