//! Reliable connections, for remote reads and writes.
//!
//! A connection is made at the first transfer to a peer, and carries transfers one way: the peer
//! makes its own for the other. So two peers may dial at once, and one's mistake, which stops a
//! queue pair, cannot fail the other's transfers. One that is idle is given back.
#![allow(unsafe_code)]

mod call;
mod dial;
mod listener;
mod outbound;
mod pair;
mod work;

use core::mem;
use core::time::Duration;
use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::RawFd;
use std::sync::Arc;

use cambric_hal::{
    Error, Instant, Path, PeerFault, PeerSlot, Policy, Sink, Token, Transfer, Verdict, Wait,
};
use rdma_core_sys::{
    IBV_WC_RECV_RDMA_WITH_IMM, IBV_WC_REM_ACCESS_ERR, IBV_WC_RETRY_EXC_ERR, IBV_WC_SUCCESS,
    IBV_WC_WR_FLUSH_ERR, ibv_send_wr, ibv_wc,
};

pub(super) use self::call::is_call;
use self::dial::Dials;
use self::listener::Callers;
pub(super) use self::listener::Listener;
use self::outbound::{Ended, Outbound, State, failure};
use self::pair::{MAX_RETRIES, Pairs};
use self::work::Work;
use super::Port;
use super::completions::Completions;
use crate::object::{Batch, CompletionChannel, SharedReceiveQueue};

/// How many transfers Soft-RoCE has on a wire to one peer. It repeats them all after a loss.
const SOFT_WIRE_DEPTH: u32 = 16;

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
    /// How long the device waits before it sends a packet again. With `None` it is a seventh of
    /// the silence timeout, but from 60 ms to 4 s. On Soft-RoCE it is at most a second, and 16 ms
    /// between hosts.
    pub ack_timeout: Option<Duration>,
    /// How often it does so before it gives up: at most 7, which to Soft-RoCE means for ever.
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

/// What connections tell a peer's. The owner carries it there, reliably.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setup {
    /// The secret that lets the peer dial the sender.
    Ticket(u64),
    /// The sender has given back its connection with this serial number.
    Disconnect(u32),
}

#[derive(Default)]
struct Peer {
    /// `None` while the slot is closed.
    path: Option<Path>,
    /// The most bytes in one transfer to it.
    max_transfer: usize,
    /// How many transfers to it can be unfinished.
    depth: u32,
    /// What it shows when it calls us.
    ticket: u64,
    /// What we show when we call it.
    our_ticket: Option<u64>,
    /// Of our last connection to it.
    serial: u32,
    outbound: Outbound,
    /// Whether the slot is in `unposted`.
    is_listed: bool,
}

/// The connections of one port, by peer slot. A [`Ud`](super::Ud) must [serve](super::Ud::serve)
/// them.
pub struct Connections {
    peers: Vec<Peer>,
    listener: Arc<Listener>,
    port: Port,
    channel: CompletionChannel,
    config: ConnectionsConfig,
    setups: VecDeque<(PeerSlot, Setup)>,
    dials: Dials,

