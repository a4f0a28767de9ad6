//! The link's state apart from its device, and how a slot begins and ends.

use cambric_hal::{
    Address, Datagram, DatagramLimits, Error, Incident, Instant, Path, PeerFault, PeerSlot, Policy,
    Sink,
};

use super::ReliableConfig;
use super::buffers::Buffers;
use super::handshake::Admission;
use super::inbox::Stored;
use super::line::{Duty, Line};
use super::nanos::Nanos;
use super::outbox::SendPool;
use super::peer::{Peer, State};
use super::round_trip::HostDelay;
use super::timers::Timers;
use super::wire::flag;
use crate::features::{FAST_PATHS, SHORT_QUEUES};
use crate::hint::likely;
use crate::storage::{HashIndex, Supply, Table, fresh, hash_of};

pub(super) struct Connections {
    pub(super) peers: Table<Peer>,
    by_path: HashIndex,
    path_seed: u64,
    /// Peers that may have something to send.
    pub(super) ready: Line,
    /// Peers with stored bytes or a failure to report.
    pub(super) news: Line,
    pub(super) timers: Timers,
    pub(super) send_pool: SendPool,
    pub(super) reassembly: Buffers<Stored>,
    pub(super) assembly: Buffers<()>,
    pub(super) admission: Admission,
    pub(super) silence_timeout: Nanos,
    pub(super) dial_timeout: Nanos,
    pub(super) window: u32,
    /// The time of the last poll.
    pub(super) now: Instant,
    pub(super) host_delay: HostDelay,
    /// [`SCHEDULED`](flag::SCHEDULED), if that holds of this end.
    pub(super) own_flags: u8,
    pub(super) counts: Counts,
    /// What is to come of the chunk that was last read from.
    pub(super) expected: usize,
    /// Before this time no timer rings, and there are no [chores](Self::has_chores). Whatever may
    /// change that must [`stir`](Self::stir).
    pub(super) calm_until: Instant,
}

/// Incidents that are yet to be reported.
#[derive(Clone, Copy, Default)]
pub(super) struct Counts {
    pub(super) retransmits: usize,
    pub(super) dropped: usize,
    pub(super) strangers: usize,
    /// Datagrams that found no room while the engine was away.
    pub(super) not_ready: usize,
}

impl Connections {
    pub(super) const fn footprint(config: &ReliableConfig) -> usize {
        let (peers, size) = (config.max_peers, config.max_packet as usize);
        (Table::<Peer>::footprint(peers as usize))
            .saturating_add(HashIndex::footprint(peers))
            .saturating_add(Timers::footprint(peers))
            .saturating_add(SendPool::footprint(config))
            .saturating_add(Buffers::<Stored>::footprint(config.receive_buffers, size))
            .saturating_add(Buffers::<()>::footprint(peers, size))
            .saturating_add(Admission::footprint(config))
    }

    pub(super) fn reserve(
        supply: &mut Supply,
        config: &ReliableConfig,
        limits: DatagramLimits,
    ) -> Self {
        let (peers, size) = (config.max_peers, config.max_packet as usize);
        let mut admission = Admission::reserve(supply, config, limits);
        Self {
            by_path: HashIndex::reserve(supply, peers),
            path_seed: admission.random(),
            ready: Line::new(Duty::Transmit),
            news: Line::new(Duty::Report),
            timers: Timers::reserve(supply, peers),
            send_pool: SendPool::reserve(supply, config, limits.holds),
            reassembly: Buffers::reserve(supply, config.receive_buffers, size),
            assembly: Buffers::reserve(supply, peers, size),
            admission,
            silence_timeout: Policy::DEFAULT.silence_timeout.into(),
            dial_timeout: config.dial_timeout.into(),
            window: config.window,
            now: Instant::ZERO,
            host_delay: HostDelay::default(),
            own_flags: u8::from(!(SHORT_QUEUES && limits.is_prompt)) * flag::SCHEDULED,
            counts: Counts::default(),
            expected: 0,
            calm_until: Instant::ZERO,
            // This is last, since the other tables must never be refused an entry.
            peers: Table::reserve(supply.growing(), peers as usize),
        }
    }

    /// The peer in `slot`, if it is dialling or open.
    #[inline]
    pub(super) fn live(&mut self, slot: u32) -> Option<&mut Peer> {
        self.peers.get_mut(slot as usize).filter(|peer| peer.is_live())
    }

    #[inline]
    pub(super) fn note_poll(&mut self, now: Instant) {
        self.now = self.host_delay.note_poll(self.now, now);
    }

