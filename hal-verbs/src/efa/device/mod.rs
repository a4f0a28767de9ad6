//! One SRD queue pair as a [`Device`].
#![allow(unsafe_code)]

mod calls;
mod card;
mod config;
mod inbox;
mod landing;
mod outbox;
mod peers;
mod queues;
mod setup;

use core::hint::cold_path;
use core::ptr::NonNull;
use core::time::Duration;
use std::collections::HashMap;
use std::sync::Arc;

use cambric_hal::{
    Address, Capabilities, Device, Direction, Error, Full, Instant, Landed, LandingQueue, Lent,
    Memory, MemorySource, OwnRdma, Pages, Path, PeerFault, PeerSlot, Policy, Rdma, Registration,
    Route, Sink, Token, Transfer, View, Wait, ZeroCopy,
};
use rdma_core_sys::ibv_sge;

use self::card::Card;
pub use self::card::{CardInfo, cards};
pub use self::config::EfaConfig;
use self::config::Qkeys;
use self::inbox::{Inbox, ring_order};
use self::landing::Landing;
use self::outbox::{FIRST_PAUSE, Outbox, Ticket};
use self::peers::{Peer, Peers, State};
use self::queues::Queues;
use crate::efa::ring::{Completion, Destination, Span, Work};
use crate::object::{MemoryRegion, Origin};

/// A payload shorter than this is copied, which is cheaper than a second fetch by the card.
const MIN_LENT: usize = 512;
/// How long a sleeper sleeps on a card that cannot interrupt.
const NAP: Duration = Duration::from_millis(1);

const INHERITED: Error = Error::Unsupported("an EFA endpoint of the parent process");

/// An endpoint on an EFA card: one queue pair that reaches every peer, reliably and in any order.
///
/// The card tells when a peer is gone, by its own clock, so [`Policy::silence_timeout`] has no
/// effect. A peer's card answers for it while it computes, and even while it is stopped.
///
/// A forked child shares its parent's rings, so there it touches none and every peer is down.
pub struct Efa {
    // Declared first, so that the card lets go before any memory is freed.
    queues: Queues,
    outbox: Outbox,
    inbox: Inbox,
    landing: Landing,
    peers: Peers,
    failures: Vec<Failure>,
    regions: HashMap<u64, MemoryRegion>,
    address: Address,
    route: Route,
    qkeys: Qkeys,
    now: Instant,
    origin: Origin,
    card: Arc<Card>,
}

/// A peer that is down, and is not yet reported so.
struct Failure {
    slot: PeerSlot,
    cause: Error,
    /// How many more completions may still be its packets.
    horizon: usize,
}

impl Efa {
    /// Opens an endpoint, whose packet buffers come from `source`.
    pub fn new(source: &'static dyn MemorySource, config: &EfaConfig) -> Result<Self, Error> {
        config.check()?;
        let card = Card::open(config.card.as_deref())?;
        let mut queues = Queues::new(&card, config)?;
        let path = Path::Efa { gid: card.gid, qpn: queues.qpn() };
        let mut route = card.route;
        route.capabilities |= queues.shape().capabilities();
        Ok(Self {
            outbox: Outbox::new(&card, source, queues.shape())?,
            inbox: Inbox::new(&card, source, &mut queues)?,
            landing: Landing::new(&queues, config.qkeys().of(config.incarnation)?),
            peers: Peers::new(config.max_peers, queues.shape().names_strangers),
            queues,
            failures: Vec::new(),
            regions: HashMap::new(),
            address: Address::new(path).with_incarnation(config.incarnation),
            route,
            qkeys: config.qkeys(),
            now: Instant::ZERO,
            origin: Origin::here(),
            card,
        })
    }

    /// The name of the card.
    pub fn card_name(&self) -> &str {
        self.card.context().info().name()
    }

    /// Whether it drives the rings itself, rather than through verbs calls.
    pub fn has_rings(&self) -> bool {
        self.queues.has_rings()
    }

