//! One posted operation, as its caller sees it. The node owns the buffer, so dropping or
//! forgetting a future frees nothing that a device may be using.

use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use cambric_core::{
    Buffer, Completion, Endpoint, Error, Operation, OperationKind, Options, Refused,
};

use super::driver::{Caller, Driver, Outcome, Stage};
use super::hub::Hub;
use super::outbox::Outgoing;
use super::pending::Intent;
use crate::{Domain, clock};

pub(super) enum Started {
    Posted(Operation),
    /// A limit holds it up.
    HeldUp(Caller),
}

/// An operation that has yet to be posted.
pub(super) trait Start {
    /// Takes `buffer`, unless it fails or is left [busy](Stage::Busy).
    fn start(
        &mut self,
        driver: &mut Driver,
        buffer: &mut Buffer,
        waker: Option<&Waker>,
    ) -> Result<Started, Error>;

    fn intent(&self) -> Option<Intent>;
}

/// Any call that posts. It is made again while it is refused as busy.
pub(super) struct Post<F> {
    intent: Option<Intent>,
    post: F,
}

impl<F: FnMut(&mut Domain, Endpoint, Buffer) -> Result<Operation, Refused>> Post<F> {
    pub(super) fn new(intent: impl Into<Option<Intent>>, post: F) -> Self {
        Self { intent: intent.into(), post }
    }
}

impl<F: FnMut(&mut Domain, Endpoint, Buffer) -> Result<Operation, Refused>> Start for Post<F> {
    fn start(
        &mut self,
        driver: &mut Driver,
        buffer: &mut Buffer,
        waker: Option<&Waker>,
    ) -> Result<Started, Error> {
        match try_post(driver, buffer, &mut self.post, waker) {
            Poll::Ready(posted) => posted.map(Started::Posted),
            Poll::Pending => Ok(Started::HeldUp(driver.add_caller(Stage::Busy))),
        }
    }

    fn intent(&self) -> Option<Intent> {
        self.intent
    }
}

impl Start for Outgoing {
    #[inline]
    fn start(
        &mut self,
        driver: &mut Driver,
        buffer: &mut Buffer,
        _: Option<&Waker>,
    ) -> Result<Started, Error> {
        let mut bytes = mem::take(buffer);
        if !driver.holds_sends_to(self.to) {
            match driver.send(self, bytes) {
                Ok(operation) => return Ok(Started::Posted(operation)),
                Err(Refused { error: Error::Busy(_), buffer }) => bytes = buffer,
                Err(refused) => {
                    *buffer = refused.buffer;
                    return Err(refused.error);
                }
            }
        }
        Ok(Started::HeldUp(driver.hold_send(*self, bytes)))
    }

    fn intent(&self) -> Option<Intent> {
        Some(Intent::new(OperationKind::Send, self.to).tagged(self.tag))
    }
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

struct Progress<S> {
    operation: S,
    buffer: Buffer,
    /// It is set from the start to the end, unless those are one step.
    caller: Option<Caller>,
}

impl<S: Start> Progress<S> {
    /// `keep` makes the value of a success.
    #[inline]
    fn advance<T>(
        &mut self,
        driver: &mut Driver,
        waker: Option<&Waker>,
        keep: impl Fn(Completion) -> T,
    ) -> Poll<Result<T, Refused>> {
        let conclude = |completion: Completion| match completion.result {
            Ok(()) => Ok(keep(completion)),
            Err(error) => Err(Refused { error, buffer: completion.buffer }),
        };
        if let Some(busy) = self.caller.take_if(|it| matches!(driver.stage_of(*it), Stage::Busy)) {
            driver.remove_caller(busy);
        }
        if self.caller.is_none() {
            let caller = match self.operation.start(driver, &mut self.buffer, waker) {
                Ok(Started::Posted(operation)) => {
                    match driver.finished_at_once(operation, conclude) {
                        Some(result) => return Poll::Ready(result),
                        None => driver.await_operation(operation),
                    }
                }
                Ok(Started::HeldUp(caller)) => caller,
                Err(error) => return Poll::Ready(Err(self.refuse(error))),
            };
            driver.set_intent(caller, self.operation.intent());
            self.caller = Some(caller);
        }
        self.poll_caller(driver, waker).map(|outcome| outcome.and_then(conclude))
    }

