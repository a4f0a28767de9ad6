//! What the link knows of one peer.

use cambric_hal::{Instant, Path, PeerFault};

use super::congestion::Congestion;
use super::inbox::Inbox;
use super::ledger::Ledger;
use super::line::Seats;
use super::nanos::Nanos;
use super::outbox::Outbox;
use super::path_size::PathSize;
use super::reader::Reader;
use super::round_trip::RoundTrip;
use super::sequence::Seq;
use super::wire::{CHECKSUM_LEN, HEADER_LEN};
use crate::link::Cork;

#[derive(Clone, Copy, Debug, Default)]
pub(super) enum State {
    #[default]
    Closed,
    Dialling,
    Open,
    /// Failed, and yet to be reported.
    Down(PeerFault),
}

/// What the handshake settled.
#[derive(Default)]
pub(super) struct Session {
    /// The id in datagrams that come here.
    pub(super) local_id: u64,
    /// The id in datagrams that go there.
    pub(super) remote_id: u64,
    /// Tells this start of the peer from its next.
    pub(super) start: u32,
    /// How many bytes of its stream came with its hello.
    pub(super) early_len: u8,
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
}

/// What the next acknowledgement says, beside the state of the inbox.
#[derive(Default)]
pub(super) struct Echo {
    pub(super) number: Seq,
    pub(super) stamp: Seq,
    pub(super) flags: u8,
    /// When it must leave, if it is owed.
    pub(super) due: Option<Instant>,
}

/// The wait for an answer.
#[derive(Default)]
pub(super) struct Vigil {
    /// When the last datagram that awaits one left, and when to send another.
    pub(super) timer: Option<(Instant, Instant)>,
    pub(super) tries: u32,
    pub(super) silence: Nanos,
    /// Whether a sign of life is awaited, even with nothing to acknowledge.
    pub(super) probing: bool,
    /// Whether bytes arrived since the engine last asked about the peer.
    pub(super) heard: bool,
    /// When to call lost what is missing from before this stamp.
    pub(super) doubt: Option<(Instant, Seq)>,
}

#[derive(Default)]
pub(super) struct Peer {
    pub(super) state: State,
    pub(super) path: Option<Path>,
    pub(super) session: Session,
    pub(super) seats: Seats,
    pub(super) outbox: Outbox,
    pub(super) cork: Cork,
    pub(super) numbers: Numbers,
    pub(super) echo: Echo,
    pub(super) vigil: Vigil,
    pub(super) congestion: Congestion,
    pub(super) size: PathSize,
    pub(super) round_trip: RoundTrip,
    pub(super) reader: Reader,
    pub(super) inbox: Inbox,
    pub(super) ledger: Ledger,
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
        self.outbox.acked != self.outbox.sent || self.ledger.in_flight() != 0 || self.vigil.probing
    }

    /// The bytes of a datagram that are not the stream's.
    #[inline]
    pub(super) fn overhead(&self) -> u32 {
        (HEADER_LEN + if self.session.checksums { CHECKSUM_LEN } else { 0 }) as u32
    }

    /// The most stream bytes in a datagram.
    #[inline]
    pub(super) fn max_payload(&self) -> u32 {
        self.size.current - self.overhead()
    }

    #[inline]
    pub(super) fn deadline(&self) -> Instant {
        let probe = self.vigil.timer.map_or(Instant::NEVER, |(_, due)| due);
        let doubt = self.vigil.doubt.map_or(Instant::NEVER, |(due, _)| due);
        probe.min(doubt).min(self.echo.due.unwrap_or(Instant::NEVER))
    }
}