    /// The longest packet that travels in its send entry, which spares the card a fetch.
    pub fn max_inline(&self) -> usize {
        self.queues.shape().inline as usize
    }

    /// The pages that its first send buffers and its first receive buffers were given.
    pub fn pages(&self) -> [Pages; 2] {
        [self.outbox.buffers.pages(), self.inbox.buffers.pages()]
    }

    #[inline(always)]
    fn admit(&mut self, peer: PeerSlot) -> Result<Ticket<'_>, Full> {
        self.check_process().map_err(|_| Full)?;
        self.outbox.admit(&mut self.queues, &mut self.peers, peer)
    }

    #[inline(always)]
    fn check_process(&self) -> Result<(), Error> {
        if self.origin.is_inherited() { Err(INHERITED) } else { Ok(()) }
    }

    /// Deals with completions until `budget` of them were receives, and returns how many were.
    /// Sends cost no budget: there are only so many, and none is posted meanwhile.
    #[inline(always)]
    fn take_completions(
        &mut self,
        pop: impl Fn(&mut Queues) -> Option<Completion>,
        budget: usize,
        sink: &mut impl Sink,
    ) -> usize {
        let Self { queues, outbox, inbox, landing, peers, failures, now, .. } = self;
        let mut polled = 0;
        while polled < budget
            && let Some(Completion { id, status, arrival }) = pop(queues)
        {
            if let Some(arrival) = arrival {
                polled += 1;
                if id < landing::FIRST_ID || arrival.is_unsolicited {
                    inbox.complete(id, status, arrival, queues, peers, sink);
                } else {
                    cold_path();
                    let from = peers.find(arrival.origin, arrival.qpn);
                    let data = arrival.immediate.map(ring_order);
                    landing.complete(
                        id,
                        status,
                        Landed::new(from, arrival.len as usize, data),
                        sink,
                    );
                }
            } else if let Some((slot, cause)) = outbox.complete(id, status, peers, *now, sink) {
                cold_path();
                let pairs = 1 + usize::from(landing.queue.is_some());
                let horizon = pairs * queues.shape().receives as usize + polled;
                failures.push(Failure { slot, cause, horizon });
            }
        }
        polled
    }

    /// Out of line, it leaves the registers to the loop over the rings.
    #[inline(never)]
    fn take_completions_by_call(&mut self, budget: usize, sink: &mut impl Sink) -> usize {
        self.take_completions(Queues::pop_by_call, budget, sink)
    }

    /// Whether every packet that was accepted has arrived, or never will.
    pub fn is_drained(&self) -> bool {
        self.peers.are_idle()
    }

    /// Ends all that a forked child inherited.
    #[cold]
    #[inline(never)]
    fn disown(&mut self, sink: &mut impl Sink) {
        self.outbox.abandon(INHERITED, &mut self.peers, sink);
        while let Some(slot) = self.peers.any() {
            self.close(slot);
            sink.down(slot, INHERITED);
        }
    }

    /// Reports the failed peers whose packets have all been handed over.
    #[cold]
    #[inline(never)]
    fn report_failures(&mut self, polled: usize, sink: &mut impl Sink) {
        let polled = if self.queues.is_empty() { usize::MAX } else { polled };
        for failure in &mut self.failures {
            failure.horizon = failure.horizon.saturating_sub(polled);
        }
        while let Some(&Failure { slot, cause, .. }) = self.failures.iter().find(|failure| {
            failure.horizon == 0 && !self.inbox.has_deferred_from(failure.slot, &mut self.peers)
        }) {
            self.close(slot);
            sink.down(slot, cause);
        }
    }
}

fn span(start: NonNull<u8>, len: usize, key: u64) -> Span {
    Span { address: start.expose_provenance().get() as u64, len: len as u32, key: key as u32 }
}

fn span_of(buffer: ibv_sge) -> Span {
    Span { address: buffer.addr, len: buffer.length, key: buffer.lkey }
}

impl Device for Efa {
    fn address(&self) -> Address {
        self.address
    }

