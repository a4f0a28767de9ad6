//! Cuts a peer's stream into packets.

use core::iter;

use cambric_hal::{PeerSlot, Route, Sink, View, ViewMut};
use heapless::Vec;

use super::buffers::Buffers;
use super::wire::Prefix;
use crate::features::FAST_PATHS;

/// The most bytes that come before a payload: the prefix, a chunk's offset, and a bulk header.
const LONGEST_FRONT: usize = HEADER_START + Route::MAX_BULK_HEADER;
const HEADER_START: usize = Prefix::LEN + Prefix::OFFSET_LEN;
/// The most datagrams whose parts of a packet are handed over together.
const MAX_PARTS: usize = if FAST_PATHS { 10 } else { 1 };
/// How far ahead of a train's copying its target is fetched. A datagram is too short for the
/// processor to see that a long range is being written.
const AHEAD: usize = 4096;
const STRIDE: usize = 512;

/// Why a stream cannot be read on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Broken {
    /// It holds something that no correct peer sends.
    Malformed,
    NoMemory,
}

/// Where a peer's packets go.
pub(super) struct Outlet<'a, S> {
    pub(super) slot: PeerSlot,
    pub(super) sink: &'a mut S,
    /// A buffer for each peer, to assemble a packet that spans datagrams.
    pub(super) assembly: &'a mut Buffers<()>,
}

impl<S: Sink> Outlet<'_, S> {
    /// The packet that `bytes` start with, if it is whole, and what follows it.
    #[inline]
    fn split(bytes: &[u8], limit: usize) -> Option<(&[u8], &[u8])> {
        let (&prefix, rest) = bytes.split_first_chunk()?;
        rest.split_at_checked(Prefix::packet_len(prefix, limit)?)
    }

    /// Hands over the packet that `bytes` start with, if it is whole, and returns the rest.
    #[inline]
    pub(super) fn whole_packet<'a>(&mut self, bytes: &'a [u8]) -> &'a [u8] {
        Self::split(bytes, self.assembly.size()).map_or(bytes, |(packet, rest)| {
            // Only peers without credits are told to wait, and none speaks this link.
            let _ = self.sink.packet(self.slot, packet.into());
            rest
        })
    }

    /// As [`whole_packet`](Self::whole_packet), for as many as there are.
    #[inline(never)]
    fn whole_packets<'a>(&mut self, mut bytes: &'a [u8]) -> &'a [u8] {
        let limit = self.assembly.size();
        let packets = iter::from_fn(|| {
            let packet;
            (packet, bytes) = Self::split(bytes, limit)?;
            Some(packet.into())
        });
        let _ = self.sink.packets(self.slot, packets);
        bytes
    }

    #[inline]
    fn has_whole_packet(&self, bytes: &[u8]) -> bool {
        Self::split(bytes, self.assembly.size()).is_some()
    }
}

/// How far the current packet has been read.
#[derive(Clone, Copy)]
pub(super) struct Reader {
    front: [u8; LONGEST_FRONT],
    /// How many bytes have come of a front that is not yet whole.
    read: usize,
    /// How long the front is, which shows whether the body is a chunk.
    front_len: usize,
    /// Where in the packet, or in a chunk's payload, the body's next byte belongs.
    offset: usize,
    left: usize,
    /// Where a packet's body is being joined.
    buffer: Option<u32>,
}

impl Default for Reader {
    fn default() -> Self {
        Self { front: [0; _], read: 0, front_len: 0, offset: 0, left: 0, buffer: None }
    }
}

impl Reader {
    #[inline]
    pub(super) fn is_between_packets(&self) -> bool {
        self.left | self.read == 0
    }

    /// How many of the next bytes belong to a chunk.
    #[inline]
    pub(super) fn chunk_left(&self) -> usize {
        if self.front_len > Prefix::LEN { self.left } else { 0 }
    }

