//! The one-packet message, apart from the rest so that its path stays short.

use cambric_hal::View;

use super::codec::{Header, Reader, Stamp, VERSION, flag, flag_if};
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
    pub(crate) fn emit(self) -> Header<{ Self::MAX_LEN }> {
        let flags = flag_if(self.tag.is_some(), flag::TAGGED)
            | flag_if(self.data.is_some(), flag::DATA)
            | flag::MESSAGE;
        let mut header = Header::new();
        header.start(EAGER + u8::from(self.tag.is_some()), flags | self.stamp.flags);
        header.u32(self.id).u64_if(self.tag).u64_if(self.data).u32(self.stamp.connid);
        header
    }

    /// Parses a packet as [`emit`](Self::emit) writes it for the shape given. Anything else,
    /// valid or not, is left to the full parser.
    #[inline(always)]
    pub(crate) fn parse<const TAGGED: bool, const DATA: bool>(
        packet: View<'_>,
    ) -> Option<(Self, View<'_>)> {
        if packet.len() < 12 + 8 * (usize::from(TAGGED) + usize::from(DATA)) {
            return None;
        }
        let mut reader = Reader(packet);
        let flags = flag_if(TAGGED, flag::TAGGED) | flag_if(DATA, flag::DATA) | flag::MESSAGE;
        let [low, high] = (flags | flag::CONNID | flag::SESSION).to_le_bytes();
        let first = reader.u32()?;
        let expected = u32::from_le_bytes([EAGER + u8::from(TAGGED), VERSION, low, high]);
        if first | u32::from(flag::SESSION) << 16 != expected {
            return None;
        }
        let (id, tag, data) = (reader.u32()?, reader.u64_if(TAGGED)?, reader.u64_if(DATA)?);
        let stamp = Stamp::new((first >> 16) as u16, reader.u32()?);
        Some((Self { stamp, id, tag, data }, reader.0))
    }
}
