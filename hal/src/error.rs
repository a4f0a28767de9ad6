//! The one error type of devices and the engine.

use core::fmt;

/// Why a call was refused or an operation failed. The text in a variant names the cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
// With a whole word for its tag, a result that is `Ok` can stay in registers.
#[repr(u32)]
pub enum Error {
    /// The named resource is used up for now. Poll, take completions and try again.
    Busy(&'static str),
    /// The named limit was reached, and waiting will not help.
    Limit(&'static str),
    /// An argument or setting is wrong.
    Invalid(&'static str),
    /// The named feature is not offered.
    Unsupported(&'static str),
    /// A handle names an object of this kind that no longer exists.
    Stale(&'static str),
    /// The named object cannot be closed or taken while something uses it.
    InUse(&'static str),
    /// The memory source refused a block.
    NoMemory {
        /// The size that was asked for, in bytes.
        needed: usize,
    },
    /// The peer is gone or will not talk to us.
    Peer(PeerFault),
    /// The target refused a remote access, and its memory is unchanged.
    Access(AccessFault),
    /// The server did not answer a request.
    Request(RequestFault),
    /// A paged transfer's two lists of pages do not suit each other, or its target refused a page.
    Pages(PageFault),
    /// The message was longer than the buffer, which holds its prefix.
    Truncated {
        /// The length that was sent.
        message_len: u64,
        /// The length that was stored.
        buffer_len: u64,
    },
    /// The operation was cancelled here, or its endpoint closed.
    Cancelled,
    /// The endpoint has been shut down, and takes no more operations.
    ShutDown,
    /// The peer gave up its half of the operation.
    Abandoned,
    /// It did not start, because an operation before its fence had failed.
    Fenced,
    /// The deadline passed.
    TimedOut,
    /// The device or the operating system failed.
    Device {
        /// The `errno` or vendor status, or 0.
        code: i32,
        /// What failed and, where it is known, what to do about it.
        what: &'static str,
    },
}

/// What happened to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum PeerFault {
    /// Nothing listens at its address, or no path leads there.
    Unreachable,
    /// Its kernel or device says that it is gone.
    Dead,
    /// It did not answer within the silence timeout.
    Silent,
    /// Another incarnation answers at its address.
    Restarted,
    /// It is alive but has dropped what it knew of us.
    Reset,
    /// It closed its endpoint or connection.
    Closed,
    /// Its address was removed from the address vector.
    Removed,
    /// It has no room for another peer.
    Full,
    /// It had no receive buffer, and retries are turned off.
    NotReady,
    /// It rejected the connection.
    Rejected,
    /// It has another job key or secret, or belongs to another user.
    WrongKey,
    /// It admits only those that have its full address, or a job's key.
    Uninvited,
    /// It shares no protocol version with us.
    WrongVersion,
    /// It broke the protocol.
    Misbehaved,
    /// Contact broke while messages were on their way, and some that were reported sent may be lost.
    Lost,
}

/// Why a remote access was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum AccessFault {
    /// No region has this key: it is wrong, revoked or from before a restart.
    Key,
    /// The range is not inside the region.
    Range,
    /// The region does not allow this kind of access.
    Rights,
    /// An atomic's target is not aligned to its type.
    Alignment,
}

/// Why a server did not answer a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum RequestFault {
    /// Its program refused the request, or dropped it without asking for the body.
    Refused,
    /// Its program began on the request, and may have carried it out, but gave up before it had
    /// replied.
    Unanswered,
    /// The body is longer than its limit. Its program never saw the request.
    TooLong {
        /// The body's length.
        len: u64,
        /// The longest body that the server admits.
        limit: u32,
    },
    /// It has stopped admitting requests. Its program never saw this one.
    NotAdmitting,
}

/// What is wrong with a paged transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are what their names say")]
pub enum PageFault {
    /// The two lists have different numbers of pages.
    Counts { local: u32, remote: u64 },
    /// The peer's pages have another length than ours, and no part of them was named.
    Lengths { remote: u64 },
    /// The part that was named ends outside each of our pages.
    LocalPart { page_len: u64 },
    /// The part that was named ends outside each of the peer's pages.
    RemotePart { page_len: u64 },
    /// At least one of these pages is refused. They are counted from 0 along the lists.
    Refused { first: u32, last: u32, fault: AccessFault },
}

impl Error {
    /// A live endpoint has the name.
    #[doc(hidden)]
    pub const NAME_IN_USE: Self = Self::InUse("shared-memory name");

    /// [`Unsupported`](Self::Unsupported), for the first of these conditions that holds.
    #[doc(hidden)]
    pub fn unsupported_if<const N: usize>(
        conditions: [(bool, &'static str); N],
    ) -> Result<(), Self> {
        let failed = conditions.into_iter().find(|(holds, _)| *holds);
        failed.map_or(Ok(()), |(_, what)| Err(Self::Unsupported(what)))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Busy(what) => write!(f, "busy: out of {what}; poll and try again"),
            Self::Limit(what) => write!(f, "limit reached: {what}"),
            Self::Invalid(why) => f.write_str(why),
            Self::Unsupported(what) => write!(f, "not supported: {what}"),
            Self::Stale(what) => write!(f, "stale handle: this domain has no such {what}"),
            Self::InUse(what) => write!(f, "the {what} is still in use"),
            Self::NoMemory { needed } => write!(f, "out of memory: {needed} bytes are needed"),
            Self::Peer(fault) => fault.fmt(f),
            Self::Access(fault) => write!(f, "remote access refused: {fault}"),
            Self::Request(fault) => fault.fmt(f),
            Self::Pages(fault) => fault.fmt(f),
            Self::Truncated { message_len, buffer_len } => {
                write!(f, "a message of {message_len} bytes was cut to {buffer_len}")
            }
            Self::Cancelled => f.write_str("cancelled"),
            Self::ShutDown => f.write_str("the endpoint is shut down"),
            Self::Abandoned => f.write_str("the peer gave up the transfer"),
            Self::Fenced => f.write_str("an operation before the fence failed"),
            Self::TimedOut => f.write_str("the deadline passed"),
            Self::Device { what, code: 0 } => f.write_str(what),
            Self::Device { what, code } => write!(f, "{what} (code {code})"),
        }
    }
}

impl fmt::Display for PeerFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unreachable => "the peer is unreachable: nothing listens there on this transport, or no path leads there",
            Self::Dead => "the peer died",
            Self::Silent => "the peer stopped answering",
            Self::Restarted => "the peer restarted",
            Self::Reset => "the peer reset the session",
            Self::Closed => "the peer closed",
            Self::Removed => "the peer's address was removed",
            Self::Full => "the peer has no room for another peer",
            Self::NotReady => "the peer was not ready to receive",
            Self::Rejected => "the peer rejected the connection",
            Self::WrongKey => {
                "the peer has another secret, user or job key, or only one end has a key"
            }
            Self::Uninvited => {
                "the peer is closed to strangers: use its full address, give both ends a key \
                 (CAMBRIC_KEY), or open it with admit=anyone"
            }
            Self::WrongVersion => "the peer speaks another protocol version",
            Self::Lost => "contact with the peer broke, and earlier messages may be lost",
            Self::Misbehaved => "the peer broke the protocol",
        })
    }
}

