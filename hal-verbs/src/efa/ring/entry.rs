//! What goes into the rings and what comes out, as little-endian 64-bit words.

use crate::efa::Status;

/// The bit of a send entry's or a completion's first word that flips on each lap.
pub(super) const PHASE: u64 = 1 << 24;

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
}

/// A receive, as its ring takes it. A buffer that is posted again and again needs only one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receive(pub(super) [u64; 2]);

impl Receive {
    /// Takes a packet into the first 65,535 bytes of `buffer`.
    pub fn new(id: u16, buffer: Span) -> Self {
        const FIRST_AND_LAST: u32 = 0b11 << 30;
        let marked_key = u64::from(buffer.key & Span::LOCAL_KEY | FIRST_AND_LAST);
        let len = u64::from(buffer.len.min(0xffff));
        Self([buffer.address, marked_key << 32 | len << 16 | u64::from(id)])
    }

    /// Its id.
    pub fn id(&self) -> u16 {
        self.0[1] as u16
    }

    /// What it takes of its buffer.
    #[inline]
    pub fn buffer(&self) -> Span {
        let [address, rest] = self.0;
        Span { address, len: rest as u32 >> 16, key: (rest >> 32) as u32 & Span::LOCAL_KEY }
    }
}

/// A queue pair to send to, as the first words of an entry that sends it one buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Destination([u64; 3]);

impl Destination {
    const ONE_BUFFER: u64 = 1 << 48;

    /// The queue pair with this number and Q_Key, on the card that this address handle leads to.
    pub fn new(handle: u16, qpn: u16, qkey: u32) -> Self {
        const IS_ENTRY: u64 = 1 << 23;
        const FIRST_LAST_AND_SIGNALLED: u64 = 0b111 << 26;
        let head = Self::ONE_BUFFER | u64::from(qpn) << 32 | FIRST_LAST_AND_SIGNALLED | IS_ENTRY;
        Self([head, u64::from(handle) << 32, qkey.into()])
    }

    /// The number of its address handle.
    pub fn handle(&self) -> u16 {
        (self.0[1] >> 32) as u16
    }

    /// Its number on its card.
    pub fn qpn(&self) -> u16 {
        (self.0[0] >> 32) as u16
    }

    /// Its Q_Key.
    #[inline]
    pub fn qkey(&self) -> u32 {
        self.0[2] as u32
    }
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
    #[inline]
    pub(super) fn words(&self, id: u16, to: &Destination, phase: u64) -> [u64; 8] {
        const READ: u64 = 1;
        const WRITE: u64 = 2;
        const IMMEDIATE: u64 = 1 << 4;
        const INLINE: u64 = 1 << 5;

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
        let [head, handle, qkey] = to.0;
        let head =
            head ^ Destination::ONE_BUFFER ^ count << 48 | kind << 16 | phase | u64::from(id);
        [head, handle | u64::from(immediate), qkey, 0, a, b, c, d]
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

/// The end of one request. Each field is decoded only when it is asked for.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Completion([u64; 4]);

impl Completion {
    const STATUS: u64 = 0xff << 16;
    const IS_RECEIVE: u64 = 2 << 25;
    const HAS_IMMEDIATE: u64 = 1 << 27;
    const IS_WRITE: u64 = 2 << 28;
    const IS_UNSOLICITED: u64 = 1 << 31;

    /// The entry that the card writes for a send, or with an arrival for a receive.
    pub fn new(id: u16, status: Status, arrival: Option<Arrival>) -> Self {
        let head = u64::from(status.0) << 16 | u64::from(id);
        let Some(Arrival { origin, qpn, len, immediate, is_unsolicited }) = arrival else {
            return Self([head.to_le(), 0, 0, 0]);
        };
        let (handle, tail) = match origin {
            Origin::Handle(handle) => (handle, u128::from(len >> 16)),
            Origin::Gid(gid) => (Origin::NO_HANDLE, u128::from_le_bytes(gid)),
        };
        let flags = (Self::HAS_IMMEDIATE * u64::from(immediate.is_some()))
            | (Self::IS_WRITE * u64::from(len > 0xffff))
            | (Self::IS_UNSOLICITED * u64::from(is_unsolicited));
        let head = u64::from(len) << 48 | flags | Self::IS_RECEIVE | head;
        let sender = u64::from(immediate.unwrap_or(0)) << 32 | u64::from(sender(handle, qpn));
        Self([head, sender, tail as u64, (tail >> 64) as u64].map(u64::to_le))
    }

    #[inline]
    fn head(&self) -> u64 {
        u64::from_le(self.0[0])
    }

    /// The id that it was posted with.
    #[inline]
    pub fn id(&self) -> u16 {
        self.head() as u16
    }

    /// How it ended.
    #[inline]
    pub fn status(&self) -> Status {
        Status((self.head() >> 16) as u8)
    }

    /// Whether it is of a receive or an immediate, rather than of a send, a read or a write.
    #[inline]
    pub fn is_receive(&self) -> bool {
        self.head() & Self::IS_RECEIVE != 0
    }

    /// Whether it is of a send, a read or a write that ended well.
    #[inline]
    pub fn is_sent(&self) -> bool {
        self.head() & (Self::IS_RECEIVE | Self::STATUS) == 0
    }

    /// For a receive that ended well and has no immediate, the bytes in its buffer.
    #[inline]
    pub fn packet_len(&self) -> Option<u32> {
        const OTHER: u64 = Completion::HAS_IMMEDIATE | Completion::IS_UNSOLICITED;
        let kind = (self.head() ^ Self::IS_RECEIVE) & (Self::IS_RECEIVE | Self::STATUS | OTHER);
        (kind == 0).then_some((self.head() >> 48) as u32)
    }

    /// For a receive, its sender's handle and queue pair as one number: see [`sender`].
    #[inline]
    pub fn sender(&self) -> u32 {
        u64::from_le(self.0[1]) as u32
    }

    /// For a receive, all that arrived. It means something only if the status is good.
    pub fn arrival(&self) -> Arrival {
        let [head, sender, low, high] = self.0.map(u64::from_le);
        let origin = match sender as u16 {
            Origin::NO_HANDLE => {
                Origin::Gid((u128::from(high) << 64 | u128::from(low)).to_le_bytes())
            }
            handle => Origin::Handle(handle),
        };
        let upper_len = if head & Self::IS_WRITE != 0 { (low as u32) << 16 } else { 0 };
        Arrival {
            origin,
            qpn: (sender >> 16) as u16,
            len: upper_len | (head >> 48) as u32,
            immediate: (head & Self::HAS_IMMEDIATE != 0).then_some((sender >> 32) as u32),
            is_unsolicited: head & Self::IS_UNSOLICITED != 0,
        }
    }
}

/// What [`Completion::sender`] answers for a queue pair on the card that `handle` leads to.
pub fn sender(handle: u16, qpn: u16) -> u32 {
    u32::from(qpn) << 16 | u32::from(handle)
}
