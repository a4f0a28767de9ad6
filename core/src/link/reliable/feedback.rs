//! Takes what a peer says of our stream, and draws conclusions about loss, congestion and size.

use cambric_hal::Instant;

use super::connections::Connections;
use super::nanos::Nanos;
use super::peer::Peer;
use super::sequence::{Horizon, MAX_RANGES, Range, Seq};
use super::wire::{Header, Pair, flag};
use crate::features::SHORT_QUEUES;
use crate::hint::likely;

/// The low bit of a time that we send: the datagram is full, and the time is fresh.
pub(super) const MEASURES_QUEUE: u32 = 1;

impl Connections {
    /// Takes the acknowledgement in a peer's newest datagram, unless that is impossible.
    #[cfg_attr(feature = "fast-paths", inline(never))]
    pub(super) fn take_acknowledgement(
        &mut self,
        slot: u32,
        header: &Header,
        sack: &[Pair],
    ) -> Option<()> {
        let (peer, now) = (&mut self.peers[slot as usize], self.now);
        let (acked, echo) = (Seq(header.ack.get()), Seq(header.echo.get()));
        let is_possible = acked.is_within(peer.outbox.acked, peer.outbox.sent)
            && echo.is_within(peer.sent.echoed, peer.sent.stamp)
            && (sack.is_empty() || is_possible(sack, acked, echo, peer.outbox.sent));
        likely(is_possible).then_some(())?;

        let behind = (peer.numbers.sent.0 as u16).wrapping_sub(header.echo_number.get());
        let echoed = peer.numbers.sent + u32::from(behind).wrapping_neg();
        // Only a new echo, or the connection's first datagram, shows that the peer hears us.
        if echoed != peer.numbers.echoed || peer.acks.number == Seq::default() {
            peer.numbers.echoed = echoed;
            peer.numbers.asked.0 = peer.numbers.asked.0.later(echoed);
            peer.probe_timer.since = now;
            peer.probe_timer.silence = Nanos(0);
            peer.probe_timer.probing = false;
        }
        if header.flags & flag::TIMED != 0 {
            if SHORT_QUEUES {
                peer.congestion.is_prompt = (header.flags | self.own_flags) & flag::SCHEDULED == 0;
            }
            take_time(peer, header, self.host_delay.nanos(now), now);
        }
        if header.flags & flag::WHOLE != 0 {
            peer.size.confirm();
        }
        if acked != peer.outbox.acked {
            peer.outbox.acknowledge(&mut self.send_pool, acked);
            peer.sent.acknowledge(acked);
            peer.size.progress(&peer.round_trip, now);
        }
        let (before, mut lost) = (peer.sent.echoed, 0);
        peer.sent.echoed = echo;
        if !sack.is_empty() || SHORT_QUEUES && header.answer.marks.get() != peer.numbers.marks {
            lost = take_bad_news(peer, header, sack, now);
        }
        let has_moved = echo != before;
        if has_moved {
            peer.congestion.on_echo(before, echo, lost, peer.flight(now));
            peer.numbers.asked.1 = peer.numbers.asked.1.later(echo);
        }
        // Probes go on backing off for a peer that answers them and takes nothing.
        let is_backed_off = peer.probe_timer.tries > 0 && (has_moved || !peer.awaits_answer());
        if is_backed_off {
            peer.probe_timer.tries = 0;
            peer.probe_timer.due = None;
        }
        if is_backed_off || peer.has_backlog() {
            self.schedule(slot);
        } else if self.send_pool.has_returns() {
            self.stir();
        }
        Some(())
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
