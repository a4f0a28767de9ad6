//! Sends what a peer is due: lost bytes, then new ones, then an acknowledgement or a probe.

use cambric_hal::{Datagram, Full, Instant, View};
use zerocopy::IntoBytes;

use super::buffers::Buffers;
use super::connections::{Connections, Counts};
use super::feedback::MEASURES_QUEUE;
use super::inbox::Stored;
use super::outbox::SendPool;
use super::peer::{Numbers, Peer, State};
use super::round_trip::HostDelay;
use super::sequence::Seq;
use super::wire::{self, Header, flag, kind};
use crate::features::SHORT_QUEUES;

/// The most parts in a datagram, its header and checksum included.
const MAX_PARTS: usize = 20;

/// What becomes of new bytes that do not fill a datagram.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tail {
    Send,
    Hold,
}

impl Connections {
    /// Serves the peers that are ready, until the device is full.
    #[inline]
    pub(super) fn transmit_ready(&mut self, device: &mut impl Datagram) {
        while let Some(slot) = self.ready.pop(&mut self.peers) {
            if self.transmit(device, slot, Tail::Send).is_err() {
                break;
            }
        }
    }

    /// Sends all that the windows allow.
    pub(super) fn transmit(
        &mut self,
        device: &mut impl Datagram,
        slot: u32,
        tail: Tail,
    ) -> Result<(), Full> {
        let peer = &mut self.peers[slot as usize];
        let result = match peer.state {
            State::Open => self.turn(device, slot).send_all(tail),
            State::Dialling if peer.numbers.must_ask => self.send_hello(device, slot),
            _ => return Ok(()),
        };
        let peer = &self.peers[slot as usize];
        if peer.congestion.pacer.is_holding(self.now) && peer.has_backlog() {
            self.timers.ring_by(slot, peer.congestion.pacer.deadline());
        }
        self.watch(slot);
        result.inspect_err(|Full| self.ready.join(&mut self.peers, slot))
    }

    /// Tells an open peer that its connection is over. If that is lost, it finds out by asking.
    pub(super) fn send_close(&mut self, device: &mut impl Datagram, slot: u32) {
        if self.peers[slot as usize].is_open() {
            let _ = self.turn(device, slot).send_ack(flag::CLOSE);
        }
    }

    #[inline]
    fn turn<'a, D>(&'a mut self, device: &'a mut D, slot: u32) -> Turn<'a, D> {
        Turn {
            device,
            peer: &mut self.peers[slot as usize],
            pool: &mut self.send_pool,
            reassembly: &self.reassembly,
            counts: &mut self.counts,
            host_delay: &self.host_delay,
            own_flags: self.own_flags,
            now: self.now,
        }
    }
}

struct Turn<'a, D> {
    device: &'a mut D,
    peer: &'a mut Peer,
    pool: &'a mut SendPool,
    reassembly: &'a Buffers<Stored>,
    counts: &'a mut Counts,
    host_delay: &'a HostDelay,
    own_flags: u8,
    now: Instant,
}

