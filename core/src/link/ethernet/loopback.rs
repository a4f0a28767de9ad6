//! Datagrams that a link sends to itself, which no switch would bring back.

use cambric_hal::{Full, View};

use super::{EthernetConfig, join};
use crate::storage::{Supply, Table};

/// Datagrams end to end, each after its length.
pub(super) struct Loopback {
    bytes: Table<u8>,
    used: usize,
}

/// The headers that a datagram is spared leave room for its length.
const fn capacity(config: &EthernetConfig) -> usize {
    config.mtu as usize * config.loopback_depth as usize
}

impl Loopback {
    pub(super) const fn footprint(config: &EthernetConfig) -> usize {
        Table::<u8>::footprint(capacity(config))
    }

    pub(super) fn reserve(supply: &mut Supply, config: &EthernetConfig) -> Self {
        Self { bytes: Table::reserve(supply, capacity(config)), used: 0 }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.used == 0
    }

    #[cold]
    pub(super) fn push(&mut self, parts: &[View<'_>], len: usize) -> Result<(), Full> {
        let (prefix, start) = ((len as u16).to_ne_bytes(), self.used + size_of::<u16>());
        self.bytes.reach(start + len - 1).ok_or(Full)?;
        self.bytes[self.used..start].copy_from_slice(&prefix);
        join(parts, &mut self.bytes[start..]);
        self.used = start + len;
        Ok(())
    }

    #[cold]
    pub(super) fn drain(&mut self, mut take: impl FnMut(&[u8])) {
        let mut rest = &self.bytes[..core::mem::take(&mut self.used)];
        while let Some((prefix, after)) = rest.split_first_chunk() {
            let datagram;
            (datagram, rest) = after.split_at(u16::from_ne_bytes(*prefix).into());
            take(datagram);
        }
    }
}
