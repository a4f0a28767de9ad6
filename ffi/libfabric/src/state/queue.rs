//! A completion queue's entries: the engine's, and before them those that the provider keeps.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use cambric::{Completion, CompletionQueue};

use super::entry::Entry;
use crate::sync::lock;

pub(crate) struct Queue {
    pub(crate) handle: CompletionQueue,
    has_kept: AtomicBool,
    /// Errors, the answers to peeks, and what the router has brought.
    kept: Mutex<VecDeque<Entry>>,
}

impl Queue {
    pub(crate) fn new(handle: CompletionQueue) -> Self {
        Self { handle, has_kept: false.into(), kept: Mutex::default() }
    }

    #[inline]
    pub(crate) fn has_kept(&self) -> bool {
        self.has_kept.load(Relaxed)
    }

    pub(crate) fn is_empty(&self, core: &cambric::Domain) -> bool {
        !self.has_kept() && core.has_completion(self.handle) == Ok(false)
    }

    pub(crate) fn kept_len(&self) -> usize {
        lock(&self.kept).len()
    }

    pub(crate) fn keep(&self, entry: Entry) {
        lock(&self.kept).push_back(entry);
        self.has_kept.store(true, Relaxed);
    }

    /// Keeps the entry that was next in the engine's queue. A peer may send on several connections
    /// and then close the first, so the receives which that fails go behind whatever has come.
    fn keep_next(&self, core: &mut cambric::Domain, entry: Entry) {
        if !entry.was_spare() {
            return self.keep(entry);
        }
        core.poll();
        let all = std::iter::once(entry).chain(std::iter::from_fn(|| self.next(core)));
        let (spare, others): (Vec<_>, Vec<_>) = all.partition(Entry::was_spare);
        others.into_iter().chain(spare).for_each(|entry| self.keep(entry));
    }

    /// Takes the oldest entry if it `is_wanted`.
    pub(crate) fn take_if(
        &self,
        core: &mut cambric::Domain,
        is_wanted: impl FnOnce(&Entry) -> bool,
    ) -> Option<Entry> {
        if !self.has_kept()
            && let Some(entry) = self.next(core)
        {
            self.keep_next(core, entry);
        }
        let mut kept = lock(&self.kept);
        let entry = kept.pop_front_if(|entry| is_wanted(entry));
        self.has_kept.store(!kept.is_empty(), Relaxed);
        entry
    }

    /// Takes everything from the engine's queue, and keeps each completion that `is_wanted`.
    pub(crate) fn set_aside(
        &self,
        core: &mut cambric::Domain,
        is_wanted: impl Fn(&Completion) -> bool,
    ) {
        while let Ok(Some(done)) = core.next_completion(self.handle) {
            if is_wanted(&done) {
                self.keep(Entry::of(core, &done));
            }
        }
    }

    fn next(&self, core: &mut cambric::Domain) -> Option<Entry> {
        core.next_completion(self.handle).ok()?.map(|done| Entry::of(core, &done))
    }
}
