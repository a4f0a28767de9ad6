//! What a device does to memory by itself. No message needs any of it.

// The trait declares unsafe methods; their default bodies touch no memory.
#![allow(unsafe_code)]

use core::marker::PhantomData;

use crate::{
    Access, Device, Error, Memory, PeerSlot, Registration, Token, Transfer, View, ViewMut, ZeroCopy,
};

const NO_REGISTRATION: Error = Error::Unsupported("memory registration on this device");
const NO_TRANSFER: Error = Error::Unsupported("remote access by this device");

/// What a [fetch](Rdma::fetch_bytes) may cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effort {
    /// Less than packets would.
    Cheap,
    /// Whatever it takes.
    Any,
}

impl Registration {
    /// Set in the remote key of memory that peers may map. The high half is then the mapping's.
    pub const MAPPED: u64 = 1 << 63;

    /// The part of a remote key that a device which transfers has issued.
    #[inline]
    pub const fn key_for_transfers(remote_key: u64) -> u64 {
        if remote_key & Self::MAPPED == 0 { remote_key } else { remote_key as u32 as u64 }
    }
}

/// The optional half of a [`Device`]. Each route's
/// [`Capabilities`](crate::Capabilities) say how much of it reaches that peer.
pub trait Rdma {
    /// Makes memory reachable by the device and, as `memory.remote` says, by peers.
    ///
    /// # Safety
    /// The range stays valid, and allows the access described, until it is deregistered or the
    /// device is dropped.
    unsafe fn register(&mut self, _memory: Memory) -> Result<Registration, Error> {
        Err(NO_REGISTRATION)
    }

    /// Ends a registration that no held token uses. On return no peer can reach the memory.
    fn deregister(&mut self, _local_key: u64) {}

    /// Starts a remote read or write, which ends in [`Sink::done`](crate::Sink::done). [`Error::Busy`] means later,
    /// and [`Error::Unsupported`] that packets are to be used.
    ///
    /// # Safety
    /// The local range stays valid and registered until `token` is reported or the device is
    /// dropped, and for a read no reference to it is used meanwhile.
    unsafe fn transfer(
        &mut self,
        _peer: PeerSlot,
        _transfer: Transfer,
        _token: Token,
    ) -> Result<(), Error> {
        Err(NO_TRANSFER)
    }

    /// Lets one peer [fetch](Self::fetch_bytes) a message's bytes by the key that is returned, if it
    /// could with that much effort. They stay as they are until the offer is withdrawn.
    fn offer_bytes(&mut self, _peer: PeerSlot, _bytes: View<'_>, _effort: Effort) -> Option<u64> {
        None
    }

    /// Ends an offer, unless it has ended, and says whether the peer had yet to begin a fetch.
    fn withdraw_bytes(&mut self, _peer: PeerSlot, _key: u64) -> bool {
        true
    }

    /// Fills `room` from `address` on, in bytes that a peer offers, and says whether it could. If
    /// not, `room` may hold anything.
    fn fetch_bytes(
        &mut self,
        _peer: PeerSlot,
        _key: u64,
        _address: u64,
        _room: ViewMut<'_>,
        _effort: Effort,
    ) -> bool {
        false
    }

    /// The device, if it knows zero-copy receive.
    fn zero_copy(&mut self) -> Option<&mut dyn ZeroCopy> {
        None
    }

    /// The whole of a peer's registration, if it is mapped here, allows `access` and has not been
    /// revoked. After `None` the engine uses packets; the device may map it for next time.
    fn mapped(
        &mut self,
        _peer: PeerSlot,
        _remote_key: u64,
        _access: Access,
    ) -> Option<ViewMut<'_>> {
        None
    }
}

/// The [`Rdma`] that a device of type `D` answers for.
///
/// The engine frees memory on that device's word. So a device that wraps another cannot pass the
/// inner one's on without vouching for it:
///
/// ```compile_fail,E0308
/// # use cambric_hal::{Device, OwnRdma};
/// struct Wrapper<D>(D);
///
/// fn forward<D: Device>(wrapper: &mut Wrapper<D>) -> Option<OwnRdma<'_, Wrapper<D>>> {
///     wrapper.0.own_rdma()
/// }
/// ```
pub struct OwnRdma<'a, D: ?Sized> {
    rdma: &'a mut dyn Rdma,
    device: PhantomData<&'a mut D>,
}

impl<'a, D: ?Sized> OwnRdma<'a, D> {
    /// Vouches for `rdma`.
    ///
    /// # Safety
    /// The device gives the same one for all its life, reports each token only once `rdma` has let
    /// go of the memory, and ends all of its access to memory when dropped.
    #[inline]
    pub unsafe fn new(rdma: &'a mut dyn Rdma) -> Self {
        Self { rdma, device: PhantomData }
    }
}

/// Reaches the [`Rdma`] of any device.
pub trait WithRdma: Device {
    /// What [`Device::own_rdma`] vouches for.
    #[inline]
    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        self.own_rdma().map(|own| own.rdma)
    }
}

impl<D: Device + ?Sized> WithRdma for D {}

/// Lets a device that wraps others call each alike.
impl Rdma for Option<&mut dyn Rdma> {
    unsafe fn register(&mut self, memory: Memory) -> Result<Registration, Error> {
        // SAFETY: the caller makes the same promise.
        unsafe { self.as_mut().ok_or(NO_REGISTRATION)?.register(memory) }
    }

    fn deregister(&mut self, local_key: u64) {
        self.iter_mut().for_each(|rdma| rdma.deregister(local_key));
    }

    unsafe fn transfer(
        &mut self,
        peer: PeerSlot,
        transfer: Transfer,
        token: Token,
    ) -> Result<(), Error> {
        // SAFETY: the caller makes the same promise.
        unsafe { self.as_mut().ok_or(NO_TRANSFER)?.transfer(peer, transfer, token) }
    }
}
