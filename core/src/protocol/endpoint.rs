//! What the engine keeps for an endpoint.

use core::time::Duration;

use cambric_hal::{Address, Error, Instant, LandingQueue, Path, Policy};

use super::Engine;
use super::connect::Connection;
use crate::events::{Counted, Event, Stats};
use crate::features::{CONNECTIONS, RDMA};
use crate::handles::{Counter, Endpoint, EventQueue};
use crate::matching::{Class, Posted, Unexpected};
use crate::memory::{Cache, PeerToPeer};
use crate::storage::{Handle, List};

pub(crate) const SEND_QUEUE: usize = 0;
pub(crate) const RECEIVE_QUEUE: usize = 1;
pub(crate) const NO_QUEUE: u32 = u32::MAX;

/// What an endpoint is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum EndpointKind {
    /// Reliable messages and remote access with any peer of its address vector.
    #[default]
    Reliable,
    /// Messages up to the eager limit, which are dropped if no receive is posted.
    Datagram,
    /// As `Reliable`, with the one peer that it connects to or accepts. It has no address vector.
    Connected,
    /// Takes connection requests. It needs only an event queue.
    Listener,
}

/// An endpoint's settings, which may be changed at any time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EndpointOptions {
    /// The silence timeout and the answer to receiver-not-ready, which the device carries out.
    pub policy: Policy,
    /// How long to keep dialling a peer that has not started or has no room, and how long a
    /// connection may take to make.
    pub connect_timeout: Duration,
    /// Whether to keep dialling a bare name at which nothing listens yet. If not, that fails at once.
    pub await_listener: bool,
    /// How long after a peer has failed posts to it are refused, before one dials it again.
    pub retry_after: Duration,
    /// Whether a receive directed at a peer fails when that peer does.
    pub fail_directed_receives: bool,
    /// How many requests a listener keeps for its user. Further ones are rejected.
    pub backlog: u32,
    /// Whether peers' immediates of up to 32 bits are [counted](crate::Domain::expect_immediates)
    /// rather than completed one by one.
    pub tally_immediates: bool,
    /// Whether the device reaches memory of a [`MemoryKind`](crate::MemoryKind) by itself.
    pub peer_to_peer: PeerToPeer,
}

impl EndpointOptions {
    /// 30 seconds to connect, 1 second between tries, and a backlog of 128.
    pub const DEFAULT: Self = Self {
        policy: Policy::DEFAULT,
        connect_timeout: Duration::from_secs(30),
        await_listener: true,
        retry_after: Duration::from_secs(1),
        fail_directed_receives: true,
        backlog: 128,
        tally_immediates: false,
        peer_to_peer: PeerToPeer::Preferred,
    };
}

