//! Shortcuts for datagrams that only go on with a bulk payload, in order.
//!
//! Short ones come as a *train*, for which the engine is asked once where the bytes go. A long
//! one is read from the device straight to that place.

use cambric_hal::{Path, PeerSlot, Sink, View, ViewMut};
use zerocopy::{FromBytes, IntoBytes};

use super::connections::Connections;
use super::handshake::slot_of;
use super::peer::Peer;
use super::reader::Chunk;
use super::receive::Consumer;
use super::sequence::Seq;
use super::wire::{HEADER_LEN, Header, flag, kind};

/// How far ahead of a train's copying its target is fetched.
const AHEAD: usize = 4096;

/// A datagram is too short for the processor to see that a long range is being written.
#[inline]
#[allow(unsafe_code)]
fn prefetch(_lines: View<'_>) {
    #[cfg(all(target_arch = "x86_64", target_feature = "sse"))]
    for at in (0.._lines.len()).step_by(64) {
        use core::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: a prefetch reads nothing.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(_lines.skip(at).start().as_ptr().cast()) };
    }
}

impl Header {
    /// The header of the next datagram, if both carry `len` bytes and nothing else has happened.
    #[inline]
    fn successor(self, len: usize) -> Self {
        let [number, offset, stamp] = [(self.number, 1), (self.offset, len), (self.stamp, len)]
            .map(|(field, step)| field.get().wrapping_add(step as u32).into());
        Self { number, offset, stamp, ..self }
    }
}

impl Peer {
    /// The chunk that a datagram goes on with, if it is of this connection and next in every way.
    fn chunk_for(&self, header: &Header) -> Option<Chunk> {
        let is_next = header.kind == kind::DATA
            && self.is_open()
            && self.negotiated.local_id == header.connection.get()
            && !self.negotiated.checksums
            && Seq(header.number.get()) == self.acks.number + 1
            && self.inbox.is_next(Seq(header.offset.get()))
            && !self.inbox.has_stored();
        (is_next && self.reader.chunk.left > 0).then_some(self.reader.chunk)
    }

    fn pass(&mut self, len: usize) {
        self.reader.chunk.pass(len);
        self.inbox.pass(len as u32);
    }
}

/// Takes bytes that are in their place already.
struct Placed;

impl Consumer for Placed {
    const IS_PROMPT: bool = true;

    fn consume(&mut self, connections: &mut Connections, slot: u32, bytes: View<'_>) -> bool {
        connections.peers[slot as usize].pass(bytes.len());
        true
    }
}

impl Connections {
    /// Takes those datagrams at the front of `rest` that say nothing which `leader`, the one just
    /// taken, did not. Returns how many they were.
    pub(super) fn take_train(
        &mut self,
        leader: &[u8],
        rest: &[u8],
        sink: &mut impl Sink,
    ) -> Option<usize> {
        let (mut last, body) = Header::read_from_prefix(leader).ok()?;
        let (slot, len) = (slot_of(last.connection.get()), body.len());
        let peer = self.live(slot).filter(|_| last.flags & (flag::ASK | flag::CLOSE) == 0)?;
        let chunk = peer.chunk_for(&last.successor(len))?;
        let followers = rest.chunks_exact(leader.len()).take(chunk.left.checked_div(len)?);
        let follows = |datagram: &&[u8]| {
            let next = last.successor(len);
            datagram.starts_with(next.as_bytes()).then(|| last = next).is_some()
        };
        let count = followers.take_while(follows).count();
        let (mut done, total) = (0, count * len);
        while done < total {
            let at = chunk.offset + done;
            sink.place(PeerSlot(slot), chunk.header(), at, total - done, |mut room| {
                let before = done;
                while !room.is_empty() && done < total {
                    let body = &rest[done / len * leader.len() + HEADER_LEN..][..len];
                    prefetch(room.as_view().skip(AHEAD).take(len));
                    let copied = room.copy_from(body[done % len..].into());
                    (room, done) = (room.skip(copied), done + copied);
                }
                done - before
            });
        }
        peer.pass(total);
        let (number, stamp) = (Seq(last.number.get()), Seq(last.stamp.get()));
        peer.acks.advance(
            number,
            stamp,
            peer.inbox.received + total.wrapping_neg() as u32,
            total as u32,
        );
        Some(count)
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
        let chunk = self.live(slot)?.chunk_for(header)?;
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
