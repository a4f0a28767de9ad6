//! The states of a connection, and what it knows of its path and its peer.

use core::time::Duration;

use cambric_hal::{Address, Capabilities, Error, Incarnation, Instant, LandingQueue, Route};

use crate::features::RDMA;
use crate::handles::ContactId;
use crate::wire::{Envelope, Features, Parameters, Stamp};

/// A shorter message leaves sooner in packets, which need no answer, than by an offer of its bytes.
pub(super) const MIN_OFFERED: u32 = 32 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[repr(u8)]
pub(in crate::protocol) enum State {
    /// Waiting to dial again.
    Backoff {
        until: Instant,
    },
    /// Our token is on offer.
    #[default]
    Connecting,
    /// The peer has echoed our token, but may not have seen its own echoed yet.
    Agreed,
    Open,
    /// Ending by consent, which each side gives once all that it sent has arrived.
    Draining {
        has_consented: bool,
        peer_consents: bool,
    },
    /// Over, but for its slot. If it lingers, what was sent still arrives; and if it owes a
    /// disconnect, that follows.
    Closed {
        lingers: bool,
        owes_disconnect: bool,
    },
}

impl State {
    pub(in crate::protocol) const CLOSED: Self =
        Self::Closed { lingers: false, owes_disconnect: false };

    /// Whether the peer's packets are taken.
    #[inline]
    pub(in crate::protocol) fn is_established(self) -> bool {
        matches!(self, Self::Agreed | Self::Open | Self::Draining { .. })
    }

    /// Whether nothing but hellos can have been sent.
    pub(in crate::protocol) fn is_opening(self) -> bool {
        matches!(self, Self::Backoff { .. } | Self::Connecting | Self::Agreed)
    }

    pub(in crate::protocol) fn is_closed(self) -> bool {
        matches!(self, Self::Closed { .. })
    }

    /// Whether both sides have said that nothing is under way.
    pub(in crate::protocol) fn has_consent(self) -> bool {
        self == Self::Draining { has_consented: true, peer_consents: true }
    }
}

/// How packets reach the peer, and how long they may be.
#[derive(Debug)]
pub(in crate::protocol) struct Path {
    pub(in crate::protocol) route: Route,
    /// What both the route and the peer take. It is 0 until both are known.
    pub(super) max_packet: usize,
    /// Shorter messages are one eager packet.
    pub(super) eager_bound: u32,
    /// Whether the link is connected and ordered, so that packets need no token or id.
    pub(in crate::protocol) is_stream: bool,
    /// What the device was given, or where the peer was seen to come from.
    pub(in crate::protocol) address: Address,
}

impl Default for Path {
    fn default() -> Self {
        Self {
            // Until the device says otherwise, it may be one without connections.
            route: Route::new("", Capabilities::FOREIGN_PEERS, Route::MIN_PACKET),
            max_packet: 0,
            eager_bound: 0,
            is_stream: false,
            address: Address::new(cambric_hal::Path::Node(0)),
        }
    }
}

impl Path {
    /// Takes the device's route, and the peer's parameters if they have come.
    pub(in crate::protocol) fn set_route(&mut self, route: Route, remote: &Remote) {
        let kind = route.capabilities & (Capabilities::ORDERED | Capabilities::FOREIGN_PEERS);
        let Parameters { max_packet, eager_bytes, .. } = remote.parameters.unwrap_or_default();
        self.route = route;
        self.is_stream = kind == Capabilities::ORDERED;
        self.max_packet = route.max_packet.min(max_packet as usize);
        let may_offer = RDMA && route.capabilities.contains(Capabilities::FETCH);
        let eager_bytes = eager_bytes.min(if may_offer { MIN_OFFERED - 1 } else { u32::MAX });
        self.eager_bound = match self.max_packet.checked_sub(Envelope::MAX_LEN) {
            Some(room) if remote.landing().is_none() => {
                (room as u32).min(eager_bytes).saturating_add(1)
            }
            _ => 0,
        };
    }

    /// Whether the device has been asked for the route.
    pub(in crate::protocol) fn is_known(&self) -> bool {
        !self.route.name.is_empty()
    }

    pub(super) fn forget_peer(&mut self) {
        self.max_packet = 0;
        self.eager_bound = 0;
    }
}

