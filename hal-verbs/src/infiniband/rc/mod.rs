//! Reliable connections, for remote reads and writes.
//!
//! A connection is made at the first transfer to a peer, and carries transfers one way: the peer
//! makes its own for the other. So two peers may dial at once, and one's mistake, which stops a
//! queue pair, cannot fail the other's transfers. One that is idle is given back.
#![allow(unsafe_code)]

mod outbound;
mod pair;
mod work;

use core::mem;
use core::sync::atomic::Ordering;
use core::time::Duration;
use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::os::fd::RawFd;

use cambric_hal::{
    Error, Incident, Instant, Path, PeerFault, PeerSlot, Policy, Sink, Token, Transfer, Verdict,
    Wait,
};
use rdma_core_sys::{
    IBV_WC_RECV_RDMA_WITH_IMM, IBV_WC_REM_ACCESS_ERR, IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR,
    ibv_send_wr, ibv_wc,
};

use self::outbound::{Ended, Outbound, failure};
pub use self::pair::Terminal;
use self::pair::{MAX_RETRIES, Pair, ack_timeout_for};
use self::work::Work;
use super::Port;
use super::completions::Completions;
use super::handles::Remote;
use super::queues::Batch;
use crate::object::{CompletionChannel, SharedReceiveQueue};

/// How long transfers to a peer are refused after a pair could not be made.
const BACK_OFF: Duration = Duration::from_secs(10);
const UNAVAILABLE: Error =
    Error::Unsupported("a transfer to a peer with which no pair can be made");

/// The sizes and timing of [`Connections`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConnectionsConfig {
    /// How many transfers can be unfinished, to all peers together.
    pub transfers: u32,
    /// How many can be unfinished to one peer.
    pub transfers_per_peer: u32,
    /// How many immediates can arrive between two polls before their writers have to wait.
    pub immediates: u32,
    /// How long the device waits before it sends a packet again. With `None` it is an eighth of
    /// the silence timeout, from 70 ms to 5 s.
    pub ack_timeout: Option<Duration>,
    /// How often it does so before the peer is dead: at most 7, which to Soft-RoCE means for ever.
    /// Soft-RoCE needs that on a lossy wire, since it counts tries even while it makes progress.
    pub retries: u8,
    /// The most queue pairs, of both directions together. Each takes locked memory.
    pub pairs: u32,
    /// A connection that carries nothing for between this long and twice as long is given back.
    pub idle_timeout: Duration,
}

impl Default for ConnectionsConfig {
    fn default() -> Self {
        Self {
            transfers: 2048,
            transfers_per_peer: 128,
            immediates: 512,
            ack_timeout: None,
            retries: MAX_RETRIES,
            pairs: 4096,
            idle_timeout: Duration::from_secs(60),
        }
    }
}

/// A step in making a connection. The owner carries it to the peer, reliably.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setup {
    /// The sender wants to make transfers. This replaces its earlier connection.
    Connect(Terminal),
    /// The sender is ready to serve them.
    Accept(Terminal),
    /// The sender could not make its end, for this `errno`.
    Refuse(i32),
    /// The sender has given its connection back.
    Disconnect,
}

#[derive(Default)]
struct Peer {
    /// `None` while the slot is closed.
    remote: Option<Remote>,
    outbound: Outbound,
    inbound: Option<Pair>,
    /// Whether the slot is in `unposted`.
    is_listed: bool,
}

/// The connections of one port, by peer slot.
pub struct Connections {
    // Declared first, because queue pairs must be destroyed before their shared receive queue.
    peers: Vec<Peer>,
    receives: SharedReceiveQueue,
    port: Port,
    channel: CompletionChannel,
    config: ConnectionsConfig,
    ack_timeout: Duration,
    next_psn: u32,
    setups: VecDeque<(PeerSlot, Setup)>,
    /// The time of the last poll.
    now: Instant,
    next_sweep: Instant,
    /// A dial has ended, so a transfer that was told to wait for it should be offered again.
    has_answer: bool,

    batch: Batch<ibv_send_wr>,
    unposted: Vec<PeerSlot>,
    completions: Completions,
    ended: Ended,
    /// Transfers accepted and not yet reported.
    unreported: u32,

