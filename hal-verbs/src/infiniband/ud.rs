//! An unreliable-datagram queue pair.
#![allow(unsafe_code)]

use core::hint::cold_path;
use core::ops::Range;
use core::slice;
use core::time::Duration;
use std::collections::VecDeque;
use std::sync::Arc;

use cambric_hal::{
    Datagram, DatagramLimits, DatagramSink, Error, Full, Instant, MemorySource, Pages, Path, Run,
    View, Wait,
};
use rdma_core_sys::{
    IBV_QP_PKEY_INDEX, IBV_QP_PORT, IBV_QP_QKEY, IBV_QP_SQ_PSN, IBV_QP_STATE, IBV_QPS_INIT,
    IBV_QPS_RESET, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QPT_UD, IBV_SEND_INLINE, IBV_SEND_SIGNALED,
    IBV_WC_GRH, IBV_WC_SUCCESS, IBV_WR_SEND, ibv_qp_attr, ibv_qp_cap, ibv_recv_wr, ibv_send_ud,
    ibv_send_wr, ibv_sge, ibv_wc,
};

use super::completions::Completions;
use super::discovery::mtu_bytes;
use super::handles::{Handles, Progress};
use super::queues::create_pair;
use super::rc::{Listener, is_call};
use super::source::{HEADER_LEN, sender_gid};
use super::{Connections, Port};
use crate::object::{Batch, CompletionChannel, Homes, QueuePair, ReceiveBuffers, SendBuffers};

/// Every Cambric queue pair has this Q_Key, so the device drops other programs' datagrams.
const Q_KEY: u32 = u32::from_be_bytes(*b"CAM1");
/// One send in this many asks for a completion.
const SIGNAL_EVERY: u64 = 16;
const MAX_INLINE: u32 = 128;
/// How often a busy poller makes the system call that looks for asynchronous events.
const EVENT_PERIOD: Duration = Duration::from_millis(100);
/// How many destinations without a route are remembered until the next poll.
const MAX_UNREACHABLE: usize = 64;
/// How many peers can come between two polls, and send at once, before any datagram is dropped.
const SPARE_SHARES: u32 = 4;
/// The longest packet whose datagrams are waited for, so that the link need not join them.
const LONGEST_AWAITED: usize = 8192;
/// How many looks at the queue that is worth: a microsecond, or three datagrams at line rate.
const PATIENCE: u32 = 32;

/// The sizes of a [`Ud`] queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct UdConfig {
    /// How many datagrams can wait to be sent: a power of two, at least 32.
    pub send_depth: u32,
    /// The most receives that are kept posted. A device that allows fewer gets fewer.
    pub receive_depth: u32,
    /// How many are posted for each peer, which the link lets it fill. So peers cannot overrun the
    /// queue until there are more than fit in `receive_depth`.
    pub receives_per_peer: u32,
    /// How many remote ports keep an address handle. It exceeds `send_depth`.
    pub address_handles: u32,
}

impl Default for UdConfig {
    fn default() -> Self {
        Self { send_depth: 256, receive_depth: 8192, receives_per_peer: 64, address_handles: 8192 }
    }
}

/// A queue pair that sends datagrams of up to the port's MTU to any other on the fabric.
///
/// The first send to a RoCE port waits while the kernel finds its neighbour, which takes up to a
/// second if there is none.
pub struct Ud {
    // Declared first, so that the device lets go before its buffers and handles are freed.
    pair: QueuePair,
    port: Port,
    channel: CompletionChannel,
    max_inline: usize,

    send_buffers: SendBuffers,
    /// The buffers of the unfinished sends, oldest first.
    unfinished: VecDeque<u32>,
    homes: Homes,
    /// No send from this one on reads the link's memory.
    holds_until: u64,
    /// Whether one in the batch does.
    batch_holds: bool,
    sends: Batch<ibv_send_wr>,
    send_completions: Completions,
    handles: Handles,
    progress: Progress,
    was_full: bool,
    unreachable: Vec<Path>,

    receive_buffers: ReceiveBuffers,
    receive_depth: u32,
    receives_per_peer: u32,
    receives: Batch<ibv_recv_wr>,
    receive_completions: Completions,

