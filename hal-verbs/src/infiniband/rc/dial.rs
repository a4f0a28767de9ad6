//! The life of our own connections: dialled, answered or given up, and given back when idle.

use core::mem;
use core::time::Duration;

use cambric_hal::{Error, Instant, PeerSlot, Transfer};

use super::call::{Call, Step};
use super::outbound::State;
use super::{Connections, Peer, Setup, open_peer};

/// How often a call is made again.
const REPEAT: Duration = Duration::from_millis(50);
/// How long it may go unanswered. On RoCE the peer may need a second to find its neighbour.
const PATIENCE: Duration = Duration::from_secs(5);
/// How long transfers to a peer are refused after a pair could not be made.
const BACK_OFF: Duration = Duration::from_secs(10);

pub(super) struct Dials {
    /// The time of the last poll.
    now: Instant,
    /// The slots that may be dialling.
    waiting: Vec<PeerSlot>,
    next_repeat: Instant,
    next_sweep: Instant,
    /// A dial has ended, so a transfer that was told to wait for it should be offered again.
    has_changed: bool,
}

impl Dials {
    pub(super) fn new() -> Self {
        Self {
            now: Instant::ZERO,
            waiting: Vec::new(),
            next_repeat: Instant::NEVER,
            next_sweep: Instant::NEVER,
            has_changed: false,
        }
    }

    #[inline]
    pub(super) fn due(&self) -> Instant {
        self.next_repeat.min(self.next_sweep)
    }

    pub(super) fn take_change(&mut self) -> bool {
        mem::take(&mut self.has_changed)
    }
}

impl Connections {
    /// Starts a connection unless one is under way, and says why a transfer cannot go yet.
    #[cold]
    pub(super) fn await_connection(&mut self, peer: PeerSlot) -> Error {
        match self.peers[peer.0 as usize].outbound.state {
            State::Idle => self.dial(peer),
            State::Unavailable(until) if until <= self.dials.now => self.dial(peer),
            _ => {}
        }
        match self.peers[peer.0 as usize].outbound.state {
            State::Dialling { .. } => Error::Busy("connected RDMA queue pairs"),
            _ => Error::Unsupported("a transfer to a peer with which no pair can be made"),
        }
    }

    #[cold]
    pub(super) fn dial(&mut self, peer: PeerSlot) {
        let pair = match self.listener.pairs.make(Some(self.config.transfers_per_peer)) {
            Ok(pair) => pair,
            Err(cause) => return self.back_off(peer, cause),
        };
        let (record, dials) = (&mut self.peers[peer.0 as usize], &mut self.dials);
        record.serial += 1;
        // The last poll may be long ago, so the wait is counted from the first repeat.
        record.outbound.state = State::Dialling { pair, gives_up: Instant::NEVER };
        dials.waiting.push(peer);
        dials.next_repeat = dials.next_repeat.min(dials.now + REPEAT);
        self.call(peer);
    }

    /// Asks for the connection that is being dialled, if the peer's ticket has come.
    pub(super) fn call(&self, peer: PeerSlot) {
        let record = &self.peers[peer.0 as usize];
        if let (State::Dialling { pair, .. }, Some(path), Some(ticket)) =
            (&record.outbound.state, record.path, record.our_ticket)
        {
            let (reply_ticket, step) = (record.ticket, Step::Connect(pair.terminal));
            self.listener.send(path, Call { ticket, reply_ticket, serial: record.serial, step });
        }
    }

    pub(super) fn take_answer(&mut self, peer: PeerSlot, serial: u32, step: Step) {
        let record = open_peer(&mut self.peers, peer).filter(|record| record.serial == serial);
        let Some(Peer { path: Some(path), outbound, .. }) = record else { return };
        let pair = match mem::take(&mut outbound.state) {
            State::Dialling { pair, .. } => pair,
            answered => return outbound.state = answered,
        };
        let what = "the peer could not make an RDMA connection: check its `ulimit -l`";
        let connected = match step {
            Step::Connect(_) => Err(Error::Device { what, code: 0 }),
            Step::Refuse(code) => Err(Error::Device { what, code }),
            Step::Accept(other) => self.listener.pairs.connect(&pair, path, other),
        };
        if let Err(cause) = connected {
            return self.give_up(peer, cause);
        }
        outbound.state = State::Connected(pair);
        outbound.was_used = true;
        self.list(peer);
        self.dials.has_changed = true;
    }

    /// Destroys the pair, and leaves its transfers to packets.
    pub(super) fn give_up(&mut self, peer: PeerSlot, cause: Error) {
        self.back_off(peer, cause);
        self.hang_up(peer);
        self.dials.has_changed = true;
    }

    /// Tells the peer that our last pair is gone, so that it frees its end.
    pub(super) fn hang_up(&mut self, peer: PeerSlot) {
        self.setups.push_back((peer, Setup::Disconnect(self.peers[peer.0 as usize].serial)));
    }

    fn back_off(&mut self, peer: PeerSlot, cause: Error) {
        log::warn!("reads and writes of a peer go in packets for {BACK_OFF:?}: {cause}");
        let outbound = &mut self.peers[peer.0 as usize].outbound;
        outbound.abort(Transfer::DECLINED, &mut self.ended);
        outbound.state = State::Unavailable(self.dials.now + BACK_OFF);
    }

    #[inline]
    pub(super) fn run_timers(&mut self, now: Instant) {
        self.dials.now = now;
        if now >= self.dials.next_sweep {
            self.sweep();
        }
        if now >= self.dials.next_repeat {
            self.repeat_calls();
        }
    }

    #[cold]
    fn repeat_calls(&mut self) {
        let (now, mut waiting) = (self.dials.now, mem::take(&mut self.dials.waiting));
        waiting.sort_unstable();
        waiting.dedup();
        waiting.retain(|&peer| {
            let State::Dialling { gives_up, .. } = &mut self.peers[peer.0 as usize].outbound.state
            else {
                return false;
            };
            *gives_up = (now + PATIENCE).min(*gives_up);
            match now < *gives_up {
                true => self.call(peer),
                false => self.give_up(peer, Error::TimedOut),
            }
            true
        });
        self.dials.next_repeat = if waiting.is_empty() { Instant::NEVER } else { now + REPEAT };
        self.dials.next_sweep = self.dials.next_sweep.min(now + self.config.idle_timeout);
        self.dials.waiting = waiting;
    }

    /// Gives back the connections that have carried nothing since the last sweep.
    #[cold]
    fn sweep(&mut self) {
        self.dials.next_sweep = Instant::NEVER;
        for (slot, Peer { outbound, serial, .. }) in (0..).map(PeerSlot).zip(&mut self.peers) {
            if !matches!(outbound.state, State::Connected(_)) {
                continue;
            } else if mem::take(&mut outbound.was_used) || outbound.len() != 0 {
                self.dials.next_sweep = self.dials.now + self.config.idle_timeout;
            } else {
                outbound.disconnect();
                self.setups.push_back((slot, Setup::Disconnect(*serial)));
            }
        }
    }
}
