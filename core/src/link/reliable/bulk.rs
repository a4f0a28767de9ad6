//! Shortcuts for datagrams that only go on with a bulk payload, in order.
//!
//! Short ones come as a *train*, for which the engine is asked once where the bytes go. A long
//! one is read from the device straight to that place.

use cambric_hal::{Path, PeerSlot, Sink, ViewMut};
use zerocopy::FromBytes;

use super::connections::Connections;
use super::handshake::slot_of;
use super::peer::Peer;
use super::reader::Body;
use super::receive::Consumer;
use super::sequence::Seq;
use super::wire::{HEADER_LEN, Header, kind};
use crate::hint::prefetch;

/// How far ahead of a train's copying its target is fetched. A datagram is too short for the
/// processor to see that a long range is being written.
const AHEAD: usize = 4096;

/// How far a train has come.
#[derive(Clone, Copy, Default)]
struct Train {
    count: u32,
    len: u32,
}

impl Peer {
    /// Whether a datagram is of this connection, and next in every way after `train`.
    #[inline]
    fn expects(&self, header: &Header, train: Train) -> bool {
        self.negotiated.local_id == header.connection.get()
            && Seq(header.number.get()) == self.acks.number + train.count + 1
            && Seq(header.offset.get()) == self.inbox.received + train.len
    }

    /// The chunk that the next bytes go on with, if they need not be checked or stored first.
    fn open_chunk(&self) -> Option<Body> {
        let is_direct = self.is_open() && !self.negotiated.checksums && !self.inbox.has_stored();
        self.reader.chunk().filter(|_| is_direct).copied()
    }

    /// The bytes of a datagram that goes on with `train`, within the chunk, and has no news.
    #[inline]
    fn sequel<'a>(&self, datagram: &'a [u8], train: Train) -> Option<&'a [u8]> {
        let (header, bytes) = Header::ref_from_prefix(datagram).ok()?;
        let len = train.len.wrapping_add(bytes.len() as u32);
        let is_sequel = header.is_plain()
            && self.expects(header, train)
            && Seq(header.stamp.get()) == self.acks.newest.stamp + len
            && !self.is_news(header)
            && bytes.len() <= self.reader.body.left - train.len as usize;
        is_sequel.then_some(bytes)
    }

    #[inline]
    fn pass(&mut self, len: usize) {
        self.reader.body.pass(len);
        self.inbox.pass(len as u32);
    }
}

/// Takes bytes that are in their place already.
struct Placed;

impl Consumer for Placed {
    const IS_PROMPT: bool = true;

    fn consume(&mut self, connections: &mut Connections, slot: u32, bytes: &[u8]) -> bool {
        connections.peers[slot as usize].pass(bytes.len());
        true
    }
}

impl Connections {
    /// Takes those of the `next` datagrams that only go on with the chunk that a peer's last one was
    /// part of. Returns how many they were.
    #[inline(never)]
    pub(super) fn take_train<'a>(
        &mut self,
        slot: u32,
        mut next: impl Iterator<Item = &'a [u8]>,
        sink: &mut impl Sink,
    ) -> usize {
        let peer = &mut self.peers[slot as usize];
        // An acknowledgement that is due already will cover them too.
        let Some(mut chunk) = peer.open_chunk().filter(|_| peer.acks.due.is_some()) else {
            return 0;
        };
        let (mut train, mut bytes, mut goes_on) = (Train::default(), &[][..], true);
        while goes_on && chunk.left > 0 {
            let mut placed = 0;
            sink.place(PeerSlot(slot), chunk.header(), chunk.offset, chunk.left, |mut room| {
                let len = room.len();
                while !room.is_empty() {
                    if bytes.is_empty() {
                        let Some(sequel) = next.next().and_then(|it| peer.sequel(it, train)) else {
                            goes_on = false;
                            break;
                        };
                        bytes = sequel;
                        train =
                            Train { count: train.count + 1, len: train.len + bytes.len() as u32 };
                    }
                    prefetch(room.as_view().skip(AHEAD).take(bytes.len()));
                    let copied = room.copy_from(bytes.into());
                    room = room.skip(copied);
                    bytes = &bytes[copied..];
                }
                placed = len - room.len();
                placed
            });
            chunk.pass(placed);
        }
        let Train { count, len } = train;
        peer.acks.advance(
            peer.acks.number + count,
            peer.acks.newest.stamp + len,
            peer.inbox.received,
            len,
        );
        peer.pass(len as usize);
        count as usize
    }

    /// Has `read` put a datagram's bytes in their place, if that is one range. Only the header of
    /// `datagram` is looked at, and nothing is read for a sender that lacks the connection's id.
    pub(super) fn take_unread(
        &mut self,
        from: &Path,
        datagram: &[u8],
        read: impl FnOnce(usize, ViewMut<'_>) -> bool,
        sink: &mut impl Sink,
    ) -> Option<()> {
        let (header, body) = Header::ref_from_prefix(datagram).ok()?;
        let (slot, len) = (slot_of(header.connection.get()), body.len());
        let chunk = self
            .live(slot)
            .filter(|peer| header.kind == kind::DATA && peer.expects(header, Train::default()))?
            .open_chunk()?;
        (1..=chunk.left).contains(&len).then_some(())?;
        sink.place(PeerSlot(slot), chunk.header(), chunk.offset, len, |room| {
            if room.len() != len || !read(HEADER_LEN, room) {
                return 0;
            }
            let is_taken = self.receive(from, header, datagram, &mut Placed).is_some();
            self.counts.dropped += usize::from(!is_taken);
            if is_taken { len } else { 0 }
        });
        Some(())
    }
}
