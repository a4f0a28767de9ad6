//! Event queues: news that belongs to no operation.

use core::ops::Deref;
use core::{fmt, mem};

use cambric_hal::{Address, Error, View};

use crate::handles::{Endpoint, EventQueue, Peer};
use crate::limits::Limits;
use crate::storage::{Queue, QueueLink, Queued, Slab, Supply};

/// Up to 256 bytes that go with a connection step or a user's event.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct PrivateData(heapless::Vec<u8, { Self::MAX_LEN }>);

impl PrivateData {
    /// The most bytes that it holds.
    pub const MAX_LEN: usize = 256;

    /// Copies `bytes`.
    pub fn new(bytes: &[u8]) -> Result<Self, Error> {
        Self::copied(bytes.into()).ok_or(Error::Limit("private data is at most 256 bytes"))
    }

    pub(crate) fn copied(bytes: View<'_>) -> Option<Self> {
        let mut data = heapless::Vec::new();
        data.resize(bytes.len(), 0).ok()?;
        bytes.copy_to(&mut data);
        Some(Self(data))
    }
}

impl Deref for PrivateData {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Debug for PrivateData {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A client's wish to connect. It is a plain value: an endpoint of any domain can accept it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConnectionRequest {
    /// The client's address.
    pub address: Address,
    /// What the client sent with it.
    pub data: PrivateData,
    pub(crate) nonce: u64,
}

/// Why messages have stopped flowing. Nothing is lost; they flow again once some are received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stall {
    /// Sends are waiting here, because the peer has given no credit for more.
    NoCredit,
    /// The peer is held back, because the limit on unexpected messages here is reached.
    UnexpectedFull,
}

/// Something that happened.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are what their names say")]
pub enum Event {
    /// A peer died, closed or became unreachable, and its operations have failed with `cause`. If
    /// that is [`Lost`](cambric_hal::PeerFault::Lost) it is back, but messages from it may be missing.
    PeerDown { endpoint: Endpoint, peer: Peer, cause: Error },
    /// A new process has a bare name, and the name's handle now stands for that one.
    PeerRestarted { endpoint: Endpoint, peer: Peer },
    /// Messages to or from a peer are held up.
    Stalled { endpoint: Endpoint, peer: Peer, stall: Stall },
    /// A client asks a listener for a connection.
    ConnectionRequest { listener: Endpoint, request: ConnectionRequest },
    /// A connection is ready. A client gets the data that the server accepted it with.
    Connected { endpoint: Endpoint, peer: Peer, data: PrivateData },
    /// The other end of a connection has shut down or failed.
    Shutdown { endpoint: Endpoint, cause: Error },
    /// The user posted it.
    User { code: u64, data: PrivateData },
}

/// A failure that belongs to no operation: a connection was not made, or events were lost.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ErrorEvent {
    /// The endpoint that it concerns, if one.
    pub endpoint: Option<Endpoint>,
    /// What went wrong.
    pub error: Error,
    /// What a server rejected a connection with.
    pub data: PrivateData,
}

#[derive(Debug, Default)]
struct Entry {
    link: QueueLink,
    content: Option<Result<Event, ErrorEvent>>,
}

impl Queued for Entry {
    fn queue_link(&mut self) -> &mut QueueLink {
        &mut self.link
    }
}

#[derive(Debug, Default)]
pub(crate) struct EventQueueState {
    events: Queue,
    errors: Queue,
    overflowed: bool,
    pub(crate) bindings: u32,
}

/// Every event queue of a domain, and the entries that they share.
pub(crate) struct EventQueues {
    pub(crate) queues: Slab<EventQueueState>,
    entries: Slab<Entry>,
}

impl EventQueues {
    const FULL: Error = Error::Limit("events not yet taken");

    pub(crate) const fn footprint(limits: &Limits) -> usize {
        Slab::<EventQueueState>::footprint(limits.endpoints)
            .saturating_add(Slab::<Entry>::footprint(limits.events))
    }

    pub(crate) fn reserve(supply: &mut Supply, limits: &Limits) -> Self {
        Self {
            queues: Slab::reserve(supply, limits.endpoints),
            entries: Slab::reserve(supply, limits.events),
        }
    }

    pub(crate) fn get(&mut self, queue: EventQueue) -> Result<&mut EventQueueState, Error> {
        self.queues.get_mut(queue.0).ok_or(Error::Stale("event queue"))
    }

    pub(crate) fn try_push(
        &mut self,
        queue: EventQueue,
        content: Result<Event, ErrorEvent>,
    ) -> Result<(), Error> {
        let state = self.queues.get_mut(queue.0).ok_or(Error::Stale("event queue"))?;
        let list = if content.is_ok() { &mut state.events } else { &mut state.errors };
        let (handle, entry) = self.entries.acquire().ok_or(Self::FULL)?;
        entry.content = Some(content);
        list.push_back(&mut self.entries, handle.index());
        Ok(())
    }

    /// Queues an entry or, if there is no room, an error that says so.
    pub(crate) fn push(&mut self, queue: EventQueue, content: Result<Event, ErrorEvent>) {
        if let (Err(_), Ok(state)) = (self.try_push(queue, content), self.get(queue)) {
            state.overflowed = true;
        }
    }

    pub(crate) fn peek(&self, queue: EventQueue) -> Result<Option<&Event>, Error> {
        let first = self.queues.get(queue.0).ok_or(Error::Stale("event queue"))?.events.front();
        Ok(first.and_then(|index| self.entries[index].content.as_ref()?.as_ref().ok()))
    }

    pub(crate) fn has_entries(&self, queue: EventQueue) -> Result<bool, Error> {
        let state = self.queues.get(queue.0).ok_or(Error::Stale("event queue"))?;
        Ok(state.overflowed || !state.events.is_empty() || !state.errors.is_empty())
    }

    pub(crate) fn pop_event(&mut self, queue: EventQueue) -> Result<Option<Event>, Error> {
        let state = self.queues.get_mut(queue.0).ok_or(Error::Stale("event queue"))?;
        let first = state.events.pop_front(&mut self.entries);
        Ok(first.and_then(|index| self.entries.remove(index).content?.ok()))
    }

    pub(crate) fn pop_error(&mut self, queue: EventQueue) -> Result<Option<ErrorEvent>, Error> {
        let state = self.queues.get_mut(queue.0).ok_or(Error::Stale("event queue"))?;
        Ok(match state.errors.pop_front(&mut self.entries) {
            Some(index) => self.entries.remove(index).content.and_then(Result::err),
            None => mem::take(&mut state.overflowed).then(|| ErrorEvent {
                endpoint: None,
                error: Self::FULL,
                data: PrivateData::default(),
            }),
        })
    }
}
