//! The thread that stands in for a link's owner, and what the two share.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{mem, thread};

use cambric_hal::{Error, Instant, Wait};
use rustix::event::{EventfdFlags, eventfd};
use spin::mutex::SpinMutex;

use super::Tend;
use crate::clock;
use crate::device::exit::Drain;
use crate::device::signals::{self, Signals};
use crate::memory::fork::Descriptor;
use crate::wait::alarm::{self, Timer, readable};

/// How long a packet may wait for others. The thread has the rest of 200 µs to wake and send it.
const LONGEST_HOLD: Duration = Duration::from_micros(100);
/// A timer that is nearer than this is put off, so that it does not cut a stream of bursts short.
const SHORTEST_HOLD: Duration = Duration::from_micros(30);
/// The thread looks this often whether the owner still polls: soon after a burst, then more rarely.
const FIRST_TICK: Duration = Duration::from_millis(1);
const TICK: Duration = Duration::from_millis(20);
/// How soon it tries again when packets wait and the owner is inside a call.
const RETRY: Duration = Duration::from_micros(20);

pub(super) struct Keeper<L> {
    pub(super) state: SpinMutex<State<L>>,
    /// Whether packets have been held back since the owner last polled or flushed.
    is_holding: AtomicBool,
    is_dismissed: AtomicBool,
    /// Wakes the thread. While the owner keeps putting it off, the thread costs nothing.
    timer: Timer,
    /// Wakes it while it rests. An owner that is back takes the link's descriptor out, so that the
    /// answer to its first packet does not wake the thread too.
    arrivals: Signals,
    /// Wakes an owner whose packets the thread has taken.
    bell: Descriptor,
}

pub(super) struct State<L> {
    pub(super) link: L,
    /// The time of the last poll, until the thread has noticed it.
    polled: Option<Instant>,
    /// The last poll that it has noticed, by the owner's clock and by ours.
    noticed: (Instant, Instant),
    timer_due: Instant,
    has_rung: bool,
    /// Whether the thread has stopped ticking.
    is_resting: bool,
    /// What is in `arrivals`.
    watched: Option<i32>,
}

impl<L> State<L> {
    /// The owner's clock is not ours to read, so time is counted on from its last poll. Returns
    /// whether there has been one since the last call, too.
    pub(super) fn read_clock(&mut self) -> (Instant, bool) {
        let now = clock::precise();
        let polled = self.polled.take().inspect(|&polled| self.noticed = (polled, now));
        (self.noticed.0 + now.since(self.noticed.1), polled.is_some())
    }
}

impl<L> Keeper<L> {
    pub(super) fn new(link: L) -> Result<Self, Error> {
        let bell = || eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let state = State {
            link,
            polled: None,
            noticed: (Instant::ZERO, clock::precise()),
            timer_due: Instant::ZERO,
            has_rung: false,
            is_resting: false,
            watched: None,
        };
        Ok(Self {
            state: SpinMutex::new(state),
            is_holding: AtomicBool::new(false),
            is_dismissed: AtomicBool::new(false),
            timer: Timer::new()?,
            arrivals: Signals::new()?,
            bell: Descriptor::open(bell).map_err(signals::failure)?,
        })
    }

    pub(super) fn bell(&self) -> i32 {
        self.bell.as_fd().as_raw_fd()
    }

    /// Has `arrivals` watch this descriptor alone, and says whether it does.
    fn watch(&self, state: &mut State<L>, descriptor: Option<i32>) -> bool {
        if state.watched != descriptor {
            state.watched.inspect(|&it| self.arrivals.remove(it));
            state.watched = self.arrivals.add(descriptor).ok().and(descriptor);
        }
        state.watched == descriptor
    }

    /// Any use of the link may leave something to tend, and so ends the thread's rest. This comes
    /// after the use, so that a packet is on its way meanwhile.
    #[inline]
    pub(super) fn note_use(&self, state: &mut State<L>) {
        if state.is_resting {
            self.end_rest(state);
        }
    }

