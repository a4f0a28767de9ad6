//! One device type for every fabric, so that the engine is compiled once.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use cambric_core::link::{self, NearFar, Rails};
use cambric_hal::{
    Access, Address, Device, Error, Full, Incarnation, Instant, Lent, Memory, OwnRdma, PeerSlot,
    Policy, Rdma, Registration, Route, Sink, Token, Transfer, View, ViewMut, Wait, WithRdma,
};
use cambric_hal_sim::Reliable;

use crate::journal::reach;
use crate::medium::Medium;

const HANDSHAKE: u8 = 9;

/// The regions that peers can map, by key, with the incarnation of the device that has each.
pub(crate) type Mappings = Rc<RefCell<BTreeMap<u64, (Option<Incarnation>, Memory)>>>;

pub(crate) enum Card {
    Plain(Reliable),
    Link(Box<link::Reliable<Medium>>),
    Both(Box<NearFar<Reliable, link::Reliable<Medium>>>),
    PlainRails(Box<Rails<Reliable>>),
    LinkRails(Box<Rails<link::Reliable<Medium>>>),
}

pub(crate) struct Nic {
    card: Card,
    hides_extensions: bool,
    mappings: Option<Mappings>,
    last_key: u32,
}

macro_rules! card {
    ($card:expr, $($call:tt)*) => {
        match $card {
            Card::Plain(card) => card.$($call)*,
            Card::Link(card) => card.$($call)*,
            Card::Both(card) => card.$($call)*,
            Card::PlainRails(card) => card.$($call)*,
            Card::LinkRails(card) => card.$($call)*,
        }
    };
}

impl Nic {
    pub(crate) fn new(card: Card, hides_extensions: bool, mappings: Option<Mappings>) -> Self {
        Self { card, hides_extensions, mappings, last_key: 0 }
    }

    /// Keeps a link alive while its program computes.
    pub(crate) fn tend(domain: &mut cambric_core::Domain<Self>, now: Instant) {
        for endpoint in domain.endpoints().collect::<Vec<_>>() {
            // SAFETY: the device stays in place.
            if let Ok(Self { card: Card::Link(link), .. }) = unsafe { domain.device_mut(endpoint) }
            {
                link.tend(now, 16);
            }
        }
    }
}

/// The rare branch that sending this packet shows, if any.
fn rare_branch(header: &[u8]) -> Option<&'static str> {
    Some(match (*header.first()?, header.get(8), header.get(12)) {
        (7, ..) => "a message was read by the device",
        (HANDSHAKE, ..) if header.get(26) == Some(&4) => {
            "a peer was told that its session is forgotten"
        }
        (11, ..) => "a read by the device was declined",
        (49, ..) => "a sender asked for credit",
        (50, ..) => "a message was withdrawn by a tombstone",
        (51, _, Some(5)) => "a peer was told that its transfer is abandoned",
        (51, _, Some(6)) => "an access was told to ask again",
        (51, _, Some(7)) => "an atomic found no scratch memory",
        (51, ..) => "an access was refused by its target",
        (52, Some(1), _) => "an idle peer was asked for its slot",
        (52, Some(2), _) => "a peer declined to give up its slot",
        _ => return None,
    })
}

impl Device for Nic {
    fn address(&self) -> Address {
        card!(&self.card, address())
    }

    fn set_policy(&mut self, policy: Policy) {
        card!(&mut self.card, set_policy(policy))
    }

    fn open(&mut self, peer: PeerSlot, address: &Address) -> Result<(), Error> {
        card!(&mut self.card, open(peer, address))
    }

    fn close(&mut self, peer: PeerSlot) {
        card!(&mut self.card, close(peer))
    }

    fn route(&self, peer: PeerSlot) -> Route {
        card!(&self.card, route(peer))
    }

    #[inline(never)]
    fn send(
        &mut self,
        peer: PeerSlot,
        header: &[u8],
        payload: View<'_>,
        more: bool,
    ) -> Result<(), Full> {
        rare_branch(header).into_iter().for_each(reach);
        // The last byte of the first feature word announces the extensions.
        let plain = (self.hides_extensions && header[0] == HANDSHAKE)
            .then(|| [&header[..15], &[0], &header[16..]].concat());
        card!(&mut self.card, send(peer, plain.as_deref().unwrap_or(header), payload, more))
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
        unsafe { card!(&mut self.card, lend(peer, header, payload, local_key, token)) }
    }

    fn recall(&mut self, peer: PeerSlot, token: Token) {
        reach("lent memory was recalled from the device");
        card!(&mut self.card, recall(peer, token))
    }

    fn flush(&mut self) {
        card!(&mut self.card, flush())
    }

    fn poll(&mut self, now: Instant, budget: usize, sink: &mut impl Sink) {
        card!(&mut self.card, poll(now, budget, sink))
    }

    fn probe(&mut self, peer: PeerSlot) {
        card!(&mut self.card, probe(peer))
    }

    fn is_settled(&mut self, peer: PeerSlot) -> bool {
        card!(&mut self.card, is_settled(peer))
    }

    fn prepare_wait(&mut self) -> Wait {
        card!(&mut self.card, prepare_wait())
    }

    fn own_rdma(&mut self) -> Option<OwnRdma<'_, Self>> {
        // SAFETY: it owns the device, whose reports it passes on.
        Some(unsafe { OwnRdma::new(self) })
    }
}

impl Rdma for Nic {
    unsafe fn register(&mut self, mut memory: Memory) -> Result<Registration, Error> {
        // Opaque memory is only pretence here, so the simulator can take it as any other.
        let is_opaque = memory.dmabuf.take().is_some();
        let Some(mappings) = self.mappings.as_ref().filter(|_| !is_opaque) else {
            // SAFETY: the caller makes the same promise.
            return unsafe { card!(&mut self.card, rdma().register(memory)) };
        };
        self.last_key += 1;
        let owner = self.address().incarnation();
        let key = u64::from(owner.map_or(0, Incarnation::get)) << 32 | u64::from(self.last_key);
        mappings.borrow_mut().insert(key, (owner, memory));
        Ok(Registration::new(key, (key, 0)))
    }

    fn deregister(&mut self, local_key: u64) {
        match &self.mappings {
            Some(mappings) => _ = mappings.borrow_mut().remove(&local_key),
            None => card!(&mut self.card, rdma().deregister(local_key)),
        }
    }

    unsafe fn transfer(
        &mut self,
        peer: PeerSlot,
        transfer: Transfer,
        token: Token,
    ) -> Result<(), Error> {
        // SAFETY: the caller makes the same promise.
        unsafe { card!(&mut self.card, rdma().transfer(peer, transfer, token)) }
    }

    fn mapped(&mut self, _: PeerSlot, remote_key: u64, access: Access) -> Option<ViewMut<'_>> {
        let (_, memory) = *self.mappings.as_ref()?.borrow().get(&remote_key)?;
        reach("a peer's region was reached through a mapping");
        // SAFETY: every region is in the arena, which is never freed or referenced.
        memory
            .remote
            .contains(access)
            .then(|| unsafe { ViewMut::from_raw(memory.start, memory.len) })
    }
}

impl Drop for Nic {
    fn drop(&mut self) {
        let own = self.address().incarnation();
        if let Some(mappings) = &self.mappings {
            mappings.borrow_mut().retain(|_, (owner, _)| *owner != own);
        }
    }
}
