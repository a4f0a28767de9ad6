//! Callers that wait for the same thing, and are woken one at a time.

use std::collections::VecDeque;
use std::task::Waker;

use super::driver::Deferred;

/// A caller's place in a list. A lower one has waited longer.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ticket(u64);

/// A caller that has been woken keeps its place, without a waker, until it leaves or waits again.
#[derive(Default)]
pub(super) struct WaitList {
    callers: VecDeque<(Ticket, Option<Waker>)>,
    next: Ticket,
}

impl WaitList {
    /// Joins the list unless `ticket` is in it already.
    pub(super) fn wait(
        &mut self,
        ticket: &mut Option<Ticket>,
        waker: &Waker,
        later: &mut Deferred,
    ) {
        if let Some(place) = ticket.and_then(|ticket| self.place_of(ticket)) {
            return later.update(&mut self.callers[place].1, Some(waker));
        }
        self.callers.push_back((*ticket.insert(self.next), Some(waker.clone())));
        self.next.0 += 1;
    }

    pub(super) fn leave(&mut self, ticket: Ticket, later: &mut Deferred) {
        if let Some((_, waker)) = self.place_of(ticket).and_then(|place| self.callers.remove(place))
        {
            later.wakers.extend(waker);
        }
    }

    fn place_of(&self, ticket: Ticket) -> Option<usize> {
        // The one that was woken is usually the first.
        if self.callers.front()?.0 == ticket {
            return Some(0);
        }
        self.callers.binary_search_by_key(&ticket, |caller| caller.0).ok()
    }

    /// The ticket that the next caller will get.
    pub(super) fn next_ticket(&self) -> Ticket {
        self.next
    }

    pub(super) fn len(&self) -> usize {
        self.callers.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.callers.is_empty()
    }

    pub(super) fn has_sleepers(&self) -> bool {
        self.callers.iter().rev().any(|(_, waker)| waker.is_some())
    }

    pub(super) fn wake_one(&mut self, later: &mut Deferred) {
        later.wakers.extend(self.callers.iter_mut().find_map(|(_, waker)| waker.take()));
    }

    pub(super) fn wake_all(&mut self, later: &mut Deferred) {
        for (_, waker) in &mut self.callers {
            later.wakers.extend(waker.take());
        }
    }
}
