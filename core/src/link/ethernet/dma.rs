//! Frame buffers for a card that has only descriptor rings.
#![allow(unsafe_code)]

use core::alloc::Layout;
use core::slice;

use cambric_hal::{
    Block, Card, Checksum, Dma, Error, Frames, Full, MemorySource, Owner, Pages, Wait,
};

use super::wire::FRAME_HEADER;

/// Room for a VLAN tag and the CRC, which some cards store.
const TRAILER: usize = 8;

/// How many buffers a [`DmaFrames`] has, and how large they are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DmaConfig {
    /// Receive buffers: at most as many as the card has descriptors for.
    pub receives: u16,
    /// Send buffers: likewise.
    pub sends: u16,
    /// The largest IP packet, if the card's is not smaller.
    pub mtu: u16,
}

impl DmaConfig {
    /// For a microcontroller.
    pub const SMALL: Self = Self::new(4, 2);

    /// Buffers for 1,500-byte packets.
    pub const fn new(receives: u16, sends: u16) -> Self {
        Self { receives, sends, mtu: 1500 }
    }
}

/// Drives a [`Dma`] card: it owns the buffers, translates their addresses, and cleans or
/// invalidates the cache whenever one changes hands.
pub struct DmaFrames<D> {
    /// Declared first, so that it stops before the buffers are released.
    card: D,
    /// The receive buffers, then the send buffers.
    block: Block,
    device_address: u64,
    config: DmaConfig,
    /// Every receive buffer is with the card, and this one is filled next.
    next_receive: u16,
    next_send: u16,
    /// How many buffers before `next_send` are with the card.
    sending: u16,
    owes_flush: bool,
}

impl<D: Dma> DmaFrames<D> {
    const fn buffer_size(config: &DmaConfig) -> usize {
        (FRAME_HEADER + config.mtu as usize + TRAILER).next_multiple_of(D::LINE)
    }

    const fn block_size(config: &DmaConfig) -> usize {
        Self::buffer_size(config).saturating_mul(config.receives as usize + config.sends as usize)
    }

    /// The most bytes that it takes from an arena.
    pub const fn footprint(config: &DmaConfig) -> usize {
        Self::block_size(config).saturating_add(D::LINE + 4 * size_of::<usize>())
    }

    /// Takes buffers from `source`, which the card must be able to reach, and starts receiving.
    pub fn new(
        source: &'static dyn MemorySource,
        card: D,
        config: &DmaConfig,
    ) -> Result<Self, Error> {
        if config.receives == 0 || config.sends == 0 {
            return Err(Error::Invalid("a card needs a receive and a send buffer"));
        } else if usize::from(config.receives) > card.card().receive_depth {
            return Err(Error::Invalid("the card has fewer receive descriptors than buffers"));
        }
        let size = Self::block_size(config);
        let layout = Layout::from_size_align(size, D::LINE);
        let layout = layout.map_err(|_| Error::NoMemory { needed: size })?;
        let mut frames = Self {
            card,
            block: Block::new(source, layout, Pages::Base)?,
            device_address: 0,
            config: *config,
            next_receive: 0,
            next_send: 0,
            sending: 0,
            owes_flush: true,
        };
        let start = frames.block.start();
        // SAFETY: the block has `size` bytes, and the card has none of them yet.
        let block = unsafe {
            start.write_bytes(0, size);
            slice::from_raw_parts(start.as_ptr(), size)
        };
        frames.device_address = frames.card.map(block)?;
        // SAFETY: each buffer is posted for the first time.
        (0..config.receives).for_each(|index| unsafe { frames.post_receive(index) });
        frames.flush();
        Ok(frames)
    }

    /// The card.
    pub fn dma(&self) -> &D {
        &self.card
    }

    /// The card, to collect what it was [passed](Dma::pass_on).
    ///
    /// # Safety
    /// The card stays in place, and nothing is posted to it or taken from its rings.
    pub unsafe fn dma_mut(&mut self) -> &mut D {
        &mut self.card
    }

    /// The card, the lines that hold the first `len` bytes of a buffer, and their device address.
    ///
    /// # Safety
    /// There is such a buffer, and it is not with the card.
    unsafe fn parts(&mut self, index: usize, len: usize) -> (&mut D, &mut [u8], u64) {
        let size = Self::buffer_size(&self.config);
        let (offset, len) = (index * size, len.min(size).next_multiple_of(D::LINE));
        // SAFETY: the buffer is initialised, inside the block, and ours for the borrow.
        let lines =
            unsafe { slice::from_raw_parts_mut(self.block.start().add(offset).as_ptr(), len) };
        (&mut self.card, lines, self.device_address + offset as u64)
    }

    /// # Safety
    /// As for [`parts`](Self::parts).
    unsafe fn post_receive(&mut self, index: u16) {
        // SAFETY: the buffer is ours, and is not touched again until the card reports it.
        unsafe {
            let (card, lines, address) = self.parts(index.into(), usize::MAX);
            // A dirty line that was evicted later would overwrite the frame.
            card.clean(lines);
            card.post_receive(address, lines.len());
        }
        self.owes_flush = true;
    }
}

impl<D: Dma> Frames for DmaFrames<D> {
    fn card(&self) -> Card {
        let mut card = self.card.card();
        card.mtu = card.mtu.min(self.config.mtu.into());
        card.receive_depth = self.config.receives.into();
        card
    }

    /// # Panics
    /// If the frame is longer than the MTU allows.
    fn send(
        &mut self,
        len: usize,
        checksum: Checksum,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), Full> {
        while self.sending > 0 && self.card.sent() {
            self.sending -= 1;
        }
        if self.sending == self.config.sends {
            self.flush();
            return Err(Full);
        }
        let index = usize::from(self.config.receives) + usize::from(self.next_send);
        // SAFETY: sends finish in order, so this buffer is back. It is then left to the card.
        unsafe {
            let (card, lines, address) = self.parts(index, len);
            fill(&mut lines[..len]);
            card.clean(lines);
            card.post_send(address, len, checksum);
        }
        self.next_send = (self.next_send + 1) % self.config.sends;
        (self.sending, self.owes_flush) = (self.sending + 1, true);
        Ok(())
    }

    fn flush(&mut self) {
        if core::mem::take(&mut self.owes_flush) {
            self.card.flush();
        }
    }

    fn receive(&mut self, budget: usize, mut take: impl FnMut(&[u8], bool) -> Owner) {
        for _ in 0..budget {
            let Some((len, is_verified)) = self.card.received() else { break };
            let index = self.next_receive;
            // SAFETY: receives finish in order, so this is the buffer that the card gave back.
            let (card, lines, _) = unsafe { self.parts(index.into(), len) };
            // The CPU may have fetched lines ahead while the card was writing them.
            card.invalidate(lines);
            if let Some(frame) = lines.get(..len).filter(|frame| !frame.is_empty())
                && take(frame, is_verified) == Owner::Application
            {
                card.pass_on(frame);
            }
            // SAFETY: it is still ours.
            unsafe { self.post_receive(index) };
            self.next_receive = (index + 1) % self.config.receives;
        }
        self.flush();
    }

    fn prepare_wait(&mut self) -> Wait {
        self.flush();
        self.card.prepare_wait()
    }
}
