//! Takes the datagrams of open connections: their acknowledgements, then their bytes.

use cambric_hal::{DatagramSink, Path, PeerFault, PeerSlot, Sink, View, ViewMut};
use zerocopy::FromBytes;

use super::acks::ACK_DELAY;
use super::connections::Connections;
use super::handshake::slot_of;
use super::peer::Peer;
use super::reader::Outlet;
use super::sequence::Seq;
use super::wire::{self, HEADER_LEN, Header, Pair, flag, kind};
use crate::features::FAST_PATHS;

/// A datagram that this many have overtaken is dropped, before its offset can wrap around.
const MAX_OVERTAKERS: u32 = 1 << 14;

/// Where a datagram's bytes go when they are the next in their stream.
pub(super) trait Consumer {
    /// Whether datagrams are read soon after they arrive.
    const IS_PROMPT: bool;

    /// Delivers them, or returns `false` if they must be stored.
    fn consume(&mut self, connections: &mut Connections, slot: u32, bytes: View<'_>) -> bool;

    /// As [`Connections::take_train`].
    fn take_train(&mut self, _: &mut Connections, _leader: &[u8], _rest: &[u8]) -> Option<usize> {
        None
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

    #[inline]
    fn consume(&mut self, connections: &mut Connections, slot: u32, bytes: View<'_>) -> bool {
        let peer = &mut connections.peers[slot as usize];
        let assembly = &mut connections.assembly;
        let mut outlet = Outlet { slot: PeerSlot(slot), sink: *self, assembly };
        let fed = peer.reader.feed(bytes, &mut outlet);
        peer.inbox.pass(bytes.len() as u32);
        if fed.is_err() {
            connections.condemn(slot);
        } else if peer.inbox.has_stored() {
            connections.deliver_stored(slot, *self);
        }
        true
    }

    fn take_train(
        &mut self,
        connections: &mut Connections,
        leader: &[u8],
        rest: &[u8],
    ) -> Option<usize> {
        connections.take_train(leader, rest, *self)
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

    fn consume(&mut self, _: &mut Connections, _: u32, _: View<'_>) -> bool {
        false
    }
}

pub(super) struct Reception<'a, C> {
    pub(super) connections: &'a mut Connections,
    pub(super) consumer: C,
    pub(super) arrivals: usize,
}

impl<C: Consumer> DatagramSink for Reception<'_, C> {
    #[inline]
    fn datagram(&mut self, from: &Path, datagram: &[u8]) {
        self.arrivals += 1;
        let used = match Header::ref_from_prefix(datagram) {
            Ok((header, _)) if matches!(header.kind, kind::DATA | kind::ACK) => {
                self.connections.receive(from, header, datagram, &mut self.consumer)
            }
            _ => self.connections.receive_greeting(from, datagram),
        };
        self.connections.counts.dropped += usize::from(used.is_none());
    }

    #[inline]
    fn datagrams(&mut self, from: &Path, mut bytes: &[u8], len: usize) {
        while let Some(leader) =
            bytes.split_off(..len.max(1).min(bytes.len())).filter(|it| !it.is_empty())
        {
            self.datagram(from, leader);
            if bytes.len() >= leader.len() {
                let count = self.consumer.take_train(self.connections, leader, bytes).unwrap_or(0);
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
        // The report answers something that we sent, so a peer that owes no answer is spared.
        while let Some(slot) = self.connections.find(to, Peer::awaits_answer) {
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
            peer.size.limit(size, connections.now);
            peer.numbers.must_ask = true;
            connections.ready.join(&mut connections.peers, slot);
        }
    }
}

impl Connections {
    /// `None` means that the datagram was of no use.
    #[inline]
    pub(super) fn receive<C: Consumer>(
        &mut self,
        from: &Path,
        header: &Header,
        datagram: &[u8],
        consumer: &mut C,
    ) -> Option<()> {
        let (connection, now, window) = (header.connection.get(), self.now, self.window);
        let slot = slot_of(connection);
        let Some(peer) = self.live(slot).filter(|peer| peer.negotiated.local_id == connection)
        else {
            if header.flags & flag::CLOSE == 0 {
                self.admission.disown(from, connection);
            }
            return None;
        };
        peer.is_open().then_some(())?;
        let body = if peer.negotiated.checksums { wire::verified(datagram)? } else { datagram };
        let (bytes, sack) = match body.get(HEADER_LEN..)? {
            bytes if header.kind == kind::DATA => (bytes, &[][..]),
            sack => (&[][..], <[Pair]>::ref_from_bytes(sack).ok()?),
        };
        let [number, stamp, offset] =
            [header.number, header.stamp, header.offset].map(|it| Seq(it.get()));
        let (end, received) = (offset + bytes.len() as u32, peer.inbox.received);
        (end - received <= window || received - end <= window).then_some(())?;
        if number > peer.acks.number {
            let is_plain = FAST_PATHS && header.kind == kind::DATA && header.flags & flag::ASK == 0;
            if !is_plain || peer.is_news(header) {
                self.take_acknowledgement(slot, header, sack)?;
            }
            let peer = &mut self.peers[slot as usize];
            peer.acks.advance(number, stamp, offset, bytes.len() as u32);
            peer.acks.flags |= u8::from(datagram.len() == peer.size.agreed as usize) * flag::WHOLE;
            // A dialler that a NAT has moved hears nothing, and so it soon asks.
            if !is_plain && peer.negotiated.accepted && peer.path.as_ref() != Some(from) {
                self.set_path(slot, Some(*from));
            }
        } else if !(1..MAX_OVERTAKERS).contains(&(peer.acks.number - number)) {
            return None;
        } else if end > received && !bytes.is_empty() {
            peer.acks.note_late(stamp);
        }
        let used = self.take_bytes(slot, offset, bytes.into(), consumer);
        let acks = &mut self.peers[slot as usize].acks;
        if header.flags & (flag::ASK | flag::CLOSE) != 0 {
            self.answer(slot, header, C::IS_PROMPT);
        } else if !bytes.is_empty() && acks.due.is_none() {
            acks.due = Some(ACK_DELAY.after(now));
            self.timers.ring_by(slot, ACK_DELAY.after(now));
        }
        if self.peers[slot as usize].acks.has_new_gap {
            self.note_gap(slot);
        }
        used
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
        self.ready.join(&mut self.peers, slot);
    }

    #[cold]
    fn note_gap(&mut self, slot: u32) {
        let acks = &mut self.peers[slot as usize].acks;
        acks.start_reorder_timer(self.now);
        self.timers.ring_by(slot, acks.deadline(self.now));
    }

    #[inline]
    fn take_bytes<C: Consumer>(
        &mut self,
        slot: u32,
        mut offset: Seq,
        mut bytes: View<'_>,
        consumer: &mut C,
    ) -> Option<()> {
        if bytes.is_empty() {
            return Some(());
        }
        let peer = &mut self.peers[slot as usize];
        peer.probe_timer.heard = true;
        if offset < peer.inbox.received {
            bytes = bytes.skip((peer.inbox.received - offset) as usize);
            offset = Some(peer.inbox.received).filter(|_| !bytes.is_empty())?;
        }
        if peer.inbox.is_next(offset) && consumer.consume(self, slot, bytes) {
            return Some(());
        }
        self.store(slot, offset, bytes, C::IS_PROMPT)
    }

    #[inline(never)]
    fn store(&mut self, slot: u32, offset: Seq, bytes: View<'_>, is_prompt: bool) -> Option<()> {
        let peer = &mut self.peers[slot as usize];
        let is_deliverable = offset == peer.inbox.received;
        let is_stored = peer.inbox.store(&mut self.reassembly, self.window, offset, bytes);
        peer.acks.has_new_gap |= !is_stored && is_prompt;
        peer.acks.is_stalled |= !is_stored && !is_prompt;
        if is_deliverable || peer.acks.is_stalled {
            self.news.join(&mut self.peers, slot);
        }
        is_stored.then_some(())
    }

    /// Delivers the bytes that had to wait for a gap to close, or for a poll.
    pub(super) fn deliver_stored(&mut self, slot: u32, sink: &mut impl Sink) {
        let Peer { inbox, reader, acks, .. } = &mut self.peers[slot as usize];
        let mut outlet = Outlet { slot: PeerSlot(slot), sink, assembly: &mut self.assembly };
        let mut fed = Ok(());
        inbox.drain(&mut self.reassembly, |bytes| fed = reader.feed(bytes, &mut outlet));
        if core::mem::take(&mut acks.is_stalled) {
            acks.has_new_gap = true;
            self.note_gap(slot);
        }
        if fed.is_err() {
            self.condemn(slot);
        }
    }

    fn condemn(&mut self, slot: u32) {
        self.counts.dropped += 1;
        self.fail(slot, PeerFault::Misbehaved);
    }
}
