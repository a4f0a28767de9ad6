//! Callers that wait for the same thing, and are woken one at a time.

use std::collections::VecDeque;
use std::mem;
use std::task::Waker;

use cambric_core::Instant;

use super::driver::Deferred;
use crate::clock;

/// A caller's place in a list: the nanosecond at which it came, or the next that was free.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ticket(u64);

/// A caller that has been woken keeps its ticket until it leaves, and may wait again with it.
#[derive(Default)]
pub(super) struct WaitList {
    sleepers: VecDeque<(Ticket, Waker)>,
    callers: usize,
    next: Ticket,
}

impl WaitList {
    /// Gives the caller a ticket unless it has one.
    pub(super) fn wait(
        &mut self,
        ticket: &mut Option<Ticket>,
        waker: &Waker,
        later: &mut Deferred,
    ) {
        let Some(ticket) = *ticket else {
            self.next = self.next.max(Ticket(clock::coarse().as_nanos()));
            self.sleepers.push_back((*ticket.insert(self.next), waker.clone()));
            self.next.0 += 1;
            self.callers += 1;
            return;
        };
        match self.place_of(ticket) {
            Ok(place) if self.sleepers[place].1.will_wake(waker) => {}
            Ok(place) => {
                later.wakers.push(mem::replace(&mut self.sleepers[place].1, waker.clone()))
            }
            Err(place) => self.sleepers.insert(place, (ticket, waker.clone())),
        }
    }

    pub(super) fn leave(&mut self, ticket: Ticket, later: &mut Deferred) {
        self.callers -= 1;
        if let Ok(place) = self.place_of(ticket) {
            later.wakers.extend(self.sleepers.remove(place).map(|(_, waker)| waker));
        }
    }

    #[inline]
    fn place_of(&self, ticket: Ticket) -> Result<usize, usize> {
        // One that was woken is usually older than all that sleep.
        if self.sleepers.front().is_none_or(|first| ticket < first.0) {
            return Err(0);
        }
        self.search(ticket)
    }

    #[cold]
    fn search(&self, ticket: Ticket) -> Result<usize, usize> {
        self.sleepers.binary_search_by_key(&ticket, |sleeper| sleeper.0)
    }

    /// Since when each of those that have not been woken has waited.
    pub(super) fn sleepers(&self) -> impl Iterator<Item = Instant> {
        self.sleepers.iter().map(|(ticket, _)| Instant::from_nanos(ticket.0))
    }

    /// It comes after every ticket so far, and after none to come.
    pub(super) fn next_ticket(&self) -> Ticket {
        self.next
    }

    pub(super) fn len(&self) -> usize {
        self.callers
    }

    pub(super) fn is_empty(&self) -> bool {
        self.callers == 0
    }

    pub(super) fn has_sleepers(&self) -> bool {
        !self.sleepers.is_empty()
    }

    pub(super) fn wake_one(&mut self, later: &mut Deferred) {
        if let Some((_, waker)) = self.sleepers.pop_front() {
            later.wakers.push(waker);
        }
    }

    pub(super) fn wake_all(&mut self, later: &mut Deferred) {
        while self.has_sleepers() {
            self.wake_one(later);
        }
    }
}
