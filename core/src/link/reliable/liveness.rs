//! Timeouts: probing a peer that does not answer, and giving it up.
//!
//! A timeout resends no data. It sends an empty datagram, whose answer shows exactly what is
//! missing, so a peer that is merely slow is never sent anything twice.

use cambric_hal::{Instant, PeerFault};

use super::connections::Connections;
use super::nanos::Nanos;
use super::peer::Peer;
use crate::features::LOANS;

/// Backing off stops here, so that a healed path is noticed soon.
const LONGEST_BACKOFF: Nanos = Nanos::micros(200_000);
const SHORTEST_PATIENCE: Nanos = Nanos::micros(100);
/// A peer is asked at least this often before it is called silent.
const FEWEST_TRIES: u64 = 8;

impl Connections {
    /// Starts a peer's probe timer if it should run and does not.
    #[inline]
    pub(super) fn watch(&mut self, slot: u32) {
        let peer = &self.peers[slot as usize];
        if peer.probe_timer.due.is_none() && peer.awaits_answer() {
            self.start_probe_timer(slot);
        }
    }

    #[inline(never)]
    fn start_probe_timer(&mut self, slot: u32) {
        let due = patience(&self.peers[slot as usize], self.timeout_of(slot)).after(self.now);
        let probe_timer = &mut self.peers[slot as usize].probe_timer;
        probe_timer.since = self.now;
        probe_timer.due = Some(due);
        self.timers.ring_by(slot, due);
    }

    #[inline]
    pub(super) fn run_timers(&mut self) {
        while let Some(slot) = self.timers.pop(self.now) {
            self.ring(slot);
        }
    }

    #[inline]
    fn timeout_of(&self, slot: u32) -> Nanos {
        match self.peers[slot as usize].is_open() {
            true => self.silence_timeout,
            false => self.silence_timeout.min(self.dial_timeout),
        }
    }

    #[inline(never)]
    fn ring(&mut self, slot: u32) {
        let peer = &mut self.peers[slot as usize];
        if !peer.is_live() {
            return;
        }
        peer.acks.run_reorder_timer(peer.inbox.received, self.now);
        peer.outbox.trim(&mut self.send_pool);
        if LOANS && peer.outbox.recalling {
            peer.outbox.copy_recalled(&mut self.send_pool);
        }
        if peer.probe_timer.due.take_if(|due| *due <= self.now).is_some() && peer.awaits_answer() {
            self.run_probe_timer(slot);
        }
        // An acknowledgement that is due keeps the peer ready until it has left.
        let peer = &self.peers[slot as usize];
        self.timers.ring_by(slot, peer.probe_timer.due.unwrap_or(Instant::NEVER));
        self.timers.ring_by(slot, peer.acks.deadline(self.now));
        self.schedule(slot);
    }

    fn run_probe_timer(&mut self, slot: u32) {
        let timeout = self.timeout_of(slot);
        let peer = &mut self.peers[slot as usize];
        let (waited, patience) =
            (Nanos::between(peer.probe_timer.since, self.now), patience(peer, timeout));
        if waited < patience {
            peer.probe_timer.due = Some(patience.after(peer.probe_timer.since));
            return;
        }
        // A send bears the time of the poll before it. If that is long ago, it may be fresh.
        let is_certain = peer.probe_timer.tries > 0 || waited.0 <= 2 * patience.0;
        peer.probe_timer.tries = peer.probe_timer.tries.saturating_add(1);
        peer.numbers.must_ask |= is_certain;
        if is_certain && timeout != Nanos::FOREVER {
            // Time in which we did not poll says little about the peer.
            peer.probe_timer.silence.0 += waited.0.min(timeout.0 / (FEWEST_TRIES / 2));
            if peer.probe_timer.silence >= timeout {
                let open = peer.is_open();
                self.fail(slot, if open { PeerFault::Silent } else { PeerFault::Unreachable });
            }
        }
        self.start_probe_timer(slot);
    }

    /// Asks for a sign of life, unless the peer has just given one.
    pub(super) fn probe(&mut self, slot: u32) {
        if let Some(peer) = self.live(slot)
            && !core::mem::take(&mut peer.probe_timer.heard)
            && !peer.awaits_answer()
        {
            peer.probe_timer.probing = true;
            peer.numbers.must_ask = true;
            self.schedule(slot);
        }
    }

    /// Has the peer acknowledge what it was sent without the usual delay.
    pub(super) fn hurry(&mut self, slot: u32) {
        if let Some(peer) = self.live(slot)
            && !peer.has_backlog()
            && peer.numbers.asked.1 != peer.sent.stamp
        {
            peer.numbers.must_ask = true;
            self.schedule(slot);
        }
    }
}

/// How long to wait before asking again.
fn patience(peer: &Peer, timeout: Nanos) -> Nanos {
    let first = peer.round_trip.timeout();
    let backed_off =
        Nanos(first.0 << peer.probe_timer.tries.min(16)).min(LONGEST_BACKOFF.max(first));
    backed_off.min(Nanos(timeout.0 / FEWEST_TRIES)).max(SHORTEST_PATIENCE)
}
