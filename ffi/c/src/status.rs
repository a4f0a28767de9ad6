//! Errors as codes and text.

use core::ffi::c_char;
use core::mem::{MaybeUninit, offset_of};

use cambric_core::Error;

use self::cambric_status::*;
use crate::faults::cambric_fault;
use crate::pointers::{Growable, Out, print};

/// How a call or an operation ended. Later versions may add negative codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum cambric_status {
    /// It worked.
    CAMBRIC_OK = 0,
    /// Not an error: what was asked for is not there yet.
    CAMBRIC_NOT_YET = 1,
    /// A resource is used up for now. Poll, take completions and try again.
    CAMBRIC_BUSY = -1,
    /// A limit was reached, and waiting will not help.
    CAMBRIC_LIMIT_REACHED = -2,
    /// An argument is wrong or null.
    CAMBRIC_INVALID = -3,
    /// The feature is not offered.
    CAMBRIC_UNSUPPORTED = -4,
    /// A handle names something that does not exist.
    CAMBRIC_STALE = -5,
    /// Something still uses the object.
    CAMBRIC_IN_USE = -6,
    /// There is too little memory.
    CAMBRIC_NO_MEMORY = -7,
    /// The peer is gone or will not talk to us.
    CAMBRIC_PEER_FAILED = -8,
    /// The target refused a remote access.
    CAMBRIC_ACCESS_REFUSED = -9,
    /// The message was longer than the buffer, which holds its start.
    CAMBRIC_TRUNCATED = -10,
    /// The operation was cancelled, or fenced behind one that failed.
    CAMBRIC_CANCELLED = -11,
    /// The peer gave up its half of the operation.
    CAMBRIC_ABANDONED = -12,
    /// The time ran out.
    CAMBRIC_TIMED_OUT = -13,
    /// The device or the operating system failed.
    CAMBRIC_DEVICE_FAILED = -14,
    /// The library has a bug. The domain can only be closed.
    CAMBRIC_INTERNAL = -15,
}

/// What a panic is reported as.
pub(crate) const PANICKED: Error =
    Error::Device { what: "the library has a bug, and the domain can only be closed", code: 0 };

impl From<Error> for cambric_status {
    #[cold]
    fn from(error: Error) -> Self {
        match error {
            Error::Busy(_) => CAMBRIC_BUSY,
            Error::Limit(_) => CAMBRIC_LIMIT_REACHED,
            Error::Invalid(_) | Error::ShutDown => CAMBRIC_INVALID,
            Error::Unsupported(_) => CAMBRIC_UNSUPPORTED,
            Error::Stale(_) => CAMBRIC_STALE,
            Error::InUse(_) => CAMBRIC_IN_USE,
            Error::NoMemory { .. } => CAMBRIC_NO_MEMORY,
            Error::Peer(_) => CAMBRIC_PEER_FAILED,
            Error::Access(_) => CAMBRIC_ACCESS_REFUSED,
            Error::Truncated { .. } => CAMBRIC_TRUNCATED,
            Error::Cancelled | Error::Fenced => CAMBRIC_CANCELLED,
            Error::Abandoned => CAMBRIC_ABANDONED,
            Error::TimedOut => CAMBRIC_TIMED_OUT,
            _ if error == PANICKED => CAMBRIC_INTERNAL,
            _ => CAMBRIC_DEVICE_FAILED,
        }
    }
}

/// An error in full.
#[derive(Debug)]
#[repr(C)]
pub struct cambric_error {
    /// The size of this structure.
    pub size: u32,
    /// Its code.
    pub status: cambric_status,
    /// The bytes needed after `CAMBRIC_NO_MEMORY`, or those sent after `CAMBRIC_TRUNCATED`.
    pub bytes: u64,
    /// A sentence that names the cause.
    pub text: [MaybeUninit<c_char>; 240],
    /// The cause, after `CAMBRIC_PEER_FAILED` or `CAMBRIC_ACCESS_REFUSED`.
    pub fault: cambric_fault,
    /// After `CAMBRIC_DEVICE_FAILED`: the `errno`, the vendor's status or a copy hook's result, or 0.
    pub code: i32,
}

