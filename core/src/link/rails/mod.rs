//! Several devices of one kind as the rails of one endpoint.
//!
//! A peer is dialled on one rail, its *lead*, which carries every packet that may need order. The
//! dialler then asks on the lead for the addresses of the other rails, and joins each to the same
//! *bond*. A bond's slot on one rail is a *leg*.
#![allow(unsafe_code)]

mod bonds;
mod dial;
mod keys;
mod relay;
mod stripe;
mod wire;

use cambric_hal::{
    Address, Capabilities, Device, Error, Full, Instant, Lent, Memory, MemorySource, OwnRdma,
    PeerSlot, Policy, Rdma, Registration, Route, Sink, Token, Transfer, View, Wait,
};

use self::bonds::Bonds;
use self::dial::Detour;
use self::keys::{Keyring, Told};
use self::relay::Relay;
use self::wire::Message;
use crate::storage::Table;

const MAX_RAILS: usize = 8;

/// The settings of a [`Rails`] device.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RailsConfig {
    /// Slots are below this.
    pub max_peers: u32,
    /// The most registrations at once.
    pub max_registrations: u32,
    /// The most bytes that go on one rail at a time. It also bounds a write whose immediate the
    /// device carries; the engine sends a longer one in packets.
    pub stripe: usize,
    /// Whether the address has the second rail's path too, so that peers can get in when the first
    /// has failed. The two must have the same incarnation and secret.
    pub advertises_spare: bool,
    /// The source of bonds' ids. It must differ on every start.
    pub seed: u64,
    /// A descriptor that is readable when any rail's is, where there is an operating system.
    pub wait_descriptor: Option<i32>,
}

impl RailsConfig {
    /// Settings for this many peers, 65,536 registrations and stripes of 256 KiB.
    pub const fn new(max_peers: u32, seed: u64) -> Self {
        let (max_registrations, stripe, advertises_spare) = (1 << 16, 256 << 10, true);
        Self { max_peers, max_registrations, stripe, advertises_spare, seed, wait_descriptor: None }
    }

    /// How many slots each rail must have. A dialler takes one before the engine hears of it.
    pub const fn slots_per_rail(&self) -> u32 {
        self.max_peers.saturating_add(self.max_peers.div_ceil(16))
    }
}

/// Stripes bulk data and transfers over up to eight devices. Rail *n* talks to the peer's rail *n*.
///
/// Nothing is replayed, since that could double an immediate. A rail that fails fails the
/// operations that it holds, and is left out until it can be joined again. If it is a peer's lead,
/// that peer is reported down, and the next dial takes another. A peer without rails is reached on
/// the first.
///
/// A rail's [`Sink::done`] must mean that the bytes arrived, not merely that they left.
pub struct Rails<D> {
    rails: Table<D>,
    state: State,
    address: Address,
    stripe: usize,
    wait_descriptor: Option<i32>,
}

/// All but the devices, so that it can be changed while one is being polled.
struct State {
    bonds: Bonds,
    keyring: Keyring,
    addresses: heapless::Vec<Address, MAX_RAILS>,
    detours: heapless::Vec<Detour, 16>,
    /// The rail that the next dial tries first.
    best_lead: usize,
    /// By bit: the rails that have been offered to any peer. Only on these can a dialler be joining.
    on_offer: u8,
    now: Instant,
    /// When a transfer stops waiting for keys.
    wake_at: Instant,
    next_sweep: Instant,
    /// Whether some bond may have a parting.
    has_partings: bool,
}

