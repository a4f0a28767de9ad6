//! The reliable device, as its owner sees it.
// `Device` has unsafe methods.
#![allow(unsafe_code)]

use std::sync::MutexGuard;
use std::time::Duration;

use cambric_hal::{
    Address, Capabilities, Device, Direction, Error, Full, Incident, Instant, Lent, Memory,
    OwnRdma, PeerFault, PeerSlot, Policy, Rdma, Registration, Route, Sink, Token, Transfer,
    Verdict, View, Wait,
};

use crate::pinned::{Reach, Span};
use crate::port::{Item, Origin, PortId};
use crate::trace::Way;
use crate::work::{End, Job};
use crate::world::World;
use crate::{Charge, Network, Profile};

/// How soon a packet that the sink put off should be offered again.
const OFFER_AGAIN: Duration = Duration::from_millis(1);

/// A simulated [`Device`], made by [`Network::reliable`].
///
/// Like a NIC or a kernel, it answers its peers whether or not its owner polls. Once its node has
/// been killed it takes every call and does nothing.
#[derive(Debug)]
pub struct Reliable {
    pub(crate) network: Network,
    pub(crate) id: PortId,
    pub(crate) address: Address,
    pub(crate) profile: Profile,
}

impl Reliable {
    fn world(&self) -> MutexGuard<'_, World> {
        self.network.world()
    }

    /// Posts work, if there is room. Returns whether the device is there to do it.
    fn post(
        &self,
        slot: PeerSlot,
        job: Job,
        bytes: impl FnOnce() -> Vec<u8>,
        held: Option<(Token, Reach)>,
    ) -> Result<bool, Full> {
        let mut world = self.world();
        let Some(port) = world.living(self.id) else { return Ok(false) };
        let (from, peer) = (port.node, port.open_peer(slot));
        let (way, unsettled, end) = (Way { from, to: peer.node }, peer.unsettled, peer.end);
        let unread = end.map_or(0, |end| world.connection(end.other()).unread);
        let has_hung_up = end.is_some_and(|end| world.connection(end).has_heard_hang_up);
        if has_hung_up
            || unsettled + unread >= self.profile.send_depth
            || world.refuses_send(self.id, way)
        {
            world.port(self.id).open_peer(slot).awaited = true;
            return Err(Full);
        }
        world.post(self.id, slot, job, bytes(), held);
        Ok(true)
    }

    /// The slot of a sender, after asking the sink to accept a new connection.
    fn slot_of(&self, from: Origin, sink: &mut impl Sink) -> Option<PeerSlot> {
        let mut world = self.world();
        let end = match from {
            Origin::Node(node) => return world.port(self.id).slots_of.get(&node)?.last().copied(),
            Origin::Connection(end) => end,
        };
        let (node, connection) = (world.connection(end.other()).node, world.connection(end));
        if connection.slot.is_some() || connection.closed.is_some() {
            return connection.slot;
        }
        drop(world);
        let slot = sink.accept(&self.profile.naming.path(node));
        match slot {
            Some(slot) => self.world().bind(self.id, slot, node, Some(end)),
            None => self.world().hang_up(end, Some(PeerFault::Full)),
        }
        slot
    }

    /// Gives a receive buffer back, which may make room for the sender.
    fn consumed(&self, from: Origin) {
        let mut world = self.world();
        world.port(self.id).received -= 1;
        let Origin::Connection(end) = from else { return };
        world.connection(end).unread -= 1;
        let sender = world.connection(end.other());
        if let Some((port, slot)) = sender.port.zip(sender.slot)
            && let Some(port) = world.living(port)
        {
            port.wake_for(slot);
        }
    }

    /// Hands a payload over as up to three pieces, in any order and with short writes.
    fn place(&self, slot: PeerSlot, header: &[u8], payload: &[u8], sink: &mut impl Sink) {
        let mut rng = self.world().rng.fork();
        let mut cuts = [0, rng.usize(..=payload.len()), rng.usize(..=payload.len()), payload.len()];
        cuts.sort_unstable();
        let mut pieces = [0, 1, 2].map(|piece| cuts[piece]..cuts[piece + 1]);
        rng.shuffle(&mut pieces);
        for mut piece in pieces {
            while !piece.is_empty() {
                let ready = if rng.u8(..4) == 0 { rng.usize(..piece.len()) } else { piece.len() };
                let mut written = None;
                sink.place(slot, header, piece.start, piece.len(), |mut room| {
                    assert!((1..=piece.len()).contains(&room.len()), "`place` gave bad room");
                    *written.insert(room.copy_from(payload[piece.start..][..ready].into()))
                });
                piece.start += written.expect("`place` did not call `fill`");
            }
        }
    }

    fn offer_packet(
        &self,
        from: Origin,
        bytes: &[u8],
        lent_header: Option<usize>,
        sink: &mut impl Sink,
    ) -> Verdict {
        let Some(slot) = self.slot_of(from, sink) else {
            return match from {
                Origin::Node(_) => sink.unidentified(bytes.into()),
                Origin::Connection(_) => drop_item(sink),
            };
        };
        match lent_header {
            Some(len) if len < bytes.len() && self.world().chance(self.profile.pieces) => {
                self.place(slot, &bytes[..len], &bytes[len..], sink);
                Verdict::Taken
            }
            _ => sink.packet(slot, bytes.into()),
        }
    }

    fn take_down(&self, slot: PeerSlot, cause: Error, sink: &mut impl Sink) {
        let mut world = self.world();
        world.port(self.id).open_peer(slot).failure = Some(cause);
        world.unbind(self.id, slot, PeerFault::Reset);
        drop(world);
        sink.down(slot, cause);
    }

    fn hung_up(&self, end: End, cause: Error, sink: &mut impl Sink) {
        let slot = self.world().connection(end).slot;
        match slot {
            Some(slot) => self.take_down(slot, cause, sink),
            None => self.world().hang_up(end, None),
        }
    }

    /// Reports one item. The world is unlocked meanwhile, so a sink may use the network.
    fn offer(&self, item: &Item, sink: &mut impl Sink) -> Verdict {
        let (from, verdict) = match *item {
            Item::Packet { from, ref bytes, lent_header } => {
                (from, self.offer_packet(from, bytes, lent_header, sink))
            }
            Item::Immediate { from, data, len } => match self.slot_of(from, sink) {
                Some(slot) => (from, sink.immediate(slot, data, len)),
                None => (from, drop_item(sink)),
            },
            _ => {
                self.offer_news(item, sink);
                return Verdict::Taken;
            }
        };
        match verdict {
            Verdict::Taken => self.consumed(from),
            Verdict::Later => assert!(
                self.profile.capabilities.contains(Capabilities::FOREIGN_PEERS),
                "`Verdict::Later` on a device without foreign peers"
            ),
        }
        verdict
    }

    fn offer_news(&self, item: &Item, sink: &mut impl Sink) {
        match *item {
            Item::Done(token, result) => sink.done(token, result),
            Item::Count(incident) => sink.count(incident),
            Item::HangUp(end, cause) => self.hung_up(end, cause, sink),
            Item::Down(opening, cause) => {
                if self.world().port(self.id).still_open(opening).is_some() {
                    self.take_down(opening.slot, cause, sink);
                }
            }
            Item::Packet { .. } | Item::Immediate { .. } => unreachable!("these are not news"),
        }
    }
}