impl<D: Datagram> Turn<'_, D> {
    #[inline]
    fn send_all(&mut self, tail: Tail) -> Result<(), Full> {
        while self.peer.has_backlog() {
            let (lost, most) = (self.peer.sent.next_lost(), self.peer.max_payload());
            if lost.is_none() && self.peer.outbox.has_bulk() {
                self.admit_bulk(most);
            }
            let peer = &*self.peer;
            let (offset, len) = match lost {
                Some(lost) => (lost.offset, lost.len),
                None => (peer.outbox.sent, new_bytes(peer, tail, most)),
            };
            match allowance(peer, len, most, self.now) {
                0 => break,
                len => self.send_data(offset, len, most)?,
            }
        }
        if self.peer.numbers.must_ask {
            self.send_ack(flag::ASK)
        } else if self.peer.acks.due.is_some_and(|due| due <= self.now) {
            self.send_ack(0)
        } else {
            Ok(())
        }
    }

    /// Fills as many datagrams with bulk data as can leave now.
    #[inline(never)]
    fn admit_bulk(&mut self, most: u32) {
        let Peer { outbox, congestion, negotiated, path, .. } = &*self.peer;
        let depth = negotiated.frames * most;
        if congestion.could_carry(3 * depth)
            && let Some(path) = path
        {
            self.device.held_back(path, depth as usize);
        }
        let room = (negotiated.window - (outbox.sent - outbox.acked)) / most * most;
        let len = if SHORT_QUEUES { allowance(self.peer, room, most, self.now) } else { u32::MAX };
        self.peer.outbox.admit(self.pool, len);
    }

    /// Sends `len` bytes of the stream, new or lost, in datagrams of `most`.
    #[inline]
    fn send_data(&mut self, offset: Seq, len: u32, most: u32) -> Result<(), Full> {
        let mut header = self.header(kind::DATA, 0, offset);
        let (is_new, peer) = (offset == self.peer.outbox.sent, &mut *self.peer);
        let (mut stretch, mut ends_loan) = (View::EMPTY, false);
        let (mut done, mut result, time) = (0, Ok(()), header.time.get());
        while done < len && result.is_ok() {
            let (mut parts, sum) = (heapless::Vec::<View<'_>, MAX_PARTS>::new(), &mut [0; _]);
            let _ = parts.push(View::EMPTY);
            let (wanted, mut size, mut asks) = (most.min(len - done), 0, false);
            while size < wanted && parts.len() + 1 < MAX_PARTS {
                if stretch.is_empty() {
                    (stretch, ends_loan) = peer.outbox.stretch(self.pool, offset + done + size);
                }
                let part = stretch.take((wanted - size) as usize);
                stretch = stretch.skip(part.len());
                size += part.len() as u32;
                asks |= ends_loan && stretch.is_empty();
                let _ = parts.push(part);
            }
            let stamp = peer.sent.stamp + done + size;
            let is_last = done + size == len;
            asks |= should_ask(peer, stamp) || is_last && (!is_new || peer.numbers.must_ask);
            header.flags = self.own_flags | peer.acks.flags;
            if asks {
                let is_measure =
                    SHORT_QUEUES && size >= most - most / 8 && !self.host_delay.has_rested;
                header.flags |= flag::ASK;
                header.time = (time | (u32::from(is_measure) * MEASURES_QUEUE)).into();
            }
            header.number = (peer.numbers.sent + 1).0.into();
            header.offset = (offset + done).0.into();
            header.stamp = stamp.0.into();
            parts[0] = header.as_bytes().into();
            if peer.negotiated.checksums {
                *sum = wire::checksum(&parts);
                let _ = parts.push(sum[..].into());
            }
            result = send(self.device, peer, &header, &parts).map(|()| done += size);
        }
        if done == 0 {
            return result;
        }
        peer.congestion.pacer.charge(done, most, self.now);
        // Data has no room for a SACK.
        if peer.acks.lost(peer.inbox.received).is_none() {
            peer.acks.due = None;
        }
        if is_new {
            if peer.outbox.acked == offset {
                peer.probe_timer.since = self.now;
            }
            peer.sent.record(offset, done);
            peer.outbox.sent += done;
        } else {
            peer.sent.record_again(offset, done);
            self.counts.retransmits += done.div_ceil(most) as usize;
        }
        result
    }

    #[inline(never)]
    fn send_ack(&mut self, flags: u8) -> Result<(), Full> {
        let header = self.header(kind::ACK, flags, self.peer.outbox.sent);
        let Peer { acks, inbox, negotiated, .. } = self.peer;
        let sack = acks.lost(inbox.received).map(|horizon| inbox.sack(self.reassembly, horizon));
        let mut parts = [header.as_bytes().into(), View::EMPTY, View::EMPTY];
        sack.iter().for_each(|sack| parts[1] = sack.as_bytes().into());
        let sum = negotiated.checksums.then(|| wire::checksum(&parts));
        sum.iter().for_each(|sum| parts[2] = sum[..].into());
        send(self.device, self.peer, &header, &parts).map(|()| self.peer.acks.due = None)
    }

    #[inline]
    fn header(&self, kind: u8, flags: u8, offset: Seq) -> Header {
        let Peer { acks, numbers, negotiated, sent, inbox, .. } = &*self.peer;
        let host_delay = (self.host_delay.nanos + acks.reorder_nanos) >> 10;
        Header {
            kind,
            flags: flags | acks.flags | self.own_flags,
            echo_number: (acks.number.0 as u16).into(),
            number: (numbers.sent + 1).0.into(),
            connection: negotiated.remote_id.into(),
            offset: offset.0.into(),
            stamp: sent.stamp.0.into(),
            ack: inbox.received.0.into(),
            echo: acks.newest.stamp.0.into(),
            time: (self.now.as_nanos() as u32 & !MEASURES_QUEUE).into(),
            echo_time: acks.time.into(),
            host_delay: (host_delay.min(u16::MAX.into()) as u16).into(),
            marks: acks.marks.into(),
        }
    }
}

#[inline]
fn send(
    device: &mut impl Datagram,
    peer: &mut Peer,
    header: &Header,
    parts: &[View<'_>],
) -> Result<(), Full> {
    device.send(peer.path.as_ref().ok_or(Full)?, parts)?;
    let Peer { numbers, acks, .. } = peer;
    numbers.sent += 1;
    if header.flags & flag::ASK != 0 {
        numbers.asked = (numbers.sent, Seq(header.stamp.get()));
        numbers.must_ask = false;
    }
    acks.flags = 0;
    Ok(())
}

/// How many new bytes the peer has room for.
#[inline]
fn new_bytes(peer: &Peer, tail: Tail, most: u32) -> u32 {
    let (unsent, room) =
        (peer.outbox.unsent(), peer.negotiated.window - (peer.outbox.sent - peer.outbox.acked));
    match peer.sent.has_room() {
        true if unsent <= room && tail == Tail::Send => unsent,
        true => unsent.min(room) / most * most,
        false => 0,
    }
}

/// How many of `len` bytes the path has room for, and the peer frames. A short datagram may go
/// beyond cwnd and the pacer by a little, so that it does not wait for bulk data to arrive.
#[inline]
fn allowance(peer: &Peer, len: u32, most: u32, now: Instant) -> u32 {
    let (in_flight, congestion) = (peer.sent.in_flight(), &peer.congestion);
    let frames = peer.negotiated.frames.saturating_sub(peer.numbers.sent - peer.numbers.echoed);
    let datagrams = match len <= most / 4 {
        true => (in_flight < congestion.cwnd + 2 * most).into(),
        false => {
            let unpaced = congestion.cwnd.saturating_sub(in_flight).div_ceil(most);
            unpaced.min(congestion.pacer.allowance(now))
        }
    };
    len.min(datagrams.min(frames.max((in_flight == 0).into())) * most)
}

/// Whether waiting for an acknowledgement to ride on the peer's data could stall us, once the
/// bytes before `stamp` have left.
#[inline]
fn should_ask(peer: &Peer, stamp: Seq) -> bool {
    let Numbers { sent, asked, .. } = peer.numbers;
    stamp - asked.1 >= peer.congestion.ask_every
        || 2 * (sent + 1 - asked.0) >= peer.negotiated.frames
}
