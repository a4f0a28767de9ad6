//! Queues of peers that have something due.

use super::peer::Peer;
use crate::storage::{Link, Linked, List, Nodes};

/// What the peers in a line wait for.
#[derive(Clone, Copy)]
pub(super) enum Duty {
    Transmit,
    Report,
}

/// A peer's place in each line.
pub(super) type Seats = [Seat; 2];

#[derive(Default)]
pub(super) struct Seat {
    link: Link,
    is_taken: bool,
}

impl Peer {
    #[inline]
    pub(super) fn is_in_line(&self, duty: Duty) -> bool {
        self.seats[duty as usize].is_taken
    }
}

impl Linked for Seat {
    #[inline]
    fn link(&mut self) -> &mut Link {
        &mut self.link
    }
}

/// Every peer's seat in one line.
struct Row<'a>(&'a mut [Peer], Duty);

impl Nodes for Row<'_> {
    type Node = Seat;

    #[inline]
    fn node(&mut self, slot: u32) -> &mut Seat {
        &mut self.0[slot as usize].seats[self.1 as usize]
    }
}

/// A queue of peers, each in it at most once.
pub(super) struct Line {
    order: List,
    duty: Duty,
}

impl Line {
    pub(super) const fn new(duty: Duty) -> Self {
        Self { order: List::new(), duty }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.order.is_empty()
    }

    #[inline]
    pub(super) fn join(&mut self, peers: &mut [Peer], slot: u32) {
        let row = &mut Row(peers, self.duty);
        if !core::mem::replace(&mut row.node(slot).is_taken, true) {
            self.order.push_back(row, slot);
        }
    }

    #[inline]
    pub(super) fn leave(&mut self, peers: &mut [Peer], slot: u32) {
        let row = &mut Row(peers, self.duty);
        if core::mem::take(&mut row.node(slot).is_taken) {
            self.order.unlink(row, slot);
        }
    }

    #[inline]
    pub(super) fn pop(&mut self, peers: &mut [Peer]) -> Option<u32> {
        self.order.front().inspect(|&slot| self.leave(peers, slot))
    }
}
