//! Looking at a message before choosing its room.

use core::ffi::c_void;

use cambric_core::{Claim, Peeked};

use crate::peers::cambric_peer;
use crate::pointers::{Growable, Out};
use crate::post::{CAMBRIC_WITH_DATA, cambric_operation, cambric_options, post};
use crate::registry::{cambric_domain, with};
use crate::status::cambric_status;

/// A message that has been set aside, until it is received or discarded.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct cambric_claim {
    /// Opaque.
    pub bits: u64,
}

/// A message that has come, and that no receive has taken.
#[derive(Debug)]
#[repr(C)]
pub struct cambric_message {
    /// The size of this structure.
    pub size: u32,
    /// `CAMBRIC_WITH_DATA`, or 0.
    pub flags: u32,
    /// Its sender.
    pub peer: cambric_peer,
    /// Its whole length. The sender chose it, so check it before allocating.
    pub len: u64,
    /// Its tag.
    pub tag: u64,
    /// Its immediate data.
    pub data: u64,
}

// SAFETY: it is `repr(C)`, starts with its size, and is never read.
unsafe impl Growable for cambric_message {}

impl From<Peeked> for cambric_message {
    fn from(message: Peeked) -> Self {
        Self {
            size: 0,
            flags: message.data.map_or(0, |_| CAMBRIC_WITH_DATA),
            peer: cambric_peer::new(Some(message.peer)),
            len: message.len,
            tag: message.tag.unwrap_or(0),
            data: message.data.unwrap_or(0),
        }
    }
}

/// Describes the message that such a `cambric_receive` would get, or is `CAMBRIC_NOT_YET`. It does
/// not poll.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_peek(
    domain: cambric_domain,
    from: cambric_peer,
    tag: u64,
    ignore: u64,
    message: *mut cambric_message,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        with(domain, |state| {
            let out = Out::growable(message)?;
            let found = state.backend.peek(state.own.endpoint, from.matching(tag, ignore)?)?;
            Ok(found.map(|message| out.fill(message.into())).is_some())
        })
    }
}

/// As `cambric_peek`, and sets the message aside so that no other receive gets it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_claim_message(
    domain: cambric_domain,
    from: cambric_peer,
    tag: u64,
    ignore: u64,
    message: *mut cambric_message,
    claim: *mut cambric_claim,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        with(domain, |state| {
            let (message_out, claim_out) = (Out::growable(message)?, Out::new(claim)?);
            let found = state.backend.claim(state.own.endpoint, from.matching(tag, ignore)?)?;
            let Some((claim, message)) = found else { return Ok(false) };
            message_out.fill(message.into());
            claim_out.set(cambric_claim { bits: claim.to_bits() });
            Ok(true)
        })
    }
}

/// Completes, as `CAMBRIC_KIND_AWAITED`, once there is such a message to peek at, so that the
/// caller can sleep until then. It fails as a receive would.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_await_message(
    domain: cambric_domain,
    from: cambric_peer,
    tag: u64,
    ignore: u64,
    options: *const cambric_options,
    operation: *mut cambric_operation,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        post(domain, options, operation, |backend, endpoint, options, _| {
            backend.await_message(endpoint, from.matching(tag, ignore)?, options).map(Some)
        })
    }
}

/// Receives a claimed message. If the post is refused, the claim still holds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_receive_claimed(
    domain: cambric_domain,
    claim: cambric_claim,
    room: *mut c_void,
    len: usize,
    options: *const cambric_options,
    operation: *mut cambric_operation,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        post(domain, options, operation, |backend, _, options, memory| {
            let (claim, room) = (Claim::from_bits(claim.bits), memory.target(room, len)?);
            Ok(Some(backend.receive_claimed(claim, room, options)?))
        })
    }
}

/// Throws a claimed message away. Its sender completes as if it had been received.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_discard(
    domain: cambric_domain,
    claim: cambric_claim,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe { with(domain, |state| state.backend.discard(Claim::from_bits(claim.bits))) }
}
