//! Bytes that the device moves: long messages that their receiver reads, and remote access.

use cambric_hal::{Capabilities, Device, Direction, Error, Full, Transfer, WithRdma};

use super::{Connection, Handled, Reject};
use crate::features::RDMA;
use crate::handles::TransferId;
use crate::protocol::context::Context;
use crate::protocol::transfer::{Action, Lane, Pin, Role, Stage};
use crate::wire::{Control, Features, Iov, Iovs, Protocol, Receipt};

/// The first EFA part cannot read from, or be read by, any other.
const FIRST_EFA: u32 = 0xefa0;

impl Connection {
    /// Whether both devices can read each other's memory.
    pub(super) fn can_read(&self) -> bool {
        let (ours, theirs) = (self.path.route.device_version, self.remote.device_version);
        let parts_agree = theirs == 0 || (ours == FIRST_EFA) == (theirs == FIRST_EFA);
        self.offers(Capabilities::READ)
            && self.remote.features.contains(Features::DEVICE_READ)
            && parts_agree
    }

    /// Has the device move a transfer's bytes, but for the eager ones, to or from `remote`.
    pub(super) fn begin_rdma(&mut self, cx: &mut Context<'_>, transfer: TransferId, remote: Iovs) {
        let record = &mut cx.pools.transfers[transfer];
        record.stage = Stage::Rdma(remote);
        record.sent = record.eager_len;
        self.move_to(cx, transfer, Lane::Bulk);
        self.schedule(cx);
    }

    /// Hands the device the next part of a transfer, which is at `remote`.
    pub(super) fn continue_rdma(
        &mut self,
        cx: &mut Context<'_>,
        link: &mut impl Device,
        transfer: TransferId,
        remote: Option<Iov>,
    ) -> Result<(), Full> {
        let record = &cx.pools.transfers[transfer];
        let (sent, end) = (record.sent, record.len.min(cx.pools.capacity(transfer)));
        if sent >= end {
            self.move_to(cx, transfer, Lane::Waiting);
            self.on_rdma_done(cx, transfer);
            return Ok(());
        }
        let is_write = !record.takes_bytes();
        let direction = match is_write {
            true => Direction::Write {
                immediate: cx.pools.ops[record.op].data().map(|data| data as u32),
            },
            false => Direction::Read,
        };
        let longest = (end - sent).min(self.path.route.max_transfer.max(1) as u64);
        let remote = remote.map(|remote| Iov { len: remote.len.min(longest), ..remote });
        let rdma = link.rdma().filter(|_| is_write || self.offers(Capabilities::READ));
        let started = rdma.zip(remote).and_then(|(rdma, remote)| {
            let key = cx.pin(rdma, transfer, !is_write)?;
            Some(cx.start_rdma(rdma, transfer, direction, key, remote).map(|()| remote.len))
        });
        match started {
            Some(Ok(len)) => {
                let stats = &mut cx.endpoint.stats;
                *(if is_write { &mut stats.bytes_sent } else { &mut stats.bytes_received }) += len;
                cx.pools.transfers[transfer].sent += len;
                if sent + len == end {
                    self.move_to(cx, transfer, Lane::Waiting);
                }
            }
            Some(Err(Error::Busy(_))) => return Err(Full),
            Some(Err(Error::Unsupported(_))) => self.fail_rdma(cx, transfer, Transfer::DECLINED),
            None => {
                if let Err(error) = self.fall_back_to_packets(cx, transfer) {
                    self.abandon(cx, transfer, error);
                }
            }
            Some(Err(error)) => self.fail_rdma(cx, transfer, error),
        }
        Ok(())
    }

    fn fall_back_to_packets(
        &mut self,
        cx: &mut Context<'_>,
        transfer: TransferId,
    ) -> Result<(), Error> {
        cx.check_packets(transfer)?;
        let record = &mut cx.pools.transfers[transfer];
        if record.sent != record.eager_len {
            return Err(Error::Invalid("the peer's ranges do not cover its message"));
        }
        if let Role::Access(access) = &mut record.role {
            access.device = None;
            let refund = core::mem::take(&mut record.loan.has_credit);
            self.add_message_credit(cx, refund.into());
            self.requeue(cx, transfer, false);
            return Ok(());
        }
        let (send_id, recv_id) = (record.peer_id.take().unwrap_or(0), record.id().unwrap_or(0));
        record.stage = Stage::Declined;
        match record.is_served() {
            // The peer starts the write again from its request.
            true => self.finish(cx, transfer, Ok(())),
            false => self.move_to(cx, transfer, Lane::Waiting),
        }
        self.queue_control(cx, Control::ReadDeclined { send_id, recv_id });
        Ok(())
    }

