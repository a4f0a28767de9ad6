//! How many bytes may be on their way to a peer, and how fast they leave.
//!
//! Once a round trip, the shortest time that a full datagram took is compared with the shortest
//! ever. The difference, less the hosts' own delay, is the queue. As in Swift, a queue above the
//! target shrinks cwnd in proportion, down to a fraction of a datagram, which the pacer makes of
//! time. Marks by routers shrink it as in DCTCP. A loss shrinks it by as much as there is a queue,
//! so random loss costs only the bytes lost. A [long path](long_path) has rules of its own.
//!
//! Without the `short-queues` feature nothing is measured, and any loss halves cwnd, as in Reno.

mod long_path;

use cambric_hal::Instant;

use self::long_path::LongPath;
use super::nanos::Nanos;
use super::pacer::{Pacer, share};
use super::sequence::Seq;
use crate::features::SHORT_QUEUES;

const FIRST_CWND_DATAGRAMS: u32 = 10;
const WARY_ROUNDS: u8 = 8;
/// The queue that is aimed at, beside a sixth of the empty path's round trip.
const TARGET_NANOS: u32 = 6000;
/// How much longer a queue a window of one datagram may keep.
const LEEWAY_NANOS: u32 = 8000;
/// The queue that the pacer reckons with, whatever the last datagram has met.
const STEADY_NANOS: u32 = 20_000;
/// What an operating system may add to a round trip, unseen.
const SCHEDULING_NANOS: u32 = 2_000_000;
/// A longer path leaves the datacenter.
const LONG_PATH_NANOS: u32 = 2_000_000;
/// The shortest round trip is forgotten after this, in case the route has changed.
const BASE_LIFE: Nanos = Nanos::micros(10_000_000);
/// On a long path, the pacer lets this much time's worth leave together.
const BURST_NANOS: u32 = 1_000_000;

#[derive(Default)]
pub(super) struct Congestion {
    pub(super) cwnd: u32,
    /// After how many bytes to ask for an acknowledgement: at once, until there has been one.
    pub(super) ask_every: u32,
    max_cwnd: u32,
    /// What cwnd grows by in a round trip.
    step: u32,
    is_slow_start: bool,
    /// The round trip of the empty path, and when that is forgotten.
    base_nanos: u32,
    base_expiry: Instant,
    /// The three shortest since then, of different rounds, in ascending order.
    lowest: [u32; 3],
    /// The last round trip, and the queue in it.
    nanos: u32,
    queue_nanos: u32,
    /// Whether both hosts can tell their own delay.
    pub(super) is_prompt: bool,
    /// How many rounds in a row have shown no queue.
    empty_rounds: u8,
    /// Counts the cuts that delay has caused.
    cuts: u8,
    /// For how many more rounds a loss keeps the growth low.
    wary_rounds: u8,
    long: LongPath,
    round: Round,
    /// Bytes with an earlier stamp were sent before cwnd last shrank.
    recovery_end: Seq,
    /// The least that it shrinks to because of them.
    floor: u32,
    pub(super) pacer: Pacer,
}

#[derive(Default)]
struct Round {
    /// It ends when a byte with this stamp has arrived.
    end: Seq,
    /// The shortest round trip, and the queue in it.
    shortest: Option<(u32, u32)>,
    began: Instant,
    arrived: u32,
    lost: u32,
    is_marked: bool,
    /// Whether what was taken for the empty path has turned out to have had a queue.
    has_drained: bool,
}

/// What a peer's congestion control is told of its stream.
#[derive(Clone, Copy)]
pub(super) struct Flight {
    /// The stamp of the next byte to be sent.
    pub(super) stamp: Seq,
    /// The most stream bytes in a datagram.
    pub(super) datagram: u32,
    pub(super) now: Instant,
}

impl Congestion {
    pub(super) fn new(datagram: u32, max_cwnd: u32) -> Self {
        let cwnd = (FIRST_CWND_DATAGRAMS * datagram).min(max_cwnd);
        Self { cwnd, max_cwnd, step: cwnd, floor: cwnd / 2, is_slow_start: true, ..Self::default() }
    }

