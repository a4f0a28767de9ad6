//! Shortcuts for datagrams that only go on with a bulk payload, in order.
//!
//! Short ones come as a *train*, for which the engine is asked once where the bytes go. A long
//! one is read from the device straight to that place.

use cambric_hal::{Path, PeerSlot, Sink, View, ViewMut};
use zerocopy::FromBytes;

use super::connections::Connections;
use super::handshake::slot_of;
use super::peer::Peer;
use super::reader::Body;
use super::receive::Consumer;
use super::sequence::Seq;
use super::wire::{HEADER_LEN, Header, kind};

/// How far ahead of a train's copying its target is fetched.
const AHEAD: usize = 4096;

/// A datagram is too short for the processor to see that a long range is being written.
#[inline]
#[allow(unsafe_code)]
fn prefetch(_lines: View<'_>) {
    #[cfg(all(target_arch = "x86_64", target_feature = "sse"))]
    for eight_lines in 0.._lines.len().div_ceil(512) {
        use core::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        for at in (0..512).step_by(64) {
            let line = _lines.start().as_ptr().wrapping_add(512 * eight_lines + at);
            // SAFETY: a prefetch reads nothing.
            unsafe { _mm_prefetch::<_MM_HINT_T0>(line.cast()) };
        }
    }
}

impl Peer {
    /// Whether a datagram is of this connection, and next in every way.
    #[inline]
    fn expects(&self, header: &Header) -> bool {
        self.negotiated.local_id == header.connection.get()
            && Seq(header.number.get()) == self.acks.number + 1
            && self.inbox.is_next(Seq(header.offset.get()))
    }

    /// The chunk that the next bytes go on with, if they need not be checked or stored first.
    fn open_chunk(&self) -> Option<Body> {
        let is_direct = self.is_open() && !self.negotiated.checksums && !self.inbox.has_stored();
        self.reader.chunk().filter(|_| is_direct).copied()
    }

    /// Takes a datagram that has the next bytes of the chunk and no news, and returns the bytes.
    #[inline]
    fn take_sequel<'a>(&mut self, datagram: &'a [u8]) -> Option<&'a [u8]> {
        let (header, bytes) = Header::ref_from_prefix(datagram).ok()?;
        let [number, stamp, offset] =
            [header.number, header.stamp, header.offset].map(|it| Seq(it.get()));
        let is_sequel = header.is_plain()
            && self.expects(header)
            && !self.is_news(header)
            && (1..=self.reader.body.left).contains(&bytes.len());
        is_sequel.then(|| {
            self.acks.advance(number, stamp, offset, bytes.len() as u32);
            self.note_size(datagram.len());
            self.pass(bytes.len());
            bytes
        })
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
        let (mut count, mut bytes, mut goes_on) = (0, &[][..], true);
        while goes_on && chunk.left > 0 {
            let mut placed = 0;
            sink.place(PeerSlot(slot), chunk.header(), chunk.offset, chunk.left, |mut room| {
                let len = room.len();
                while !room.is_empty() {
                    if bytes.is_empty() {
                        let Some(sequel) = next.next().and_then(|it| peer.take_sequel(it)) else {
                            goes_on = false;
                            break;
                        };
                        bytes = sequel;
                        count += 1;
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
        if peer.acks.has_new_gap {
            self.note_gap(slot);
        }
        count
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
            .filter(|peer| header.kind == kind::DATA && peer.expects(header))?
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
