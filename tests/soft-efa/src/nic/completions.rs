//! Completion queues and their interrupts.

use std::io::{PipeWriter, Write};
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use crate::entries::CompletionEntry;
use crate::ring::Ring;
use crate::violation;

pub(crate) struct CompletionQueue {
    ring: Arc<Ring<CompletionEntry>>,
    /// Where interrupts go, and the word that names this queue there.
    channel: Option<(Arc<PipeWriter>, usize)>,
    /// Whether the doorbell says how many entries the program has taken.
    pub(crate) is_counted: bool,
    /// Whether a sender without an address handle is named by its GID.
    pub(super) names_strangers: bool,
    /// The last arming doorbell that came by a call. Hardware remembers one likewise.
    pub(crate) armed_with: u32,
    pub(super) finished: Vec<CompletionEntry>,
    published: u32,
    interrupts: u32,
}

impl CompletionQueue {
    pub(crate) const ARM: u32 = 1 << 31;
    pub(crate) const SEQUENCE_SHIFT: u32 = 29;

    pub(crate) fn new(
        ring: Arc<Ring<CompletionEntry>>,
        channel: Option<(Arc<PipeWriter>, usize)>,
        names_strangers: bool,
    ) -> Self {
        let (is_counted, armed_with, finished, published, interrupts) = (true, 0, vec![], 0, 0);
        Self {
            ring,
            channel,
            is_counted,
            names_strangers,
            armed_with,
            finished,
            published,
            interrupts,
        }
    }

    pub(super) fn publish(&mut self) {
        for mut entry in self.finished.drain(..) {
            let untaken = self.ring.posted_beyond(self.published).wrapping_neg() & 0xffff;
            if self.is_counted && untaken >= self.ring.entries() {
                violation("a completion queue overran");
            }
            entry.flags |= 1 - self.ring.lap(self.published);
            self.ring.set(self.published, &entry);
            self.published = self.published.wrapping_add(1);
        }
        fence(Ordering::SeqCst);
        self.interrupt();
    }

    /// An arming counts only if it carries the number of interrupts so far, and has an effect
    /// only once an entry lies beyond those that it says were taken.
    fn interrupt(&mut self) {
        let Some((channel, name)) = &self.channel else { return };
        let fires = |doorbell: u32| {
            doorbell & Self::ARM != 0
                && doorbell >> Self::SEQUENCE_SHIFT & 3 == self.interrupts & 3
                && doorbell as u16 != self.published as u16
        };
        if fires(self.armed_with) || fires(self.ring.doorbell.load(Ordering::SeqCst)) {
            self.armed_with = 0;
            self.interrupts = self.interrupts.wrapping_add(1);
            _ = channel.as_ref().write_all(&name.to_ne_bytes());
        }
    }
}