    fn set_policy(&mut self, policy: Policy) {
        self.outbox.retry_not_ready = policy.retry_not_ready;
    }

    fn open(&mut self, slot: PeerSlot, address: &Address) -> Result<(), Error> {
        self.check_process()?;
        let efa = |path| if let Path::Efa { gid, qpn } = path { Some((gid, qpn)) } else { None };
        let (gid, qpn) = address.paths().find_map(efa).ok_or(PeerFault::Unreachable)?;
        let unnamed = Error::Invalid("an EFA address must have its incarnation, the Q_Key");
        let qkey = self.qkeys.of(address.incarnation().ok_or(unnamed)?)?;
        let handle = self.card.handle(gid)?;
        let to = Destination { handle: handle.number, qpn, qkey };
        // Only the Q_Key changes. Earlier requests keep theirs, since it may change back.
        if let Some(peer) = self.peers.get(slot)
            && (peer.to.handle, peer.to.qpn) == (to.handle, to.qpn)
            && (peer.state != State::Failed || peer.to == to)
        {
            peer.to = to;
            return Ok(());
        }
        self.close(slot);
        let (pause, state) = (FIRST_PAUSE, State::Ready);
        self.peers.insert(
            slot,
            Peer { handle, to, landing: to, unfinished: 0, has_answered: false, pause, state },
        )
    }

    fn close(&mut self, slot: PeerSlot) {
        if let Some(peer) = self.peers.remove(slot) {
            self.failures.retain(|failure| failure.slot != slot);
            self.outbox.orphan(slot, peer);
        }
    }

    fn route(&self, _: PeerSlot) -> Route {
        self.route
    }

    #[inline]
    fn send(
        &mut self,
        peer: PeerSlot,
        header: &[u8],
        payload: View<'_>,
        more: bool,
    ) -> Result<(), Full> {
        self.admit(peer)?.send(header, payload);
        if !more {
            self.queues.flush_sends();
        }
        Ok(())
    }

    unsafe fn lend(
        &mut self,
        peer: PeerSlot,
        header: &[u8],
        payload: View<'_>,
        local_key: Option<u64>,
        token: Token,
    ) -> Result<Lent, Full> {
        let can_gather = self.queues.shape().send_buffers > 1 && !header.is_empty();
        let Some(key) = local_key.filter(|_| can_gather && payload.len() >= MIN_LENT) else {
            return self.send(peer, header, payload, true).map(|()| Lent::Copied);
        };
        // SAFETY: the caller's promise.
        unsafe { self.admit(peer)?.lend(header, span(payload.start(), payload.len(), key), token) };
        Ok(Lent::Held)
    }

    fn recall(&mut self, _: PeerSlot, token: Token) {
        self.outbox.recall(token);
    }

    #[inline]
    fn flush(&mut self) {
        if !self.origin.is_inherited() {
            self.queues.flush_sends();
        }
    }

    #[inline]
    fn poll(&mut self, now: Instant, budget: usize, sink: &mut impl Sink) {
        if self.origin.is_inherited() {
            return self.disown(sink);
        }
        self.now = now;
        self.queues.flush_sends();
        let mut left = budget;
        if self.inbox.has_deferred() {
            left = self.inbox.offer_again(left, &mut self.queues, &mut self.peers, sink);
        }
        let polled = match self.queues.has_rings() {
            true => self.take_completions(Queues::pop_from_ring, left, sink),
            false => self.take_completions_by_call(left, sink),
        };
        self.queues.replenish();
        if !self.failures.is_empty() {
            self.report_failures(polled, sink);
        }
        if now >= self.outbox.due {
            self.outbox.retry(&mut self.queues, &mut self.peers, now, sink);
        }
    }

    fn probe(&mut self, peer: PeerSlot) {
        // Anything unfinished finds out just as well.
        if self.peers.get(peer).is_some_and(|peer| peer.unfinished == 0) {
            _ = self.admit(peer).map(Ticket::probe);
            self.flush();
        }
    }

