//! Cuts a peer's stream into packets.

use cambric_hal::{PeerSlot, Route, Sink, View};

use super::buffers::Buffers;
use super::wire::Prefix;

/// The most bytes that come before a payload: the prefix, a chunk's offset, and a bulk header.
const LONGEST_FRONT: usize = HEADER_START + Route::MAX_BULK_HEADER;
const HEADER_START: usize = Prefix::LEN + Prefix::OFFSET_LEN;

/// The stream holds something that no correct peer sends.
#[derive(Clone, Copy, Debug)]
pub(super) struct Malformed;

/// Where a peer's packets go.
pub(super) struct Outlet<'a, S> {
    pub(super) slot: PeerSlot,
    pub(super) sink: &'a mut S,
    /// A buffer for each peer, to assemble a packet that spans datagrams.
    pub(super) assembly: &'a mut Buffers<()>,
}

/// The front of the current packet, and what is to come of it if it is a chunk.
#[derive(Clone, Copy)]
pub(super) struct Chunk {
    front: [u8; LONGEST_FRONT],
    front_len: usize,
    /// Where in the payload the next byte belongs.
    pub(super) offset: usize,
    pub(super) left: usize,
}

impl Chunk {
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

impl Default for Chunk {
    fn default() -> Self {
        Self { front: [0; _], front_len: 0, offset: 0, left: 0 }
    }
}

/// How far the current packet has been read.
#[derive(Default)]
pub(super) struct Reader {
    pub(super) chunk: Chunk,
    /// How many bytes of a front or a packet have been read, the prefix included.
    read: usize,
    buffer: Option<u32>,
}

impl Reader {
    /// Takes the next bytes of the stream. After an error it refuses all others.
    #[inline]
    pub(super) fn feed(
        &mut self,
        mut bytes: View<'_>,
        outlet: &mut Outlet<'_, impl Sink>,
    ) -> Result<(), Malformed> {
        while !bytes.is_empty() {
            let mut rest = bytes;
            if self.chunk.left > 0 {
                let (piece, chunk) = (bytes.take(self.chunk.left), &mut self.chunk);
                let mut placed = piece.len();
                outlet.sink.place(outlet.slot, chunk.header(), chunk.offset, placed, |mut room| {
                    placed = room.copy_from(piece);
                    placed
                });
                chunk.pass(placed);
                bytes = bytes.skip(placed);
            } else if self.read == 0
                && let Some(Prefix { len, bulk_header_len: None }) = rest.read().map(Prefix::parse)
                && len <= rest.len().min(outlet.assembly.size())
            {
                // Only peers without credits are told to wait, and none speaks this link.
                let _ = outlet.sink.packet(outlet.slot, rest.take(len));
                bytes = rest.skip(len);
            } else {
                bytes = bytes.skip(self.feed_part(bytes, outlet)?);
            }
        }
        Ok(())
    }

    /// Takes what belongs to one part of a packet, and returns how much that was.
    #[inline(never)]
    fn feed_part(
        &mut self,
        bytes: View<'_>,
        outlet: &mut Outlet<'_, impl Sink>,
    ) -> Result<usize, Malformed> {
        let front = &mut self.chunk.front;
        let prefix =
            |front: &[u8; LONGEST_FRONT]| Prefix::parse(*front.first_chunk().expect("it has room"));
        let taken = match (self.read.checked_sub(Prefix::LEN), prefix(front)) {
            (None, _) => bytes.copy_to(&mut front[self.read..Prefix::LEN]),
            (Some(at), Prefix { len, bulk_header_len: None }) => {
                self.assemble(at, len, bytes, outlet.assembly)?
            }
            (_, Prefix { bulk_header_len: Some(len), .. }) => {
                let room = front.get_mut(self.read..Prefix::LEN + len);
                bytes.copy_to(room.filter(|_| len >= Prefix::OFFSET_LEN).ok_or(Malformed)?)
            }
        };
        self.read += taken;
        match prefix(&self.chunk.front) {
            Prefix { len, bulk_header_len: None } if self.read == Prefix::LEN + len => {
                let packet = self.buffer.map_or(&[][..], |at| &outlet.assembly.bytes(at)[..len]);
                let _ = outlet.sink.packet(outlet.slot, packet.into());
                self.clear(outlet.assembly);
            }
            Prefix { len, bulk_header_len: Some(header_len @ Prefix::OFFSET_LEN..) }
                if self.read == Prefix::LEN + header_len =>
            {
                let [_, _, _, _, a, b, c, d, ..] = self.chunk.front;
                // No payload is as long as 2²⁴ bytes, so that sums of offsets fit.
                (d == 0).then_some(()).ok_or(Malformed)?;
                self.chunk.offset = u32::from_le_bytes([a, b, c, 0]) as usize;
                self.chunk.front_len = core::mem::take(&mut self.read);
                self.chunk.left = len;
            }
            _ => {}
        }
        Ok(taken)
    }

    fn assemble(
        &mut self,
        at: usize,
        len: usize,
        bytes: View<'_>,
        assembly: &mut Buffers<()>,
    ) -> Result<usize, Malformed> {
        self.buffer = self.buffer.or_else(|| assembly.take(()));
        let room = self.buffer.and_then(|buffer| assembly.bytes_mut(buffer).get_mut(at..len));
        Ok(bytes.copy_to(room.ok_or(Malformed)?))
    }

    pub(super) fn clear(&mut self, assembly: &mut Buffers<()>) {
        self.read = 0;
        if let Some(buffer) = self.buffer.take() {
            assembly.release(buffer);
        }
    }
}
