//! One posted operation, as its caller sees it. The domain owns the buffer, so dropping or
//! forgetting a future frees nothing that a device may be using.

use std::mem;
use std::sync::Arc;
use std::task::{Poll, Waker, ready};
use std::time::Duration;

use cambric_core::{Buffer, Completion, Endpoint, Error, Operation, Options, Refused};

use super::driver::Driver;
use super::hub::Hub;
use crate::{Domain, clock};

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

/// Posts an operation unless it is `running`, and yields its completion.
#[inline]
fn advance(
    driver: &mut Driver,
    running: &mut Option<Operation>,
    buffer: &mut Buffer,
    post: impl FnOnce(&mut Domain, Endpoint, Buffer) -> Result<Operation, Refused>,
    waker: Option<&Waker>,
) -> Poll<Result<Completion, Error>> {
    let operation = match *running {
        Some(operation) => operation,
        None => {
            let operation = ready!(try_post(driver, buffer, post, waker))?;
            if let Some(completion) = driver.finished_at_once(operation) {
                return Poll::Ready(Ok(completion));
            }
            driver.keep_for_caller(operation);
            *running.insert(operation)
        }
    };
    let completion = ready!(driver.poll_operation(operation, waker));
    *running = None;
    Poll::Ready(Ok(completion))
}

/// Posts, as soon as that is not refused as busy, and waits. Dropping the future ends the
/// operation. `note` sees the completion, whose buffer is then handed back.
pub(super) async fn run(
    hub: &Arc<Hub>,
    mut buffer: Buffer,
    mut post: impl FnMut(&mut Domain, Endpoint, Buffer) -> Result<Operation, Refused>,
    mut note: impl FnMut(Completion),
) -> Result<Buffer, Refused> {
    let mut running = hub.holding(|state, operation| state.driver.give_up(operation));
    let finished = hub.wait(|state, waker| {
        let polled =
            advance(&mut state.driver, &mut running.held, &mut buffer, &mut post, Some(waker));
        let mut completion = ready!(polled)?;
        mem::swap(&mut buffer, &mut completion.buffer);
        let result = completion.result;
        note(completion);
        Poll::Ready(result)
    });
    let result = finished.await;
    // Not before the post, which would change the order of messages.
    hub.take_turns().await;
    match result {
        Ok(()) => Ok(buffer),
        Err(error) => Err(Refused { error, buffer }),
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
    let options = Options::new().deadline(deadline);
    let (mut running, mut is_retry) = (None, false);
    hub.block(Duration::MAX, |state, waker| {
        if running.is_none() {
            if mem::replace(&mut is_retry, true) && clock::precise() >= deadline {
                return Poll::Ready(Err(Error::TimedOut));
            }
            state.pollers.reserve_seat()?;
        }
        let post = |domain: &mut _, endpoint, buffer| post(domain, endpoint, buffer, options);
        advance(&mut state.driver, &mut running, &mut buffer, post, waker).map(|done| done?.result)
    })
}
