//! Flow control. A peer may send only what we could store, so the device is always drained and
//! nothing waits behind unmatched data.
//!
//! Credit comes in messages and in chunks of payload, from budgets that all peers share. A peer's
//! window starts small and doubles as it is used, so idle peers hold little.

use core::mem;

use cambric_hal::PeerFault;

use super::Engine;
use super::session::{Phase, SessionFlags, Starved};
use super::transmit::Word;
use crate::limits::Limits;
use crate::matching::Store;
use crate::storage::List;
use crate::wire::Control;

const MAX_MESSAGE_WINDOW: u32 = 1024;
const MAX_CHUNK_WINDOW: u32 = 16_384;

/// What one peer has been given of one budget.
#[derive(Debug, Default)]
pub(super) struct Grant {
    /// What it may still send.
    pub(super) left: u32,
    /// More is given when `left` has fallen to this.
    pub(super) low: u32,
    /// What the budget counts as used. It lags `left`, so a matched message touches no budget.
    booked: u32,
    window: u32,
    /// Given, but not yet told to the peer.
    unsent: u32,
}

impl Grant {
    /// Whether `count` can be spent before it is time to give more.
    #[inline(always)]
    pub(super) fn can_spare(&self, count: u32) -> bool {
        u64::from(self.low) + u64::from(count) < self.left.into()
    }
}

struct Budget {
    limit: u32,
    used: u32,
    max_window: u32,
    /// What each peer could be given without any going short.
    share: u32,
}

impl Budget {
    fn new(limit: u32, max_window: u32, peers: u32) -> Self {
        Self { limit, used: 0, max_window, share: limit / 4 / peers }
    }

    fn free(&self) -> u32 {
        self.limit.saturating_sub(self.used)
    }

    /// Refills a grant, to at least `wanted` if the budget allows.
    fn top_up(&mut self, grant: &mut Grant, wanted: u32) {
        self.used -= mem::replace(&mut grant.booked, grant.left) - grant.left;
        // While little is used, windows start wider and may grow to take a long burst.
        let spare = if self.used < self.limit / 4 { self.limit } else { 0 };
        let first = self.share.max(spare / 256).clamp(1, self.max_window / 4);
        let widest = self.max_window.max(spare / 32);
        grant.window = grant.window.max(wanted).saturating_mul(2).clamp(first, widest);
        let fair = grant.window.saturating_sub(grant.left).min(self.free().div_ceil(4));
        let needed =
            Some(wanted.saturating_sub(grant.left)).filter(|&needed| needed <= self.free());
        self.give(grant, fair.max(needed.unwrap_or(0)));
    }

    fn give(&mut self, grant: &mut Grant, count: u32) {
        self.used += count;
        (grant.left, grant.booked, grant.unsent) =
            (grant.left + count, grant.booked + count, grant.unsent + count);
        grant.low = grant.left / 2;
    }
}

pub(super) struct Budgets {
    messages: Budget,
    chunks: Budget,
    /// Beyond the limit, room for one message from each peer, so that none can be shut out.
    reserve: u32,
    starved: List<Starved>,
}

impl Budgets {
    pub(super) fn new(limits: &Limits) -> Self {
        Self {
            messages: Budget::new(limits.unexpected_messages, MAX_MESSAGE_WINDOW, limits.peers),
            chunks: Budget::new(
                Store::capacity_for(limits.unexpected_bytes),
                MAX_CHUNK_WINDOW,
                limits.peers,
            ),
            reserve: limits.peers,
            starved: List::new(),
        }
    }

    fn has_reserve(&self) -> bool {
        self.messages.used < self.messages.limit + self.reserve
    }
}

/// Whether a sender may send a message with its payload.
#[derive(PartialEq, Eq)]
pub(super) enum Allowance {
    Whole,
    /// Only the envelope: the payload stays here until the message is matched.
    Envelope,
    Wait,
}