    #[inline(never)]
    fn poll_caller(&mut self, driver: &mut Driver, waker: Option<&Waker>) -> Poll<Outcome> {
        let polled = driver.poll_caller(self.caller.expect("it has started"), waker);
        self.caller.take_if(|_| polled.is_ready());
        polled
    }

    fn refuse(&mut self, error: Error) -> Refused {
        Refused { error, buffer: mem::take(&mut self.buffer) }
    }
}

/// The future of one operation. Dropping it ends that.
pub(super) struct Running<'a, S, F, T> {
    hub: &'a Arc<Hub>,
    progress: Progress<S>,
    keep: F,
    /// Its value, while it lets other tasks run.
    withheld: Option<Box<Result<T, Refused>>>,
}

impl<'a, S, F: Fn(Completion) -> T, T> Running<'a, S, F, T> {
    pub(super) fn new(hub: &'a Arc<Hub>, operation: S, buffer: Buffer, keep: F) -> Self {
        Self { hub, progress: Progress { operation, buffer, caller: None }, keep, withheld: None }
    }
}

impl<S, F, T> Unpin for Running<'_, S, F, T> {}

impl<S: Start, F: Fn(Completion) -> T, T> Future for Running<'_, S, F, T> {
    type Output = Result<T, Refused>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { hub, progress, keep, withheld } = &mut *self;
        if let Some(result) = withheld.take() {
            return Poll::Ready(*result);
        }
        let is_turn_over = hub.is_turn_over();
        let mut state = hub.lock().map_err(|error| progress.refuse(error))?;
        match progress.advance(&mut state.driver, Some(context.waker()), &*keep) {
            Poll::Pending => {
                hub.see_to_progress(&mut state).map_err(|error| progress.refuse(error))?;
            }
            // Not before the post, which would change the order of messages.
            Poll::Ready(result) if is_turn_over => {
                *withheld = Some(Box::new(result));
                state.driver.deferred.wakers.push(context.waker().clone());
            }
            ready => return ready,
        }
        Poll::Pending
    }
}

impl<S, F, T> Drop for Running<'_, S, F, T> {
    #[inline]
    fn drop(&mut self) {
        if let Some(caller) = self.progress.caller {
            remove_caller(self.hub, caller);
        }
    }
}

#[cold]
fn remove_caller(hub: &Hub, caller: Caller) {
    if let Ok(mut state) = hub.lock() {
        state.driver.remove_caller(caller);
    }
}

/// Runs an operation on this thread, and returns only once its buffer has come back and has been
/// dropped. So it is the engine that keeps the timeout, through the options that `with` is given.
pub(super) fn block_until_returned<S: Start>(
    hub: &Hub,
    buffer: Buffer,
    timeout: Duration,
    with: impl FnOnce(Options) -> S,
) -> Result<(), Error> {
    let deadline = clock::precise() + timeout;
    let operation = with(Options::new().deadline(deadline));
    let (mut progress, mut is_retry) = (Progress { operation, buffer, caller: None }, false);
    hub.block(hub.lock()?, Duration::MAX, |state, waker| {
        let driver = &mut state.driver;
        if progress.caller.is_none_or(|it| driver.is_held_up(it)) {
            if mem::replace(&mut is_retry, true) && clock::precise() >= deadline {
                progress.caller.take().inspect(|&held| driver.remove_caller(held));
                return Poll::Ready(Err(Error::TimedOut));
            }
            if progress.caller.is_none() {
                state.pollers.reserve_seat()?;
            }
        }
        let polled = progress.advance(driver, waker, drop);
        if progress.caller.is_some_and(|it| driver.is_held_up(it)) {
            return driver.retry_later(waker);
        }
        polled.map_err(Error::from)
    })
}
