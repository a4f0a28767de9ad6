//! What goes into the rings and what comes out, as little-endian 64-bit words.

use core::hint::cold_path;

use crate::efa::Status;

/// A range of registered memory, here or at a peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    /// The address under which its first byte was registered.
    pub address: u64,
    /// The number of bytes.
    pub len: u32,
    /// The local or remote key.
    pub key: u32,
}

impl Span {
    /// A ring has room for this much of a local key, and the rest is zero.
    const LOCAL_KEY: u32 = 0xff_ffff;

    #[inline]
    fn remote_words(self) -> [u64; 2] {
        [u64::from(self.key) << 32 | u64::from(self.len), self.address]
    }

    #[inline]
    fn local_words(self) -> [u64; 2] {
        Self { key: self.key & Self::LOCAL_KEY, ..self }.remote_words()
    }

    /// A whole receive entry: it is both the first and the last of its request.
    #[inline]
    pub(super) fn receive_words(self, id: u16) -> [u64; 2] {
        let marked_key = u64::from(self.key & Self::LOCAL_KEY | 0b11 << 30);
        [self.address, marked_key << 32 | u64::from(self.len.min(0xffff)) << 16 | u64::from(id)]
    }
}

/// A queue pair to send to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Destination {
    /// The number of the address handle for its card.
    pub handle: u16,
    /// Its number on that card.
    pub qpn: u16,
    /// Its Q_Key.
    pub qkey: u32,
}

/// What a send entry does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Work {
    /// Sends the first so many of these bytes, which travel in the entry.
    Inline(u8, [u8; Work::MAX_INLINE]),
    /// Sends a short buffer, whose bytes travel in a wide entry.
    Wide(Span),
    /// Sends a buffer.
    Send(Span),
    /// Sends a buffer, perhaps with an immediate.
    Message(Span, Option<u32>),
    /// Sends two buffers as one packet.
    Gather(Span, Span),
    /// Reads from the peer. The spans are equally long.
    Read {
        /// Where the bytes go.
        local: Span,
        /// Where they come from.
        remote: Span,
    },
    /// Writes to the peer. The spans are equally long.
    Write {
        /// Where the bytes come from.
        local: Span,
        /// Where they go.
        remote: Span,
        /// Completes one of the peer's receives.
        immediate: Option<u32>,
    },
}

impl Work {
    /// The most bytes that fit in an entry.
    pub const MAX_INLINE: usize = 32;
    /// The most that fit in a wide one.
    pub const MAX_WIDE: usize = 80;

    /// The first 64 bytes of its entry, without the bytes of a [`Wide`](Self::Wide).
    #[inline(always)]
    pub(super) fn words(&self, id: u16, to: Destination, phase: bool) -> [u64; 8] {
        const READ: u64 = 1;
        const WRITE: u64 = 2;
        const IMMEDIATE: u64 = 1 << 4;
        const INLINE: u64 = 1 << 5;
        const IS_ENTRY: u64 = 1 << 7;
        const FIRST_LAST_AND_SIGNALLED: u64 = 0b111 << 2;

        let (kind, count, immediate, [[a, b], [c, d]]) = match *self {
            Self::Inline(len, ref bytes) => {
                let word = |at: usize| u64::from_le_bytes(bytes.as_chunks().0[at]);
                (INLINE, len.into(), 0, [[word(0), word(1)], [word(2), word(3)]])
            }
            Self::Wide(only) => (INLINE, only.len.into(), 0, [[0; 2]; 2]),
            Self::Send(only) => (0, 1, 0, [only.local_words(), [0; 2]]),
            Self::Message(only, immediate) => {
                let kind = if immediate.is_some() { IMMEDIATE } else { 0 };
                (kind, 1, immediate.unwrap_or(0), [only.local_words(), [0; 2]])
            }
            Self::Gather(first, second) => (0, 2, 0, [first.local_words(), second.local_words()]),
            Self::Read { local, remote } => {
                (READ, 1, 0, [remote.remote_words(), local.local_words()])
            }
            Self::Write { local, remote, immediate } => {
                let kind = WRITE | if immediate.is_some() { IMMEDIATE } else { 0 };
                (kind, 1u64, immediate.unwrap_or(0), [remote.remote_words(), local.local_words()])
            }
        };
        let control = (FIRST_LAST_AND_SIGNALLED | u64::from(phase)) << 8 | IS_ENTRY | kind;
        let head = count << 48 | u64::from(to.qpn) << 32 | control << 16 | u64::from(id);
        [head, u64::from(to.handle) << 32 | u64::from(immediate), to.qkey.into(), 0, a, b, c, d]
    }
}

/// The card that a packet came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The number of our address handle for it.
    Handle(u16),
    /// We had no handle. This is its GID, if the completion queue was made to tell.
    Gid([u8; 16]),
}

impl Origin {
    /// The handle number that stands for none.
    pub(crate) const NO_HANDLE: u16 = 0xffff;
}

/// A packet or an immediate that came.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Arrival {
    /// The sender's card.
    pub origin: Origin,
    /// The sender's queue pair.
    pub qpn: u16,
    /// The bytes in the buffer or, after a remote write, those that the peer wrote elsewhere.
    pub len: u32,
    /// The immediate of a remote write or a [`Work::Message`].
    pub immediate: Option<u32>,
    /// Whether it is an immediate that used up no receive, so that the id means nothing.
    pub is_unsolicited: bool,
}

/// The end of one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// The id that it was posted with.
    pub id: u16,
    /// How it ended.
    pub status: Status,
    /// What arrived, if it was a receive. It means something only if the status is good.
    pub arrival: Option<Arrival>,
}

impl Completion {
    #[inline]
    pub(super) fn phase(head: u64) -> bool {
        head >> 24 & 1 == 1
    }

    /// Decodes an entry, fetching only those of its further words that matter.
    #[inline(always)]
    pub(super) fn decode(head: u64, word: impl Fn(usize) -> u64) -> Self {
        const IS_RECEIVE: u64 = 2 << 25;
        const HAS_IMMEDIATE: u64 = 1 << 27;
        const IS_WRITE: u64 = 2 << 28;
        const IS_UNSOLICITED: u64 = 1 << 31;

        let arrival = (head & IS_RECEIVE != 0).then(|| {
            let sender = word(1);
            let mut arrival = Arrival {
                origin: Origin::Handle(sender as u16),
                qpn: (sender >> 16) as u16,
                len: (head >> 48) as u32,
                immediate: None,
                is_unsolicited: false,
            };
            if sender as u16 == Origin::NO_HANDLE {
                cold_path();
                let gid = u128::from(word(3)) << 64 | u128::from(word(2));
                arrival.origin = Origin::Gid(gid.to_le_bytes());
            }
            if head & (HAS_IMMEDIATE | IS_WRITE | IS_UNSOLICITED) != 0 {
                cold_path();
                arrival.immediate = (head & HAS_IMMEDIATE != 0).then_some((sender >> 32) as u32);
                arrival.len |= if head & IS_WRITE != 0 { (word(2) as u32) << 16 } else { 0 };
                arrival.is_unsolicited = head & IS_UNSOLICITED != 0;
            }
            arrival
        });
        Self { id: head as u16, status: Status((head >> 16) as u8), arrival }
    }
}
