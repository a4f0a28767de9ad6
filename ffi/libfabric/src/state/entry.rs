//! A completion as libfabric describes it.

use cambric::{Completion, Error, OperationKind, Peeked, Peer, PeerFault};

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

/// The flags of each kind of completion, by whether it has a tag (1) and data (2).
const FLAGS: [[u32; 4]; 16] = {
    const fn of(kind: u64, if_tagged: u64, if_not: u64, with_data: u64) -> [u32; 4] {
        let (plain, tagged) = ((kind | if_not) as u32, (kind | if_tagged) as u32);
        [plain, tagged, plain | with_data as u32, tagged | with_data as u32]
    }
    let mut all = [[0; 4]; 16];
    all[OperationKind::Send as usize] = of(FI_SEND, FI_TAGGED, FI_MSG, 0);
    all[OperationKind::Receive as usize] = of(FI_RECV, FI_TAGGED, FI_MSG, FI_REMOTE_CQ_DATA);
    all[OperationKind::MultiReceive as usize] = [FI_MULTI_RECV as u32; 4];
    all[OperationKind::Write as usize] = [(FI_RMA | FI_WRITE) as u32; 4];
    all[OperationKind::Read as usize] = [(FI_RMA | FI_READ) as u32; 4];
    all[OperationKind::Atomic as usize] = [(FI_ATOMIC | FI_WRITE) as u32; 4];
    all[OperationKind::Fetch as usize] = [(FI_ATOMIC | FI_READ) as u32; 4];
    all[OperationKind::Immediate as usize] =
        [(FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA) as u32; 4];
    all
};

#[inline]
fn flags(kind: OperationKind, tag: Option<u64>, data: Option<u64>) -> u64 {
    let form = usize::from(tag.is_some()) | usize::from(data.is_some()) << 1;
    FLAGS.as_flattened().get(4 * kind as usize + form).map_or(0, |&flags| flags.into())
}

impl Entry {
    /// For a success in a buffer of its own.
    #[inline]
    pub(crate) fn simple(done: &Completion) -> Self {
        let fields = fi_cq_tagged_entry {
            op_context: done.context as usize,
            flags: flags(done.kind, done.tag, done.data),
            len: done.len,
            buf: 0,
            data: done.data.unwrap_or(0),
            tag: done.tag.unwrap_or(0),
        };
        Self { fields, peer: done.peer, failure: None }
    }

    pub(crate) fn of(core: &cambric::Domain, done: &Completion) -> Self {
        let mut entry = Self::simple(done);
        entry.failure = done.result.err().map(Failure::Engine);
        if done.kind == OperationKind::MultiReceive {
            entry.fields.len = 0;
        } else if let Some(piece) = done.offset.and_then(|_| core.piece(done)) {
            entry.fields.buf = piece.start().as_ptr().expose_provenance();
        }
        entry
    }

    /// Whether it is a receive that was still posted when its peer closed.
    pub(crate) fn was_spare(&self) -> bool {
        self.failure == Some(Failure::Engine(Error::Peer(PeerFault::Closed)))
            && self.fields.flags & (FI_RECV | FI_MULTI_RECV) != 0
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
        Self { peer: Some(peer), ..Self::received(context, tag, data, len) }
    }

    /// For a receive that the provider reports by itself, such as a discard.
    pub(crate) fn received(context: Void, tag: Option<u64>, data: Option<u64>, len: u64) -> Self {
        let fields = fi_cq_tagged_entry {
            op_context: context.address(),
            flags: flags(OperationKind::Receive, tag, data),
            len: len as usize,
            buf: 0,
            data: data.unwrap_or(0),
            tag: tag.unwrap_or(0),
        };
        Self { fields, peer: None, failure: None }
    }

    pub(crate) fn failed_receive(context: Void, tag: Option<u64>, failure: Failure) -> Self {
        Self { failure: Some(failure), ..Self::received(context, tag, None, 0) }
    }
}