impl fmt::Display for AccessFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Key => "no region or open window has this key",
            Self::Range => "the range is outside the region",
            Self::Rights => "the region does not allow it",
            Self::Alignment => "the target is not aligned to its type",
        })
    }
}

impl fmt::Display for RequestFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Refused => "the server refused the request",
            Self::Unanswered => "the server gave up its reply, and may have acted on the request",
            Self::TooLong { len, limit } => {
                return write!(f, "the request has {len} bytes, and the server's limit is {limit}");
            }
            Self::NotAdmitting => "the server has stopped admitting requests",
        })
    }
}

impl fmt::Display for PageFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Counts { local, remote } => {
                write!(f, "the lease has {local} pages, but the peer's list has {remote}")
            }
            Self::Lengths { remote } => {
                write!(f, "the peer's pages have {remote} bytes, unlike the lease's: name a part")
            }
            Self::LocalPart { page_len } => {
                write!(f, "the part ends outside the lease's pages of {page_len} bytes")
            }
            Self::RemotePart { page_len } => {
                write!(f, "the part ends outside the peer's pages of {page_len} bytes")
            }
            Self::Refused { first, last, fault } if first == last => {
                write!(f, "page {first} of the list is refused: {fault}")
            }
            Self::Refused { first, last, fault } => {
                write!(f, "a page from {first} to {last} of the list is refused: {fault}")
            }
        }
    }
}

impl core::error::Error for Error {}

impl From<PeerFault> for Error {
    fn from(fault: PeerFault) -> Self {
        Self::Peer(fault)
    }
}

impl From<PageFault> for Error {
    fn from(fault: PageFault) -> Self {
        Self::Pages(fault)
    }
}

impl From<AccessFault> for Error {
    fn from(fault: AccessFault) -> Self {
        Self::Access(fault)
    }
}
