//! A node's work, done by a task of tokio.

use std::future::poll_fn;
use std::mem;
use std::os::fd::{AsRawFd, OwnedFd};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use cambric_core::{Error, Instant};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::Handle;
use tokio::time::Sleep;

use super::Node;
use super::hub::Hub;
use super::state::State;
use crate::wait::alarm::{self, Woken};
use crate::{Waiter, clock};

const LONGEST_SLEEP: Duration = Duration::from_secs(86_400);

impl Node {
    /// Has a task of the current tokio runtime do the node's work, which saves a wake-up from
    /// another thread for every message. It does nothing if a thread or a task already does the
    /// work. If the runtime ends first, a thread takes over when a future next waits.
    ///
    /// # Panics
    /// As tokio's sockets and timers do, if the runtime was built without I/O or time.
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
        #[allow(deprecated, reason = "it is sound for an OwnedFd, and older tokios have no other")]
        let signal = AsyncFd::with_interest(descriptor, Interest::READABLE).map_err(|error| {
            Error::Device {
                what: "tokio cannot watch the device's descriptor",
                code: error.raw_os_error().unwrap_or(0),
            }
        })?;
        let timer = tokio::time::sleep(LONGEST_SLEEP);
        if !mem::replace(&mut hub.lock()?.pollers.has_background, true) {
            runtime.spawn(
                Task { hub: hub.clone(), signal, waiter: Waiter::new(), must_poll: true }
                    .run(timer),
            );
        }
        Ok(())
    }
}

struct Task {
    hub: Arc<Hub>,
    signal: AsyncFd<OwnedFd>,
    waiter: Waiter,
    /// Otherwise, once the spin is over, it polls only if the descriptor says so. That saves a
    /// system call each time that another task has used the node.
    must_poll: bool,
}

enum Next {
    Spin,
    SleepUntil(Instant),
    End,
}

impl Task {
    async fn run(mut self, timer: Sleep) {
        let mut timer = pin!(timer);
        let mut rings_at = Instant::NEVER;
        self.waiter.begin(Duration::MAX);
        let mut round_or_sleep = |context: &mut Context<'_>| {
            let time = match self.round(context) {
                Next::Spin => return Poll::Ready(true),
                Next::SleepUntil(time) => time,
                Next::End => return Poll::Ready(false),
            };
            // A timer that rings early costs less than setting it for every sleep.
            if time < rings_at || timer.is_elapsed() {
                let left = time.since(clock::precise()).min(LONGEST_SLEEP);
                timer.as_mut().reset(tokio::time::Instant::now() + left);
                rings_at = time;
            }
            self.must_poll = self.is_readable() || timer.as_mut().poll(context).is_ready();
            if self.must_poll { Poll::Ready(true) } else { Poll::Pending }
        };
        while poll_fn(&mut round_or_sleep).await {
            tokio::task::yield_now().await;
        }
    }

    fn round(&mut self, context: &mut Context<'_>) -> Next {
        let is_signalled = self.take_signal(context);
        let Some(mut state) = self.hub.lock().ok().filter(|state| !state.is_closed()) else {
            return Next::End;
        };
        state.pollers.task = None;
        self.waiter.read_clock();
        self.waiter.wake_by(Instant::ZERO);
        state.pollers.spin_if_stirred(&mut self.waiter);
        if self.must_poll || is_signalled || self.waiter.is_spinning() {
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
        drop(state);
        if !has_woken_tasks {
            self.waiter.spin_once();
        }
        Next::Spin
    }

    /// Whether the descriptor has turned readable. The task is woken when it next does.
    fn take_signal(&self, context: &mut Context<'_>) -> bool {
        let mut is_signalled = false;
        while let Poll::Ready(Ok(mut readiness)) = self.signal.poll_read_ready(context) {
            readiness.clear_ready();
            is_signalled = true;
        }
        is_signalled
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
