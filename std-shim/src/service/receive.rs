//! One receive, as a future and as a blocking call.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;
use std::{mem, thread};

use cambric_core::{Buffer, Error, Match, Operation, OperationKind, Options, Peeked};

use super::Message;
use super::backlog::{Whole, is_received};
use super::driver::{Client, Stage};
use super::hub::{Hub, Locked};
use super::inbox::Place;
use super::memory::{Room, Slice, Spare};
use super::state::State;

/// A receive that is over looks ever more rarely whether a NIC has let go of its slice. That takes
/// seconds if the sender's has fallen silent.
const FIRST_RETRY: Duration = Duration::from_micros(50);
const LONGEST_RETRY: Duration = Duration::from_millis(10);

pub(super) struct Receiving<'a> {
    hub: &'a Arc<Hub>,
    wanted: Match,
    spare: Spare,
    place: Option<Place>,
}

impl<'a> Receiving<'a> {
    pub(super) fn new(hub: &'a Arc<Hub>, wanted: Match, spare: Vec<u8>) -> Self {
        Self { hub, wanted, spare: spare.into(), place: None }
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
        let State { inbox, driver, .. } = &mut *state;
        let polled = inbox.poll(*wanted, place, spare, Some(context.waker()), driver)?;
        let Poll::Ready(Whole { from, tag, len }) = polled else {
            hub.see_to_progress(&mut state)?;
            return Poll::Pending;
        };
        let buffer_len = spare.bytes.len() as u64;
        if len > buffer_len {
            return Poll::Ready(Err(Error::Truncated { message_len: len, buffer_len }));
        }
        Poll::Ready(Ok(Message { from, tag, bytes: mem::take(&mut spare.bytes) }))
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
        let State { inbox, driver, .. } = &mut *state;
        inbox.give_up(place, driver);
    }
}

/// A receive into a slice, which is posted at once unless other receives or unfinished messages wait.
///
/// A message that is arriving in the slice is in the backlog like any other, so the thread stands in
/// line for one that is whole sooner. If that comes, or the time runs out, what has arrived moves to
/// a buffer of the node's own.
pub(super) struct Blocking<'a> {
    hub: &'a Hub,
    wanted: Match,
    slice: Slice<'a>,
    place: Option<Place>,
}

impl<'a> Blocking<'a> {
    pub(super) fn new(hub: &'a Hub, wanted: Match, bytes: &'a mut [u8]) -> Self {
        Self { hub, wanted, slice: Slice::new(bytes), place: None }
    }

    #[inline]
    pub(super) fn run(&mut self, timeout: Duration) -> Result<Whole, Error> {
        let mut state = self.hub.lock()?;
        let has_unexpected = state.driver.has_unexpected();
        let watch = self.post_ahead(has_unexpected, &mut state);
        state.driver.poll_for_receive(has_unexpected && watch.is_some());
        if let Some(watch) = watch {
            if let Some(message) = state.driver.received_at_once(watch) {
                self.slice.put_back(Buffer::empty());
                return Ok(Whole::of(&message));
            }
            self.slice.leave_with(watch, &mut state.driver);
            state.inbox.slice_watch = Some(watch);
        }
        self.wait(state, timeout)
    }

    #[inline(never)]
    fn wait(&mut self, mut state: Locked<'a>, timeout: Duration) -> Result<Whole, Error> {
        state.collect();
        let hub = self.hub;
        let result = hub.block(state, timeout, |state, waker| self.step(state, waker));
        let Err(Error::TimedOut) = result else { return result };
        // Another thread may have put a message in the slice since the last step.
        let mut state = hub.lock()?;
        self.cancel_watch(&mut state);
        self.take_from_slice(&mut state, None)?.ok_or(Error::TimedOut)
    }

    /// The buffer that has the message, unless that is in the slice.
    #[inline]
    pub(super) fn take_staged(&mut self) -> Option<Buffer> {
        self.slice.staged.take()
    }

    #[inline]
    fn post_ahead(&mut self, has_unexpected: bool, state: &mut State) -> Option<Operation> {
        if !state.inbox.is_clear_for(self.wanted) {
            return None;
        }
        // Nothing may fail once a message can be in the slice.
        state.pollers.reserve_seat().ok()?;
        self.slice.reserve(u64::MAX, &mut state.driver).ok()?;
        let (domain, own) = state.driver.engine();
        let posted = if has_unexpected {
            // Only a message that is whole and fits is sure to end its receive at once, and well.
            domain.peek(own, self.wanted).ok()?.filter(|it| it.is_whole && self.slice.fits(it))?;
            domain.receive(own, self.wanted, self.slice.lend(), Options::new())
        } else {
            domain.await_message_into(own, self.wanted, self.slice.lend(), Options::new())
        };
        posted.map_err(|refused| self.slice.put_back(refused.buffer)).ok()
    }

