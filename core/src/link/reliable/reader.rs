//! Cuts a peer's stream into packets.

use cambric_hal::{PeerSlot, Route, Sink, View};

use super::buffers::Buffers;
use super::wire::Prefix;
use crate::features::FAST_PATHS;
use crate::hint::likely;

/// The most bytes that come before a payload: the prefix, a chunk's offset, and a bulk header.
const LONGEST_FRONT: usize = HEADER_START + Route::MAX_BULK_HEADER;
const HEADER_START: usize = Prefix::LEN + Prefix::OFFSET_LEN;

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

/// The front of the current packet, and what is to come of its body.
#[derive(Clone, Copy)]
pub(super) struct Body {
    front: [u8; LONGEST_FRONT],
    front_len: usize,
    /// Where in the packet, or in a chunk's payload, the next byte belongs.
    pub(super) offset: usize,
    pub(super) left: usize,
}

impl Body {
    /// The bulk header of a chunk.
    #[inline]
    pub(super) fn header(&self) -> &[u8] {
        &self.front[HEADER_START..self.front_len]
    }

    /// Moves past bytes that have been placed.
    #[inline]
    pub(super) fn pass(&mut self, len: usize) {
        self.offset += len;
        self.left -= len;
    }
}

impl Default for Body {
    fn default() -> Self {
        Self { front: [0; _], front_len: 0, offset: 0, left: 0 }
    }
}

/// How far the current packet has been read.
#[derive(Default)]
pub(super) struct Reader {
    pub(super) body: Body,
    /// How many bytes have come of a front that is not yet whole.
    read: usize,
    /// Where the body is being assembled, unless it is a chunk.
    buffer: Option<u32>,
}

impl Reader {
    /// The chunk that the next byte belongs to.
    #[inline]
    pub(super) fn chunk(&self) -> Option<&Body> {
        (self.body.left > 0 && self.buffer.is_none()).then_some(&self.body)
    }

    /// Takes the next bytes of the stream. After an error it takes no others.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub(super) fn feed(
        &mut self,
        mut bytes: &[u8],
        outlet: &mut Outlet<'_, impl Sink>,
    ) -> Result<(), Broken> {
        loop {
            if self.body.left > 0 {
                let piece = &bytes[..bytes.len().min(self.body.left)];
                bytes = &bytes[self.feed_body(piece, outlet)..];
            } else {
                while FAST_PATHS
                    && likely(self.read == 0)
                    && let Some((&prefix, rest)) = bytes.split_first_chunk()
                    && let Some(len) = Prefix::packet_len(prefix, outlet.assembly.size())
                    && let Some((packet, rest)) = rest.split_at_checked(len)
                {
                    // Only peers without credits are told to wait, and none speaks this link.
                    let _ = outlet.sink.packet(outlet.slot, packet.into());
                    bytes = rest;
                    if bytes.is_empty() {
                        return Ok(());
                    }
                }
                let outlet = Outlet {
                    slot: outlet.slot,
                    sink: &mut *outlet.sink,
                    assembly: outlet.assembly,
                };
                bytes = &bytes[self.feed_front(bytes, outlet)?..];
            }
            if bytes.is_empty() {
                return Ok(());
            }
        }
    }

    /// Takes some of `piece`, which is all of the current body, and returns how much that was.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    fn feed_body(&mut self, piece: &[u8], outlet: &mut Outlet<'_, impl Sink>) -> usize {
        let (body, mut taken) = (&mut self.body, piece.len());
        let Some(buffer) = self.buffer else {
            outlet.sink.place(outlet.slot, body.header(), body.offset, taken, |mut room| {
                taken = room.copy_from(piece.into());
                taken
            });
            body.pass(taken);
            return taken;
        };
        let packet = outlet.assembly.bytes_mut(buffer);
        packet[body.offset..][..taken].copy_from_slice(piece);
        body.pass(taken);
        if body.left == 0 {
            let _ = outlet.sink.packet(outlet.slot, packet[..body.offset].into());
            self.clear(outlet.assembly);
        }
        taken
    }

    /// Takes what belongs to the front of a packet, and returns how much that was.
    #[cfg_attr(feature = "fast-paths", inline(never))]
    fn feed_front(&mut self, bytes: &[u8], outlet: Outlet<'_, impl Sink>) -> Result<usize, Broken> {
        let (front, before) = (&mut self.body.front, self.read);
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
        self.body.offset = 0;
        match bulk_header_len {
            Some(_) => self.body.offset = u32::from_le_bytes([e, f, g, 0]) as usize,
            None if len == 0 => _ = outlet.sink.packet(outlet.slot, View::EMPTY),
            None => self.buffer = Some(outlet.assembly.take().ok_or(Broken::NoMemory)?),
        }
        self.body.front_len = front_len;
        self.body.left = len;
        self.read = 0;
        Ok(front_len - before)
    }

    pub(super) fn clear(&mut self, assembly: &mut Buffers<()>) {
        if let Some(buffer) = self.buffer.take() {
            assembly.release(buffer);
        }
    }
}
