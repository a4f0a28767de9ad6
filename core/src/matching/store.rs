//! Keeps payloads that have nowhere to go yet: small ones in place, others in chains of chunks.

use core::iter;

use cambric_hal::{View, ViewMut};

use crate::limits::CHUNK;
use crate::stats::Usage;
use crate::storage::{Queue, QueueLink, Queued, Slab, Supply};

/// The bytes of a payload that take no credit. If there are no more, they are kept in place.
pub(crate) const FREE_BYTES: usize = 32;
/// What a chunk holds: any of them may be a payload's only one.
const ROOM: usize = CHUNK + FREE_BYTES;

/// How many chunks a payload takes. Credit is counted in these, so it is part of the protocol.
#[inline]
pub(crate) fn chunks_for(len: u64) -> u32 {
    ((len.min(1 << 39) + (CHUNK - FREE_BYTES - 1) as u64) / CHUNK as u64) as u32
}

struct Chunk {
    link: QueueLink,
    bytes: [u8; ROOM],
}

impl Default for Chunk {
    fn default() -> Self {
        Self { link: QueueLink::default(), bytes: [0; ROOM] }
    }
}

impl Queued for Chunk {
    fn queue_link(&mut self) -> &mut QueueLink {
        &mut self.link
    }
}

/// Room for one payload. It must go back to its [`Store`].
#[derive(Debug, Default)]
pub(crate) struct Stored {
    inline: [u8; FREE_BYTES],
    chain: Queue,
}

impl From<[u8; FREE_BYTES]> for Stored {
    fn from(inline: [u8; FREE_BYTES]) -> Self {
        Self { inline, chain: Queue::new() }
    }
}

pub(crate) struct Store {
    chunks: Slab<Chunk>,
    in_use: u32,
}

impl Store {
    pub(crate) const fn footprint(chunks: u32) -> usize {
        Slab::<Chunk>::footprint(chunks)
    }

    pub(crate) fn reserve(supply: &mut Supply, chunks: u32) -> Self {
        Self { chunks: Slab::reserve(supply, chunks), in_use: 0 }
    }

    /// Gives `stored`, which has no chunks, room for `len` bytes.
    #[inline]
    pub(crate) fn take(&mut self, stored: &mut Stored, len: u64) -> Option<()> {
        match chunks_for(len) {
            0 => Some(()),
            count => self.take_chunks(stored, count),
        }
    }

    fn take_chunks(&mut self, stored: &mut Stored, count: u32) -> Option<()> {
        if count > self.chunks.capacity() - self.in_use {
            return None;
        }
        for _ in 0..count {
            let Some((chunk, _)) = self.chunks.acquire() else {
                self.release(stored);
                return None;
            };
            stored.chain.push_back(&mut self.chunks, chunk.index());
            self.in_use += 1;
        }
        Some(())
    }

    /// Frees the chunks, and returns how many there were.
    #[inline]
    pub(crate) fn release(&mut self, stored: &mut Stored) -> u32 {
        if stored.chain.is_empty() { 0 } else { self.release_chunks(stored) }
    }

    fn release_chunks(&mut self, stored: &mut Stored) -> u32 {
        let mut count = 0;
        while let Some(chunk) = stored.chain.pop_front(&mut self.chunks) {
            self.chunks.release(chunk);
            count += 1;
        }
        self.in_use -= count;
        count
    }

    /// The first `len` bytes, if they are in one piece.
    #[inline]
    pub(crate) fn contiguous<'a>(&'a self, stored: &'a Stored, len: usize) -> Option<&'a [u8]> {
        match stored.chain.front() {
            None => stored.inline.get(..len),
            Some(chunk) => self.chunks[chunk].bytes.get(..len),
        }
    }

    /// Copies in as much of `bytes` as fits from `offset` on.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub(crate) fn write(&mut self, stored: &mut Stored, offset: usize, bytes: View<'_>) {
        if stored.chain.is_empty() {
            ViewMut::from(&mut stored.inline[..]).skip(offset).copy_from(bytes);
        } else {
            self.write_chunks(stored, offset, bytes);
        }
    }

    fn write_chunks(&mut self, stored: &Stored, offset: usize, mut bytes: View<'_>) {
        let (mut next, mut within) = (self.chain(stored).nth(offset / ROOM), offset % ROOM);
        while let Some(index) = next.filter(|_| !bytes.is_empty()) {
            let chunk = &mut self.chunks[index];
            bytes = bytes.skip(bytes.copy_to(&mut chunk.bytes[within..]));
            (next, within) = (chunk.link.next(), 0);
        }
    }

    fn chain(&self, stored: &Stored) -> impl Iterator<Item = u32> + use<'_> {
        iter::successors(stored.chain.front(), |&index| self.chunks[index].link.next())
    }

    /// The room from `offset` on, piece by piece. It may run past the payload's end.
    pub(crate) fn views<'a>(
        &'a self,
        stored: &'a Stored,
        offset: usize,
    ) -> impl Iterator<Item = View<'a>> {
        let inline = stored.chain.is_empty().then(|| View::from(&stored.inline[..]).skip(offset));
        let mut within = offset % ROOM;
        let chunks = self.chain(stored).skip(offset / ROOM).map(move |index| {
            View::from(&self.chunks[index].bytes[core::mem::take(&mut within)..])
        });
        inline.into_iter().chain(chunks)
    }

    /// Fills `target` from `offset` on.
    pub(crate) fn read(&self, stored: &Stored, offset: usize, target: &mut [u8]) {
        let (mut views, mut filled) = (self.views(stored, offset), 0);
        while let Some(view) = views.next().filter(|_| filled < target.len()) {
            filled += view.copy_to(&mut target[filled..]);
        }
    }

    pub(crate) fn usage(&self) -> Usage {
        Usage::new(self.in_use, self.chunks.high_water(), self.chunks.capacity())
    }
}

#[cfg(test)]
mod tests {
    use std::vec;
    use std::vec::Vec;

    use cambric_hal_sim::Heap;

    use super::*;

    #[test]
    fn pieces_written_in_any_order_read_back_whole() {
        let mut store = Supply::build(Heap::leak(), |it| Store::reserve(it, 4)).unwrap();
        for len in [0, 1, FREE_BYTES, FREE_BYTES + 1, CHUNK, 3 * CHUNK + 7] {
            let bytes: Vec<u8> = (0..len).map(|i| (i % 251) as u8).collect();
            let mut stored = Stored::default();
            store.take(&mut stored, len as u64).unwrap();
            store.write(&mut stored, len / 2, bytes[len / 2..].into());
            store.write(&mut stored, 0, bytes[..len / 2].into());
            let mut back = vec![0; len - len / 3];
            store.read(&stored, len / 3, &mut back);
            assert_eq!(back, bytes[len / 3..]);
            assert_eq!(store.release(&mut stored), chunks_for(len as u64));
        }
        assert!(store.take(&mut Stored::default(), (4 * CHUNK + FREE_BYTES + 1) as u64).is_none());
        assert_eq!(store.usage().in_use, 0);
    }
}
