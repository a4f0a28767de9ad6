//! The causes behind a status, as codes.

use cambric_core::{AccessFault, Error, PeerFault, Stall};

use self::cambric_fault::*;

/// Why a peer failed, an access was refused or messages are held up. Later versions may add codes.
#[derive(Clone, Copy, Debug)]
#[repr(u32)]
pub enum cambric_fault {
    /// The status says all that there is a code for.
    CAMBRIC_FAULT_NONE = 0,
    /// Nothing listens at the peer's address, or no path leads there.
    CAMBRIC_FAULT_UNREACHABLE,
    /// Its kernel or device says that it is gone.
    CAMBRIC_FAULT_DEAD,
    /// It did not answer within the silence timeout.
    CAMBRIC_FAULT_SILENT,
    /// Another process answers at its address.
    CAMBRIC_FAULT_RESTARTED,
    /// It is alive, but has dropped what it knew of us.
    CAMBRIC_FAULT_RESET,
    /// It closed.
    CAMBRIC_FAULT_CLOSED,
    /// It was removed here.
    CAMBRIC_FAULT_REMOVED,
    /// It has no room for another peer.
    CAMBRIC_FAULT_FULL,
    /// It had no receive buffer, and retries are turned off.
    CAMBRIC_FAULT_NOT_READY,
    /// It turned us away.
    CAMBRIC_FAULT_REJECTED,
    /// It has another job key, or belongs to another user.
    CAMBRIC_FAULT_WRONG_KEY,
    /// It shares no protocol version with us.
    CAMBRIC_FAULT_WRONG_VERSION,
    /// It broke the protocol.
    CAMBRIC_FAULT_MISBEHAVED,
    /// Contact broke, and messages that were reported sent may be lost.
    CAMBRIC_FAULT_LOST,
    /// It admits only those who have its full address or the job's key.
    CAMBRIC_FAULT_UNINVITED,
    /// No region has the access's key: it is wrong, revoked or from before a restart.
    CAMBRIC_FAULT_NO_REGION = 64,
    /// Its range is not inside the region.
    CAMBRIC_FAULT_RANGE,
    /// The region does not allow it.
    CAMBRIC_FAULT_RIGHTS,
    /// An atomic's target is not aligned to its type.
    CAMBRIC_FAULT_ALIGNMENT,
    /// Sends are stalled here, because the peer is not receiving them.
    CAMBRIC_FAULT_NO_CREDIT = 128,
    /// The peer is stalled, because too many messages await a receive here.
    CAMBRIC_FAULT_UNEXPECTED_FULL,
}

impl cambric_fault {
    #[inline]
    pub(crate) fn of(error: Option<Error>) -> Self {
        match error {
            Some(Error::Peer(fault)) => fault.into(),
            Some(Error::Access(fault)) => fault.into(),
            _ => CAMBRIC_FAULT_NONE,
        }
    }
}

impl From<PeerFault> for cambric_fault {
    fn from(fault: PeerFault) -> Self {
        match fault {
            PeerFault::Unreachable => CAMBRIC_FAULT_UNREACHABLE,
            PeerFault::Dead => CAMBRIC_FAULT_DEAD,
            PeerFault::Silent => CAMBRIC_FAULT_SILENT,
            PeerFault::Restarted => CAMBRIC_FAULT_RESTARTED,
            PeerFault::Reset => CAMBRIC_FAULT_RESET,
            PeerFault::Closed => CAMBRIC_FAULT_CLOSED,
            PeerFault::Removed => CAMBRIC_FAULT_REMOVED,
            PeerFault::Full => CAMBRIC_FAULT_FULL,
            PeerFault::NotReady => CAMBRIC_FAULT_NOT_READY,
            PeerFault::Rejected => CAMBRIC_FAULT_REJECTED,
            PeerFault::WrongKey => CAMBRIC_FAULT_WRONG_KEY,
            PeerFault::WrongVersion => CAMBRIC_FAULT_WRONG_VERSION,
            PeerFault::Misbehaved => CAMBRIC_FAULT_MISBEHAVED,
            PeerFault::Lost => CAMBRIC_FAULT_LOST,
            PeerFault::Uninvited => CAMBRIC_FAULT_UNINVITED,
            _ => CAMBRIC_FAULT_NONE,
        }
    }
}

impl From<AccessFault> for cambric_fault {
    fn from(fault: AccessFault) -> Self {
        match fault {
            AccessFault::Key => CAMBRIC_FAULT_NO_REGION,
            AccessFault::Range => CAMBRIC_FAULT_RANGE,
            AccessFault::Rights => CAMBRIC_FAULT_RIGHTS,
            AccessFault::Alignment => CAMBRIC_FAULT_ALIGNMENT,
            _ => CAMBRIC_FAULT_NONE,
        }
    }
}

impl From<Stall> for cambric_fault {
    fn from(stall: Stall) -> Self {
        match stall {
            Stall::NoCredit => CAMBRIC_FAULT_NO_CREDIT,
            Stall::UnexpectedFull => CAMBRIC_FAULT_UNEXPECTED_FULL,
            _ => CAMBRIC_FAULT_NONE,
        }
    }
}