impl Engine {
    /// Even a grant of nothing is sent, since it shows the peer that we have the session.
    pub(super) fn grant_first_credit(&mut self, session: u32) {
        if self.takes_messages_from(session) {
            self.budgets.chunks.top_up(&mut self.sessions[session].epoch.chunks, 0);
            self.grant_messages(session);
        }
        self.flag(session, SessionFlags::CREDIT_DUE);
    }

    fn grant_messages(&mut self, session: u32) {
        let state = &mut self.sessions[session];
        let epoch = &mut state.epoch;
        self.budgets.messages.top_up(&mut epoch.messages, 0);
        if epoch.messages.left == 0 && epoch.stored == 0 && self.budgets.has_reserve() {
            self.budgets.messages.give(&mut epoch.messages, 1);
        }
        let (is_starved, has_news) = (epoch.messages.left == 0, epoch.messages.unsent > 0);
        if is_starved != state.has(SessionFlags::STARVED) {
            state.flags.toggle(SessionFlags::STARVED);
            match is_starved {
                true => self.budgets.starved.push_back(&mut self.sessions, session),
                false => self.budgets.starved.unlink(&mut self.sessions, session),
            }
            self.tick_wanted = true;
        }
        if has_news {
            if self.sessions[session].has(SessionFlags::SCARCE) {
                self.grant_chunks(session, 0);
            }
            self.flag(session, SessionFlags::CREDIT_DUE);
        }
    }

    /// Answers a peer whose chunks run low, or that needs `wanted` of them for its next message.
    pub(super) fn grant_chunks(&mut self, session: u32, wanted: u32) {
        let state = &mut self.sessions[session];
        self.budgets.chunks.top_up(&mut state.epoch.chunks, wanted.min(MAX_CHUNK_WINDOW));
        state.flags.set(SessionFlags::SCARCE, state.epoch.chunks.left < wanted.max(1));
        self.flag(session, SessionFlags::CREDIT_DUE);
    }

    /// The credit that the peer has yet to hear of.
    pub(super) fn credit_owed(&self, session: u32) -> Control {
        let state = &self.sessions[session];
        let (messages, chunks) = (state.epoch.messages.unsent, state.epoch.chunks.unsent);
        Control::Credit { messages, chunks, scarce: state.has(SessionFlags::SCARCE) }
    }

    pub(super) fn credit_sent(&mut self, session: u32) {
        let state = &mut self.sessions[session];
        (state.epoch.messages.unsent, state.epoch.chunks.unsent) = (0, 0);
        state.flags.remove(SessionFlags::CREDIT_DUE);
    }

    /// Whether the peer had the credit for a message. If not, its session is over.
    pub(super) fn is_in_credit(&mut self, session: u32, chunks: u32) -> bool {
        let state = &self.sessions[session];
        let fits = state.is_foreign()
            || (state.epoch.messages.left > 0 && state.epoch.chunks.left >= chunks);
        if !fits {
            self.drop_packet(session);
            self.fail_session(session, PeerFault::Misbehaved.into());
        }
        fits
    }

    /// Whether a message that was in credit can be stored. A foreign peer's may find no room.
    pub(super) fn can_store(&self, session: u32, chunks: u32) -> bool {
        let state = &self.sessions[session];
        let has_message = self.budgets.messages.free() > 0
            || (state.epoch.stored == 0 && self.budgets.has_reserve());
        !state.is_foreign() || (has_message && self.budgets.chunks.free() >= chunks)
    }

    /// Takes a message's credit. If it is `stored`, the budgets stay charged until it is released.
    pub(super) fn charge(&mut self, session: u32, chunks: u32, stored: bool) {
        let state = &mut self.sessions[session];
        state.epoch.stored += u32::from(stored);
        if state.is_foreign() {
            (state.epoch.messages.left, state.epoch.chunks.left) = (u32::MAX, u32::MAX);
            self.budgets.messages.used += u32::from(stored);
            self.budgets.chunks.used += if stored { chunks } else { 0 };
            return;
        }
        let epoch = &mut state.epoch;
        epoch.messages.left -= 1;
        epoch.chunks.left -= chunks;
        if stored {
            epoch.messages.booked -= 1;
            epoch.chunks.booked -= chunks;
        }
        let chunks_are_low = chunks > 0 && epoch.chunks.left <= epoch.chunks.low;
        if epoch.messages.left <= epoch.messages.low {
            self.grant_messages(session);
        }
        if chunks_are_low {
            self.grant_chunks(session, 0);
        }
    }

