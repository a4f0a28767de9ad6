//! What an endpoint has done, and how full its domain is.

use cambric_hal::Error;

/// How much of a limit is used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Now.
    pub in_use: u32,
    /// At the most, so far.
    pub high_water: u32,
    /// The limit.
    pub limit: u32,
}

impl Usage {
    pub(crate) const fn new(in_use: u32, high_water: u32, limit: u32) -> Self {
        Self { in_use, high_water, limit }
    }
}

/// Failed operations, by cause.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ErrorCounts {
    /// The peer was gone, or gave up its half.
    pub peer: u64,
    /// A remote access was refused, by a peer or here.
    pub access: u64,
    /// A message did not fit.
    pub truncated: u64,
    /// They were cancelled.
    pub cancelled: u64,
    /// Their deadline passed.
    pub timed_out: u64,
    /// Anything else.
    pub other: u64,
}

impl ErrorCounts {
    pub(crate) fn count(&mut self, error: Error) {
        *match error {
            Error::Peer(_) | Error::Abandoned => &mut self.peer,
            Error::Access(_) => &mut self.access,
            Error::Truncated { .. } => &mut self.truncated,
            Error::Cancelled => &mut self.cancelled,
            Error::TimedOut => &mut self.timed_out,
            _ => &mut self.other,
        } += 1;
    }
}

/// An endpoint's statistics. The [`Usage`]s are of its whole domain, whose pools it shares.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Packets given to the device.
    pub packets_sent: u64,
    /// Packets taken from the device.
    pub packets_received: u64,
    /// Payload bytes sent, or written to peers by the device or a mapping.
    pub bytes_sent: u64,
    /// Payload bytes received, or read from peers by the device or a mapping.
    pub bytes_received: u64,
    /// Packets that the device sent again after loss.
    pub retransmits: u64,
    /// Packets that met receiver-not-ready.
    pub not_ready: u64,
    /// Malformed, forged, duplicate and stale packets, and datagrams that found no receive.
    pub dropped: u64,
    /// Packets and connections that lacked the job's key.
    pub strangers: u64,
    /// Stalls reported.
    pub stalls: u64,
    /// Receives and messages compared, other than with the oldest.
    pub comparisons: u64,
    /// Failed operations.
    pub errors: ErrorCounts,
    /// Peers being talked to.
    pub peers: Usage,
    /// Sends, writes, reads and atomics.
    pub sends: Usage,
    /// Receives.
    pub receives: Usage,
    /// Completions of multi-receive pieces and of immediates.
    pub pieces: Usage,
    /// Peers' accesses being served.
    pub responses: Usage,
    /// Injects held.
    pub injects: Usage,
    /// Messages held because they are unexpected or out of order.
    pub unexpected_messages: Usage,
    /// The 512-byte chunks that hold their payloads.
    pub unexpected_chunks: Usage,
}

impl Stats {
    #[inline]
    pub(crate) fn count_sent(&mut self, bytes: usize) {
        self.packets_sent += 1;
        self.bytes_sent += bytes as u64;
    }
}
