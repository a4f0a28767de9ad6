//! Sends what a peer is due: lost bytes, then new ones, then an acknowledgement or a probe.

use cambric_hal::{Datagram, Full, Instant, View};
use zerocopy::IntoBytes;

use super::ledger::Run;
use super::outbox::{Parts, SendPool};
use super::peer::{Peer, State};
use super::sequence::{MAX_SPANS, Seq};
use super::sessions::Sessions;
use super::wire::{self, Header, WireSpan, flag, kind};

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
            State::Open => {
                let mut turn = Turn { device, pool: &self.send_pool, now: self.now };
                turn.send_all(peer, least, &mut self.counts.retransmits)
            }
            State::Dialling if peer.numbers.must_ask => self.send_hello(device, slot),
            _ => return Ok(()),
        };
        self.stirred.join(&mut self.peers, slot);
        result.inspect_err(|Full| self.ready.join(&mut self.peers, slot))
    }

    /// Tells an open peer that its session is over. If that is lost, it finds out by asking.
    pub(super) fn send_close(&mut self, device: &mut impl Datagram, slot: u32) {
        let peer = &mut self.peers[slot as usize];
        if peer.is_open() {
            let _ =
                Turn { device, pool: &self.send_pool, now: self.now }.send_ack(peer, flag::CLOSE);
        }
    }
}

struct Turn<'a, D> {
    device: &'a mut D,
    pool: &'a SendPool,
    now: Instant,
}

impl<D: Datagram> Turn<'_, D> {
    #[inline]
    fn send_all(
        &mut self,
        peer: &mut Peer,
        least: u32,
        retransmits: &mut usize,
    ) -> Result<(), Full> {
        while may_send(peer) {
            if let Some(lost) = peer.ledger.next_lost() {
                self.resend(peer, lost)?;
                *retransmits += 1;
                continue;
            }
            let (sent, unsent) = (peer.outbox.sent, peer.outbox.unsent());
            let room = peer.session.window - (sent - peer.outbox.acked);
            let len = unsent.min(peer.max_payload()).min(peer.session.window / 2);
            if unsent < least || len > room || !peer.ledger.has_room() {
                break;
            }
            let len = self.send_data(peer, sent, len, false)?;
            peer.outbox.sent += len;
        }
        if peer.numbers.must_ask {
            self.send_ack(peer, flag::ASK)
        } else if peer.echo.due.is_some_and(|due| due <= self.now) {
            self.send_ack(peer, 0)
        } else {
            Ok(())
        }
    }

    #[cold]
    fn resend(&mut self, peer: &mut Peer, lost: Run) -> Result<(), Full> {
        let (next, most) = (peer.ledger.stamp, peer.max_payload());
        let len = self.send_data(peer, lost.offset, lost.len.min(most), true)?;
        peer.congestion.shrink(lost.stamp, next, len, most, &peer.round_trip);
        Ok(())
    }

    /// Sends up to `len` bytes of the stream, and returns how many.
    #[inline(always)]
    fn send_data(
        &mut self,
        peer: &mut Peer,
        offset: Seq,
        len: u32,
        again: bool,
    ) -> Result<u32, Full> {
        let (header, sum);
        let mut parts = Parts::new();
        parts.extend([View::EMPTY]);
        let (len, ends_loan) = peer.outbox.gather(self.pool, offset, len, &mut parts);
        let ask = again || ends_loan || should_ask(peer, len);
        let unlisted = !peer.inbox.spans.is_empty();
        let flags = (u8::from(ask) * flag::ASK) | (u8::from(unlisted) * flag::UNLISTED);
        header = next_header(peer, kind::DATA, flags, offset, len);
        parts[0] = header.as_bytes().into();
        if peer.session.checksums {
            sum = wire::checksum(&parts);
            parts.extend([sum[..].into()]);
        }
        self.send(peer, &header, &parts)?;
        peer.ledger.record(offset, len, again);
        Ok(len)
    }

    fn send_ack(&mut self, peer: &mut Peer, flags: u8) -> Result<(), Full> {
        let header = next_header(peer, kind::ACK, flags, peer.outbox.sent, 0);
        let spans: heapless::Vec<WireSpan, MAX_SPANS> =
            peer.inbox.spans.iter().map(|&span| span.into()).collect();
        let (front, spans) = (header.as_bytes().into(), spans.as_bytes().into());
        if peer.session.checksums {
            self.send(peer, &header, &[front, spans, wire::checksum(&[front, spans])[..].into()])
        } else {
            self.send(peer, &header, &[front, spans])
        }
    }

    #[inline(always)]
    fn send(&mut self, peer: &mut Peer, header: &Header, parts: &[View<'_>]) -> Result<(), Full> {
        self.device.send(peer.path.as_ref().ok_or(Full)?, parts)?;
        let numbers = &mut peer.numbers;
        numbers.sent += 1;
        if header.flags & flag::ASK != 0 {
            (numbers.asked, numbers.must_ask) = ((numbers.sent, Seq(header.stamp.get())), false);
            peer.round_trip.start(numbers.sent, self.now);
        }
        if header.flags & flag::UNLISTED == 0 {
            peer.echo.due = None;
            peer.echo.flags &= !(flag::PROMPT | flag::WHOLE | flag::NO_ROOM);
        }
        Ok(())
    }
}

/// Whether the path has room for another datagram, and the peer a frame.
#[inline]
fn may_send(peer: &Peer) -> bool {
    let (in_flight, numbers) = (peer.ledger.in_flight(), &peer.numbers);
    in_flight == 0
        || in_flight + peer.max_payload() / 2 <= peer.congestion.window
            && numbers.sent - numbers.echoed < peer.session.frames
}

/// Whether waiting for an acknowledgement to ride on the peer's data could stall us.
#[inline]
fn should_ask(peer: &Peer, len: u32) -> bool {
    let (number, stamp) = peer.numbers.asked;
    peer.ledger.stamp + len - stamp >= peer.congestion.window / 4
        || peer.numbers.sent + 1 - number >= peer.session.frames.div_ceil(2)
        || !peer.round_trip.is_known()
        || peer.numbers.must_ask && len == peer.outbox.unsent()
}

#[inline]
fn next_header(peer: &Peer, kind: u8, flags: u8, offset: Seq, len: u32) -> Header {
    Header {
        kind,
        flags: flags | peer.echo.flags,
        echo_number: (peer.echo.number.0 as u16).into(),
        number: (peer.numbers.sent + 1).0.into(),
        session: peer.session.remote_id.into(),
        offset: offset.0.into(),
        stamp: (peer.ledger.stamp + len).0.into(),
        ack: peer.inbox.received.0.into(),
        echo: peer.echo.stamp.0.into(),
    }
}
