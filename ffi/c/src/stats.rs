//! What a domain has done, and how full it is.

use cambric_core::{Stats, Usage};

use crate::pointers::{Growable, Out};
use crate::registry::{cambric_domain, with};
use crate::status::cambric_status;

/// How much of a limit is used. This structure never grows.
#[derive(Debug)]
#[repr(C)]
pub struct cambric_usage {
    /// Now.
    pub in_use: u32,
    /// At the most, so far.
    pub high_water: u32,
    /// The limit.
    pub limit: u32,
}

impl From<Usage> for cambric_usage {
    fn from(Usage { in_use, high_water, limit, .. }: Usage) -> Self {
        Self { in_use, high_water, limit }
    }
}

/// A domain's statistics. Each usage is that of the limit with its name.
#[derive(Debug)]
#[repr(C)]
#[allow(missing_docs, reason = "`cambric_limits` describes the usages")]
pub struct cambric_stats {
    /// The size of this structure.
    pub size: u32,
    pub peers: cambric_usage,
    pub sends: cambric_usage,
    pub receives: cambric_usage,
    pub pieces: cambric_usage,
    pub responses: cambric_usage,
    pub injects: cambric_usage,
    pub unexpected_messages: cambric_usage,
    /// Packets given to the device.
    pub packets_sent: u64,
    /// Packets taken from the device.
    pub packets_received: u64,
    /// Payload bytes sent, or written to peers by the device.
    pub bytes_sent: u64,
    /// Payload bytes received, or read from peers by the device.
    pub bytes_received: u64,
    /// Packets sent again after loss.
    pub retransmits: u64,
    /// Packets that met receiver-not-ready.
    pub not_ready: u64,
    /// Malformed, forged, duplicate and stale packets.
    pub dropped: u64,
    /// Packets and connections from those who are not admitted.
    pub strangers: u64,
    /// Stalls reported.
    pub stalls: u64,
    /// Operations that failed because their peer was gone, or gave up its half.
    pub peer_errors: u64,
    /// Remote accesses that were refused, by a peer or here.
    pub access_errors: u64,
    /// Messages that did not fit.
    pub truncated: u64,
    /// Operations that were cancelled.
    pub cancelled: u64,
    /// Operations that timed out.
    pub timed_out: u64,
    /// Operations that failed in any other way.
    pub other_errors: u64,
}

// SAFETY: it is `repr(C)`, starts with its size, and is never read.
unsafe impl Growable for cambric_stats {}

impl From<Stats> for cambric_stats {
    fn from(stats: Stats) -> Self {
        Self {
            size: 0,
            peers: stats.peers.into(),
            sends: stats.sends.into(),
            receives: stats.receives.into(),
            pieces: stats.pieces.into(),
            responses: stats.responses.into(),
            injects: stats.injects.into(),
            unexpected_messages: stats.unexpected_messages.into(),
            packets_sent: stats.packets_sent,
            packets_received: stats.packets_received,
            bytes_sent: stats.bytes_sent,
            bytes_received: stats.bytes_received,
            retransmits: stats.retransmits,
            not_ready: stats.not_ready,
            dropped: stats.dropped,
            strangers: stats.strangers,
            stalls: stats.stalls,
            peer_errors: stats.errors.peer,
            access_errors: stats.errors.access,
            truncated: stats.errors.truncated,
            cancelled: stats.errors.cancelled,
            timed_out: stats.errors.timed_out,
            other_errors: stats.errors.other,
        }
    }
}

/// Gives a domain's statistics.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_get_stats(
    domain: cambric_domain,
    stats: *mut cambric_stats,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        with(domain, |state| {
            Out::growable(stats)?.fill(state.backend.stats(state.own.endpoint)?.into());
            Ok(())
        })
    }
}