    #[inline(never)]
    fn step(&mut self, state: &mut State, waker: Option<&Waker>) -> Poll<Result<Whole, Error>> {
        if let Some(whole) = self.take_from_slice(state, waker)? {
            return Poll::Ready(Ok(whole));
        }
        let holder = self.holder(state);
        if holder.is_some_and(|it| state.inbox.backlog.arriving_by(it).is_none()) {
            return Poll::Pending;
        }
        let State { inbox, driver, .. } = &mut *state;
        let polled = inbox.poll(self.wanted, &mut self.place, &mut self.slice, waker, driver);
        if polled.is_pending() && holder.is_none() && self.slice.caller.is_some() {
            // A message has begun to arrive in the slice, and its end must wake this thread.
            return self.step(state, waker);
        }
        polled
    }

    /// The unfinished operation that has the slice.
    fn holder(&self, state: &State) -> Option<Operation> {
        let &Stage::Posted(it) = state.driver.stage_of(self.slice.caller?) else { return None };
        Some(it)
    }

    /// The message in the slice, if one has ended there.
    fn take_from_slice(
        &mut self,
        state: &mut State,
        waker: Option<&Waker>,
    ) -> Result<Option<Whole>, Error> {
        let Some(caller) = self.slice.caller else { return Ok(None) };
        if let Stage::Ended(_) = state.driver.stage_of(caller) {
            // What came after a loss stays for the next receive.
            state.inbox.check_no_loss(self.wanted)?;
        }
        let Poll::Ready(end) = state.driver.poll_caller(caller, waker) else { return Ok(None) };
        let end = end.expect("it was posted");
        self.slice.recognise(&end.buffer);
        self.note_return(end.operation, state);
        self.slice.staged = None;
        let envelope = state.inbox.take_fetched(end.operation, &mut state.driver);
        let is_received = is_received(end.result, self.wanted)
            .map_err(|error| state.driver.check_open().err().unwrap_or(error))?;
        let whole = Whole::of(&envelope.unwrap_or(Peeked::from(&end)));
        Ok((is_received && end.kind == OperationKind::Receive).then_some(whole))
    }

    /// Ends the slice's operation, unless that has a message.
    fn cancel_watch(&self, state: &mut State) {
        self.holder(state).inspect(|&it| _ = state.driver.engine().0.cancel(it));
        state.collect();
    }

    /// Takes the slice back, and leaves its message in the backlog. It fails while a NIC is writing
    /// there.
    fn reclaim(&mut self, state: &mut State) -> Option<()> {
        let Some(caller) = self.slice.caller else { return Some(()) };
        self.cancel_watch(state);
        let State { inbox, driver, .. } = state;
        let (operation, len) = match driver.stage_of(caller) {
            &Stage::Posted(fetch) => (fetch, inbox.backlog.arriving_by(fetch)?.len),
            Stage::Ended(Ok(end)) => (end.operation, end.len as u64),
            _ => unreachable!("it was posted"),
        };
        let mut copy = self.slice.stand_in(len);
        if let Stage::Posted(_) = driver.stage_of(caller) {
            if !driver.engine().0.replace_buffer(operation, &mut copy) {
                self.slice.keep_stand_in(copy);
                return None;
            }
            self.slice.recognise(&copy);
            driver.keep_for(Client::Backlog, operation);
        }
        if let Stage::Ended(Ok(mut end)) = driver.take_caller(caller) {
            self.slice.recognise(&end.buffer);
            end.buffer.copy_to(0, copy.as_mut_slice().unwrap_or_default());
            end.buffer = copy;
            inbox.keep_unwanted(end, driver);
        }
        self.note_return(operation, state);
        Some(())
    }

    /// An operation has the slice no more.
    fn note_return(&mut self, operation: Operation, state: &mut State) {
        self.slice.note_return(&mut state.driver);
        state.inbox.slice_watch.take_if(|watch| *watch == operation);
    }

    #[cold]
    fn abandon(&mut self) {
        let mut pause = FIRST_RETRY;
        while let Ok(mut state) = self.hub.lock() {
            if let Some(place) = self.place.take() {
                let State { inbox, driver, .. } = &mut *state;
                inbox.give_up(place, driver);
            }
            if self.reclaim(&mut state).is_some() {
                return;
            }
            state.driver.engine().0.poll();
            drop(state);
            thread::sleep(pause);
            pause = (pause + pause / 8).min(LONGEST_RETRY);
        }
    }
}

impl Drop for Blocking<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.slice.caller.is_some() || self.place.is_some() {
            self.abandon();
        }
    }
}
