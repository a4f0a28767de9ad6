//! Takes the datagrams of open connections: their acknowledgements, then their bytes.

use core::iter;

use cambric_hal::{DatagramSink, Path, PeerFault, PeerSlot, Sink, ViewMut};
use zerocopy::FromBytes;

use super::acks::ACK_DELAY;
use super::connections::Connections;
use super::handshake::slot_of;
use super::peer::Peer;
use super::reader::{Broken, Outlet};
use super::sequence::Seq;
use super::train::Train;
use super::wire::{self, HEADER_LEN, Header, Pair, flag, kind};
use crate::features::FAST_PATHS;
use crate::hint::{likely, rarely};

/// A datagram that this many have overtaken is dropped, before its offset can wrap around.
const MAX_OVERTAKERS: u32 = 1 << 14;

/// What a device reports beside datagrams, which needs no engine.
macro_rules! reports {
    () => {
        fn marked(&mut self, datagram: &[u8]) {
            self.connections.marked(datagram);
        }

        fn damaged(&mut self) {
            self.connections.counts.dropped += 1;
            self.connections.stir();
        }

        fn unreachable(&mut self, to: &Path) {
            self.connections.unreachable(to);
        }

        fn too_big(&mut self, to: &Path, max_datagram: usize) {
            self.connections.too_big(to, max_datagram);
        }
    };
}

pub(super) struct Reception<'a, S> {
    pub(super) connections: &'a mut Connections,
    pub(super) sink: &'a mut S,
}

impl<S: Sink> DatagramSink for Reception<'_, S> {
    fn datagram(&mut self, from: &Path, datagram: &[u8]) {
        self.burst(from, datagram, iter::empty());
    }

    #[cfg_attr(feature = "fast-paths", inline(always))]
    fn burst<'a>(
        &mut self,
        from: &Path,
        datagram: &'a [u8],
        next: impl Iterator<Item = &'a [u8]>,
    ) -> usize {
        let Self { connections, sink } = self;
        // A call is given a copy of the path, so that none is made for a datagram that needs no call.
        let (slot, bytes, is_between) = if let Some(taken) = connections.take_sequel(from, datagram)
        {
            taken
        } else if let Some((slot, bytes)) = connections.receive(&{ *from }, datagram, true) {
            let peer = &mut connections.peers[slot as usize];
            peer.inbox.pass(bytes.len() as u32);
            (slot, bytes, peer.reader.is_between_packets() && !peer.inbox.has_stored())
        } else {
            return 0;
        };
        let rest = match FAST_PATHS && likely(is_between) {
            true => connections.outlet(slot, *sink).whole_packet(bytes),
            false => bytes,
        };
        if likely(rest.is_empty()) { 0 } else { connections.deliver(slot, rest, next, *sink) }
    }

    fn expected(&self) -> usize {
        self.connections.expected
    }

    /// Only the header of `datagram` is looked at, and nothing is read for a sender that lacks the
    /// connection's id.
    fn unread(
        &mut self,
        from: &Path,
        datagram: &[u8],
        read: impl FnOnce(usize, ViewMut<'_>) -> bool,
    ) {
        let Self { connections, sink } = self;
        let Ok((header, bytes)) = Header::ref_from_prefix(datagram) else { return };
        let (slot, len) = (slot_of(header.connection.get()), bytes.len());
        let is_next = |peer: &&mut Peer| {
            peer.is_named_by(header)
                && peer.is_steady()
                && peer.is_sequel(header, len)
                && (1..=peer.reader.chunk_left()).contains(&len)
        };
        let Some(mut reader) = connections.live(slot).filter(is_next).map(|peer| peer.reader)
        else {
            return;
        };
        let mut is_taken = false;
        reader.place(PeerSlot(slot), *sink, |room| {
            is_taken = room.len() >= len
                && read(HEADER_LEN, room.take(len))
                && connections.take_sequel(from, datagram).is_some();
            len * usize::from(is_taken)
        });
        if is_taken {
            connections.expected = reader.chunk_left();
            connections.peers[slot as usize].reader = reader;
        }
    }

    reports!();
}

/// Takes datagrams while the engine is away, and keeps their bytes.
pub(super) struct Storing<'a> {
    pub(super) connections: &'a mut Connections,
    pub(super) arrivals: usize,
}

impl DatagramSink for Storing<'_> {
    fn datagram(&mut self, from: &Path, datagram: &[u8]) {
        self.arrivals += 1;
        self.connections.receive(from, datagram, false);
    }

    reports!();
}

impl Peer {
    #[inline]
    fn is_named_by(&self, header: &Header) -> bool {
        self.negotiated.local_id == header.connection.get() && self.is_open()
    }

