//! Makes a lossy [`Datagram`] device reliable.
//!
//! Packets to a peer are framed into one ordered stream of bytes, and the stream is cut into
//! datagrams wherever they are full. So small packets share a datagram, large ones span several,
//! and lost bytes can be sent again in a smaller size.
//!
//! A bulk payload is sent, and sent again, from the user's buffer, so it is copied once at each
//! end. Any other packet is first copied into a buffer that it is sent and resent from, so that
//! its sender need not wait for the peer.

mod acks;
mod buffers;
mod config;
mod congestion;
mod connections;
mod cutter;
mod feedback;
mod handshake;
mod inbox;
mod line;
mod liveness;
mod loan;
mod nanos;
mod outbox;
mod pacer;
mod path_size;
mod peer;
mod reader;
mod receive;
mod round_trip;
mod sent_map;
mod sequence;
mod shuffle;
mod tail;
mod timers;
mod train;
mod transmit;
mod wire;

use cambric_hal::{
    Address, Capabilities, Datagram, Device, Error, Full, Instant, Lent, MemorySource, PeerFault,
    PeerSlot, Policy, Route, Sink, Token, View, Wait,
};

pub use self::config::ReliableConfig;
use self::connections::Connections;
use self::line::Duty;
use self::loan::Loan;
use self::nanos::Nanos;
use self::peer::{Peer, State};
use self::receive::{Reception, Storing};
use self::transmit::Remainder;
use self::wire::flag;
use super::handshake::Ways;
use crate::features::{FAST_PATHS, GROWTH, LOANS};
use crate::hint::likely;
use crate::storage::Supply;

/// Queued bytes leave without waiting for a flush once there are this many.
const BURST: u32 = 64 << 10;
/// A peer may have this many bytes waiting for its cwnd, or as many as that, in shared buffers.
const BACKLOG: u32 = 256 << 10;
/// How soon to try again when the device was full.
const DEVICE_RETRY: Nanos = Nanos::micros(50);

/// A reliable, ordered [`Device`] on top of a lossy [`Datagram`] device.
///
/// It acknowledges selectively, resends what is lost, adapts to congestion and to the path's
/// MTU, notices dead peers, and admits only peers that have its full address or the job's key. Its memory is
/// [bounded](Self::footprint), and its buffers are taken as they are needed.
pub struct Reliable<D> {
    device: D,
    connections: Connections,
    name: &'static str,
    /// Whether [`tend`](Self::tend) took datagrams since the last poll.
    tended: bool,
    polls: u64,
}

impl<D: Datagram> Reliable<D> {
    /// The most bytes that a link takes from an arena.
    pub const fn footprint(config: &ReliableConfig) -> usize {
        Connections::footprint(config)
    }

    /// Wraps `device`, which must carry datagrams of at least 512 bytes.
    pub fn new(
        source: &'static dyn MemorySource,
        device: D,
        config: &ReliableConfig,
    ) -> Result<Self, Error> {
        config.check()?;
        let limits = device.limits();
        if limits.max_datagram < wire::MIN_DATAGRAM as usize {
            return Err(Error::Unsupported("a device whose datagrams are below 512 bytes"));
        }
        let name = limits.name;
        Supply::build(source, |supply| {
            let connections = Connections::reserve(supply, config, limits);
            Self { device, connections, name, tended: false, polls: 1 }
        })
    }

    /// The device underneath.
    pub fn datagram(&self) -> &D {
        &self.device
    }

    /// The device underneath. Polling it directly loses datagrams, which are sent again.
    pub fn datagram_mut(&mut self) -> &mut D {
        &mut self.device
    }

    /// Does what a poll does while the engine is away: answers probes, acknowledges and resends.
    /// What arrives is kept for the next poll, as far as the receive buffers go.
    ///
    /// Returns whether that poll has something to report. Call this from a timer or another
    /// thread, and a program that computes for minutes is not taken for dead.
    pub fn tend(&mut self, now: Instant, budget: usize) -> bool {
        let mut left = budget;
        self.connections.note_poll(now);
        self.transmit_ready();
        loop {
            let mut storing = Storing { connections: &mut self.connections, arrivals: 0 };
            self.polls += 1;
            self.device.poll(now, left, &mut storing);
            let arrivals @ 1.. = storing.arrivals else { break };
            self.tended = true;
            left = left.saturating_sub(arrivals);
            self.transmit_ready();
            if left == 0 {
                break;
            }
        }
        self.connections.run_timers();
        self.finish();
        self.tended || self.connections.has_news()
    }

