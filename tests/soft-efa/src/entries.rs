//! What is written in the rings.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A range of registered memory, local or remote.
#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct Buffer {
    pub(crate) len: u32,
    pub(crate) key: u32,
    pub(crate) address: u64,
}

/// The bits of a local key.
pub(crate) const KEY_BITS: u32 = 0x00ff_ffff;

pub(crate) const SEND: u8 = 0;
pub(crate) const READ: u8 = 1;
pub(crate) const WRITE: u8 = 2;

#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct SendEntry {
    pub(crate) id: u16,
    pub(crate) kind: u8,
    pub(crate) control: u8,
    pub(crate) qpn: u16,
    /// Bytes if the data is inline, otherwise buffers.
    pub(crate) count: u16,
    pub(crate) immediate: u32,
    pub(crate) handle: u16,
    pub(crate) hints: u8,
    pub(crate) zero: u8,
    pub(crate) qkey: u32,
    pub(crate) zeros: [u32; 3],
    /// Inline data, two local buffers, or a remote and then a local buffer.
    pub(crate) body: [Buffer; 2],
    /// Only a wide entry has this, for more inline data.
    pub(crate) more: [u64; 8],
}

impl SendEntry {
    /// Where the body starts.
    pub(crate) const BODY: usize = std::mem::offset_of!(Self, body);
    /// The size of an entry that is not wide.
    pub(crate) const NARROW: usize = std::mem::offset_of!(Self, more);
    pub(crate) const HAS_IMMEDIATE: u8 = 0x10;
    pub(crate) const INLINE: u8 = 0x20;
    pub(crate) const IS_ENTRY: u8 = 0x80;
    /// First, last and wanting a completion: every entry is all three.
    pub(crate) const WHOLE_AND_SIGNALLED: u8 = 0x1c;

    pub(crate) fn operation(&self) -> u8 {
        self.kind & 0x0f
    }

    pub(crate) fn is_inline(&self) -> bool {
        self.kind & Self::INLINE != 0
    }

    /// The local buffers of an entry that passed [`check`](Self::check).
    pub(crate) fn buffers(&self) -> &[Buffer] {
        match self.operation() {
            _ if self.is_inline() => &[],
            SEND => &self.body[..self.count.into()],
            _ => &self.body[1..],
        }
    }

    /// Names what is malformed in an entry that was written on a lap with this phase.
    pub(crate) fn check(&self, phase: u8, max_inline: usize) -> Result<(), &'static str> {
        let require = |holds: bool, otherwise| holds.then_some(()).ok_or(otherwise);
        require(self.kind & 0xc0 == Self::IS_ENTRY, "it is not marked as an entry")?;
        require(self.control & 1 == phase, "it has the wrong phase")?;
        require(self.control & !1 == Self::WHOLE_AND_SIGNALLED, "it has the wrong control bits")?;
        require(self.hints < 2 && self.zero == 0 && self.zeros == [0; 3], "reserved bits are set")?;
        if self.operation() != SEND {
            require(!self.is_inline() && self.count == 1, "RDMA takes exactly one buffer")?;
            require(self.body[0].len == self.body[1].len, "its two lengths differ")?;
        } else if self.is_inline() {
            require(usize::from(self.count) <= max_inline, "too much is inline")?;
        } else {
            require(self.count <= 2, "it has too many buffers")?;
        }
        require(self.buffers().iter().all(|buffer| buffer.key <= KEY_BITS), "a key is too wide")
    }
}

#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct ReceiveEntry {
    pub(crate) address: u64,
    pub(crate) id: u16,
    pub(crate) len: u16,
    pub(crate) key_and_marks: u32,
}

impl ReceiveEntry {
    pub(crate) const FIRST: u32 = 1 << 30;
    pub(crate) const LAST: u32 = 1 << 31;

    pub(crate) fn buffer(&self) -> Buffer {
        Buffer { len: self.len.into(), key: self.key_and_marks & KEY_BITS, address: self.address }
    }
}

#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct CompletionEntry {
    pub(crate) id: u16,
    pub(crate) status: u8,
    pub(crate) flags: u8,
    pub(crate) qpn: u16,
    pub(crate) len: u16,
    pub(crate) handle: u16,
    pub(crate) source_qpn: u16,
    pub(crate) immediate: u32,
    /// An unknown sender's GID, or the upper half of a write's length.
    pub(crate) tail: [u8; 16],
}

impl CompletionEntry {
    pub(crate) const OF_SEND: u8 = 1 << 1;
    pub(crate) const OF_RECEIVE: u8 = 2 << 1;
    pub(crate) const HAS_IMMEDIATE: u8 = 1 << 3;
    pub(crate) const OPERATION_SHIFT: u8 = 4;
    pub(crate) const UNSOLICITED: u8 = 1 << 7;
    pub(crate) const NO_HANDLE: u16 = 0xffff;

    pub(crate) fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    pub(crate) fn is_write(&self) -> bool {
        self.flags >> Self::OPERATION_SHIFT & 7 == WRITE
    }
}

/// The card's statuses.
pub(crate) mod status {
    pub(crate) const OK: u8 = 0;
    pub(crate) const INTERNAL_FAULT: u8 = 2;
    pub(crate) const UNSUPPORTED: u8 = 3;
    pub(crate) const BAD_HANDLE: u8 = 4;
    pub(crate) const BAD_LOCAL_KEY: u8 = 5;
    pub(crate) const TOO_LONG: u8 = 6;
    pub(crate) const BAD_REMOTE_KEY: u8 = 7;
    pub(crate) const REMOTE_ABORT: u8 = 8;
    pub(crate) const NO_SUCH_PAIR: u8 = 9;
    pub(crate) const NOT_READY: u8 = 10;
    pub(crate) const REMOTE_TOO_SHORT: u8 = 11;
    pub(crate) const STOPPED_ANSWERING: u8 = 13;
    pub(crate) const UNKNOWN_TO_PEER: u8 = 14;
    pub(crate) const NEVER_ANSWERED: u8 = 15;
    pub(crate) const FEATURE_MISMATCH: u8 = 18;
}

const _: () = assert!(size_of::<SendEntry>() == 128 && SendEntry::NARROW == 64);
const _: () = assert!(size_of::<ReceiveEntry>() == 16);
const _: () = assert!(size_of::<CompletionEntry>() == 32);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_malformed_send_entry_is_named() {
        let good = SendEntry { kind: 0x80, control: 0x1d, count: 1, ..SendEntry::default() };
        assert_eq!(good.check(1, 32), Ok(()));
        assert_eq!(good.check(0, 32), Err("it has the wrong phase"));
        let body = [Buffer { len: 8, key: 1 << 24, address: 0 }, Buffer::default()];
        for (entry, fault) in [
            (SendEntry { kind: 0, ..good }, "it is not marked as an entry"),
            (SendEntry { control: 0x0d, ..good }, "it has the wrong control bits"),
            (SendEntry { zeros: [0, 1, 0], ..good }, "reserved bits are set"),
            (SendEntry { count: 3, ..good }, "it has too many buffers"),
            (SendEntry { kind: 0xa0, count: 33, ..good }, "too much is inline"),
            (SendEntry { kind: 0x81, count: 2, ..good }, "RDMA takes exactly one buffer"),
            (SendEntry { kind: 0x82, body, ..good }, "its two lengths differ"),
            (SendEntry { body, ..good }, "a key is too wide"),
        ] {
            assert_eq!(entry.check(1, 32), Err(fault));
        }
    }
}