fn drop_item(sink: &mut impl Sink) -> Verdict {
    sink.count(Incident::Dropped);
    Verdict::Taken
}

fn joined(header: &[u8], payload: View<'_>) -> Vec<u8> {
    let mut bytes = vec![0; header.len() + payload.len()];
    bytes[..header.len()].copy_from_slice(header);
    payload.copy_to(&mut bytes[header.len()..]);
    bytes
}

impl Device for Reliable {
    fn address(&self) -> Address {
        self.address
    }

    fn set_policy(&mut self, policy: Policy) {
        self.world().port(self.id).policy = policy;
    }

    fn open(&mut self, peer: PeerSlot, address: &Address) -> Result<(), Error> {
        let node = |path| self.profile.naming.node(path);
        let to = address.paths().find_map(node).ok_or(PeerFault::Unreachable)?;
        let mut world = self.world();
        let Some(port) = world.living(self.id) else { return Ok(()) };
        let way = Way { from: port.node, to };
        // Without connections, packets from one node cannot be told apart by slot.
        if port.slots_of.get(&to).is_some_and(|slots| slots.iter().any(|&slot| slot != peer)) {
            return Err(Error::Busy("slots for this peer"));
        }
        let needs_handle =
            !self.profile.connections && port.slots_of.get(&to).is_none_or(Vec::is_empty);
        if needs_handle && !world.pay(way.from, Charge::Handles, 1) {
            return Err(Error::Limit("the device has no address handle left"));
        }
        match world.port(self.id).peer(peer) {
            Some(_) if self.profile.connections => return Ok(()),
            // What was posted to the old incarnation must not take the new one down.
            Some(_) => world.unbind(self.id, peer, PeerFault::Closed),
            None => {}
        }
        let end = self.profile.connections.then(|| world.dial(way, Some(self.id)));
        world.bind(self.id, peer, to, end);
        world.port(self.id).open_peer(peer).incarnation = address.incarnation();
        Ok(())
    }