    /// Has the next poll look for chores.
    #[inline]
    pub(super) fn stir(&mut self) {
        if FAST_PATHS {
            self.calm_until = Instant::ZERO;
        }
    }

    #[inline]
    pub(super) fn is_calm(&self) -> bool {
        FAST_PATHS && likely(self.now < self.calm_until)
    }

    /// Has the next flush or poll send what the peer is due.
    #[inline(never)]
    pub(super) fn schedule(&mut self, slot: u32) {
        self.stir();
        self.ready.join(&mut self.peers, slot);
    }

    fn hash(&self, path: &Path) -> u64 {
        if FAST_PATHS { hash_of(self.path_seed, Address::new(*path).as_bytes()) } else { 0 }
    }

    /// The first live peer at `path` that is `wanted`.
    pub(super) fn find(&self, path: &Path, wanted: impl Fn(&Peer) -> bool) -> Option<u32> {
        self.by_path.candidates(self.hash(path)).find(|&slot| {
            let peer = &self.peers[slot as usize];
            peer.is_live() && peer.is_at(path) && wanted(peer)
        })
    }

    pub(super) fn set_path(&mut self, slot: u32, path: Option<Path>) {
        if core::mem::replace(&mut self.peers[slot as usize].path, path).is_some() {
            self.by_path.remove(slot);
        }
        if let Some(path) = path {
            self.by_path.insert(self.hash(&path), slot);
        }
    }

    /// Stops talking to a peer. The next poll reports it.
    pub(super) fn fail(&mut self, slot: u32, cause: PeerFault) {
        self.end(slot, Some(cause));
    }

    /// As [`fail`](Self::fail). Without a fault, it is for want of memory.
    #[cold]
    pub(super) fn end(&mut self, slot: u32, fault: Option<PeerFault>) {
        if let Some(peer) = self.peers.get_mut(slot as usize).filter(|peer| peer.is_live()) {
            peer.state = State::Down(fault);
            peer.outbox.seal(&mut self.send_pool);
            self.stir();
            self.news.join(&mut self.peers, slot);
        }
    }

    /// Frees all that a slot holds. Its loans fail with `cause`.
    pub(super) fn forget(&mut self, slot: u32, cause: Error) {
        self.stir();
        self.ready.leave(&mut self.peers, slot);
        self.news.leave(&mut self.peers, slot);
        self.set_path(slot, None);
        let peer = &mut self.peers[slot as usize];
        peer.outbox.clear(&mut self.send_pool, cause);
        peer.inbox.clear(&mut self.reassembly);
        peer.reader.clear(&mut self.assembly);
        *peer = fresh();
    }

    #[inline]
    pub(super) fn has_news(&self) -> bool {
        !self.news.is_empty() | self.send_pool.has_returns() | self.admission.has_callers()
    }

    /// Whether a poll has anything but timers left to do once it has taken its datagrams.
    #[inline]
    pub(super) fn has_chores(&self) -> bool {
        let Counts { retransmits, dropped, strangers, not_ready } = self.counts;
        self.has_news()
            | !self.ready.is_empty()
            | self.admission.has_replies()
            | (retransmits | dropped | strangers | not_ready != 0)
    }

    /// Tells the sink what happened, apart from packets that went straight to it.
    pub(super) fn report(&mut self, device: &mut impl Datagram, sink: &mut impl Sink) {
        while let Some(slot) = self.news.pop(&mut self.peers) {
            // In a broken stream, what follows can no longer be told apart.
            let state = self.peers[slot as usize].state;
            if !matches!(state, State::Down(None | Some(PeerFault::Misbehaved))) {
                self.deliver_stored(slot, sink);
            }
            let cause = match self.peers[slot as usize].state {
                State::Down(Some(fault)) => fault.into(),
                State::Down(None) => Error::NoMemory { needed: self.assembly.size() },
                _ => continue,
            };
            self.forget(slot, cause);
            self.send_pool.report_returns(device, sink);
            sink.down(PeerSlot(slot), cause);
        }
        self.send_pool.report_returns(device, sink);
        if self.admission.has_callers() {
            self.admit_callers(sink);
        }
        let Counts { retransmits, dropped, strangers, not_ready } =
            core::mem::take(&mut self.counts);
        let incidents = [
            (retransmits, Incident::Retransmit),
            (dropped, Incident::Dropped),
            (strangers, Incident::Stranger),
            (not_ready, Incident::NotReady),
        ];
        for &(count, incident) in &incidents {
            (0..count).for_each(|_| sink.count(incident));
        }
    }
}
