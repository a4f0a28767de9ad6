//! Takes the datagrams of open connections: their acknowledgements, then their bytes.

use cambric_hal::{DatagramSink, Path, PeerFault, PeerSlot, Sink, ViewMut};
use zerocopy::FromBytes;

use super::acks::ACK_DELAY;
use super::connections::Connections;
use super::handshake::slot_of;
use super::peer::Peer;
use super::reader::{Broken, Outlet};
use super::sequence::Seq;
use super::wire::{self, HEADER_LEN, Header, Pair, flag, kind};
use crate::features::FAST_PATHS;
use crate::hint::{likely, rarely};

/// A datagram that this many have overtaken is dropped, before its offset can wrap around.
const MAX_OVERTAKERS: u32 = 1 << 14;
/// After this many empty trains in a row, a poll takes senders to be interleaved, and tries no more.
const MOST_MISSES: u32 = 3;

/// Where a datagram's bytes go when they are the next in their stream.
pub(super) trait Consumer {
    /// Whether datagrams are read soon after they arrive.
    const IS_PROMPT: bool;

    /// Delivers them, or returns `false` if they must be stored.
    fn consume(&mut self, connections: &mut Connections, slot: u32, bytes: &[u8]) -> bool;

    /// As [`Connections::take_train`].
    fn take_train<'a>(
        &mut self,
        _: &mut Connections,
        _slot: u32,
        _: impl Iterator<Item = &'a [u8]>,
    ) -> usize {
        0
    }

    /// As [`Connections::take_unread`].
    fn take_unread(
        &mut self,
        _: &mut Connections,
        _: &Path,
        _: &[u8],
        _: impl FnOnce(usize, ViewMut<'_>) -> bool,
    ) {
    }
}

impl<S: Sink> Consumer for &mut S {
    const IS_PROMPT: bool = true;

    #[cfg_attr(feature = "fast-paths", inline(always))]
    fn consume(&mut self, connections: &mut Connections, slot: u32, bytes: &[u8]) -> bool {
        let peer = &mut connections.peers[slot as usize];
        let assembly = &mut connections.assembly;
        let mut outlet = Outlet { slot: PeerSlot(slot), sink: *self, assembly };
        peer.inbox.pass(bytes.len() as u32);
        if let Err(broken) = peer.reader.feed(bytes, &mut outlet) {
            connections.condemn(slot, broken);
        } else if peer.inbox.has_stored() {
            connections.deliver_stored(slot, *self);
        }
        true
    }

    #[inline]
    fn take_train<'a>(
        &mut self,
        connections: &mut Connections,
        slot: u32,
        next: impl Iterator<Item = &'a [u8]>,
    ) -> usize {
        connections.take_train(slot, next, *self)
    }

    fn take_unread(
        &mut self,
        connections: &mut Connections,
        from: &Path,
        datagram: &[u8],
        read: impl FnOnce(usize, ViewMut<'_>) -> bool,
    ) {
        connections.take_unread(from, datagram, read, *self);
    }
}

/// Stands in for an engine that is not polling.
pub(super) struct Absent;

impl Consumer for Absent {
    const IS_PROMPT: bool = false;

    fn consume(&mut self, _: &mut Connections, _: u32, _: &[u8]) -> bool {
        false
    }
}

pub(super) struct Reception<'a, C> {
    connections: &'a mut Connections,
    consumer: C,
    /// Counts datagrams while the engine is away.
    pub(super) arrivals: usize,
    /// The slot that the last datagram named.
    last: u32,
    /// How many trains in a row have been empty.
    misses: u32,
}

impl<'a, C> Reception<'a, C> {
    #[inline]
    pub(super) fn new(connections: &'a mut Connections, consumer: C) -> Self {
        Self { connections, consumer, arrivals: 0, last: 0, misses: 0 }
    }
}

