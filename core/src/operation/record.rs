//! The record that an operation lives in.

use cambric_hal::{Error, Instant, View, ViewMut};

use super::{Count, OpFlags, OperationKind};
use crate::address::AddressBook;
use crate::features::{BULK, FAST_PATHS};
use crate::handles::{
    ContactId, Counter, EndpointId, OpId, Operation, Peer, TransferId, indexed_by,
};
use crate::hint::{likely, rarely};
use crate::memory::Buffer;
use crate::storage::{Link, Linked, QueueLink, Queued};
use crate::wire::Label;

/// The limit that an operation counts against. They are separate so that none starves another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Quota {
    #[default]
    Sends,
    Receives,
    Pieces,
    SpareSends,
}

/// Where an operation is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Place {
    /// On no list: it is new, or its transfer is under way.
    #[default]
    Active,
    /// On its counter, until that reaches the threshold.
    Deferred,
    /// On the list of those that have been triggered.
    Due,
    /// With the matcher.
    Posted,
    /// Over, but for children that still use its buffer.
    Held,
    /// On its completion queue.
    Finished,
}

/// Whose immediates a tally has counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Contributors {
    Nobody,
    One(ContactId),
    Many,
}

/// What only some operations have.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum Detail {
    #[default]
    None,
    /// A message in a multi-receive buffer, or an access of a batch: a range of its parent's buffer.
    Child {
        parent: Operation,
        start: usize,
        room: usize,
    },
    MultiReceive {
        children: u32,
        min_free: usize,
    },
    Batch {
        children: u32,
    },
    Tally {
        lacking: u32,
        contributors: Contributors,
    },
    /// A deferred change to a counter.
    Count {
        counter: Counter,
        count: Count,
        sets: bool,
    },
}

/// A whole message's bytes.
pub(crate) trait Payload: Copy {
    fn len(self) -> usize;
    fn copy_into(self, room: ViewMut<'_>);
}

impl Payload for View<'_> {
    #[inline]
    fn len(self) -> usize {
        self.len()
    }

    #[cfg_attr(feature = "fast-paths", inline(always))]
    fn copy_into(self, mut room: ViewMut<'_>) {
        room.copy_from(self);
    }
}

/// A message that came in several pieces.
#[derive(Clone, Copy)]
pub(crate) struct Parts<'a> {
    first: View<'a>,
    rest: &'a [View<'a>],
    len: usize,
}

impl<'a> Parts<'a> {
    pub(crate) fn new(first: View<'a>, rest: &'a [View<'a>]) -> Self {
        Self { first, rest, len: first.len() + View::len_of(rest) }
    }
}

impl Payload for Parts<'_> {
    fn len(self) -> usize {
        self.len
    }

    fn copy_into(self, room: ViewMut<'_>) {
        [self.first].iter().chain(self.rest).fold(room, |mut room, &part| {
            room.copy_from(part);
            room.skip(part.len())
        });
    }
}

/// What a small message needs comes first.
#[derive(Debug, Default)]
#[repr(C)]
pub(crate) struct Op {
    pub(crate) link: Link,
    pub(crate) flags: OpFlags,
    pub(crate) place: Place,
    pub(crate) kind: OperationKind,
    pub(crate) quota: Quota,
    pub(crate) endpoint: EndpointId,
    /// The one process whose messages a receive takes, if it asked for one.
    pub(crate) source: ContactId,
    /// As the user named it or, for a receive from anyone, as the sender is known.
    pub(crate) peer: Peer,
    pub(crate) context: u64,
    pub(crate) tag: u64,
    pub(crate) ignore: u64,
    /// The bytes that its completion reports.
    pub(crate) len: u64,
    pub(crate) data: u64,
    pub(crate) buffer: Buffer,
    pub(crate) posted_at: Instant,
    // These three are empty whenever the record is free.
    pub(crate) error: Option<Error>,
    pub(crate) detail: Detail,
    pub(crate) transfer: TransferId,
}

indexed_by!(Op, OpId);

impl Op {
    #[inline]
    pub(crate) fn has(&self, flags: OpFlags) -> bool {
        self.flags.has(flags)
    }

    #[inline]
    pub(crate) fn tag(&self) -> Option<u64> {
        self.has(OpFlags::TAGGED).then_some(self.tag)
    }

    #[inline]
    pub(crate) fn data(&self) -> Option<u64> {
        self.has(OpFlags::DATA).then_some(self.data)
    }

