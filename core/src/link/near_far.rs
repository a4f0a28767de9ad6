//! Two devices behind one address.

use core::time::Duration;

use cambric_hal::{
    Access, Address, Capabilities, Device, Effort, Error, Full, Incident, Instant, Lent, Memory,
    MemorySource, OwnRdma, Path, PeerFault, PeerSlot, Policy, Rdma, Registration, Route, Sink,
    Token, Transfer, Verdict, View, ViewMut, Wait, WithRdma, ZeroCopy,
};

use crate::hint::likely;
use crate::storage::{Handle, HashIndex, Slab, Table, hash_of};

/// The far device is polled every time for this long after it last carried something.
const BUSY_FOR: Duration = Duration::from_millis(5);
/// After that it is polled only this often, because a poll may cost a system call.
const IDLE_INTERVAL: Duration = Duration::from_micros(10);
/// While it has no peer it can bring only a new one, which need not delay a near peer's answer.
const VACANT_INTERVAL: Duration = Duration::from_millis(100);
/// It is also polled after this many polls, since the time that they are given may be milliseconds old.
const IDLE_POLLS: i32 = 512;
/// The half of a remote key that mappings use.
const MAPPING_KEY: u64 = u64::MAX << 32;

/// The settings of a [`NearFar`] device.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct NearFarConfig {
    /// Slots are below this.
    pub max_peers: u32,
    /// The most registrations at once.
    pub max_registrations: u32,
    /// A descriptor that is readable when either device's is, where there is an operating system.
    pub wait_descriptor: Option<i32>,
    /// Told of each peer that has a path of the near device's kind, and why it is not used.
    pub on_fallback: fn(&Address, Error),
}

impl NearFarConfig {
    /// Settings for this many peers and 65,536 registrations.
    pub const fn new(max_peers: u32) -> Self {
        Self {
            max_peers,
            max_registrations: 1 << 16,
            wait_descriptor: None,
            on_fallback: |_, _| (),
        }
    }
}

/// Reaches a peer by the near device where that works, and by the far one otherwise.
///
/// The address is the far device's paths, then the near one's. Either may itself be a `NearFar`.
/// Memory is registered with both, under one remote key: a device that maps memory keeps its keys
/// to the high 32 bits, and sets [`Registration::MAPPED`]. One that transfers leaves that bit clear.
/// If its key has more than 32 bits, the memory is not mapped.
pub struct NearFar<N, F> {
    near: N,
    far: F,
    address: Address,
    config: NearFarConfig,
    slots: Slots,
    /// The local keys of each registration, near and far.
    registrations: Slab<[Option<u64>; 2]>,
    polls_to_far: i32,
    far_busy_until: Instant,
    far_due: Instant,
    /// Whether the far device was given work since it was last polled.
    far_stirred: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Side {
    #[default]
    Closed,
    Near,
    Far,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    side: Side,
    /// The hash of the address that it was dialled with, if that has a far path too. Otherwise 0.
    address: u64,
    /// The near device took that address, and then could not reach it.
    has_fallen_back: bool,
}

struct Slots {
    all: Table<Slot>,
    /// Those that have fallen back, by address.
    fallen_back: HashIndex,
    far_count: u32,
}

impl Slots {
    #[inline]
    fn get(&self, peer: PeerSlot) -> Slot {
        self.all.get(peer.0 as usize).copied().unwrap_or_default()
    }

    #[inline]
    fn side(&self, peer: PeerSlot) -> Side {
        self.get(peer).side
    }

    fn set(&mut self, peer: PeerSlot, slot: Slot) {
        let Some(place) = self.all.reach(peer.0 as usize) else { return };
        let old = core::mem::replace(place, slot);
        self.far_count += u32::from(slot.side == Side::Far);
        self.far_count -= u32::from(old.side == Side::Far);
        if old.has_fallen_back {
            self.fallen_back.remove(peer.0);
        }
        if slot.has_fallen_back {
            self.fallen_back.insert(slot.address, peer.0);
        }
    }

