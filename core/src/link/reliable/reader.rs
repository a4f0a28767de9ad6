//! Cuts a peer's stream into packets.

use cambric_hal::{PeerSlot, Route, Sink, View};

use super::buffers::Buffers;
use super::wire::Prefix;

/// What follows the prefix of a chunk: its offset in the payload, and the bulk header.
type ChunkHeader = [u8; Prefix::OFFSET_LEN + Route::MAX_BULK_HEADER];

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

/// What is to come of a chunk, short of its last byte.
pub(super) struct Passage {
    header: ChunkHeader,
    header_len: usize,
    pub(super) offset: usize,
    pub(super) left: usize,
}

impl Passage {
    pub(super) fn header(&self) -> &[u8] {
        &self.header[Prefix::OFFSET_LEN..self.header_len]
    }
}

/// How far the current packet has been read.
pub(super) struct Reader {
    prefix: [u8; Prefix::LEN],
    bulk_header: ChunkHeader,
    /// How many of its bytes have been read, the prefix included.
    read: usize,
    buffer: Option<u32>,
}

impl Default for Reader {
    fn default() -> Self {
        Self { prefix: [0; _], bulk_header: [0; _], read: 0, buffer: None }
    }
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
            if self.read == 0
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
        let prefix = Prefix::parse(self.prefix);
        let taken = match (self.read.checked_sub(Prefix::LEN), prefix.bulk_header_len) {
            (None, _) => bytes.copy_to(&mut self.prefix[self.read..]),
            (Some(at), None) => self.assemble(at, prefix.len, bytes, outlet.assembly)?,
            (Some(at), Some(header_len)) => {
                let header = self.bulk_header.get_mut(..header_len).ok_or(Malformed)?;
                match at.checked_sub(header_len) {
                    None => bytes.copy_to(&mut header[at..]),
                    Some(at) => place(header, at, bytes.take(prefix.len - at), outlet)?,
                }
            }
        };
        self.read += taken;
        let Prefix { len, bulk_header_len } = Prefix::parse(self.prefix);
        if self.read == Prefix::LEN + bulk_header_len.unwrap_or(0) + len {
            if bulk_header_len.is_none() {
                let packet = self.buffer.map_or(&[][..], |at| &outlet.assembly.bytes(at)[..len]);
                let _ = outlet.sink.packet(outlet.slot, packet.into());
            }
            self.clear(outlet.assembly);
        }
        Ok(taken)
    }

    /// The chunk that is being read, if one is.
    pub(super) fn passage(&self) -> Option<Passage> {
        let Prefix { len, bulk_header_len } = Prefix::parse(self.prefix);
        let header_len = bulk_header_len?;
        let (start, _) = split_offset(self.bulk_header.get(..header_len)?)?;
        let at = self.read.checked_sub(Prefix::LEN + header_len)?;
        let left = len.checked_sub(at + 1)?;
        Some(Passage { header: self.bulk_header, header_len, offset: start + at, left })
    }

    /// Moves past bytes of the [`passage`](Self::passage) that the caller has placed.
    pub(super) fn pass(&mut self, len: usize) {
        self.read += len;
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

/// No payload is as long as 2²⁴ bytes, so that sums of offsets fit.
fn split_offset(chunk_header: &[u8]) -> Option<(usize, &[u8])> {
    let (offset, header) = chunk_header.split_first_chunk()?;
    let offset = u32::from_le_bytes(*offset);
    (offset < 1 << 24).then_some((offset as usize, header))
}

#[inline]
fn place(
    chunk_header: &[u8],
    at: usize,
    bytes: View<'_>,
    outlet: &mut Outlet<'_, impl Sink>,
) -> Result<usize, Malformed> {
    let (start, header) = split_offset(chunk_header).ok_or(Malformed)?;
    let mut placed = bytes.len();
    outlet.sink.place(outlet.slot, header, start + at, bytes.len(), |mut room| {
        placed = room.copy_from(bytes);
        placed
    });
    Ok(placed)
}