    fn close(&mut self, peer: PeerSlot) {
        self.world().unbind(self.id, peer, PeerFault::Closed);
    }

    fn route(&self, _: PeerSlot) -> Route {
        let Profile { name, capabilities, max_packet, max_bulk, max_transfer, .. } = self.profile;
        let mut route = Route::new(name, capabilities, max_packet);
        (route.max_bulk, route.max_transfer) = (max_bulk, max_transfer);
        route
    }

    fn send(
        &mut self,
        peer: PeerSlot,
        header: &[u8],
        payload: View<'_>,
        more: bool,
    ) -> Result<(), Full> {
        assert!(header.len() <= Route::MAX_HEADER, "sent a header of {} bytes", header.len());
        let len = header.len() + payload.len();
        assert!(len <= self.profile.max_packet, "sent a packet of {len} bytes");
        self.post(peer, Job::Send, || joined(header, payload), None)?;
        if !more {
            self.flush();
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
        assert!(header.len() <= Route::MAX_BULK_HEADER, "lent a header of {} bytes", header.len());
        let len = header.len() + payload.len();
        assert!(len <= self.profile.max_bulk, "lent a packet of {len} bytes");
        let job = Job::Lend { header_len: header.len() };
        let needs_key = self.profile.capabilities.contains(Capabilities::LENDS_REGISTERED);
        if needs_key && local_key.is_none() {
            return self.post(peer, job, || joined(header, payload), None).map(|_| Lent::Copied);
        }
        // SAFETY: the caller keeps the payload until the token is reported, and the span is
        // forgotten before that, and when the device stops.
        let span = unsafe { Span::new(payload.start(), payload.len()) };
        let held = (token, Reach { span, key: local_key.filter(|_| needs_key) });
        let posted = self.post(peer, job, || header.to_vec(), Some(held))?;
        Ok(if posted { Lent::Held } else { Lent::Copied })
    }

    fn recall(&mut self, _: PeerSlot, token: Token) {
        self.world().recall(self.id, token);
    }

    fn flush(&mut self) {
        self.world().flush(self.id);
    }

    fn poll(&mut self, _: Instant, mut budget: usize, sink: &mut impl Sink) {
        let deferred = {
            let mut world = self.world();
            world.flush(self.id);
            let Some(port) = world.living(self.id) else { return };
            port.begin_poll();
            std::mem::take(&mut port.deferred)
        };
        let next = || self.world().living(self.id)?.inbox.pop_front();
        let mut deferred = deferred.into_iter();
        while budget > 0
            && let Some(item) = deferred.next().or_else(next)
        {
            match self.offer(&item, sink) {
                Verdict::Taken => budget -= 1,
                Verdict::Later => self.world().port(self.id).deferred.push_back(item),
            }
        }
        if deferred.len() > 0 {
            self.world().port(self.id).deferred.extend(deferred);
        }
    }

    fn probe(&mut self, peer: PeerSlot) {
        let mut world = self.world();
        if world.living(self.id).is_some_and(|port| !port.open_peer(peer).probing) {
            world.post(self.id, peer, Job::Probe, Vec::new(), None);
        }
    }

    fn is_settled(&mut self, peer: PeerSlot) -> bool {
        let mut world = self.world();
        let Some(port) = world.living(self.id) else { return true };
        let peer = port.open_peer(peer);
        // On a NIC a probe is a packet like any other.
        let settled = peer.unsettled == 0 && !peer.probing && peer.failure.is_none();
        peer.awaited |= !settled;
        settled
    }

    fn prepare_wait(&mut self) -> Wait {
        let mut world = self.world();
        world.flush(self.id);
        let (now, port) = (world.now, world.port(self.id));
        let until = if port.deferred.is_empty() { Instant::NEVER } else { now + OFFER_AGAIN };
        port.arm(!port.inbox.is_empty(), until)
    }

    fn own_rdma(&mut self) -> Option<OwnRdma<'_, Self>> {
        // SAFETY: it reports a token only after the copy, and a drop ends its transfers.
        Some(unsafe { OwnRdma::new(self) })
    }
}

