//! The many operations of one paged transfer, which are posted in bursts and counted as they end.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::task::{Poll, Waker, ready};

use cambric_core::{
    Awaited, Buffer, Completion, Endpoint, Error, Instant, Operation, Options, Pending, Refused,
    Scatter,
};
use cambric_hal::PageFault;
use foldhash::HashMap;
use slab::Slab;

use super::driver::Deferred;
use super::hub::Hub;
use super::operation::try_post;
use super::pending::Intent;
use super::state::State;
use crate::{Domain, clock};

/// The top of the context of each operation of a flight. The rest numbers the flight.
const FLIGHT_CONTEXT: u64 = 0x7061_6765 << 32;
/// How many batches of one flight are posted at a time. So transfers share the limit on sends.
const DEPTH: usize = 8;

/// What one operation moves.
pub(super) struct Batch<'a> {
    pub(super) parts: Vec<Scatter<'a>>,
    pub(super) buffer: Buffer,
    /// Their places in the transfer's lists.
    pub(super) pages: Range<u32>,
}

pub(super) type Posted = Result<Operation, Refused>;

/// What a flight is to do.
#[derive(Clone, Copy)]
pub(super) struct Plan {
    pub(super) intent: Intent,
    pub(super) pages: u32,
    pub(super) bytes_per_page: u64,
    pub(super) deadline: Option<Instant>,
}

struct Tally {
    plan: Plan,
    /// The operations that have not ended, oldest first, with their pages.
    posted: VecDeque<(Operation, Range<u32>)>,
    unposted_pages: u32,
    /// The limit on sends has refused its next batch.
    is_held_up: bool,
    error: Option<Error>,
    /// It is woken once no more than `awaited` are left.
    waker: Option<Waker>,
    awaited: usize,
    is_dropped: bool,
}

#[derive(Default)]
pub(super) struct Flights(Slab<Tally>);

impl Flights {
    /// Takes any completion that has no client.
    pub(super) fn on_completion(&mut self, end: Completion, deferred: &mut Deferred) {
        let number = (end.context ^ FLIGHT_CONTEXT) as usize;
        let Some(tally) = self.0.get_mut(number) else { return deferred.discard(end.buffer) };
        let place = tally.posted.iter().position(|(operation, _)| *operation == end.operation);
        let Some((_, pages)) = place.and_then(|place| tally.posted.remove(place)) else {
            return deferred.discard(end.buffer);
        };
        tally.error = tally.error.or(end.result.err().map(|error| blame(&pages, error)));
        if tally.posted.len() <= tally.awaited || tally.error.is_some() {
            deferred.wakers.extend(tally.waker.take());
        }
        // Otherwise it is a share in a lease that its future also has, and runs no user's code.
        if tally.is_dropped {
            deferred.discard(end.buffer);
            if tally.posted.is_empty() {
                self.0.remove(number);
            }
        }
    }

    /// Whether an operation with this context belongs to a flight.
    pub(super) fn has(&self, context: u64) -> bool {
        self.0.contains((context ^ FLIGHT_CONTEXT) as usize)
    }

    /// What each flight's oldest operation waits for. If that is bytes, the whole flight's count.
    pub(super) fn under_way(
        &self,
        pending: &HashMap<Operation, Pending>,
    ) -> impl Iterator<Item = (Pending, Intent)> {
        self.0.iter().filter_map(|(_, Tally { plan, posted, unposted_pages, .. })| {
            let batches = posted.iter().filter_map(|(it, pages)| Some((pending.get(it)?, pages)));
            let mut oldest = *batches.clone().next()?.0;
            if let Awaited::Bytes(bytes) = &mut oldest.waits_for {
                let left = batches.map(|(batch, pages)| match batch.waits_for {
                    Awaited::Bytes(left) => left,
                    _ => pages.len() as u64 * plan.bytes_per_page,
                });
                *bytes = left.sum::<u64>() + u64::from(*unposted_pages) * plan.bytes_per_page;
            }
            Some((oldest, plan.intent))
        })
    }

    /// The flights that a limit has kept from posting anything.
    pub(super) fn held_up(&self) -> impl Iterator<Item = Intent> {
        let tallies = self.0.iter().filter(|(_, it)| it.is_held_up && it.posted.is_empty());
        tallies.map(|(_, tally)| tally.plan.intent)
    }

    pub(super) fn wake_all(&mut self, deferred: &mut Deferred) {
        deferred.wakers.extend(self.0.iter_mut().filter_map(|(_, tally)| tally.waker.take()));
    }
}

/// A refusal says which pages it may be of.
fn blame(pages: &Range<u32>, error: Error) -> Error {
    let Error::Access(fault) = error else { return error };
    PageFault::Refused { first: pages.start, last: pages.end - 1, fault }.into()
}

/// Dropping it ends its operations. It must be dropped before the lease that they use.
pub(super) struct Flight<'a> {
    hub: &'a Arc<Hub>,
    number: usize,
    deadline: Option<Instant>,
}

impl<'a> Flight<'a> {
    pub(super) fn new(hub: &'a Arc<Hub>, plan: Plan) -> Result<Self, Error> {
        let number = hub.lock()?.flights.0.insert(Tally {
            plan,
            posted: VecDeque::new(),
            unposted_pages: plan.pages,
            is_held_up: false,
            error: None,
            waker: None,
            awaited: 0,
            is_dropped: false,
        });
        Ok(Self { hub, number, deadline: plan.deadline })
    }

    /// Posts the batches, a few at a time, and waits for all to end.
    pub(super) async fn fly(
        self,
        batches: impl Iterator<Item = Batch<'_>>,
        post: impl Fn(&mut Domain, Endpoint, &[Scatter<'_>], Buffer, Options) -> Posted,
    ) -> Result<(), Error> {
        let options = Options::new().context(FLIGHT_CONTEXT | self.number as u64);
        let options = self.deadline.map_or(options, |deadline| options.deadline(deadline));
        let mut batches = batches.peekable();
        while batches.peek().is_some() {
            self.hub.take_turns().await;
            let burst = self.hub.wait(|State { driver, flights, .. }, waker| {
                let tally = &mut flights.0[self.number];
                tally.error.map_or(Ok(()), Err)?;
                if self.deadline.is_some_and(|deadline| clock::precise() >= deadline) {
                    return Poll::Ready(Err(Error::TimedOut));
                }
                while tally.posted.len() < DEPTH
                    && let Some(Batch { parts, buffer, pages }) = batches.peek_mut()
                {
                    let is_last = tally.posted.len() + 1 == DEPTH || pages.end == tally.plan.pages;
                    let options = if is_last { options } else { options.more() };
                    let post =
                        |domain: &mut _, own, buffer| post(domain, own, parts, buffer, options);
                    let posted = try_post(driver, buffer, post, Some(waker));
                    tally.is_held_up = posted.is_pending();
                    let operation = ready!(posted).map_err(|error| blame(pages, error))?;
                    tally.posted.push_back((operation, pages.clone()));
                    tally.unposted_pages = tally.plan.pages - pages.end;
                    batches.next();
                }
                Poll::Ready(Ok(()))
            });
            burst.await?;
            // Half at a time, so that the task is woken seldom and the peer is never idle.
            self.finish_all_but(if batches.peek().is_some() { DEPTH / 2 } else { 0 }).await?;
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
        for &(operation, _) in tally.posted.iter().rev() {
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
