//! A domain's peers, its progress and its end.

use core::ffi::c_char;
use core::slice;

use cambric_core::{Error, Instant, Peer, Wait};

use crate::pointers::{Out, print, start_of, text};
use crate::registry::{self, cambric_domain, with};
use crate::status::{cambric_error, cambric_status};
use crate::{guarded, parse_address, release};

/// Room for the text of any address, with its closing zero.
pub const CAMBRIC_ADDRESS_SIZE: usize = 256;

/// A peer of one domain. Zero is never a valid handle.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct cambric_peer {
    /// Opaque. Two handles name the same peer if this is equal.
    pub bits: u64,
}

impl cambric_peer {
    pub(crate) fn new(peer: Option<Peer>) -> Self {
        Self { bits: peer.map_or(0, Peer::to_bits) }
    }

    #[inline]
    pub(crate) fn get(self) -> Peer {
        Peer::from_bits(self.bits)
    }
}

/// Writes the text of a peer's address or, for a zero peer, the domain's own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_address(
    domain: cambric_domain,
    peer: cambric_peer,
    text: *mut c_char,
    size: usize,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        with(domain, |state| {
            let address = match peer.bits {
                0 => state.backend.address(state.own.endpoint)?,
                _ => state.backend.address_of(peer.get())?,
            };
            let room =
                slice::from_raw_parts_mut(start_of(text.cast(), size)?.cast().as_ptr(), size);
            let too_small = Error::NoMemory { needed: CAMBRIC_ADDRESS_SIZE };
            print(room, &address).then_some(()).ok_or(too_small)
        })
    }
}

/// Makes a peer of the text of an address, or of `IP:PORT`. Nothing is sent until it is used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_insert_peer(
    domain: cambric_domain,
    address: *const c_char,
    peer: *mut cambric_peer,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        with(domain, |state| {
            let (out, address) = (Out::new(peer)?, parse_address(text(address)?)?);
            let peer = state.backend.insert(state.own.addresses, &address)?;
            out.set(cambric_peer::new(Some(peer)));
            Ok(())
        })
    }
}

/// Removes a peer. Its unfinished operations fail, and its handle goes stale.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_remove_peer(
    domain: cambric_domain,
    peer: cambric_peer,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe { with(domain, |state| state.backend.remove(peer.get())) }
}

/// Takes in packets, runs timers and sends what is due, without blocking.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_poll(domain: cambric_domain) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        with(domain, |state| {
            state.backend.poll();
            Ok(())
        })
    }
}

/// Flushes, and says for how long the caller may sleep unless a packet comes: 0 if there is work or
/// something to take, and `UINT64_MAX` if there is no deadline.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_prepare_wait(
    domain: cambric_domain,
    nanoseconds: *mut u64,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        with(domain, |state| {
            let (out, backend, own) = (Out::new(nanoseconds)?, &mut state.backend, state.own);
            let wait = backend.prepare_wait();
            let has_news =
                backend.has_completion(own.completions)? || backend.has_event(own.events)?;
            out.set(match wait {
                Wait::Until(Instant::NEVER) if !has_news => u64::MAX,
                Wait::Until(time) if !has_news => {
                    time.as_nanos().saturating_sub(backend.now().as_nanos())
                }
                _ => 0,
            });
            Ok(())
        })
    }
}

/// Stops taking posts, cancels receives, lets sends finish and then tells the peers. Poll and call
/// it again for as long as it is `CAMBRIC_NOT_YET`; after that, closing loses nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_drain(domain: cambric_domain) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        with(domain, |state| {
            state.backend.shut_down(state.own.endpoint, Instant::NEVER)?;
            state.backend.is_drained(state.own.endpoint)
        })
    }
}

/// Closes a domain, and lets go of every buffer and block that it was lent. A hosted domain first
/// drains for up to 5 seconds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_close(domain: cambric_domain) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract, and the registry has given the entry up.
    let closed = guarded(|| unsafe { registry::remove(domain).map(|entry| release(entry)) });
    closed.map_or_else(Into::into, |()| cambric_status::CAMBRIC_OK)
}

/// Describes the latest error of a call on the domain, or of a completion or event taken from it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_last_error(
    domain: cambric_domain,
    error: *mut cambric_error,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        registry::borrow(domain, |state| {
            let filled =
                Out::growable(error).map(|out| out.fill(cambric_error::new(state.last_error)));
            filled.map_or_else(Into::into, |()| cambric_status::CAMBRIC_OK)
        })
    }
}
