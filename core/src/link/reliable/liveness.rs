//! Timeouts: probing a peer that does not answer, and giving it up.
//!
//! A timeout resends no data. It sends an empty datagram, whose answer shows exactly what is
//! missing, so a peer that is merely slow is never sent anything twice.

use cambric_hal::{Instant, PeerFault};

use super::nanos::Nanos;
use super::peer::Peer;
use super::sessions::Sessions;

/// Backing off stops here, so that a healed path is noticed soon.
const LONGEST_BACKOFF: Nanos = Nanos::micros(200_000);
const SHORTEST_PATIENCE: Nanos = Nanos::micros(100);
/// A peer is asked at least this often before it is called silent.
const FEWEST_TRIES: u64 = 8;

impl Sessions {
    /// Starts the clock for peers that have begun to wait since it was last read.
    #[inline(always)]
    pub(super) fn set_timers(&mut self) {
        while let Some(slot) = self.stirred.pop(&mut self.peers) {
            self.set_timer(slot);
        }
    }

    #[inline(never)]
    fn set_timer(&mut self, slot: u32) {
        let timeout = self.timeout_of(slot);
        let peer = &mut self.peers[slot as usize];
        if peer.vigil.timer.is_none() && peer.awaits_answer() {
            peer.vigil.timer = Some((self.now, patience(peer, timeout).after(self.now)));
        }
        if peer.vigil.doubt.is_none() && peer.ledger.has_doubts() {
            let due = peer.round_trip.reordering().after(self.now);
            peer.vigil.doubt = Some((due, peer.ledger.echoed));
        }
        self.timers.ring_by(slot, peer.deadline());
    }

    #[inline(always)]
    pub(super) fn run_timers(&mut self) {
        while let Some(slot) = self.timers.pop(self.now) {
            self.ring(slot, self.now);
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
    fn ring(&mut self, slot: u32, now: Instant) {
        let timeout = self.timeout_of(slot);
        let peer = &mut self.peers[slot as usize];
        if !peer.is_live() {
            return;
        }
        if let Some((_, stamp)) = peer.vigil.doubt.take_if(|(due, _)| *due <= now) {
            peer.ledger.give_up_before(stamp);
        }
        if peer.outbox.recalling {
            peer.outbox.copy_recalled(&mut self.send_pool);
        }
        if let Some((since, _)) = peer.vigil.timer.take_if(|(_, due)| *due <= now) {
            (peer.vigil.tries, peer.numbers.must_ask) = (peer.vigil.tries.saturating_add(1), true);
            if timeout != Nanos::FOREVER {
                // Time in which we did not poll says little about the peer.
                peer.vigil.silence.0 +=
                    Nanos::between(since, now).0.min(timeout.0 / (FEWEST_TRIES / 2));
                if peer.vigil.silence >= timeout {
                    let open = peer.is_open();
                    self.fail(slot, if open { PeerFault::Silent } else { PeerFault::Unreachable });
                }
            }
        }
        self.ready.join(&mut self.peers, slot);
        self.stirred.join(&mut self.peers, slot);
    }

    /// Asks for a sign of life, unless the peer has just given one.
    pub(super) fn probe(&mut self, slot: u32) {
        if let Some(peer) = self.live(slot)
            && !core::mem::take(&mut peer.vigil.heard)
            && !peer.awaits_answer()
        {
            (peer.vigil.probing, peer.numbers.must_ask) = (true, true);
            self.ready.join(&mut self.peers, slot);
        }
    }

    /// Has the peer acknowledge what it was sent without the usual delay.
    pub(super) fn hurry(&mut self, slot: u32) {
        if let Some(peer) = self.live(slot)
            && peer.outbox.unsent() == 0
            && peer.numbers.asked.1 != peer.ledger.stamp
        {
            peer.numbers.must_ask = true;
            self.ready.join(&mut self.peers, slot);
        }
    }
}

/// How long to wait before asking again.
#[inline]
fn patience(peer: &Peer, timeout: Nanos) -> Nanos {
    let first = peer.round_trip.timeout();
    let backed_off = Nanos(first.0 << peer.vigil.tries.min(16)).min(LONGEST_BACKOFF.max(first));
    backed_off.min(Nanos(timeout.0 / FEWEST_TRIES)).max(SHORTEST_PATIENCE)
}
