//! A transfer's life on its connection: how it joins, moves between lanes, and leaves.

use cambric_hal::Error;

use super::Connection;
use crate::features::{ACCESSES, FAST_PATHS};
use crate::handles::{OpId, Operation, Peer, TransferId};
use crate::matching::chunks_for;
use crate::operation::{Op, OpFlags, OperationKind};
use crate::protocol::context::Context;
use crate::protocol::endpoint::Life;
use crate::protocol::pools::Pools;
use crate::protocol::transfer::{Lane, Role, Stage, Transfer, Transfers};
use crate::storage::List;
use crate::wire::Control;

/// Set in the ids that we choose. A receive goes by its message's id, with this bit clear.
pub(super) const OWN_ID: u32 = 1 << 31;

/// What one attempt to send for a transfer came to.
#[derive(PartialEq, Eq)]
pub(super) enum Progress {
    Made,
    /// It took as long as a turn should.
    Long,
    /// Its lane waits for the peer, whose answer will schedule the connection.
    Waiting,
}

/// The turns without a packet after which a sender is taken to be computing: some 100 µs.
const PATIENCE: u32 = 2000;

/// The receives that have asked for packets, and could fetch instead.
#[derive(Debug, Default)]
pub(super) struct Fetchable {
    pub(super) count: u32,
    pub(super) turns_left: u32,
}

impl Fetchable {
    #[inline]
    pub(super) fn note_progress(&mut self) {
        self.turns_left = PATIENCE;
    }