    pub(super) fn on_read_declined(&mut self, cx: &mut Context<'_>, send_id: u32) -> Handled {
        let transfer = self.exposed(cx, send_id)?;
        let record = &mut cx.pools.transfers[transfer];
        record.stage = Stage::Reannouncing;
        if let Role::Send { protocol, .. } = &mut record.role {
            *protocol = Protocol::Resumed;
        }
        self.move_to(cx, transfer, Lane::Bulk);
        self.schedule(cx);
        Ok(())
    }

    pub(super) fn on_end_of_read(&mut self, cx: &mut Context<'_>, send_id: u32) -> Handled {
        // A receiver that has asked for packets may have fetched the rest after all.
        let is_offered =
            |&it: &TransferId| matches!(cx.pools.transfers[it].loan.pin, Pin::Offered { .. });
        let offered = cx.pools.transfers.find(self.id, send_id).filter(is_offered);
        let transfer = offered.map_or_else(|| self.exposed(cx, send_id), Ok)?;
        let record = &cx.pools.transfers[transfer];
        cx.endpoint.stats.bytes_sent += record.len - record.sent;
        self.finish(cx, transfer, Ok(()));
        Ok(())
    }

    fn exposed(&self, cx: &Context<'_>, send_id: u32) -> Result<TransferId, Reject> {
        let found = cx.pools.transfers.find(self.id, send_id);
        found.filter(|&it| cx.pools.transfers[it].stage == Stage::Exposed).ok_or(Reject::Drop)
    }

    /// The device has let go of one of a transfer's tokens, which has been counted.
    pub(in crate::protocol) fn on_device_done(
        &mut self,
        cx: &mut Context<'_>,
        transfer: TransferId,
        result: Result<(), Error>,
    ) {
        let record = &cx.pools.transfers[transfer];
        match (record.lane, &record.stage, result) {
            (_, _, Err(error)) => self.fail_rdma(cx, transfer, error),
            (Some(Lane::Waiting), Stage::Rdma(_), _) => self.on_rdma_done(cx, transfer),
            (Some(Lane::Waiting), ..) => self.finish_if_sent(cx, transfer),
            _ => {}
        }
    }

    fn fail_rdma(&mut self, cx: &mut Context<'_>, transfer: TransferId, error: Error) {
        let record = &mut cx.pools.transfers[transfer];
        let is_revoked = matches!((record.role, error), (Role::Receive { .. }, Error::Access(_)));
        let is_declined = RDMA && error == Transfer::DECLINED;
        let outcome = match record.stage {
            _ if !is_revoked && !is_declined => Err(error),
            _ if is_revoked && self.is_foreign() => Err(Error::Abandoned),
            // A key may have gone for another send's sake. If this one has too, its tombstone follows.
            Stage::Rdma(_) => {
                record.sent = record.eager_len;
                self.fall_back_to_packets(cx, transfer)
            }
            // Packets have taken over from an earlier part, and may have finished.
            _ if is_declined && record.lane == Some(Lane::Waiting) => {
                return self.finish_if_sent(cx, transfer);
            }
            _ => Ok(()),
        };
        outcome.unwrap_or_else(|error| self.abandon(cx, transfer, error));
    }

    /// Every part has been handed over. If every part is done too, so is the transfer.
    fn on_rdma_done(&mut self, cx: &mut Context<'_>, transfer: TransferId) {
        let record = &mut cx.pools.transfers[transfer];
        if record.loan.holds > 0 {
            return;
        }
        if let (Some(send_id), Some(recv_id)) = (record.peer_id.take(), record.id()) {
            // Any eager bytes still on their way end it as a medium message's would.
            record.stage = Stage::Gathering;
            let rest = (record.len - record.eager_len).min(record.len - record.received);
            self.queue_control(cx, Control::EndOfRead { send_id, recv_id });
            return self.on_bytes_in(cx, transfer, rest);
        }
        let has_immediate =
            record.action() == Some(Action::Write) && cx.pools.ops[record.op].data().is_some();
        if !(has_immediate && self.may_be_forgotten()) {
            let result = cx.unbounce(transfer);
            return self.finish(cx, transfer, result);
        }
        // The card takes a write even for a target that has forgotten us, and drops its immediate.
        record.stage = Stage::AwaitingEcho;
        record.receipt = Receipt::OnDelivery;
        self.queue_control(cx, Control::Echo { send_id: self.next_id() });
        self.assign_id(cx, transfer);
    }
}