    #[cold]
    fn end_rest(&self, state: &mut State<L>) {
        state.is_resting = false;
        state.timer_due = Instant::ZERO;
        self.watch(state, None);
        self.timer.ring_in(TICK);
    }

    /// A packet waits for the owner's next poll, which may never come.
    #[inline]
    pub(super) fn note_hold(&self, state: &mut State<L>) {
        if !self.is_holding.load(Ordering::Relaxed) {
            self.is_holding.store(true, Ordering::SeqCst);
            let now = clock::precise();
            if state.timer_due < now + SHORTEST_HOLD {
                state.timer_due = now + LONGEST_HOLD;
                self.timer.ring_in(LONGEST_HOLD);
            }
        }
    }

    #[inline]
    pub(super) fn note_flush(&self) {
        self.is_holding.store(false, Ordering::Relaxed);
    }

    #[inline]
    pub(super) fn note_poll(&self, state: &mut State<L>, now: Instant) {
        state.polled = Some(now);
        self.note_flush();
    }

    /// The link itself says whether there is news, so the bell need not. An owner that only polls
    /// never pays for silencing it.
    pub(super) fn note_wait(&self, state: &mut State<L>) {
        if mem::take(&mut state.has_rung) {
            let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        }
        self.note_flush();
    }

    pub(super) fn dismiss(&self) {
        self.is_dismissed.store(true, Ordering::SeqCst);
        self.timer.ring_in(Duration::ZERO);
    }
}

impl<L: Tend> Keeper<L> {
    /// The thread's work, until it is dismissed.
    pub(super) fn run(&self) {
        crate::thread::ask_for_short_turns();
        let _helper = crate::memory::watch::Helper::enter();
        let mut tick = TICK;
        let (mut time, mut is_resting) = (tick, false);
        while !self.is_dismissed.load(Ordering::SeqCst) {
            let has_expired = self.sleep(time, is_resting);
            tick = if has_expired { FIRST_TICK } else { TICK.min(4 * tick) };
            (time, is_resting) = match self.state.try_lock() {
                Some(mut state) => {
                    let rest = self.look(&mut state);
                    state.is_resting =
                        self.watch(&mut state, rest.and_then(|it| it.1)) && rest.is_some();
                    (rest.filter(|_| state.is_resting).map_or(tick, |it| it.0), state.is_resting)
                }
                None if self.is_holding.load(Ordering::SeqCst) => (RETRY, false),
                None => (tick, false),
            };
        }
    }

    /// Returns whether the timer ended the sleep.
    fn sleep(&self, time: Duration, is_resting: bool) -> bool {
        let arrivals = if is_resting { self.arrivals.descriptor() } else { -1 };
        let mut list = [self.timer.as_raw_fd(), arrivals].map(readable);
        if alarm::sleep(&mut list, clock::precise() + time).is_err() {
            thread::sleep(time.min(FIRST_TICK));
        }
        list[0].revents != 0 && self.timer.clear()
    }

    /// Tends the link if its owner is away, and returns how long to rest then, and on what.
    fn look(&self, state: &mut State<L>) -> Option<(Duration, Option<i32>)> {
        let (now, has_polled) = state.read_clock();
        if self.is_holding.swap(false, Ordering::SeqCst) {
            state.link.flush();
        } else if has_polled {
            return None;
        }
        // What the link winds down for a rest takes a second turn, or else falls to the owner.
        (0..2).find_map(|_| {
            if state.link.tend(now) && !state.has_rung {
                state.has_rung = rustix::io::write(&self.bell, &1_u64.to_ne_bytes()).is_ok();
            }
            let (Wait::Until(due), descriptor) = state.link.prepare_rest() else { return None };
            Some((due.since(now).max(RETRY), descriptor))
        })
    }
}

impl<L: Tend + Send> Drain for Keeper<L> {
    fn drain(&self) -> bool {
        self.state.try_lock().is_some_and(|mut state| {
            let (now, _) = state.read_clock();
            state.link.tend(now);
            state.link.is_drained()
        })
    }
}
