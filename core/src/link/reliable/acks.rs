//! What the next acknowledgement says, and when it leaves.
//!
//! A gap is taken for reordering until the *reorder timer* runs out, and nothing is said of it
//! meanwhile. The timer is zero at first, and grows whenever bytes turn up that were called lost.

use cambric_hal::Instant;
use zerocopy::little_endian::U32;

use super::nanos::Nanos;
use super::round_trip::HostDelay;
use super::sequence::{Horizon, Seq};
use super::wire::{Answer, flag};
use crate::features::SHORT_QUEUES;
use crate::hint::likely;

/// How long an acknowledgement that was not asked for waits for a datagram to ride on.
pub(super) const ACK_DELAY: Nanos = Nanos::micros(100);
const LONGEST_REORDER_NANOS: u32 = 100_000_000;

#[derive(Default)]
pub(super) struct Acks {
    /// The number of the newest datagram.
    pub(super) number: Seq,
    /// Its stamp, and the end of all that the peer is known to have sent.
    pub(super) newest: Horizon,
    pub(super) answer: Answer,
    pub(super) flags: u8,
    /// When it must leave, if it is owed.
    pub(super) due: Option<Instant>,
    /// Whether something may have gone missing that no reorder timer has covered yet.
    pub(super) has_new_gap: bool,
    /// Whether bytes were dropped because the engine is away. They are not asked for until it is back.
    pub(super) is_stalled: bool,
    reorder_timer: Option<(Instant, Horizon)>,
    pub(super) reorder_nanos: u32,
    /// What is missing before this has been given up.
    lost: Option<Horizon>,
    may_widen: bool,
}

impl Acks {
    /// Notes the newest datagram yet, which has `len` bytes from `offset` on.
    #[inline]
    pub(super) fn advance(&mut self, number: Seq, stamp: Seq, offset: Seq, len: u32) {
        self.has_new_gap |= stamp - self.newest.stamp != len || offset > self.newest.offset;
        self.number = number;
        self.newest = Horizon { stamp, offset: (offset + len).later(self.newest.offset) };
    }

    /// Notes a datagram that asks for an acknowledgement, which times it if it was read promptly.
    #[inline]
    pub(super) fn note_ask(&mut self, time: U32, delay: Option<&HostDelay>, now: Instant) {
        self.due = Some(now);
        if let Some(delay) = delay {
            if SHORT_QUEUES {
                let delay = (delay.nanos(now) + self.reorder_nanos) >> 10;
                self.answer.host_delay = (delay.min(u16::MAX.into()) as u16).into();
            }
            self.answer.echo_time = time;
            self.flags |= flag::TIMED;
        }
    }

    /// Notes that an overtaken datagram brought new bytes.
    pub(super) fn note_late(&mut self, stamp: Seq) {
        if self.may_widen && self.lost.is_some_and(|lost| stamp <= lost.stamp) {
            self.may_widen = false;
            self.reorder_nanos = LONGEST_REORDER_NANOS.min(self.reorder_nanos / 2 * 3 + 4000);
        }
    }

    pub(super) fn start_reorder_timer(&mut self, now: Instant) {
        if self.reorder_timer.is_none() && core::mem::take(&mut self.has_new_gap) {
            self.reorder_timer = Some((Nanos(self.reorder_nanos.into()).after(now), self.newest));
        }
    }

    /// Gives up what has been missing for a whole reorder timer. All before `received` has arrived.
    pub(super) fn run_reorder_timer(&mut self, received: Seq, now: Instant) {
        if let Some((_, horizon)) = self.reorder_timer.take_if(|(due, _)| *due <= now)
            && received < horizon.offset
        {
            // If the last gap was a true loss, a shorter wait may do.
            self.reorder_nanos -= u32::from(self.may_widen) * (self.reorder_nanos / 16);
            self.lost = Some(horizon);
            self.may_widen = true;
            self.due = Some(now);
        }
        self.start_reorder_timer(now);
    }

    /// The horizon for a SACK, if anything before it is still missing.
    #[inline]
    pub(super) fn lost(&mut self, received: Seq) -> Option<Horizon> {
        if !likely(self.lost.is_none()) {
            self.lost.take_if(|lost| lost.offset <= received);
        }
        self.lost
    }

    /// When a timer is next needed. An acknowledgement that is due already needs none.
    pub(super) fn deadline(&self, now: Instant) -> Instant {
        let reorder = self.reorder_timer.map_or(Instant::NEVER, |(due, _)| due);
        reorder.min(self.due.filter(|&due| due > now).unwrap_or(Instant::NEVER))
    }
}