    /// Takes the credit of a message whose tombstone is stored in its place, with no payload.
    pub(super) fn charge_tombstone(&mut self, session: u32, chunks: u32) {
        self.sessions[session].epoch.chunks.left -= chunks;
        self.charge(session, 0, true);
    }

    /// Returns a stored message's credit to the budgets. `session` is its sender's, if that lives.
    pub(super) fn discharge(&mut self, session: Option<u32>, chunks: u32) {
        self.budgets.messages.used -= 1;
        self.budgets.chunks.used -= chunks;
        if let Some(session) = session {
            let state = &mut self.sessions[session];
            state.epoch.stored -= 1;
            if state.epoch.stored == 0 && state.has(SessionFlags::STARVED) {
                self.grant_messages(session);
            }
        }
        self.feed_starved();
    }

    fn feed_starved(&mut self) {
        while let Some(session) = self.budgets.starved.front() {
            self.grant_messages(session);
            if self.sessions[session].has(SessionFlags::STARVED) {
                // To the back, so that one who is owed the reserve comes to the front in turn.
                self.budgets.starved.unlink(&mut self.sessions, session);
                return self.budgets.starved.push_back(&mut self.sessions, session);
            }
        }
    }

    /// Offers credit again to a peer that has none, in case others have returned some unnoticed.
    pub(super) fn retry_starved(&mut self, session: u32) {
        if self.sessions[session].has(SessionFlags::STARVED) {
            self.grant_messages(session);
        }
    }

    pub(super) fn take_back_credit(&mut self, session: u32) {
        let state = &mut self.sessions[session];
        self.budgets.messages.used -= mem::take(&mut state.epoch.messages).booked;
        self.budgets.chunks.used -= mem::take(&mut state.epoch.chunks).booked;
        if state.has(SessionFlags::STARVED) {
            state.flags.remove(SessionFlags::STARVED);
            self.budgets.starved.unlink(&mut self.sessions, session);
        }
        self.feed_starved();
    }

    pub(super) fn on_credit(&mut self, session: u32, messages: u32, chunks: u32, scarce: bool) {
        let state = &mut self.sessions[session];
        state.epoch.chunk_credits = state.epoch.chunk_credits.saturating_add(chunks);
        state.flags.remove(SessionFlags::ASKED);
        state.flags.set(SessionFlags::PEER_SCARCE, scarce);
        self.add_message_credits(session, messages);
    }

    pub(super) fn add_message_credits(&mut self, session: u32, count: u32) {
        let state = &mut self.sessions[session];
        state.epoch.credits = state.epoch.credits.saturating_add(count);
        if state.has_operations() {
            self.schedule(session);
        }
    }

    /// What our credit allows for a message whose payload would take `chunks`.
    pub(super) fn allowance(&mut self, session: u32, chunks: u32) -> Allowance {
        let state = &mut self.sessions[session];
        if state.is_foreign() {
            (state.epoch.credits, state.epoch.chunk_credits) = (u32::MAX, u32::MAX);
        }
        if state.epoch.credits == 0 {
            Allowance::Wait
        } else if chunks <= state.epoch.chunk_credits {
            Allowance::Whole
        } else if state.has(SessionFlags::PEER_SCARCE) {
            Allowance::Envelope
        } else {
            if !state.has(SessionFlags::ASKED) && state.phase == Phase::Open {
                state.flags.insert(SessionFlags::ASKED);
                self.note(session, Word::Control(Control::CreditWanted { chunks }));
            }
            Allowance::Wait
        }
    }
}