    /// A transfer is leaving its connection, or will wait for packets come what may.
    #[inline]
    pub(super) fn forget(&mut self, role: &mut Role, stage: &Stage) {
        if let Role::Receive { source, .. } = role
            && source.take().is_some()
            && !matches!(stage, Stage::Fetching)
        {
            self.count -= 1;
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Lanes {
    lists: [List; 5],
    /// Transfers posted here, and how many of those are not behind a fence.
    posted: u32,
    unfenced: u32,
    next_id: u32,
    next_serial: u64,
    /// Our accesses that the peer has not answered.
    unanswered: u32,
    /// The peer had no room for one, so no more go until one of those has ended.
    is_put_off: bool,
    /// The operation that failed last.
    last_failure: Option<Operation>,
    /// Fences that were posted after this one fail.
    doomed_after: Option<u64>,
}

impl Connection {
    #[inline]
    pub(super) fn first_in(&self, lane: Lane) -> Option<TransferId> {
        self.lanes.lists[lane as usize].front().map(TransferId)
    }

    /// The transfers that wait for the peer or the device, oldest first.
    pub(super) fn waiting<'a>(
        &self,
        transfers: &'a Transfers,
    ) -> impl Iterator<Item = TransferId> + use<'a> {
        core::iter::successors(self.first_in(Lane::Waiting), |&it| {
            transfers[it].link.next().map(TransferId)
        })
    }

    /// Whether a new post to this lane would have nothing ahead of it.
    #[inline]
    pub(super) fn is_clear(&self, lane: Lane) -> bool {
        self.lanes.lists[lane as usize].is_empty_with(&self.lanes.lists[Lane::Fenced as usize])
    }

    pub(in crate::protocol) fn has_transfers(&self) -> bool {
        !self.lanes.lists.iter().all(List::is_empty)
    }

    /// Whether any transfer waits for a turn.
    #[inline]
    pub(super) fn has_backlog(&self) -> bool {
        !(self.is_clear(Lane::Messages)
            && self.is_clear(Lane::Accesses)
            && self.first_in(Lane::Bulk).is_none())
    }

    /// Whether the end of a transfer has freed a fence or an access, after their part of the turn.
    pub(super) fn can_go_on(&self, cx: &Context<'_>) -> bool {
        let needs_credit =
            |it| cx.pools.ops[cx.pools.transfers[it].op].data().is_some() && !self.has_credit();
        let can_access = self
            .first_in(Lane::Accesses)
            .is_some_and(|it| !self.has_full_window() && !needs_credit(it));
        (ACCESSES && can_access)
            || (self.lanes.unfenced == 0 && self.first_in(Lane::Fenced).is_some())
    }

    /// How many operations that were posted here it has.
    pub(in crate::protocol) fn posted(&self) -> u32 {
        self.lanes.posted
    }

    pub(super) fn has_unanswered_accesses(&self) -> bool {
        self.lanes.unanswered > 0
    }

    pub(super) fn is_put_off(&self) -> bool {
        self.lanes.is_put_off
    }

    /// Whether the next access must wait for an earlier one to end.
    #[inline]
    pub(in crate::protocol) fn has_full_window(&self) -> bool {
        let window = self.remote.parameters.map_or(0, |it| it.accesses);
        self.lanes.unanswered >= if self.lanes.is_put_off { 1 } else { window }
    }

    /// The id that [`assign_id`](Self::assign_id) will give next.
    #[inline]
    pub(super) fn next_id(&self) -> u32 {
        self.lanes.next_id | OWN_ID
    }

    #[inline]
    pub(super) fn take_id(&mut self) -> u32 {
        let id = self.next_id();
        self.lanes.next_id = id.wrapping_add(1);
        id
    }

    /// Ids wrap, and a long message may wait for its receive for longer than a fast
    /// build's accesses take to use them all.
    pub(in crate::protocol) fn skip_ids_in_use(&mut self, transfers: &Transfers) {
        if ACCESSES || FAST_PATHS {
            let ids = self.waiting(transfers).filter_map(|it| transfers[it].id());
            self.lanes.next_id = first_id_past(self.next_id(), ids);
        }
    }

    #[inline]
    pub(super) fn assign_id(&mut self, cx: &mut Context<'_>, transfer: TransferId) {
        cx.pools.transfers.set_id(transfer, self.take_id());
    }

    /// Takes on a transfer, in this lane.
    #[inline]
    pub(super) fn attach(&mut self, cx: &mut Context<'_>, transfer: TransferId, lane: Lane) {
        let record = &mut cx.pools.transfers[transfer];
        record.origin = self.origin();
        if record.is_outgoing() {
            self.lanes.next_serial += 1;
            record.serial = self.lanes.next_serial;
            self.lanes.posted += 1;
            cx.pools.transfers.posted += 1;
            self.lanes.unfenced += u32::from(lane != Lane::Fenced);
        }
        cx.pools.agenda.wants_tick = true;
        self.move_to(cx, transfer, lane);
    }

    /// Puts an operation that was posted here in the backlog.
    pub(in crate::protocol) fn enqueue(&mut self, cx: &mut Context<'_>, transfer: TransferId) {
        let record = &cx.pools.transfers[transfer];
        let is_fence = cx.pools.ops[record.op].has(OpFlags::FENCE);
        let is_untaken = |failure: Operation| cx.pools.ops.records.get(failure.0).is_some();
        let has_failed = is_fence && self.lanes.last_failure.is_some_and(is_untaken);
        if has_failed || (is_fence && cx.endpoint.has_stray_failures && self.has_stray_failure(cx))
        {
            self.lanes.doomed_after.get_or_insert(self.lanes.next_serial);
        }
        let is_fenced = is_fence || self.first_in(Lane::Fenced).is_some();
        let lane =
            if is_fenced { Lane::Fenced } else { request_lane(&cx.pools.transfers[transfer]) };
        self.attach(cx, transfer, lane);
    }

    /// Whether an operation for this peer has failed elsewhere, and its completion is untaken.
    #[cold]
    fn has_stray_failure(&self, cx: &mut Context<'_>) -> bool {
        use OperationKind::{Atomic, Fetch, Read, Send, Write};
        let records = cx.pools.ops.records.iter().map(|(_, op)| op);
        let mut failures = records
            .filter(|op| op.endpoint == self.endpoint)
            .filter(|op| matches!(op.kind, Send | Write | Read | Atomic | Fetch))
            .filter(|op| op.error.is_some())
            .peekable();
        cx.endpoint.has_stray_failures = failures.peek().is_some();
        failures.any(|op| cx.pools.book.stands_for(op.peer, self.contact))
    }

    /// The connection is ending, so the next must look for its failures itself.
    pub(super) fn bequeath_failure(&mut self, cx: &mut Context<'_>) {
        cx.endpoint.has_stray_failures |= self.lanes.last_failure.take().is_some();
    }

    /// Lets fenced transfers go, up to the next fence that has something ahead of it.
    #[inline]
    pub(super) fn lift_fences(&mut self, cx: &mut Context<'_>) {
        while let Some(transfer) = self.first_in(Lane::Fenced) {
            let record = &cx.pools.transfers[transfer];
            if cx.pools.ops[record.op].has(OpFlags::FENCE) && self.lanes.unfenced > 0 {
                return;
            } else if self.is_doomed(cx.pools, record) {
                self.finish(cx, transfer, Err(Error::Fenced));
            } else {
                self.lanes.unfenced += 1;
                self.move_to(cx, transfer, request_lane(record));
            }
        }
    }

    /// Whether a fenced transfer must fail, because something before it has.
    fn is_doomed(&self, pools: &Pools, transfer: &Transfer) -> bool {
        let op = &pools.ops[transfer.op];
        match op.has(OpFlags::FENCE) {
            true => self.lanes.doomed_after.is_some_and(|serial| transfer.serial > serial),
            // A batch to one peer has its fence on the first part.
            false => op.parent().is_some_and(|it| pools.ops[it.id()].error == Some(Error::Fenced)),
        }
    }

    #[inline]
    pub(super) fn move_to(&mut self, cx: &mut Context<'_>, transfer: TransferId, lane: Lane) {
        self.unlink(cx, transfer);
        cx.pools.transfers[transfer].lane = Some(lane);
        self.lanes.lists[lane as usize].push_back(&mut cx.pools.transfers.records, transfer.0);
    }

    #[inline]
    fn unlink(&mut self, cx: &mut Context<'_>, transfer: TransferId) {
        let Some(lane) = cx.pools.transfers[transfer].lane.take() else { return };
        let list = &mut self.lanes.lists[lane as usize];
        list.unlink(&mut cx.pools.transfers.records, transfer.0);
        if lane == Lane::Fenced && list.is_empty() {
            self.lanes.doomed_after = None;
        }
    }

    /// An access's request has gone under [`next_id`](Self::next_id), and is to be answered.
    #[inline]
    pub(super) fn enter_window(&mut self, cx: &mut Context<'_>, transfer: TransferId) {
        self.assign_id(cx, transfer);
        cx.pools.transfers[transfer].is_in_window = true;
        self.lanes.unanswered += 1;
    }

    #[inline]
    fn leave_window(&mut self, cx: &mut Context<'_>, transfer: TransferId) {
        cx.pools.transfers.clear_id(transfer);
        if core::mem::take(&mut cx.pools.transfers[transfer].is_in_window) {
            self.lanes.unanswered -= 1;
            self.lanes.is_put_off = false;
        }
    }

    /// Nothing has come of an access, so it goes first again. `is_put_off` if the peer was full.
    pub(super) fn requeue(&mut self, cx: &mut Context<'_>, transfer: TransferId, is_put_off: bool) {
        self.leave_window(cx, transfer);
        self.unlink(cx, transfer);
        self.lanes.is_put_off |= is_put_off;
        let record = &mut cx.pools.transfers[transfer];
        record.stage = Stage::Queued;
        record.sent = 0;
        record.lane = Some(Lane::Accesses);
        self.lanes.lists[Lane::Accesses as usize]
            .push_front(&mut cx.pools.transfers.records, transfer.0);
        self.schedule(cx);
    }

    /// Takes a transfer off the connection.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    fn detach(&mut self, cx: &mut Context<'_>, transfer: TransferId) {
        let record = &mut cx.pools.transfers[transfer];
        self.fetchable.forget(&mut record.role, &record.stage);
        if record.is_outgoing() {
            self.lanes.unfenced -= u32::from(record.lane != Some(Lane::Fenced));
            self.lanes.posted -= 1;
            cx.pools.transfers.posted -= 1;
        }
        self.leave_window(cx, transfer);
        self.unlink(cx, transfer);
    }