impl Default for EndpointOptions {
    fn default() -> Self {
        Self::DEFAULT
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Life {
    #[default]
    Disabled,
    Enabled,
    /// Finishing its sends, until `drain_deadline`.
    Draining,
}

pub(crate) struct EndpointState {
    pub(crate) kind: EndpointKind,
    pub(crate) life: Life,
    /// Enabled, and not a listener.
    pub(crate) takes_posts: bool,
    pub(crate) counted: Counted,

    pub(crate) posted: [Posted; Class::COUNT],
    pub(crate) unexpected: [Unexpected; Class::COUNT],
    /// [`NO_QUEUE`] until they are bound.
    pub(crate) queues: [u32; 2],
    /// Its own handle, while it [takes shortcuts](Self::takes_shortcuts).
    pub(crate) shortcut_key: Endpoint,
    /// Sessions with something to send or to ask of the device.
    pub(crate) scheduled: List,
    /// Operations that are over but for a word with the device.
    pub(crate) releasing: List,
    pub(crate) stats: Stats,

    pub(crate) claimed: List,
    pub(crate) vector: Option<u16>,
    pub(crate) events: Option<EventQueue>,
    /// One for each bit of [`Counted`].
    pub(crate) counters: [Option<Counter>; 6],
    pub(crate) sessions: u32,
    pub(crate) options: EndpointOptions,
    pub(crate) address: Address,
    landing: Option<LandingQueue>,
    pub(crate) connection: Connection,
    /// A listener's requests that its user has not taken.
    pub(crate) requests: u32,
    pub(crate) drain_deadline: Instant,
    /// Whether a peer has come to it since it began to close.
    pub(super) has_turned_away: bool,
    pub(crate) cache: Option<Cache>,
    pub(crate) watch_cursor: u64,
}

impl Default for EndpointState {
    fn default() -> Self {
        Self {
            kind: EndpointKind::Reliable,
            life: Life::Disabled,
            takes_posts: false,
            counted: Counted::empty(),
            posted: Default::default(),
            unexpected: Default::default(),
            queues: [NO_QUEUE; 2],
            shortcut_key: Endpoint(Handle::NONE),
            scheduled: List::new(),
            releasing: List::new(),
            stats: Stats::default(),
            claimed: List::new(),
            vector: None,
            events: None,
            counters: [None; 6],
            sessions: 0,
            options: EndpointOptions::DEFAULT,
            address: Address::new(Path::Node(0)),
            landing: None,
            connection: Connection::None,
            requests: 0,
            drain_deadline: Instant::NEVER,
            has_turned_away: false,
            cache: None,
            watch_cursor: 0,
        }
    }
}

impl EndpointKind {
    /// Whether its user hears of connections rather than of peers.
    #[inline]
    pub(crate) fn has_connections(self) -> bool {
        CONNECTIONS && matches!(self, Self::Connected | Self::Listener)
    }
}

impl EndpointState {
    /// Its device's queue, if it has zero-copy receive.
    #[inline]
    pub(crate) fn landing(&self) -> Option<LandingQueue> {
        self.landing.filter(|_| RDMA)
    }

    #[inline]
    pub(crate) fn has_work(&self) -> bool {
        !(self.scheduled.is_empty() && self.releasing.is_empty())
    }

    /// Whether it takes posts, keeps its own receives, and no counter has to hear of its messages.
    pub(crate) fn takes_shortcuts(&self) -> bool {
        self.takes_posts
            && self.landing.is_none()
            && !self.counted.intersects(Counted::SENDS | Counted::RECEIVES)
    }

    /// Why it takes no posts.
    #[cold]
    pub(crate) fn refusal(&self) -> Error {
        Error::Invalid(match self.life {
            Life::Disabled => "the endpoint is not enabled",
            Life::Enabled => "a listener carries no data",
            Life::Draining => "the endpoint is shut down",
        })
    }
}

impl Engine {
    pub(crate) fn add_endpoint(
        &mut self,
        kind: EndpointKind,
        address: Address,
        landing: Option<LandingQueue>,
    ) -> Result<Endpoint, Error> {
        let mut state = EndpointState { kind, address, landing, ..EndpointState::default() };
        for class in 0..Class::COUNT {
            (state.posted[class].seed, state.unexpected[class].seed) = (self.draw(), self.draw());
        }
        let handle = self.endpoints.insert(state).map_err(|_| Error::Limit("endpoints"))?;
        if kind.has_connections() {
            // It still has peers, so it gets an address vector of its own.
            let vector = self
                .book
                .open(None)
                .inspect_err(|_| drop(self.endpoints.remove(handle.index())))?;
            self.endpoints[handle.index()].vector = Some(vector.0.index() as u16);
            self.book.vectors[vector.0.index()].endpoints = 1;
        }
        Ok(Endpoint(handle))
    }

    #[inline]
    pub(crate) fn endpoint(&mut self, endpoint: Endpoint) -> Result<&mut EndpointState, Error> {
        self.endpoints.get_mut(endpoint.0).ok_or(Error::Stale("endpoint"))
    }

    /// The endpoint's index, if operations may be posted to it.
    #[inline]
    pub(crate) fn posting_endpoint(&mut self, endpoint: Endpoint) -> Result<u32, Error> {
        let state = self.endpoint(endpoint)?;
        if state.takes_posts { Ok(endpoint.0.index()) } else { Err(state.refusal()) }
    }

    pub(super) fn endpoint_handle(&self, endpoint: u32) -> Endpoint {
        Endpoint(self.endpoints.handle(endpoint).unwrap_or(Handle::NONE))
    }

    /// Queues an event, if the endpoint has a queue for them.
    pub(super) fn announce(&mut self, endpoint: u32, event: impl FnOnce(Endpoint) -> Event) {
        if let Some(queue) = self.endpoints[endpoint].events {
            let event = event(self.endpoint_handle(endpoint));
            self.events.push(queue, Ok(event));
        }
    }
}