    /// A full datagram took `nanos`, of which the hosts and reordering may account for `host_nanos`.
    pub(super) fn on_sample(&mut self, nanos: u32, host_nanos: u32, now: Instant) {
        let host_nanos = if self.is_prompt { host_nanos } else { 0 };
        if now >= self.base_expiry {
            self.lowest = [0; _];
        }
        if nanos <= self.base_nanos || now >= self.base_expiry {
            let noise = nanos / 32 + host_nanos + 1000;
            self.round.has_drained |= self.is_prompt && nanos + noise < self.base_nanos;
            self.base_nanos = nanos;
            self.base_expiry = BASE_LIFE.after(now);
        }
        let is_queued = match self.is_long() {
            true => nanos > self.base_nanos + SCHEDULING_NANOS.max(self.base_nanos / 16),
            false => self.is_prompt && nanos > 2 * self.base_nanos + host_nanos,
        };
        if self.is_slow_start && is_queued {
            self.step = if self.is_long() { self.step.min(self.cwnd / 4) } else { 0 };
        }
        if self.round.shortest.is_none_or(|(shortest, _)| nanos < shortest) {
            self.round.shortest = Some((nanos, nanos.saturating_sub(self.base_nanos + host_nanos)));
        }
    }

    /// The peer's echo has moved from `before` to `echo`, past `lost` bytes that did not arrive.
    #[inline]
    pub(super) fn on_echo(&mut self, before: Seq, echo: Seq, lost: u32, flight: Flight) {
        // A window that is not being used proves nothing about the path.
        if flight.stamp - before >= self.cwnd / 4 {
            self.grow(echo, (echo - before).saturating_sub(lost), flight);
        } else {
            self.round.end = flight.stamp;
            if SHORT_QUEUES {
                (self.round.began, self.round.arrived) = (flight.now, 0);
            }
            // A pace that was set behind a long queue may be what keeps it unused, and no round ends.
            if let Some((nanos, _)) = self.round.shortest
                && self.is_long()
                && nanos < self.nanos / 2
            {
                self.nanos = nanos;
                self.set_pace(flight.datagram);
            }
        }
        // Keeps the mark from falling so far behind that it wraps.
        self.recovery_end = self.recovery_end.later(echo + (2 * self.max_cwnd).wrapping_neg());
        self.set_ask_every();
    }

    fn grow(&mut self, echo: Seq, seen: u32, flight: Flight) {
        self.cwnd = self.max_cwnd.min(self.cwnd + share(self.step, seen.min(self.cwnd), self.cwnd));
        if SHORT_QUEUES {
            self.round.arrived = self.round.arrived.saturating_add(seen);
        }
        if echo > self.round.end {
            self.end_round(flight);
        }
    }

    fn end_round(&mut self, flight: Flight) {
        if !SHORT_QUEUES {
            self.round.end = flight.stamp;
            self.step = if self.is_slow_start { self.cwnd } else { flight.datagram };
            return;
        }
        let next = Round { end: flight.stamp, began: flight.now, ..Round::default() };
        let round = core::mem::replace(&mut self.round, next);
        let old_nanos = self.nanos;
        if let Some((nanos, mut queue_nanos)) = round.shortest {
            if !self.is_prompt {
                self.base_nanos = self.third_lowest(nanos);
                queue_nanos = nanos.saturating_sub(self.base_nanos);
            }
            self.nanos = nanos;
            self.queue_nanos = queue_nanos;
            // A smaller window may keep a longer queue, so the largest give way first.
            let leeway =
                (LEEWAY_NANOS * root(flight.datagram) / root(self.cwnd)).min(4 * LEEWAY_NANOS);
            let target = self.target() + if self.is_prompt { leeway } else { SCHEDULING_NANOS };
            if (self.queue_nanos > target || round.has_drained) && !self.is_long() {
                self.start_recovery(flight);
                // A sender that began behind a queue takes it for part of the path, until a deep
                // cut shortens it. Then it halves until the queue is gone.
                let is_deep = round.has_drained || self.cuts.is_multiple_of(16);
                let excess = if is_deep { nanos } else { (self.queue_nanos - target) / 4 };
                self.cuts = self.cuts.wrapping_add(1);
                self.shrink(share(self.cwnd, excess, nanos).max(self.cwnd / 16));
            }
        }
        let has_queue = self.has_queue() || round.is_marked;
        self.empty_rounds = if has_queue { 0 } else { self.empty_rounds.saturating_add(1) };
        if self.is_long() {
            self.end_long_round(&round, old_nanos, flight);
        }
        if !(self.is_long() && has_queue) {
            self.is_slow_start &= round.lost <= self.cwnd / 8 + 2 * flight.datagram;
        }
        // Growing by the root of cwnd is what brings senders to equal shares.
        let fair = root(self.cwnd.max(flight.datagram / 4)) * root(flight.datagram) / 48;
        self.step = match has_queue {
            _ if self.is_long()
                && let Some(step) = self.long_step(flight.datagram) =>
            {
                step
            }
            true if self.is_slow_start => self.cwnd / 4,
            false if self.is_slow_start => self.cwnd,
            true if !self.is_fine_grained() => flight.datagram,
            true => fair,
            false if !self.is_fine_grained() => {
                flight.datagram.max(self.cwnd / 32 * u32::from(self.empty_rounds.min(2)))
            }
            false if self.empty_rounds < 8 => fair,
            false => fair.max(self.cwnd / 16),
        };
        // A queue that never empties looks like none, and only its losses give it away.
        if self.wary_rounds > 0 && self.is_fine_grained() && !self.is_slow_start {
            self.step = self.step.min(self.cwnd / 16);
        }
        self.wary_rounds = self.wary_rounds.saturating_sub(1);
        self.set_pace(flight.datagram);
    }

