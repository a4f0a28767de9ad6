//! Peers and their addresses.

use core::ffi::c_char;
use core::slice;

use cambric_core::{Error, Match, Peer};

use crate::pointers::{Out, print, start_of, text};
use crate::registry::{cambric_domain, with};
use crate::status::cambric_status;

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

    /// The messages from this peer, or from anyone if it is zero, that have a tag.
    #[inline]
    pub(crate) fn matching(self, tag: u64, ignore: u64) -> Result<Match, Error> {
        let wanted = Match::tag(tag).ignoring(ignore);
        if self.bits == 0 {
            return Ok(wanted);
        }
        // To the core, one number that is no peer's stands for anyone.
        let wanted = wanted.from(self.get());
        wanted.source().map(|_| wanted).ok_or(Error::Stale("peer"))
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

/// Makes a peer of the text of an address, or of `IP:PORT`. Nothing is sent until it is used. A full
/// address is one process for ever, and `IP:PORT` follows a restart.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_insert_peer(
    domain: cambric_domain,
    address: *const c_char,
    peer: *mut cambric_peer,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        with(domain, |state| {
            let (out, address) = (Out::new(peer)?, text(address)?.parse()?);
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

/// Starts the handshake with a peer, as its first operation would. Poll and call it again for as
/// long as it is `CAMBRIC_NOT_YET`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_reach(
    domain: cambric_domain,
    peer: cambric_peer,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        with(domain, |state| Ok(state.backend.reach(state.own.endpoint, peer.get())?.is_some()))
    }
}

/// Reaches a peer and keeps in touch, so that its end is an event even if no operation waits for
/// it. A `watched` of 0 stops that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_watch(
    domain: cambric_domain,
    peer: cambric_peer,
    watched: u32,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        with(domain, |state| {
            if watched != 0 {
                state.backend.reach(state.own.endpoint, peer.get())?;
            }
            state.backend.watch(peer.get(), watched != 0)
        })
    }
}
