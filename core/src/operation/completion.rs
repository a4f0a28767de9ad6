//! The report of a finished operation.

use cambric_hal::Error;

use super::{Counted, Detail, Op, OpFlags};
use crate::handles::{Operation, Peer};
use crate::memory::Buffer;

/// What finished.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OperationKind {
    /// A send.
    #[default]
    Send,
    /// A receive, or one message in a multi-receive buffer.
    Receive,
    /// A write to a peer.
    Write,
    /// A read from a peer.
    Read,
    /// An atomic that fetches nothing.
    Atomic,
    /// An atomic that fetches or compares.
    Fetch,
    /// A peer's write that carried immediate data. It has no context and no buffer.
    Immediate,
    /// As many immediates as were [expected](crate::Domain::expect_immediates) have come.
    Tally,
    /// A multi-receive buffer is released, after every message in it has completed.
    MultiReceive,
    /// A deferred change to a counter. It brings no completion.
    Count,
    /// The message that was awaited has come, and is still to be received.
    Peek,
    /// A message has begun to arrive in the buffer that
    /// [awaited](crate::Domain::await_message_into) it. The operation's own completion follows.
    Arriving,
}

impl OperationKind {
    /// Whether it goes to a peer.
    #[inline]
    pub(crate) fn is_outgoing(self) -> bool {
        matches!(self, Self::Send | Self::Write | Self::Read | Self::Atomic | Self::Fetch)
    }

    /// What a counter counts it as, if anything.
    #[inline]
    pub(crate) fn counted(self) -> Counted {
        match self {
            Self::Send => Counted::SENDS,
            Self::Receive => Counted::RECEIVES,
            Self::Write | Self::Atomic => Counted::WRITES,
            Self::Read | Self::Fetch => Counted::READS,
            _ => Counted::empty(),
        }
    }
}

/// The end of an operation: there is exactly one for each that was accepted.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// Whether it worked.
    pub result: Result<(), Error>,
    /// What it was.
    pub kind: OperationKind,
    /// The context that it was posted with.
    pub context: u64,
    /// The handle that its post returned. For a message in a multi-receive buffer, the buffer's.
    pub operation: Operation,
    /// The peer, unless it is a receive from anyone that matched nothing. A sender that was never
    /// inserted has a handle too, which can be answered, looked up and inserted.
    pub peer: Option<Peer>,
    /// The bytes sent, stored or accessed. After an error other than truncation, 0.
    pub len: usize,
    /// Where a message in a multi-receive buffer starts.
    pub offset: Option<usize>,
    /// The message's tag.
    pub tag: Option<u64>,
    /// The immediate data. After an atomic that fetches, the first 8 bytes fetched.
    pub data: Option<u64>,
    /// The buffer that was posted, at the length that it was posted with.
    pub buffer: Buffer,
}

impl Completion {
    /// The bytes that were received or read.
    ///
    /// # Panics
    /// If the [buffer](Buffer) is a list, or aliased or opaque memory, and so is no slice.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.buffer.get(..self.len).unwrap_or_default()
    }

    /// Empties a finished record. Those who take only simple ones mostly ignore their buffers.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub(crate) fn take(operation: Operation, op: &mut Op, is_simple: bool) -> Self {
        let (mut result, mut operation, mut offset) = (Ok(()), operation, None);
        if !is_simple && op.has(OpFlags::INTRICATE) {
            core::hint::cold_path();
            result = match op.error.take() {
                // Seeing its words, the compiler keeps the result in registers.
                Some(Error::Truncated { message_len, .. }) => {
                    Err(Error::Truncated { message_len, buffer_len: op.len })
                }
                error => error.map_or(Ok(()), Err),
            };
            if let Detail::Child { parent, start, .. } = core::mem::take(&mut op.detail) {
                operation = parent;
                offset = Some(start);
            }
        }
        Self {
            result,
            kind: op.kind,
            context: op.context,
            operation,
            peer: op.peer.some(),
            len: op.len as usize,
            offset,
            tag: op.tag(),
            data: op.data(),
            buffer: if is_simple { core::mem::take(&mut op.buffer) } else { op.buffer.take() },
        }
    }
}