    listener: Option<Arc<Listener>>,
    is_broken: bool,
    next_event_check: Instant,
}

impl Ud {
    /// Makes a queue pair on `port`, with buffers from `source`.
    pub fn new(
        port: &Port,
        config: &UdConfig,
        source: &'static dyn MemorySource,
    ) -> Result<Self, Error> {
        let UdConfig { send_depth, receive_depth, receives_per_peer, address_handles } = *config;
        if !send_depth.is_power_of_two() || u64::from(send_depth) < 2 * SIGNAL_EVERY {
            return Err(Error::Invalid("the UD send depth is a power of two, at least 32"));
        } else if receive_depth.min(receives_per_peer) == 0 {
            return Err(Error::Invalid("the UD receive depths are at least 1"));
        } else if address_handles <= send_depth {
            return Err(Error::Invalid("there must be more address handles than the send depth"));
        }
        let most = port.device().max_qp_wr.min(port.device().max_cqe).max(1);
        let receive_depth = receive_depth.min(most as u32);
        let channel = CompletionChannel::new(port.domain().context())?;
        let send_completions = Completions::new(port, &channel, send_depth)?;
        let receive_completions = Completions::new(port, &channel, receive_depth)?;
        let cap = ibv_qp_cap {
            max_send_wr: send_depth,
            max_recv_wr: receive_depth,
            max_send_sge: port.device().max_sge.clamp(1, 2) as u32,
            max_recv_sge: 1,
            max_inline_data: MAX_INLINE,
        };
        let queues = [send_completions.queue(), receive_completions.queue()];
        let (pair, max_inline) = create_pair(port, IBV_QPT_UD, cap, queues, None)?;
        // A datagram that overflows its buffer can stop the queue pair, so allow for any MTU.
        let receive_size = HEADER_LEN + mtu_bytes(port.attributes().max_mtu);
        let mut ud = Self {
            pair,
            port: port.clone(),
            channel,
            max_inline,
            send_buffers: SendBuffers::new(port.domain(), source, send_depth, port.info().mtu)?,
            unfinished: VecDeque::with_capacity(send_depth as usize),
            homes: Homes::new(port.domain()),
            holds_until: 0,
            batch_holds: false,
            sends: Batch::new(port.domain().context()),
            send_completions,
            handles: Handles::new(port, address_handles as usize),
            progress: Progress::default(),
            was_full: false,
            unreachable: Vec::with_capacity(MAX_UNREACHABLE),
            receive_buffers: ReceiveBuffers::new(
                port.domain(),
                source,
                receive_depth,
                receive_size,
            )?,
            receive_depth,
            receives_per_peer: receives_per_peer.min(receive_depth),
            receives: Batch::new(port.domain().context()),
            receive_completions,
            listener: None,
            is_broken: false,
            next_event_check: Instant::ZERO,
        };
        ud.receive_buffers.grow_to(ud.receives_wanted())?;
        ud.start().map(|()| ud)
    }

    /// Has it carry the datagrams that make `connections`, answer those of peers whenever it is
    /// polled, and post receives for each of their peers.
    pub fn serve(&mut self, connections: &Connections) {
        self.listener = Some(connections.listener());
    }

    /// How many receives are posted.
    pub fn receives(&self) -> u32 {
        self.receive_buffers.all().end
    }

    /// The pages that its first send buffers and its first receive buffers were given.
    pub fn pages(&self) -> [Pages; 2] {
        [self.send_buffers.pages(), self.receive_buffers.pages()]
    }

    /// A share for each peer, and some for those that are about to become peers.
    #[inline]
    fn receives_wanted(&self) -> u32 {
        let shares = self.listener.as_ref().map_or(0, |listener| listener.peers()) + SPARE_SHARES;
        shares.saturating_mul(self.receives_per_peer).min(self.receive_depth)
    }

    #[cold]
    fn add_receives(&mut self) -> Result<(), Error> {
        let before = self.receives();
        if let Err(why) = self.receive_buffers.grow_to(self.receives_wanted()) {
            self.receive_depth = self.receives();
            log::warn!("further peers will share {} receives: {why}", self.receive_depth);
        }
        (before..self.receives()).try_for_each(|buffer| self.repost(buffer))
    }

