//! Packets over a byte stream. Nothing here knows of sockets.
//!
//! Each frame starts with a little-endian `u32`: a kind in the top byte, and a length below it.
//!
//! | Kind | What follows |
//! |---|---|
//! | 0 | A packet of that length. |
//! | 1 | Nothing: a ping, which the peer's kernel acknowledges. |
//! | 2 | Nothing: the sender is closing on purpose. |
//! | 128 + n | A header of n bytes, then a bulk payload of that length. |

mod buffer;
mod inbox;
mod outbox;
#[cfg(test)]
mod tests;

use cambric_hal::{Route, View, ViewMut};
pub(super) use inbox::{Inbox, Reading};
pub(super) use outbox::{Outbox, Writing};

/// The longest packet: a message of 64 KiB fits in one.
pub(super) const MAX_PACKET: usize = (64 << 10) + Route::MAX_HEADER;
/// The longest bulk packet.
pub(super) const MAX_BULK: usize = (1 << 20) + Route::MAX_BULK_HEADER;
/// The most parts of one payload.
pub(super) const MAX_PARTS: usize = 16;
const PREFIX: usize = 4;

/// The stream has ended or failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Ended;

/// A byte stream that never blocks. A count of zero means "not now".
pub(super) trait Stream {
    /// Fills `first`, which is not empty, and then `second`.
    fn read(&self, first: ViewMut<'_>, second: ViewMut<'_>) -> Result<usize, Ended>;

    /// Takes bytes from the parts in turn: those of a payload, and at most two more.
    fn write(&self, parts: &[View<'_>]) -> Result<usize, Ended>;

    /// As [`write`](Self::write), but the last bytes may wait for the next of those.
    fn write_ahead(&self, parts: &[View<'_>]) -> Result<usize, Ended> {
        self.write(parts)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Frame {
    Packet { len: usize },
    Ping,
    Goodbye,
    Bulk { header_len: usize, len: usize },
}

impl Frame {
    const BULK: usize = 128;

    /// The frame for a packet that is not lent.
    #[inline]
    pub(super) fn around(header: &[u8], payload: &[View<'_>]) -> Self {
        let (header_len, len) = (header.len(), View::len_of(payload));
        if header_len + len <= MAX_PACKET {
            return Self::Packet { len: header_len + len };
        }
        let is_bulk = header_len <= Route::MAX_BULK_HEADER && len <= Route::MAX_COPIED_BULK;
        assert!(is_bulk, "the packet is longer than the route allows");
        Self::Bulk { header_len, len }
    }

    #[inline]
    fn emit(self) -> [u8; PREFIX] {
        let (kind, len) = match self {
            Self::Packet { len } => (0, len),
            Self::Ping => (1, 0),
            Self::Goodbye => (2, 0),
            Self::Bulk { header_len, len } => (Self::BULK + header_len, len),
        };
        ((kind << 24 | len) as u32).to_le_bytes()
    }

    #[inline]
    fn parse(prefix: [u8; PREFIX]) -> Option<Self> {
        let word = u32::from_le_bytes(prefix) as usize;
        match (word >> 24, word & 0xff_ffff) {
            (0, len @ ..=MAX_PACKET) => Some(Self::Packet { len }),
            (1, 0) => Some(Self::Ping),
            (2, 0) => Some(Self::Goodbye),
            (kind @ Self::BULK.., len @ 1..=MAX_BULK) => {
                let header_len = kind - Self::BULK;
                (header_len <= Route::MAX_BULK_HEADER).then_some(Self::Bulk { header_len, len })
            }
            _ => None,
        }
    }
}
