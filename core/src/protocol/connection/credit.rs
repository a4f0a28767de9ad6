//! A connection's credit, both ways. [`flow`](crate::protocol::flow) has the budgets.

use core::mem;

use cambric_hal::{Device, Full, View};

use super::{Connection, Handled, Reject, State};
use crate::event::{Event, Stall};
use crate::features::{CONNECTIONS, FAST_PATHS};
use crate::protocol::context::Context;
use crate::protocol::flow::{Grant, MAX_CHUNK_WINDOW};
use crate::protocol::options::EndpointKind;
use crate::wire::{Connect, Control};

/// What the peer lets us send. It is nothing until the connection is open.
#[derive(Debug, Default)]
pub(super) struct Credit {
    messages: u32,
    chunks: u32,
    /// We have asked for chunks, and not been answered.
    has_asked: bool,
    /// The peer has no chunks to give.
    is_scarce: bool,
}

/// What we let the peer send.
#[derive(Debug, Default)]
pub(super) struct Grants {
    messages: Grant,
    chunks: Grant,
    /// The peer has yet to hear of them.
    is_due: bool,
    /// We have no chunks to give.
    is_scarce: bool,
    /// The peer is out of messages, and on the list of those that wait for some.
    is_starved: bool,
    /// It has been asked for what it does not use, and has been given nothing since.
    is_recalled: bool,
}

/// Whether a message may go with its payload.
#[derive(PartialEq, Eq)]
pub(super) enum Allowance {
    Whole,
    /// Only the envelope: the payload stays here until the message is matched.
    Envelope,
    Wait,
}

impl Credit {
    #[inline]
    pub(super) fn covers(&self, chunks: u32) -> bool {
        self.messages > 0 && chunks <= self.chunks
    }

    #[inline]
    pub(super) fn spend(&mut self, chunks: u32) {
        self.messages -= 1;
        if !FAST_PATHS || chunks > 0 {
            self.chunks -= chunks;
        }
    }
}

/// The sending side.
impl Connection {
    pub(in crate::protocol) fn has_credit(&self) -> bool {
        self.credit.messages > 0 || self.is_foreign()
    }

    /// What our credit allows for a message whose payload would take `chunks`.
    pub(super) fn allowance(&mut self, cx: &mut Context<'_>, chunks: u32) -> Allowance {
        if self.is_foreign() {
            self.credit.messages = u32::MAX;
            self.credit.chunks = u32::MAX;
        }
        if self.credit.covers(chunks) {
            return Allowance::Whole;
        } else if self.credit.messages > 0 && self.credit.is_scarce {
            return Allowance::Envelope;
        } else if self.credit.messages > 0 && self.is_open() && !self.credit.has_asked {
            self.credit.has_asked = true;
            self.queue_control(cx, Control::CreditWanted { chunks });
        }
        Allowance::Wait
    }

    pub(super) fn on_credit(
        &mut self,
        cx: &mut Context<'_>,
        messages: u32,
        chunks: u32,
        scarce: bool,
    ) {
        self.credit.chunks = self.credit.chunks.saturating_add(chunks);
        self.credit.has_asked = false;
        self.credit.is_scarce = scarce;
        self.add_message_credit(cx, messages);
    }

    pub(in crate::protocol) fn add_message_credit(&mut self, cx: &mut Context<'_>, count: u32) {
        self.credit.messages = self.credit.messages.saturating_add(count);
        if self.has_transfers() {
            self.schedule(cx);
        }
    }

    /// Keeps enough for a few short messages, so that the next need not wait for a round trip.
    pub(super) fn on_credit_recall(&mut self, cx: &mut Context<'_>) {
        let surplus = |credit: &mut u32, kept: u32| {
            mem::replace(credit, kept.min(*credit)).saturating_sub(kept)
        };
        let (messages, chunks) =
            (surplus(&mut self.credit.messages, 16), surplus(&mut self.credit.chunks, 8));
        self.queue_control(cx, Control::CreditReturn { messages, chunks });
    }
}

