//! What the link knows of one peer.

use cambric_hal::{Instant, Path, PeerFault};

use super::acks::Acks;
use super::congestion::{Congestion, Flight};
use super::inbox::Inbox;
use super::line::Seats;
use super::nanos::Nanos;
use super::outbox::Outbox;
use super::path_size::PathSize;
use super::reader::Reader;
use super::round_trip::RoundTrip;
use super::sent_map::SentMap;
use super::sequence::Seq;
use crate::link::Cork;

#[derive(Clone, Copy, Debug, Default)]
pub(super) enum State {
    #[default]
    Closed,
    Dialling,
    Open,
    /// Failed, by a fault or for want of memory, and yet to be reported.
    Down(Option<PeerFault>),
}

/// What the handshake settled.
#[derive(Default)]
pub(super) struct Negotiated {
    /// The id in datagrams that come here.
    pub(super) local_id: u64,
    /// The id in datagrams that go there.
    pub(super) remote_id: u64,
    /// Tells this start of the peer from its next.
    pub(super) start: u32,
    /// How many bytes of its stream came with its hello.
    pub(super) early_len: u8,
    /// When no report about an earlier connection can still be on its way.
    pub(super) matures_at: Instant,
    /// Whether the peer dialled. If so, we follow it when a NAT gives it another address.
    pub(super) accepted: bool,
    pub(super) checksums: bool,
    pub(super) window: u32,
    pub(super) frames: u32,
    pub(super) max_packet: u32,
}

/// Counts the datagrams that go to the peer.
#[derive(Default)]
pub(super) struct Numbers {
    pub(super) sent: Seq,
    pub(super) echoed: Seq,
    /// The number and stamp of the last one that asked for an acknowledgement, or got one.
    pub(super) asked: (Seq, Seq),
    /// Whether the next one is to ask, and to leave even if it is empty.
    pub(super) must_ask: bool,
    /// How many of them the peer has said were marked by a router.
    pub(super) marks: u16,
}

/// The wait for an answer.
#[derive(Default)]
pub(super) struct ProbeTimer {
    /// When the peer last answered, or was asked.
    pub(super) since: Instant,
    /// When to look at that again. It is not moved for each answer.
    pub(super) due: Option<Instant>,
    pub(super) tries: u32,
    pub(super) silence: Nanos,
    /// Whether a sign of life is awaited, even with nothing to acknowledge.
    pub(super) probing: bool,
    /// Whether bytes arrived since the engine last asked about the peer.
    pub(super) heard: bool,
}

#[derive(Default)]
pub(super) struct Peer {
    pub(super) state: State,
    pub(super) path: Option<Path>,
    pub(super) negotiated: Negotiated,
    pub(super) seats: Seats,
    pub(super) outbox: Outbox,
    pub(super) cork: Cork,
    pub(super) numbers: Numbers,
    pub(super) acks: Acks,
    pub(super) probe_timer: ProbeTimer,
    pub(super) congestion: Congestion,
    pub(super) size: PathSize,
    pub(super) round_trip: RoundTrip,
    pub(super) reader: Reader,
    pub(super) inbox: Inbox,
    pub(super) sent: SentMap,
}

impl Peer {
    #[inline]
    pub(super) fn is_open(&self) -> bool {
        matches!(self.state, State::Open)
    }

    #[inline]
    pub(super) fn is_live(&self) -> bool {
        matches!(self.state, State::Open | State::Dialling)
    }

    #[inline]
    pub(super) fn awaits_answer(&self) -> bool {
        self.outbox.acked != self.outbox.sent
            || self.sent.in_flight() != 0
            || self.probe_timer.probing
    }

    #[inline(never)]
    pub(super) fn is_at(&self, path: &Path) -> bool {
        self.path.as_ref() == Some(path)
    }

    /// How many new bytes the peer has room for.
    #[inline]
    pub(super) fn window_room(&self) -> u32 {
        self.negotiated.window - (self.outbox.sent - self.outbox.acked)
    }

    #[inline]
    pub(super) fn flight(&self, now: Instant) -> Flight {
        Flight { stamp: self.sent.stamp, datagram: self.size.payload, now }
    }

    /// Whether it has lost, new or bulk bytes to send.
    #[inline]
    pub(super) fn has_backlog(&self) -> bool {
        self.outbox.unsent() != 0 || self.outbox.has_bulk() || self.sent.next_lost().is_some()
    }
}
