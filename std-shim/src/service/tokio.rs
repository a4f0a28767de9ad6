//! A node's work, done by a task of tokio.

use std::future::poll_fn;
use std::os::fd::{AsRawFd, OwnedFd};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use cambric_core::{Error, Instant, Wait};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::Handle;

use super::Node;
use super::hub::Hub;
use crate::clock;
use crate::wait::alarm;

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
        let descriptor = hub.descriptor.ok_or(Error::Unsupported("waiting on this device"))?;
        #[allow(deprecated, reason = "it is sound for an OwnedFd, and older tokios have no other")]
        let signal = AsyncFd::with_interest(alarm::duplicate(descriptor)?, Interest::READABLE)
            .map_err(|error| Error::Device {
                what: "tokio cannot watch the device's descriptor",
                code: error.raw_os_error().unwrap_or(0),
            })?;
        let timer = tokio::time::sleep(LONGEST_SLEEP);
        if !std::mem::replace(&mut hub.lock().attendants.has_background, true) {
            runtime.spawn(Task { hub: hub.clone(), signal }.run(timer));
        }
        Ok(())
    }
}

struct Task {
    hub: Arc<Hub>,
    signal: AsyncFd<OwnedFd>,
}

impl Task {
    async fn run(self, timer: tokio::time::Sleep) {
        let mut timer = pin!(timer);
        let mut turn_or_sleep = |context: &mut Context<'_>| {
            let Some(wait) = self.turn(context) else { return Poll::Ready(false) };
            let Wait::Until(time) = wait else { return Poll::Ready(true) };
            let left = time.since(clock::precise()).min(LONGEST_SLEEP);
            timer.as_mut().reset(tokio::time::Instant::now() + left);
            match self.is_signalled(context) || timer.as_mut().poll(context).is_ready() {
                true => Poll::Ready(true),
                false => Poll::Pending,
            }
        };
        while poll_fn(&mut turn_or_sleep).await {
            tokio::task::yield_now().await;
        }
    }

    fn turn(&self, context: &Context<'_>) -> Option<Wait> {
        let mut state = self.hub.lock();
        if state.is_closed {
            return None;
        }
        state.attendants.task = None;
        let wait = state.turn(true);
        match wait {
            // The runtime may stop here, with the device unprepared for threads that sleep.
            Wait::Ready => {
                state.rouse();
                self.hub.spin(state);
            }
            Wait::Until(_) => state.attendants.task = Some(context.waker().clone()),
        }
        Some(wait)
    }

    /// If not, the task is woken when it is.
    fn is_signalled(&self, context: &mut Context<'_>) -> bool {
        while let Poll::Ready(Ok(mut readiness)) = self.signal.poll_read_ready(context) {
            readiness.clear_ready();
        }
        // tokio reports only changes, and the descriptor may never have stopped being readable.
        let mut list = [alarm::readable(self.signal.as_raw_fd())];
        alarm::sleep(&mut list, Instant::ZERO) == Ok(true)
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        let mut state = self.hub.lock();
        state.attendants.has_background = false;
        state.hand_over();
    }
}
