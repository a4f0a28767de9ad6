//! The one-packet message, apart from the rest so that its path stays short.

use cambric_hal::{View, ViewMut};

use super::codec::{Header, Reader, Stamp, first_word, flag, flag_if};
use super::request::EAGER;

/// The header of a message that fits one packet and asks for no receipt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Eager {
    pub(crate) stamp: Stamp,
    pub(crate) id: u32,
    pub(crate) tag: Option<u64>,
    pub(crate) data: Option<u64>,
}

impl Eager {
    const MAX_LEN: usize = 28;

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        12 + 8 * (usize::from(self.tag.is_some()) + usize::from(self.data.is_some()))
    }

    #[inline(always)]
    fn first_word(self) -> u32 {
        let flags = flag_if(self.tag.is_some(), flag::TAGGED)
            | flag_if(self.data.is_some(), flag::DATA)
            | flag::MESSAGE;
        first_word(EAGER + u8::from(self.tag.is_some()), flags | self.stamp.flags)
    }

    #[inline(always)]
    pub(crate) fn emit(self) -> Header<{ Self::MAX_LEN }> {
        let mut header = Header::new();
        header.u32(self.first_word()).u32(self.id);
        header.u64_if(self.tag).u64_if(self.data).u32(self.stamp.connid);
        header
    }

    /// As [`emit`](Self::emit), in place. It returns the room that is left.
    #[inline(always)]
    pub(crate) fn write(self, mut room: ViewMut<'_>) -> ViewMut<'_> {
        room.write((u64::from(self.first_word()) | u64::from(self.id) << 32).to_le_bytes());
        if let Some(tag) = self.tag {
            room.write(tag.to_le_bytes());
        }
        if let Some(data) = self.data {
            room.write(data.to_le_bytes());
        }
        room.write(self.stamp.connid.to_le_bytes());
        room
    }

    /// Parses the commonest shapes: tagged, from a Cambric peer, with at most `longest` bytes
    /// of payload and data.
    #[inline(always)]
    pub(crate) fn parse_tagged(packet: View<'_>, longest: usize) -> Option<(Self, View<'_>)> {
        let shape = Self { stamp: Stamp::session(0), id: 0, tag: Some(0), data: None };
        let mut reader = Reader(packet);
        if packet.len().wrapping_sub(shape.len()) > longest {
            return None;
        }
        let (first, id, tag) = (reader.u32()?, reader.u32()?, Some(reader.u64()?));
        let data = match first {
            _ if first == shape.first_word() => None,
            _ if first == (Self { data: Some(0), ..shape }).first_word() => Some(reader.u64()?),
            _ => return None,
        };
        Some((Self { stamp: Stamp::session(reader.u32()?), id, tag, data }, reader.0))
    }

    /// Parses a packet as [`emit`](Self::emit) writes it. Anything else, valid or not, is left to
    /// the full parser.
    #[inline(always)]
    pub(crate) fn parse(packet: View<'_>) -> Option<(Self, View<'_>)> {
        let mut reader = Reader(packet);
        let (first, id) = (reader.u32()?, reader.u32()?);
        let flags = (first >> 16) as u16;
        let tag = reader.u64_if(flags & flag::TAGGED != 0)?;
        let data = reader.u64_if(flags & flag::DATA != 0)?;
        let header = Self { stamp: Stamp::new(flags, reader.u32()?), id, tag, data };
        (first == header.first_word()).then_some((header, reader.0))
    }
}