    /// Takes the queue pair from reset to ready, with every receive buffer posted.
    fn start(&mut self) -> Result<(), Error> {
        let (port_num, pkey_index) = (self.port.info().port, self.port.config().partition_index);
        let state = |qp_state| ibv_qp_attr { qp_state, ..Default::default() };
        let init = ibv_qp_attr { port_num, pkey_index, qkey: Q_KEY, ..state(IBV_QPS_INIT) };
        self.pair.modify(init, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY)?;
        for buffer in self.receive_buffers.all() {
            self.repost(buffer)?;
        }
        self.post_receives()?;
        self.pair.modify(state(IBV_QPS_RTR), IBV_QP_STATE)?;
        self.pair.modify(state(IBV_QPS_RTS), IBV_QP_STATE | IBV_QP_SQ_PSN)
    }

    /// Any error stops a queue pair. A reset keeps its number, and loses only datagrams.
    #[cold]
    fn restart(&mut self) -> Result<(), Error> {
        let reset = ibv_qp_attr { qp_state: IBV_QPS_RESET, ..Default::default() };
        self.pair.modify(reset, IBV_QP_STATE)?;
        while self.send_completions.pop().or_else(|| self.receive_completions.pop()).is_some() {}
        self.sends.clear();
        self.receives.clear();
        self.finish_sends(self.progress.sent);
        self.is_broken = false;
        if self.handles.are_stale(&self.port) {
            self.handles.clear(&self.port);
        }
        self.start()
    }

    #[cold]
    fn break_down(&mut self, cause: Error) {
        if !core::mem::replace(&mut self.is_broken, true) {
            log::warn!("restarting the datagram queue pair: {cause}");
        }
    }

    #[inline]
    fn succeeded(&mut self, entry: &ibv_wc) -> bool {
        if entry.status != IBV_WC_SUCCESS {
            self.break_down(Error::Device { what: "a datagram failed", code: entry.status as i32 });
        }
        entry.status == IBV_WC_SUCCESS
    }

    #[inline]
    fn repost(&mut self, buffer: u32) -> Result<(), Error> {
        self.receives.push(self.receive_buffers.sge(buffer)).wr_id = buffer.into();
        if self.receives.is_full() { self.post_receives() } else { Ok(()) }
    }

    #[inline]
    fn post_receives(&mut self) -> Result<(), Error> {
        if self.receives.is_empty() {
            return Ok(());
        }
        // SAFETY: the pool outlives the queue pair, and a buffer is read only once it completes.
        unsafe { self.receives.post(self.pair.raw()) }
    }

    #[inline]
    fn post_sends(&mut self) {
        if !self.sends.is_empty() && self.port.fault().is_none() {
            if core::mem::take(&mut self.batch_holds) {
                self.sends.signal_last();
            }
            // SAFETY: a buffer or handle is reused only after `finished` has passed its send.
            unsafe { self.sends.post(self.pair.raw()) }
                .unwrap_or_else(|cause| self.break_down(cause));
        }
    }

    fn reap_sends(&mut self) {
        while let Some(entry) = self.send_completions.pop() {
            if self.succeeded(&entry) {
                self.finish_sends(entry.wr_id + 1);
            }
        }
    }

    /// Frees the buffers of the sends before number `end`.
    fn finish_sends(&mut self, end: u64) {
        for buffer in self.unfinished.drain(..(end - self.progress.finished) as usize) {
            self.send_buffers.release(buffer);
        }
        self.progress.finished = end;
    }

    #[inline]
    fn has_room(&self) -> bool {
        self.send_buffers.available() > 0
    }

    /// The datagram that an entry tells of, and its sender.
    #[inline]
    fn datagram(&self, entry: &ibv_wc) -> Option<(Path, &[u8])> {
        (entry.status == IBV_WC_SUCCESS && entry.wc_flags & IBV_WC_GRH != 0).then_some(())?;
        // SAFETY: the device has finished with the buffer, and gets it back only by `repost`.
        let bytes = unsafe {
            let view = self.receive_buffers.view(entry.wr_id as u32, entry.byte_len);
            slice::from_raw_parts(view.start().as_ptr(), view.len())
        };
        let ((header, datagram), info) = (bytes.split_first_chunk()?, self.port.info());
        // On RoCE the field is undefined.
        let lid = if info.lid == 0 { 0 } else { entry.slid };
        Some((Path::Verbs { gid: sender_gid(header, info.gid)?, lid, qpn: entry.src_qp }, datagram))
    }

