//! Sending and receiving tagged messages.

use core::ffi::c_void;

use crate::peers::cambric_peer;
use crate::pointers::bytes;
use crate::post::{cambric_operation, cambric_options, post};
use crate::registry::cambric_domain;
use crate::status::cambric_status;

/// Sends a message. Those to one peer are matched in the order posted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_send(
    domain: cambric_domain,
    to: cambric_peer,
    tag: u64,
    message: *const c_void,
    len: usize,
    options: *const cambric_options,
    operation: *mut cambric_operation,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        post(
            domain,
            options,
            operation,
            #[inline(always)]
            move |backend, endpoint, options, memory| {
                let message = memory.source(message, len)?;
                Ok(Some(backend.send(endpoint, to.get(), tag, message, options)?))
            },
        )
    }
}

/// Sends a copy of a short message: up to the limit `inject_bytes`, from the host's memory. Only
/// failure brings a completion.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_inject(
    domain: cambric_domain,
    to: cambric_peer,
    tag: u64,
    message: *const c_void,
    len: usize,
    options: *const cambric_options,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        post(
            domain,
            options,
            core::ptr::null_mut(),
            #[inline(always)]
            move |backend, endpoint, options, memory| {
                memory.require_host()?;
                backend
                    .inject(endpoint, to.get(), tag, bytes(message, len)?, options)
                    .map(|()| None)
            },
        )
    }
}

/// Receives the oldest message whose tag equals `tag` outside the bits of `ignore`. A zero `from`
/// stands for anyone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_receive(
    domain: cambric_domain,
    from: cambric_peer,
    tag: u64,
    ignore: u64,
    room: *mut c_void,
    len: usize,
    options: *const cambric_options,
    operation: *mut cambric_operation,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        post(
            domain,
            options,
            operation,
            #[inline(always)]
            move |backend, endpoint, options, memory| {
                let (wanted, room) = (from.matching(tag, ignore)?, memory.target(room, len)?);
                Ok(Some(backend.receive(endpoint, wanted, room, options)?))
            },
        )
    }
}

/// Receives many messages into one room of the host's memory, end to end and unaligned. Each has a
/// completion, with its `offset`. The last is `CAMBRIC_KIND_ROOM_RELEASED`, when fewer than
/// `min_free` bytes are left or the next message does not fit.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_receive_many(
    domain: cambric_domain,
    from: cambric_peer,
    tag: u64,
    ignore: u64,
    room: *mut c_void,
    len: usize,
    min_free: usize,
    options: *const cambric_options,
    operation: *mut cambric_operation,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        post(domain, options, operation, |backend, endpoint, options, memory| {
            let (wanted, room) = (from.matching(tag, ignore)?, memory.target(room, len)?);
            Ok(Some(backend.receive_many(endpoint, wanted, room, min_free, options)?))
        })
    }
}