impl<C: Consumer> DatagramSink for Reception<'_, C> {
    #[inline]
    fn datagram(&mut self, from: &Path, datagram: &[u8]) {
        self.arrivals += usize::from(!C::IS_PROMPT);
        let used = match Header::ref_from_prefix(datagram) {
            Ok((header, _)) if matches!(header.kind, kind::DATA | kind::ACK) => {
                self.last = slot_of(header.connection.get());
                self.connections.receive(from, header, datagram, &mut self.consumer)
            }
            _ => self.connections.receive_greeting(from, datagram),
        };
        if used.is_none() {
            self.connections.counts.dropped += rarely(1);
        }
    }

    #[inline]
    fn train<'a>(&mut self, next: impl Iterator<Item = &'a [u8]>) -> usize {
        let peer = self.connections.peers.get(self.last as usize);
        if !FAST_PATHS
            || peer.is_none_or(|peer| peer.reader.chunk().is_none())
            || self.misses == MOST_MISSES
        {
            return 0;
        }
        let count = self.consumer.take_train(self.connections, self.last, next);
        self.misses = if count == 0 { self.misses + 1 } else { 0 };
        count
    }

    fn unread(
        &mut self,
        from: &Path,
        datagram: &[u8],
        read: impl FnOnce(usize, ViewMut<'_>) -> bool,
    ) {
        self.consumer.take_unread(self.connections, from, datagram, read);
    }

    fn marked(&mut self, datagram: &[u8]) {
        if let Ok((header, _)) = Header::ref_from_prefix(datagram)
            && let Some(peer) = self.connections.live(slot_of(header.connection.get()))
            && peer.negotiated.local_id == header.connection.get()
        {
            peer.acks.marks = peer.acks.marks.wrapping_add(1);
        }
    }

    fn damaged(&mut self) {
        self.connections.counts.dropped += 1;
    }

    fn unreachable(&mut self, to: &Path) {
        // The report answers something that we sent, so a peer that owes no answer is spared. A new
        // connection must also be late with one, since the report may be about its predecessor.
        let now = self.connections.now;
        let is_meant = |peer: &Peer| {
            peer.awaits_answer()
                && (peer.probe_timer.tries > 0 || now >= peer.negotiated.matures_at)
        };
        while let Some(slot) = self.connections.find(to, is_meant) {
            match self.connections.peers[slot as usize].is_open() {
                true => self.connections.fail(slot, PeerFault::Dead),
                false => self.connections.fail_hello(slot),
            }
        }
    }

    fn too_big(&mut self, to: &Path, max_datagram: usize) {
        let size = max_datagram.clamp(wire::MIN_DATAGRAM as usize, u16::MAX.into()) as u32;
        let connections = &mut *self.connections;
        while let Some(slot) = connections.find(to, |peer| peer.size.current > size) {
            let peer = &mut connections.peers[slot as usize];
            peer.size.limit(size, 0, &peer.round_trip, connections.now);
            peer.numbers.must_ask = true;
            connections.schedule(slot);
        }
    }
}