    /// A datagram of the longest size is seldom a packet's last, and the next is close behind it.
    #[inline]
    fn await_rest(&mut self) {
        let (mtu, queue) = (self.port.info().mtu, &mut self.receive_completions);
        let is_cut = |entry: &ibv_wc| entry.byte_len as usize == HEADER_LEN + mtu;
        let mut looks = 0;
        while let taken = queue.taken().len()
            && queue.taken().iter().all(is_cut)
            && taken * mtu <= LONGEST_AWAITED
            && looks < PATIENCE
            && queue.take_more()
        {
            looks = if queue.taken().len() == taken { looks + 1 } else { 0 };
        }
    }

    /// Reports the first datagram that was taken, and offers those that its sender sent next.
    /// Returns how many are done with.
    #[inline]
    fn deliver(&self, sink: &mut impl DatagramSink) -> usize {
        let mut all = self.receive_completions.taken().iter().map_while(|one| self.datagram(one));
        let Some((from, first)) = all.next() else { return 1 };
        if let Some(listener) = self.listener.as_ref().filter(|_| is_call(first)) {
            listener.receive(first);
            return 1;
        }
        let next = all.map_while(|(path, next)| (path == from && !is_call(next)).then_some(next));
        1 + sink.burst(&from, first, next)
    }

    /// Batches a copy of `parts`, followed by `held` from where it is.
    #[inline]
    fn push(&mut self, to: &Path, parts: &[View<'_>], held: ibv_sge) -> Result<(), Full> {
        let Path::Verbs { gid, lid, qpn } = *to else {
            self.give_up_on(to, Error::Invalid("the path is not InfiniBand or RoCE"));
            return Ok(());
        };
        if self.port.fault().is_some() {
            return Ok(());
        } else if !self.has_room() {
            self.post_sends();
            self.reap_sends();
            self.was_full = !self.has_room();
            if self.was_full {
                return Err(Full);
            }
        }
        if !self.unreachable.is_empty() && self.unreachable.contains(to) {
            return Ok(());
        }
        let ah = match self.handles.get(&self.port, (gid, lid), &self.progress) {
            Ok(handle) => handle,
            Err(cause) => {
                self.give_up_on(to, cause);
                return Ok(());
            }
        };

        let Some(buffer) = self.send_buffers.acquire() else {
            self.was_full = true;
            return Err(Full);
        };
        self.unfinished.push_back(buffer);
        let staged = self.send_buffers.stage(buffer, parts);
        let request = self.sends.push_both(staged, held);
        request.wr_id = self.progress.sent;
        request.opcode = IBV_WR_SEND;
        request.wr.ud = ibv_send_ud { ah, remote_qpn: qpn, remote_qkey: Q_KEY };
        self.progress.sent += 1;
        let len = (staged.length + held.length) as usize;
        let inline = if len <= self.max_inline { IBV_SEND_INLINE } else { 0 };
        let signal =
            if self.progress.sent.is_multiple_of(SIGNAL_EVERY) { IBV_SEND_SIGNALED } else { 0 };
        request.send_flags = inline | signal;
        if held.length != 0 {
            (self.holds_until, self.batch_holds) = (self.progress.sent, true);
        }
        if self.sends.is_full() {
            self.post_sends();
        }
        Ok(())
    }

    #[cold]
    fn give_up_on(&mut self, to: &Path, cause: Error) {
        log::debug!("no route to {to}: {cause}");
        if self.unreachable.len() < MAX_UNREACHABLE && !self.unreachable.contains(to) {
            self.unreachable.push(*to);
        }
    }

    fn take_events(&mut self) {
        self.port.take_events();
        if self.handles.are_stale(&self.port) {
            self.break_down(Error::Device { what: "the port's GID has moved", code: 0 });
        }
    }

    /// Deals with whatever is not a datagram.
    #[cold]
    fn tend(&mut self, now: Instant, sink: &mut impl DatagramSink) {
        self.unreachable.drain(..).for_each(|path| sink.unreachable(&path));
        if now >= self.next_event_check {
            self.next_event_check = now + EVENT_PERIOD;
            self.take_events();
            // A failed send stops all later ones, however few they are.
            self.reap_sends();
        }
        if self.is_broken && self.port.fault().is_none() {
            self.restart().unwrap_or_else(|cause| self.port.fail(cause));
        }
    }
}

impl Datagram for Ud {
    fn path(&self) -> Path {
        let info = self.port.info();
        Path::Verbs { gid: info.gid.octets(), lid: info.lid, qpn: self.pair.number() }
    }

