//! Registered buffers for packets.

use core::alloc::Layout;
use core::ptr::NonNull;

use cambric_hal::{Access, Block, Error, Memory, MemorySource, Pages, View, ViewMut};
use rdma_core_sys::ibv_sge;

use super::{MemoryRegion, ProtectionDomain, page_size};

const CACHE_LINE: usize = 64;

/// Numbered buffers of one size, in one registered block. Its owner tracks which are in use.
///
/// The block is whole pages, so hiding it from a forked child hides nothing else.
#[derive(Debug)]
pub(crate) struct PacketPool {
    // Declared first, so that the device lets go before the block is freed.
    region: MemoryRegion,
    block: Block,
    count: u32,
    size: usize,
    stride: usize,
}

impl PacketPool {
    /// `count` zeroed buffers of `size` bytes, each on its own cache lines.
    pub(crate) fn new(
        domain: &ProtectionDomain,
        source: &'static dyn MemorySource,
        count: u32,
        size: usize,
    ) -> Result<Self, Error> {
        let stride = size.next_multiple_of(CACHE_LINE);
        let total = stride.checked_mul(count as usize).filter(|&total| total > 0);
        let layout = total.and_then(|total| Layout::from_size_align(total, page_size()).ok());
        let layout = layout.ok_or(Error::Invalid("a packet pool is empty or too large"))?;
        let block = Block::new(source, layout.pad_to_align(), Pages::Base)?;
        // SAFETY: the block is ours, and outlives the region.
        let region = unsafe {
            block.start().write_bytes(0, block.size());
            let memory = Memory::new(block.start(), block.size(), true, Access::empty());
            MemoryRegion::new(domain, memory)?
        };
        Ok(Self { region, block, count, size, stride })
    }

    /// How many buffers there are.
    #[inline]
    pub(crate) fn count(&self) -> u32 {
        self.count
    }

    /// The key that covers them all.
    #[inline]
    pub(crate) fn local_key(&self) -> u32 {
        self.region.local_key()
    }

    /// The first byte of a buffer. Like the methods below, it panics if there is no such buffer.
    #[inline]
    pub(crate) fn start(&self, index: u32) -> NonNull<u8> {
        assert!(index < self.count);
        // SAFETY: the block holds `count` strides.
        unsafe { self.block.start().add(index as usize * self.stride) }
    }

    /// A whole buffer, for reading.
    #[inline]
    pub(crate) fn view(&self, index: u32) -> View<'_> {
        // SAFETY: the buffer is initialised and lives as long as the pool.
        unsafe { View::from_raw(self.start(index), self.size) }
    }

    /// A whole buffer, for writing.
    #[inline]
    pub(crate) fn view_mut(&mut self, index: u32) -> ViewMut<'_> {
        // SAFETY: the buffer lives as long as the pool, which is borrowed uniquely.
        unsafe { ViewMut::from_raw(self.start(index), self.size) }
    }

    /// Describes up to `len` bytes of a buffer to the device.
    #[inline]
    pub(crate) fn sge(&self, index: u32, len: usize) -> ibv_sge {
        let addr = self.start(index).expose_provenance().get() as u64;
        ibv_sge { addr, length: len.min(self.size) as u32, lkey: self.local_key() }
    }
}
