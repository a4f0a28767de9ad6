//! One posted operation, as its caller sees it. The domain owns the buffer, so dropping or
//! forgetting this frees nothing that a device may be using.

use std::mem;
use std::sync::Arc;
use std::task::{Poll, Waker, ready};
use std::time::Duration;

use cambric_core::{Buffer, Completion, Endpoint, Error, Operation, Options, Refused};

use super::driver::Driver;
use super::hub::Hub;
use crate::{Domain, clock};

enum Stage {
    Running(Operation),
    Done(Completion),
    Taken,
}

/// Dropping it withdraws the operation, if that can be done.
pub(super) struct Posted<'a> {
    hub: &'a Arc<Hub>,
    stage: Stage,
}

/// Posts, or leaves `buffer` where it is.
#[inline]
pub(super) fn try_post(
    driver: &mut Driver,
    buffer: &mut Buffer,
    post: impl FnOnce(&mut Domain, Endpoint, Buffer) -> Result<Operation, Refused>,
    waker: Option<&Waker>,
) -> Poll<Result<Operation, Error>> {
    let (domain, endpoint) = driver.posting()?;
    let refused = match post(domain, endpoint, mem::take(buffer)) {
        Ok(operation) => return Poll::Ready(Ok(operation)),
        Err(refused) => refused,
    };
    *buffer = refused.buffer;
    match refused.error {
        Error::Busy(_) => driver.retry_later(waker),
        error => Poll::Ready(Err(error)),
    }
}

impl Stage {
    #[inline]
    fn of(operation: Operation, driver: &mut Driver) -> Self {
        let Some(completion) = driver.finished_at_once(operation) else {
            driver.keep_for_caller(operation);
            return Self::Running(operation);
        };
        Self::Done(completion)
    }
}

impl<'a> Posted<'a> {
    /// Posts, waiting for as long as that is refused as busy.
    pub(super) async fn start(
        hub: &'a Arc<Hub>,
        mut buffer: Buffer,
        mut post: impl FnMut(&mut Domain, Endpoint, Buffer) -> Result<Operation, Refused>,
    ) -> Result<Self, Refused> {
        let posted = hub.wait(|state, waker| {
            let driver = &mut state.driver;
            try_post(driver, &mut buffer, &mut post, Some(waker)).map_ok(|it| Stage::of(it, driver))
        });
        match posted.await {
            Ok(stage) => Ok(Self { hub, stage }),
            Err(error) => Err(Refused { error, buffer }),
        }
    }

    pub(super) async fn finish(mut self) -> Result<Completion, Refused> {
        // Not before the post, which would change the order of messages.
        self.hub.take_turns().await;
        if let Stage::Running(operation) = self.stage {
            let finished = self
                .hub
                .wait(|state, waker| state.driver.poll_operation(operation, Some(waker)).map(Ok));
            let refuse = |error| Refused { error, buffer: Buffer::empty() };
            self.stage = Stage::Done(finished.await.map_err(refuse)?);
        }
        let Stage::Done(completion) = mem::replace(&mut self.stage, Stage::Taken) else {
            unreachable!("it is finished once")
        };
        match completion.result {
            Ok(()) => Ok(completion),
            Err(error) => Err(Refused { error, buffer: completion.buffer }),
        }
    }
}

impl Drop for Posted<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Stage::Running(operation) = self.stage
            && let Ok(mut state) = self.hub.lock()
        {
            state.driver.give_up(operation);
        }
    }
}

/// Runs an operation on this thread, and returns only once its buffer has come back and has been
/// dropped. So it is the engine that keeps the timeout, through the options that `post` is given.
pub(super) fn block_until_returned(
    hub: &Hub,
    mut buffer: Buffer,
    timeout: Duration,
    mut post: impl FnMut(&mut Domain, Endpoint, Buffer, Options) -> Result<Operation, Refused>,
) -> Result<(), Error> {
    let deadline = clock::precise() + timeout;
    let (mut running, mut is_retry) = (None, false);
    hub.block(Duration::MAX, |state, waker| {
        let driver = &mut state.driver;
        if let Some(operation) = running {
            return driver.poll_operation(operation, waker).map(|done| done.result);
        } else if mem::replace(&mut is_retry, true) && clock::precise() >= deadline {
            return Poll::Ready(Err(Error::TimedOut));
        }
        state.pollers.reserve_seat()?;
        let options = Options::new().deadline(deadline);
        let post = |domain: &mut _, endpoint, buffer| post(domain, endpoint, buffer, options);
        let operation = ready!(try_post(driver, &mut buffer, post, waker))?;
        if let Stage::Done(done) = Stage::of(operation, driver) {
            return Poll::Ready(done.result);
        }
        running = Some(operation);
        driver.poll_operation(operation, waker).map(|done| done.result)
    })
}
