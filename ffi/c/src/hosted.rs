//! A domain on the Linux devices.

use std::ffi::{c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, NonNull};
use std::time::Duration;

pub(crate) use cambric::Domain as Backend;
use cambric::{Config, Error, Limits};

use crate::counters::cambric_counter;
use crate::domain::has_news;
use crate::limits::{self, cambric_limits};
use crate::pointers::{Out, text};
use crate::registry::{self, Entry, State, cambric_domain, with};
use crate::status::{PANICKED, cambric_error, cambric_status, report_about};

/// Keeps a panic from reaching the caller.
#[inline]
pub(crate) fn guarded<T>(call: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or(Err(PANICKED))
}

/// Drains and frees a domain.
///
/// # Safety
/// The entry is from [`cambric_open`], and is not used again.
pub(crate) unsafe fn release(entry: NonNull<Entry>) -> Result<(), Error> {
    // SAFETY: it is a leaked box.
    let mut entry = unsafe { Box::from_raw(entry.as_ptr()) };
    let state = entry.get_mut()?;
    // The peers of a forked child are its parent's, and must hear nothing.
    if state.process != std::process::id() {
        return Ok(());
    }
    let timeout = within_drain(state, Backend::LINGER);
    state.backend.close(state.own.endpoint, timeout)
}

/// Cuts a timeout short at the deadline for draining.
fn within_drain(state: &State, timeout: Duration) -> Duration {
    state.drain_by.map_or(timeout, |deadline| timeout.min(deadline.since(state.backend.now())))
}

/// Whether a wait ended before its time ran out.
fn came_in_time<T>(waited: Result<T, Error>) -> Result<bool, Error> {
    match waited {
        Err(Error::TimedOut) => Ok(false),
        waited => waited.map(|_| true),
    }
}

/// A setting that is refused leaves its name in `culprit`, and not its value, which may be a secret.
///
/// # Safety
/// `settings` is null, or a list of strings that ends in null and outlasts `culprit`.
unsafe fn configure(
    mut settings: *const *const c_char,
    culprit: &mut Option<&str>,
) -> Result<Config, Error> {
    let mut config = Config::from_env()?;
    // SAFETY: the walk stops at the null.
    unsafe {
        while let Some(&setting) = settings.as_ref().filter(|setting| !setting.is_null()) {
            let pair = text(setting)?.split_once('=');
            let (name, value) = pair.ok_or(Error::Invalid("a setting is NAME=VALUE"))?;
            // The error for a wrong value has the name already.
            *culprit = (!Config::has_setting(name)).then_some(name);
            config.set(name, value)?;
            settings = settings.add(1);
        }
    }
    Ok(config)
}

/// Hosted only: opens a domain on the Linux devices. `settings` is null, or a list of `NAME=VALUE`
/// that ends in null, as in `{"transport=udp", "bind=192.0.2.1:7000", NULL}`. They override the
/// `CAMBRIC_*` variables. `error` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_open(
    settings: *const *const c_char,
    domain: *mut cambric_domain,
    error: *mut cambric_error,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe { cambric_open_with_limits(settings, ptr::null(), domain, error) }
}

/// Hosted only: as `cambric_open`, with other `limits` than the defaults unless that is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_open_with_limits(
    settings: *const *const c_char,
    limits: *const cambric_limits,
    domain: *mut cambric_domain,
    error: *mut cambric_error,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract, and the entry lives until it is released.
    unsafe {
        report_about(error, |culprit| {
            let (out, config) = (Out::new(domain)?, configure(settings, culprit)?);
            let mut backend = Backend::with_limits(&limits::change(Limits::DEFAULT, limits)?)?;
            let own = backend.open(&config)?;
            let entry = NonNull::from(Box::leak(Box::new(Entry::new(backend, own))));
            registry::insert(entry)
                .map(|handle| out.set(handle))
                .inspect_err(|_| _ = release(entry))
        })
    }
}

/// Hosted only: polls, and sleeps when idle, until there is a completion or an event to take, or
/// draining has ended. It is `CAMBRIC_NOT_YET` if this time, or that for draining, runs out first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_wait(domain: cambric_domain, timeout_ns: u64) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        with(domain, |state| {
            let (own, is_draining) = (state.own, state.drain_by.is_some());
            let timeout = within_drain(state, Duration::from_nanos(timeout_ns));
            let ready = |core: &mut _| Ok(has_news(core, own, is_draining)?.then_some(()));
            came_in_time(state.backend.wait_for(timeout, ready))
        })
    }
}

/// Hosted only: polls, and sleeps when idle, until a counter's successes and errors together reach
/// `total`. It is `CAMBRIC_NOT_YET` if the time runs out first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_wait_counter(
    domain: cambric_domain,
    counter: cambric_counter,
    total: u64,
    timeout_ns: u64,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        with(domain, |state| {
            let timeout = Duration::from_nanos(timeout_ns);
            came_in_time(state.backend.wait_count(counter.get(), total, timeout))
        })
    }
}

/// Hosted only: the descriptor to sleep on after `cambric_prepare_wait`, in an event loop of your
/// own. It stays the same.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_wait_descriptor(
    domain: cambric_domain,
    descriptor: *mut c_int,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        with(domain, |state| {
            let (out, found) = (Out::new(descriptor)?, state.backend.wait_descriptors().next());
            found.map(|found| out.set(found)).ok_or(Error::Unsupported("waiting on this device"))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::ptr::null_mut;

    use super::*;
    use crate::cambric_status::{CAMBRIC_INTERNAL, CAMBRIC_OK, CAMBRIC_STALE};
    use crate::{cambric_close, cambric_poll};

    #[test]
    fn a_panic_is_an_error_after_which_the_domain_can_only_be_closed() {
        let (settings, mut domain) =
            ([c"transport=shm".as_ptr(), std::ptr::null()], cambric_domain { bits: 0 });
        // SAFETY: the pointers are valid, and there is one thread.
        unsafe {
            assert_eq!(cambric_open(settings.as_ptr(), &mut domain, null_mut()), CAMBRIC_OK);
            assert_eq!(with::<()>(domain, |_| panic!("on purpose")), CAMBRIC_INTERNAL);
            assert_eq!(cambric_poll(domain), CAMBRIC_INTERNAL);
            assert_eq!(cambric_close(domain), CAMBRIC_INTERNAL);
            assert_eq!(cambric_poll(domain), CAMBRIC_STALE);
        }
    }
}