/// The receiving side.
impl Connection {
    /// Even a grant of nothing is sent, since it shows the peer that we have the connection.
    pub(in crate::protocol) fn grant_first_credit(&mut self, cx: &mut Context<'_>) {
        if self.is_foreign() {
            return self.grant_messages(cx);
        }
        if CONNECTIONS && cx.endpoint.kind == EndpointKind::Listener {
            self.queue_control(cx, Control::Connect { step: Connect::Reject, nonce: 0 });
        }
        let is_admitted = cx.admits(self.contact) && !self.liveness.awaits_predecessor();
        if is_admitted && self.grants.messages.left() == 0 {
            cx.pools.budgets.chunks.top_up(&mut self.grants.chunks, 0);
            self.grant_messages(cx);
        }
        self.announce_credit(cx);
    }

    fn announce_credit(&mut self, cx: &mut Context<'_>) {
        self.grants.is_due = true;
        self.grants.is_recalled = false;
        cx.pools.agenda.wants_tick |= cx.pools.budgets.is_crowded();
        self.schedule(cx);
    }

    #[inline(never)]
    pub(in crate::protocol) fn grant_messages(&mut self, cx: &mut Context<'_>) {
        if self.is_foreign() {
            self.grants.messages.lift();
            return self.grants.chunks.lift();
        }
        cx.pools.budgets.messages.top_up(&mut self.grants.messages, 0);
        self.set_starved(cx, self.grants.messages.left() == 0);
        if self.grants.messages.unsent() > 0 {
            if self.grants.is_scarce {
                self.grant_chunks(cx, 0);
            }
            self.announce_credit(cx);
        }
    }

    /// Answers a peer whose chunks run low, or that needs `wanted` of them for its next message.
    #[inline(never)]
    pub(super) fn grant_chunks(&mut self, cx: &mut Context<'_>, wanted: u32) {
        if self.is_foreign() {
            return self.grants.chunks.lift();
        }
        cx.pools.budgets.chunks.top_up(&mut self.grants.chunks, wanted.min(MAX_CHUNK_WINDOW));
        self.grants.is_scarce = self.grants.chunks.left() < wanted.max(1);
        self.announce_credit(cx);
    }

    pub(in crate::protocol) fn is_starved(&self) -> bool {
        self.grants.is_starved
    }

    fn set_starved(&mut self, cx: &mut Context<'_>, is_starved: bool) {
        let pools = &mut *cx.pools;
        match (mem::replace(&mut self.grants.is_starved, is_starved), is_starved) {
            (false, true) => pools.starved.push_back(&mut *pools.starved_links, self.id.0),
            (true, false) => pools.starved.unlink(&mut *pools.starved_links, self.id.0),
            _ => return,
        }
        pools.agenda.wants_tick = true;
    }

    #[inline]
    pub(super) fn owes_credit(&self) -> bool {
        self.grants.is_due && matches!(self.state, State::Open | State::Agreed)
    }

    #[inline]
    pub(super) fn has_credit_to_give(&self) -> bool {
        self.grants.is_due | self.grants.messages.is_low() | self.grants.chunks.is_low()
    }

    pub(super) fn send_credit(
        &mut self,
        cx: &mut Context<'_>,
        link: &mut impl Device,
    ) -> Result<(), Full> {
        if self.grants.messages.take_low() {
            self.grant_messages(cx);
        }
        if self.grants.chunks.take_low() {
            self.grant_chunks(cx, 0);
        }
        if self.grants.is_due {
            let (messages, chunks) = (self.grants.messages.unsent(), self.grants.chunks.unsent());
            let credit = Control::Credit { messages, chunks, scarce: self.grants.is_scarce };
            self.send_control(&mut cx.endpoint.stats, link, credit, View::EMPTY)?;
            self.grants.messages.mark_sent();
            self.grants.chunks.mark_sent();
            self.grants.is_due = false;
        }
        Ok(())
    }

    /// Takes a message's credit, or refuses one that the peer had none for.
    #[inline]
    pub(super) fn charge(&mut self, cx: &mut Context<'_>, chunks: u32) -> Handled {
        if !self.has_ample_credit(chunks) {
            self.note_low_credit(&mut cx.reborrow(), chunks)?;
        }
        self.spend_credit(chunks);
        Ok(())
    }

    /// Whether a message's credit can be [spent](Self::spend_credit) with no more ado.
    #[inline]
    pub(super) fn has_ample_credit(&self, chunks: u32) -> bool {
        !self.grants.messages.runs_low(1) && !self.grants.chunks.runs_low(chunks)
    }

