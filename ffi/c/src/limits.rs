//! The capacities that bound a domain's memory.

use cambric_core::{Error, Limits};

use crate::pointers::{Growable, Out, read};
use crate::registry::{cambric_domain, with};
use crate::status::cambric_status;

/// How much a domain may hold. Zero leaves a limit as it is by default, or in the profile.
#[derive(Debug, Default)]
#[repr(C)]
pub struct cambric_limits {
    /// The size of this structure.
    pub size: u32,
    /// Peers that are inserted.
    pub addresses: u32,
    /// Peers being talked to at once. Idle ones make room for new ones.
    pub peers: u32,
    /// Sends, writes, reads and atomics, until their completion is taken.
    pub sends: u32,
    /// Receives, likewise.
    pub receives: u32,
    /// Completions, not yet taken, of `cambric_receive_many`'s messages and of immediates.
    pub pieces: u32,
    /// Peers' reads and long writes being served.
    pub responses: u32,
    /// Writes, reads and atomics that one peer may have under way here.
    pub accesses_per_peer: u32,
    /// Messages that await a receive.
    pub unexpected_messages: u32,
    /// The longest message that a peer may send before its receive is posted.
    pub eager_bytes: u32,
    /// The longest inject. It also bounds an atomic's operands and compare values together.
    pub inject_bytes: u32,
    /// Injects and atomics that are held because they could not leave at once.
    pub injects: u32,
    /// Regions and windows.
    pub regions: u32,
    /// Counters.
    pub counters: u32,
    /// Events not yet taken.
    pub events: u32,
    /// Registrations with an RDMA card that are kept for reuse.
    pub cached_registrations: u32,
    /// The bytes that those may cover.
    pub cached_bytes: usize,
    /// The bytes of messages that await a receive.
    pub unexpected_bytes: usize,
    /// Bytes held for long or early atomics.
    pub scratch_bytes: usize,
    /// Host memory through which a `cambric_memory_kind` is copied. Neither profile has any.
    pub bounce_bytes: usize,
}

// SAFETY: it is `repr(C)`, starts with its size, and holds only numbers.
unsafe impl Growable for cambric_limits {}

/// Calls `$visit` with each field of ours and the core's, whatever their type.
macro_rules! for_each_limit {
    ($visit:ident, $ours:ident, $cores:ident) => {
        $visit(&mut $ours.addresses, &mut $cores.addresses);
        $visit(&mut $ours.peers, &mut $cores.peers);
        $visit(&mut $ours.sends, &mut $cores.sends);
        $visit(&mut $ours.receives, &mut $cores.receives);
        $visit(&mut $ours.pieces, &mut $cores.pieces);
        $visit(&mut $ours.responses, &mut $cores.responses);
        $visit(&mut $ours.accesses_per_peer, &mut $cores.accesses_per_peer);
        $visit(&mut $ours.unexpected_messages, &mut $cores.unexpected_messages);
        $visit(&mut $ours.eager_bytes, &mut $cores.eager_bytes);
        $visit(&mut $ours.inject_bytes, &mut $cores.inject_bytes);
        $visit(&mut $ours.injects, &mut $cores.injects);
        $visit(&mut $ours.regions, &mut $cores.regions);
        $visit(&mut $ours.counters, &mut $cores.queues);
        $visit(&mut $ours.events, &mut $cores.events);
        $visit(&mut $ours.cached_registrations, &mut $cores.cached_registrations);
        $visit(&mut $ours.cached_bytes, &mut $cores.cached_bytes);
        $visit(&mut $ours.unexpected_bytes, &mut $cores.unexpected_bytes);
        $visit(&mut $ours.scratch_bytes, &mut $cores.scratch_bytes);
        $visit(&mut $ours.bounce_bytes, &mut $cores.bounce_bytes);
    };
}

/// `limits`, with those that `given` sets.
///
/// # Safety
/// `given` is null or valid.
pub(crate) unsafe fn change(
    mut limits: Limits,
    given: *const cambric_limits,
) -> Result<Limits, Error> {
    fn take<T: Copy + Default + PartialEq>(given: &mut T, limit: &mut T) {
        if *given != T::default() {
            *limit = *given;
        }
    }
    if !given.is_null() {
        // SAFETY: as the caller promises.
        let mut given = unsafe { read(given) }?;
        for_each_limit!(take, given, limits);
    }
    Ok(limits)
}

/// Gives the limits that a domain was opened with.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_get_limits(
    domain: cambric_domain,
    limits: *mut cambric_limits,
) -> cambric_status {
    use core::mem::swap;
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        with(domain, |state| {
            let (mut ours, mut cores) = (cambric_limits::default(), *state.backend.limits());
            for_each_limit!(swap, ours, cores);
            Out::growable(limits)?.fill(ours);
            Ok(())
        })
    }
}
