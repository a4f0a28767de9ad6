//! Tells registration caches when pages are unmapped, moved or discarded.
//!
//! The kernel stops a thread that changes watched memory until the event has been read. A thread
//! of ours reads it and hands it over through a ring, so it never waits for a lock that the
//! stopped thread may hold.
//!
//! That alone leaves a gap: the pages go before the event is queued, and another thread may map
//! the same addresses meanwhile. Only the kernel knows that such a change is under way. So a
//! program with several threads makes one system call for each buffer that is new.

mod mappings;
mod threads;
mod userfault;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Barrier, Mutex, OnceLock, PoisonError};
use std::time::Duration;
use std::{io, thread};

use cambric_core::Watcher;
use cambric_core::storage::{Consumer, Producer, Ring};
use cambric_hal::Error;

use self::mappings::{Mappings, Room};
pub(crate) use self::threads::Helper;
use self::userfault::{Mode, Userfault};
use super::System;
use super::send_buffer::Lendable;

/// How many changes are remembered.
const HISTORY: usize = 512;
/// How often a reader pauses for a change that is under way before it assumes the worst.
const PATIENCE: usize = 20;
const PAUSE: Duration = Duration::from_micros(20);

/// Starts the process's memory watcher, or says why it cannot watch now.
///
/// Without one, a NIC's registration of a buffer on the heap cannot be kept after its operation.
pub fn check_watcher() -> Result<(), Error> {
    let too_old = Error::Unsupported("watching the memory of several threads before Linux 5.15");
    started()?.can_tell().then_some(()).ok_or(too_old)
}

/// The process's watcher, started on first use.
pub(crate) fn watcher() -> Option<&'static dyn Watcher> {
    Some(started().ok()?)
}

fn started() -> Result<&'static PageWatcher, Error> {
    static WATCHER: OnceLock<Result<&'static PageWatcher, Error>> = OnceLock::new();
    let watcher = (*WATCHER.get_or_init(|| {
        start().inspect_err(|why| log::info!("registrations are not kept: {why}"))
    }))?;
    let forked = Error::Unsupported("watching memory in a forked child");
    watcher.kernel.is_ours().then_some(watcher).ok_or(forked)
}

fn start() -> Result<&'static PageWatcher, Error> {
    Mappings::list().or(Err(Error::Unsupported("watching memory without /proc")))?;
    Userfault::open(Mode::WriteProtect)
        .or_else(|_| Userfault::open(Mode::Missing))
        .and_then(|kernel| PageWatcher::start(kernel, Userfault::counts_changes()))
        .map_err(failure)
}

fn failure(error: io::Error) -> Error {
    let code = error.raw_os_error().unwrap_or(0);
    let what = match code {
        libc::EPERM | libc::EACCES => {
            "userfaultfd is not permitted: allow it in the container's seccomp profile, or set \
             sysctl vm.unprivileged_userfaultfd=1"
        }
        libc::ENOSYS => "the kernel has no userfaultfd",
        _ => "the memory watcher could not be started",
    };
    Error::Device { what, code }
}

/// A range that lost its pages.
#[derive(Clone, Copy, Default)]
struct Change {
    /// Counts from 1.
    serial: u64,
    start: usize,
    len: usize,
}

/// The latest changes, for readers that each go at their own pace.
struct History {
    arrivals: Consumer<'static, Change>,
    changes: [Change; HISTORY],
}

impl History {
    /// `None` if the change has been forgotten, or found the ring full.
    fn get(&mut self, serial: u64) -> Option<Change> {
        while let Some(change) = self.arrivals.pop() {
            self.changes[change.serial as usize % HISTORY] = change;
        }
        Some(self.changes[serial as usize % HISTORY]).filter(|change| change.serial == serial)
    }
}

struct PageWatcher {
    kernel: Userfault,
    /// If not, no registration is kept while the program has several threads.
    counts_changes: bool,
    /// Set from before an event is read, which lets its cause go on, until it has been counted.
    is_reading: AtomicBool,
    count: AtomicU64,
    history: Mutex<History>,
    mappings: Mutex<Mappings>,
    running: Barrier,
}