impl Rdma for Reliable {
    unsafe fn register(&mut self, memory: Memory) -> Result<Registration, Error> {
        if !self.profile.registers() || memory.dmabuf.is_some() {
            return Err(Error::Unsupported("memory registration on this device"));
        }
        assert!(memory.len > 0, "registered no bytes");
        let mut world = self.world();
        let (node, salt) = (world.port(self.id).node, world.rng.u16(..));
        let most = world.host(node).max_registrations;
        let refusal = Error::Device { what: "the device cannot register more memory", code: 12 };
        // SAFETY: the caller keeps the range valid until it is deregistered or the device goes.
        let (span, pins) =
            (unsafe { Span::new(memory.start, memory.len) }, &world.port(self.id).pins);
        let is_full = pins.is_full() || most.is_some_and(|most| pins.count() >= most);
        if is_full || !world.pay(node, Charge::Locked, span.locked()) {
            return Err(refusal);
        } else if !world.pay(node, Charge::Registrations, 1) {
            world.unlock(node, span.locked());
            return Err(refusal);
        }
        Ok(world.port(self.id).pins.insert(span, memory, salt))
    }

    fn deregister(&mut self, local_key: u64) {
        let mut world = self.world();
        let port = world.port(self.id);
        let (node, locked) = (port.node, port.pins.remove(local_key));
        world.unlock(node, locked);
    }

    unsafe fn transfer(
        &mut self,
        peer: PeerSlot,
        transfer: Transfer,
        token: Token,
    ) -> Result<(), Error> {
        let Transfer { direction, start, len, local_key, remote_address, remote_key, .. } =
            transfer;
        let needed = match direction {
            Direction::Read => Capabilities::READ,
            Direction::Write { immediate: None } => Capabilities::WRITE,
            Direction::Write { immediate: Some(_) } => Capabilities::WRITE_IMMEDIATE,
        };
        if !self.profile.capabilities.contains(needed) {
            return Err(Error::Unsupported("this remote access by this device"));
        }
        assert!((1..=self.profile.max_transfer).contains(&len), "a transfer of {len} bytes");
        // SAFETY: the caller keeps the range until the token is reported, and the span is
        // forgotten before that, and when the device stops.
        let reach = Reach { span: unsafe { Span::new(start, len) }, key: Some(local_key) };
        let job = Job::Transfer { direction, key: remote_key, address: remote_address };
        match self.post(peer, job, Vec::new, Some((token, reach))) {
            Ok(true) => Ok(()),
            Ok(false) => Err(Error::Device { what: "this node has been killed", code: 0 }),
            Err(Full) => Err(Error::Busy("room in the device's send queue")),
        }
    }
}

impl Drop for Reliable {
    fn drop(&mut self) {
        let mut world = self.world();
        let port = world.port(self.id);
        let (node, locked) = (port.node, port.pins.locked());
        world.unlock(node, locked);
        world.remove(self.id);
    }
}
