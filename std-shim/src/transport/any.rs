//! One type for every Linux device.
// Forwarding the trait's unsafe methods.
#![allow(unsafe_code)]

use cambric_core::link::NearFar;
use cambric_hal::{
    Address, Device, Error, Full, Instant, Lent, PeerSlot, Policy, Rdma, Route, Sink, Token, View,
    Wait,
};

use super::boxed::Boxed;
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
        each!(&mut self.inner, device => device.send(peer, header, payload, more))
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

    #[inline(always)]
    fn poll(&mut self, now: Instant, budget: usize, sink: &mut impl Sink) {
        each!(&mut self.inner, device => device.poll(now, budget, sink));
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
    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        each!(&mut self.inner, device => device.rdma())
    }
}
