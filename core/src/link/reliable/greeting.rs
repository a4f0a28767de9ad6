//! The datagrams of the handshake.

use core::hash::Hasher;

use cambric_hal::PeerFault;
use siphasher::sip::SipHasher24;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::wire::{CHECKSUM_LEN, HEADER_LEN};

/// Starts every datagram of the handshake, and is the whole of a `REFUSAL`. Every version keeps
/// this layout and the closing checksum, so that any two can refuse each other by name.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Preamble {
    pub(super) kind: u8,
    /// In a `REFUSAL`, a [`Reason`].
    pub(super) reason: u8,
    pub(super) oldest_version: u8,
    pub(super) newest_version: u8,
    pub(super) incarnation: U32,
    /// The dialler's id; in a `REFUSAL`, the id in the datagram that is refused.
    pub(super) session: U64,
}

/// What one end can take.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Terms {
    /// Unacknowledged stream bytes.
    pub(super) window: U32,
    /// Datagrams on their way at once.
    pub(super) frames: U16,
    pub(super) max_datagram: U16,
    pub(super) max_packet: U16,
    /// Not zero if datagrams must end in a checksum.
    pub(super) wants_checksum: U16,
}

/// `HELLO`, `CHALLENGE` or `WELCOME`.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Greeting {
    pub(super) preamble: Preamble,
    /// The cookie, or zero; in a `WELCOME`, the acceptor's id.
    pub(super) value: U64,
    pub(super) terms: Terms,
    pub(super) signature: U64,
}

impl Greeting {
    pub(super) fn signature_by(&self, key: &[u8; 16]) -> U64 {
        let signed = &self.as_bytes()[..core::mem::offset_of!(Self, signature)];
        let mut hasher = SipHasher24::new_with_key(key);
        hasher.write(signed);
        hasher.finish().into()
    }
}

/// Why a datagram is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reason {
    NoSession = 1,
    Full = 2,
    WrongKey = 3,
    WrongVersion = 4,
}

impl Reason {
    /// What the refusal of a `HELLO` tells the dialler.
    pub(super) fn fault(reason: u8) -> PeerFault {
        match reason {
            _ if reason == Self::Full as u8 => PeerFault::Full,
            _ if reason == Self::WrongKey as u8 => PeerFault::WrongKey,
            _ if reason == Self::WrongVersion as u8 => PeerFault::WrongVersion,
            _ => PeerFault::Rejected,
        }
    }
}

// A refusal is no larger than anything that can provoke it.
const _: () = assert!(size_of::<Preamble>() + CHECKSUM_LEN <= HEADER_LEN);
