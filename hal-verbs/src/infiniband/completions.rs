//! Reads a completion queue in batches.

use cambric_hal::Error;
use rdma_core_sys::ibv_wc;

use super::Port;
use crate::object::{BATCH, CompletionChannel, CompletionQueue};

/// A completion queue, and entries that have been taken from it but not dealt with.
pub(super) struct Completions {
    queue: CompletionQueue,
    port: Port,
    batch: [ibv_wc; BATCH],
    next: usize,
    len: usize,
}

impl Completions {
    pub(super) fn new(
        port: &Port,
        channel: &CompletionChannel,
        entries: u32,
    ) -> Result<Self, Error> {
        if entries > port.device().max_cqe as u32 {
            return Err(Error::Limit("a queue depth is more than the RDMA device allows"));
        }
        let queue = CompletionQueue::new(channel, entries)?;
        let batch = [ibv_wc::default(); BATCH];
        Ok(Self { queue, port: port.clone(), batch, next: 0, len: 0 })
    }

    pub(super) fn queue(&self) -> &CompletionQueue {
        &self.queue
    }

    /// The oldest entry, which stays until [`advance`](Self::advance).
    #[inline]
    pub(super) fn peek(&mut self) -> Option<ibv_wc> {
        if self.next == self.len && self.port.fault().is_none() {
            let polled = self.queue.poll(&mut self.batch);
            self.next = 0;
            self.len = polled.inspect_err(|&error| self.port.fail(error)).unwrap_or(0);
        }
        (self.next < self.len).then(|| self.batch[self.next])
    }

    #[inline]
    pub(super) fn advance(&mut self) {
        self.next = self.len.min(self.next + 1);
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<ibv_wc> {
        self.peek().inspect(|_| self.next += 1)
    }

    /// The entries that have been taken from the queue.
    #[inline]
    pub(super) fn taken(&self) -> &[ibv_wc] {
        &self.batch[self.next..self.len]
    }

    /// Adds to them, without waiting. It is false if there is no room for more.
    pub(super) fn take_more(&mut self) -> bool {
        if self.next != 0 {
            self.batch.copy_within(self.next..self.len, 0);
            self.len -= core::mem::take(&mut self.next);
        }
        let has_room = self.len < BATCH && self.port.fault().is_none();
        if has_room {
            let polled = self.queue.poll(&mut self.batch[self.len..]);
            self.len += polled.inspect_err(|&error| self.port.fail(error)).unwrap_or(0);
        }
        has_room
    }

    /// Asks for a signal at the next entry, and says whether one is there already.
    pub(super) fn arm(&mut self) -> bool {
        if self.port.fault().is_none()
            && let Err(error) = self.queue.arm()
        {
            self.port.fail(error);
        }
        self.peek().is_some()
    }
}