    immediates: Completions,
    /// Whose connection each serving queue pair is.
    writers: HashMap<u32, PeerSlot>,
    /// A destroyed queue pair may have taken receives with it.
    needs_refill: bool,
}

impl Connections {
    /// Makes the shared queues. No queue pair is made until it is needed.
    pub fn new(port: &Port, config: &ConnectionsConfig) -> Result<Self, Error> {
        if config.transfers.min(config.transfers_per_peer).min(config.immediates) == 0 {
            return Err(Error::Invalid("the depths for RDMA transfers are at least 1"));
        } else if config.idle_timeout < Duration::from_millis(1) {
            return Err(Error::Invalid("an RDMA connection's idle timeout is at least 1 ms"));
        } else if config.retries > MAX_RETRIES {
            return Err(Error::Invalid("an RDMA connection has at most 7 retries"));
        }
        let device = port.device();
        if config.immediates > device.max_srq_wr as u32
            || config.transfers_per_peer > device.max_qp_wr as u32
        {
            return Err(Error::Limit("a queue depth is more than the RDMA device allows"));
        }
        let receives = SharedReceiveQueue::new(port.domain(), config.immediates)?;
        receives.post_empty(receives.depth());
        let channel = CompletionChannel::new(port.domain().context())?;
        let mut connections = Self {
            peers: Vec::new(),
            // Twice the need: entries may outlive their queue pair, and a refill may overshoot.
            immediates: Completions::new(port, &channel, receives.depth().saturating_mul(2))?,
            completions: Completions::new(port, &channel, config.transfers.saturating_mul(2))?,
            receives,
            port: port.clone(),
            channel,
            config: *config,
            ack_timeout: Duration::ZERO,
            next_psn: RandomState::new().hash_one(0) as u32,
            setups: VecDeque::new(),
            now: Instant::ZERO,
            next_sweep: Instant::NEVER,
            has_answer: false,
            batch: Batch::new(port),
            unposted: Vec::new(),
            ended: Ended::with_capacity(config.transfers as usize),
            unreported: 0,
            writers: HashMap::new(),
            needs_refill: false,
        };
        connections.set_policy(Policy::DEFAULT);
        Ok(connections)
    }

    /// Applies the silence timeout to connections made from now on.
    pub fn set_policy(&mut self, policy: Policy) {
        self.ack_timeout =
            self.config.ack_timeout.unwrap_or(ack_timeout_for(policy.silence_timeout));
    }

    /// The most bytes in one transfer.
    pub fn max_transfer(&self) -> usize {
        self.port.attributes().max_msg_sz.min(1 << 30) as usize
    }

    /// Binds a closed slot to the port that `path` is on. Slots should be small numbers.
    pub fn open(&mut self, peer: PeerSlot, path: &Path) {
        let (index, &Path::Verbs { gid, lid, .. }) = (peer.0 as usize, path) else { return };
        if self.peers.len() <= index {
            self.peers.resize_with(index + 1, Peer::default);
        }
        if self.peers[index].remote.is_none() {
            self.peers[index].remote = Some((gid, lid));
            self.port.peers().fetch_add(1, Ordering::Relaxed);
        }
    }

    /// The slots that are open.
    pub fn open_slots(&self) -> impl Iterator<Item = PeerSlot> {
        (0..).zip(&self.peers).filter_map(|(index, peer)| peer.remote.map(|_| PeerSlot(index)))
    }

    /// Destroys a slot's connections. Its unfinished transfers are reported with `cause`.
    pub fn close(&mut self, peer: PeerSlot, cause: Error) {
        let Some(record) = self.peers.get_mut(peer.0 as usize) else { return };
        if record.remote.take().is_some() {
            self.port.peers().fetch_sub(1, Ordering::Relaxed);
        }
        record.outbound.unavailable_until = Instant::ZERO;
        record.outbound.abort(cause, &mut self.ended);
        self.stop_serving(peer);
        self.setups.retain(|&(to, _)| to != peer);
    }

