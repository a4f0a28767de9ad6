//! Flow control. A peer may send only what we could store, so the device is always drained and
//! nothing waits behind unmatched data.
//!
//! Credit comes in messages and in chunks of payload, from budgets that all peers share. Windows
//! are wide only while little credit is out, and each peer has a floor that no other can take.

use core::mem;

use crate::limits::Limits;

const MAX_MESSAGE_WINDOW: u32 = 1024;
pub(super) const MAX_CHUNK_WINDOW: u32 = 16_384;

/// What one peer has been given of one budget.
#[derive(Debug, Default)]
pub(super) struct Grant {
    /// It may still send these two together. More is given once it has used up the first.
    ample: u32,
    low: u32,
    is_low: bool,
    /// What the budget counts as out. It lags what is left, so a matched message touches no budget.
    booked: u32,
    window: u32,
    /// Given, but not yet told to the peer.
    unsent: u32,
    /// What is stored here.
    held: u32,
}

impl Grant {
    #[inline]
    pub(super) fn left(&self) -> u32 {
        self.ample + self.low
    }

    pub(super) fn unsent(&self) -> u32 {
        self.unsent
    }

    pub(super) fn mark_sent(&mut self) {
        self.unsent = 0;
    }

    /// Takes credit that the peer had, and that has been [noted](Self::note_if_low) if it ran low.
    #[inline]
    pub(super) fn spend(&mut self, count: u32) {
        self.ample -= count;
    }

    /// Whether it is time to give more once `count` is spent, or there is not that much.
    #[inline]
    pub(super) fn runs_low(&self, count: u32) -> bool {
        count > self.ample
    }

    pub(super) fn note_if_low(&mut self, count: u32) {
        if self.runs_low(count) {
            self.is_low = true;
            self.ample += mem::take(&mut self.low);
        }
    }

    #[inline]
    pub(super) fn is_low(&self) -> bool {
        self.is_low
    }

    pub(super) fn take_low(&mut self) -> bool {
        mem::take(&mut self.is_low)
    }

    /// The peer's stored bytes have been received, or dropped.
    #[inline]
    pub(super) fn release(&mut self, count: u32) {
        self.held -= count;
    }

    /// Lets a peer that knows no credit send whatever finds room.
    pub(super) fn lift(&mut self) {
        self.set_left(u32::MAX);
    }

    fn set_left(&mut self, left: u32) {
        self.low = left.min(left / 2 + 1);
        self.ample = left - self.low;
    }
}

#[derive(Debug)]
pub(super) struct Budget {
    limit: u32,
    /// What each peer may always have, granted or stored, beyond the limit.
    floor: u32,
    /// The limit, and every peer's floor.
    ceiling: u32,
    /// What each peer could be given without any going short.
    share: u32,
    max_window: u32,
    granted: u32,
    stored: u32,
}

impl Budget {
    fn new(limit: u32, floor: u32, max_window: u32, peers: u32) -> Self {
        let (ceiling, share) = (limit + floor * peers, limit / 4 / peers);
        Self { limit, floor, ceiling, share, max_window, granted: 0, stored: 0 }
    }

    fn used(&self) -> u32 {
        self.granted + self.stored
    }

    fn free(&self) -> u32 {
        self.limit.saturating_sub(self.used())
    }

    /// How far a peer is below its floor, as far as there is room to make that up.
    fn owed(&self, has: u32) -> u32 {
        self.floor.saturating_sub(has).min(self.ceiling.saturating_sub(self.used()))
    }

    /// Whether so much credit is out that idle peers should return theirs.
    fn is_crowded(&self) -> bool {
        self.granted > self.limit / 4
    }

    /// Whether that is so, and a grant is more than every peer could have.
    pub(super) fn wants_back(&self, grant: &Grant) -> bool {
        self.is_crowded() && grant.booked > self.share.max(self.floor).max(1)
    }

    /// Brings the budget up to date with what the peer has spent.
    fn book(&mut self, grant: &mut Grant) {
        let left = grant.left();
        self.granted -= mem::replace(&mut grant.booked, left) - left;
    }