    /// As [`prepare_wait`](Device::prepare_wait), for whoever [tends](Self::tend) the link. What
    /// only a poll can deal with does not keep that one awake.
    pub fn prepare_rest(&mut self) -> Wait {
        self.finish();
        self.connections.host_delay.note_rest();
        let due = match self.connections.ready.is_empty() {
            true => self.connections.timers.next(),
            false => DEVICE_RETRY.after(self.connections.now),
        };
        self.device.prepare_wait().min(Wait::Until(due))
    }

    /// Whether a packet that was accepted for `peer` has yet to leave.
    #[inline]
    pub fn has_unsent(&self, peer: PeerSlot) -> bool {
        self.connections.peers.get(peer.0 as usize).is_some_and(|peer| peer.outbox.unsent() != 0)
    }

    /// Whether every connected peer has acknowledged all that was accepted for it.
    pub fn is_drained(&self) -> bool {
        self.connections.peers.iter().all(|peer| !peer.is_open() || peer.outbox.queued() == 0)
    }

    /// Does what has come up between two polls.
    #[cfg_attr(feature = "fast-paths", inline(never))]
    fn catch_up(&mut self, sink: &mut impl Sink) {
        if core::mem::take(&mut self.tended) {
            self.connections.report(&mut self.device, sink);
        }
        self.transmit_ready();
    }

    #[cfg_attr(feature = "fast-paths", inline(never))]
    fn do_chores(&mut self, sink: &mut impl Sink) {
        self.connections.run_timers();
        if !FAST_PATHS || self.connections.has_chores() {
            self.connections.report(&mut self.device, sink);
            self.finish();
        }
        self.connections.stir();
        if FAST_PATHS && !self.connections.has_chores() {
            self.connections.calm_until = self.connections.timers.next();
        }
    }

    /// Leaves nothing unsent.
    fn finish(&mut self) {
        self.connections.admission.send_replies(&mut self.device);
        self.flush();
    }

    /// Gives a peer a new buffer for a packet of `len` bytes, unless it has too much queued.
    #[cfg_attr(feature = "fast-paths", inline(never))]
    fn make_room(&mut self, slot: u32, len: usize) -> Result<(), Full> {
        self.connections.stir();
        let peer = self.connections.live(slot).ok_or(Full)?;
        if FAST_PATHS && peer.outbox.unsent() >= BURST {
            let _ = self.transmit(slot, Remainder::Hold);
        }
        let Connections { peers, send_pool, window, assembly, .. } = &mut self.connections;
        let Peer { outbox, congestion, .. } = &mut peers[slot as usize];
        if len > assembly.size()
            || outbox.streamed() > *window
            || outbox.unsent() > BACKLOG.max(congestion.cwnd)
            || outbox.add_buffer(send_pool).is_err()
        {
            return Err(self.refuse(slot));
        }
        Ok(())
    }

    #[cold]
    fn refuse(&mut self, slot: u32) -> Full {
        self.connections.stir();
        if GROWTH
            && self.connections.peers[slot as usize].outbox.is_starved(&self.connections.send_pool)
        {
            // No acknowledgement would make room.
            self.connections.end(slot, None);
        }
        self.relieve(slot);
        Full
    }

    /// Sends what an outbox holds, so that it is acknowledged and makes room.
    fn relieve(&mut self, slot: u32) {
        self.connections.hurry(slot);
        let _ = self.transmit(slot, Remainder::Send);
    }
}

impl<D: Datagram> Device for Reliable<D> {
    fn address(&self) -> Address {
        self.device.with_further_paths(self.connections.admission.address(self.device.path()))
    }

    fn set_policy(&mut self, policy: Policy) {
        self.connections.silence_timeout = policy.silence_timeout.into();
    }

    fn open(&mut self, peer: PeerSlot, address: &Address) -> Result<(), Error> {
        let ways = Ways::new(&self.device.localise(address), &|path| self.device.reaches(path));
        let state =
            self.connections.peers.reach(peer.0 as usize).ok_or(Connections::NO_SLOT)?.state;
        if matches!(state, State::Closed) {
            self.connections.dial(peer.0, ways.ok_or(PeerFault::Unreachable)?);
        }
        Ok(())
    }

    fn close(&mut self, peer: PeerSlot) {
        if let Some(state) = self.connections.peers.get(peer.0 as usize) {
            if state.is_open() {
                // If this is lost, the peer finds out by asking.
                let _ = self.send_ack(peer.0, flag::CLOSE);
            }
            self.connections.forget(peer.0, Error::Cancelled);
            self.device.flush();
        }
    }