    /// Like [`close`](Self::close), but first reports what the device has already finished.
    pub fn close_after_reporting(&mut self, peer: PeerSlot, cause: Error, sink: &mut impl Sink) {
        while let Some(entry) = self.completions.peek().filter(|e| e.status == IBV_WC_SUCCESS) {
            self.completions.advance();
            self.complete(&entry);
        }
        self.report_immediates(sink);
        self.close(peer, cause);
        self.report_transfers(sink);
    }

    /// How many queue pairs there are, of both directions together.
    pub fn pairs(&self) -> usize {
        self.completions.queue().pairs()
    }

    /// Whether nothing for the peer is unfinished.
    pub fn is_settled(&self, peer: PeerSlot) -> bool {
        self.peers.get(peer.0 as usize).is_none_or(|record| record.outbound.len() == 0)
    }

    /// Posts a transfer if the connection is idle, or else queues it for the next flush.
    ///
    /// It is [`Busy`](Error::Busy) while the connection is being made, and
    /// [`Unsupported`](Error::Unsupported) if either end cannot make it. No byte has then moved.
    ///
    /// # Safety
    /// As for [`Device::transfer`](cambric_hal::Device::transfer).
    pub unsafe fn transfer(
        &mut self,
        peer: PeerSlot,
        transfer: Transfer,
        token: Token,
    ) -> Result<(), Error> {
        self.port.fault().map_or(Ok(()), Err)?;
        let work = Work::new(transfer, token, self.max_transfer())?;
        let record = self.peers.get_mut(peer.0 as usize).filter(|record| record.remote.is_some());
        let outbound = &mut record.ok_or(Error::Stale("peer slot"))?.outbound;
        outbound.was_used = true;
        if !outbound.is_connected {
            return Err(self.await_connection(peer));
        } else if self.unreported == self.config.transfers
            || outbound.len() == self.config.transfers_per_peer as usize
        {
            return Err(Error::Busy("RDMA work requests"));
        }
        let was_idle = outbound.len() == 0;
        outbound.push(work);
        self.unreported += 1;
        self.list(peer);
        if was_idle {
            self.flush();
        }
        Ok(())
    }

    /// Cancels the transfers under `token` that the device has not been given.
    pub fn recall(&mut self, peer: PeerSlot, token: Token) {
        if let Some(record) = self.peers.get_mut(peer.0 as usize) {
            record.outbound.recall(token, &mut self.ended);
        }
    }

    /// Posts the queued transfers, with one doorbell for each peer.
    #[inline]
    pub fn flush(&mut self) {
        while let Some(peer) = self.unposted.pop()
            && self.port.fault().is_none()
        {
            let record = &mut self.peers[peer.0 as usize];
            record.is_listed = false;
            // SAFETY: the caller of `transfer` keeps the memory until its token is reported.
            if let Err(cause) = unsafe { record.outbound.post(peer, &mut self.batch) } {
                record.outbound.abort(cause, &mut self.ended);
            }
        }
    }

    /// Offers each waiting step to `carry`, and keeps those that it does not take.
    #[inline]
    pub fn send_setups(&mut self, mut carry: impl FnMut(PeerSlot, Setup) -> bool) {
        if !self.setups.is_empty() {
            self.setups.retain(|&(peer, setup)| !carry(peer, setup));
        }
    }

    /// Takes a step that a peer sent.
    pub fn receive_setup(&mut self, from: PeerSlot, setup: Setup, sink: &mut impl Sink) {
        let record = self.peers.get_mut(from.0 as usize).filter(|_| self.port.fault().is_none());
        let Some(record) = record else { return };
        let (Some(remote), outbound) = (record.remote, &mut record.outbound) else { return };
        let dialling = outbound.pair.as_ref().filter(|_| !outbound.is_connected);
        match (setup, dialling) {
            (Setup::Connect(other), _) => {
                self.report_immediates(sink);
                let answer = match self.serve(from, remote, other) {
                    Ok(terminal) => Setup::Accept(terminal),
                    Err(Error::Device { code, .. }) => Setup::Refuse(code),
                    Err(_) => Setup::Refuse(0),
                };
                // One answer a peer, however many times it asks.
                let is_answer = |step| matches!(step, Setup::Accept(_) | Setup::Refuse(_));
                self.setups.retain(|&(to, step)| to != from || !is_answer(step));
                self.setups.push_back((from, answer));
            }
            (Setup::Accept(other), Some(pair)) => {
                let retries = (self.ack_timeout, self.config.retries);
                match pair.connect(&self.port, remote, other, retries) {
                    Ok(()) => {
                        outbound.is_connected = true;
                        outbound.was_used = true;
                        self.list(from);
                    }
                    Err(cause) => {
                        self.back_off(from, cause);
                        self.setups.push_back((from, Setup::Disconnect));
                    }
                }
                self.has_answer = true;
            }
            (Setup::Refuse(code), Some(_)) => {
                let what = "the peer could not make an RDMA connection: check its `ulimit -l`";
                self.back_off(from, Error::Device { what, code });
                self.has_answer = true;
            }
            (Setup::Disconnect, _) => {
                self.report_immediates(sink);
                self.stop_serving(from);
            }
            (_, None) => sink.count(Incident::Dropped),
        }
    }

