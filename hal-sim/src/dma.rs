//! A card that reaches memory behind the CPU's cache, at addresses of its own.
// It implements an unsafe trait, and touches only the slices that the hooks lend it.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Range;

use cambric_hal::{Card, Checksum, Dma, Error, Frames, Owner, Wait};

use crate::Nic;

const LINE: usize = 64;
/// Where the card sees its block: not a virtual address.
const BASE: u64 = 0xd0_0000_0000_0000;
const JUNK: u8 = 0xdb;

/// A simulated [`Dma`] card, made by [`Switch::dma_nic`](crate::Switch::dma_nic).
///
/// The caller's buffers stand for the cache, and the card works on a separate copy that stands for
/// RAM. Only the hooks move bytes between the two, so a missing one spoils the frame.
#[derive(Debug)]
pub struct DmaNic {
    nic: Nic,
    virtual_start: usize,
    ram: Vec<u8>,
    /// Lines that the CPU may have written and that no hook has dealt with.
    dirty: Vec<bool>,
    receives: VecDeque<Range<usize>>,
    sends: VecDeque<(Range<usize>, Checksum)>,
    /// Sends that have finished and are not yet reported.
    finished: usize,
}

impl DmaNic {
    pub(crate) fn new(nic: Nic) -> Self {
        Self {
            nic,
            virtual_start: 0,
            ram: Vec::new(),
            dirty: Vec::new(),
            receives: VecDeque::new(),
            sends: VecDeque::new(),
            finished: 0,
        }
    }

    fn buffer(&self, address: u64, len: usize) -> Range<usize> {
        let start = address.checked_sub(BASE).map(|offset| offset as usize);
        let range = start.map(|start| start..start + len).filter(|at| at.end <= self.ram.len());
        range.unwrap_or_else(|| panic!("posted {address:#x}, which is not a device address"))
    }

    /// Checks the lines given to a hook, notes that they are no longer dirty, and finds their RAM.
    fn synchronise(&mut self, lines: &[u8]) -> &mut [u8] {
        let address = lines.as_ptr().addr();
        assert!((address | lines.len()).is_multiple_of(LINE), "a hook was given part of a line");
        let start = address - self.virtual_start;
        let end = start + lines.len();
        let mut posted = self.receives.iter().chain(self.sends.iter().map(|(buffer, _)| buffer));
        let is_apart = |buffer: &Range<usize>| buffer.end <= start || end <= buffer.start;
        assert!(posted.all(is_apart), "a hook was given a buffer that the card has");
        self.dirty[start / LINE..end / LINE].fill(false);
        &mut self.ram[start..end]
    }
}

// SAFETY: the card never touches the caller's memory outside a hook.
unsafe impl Dma for DmaNic {
    const LINE: usize = LINE;

    fn card(&self) -> Card {
        self.nic.card()
    }

    fn map(&mut self, block: &[u8]) -> Result<u64, Error> {
        self.virtual_start = block.as_ptr().addr();
        (self.ram, self.dirty) = (vec![JUNK; block.len()], vec![true; block.len() / LINE]);
        Ok(BASE)
    }

    fn clean(&mut self, lines: &[u8]) {
        self.synchronise(lines).copy_from_slice(lines);
    }

    fn invalidate(&mut self, lines: &mut [u8]) {
        let ram = self.synchronise(lines);
        lines.copy_from_slice(ram);
    }

    unsafe fn post_receive(&mut self, address: u64, capacity: usize) {
        assert!(self.receives.len() < self.card().receive_depth, "the receive ring overflowed");
        self.receives.push_back(self.buffer(address, capacity));
    }

    fn received(&mut self) -> Option<(usize, bool)> {
        let (buffer, mut report) = (self.receives.front()?.clone(), None);
        self.nic.receive(1, |frame, is_verified| {
            self.ram[buffer.clone()][..frame.len()].copy_from_slice(frame);
            report = Some((frame.len(), is_verified));
            Owner::Endpoint
        });
        // The worst moment for the cache to evict its dirty lines.
        for start in buffer.step_by(LINE).filter(|start| self.dirty[start / LINE]) {
            self.ram[start..][..LINE].fill(JUNK);
        }
        report.inspect(|_| _ = self.receives.pop_front())
    }

    unsafe fn post_send(&mut self, address: u64, len: usize, checksum: Checksum) {
        self.sends.push_back((self.buffer(address, len), checksum));
    }

    fn sent(&mut self) -> bool {
        assert!(self.finished + self.sends.len() > 0, "asked after a send that was not posted");
        self.finished.checked_sub(1).inspect(|&left| self.finished = left).is_some()
    }

    /// A frame that the cable refuses is lost, since the card has no way to say so.
    fn flush(&mut self) {
        for (buffer, checksum) in self.sends.drain(..) {
            let fill = |frame: &mut [u8]| frame.copy_from_slice(&self.ram[buffer.clone()]);
            let _ = self.nic.send(buffer.len(), checksum, fill);
            self.finished += 1;
        }
        self.nic.flush();
    }

    fn prepare_wait(&mut self) -> Wait {
        self.nic.prepare_wait()
    }
}