    #[inline]
    pub(crate) fn set_data(&mut self, data: Option<u64>) {
        if let Some(data) = data {
            self.data = data;
            self.flags.insert(OpFlags::DATA);
        }
    }

    /// Tells a receive which message it has.
    #[inline]
    pub(crate) fn label(&mut self, sender: Peer, label: Label, len: u64) {
        if self.source == ContactId::NONE {
            self.peer = sender;
        }
        self.tag = label.tag;
        self.data = label.data;
        self.flags |= label.data().map_or(OpFlags::empty(), |_| OpFlags::DATA);
        self.len = len;
    }

    /// Gives a receive its message, if its buffer is flat and has room. It keeps its link, which
    /// `accepted` is shown to name the sender. The copy comes last, so that little has to be kept
    /// across a call.
    #[inline]
    pub(crate) fn try_complete(
        &mut self,
        label: Label,
        payload: impl Payload,
        accepted: impl FnOnce(Link) -> Peer,
    ) -> bool {
        likely(self.buffer.can_hold(payload.len())) && {
            self.label(accepted(self.link), label, payload.len() as u64);
            self.place = Place::Finished;
            payload.copy_into(self.buffer.room_for(payload.len()).unwrap_or_default());
            true
        }
    }

    /// Turns a wait for a message into its receive, if it has a buffer that the message fits.
    #[inline]
    pub(crate) fn become_receive(&mut self, len: u64) -> bool {
        let fits = len.max(1) <= self.buffer.len() as u64;
        if !(FAST_PATHS && self.kind == OperationKind::Peek && fits) {
            return false;
        }
        self.kind = OperationKind::Receive;
        self.flags.remove(OpFlags::INTRICATE);
        true
    }

    /// Whatever was inserted fails its receives if it is removed. Nothing else keeps a stranger.
    #[inline]
    pub(crate) fn hold_source(&mut self, book: &mut AddressBook) {
        self.flags.insert(OpFlags::HOLDS_SOURCE);
        book.hold(self.source);
    }

    /// Lets go of a finished receive's source, if it kept that from being forgotten.
    #[inline]
    pub(crate) fn release_source(&self, book: &mut AddressBook) {
        if self.has(OpFlags::HOLDS_SOURCE) {
            book.let_go(rarely(self.source));
        }
    }

    /// Readies it for the back of a completion queue.
    #[inline]
    pub(crate) fn mark_finished(&mut self) {
        self.place = Place::Finished;
        *self.queue_link() = QueueLink::default();
    }

    /// Keeps the first error, unless that is a truncation.
    pub(crate) fn fail(&mut self, error: Error) {
        // A truncated receive holds the start of its message, which one that then fails may not.
        if matches!(self.error, None | Some(Error::Truncated { .. })) {
            self.error = Some(error);
        }
        self.flags.insert(OpFlags::INTRICATE);
    }

    pub(crate) fn set_detail(&mut self, detail: Detail) {
        self.detail = detail;
        self.flags.insert(OpFlags::INTRICATE);
    }

    /// Whether it is a message or a write that has no buffer, and no completion unless it fails.
    pub(crate) fn is_inject(&self) -> bool {
        matches!(self.kind, OperationKind::Send | OperationKind::Write)
            && self.has(OpFlags::QUIET)
            && self.buffer.is_empty()
            && self.parent().is_none()
    }

    #[inline]
    pub(crate) fn parent(&self) -> Option<Operation> {
        match self.detail {
            Detail::Child { parent, .. } if BULK => Some(parent),
            _ => None,
        }
    }

    /// How many children still use its buffer, if it can have any.
    pub(crate) fn children(&mut self) -> Option<&mut u32> {
        match &mut self.detail {
            Detail::MultiReceive { children, .. } | Detail::Batch { children } if BULK => {
                Some(children)
            }
            _ => None,
        }
    }

    /// The operation whose buffer has its bytes, where they start, and how many there is room for.
    #[inline]
    pub(crate) fn span(&self, own: OpId) -> (OpId, usize, usize) {
        match self.detail {
            Detail::Child { parent, start, room } if BULK => (parent.id(), start, room),
            _ => (own, 0, self.buffer.len()),
        }
    }
}

impl Linked for Op {
    #[inline]
    fn link(&mut self) -> &mut Link {
        &mut self.link
    }
}

impl Queued for Op {
    #[inline]
    fn queue_link(&mut self) -> &mut QueueLink {
        self.link.as_queue_link()
    }
}