impl Connections {
    /// `None` means that the datagram was of no use.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub(super) fn receive<C: Consumer>(
        &mut self,
        from: &Path,
        header: &Header,
        datagram: &[u8],
        consumer: &mut C,
    ) -> Option<()> {
        let connection = header.connection.get();
        let slot = slot_of(connection);
        let is_current =
            |peer: &&mut Peer| peer.negotiated.local_id == connection && peer.is_open();
        let Some(mut peer) = self.peers.get_mut(slot as usize).filter(is_current) else {
            self.disown(from, header);
            return None;
        };
        let body = match likely(!peer.negotiated.checksums) {
            true => datagram,
            false => wire::verified(datagram)?,
        };
        let rest = body.get(HEADER_LEN..)?;
        let is_plain = header.is_plain();
        let (bytes, sack) = rest.split_at(if likely(is_plain) || header.kind == kind::DATA {
            rest.len()
        } else {
            0
        });
        let [number, stamp, offset] =
            [header.number, header.stamp, header.offset].map(|it| Seq(it.get()));
        let (end, received) = (offset + bytes.len() as u32, peer.inbox.received);
        if !likely(offset == received) && (end - received).min(received - end) > self.window {
            return None;
        }
        if likely(number > peer.acks.number) {
            if !(FAST_PATHS && likely(is_plain && !peer.is_news(header))) {
                self.take_acknowledgement(slot, header, <[Pair]>::ref_from_bytes(sack).ok()?)?;
                self.follow(slot, from, header);
                peer = &mut self.peers[slot as usize];
            }
            peer.acks.advance(number, stamp, offset, bytes.len() as u32);
            if datagram.len() as u32 == peer.size.agreed {
                peer.acks.flags |= flag::WHOLE;
            }
        } else if !(1..MAX_OVERTAKERS).contains(&(peer.acks.number - number)) {
            return None;
        } else if end > received && !bytes.is_empty() {
            peer.acks.note_late(stamp);
        }
        if !likely(is_plain && peer.acks.due.is_some() && !peer.acks.has_new_gap) {
            self.plan_answer(slot, header, !bytes.is_empty(), C::IS_PROMPT);
            peer = &mut self.peers[slot as usize];
        }
        if bytes.is_empty() {
            return Some(());
        }
        peer.probe_timer.heard = true;
        let (mut offset, mut bytes) = (offset, bytes);
        if !likely(offset == received) && offset < received {
            bytes = bytes.get((received - offset) as usize..).filter(|rest| !rest.is_empty())?;
            offset = received;
        }
        if likely(peer.inbox.is_next(offset)) && consumer.consume(self, slot, bytes) {
            return Some(());
        }
        self.store(slot, offset, bytes, C::IS_PROMPT)
    }

    /// Refuses a datagram of a connection that is neither open nor about to be.
    #[cold]
    fn disown(&mut self, from: &Path, header: &Header) {
        let id = header.connection.get();
        let is_dialling = self.live(slot_of(id)).is_some_and(|peer| peer.negotiated.local_id == id);
        if !is_dialling && header.flags & flag::CLOSE == 0 {
            self.admission.disown(from, id);
        }
    }

    /// A dialler that a NAT has moved hears nothing, and so it soon asks. Other data may come from
    /// any port.
    #[inline]
    fn follow(&mut self, slot: u32, from: &Path, header: &Header) {
        let peer = &self.peers[slot as usize];
        let wants_answer = header.kind == kind::ACK || header.flags & flag::ASK != 0;
        if wants_answer && peer.negotiated.accepted && !peer.is_at(from) {
            self.set_path(slot, Some(*from));
        }
    }

    /// Decides when a datagram is acknowledged, and when a gap before it counts as a loss.
    #[cfg_attr(feature = "fast-paths", inline(never))]
    fn plan_answer(&mut self, slot: u32, header: &Header, has_bytes: bool, is_prompt: bool) {
        let acks = &mut self.peers[slot as usize].acks;
        if header.flags & (flag::ASK | flag::CLOSE) != 0 {
            self.answer(slot, header, is_prompt);
        } else if has_bytes && acks.due.is_none() {
            acks.due = Some(ACK_DELAY.after(self.now));
            self.timers.ring_by(slot, ACK_DELAY.after(self.now));
        }
        if self.peers[slot as usize].acks.has_new_gap {
            self.note_gap(slot);
        }
    }

    /// Takes a datagram's wish for an acknowledgement, or its goodbye.
    fn answer(&mut self, slot: u32, header: &Header, is_prompt: bool) {
        if header.flags & flag::CLOSE != 0 {
            return self.fail(slot, PeerFault::Closed);
        }
        let Peer { acks, inbox, .. } = &mut self.peers[slot as usize];
        acks.due = Some(self.now);
        if is_prompt {
            acks.time = header.time.get();
            acks.flags |= flag::TIMED;
        }
        // A probe asks what is missing, whatever its sender has been told before.
        acks.has_new_gap |=
            header.kind == kind::ACK && !acks.is_stalled && inbox.received < acks.newest.offset;
        self.schedule(slot);
    }

    #[cold]
    fn note_gap(&mut self, slot: u32) {
        let acks = &mut self.peers[slot as usize].acks;
        acks.start_reorder_timer(self.now);
        self.timers.ring_by(slot, acks.deadline(self.now));
    }

    #[inline(never)]
    fn store(&mut self, slot: u32, offset: Seq, bytes: &[u8], is_prompt: bool) -> Option<()> {
        let peer = &mut self.peers[slot as usize];
        let is_deliverable = offset == peer.inbox.received;
        let is_stored = peer.inbox.store(&mut self.reassembly, self.window, offset, bytes.into());
        peer.acks.has_new_gap |= !is_stored && is_prompt;
        peer.acks.is_stalled |= !is_stored && !is_prompt;
        if is_deliverable || peer.acks.is_stalled {
            self.news.join(&mut self.peers, slot);
        }
        if !is_stored && is_prompt {
            self.note_gap(slot);
        }
        is_stored.then_some(())
    }

    /// Delivers the bytes that had to wait for a gap to close, or for a poll.
    #[inline(never)]
    pub(super) fn deliver_stored(&mut self, slot: u32, sink: &mut impl Sink) {
        let Peer { inbox, reader, acks, .. } = &mut self.peers[slot as usize];
        let mut outlet = Outlet { slot: PeerSlot(slot), sink, assembly: &mut self.assembly };
        let mut fed = Ok(());
        inbox.drain(&mut self.reassembly, |bytes| {
            fed = fed.and_then(|()| reader.feed(bytes, &mut outlet))
        });
        if core::mem::take(&mut acks.is_stalled) {
            acks.has_new_gap = true;
            self.note_gap(slot);
        }
        if let Err(broken) = fed {
            self.condemn(slot, broken);
        }
    }

    #[cold]
    fn condemn(&mut self, slot: u32, broken: Broken) {
        self.counts.dropped += 1;
        self.end(slot, (broken == Broken::Malformed).then_some(PeerFault::Misbehaved));
    }
}
