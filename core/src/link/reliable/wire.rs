//! The link's datagrams, and the framing of packets in its stream. See `docs/protocol.md`.

use cambric_hal::{Keyed, View};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::sequence::{Horizon, MAX_RANGES, Range, Seq};

/// Every device and path must carry datagrams of this size.
pub(super) const MIN_DATAGRAM: u32 = 512;
/// A connection id is its owner's slot in this many low bits, and a secret in the rest.
pub(super) const SLOT_BITS: u32 = 20;
pub(super) const CHECKSUM_LEN: usize = 4;

/// The first byte of a datagram. The handshake has the four below these.
pub(super) mod kind {
    pub(crate) const DATA: u8 = 0xc5;
    pub(crate) const ACK: u8 = 0xc6;
}

/// The bits of [`Header::flags`].
pub(super) mod flag {
    /// Acknowledge this without delay.
    pub(crate) const ASK: u8 = 1;
    /// [`echo_time`](super::Answer::echo_time) answers an `ASK` promptly, and so times a round trip.
    pub(crate) const TIMED: u8 = 1 << 1;
    /// The sender cannot tell how long it delays datagrams, as under an operating system.
    pub(crate) const SCHEDULED: u8 = 1 << 2;
    /// A datagram of the largest agreed size has arrived since the last acknowledgement.
    pub(crate) const WHOLE: u8 = 1 << 3;
    /// The sender has forgotten the connection.
    pub(crate) const CLOSE: u8 = 1 << 4;
}

/// Starts `DATA`, where stream bytes follow, and `ACK`, where a [`Sack`] may.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Header {
    pub(super) kind: u8,
    pub(super) flags: u8,
    /// The low bits of the highest `number` received.
    pub(super) echo_number: U16,
    /// Counts every datagram of the connection.
    pub(super) number: U32,
    /// The id that the receiver chose.
    pub(super) connection: U64,
    /// Where in the stream the bytes belong.
    pub(super) offset: U32,
    /// Counts every stream byte sent, these and repeats included.
    pub(super) stamp: U32,
    /// Everything before this offset has been received.
    pub(super) ack: U32,
    /// The `stamp` of the highest `number` received.
    pub(super) echo: U32,
    /// The sender's clock, which only the sender reads.
    pub(super) time: U32,
    pub(super) answer: Answer,
}

/// The end of a [`Header`], which changes rarely.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Answer {
    /// The `time` of the last datagram that asked for an acknowledgement.
    pub(super) echo_time: U32,
    /// How long, in units of 1,024 ns, the sender's polling, and reordering, may have added to that.
    pub(super) host_delay: U16,
    /// Counts the datagrams received that a router had marked for congestion.
    pub(super) marks: U16,
}

pub(super) const HEADER_LEN: usize = size_of::<Header>();

/// A [`Horizon`] or a [`Range`].
pub(super) type Pair = [U32; 2];

/// A horizon, and then the ranges before it that have arrived beyond the first gap, ascending.
pub(super) type Sack = heapless::Vec<Pair, { 1 + MAX_RANGES }>;

macro_rules! as_pair {
    ($($type:ident { $first:ident, $second:ident })*) => {$(
        impl From<$type> for Pair {
            fn from(it: $type) -> Self {
                [it.$first.0.into(), it.$second.0.into()]
            }
        }

        impl From<Pair> for $type {
            fn from([first, second]: Pair) -> Self {
                Self { $first: Seq(first.get()), $second: Seq(second.get()) }
            }
        }
    )*};
}

as_pair!(Horizon { stamp, offset } Range { start, end });

/// The checksum of `parts`, end to end.
pub(super) fn checksum(parts: &[View<'_>]) -> [u8; CHECKSUM_LEN] {
    let (mut hasher, mut copy) = (Keyed::new(0), [0; 128]);
    for mut part in parts.iter().copied() {
        while !part.is_empty() {
            let copied = part.copy_to(&mut copy);
            hasher.write(&copy[..copied]);
            part = part.skip(copied);
        }
    }
    (hasher.hash(&[]) as u32).to_le_bytes()
}

/// What comes before the checksum that ends `datagram`, if that is right.
pub(super) fn verified(datagram: &[u8]) -> Option<&[u8]> {
    let (body, sum) = datagram.split_last_chunk()?;
    (checksum(&[body.into()]) == *sum).then_some(body)
}

/// Comes before each packet in the stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Prefix {
    /// The packet's length; of a chunk of a bulk packet, the length of its share of the payload.
    pub(super) len: usize,
    /// Marks a chunk. It counts the bulk header, and the offset in the payload that comes before it.
    pub(super) bulk_header_len: Option<usize>,
}

impl Prefix {
    pub(super) const LEN: usize = 4;
    pub(super) const OFFSET_LEN: usize = 4;

    #[inline]
    pub(super) fn parse(bytes: [u8; Self::LEN]) -> Self {
        let len = (u32::from_le_bytes(bytes) & 0xff_ffff) as usize;
        Self { len, bulk_header_len: usize::from(bytes[3]).checked_sub(1) }
    }

    /// The length of a packet that is no chunk, if that is at most `limit`, which is below 2²⁴.
    #[inline]
    pub(super) fn packet_len(bytes: [u8; Self::LEN], limit: usize) -> Option<usize> {
        Some(u32::from_le_bytes(bytes) as usize).filter(|&len| len <= limit)
    }

    #[inline]
    pub(super) fn emit(self) -> [u8; Self::LEN] {
        let bulk = self.bulk_header_len.map_or(0, |len| len + 1);
        (self.len as u32 | (bulk as u32) << 24).to_le_bytes()
    }
}

const _: () = assert!(HEADER_LEN == 44);
