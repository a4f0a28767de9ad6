//! A connection: what one endpoint and one peer process know of each other, from a handshake until
//! either forgets it. Its index is its slot in the device.
//!
//! Its methods take a [`Context`], never the engine, so they cannot touch another connection. Each
//! file below has its part of the state, and uses only the files above it.

mod state;

mod control;

mod credit;
mod lanes;
mod numbering;

mod arrivals;

mod bulk;

mod fetch;
mod rdma;

mod access;
mod receive;
mod send;
mod target;

mod sequence;

mod disconnect;
mod dispatch;
mod transmit;

pub(super) use access::Local;
pub(super) use arrivals::{release_arrival, turn_away};
pub(super) use bulk::through_stack;
use cambric_hal::{Address, Capabilities, Error, PeerSlot};
pub(super) use receive::adopt;
pub(super) use state::{
    Actions, Dial, Liveness, Migration, Path, Predecessor, Remote, Slot, State,
};
pub(super) use transmit::Turn;

use self::arrivals::OpenArrivals;
use self::control::ControlQueue;
use self::credit::{Credit, Grants};
use self::lanes::Fetchable;
use self::lanes::Lanes;
use self::numbering::Numbering;
use super::context::Context;
use super::handshake::Handshake;
use crate::features::{MULTIPATH, RDMA};
use crate::handles::{ConnectionId, ContactId, EndpointId, Peer, indexed_by};
use crate::hint::likely;
use crate::matching::Origin;
use crate::trace::log;

/// Why a packet was not taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reject {
    /// It is malformed, stale or unwanted.
    Drop,
    /// There is no room for it, and its sender knows no credit.
    Later,
    /// The peer broke the protocol.
    Misbehaved,
    NoMemory,
}

pub(super) type Handled = Result<(), Reject>;

#[derive(Debug, Default)]
pub(crate) struct Connection {
    pub(super) id: ConnectionId,
    pub(super) endpoint: EndpointId,
    state: State,
    /// The process at the other end or, until that is known, the name that was dialled.
    pub(super) contact: ContactId,
    /// The handle that its messages are reported with.
    pub(super) sender: Peer,
    /// The next connection with the same contact.
    pub(super) sibling: ConnectionId,
    credit: Credit,
    grants: Grants,
    numbering: Numbering,
    open_arrivals: OpenArrivals,
    lanes: Lanes,
    fetchable: Fetchable,
    control: ControlQueue,
    pub(super) path: Path,
    pub(super) remote: Remote,
    pub(super) handshake: Handshake,
    pub(super) slot: Slot,
    /// How it was dialled, unless the peer came to us.
    pub(super) dial: Option<Dial>,
    pub(super) liveness: Liveness,
}

indexed_by!(Connection, ConnectionId);

impl Connection {
    pub(super) fn new(id: ConnectionId, endpoint: EndpointId) -> Self {
        Self { id, endpoint, ..Self::default() }
    }

    #[inline]
    pub(super) fn state(&self) -> State {
        self.state
    }

    pub(super) fn set_state(&mut self, state: State) {
        log!(
            trace,
            "endpoint {} connection {}: {:?} -> {:?}",
            self.endpoint.0,
            self.id.0,
            self.state,
            state
        );
        self.state = state;
    }

    #[inline]
    pub(super) fn peer_slot(&self) -> PeerSlot {
        PeerSlot(self.id.0)
    }

    #[inline]
    pub(super) fn origin(&self) -> Origin {
        Origin { connection: self.id, token: self.handshake.token() }
    }

    /// Whether the peer speaks plain v4: no tokens, credit or disconnects.
    #[inline]
    pub(super) fn is_foreign(&self) -> bool {
        RDMA && self.remote.is_foreign
    }

    #[inline]
    pub(super) fn offers(&self, capability: Capabilities) -> bool {
        let is_built = RDMA || capability == Capabilities::DURABLE;
        is_built && self.path.route.capabilities.contains(capability)
    }

    /// Whether nothing would tell us that a Cambric peer has forgotten the connection.
    pub(super) fn may_be_forgotten(&self) -> bool {
        self.offers(Capabilities::FOREIGN_PEERS) && !self.is_foreign()
    }

    #[inline]
    pub(super) fn is_open(&self) -> bool {
        matches!(self.state, State::Open)
    }

    /// Whether anything here has asked for it.
    pub(super) fn is_wanted(&self) -> bool {
        self.dial.is_some() || self.has_transfers()
    }

    /// Whether it may be dialled again by further paths. Only a network address is a mere way in:
    /// one that names another path means that path.
    pub(super) fn may_upgrade(&self) -> bool {
        let is_ip = matches!(self.path.address.identity(), cambric_hal::Path::Ip(_));
        MULTIPATH && is_ip && self.dial.is_some_and(|dial| !dial.is_upgraded)
    }

    /// Whether it may end so that a better route can take over.
    pub(super) fn is_moving(&self) -> bool {
        MULTIPATH && matches!(self.liveness.migration, Migration::Ready | Migration::Scout)
    }

    /// The paths of `address` that are of no kind that was dialled.
    pub(super) fn missing_paths(
        &self,
        address: &Address,
    ) -> impl Iterator<Item = cambric_hal::Path> {
        address
            .paths()
            .filter(|path| !self.path.address.paths().any(|dialled| dialled.same_kind(path)))
    }

    /// Records who has proved to be at the other end. A device without connections needs to know.
    pub(super) fn set_incarnation(&mut self, advertised: &Address) {
        self.remote.incarnation = advertised.incarnation();
        let address = &mut self.path.address;
        if address.incarnation() != advertised.incarnation() {
            let process = advertised.by(address.identity());
            let further = address.paths().skip(1).filter(|_| MULTIPATH);
            *address = further.fold(process, |all, path| all.with_path(path).unwrap_or(all));
        }
    }

    /// Whether new requests may go to the peer.
    #[inline]
    pub(super) fn is_ready(&self) -> bool {
        likely(self.is_open()) && self.path.max_packet > 0
    }

    /// Gives the connection a turn with the device after this poll.
    #[inline]
    pub(super) fn schedule(&mut self, cx: &mut Context<'_>) {
        if !self.slot.is_scheduled {
            self.slot.is_scheduled = true;
            cx.endpoint.scheduled.push_back(&mut *cx.pools.schedule_links, self.id.0);
            cx.pools.agenda.has_scheduled = true;
            cx.pools.agenda.hurry();
        }
    }

    #[inline]
    pub(super) fn unschedule(&mut self, cx: &mut Context<'_>) {
        if core::mem::take(&mut self.slot.is_scheduled) {
            cx.endpoint.scheduled.unlink(&mut *cx.pools.schedule_links, self.id.0);
        }
    }

    /// Asks for these at its next turn.
    pub(super) fn request(&mut self, cx: &mut Context<'_>, actions: Actions) {
        self.slot.actions.insert(actions);
        self.schedule(cx);
    }

    /// Has the connection fail at its next turn. Doing so now would pull it from under the caller.
    #[cold]
    pub(super) fn doom(&mut self, cx: &mut Context<'_>, cause: Error) {
        self.slot.doom.get_or_insert(cause);
        self.request(cx, Actions::FAIL);
    }
}