    #[inline]
    fn note_newest(&mut self, datagram: &[u8]) {
        if datagram.len() as u32 == self.size.agreed {
            self.acks.flags |= flag::WHOLE;
        }
    }
}

impl Connections {
    /// Takes a datagram if it is a sequel. Returns its slot and its bytes, which are to be
    /// delivered, and whether those start a packet.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    fn take_sequel<'a>(
        &mut self,
        from: &Path,
        datagram: &'a [u8],
    ) -> Option<(u32, &'a [u8], bool)> {
        let (header, bytes) = Header::ref_from_prefix(datagram).ok()?;
        let slot = slot_of(header.connection.get());
        let mut peer = self.peers.get_mut(slot as usize)?;
        likely(peer.is_named_by(header) && peer.is_steady() && peer.is_sequel(header, bytes.len()))
            .then_some(())?;
        if !(peer.knows(header, flag::ASK | flag::TIMED | flag::CLOSE) && peer.acks.due.is_some()) {
            self.take_acknowledgement(slot, header, &[])?;
            self.heed(slot, &{ *from }, header, true);
            peer = &mut self.peers[slot as usize];
        }
        peer.pass_sequel(bytes.len());
        peer.note_newest(datagram);
        peer.probe_timer.heard = true;
        Some((slot, bytes, peer.reader.is_between_packets()))
    }

    /// Takes any datagram. If the engine is there and the bytes are the next in a slot's stream,
    /// it returns them to be delivered.
    #[inline(never)]
    fn receive<'a>(
        &mut self,
        from: &Path,
        datagram: &'a [u8],
        is_prompt: bool,
    ) -> Option<(u32, &'a [u8])> {
        self.stir();
        let (slot, taken) = match Header::ref_from_prefix(datagram) {
            Ok((header, _)) if matches!(header.kind, kind::DATA | kind::ACK) => {
                let slot = slot_of(header.connection.get());
                (slot, self.take_datagram(slot, from, header, datagram, is_prompt))
            }
            _ => (0, self.receive_greeting(from, datagram).map(|()| &[][..])),
        };
        if taken.is_none() {
            self.counts.dropped += rarely(1);
        }
        taken.filter(|bytes| !bytes.is_empty()).map(|bytes| (slot, bytes))
    }

    /// `None` means that the datagram was of no use.
    #[inline]
    fn take_datagram<'a>(
        &mut self,
        slot: u32,
        from: &Path,
        header: &Header,
        datagram: &'a [u8],
        is_prompt: bool,
    ) -> Option<&'a [u8]> {
        let Some(peer) = self.peers.get_mut(slot as usize).filter(|it| it.is_named_by(header))
        else {
            self.disown(from, header);
            return None;
        };
        let body = if peer.negotiated.checksums { wire::verified(datagram)? } else { datagram };
        let rest = body.get(HEADER_LEN..)?;
        let (bytes, sack) = rest.split_at(if header.kind == kind::DATA { rest.len() } else { 0 });
        let [number, stamp, offset] =
            [header.number, header.stamp, header.offset].map(|it| Seq(it.get()));
        let (end, received) = (offset + bytes.len() as u32, peer.inbox.received);
        if (end - received).min(received - end) > self.window {
            return None;
        }
        let is_newest = number > peer.acks.number;
        if is_newest {
            self.take_acknowledgement(slot, header, <[Pair]>::ref_from_bytes(sack).ok()?)?;
        } else if !(1..MAX_OVERTAKERS).contains(&(peer.acks.number - number)) {
            return None;
        }
        self.heed(slot, from, header, is_prompt);
        let peer = &mut self.peers[slot as usize];
        if is_newest {
            peer.acks.advance(number, stamp, offset, bytes.len() as u32);
            peer.note_newest(datagram);
        } else if end > received && !bytes.is_empty() {
            peer.acks.note_late(stamp);
        }
        // A probe asks what is missing, whatever its sender has been told before.
        peer.acks.has_new_gap |= header.kind == kind::ACK
            && header.flags & flag::ASK != 0
            && !peer.acks.is_stalled
            && received < peer.acks.newest.offset;
        peer.probe_timer.heard |= !bytes.is_empty();
        let is_next = is_prompt && peer.inbox.is_next(offset.later(received));
        if peer.acks.has_new_gap {
            self.note_gap(slot);
        }
        if bytes.is_empty() {
            return Some(bytes);
        }
        let start = offset.later(received);
        let new = bytes.get((start - offset) as usize..).filter(|new| !new.is_empty())?;
        if is_next { Some(new) } else { self.store(slot, start, new, is_prompt).map(|()| &[][..]) }
    }

    /// Does what a header asks for: to be acknowledged now or soon, to follow its sender, or to close.
    #[cfg_attr(feature = "fast-paths", inline(never))]
    fn heed(&mut self, slot: u32, from: &Path, header: &Header, is_prompt: bool) {
        let (peer, asks) = (&mut self.peers[slot as usize], header.flags & flag::ASK != 0);
        if asks {
            peer.acks.note_ask(header.time, is_prompt.then_some(&self.host_delay), self.now);
        } else if header.kind == kind::DATA && peer.acks.due.is_none() {
            let due = *peer.acks.due.insert(ACK_DELAY.after(self.now));
            self.timers.ring_by(slot, due);
            if FAST_PATHS {
                self.calm_until = self.calm_until.min(due);
            }
        }
        // A dialler that a NAT has moved hears nothing, and so it soon asks. Other data may come
        // from any port.
        if (asks || header.kind == kind::ACK)
            && peer.negotiated.accepted
            && Seq(header.number.get()) > peer.acks.number
            && !peer.is_at(from)
        {
            self.set_path(slot, Some(*from));
        }
        if header.flags & flag::CLOSE != 0 {
            self.fail(slot, PeerFault::Closed);
        } else if asks {
            self.schedule(slot);
        }
    }

    #[inline]
    fn outlet<'a, S>(&'a mut self, slot: u32, sink: &'a mut S) -> Outlet<'a, S> {
        Outlet { slot: PeerSlot(slot), sink, assembly: &mut self.assembly }
    }

    /// Delivers bytes that have been [passed](super::inbox::Inbox::pass), and then those that were
    /// stored or those of a train among the `next` datagrams. Returns the length of the train.
    #[inline(never)]
    pub(super) fn deliver<'a>(
        &mut self,
        slot: u32,
        bytes: &'a [u8],
        next: impl Iterator<Item = &'a [u8]>,
        sink: &mut impl Sink,
    ) -> usize {
        let peer = &mut self.peers[slot as usize];
        let mut outlet = Outlet { slot: PeerSlot(slot), sink, assembly: &mut self.assembly };
        let mut reader = peer.reader;
        let mut train = Train::new(Some(peer), next);
        let fed = reader.feed(bytes, &mut train, &mut outlet);
        let Train { count, asked_at, .. } = train;
        peer.reader = reader;
        if FAST_PATHS {
            self.expected = reader.chunk_left();
        }
        let has_stored = peer.inbox.has_stored();
        if let Some(time) = asked_at.filter(|_| FAST_PATHS) {
            peer.acks.note_ask(time, Some(&self.host_delay), self.now);
            self.schedule(slot);
        }
        match fed {
            Err(broken) => self.condemn(slot, broken),
            Ok(()) if has_stored => self.deliver_stored(slot, sink),
            Ok(()) => {}
        }
        count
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
            return None;
        }
        self.counts.not_ready += usize::from(!is_stored);
        Some(())
    }

    /// Delivers the bytes that had to wait for a gap to close, or for a poll.
    #[inline(never)]
    pub(super) fn deliver_stored(&mut self, slot: u32, sink: &mut impl Sink) {
        let Peer { inbox, reader, acks, .. } = &mut self.peers[slot as usize];
        let mut outlet = Outlet { slot: PeerSlot(slot), sink, assembly: &mut self.assembly };
        let mut fed = Ok(());
        inbox.drain(&mut self.reassembly, |bytes| {
            let train = &mut Train::new(None, iter::empty());
            fed = fed.and_then(|()| reader.feed(bytes, train, &mut outlet))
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

    fn marked(&mut self, datagram: &[u8]) {
        if let Ok((header, _)) = Header::ref_from_prefix(datagram)
            && let Some(peer) = self.live(slot_of(header.connection.get()))
            && peer.negotiated.local_id == header.connection.get()
        {
            let marks = &mut peer.acks.answer.marks;
            *marks = marks.get().wrapping_add(1).into();
        }
    }

    fn unreachable(&mut self, to: &Path) {
        // The report answers something that we sent, so a peer that owes no answer is spared. A new
        // connection must also be late with one, since the report may be about its predecessor.
        let now = self.now;
        let is_meant = |peer: &Peer| {
            peer.awaits_answer()
                && (peer.probe_timer.tries > 0 || now >= peer.negotiated.matures_at)
        };
        while let Some(slot) = self.find(to, is_meant) {
            match self.peers[slot as usize].is_open() {
                true => self.fail(slot, PeerFault::Dead),
                false => self.fail_hello(slot),
            }
        }
    }

    fn too_big(&mut self, to: &Path, max_datagram: usize) {
        let size = max_datagram.clamp(wire::MIN_DATAGRAM as usize, u16::MAX.into()) as u32;
        while let Some(slot) = self.find(to, |peer| peer.size.current > size) {
            let peer = &mut self.peers[slot as usize];
            peer.size.limit(size, 0, &peer.round_trip, self.now);
            peer.numbers.must_ask = true;
            self.schedule(slot);
        }
    }
}