    #[inline]
    pub(super) fn spend_credit(&mut self, chunks: u32) {
        self.grants.messages.spend(1);
        self.grants.chunks.spend(chunks);
    }

    /// More is given at the next turn, once it is known whether this message is stored.
    #[cold]
    #[inline(never)]
    fn note_low_credit(&mut self, cx: &mut Context<'_>, chunks: u32) -> Handled {
        if self.grants.messages.left() == 0 || self.grants.chunks.left() < chunks {
            return Err(Reject::Misbehaved);
        }
        self.grants.messages.note_if_low(1);
        self.grants.chunks.note_if_low(chunks);
        self.schedule(cx);
        Ok(())
    }

    /// Refuses to store what a foreign peer has sent, if there is no room. It has no credit to run
    /// out of, so it is held back by its packets being left.
    #[inline]
    pub(super) fn check_room(&mut self, cx: &mut Context<'_>, chunks: u32) -> Handled {
        let budgets = &cx.pools.budgets;
        if !self.is_foreign()
            || (budgets.messages.can_store(&self.grants.messages, 1)
                && budgets.chunks.can_store(&self.grants.chunks, chunks))
        {
            return Ok(());
        }
        self.report_stall(&mut cx.reborrow(), Stall::UnexpectedFull);
        Err(Reject::Later)
    }

    /// Keeps the budgets charged for a message and `chunks`, until [`discharge`](Self::discharge).
    #[inline]
    pub(super) fn charge_stored(&mut self, cx: &mut Context<'_>, chunks: u32) {
        cx.pools.budgets.messages.store(&mut self.grants.messages, 1);
        if chunks > 0 {
            cx.pools.budgets.chunks.store(&mut self.grants.chunks, chunks);
        }
    }

    /// A stored message has gone. The budgets have been told.
    #[inline]
    pub(super) fn discharge(&mut self, cx: &mut Context<'_>, chunks: u32) {
        self.grants.messages.release(1);
        self.grants.chunks.release(chunks);
        if self.grants.is_starved {
            self.grant_messages(&mut cx.reborrow());
        }
    }

    /// Takes the credit of an immediate that will never come.
    pub(super) fn forfeit_immediate(&mut self, cx: &mut Context<'_>) {
        _ = self.charge(cx, 0);
    }

    /// Asks an idle peer for its credit, if others could use that.
    pub(in crate::protocol) fn recall_credit(&mut self, cx: &mut Context<'_>) {
        let budgets = &cx.pools.budgets;
        let has_surplus = budgets.messages.wants_back(&self.grants.messages)
            || budgets.chunks.wants_back(&self.grants.chunks);
        if has_surplus && self.is_open() && !mem::replace(&mut self.grants.is_recalled, true) {
            self.queue_control(cx, Control::CreditRecall);
        }
    }

    pub(super) fn on_credit_return(&mut self, cx: &mut Context<'_>, messages: u32, chunks: u32) {
        cx.pools.budgets.messages.take_back(&mut self.grants.messages, messages);
        cx.pools.budgets.chunks.take_back(&mut self.grants.chunks, chunks);
        if self.grants.messages.left() == 0 {
            self.grant_messages(cx);
        }
        cx.pools.agenda.hurry();
    }

    pub(super) fn end_credit(&mut self, cx: &mut Context<'_>) {
        cx.pools.budgets.messages.revoke(&mut self.grants.messages);
        cx.pools.budgets.chunks.revoke(&mut self.grants.chunks);
        self.set_starved(cx, false);
        self.grants = Grants::default();
        self.credit = Credit::default();
        cx.pools.agenda.hurry();
    }

    /// The grants of messages and of chunks.
    pub(in crate::protocol) fn grants(&self) -> [&Grant; 2] {
        [&self.grants.messages, &self.grants.chunks]
    }

    /// Reports a stall, once for as long as it lasts.
    #[cold]
    pub(in crate::protocol) fn report_stall(&mut self, cx: &mut Context<'_>, stall: Stall) {
        if mem::replace(&mut self.liveness.stalled, u8::MAX) != u8::MAX {
            cx.endpoint.stats.stalls += 1;
            cx.announce(|endpoint| Event::Stalled { endpoint, peer: self.sender, stall });
        }
    }
}
