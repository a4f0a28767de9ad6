//! The software card's counts.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};

/// Reads one of the card's counts.
pub fn meter(name: &'static CStr) -> impl Fn() -> u64 {
    // SAFETY: the software card exports this function, which takes a C string.
    let count: Option<extern "C" fn(*const c_char) -> u64> =
        unsafe { std::mem::transmute(libc::dlsym(libc::RTLD_DEFAULT, c"soft_efa_count".as_ptr())) };
    let count = count.expect("the software card is preloaded");
    move || count(name.as_ptr())
}
