//! Datagrams that go on with a peer's stream, in order: *sequels*.
//!
//! Those that arrive together, with no news of our own stream, are a *train*, which is read as if it
//! were one datagram. So the engine is asked once where the bytes go, and a packet that spans them
//! need not be joined.

use zerocopy::FromBytes;
use zerocopy::little_endian::U32;

use super::peer::Peer;
use super::sequence::Seq;
use super::wire::{Header, flag, kind};
use crate::features::FAST_PATHS;

impl Peer {
    /// Whether it has every byte that is known to have been sent, and needs no checksums or news.
    #[inline]
    pub(super) fn is_steady(&self) -> bool {
        FAST_PATHS
            && !self.negotiated.checksums
            && !self.probe_timer.probing
            && !self.inbox.has_stored()
            && self.acks.newest.offset == self.inbox.received
    }

    /// Whether a steady peer's datagram with `len` bytes of its stream is next in every way.
    #[inline]
    pub(super) fn is_sequel(&self, header: &Header, len: usize) -> bool {
        header.kind == kind::DATA
            && Seq(header.number.get()) == self.acks.number + 1
            && Seq(header.offset.get()) == self.inbox.received
            && Seq(header.stamp.get()) == self.acks.newest.stamp + len as u32
    }

    /// Whether a header acknowledges no more than the last one did, and has none of these flags.
    #[inline]
    pub(super) fn knows(&self, header: &Header, flags: u8) -> bool {
        header.flags & flags == 0
            && header.echo_number.get() == self.numbers.echoed.0 as u16
            && header.ack.get() == self.outbox.acked.0
            && header.echo.get() == self.sent.echoed.0
    }

    /// Notes that a sequel's `len` bytes go straight to the reader.
    #[inline]
    pub(super) fn pass_sequel(&mut self, len: usize) {
        self.inbox.pass(len as u32);
        self.acks.number += 1;
        self.acks.newest.stamp += len as u32;
        self.acks.newest.offset = self.inbox.received;
    }
}

/// Yields the bytes of the `next` datagrams, for as long as they are sequels.
pub(super) struct Train<'a, I> {
    /// `None` once it has ended.
    peer: Option<&'a mut Peer>,
    next: I,
    pub(super) count: usize,
    /// The time in the last one that asked for an acknowledgement.
    pub(super) asked_at: Option<U32>,
}

impl<'a, I> Train<'a, I> {
    #[inline]
    pub(super) fn new(peer: Option<&'a mut Peer>, next: I) -> Self {
        Self { peer: peer.filter(|peer| peer.is_steady()), next, count: 0, asked_at: None }
    }
}

impl<'b, I: Iterator<Item = &'b [u8]>> Iterator for Train<'_, I> {
    type Item = &'b [u8];

    #[cfg_attr(feature = "fast-paths", inline(always))]
    fn next(&mut self) -> Option<&'b [u8]> {
        let peer = self.peer.take()?;
        let (header, bytes) = Header::ref_from_prefix(self.next.next()?).ok()?;
        if header.connection.get() != peer.negotiated.local_id
            || !peer.is_sequel(header, bytes.len())
            || !peer.knows(header, flag::TIMED | flag::CLOSE)
        {
            return None;
        }
        if header.flags & flag::ASK != 0 {
            self.asked_at = Some(header.time);
        }
        peer.pass_sequel(bytes.len());
        self.count += 1;
        self.peer = Some(peer);
        Some(bytes)
    }
}
