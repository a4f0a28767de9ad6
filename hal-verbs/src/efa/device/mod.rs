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
mod traffic;

use core::mem;
use core::ptr::{self, NonNull};
use core::time::Duration;
use std::collections::HashMap;
use std::sync::Arc;

use cambric_hal::{
    Address, Capabilities, Device, Direction, Error, Full, Instant, LandingQueue, Lent, Memory,
    MemorySource, OwnRdma, Pages, Path, PeerFault, PeerSlot, Policy, Rdma, Registration, Route,
    Sink, Token, Transfer, View, Wait, ZeroCopy,
};
use rdma_core_sys::ibv_sge;

use self::card::Card;
pub use self::card::{CardInfo, cards};
pub use self::config::EfaConfig;
use self::config::Qkeys;
use self::inbox::{Inbox, ring_order};
use self::landing::Landing;
use self::outbox::{MARK, Outbox, Share, Ticket};
use self::peers::{Peer, Peers, State};
use self::queues::{AnyDriver, Driver, Queues};
use self::traffic::Traffic;
use crate::efa::ring::{Destination, Span, Work};
use crate::object::{Keys, MemoryRegion, Origin, narrow};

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
    traffic: Traffic,
    regions: HashMap<u64, MemoryRegion>,
    address: Address,
    route: Route,
    qkeys: Qkeys,
    keys: Keys,
    origin: Origin,
    card: Arc<Card>,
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
        let traffic = Traffic {
            outbox: Outbox::new(&card, source, queues.shape())?,
            inbox: Inbox::new(&card, source, &mut queues)?,
            landing: Landing::new(&queues, config.qkeys().of(config.incarnation)?),
            peers: Peers::new(config.max_peers.min(MARK - 1), queues.shape().names_strangers),
            failures: Vec::new(),
            receives: queues.shape().receives as usize * (1 + usize::from(config.zero_copy)),
            now: Instant::ZERO,
            has_chores: false,
        };
        Ok(Self {
            queues,
            traffic,
            regions: HashMap::new(),
            address: Address::new(path).with_incarnation(config.incarnation),
            route,
            qkeys: config.qkeys(),
            keys: if config.stock_peers && config.key == [0; 16] {
                Keys::Narrow
            } else {
                Keys::Wide
            },
            origin: Origin::here(),
            card,
        })
    }

    /// Has it read this clock while a peer is not ready. Polls may then give it a coarser time.
    pub fn with_clock(mut self, clock: fn() -> Instant) -> Self {
        self.traffic.outbox.clock = Some(clock);
        self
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
        [self.traffic.outbox.buffers.pages(), self.traffic.inbox.buffers.pages()]
    }

    #[inline]
    fn admit(&mut self, slot: PeerSlot, share: Share) -> Result<(Ticket<'_>, &mut Queues), Full> {
        if !self.origin.is_inherited()
            && let Some(peer) = self.traffic.peers.record(slot)
            && let Some(id) = self.traffic.outbox.vacancy(peer, share)
        {
            let peer = self.traffic.peers.record(slot).expect("it was just found");
            return Ok((self.traffic.outbox.take(id, slot, peer), &mut self.queues));
        }
        Err(self.refuse())
    }

    /// Readies requests for the next try, so that a sender need not poll to go on.
    #[cold]
    #[inline(never)]
    fn refuse(&mut self) -> Full {
        match &mut self.queues.driver {
            _ if self.origin.is_inherited() => {}
            AnyDriver::Rings(rings) => self.traffic.make_room(rings),
            AnyDriver::Calls(calls) => self.traffic.make_room(&mut **calls),
        }
        Full
    }

    /// Out of line, it leaves the registers to the loop over plain packets.
    #[cold]
    #[inline(never)]
    fn poll_in_full(&mut self, budget: usize, sink: &mut impl Sink) {
        match &mut self.queues.driver {
            _ if self.origin.is_inherited() => self.traffic.abandon(INHERITED, sink),
            AnyDriver::Rings(rings) => self.traffic.poll(rings, budget, sink),
            AnyDriver::Calls(calls) => {
                self.traffic.poll(&mut **calls, budget, sink);
                calls.flush_receives();
            }
        }
    }

    #[inline]
    fn check_process(&self) -> Result<(), Error> {
        if self.origin.is_inherited() { Err(INHERITED) } else { Ok(()) }
    }

    /// Whether every packet that was accepted has arrived, or never will.
    pub fn is_drained(&self) -> bool {
        self.traffic.peers.are_idle()
    }
}

fn span(start: NonNull<u8>, len: usize, key: u64) -> Span {
    let (key, address) = narrow(key, start.expose_provenance().get() as u64);
    Span { address, len: len as u32, key }
}

fn span_of(buffer: ibv_sge) -> Span {
    Span { address: buffer.addr, len: buffer.length, key: buffer.lkey }
}

/// # Safety
/// The span is of this process's memory.
#[inline]
unsafe fn start_of(span: Span) -> NonNull<u8> {
    // SAFETY: the caller's promise.
    unsafe { NonNull::new_unchecked(ptr::with_exposed_provenance_mut(span.address as usize)) }
}

impl Device for Efa {
    fn address(&self) -> Address {
        self.address
    }

