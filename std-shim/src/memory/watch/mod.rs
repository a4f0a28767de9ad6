//! Tells registration caches when pages are unmapped, moved or discarded.
//!
//! The kernel stops a thread that changes watched memory until the event has been read, so a
//! thread of ours reads them into a short history. That alone leaves a gap: the pages go before
//! the event is queued, and another thread may map the same addresses meanwhile. So a reader of
//! the history first asks the kernel whether any change is under way.

mod userfault;

use std::sync::{Barrier, Mutex, MutexGuard, OnceLock, PoisonError};
use std::{io, thread};

use cambric_core::Watcher;

use self::userfault::Userfault;

/// How many changes are remembered.
const HISTORY: usize = 512;
/// How often a reader yields to a change that is under way before it assumes the worst.
const PATIENCE: usize = 8;

/// The process's watcher, started on first use. `None` where userfaultfd is not permitted, on
/// kernels before 5.18, and in a forked child of a process that had started it.
pub(crate) fn watcher() -> Option<&'static dyn Watcher> {
    static WATCHER: OnceLock<Option<&'static PageWatcher>> = OnceLock::new();
    let started = WATCHER.get_or_init(|| {
        let note = |error: &_| log::info!("registrations are not cached: userfaultfd: {error}");
        PageWatcher::start().inspect_err(note).ok()
    });
    Some(started.filter(|watcher| watcher.kernel.is_ours())?)
}

struct History {
    ranges: [(usize, usize); HISTORY],
    count: u64,
}

struct PageWatcher {
    kernel: Userfault,
    /// Held from reading an event until it is recorded. Nothing may free memory under it.
    history: Mutex<History>,
    running: Barrier,
}

impl PageWatcher {
    fn start() -> io::Result<&'static Self> {
        let history = Mutex::new(History { ranges: [(0, 0); HISTORY], count: 0 });
        let watcher = Self { kernel: Userfault::open()?, history, running: Barrier::new(2) };
        let watcher = &*Box::leak(Box::new(watcher));
        crate::thread::spawn(
            "cambric-watch",
            Box::new(|| {
                // A thread that is starting frees memory, and would wait for itself if that were
                // watched.
                watcher.running.wait();
                loop {
                    watcher.kernel.wait();
                    watcher.record();
                }
            }),
        )?;
        watcher.running.wait();
        Ok(watcher)
    }

    fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn record(&self) {
        let mut history = self.history();
        while let Some(range) = self.kernel.next_change() {
            let at = history.count as usize % HISTORY;
            history.ranges[at] = range;
            history.count += 1;
        }
    }

    /// Whether every change so far has been read from the kernel, after helping a little.
    fn catch_up(&self) -> bool {
        (0..PATIENCE).any(|_| {
            let quiet = self.kernel.is_quiet();
            if !quiet {
                self.record();
                thread::yield_now();
            }
            quiet
        })
    }
}

// SAFETY: the kernel queues an event for each change, and any doubt is reported as "everything".
#[allow(unsafe_code)]
unsafe impl Watcher for PageWatcher {
    fn watch(&self, start: usize, len: usize) -> bool {
        self.kernel.is_ours() && self.kernel.watch(start, len)
    }

    fn changes(&self, cursor: &mut u64, changed: &mut dyn FnMut(usize, usize)) {
        if !(self.kernel.is_ours() && self.catch_up()) {
            return changed(0, usize::MAX);
        }
        let last = self.history().count;
        while *cursor < last {
            let history = self.history();
            let ((start, len), next) = match history.count - *cursor > HISTORY as u64 {
                true => ((0, usize::MAX), history.count),
                false => (history.ranges[*cursor as usize % HISTORY], *cursor + 1),
            };
            drop(history);
            *cursor = next;
            changed(start, len);
        }
    }
}

#[cfg(test)]
mod tests;
