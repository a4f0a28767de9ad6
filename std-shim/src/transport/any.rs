//! One type for every Linux device.
// Forwarding the trait's unsafe methods.
#![allow(unsafe_code)]

use std::hint::cold_path;

use cambric_core::link::NearFar;
use cambric_hal::{
    Address, Device, Error, Full, Instant, Lent, OwnRdma, Path, PeerFault, PeerSlot, Policy, Route,
    Sink, Token, View, Wait, WithRdma,
};

use super::boxed::{AnySink, Boxed, SinkObject};
use crate::device::shm::Shm;
use crate::device::signals::Signals;

/// Any of the Linux devices. [`Domain::open_device`](crate::Domain::open_device) makes one.
pub struct AnyDevice {
    pub(super) inner: Inner,
    /// Behind a pointer, so that an `Option` of the whole is told by the device's own tag.
    pub(super) extras: Box<Extras>,
}

#[derive(Default)]
pub(super) struct Extras {
    /// The wait descriptors of devices that join others.
    pub(super) signals: Vec<Signals>,
    pub(super) registers_buffers: bool,
}

/// A tag of its own is quicker to read than one hidden in a field.
#[repr(u8)]
#[expect(clippy::large_enum_variant, reason = "a pointer would slow shared memory")]
pub(super) enum Inner {
    Shm(Shm),
    Auto(NearFar<Shm, Boxed>),
    Network(Boxed),
}

macro_rules! each {
    ($any:expr, $device:ident => $call:expr) => {
        match $any {
            Inner::Shm($device) => $call,
            Inner::Auto($device) => $call,
            Inner::Network($device) => $call,
        }
    };
}

impl AnyDevice {
    /// Whether it registers users' buffers, so that watching them pays.
    pub(crate) fn registers_buffers(&self) -> bool {
        self.extras.registers_buffers
    }

    /// The engine dials a name that is unreachable again, since its listener may be about to start.
    /// But only shared memory knows of listeners without sending anything.
    #[cold]
    fn explain(&self, error: Error, name: &Address) -> Error {
        if error != PeerFault::Unreachable.into() || name.incarnation().is_some() {
            return error;
        }
        let path = name.identity();
        match (path, self.address().paths().any(|own| own.same_kind(&path))) {
            (Path::Shm { .. }, true) => error,
            (Path::Shm { .. }, false) => {
                Error::Invalid("the address is of shared memory, which this endpoint does not use")
            }
            (Path::Ip(_), true) => {
                Error::Invalid("the address has a version of IP that this endpoint does not use")
            }
            (Path::Ip(_), false) => Error::Invalid(
                "HOST:PORT needs an endpoint with UDP or TCP: use the peer's full address, or the \
                 auto transport",
            ),
            _ => Error::Invalid("the address has no path that this endpoint can take"),
        }
    }

    /// Its rings are all that most sends and polls need, and the only device quick enough to
    /// notice a call.
    #[inline]
    fn shared_memory(&mut self) -> Option<&mut Shm> {
        match &mut self.inner {
            // SAFETY: nothing here replaces the device.
            Inner::Auto(both) => Some(unsafe { both.near() }),
            Inner::Shm(shm) => Some(shm),
            Inner::Network(_) => None,
        }
    }

    #[inline(never)]
    fn send_by_any(
        &mut self,
        peer: PeerSlot,
        header: &[u8],
        payload: View<'_>,
        more: bool,
    ) -> Result<(), Full> {
        each!(&mut self.inner, device => device.send(peer, header, payload, more))
    }

    #[inline(never)]
    fn poll_rings(&mut self, now: Instant, budget: usize, sink: &mut impl Sink) {
        let is_due =
            if let Inner::Auto(both) = &mut self.inner { both.is_far_due(now) } else { false };
        match self.shared_memory() {
            Some(shm) if !is_due && !shm.is_tick_due(now) => shm.read_rings(budget, sink),
            _ => {
                cold_path();
                self.poll_all(now, budget, sink)
            }
        }
    }