    /// Notes a round's shortest trip, and returns that of the empty path. A poll that is preempted
    /// after reading its clock can make two rounds look short, which would pass for a queue in all
    /// the others.
    fn third_lowest(&mut self, mut nanos: u32) -> u32 {
        for low in &mut self.lowest {
            if *low == 0 || (1..*low).contains(&nanos) {
                core::mem::swap(low, &mut nanos);
            }
        }
        self.lowest.into_iter().fold(0, u32::max)
    }

    /// `len` bytes that were sent at `stamp` are lost.
    pub(super) fn on_loss(&mut self, stamp: Seq, len: u32, flight: Flight) {
        if !SHORT_QUEUES {
            if stamp >= self.recovery_end {
                self.start_recovery(flight);
            }
            return self.shrink(self.cwnd);
        }
        self.round.lost = self.round.lost.saturating_add(len);
        let was_calm = self.is_calm();
        self.wary_rounds = WARY_ROUNDS;
        if stamp >= self.recovery_end {
            let is_slow_start = self.is_slow_start;
            self.start_recovery(flight);
            if self.is_long() {
                self.on_long_loss(was_calm, is_slow_start);
            } else if self.has_queue() {
                self.shrink(share(self.cwnd, self.queue_nanos - self.least_queue(), self.nanos));
            } else {
                self.floor = self.floor.max(self.cwnd.min(flight.datagram / 4));
                self.is_slow_start = is_slow_start && self.cwnd >= 4 * flight.datagram;
            }
        }
        if self.round.lost > self.floor.max(2 * flight.datagram) && self.is_fine_grained() {
            // Most of a window is gone, and halving would take several more such rounds.
            self.floor = self.floor.min(flight.datagram / 4);
            self.is_slow_start = false;
        }
        self.shrink(len);
        self.set_pace(flight.datagram);
    }

    /// Routers have marked `count` more datagrams, up to the one with the stamp `echo`.
    pub(super) fn on_marks(&mut self, echo: Seq, count: u16, flight: Flight) {
        if echo > self.recovery_end {
            self.start_recovery(flight);
        }
        self.round.is_marked = true;
        // Outside a datacenter, one mark means as much as a loss does to TCP.
        self.shrink(if self.is_long() {
            self.cwnd
        } else {
            flight.datagram / 4 * u32::from(count)
        });
    }

    /// Whether cwnd has grown to `bytes`, and the path shows no queue.
    #[inline]
    pub(super) fn could_carry(&self, bytes: u32) -> bool {
        SHORT_QUEUES && self.cwnd >= bytes && self.nanos != 0 && !self.has_queue()
    }

    fn set_ask_every(&mut self) {
        // Each answer lets that much leave together, which a long path's queue may not hold.
        let part = if self.is_long() { 32 } else { 8 };
        self.ask_every = (self.cwnd / part).max(self.cwnd.min(64 << 10) / 4);
    }

    fn start_recovery(&mut self, flight: Flight) {
        self.recovery_end = flight.stamp;
        let least = if self.is_fine_grained() { flight.datagram / 32 } else { 2 * flight.datagram };
        self.floor = least.max(self.cwnd / 2).min(self.cwnd);
        self.is_slow_start = false;
    }

    fn shrink(&mut self, bytes: u32) {
        self.cwnd = self.cwnd.saturating_sub(bytes).max(self.floor);
        self.set_ask_every();
        if !self.is_slow_start {
            self.step = self.step.min(self.cwnd / 4);
        }
    }

    fn target(&self) -> u32 {
        TARGET_NANOS + self.base_nanos / 6
    }

