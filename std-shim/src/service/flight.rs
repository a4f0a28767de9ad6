//! The many operations of one paged transfer, which are posted in bursts and counted as they end.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Poll, Waker, ready};
use std::time::Duration;

use cambric_core::{
    Buffer, Completion, Endpoint, Error, Instant, Operation, OperationKind, Options, Refused,
};
use slab::Slab;

use super::driver::Deferred;
use super::hub::Hub;
use super::operation::try_post;
use super::state::State;
use crate::{Domain, clock};

/// The top of the context of each operation of a flight. The rest numbers the flight.
const FLIGHT_CONTEXT: u64 = 0x7061_6765 << 32;

#[derive(Default)]
struct Tally {
    /// The operations that have not ended, oldest first.
    posted: VecDeque<Operation>,
    error: Option<Error>,
    /// It is woken once no more than `awaited` are left.
    waker: Option<Waker>,
    awaited: usize,
    is_dropped: bool,
    since: Instant,
}

#[derive(Default)]
pub(super) struct Flights(Slab<Tally>);

impl Flights {
    /// Takes any completion that has no client.
    pub(super) fn on_completion(&mut self, end: Completion, deferred: &mut Deferred) {
        let number = (end.context ^ FLIGHT_CONTEXT) as usize;
        let Some(tally) = self.0.get_mut(number) else { return deferred.discard(end.buffer) };
        let Some(place) = tally.posted.iter().position(|&it| it == end.operation) else {
            return deferred.discard(end.buffer);
        };
        tally.posted.remove(place);
        tally.error = tally.error.or(end.result.err());
        if tally.posted.len() <= tally.awaited || tally.error.is_some() {
            deferred.wakers.extend(tally.waker.take());
        }
        // Otherwise it is a share in a lease that its future also has, and runs no user's code.
        if tally.is_dropped || end.kind == OperationKind::Send {
            deferred.discard(end.buffer);
        }
        if tally.is_dropped && tally.posted.is_empty() {
            self.0.remove(number);
        }
    }

    /// When the flight began that an operation with this context belongs to, if there is one.
    pub(super) fn since(&self, context: u64) -> Option<Instant> {
        self.0.get((context ^ FLIGHT_CONTEXT) as usize).map(|tally| tally.since)
    }

    pub(super) fn wake_all(&mut self, deferred: &mut Deferred) {
        deferred.wakers.extend(self.0.iter_mut().filter_map(|(_, tally)| tally.waker.take()));
    }
}

/// Dropping it ends its operations. It must be dropped before the lease that they use.
pub(super) struct Flight<'a> {
    hub: &'a Arc<Hub>,
    number: usize,
    deadline: Option<Instant>,
}

impl<'a> Flight<'a> {
    pub(super) fn new(hub: &'a Arc<Hub>, timeout: Option<Duration>) -> Result<Self, Error> {
        let since = clock::precise();
        let number = hub.lock()?.flights.0.insert(Tally { since, ..Tally::default() });
        Ok(Self { hub, number, deadline: timeout.map(|timeout| since + timeout) })
    }

    /// Posts each of `parts` with its buffer, up to `depth` at a time, and waits for all to end.
    pub(super) async fn fly<T>(
        &self,
        depth: usize,
        parts: impl Iterator<Item = (T, Buffer)>,
        mut post: impl FnMut(&mut Domain, Endpoint, &T, Buffer, Options) -> Result<Operation, Refused>,
    ) -> Result<(), Error> {
        let options = Options::new().context(FLIGHT_CONTEXT | self.number as u64);
        let options = self.deadline.map_or(options, |deadline| options.deadline(deadline));
        let mut parts = parts.peekable();
        let mut next = parts.next();
        while next.is_some() {
            self.hub.take_turns().await;
            let burst = self.hub.wait(|State { driver, flights, .. }, waker| {
                let tally = &mut flights.0[self.number];
                tally.error.map_or(Ok(()), Err)?;
                if self.deadline.is_some_and(|deadline| clock::precise() >= deadline) {
                    return Poll::Ready(Err(Error::TimedOut));
                }
                while let Some((part, buffer)) =
                    next.as_mut().filter(|_| tally.posted.len() < depth)
                {
                    let is_last = tally.posted.len() + 1 == depth || parts.peek().is_none();
                    let options = if is_last { options } else { options.more() };
                    let post =
                        |domain: &mut _, own, buffer| post(domain, own, part, buffer, options);
                    tally.posted.push_back(ready!(try_post(driver, buffer, post, Some(waker)))?);
                    next = parts.next();
                }
                Poll::Ready(Ok(()))
            });
            burst.await?;
            // Half at a time, so that the task is woken seldom and the peer is never idle.
            self.finish_all_but(if next.is_some() { depth / 2 } else { 0 }).await?;
        }
        Ok(())
    }

    fn finish_all_but(&self, count: usize) -> impl Future<Output = Result<(), Error>> {
        self.hub.wait(move |State { driver, flights, .. }, waker| {
            let tally = &mut flights.0[self.number];
            if tally.posted.len() <= count || tally.error.is_some() {
                return Poll::Ready(tally.error.map_or(Ok(()), Err));
            }
            tally.awaited = count;
            driver.deferred.update(&mut tally.waker, Some(waker));
            Poll::Pending
        })
    }
}

impl Drop for Flight<'_> {
    fn drop(&mut self) {
        let Ok(mut state) = self.hub.lock() else { return };
        let State { driver, flights, .. } = &mut *state;
        let tally = &mut flights.0[self.number];
        tally.is_dropped = true;
        driver.deferred.wakers.extend(tally.waker.take());
        // The newest first, so that none starts in the place of one that is withdrawn.
        for &operation in tally.posted.iter().rev() {
            driver.engine().0.abort(operation);
        }
        if tally.posted.is_empty() {
            flights.0.remove(self.number);
        } else {
            // The peer is told now, since the next poll may be far off.
            driver.domain.poll();
        }
    }
}
