//! What the engine keeps for an endpoint.

use cambric_hal::{Address, Error, Instant, LandingQueue, Path};

use super::options::{EndpointKind, EndpointOptions};
use crate::address::{AddressBook, Seat};
use crate::event::PrivateData;
use crate::features::RDMA;
use crate::handles::{ContactId, Endpoint, EndpointId, EventQueue, Peer, indexed_by};
use crate::matching::Matcher;
use crate::memory::Registrations;
use crate::operation::Reporting;
use crate::stats::Stats;
use crate::storage::{Handle, List};
use crate::wire::Connect;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Life {
    #[default]
    Disabled,
    Enabled,
    /// As `Enabled`, for an endpoint that carries no data.
    Listening,
    /// Finishing its sends.
    Draining,
}

/// A connected endpoint's one peer.
#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "there is no heap to box it in")]
pub(super) enum Pairing {
    None,
    /// `step` goes to `peer`, once there is a connection, and the answer is awaited.
    Pending {
        step: Connect,
        peer: Peer,
        nonce: u64,
        data: PrivateData,
        is_sent: bool,
        ticks_waited: u32,
    },
    Paired(Peer),
    Ended(Error),
}

/// How far an endpoint is from closing, and whether it can do so with nothing lost.
#[derive(Debug)]
pub(super) struct Drain {
    pub(super) deadline: Instant,
    /// Whether a peer has come to it since it began to close.
    pub(super) has_turned_away: bool,
    /// Why something that was sent may not have arrived, until a post has failed to say so.
    loss: Option<(ContactId, Error)>,
}

impl Drain {
    /// Notes a loss. Of several, none can be forgotten.
    pub(super) fn note_loss(&mut self, process: ContactId, cause: Error) {
        self.loss = match self.loss {
            Some((earlier, first)) if earlier != process => Some((ContactId::NONE, first)),
            _ => Some((process, cause)),
        };
    }

    /// The user has been told of what was lost on the way to a process.
    pub(super) fn forget_loss(&mut self, process: ContactId) {
        self.loss.take_if(|(to, _)| *to == process);
    }
}

pub(crate) struct EndpointState {
    pub(crate) handle: Endpoint,
    pub(crate) kind: EndpointKind,
    /// Some failed operation may be untaken that no connection knows of, and that fences heed.
    pub(super) has_stray_failures: bool,
    pub(crate) life: Life,
    pub(crate) vector: Option<u16>,
    pub(crate) seat: Seat,
    pub(super) landing: Option<LandingQueue>,
    pub(crate) reporting: Reporting,
    pub(crate) stats: Stats,
    pub(crate) matcher: Matcher,
    /// Connections with something to send or to ask of the device.
    pub(super) scheduled: List,
    /// Transfers that are over but for a word with the device.
    pub(super) releasing: List,
    pub(super) connections: u32,
    pub(crate) events: Option<EventQueue>,
    pub(crate) options: EndpointOptions,
    pub(super) address: Address,
    pub(super) pairing: Pairing,
    /// A listener's requests that its user has not taken.
    pub(crate) requests: u32,
    pub(super) drain: Drain,
    pub(crate) registrations: Registrations,
}

indexed_by!(EndpointState, EndpointId);

impl Default for EndpointState {
    fn default() -> Self {
        Self {
            has_stray_failures: false,
            handle: Endpoint(Handle::NONE),
            kind: EndpointKind::Reliable,
            life: Life::Disabled,
            vector: None,
            seat: Seat::default(),
            landing: None,
            reporting: Reporting::default(),
            stats: Stats::default(),
            matcher: Matcher::default(),
            scheduled: List::new(),
            releasing: List::new(),
            connections: 0,
            events: None,
            options: EndpointOptions::DEFAULT,
            address: Address::new(Path::Node(0)),
            pairing: Pairing::None,
            requests: 0,
            drain: Drain { deadline: Instant::NEVER, has_turned_away: false, loss: None },
            registrations: Registrations::default(),
        }
    }
}

impl EndpointState {
    #[inline]
    pub(super) fn id(&self) -> EndpointId {
        self.handle.id()
    }

    /// Its device's queue, if it has zero-copy receive.
    #[inline]
    pub(crate) fn landing(&self) -> Option<LandingQueue> {
        self.landing.filter(|_| RDMA)
    }

    /// Whether it takes new peers and messages.
    #[inline]
    pub(super) fn is_open(&self) -> bool {
        matches!(self.life, Life::Enabled | Life::Listening)
    }

    #[inline]
    pub(crate) fn has_work(&self) -> bool {
        !(self.scheduled.is_empty() && self.releasing.is_empty())
    }

    /// The other end of a connected endpoint, or why there is none.
    pub(crate) fn paired_peer(&self) -> Result<Peer, Error> {
        match self.pairing {
            Pairing::Paired(peer) => Ok(peer),
            Pairing::Ended(cause) => Err(cause),
            _ => Err(Error::Invalid("the endpoint is not connected")),
        }
    }

    /// Whether a process is its other end, or has been accepted as that.
    #[inline(never)]
    pub(super) fn is_paired_with(&self, book: &AddressBook, process: ContactId) -> bool {
        match self.pairing {
            Pairing::Paired(peer) | Pairing::Pending { step: Connect::Accept, peer, .. } => {
                book.stands_for(peer, process)
            }
            _ => false,
        }
    }

    /// Whether it has no connections left. If so, it is an error that something was lost.
    pub(crate) fn is_drained(&self) -> Result<bool, Error> {
        match self.drain.loss {
            Some((_, cause)) if self.connections == 0 && self.life == Life::Draining => Err(cause),
            _ => Ok(self.connections == 0),
        }
    }

    #[inline]
    pub(super) fn count_received(&mut self, bytes: usize) {
        self.stats.packets_received += 1;
        self.stats.bytes_received += bytes as u64;
    }
}