    /// Ends a transfer. Its completion follows once nothing uses its buffer.
    #[inline]
    pub(super) fn finish(
        &mut self,
        cx: &mut Context<'_>,
        transfer: TransferId,
        result: Result<(), Error>,
    ) {
        if let Err(error) = result {
            self.mark_failed(&mut cx.reborrow(), transfer, error);
        }
        self.retire(cx.reborrow(), transfer);
    }

    #[cold]
    fn mark_failed(&mut self, cx: &mut Context<'_>, transfer: TransferId, error: Error) {
        let record = &cx.pools.transfers[transfer];
        match record.role {
            // A write that failed brings no immediate, but its sender has paid for one.
            Role::ServeWrite { data: Some(_) } if ACCESSES => self.forfeit_immediate(cx),
            Role::Send { .. } | Role::Access(_) => {
                self.note_failure(cx.pools, record.op, record.serial)
            }
            _ => {}
        }
        cx.mark_failed(transfer, error);
    }

    // A context of its own tells the compiler that nothing else reaches the tables.
    #[inline(never)]
    fn retire(&mut self, mut cx: Context<'_>, transfer: TransferId) {
        let cx = &mut cx;
        self.detach(cx, transfer);
        let is_blocking = !(self.is_clear(Lane::Accesses) && self.is_clear(Lane::Messages));
        if is_blocking || cx.endpoint.life == Life::Draining {
            self.schedule(cx);
        }
        cx.end(transfer);
    }

