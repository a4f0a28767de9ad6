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
