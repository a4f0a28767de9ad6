//! Long messages that their receiver's CPU copies straight from the sender's buffer.
//!
//! The receiver does so at once where that beats packets. Otherwise it asks for packets, and copies
//! the rest itself only if those stop coming, so that it finishes while its sender computes.

use cambric_hal::{Capabilities, Device, Effort, WithRdma};

use super::Connection;
use super::lanes::Progress;
use super::state::MIN_OFFERED;
use crate::handles::TransferId;
use crate::memory::DeviceKey;
use crate::protocol::context::Context;
use crate::protocol::transfer::{Lane, Pin, Role, Stage};
use crate::wire::{Control, Iov};

/// What is copied in one go, so that other connections get their turns.
const LONGEST_FETCH: u64 = 512 << 10;

impl Connection {
    /// Offers a message's bytes to the peer, if it could fetch them with that much effort.
    pub(super) fn offer(
        &self,
        cx: &mut Context<'_>,
        link: &mut impl Device,
        transfer: TransferId,
        effort: Effort,
    ) -> Option<DeviceKey> {
        let record = &cx.pools.transfers[transfer];
        if record.len < MIN_OFFERED.into() || record.is_opaque || record.is_copy() {
            return None;
        }
        let bytes =
            Some(cx.pools.source(transfer, 0)).filter(|it| it.len() as u64 == record.len)?;
        let key = link.rdma()?.offer_bytes(self.peer_slot(), bytes, effort)?;
        let source = DeviceKey { key, address: bytes.start().addr().get() as u64 };
        cx.pools.transfers[transfer].loan.pin = Pin::Offered { key };
        Some(source)
    }

    /// Has the next turn see whether a receive's bytes are cheap to fetch.
    pub(super) fn begin_fetch(&mut self, cx: &mut Context<'_>, transfer: TransferId, offered: Iov) {
        let record = &mut cx.pools.transfers[transfer];
        if let Role::Receive { source, .. } = &mut record.role {
            *source = Some(DeviceKey { key: offered.key, address: offered.address });
        }
        record.stage = Stage::Fetching;
        self.move_to(cx, transfer, Lane::Bulk);
        self.schedule(cx);
    }

    pub(super) fn fetch_or_ask(
        &mut self,
        cx: &mut Context<'_>,
        link: &mut impl Device,
        transfer: TransferId,
    ) -> Progress {
        let is_long = cx.pools.transfers[transfer].len >= LONGEST_FETCH / 2;
        if self.fetch(cx, link, transfer, Effort::Cheap).is_some() {
            return if is_long { Progress::Long } else { Progress::Made };
        }
        self.move_to(cx, transfer, Lane::Waiting);
        self.clear_to_send(cx, transfer);
        self.fetchable.count += 1;
        self.fetchable.note_progress();
        Progress::Made
    }

    /// Fetches for a sender that seems to be computing, and says whether to look again next turn.
    #[inline]
    pub(super) fn rescue_receives(&mut self, cx: &mut Context<'_>, link: &mut impl Device) -> bool {
        if !self.offers(Capabilities::FETCH) || self.fetchable.count == 0 {
            return false;
        }
        match self.fetchable.turns_left.checked_sub(1) {
            Some(left) => self.fetchable.turns_left = left,
            None => self.rescue_oldest(cx, link),
        }
        true
    }

    #[cold]
    fn rescue_oldest(&mut self, cx: &mut Context<'_>, link: &mut impl Device) {
        let transfers = &cx.pools.transfers;
        let oldest = self
            .waiting(transfers)
            .find(|&it| matches!(transfers[it].role, Role::Receive { source: Some(_), .. }));
        if let Some(transfer) = oldest
            && self.fetch(cx, link, transfer, Effort::Any).is_none()
        {
            let record = &mut cx.pools.transfers[transfer];
            self.fetchable.forget(&mut record.role, &record.stage);
        }
    }

    /// Copies a receive's next bytes, if that can be done. A copy that fails may leave rubbish, but
    /// only where packets are still to come.
    fn fetch(
        &mut self,
        cx: &mut Context<'_>,
        link: &mut impl Device,
        transfer: TransferId,
        effort: Effort,
    ) -> Option<()> {
        let record = &cx.pools.transfers[transfer];
        let Role::Receive { source: Some(source), .. } = record.role else { return None };
        // Packets come in order on such a link, and `sent` is how far fetching has come.
        let (mut at, end) =
            (record.sent.max(record.received), record.len.min(cx.pools.capacity(transfer)));
        // Even to take nothing, it must beat a sender that cancels.
        if at < end || end == 0 {
            let effort = if end == 0 { Effort::Any } else { effort };
            let room = cx.pools.room(transfer, at).ok()?.take(LONGEST_FETCH.min(end - at) as usize);
            let (len, address) = (room.len() as u64, source.address.wrapping_add(at));
            ((len > 0 || end == 0)
                && link.rdma()?.fetch_bytes(self.peer_slot(), source.key, address, room, effort))
            .then_some(())?;
            cx.endpoint.stats.bytes_received += len;
            at += len;
        }
        cx.pools.transfers.note_stored_up_to(transfer, at);
        let record = &mut cx.pools.transfers[transfer];
        record.sent = at;
        if at >= end {
            let (send_id, recv_id) = (record.peer_id.take()?, record.id()?);
            self.queue_control(cx, Control::EndOfRead { send_id, recv_id });
            self.finish_incoming(cx, transfer);
        }
        Some(())
    }
}