    /// Flushes, and reports ended transfers and immediates. It stops at a peer whose device no
    /// longer answers, and returns it with the cause; the caller should close that slot.
    #[inline]
    pub fn poll(&mut self, now: Instant, sink: &mut impl Sink) -> Option<(PeerSlot, PeerFault)> {
        self.now = now;
        if now >= self.next_sweep {
            self.sweep();
        }
        self.flush();
        let mut lost = None;
        if self.unreported != 0 {
            while lost.is_none()
                && let Some(entry) = self.completions.pop()
            {
                lost = self.complete(&entry);
            }
            self.report_transfers(sink);
        }
        if !self.writers.is_empty() || self.needs_refill {
            self.report_immediates(sink);
        }
        lost
    }

    /// Flushes, arms the queues, and says when to poll next.
    pub fn arm(&mut self) -> Wait {
        self.flush();
        if self.port.fault().is_none() {
            self.channel.drain();
        }
        let has_news = mem::take(&mut self.has_answer)
            || !self.ended.is_empty()
            || (self.unreported != 0 && self.completions.arm())
            || (!self.writers.is_empty() && self.immediates.arm());
        if has_news { Wait::Ready } else { Wait::Until(self.next_sweep) }
    }

    /// The descriptor that turns readable after [`arm`](Self::arm).
    pub fn descriptor(&self) -> RawFd {
        self.channel.descriptor()
    }

    fn list(&mut self, peer: PeerSlot) {
        if !mem::replace(&mut self.peers[peer.0 as usize].is_listed, true) {
            self.unposted.push(peer);
        }
    }

    fn make_pair(&mut self, depth: Option<u32>) -> Result<Pair, Error> {
        if self.pairs() >= self.config.pairs as usize {
            return Err(Error::Limit("the most RDMA connections of an endpoint"));
        }
        // Far from the last, so that a reused queue-pair number accepts no stale packet.
        self.next_psn = self.next_psn.wrapping_add(0x9e_3779);
        let queues = [self.completions.queue(), self.immediates.queue()];
        Pair::new(&self.port, depth, self.next_psn, queues, &self.receives)
    }

    /// Starts a connection unless one is under way, and says why a transfer cannot go yet.
    #[cold]
    fn await_connection(&mut self, peer: PeerSlot) -> Error {
        let outbound = &self.peers[peer.0 as usize].outbound;
        if outbound.pair.is_none() && self.now >= outbound.unavailable_until {
            self.dial(peer).unwrap_or_else(|cause| self.back_off(peer, cause));
        }
        match self.peers[peer.0 as usize].outbound.pair {
            Some(_) => Error::Busy("connected RDMA queue pairs"),
            None => UNAVAILABLE,
        }
    }

    fn back_off(&mut self, peer: PeerSlot, cause: Error) {
        log::warn!("reads and writes of a peer go in packets for {BACK_OFF:?}: {cause}");
        let outbound = &mut self.peers[peer.0 as usize].outbound;
        outbound.abort(cause, &mut self.ended);
        outbound.unavailable_until = self.now + BACK_OFF;
    }