    /// Less than this may be noise.
    fn least_queue(&self) -> u32 {
        BURST_NANOS.min(self.target() / 2)
    }

    /// Whether three rounds have ended since the last loss.
    fn is_calm(&self) -> bool {
        self.wary_rounds <= WARY_ROUNDS - 3
    }

    fn has_queue(&self) -> bool {
        self.queue_nanos > self.least_queue()
    }

    /// Whether round trips are so short and well known that less than a datagram in each will do.
    fn is_fine_grained(&self) -> bool {
        SHORT_QUEUES && self.is_prompt && !self.is_long()
    }

    fn is_long(&self) -> bool {
        SHORT_QUEUES && self.base_nanos >= LONG_PATH_NANOS
    }

    /// Acknowledgements space out the datagrams of most windows well enough.
    fn set_pace(&mut self, datagram: u32) {
        // Following each round trip in full would bunch senders together.
        let nanos = if self.is_fine_grained() {
            self.base_nanos + STEADY_NANOS + self.queue_nanos.min(100_000) / 4
        } else {
            self.nanos
        };
        let even = match self.cwnd.checked_sub(datagram) {
            Some(_) => share(nanos, datagram, self.cwnd),
            None => (nanos / 16).saturating_mul(16 * datagram / self.cwnd),
        };
        let is_short = self.cwnd < self.max_cwnd.min(4 * datagram);
        self.pacer.interval_nanos = match self.is_long() {
            _ if is_short => even,
            true if self.is_slow_start => even / 2,
            true => even - even / 4,
            false => 0,
        };
        self.pacer.burst_nanos = match is_short {
            true => 0,
            false => BURST_NANOS.max(self.pacer.interval_nanos.saturating_mul(4)),
        };
    }
}

/// The square root of a positive number to within 7%, without the table that `isqrt` takes.
fn root(value: u32) -> u32 {
    let half = value.ilog2().div_ceil(2);
    ((1 << half) + (value >> half)) / 2
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounds_that_a_stale_clock_shortens_make_no_queue_of_the_others() {
        for trips in [[50, 50, 45, 50, 50], [50, 45, 45, 50, 50], [45, 50, 50, 45, 50]] {
            let (mut congestion, mut echo) = (Congestion::new(1428, 1 << 20), Seq::default());
            for millis in trips {
                let now = Instant::ZERO;
                let flight = Flight { stamp: echo + congestion.cwnd, datagram: 1428, now };
                congestion.on_sample(millis * 1_000_000, 0, now);
                congestion.on_echo(echo, flight.stamp, 0, flight);
                echo = flight.stamp;
                assert!(congestion.nanos == millis * 1_000_000 && !congestion.has_queue());
            }
        }
    }

    #[test]
    fn a_pace_that_leaves_the_window_unused_follows_the_round_trip_down() {
        let (mut congestion, mut echo) = (Congestion::new(1428, 1 << 20), Seq::default());
        let paces = [(50, 1), (400, 1), (50, 8)].map(|(millis, unused)| {
            let flight = Flight {
                stamp: echo + congestion.cwnd / unused,
                datagram: 1428,
                now: Instant::ZERO,
            };
            congestion.on_sample(millis * 1_000_000, 0, Instant::ZERO);
            congestion.on_echo(echo, flight.stamp, 0, flight);
            echo = flight.stamp;
            congestion.pacer.interval_nanos
        });
        assert!(paces[2] < paces[1] / 4, "{paces:?}");
    }

    #[test]
    fn no_order_of_news_closes_the_window_or_overflows() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut congestion = Congestion::new(1428, 1 << random.u32(12..29));
            let (mut echo, mut now) = (Seq::default(), Instant::ZERO);
            congestion.is_prompt = random.bool();
            for _ in 0..2000 {
                let mut any = |bits: u32| 1 + (random.u32(..1 << bits) >> random.u32(..bits));
                let flight = Flight { stamp: echo + any(28), datagram: 256 + any(15), now };
                now = Nanos(any(30).into()).after(now);
                match any(4) % 4 {
                    0 => congestion.on_sample(any(28), any(26), now),
                    1 => congestion.on_marks(echo, any(15) as u16, flight),
                    2 => congestion.on_loss(echo + any(20).wrapping_neg(), any(20), flight),
                    _ => {
                        congestion.on_echo(echo, flight.stamp, 0, flight);
                        echo = flight.stamp;
                    }
                }
                assert!((8..=congestion.max_cwnd).contains(&congestion.cwnd), "seed {seed}");
            }
        }
    }
}
