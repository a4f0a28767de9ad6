//! Sends what a peer is due: lost bytes, then new ones, then an acknowledgement or a probe.

use core::hint::cold_path;

use cambric_hal::{Datagram, Full, Instant, Path, SendHints, View};
use heapless::{Vec, VecView};
use zerocopy::IntoBytes;

use super::Reliable;
use super::connections::Connections;
use super::feedback::MEASURES_QUEUE;
use super::outbox::{Outbox, SendPool, Stretch};
use super::peer::{Numbers, Peer, State};
use super::sequence::Seq;
use super::wire::{self, CHECKSUM_LEN, HEADER_LEN, Header, flag, kind};
use crate::features::{FAST_PATHS, SHORT_QUEUES};
use crate::hint::likely;

/// The most parts in a datagram, its header and checksum included.
const MAX_PARTS: usize = 20;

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
        match self.send_next(slot, remainder) {
            Progress::Done => Ok(()),
            progress => self.conclude(slot, remainder, progress),
        }
    }

    /// Sends one run of bytes.
    #[inline(never)]
    fn send_next(&mut self, slot: u32, remainder: Remainder) -> Progress {
        if !likely(self.connections.peers[slot as usize].is_open()) {
            return Progress::Stopped;
        }
        let (offset, len @ 1..) = self.next_run(slot, remainder) else { return Progress::Stopped };
        self.send_run(slot, offset, len)
    }

    /// Sends any further runs and what no data has carried, and sees to it that the rest leaves later.
    #[cfg_attr(feature = "fast-paths", inline(never))]
    fn conclude(
        &mut self,
        slot: u32,
        remainder: Remainder,
        mut progress: Progress,
    ) -> Result<(), Full> {
        while progress == Progress::Made {
            progress = self.send_next(slot, remainder);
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

    /// The offset and the length of the bytes that may leave now, lost or new.
    #[inline]
    fn next_run(&mut self, slot: u32, remainder: Remainder) -> (Seq, u32) {
        let (mut peer, now) = (&mut self.connections.peers[slot as usize], self.connections.now);
        if !likely(peer.sent.is_plain() && !peer.outbox.has_bulk()) {
            if let Some(run) = self.mend_or_admit(slot, remainder) {
                return run;
            }
            peer = &mut self.connections.peers[slot as usize];
        }
        let (unsent, room) = (peer.outbox.unsent(), peer.window_room());
        let len = match likely(unsent <= room && (!FAST_PATHS || remainder == Remainder::Send)) {
            true => unsent,
            false => unsent.min(room) / peer.size.payload * peer.size.payload,
        };
        (peer.outbox.sent, allowance(peer, len, now))
    }

    /// Returns the run that goes in place of new bytes, if any does. Otherwise it fills as many
    /// datagrams with bulk data as can leave now.
    #[cfg_attr(feature = "fast-paths", inline(never))]
    fn mend_or_admit(&mut self, slot: u32, remainder: Remainder) -> Option<(Seq, u32)> {
        let Connections { peers, send_pool, now, .. } = &mut self.connections;
        let peer = &mut peers[slot as usize];
        if let Some(lost) = peer.sent.next_lost() {
            let len = allowance(peer, lost.len, *now);
            peer.numbers.must_ask |= len > 0;
            return Some((lost.offset, len));
        } else if !peer.sent.has_room() {
            return Some((peer.outbox.sent, 0));
        } else if !peer.outbox.has_bulk() || remainder == Remainder::Hold {
            return None;
        }
        let most = peer.size.payload;
        let depth = peer.negotiated.frames * most;
        if peer.congestion.could_carry(3 * depth)
            && let Some(path) = &peer.path
        {
            self.device.held_back(path, depth as usize);
        }
        let room = peer.window_room() / most * most;
        let len = if SHORT_QUEUES { allowance(peer, room, *now) } else { u32::MAX };
        // Its sender waits for the acknowledgement of a payload's end.
        peer.numbers.must_ask |= peer.outbox.admit(send_pool, len);
        None
    }

    /// Sends `len` bytes of the stream in full datagrams, and one for the rest.
    #[inline]
    fn send_run(&mut self, slot: u32, offset: Seq, len: u32) -> Progress {
        let mut header = self.connections.header(slot, kind::DATA, offset);
        let Connections { peers, send_pool, counts, host_delay, own_flags, now, .. } =
            &mut self.connections;
        let peer = &mut peers[slot as usize];
        let Peer { outbox, numbers, acks, size, negotiated, congestion, path: Some(path), .. } =
            peer
        else {
            return Progress::Stopped;
        };
        let mut left = len;
        let mut stretch = if FAST_PATHS {
            outbox.stretch(send_pool, offset)
        } else {
            Stretch { bytes: View::EMPTY, is_lent: false }
        };
        loop {
            let mut taken = size.payload.min(left);
            let stamp = Seq(header.stamp.get()) + taken;
            let must_ask = numbers.must_ask && taken == left;
            let asks =
                must_ask || should_ask(numbers, stamp, congestion.ask_every, negotiated.frames);
            header.stamp = stamp.0.into();
            if !likely(!asks) {
                let is_full = taken >= size.payload - size.payload / 8;
                let measures = SHORT_QUEUES && is_full && !host_delay.has_rested();
                header.flags |= flag::ASK;
                header.time |= u32::from(measures) * MEASURES_QUEUE;
            }
            let payload = stretch.bytes.take(taken as usize);
            let outcome = if FAST_PATHS
                && likely(payload.len() == taken as usize && !negotiated.checksums)
            {
                let hints = SendHints { may_hold: stretch.is_lent, may_spread: !asks };
                let header: &[u8; HEADER_LEN] = zerocopy::transmute_ref!(&header);
                // SAFETY: a loan is returned only once the device holds no payload from before its end.
                #[allow(unsafe_code)]
                unsafe {
                    self.device.send_data(path, header, payload, hints)
                }
            } else {
                let way = Way { device: &mut self.device, path, checksums: negotiated.checksums };
                way.send_pieces(outbox, send_pool, &mut header, taken).map(|sent| taken = sent)
            };
            if outcome.is_err() {
                cold_path();
                break;
            }
            numbers.sent += 1;
            acks.flags = 0;
            if asks {
                numbers.asked = (numbers.sent, Seq(header.stamp.get()));
                numbers.must_ask &= !must_ask;
                header.time &= !MEASURES_QUEUE;
            }
            left -= taken;
            if left == 0 {
                break;
            }
            header.flags = *own_flags;
            header.number = (numbers.sent + 1).0.into();
            header.offset = (Seq(header.offset.get()) + taken).0.into();
            stretch.bytes = stretch.bytes.skip(taken as usize);
            if FAST_PATHS && stretch.bytes.is_empty() {
                stretch = outbox.stretch(send_pool, Seq(header.offset.get()));
            }
        }
        let done = len - left;
        if done == 0 {
            return Progress::Refused;
        }
        peer.congestion.pacer.charge(done, peer.size.payload, *now);
        // Data has no room for a SACK.
        if peer.acks.lost(peer.inbox.received).is_none() {
            peer.acks.due = None;
        }
        if likely(offset == peer.outbox.sent) {
            if peer.outbox.acked == offset {
                peer.probe_timer.since = *now;
            }
            peer.sent.record(done);
            peer.outbox.sent += done;
        } else {
            peer.sent.record_again(offset, done, peer.outbox.sent);
            counts.retransmits += done.div_ceil(peer.size.payload) as usize;
        }
        let is_done =
            !peer.has_backlog() && peer.acks.due.is_none() && peer.probe_timer.due.is_some();
        match left {
            0 if FAST_PATHS && likely(is_done) => Progress::Done,
            0 => Progress::Made,
            _ => Progress::Refused,
        }
    }

    /// Sends a datagram without data. The connection must be open.
    #[inline(never)]
    pub(super) fn send_ack(&mut self, slot: u32, flags: u8) -> Result<(), Full> {
        let offset = self.connections.peers[slot as usize].outbox.sent;
        let mut header = self.connections.header(slot, kind::ACK, offset);
        header.flags |= flags;
        let Connections { peers, reassembly, .. } = &mut self.connections;
        let Peer { acks, inbox, negotiated, numbers, sent, path, .. } = &mut peers[slot as usize];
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
            let Stretch { bytes, .. } = outbox.stretch(pool, Seq(header.offset.get()) + taken);
            let part = bytes.take((len - taken) as usize);
            taken += part.len() as u32;
            let _ = parts.push(part);
        }
        header.stamp = header.stamp.get().wrapping_sub(len - taken).into();
        parts[0] = header.as_bytes().into();
        self.send(&mut parts, sum).map(|()| taken)
    }
}

