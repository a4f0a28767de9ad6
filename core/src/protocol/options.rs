//! What an endpoint is for, and its settings.

use core::time::Duration;

use cambric_hal::Policy;

use crate::features::CONNECTIONS;
use crate::memory::PeerToPeer;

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
    /// Inserting its address again ends that.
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
    /// Takes the place of the [domain's limit](crate::Limits::eager_bytes), for the messages of peers
    /// that connect from then on. It needs the `fast-paths` feature.
    pub eager_bytes: Option<u32>,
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
        eager_bytes: None,
    };
}

impl Default for EndpointOptions {
    fn default() -> Self {
        Self::DEFAULT
    }
}

impl EndpointKind {
    /// Whether its user hears of connections rather than of peers.
    #[inline]
    pub(crate) fn has_connections(self) -> bool {
        CONNECTIONS && matches!(self, Self::Connected | Self::Listener)
    }
}
