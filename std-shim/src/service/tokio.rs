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
            runtime.spawn(Task { hub: hub.clone(), signal, waiter: Waiter::new() }.run(timer));
        }
        Ok(())
    }
}

struct Task {
    hub: Arc<Hub>,
    signal: AsyncFd<OwnedFd>,
    waiter: Waiter,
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
            match self.is_signalled(context) || timer.as_mut().poll(context).is_ready() {
                true => Poll::Ready(true),
                false => Poll::Pending,
            }
        };
        while poll_fn(&mut round_or_sleep).await {
            tokio::task::yield_now().await;
        }
    }

    fn round(&mut self, context: &Context<'_>) -> Next {
        let Some(mut state) = self.hub.lock().ok().filter(|state| !state.is_closed()) else {
            return Next::End;
        };
        state.pollers.task = None;
        self.waiter.read_clock();
        state.poll(&mut self.waiter);
        state.prepare(&mut self.waiter);
        if let Some(time) = self.waiter.planned_sleep() {
            state.pollers.task = Some(context.waker().clone());
            return Next::SleepUntil(time);
        }
        let State { pollers, driver, .. } = &mut *state;
        // The runtime may stop here, with the device unprepared for threads that sleep.
        pollers.rouse_thread(&mut driver.deferred);
        let has_woken_tasks = !driver.deferred.wakers.is_empty();
        drop(state);
        if !has_woken_tasks {
            self.waiter.spin_once();
        }
        Next::Spin
    }

    /// If not, the task is woken when it is.
    fn is_signalled(&self, context: &mut Context<'_>) -> bool {
        while let Poll::Ready(Ok(mut readiness)) = self.signal.poll_read_ready(context) {
            readiness.clear_ready();
        }
        // tokio reports only changes, and the descriptor may never have stopped being readable.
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