    /// Takes the next bytes of the stream, and `more` of them while a body is unfinished. After an
    /// error it takes no others.
    #[inline]
    pub(super) fn feed<'a>(
        &mut self,
        mut bytes: &'a [u8],
        more: &mut impl Iterator<Item = &'a [u8]>,
        outlet: &mut Outlet<'_, impl Sink>,
    ) -> Result<(), Broken> {
        while !bytes.is_empty() {
            bytes = match self.chunk_left() {
                1.. => self.feed_chunk(bytes, more, outlet),
                0 if self.left > 0 => self.feed_packet(bytes, more, outlet)?,
                0 if FAST_PATHS && self.read == 0 && outlet.has_whole_packet(bytes) => {
                    outlet.whole_packets(bytes)
                }
                0 => &bytes[self.feed_front(bytes, outlet)?..],
            };
        }
        Ok(())
    }

    /// Has `fill` write the next bytes of a chunk where they belong.
    #[inline]
    pub(super) fn place(
        &mut self,
        slot: PeerSlot,
        sink: &mut impl Sink,
        fill: impl FnOnce(ViewMut<'_>) -> usize,
    ) {
        let (header, mut placed) = (&self.front[HEADER_START..self.front_len], 0);
        sink.place(slot, header, self.offset, self.left, |room| {
            placed = fill(room);
            placed
        });
        self.offset += placed;
        self.left -= placed;
    }

    #[inline]
    fn feed_chunk<'a>(
        &mut self,
        mut bytes: &'a [u8],
        more: &mut impl Iterator<Item = &'a [u8]>,
        outlet: &mut Outlet<'_, impl Sink>,
    ) -> &'a [u8] {
        self.place(outlet.slot, outlet.sink, |mut room| {
            let (len, mut piece) = (room.len(), bytes);
            loop {
                let copied = room.copy_from(piece.into());
                room = room.skip(copied);
                let Some(next) = (FAST_PATHS && !room.is_empty()).then(|| more.next()).flatten()
                else {
                    bytes = &piece[copied..];
                    return len - room.len();
                };
                piece = next;
                // A fixed length needs no loop over its lines.
                let mut ahead = room.as_view().skip(AHEAD).take(piece.len() + STRIDE - 1);
                while ahead.len() >= STRIDE {
                    ahead.take(STRIDE).prefetch();
                    ahead = ahead.skip(STRIDE);
                }
            }
        });
        bytes
    }

    /// Takes the body of a packet, which is joined only if it must be.
    #[inline]
    fn feed_packet<'a>(
        &mut self,
        mut bytes: &'a [u8],
        more: &mut impl Iterator<Item = &'a [u8]>,
        Outlet { slot, sink, assembly }: &mut Outlet<'_, impl Sink>,
    ) -> Result<&'a [u8], Broken> {
        let mut parts = Vec::<View<'_>, MAX_PARTS>::new();
        loop {
            let part;
            (part, bytes) = bytes.split_at(bytes.len().min(self.left));
            let _ = parts.push(part.into());
            self.left -= part.len();
            match (FAST_PATHS && self.left > 0 && !parts.is_full()).then(|| more.next()).flatten() {
                Some(next) => bytes = next,
                None => break,
            }
        }
        let is_taken = match self.buffer {
            _ if !FAST_PATHS || self.left > 0 => false,
            None => sink.packet_in_parts(*slot, &parts),
            Some(buffer) => {
                let joined = View::from(&assembly.bytes(buffer)[..self.offset]);
                let all: Vec<_, { MAX_PARTS + 1 }> =
                    iter::once(joined).chain(parts.clone()).collect();
                sink.packet_in_parts(*slot, &all)
            }
        };
        if is_taken {
            self.clear(assembly);
            return Ok(bytes);
        }
        self.buffer = self.buffer.or_else(|| assembly.take());
        let packet = assembly.bytes_mut(self.buffer.ok_or(Broken::NoMemory)?);
        for part in &parts {
            self.offset += part.copy_to(&mut packet[self.offset..]);
        }
        if self.left == 0 {
            let _ = sink.packet(*slot, packet[..self.offset].into());
            self.clear(assembly);
        }
        Ok(bytes)
    }

    /// Takes what belongs to the front of a packet, and returns how much that was.
    #[inline]
    fn feed_front(
        &mut self,
        bytes: &[u8],
        outlet: &mut Outlet<'_, impl Sink>,
    ) -> Result<usize, Broken> {
        let (front, before) = (&mut self.front, self.read);
        // What is copied beyond the front does no harm.
        let had = before + View::from(bytes).copy_to(&mut front[before..]);
        let [a, b, c, d, e, f, g, h, ..] = *front;
        let Prefix { len, bulk_header_len } = Prefix::parse([a, b, c, d]);
        let front_len = Prefix::LEN + bulk_header_len.unwrap_or(0);
        let is_sound = match bulk_header_len {
            _ if had < Prefix::LEN => true,
            None => len <= outlet.assembly.size(),
            // No payload is as long as 2²⁴ bytes, so that sums of offsets fit.
            Some(_) => {
                matches!(front_len, HEADER_START..=LONGEST_FRONT) && (had < front_len || h == 0)
            }
        };
        if !is_sound {
            return Err(Broken::Malformed);
        } else if had < front_len {
            self.read = had;
            return Ok(had - before);
        }
        self.offset = 0;
        match bulk_header_len {
            Some(_) => self.offset = u32::from_le_bytes([e, f, g, 0]) as usize,
            None if len == 0 => _ = outlet.sink.packet(outlet.slot, View::EMPTY),
            None => {}
        }
        self.front_len = front_len;
        self.left = len;
        self.read = 0;
        Ok(front_len - before)
    }

    pub(super) fn clear(&mut self, assembly: &mut Buffers<()>) {
        if let Some(buffer) = self.buffer.take() {
            assembly.release(buffer);
        }
    }
}