    /// Gives back the connections that have carried nothing since the last sweep.
    #[cold]
    fn sweep(&mut self) {
        self.next_sweep = Instant::NEVER;
        for (slot, Peer { outbound, .. }) in (0..).map(PeerSlot).zip(&mut self.peers) {
            let is_idle = !mem::take(&mut outbound.was_used) && outbound.len() == 0;
            if is_idle && outbound.is_connected && self.port.fault().is_none() {
                outbound.disconnect();
                self.setups.push_back((slot, Setup::Disconnect));
            } else if outbound.pair.is_some() {
                self.next_sweep = self.now + self.config.idle_timeout;
            }
        }
    }

    #[cold]
    fn dial(&mut self, peer: PeerSlot) -> Result<(), Error> {
        let pair = self.make_pair(Some(self.config.transfers_per_peer))?;
        // It must not overtake the end of the last connection, which it implies.
        self.setups.retain(|&waiting| waiting != (peer, Setup::Disconnect));
        self.setups.push_back((peer, Setup::Connect(pair.terminal)));
        self.next_sweep = self.next_sweep.min(self.now + self.config.idle_timeout);
        self.peers[peer.0 as usize].outbound.pair = Some(pair);
        Ok(())
    }

    fn serve(
        &mut self,
        peer: PeerSlot,
        remote: Remote,
        other: Terminal,
    ) -> Result<Terminal, Error> {
        self.stop_serving(peer);
        let pair = self.make_pair(None)?;
        pair.connect(&self.port, remote, other, (self.ack_timeout, self.config.retries))?;
        self.writers.insert(pair.terminal.qpn, peer);
        Ok(self.peers[peer.0 as usize].inbound.insert(pair).terminal)
    }

    fn stop_serving(&mut self, peer: PeerSlot) {
        if let Some(pair) = self.peers[peer.0 as usize].inbound.take() {
            self.writers.remove(&pair.terminal.qpn);
            self.needs_refill = true;
        }
    }

    #[inline]
    fn complete(&mut self, entry: &ibv_wc) -> Option<(PeerSlot, PeerFault)> {
        let (peer, serial) = Outbound::identify(entry.wr_id);
        let outbound = &mut self.peers.get_mut(peer.0 as usize)?.outbound;
        if entry.status == IBV_WC_SUCCESS {
            outbound.finish(serial, Ok(()), &mut self.ended);
            return None;
        }
        let cause = failure(entry.status);
        if !outbound.finish(serial, Err(cause), &mut self.ended) {
            return None;
        }
        log::debug!("a transfer failed: {cause}; vendor status {:#x}", entry.vendor_err);
        match (cause, entry.status) {
            (Error::Peer(fault), _) => {
                outbound.abort(cause, &mut self.ended);
                return Some((peer, fault));
            }
            // The target stopped at the refused request, so the flushed ones can be made again.
            (_, IBV_WC_REM_ACCESS_ERR) => {
                outbound.disconnect();
                if outbound.len() != 0
                    && let Err(cause) = self.dial(peer)
                {
                    self.back_off(peer, cause);
                }
            }
            _ => outbound.abort(failure(IBV_WC_WR_FLUSH_ERR), &mut self.ended),
        }
        None
    }

    #[inline]
    fn report_transfers(&mut self, sink: &mut impl Sink) {
        while let Some((token, result)) = self.ended.pop_front() {
            self.unreported -= 1;
            sink.done(token, result);
        }
    }

    /// Receives are replaced only afterwards, so this ends however fast peers write.
    fn report_immediates(&mut self, sink: &mut impl Sink) {
        if self.port.fault().is_some() {
            return;
        }
        let mut used = 0;
        while let Some(entry) = self.immediates.peek() {
            if (entry.status, entry.opcode) == (IBV_WC_SUCCESS, IBV_WC_RECV_RDMA_WITH_IMM)
                && let Some(&from) = self.writers.get(&entry.qp_num)
                && sink.immediate(from, u32::from_be(entry.imm_data), entry.byte_len as usize)
                    == Verdict::Later
            {
                return self.receives.post_empty(used);
            }
            self.immediates.advance();
            used += 1;
        }
        if mem::take(&mut self.needs_refill) {
            used = self.receives.depth();
        }
        if used != 0 {
            self.receives.post_empty(used);
        }
    }
}
