//! A domain's progress and its end.

use core::ptr;
use core::time::Duration;

use cambric_core::{Domain, Error, Instant, ReadyEndpoint, Wait};
use cambric_hal::Device;

use crate::pointers::Out;
use crate::registry::{self, cambric_domain, with};
use crate::release;
use crate::status::{cambric_error, cambric_status, report_to};

/// Whether a sleeper should wake: there is something to take, or draining has ended.
pub(crate) fn has_news<D: Device>(
    core: &Domain<D>,
    own: ReadyEndpoint,
    is_draining: bool,
) -> Result<bool, Error> {
    let has_drained = is_draining && core.is_drained(own.endpoint) != Ok(false);
    Ok(has_drained || core.has_completion(own.completions)? || core.has_event(own.events)?)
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
            let (out, backend, drain) =
                (Out::new(nanoseconds)?, &mut state.backend, state.drain_by);
            let wait = backend.prepare_wait().min(drain.map_or(Wait::FOREVER, Wait::Until));
            let has_news = has_news(backend, state.own, drain.is_some())?;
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
/// it again for as long as it is `CAMBRIC_NOT_YET`. After `CAMBRIC_OK`, closing loses nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_drain(domain: cambric_domain) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe { cambric_drain_within(domain, u64::MAX) }
}

/// As `cambric_drain`, but `CAMBRIC_TIMED_OUT` once `timeout_ns` have passed and a peer has yet to
/// confirm. The earliest deadline stands, so each call of a loop may give the same timeout.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_drain_within(
    domain: cambric_domain,
    timeout_ns: u64,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        with(domain, |state| {
            let (endpoint, now) = (state.own.endpoint, state.backend.now());
            if state.drain_by.is_none() {
                state.backend.shut_down(endpoint, Instant::NEVER)?;
            }
            let deadline = state.drain_by.get_or_insert(Instant::NEVER);
            *deadline = (now + Duration::from_nanos(timeout_ns)).min(*deadline);
            match state.backend.is_drained(endpoint)? {
                false if now >= *deadline => Err(Error::TimedOut),
                is_drained => Ok(is_drained),
            }
        })
    }
}

/// Closes a domain, and lets go of every buffer and block that it was lent. A hosted domain first
/// drains, for up to 5 seconds or until its deadline. A freestanding one cannot wait.
///
/// It is an error, such as `CAMBRIC_TIMED_OUT`, if something that was sent may not have arrived.
/// The domain is closed all the same, unless that error is `CAMBRIC_IN_USE`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_close(domain: cambric_domain) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract, and the registry has given the entry up.
    unsafe { report_to(ptr::null_mut(), || release(registry::remove(domain)?)) }
}

/// Describes the latest error of a call on the domain, or of a completion or event taken from it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_last_error(
    domain: cambric_domain,
    error: *mut cambric_error,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        report_to(ptr::null_mut(), || {
            let last = registry::last_error(domain)?;
            Out::growable(error)?.fill(cambric_error::new(last));
            Ok(())
        })
    }
}