    fn is_settled(&mut self, peer: PeerSlot) -> bool {
        self.flush();
        self.peers.get(peer).is_none_or(|peer| peer.unfinished == 0 && peer.state != State::Failed)
    }

    fn prepare_wait(&mut self) -> Wait {
        if self.origin.is_inherited() {
            return self.peers.any().map_or(Wait::FOREVER, |_| Wait::Ready);
        }
        self.queues.flush_sends();
        let wake = if self.queues.arm() { Instant::NEVER } else { self.now + NAP };
        let is_reportable =
            |failure: &Failure| !self.inbox.has_deferred_from(failure.slot, &mut self.peers);
        let has_work = self.failures.iter().any(is_reportable)
            || !self.queues.is_empty()
            || self.inbox.is_worth_offering()
            || self.outbox.due <= self.now;
        if has_work { Wait::Ready } else { Wait::Until(wake.min(self.outbox.due)) }
    }

    fn wait_descriptor(&self) -> Option<i32> {
        self.queues.descriptor()
    }

    fn own_rdma(&mut self) -> Option<OwnRdma<'_, Self>> {
        // SAFETY: tokens follow the card's completions, and a drop destroys the queues.
        Some(unsafe { OwnRdma::new(self) })
    }
}

impl Rdma for Efa {
    unsafe fn register(&mut self, mut memory: Memory) -> Result<Registration, Error> {
        self.check_process()?;
        // The kernel refuses rights that the card cannot serve. The engine emulates those.
        memory.remote &= self.queues.shape().remote_access;
        // SAFETY: the caller's promise.
        let region = unsafe { MemoryRegion::new(&self.card.domain, memory) }?;
        let registration = region.registration();
        self.regions.insert(registration.local_key, region);
        Ok(registration)
    }

    fn deregister(&mut self, local_key: u64) {
        self.regions.remove(&local_key);
    }

    unsafe fn transfer(
        &mut self,
        peer: PeerSlot,
        what: Transfer,
        token: Token,
    ) -> Result<(), Error> {
        self.check_process()?;
        let local = span(what.start, what.len, what.local_key);
        let key = u32::try_from(what.remote_key).map_err(|_| cambric_hal::AccessFault::Key)?;
        let remote = Span { address: what.remote_address, len: local.len, key };
        let (work, needs) = match what.direction {
            Direction::Read => (Work::Read { local, remote }, Capabilities::READ),
            Direction::Write { immediate } => {
                let immediate = immediate.map(ring_order);
                (Work::Write { local, remote, immediate }, Capabilities::WRITE)
            }
        };
        if !self.route.capabilities.contains(needs) {
            return Err(Error::Unsupported("this kind of remote access by this EFA endpoint"));
        } else if what.len > self.card.route.max_transfer {
            return Err(Error::Limit("the EFA card's largest read or write"));
        }
        let ticket = self.admit(peer).map_err(|Full| Error::Busy("EFA send entries"))?;
        // SAFETY: the caller's promise.
        unsafe { ticket.hold(work, token) };
        self.queues.flush_sends();
        Ok(())
    }

    fn zero_copy(&mut self) -> Option<&mut dyn ZeroCopy> {
        Some(self)
    }
}

impl ZeroCopy for Efa {
    fn queue(&self) -> Option<LandingQueue> {
        self.landing.queue
    }

    unsafe fn post(
        &mut self,
        start: NonNull<u8>,
        len: usize,
        local_key: u64,
        token: Token,
    ) -> Result<(), Error> {
        self.check_process()?;
        let buffer = span(start, len.min(self.card.route.max_packet), local_key);
        // SAFETY: the caller's promise.
        unsafe { self.landing.post(&mut self.queues, buffer, token) }
    }

    fn send_to(
        &mut self,
        (peer, queue): (PeerSlot, LandingQueue),
        message: View<'_>,
        data: Option<u32>,
        token: Token,
    ) -> Result<(), Full> {
        self.admit(peer)?.land(queue, message, data.map(ring_order), token)
    }
}
