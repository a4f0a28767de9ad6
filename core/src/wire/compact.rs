//! The header of a one-packet message on a link that is connected and ordered.
//!
//! Such a link needs no token and no message id: both ends count.

use cambric_hal::View;

use super::codec::Reader;

/// No packet of protocol v4 starts with this word, or with its flags set.
const KIND: u32 = 0x20;
const TAGGED: u32 = 1;
const DATA: u32 = 2;

/// What is said of a message besides its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Compact {
    pub(crate) tag: Option<u64>,
    pub(crate) data: Option<u64>,
}

impl Compact {
    /// The header's bytes, and how many of them are in use. The tag has its place even if there is
    /// none, so that nothing after it moves.
    #[inline]
    pub(crate) fn emit(self) -> ([u8; 20], usize) {
        let first = KIND | self.tag.map_or(0, |_| TAGGED) | self.data.map_or(0, |_| DATA);
        let mut bytes = [0; 20];
        bytes[..4].copy_from_slice(&first.to_le_bytes());
        bytes[4..12].copy_from_slice(&self.tag.unwrap_or(0).to_le_bytes());
        bytes[12..].copy_from_slice(&self.data.unwrap_or(0).to_le_bytes());
        (bytes, if self.data.is_some() { 20 } else { 12 })
    }

    /// The header and the payload, if the packet is of this kind.
    #[inline]
    pub(crate) fn parse(packet: View<'_>) -> Option<(Self, View<'_>)> {
        let mut reader = Reader(packet);
        let (first, tag) = (reader.u32()?, reader.u64()?);
        if first & !(TAGGED | DATA) != KIND {
            return None;
        }
        let data = reader.u64_if(first & DATA != 0)?;
        Some((Self { tag: (first & TAGGED != 0).then_some(tag), data }, reader.0))
    }
}
