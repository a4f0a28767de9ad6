//! A session: what one endpoint and one peer know of each other, from a handshake until either
//! forgets it. Its index is its slot in the device.

use core::time::Duration;

use cambric_hal::{Address, Capabilities, Incarnation, Instant, LandingQueue, Path, Route};

use super::credit::Grant;
use super::ordering::MESSAGES;
use crate::events::Lane;
use crate::features::RDMA;
use crate::handles::Peer;
use crate::matching::BySession;
use crate::storage::{Handle, Link, Linked, List, Queue};
use crate::wire::{Envelope, Features, Stamp, Terms};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    /// Waiting to dial again.
    Resting,
    /// Our token is on offer.
    #[default]
    Greeting,
    /// The peer has echoed our token, but may not have seen its own echoed yet.
    Agreed,
    Open,
    /// Ending by consent. Nothing new is started.
    Retiring,
    /// Over, but for its last words and its slot.
    Parting,
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(super) struct SessionFlags: u32 {
        const SCHEDULED = 1;
        const SLOT_OPEN = 1 << 1;
        /// The device must close the slot before it is used again.
        const CLOSE_DUE = 1 << 2;
        /// The device must be given the address.
        const OPEN_DUE = 1 << 3;
        const ROUTE_DUE = 1 << 4;
        const PROBE_DUE = 1 << 5;
        const CREDIT_DUE = 1 << 6;
        const FAREWELL_DUE = 1 << 7;
        const FAREWELL_SENT = 1 << 8;
        const FAREWELL_HEARD = 1 << 9;
        /// The slot stays until what was sent has arrived.
        const LINGERS = 1 << 10;
        const DIALLED = 1 << 11;
        /// It has already been dialled again by the paths that the handshake revealed.
        const UPGRADED = 1 << 12;
        /// The peer speaks plain v4: no tokens, credits or farewells.
        const FOREIGN = 1 << 13;
        /// The peer's handshake has come, so requests may go.
        const GREETED = 1 << 14;
        /// We have asked for chunks, and not been answered.
        const ASKED = 1 << 15;
        /// The peer has no chunks to give us.
        const PEER_SCARCE = 1 << 16;
        /// We have no chunks to give the peer.
        const SCARCE = 1 << 17;
        /// The peer is out of credit, and on the list of those waiting for some.
        const STARVED = 1 << 18;
        const STALL_SEEN = 1 << 19;
        const STALL_REPORTED = 1 << 20;
        /// A posted receive names this peer. It is worked out at each tick.
        const AWAITED = 1 << 21;
        /// A note found no room, so the session must fail at its next turn.
        const OVERFLOWED = 1 << 22;
        /// The peer has begun another and forgotten this one, which is probed until it ends.
        const SUPERSEDED = 1 << 23;

        const CHORES = Self::CLOSE_DUE.bits() | Self::OPEN_DUE.bits() | Self::ROUTE_DUE.bits()
            | Self::PROBE_DUE.bits();
    }
}

/// The state that starts afresh with each handshake.
#[derive(Debug, Default)]
pub(super) struct Epoch {
    /// Shorter messages may go straight to the device. It is 0 when none may.
    pub(super) direct_len: usize,
    pub(super) credits: u32,
    pub(super) chunk_credits: u32,
    pub(super) outbound: Stamp,
    /// What the peer's packets carry, and the same if they may go straight into a receive.
    pub(super) inbound: Stamp,
    pub(super) direct_inbound: Stamp,
    /// Each is indexed by whether it counts atomics alone.
    pub(super) next_id: [u32; 2],
    pub(super) expected_id: [u32; 2],
    pub(super) messages: Grant,
    pub(super) chunks: Grant,
    /// Arrivals that hold a message credit.
    pub(super) stored: u32,
    /// Arrivals that wait for their turn.
    pub(super) early: [u32; 2],
    /// Our accesses that the peer has not answered.
    pub(super) accesses: u32,
    /// The peer had no room for one, so no more go until one of those has ended.
    pub(super) is_put_off: bool,

    pub(super) token: u32,
    pub(super) peer_token: u32,
    /// The token on offer to a peer that says it has started again. Only its echo is believed.
    pub(super) candidate: u32,
    /// Whether the peer dialled this session while another with it was already open here.
    pub(super) came_second: bool,
    pub(super) incarnation: Option<Incarnation>,
    pub(super) terms: Terms,
    pub(super) features: Features,
    pub(super) device_version: u32,
    pub(super) landing: Option<LandingQueue>,
    /// Ticks since a greeting or ping that has not been answered.
    pub(super) unanswered: u32,
    /// `next_id[MESSAGES]` when the peer last showed that it has this session.
    pub(super) confirmed_id: u32,
    /// Whether the device has carried an immediate to it since then.
    pub(super) has_sent_immediate: bool,
    /// The sum of the ids when the search for an idle session last passed.
    pub(super) activity: u32,
}

