//! Messages without a header, which a card puts straight into its user's buffers.
// The trait declares an unsafe method.
#![allow(unsafe_code)]

use core::num::NonZeroU64;
use core::ptr::NonNull;

use crate::{Error, Full, PeerSlot, Token, View};

/// Names a queue of posted buffers, in a way that only devices of one kind understand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LandingQueue(pub NonZeroU64);

/// A message that is in a posted buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Landed {
    /// Its sender, if that has a slot.
    pub from: Option<PeerSlot>,
    /// Its length.
    pub len: usize,
    /// Its immediate data.
    pub data: Option<u32>,
}

impl Landed {
    /// Describes a message of `len` bytes.
    pub const fn new(from: Option<PeerSlot>, len: usize, data: Option<u32>) -> Self {
        Self { from, len, data }
    }
}

/// What a [`Device`](crate::Device) does for zero-copy receive, at either end. Such messages are
/// one packet long, and take the posted buffers in whatever order they arrive.
pub trait ZeroCopy {
    /// The device's own queue, if it was opened with one.
    fn queue(&self) -> Option<LandingQueue>;

    /// Adds a buffer to that queue. It cannot be taken back, and ends in
    /// [`Sink::landed`](crate::Sink::landed).
    ///
    /// # Safety
    /// The range stays writable and unused, and `local_key` registered, until `token` is reported or
    /// the device is dropped.
    unsafe fn post(
        &mut self,
        start: NonNull<u8>,
        len: usize,
        local_key: u64,
        token: Token,
    ) -> Result<(), Error>;

    /// Copies a message out, for a peer's queue. The caller flushes afterwards, and
    /// [`Sink::done`](crate::Sink::done) tells when it has landed.
    fn send_to(
        &mut self,
        to: (PeerSlot, LandingQueue),
        message: View<'_>,
        data: Option<u32>,
        token: Token,
    ) -> Result<(), Full>;
}
