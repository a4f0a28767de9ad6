//! Counters, which count operations and start those that wait for them.

use cambric_core::{Binding, Count, Counted, Counter, Error};

use crate::pointers::Out;
use crate::registry::{cambric_domain, with};
use crate::status::cambric_status;

/// For a counter: sends and injects.
pub const CAMBRIC_COUNT_SENDS: u32 = 1;
/// For a counter: receives.
pub const CAMBRIC_COUNT_RECEIVES: u32 = 2;
/// For a counter: writes, and atomics that fetch nothing.
pub const CAMBRIC_COUNT_WRITES: u32 = 4;
/// For a counter: reads, and atomics that fetch.
pub const CAMBRIC_COUNT_READS: u32 = 8;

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

/// Has a counter count these `kinds` of the domain's operations from now on, quiet ones too. Each
/// kind can have one counter, which it keeps until the domain is closed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_count_operations(
    domain: cambric_domain,
    counter: cambric_counter,
    kinds: u32,
) -> cambric_status {
    const KINDS: [(u32, Counted); 4] = [
        (CAMBRIC_COUNT_SENDS, Counted::SENDS),
        (CAMBRIC_COUNT_RECEIVES, Counted::RECEIVES),
        (CAMBRIC_COUNT_WRITES, Counted::WRITES),
        (CAMBRIC_COUNT_READS, Counted::READS),
    ];
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        with(domain, |state| {
            if kinds >> KINDS.len() != 0 {
                return Err(Error::Unsupported("one of the kinds to count"));
            }
            let counted = KINDS.iter().filter(|(flag, _)| kinds & flag != 0).map(|kind| kind.1);
            let binding = Binding::Counter(counter.get(), counted.collect());
            state.backend.bind(state.own.endpoint, binding)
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
