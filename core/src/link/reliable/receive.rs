//! Takes the datagrams of open sessions: their acknowledgements, then their bytes.

use cambric_hal::{DatagramSink, Instant, Path, PeerFault, PeerSlot, Sink, View, ViewMut};
use zerocopy::FromBytes;

use super::handshake::slot_of;
use super::peer::{Peer, Vigil};
use super::reader::Outlet;
use super::round_trip::ACK_DELAY;
use super::sequence::{MAX_SPANS, Seq, Span};
use super::sessions::Sessions;
use super::wire::{self, HEADER_LEN, Header, WireSpan, flag, kind};

/// A datagram that this many have overtaken is dropped, before its offset can wrap around.
const MAX_OVERTAKERS: u32 = 1 << 14;

/// Where a datagram's bytes go when they are the next in their stream.
pub(super) trait Consumer {
    /// Whether datagrams are read soon after they arrive.
    const IS_PROMPT: bool;

    /// Delivers them, or returns `false` if they must be stored.
    fn consume(&mut self, sessions: &mut Sessions, slot: u32, bytes: View<'_>) -> bool;

    /// As [`Sessions::take_train`].
    fn take_train(&mut self, _: &mut Sessions, _leader: &[u8], _rest: &[u8]) -> Option<usize> {
        None
    }

    /// As [`Sessions::take_unread`].
    fn take_unread(
        &mut self,
        _: &mut Sessions,
        _: &Path,
        _: &[u8],
        _: impl FnOnce(usize, ViewMut<'_>) -> bool,
    ) {
    }
}

impl<S: Sink> Consumer for &mut S {
    const IS_PROMPT: bool = true;

    #[inline]
    fn consume(&mut self, sessions: &mut Sessions, slot: u32, bytes: View<'_>) -> bool {
        let peer = &mut sessions.peers[slot as usize];
        let assembly = &mut sessions.assembly;
        let mut outlet = Outlet { slot: PeerSlot(slot), sink: *self, assembly };
        let fed = peer.reader.feed(bytes, &mut outlet);
        peer.inbox.pass(bytes.len() as u32);
        if fed.is_err() {
            sessions.condemn(slot);
        } else if peer.inbox.has_shelves() {
            sessions.deliver_stored(slot, *self);
        }
        true
    }

    fn take_train(&mut self, sessions: &mut Sessions, leader: &[u8], rest: &[u8]) -> Option<usize> {
        sessions.take_train(leader, rest, *self)
    }

    fn take_unread(
        &mut self,
        sessions: &mut Sessions,
        from: &Path,
        datagram: &[u8],
        read: impl FnOnce(usize, ViewMut<'_>) -> bool,
    ) {
        sessions.take_unread(from, datagram, read, *self);
    }
}

/// Stands in for an engine that is not polling.
pub(super) struct Absent;

impl Consumer for Absent {
    const IS_PROMPT: bool = false;

    fn consume(&mut self, _: &mut Sessions, _: u32, _: View<'_>) -> bool {
        false
    }
}

pub(super) struct Reception<'a, C> {
    pub(super) sessions: &'a mut Sessions,
    pub(super) consumer: C,
    pub(super) arrivals: usize,
}

impl<C: Consumer> DatagramSink for Reception<'_, C> {
    #[inline]
    fn datagram(&mut self, from: &Path, datagram: &[u8]) {
        self.arrivals += 1;
        let used = match Header::ref_from_prefix(datagram) {
            Ok((header, _)) if matches!(header.kind, kind::DATA | kind::ACK) => {
                self.sessions.receive(from, header, datagram, &mut self.consumer)
            }
            _ => self.sessions.receive_greeting(from, datagram),
        };
        self.sessions.counts.dropped += usize::from(used.is_none());
    }

    #[inline]
    fn datagrams(&mut self, from: &Path, mut bytes: &[u8], len: usize) {
        while let Some(leader) =
            bytes.split_off(..len.max(1).min(bytes.len())).filter(|it| !it.is_empty())
        {
            self.datagram(from, leader);
            if bytes.len() >= leader.len() {
                let count = self.consumer.take_train(self.sessions, leader, bytes).unwrap_or(0);
                self.arrivals += count;
                bytes = &bytes[count * leader.len()..];
            }
        }
    }

    fn unread(
        &mut self,
        from: &Path,
        datagram: &[u8],
        read: impl FnOnce(usize, ViewMut<'_>) -> bool,
    ) {
        self.consumer.take_unread(self.sessions, from, datagram, read);
    }

    fn unreachable(&mut self, to: &Path) {
        // The report answers something that we sent, so a peer that owes no answer is spared.
        while let Some(slot) = self.sessions.find(to, Peer::awaits_answer) {
            match self.sessions.peers[slot as usize].is_open() {
                true => self.sessions.fail(slot, PeerFault::Dead),
                false => self.sessions.fail_hello(slot),
            }
        }
    }

    fn too_big(&mut self, to: &Path, max_datagram: usize) {
        let size = max_datagram.clamp(wire::MIN_DATAGRAM as usize, u16::MAX.into()) as u32;
        let sessions = &mut *self.sessions;
        while let Some(slot) = sessions.find(to, |peer| peer.size.current > size) {
            let peer = &mut sessions.peers[slot as usize];
            peer.size.limit(size, sessions.now);
            peer.numbers.must_ask = true;
            sessions.ready.join(&mut sessions.peers, slot);
        }
    }
}

impl Sessions {
    /// `None` means that the datagram was of no use.
    #[inline]
    pub(super) fn receive<C: Consumer>(
        &mut self,
        from: &Path,
        header: &Header,
        datagram: &[u8],
        consumer: &mut C,
    ) -> Option<()> {
        let (session, now) = (header.session.get(), self.now);
        let slot = slot_of(session);
        let Some(peer) = self.live(slot).filter(|peer| peer.session.local_id == session) else {
            if header.flags & flag::CLOSE == 0 {
                self.door.disown(from, session);
            }
            return None;
        };
        peer.is_open().then_some(())?;
        let body = if peer.session.checksums { wire::verified(datagram)? } else { datagram };
        let (bytes, spans) = match body.get(HEADER_LEN..)? {
            bytes if header.kind == kind::DATA => (bytes, &[][..]),
            spans => (&[][..], <[WireSpan]>::ref_from_bytes(spans).ok()?),
        };
        let (number, stamp) = (Seq(header.number.get()), Seq(header.stamp.get()));
        let mut urgent = header.flags & flag::ASK != 0;
        if number > peer.echo.number {
            self.take_acknowledgement(slot, header, spans)?;
            let peer = &mut self.peers[slot as usize];
            peer.echo.flags |= u8::from(urgent && C::IS_PROMPT) * flag::PROMPT;
            peer.echo.flags |= u8::from(datagram.len() == peer.size.agreed as usize) * flag::WHOLE;
            urgent |= stamp - peer.echo.stamp != bytes.len() as u32;
            (peer.echo.number, peer.echo.stamp) = (number, stamp);
            if peer.session.accepted && peer.path.as_ref() != Some(from) {
                self.set_path(slot, Some(*from));
            }
        } else if (1..MAX_OVERTAKERS).contains(&(peer.echo.number - number)) {
            peer.echo.flags |= flag::REORDERED;
            urgent |= !bytes.is_empty();
        } else {
            return None;
        }
        let used = self.take_bytes(slot, Seq(header.offset.get()), bytes.into(), consumer);
        let peer = &mut self.peers[slot as usize];
        if urgent || used.is_none() {
            peer.echo.due = Some(now);
            self.ready.join(&mut self.peers, slot);
        } else if !bytes.is_empty() && peer.echo.due.is_none() {
            peer.echo.due = Some(ACK_DELAY.after(now));
            self.stirred.join(&mut self.peers, slot);
        }
        if header.flags & flag::CLOSE != 0 {
            self.fail(slot, PeerFault::Closed);
        }
        used
    }

    /// Takes what the peer's newest datagram says of our stream, unless that is impossible.
    #[inline]
    fn take_acknowledgement(
        &mut self,
        slot: u32,
        header: &Header,
        spans: &[WireSpan],
    ) -> Option<()> {
        let peer = &mut self.peers[slot as usize];
        let (acked, echo, sent) =
            (Seq(header.ack.get()), Seq(header.echo.get()), peer.numbers.sent);
        let behind = (sent.0 as u16).wrapping_sub(header.echo_number.get());
        let possible = acked.is_within(peer.outbox.acked, peer.outbox.sent)
            && echo.is_within(peer.ledger.echoed, peer.ledger.stamp)
            && ascend(spans, acked, peer.outbox.sent);
        possible.then_some(())?;

        let echoed = sent + u32::from(behind).wrapping_neg();
        // Only a new echo, or the session's first datagram, shows that the peer hears us.
        let is_first = peer.echo.number == Seq::default();
        if core::mem::replace(&mut peer.numbers.echoed, echoed) != echoed || is_first {
            peer.vigil =
                Vigil { heard: peer.vigil.heard, doubt: peer.vigil.doubt, ..Vigil::default() };
            peer.numbers.asked.0 = peer.numbers.asked.0.later(echoed);
            peer.round_trip.stop(echoed, header.flags & flag::PROMPT != 0, self.now);
        }
        peer.outbox.acknowledge(&mut self.send_pool, acked);
        learn_of_path(peer, header, spans, self.now);
        if peer.outbox.queued() != 0 || peer.awaits_answer() {
            self.ready.join(&mut self.peers, slot);
        }
        Some(())
    }

    #[inline]
    fn take_bytes(
        &mut self,
        slot: u32,
        mut offset: Seq,
        mut bytes: View<'_>,
        consumer: &mut impl Consumer,
    ) -> Option<()> {
        if bytes.is_empty() {
            return Some(());
        }
        let peer = &mut self.peers[slot as usize];
        peer.vigil.heard = true;
        if offset < peer.inbox.received {
            bytes = bytes.skip((peer.inbox.received - offset) as usize);
            offset = Some(peer.inbox.received).filter(|_| !bytes.is_empty())?;
        }
        if peer.inbox.is_next(offset) && consumer.consume(self, slot, bytes) {
            return Some(());
        }
        let peer = &mut self.peers[slot as usize];
        let deliverable = offset == peer.inbox.received;
        let stored = peer.inbox.store(&mut self.shelves, self.window, offset, bytes);
        peer.echo.flags |= u8::from(!stored) * flag::NO_ROOM;
        if deliverable {
            self.news.join(&mut self.peers, slot);
        }
        stored.then_some(())
    }

    /// Delivers the bytes that had to wait for a gap to close, or for a poll.
    pub(super) fn deliver_stored(&mut self, slot: u32, sink: &mut impl Sink) {
        let Peer { inbox, reader, .. } = &mut self.peers[slot as usize];
        let mut outlet = Outlet { slot: PeerSlot(slot), sink, assembly: &mut self.assembly };
        let mut fed = Ok(());
        inbox.drain(&mut self.shelves, |bytes| fed = reader.feed(bytes, &mut outlet));
        if fed.is_err() {
            self.condemn(slot);
        }
    }

    fn condemn(&mut self, slot: u32) {
        self.counts.dropped += 1;
        self.fail(slot, PeerFault::Misbehaved);
    }
}

/// Updates the ledger, and draws conclusions about loss, congestion and size.
#[inline]
fn learn_of_path(peer: &mut Peer, header: &Header, spans: &[WireSpan], now: Instant) {
    let has = |flag| header.flags & flag != 0;
    let arrived = peer.ledger.acknowledge(peer.outbox.acked, spans.iter().map(|&span| span.into()));
    if arrived > 0 {
        peer.size.progress(has(flag::WHOLE), now);
    }
    if has(flag::UNLISTED) {
        return;
    }
    let echo = Seq(header.echo.get());
    let (seen, in_flight) = (echo - peer.ledger.echoed, peer.ledger.in_flight());
    // A peer that is being polled needs no room for the first byte that it lacks.
    let is_missed = || has(flag::PROMPT) && peer.ledger.is_newly_passed(peer.outbox.acked, echo);
    if arrived == 0 && seen > 0 && (!has(flag::NO_ROOM) || is_missed()) {
        peer.size.strike(seen + peer.overhead(), now);
    }
    peer.congestion.grow(echo, seen, in_flight, peer.max_payload(), &peer.round_trip);
    (peer.ledger.echoed, peer.numbers.asked.1) = (echo, peer.numbers.asked.1.later(echo));
    if !has(flag::REORDERED) {
        peer.ledger.give_up_before(echo);
    }
}

/// Whether the spans ascend from `acked` to at most `sent`.
#[inline]
fn ascend(spans: &[WireSpan], acked: Seq, sent: Seq) -> bool {
    let follow = |last: Seq, Span { start, end }| {
        (start != last && start.is_within(last, sent) && end.is_within(start, sent)).then_some(end)
    };
    spans.len() <= MAX_SPANS
        && spans.iter().map(|&span| span.into()).try_fold(acked, follow).is_some()
}
