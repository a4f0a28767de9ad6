//! The frames that a domain's Ethernet link has dropped.

use cambric_core::link::Drops;

use crate::pointers::{Growable, Out};
use crate::registry::{cambric_domain, with};
use crate::status::cambric_status;

/// Counts the frames that were not delivered or not sent, by cause.
#[derive(Debug)]
#[repr(C)]
pub struct cambric_drops {
    /// The size of this structure.
    pub size: u32,
    /// For this address, with a wrong checksum.
    pub bad_checksum: u64,
    /// For this address, and shorter than their headers say.
    pub truncated: u64,
    /// For someone else, or fragments. They were released as foreign.
    pub not_ours: u64,
    /// Not sent: the next hop's hardware address was unknown, or there is no route.
    pub no_neighbour: u64,
    /// Not sent: longer than the MTU.
    pub too_long: u64,
    /// Not sent: too many answers to neighbours or pings were waiting.
    pub no_room: u64,
}

// SAFETY: it is `repr(C)`, starts with its size, and is never read.
unsafe impl Growable for cambric_drops {}

impl From<Drops> for cambric_drops {
    fn from(drops: Drops) -> Self {
        let Drops { bad_checksum, truncated, not_ours, no_neighbour, too_long, no_room, .. } =
            drops;
        Self { size: 0, bad_checksum, truncated, not_ours, no_neighbour, too_long, no_room }
    }
}

/// Freestanding only: gives the counts of dropped frames.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_get_drops(
    domain: cambric_domain,
    drops: *mut cambric_drops,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        with(domain, |state| {
            Out::growable(drops)?.fill(state.backend.ethernet(state.own.endpoint)?.drops()?.into());
            Ok(())
        })
    }
}