    /// Whether a slot may be dialled again by its far path. If another is open there already, this
    /// one was only trying the near path again.
    fn may_fall_back(&self, peer: PeerSlot) -> bool {
        let Slot { side, address, .. } = self.get(peer);
        let mut others = self.fallen_back.candidates(address).map(|it| self.get(PeerSlot(it)));
        side == Side::Near
            && address != 0
            && !others.any(|it| it.address == address && it.side == Side::Far)
    }
}

/// Calls a method on whichever device has the slot.
macro_rules! either {
    ($self:ident.$method:ident($peer:ident $(, $argument:expr)*)) => {
        if $self.slots.side($peer) == Side::Near {
            $self.near.$method($peer $(, $argument)*)
        } else {
            $self.stir_far();
            $self.far.$method($peer $(, $argument)*)
        }
    };
}

impl<N: Device, F: Device> NearFar<N, F> {
    /// Joins two devices, which must have the same incarnation.
    ///
    /// # Safety
    /// Neither device reports a token that it does not hold. The engine could not tell such a
    /// report from the other device's, and would free a buffer that the other still uses.
    #[allow(unsafe_code)]
    pub unsafe fn new(
        source: &'static dyn MemorySource,
        near: N,
        far: F,
        config: NearFarConfig,
    ) -> Result<Self, Error> {
        if near.address().incarnation() != far.address().incarnation() {
            return Err(Error::Invalid("the near and far devices have different incarnations"));
        }
        let address = near.address().paths().try_fold(far.address(), Address::with_path)?;
        let slots = Slots {
            all: Table::new(source, config.max_peers as usize)?,
            fallen_back: HashIndex::new(source, config.max_peers)?,
            far_count: 0,
        };
        Ok(Self {
            near,
            far,
            address,
            config,
            slots,
            registrations: Slab::new(source, config.max_registrations)?,
            polls_to_far: IDLE_POLLS,
            far_busy_until: Instant::ZERO,
            far_due: Instant::ZERO,
            far_stirred: false,
        })
    }

    /// The near device, for a caller that knows when the far one has no part in a send or a poll.
    ///
    /// # Safety
    /// The device must stay in place.
    #[allow(unsafe_code)]
    #[inline]
    pub unsafe fn near(&mut self) -> &mut N {
        &mut self.near
    }

    /// Counts a poll, and says whether it has to reach the far device.
    #[inline]
    pub fn is_far_due(&mut self, now: Instant) -> bool {
        if !likely(now < self.far_due) {
            return true;
        }
        self.polls_to_far -= 1;
        !likely(self.polls_to_far >= 0)
    }

    /// The key that the slot's device knows a registration by.
    fn local_key(&self, peer: PeerSlot, key: u64) -> Option<u64> {
        self.registrations.get(Handle::from_bits(key))?
            [usize::from(self.slots.side(peer) != Side::Near)]
    }

    /// The far device has been given work, so the next poll is to reach it.
    #[inline]
    fn stir_far(&mut self) {
        self.far_stirred = true;
        self.far_due = Instant::ZERO;
    }

    fn rdma_of(&mut self, peer: PeerSlot) -> Option<&mut dyn Rdma> {
        if self.slots.side(peer) == Side::Near {
            return self.near.rdma();
        }
        self.stir_far();
        self.far.rdma()
    }

    fn release(&mut self, [near, far]: [Option<u64>; 2]) {
        near.inspect(|&key| self.near.rdma().deregister(key));
        far.inspect(|&key| self.far.rdma().deregister(key));
    }

    #[inline(never)]
    fn poll_far(&mut self, now: Instant, budget: usize, sink: &mut impl Sink) {
        let mut watch = Watch { sink, slots: &mut self.slots, side: Side::Far, is_busy: false };
        self.far.poll(now, budget, &mut watch);
        if core::mem::take(&mut self.far_stirred) || watch.is_busy {
            self.far_busy_until = now + BUSY_FOR;
        }
        let interval = if self.slots.far_count == 0 { VACANT_INTERVAL } else { IDLE_INTERVAL };
        self.far_due = if now < self.far_busy_until { now } else { now + interval };
        self.polls_to_far = IDLE_POLLS;
    }
}

#[allow(unsafe_code)]
impl<N: Device, F: Device> Device for NearFar<N, F> {
    fn address(&self) -> Address {
        self.address
    }

    fn set_policy(&mut self, policy: Policy) {
        self.near.set_policy(policy);
        self.far.set_policy(policy);
    }

    fn open(&mut self, peer: PeerSlot, address: &Address) -> Result<(), Error> {
        if self.slots.all.reach(peer.0 as usize).is_none() {
            return Err(Error::Limit("the device's max_peers"));
        } else if self.slots.side(peer) != Side::Closed {
            return either!(self.open(peer, address));
        }
        let (own, hash) = (self.near.address(), hash_of(0, address) | 1);
        let is_named = address.paths().any(|path| own.paths().any(|own| own.same_kind(&path)));
        let before = self.slots.get(peer);
        let has_fallen_back = before.has_fallen_back && before.address == hash;
        let near = match is_named {
            true if has_fallen_back => Some(Err(PeerFault::Unreachable.into())),
            true => Some(self.near.open(peer, address)),
            false => None,
        };
        let has_far_path = address.paths().any(|path| !own.identity().same_kind(&path));
        let side = match near {
            Some(Ok(())) => Side::Near,
            Some(Err(busy @ Error::Busy(_))) => return Err(busy),
            Some(Err(why)) => {
                either!(self.open(peer, address))
                    .map_err(|far| if has_far_path { far } else { why })?;
                (self.config.on_fallback)(address, why);
                Side::Far
            }
            None => either!(self.open(peer, address)).map(|()| Side::Far)?,
        };
        self.slots.set(
            peer,
            Slot { side, address: if has_far_path { hash } else { 0 }, has_fallen_back },
        );
        Ok(())
    }

