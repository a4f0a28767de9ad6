//! Sends what a peer is due: lost bytes, then new ones, then an acknowledgement or a probe.

use cambric_hal::{Datagram, Full, Instant, Path, Run, View};
use heapless::{Vec, VecView};
use zerocopy::IntoBytes;

use super::Reliable;
use super::connections::Connections;
use super::cutter::Cutter;
use super::feedback::MEASURES_QUEUE;
use super::outbox::{Outbox, SendPool};
use super::peer::{Peer, State};
use super::sequence::Seq;
use super::wire::{self, CHECKSUM_LEN, Header, flag, kind};
use crate::features::{FAST_PATHS, SHORT_QUEUES};
use crate::hint::likely;

/// The most parts in a datagram, its header and checksum included.
const MAX_PARTS: usize = 20;
/// A datagram is short if it has at most this part of the bytes that it could.
const SHORT_PART: u32 = 4;

/// What becomes of new bytes that do not fill a datagram.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Remainder {
    Send,
    Hold,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Progress {
    /// All has been sent, and the probe timer runs.
    Done,
    Made,
    /// Nothing may leave.
    Stopped,
    /// The device is full.
    Refused,
}

impl<D: Datagram> Reliable<D> {
    /// Serves the peers that are ready, until the device is full.
    #[inline]
    pub(super) fn transmit_ready(&mut self) {
        while let Some(slot) = self.connections.ready.pop(&mut self.connections.peers) {
            if self.transmit(slot, Remainder::Send).is_err() {
                break;
            }
        }
    }

    /// Sends all that the windows allow.
    #[inline]
    pub(super) fn transmit(&mut self, slot: u32, remainder: Remainder) -> Result<(), Full> {
        let is_short = FAST_PATHS && remainder == Remainder::Send;
        match if is_short { self.send_next::<true>(slot, remainder) } else { Progress::Made } {
            Progress::Done => Ok(()),
            progress => self.conclude(slot, remainder, progress),
        }
    }

    /// Sends the lost or new bytes that may leave now, in full datagrams and one for the rest.
    ///
    /// With `IS_SHORT` it sends only what is all in one short datagram, and so has no loops.
    #[inline(never)]
    fn send_next<const IS_SHORT: bool>(&mut self, slot: u32, remainder: Remainder) -> Progress {
        let Self { device, connections, .. } = self;
        let Connections { peers, send_pool, counts, host_delay, own_flags, now, .. } = connections;
        let peer = &mut peers[slot as usize];
        if !likely(peer.is_open()) {
            return Progress::Stopped;
        }
        let is_plain = likely(peer.sent.is_plain() && !peer.outbox.has_bulk());
        let (offset, len, stretch) = if IS_SHORT {
            match peer.outbox.unsent_in_tail() {
                Some(bytes) if likely(is_plain && peer.may_send_short(bytes.len() as u32)) => {
                    (peer.outbox.sent, bytes.len() as u32, bytes)
                }
                _ => return Progress::Made,
            }
        } else {
            let other = (!is_plain).then(|| peer.mend_or_admit(device, send_pool, remainder, *now));
            match other.flatten().unwrap_or_else(|| peer.new_bytes(remainder, *now)) {
                (_, 0) => return Progress::Stopped,
                (offset, len) => (offset, len, View::EMPTY),
            }
        };
        let header = &mut peer.header(kind::DATA, offset, *own_flags, *now);
        let Peer {
            ref outbox,
            ref mut numbers,
            ref size,
            ref negotiated,
            ref congestion,
            path: Some(ref path),
            ..
        } = *peer
        else {
            return Progress::Stopped;
        };
        let mut cutter = Cutter::<IS_SHORT> {
            header,
            len: 0,
            left: len,
            stretch,
            outbox,
            pool: send_pool,
            numbers,
            most: size.payload,
            ask_every: (congestion.ask_every, negotiated.frames),
            own_flags: *own_flags,
            is_time_fresh: !host_delay.has_rested(),
        };
        cutter.cut();
        let left = loop {
            if FAST_PATHS && !IS_SHORT {
                cutter.stretch = outbox.stretch(send_pool, cutter.offset());
            }
            let is_together = IS_SHORT || cutter.stretch.len() >= cutter.len as usize;
            let outcome = if FAST_PATHS && likely(is_together && !negotiated.checksums) {
                // SAFETY: a buffer or a loan is let go of only once the device holds no payload
                // from before it was acknowledged.
                #[allow(unsafe_code)]
                unsafe {
                    device.send_run(path, &mut cutter)
                }
            } else {
                let way = Way { device, path, checksums: negotiated.checksums };
                way.send_pieces(outbox, send_pool, cutter.header, cutter.len).map(|len| {
                    cutter.len = if IS_SHORT { cutter.len } else { len };
                    cutter.advance();
                })
            };
            if IS_SHORT || cutter.left == 0 || outcome.is_err() {
                break cutter.left;
            }
        };
        if !likely(left == 0) && (IS_SHORT || left == len) {
            return Progress::Refused;
        }
        let done = len - left;
        peer.congestion.pacer.charge(done, peer.size.payload, *now);
        peer.acks.flags = 0;
        // Data has no room for a SACK.
        let owes_sack = peer.acks.lost(peer.inbox.received).is_some();
        if likely(!owes_sack) {
            peer.acks.due = None;
        }
        if IS_SHORT || offset == peer.outbox.sent {
            if peer.outbox.acked == offset {
                peer.probe_timer.since = *now;
            }
            peer.sent.record(done);
            peer.outbox.sent += done;
        } else {
            peer.sent.record_again(offset, done, peer.outbox.sent);
            counts.retransmits += done.div_ceil(peer.size.payload) as usize;
        }
        match left {
            0 if IS_SHORT && likely(!owes_sack && peer.probe_timer.due.is_some()) => Progress::Done,
            0 => Progress::Made,
            _ => Progress::Refused,
        }
    }

