//! Keeps payloads that have nowhere to go yet: small ones in place, others in chains of runs
//! of chunks.

use core::{iter, mem};

use cambric_hal::{View, ViewMut};

use crate::handles::ChunkId;
use crate::limits::CHUNK;
use crate::stats::Usage;
use crate::storage::{Pool, PoolConfig, Supply};

/// The bytes of a payload that take no credit. If there are no more, they are kept in place.
pub(crate) const FREE_BYTES: usize = 32;
/// What a chunk holds: any of them may be a payload's only one.
const ROOM: usize = CHUNK + FREE_BYTES;

/// How many chunks a payload takes. Credit is counted in these, so it is part of the protocol.
#[inline]
pub(crate) fn chunks_for(len: u64) -> u32 {
    ((len.min(1 << 39) + (CHUNK - FREE_BYTES - 1) as u64) / CHUNK as u64) as u32
}

/// A run starts with the index of the next.
const LINK: usize = 4;

/// Room for one payload. It must go back to its [`Store`].
#[derive(Debug, Default)]
pub(crate) struct Stored {
    inline: [u8; FREE_BYTES],
    first: ChunkId,
}

impl From<[u8; FREE_BYTES]> for Stored {
    fn from(inline: [u8; FREE_BYTES]) -> Self {
        Self { inline, first: ChunkId::NONE }
    }
}

pub(crate) struct Store {
    chunks: Pool,
}

const fn config(chunks: u32) -> PoolConfig {
    PoolConfig::new(LINK + ROOM, if chunks < 256 { chunks } else { 256 }, chunks)
}

impl Store {
    pub(crate) const fn footprint(chunks: u32) -> usize {
        config(chunks).footprint()
    }

    pub(crate) fn reserve(supply: &mut Supply, chunks: u32) -> Self {
        Self { chunks: Pool::reserve(supply, config(chunks), ()) }
    }

    /// The next run, and this one's room.
    #[inline]
    fn run(&self, id: ChunkId) -> Option<(ChunkId, &[u8])> {
        let (&next, room) = self.chunks.run(id.0)?.split_first_chunk()?;
        Some((ChunkId(u32::from_ne_bytes(next)), room))
    }

    /// Gives `stored`, which has no chunks, room for `len` bytes.
    #[inline]
    pub(crate) fn take(&mut self, stored: &mut Stored, len: u64) -> Option<()> {
        match chunks_for(len) {
            0 => Some(()),
            count => self.take_chunks(stored, count),
        }
    }

    fn take_chunks(&mut self, stored: &mut Stored, mut count: u32) -> Option<()> {
        if count > self.chunks.capacity() - self.chunks.in_use() {
            return None;
        }
        while count > 0 {
            let Ok((index, taken)) = self.chunks.acquire_run(count) else {
                self.release(stored);
                return None;
            };
            let next = mem::replace(&mut stored.first, ChunkId(index));
            self.chunks.run_mut(index)?[..LINK].copy_from_slice(&next.0.to_ne_bytes());
            count -= taken;
        }
        Some(())
    }

    /// Frees the chunks, and returns how many there were.
    #[inline]
    pub(crate) fn release(&mut self, stored: &mut Stored) -> u32 {
        if stored.first == ChunkId::NONE { 0 } else { self.release_chunks(stored) }
    }

    fn release_chunks(&mut self, stored: &mut Stored) -> u32 {
        let before = self.chunks.in_use();
        while let Some((next, _)) = self.run(stored.first) {
            self.chunks.release_run(mem::replace(&mut stored.first, next).0);
        }
        before - self.chunks.in_use()
    }

    /// The first `len` bytes, if they are in one piece.
    #[inline]
    pub(crate) fn contiguous<'a>(&'a self, stored: &'a Stored, len: usize) -> Option<&'a [u8]> {
        self.run(stored.first).map_or(&stored.inline[..], |(_, room)| room).get(..len)
    }

