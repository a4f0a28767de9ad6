//! Little-endian fields, and the parts that every packet shares.

use core::mem::size_of;

use cambric_hal::{Route, View};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::features::{LISTS, RDMA};

pub(super) const VERSION: u8 = 4;

/// Bits of the flags field.
pub(super) mod flag {
    pub(crate) const ADDRESS: u16 = 0x1;
    pub(crate) const DATA: u16 = 0x2;
    pub(crate) const MESSAGE: u16 = 0x4;
    pub(crate) const TAGGED: u16 = 0x8;
    pub(crate) const ATOMIC: u16 = 0x20;
    /// On a clear-to-send: the window is for an emulated read.
    pub(crate) const READ_WINDOW: u16 = 0x80;
    /// Extension: send the receipt when the message has arrived, matched or not.
    pub(crate) const RECEIPT_ON_ARRIVAL: u16 = 0x1000;
    /// This request repeats one whose remote read was declined.
    pub(crate) const RESUMED: u16 = 0x2000;
    /// Extension: the connid field holds the receiver's connection token.
    pub(crate) const TOKEN: u16 = 0x4000;
    pub(crate) const CONNID: u16 = 0x8000;
}

/// Says which connection a packet belongs to: its connid field, and the flags that explain it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub(super) connid: u32,
    pub(super) flags: u16,
}

impl Stamp {
    /// Between Cambric peers: the token that the receiver chose.
    pub(crate) const fn token(token: u32) -> Self {
        Self { connid: token, flags: flag::CONNID | flag::TOKEN }
    }

    /// As plain v4 has it: the sender's incarnation.
    pub(crate) const fn incarnation(connid: u32) -> Self {
        Self { connid, flags: flag::CONNID }
    }

    #[inline]
    pub(super) fn new(flags: u16, connid: u32) -> Self {
        Self { connid, flags: flags & (flag::CONNID | flag::TOKEN) }
    }

    pub(crate) fn is_token(self) -> bool {
        self.flags & flag::TOKEN != 0
    }

    /// The connid, if the packet had one.
    pub(crate) fn connid(self) -> Option<u32> {
        (self.flags & flag::CONNID != 0).then_some(self.connid)
    }
}

/// Reads fields from the front of a packet.
pub(super) struct Reader<'a>(pub(super) View<'a>);

impl<'a> Reader<'a> {
    #[inline]
    pub(super) fn u32(&mut self) -> Option<u32> {
        self.0.read().map(u32::from_le_bytes)
    }

    #[inline]
    pub(super) fn u64(&mut self) -> Option<u64> {
        self.0.read().map(u64::from_le_bytes)
    }

    /// A field that is there only if `present`.
    #[inline]
    pub(super) fn u64_if(&mut self, present: bool) -> Option<Option<u64>> {
        if present { self.u64().map(Some) } else { Some(None) }
    }

    #[inline]
    pub(super) fn bytes(&mut self, count: usize) -> Option<View<'a>> {
        let bytes = self.0.take(count);
        self.0 = self.0.skip(count);
        (bytes.len() == count).then_some(bytes)
    }

    #[inline]
    pub(super) fn iovs(&mut self, count: u32, most: usize) -> Option<View<'a>> {
        self.bytes(Iov::LEN * usize::try_from(count).ok().filter(|&count| count <= most)?)
    }
}

/// A header being written.
pub(crate) struct Header<const MAX: usize = { Route::MAX_HEADER }> {
    bytes: [u8; MAX],
    len: usize,
}

impl<const MAX: usize> Header<MAX> {
    #[inline]
    pub(crate) fn new() -> Self {
        Self { bytes: [0; MAX], len: 0 }
    }

    #[inline]
    pub(super) fn start(&mut self, kind: u8, flags: u16) -> &mut Self {
        self.u32(first_word(kind, flags))
    }

    #[inline]
    pub(super) fn put(&mut self, field: &[u8]) -> &mut Self {
        self.bytes[self.len..][..field.len()].copy_from_slice(field);
        self.len += field.len();
        self
    }

    #[inline]
    pub(super) fn u32(&mut self, field: u32) -> &mut Self {
        self.put(&field.to_le_bytes())
    }

    #[inline]
    pub(super) fn u64(&mut self, field: u64) -> &mut Self {
        self.put(&field.to_le_bytes())
    }

    #[inline]
    pub(super) fn u64_if(&mut self, field: Option<u64>) -> &mut Self {
        if let Some(field) = field { self.u64(field) } else { self }
    }

    #[inline]
    pub(super) fn iov(&mut self, iov: Iov) -> &mut Self {
        self.u64(iov.address).u64(iov.len).u64(iov.key)
    }

    #[inline]
    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

#[inline]
pub(super) fn first_word(kind: u8, flags: u16) -> u32 {
    u32::from(kind) | u32::from(VERSION) << 8 | u32::from(flags) << 16
}

/// `bit` if `set`.
#[inline]
pub(super) const fn flag_if(set: bool, bit: u16) -> u16 {
    if set { bit } else { 0 }
}

/// A range of a peer's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Iov {
    pub(crate) address: u64,
    pub(crate) len: u64,
    pub(crate) key: u64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawIov {
    address: U64,
    len: U64,
    key: U64,
}

impl Iov {
    pub(crate) const LEN: usize = size_of::<RawIov>();

    /// The ranges in a packet. They may change between one reading and the next.
    #[inline]
    pub(crate) fn all(mut bytes: View<'_>) -> impl Iterator<Item = Self> {
        core::iter::from_fn(move || {
            let RawIov { address, len, key } = zerocopy::transmute!(bytes.read::<{ Self::LEN }>()?);
            Some(Self { address: address.get(), len: len.get(), key: key.get() })
        })
    }
}

/// Ranges that together stand for one run of bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct IovList<const MAX: usize>(heapless::Vec<Iov, MAX>);

/// As many as libfabric allows one operation.
pub(crate) type Iovs = IovList<{ if RDMA { 4 } else { 1 } }>;
/// Those of a write or read, of which a Cambric peer may send more.
pub(crate) type Targets = IovList<{ if LISTS { 16 } else { Iovs::MAX } }>;

impl<const MAX: usize> FromIterator<Iov> for IovList<MAX> {
    #[inline]
    fn from_iter<I: IntoIterator<Item = Iov>>(iovs: I) -> Self {
        Self(iovs.into_iter().take(MAX).collect())
    }
}

impl<const MAX: usize> IovList<MAX> {
    pub(crate) const MAX: usize = MAX;
    pub(crate) const MAX_LEN: usize = MAX * Iov::LEN;

    pub(crate) fn one(iov: Iov) -> Self {
        Self(heapless::Vec::from_array([iov]))
    }

    /// Copies the ranges out of a packet.
    pub(crate) fn parse(bytes: View<'_>) -> Self {
        Iov::all(bytes).collect()
    }

    pub(crate) fn as_slice(&self) -> &[Iov] {
        &self.0
    }

    /// What is left, from `offset` of the run on, of the range that holds that byte.
    pub(crate) fn at(&self, mut offset: u64) -> Option<Iov> {
        for iov in &self.0 {
            if offset < iov.len {
                let address = iov.address.wrapping_add(offset);
                return Some(Iov { address, len: iov.len - offset, key: iov.key });
            }
            offset -= iov.len;
        }
        None
    }
}