    /// Sends any further runs and what no data has carried, and sees to it that the rest leaves later.
    #[cfg_attr(feature = "fast-paths", inline(never))]
    fn conclude(
        &mut self,
        slot: u32,
        remainder: Remainder,
        mut progress: Progress,
    ) -> Result<(), Full> {
        self.connections.stir();
        while progress == Progress::Made && self.connections.peers[slot as usize].has_backlog() {
            progress = self.send_next::<false>(slot, remainder);
        }
        let (peer, now) = (&self.connections.peers[slot as usize], self.connections.now);
        let result = match peer.state {
            _ if progress == Progress::Refused => Err(Full),
            State::Open if peer.numbers.must_ask => self.send_ack(slot, flag::ASK),
            State::Open if peer.acks.due.is_some_and(|due| due <= now) => self.send_ack(slot, 0),
            State::Open => Ok(()),
            State::Dialling if peer.numbers.must_ask => {
                self.connections.send_hello(&mut self.device, slot)
            }
            _ => return Ok(()),
        };
        let Connections { peers, timers, ready, .. } = &mut self.connections;
        let peer = &peers[slot as usize];
        if peer.congestion.pacer.is_holding(now) && peer.has_backlog() {
            timers.ring_by(slot, peer.congestion.pacer.deadline());
        }
        if result.is_err() {
            ready.join(peers, slot);
        }
        self.connections.watch(slot);
        result
    }

    /// Sends a datagram without data. The connection must be open.
    #[inline(never)]
    pub(super) fn send_ack(&mut self, slot: u32, flags: u8) -> Result<(), Full> {
        let Connections { peers, reassembly, own_flags, now, .. } = &mut self.connections;
        let peer = &mut peers[slot as usize];
        let header = peer.header(kind::ACK, peer.outbox.sent, *own_flags | flags, *now);
        let Peer { acks, inbox, negotiated, numbers, sent, path, .. } = peer;
        let sack = acks.lost(inbox.received).map(|horizon| inbox.sack(reassembly, horizon));
        let sum = &mut [0; _];
        let mut parts = Vec::<View<'_>, 3>::new();
        let _ = parts.push(header.as_bytes().into());
        sack.iter().for_each(|sack| _ = parts.push(sack.as_bytes().into()));
        let path = path.as_ref().ok_or(Full)?;
        let way = Way { device: &mut self.device, path, checksums: negotiated.checksums };
        way.send(&mut parts, sum)?;
        drop(parts);
        numbers.sent += 1;
        if flags & flag::ASK != 0 {
            numbers.asked = (numbers.sent, sent.stamp);
            numbers.must_ask = false;
        }
        acks.flags = 0;
        acks.due = None;
        Ok(())
    }
}

/// Where a connection's datagrams go.
struct Way<'a, D> {
    device: &'a mut D,
    path: &'a Path,
    checksums: bool,
}

impl<D: Datagram> Way<'_, D> {
    /// Sends `parts`, and their checksum from `sum` if the connection has those.
    fn send<'a>(
        self,
        parts: &mut VecView<View<'a>>,
        sum: &'a mut [u8; CHECKSUM_LEN],
    ) -> Result<(), Full> {
        if self.checksums {
            *sum = wire::checksum(parts);
            let _ = parts.push(sum[..].into());
        }
        self.device.send(self.path, parts)
    }

    /// Sends a datagram of up to `len` bytes that may lie in several places. Returns how many it took.
    #[cfg_attr(feature = "fast-paths", inline(never))]
    fn send_pieces(
        self,
        outbox: &Outbox,
        pool: &SendPool,
        header: &mut Header,
        len: u32,
    ) -> Result<u32, Full> {
        let (sum, mut taken) = (&mut [0; _], 0);
        let mut parts = Vec::<View<'_>, MAX_PARTS>::new();
        let _ = parts.push(View::EMPTY);
        while taken < len && parts.len() + 1 < MAX_PARTS {
            let bytes = outbox.stretch(pool, Seq(header.offset.get()) + taken);
            let part = bytes.take((len - taken) as usize);
            taken += part.len() as u32;
            let _ = parts.push(part);
        }
        header.stamp = header.stamp.get().wrapping_sub(len - taken).into();
        parts[0] = header.as_bytes().into();
        self.send(&mut parts, sum).map(|()| taken)
    }
}