impl Epoch {
    /// Whether the next access must wait for an earlier one to end.
    #[inline]
    pub(super) fn has_full_window(&self) -> bool {
        self.accesses >= if self.is_put_off { 1 } else { self.terms.accesses }
    }
}

#[derive(Debug)]
pub(crate) struct Session {
    pub(super) epoch: Epoch,
    pub(super) endpoint: u32,
    pub(super) peer: Peer,
    /// The next session with the same contact.
    pub(super) sibling: Option<u32>,
    pub(super) phase: Phase,
    pub(super) flags: SessionFlags,
    pub(super) link: Link,
    pub(super) starved_link: Link,
    pub(super) lanes: [List; 5],
    /// Operations posted here that are in a lane other than the fenced one.
    pub(super) outgoing: u32,
    pub(super) next_name: u32,
    pub(super) notes: Queue,
    pub(super) hellos_queued: u8,
    pub(super) open_arrivals: List<BySession>,
    pub(super) route: Route,
    /// What the device was given, or where the peer was seen to come from.
    pub(super) address: Address,
    /// A foreign peer's incarnation before its last restart.
    pub(super) former: Option<Incarnation>,
    pub(super) rest_until: Instant,
    /// How long it has rested in all, since it was last open.
    pub(super) rested: Duration,
}

impl Default for Session {
    fn default() -> Self {
        Self {
            epoch: Epoch::default(),
            endpoint: 0,
            peer: Peer(Handle::NONE),
            sibling: None,
            phase: Phase::Greeting,
            flags: SessionFlags::empty(),
            link: Link::default(),
            starved_link: Link::default(),
            lanes: Default::default(),
            outgoing: 0,
            next_name: 0,
            notes: Queue::new(),
            hellos_queued: 0,
            open_arrivals: List::new(),
            // Until the device says otherwise, it may be one without connections.
            route: Route::new("", Capabilities::FOREIGN_PEERS, Route::MIN_PACKET),
            address: Address::new(Path::Node(0)),
            former: None,
            rest_until: Instant::ZERO,
            rested: Duration::ZERO,
        }
    }
}

impl Linked for Session {
    fn link(&mut self) -> &mut Link {
        &mut self.link
    }
}

/// Tags the list of sessions whose peers wait for credit.
pub(super) struct Starved;

impl Linked<Starved> for Session {
    fn link(&mut self) -> &mut Link {
        &mut self.starved_link
    }
}

impl Session {
    #[inline]
    pub(super) fn has(&self, flags: SessionFlags) -> bool {
        self.flags.intersects(flags)
    }

    #[inline]
    pub(super) fn is_foreign(&self) -> bool {
        RDMA && self.has(SessionFlags::FOREIGN)
    }

    #[inline(always)]
    pub(super) fn offers(&self, capability: Capabilities) -> bool {
        let is_built = RDMA || capability == Capabilities::DURABLE;
        is_built && self.route.capabilities.contains(capability)
    }

    /// Where messages go, if the peer has zero-copy receive.
    #[inline]
    pub(super) fn landing(&self) -> Option<LandingQueue> {
        self.epoch.landing.filter(|_| RDMA)
    }

    #[inline]
    pub(super) fn lane(&self, lane: Lane) -> &List {
        &self.lanes[lane as usize]
    }

    pub(super) fn has_operations(&self) -> bool {
        !self.lanes.iter().all(List::is_empty)
    }

    /// Whether packets that carry its stamp are taken.
    pub(super) fn is_established(&self) -> bool {
        (Phase::Agreed..Phase::Parting).contains(&self.phase)
    }

    /// Whether new requests may go to the peer.
    #[inline]
    pub(super) fn is_ready(&self) -> bool {
        self.phase == Phase::Open
            && self.flags & (SessionFlags::GREETED | SessionFlags::ROUTE_DUE)
                == SessionFlags::GREETED
    }

    #[inline]
    pub(super) fn max_packet(&self) -> usize {
        self.route.max_packet.min(self.epoch.terms.max_packet as usize)
    }

    /// Opens or shuts the shortcuts of `eager`, after anything that bears on them has changed.
    #[inline]
    pub(super) fn update_shortcuts(&mut self) {
        let clear = self.is_ready()
            && self.epoch.landing.is_none()
            && self.lane(Lane::Messages).is_empty()
            && self.lane(Lane::Fenced).is_empty();
        let longest = self
            .max_packet()
            .saturating_sub(Envelope::MAX_LEN)
            .min(self.epoch.terms.eager_bytes as usize);
        self.epoch.direct_len = if clear { longest + 1 } else { 0 };
        let in_order = self.phase == Phase::Open && self.epoch.early[MESSAGES] == 0;
        self.epoch.direct_inbound = if in_order { self.epoch.inbound } else { Stamp::NONE };
    }
}