    fn route(&self, peer: PeerSlot) -> Route {
        let mut capabilities = Capabilities::ORDERED;
        capabilities.set(Capabilities::LENDS_IN_ORDER, LOANS);
        let mut route = Route::new(self.name, capabilities, Route::MIN_PACKET);
        if let Some(negotiated) =
            self.connections.peers.get(peer.0 as usize).map(|peer| &peer.negotiated)
        {
            route.max_packet = route.max_packet.max(negotiated.max_packet as usize);
            let bulk = if LOANS { negotiated.window as usize / 4 } else { 0 };
            route.max_bulk = bulk.clamp(route.max_packet, 1 << 20);
        }
        route
    }

    #[cfg_attr(feature = "fast-paths", inline(always))]
    fn send(
        &mut self,
        peer: PeerSlot,
        header: &[u8],
        payload: View<'_>,
        more: bool,
    ) -> Result<(), Full> {
        let state = loop {
            if let Some(state) = self.connections.peers.get_mut(peer.0 as usize)
                && likely(state.outbox.push(header, payload).is_ok())
            {
                break state;
            }
            self.make_room(peer.0, header.len() + payload.len())?;
        };
        if !(more || FAST_PATHS && state.cork.holds(self.polls, self.connections.now)) {
            let _ = self.transmit(peer.0, Remainder::Send);
            self.device.flush();
        } else if !likely(state.is_in_line(Duty::Transmit)) {
            self.connections.schedule(peer.0);
        }
        Ok(())
    }

    #[allow(unsafe_code)]
    unsafe fn lend(
        &mut self,
        peer: PeerSlot,
        header: &[u8],
        payload: View<'_>,
        _local_key: Option<u64>,
        token: Token,
    ) -> Result<Lent, Full> {
        if !LOANS || header.len() + payload.len() <= self.route(peer).max_packet {
            return self.send(peer, header, payload, true).map(|()| Lent::Copied);
        }
        let Connections { peers, send_pool, window, .. } = &mut self.connections;
        let state = peers.get_mut(peer.0 as usize).filter(|peer| peer.is_live()).ok_or(Full)?;
        // SAFETY: the caller makes the same promise.
        let loan = unsafe { Loan::new(payload, token) };
        if state.outbox.queued() > *window || state.outbox.lend(send_pool, header, loan).is_err() {
            return Err(self.refuse(peer.0));
        }
        self.connections.schedule(peer.0);
        Ok(Lent::Held)
    }

    /// The payload is copied and still delivered, and its token reports [`Error::Cancelled`]. If
    /// the send buffers cannot hold it, the copy is made when they can.
    fn recall(&mut self, peer: PeerSlot, token: Token) {
        self.connections.stir();
        let Connections { peers, send_pool, .. } = &mut self.connections;
        if let Some(peer) = peers.get_mut(peer.0 as usize) {
            peer.outbox.recall(send_pool, token);
            peer.outbox.copy_recalled(send_pool);
        }
    }

    #[inline]
    fn flush(&mut self) {
        self.transmit_ready();
        self.device.flush();
    }

    #[inline]
    fn poll(&mut self, now: Instant, budget: usize, sink: &mut impl Sink) {
        self.connections.note_poll(now);
        if !self.connections.is_calm() {
            self.catch_up(sink);
        }
        self.polls += 1;
        self.device.poll(now, budget, &mut Reception { connections: &mut self.connections, sink });
        if !self.connections.is_calm() {
            return self.do_chores(sink);
        }
        let Connections { timers, calm_until, .. } = &self.connections;
        debug_assert!(
            timers.next() >= *calm_until && !self.tended && !self.connections.has_chores()
        );
    }

    fn probe(&mut self, peer: PeerSlot) {
        self.connections.probe(peer.0);
    }

    fn is_settled(&mut self, peer: PeerSlot) -> bool {
        let now = self.connections.now;
        let Some(state) = self.connections.peers.get_mut(peer.0 as usize) else { return true };
        state.acks.due = state.acks.due.map(|_| now);
        let settled = state.outbox.queued() == 0;
        if state.is_live() {
            self.relieve(peer.0);
            self.flush();
        }
        settled
    }

    fn prepare_wait(&mut self) -> Wait {
        let wait = self.prepare_rest();
        if self.tended || self.connections.has_news() { Wait::Ready } else { wait }
    }

    fn wait_descriptor(&self) -> Option<i32> {
        self.device.wait_descriptor()
    }
}