impl Peer {
    /// The offset and the length of the new bytes that may leave now.
    #[inline]
    fn new_bytes(&self, remainder: Remainder, now: Instant) -> (Seq, u32) {
        let (unsent, room) = (self.outbox.unsent(), self.window_room());
        let len = match likely(unsent <= room && (!FAST_PATHS || remainder == Remainder::Send)) {
            true => unsent,
            false => unsent.min(room) / self.size.payload * self.size.payload,
        };
        (self.outbox.sent, self.allowance(len, now))
    }

    /// Whether `len` new bytes are a short datagram that may leave now.
    #[inline]
    fn may_send_short(&self, len: u32) -> bool {
        len <= self.size.payload / SHORT_PART
            && len <= self.window_room()
            && self.frames_left() != 0
            && self.has_room_for_short()
    }

    /// A short datagram may go beyond cwnd and the pacer by a little, so that it does not wait for
    /// bulk data to arrive.
    #[inline]
    fn has_room_for_short(&self) -> bool {
        likely(self.sent.in_flight() < self.congestion.cwnd + 2 * self.size.payload)
    }

    /// How many more datagrams the peer's device has room for.
    #[inline]
    fn frames_left(&self) -> u32 {
        let outstanding = self.numbers.sent - self.numbers.echoed;
        match likely(outstanding < self.negotiated.frames) {
            true => self.negotiated.frames - outstanding,
            false => (self.sent.in_flight() == 0).into(),
        }
    }

    /// How many of `len` bytes the path has room for, and the peer frames.
    #[inline]
    fn allowance(&self, len: u32, now: Instant) -> u32 {
        let (congestion, most) = (&self.congestion, self.size.payload);
        let datagrams = if len <= most / SHORT_PART {
            self.has_room_for_short().into()
        } else {
            let unpaced = congestion.cwnd.saturating_sub(self.sent.in_flight()).div_ceil(most);
            unpaced.min(congestion.pacer.allowance(now))
        };
        len.min(datagrams.min(self.frames_left()) * most)
    }

    /// Returns the range that goes in place of new bytes, if any does. Otherwise it fills as many
    /// datagrams with bulk data as can leave now.
    #[cfg_attr(feature = "fast-paths", inline(never))]
    fn mend_or_admit(
        &mut self,
        device: &mut impl Datagram,
        pool: &mut SendPool,
        remainder: Remainder,
        now: Instant,
    ) -> Option<(Seq, u32)> {
        if let Some(lost) = self.sent.next_lost() {
            let len = self.allowance(lost.len, now);
            self.numbers.must_ask |= len > 0;
            return Some((lost.offset, len));
        } else if !self.sent.has_room() {
            return Some((self.outbox.sent, 0));
        } else if !self.outbox.has_bulk() || remainder == Remainder::Hold {
            return None;
        }
        let most = self.size.payload;
        let depth = self.negotiated.frames * most;
        if self.congestion.could_carry(3 * depth)
            && let Some(path) = &self.path
        {
            device.held_back(path, depth as usize);
        }
        let room = self.window_room() / most * most;
        let len = if SHORT_QUEUES { self.allowance(room, now) } else { u32::MAX };
        // Its sender waits for the acknowledgement of a payload's end.
        self.numbers.must_ask |= self.outbox.admit(pool, len);
        None
    }

    /// The header of its next datagram, as if that had no bytes.
    #[inline]
    fn header(&self, kind: u8, offset: Seq, flags: u8, now: Instant) -> Header {
        let Self { acks, numbers, negotiated, sent, inbox, .. } = self;
        Header {
            kind,
            flags: acks.flags | flags,
            echo_number: (acks.number.0 as u16).into(),
            number: (numbers.sent + 1).0.into(),
            connection: negotiated.remote_id.into(),
            offset: offset.0.into(),
            stamp: sent.stamp.0.into(),
            ack: inbox.received.0.into(),
            echo: acks.newest.stamp.0.into(),
            time: (now.as_nanos() as u32 & !MEASURES_QUEUE).into(),
            answer: acks.answer,
        }
    }
}
