//! A message's tag and immediate data. On a link that is connected and ordered they are all the
//! header that a one-packet message needs: both ends count, so it has no token and no message id.

use cambric_hal::View;

use super::codec::Reader;
use crate::hint::likely;

/// No packet of protocol v4 starts with this word, or with its flags set.
const COMPACT: u32 = 0x20;
const TAGGED: u32 = 1;
const DATA: u32 = 2;

/// What a receive learns of a message besides its bytes and its sender.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Label {
    flags: u32,
    /// Each is 0 if the message has none.
    pub(crate) tag: u64,
    pub(crate) data: u64,
}

impl Label {
    #[inline]
    pub(crate) fn new(tag: Option<u64>, data: Option<u64>) -> Self {
        let flags = tag.map_or(0, |_| TAGGED) | data.map_or(0, |_| DATA);
        Self { flags, tag: tag.unwrap_or(0), data: data.unwrap_or(0) }
    }

    #[inline]
    pub(crate) fn tag(self) -> Option<u64> {
        (self.flags & TAGGED != 0).then_some(self.tag)
    }

    #[inline]
    pub(crate) fn data(self) -> Option<u64> {
        (self.flags & DATA != 0).then_some(self.data)
    }

    /// A compact header's bytes, and how many of them are in use. The tag has its place even if
    /// there is none, so that nothing after it moves.
    #[inline]
    pub(crate) fn emit_compact(self) -> ([u8; 20], usize) {
        let mut bytes = [0; 20];
        bytes[..4].copy_from_slice(&(COMPACT | self.flags).to_le_bytes());
        bytes[4..12].copy_from_slice(&self.tag.to_le_bytes());
        bytes[12..].copy_from_slice(&self.data.to_le_bytes());
        (bytes, if self.data().is_some() { 20 } else { 12 })
    }

    /// The label and the payload, if the packet has a compact header.
    #[inline]
    pub(crate) fn parse_compact(packet: View<'_>) -> Option<(Self, View<'_>)> {
        let mut reader = likely(packet.len() >= 12).then_some(Reader(packet))?;
        let (flags, tag) = (reader.u32()? ^ COMPACT, reader.u64()?);
        let data = match flags {
            _ if likely(flags <= TAGGED) => 0,
            _ if flags <= TAGGED | DATA => reader.u64()?,
            _ => return None,
        };
        Some((Self { flags, tag, data }, reader.0))
    }
}