    fn limits(&self) -> DatagramLimits {
        let depth = self.receives_per_peer as usize;
        let mut limits = DatagramLimits::new("verbs", self.port.info().mtu, depth);
        limits.checksummed = true;
        limits.holds = self.port.device().max_sge >= 2;
        limits
    }

    fn reaches(&self, path: &Path) -> bool {
        self.port.reaches(path)
    }

    #[inline]
    fn send(&mut self, to: &Path, parts: &[View<'_>]) -> Result<(), Full> {
        self.push(to, parts, ibv_sge::default())
    }

    #[inline]
    unsafe fn send_run<const N: usize>(
        &mut self,
        to: &Path,
        run: &mut impl Run<N>,
    ) -> Result<(), Full> {
        loop {
            let parts = [run.header()[..].into(), run.payload()];
            let home = run.may_hold().then(|| run.home()).flatten();
            // SAFETY: a home never moves, and outlasts the device.
            let held = home.and_then(|block| unsafe { self.homes.describe(parts[1], block) });
            self.push(to, &parts[..2 - usize::from(held.is_some())], held.unwrap_or_default())?;
            if !run.advance() {
                return Ok(());
            }
        }
    }

    fn held(&mut self) -> Range<u64> {
        if self.progress.finished < self.holds_until {
            self.post_sends();
            self.reap_sends();
        }
        // A failed port finishes nothing, and sends nothing.
        let finished = if self.port.fault().is_some() { u64::MAX } else { self.progress.finished };
        finished.min(self.holds_until)..self.holds_until
    }

    #[inline]
    fn flush(&mut self) {
        if let Some(calls) = self.listener.as_ref().and_then(|listener| listener.take_outgoing()) {
            cold_path();
            calls.iter().for_each(|(to, call)| _ = self.send(to, &[call[..].into()]));
        }
        self.post_sends();
    }

    #[inline]
    fn poll(&mut self, now: Instant, budget: usize, sink: &mut impl DatagramSink) {
        if self.port.fault().is_some() {
            return;
        }
        self.progress.now = now;
        self.flush();
        let mut reported = 0;
        while reported < budget && self.receive_completions.peek().is_some() {
            self.await_rest();
            let count = self.deliver(sink);
            for _ in 0..count {
                if let Some(entry) = self.receive_completions.pop()
                    && self.succeeded(&entry)
                {
                    self.repost(entry.wr_id as u32).unwrap_or_else(|cause| self.break_down(cause));
                }
            }
            reported += count;
        }
        if self.receives() < self.receives_wanted() {
            self.add_receives().unwrap_or_else(|cause| self.break_down(cause));
        }
        self.post_receives().unwrap_or_else(|cause| self.break_down(cause));
        // A call may have been answered.
        self.flush();
        if self.is_broken || now >= self.next_event_check || !self.unreachable.is_empty() {
            self.tend(now, sink);
        }
    }

    fn prepare_wait(&mut self) -> Wait {
        if self.port.fault().is_some() {
            return Wait::FOREVER;
        }
        self.flush();
        self.channel.drain();
        self.take_events();
        if self.was_full {
            self.send_completions.arm();
        }
        self.reap_sends();
        let unblocked = self.was_full && self.has_room();
        self.was_full &= !unblocked;
        let has_news = self.is_broken || !self.unreachable.is_empty();
        if self.receive_completions.arm() || unblocked || has_news {
            Wait::Ready
        } else {
            Wait::FOREVER
        }
    }

    fn wait_descriptor(&self) -> Option<i32> {
        Some(self.channel.descriptor())
    }
}
