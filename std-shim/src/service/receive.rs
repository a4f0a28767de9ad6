//! One receive, as a future and as a blocking call.

use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use cambric_core::{Buffer, Completion, Error, Match, Operation, OperationKind, Options, Peeked};

use super::Message;
use super::backlog::Whole;
use super::driver::{Caller, Stage};
use super::hub::{Hub, Locked};
use super::inbox::{Place, WATCH_CONTEXT};
use super::memory::{Room, Slice};
use super::pollers::Poller;
use super::state::State;
use crate::clock;

/// The context of a blocking receive's own watch, which is no line's.
pub(super) const SLICE_CONTEXT: u64 = WATCH_CONTEXT | u32::MAX as u64;

pub(super) struct Receiving<'a> {
    hub: &'a Arc<Hub>,
    wanted: Match,
    spare: Vec<u8>,
    place: Option<Place>,
}

impl<'a> Receiving<'a> {
    pub(super) fn new(hub: &'a Arc<Hub>, wanted: Match, spare: Vec<u8>) -> Self {
        Self { hub, wanted, spare, place: None }
    }
}

impl Future for Receiving<'_> {
    type Output = Result<Message, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { hub, wanted, spare, place } = &mut *self;
        if place.is_none() && hub.is_turn_over() {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let mut state = hub.lock()?;
        let (inbox, driver) = state.receiving();
        let polled = inbox.poll(*wanted, place, spare, Some(context.waker()), driver)?;
        let Poll::Ready(Whole { from, tag, len }) = polled else {
            hub.see_to_progress(&mut state)?;
            return Poll::Pending;
        };
        if len > spare.len() as u64 {
            let buffer_len = spare.len() as u64;
            return Poll::Ready(Err(Error::Truncated { message_len: len, buffer_len }));
        }
        Poll::Ready(Ok(Message { from, tag, bytes: mem::take(spare) }))
    }
}

impl Drop for Receiving<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(place) = self.place {
            give_up(self.hub, place);
        }
    }
}

fn give_up(hub: &Hub, place: Place) {
    if let Ok(mut state) = hub.lock() {
        let (inbox, driver) = state.receiving();
        inbox.give_up(place, driver);
    }
}

/// A receive into a slice. While the wait is short the slice is posted ahead, and after that the
/// thread stands in line like any future.
pub(super) struct Blocking<'a> {
    hub: &'a Hub,
    wanted: Match,
    slice: Slice<'a>,
    /// Of the watch that has the slice.
    caller: Option<Caller>,
    place: Option<Place>,
}

impl<'a> Blocking<'a> {
    pub(super) fn new(hub: &'a Hub, wanted: Match, bytes: &'a mut [u8]) -> Self {
        Self { hub, wanted, slice: Slice::new(bytes), caller: None, place: None }
    }

    #[inline]
    pub(super) fn run(&mut self, timeout: Duration) -> Result<Whole, Error> {
        let mut state = self.hub.lock()?;
        let watch = self.post_ahead(&mut state);
        state.driver.engine().0.poll_at(clock::coarse());
        if let Some(watch) = watch {
            match state.driver.finished_at_once(watch, |end| self.on_watch_ended(end)) {
                Some(Ok(Some(whole))) => return Ok(whole),
                Some(Ok(None)) => {}
                Some(Err(error)) => return Err(explain(self.wanted, error, &mut state)),
                None => self.caller = Some(state.driver.await_operation(watch)),
            }
        }
        self.wait(state, timeout)
    }

    #[inline(never)]
    fn wait(&mut self, mut state: Locked<'a>, timeout: Duration) -> Result<Whole, Error> {
        state.collect();
        if let Poll::Ready(result) = self.step(&mut state, None) {
            return result;
        }
        let poller = Poller::join(self.hub, &mut state)?;
        poller.run(state, timeout, &mut |state, waker| self.step(state, waker))
    }

    /// The buffer that has the message, unless that is in the slice.
    #[inline]
    pub(super) fn take_staged(&mut self) -> Option<Buffer> {
        self.slice.take_staged()
    }

    #[inline]
    fn post_ahead(&mut self, state: &mut State) -> Option<Operation> {
        if !state.inbox.is_clear_for(self.wanted, &state.driver) {
            return None;
        }
        // Nothing may fail once a message can be in the slice.
        state.pollers.reserve_seat().ok()?;
        let ((domain, own), options) =
            (state.driver.engine(), Options::new().context(SLICE_CONTEXT));
        let posted = domain.await_message_into(own, self.wanted, self.slice.lend(), options);
        posted.map_err(|refused| self.slice.put_back(refused.buffer)).ok()
    }

    #[inline(never)]
    fn step(&mut self, state: &mut State, waker: Option<&Waker>) -> Poll<Result<Whole, Error>> {
        if waker.is_some() {
            self.cancel_watch(state);
        }
        if let Some(caller) = self.caller {
            let end = ready!(state.driver.poll_caller(caller, None)).expect("it was posted");
            self.caller = None;
            let taken = self.on_watch_ended(end).map_err(|it| explain(self.wanted, it, state));
            if let Some(result) = taken.transpose() {
                return Poll::Ready(result);
            }
        }
        let (inbox, driver) = state.receiving();
        inbox.poll(self.wanted, &mut self.place, &mut self.slice, waker, driver)
    }

    /// The slice is back once this returns.
    fn cancel_watch(&self, state: &mut State) {
        if let Some(&Stage::Posted(watch)) = self.caller.map(|it| state.driver.stage_of(it)) {
            state.driver.engine().0.cancel(watch);
            state.collect();
        }
    }

    #[inline]
    fn on_watch_ended(&mut self, end: Completion) -> Result<Option<Whole>, Error> {
        let whole = Whole::of(&Peeked::from(&end));
        self.slice.put_back(end.buffer);
        match end.result {
            Ok(()) => Ok((end.kind == OperationKind::Receive).then_some(whole)),
            Err(Error::Cancelled) => Ok(None),
            Err(error) => Err(error),
        }
    }

    #[cold]
    fn abandon(&mut self) {
        if let Some(caller) = self.caller
            && let Ok(mut state) = self.hub.lock()
        {
            self.cancel_watch(&mut state);
            if let Poll::Ready(Ok(end)) = state.driver.poll_caller(caller, None) {
                self.slice.put_back(end.buffer);
            }
        }
        self.place.inspect(|&place| give_up(self.hub, place));
    }
}

/// The error of a watch, unless a shutdown or a loss is behind it. A loss is told of only once.
#[cold]
fn explain(wanted: Match, error: Error, state: &mut State) -> Error {
    state.collect();
    state.driver.check_open().and(state.inbox.check_no_loss(wanted)).err().unwrap_or(error)
}

impl Drop for Blocking<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.caller.is_some() || self.place.is_some() {
            self.abandon();
        }
    }
}
