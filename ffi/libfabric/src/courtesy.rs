//! Polling that does not hog a core.
//!
//! A yield reaches only the threads of the caller's own scheduling group, and some launchers give
//! each rank a session, and with it a group, of its own. A thread that keeps losing its core for
//! whole time slices therefore naps instead.

use std::cell::RefCell;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

/// With a core to itself, a caller pays for two system calls in this many idle polls.
const MOST_POLLS: u32 = 1024;
/// A thread judges its share of the core over this long.
const WINDOW: Duration = Duration::from_millis(20);
/// Others who take the core for longer than this have not given it back of their own accord.
const SLICE: Duration = Duration::from_micros(500);
/// How long a thread naps before it tries yielding again.
const NAPPING: Duration = Duration::from_millis(500);
/// Running this long between naps bounds what they cost a caller who computes between polls.
const AWAKE: Duration = Duration::from_micros(15);
const POLLS_WHILE_NAPPING: u32 = 8;

/// Offers the core up to others: at every idle poll while they take it, and seldom otherwise.
#[derive(Default)]
pub(crate) struct Courtesy {
    // Threads may lose each other's counts, which does no harm.
    polls_left: AtomicU32,
    interval: AtomicU32,
}

/// What the kernel has counted for this thread.
#[derive(Clone, Copy)]
struct Usage {
    at: Instant,
    run_time: Duration,
    preemptions: u32,
    sleeps: u32,
}

#[derive(Clone, Copy)]
enum Manner {
    /// With the start of its window, and its preemptions as of the last yield.
    Yielding {
        since: Usage,
        preemptions: u32,
    },
    Napping {
        until: Instant,
        woken: Instant,
    },
}

impl Manner {
    fn afresh() -> Self {
        let since = Usage::now();
        Self::Yielding { since, preemptions: since.preemptions }
    }
}

impl Courtesy {
    /// Counts an idle poll, and says whether it is time to [give way](Self::give_way).
    #[inline]
    pub(crate) fn is_due(&self) -> bool {
        let left = self.polls_left.load(Relaxed).checked_sub(1);
        self.polls_left.store(left.unwrap_or(MOST_POLLS), Relaxed);
        left.is_none()
    }

    pub(crate) fn give_way(&self) {
        thread_local! {
            static MANNER: RefCell<Manner> = Manner::afresh().into();
        }
        let interval = MANNER.with_borrow_mut(|manner| match *manner {
            Manner::Yielding { since, preemptions } => self.yield_core(manner, since, preemptions),
            Manner::Napping { until, woken } => nap(manner, until, woken),
        });
        self.interval.store(interval, Relaxed);
        self.polls_left.store(interval, Relaxed);
    }

    /// Returns the polls until the next time.
    fn yield_core(&self, manner: &mut Manner, since: Usage, preemptions: u32) -> u32 {
        thread::yield_now();
        let now = Usage::now();
        let is_over = now.at - since.at >= WINDOW;
        *manner = match is_over && now.was_crowded_since(&since) {
            true => Manner::Napping { until: now.at + NAPPING, woken: now.at },
            false => Manner::Yielding {
                since: if is_over { now } else { since },
                preemptions: now.preemptions,
            },
        };
        match now.preemptions == preemptions {
            true => (2 * self.interval.load(Relaxed) + 1).min(MOST_POLLS),
            false => 0,
        }
    }
}

/// Returns the polls until the next time.
fn nap(manner: &mut Manner, until: Instant, woken: Instant) -> u32 {
    let now = Instant::now();
    if now >= until {
        *manner = Manner::afresh();
    } else if now - woken >= AWAKE {
        // The timer's slack makes it about 50 µs.
        thread::sleep(Duration::from_micros(1));
        *manner = Manner::Napping { until, woken: Instant::now() };
    }
    POLLS_WHILE_NAPPING
}

impl Usage {
    #[allow(unsafe_code)]
    fn now() -> Self {
        // SAFETY: zero is valid for every field, and the call only fills them in.
        let usage = unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
            usage
        };
        let time = |it: libc::timeval| Duration::new(it.tv_sec as _, it.tv_usec as u32 * 1000);
        Self {
            at: Instant::now(),
            run_time: time(usage.ru_utime) + time(usage.ru_stime),
            preemptions: usage.ru_nivcsw as u32,
            sleeps: usage.ru_nvcsw as u32,
        }
    }

    /// Whether others had the core for a third of the time, a slice at a go. Time that the thread
    /// slept would look the same.
    fn was_crowded_since(&self, earlier: &Self) -> bool {
        let passed = self.at - earlier.at;
        let lost = passed.saturating_sub(self.run_time.saturating_sub(earlier.run_time));
        let preemptions = self.preemptions.wrapping_sub(earlier.preemptions);
        self.sleeps == earlier.sleeps
            && preemptions >= 2
            && lost > passed / 3
            && lost / preemptions > SLICE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_slices_lost_again_and_again_are_a_crowd() {
        let earlier = Usage::now();
        let is_crowded = |run_ms, preemptions, sleeps| {
            let later = Usage {
                at: earlier.at + WINDOW,
                run_time: earlier.run_time + Duration::from_millis(run_ms),
                preemptions: earlier.preemptions + preemptions,
                sleeps: earlier.sleeps + sleeps,
            };
            later.was_crowded_since(&earlier)
        };
        assert!(is_crowded(5, 2, 0) && is_crowded(10, 4, 0));
        assert!(!is_crowded(5, 3000, 0), "yields that work");
        assert!(!is_crowded(18, 2, 0), "a daemon");
        assert!(!is_crowded(5, 1, 0), "one interruption");
        assert!(!is_crowded(5, 2, 1), "its own sleep");
    }
}
