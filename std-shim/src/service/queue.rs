//! Things that any one of the waiting callers may take: events, and requests.

use std::collections::VecDeque;
use std::task::{Poll, Waker};

use super::driver::Driver;
use super::wait_list::{Ticket, WaitList};

pub(super) struct Queue<T> {
    pub(super) items: VecDeque<T>,
    pub(super) takers: WaitList,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self { items: VecDeque::new(), takers: WaitList::default() }
    }
}

impl<T> Queue<T> {
    pub(super) fn push(&mut self, item: T, driver: &mut Driver) {
        self.items.push_back(item);
        self.takers.wake_one(&mut driver.deferred);
    }

    pub(super) fn poll(
        &mut self,
        ticket: &mut Option<Ticket>,
        waker: &Waker,
        driver: &mut Driver,
    ) -> Poll<T> {
        let Some(item) = self.items.pop_front() else {
            self.takers.wait(ticket, waker, &mut driver.deferred);
            return Poll::Pending;
        };
        if let Some(ticket) = ticket.take() {
            self.takers.leave(ticket, &mut driver.deferred);
        }
        Poll::Ready(item)
    }

    /// A caller gives up. If it had been woken for an item, another is.
    pub(super) fn leave(&mut self, ticket: Ticket, driver: &mut Driver) {
        self.takers.leave(ticket, &mut driver.deferred);
        if !self.items.is_empty() {
            self.takers.wake_one(&mut driver.deferred);
        }
    }
}
