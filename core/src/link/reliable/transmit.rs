//! Sends what a peer is due: lost bytes, then new ones, then an acknowledgement or a probe.

use cambric_hal::{Datagram, Full, Instant, View};
use zerocopy::IntoBytes;

use super::buffers::Buffers;
use super::feedback::MEASURES_QUEUE;
use super::inbox::Stored;
use super::outbox::{Parts, SendPool};
use super::peer::{Peer, State};
use super::round_trip::HostDelay;
use super::sent_map::Run;
use super::sequence::Seq;
use super::sessions::{Counts, Sessions};
use super::wire::{self, Header, flag, kind};

impl Sessions {
    /// Serves the peers that are ready, until the device is full.
    #[inline]
    pub(super) fn transmit_ready(&mut self, device: &mut impl Datagram) {
        while let Some(slot) = self.ready.pop(&mut self.peers) {
            if self.transmit(device, slot, 1).is_err() {
                break;
            }
        }
    }

    /// Sends all that the windows allow, but leaves fewer than `least` new bytes for later.
    pub(super) fn transmit(
        &mut self,
        device: &mut impl Datagram,
        slot: u32,
        least: u32,
    ) -> Result<(), Full> {
        let peer = &mut self.peers[slot as usize];
        let result = match peer.state {
            State::Open => self.turn(device, slot).send_all(least),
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

    /// Tells an open peer that its session is over. If that is lost, it finds out by asking.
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
    fn send_all(&mut self, least: u32) -> Result<(), Full> {
        let most = self.peer.max_payload();
        while self.peer.has_backlog() {
            let lost = self.peer.sent.next_lost();
            if lost.is_none() && self.peer.outbox.has_bulk() && self.peer.outbox.unsent() < most {
                self.admit_bulk(most);
            }
            let (peer, outbox) = (&*self.peer, &self.peer.outbox);
            let len = lost.map_or(outbox.unsent(), |lost| lost.len).min(most);
            let has_room = || {
                outbox.unsent() >= least
                    && outbox.sent - outbox.acked + len <= peer.session.window
                    && peer.sent.has_room()
            };
            if !may_send(peer, len, most, self.now) || lost.is_none() && !has_room() {
                break;
            }
            self.send_data(lost, len, most)?;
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
    fn admit_bulk(&mut self, most: u32) {
        let Peer { outbox, congestion, numbers, session, sent, path, .. } = self.peer;
        let depth = session.frames * most;
        if congestion.could_carry(3 * depth)
            && let Some(path) = path
        {
            self.device.held_back(path, depth as usize);
        }
        if !congestion.pacer.is_holding(self.now) {
            let datagrams = (congestion.cwnd.saturating_sub(sent.in_flight()).div_ceil(most))
                .min(session.frames.saturating_sub(numbers.sent - numbers.echoed))
                .max((sent.in_flight() == 0).into())
                .min((session.window - (outbox.sent - outbox.acked)) / most)
                .min(congestion.pacer.allowance(self.now));
            outbox.admit(self.pool, datagrams * most);
        }
    }

    /// Sends up to `len` bytes of the stream: those that were `lost`, or else new ones.
    #[inline]
    fn send_data(&mut self, lost: Option<Run>, len: u32, most: u32) -> Result<(), Full> {
        let offset = lost.map_or(self.peer.outbox.sent, |lost| lost.offset);
        let (mut header, sum);
        let mut parts = Parts::new();
        parts.extend([View::EMPTY]);
        let (len, ends_loan) = self.peer.outbox.gather(self.pool, offset, len, &mut parts);
        let asks = lost.is_some() || ends_loan || should_ask(self.peer, len);
        header = self.header(kind::DATA, u8::from(asks) * flag::ASK, offset, len);
        if len >= most - most / 8 && !self.host_delay.has_rested {
            header.time |= MEASURES_QUEUE;
        }
        parts[0] = header.as_bytes().into();
        if self.peer.session.checksums {
            sum = wire::checksum(&parts);
            parts.extend([sum[..].into()]);
        }
        send(self.device, self.peer, &header, &parts)?;
        drop(parts);
        let peer = &mut *self.peer;
        peer.congestion.pacer.charge(len, most, self.now);
        if lost.is_some() {
            peer.sent.record_again(offset, len);
            self.counts.retransmits += 1;
            return Ok(());
        }
        if peer.outbox.acked == offset {
            peer.vigil.since = self.now;
        }
        peer.sent.record(offset, len);
        peer.outbox.sent += len;
        Ok(())
    }

    #[inline(never)]
    fn send_ack(&mut self, flags: u8) -> Result<(), Full> {
        let header = self.header(kind::ACK, flags, self.peer.outbox.sent, 0);
        let Peer { acks, inbox, session, .. } = self.peer;
        let sack = acks.lost(inbox.received).map(|horizon| inbox.sack(self.reassembly, horizon));
        let mut parts = [header.as_bytes().into(), View::EMPTY, View::EMPTY];
        sack.iter().for_each(|sack| parts[1] = sack.as_bytes().into());
        let sum = session.checksums.then(|| wire::checksum(&parts));
        sum.iter().for_each(|sum| parts[2] = sum[..].into());
        send(self.device, self.peer, &header, &parts)
    }

    #[inline]
    fn header(&self, kind: u8, flags: u8, offset: Seq, len: u32) -> Header {
        let Peer { acks, numbers, session, sent, inbox, .. } = &*self.peer;
        let host_delay = (self.host_delay.nanos + acks.reorder_nanos).div_ceil(1000);
        Header {
            kind,
            flags: flags | acks.flags | self.own_flags,
            echo_number: (acks.number.0 as u16).into(),
            number: (numbers.sent + 1).0.into(),
            session: session.remote_id.into(),
            offset: offset.0.into(),
            stamp: (sent.stamp + len).0.into(),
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
    let Peer { numbers, acks, inbox, .. } = peer;
    numbers.sent += 1;
    if header.flags & flag::ASK != 0 {
        numbers.asked = (numbers.sent, Seq(header.stamp.get()));
        numbers.must_ask = false;
    }
    acks.flags = 0;
    // Data has no room for a SACK.
    if acks.lost(inbox.received).is_none() || header.kind == kind::ACK {
        acks.due = None;
    }
    Ok(())
}

/// Whether the path has room for `len` more bytes, and the peer a frame. A short datagram may
/// go beyond cwnd and the pacer by a little, so that it does not wait for bulk data to arrive.
#[inline]
fn may_send(peer: &Peer, len: u32, most: u32, now: Instant) -> bool {
    let (in_flight, congestion) = (peer.sent.in_flight(), &peer.congestion);
    let has_frame = peer.numbers.sent - peer.numbers.echoed < peer.session.frames;
    (has_frame || in_flight == 0)
        && match len <= most / 4 {
            true => in_flight < congestion.cwnd + 2 * most,
            false => in_flight < congestion.cwnd && !congestion.pacer.is_holding(now),
        }
}

/// Whether waiting for an acknowledgement to ride on the peer's data could stall us.
#[inline]
fn should_ask(peer: &Peer, len: u32) -> bool {
    let ((number, stamp), cwnd) = (peer.numbers.asked, peer.congestion.cwnd);
    peer.sent.stamp + len - stamp >= (cwnd / 8).max(cwnd.min(16 << 10) / 4)
        || peer.numbers.sent + 1 - number >= peer.session.frames.div_ceil(2)
        || !peer.round_trip.is_known()
        || peer.numbers.must_ask && len == peer.outbox.unsent()
}