    fn close(&mut self, peer: PeerSlot) {
        if self.slots.side(peer) != Side::Closed {
            either!(self.close(peer));
            self.slots.set(peer, Slot::default());
        }
    }

    #[inline]
    fn route(&self, peer: PeerSlot) -> Route {
        let slot = self.slots.get(peer);
        let mut route =
            if slot.side == Side::Near { self.near.route(peer) } else { self.far.route(peer) };
        if slot.has_fallen_back {
            route.capabilities.insert(Capabilities::PROVISIONAL);
        }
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
        either!(self.send(peer, header, payload, more))
    }

    unsafe fn send_parts(
        &mut self,
        peer: PeerSlot,
        header: &[u8],
        parts: &[View<'_>],
        token: Option<Token>,
    ) -> Option<Result<Lent, Full>> {
        // SAFETY: the caller makes the same promise.
        unsafe { either!(self.send_parts(peer, header, parts, token)) }
    }

    #[inline]
    unsafe fn lend(
        &mut self,
        peer: PeerSlot,
        header: &[u8],
        payload: View<'_>,
        local_key: Option<u64>,
        token: Token,
    ) -> Result<Lent, Full> {
        let local_key = local_key.and_then(|key| self.local_key(peer, key));
        // SAFETY: the caller makes the same promise.
        unsafe { either!(self.lend(peer, header, payload, local_key, token)) }
    }

    fn recall(&mut self, peer: PeerSlot, token: Token) {
        either!(self.recall(peer, token));
    }

    #[inline]
    fn flush(&mut self) {
        self.near.flush();
        if self.far_stirred {
            self.far.flush();
        }
    }

    #[inline]
    fn poll(&mut self, now: Instant, budget: usize, sink: &mut impl Sink) {
        let mut watch = Watch { sink, slots: &mut self.slots, side: Side::Near, is_busy: false };
        self.near.poll(now, budget, &mut watch);
        if self.is_far_due(now) {
            self.poll_far(now, budget, sink);
        }
    }

    fn probe(&mut self, peer: PeerSlot) {
        either!(self.probe(peer));
    }

    fn is_settled(&mut self, peer: PeerSlot) -> bool {
        either!(self.is_settled(peer))
    }

    fn prepare_wait(&mut self) -> Wait {
        self.far_due = Instant::ZERO;
        self.near.prepare_wait().min(self.far.prepare_wait())
    }

    fn wait_descriptor(&self) -> Option<i32> {
        self.config.wait_descriptor
    }

    #[allow(unsafe_code)]
    fn own_rdma(&mut self) -> Option<OwnRdma<'_, Self>> {
        // SAFETY: it owns both devices, and passes on only what they report.
        Some(unsafe { OwnRdma::new(self) })
    }
}

#[allow(unsafe_code)]
impl<N: Device, F: Device> Rdma for NearFar<N, F> {
    unsafe fn register(&mut self, memory: Memory) -> Result<Registration, Error> {
        // SAFETY: the caller makes the same promise.
        let mut both =
            unsafe { [self.near.rdma().register(memory), self.far.rdma().register(memory)] };
        if let [Ok(near), Ok(far)] = both
            && near.remote_key & Registration::MAPPED != 0
            && far.remote_key & MAPPING_KEY != 0
        {
            self.near.rdma().deregister(near.local_key);
            both[0] = Err(Error::Unsupported("a mapping beside a key of over 32 bits"));
        }
        let keys = both.map(|side| side.ok().map(|registration| registration.local_key));
        // A device that can register must do so, or its peers would be handed a useless key.
        let refusal = both
            .into_iter()
            .filter_map(Result::err)
            .find(|error| !matches!(error, Error::Unsupported(_)));
        let stored = match (refusal, both) {
            (Some(refusal), _) | (None, [Err(refusal), Err(_)]) => Err(refusal),
            _ => self.registrations.insert(keys).or(Err(Error::Limit("max_registrations"))),
        };
        let local_key = stored.inspect_err(|_| self.release(keys))?.to_bits();
        let [near, far] = both.map(Result::unwrap_or_default);
        let remote_address = near.remote_address | far.remote_address;
        Ok(Registration::new(local_key, (near.remote_key | far.remote_key, remote_address)))
    }