    fn set_policy(&mut self, policy: Policy) {
        self.traffic.outbox.retry_not_ready = policy.retry_not_ready;
    }

    fn open(&mut self, slot: PeerSlot, address: &Address) -> Result<(), Error> {
        self.check_process()?;
        let efa = |path| if let Path::Efa { gid, qpn } = path { Some((gid, qpn)) } else { None };
        let (gid, qpn) = address.paths().find_map(efa).ok_or(PeerFault::Unreachable)?;
        let unnamed = Error::Invalid("an EFA address must have its incarnation, the Q_Key");
        let qkey = self.qkeys.of(address.incarnation().ok_or(unnamed)?)?;
        let handle = self.card.handle(gid)?;
        let to = Destination::new(handle.number, qpn, qkey);
        // Only the Q_Key changes. Earlier requests keep theirs, since it may change back.
        if let Some(peer) = self.traffic.peers.get(slot)
            && (peer.to.handle(), peer.to.qpn()) == (handle.number, qpn)
            && (peer.state != State::Failed || peer.to == to)
        {
            let old = mem::replace(&mut peer.to, to);
            if old != to {
                self.traffic.outbox.keep_qkey(slot, old.qkey());
            }
            return Ok(());
        }
        self.close(slot);
        self.traffic.peers.insert(slot, Peer::new(handle, to))
    }

    fn close(&mut self, slot: PeerSlot) {
        self.traffic.close(slot);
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
        let (ticket, queues) = self.admit(peer, Share::Third)?;
        ticket.send(queues, header, payload, more);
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
        // A recall copies the payload from the card's address, which a wide key would change.
        let local_key = local_key.filter(|&key| u32::try_from(key).is_ok());
        let Some(key) = local_key.filter(|_| can_gather && payload.len() >= MIN_LENT) else {
            return self.send(peer, header, payload, true).map(|()| Lent::Copied);
        };
        let payload = span(payload.start(), payload.len(), key);
        let (ticket, queues) = self.admit(peer, Share::Third)?;
        // SAFETY: the caller's promise.
        unsafe { ticket.lend(queues.any(), header, payload, token) };
        Ok(Lent::Held)
    }

    fn recall(&mut self, _: PeerSlot, token: Token) {
        self.traffic.outbox.recall(token);
        self.traffic.has_chores = true;
    }

    #[inline]
    fn flush(&mut self) {
        if !self.origin.is_inherited() {
            self.queues.any().flush_sends();
        }
    }

    #[inline]
    fn poll(&mut self, now: Instant, mut budget: usize, sink: &mut impl Sink) {
        self.traffic.now = now;
        if let AnyDriver::Rings(rings) = &mut self.queues.driver
            && !self.origin.is_inherited()
        {
            rings.flush_sends();
            if !self.traffic.has_chores && self.traffic.take_plain(rings, &mut budget, sink) {
                return;
            }
        }
        self.poll_in_full(budget, sink);
    }

    fn probe(&mut self, peer: PeerSlot) {
        // Anything unfinished finds out just as well.
        if self.traffic.peers.get(peer).is_some_and(|peer| peer.unfinished == 0) {
            _ = self.admit(peer, Share::Third).map(|(ticket, queues)| ticket.probe(queues));
        }
    }

    fn is_settled(&mut self, peer: PeerSlot) -> bool {
        self.flush();
        self.traffic
            .peers
            .get(peer)
            .is_none_or(|peer| peer.unfinished == 0 && peer.state != State::Failed)
    }

    fn prepare_wait(&mut self) -> Wait {
        if self.origin.is_inherited() {
            return self.traffic.peers.any().map_or(Wait::FOREVER, |_| Wait::Ready);
        }
        self.queues.any().flush_sends();
        let Traffic { outbox, now, .. } = &self.traffic;
        let wake = if self.queues.arm() { Instant::NEVER } else { outbox.time(*now) + NAP };
        let has_work = self.traffic.has_news() || self.queues.any().peek().is_some();
        if has_work { Wait::Ready } else { Wait::Until(wake.min(self.traffic.outbox.due)) }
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
        let region = unsafe { MemoryRegion::new(&self.card.domain, memory, self.keys) }?;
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
        let (key, address) =
            narrow(Registration::key_for_transfers(what.remote_key), what.remote_address);
        let remote = Span { address, len: local.len, key };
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
        let (ticket, queues) =
            self.admit(peer, Share::Third).map_err(|Full| Error::Busy("EFA send entries"))?;
        // SAFETY: the caller's promise.
        unsafe { ticket.hold(queues.any(), work, token, false) };
        Ok(())
    }

    fn zero_copy(&mut self) -> Option<&mut dyn ZeroCopy> {
        Some(self)
    }
}

impl ZeroCopy for Efa {
    fn queue(&self) -> Option<LandingQueue> {
        self.traffic.landing.queue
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
        unsafe { self.traffic.landing.post(&mut self.queues, buffer, token) }
    }

    fn send_to(
        &mut self,
        (peer, queue): (PeerSlot, LandingQueue),
        message: View<'_>,
        data: Option<u32>,
        token: Token,
    ) -> Result<(), Full> {
        let (ticket, queues) = self.admit(peer, Share::Fifth)?;
        ticket.land(queues.any(), queue, (message, data.map(ring_order)), token);
        Ok(())
    }
}
