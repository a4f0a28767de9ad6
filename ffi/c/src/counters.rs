//! Counters, which count operations and start those that wait for them.

use cambric_core::{Count, Counter};

use crate::pointers::Out;
use crate::registry::{cambric_domain, with};
use crate::status::cambric_status;

/// A counter of one domain. Zero is never a valid handle.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct cambric_counter {
    /// Opaque.
    pub bits: u64,
}

impl cambric_counter {
    #[inline]
    pub(crate) fn get(self) -> Counter {
        Counter::from_bits(self.bits)
    }
}

/// A counter's reading. This structure never grows.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct cambric_count {
    /// Operations that succeeded.
    pub successes: u64,
    /// Operations that failed.
    pub errors: u64,
}

impl From<cambric_count> for Count {
    fn from(cambric_count { successes, errors }: cambric_count) -> Self {
        Self { successes, errors }
    }
}

/// Opens a counter at zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_open_counter(
    domain: cambric_domain,
    counter: *mut cambric_counter,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        with(domain, |state| {
            let out = Out::new(counter)?;
            out.set(cambric_counter { bits: state.backend.open_counter()?.to_bits() });
            Ok(())
        })
    }
}

/// Closes a counter. It is `CAMBRIC_IN_USE` while it counts something or an operation waits for it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_close_counter(
    domain: cambric_domain,
    counter: cambric_counter,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe { with(domain, |state| state.backend.close_counter(counter.get())) }
}

/// Reads a counter. It does not poll.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_read_counter(
    domain: cambric_domain,
    counter: cambric_counter,
    count: *mut cambric_count,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        with(domain, |state| {
            let Count { successes, errors } = state.backend.count(counter.get())?;
            Out::new(count)?.set(cambric_count { successes, errors });
            Ok(())
        })
    }
}

/// Sets a counter. Operations that waited for this start at the next poll.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_set_counter(
    domain: cambric_domain,
    counter: cambric_counter,
    count: cambric_count,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe { with(domain, |state| state.backend.set_count(counter.get(), count.into())) }
}

/// Adds to a counter. Operations that waited for this start at the next poll.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_add_to_counter(
    domain: cambric_domain,
    counter: cambric_counter,
    more: cambric_count,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe { with(domain, |state| state.backend.add_count(counter.get(), more.into())) }
}
