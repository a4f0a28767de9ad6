//! Errors as the standard library has them.

use std::io::{self, ErrorKind};

use crate::{AccessFault, Error, PageFault, PeerFault, RequestFault};

/// Linux's numbers, which no vendor's status shares.
const EADDRINUSE: i32 = 98;
const EADDRNOTAVAIL: i32 = 99;

/// The nearest [`ErrorKind`]. [`downcast`](io::Error::downcast) gives the error back.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error {
            Error::Busy(_) => ErrorKind::WouldBlock,
            Error::Limit(_) | Error::Request(RequestFault::TooLong { .. }) => {
                ErrorKind::QuotaExceeded
            }
            Error::Access(fault) | Error::Pages(PageFault::Refused { fault, .. }) => match fault {
                AccessFault::Range | AccessFault::Alignment => ErrorKind::InvalidInput,
                AccessFault::Key | AccessFault::Rights => ErrorKind::PermissionDenied,
            },
            Error::Invalid(_) | Error::Pages(_) => ErrorKind::InvalidInput,
            Error::Unsupported(_) => ErrorKind::Unsupported,
            Error::Stale(_) => ErrorKind::NotFound,
            Error::NAME_IN_USE | Error::Device { code: EADDRINUSE, .. } => ErrorKind::AddrInUse,
            Error::Device { code: EADDRNOTAVAIL, .. } => ErrorKind::AddrNotAvailable,
            Error::InUse(_) => ErrorKind::ResourceBusy,
            Error::NoMemory { .. } => ErrorKind::OutOfMemory,
            Error::Peer(fault) => kind_of(fault),
            Error::Abandoned | Error::Request(RequestFault::Unanswered) => {
                ErrorKind::ConnectionAborted
            }
            Error::Request(_) => ErrorKind::ConnectionRefused,
            Error::Truncated { .. } => ErrorKind::InvalidData,
            Error::ShutDown => ErrorKind::NotConnected,
            Error::TimedOut => ErrorKind::TimedOut,
            // `Interrupted` would have callers retry, and a device's code may not be an `errno`.
            _ => ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

fn kind_of(fault: PeerFault) -> ErrorKind {
    match fault {
        PeerFault::Dead | PeerFault::Restarted | PeerFault::Reset | PeerFault::Lost => {
            ErrorKind::ConnectionReset
        }
        PeerFault::Closed | PeerFault::Removed => ErrorKind::BrokenPipe,
        PeerFault::Silent => ErrorKind::TimedOut,
        PeerFault::Misbehaved => ErrorKind::InvalidData,
        _ => ErrorKind::ConnectionRefused,
    }
}
