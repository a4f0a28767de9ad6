//! Datagrams that wait for one system call, grouped so that the kernel can cut them up itself.

use std::net::SocketAddr;

use cambric_hal::{Error, View};

use super::socket::{BATCH, Burst, MAX_MESSAGE};
use crate::memory::Zeroed;

/// The most that the kernel segments at once: in datagrams, and in bytes under an IPv6 header.
const MAX_SEGMENTS: usize = 64;
const MAX_BURST: usize = u16::MAX as usize - 48;

#[derive(Clone, Copy, Debug)]
struct Group {
    to: SocketAddr,
    start: usize,
    count: usize,
    segment: usize,
    len: usize,
}

impl Group {
    #[inline]
    fn takes(&self, to: SocketAddr, len: usize) -> bool {
        self.to == to
            && (1..=self.segment).contains(&len)
            && self.len == self.count * self.segment
            && self.count < MAX_SEGMENTS
            && self.len + len <= MAX_BURST
    }
}

#[derive(Debug)]
pub(super) struct Batch {
    /// One burst's worth, so that the kernel reads what is still in the cache.
    bytes: Zeroed,
    groups: Vec<Group>,
    pub(super) may_segment: bool,
}

impl Batch {
    pub(super) fn new(may_segment: bool) -> Result<Self, Error> {
        Ok(Self {
            bytes: Zeroed::new(MAX_MESSAGE)?,
            groups: Vec::with_capacity(BATCH),
            may_segment,
        })
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.groups.len()
    }

    /// Adds a datagram of `len` bytes, unless the batch must be sent first.
    #[inline]
    pub(super) fn push(&mut self, to: SocketAddr, parts: &[View<'_>], len: usize) -> bool {
        let start = self.groups.last().map_or(0, |last| last.start + last.len);
        let is_full = self.groups.len() == BATCH;
        let Some(room) = self.bytes.get_mut(start..start + len) else { return false };
        match self.groups.last_mut() {
            Some(last) if self.may_segment && last.takes(to, len) => {
                (last.count, last.len) = (last.count + 1, last.len + len);
            }
            _ if is_full || start > 0 && start + len > MAX_BURST => return false,
            _ => self.groups.push(Group { to, start, count: 1, segment: len.max(1), len }),
        }
        parts.iter().fold(0, |at, part| at + part.copy_to(&mut room[at..]));
        true
    }

    #[inline]
    pub(super) fn burst(&self, index: usize) -> Burst<'_> {
        let Group { to, start, segment, len, .. } = self.groups[index];
        Burst { peer: to, bytes: &self.bytes[start..start + len], segment, is_marked: false }
    }

    #[inline]
    pub(super) fn clear(&mut self) {
        self.groups.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_equal_datagrams_to_one_peer_and_a_shorter_last() {
        let mut batch = Batch::new(true).unwrap();
        for (port, len) in [(1, 100), (1, 100), (1, 40), (1, 40), (1, 50), (2, 50)] {
            assert!(batch.push(
                ([127, 0, 0, 1], port).into(),
                &[View::from(&[7; 100][..len])],
                len
            ));
        }
        let bursts = (0..batch.len()).map(|index| batch.burst(index));
        let shapes: Vec<_> = bursts.map(|burst| (burst.bytes.len(), burst.segment)).collect();
        assert_eq!(shapes, [(240, 100), (40, 40), (50, 50), (50, 50)]);
    }
}