impl Connections {
    /// The header of a peer's next datagram, as if that had no bytes.
    #[inline]
    fn header(&self, slot: u32, kind: u8, offset: Seq) -> Header {
        let Peer { acks, numbers, negotiated, sent, inbox, .. } = &self.peers[slot as usize];
        let host_delay = (self.host_delay.nanos(self.now) + acks.reorder_nanos) >> 10;
        Header {
            kind,
            flags: acks.flags | self.own_flags,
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

/// How many of `len` bytes the path has room for, and the peer frames. A short datagram may go
/// beyond cwnd and the pacer by a little, so that it does not wait for bulk data to arrive.
#[inline]
fn allowance(peer: &Peer, len: u32, now: Instant) -> u32 {
    let (in_flight, congestion, most) =
        (peer.sent.in_flight(), &peer.congestion, peer.size.payload);
    let outstanding = peer.numbers.sent - peer.numbers.echoed;
    let frames = match likely(outstanding < peer.negotiated.frames) {
        true => peer.negotiated.frames - outstanding,
        false if in_flight == 0 => 1,
        false => return 0,
    };
    if len <= most / 4 {
        return if likely(in_flight < congestion.cwnd + 2 * most) { len } else { 0 };
    }
    let unpaced = congestion.cwnd.saturating_sub(in_flight).div_ceil(most);
    len.min(unpaced.min(congestion.pacer.allowance(now)).min(frames) * most)
}

/// Whether waiting for an acknowledgement to ride on the peer's data could stall us, once the
/// bytes before `stamp` have left.
#[inline]
fn should_ask(numbers: &Numbers, stamp: Seq, every: u32, frames: u32) -> bool {
    stamp - numbers.asked.1 >= every || 2 * (numbers.sent + 1 - numbers.asked.0) >= frames
}