    batch: Batch<ibv_send_wr>,
    unposted: Vec<PeerSlot>,
    completions: Completions,
    ended: Ended,
    /// Transfers accepted and not yet reported.
    unreported: u32,
    immediates: Completions,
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
        // Twice the need: entries may outlive their queue pair, and a refill may overshoot.
        let immediates = Completions::new(port, &channel, receives.depth().saturating_mul(2))?;
        let completions = Completions::new(port, &channel, config.transfers.saturating_mul(2))?;
        let pairs = Pairs::new(port, config, [completions.queue(), immediates.queue()], receives);
        Ok(Self {
            peers: Vec::new(),
            listener: Arc::new(Listener::new(pairs)),
            port: port.clone(),
            channel,
            config: *config,
            setups: VecDeque::new(),
            dials: Dials::new(),
            batch: Batch::new(port.domain().context()),
            unposted: Vec::new(),
            completions,
            ended: Ended::with_capacity(config.transfers as usize),
            unreported: 0,
            immediates,
        })
    }

    pub(super) fn listener(&self) -> Arc<Listener> {
        self.listener.clone()
    }

    /// Applies the silence timeout to connections made from now on.
    pub fn set_policy(&mut self, policy: Policy) {
        self.listener.pairs.set_policy(policy);
    }

    /// The most bytes in one transfer.
    pub fn max_transfer(&self) -> usize {
        self.port.attributes().max_msg_sz.min(1 << 30) as usize
    }

    /// The same for one peer, which may be less.
    pub fn max_transfer_to(&self, peer: PeerSlot) -> usize {
        let open = self.peers.get(peer.0 as usize).filter(|record| record.path.is_some());
        open.map_or(self.max_transfer(), |record| record.max_transfer)
    }

    /// The longest transfer on a path, and how many can be unfinished.
    ///
    /// Soft-RoCE sends a whole read at once, notices a gap in it only at a timeout, and then sends
    /// all the rest again. With a short timeout such a read has succeeded with wrong bytes. With
    /// one packet to each, the next one shows the gap, and none is ever resumed.
    fn limits_on(&self, path: &Path) -> (usize, u32) {
        let depth = self.config.transfers_per_peer;
        match self.listener.pairs.is_soft_wire(path) {
            true => (self.port.info().mtu, depth.min(SOFT_WIRE_DEPTH)),
            false => (self.max_transfer(), depth),
        }
    }

    /// Binds a closed slot to the port that `path` is on. Slots should be small numbers.
    pub fn open(&mut self, peer: PeerSlot, path: &Path) {
        let index = peer.0 as usize;
        if self.peers.len() <= index {
            self.peers.resize_with(index + 1, Peer::default);
        }
        let limits = self.limits_on(path);
        let record = &mut self.peers[index];
        if record.path.is_none() {
            (record.max_transfer, record.depth) = limits;
            record.path = Some(*path);
            record.ticket = RandomState::new().hash_one(peer);
            self.listener.admit(record.ticket, peer, *path);
            self.setups.push_back((peer, Setup::Ticket(record.ticket)));
        }
    }

    /// The slots that are open.
    pub fn open_slots(&self) -> impl Iterator<Item = PeerSlot> {
        (0..).zip(&self.peers).filter_map(|(index, peer)| peer.path.map(|_| PeerSlot(index)))
    }

    /// Destroys a slot's connections. Its unfinished transfers are reported with `cause`.
    pub fn close(&mut self, peer: PeerSlot, cause: Error) {
        let Some(record) = open_peer(&mut self.peers, peer) else { return };
        record.path = None;
        record.our_ticket = None;
        record.serial = 0;
        record.outbound.abort(cause, &mut self.ended);
        self.listener.expel(record.ticket);
        self.setups.retain(|&(to, _)| to != peer);
    }

    /// Like [`close`](Self::close), but first reports what the device has already finished.
    pub fn close_after_reporting(&mut self, peer: PeerSlot, cause: Error, sink: &mut impl Sink) {
        while let Some(entry) = self.completions.peek().filter(|e| e.status == IBV_WC_SUCCESS) {
            self.completions.advance();
            self.complete(&entry);
        }
        self.serve(sink);
        self.close(peer, cause);
        self.report_transfers(sink);
    }

    /// How many queue pairs there are, of both directions together.
    pub fn pairs(&self) -> usize {
        self.listener.pairs.count()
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
    /// As for [`Rdma::transfer`](cambric_hal::Rdma::transfer).
    pub unsafe fn transfer(
        &mut self,
        peer: PeerSlot,
        transfer: Transfer,
        token: Token,
    ) -> Result<(), Error> {
        self.port.fault().map_or(Ok(()), Err)?;
        let Peer { outbound, max_transfer, depth, .. } =
            open_peer(&mut self.peers, peer).ok_or(Error::Stale("peer slot"))?;
        let work = Work::new(transfer, token, *max_transfer)?;
        outbound.was_used = true;
        if !matches!(outbound.state, State::Connected(_)) {
            return Err(self.await_connection(peer));
        } else if self.unreported == self.config.transfers || outbound.len() == *depth as usize {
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
                self.hang_up(peer);
            }
        }
    }

    /// Offers each waiting [`Setup`] to `carry`, and keeps those that it does not take.
    #[inline]
    pub fn send_setups(&mut self, mut carry: impl FnMut(PeerSlot, Setup) -> bool) {
        if !self.setups.is_empty() {
            self.setups.retain(|&(peer, setup)| !carry(peer, setup));
        }
    }

    /// Takes what a peer's connections sent.
    pub fn receive_setup(&mut self, from: PeerSlot, setup: Setup) {
        let Some(record) = open_peer(&mut self.peers, from) else { return };
        match setup {
            Setup::Ticket(ticket) => {
                record.our_ticket = Some(ticket);
                self.call(from);
            }
            Setup::Disconnect(serial) => self.listener.hang_up(record.ticket, serial),
        }
    }

    /// Flushes, and reports ended transfers and immediates. It stops at a peer whose device no
    /// longer answers, and returns it with the cause; the caller should close that slot.
    #[inline]
    pub fn poll(&mut self, now: Instant, sink: &mut impl Sink) -> Option<(PeerSlot, PeerFault)> {
        self.serve(sink);
        self.run_timers(now);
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
        lost
    }

    /// Flushes, arms the queues, and says when to poll next.
    pub fn arm(&mut self) -> Wait {
        self.flush();
        if self.port.fault().is_none() {
            self.channel.drain();
        }
        let has_news = self.dials.take_change()
            || (self.listener.has_news() && self.port.fault().is_none())
            || !self.ended.is_empty()
            || (self.unreported != 0 && self.completions.arm())
            || self.immediates.arm();
        if has_news { Wait::Ready } else { Wait::Until(self.dials.due()) }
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

    #[inline]
    fn complete(&mut self, entry: &ibv_wc) -> Option<(PeerSlot, PeerFault)> {
        let (peer, serial) = Outbound::identify(entry.wr_id);
        let outbound = &mut self.peers.get_mut(peer.0 as usize)?.outbound;
        if entry.status == IBV_WC_SUCCESS {
            outbound.finish(serial, Ok(()), &mut self.ended);
            return None;
        }
        self.fail(peer, serial, entry)
    }

    /// A failed transfer stops its queue pair.
    #[cold]
    fn fail(
        &mut self,
        peer: PeerSlot,
        serial: u32,
        entry: &ibv_wc,
    ) -> Option<(PeerSlot, PeerFault)> {
        let (outbound, cause) = (&mut self.peers[peer.0 as usize].outbound, failure(entry.status));
        if entry.status == IBV_WC_RETRY_EXC_ERR && outbound.has_posted(serial) {
            log::warn!(
                "a peer's RDMA device does not answer: check the path, and its switches' MTU"
            );
            // A write may have landed, and must not do so again once its target has moved on.
            if !outbound.has_posted_a_write() {
                self.give_up(peer, Error::TimedOut);
                return None;
            }
        }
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
            (_, IBV_WC_REM_ACCESS_ERR) => outbound.disconnect(),
            _ => outbound.abort(failure(IBV_WC_WR_FLUSH_ERR), &mut self.ended),
        }
        self.hang_up(peer);
        if !self.is_settled(peer) {
            self.dial(peer);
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

    /// Reports immediates, and takes what the listener has left for us.
    #[inline]
    fn serve(&mut self, sink: &mut impl Sink) {
        if self.immediates.peek().is_none() && !self.listener.has_news() {
            return;
        }
        let listener = &*self.listener;
        let Some(mut callers) = listener.callers().filter(|_| self.port.fault().is_none()) else {
            return;
        };
        let mut used = report_immediates(&mut self.immediates, &callers, sink);
        let mut answers = None;
        if listener.has_news() && self.immediates.peek().is_none() {
            answers = Some(listener.take_news(&mut callers));
            // A destroyed queue pair may have taken receives with it.
            used = listener.pairs.receives.depth();
        }
        drop(callers);
        // Receives are replaced only now, so the report ends however fast peers write.
        listener.pairs.receives.post_empty(used);
        for (peer, (serial, step)) in answers.into_iter().flatten() {
            self.take_answer(peer, serial, step);
        }
    }
}

fn open_peer(peers: &mut [Peer], slot: PeerSlot) -> Option<&mut Peer> {
    peers.get_mut(slot.0 as usize).filter(|peer| peer.path.is_some())
}

/// Returns how many receives they used.
fn report_immediates(immediates: &mut Completions, callers: &Callers, sink: &mut impl Sink) -> u32 {
    let mut used = 0;
    while let Some(entry) = immediates.peek() {
        if (entry.status, entry.opcode) == (IBV_WC_SUCCESS, IBV_WC_RECV_RDMA_WITH_IMM)
            && let Some(from) = callers.writer(entry.qp_num)
            && sink.immediate(from, u32::from_be(entry.imm_data), entry.byte_len as usize)
                == Verdict::Later
        {
            break;
        }
        immediates.advance();
        used += 1;
    }
    used
}