    /// Copies in as much of `bytes` as fits from `offset` on.
    #[inline]
    pub(crate) fn write(&mut self, stored: &mut Stored, offset: usize, bytes: View<'_>) {
        if stored.first == ChunkId::NONE {
            ViewMut::from(&mut stored.inline[..]).skip(offset).copy_from(bytes);
        } else {
            self.write_chunks(stored.first, offset, bytes);
        }
    }

    #[inline(never)]
    fn write_chunks(&mut self, mut id: ChunkId, mut offset: usize, mut bytes: View<'_>) {
        while !bytes.is_empty()
            && let Some((next, room)) =
                self.chunks.run_mut(id.0).and_then(<[u8]>::split_first_chunk_mut)
        {
            let rest = offset.saturating_sub(room.len());
            bytes = bytes.skip(ViewMut::from(room).skip(offset).copy_from(bytes));
            offset = rest;
            id = ChunkId(u32::from_ne_bytes(*next));
        }
    }

    /// The room from `offset` to the end of its run, to fill.
    pub(crate) fn room(&mut self, stored: &Stored, mut offset: usize) -> Option<ViewMut<'_>> {
        let mut id = stored.first;
        while let (next, room) = self.run(id)?
            && offset >= room.len()
        {
            (id, offset) = (next, offset - room.len());
        }
        Some(ViewMut::from(self.chunks.run_mut(id.0)?).skip(LINK + offset))
    }

    /// The room from `offset` on, piece by piece. It may run past the payload's end.
    pub(crate) fn views<'a>(
        &'a self,
        stored: &'a Stored,
        mut offset: usize,
    ) -> impl Iterator<Item = View<'a>> {
        let first = self.run(stored.first).unwrap_or((ChunkId::NONE, &stored.inline));
        iter::successors(Some(first), |&(next, _)| self.run(next)).map(move |(_, room)| {
            let view = View::from(room).skip(offset);
            offset = offset.saturating_sub(room.len());
            view
        })
    }

    /// Fills `target` from `offset` on.
    pub(crate) fn read(&self, stored: &Stored, offset: usize, target: &mut [u8]) {
        let (mut views, mut filled) = (self.views(stored, offset), 0);
        while let Some(view) = views.next().filter(|_| filled < target.len()) {
            filled += view.copy_to(&mut target[filled..]);
        }
    }

    pub(crate) fn usage(&self) -> Usage {
        Usage::new(self.chunks.in_use(), self.chunks.high_water(), self.chunks.capacity())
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

    #[test]
    fn payloads_keep_their_bytes_however_the_runs_are_broken_up() {
        let mut store = Supply::build(Heap::leak(), |it| Store::reserve(it, 600)).unwrap();
        let (mut random, mut kept) = (fastrand::Rng::with_seed(1), Vec::new());
        for _ in 0..2000 {
            let bytes: Vec<u8> = (0..random.usize(..20 * CHUNK)).map(|_| random.u8(..)).collect();
            let mut stored = Stored::default();
            while store.take(&mut stored, bytes.len() as u64).is_none() {
                let (mut other, bytes): (Stored, Vec<u8>) =
                    kept.swap_remove(random.usize(..kept.len()));
                let mut back = vec![0; bytes.len()];
                store.read(&other, 0, &mut back);
                assert!(back == bytes);
                assert_eq!(store.release(&mut other), chunks_for(bytes.len() as u64));
            }
            store.write(&mut stored, 0, bytes[..].into());
            kept.push((stored, bytes));
        }
    }

    #[test]
    fn a_payload_is_in_one_piece_again_after_its_chunks_were_given_back() {
        let mut store = Supply::build(Heap::leak(), |it| Store::reserve(it, 16)).unwrap();
        for _ in 0..3 {
            let mut both = [(); 2].map(|()| Stored::default());
            both.iter_mut().for_each(|stored| store.take(stored, 3000).unwrap());
            assert!(both.iter().all(|stored| store.contiguous(stored, 3000).is_some()));
            both.iter_mut().for_each(|stored| _ = store.release(stored));
        }
    }
}
