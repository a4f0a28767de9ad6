//! A completion as libfabric describes it.

use cambric::{Completion, Error, OperationKind, Peeked, Peer};

use crate::abi::*;
use crate::status::Errno;

pub(crate) struct Entry {
    pub(crate) fields: fi_cq_tagged_entry,
    pub(crate) peer: Option<Peer>,
    pub(crate) failure: Option<Failure>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Failure {
    Engine(Error),
    Provider(Errno),
}

impl Failure {
    pub(crate) const CANCELLED: Self = Self::Engine(Error::Cancelled);

    pub(crate) fn errno(self) -> Errno {
        match self {
            Self::Engine(error) => Errno::of(error),
            Self::Provider(errno) => errno,
        }
    }

    /// The bytes that did not fit.
    pub(crate) fn overflow(self) -> usize {
        match self {
            Self::Engine(Error::Truncated { message_len, buffer_len }) => {
                (message_len - buffer_len) as usize
            }
            _ => 0,
        }
    }
}

#[inline(always)]
fn message_flags(tag: Option<u64>, data: Option<u64>) -> u64 {
    tag.map_or(FI_MSG, |_| FI_TAGGED) | data.map_or(0, |_| FI_REMOTE_CQ_DATA)
}

#[inline(never)]
fn other_flags(kind: OperationKind) -> u64 {
    match kind {
        OperationKind::Write => FI_RMA | FI_WRITE,
        OperationKind::Read => FI_RMA | FI_READ,
        OperationKind::Atomic => FI_ATOMIC | FI_WRITE,
        OperationKind::Fetch => FI_ATOMIC | FI_READ,
        OperationKind::Immediate => FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA,
        _ => 0,
    }
}

impl Entry {
    #[inline(always)]
    pub(crate) fn of(core: &cambric::Domain, done: &Completion) -> Self {
        let (flags, len) = match done.kind {
            OperationKind::Receive => (FI_RECV | message_flags(done.tag, done.data), done.len),
            OperationKind::Send => (FI_SEND | message_flags(done.tag, None), done.len),
            OperationKind::MultiReceive => (FI_MULTI_RECV, 0),
            kind => (other_flags(kind), done.len),
        };
        let piece = done.offset.and_then(|_| core.piece(done));
        let fields = fi_cq_tagged_entry {
            op_context: done.context as usize,
            flags,
            len,
            buf: piece.map_or(0, |bytes| bytes.start().as_ptr().expose_provenance()),
            data: done.data.unwrap_or(0),
            tag: done.tag.unwrap_or(0),
        };
        Self { fields, peer: done.peer, failure: done.result.err().map(Failure::Engine) }
    }

    /// For an operation that never reached the engine.
    pub(crate) fn failed(context: Void, flags: u64, failure: Failure) -> Self {
        let fields =
            fi_cq_tagged_entry { op_context: context.address(), flags, ..Default::default() };
        Self { fields, peer: None, failure: Some(failure) }
    }

    /// The answer to a peek or a discard.
    pub(crate) fn peeked(context: Void, tag: Option<u64>, found: Option<Peeked>) -> Self {
        let Some(Peeked { peer, len, tag, data, .. }) = found else {
            return Self::failed_receive(context, tag, Failure::Provider(Errno(libc::ENOMSG)));
        };
        let fields = fi_cq_tagged_entry {
            op_context: context.address(),
            flags: FI_RECV | message_flags(tag, data),
            len: len as usize,
            buf: 0,
            data: data.unwrap_or(0),
            tag: tag.unwrap_or(0),
        };
        Self { fields, peer: Some(peer), failure: None }
    }

    /// The answer to discarding a claimed message.
    pub(crate) fn discarded(context: Void, tag: Option<u64>, len: u64) -> Self {
        let entry = Self::failed_receive(context, tag, Failure::CANCELLED);
        Self {
            fields: fi_cq_tagged_entry { len: len as usize, ..entry.fields },
            peer: None,
            failure: None,
        }
    }

    pub(crate) fn failed_receive(context: Void, tag: Option<u64>, failure: Failure) -> Self {
        let mut entry = Self::failed(context, FI_RECV | message_flags(tag, None), failure);
        entry.fields.tag = tag.unwrap_or(0);
        entry
    }
}