    /// Dooms the fences that follow an operation, until its completion is taken.
    #[cold]
    fn note_failure(&mut self, pools: &Pools, op: OpId, serial: u64) {
        self.lanes.last_failure = Some(pools.ops[op].parent().unwrap_or(pools.ops.handle(op)));
        if self.first_in(Lane::Fenced).is_some() && serial < self.lanes.next_serial {
            self.lanes.doomed_after =
                Some(self.lanes.doomed_after.map_or(serial, |it| it.min(serial)));
        }
    }

    /// Ends a transfer early, and tells the peer if it has a half to end.
    pub(in crate::protocol) fn abandon(
        &mut self,
        cx: &mut Context<'_>,
        transfer: TransferId,
        error: Error,
    ) {
        let record = &mut cx.pools.transfers[transfer];
        let refunds = record.sent == 0 && core::mem::take(&mut record.loan.has_credit);
        let last_word = match record.role {
            _ if self.is_foreign() || matches!(record.stage, Stage::Queued | Stage::Landing) => {
                None
            }
            Role::Send { id, .. } => {
                Some(Control::Tombstone { message_id: id, chunks: chunks_for(record.eager_len) })
            }
            _ => record.peer_id.map(|id| Control::Refused { id, refusal: error.into() }),
        };
        self.add_message_credit(cx, refunds.into());
        self.finish(cx, transfer, Err(error));
        if let Some(control) = last_word {
            self.queue_control(cx, control);
        }
    }

    pub(super) fn give_up(
        &mut self,
        cx: &mut Context<'_>,
        transfer: TransferId,
        error: Error,
    ) -> Progress {
        self.abandon(cx, transfer, error);
        Progress::Made
    }

    /// Whether ending a transfer now would lose nothing.
    pub(in crate::protocol) fn can_cancel(&self, transfer: &Transfer) -> bool {
        match (&transfer.role, &transfer.stage) {
            (_, Stage::Queued) => true,
            // A long message that nobody has asked for yet can still be taken back.
            (Role::Send { .. }, Stage::AwaitingCts | Stage::Exposed) => !self.is_foreign(),
            _ => false,
        }
    }