// SAFETY: it is `repr(C)`, starts with its size, and is never read.
unsafe impl Growable for cambric_error {
    const FIRST_SIZE: usize = offset_of!(Self, fault);
}

impl cambric_error {
    pub(crate) fn new(error: Option<Error>) -> Self {
        let bytes = match error {
            Some(Error::NoMemory { needed }) => needed as u64,
            Some(Error::Truncated { message_len, .. }) => message_len,
            _ => 0,
        };
        let mut text = [MaybeUninit::zeroed(); _];
        error.map(|error| print(&mut text, &error));
        let code = match error {
            Some(Error::Device { code, .. }) => code,
            _ => 0,
        };
        let status = error.map_or(CAMBRIC_OK, Into::into);
        Self { size: 0, status, bytes, text, fault: cambric_fault::of(error), code }
    }
}

/// Runs a call that has no domain to keep its error.
///
/// # Safety
/// `error` is null, or can be written.
pub(crate) unsafe fn report_to(
    error: *mut cambric_error,
    call: impl FnOnce() -> Result<(), Error>,
) -> cambric_status {
    // SAFETY: as the caller promises.
    unsafe { report_about(error, |_| call()) }
}

/// As [`report_to`], for a call that may say what its error is about.
///
/// # Safety
/// `error` is null, or can be written.
pub(crate) unsafe fn report_about<'a>(
    error: *mut cambric_error,
    call: impl FnOnce(&mut Option<&'a str>) -> Result<(), Error>,
) -> cambric_status {
    // SAFETY: as the caller promises.
    let out = match unsafe { Out::growable(error) } {
        Err(invalid) if !error.is_null() => return invalid.into(),
        out => out,
    };
    let mut subject = None;
    let failure = crate::guarded(|| call(&mut subject)).err();
    if let Ok(out) = out {
        let mut described = cambric_error::new(failure);
        if let Some((failure, subject)) = failure.zip(subject) {
            print(&mut described.text, &format_args!("{subject:.40}: {failure}"));
        }
        out.fill(described);
    }
    failure.map_or(CAMBRIC_OK, Into::into)
}

/// What a status means, as a string that lasts for ever.
#[unsafe(no_mangle)]
pub extern "C" fn cambric_status_text(status: i32) -> *const c_char {
    let texts = [
        (CAMBRIC_OK, c"success"),
        (CAMBRIC_NOT_YET, c"not yet"),
        (CAMBRIC_BUSY, c"busy: poll and try again"),
        (CAMBRIC_LIMIT_REACHED, c"a limit was reached"),
        (CAMBRIC_INVALID, c"an argument is wrong or null"),
        (CAMBRIC_UNSUPPORTED, c"not supported"),
        (CAMBRIC_STALE, c"stale handle"),
        (CAMBRIC_IN_USE, c"still in use"),
        (CAMBRIC_NO_MEMORY, c"out of memory"),
        (CAMBRIC_PEER_FAILED, c"the peer is gone or refuses to talk"),
        (CAMBRIC_ACCESS_REFUSED, c"remote access refused"),
        (CAMBRIC_TRUNCATED, c"the message was longer than the buffer"),
        (CAMBRIC_CANCELLED, c"cancelled"),
        (CAMBRIC_ABANDONED, c"the peer gave up the transfer"),
        (CAMBRIC_TIMED_OUT, c"the time ran out"),
        (CAMBRIC_DEVICE_FAILED, c"the device failed"),
        (CAMBRIC_INTERNAL, c"the library has a bug"),
    ];
    let found = texts.iter().find(|(code, _)| *code as i32 == status);
    found.map_or(c"unknown status", |(_, text)| text).as_ptr()
}