impl PageWatcher {
    fn start(kernel: Userfault, counts_changes: bool) -> io::Result<&'static Self> {
        let ring = Ring::new(&System, HISTORY).map_err(io::Error::other)?;
        let (producer, arrivals) = Box::leak(Box::new(ring)).split();
        let watcher = &*Box::leak(Box::new(Self {
            kernel,
            counts_changes,
            is_reading: AtomicBool::new(false),
            count: AtomicU64::new(0),
            history: Mutex::new(History { arrivals, changes: [Change::default(); HISTORY] }),
            mappings: Mutex::new(Mappings::at_most(mappings::MOST)),
            running: Barrier::new(2),
        }));
        crate::thread::spawn("cambric-watch", Box::new(|| watcher.run(producer)))?;
        watcher.running.wait();
        Ok(watcher)
    }

    /// Whether no change can be under way unnoticed.
    fn can_tell(&self) -> bool {
        self.counts_changes || threads::is_alone().unwrap_or_else(threads::is_alone_to_kernel)
    }

    /// Each watched range slows the program's unmapping, so it is no wider than it has to be.
    fn range_to_watch(&self, wanted: Range<usize>) -> Option<Range<usize>> {
        // A send buffer's file is sealed against all that could take its pages.
        let is_sealed = Lendable::around(wanted.clone()).is_some();
        let mut mappings = self.mappings.lock().unwrap_or_else(PoisonError::into_inner);
        let room = Some(mappings.room()).filter(|&room| room != Room::None)?;
        if is_sealed {
            return Some(wanted);
        }
        let whole = mappings.private_around(wanted.clone())?;
        Some(if room == Room::Scarce && self.kernel.can_watch_more() { whole } else { wanted })
    }

    fn run(&self, mut producer: Producer<'_, Change>) {
        let _helper = Helper::enter();
        // A thread that is starting frees memory, and would wait for itself if that were watched.
        self.running.wait();
        loop {
            self.kernel.wait();
            self.is_reading.store(true, SeqCst);
            while let Some((start, len)) = self.kernel.next_change() {
                let serial = self.count.load(SeqCst) + 1;
                _ = producer.push(Change { serial, start, len });
                self.count.store(serial, SeqCst);
            }
            self.is_reading.store(false, SeqCst);
        }
    }
}

/// Whether something is so, after waiting a little.
fn comes_true(is_so: impl Fn() -> bool) -> bool {
    is_so()
        || (0..PATIENCE).any(|_| {
            thread::sleep(PAUSE);
            is_so()
        })
}

// SAFETY: the kernel queues an event for each change to private memory, and any
// doubt is reported as "everything".
#[allow(unsafe_code)]
unsafe impl Watcher for PageWatcher {
    fn watch(&self, start: usize, len: usize) -> bool {
        let Some(end) = start.checked_add(len).filter(|_| self.can_tell() && self.kernel.is_ours())
        else {
            return false;
        };
        self.range_to_watch(start..end)
            .is_some_and(|range| self.kernel.watch(range.start, range.len()))
    }

    fn settle(&self) -> bool {
        let has_to_ask = self.counts_changes && threads::is_alone() != Some(true);
        self.kernel.is_ours()
            && if has_to_ask { comes_true(|| self.kernel.is_quiet()) } else { self.can_tell() }
    }

    fn changes(&self, cursor: &mut u64, changed: &mut dyn FnMut(usize, usize)) {
        if !(self.kernel.is_ours() && comes_true(|| !self.is_reading.load(SeqCst))) {
            return changed(0, usize::MAX);
        }
        let last = self.count.load(SeqCst);
        while *cursor < last {
            let next = self.history.lock().unwrap_or_else(PoisonError::into_inner).get(*cursor + 1);
            let change = next.unwrap_or(Change { serial: last, start: 0, len: usize::MAX });
            *cursor = change.serial;
            changed(change.start, change.len);
        }
    }
}

#[cfg(test)]
mod tests;