impl<D: Device> Rails<D> {
    /// Joins from one to eight devices, each with [enough slots](RailsConfig::slots_per_rail).
    pub fn new(
        source: &'static dyn MemorySource,
        devices: impl IntoIterator<Item = D>,
        config: &RailsConfig,
    ) -> Result<Self, Error> {
        const COUNT: Error = Error::Invalid("an endpoint has from 1 to 8 rails");
        if config.stripe < Route::MIN_PACKET {
            return Err(Error::Invalid("a stripe is at least 512 bytes"));
        }
        let mut rails = Table::new(source, MAX_RAILS)?;
        devices.into_iter().try_for_each(|device| rails.push(device).or(Err(COUNT)))?;
        let addresses: heapless::Vec<_, MAX_RAILS> = rails.iter().map(D::address).collect();
        let mut address = *addresses.first().ok_or(COUNT)?;
        if let Some(spare) = addresses.get(1).filter(|_| config.advertises_spare) {
            if (spare.incarnation(), spare.secret()) != (address.incarnation(), address.secret()) {
                return Err(Error::Invalid("the first two rails differ in incarnation or secret"));
            }
            address = address.with_path(spare.identity())?;
        }
        let state = State {
            bonds: Bonds::new(source, rails.len(), config)?,
            keyring: Keyring::new(source, config.max_registrations)?,
            addresses,
            detours: heapless::Vec::new(),
            best_lead: 0,
            on_offer: 0,
            now: Instant::ZERO,
            wake_at: Instant::ZERO,
            next_sweep: Instant::NEVER,
            has_partings: false,
        };
        let RailsConfig { stripe, wait_descriptor, .. } = *config;
        Ok(Self { rails, state, address, stripe, wait_descriptor })
    }

    #[cold]
    fn end_partings(&mut self, engine: &mut impl Sink) {
        self.state.has_partings = false;
        for slot in 0..self.state.bonds.all.len() {
            let bond = &self.state.bonds.all[slot];
            if bond.parting.is_some() {
                let lead = bond.lead;
                Relay::of(&mut self.rails, lead, &mut self.state, engine)
                    .1
                    .end_parting(slot as u32);
            }
        }
    }

    fn for_each_leg(&mut self, peer: PeerSlot, mut visit: impl FnMut(&mut D, PeerSlot)) {
        let legs = self.state.bonds.get(peer.0).map(|bond| bond.legs).unwrap_or_default();
        for (rail, leg) in self.rails.iter_mut().zip(legs) {
            leg.inspect(|&leg| visit(rail, leg));
        }
    }

    /// Whether all that took one of these rails has arrived.
    fn have_settled(&mut self, peer: PeerSlot, mask: u8) -> bool {
        let Some(bond) = self.state.bonds.get_mut(peer.0) else { return true };
        let mut unsettled = 0;
        for (rail, leg) in bond.in_turn(mask) {
            unsettled |= u8::from(!self.rails[rail].is_settled(leg)) << rail;
        }
        bond.copied &= unsettled | !mask;
        unsettled == 0
    }
}

impl<D: Device> Device for Rails<D> {
    fn address(&self) -> Address {
        self.address
    }

    fn set_policy(&mut self, policy: Policy) {
        self.rails.iter_mut().for_each(|rail| rail.set_policy(policy));
    }

    fn open(&mut self, peer: PeerSlot, address: &Address) -> Result<(), Error> {
        match self.state.bonds.get(peer.0) {
            Some(_) => self.reopen(peer.0, address),
            None => self.dial(peer.0, address),
        }
    }

    fn close(&mut self, peer: PeerSlot) {
        self.state.bonds.end(peer.0);
        self.tidy();
    }

    fn route(&self, peer: PeerSlot) -> Route {
        let Some((rail, leg)) = self.state.bonds.lead_of(peer.0) else {
            return Route::new("rails", Capabilities::empty(), Route::MIN_PACKET);
        };
        let mut route = self.rails[rail].route(leg);
        route.capabilities.remove(Capabilities::MAPPED | Capabilities::LENDS_IN_ORDER);
        route.max_bulk = route.max_bulk.min(self.stripe.max(route.max_packet));
        route.max_transfer = route.max_transfer.min(self.stripe);
        route
    }

    #[inline]
    fn send(
        &mut self,
        peer: PeerSlot,
        header: &[u8],
        payload: View<'_>,
        more: bool,
    ) -> Result<(), Full> {
        let (rail, leg) = self.state.bonds.lead_of(peer.0).ok_or(Full)?;
        self.rails[rail].send(leg, header, payload, more)
    }

