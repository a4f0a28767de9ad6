//! Takes what a peer says of our stream, and draws conclusions about loss, congestion and size.

use cambric_hal::Instant;

use super::nanos::Nanos;
use super::outbox::SendPool;
use super::peer::Peer;
use super::round_trip::HostDelay;
use super::sequence::{Horizon, MAX_RANGES, Range, Seq};
use super::wire::{Header, Pair, flag};
use crate::features::SHORT_QUEUES;

/// The low bit of a time that we send: the datagram is full, and the time is fresh.
pub(super) const MEASURES_QUEUE: u32 = 1;

impl Peer {
    /// Takes the acknowledgement in the peer's newest datagram, unless that is impossible. Returns
    /// whether the peer needs a turn to send.
    #[inline]
    pub(super) fn take_acknowledgement(
        &mut self,
        header: &Header,
        sack: &[Pair],
        pool: &mut SendPool,
        (own_flags, host_delay): (u8, &HostDelay),
        now: Instant,
    ) -> Option<bool> {
        let (acked, echo) = (Seq(header.ack.get()), Seq(header.echo.get()));
        let is_possible = acked.is_within(self.outbox.acked, self.outbox.sent)
            && echo.is_within(self.sent.echoed, self.sent.stamp)
            && (sack.is_empty() || is_possible(sack, acked, echo, self.outbox.sent));
        is_possible.then_some(())?;

        let behind = (self.numbers.sent.0 as u16).wrapping_sub(header.echo_number.get());
        let echoed = self.numbers.sent + u32::from(behind).wrapping_neg();
        // Only a new echo, or the connection's first datagram, shows that the peer hears us.
        if echoed != self.numbers.echoed || self.acks.number == Seq::default() {
            self.numbers.echoed = echoed;
            self.numbers.asked.0 = self.numbers.asked.0.later(echoed);
            self.probe_timer.since = now;
            self.probe_timer.silence = Nanos(0);
            self.probe_timer.probing = false;
        }
        if header.flags & flag::TIMED != 0 {
            if SHORT_QUEUES {
                self.congestion.is_prompt = (header.flags | own_flags) & flag::SCHEDULED == 0;
            }
            take_time(self, header, host_delay.nanos(now), now);
        }
        if header.flags & flag::WHOLE != 0 {
            self.size.confirm();
        }
        if acked != self.outbox.acked {
            self.outbox.acknowledge(pool, acked);
            self.sent.acknowledge(acked);
            self.size.progress(&self.round_trip, now);
        }
        let (before, mut lost) = (self.sent.echoed, 0);
        self.sent.echoed = echo;
        if !sack.is_empty() || SHORT_QUEUES && header.answer.marks.get() != self.numbers.marks {
            lost = take_bad_news(self, header, sack, now);
        }
        let has_moved = echo != before;
        if has_moved {
            self.congestion.on_echo(before, echo, lost, self.flight(now));
            self.numbers.asked.1 = self.numbers.asked.1.later(echo);
        }
        // Probes go on backing off for a peer that answers them and takes nothing.
        let is_backed_off = self.probe_timer.tries > 0 && (has_moved || !self.awaits_answer());
        if is_backed_off {
            self.probe_timer.tries = 0;
            self.probe_timer.due = None;
        }
        Some(is_backed_off || self.has_backlog())
    }
}

fn take_time(peer: &mut Peer, header: &Header, own_delay: u32, now: Instant) {
    let time = header.answer.echo_time.get();
    let nanos = peer.round_trip.add((now.as_nanos() as u32).wrapping_sub(time & !MEASURES_QUEUE));
    if SHORT_QUEUES && time & MEASURES_QUEUE != 0 {
        let theirs = u32::from(header.answer.host_delay.get()) << 10;
        // Ours counts twice: before the datagram left, and after its answer came.
        let host_nanos = 2 * own_delay + theirs;
        peer.congestion.on_sample(nanos, host_nanos, now);
    }
}

/// Takes losses and marks, and returns how many bytes were lost.
#[cold]
fn take_bad_news(peer: &mut Peer, header: &Header, sack: &[Pair], now: Instant) -> u32 {
    let mut total = 0;
    let flight = peer.flight(now);
    if let [horizon, ranges @ ..] = sack {
        let ranges = ranges.iter().map(|&it| it.into());
        for lost in peer.sent.take_sack((*horizon).into(), ranges, peer.outbox.sent) {
            if lost.offset == peer.outbox.acked {
                peer.size.strike(lost.len, &peer.round_trip, now);
            }
            peer.congestion.on_loss(lost.stamp, lost.len, flight);
            total += lost.len;
        }
    }
    if SHORT_QUEUES && let count @ 1.. = header.answer.marks.get().wrapping_sub(peer.numbers.marks)
    {
        peer.numbers.marks = header.answer.marks.get();
        peer.congestion.on_marks(peer.sent.echoed, count, flight);
    }
    total
}

/// Whether the horizon and the ranges lie from `acked` to `sent`, and the ranges ascend.
#[cold]
fn is_possible(sack: &[Pair], acked: Seq, echo: Seq, sent: Seq) -> bool {
    let follow = |last: Seq, Range { start, end }| {
        (start != last && start.is_within(last, sent) && end.is_within(start, sent)).then_some(end)
    };
    let (horizon, ranges) = (Horizon::from(sack[0]), &sack[1..]);
    horizon.stamp <= echo
        && horizon.offset.is_within(acked, sent)
        && ranges.len() <= MAX_RANGES
        && ranges.iter().map(|&range| range.into()).try_fold(acked, follow).is_some()
}
