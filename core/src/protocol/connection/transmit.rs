//! A connection's turn with the device: control packets first, then its lanes.

use cambric_hal::{Capabilities, Device, Full};

use super::lanes::Progress;
use super::{Connection, State};
use crate::features::{ACCESSES, FAST_PATHS, RDMA};
use crate::handles::TransferId;
use crate::protocol::context::Context;
use crate::protocol::transfer::{Action, Lane, Stage};

/// Packets from one lane in one turn, so that other connections are not kept waiting.
const PACKETS_PER_TURN: usize = 64;

/// While packets come in too, about as much is copied out as a poll copies in. Otherwise one of two
/// ends that both send would get ahead, and each would then wait for the other in turn.
const COPIED_PER_TURN: u64 = 120 << 10;

/// How a turn ended, unless the device was full.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::protocol) enum Turn {
    /// Nothing can go until the peer answers.
    Done,
    /// It needs another turn.
    More,
    /// Both sides have agreed to end the connection.
    Concluded,
}

impl Connection {
    #[inline]
    pub(in crate::protocol) fn transmit(
        &mut self,
        cx: &mut Context<'_>,
        link: &mut impl Device,
    ) -> Result<Turn, Full> {
        if self.control.has_put_off && self.is_ready() {
            self.send_ahead_of_refusals(cx, link)?;
        }
        self.send_queued_control(cx, link)?;
        let has_more = match self.state {
            State::Open => self.rescue_receives(cx, link) | self.send_lanes(cx, link)?,
            State::Agreed => self.send_credit(cx, link).map(|()| false)?,
            State::Draining { .. } if self.first_in(Lane::Bulk).is_some() => {
                self.send_lane(cx, link, Lane::Bulk, Self::send_bulk)?;
                true
            }
            State::Draining { .. } | State::Closed { .. } => {
                match self.send_disconnect(cx, link)? {
                    true => return Ok(Turn::Concluded),
                    false => self.state.is_closed(),
                }
            }
            _ => false,
        };
        if self.offers(Capabilities::FETCH) && self.has_control() {
            // The sender of what was fetched is waiting to hear.
            self.send_queued_control(cx, link)?;
        }
        let has_more =
            has_more || self.has_control() || self.owes_credit() || !self.slot.actions.is_empty();
        Ok(if has_more { Turn::More } else { Turn::Done })
    }

    /// A peer that keeps asking again could otherwise keep the device full of our refusals.
    #[cold]
    fn send_ahead_of_refusals(
        &mut self,
        cx: &mut Context<'_>,
        link: &mut impl Device,
    ) -> Result<(), Full> {
        let before = cx.endpoint.stats.packets_sent;
        let outcome = self.send_backlog(cx, link);
        self.control.has_put_off = outcome.is_err() && cx.endpoint.stats.packets_sent == before;
        outcome.map(drop)
    }

    /// Says whether more could go at once.
    #[inline]
    fn send_lanes(&mut self, cx: &mut Context<'_>, link: &mut impl Device) -> Result<bool, Full> {
        if !FAST_PATHS || self.has_credit_to_give() {
            self.send_credit(cx, link)?;
        }
        if !self.has_backlog() || !self.is_ready() {
            return Ok(false);
        }
        self.send_backlog(cx, link)
    }

    #[inline(never)]
    fn send_backlog(&mut self, cx: &mut Context<'_>, link: &mut impl Device) -> Result<bool, Full> {
        self.lift_fences(cx);
        // The peer may be out of room for as long as our answers wait behind our own requests.
        let mut has_more = ACCESSES
            && self.is_put_off()
            && self.send_lane(cx, link, Lane::Bulk, Self::send_bulk)?;
        has_more |= ACCESSES && self.send_lane(cx, link, Lane::Accesses, Self::send_access)?;
        has_more |= self.send_lane(cx, link, Lane::Messages, Self::send_message)?;
        has_more |= self.send_lane(cx, link, Lane::Bulk, Self::send_bulk)?;
        Ok(has_more || self.can_go_on(cx))
    }

    fn send_lane<D: Device>(
        &mut self,
        cx: &mut Context<'_>,
        link: &mut D,
        lane: Lane,
        send: impl Fn(&mut Self, &mut Context<'_>, &mut D, TransferId) -> Result<Progress, Full>,
    ) -> Result<bool, Full> {
        let yields =
            cx.pools.agenda.has_packets && self.path.route.max_bulk == self.path.route.max_packet;
        let end = cx.endpoint.stats.bytes_sent + if yields { COPIED_PER_TURN } else { 1 << 62 };
        for _ in 0..PACKETS_PER_TURN {
            let Some(transfer) = self.first_in(lane) else { return Ok(false) };
            if FAST_PATHS && lane != Lane::Messages {
                prefetch_successor(cx, transfer);
            }
            match send(self, cx, link, transfer)? {
                Progress::Made if cx.endpoint.stats.bytes_sent < end => {}
                Progress::Made | Progress::Long => break,
                Progress::Waiting => return Ok(false),
            }
        }
        Ok(true)
    }

    /// Takes the first transfer in the bulk lane one step on.
    fn send_bulk(
        &mut self,
        cx: &mut Context<'_>,
        link: &mut impl Device,
        transfer: TransferId,
    ) -> Result<Progress, Full> {
        let record = &cx.pools.transfers[transfer];
        match record.stage {
            Stage::Sending { granted, responds } => {
                self.send_data(cx, link, transfer, granted, responds)?
            }
            Stage::Rdma(ref remote) if RDMA => {
                self.continue_rdma(cx, link, transfer, record.next_range(remote))?
            }
            Stage::Fetching if RDMA => return Ok(self.fetch_or_ask(cx, link, transfer)),
            Stage::Reannouncing if RDMA => self.reannounce(cx, link, transfer)?,
            _ => unreachable!("the bulk lane has only transfers with something to send"),
        }
        Ok(Progress::Made)
    }
}

/// Starts to fetch the first page that the next transfer sends, which the processor cannot foresee.
#[inline]
fn prefetch_successor(cx: &Context<'_>, transfer: TransferId) {
    let transfers = &cx.pools.transfers;
    if let Some(next) = transfers[transfer].link.next().map(TransferId)
        && transfers[transfer].sent == 0
        && transfers[next].action() != Some(Action::Read)
    {
        cx.pools.source(next, 0).take(4096).prefetch();
    }
}
