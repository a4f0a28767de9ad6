//! Polling that does not hog a core.
//!
//! A yield reaches only the threads of the caller's own scheduling group, and some launchers give
//! each rank a session, and with it a group, of its own. A thread that keeps losing its core for
//! whole time slices therefore naps instead.

use std::cell::RefCell;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// With a core to itself, a caller pays for two system calls in this many idle polls.
const MOST_POLLS: u32 = 1024;
/// A thread judges its share of the core over this long.
const WINDOW: Duration = Duration::from_millis(20);
/// Others who take the core for longer than this have not given it back of their own accord.
const SLICE: Duration = Duration::from_micros(500);
/// Running this long between naps bounds what they cost a caller who computes between polls.
const AWAKE: Duration = Duration::from_micros(10);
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
    at: Duration,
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
    Napping(Naps),
}

#[derive(Clone, Copy)]
struct Naps {
    until: Duration,
    /// When it last looked at the traffic, and what that was.
    looked: Duration,
    traffic: u64,
}

fn clock() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}

/// All on a host stop napping at once. A rank that tried yielding again while the others napped
/// would find the core free, and keep it.
fn next_second(now: Duration) -> Duration {
    Duration::from_secs(now.as_secs() + 1)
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

    /// `traffic` gives a number that changes with each packet.
    pub(crate) fn give_way(&self, traffic: impl FnOnce() -> u64) {
        thread_local! {
            static MANNER: RefCell<Manner> = Manner::afresh().into();
        }
        let interval = MANNER.with_borrow_mut(|manner| match *manner {
            Manner::Yielding { since, preemptions } => self.yield_core(manner, since, preemptions),
            Manner::Napping(ref mut naps) => {
                match clock() {
                    now if now < naps.until => naps.take_if_due(now, traffic),
                    _ => *manner = Manner::afresh(),
                }
                POLLS_WHILE_NAPPING
            }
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
            true => {
                Manner::Napping(Naps { until: next_second(now.at), looked: now.at, traffic: 0 })
            }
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

impl Naps {
    /// A thread whose peers are running on other cores stays awake while their packets come.
    fn take_if_due(&mut self, now: Duration, traffic: impl FnOnce() -> u64) {
        if now - self.looked >= AWAKE {
            let earlier = std::mem::replace(&mut self.traffic, traffic());
            if self.traffic == earlier {
                // The timer's slack makes it about 50 µs.
                thread::sleep(Duration::from_micros(1));
            }
            self.looked = clock();
        }
    }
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
            at: clock(),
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