    /// Refills a grant, to at least `wanted` if the budget allows.
    pub(super) fn top_up(&mut self, grant: &mut Grant, wanted: u32) {
        self.book(grant);
        // While little is used, windows start wider and may grow to take a long burst.
        let spare = if self.used() < self.limit / 4 { self.limit } else { 0 };
        let first = self.share.max(spare / 256).clamp(1, self.max_window / 4);
        let widest = if self.is_crowded() { first } else { self.max_window.max(spare / 32) };
        grant.window = grant.window.max(wanted).saturating_mul(2).clamp(first, widest);
        let left = grant.left();
        let fair = grant.window.saturating_sub(left).min(self.free().div_ceil(4));
        let needed = Some(wanted.saturating_sub(left)).filter(|&it| it <= self.free());
        let count = fair.max(needed.unwrap_or(0)).max(self.owed(left + grant.held));
        self.granted += count;
        grant.booked += count;
        grant.unsent += count;
        grant.set_left(left + count);
    }

    /// Whether there is room for what a peer without credit has sent.
    pub(super) fn can_store(&self, grant: &Grant, count: u32) -> bool {
        count <= self.free().max(self.owed(grant.held))
    }

    /// Moves credit that has just been spent from what is out to what is stored.
    #[inline]
    pub(super) fn store(&mut self, grant: &mut Grant, count: u32) {
        let booked = count.min(grant.booked);
        grant.booked -= booked;
        grant.held += count;
        self.granted -= booked;
        self.stored += count;
    }

    #[inline]
    pub(super) fn release(&mut self, count: u32) {
        self.stored -= count;
    }

    /// Takes back credit that the peer says it will not use.
    pub(super) fn take_back(&mut self, grant: &mut Grant, count: u32) {
        let left = grant.left();
        grant.set_left(left - count.min(left.saturating_sub(grant.unsent)));
        grant.window = 0;
        self.book(grant);
    }

    /// Ends a grant. What it has stored stays charged until that is released.
    pub(super) fn revoke(&mut self, grant: &mut Grant) {
        self.granted -= mem::take(grant).booked;
    }

    /// Panics unless the budget agrees with these, which are all of its grants.
    pub(super) fn check<'a>(&self, grants: impl Iterator<Item = &'a Grant>) {
        let (booked, held) = grants.fold((0, 0), |sum, it| (sum.0 + it.booked, sum.1 + it.held));
        assert_eq!(self.granted, booked, "credit has leaked");
        assert!(held <= self.stored && self.used() <= self.ceiling, "{self:?} is overdrawn");
    }
}

#[derive(Debug)]
pub(super) struct Budgets {
    pub(super) messages: Budget,
    pub(super) chunks: Budget,
}

impl Budgets {
    pub(super) fn is_crowded(&self) -> bool {
        self.messages.is_crowded() || self.chunks.is_crowded()
    }

    pub(super) fn new(limits: &Limits) -> Self {
        let (messages, peers) = (limits.unexpected_messages, limits.peers);
        Self {
            messages: Budget::new(messages, limits.messages_per_peer(), MAX_MESSAGE_WINDOW, peers),
            chunks: Budget::new(limits.chunks(), limits.chunks_per_peer(), MAX_CHUNK_WINDOW, peers),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_peers_leave_most_of_a_budget_free() {
        let mut budget = Budgets::new(&Limits::DEFAULT).chunks;
        let mut grants: [Grant; 500] = core::array::from_fn(|_| Grant::default());
        for grant in &mut grants {
            for _ in 0..20 {
                grant.set_left(0);
                budget.top_up(grant, 0);
            }
        }
        budget.check(grants.iter());
        assert!(budget.free() > budget.limit / 2);
    }

    #[test]
    fn a_peer_has_its_floor_when_another_has_filled_the_store() {
        let mut budget = Budgets::new(&Limits::DEFAULT).messages;
        let (mut greedy, mut late) = (Grant::default(), Grant::default());
        budget.top_up(&mut greedy, 0);
        while let count @ 1.. = greedy.left() {
            budget.store(&mut greedy, count);
            greedy.set_left(0);
            budget.top_up(&mut greedy, 0);
        }
        budget.top_up(&mut late, 0);
        assert_eq!((greedy.held, late.left()), (Limits::DEFAULT.unexpected_messages, 16));
    }
}
