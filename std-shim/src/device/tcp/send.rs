//! Decides when packets are written.
#![allow(unsafe_code)]

use std::mem;

use cambric_hal::{Error, Full, Lent, Sink, Token, View};

use super::peers::{Peer, Stage};
use super::poller::{Interest, Source};
use super::stream::{Ended, Frame, MAX_BULK, MAX_PACKET, Writing};
use super::{Tcp, failure, open_peer};

/// A payload of this size costs more to copy than its share of a system call.
const WRITE_THROUGH: usize = 32 << 10;
/// A batch is written once it is this large, which fills the largest segment.
const FULL_BATCH: usize = 60 << 10;

/// A peer that has hung up takes nothing. The next poll hands over its last packets and reports it.
#[inline]
fn listening_peer(peers: &mut [Option<Peer>], slot: u32) -> Result<&mut Peer, Full> {
    open_peer(peers, slot).filter(|peer| !peer.inbox.has_ended).ok_or(Full)
}

impl Tcp {
    /// The packets of a burst wait for the next flush or poll, so that they share a segment.
    #[inline]
    pub(super) fn send_packet(
        &mut self,
        slot: u32,
        header: &[u8],
        payload: &[View<'_>],
        more: bool,
    ) -> Result<(), Full> {
        let frame = Frame::around(header, payload);
        let peer = listening_peer(&mut self.peers, slot)?;
        if View::len_of(payload) >= WRITE_THROUGH
            && !peer.is_blocked
            && let Stage::Established(socket) = &peer.stage
        {
            let outcome = peer.outbox.write_through(socket, frame, header, payload, more);
            let outcome = outcome.inspect_err(|_| peer.was_refused = true)?;
            if more {
                self.batched.insert(slot);
            }
            self.after_write(slot, outcome);
            return Ok(());
        }
        peer.outbox.push(frame, header, payload).inspect_err(|_| peer.was_refused = true)?;
        let is_held = more || peer.cork.holds(self.polls, self.now);
        if !is_held || peer.outbox.copied_len() >= FULL_BATCH {
            self.write(slot);
        } else {
            self.batched.insert(slot);
        }
        Ok(())
    }

    /// Parts that fit in a packet go as one, which the peer reads at once instead of part by part.
    ///
    /// # Safety
    /// As for [`Device::send_parts`](cambric_hal::Device::send_parts).
    pub(super) unsafe fn gather(
        &mut self,
        slot: u32,
        header: &[u8],
        parts: &[View<'_>],
        token: Option<Token>,
    ) -> Result<Lent, Full> {
        let len = View::len_of(parts);
        match token.filter(|_| header.len() + len > MAX_PACKET) {
            // SAFETY: the caller makes the same promise.
            Some(token) => unsafe { self.lend_packet(slot, header, parts, token) },
            None => {
                let more = !(WRITE_THROUGH..=MAX_PACKET).contains(&len);
                self.send_packet(slot, header, parts, more).map(|()| Lent::Copied)
            }
        }
    }

    /// # Safety
    /// As for [`Device::lend`](cambric_hal::Device::lend).
    pub(super) unsafe fn lend_packet(
        &mut self,
        slot: u32,
        header: &[u8],
        payload: &[View<'_>],
        token: Token,
    ) -> Result<Lent, Full> {
        if View::len_of(payload) < WRITE_THROUGH {
            return self.send_packet(slot, header, payload, true).map(|()| Lent::Copied);
        }
        assert!(
            header.len() + View::len_of(payload) <= MAX_BULK,
            "the packet is too long for the route"
        );
        let peer = listening_peer(&mut self.peers, slot)?;
        let has_room = self.tokens_owed < self.finished.capacity();
        // SAFETY: the token is reported only once the outbox has released it, or has been dropped.
        if !has_room || unsafe { peer.outbox.lend(header, payload, token) }.is_err() {
            peer.was_refused = true;
            return Err(Full);
        }
        let mut lent = Lent::Held;
        if let (Stage::Established(socket), false) = (&peer.stage, peer.is_blocked) {
            let outcome = peer.outbox.write(socket);
            if peer.outbox.take_released().is_some() {
                lent = Lent::Copied;
            }
            self.after_write(slot, outcome);
        }
        self.tokens_owed += usize::from(lent == Lent::Held);
        Ok(lent)
    }

    /// Writes what a slot has queued, unless its socket is known to be full.
    #[inline]
    pub(super) fn write(&mut self, slot: u32) {
        if open_peer(&mut self.peers, slot).is_some_and(|peer| !peer.is_blocked) {
            self.try_write(slot);
        }
    }

    pub(super) fn try_write(&mut self, slot: u32) {
        if let Some(peer) = open_peer(&mut self.peers, slot)
            && let Stage::Established(socket) = &peer.stage
            && (peer.is_blocked || !peer.outbox.is_empty())
        {
            let outcome = peer.outbox.write(socket);
            self.after_write(slot, outcome);
        }
    }

    fn after_write(&mut self, slot: u32, outcome: Result<Writing, Ended>) {
        let Some(peer) = open_peer(&mut self.peers, slot) else { return };
        self.has_new_room |= outcome == Ok(Writing::Done) && mem::take(&mut peer.was_refused);
        self.watched.insert(slot);
        // A socket that has ended counts as full. Its reader reports it, after the last packet.
        let is_blocked = outcome != Ok(Writing::Done);
        let has_changed = mem::replace(&mut peer.is_blocked, is_blocked) != is_blocked;
        if let Some(token) = peer.outbox.take_released() {
            self.finish(token, Ok(()));
        }
        if has_changed {
            self.listen_to(slot);
        }
    }

    /// Has the poller wait for what an established slot needs.
    pub(super) fn listen_to(&mut self, slot: u32) {
        if let Some(peer) = open_peer(&mut self.peers, slot)
            && let Stage::Established(socket) = &peer.stage
        {
            let interest = if peer.is_blocked { Interest::InputAndRoom } else { Interest::Input };
            if let Err(errno) = self.poller.set(socket, Source::Peer(slot), interest) {
                self.fail(slot, failure(errno));
            }
        }
    }

    pub(super) fn finish(&mut self, token: Token, result: Result<(), Error>) {
        self.finished.push((token, result)).expect("there is room for every token that is owed");
    }

    #[inline]
    pub(super) fn report_tokens(&mut self, sink: &mut impl Sink) {
        while let Some((token, result)) = self.finished.pop() {
            self.tokens_owed -= 1;
            sink.done(token, result);
        }
    }
}
