//! A payload that the link reads from the user's memory until it is acknowledged.
#![allow(unsafe_code)]

use core::ptr::NonNull;

use cambric_hal::{Token, View};

/// All or part of a payload. Whoever holds the last part must drop it, and the others, before
/// reporting its token.
pub(super) struct Loan {
    start: NonNull<u8>,
    pub(super) len: u32,
    /// Where this part starts in the payload.
    pub(super) offset: u32,
    pub(super) token: Token,
    pub(super) is_last: bool,
    pub(super) is_recalled: bool,
}

// SAFETY: the memory is only read, and its lender's promise holds on every thread.
unsafe impl Send for Loan {}

impl Loan {
    /// # Safety
    /// `payload` stays readable until `token` is reported or the link is dropped.
    pub(super) unsafe fn new(payload: View<'_>, token: Token) -> Self {
        let (start, len) = (payload.start(), payload.len() as u32);
        Self { start, len, offset: 0, token, is_last: true, is_recalled: false }
    }

    /// Takes the first `len` bytes off, as a part of their own.
    pub(super) fn split_front(&mut self, len: u32) -> Self {
        let front = Self { len, is_last: false, ..*self };
        self.len -= len;
        self.offset += len;
        front
    }

    #[inline]
    pub(super) fn view(&self) -> View<'_> {
        // SAFETY: this part exists, so its token has not been reported.
        let so_far = unsafe { View::from_raw(self.start, (self.offset + self.len) as usize) };
        so_far.skip(self.offset as usize)
    }
}