    /// Calls `visit` for each transfer, oldest first. It may end that one.
    pub(in crate::protocol) fn for_each_transfer(
        &mut self,
        cx: &mut Context<'_>,
        visit: &mut dyn FnMut(&mut Self, &mut Context<'_>, TransferId),
    ) {
        for lane in Lane::ALL {
            let mut next = self.first_in(lane);
            while let Some(transfer) = next {
                next = cx.pools.transfers[transfer].link.next().map(TransferId);
                visit(self, cx, transfer);
            }
        }
    }

    /// Abandons the operations posted here for which `doomed` holds.
    pub(in crate::protocol) fn abandon_where(
        &mut self,
        cx: &mut Context<'_>,
        cause: Error,
        doomed: impl Fn(&Op) -> bool,
    ) {
        self.for_each_transfer(cx, &mut |connection, cx, transfer| {
            let record = &cx.pools.transfers[transfer];
            if record.is_outgoing() && doomed(&cx.pools.ops[record.op]) {
                connection.abandon(cx, transfer, cause);
            }
        });
    }

    /// Fails the transfers that the peer knows of and, with `all`, the rest too.
    pub(in crate::protocol) fn fail_transfers(
        &mut self,
        cx: &mut Context<'_>,
        cause: Error,
        all: bool,
    ) {
        self.for_each_transfer(cx, &mut |connection, cx, transfer| {
            if all || cx.pools.transfers[transfer].is_started() {
                connection.finish(cx, transfer, Err(cause));
            }
        });
    }

    /// The handle that its oldest operation was posted with.
    pub(in crate::protocol) fn first_peer(&self, cx: &Context<'_>) -> Option<Peer> {
        let transfer = Lane::ALL.into_iter().find_map(|lane| self.first_in(lane))?;
        Some(cx.pools.ops[cx.pools.transfers[transfer].op.some()?].peer)
    }

    /// Takes out the next transfer of a backlog that another connection is to carry.
    pub(in crate::protocol) fn give_up_transfer(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Option<TransferId> {
        loop {
            let transfer = Lane::ALL.into_iter().find_map(|lane| self.first_in(lane))?;
            if !self.is_doomed(cx.pools, &cx.pools.transfers[transfer]) {
                self.detach(cx, transfer);
                return Some(transfer);
            }
            self.finish(cx, transfer, Err(Error::Fenced));
        }
    }

    /// Panics unless the counts agree with the lanes.
    pub(super) fn check_lanes(&self, pools: &Pools) {
        let (mut posted, mut unfenced, mut unanswered) = (0, 0, 0);
        for lane in Lane::ALL {
            let mut next = self.first_in(lane);
            while let Some(transfer) = next.map(|it| &pools.transfers[it]) {
                assert_eq!((transfer.lane, transfer.origin.connection), (Some(lane), self.id));
                let is_backlog = !matches!(lane, Lane::Bulk | Lane::Waiting);
                assert_eq!(is_backlog, matches!(transfer.stage, Stage::Queued | Stage::Pushing));
                assert!(self.state.is_established() || !transfer.is_started(), "{self:?}");
                posted += u32::from(transfer.is_outgoing());
                unfenced += u32::from(transfer.is_outgoing() && lane != Lane::Fenced);
                unanswered += u32::from(transfer.is_in_window);
                next = transfer.link.next().map(TransferId);
            }
        }
        assert_eq!(
            (posted, unfenced, unanswered),
            (self.lanes.posted, self.lanes.unfenced, self.lanes.unanswered)
        );
    }
}

fn request_lane(transfer: &Transfer) -> Lane {
    if matches!(transfer.role, Role::Send { .. }) { Lane::Messages } else { Lane::Accesses }
}

/// The id from which a tick's worth can be given without meeting one that is `in_use`.
fn first_id_past(next: u32, in_use: impl Iterator<Item = u32>) -> u32 {
    const TICKS_WORTH: u32 = 1 << 26;
    let distances = in_use.filter(|id| id & OWN_ID != 0).map(|id| id.wrapping_sub(next) & !OWN_ID);
    let farthest = distances.filter(|&it| it < TICKS_WORTH).max();
    farthest.map_or(next, |it| next.wrapping_add(it + 1))
}

#[cfg(test)]
mod tests {
    use super::{OWN_ID, first_id_past};

    #[test]
    fn ids_that_come_round_again_are_skipped_and_no_others() {
        let next = |from: u32, ids: &[u32]| first_id_past(from, ids.iter().copied()) | OWN_ID;
        assert_eq!(next(OWN_ID + 9, &[OWN_ID + 8, u32::MAX, 12]), OWN_ID + 9);
        assert_eq!(next(OWN_ID + 9, &[OWN_ID + 500, OWN_ID + 9]), OWN_ID + 501);
        assert_eq!(next(u32::MAX - 1, &[OWN_ID + 3]), OWN_ID + 4);
    }
}