    unsafe fn lend(
        &mut self,
        peer: PeerSlot,
        header: &[u8],
        payload: View<'_>,
        local_key: Option<u64>,
        token: Token,
    ) -> Result<Lent, Full> {
        // SAFETY: the caller makes the same promise.
        unsafe { self.lend_in_turn(peer, header, payload, local_key, token) }
    }

    fn recall(&mut self, peer: PeerSlot, token: Token) {
        self.for_each_leg(peer, |rail, leg| rail.recall(leg, token));
    }

    fn flush(&mut self) {
        self.rails.iter_mut().for_each(D::flush);
    }

    fn poll(&mut self, now: Instant, budget: usize, engine: &mut impl Sink) {
        self.state.now = now;
        for rail in 0..self.rails.len() {
            let (device, mut relay) = Relay::of(&mut self.rails, rail, &mut self.state, engine);
            device.poll(now, budget, &mut relay);
        }
        if self.state.has_partings {
            self.end_partings(engine);
        }
        if now >= self.state.next_sweep {
            self.sweep();
        }
        if !self.state.bonds.doomed.is_empty() || !self.state.bonds.errands.is_empty() {
            self.tidy();
        }
    }

    fn probe(&mut self, peer: PeerSlot) {
        self.for_each_leg(peer, D::probe);
        self.have_settled(peer, self.state.bonds.get(peer.0).map_or(0, |bond| bond.copied));
        self.announce_detour(peer.0);
        self.mend(peer.0);
    }

    fn is_settled(&mut self, peer: PeerSlot) -> bool {
        let Some((rail, leg)) = self.state.bonds.lead_of(peer.0) else { return true };
        // What follows on the lead, a farewell say, must not be delivered before the other rails'.
        let used = self.state.bonds.all[peer.0 as usize].used;
        if used != 0 {
            if !self.have_settled(peer, used)
                || self.rails[rail].send(leg, &Message::Barrier.emit(), View::EMPTY, false).is_err()
            {
                return false;
            }
            self.state.bonds.all[peer.0 as usize].used = 0;
        }
        self.rails[rail].is_settled(leg)
    }

    fn prepare_wait(&mut self) -> Wait {
        if self.state.has_partings {
            return Wait::Ready;
        }
        let own = Some(self.state.wake_at).filter(|&at| at > self.state.now);
        let own = Wait::Until(own.unwrap_or(Instant::NEVER).min(self.state.next_sweep));
        self.rails.iter_mut().map(D::prepare_wait).fold(own, Wait::min)
    }

    fn wait_descriptor(&self) -> Option<i32> {
        self.wait_descriptor
    }

    fn own_rdma(&mut self) -> Option<OwnRdma<'_, Self>> {
        // SAFETY: it owns the rails, and reports a token once they all have.
        Some(unsafe { OwnRdma::new(self) })
    }
}

impl<D: Device> Rdma for Rails<D> {
    unsafe fn register(&mut self, memory: Memory) -> Result<Registration, Error> {
        // SAFETY: the caller makes the same promise.
        unsafe { self.state.keyring.register(&mut self.rails, memory) }
    }

    fn deregister(&mut self, local_key: u64) {
        let Some((key, told)) = self.state.keyring.deregister(&mut self.rails, local_key) else {
            return;
        };
        let slots = match told {
            Told::Nobody => 0..0,
            Told::One(bond) => self.state.bonds.find(bond).map_or(0..0, |slot| slot..slot + 1),
            Told::Several => 0..self.state.bonds.all.len() as u32,
        };
        for slot in slots {
            if self.state.bonds.get(slot).is_some_and(|bond| bond.knows_keys) {
                self.send_now(slot, Message::Forget { key });
            }
        }
    }

    unsafe fn transfer(
        &mut self,
        peer: PeerSlot,
        transfer: Transfer,
        token: Token,
    ) -> Result<(), Error> {
        // SAFETY: the caller makes the same promise.
        unsafe { self.transfer_in_turn(peer, transfer, token) }
    }
}