    fn deregister(&mut self, local_key: u64) {
        let handle = Handle::from_bits(local_key);
        if self.registrations.get(handle).is_some() {
            let keys = self.registrations.remove(handle.index());
            self.release(keys);
        }
    }

    unsafe fn transfer(
        &mut self,
        peer: PeerSlot,
        mut transfer: Transfer,
        token: Token,
    ) -> Result<(), Error> {
        let unregistered =
            Error::Unsupported("a transfer of memory that this route has not registered");
        transfer.local_key = self.local_key(peer, transfer.local_key).ok_or(unregistered)?;
        transfer.remote_key = Registration::key_for_transfers(transfer.remote_key);
        // SAFETY: the caller makes the same promise.
        unsafe { self.rdma_of(peer).transfer(peer, transfer, token) }
    }

    fn offer_bytes(&mut self, peer: PeerSlot, bytes: View<'_>, effort: Effort) -> Option<u64> {
        self.rdma_of(peer)?.offer_bytes(peer, bytes, effort)
    }

    fn withdraw_bytes(&mut self, peer: PeerSlot, key: u64) -> bool {
        self.rdma_of(peer).is_none_or(|rdma| rdma.withdraw_bytes(peer, key))
    }

    fn fetch_bytes(
        &mut self,
        peer: PeerSlot,
        key: u64,
        address: u64,
        room: ViewMut<'_>,
        effort: Effort,
    ) -> bool {
        self.rdma_of(peer).is_some_and(|rdma| rdma.fetch_bytes(peer, key, address, room, effort))
    }

    /// For sending only: neither device may have a queue of its own.
    fn zero_copy(&mut self) -> Option<&mut dyn ZeroCopy> {
        self.stir_far();
        self.near.rdma().and_then(|near| near.zero_copy()).or_else(|| self.far.rdma()?.zero_copy())
    }

    #[inline]
    fn mapped(&mut self, peer: PeerSlot, remote_key: u64, access: Access) -> Option<ViewMut<'_>> {
        let key = remote_key & MAPPING_KEY;
        match self.slots.side(peer) {
            Side::Near => self.near.rdma()?.mapped(peer, key, access),
            _ => self.far.rdma()?.mapped(peer, key, access),
        }
    }
}

/// Passes on what one device reports, and notes which slots are its own.
struct Watch<'a, S> {
    sink: &'a mut S,
    slots: &'a mut Slots,
    side: Side,
    is_busy: bool,
}

impl<S: Sink> Sink for Watch<'_, S> {
    fn accept(&mut self, path: &Path) -> Option<PeerSlot> {
        self.is_busy = true;
        self.sink
            .accept(path)
            .inspect(|&peer| self.slots.set(peer, Slot { side: self.side, ..Slot::default() }))
    }

    #[inline]
    fn packet(&mut self, from: PeerSlot, packet: View<'_>) -> Verdict {
        self.is_busy = true;
        self.sink.packet(from, packet)
    }

    #[inline]
    fn packets<'a>(&mut self, from: PeerSlot, packets: impl Iterator<Item = View<'a>>) -> Verdict {
        self.is_busy = true;
        self.sink.packets(from, packets)
    }

    fn packet_in_parts(&mut self, from: PeerSlot, parts: &[View<'_>]) -> bool {
        self.is_busy = true;
        self.sink.packet_in_parts(from, parts)
    }

    fn unidentified(&mut self, packet: View<'_>) -> Verdict {
        self.is_busy = true;
        self.sink.unidentified(packet)
    }

    #[inline]
    fn place(
        &mut self,
        from: PeerSlot,
        header: &[u8],
        offset: usize,
        len: usize,
        fill: impl FnOnce(ViewMut<'_>) -> usize,
    ) {
        self.is_busy = true;
        self.sink.place(from, header, offset, len, fill);
    }

    fn immediate(&mut self, from: PeerSlot, data: u32, len: usize) -> Verdict {
        self.is_busy = true;
        self.sink.immediate(from, data, len)
    }

    fn done(&mut self, token: Token, result: Result<(), Error>) {
        self.sink.done(token, result);
    }

    fn down(&mut self, peer: PeerSlot, cause: Error) {
        // The engine dials again after `Busy`, and that dial takes the far device.
        let has_fallen_back =
            cause == PeerFault::Unreachable.into() && self.slots.may_fall_back(peer);
        let cause = if has_fallen_back { Error::Busy("near paths to the peer") } else { cause };
        self.slots.set(peer, Slot { side: Side::Closed, has_fallen_back, ..self.slots.get(peer) });
        self.sink.down(peer, cause);
    }

    fn count(&mut self, incident: Incident) {
        self.sink.count(incident);
    }
}
