//! A completion as libfabric describes it, and the four formats that it is stored in.

use std::ffi::c_int;

use cambric::{Completion, Error, OperationKind, Peer};

use crate::abi::*;
use crate::status::Errno;

pub(crate) struct Entry {
    pub(crate) fields: fi_cq_tagged_entry,
    pub(crate) peer: Option<Peer>,
    pub(crate) failure: Option<Failure>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Failure {
    Operation(Error),
    /// A peek found nothing.
    NoMessage,
}

impl Failure {
    pub(super) fn errno(self) -> c_int {
        match self {
            Self::Operation(error) => Errno::of(error).0,
            Self::NoMessage => libc::ENOMSG,
        }
    }

    /// The bytes that did not fit.
    pub(super) fn overflow(self) -> usize {
        match self {
            Self::Operation(Error::Truncated { message_len, buffer_len }) => {
                (message_len - buffer_len) as usize
            }
            _ => 0,
        }
    }
}

#[inline(always)]
pub(crate) fn message_flags(tag: Option<u64>, data: Option<u64>) -> u64 {
    tag.map_or(FI_MSG, |_| FI_TAGGED) | data.map_or(0, |_| FI_REMOTE_CQ_DATA)
}

impl Entry {
    /// For a send, or a receive into a buffer of its own, that has worked.
    #[inline(always)]
    pub(super) fn of_message(done: &Completion) -> Self {
        let flags = match done.kind {
            OperationKind::Receive => FI_RECV | message_flags(done.tag, done.data),
            _ => FI_SEND | message_flags(done.tag, None),
        };
        Self { fields: fields_of(done, flags), peer: done.peer, failure: None }
    }

    pub(super) fn of(core: &cambric::Domain, done: &Completion) -> Self {
        let flags = match done.kind {
            OperationKind::Receive | OperationKind::Send => Self::of_message(done).fields.flags,
            OperationKind::Write => FI_RMA | FI_WRITE,
            OperationKind::Read => FI_RMA | FI_READ,
            OperationKind::Atomic => FI_ATOMIC | FI_WRITE,
            OperationKind::Fetch => FI_ATOMIC | FI_READ,
            OperationKind::Immediate => FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA,
            OperationKind::MultiReceive => FI_MULTI_RECV,
            _ => 0,
        };
        let fields = fi_cq_tagged_entry {
            len: if flags == FI_MULTI_RECV { 0 } else { done.len },
            buf: core.piece(done).map_or(0, |bytes| bytes.start().as_ptr().expose_provenance()),
            ..fields_of(done, flags)
        };
        Self { fields, peer: done.peer, failure: done.result.err().map(Failure::Operation) }
    }

    pub(super) fn source(&self, core: &cambric::Domain) -> u64 {
        self.peer.and_then(|peer| core.number_of(peer)).map_or(FI_ADDR_NOTAVAIL, u64::from)
    }
}

#[inline(always)]
fn fields_of(done: &Completion, flags: u64) -> fi_cq_tagged_entry {
    let (data, tag) = (done.data.unwrap_or(0), done.tag.unwrap_or(0));
    fi_cq_tagged_entry {
        op_context: done.context as usize,
        flags,
        len: done.len,
        buf: 0,
        data,
        tag,
    }
}

/// An entry in a format that a queue can be opened with.
pub(super) trait Format {
    fn of(all: fi_cq_tagged_entry) -> Self;
}

macro_rules! formats {
    ($($format:ident { $($field:ident)* })*) => {$(
        impl Format for $format {
            #[inline(always)]
            fn of(all: fi_cq_tagged_entry) -> Self {
                Self { $($field: all.$field),* }
            }
        }
    )*};
}

formats! {
    fi_cq_entry { op_context }
    fi_cq_msg_entry { op_context flags len }
    fi_cq_data_entry { op_context flags len buf data }
    fi_cq_tagged_entry { op_context flags len buf data tag }
}

/// The caller's arrays of entries and, if it wants them, of sources.
pub(super) struct Room<F> {
    pub(super) entries: Ptr<F>,
    pub(super) sources: Ptr<u64>,
    pub(super) len: usize,
}

impl<F: Format> Room<F> {
    #[inline(always)]
    pub(super) fn store(&self, core: &cambric::Domain, index: usize, entry: &Entry) {
        self.entries.put_at(index, F::of(entry.fields));
        if !self.sources.is_null() {
            self.sources.put_at(index, entry.source(core));
        }
    }
}
