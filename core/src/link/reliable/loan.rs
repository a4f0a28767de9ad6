//! A payload that the link reads from the user's memory until it is acknowledged.
#![allow(unsafe_code)]

use core::ptr::NonNull;

use cambric_hal::{Token, View};

/// Whoever holds a loan must drop it before reporting its token.
pub(super) struct Loan {
    start: NonNull<u8>,
    len: u32,
    pub(super) token: Token,
    pub(super) recalled: bool,
}

// SAFETY: the memory is only read, and its lender's promise holds on every thread.
unsafe impl Send for Loan {}

impl Loan {
    /// # Safety
    /// `payload` stays readable until `token` is reported or the link is dropped.
    pub(super) unsafe fn new(payload: View<'_>, token: Token) -> Self {
        Self { start: payload.start(), len: payload.len() as u32, token, recalled: false }
    }

    #[inline]
    pub(super) fn len(&self) -> u32 {
        self.len
    }

    #[inline]
    pub(super) fn view(&self) -> View<'_> {
        // SAFETY: the loan exists, so its token has not been reported.
        unsafe { View::from_raw(self.start, self.len as usize) }
    }
}