/// What the peer has said of itself.
#[derive(Debug, Default)]
pub(in crate::protocol) struct Remote {
    /// What our packets carry, and what its do.
    pub(in crate::protocol) outbound: Stamp,
    pub(in crate::protocol) inbound: Option<Stamp>,
    pub(in crate::protocol) incarnation: Option<Incarnation>,
    /// Known once its handshake has come.
    pub(in crate::protocol) parameters: Option<Parameters>,
    pub(in crate::protocol) features: Features,
    pub(in crate::protocol) device_version: u32,
    pub(in crate::protocol) landing: Option<LandingQueue>,
    pub(in crate::protocol) is_foreign: bool,
    /// Whether it dialled this connection while another with it was already open here.
    pub(in crate::protocol) came_second: bool,
}

impl Remote {
    /// Where messages go, if the peer has zero-copy receive.
    #[inline]
    pub(super) fn landing(&self) -> Option<LandingQueue> {
        self.landing.filter(|_| RDMA)
    }
}

bitflags::bitflags! {
    /// What a connection's next turn does before it sends.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(in crate::protocol) struct Actions: u8 {
        const FAIL = 1;
        const CLOSE = 1 << 1;
        const OPEN = 1 << 2;
        const ROUTE = 1 << 3;
        const PROBE = 1 << 4;
        /// Ask whether all that was sent has arrived.
        const SETTLE = 1 << 5;
    }
}

/// A connection's standing with the device, which outlasts a restart of its handshake.
#[derive(Debug, Default)]
pub(in crate::protocol) struct Slot {
    pub(in crate::protocol) is_open: bool,
    pub(super) is_scheduled: bool,
    pub(in crate::protocol) actions: Actions,
    /// The cause for [`Actions::FAIL`].
    pub(in crate::protocol) doom: Option<Error>,
    /// A foreign peer's incarnation before its last restart.
    pub(in crate::protocol) former: Option<Incarnation>,
}

#[derive(Clone, Copy, Debug)]
pub(in crate::protocol) struct Dial {
    /// Whose address is dialled: the process's own, or one of its names'.
    pub(in crate::protocol) contact: ContactId,
    /// How long it has backed off in all.
    pub(in crate::protocol) waited: Duration,
    /// It has already been dialled again by the paths that the handshake revealed.
    pub(in crate::protocol) is_upgraded: bool,
}

/// Moving a peer from a provisional route to a better one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::protocol) enum Migration {
    #[default]
    Untried,
    /// The better route is to be tried after `left` more ticks of this pause.
    Due { left: u16, pause: u16 },
    /// This connection only tries the better route.
    Scout,
    /// Another connection has opened beside this one, which is to end as soon as it is quiet.
    Ready,
}

/// An older connection to the same peer, which may still bring messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::protocol) enum Predecessor {
    #[default]
    None,
    /// No tick has looked at it yet.
    Unwatched,
    /// Its activity was this at the last tick.
    Watched(u32),
}

/// What the tick remembers of a connection.
#[derive(Debug, Default)]
pub(in crate::protocol) struct Liveness {
    /// Ticks since a hello that has not been answered.
    pub(in crate::protocol) unanswered: u32,
    /// Something that is not on the connection waits for its peer.
    pub(in crate::protocol) is_awaited: bool,
    /// The peer has begun another and forgotten this one, which is probed until it ends.
    pub(in crate::protocol) is_superseded: bool,
    /// The peer gets no credit until an older connection is done.
    pub(in crate::protocol) predecessor: Predecessor,
    /// How far it is with leaving a provisional route.
    pub(in crate::protocol) migration: Migration,
    /// The peer had been reported down when this one began, so a loss on an older one is no news.
    pub(in crate::protocol) follows_failure: bool,
    /// What it may have lost has been accounted for already.
    pub(in crate::protocol) has_reported_loss: bool,
    /// It carried news of another's loss, which may be lost with it in turn.
    pub(in crate::protocol) has_announced_loss: bool,
    /// How many messages had been sent when all were last known to have arrived, and at the last
    /// ping.
    pub(in crate::protocol) settled: u64,
    pub(in crate::protocol) pinged: u64,
    /// Ticks for which it has been out of credit, either way.
    pub(in crate::protocol) stalled: u8,
    /// Its activity at the last tick, and when the search for an idle connection last passed.
    pub(in crate::protocol) at_tick: u32,
    pub(in crate::protocol) at_search: u32,
}

impl Liveness {
    pub(in crate::protocol) fn awaits_predecessor(&self) -> bool {
        self.predecessor != Predecessor::None
    }
}