    #[inline(never)]
    fn poll_all(&mut self, now: Instant, budget: usize, sink: &mut dyn SinkObject) {
        each!(&mut self.inner, device => device.poll(now, budget, &mut AnySink(sink)));
    }
}

impl Device for AnyDevice {
    fn address(&self) -> Address {
        each!(&self.inner, device => device.address())
    }

    fn set_policy(&mut self, policy: Policy) {
        each!(&mut self.inner, device => device.set_policy(policy));
    }

    fn open(&mut self, peer: PeerSlot, address: &Address) -> Result<(), Error> {
        each!(&mut self.inner, device => device.open(peer, address))
            .map_err(|error| self.explain(error, address))
    }

    fn close(&mut self, peer: PeerSlot) {
        each!(&mut self.inner, device => device.close(peer));
    }

    fn route(&self, peer: PeerSlot) -> Route {
        each!(&self.inner, device => device.route(peer))
    }

    #[inline(always)]
    fn send(
        &mut self,
        peer: PeerSlot,
        header: &[u8],
        payload: View<'_>,
        more: bool,
    ) -> Result<(), Full> {
        if self.shared_memory().is_some_and(|shm| shm.try_write(peer.0, header, payload)) {
            return Ok(());
        }
        // With a copy for the calls, a message's header is stored nowhere but in a ring.
        let mut room = [0; 20];
        let header = match room.get_mut(..header.len()) {
            Some(copy) => {
                copy.copy_from_slice(header);
                copy
            }
            None => header,
        };
        if let Inner::Network(device) = &mut self.inner {
            return device.send(peer, header, payload, more);
        }
        cold_path();
        self.send_by_any(peer, header, payload, more)
    }

    unsafe fn send_parts(
        &mut self,
        peer: PeerSlot,
        header: &[u8],
        parts: &[View<'_>],
        token: Option<Token>,
    ) -> Option<Result<Lent, Full>> {
        // SAFETY: the caller's promise is passed on.
        each!(&mut self.inner, device => unsafe { device.send_parts(peer, header, parts, token) })
    }

    unsafe fn lend(
        &mut self,
        peer: PeerSlot,
        header: &[u8],
        payload: View<'_>,
        local_key: Option<u64>,
        token: Token,
    ) -> Result<Lent, Full> {
        // SAFETY: the caller's promise is passed on.
        each!(&mut self.inner, device => unsafe { device.lend(peer, header, payload, local_key, token) })
    }

    fn recall(&mut self, peer: PeerSlot, token: Token) {
        each!(&mut self.inner, device => device.recall(peer, token));
    }

    #[inline]
    fn flush(&mut self) {
        each!(&mut self.inner, device => device.flush());
    }

    #[inline]
    fn poll(&mut self, now: Instant, budget: usize, sink: &mut impl Sink) {
        match &mut self.inner {
            Inner::Network(device) => device.poll(now, budget, sink),
            _ => self.poll_rings(now, budget, sink),
        }
    }

    fn probe(&mut self, peer: PeerSlot) {
        each!(&mut self.inner, device => device.probe(peer));
    }

    fn is_settled(&mut self, peer: PeerSlot) -> bool {
        each!(&mut self.inner, device => device.is_settled(peer))
    }

    fn prepare_wait(&mut self) -> Wait {
        each!(&mut self.inner, device => device.prepare_wait())
    }

    fn wait_descriptor(&self) -> Option<i32> {
        each!(&self.inner, device => device.wait_descriptor())
    }

    #[inline]
    #[allow(unsafe_code)]
    fn own_rdma(&mut self) -> Option<OwnRdma<'_, Self>> {
        let rdma = each!(&mut self.inner, device => device.rdma()?);
        // SAFETY: it owns the device, and passes on only what that reports.
        Some(unsafe { OwnRdma::new(rdma) })
    }
}
