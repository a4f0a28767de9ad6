//! The memory that one end sends from and receives into.

use std::collections::VecDeque;
use std::sync::Arc;

use cambric::memory::SendBuffer;
use cambric::{Buffer, Error};

use super::workload::Workload;

/// Cold buffers take turns among this many bytes, which is more than a core's caches hold.
const COLD_BYTES: usize = 64 << 20;
/// Shorter cold buffers count as this long, which bounds their number.
const CACHE_LINE: usize = 64;

/// Bytes that many sends can share.
#[derive(Clone)]
pub(super) enum Source {
    Heap(Arc<[u8]>),
    Mapped(Arc<SendBuffer>),
}

impl AsRef<[u8]> for Source {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        match self {
            Self::Heap(bytes) => bytes,
            Self::Mapped(bytes) => bytes,
        }
    }
}

impl From<Source> for Buffer {
    fn from(source: Source) -> Self {
        match source {
            Source::Heap(bytes) => bytes.into(),
            mapped => Self::from_owner(mapped),
        }
    }
}

/// Equal copies of the bytes to send.
pub(super) struct Sources {
    copies: Vec<Source>,
    turn: usize,
}

impl Sources {
    pub(super) fn new(workload: &Workload) -> Result<Self, Error> {
        let mut bytes = zeroed(workload.size)?;
        fill(&mut bytes, 0);
        let copy = |_| {
            if !(workload.is_mapped && workload.test.is_stream()) {
                return Ok(Source::Heap(bytes[..].into()));
            }
            let mut mapped = SendBuffer::new(bytes.len())?;
            mapped.copy_from_slice(&bytes);
            Ok(Source::Mapped(mapped.into()))
        };
        Ok(Self {
            copies: (0..cold_count(workload)).map(copy).collect::<Result<_, Error>>()?,
            turn: 0,
        })
    }

    /// Changes the bytes, unless they are cold: writing them would warm them.
    pub(super) fn renew(&mut self, seed: u8) {
        match &mut self.copies[..] {
            [Source::Heap(only)] => fill(Arc::make_mut(only), seed),
            [Source::Mapped(only)] => Arc::get_mut(only).map_or((), |bytes| fill(bytes, seed)),
            _ => {}
        }
    }

    #[inline]
    pub(super) fn next(&mut self) -> &Source {
        self.turn = if self.turn == 0 { self.copies.len() } else { self.turn } - 1;
        &self.copies[self.turn]
    }

    pub(super) fn bytes(&self) -> &[u8] {
        self.copies[0].as_ref()
    }

    pub(super) fn verify(&self, received: &[u8]) -> Result<(), Error> {
        if received == self.bytes() { Ok(()) } else { Err(Error::Invalid("the data is damaged")) }
    }
}

fn cold_count(workload: &Workload) -> usize {
    if workload.is_cold { (COLD_BYTES / workload.size.max(CACHE_LINE)).max(2) } else { 1 }
}

/// A buffer for each receive of a window, or more if they are to be cold.
pub(super) fn targets(workload: &Workload) -> Result<VecDeque<Buffer>, Error> {
    let count = workload.window().max(cold_count(workload));
    (0..count).map(|_| zeroed(workload.size).map(Buffer::from)).collect()
}

/// Heap memory whose pages have been touched.
pub(super) fn zeroed(len: usize) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len).map_err(|_| Error::NoMemory { needed: len })?;
    bytes.resize(len, 0);
    Ok(bytes)
}

/// Writes bytes that depend on the seed and on their place.
fn fill(bytes: &mut [u8], seed: u8) {
    for (index, block) in bytes.chunks_mut(256).enumerate() {
        let first = seed.wrapping_add((index * 3 + (index >> 8) * 5) as u8);
        block.iter_mut().enumerate().for_each(|(at, byte)| *byte = first.wrapping_add(at as u8));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::Test;

    #[test]
    fn the_last_batch_and_a_moved_page_fail_verification() {
        let mut sources = Sources::new(&Workload::new(Test::Latency, 1 << 17)).unwrap();
        let old = sources.bytes().to_vec();
        assert_eq!(sources.verify(&old), Ok(()));
        sources.renew(1);
        assert!(old.iter().zip(sources.bytes()).all(|(old, new)| old != new));
        for distance in [4096, 1 << 16] {
            let mut moved = sources.bytes().to_vec();
            moved.copy_within(..256, distance);
            assert!(sources.verify(&moved).is_err());
        }
    }
}
