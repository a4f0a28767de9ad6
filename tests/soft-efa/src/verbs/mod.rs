//! The user-space driver: the C calls of libibverbs and libefa.
//!
//! Every function here has the contract of its manual page. In particular, an object pointer is
//! one that this library handed out and that has not been destroyed. Each object begins with the
//! structure that C knows, and continues with our own state. One thread at a time may post to a
//! queue pair, and one may poll a completion queue.
#![allow(unsafe_code)]

mod abi;
mod completions;
mod device;
mod domain;
mod pair;
mod requests;
mod work;

use std::ffi::{CStr, c_char, c_int};
use std::ptr;

/// Not part of rdma-core: returns once the card has finished every send of this process. A program
/// that counts instructions calls it, so that no poll finds nothing.
#[unsafe(no_mangle)]
extern "C" fn soft_efa_settle() {
    crate::nic::settle();
}

/// Not part of rdma-core: what this process has been charged for `registrations`, `handles`,
/// `doorbells` or `locked` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn soft_efa_count(name: *const c_char) -> u64 {
    // SAFETY: the caller gave a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    crate::meter::count(&name).unwrap_or_else(|| crate::violation(format!("{name} is not counted")))
}

/// Hands an object to C, or sets `errno` and returns null.
fn export<T>(object: Result<Box<T>, c_int>) -> *mut T {
    object.map_or_else(refuse, Box::into_raw)
}

fn refuse<T>(errno: c_int) -> *mut T {
    // SAFETY: `errno` is the thread's own.
    unsafe { *libc::__errno_location() = errno };
    ptr::null_mut()
}

fn require(holds: bool, errno: c_int) -> Result<(), c_int> {
    holds.then_some(()).ok_or(errno)
}

/// Copies in a structure that may be older or newer than ours. What we do not know must be zero.
///
/// # Safety
/// `from` has `len` readable bytes, and any bytes are a valid `T`.
unsafe fn read_sized<T: Default>(from: *const T, len: u32) -> Result<T, c_int> {
    // SAFETY: the caller's promise.
    let bytes = unsafe { std::slice::from_raw_parts(from.cast::<u8>(), len as usize) };
    let (known, unknown) = bytes.split_at(bytes.len().min(size_of::<T>()));
    require(known.len() >= 12 && unknown.iter().all(|&byte| byte == 0), libc::EINVAL)?;
    let mut value = T::default();
    // SAFETY: `known` fits in a `T`.
    unsafe { (&raw mut value).cast::<u8>().copy_from(known.as_ptr(), known.len()) };
    Ok(value)
}

/// Copies out a structure to a caller whose own may be older or newer.
///
/// # Safety
/// `to` has `len` writable bytes.
unsafe fn write_sized<T>(value: T, to: *mut T, len: u32) -> c_int {
    // SAFETY: at most `len` bytes are written, and at most a `T` is read.
    unsafe {
        to.cast::<u8>().write_bytes(0, len as usize);
        to.cast::<u8>().copy_from((&raw const value).cast(), size_of::<T>().min(len as usize));
    }
    0
}
