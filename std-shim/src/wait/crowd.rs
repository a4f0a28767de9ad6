//! Giving way, for a thread that polls in a loop of its own and so cannot be put to sleep.
//!
//! A yield reaches only the threads of the caller's own scheduling group, and some launchers give
//! each rank or host a session, and with it a group. A thread that keeps losing its core for whole
//! time slices therefore naps instead.

use std::time::Duration;
use std::{mem, thread};

use cambric_core::Instant;

use super::spin::{SLICE, Spin};
use crate::clock;

/// With a core to itself, a caller pays for a system call in this many idle polls.
const MOST_POLLS: u32 = 1024;
/// A thread judges its share of the core over this long.
const WINDOW: Duration = Duration::from_millis(20);
/// Running this long between naps bounds what they cost a caller who computes between polls.
const AWAKE: Duration = Duration::from_micros(10);
/// Where others of its group take its offers, their answers may need a few turns of the core.
const AWAKE_IN_TURNS: Duration = Duration::from_micros(100);
const POLLS_WHILE_NAPPING: u32 = 8;

#[derive(Debug, Default)]
pub(super) struct Crowd {
    /// When it last gave way, and the polls that it then allowed.
    looked: Instant,
    polls: u32,
    /// The start of the window, and the times since that it was away for more than a slice.
    since: Usage,
    absences: u32,
    absent: Duration,
    /// How many of the window's offers were taken and soon given back, and whether that was usual.
    turns: u32,
    takes_turns: bool,
    preemptions: u32,
    naps_until: Instant,
    /// When it last looked at the progress, and what that was.
    checked: Instant,
    progress: u64,
}

impl Crowd {
    /// See [`Waiter::give_way`](super::Waiter::give_way).
    pub(super) fn give_way(&mut self, spin: &mut Spin, progress: impl FnOnce() -> u64) -> u32 {
        if self.looked < self.naps_until {
            self.nap_if_due(progress);
            if !self.takes_turns {
                return POLLS_WHILE_NAPPING;
            }
        }
        spin.give_way();
        let is_taken = spin.is_shared && self.confirm_turn();
        let away = spin.offered.since(mem::replace(&mut self.looked, spin.offered));
        if away > SLICE && self.note_absence(away, Usage::now) {
            // All on a host stop napping at once. One that tried yielding again while the others
            // napped would find the core free, and keep it.
            self.naps_until = Instant::from_nanos(self.looked.as_nanos().next_multiple_of(1 << 30));
        }
        self.polls = if is_taken { 0 } else { (2 * self.polls + 1).min(MOST_POLLS) };
        self.polls
    }

    /// Where system calls are slow, every offer seems taken. So the kernel is asked now and then.
    fn confirm_turn(&mut self) -> bool {
        let is_taken = self.polls == 0 && !self.turns.is_multiple_of(16)
            || mem::replace(&mut self.preemptions, Usage::now(self.looked).preemptions)
                != self.preemptions;
        self.turns = self.turns.wrapping_add(is_taken.into());
        is_taken
    }

    /// A thread whose peers are running stays awake while their packets come.
    fn nap_if_due(&mut self, progress: impl FnOnce() -> u64) {
        self.looked = clock::precise();
        if self.looked >= self.checked + if self.takes_turns { AWAKE_IN_TURNS } else { AWAKE } {
            if mem::replace(&mut self.progress, progress()) == self.progress {
                // The timer's slack makes it about 50 µs.
                thread::sleep(Duration::from_micros(1));
            }
            self.checked = clock::precise();
        }
    }

    /// Says whether others have had the core for a third of a window, a slice at a go. The thread's
    /// own work and sleep look the same, so the kernel is asked.
    fn note_absence(&mut self, away: Duration, usage: impl FnOnce(Instant) -> Usage) -> bool {
        self.absences += 1;
        self.absent += away;
        let passed = self.looked.since(self.since.at);
        if passed < WINDOW {
            return false;
        }
        let earlier = mem::replace(&mut self.since, usage(self.looked));
        let lost = passed.saturating_sub(self.since.run_time.saturating_sub(earlier.run_time));
        self.takes_turns = mem::take(&mut self.turns) > 4 * self.absences;
        let (absences, absent) = (mem::take(&mut self.absences), mem::take(&mut self.absent));
        absences >= 2 && absent.min(lost) > passed / 3 && self.since.sleeps == earlier.sleeps
    }
}

/// What the kernel has counted for this thread.
#[derive(Debug, Default)]
struct Usage {
    at: Instant,
    run_time: Duration,
    sleeps: u32,
    preemptions: u32,
}

impl Usage {
    #[allow(unsafe_code)]
    fn now(at: Instant) -> Self {
        // SAFETY: zero is valid for every field, and the call only fills them in.
        let usage = unsafe {
            let mut usage: libc::rusage = mem::zeroed();
            libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
            usage
        };
        let time = |it: libc::timeval| Duration::new(it.tv_sec as _, it.tv_usec as u32 * 1000);
        let run_time = time(usage.ru_utime) + time(usage.ru_stime);
        Self { at, run_time, sleeps: usage.ru_nvcsw as u32, preemptions: usage.ru_nivcsw as u32 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_slices_lost_again_and_again_are_a_crowd() {
        let is_crowded = |absences_ms: &[u64], run_ms, sleeps| {
            let (mut crowd, run_time) = (Crowd::default(), Duration::from_millis(run_ms));
            absences_ms.iter().any(|&away| {
                crowd.looked += WINDOW / absences_ms.len() as u32;
                crowd.note_absence(Duration::from_millis(away), |at| Usage {
                    at,
                    run_time,
                    sleeps,
                    preemptions: 0,
                })
            })
        };
        assert!(is_crowded(&[7, 8], 5, 0) && is_crowded(&[3; 4], 8, 0));
        assert!(!is_crowded(&[1, 1], 5, 0), "yields that mostly work");
        assert!(!is_crowded(&[7, 8], 19, 0), "its own work");
        assert!(!is_crowded(&[15], 5, 0), "one interruption");
        assert!(!is_crowded(&[7, 8], 5, 1), "its own sleep");
    }
}
