//! Errors as libfabric numbers them, and the way back into C.

use std::ffi::c_int;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use cambric::{AccessFault, Error, PeerFault, Refused};

use crate::abi::*;

/// A positive `FI_E...` number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Errno(pub(crate) c_int);

pub(crate) type Result<T = (), E = Errno> = std::result::Result<T, E>;

impl Errno {
    pub(crate) const AGAIN: Self = Self(libc::EAGAIN);
    pub(crate) const BUSY: Self = Self(libc::EBUSY);
    pub(crate) const INTERRUPTED: Self = Self(libc::EINTR);
    pub(crate) const TIMED_OUT: Self = Self(libc::ETIMEDOUT);
    pub(crate) const INVALID: Self = Self(libc::EINVAL);
    pub(crate) const NO_DATA: Self = Self(libc::ENODATA);
    pub(crate) const NOT_OFFERED: Self = Self(libc::ENOSYS);
    pub(crate) const BAD_FLAGS: Self = Self(FI_EBADFLAGS);
    pub(crate) const BAD_STATE: Self = Self(FI_EOPBADSTATE);

    pub(crate) fn of(error: Error) -> Self {
        Self(match error {
            Error::Busy(_) => libc::EAGAIN,
            Error::Limit(_) => libc::ENOSPC,
            Error::Invalid(_) | Error::Stale(_) => libc::EINVAL,
            Error::Unsupported(_) => libc::EOPNOTSUPP,
            Error::InUse(_) => libc::EBUSY,
            Error::NoMemory { .. } => libc::ENOMEM,
            Error::Peer(PeerFault::Rejected | PeerFault::Full) => libc::ECONNREFUSED,
            Error::Peer(PeerFault::Unreachable) => libc::EHOSTUNREACH,
            Error::Peer(PeerFault::Silent) | Error::TimedOut => libc::ETIMEDOUT,
            Error::Peer(PeerFault::WrongKey | PeerFault::Uninvited)
            | Error::Access(AccessFault::Key) => libc::EKEYREJECTED,
            Error::Peer(PeerFault::WrongVersion | PeerFault::Misbehaved) => libc::EPROTO,
            Error::Peer(_) => libc::ECONNRESET,
            Error::Access(_) => libc::EACCES,
            Error::Truncated { .. } => FI_ETRUNC,
            Error::Cancelled | Error::Fenced => libc::ECANCELED,
            Error::ShutDown => libc::ESHUTDOWN,
            Error::Abandoned => libc::ECONNABORTED,
            Error::Device { code: code @ (libc::EADDRINUSE | libc::EADDRNOTAVAIL), .. } => code,
            Error::Device { .. } => libc::EIO,
            _ => FI_EOTHER,
        })
    }

    pub(crate) const fn negated(self) -> isize {
        -(self.0 as isize)
    }

    /// Logs the reason, since a number cannot carry it.
    #[cold]
    pub(crate) fn because(self, reason: impl Display) -> Self {
        log::warn!("{reason}");
        self
    }
}

/// Why `fi_getinfo` has nothing to offer.
pub(crate) fn no_data(reason: impl Display) -> Errno {
    Errno::NO_DATA.because(reason)
}

impl From<Error> for Errno {
    #[cold]
    fn from(error: Error) -> Self {
        if let Error::Busy(_) = error { Self::AGAIN } else { Self::of(error).because(error) }
    }
}

impl From<Refused> for Errno {
    #[cold]
    fn from(refused: Refused) -> Self {
        refused.error.into()
    }
}

impl From<rustix::io::Errno> for Errno {
    fn from(errno: rustix::io::Errno) -> Self {
        Self(errno.raw_os_error()).because(errno)
    }
}

/// Turns a null pointer into an error.
pub(crate) trait Required<T> {
    fn required(self) -> Result<T>;
}

impl<T> Required<T> for Option<T> {
    #[inline]
    fn required(self) -> Result<T> {
        self.ok_or_else(|| Errno::INVALID.because("a pointer that the call needs is null"))
    }
}

/// Runs a call from C that returns a count, so that no panic leaves it.
pub(crate) fn count(call: impl FnOnce() -> Result<usize>) -> isize {
    let outcome = catch_unwind(AssertUnwindSafe(call)).unwrap_or(Err(Errno(FI_EOTHER)));
    outcome.map_or_else(Errno::negated, |count| count as isize)
}

/// As [`count`], for a call that posts an operation.
pub(crate) fn posted(call: impl FnOnce() -> Result) -> isize {
    count(|| call().map(|()| 0))
}

/// As [`count`], for a call that returns 0 or an error.
pub(crate) fn status(call: impl FnOnce() -> Result) -> c_int {
    posted(call) as c_int
}

/// Answers `fi_cq_strerror` or `fi_eq_strerror`, in the caller's buffer if it gave one.
pub(crate) fn explain(text: Text, buffer: Text, room: usize) -> Text {
    let copied = text.text().map_or(0, |text| buffer.fill_text(room, &text));
    if copied > 0 { buffer } else { text }
}
