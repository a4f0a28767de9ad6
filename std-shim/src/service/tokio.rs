//! A node's work, done by a task of tokio.

use std::future::poll_fn;
use std::mem;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use cambric_core::{Error, Instant};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::Handle;

use super::Node;
use super::hub::Hub;
use super::state::State;
use crate::Waiter;
use crate::wait::alarm::{self, Timer, Woken};

/// How long the task spins before the runtime has a turn, which costs a system call.
const TURN: Duration = Duration::from_micros(1);
/// The timer rings at most this often. A busy link always has some deadline that is about to be put
/// off, and setting the processor's timer for each costs more than a message does.
const RING_INTERVAL: Duration = Duration::from_millis(1);

impl Node {
    /// Has a task of the current tokio runtime do the node's work, which saves a wake-up from
    /// another thread for every message. It does nothing if a thread or a task already does the
    /// work. If the runtime ends first, a thread takes over when a future next waits.
    ///
    /// # Panics
    /// As tokio's sockets do, if the runtime was built without I/O.
    pub fn progress_on_tokio(&self) -> Result<(), Error> {
        let runtime =
            Handle::try_current().map_err(|_| Error::Invalid("this is not a tokio runtime"))?;
        let hub = self.hub();
        let descriptor = {
            let state = hub.lock()?;
            state.driver.check_open()?;
            let descriptor = state.driver.domain.wait_descriptors().next();
            alarm::duplicate(descriptor.ok_or(Error::Unsupported("waiting on this device"))?)?
        };
        let (signal, timer) = (watch(descriptor)?, watch(Timer::new()?)?);
        if !mem::replace(&mut hub.lock()?.pollers.has_background, true) {
            let (hub, waiter, rings_at, rang_at) =
                (hub.clone(), Waiter::new(), Instant::NEVER, Instant::ZERO);
            runtime.spawn(
                Task { hub, signal, timer, rings_at, rang_at, waiter, must_poll: true }.run(),
            );
        }
        Ok(())
    }
}

fn watch<T: AsRawFd>(descriptor: T) -> Result<AsyncFd<T>, Error> {
    #[allow(deprecated, reason = "it is sound for an owner, and older tokios have no other")]
    AsyncFd::with_interest(descriptor, Interest::READABLE).map_err(|error| Error::Device {
        what: "tokio cannot watch a node's descriptors",
        code: error.raw_os_error().unwrap_or(0),
    })
}

/// Whether a descriptor has turned readable. The task is woken when it next does.
fn take_signal(descriptor: &AsyncFd<impl AsRawFd>, context: &mut Context<'_>) -> bool {
    let mut is_signalled = false;
    while let Poll::Ready(Ok(mut readiness)) = descriptor.poll_read_ready(context) {
        readiness.clear_ready();
        is_signalled = true;
    }
    is_signalled
}

struct Task {
    hub: Arc<Hub>,
    signal: AsyncFd<OwnedFd>,
    /// With one of tokio's, the runtime would set the processor's timer for each of its sleeps.
    timer: AsyncFd<Timer>,
    rings_at: Instant,
    rang_at: Instant,
    waiter: Waiter,
    /// Otherwise, once the spin is over, it polls only if a descriptor says so. That saves a
    /// system call each time that another task has used the node.
    must_poll: bool,
}

enum Next {
    Spin,
    Yield,
    SleepUntil(Instant),
    End,
}

impl Task {
    async fn run(mut self) {
        self.waiter.begin(Duration::MAX);
        while poll_fn(|context| self.turn(context)).await {
            tokio::task::yield_now().await;
        }
    }

    /// Works or sleeps until others are to have a turn, and says whether the node is still open.
    fn turn(&mut self, context: &mut Context<'_>) -> Poll<bool> {
        self.waiter.read_clock();
        let start = self.waiter.now();
        self.must_poll |= take_signal(&self.signal, context);
        if take_signal(&self.timer, context) {
            (self.rings_at, self.rang_at, self.must_poll) = (Instant::NEVER, start, true);
        }
        let time = loop {
            match self.round(context) {
                Next::Spin if self.waiter.now() < start + TURN && !self.waiter.spin_once() => {
                    self.waiter.read_clock();
                }
                Next::Spin | Next::Yield => return Poll::Ready(true),
                Next::SleepUntil(time) => break time.max(self.rang_at + RING_INTERVAL),
                Next::End => return Poll::Ready(false),
            }
        };
        // A timer that rings early costs less than setting it for every sleep.
        if time < self.rings_at {
            self.timer.get_ref().ring_in(time.since(self.waiter.now()));
            self.rings_at = time;
        }
        self.must_poll = self.is_readable();
        if self.must_poll { Poll::Ready(true) } else { Poll::Pending }
    }

    fn round(&mut self, context: &mut Context<'_>) -> Next {
        let Some(mut state) = self.hub.lock().ok().filter(|state| !state.is_closed()) else {
            return Next::End;
        };
        state.pollers.task = None;
        self.waiter.wake_by(Instant::ZERO);
        state.pollers.spin_if_stirred(&mut self.waiter);
        if self.must_poll || self.waiter.is_spinning() {
            state.poll(&mut self.waiter);
        }
        // Tasks that were woken go first: an answer of theirs can carry what a sleep would flush.
        let has_woken_tasks = !state.driver.deferred.wakers.is_empty();
        self.must_poll = !has_woken_tasks;
        if !has_woken_tasks {
            state.prepare(&mut self.waiter);
        }
        if let Some(time) = self.waiter.planned_sleep() {
            state.pollers.task = Some(context.waker().clone());
            return Next::SleepUntil(time);
        }
        let State { pollers, driver, .. } = &mut *state;
        // The runtime may stop here, with the device unprepared for threads that sleep.
        pollers.rouse_thread(&mut driver.deferred);
        if driver.deferred.wakers.is_empty() { Next::Spin } else { Next::Yield }
    }

    /// tokio reports only changes, and the descriptor may never have stopped being readable.
    fn is_readable(&self) -> bool {
        let mut list = [alarm::readable(self.signal.as_raw_fd())];
        alarm::sleep(&mut list, Instant::ZERO) == Ok(Woken::Descriptor)
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        let Ok(mut state) = self.hub.lock() else { return };
        state.pollers.has_background = false;
        state.hand_over();
    }
}
