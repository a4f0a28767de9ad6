//! Which stream bytes are on their way, and which are lost.
//!
//! Every byte sent, for the first time or again, takes the next *stamp*. A receiver names a
//! [`Horizon`] before which it has stopped waiting, so a lost retransmission is found as quickly
//! as any other loss, and while nothing is lost the map has no entries.

use super::sequence::{Horizon, MAX_RANGES, Range, Seq};
use super::shuffle;
use crate::hint::rarely;

/// Unacknowledged bytes that were sent one after another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Run {
    pub(super) stamp: Seq,
    pub(super) offset: Seq,
    pub(super) len: u32,
}

impl Run {
    fn end(&self) -> Seq {
        self.offset + self.len
    }

    /// Forgets the bytes before `offset`.
    #[inline]
    fn trim(&mut self, offset: Seq) {
        let count = offset.later(self.offset).earlier(self.end()) - self.offset;
        self.stamp += count;
        self.offset += count;
        self.len -= count;
    }

    /// Its front, as far as that lies before `horizon`.
    fn before(self, horizon: Horizon) -> Option<Self> {
        let len = self.len.min(horizon.stamp - self.stamp).min(horizon.offset - self.offset);
        (self.stamp < horizon.stamp && self.offset < horizon.offset).then_some(Self { len, ..self })
    }
}

const MAX_RUNS: usize = 2 * MAX_RANGES;
/// Entries that only retransmissions may use.
const RESERVED_RUNS: usize = 4;

#[derive(Default)]
pub(super) struct SentMap {
    /// In the order sent.
    runs: heapless::Vec<Run, MAX_RUNS>,
    /// The stream's bytes from here on were the last to be sent, once each, and are in no run yet.
    fresh: Seq,
    /// The stamp of the next byte to be sent.
    pub(super) stamp: Seq,
    pub(super) echoed: Seq,
    /// What is still unacknowledged before this is lost.
    horizon: Option<Horizon>,
}

impl SentMap {
    #[inline]
    pub(super) fn in_flight(&self) -> u32 {
        self.stamp - self.echoed
    }

    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.runs.len() + RESERVED_RUNS < MAX_RUNS
    }

    /// Whether all that is unacknowledged was sent once, and none of it is known to be lost.
    #[inline]
    pub(super) fn is_plain(&self) -> bool {
        self.runs.is_empty()
    }

    /// The lost bytes that come first in the stream.
    #[inline]
    pub(super) fn next_lost(&self) -> Option<Run> {
        self.horizon.and_then(|horizon| self.first_before(rarely(horizon)))
    }

    #[inline(never)]
    fn first_before(&self, horizon: Horizon) -> Option<Run> {
        let lost = self.runs.iter().filter_map(|run| run.before(horizon));
        lost.max_by_key(|run| horizon.offset - run.offset)
    }

    /// Notes that new bytes were sent.
    #[inline]
    pub(super) fn record(&mut self, len: u32) {
        self.stamp += len;
    }

    /// Notes that the first `len` bytes of [`next_lost`](Self::next_lost) were sent again. New bytes
    /// have been sent up to `sent`.
    pub(super) fn record_again(&mut self, offset: Seq, len: u32, sent: Seq) {
        self.close_run(sent);
        self.forget(Range { start: offset, end: offset + len });
        self.stamp += len;
        self.push(offset, len);
    }

    fn close_run(&mut self, sent: Seq) {
        let offset = core::mem::replace(&mut self.fresh, sent);
        if offset != sent {
            self.push(offset, sent - offset);
        }
    }

    /// Enters the bytes that were stamped last.
    fn push(&mut self, offset: Seq, len: u32) {
        let run = Run { stamp: self.stamp + len.wrapping_neg(), offset, len };
        match self.runs.last_mut() {
            Some(last) if last.end() == offset && last.stamp + last.len == run.stamp => {
                last.len += len;
            }
            _ => self.runs.push(run).unwrap_or_else(|run| self.start_over(run)),
        }
    }

    /// Makes room by calling everything lost. The next acknowledgement corrects that.
    #[cold]
    fn start_over(&mut self, run: Run) {
        let offset = self.runs.iter().fold(run.offset, |first, run| first.earlier(run.offset));
        let end = self.runs.iter().fold(run.end(), |last, run| last.later(run.end()));
        self.runs.clear();
        self.runs.extend([Run { stamp: self.stamp + (offset - end), offset, len: end - offset }]);
        self.horizon = Some(Horizon { stamp: self.stamp, offset: end });
    }

    /// Forgets the bytes before `acked`.
    #[inline]
    pub(super) fn acknowledge(&mut self, acked: Seq) {
        self.fresh = self.fresh.later(acked);
        self.runs.retain_mut(|run| {
            run.trim(acked);
            run.len != 0
        });
        self.horizon.take_if(|horizon| horizon.offset <= acked);
    }

    /// Takes a SACK: before `horizon`, only `ranges` have arrived. Returns what it is the first
    /// to call lost.
    #[cold]
    pub(super) fn take_sack(
        &mut self,
        horizon: Horizon,
        ranges: impl IntoIterator<Item = Range>,
        sent: Seq,
    ) -> impl Iterator<Item = Run> {
        self.close_run(sent);
        ranges.into_iter().for_each(|range| self.forget(range));
        let old = self.horizon.replace(horizon);
        self.runs.iter().filter_map(move |run| {
            let mut lost = run.before(horizon)?;
            old.and_then(|old| lost.before(old)).inspect(|known| lost.trim(known.end()));
            (lost.len != 0).then_some(lost)
        })
    }

    /// With no room to split a run, the range stays in it, and may be sent again.
    fn forget(&mut self, range: Range) {
        let mut index = 0;
        while let Some(&run) = self.runs.get(index) {
            let mut after = run;
            after.trim(range.end);
            let before = Run { len: range.start.later(run.offset) - run.offset, ..run };
            if before.len >= run.len || after.len == run.len {
                // The range lies outside the run.
            } else if before.len == 0 && after.len == 0 {
                shuffle::remove(&mut self.runs, index);
                continue;
            } else if before.len == 0 || after.len == 0 {
                self.runs[index] = if before.len == 0 { after } else { before };
            } else if self.has_room() && shuffle::insert(&mut self.runs, index + 1, after).is_ok() {
                self.runs[index] = before;
            }
            index += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(offset: u32) -> Seq {
        Seq::default() + offset
    }

    fn lost(map: &SentMap) -> Option<(u32, u32)> {
        map.next_lost().map(|run| (run.offset - at(0), run.len))
    }

    #[test]
    fn only_gaps_before_the_horizon_are_lost_and_so_is_a_lost_retransmission() {
        let mut map = SentMap::default();
        (0..5).for_each(|_| map.record(100));
        map.acknowledge(at(100));
        let sack = |map: &mut SentMap, stamp, end, sent| {
            let horizon = Horizon { stamp: at(stamp), offset: at(end) };
            let ranges = [Range { start: at(200), end: at(end) }];
            map.take_sack(horizon, ranges, at(sent)).next().map(|lost| lost.len)
        };
        assert_eq!(
            [sack(&mut map, 300, 300, 500), sack(&mut map, 300, 300, 500)],
            [Some(100), None]
        );
        assert_eq!(lost(&map), Some((100, 100)));
        map.record_again(at(100), 100, at(500));
        map.record(100);
        assert_eq!(lost(&map), None);
        assert_eq!(sack(&mut map, 700, 600, 600), Some(100));
        assert_eq!(lost(&map), Some((100, 100)));
    }

    #[test]
    fn a_full_map_forgets_no_missing_byte() {
        let mut map = SentMap::default();
        (0..MAX_RUNS as u32 + 1).for_each(|index| map.record_again(at(index * 10), 5, at(0)));
        assert_eq!(lost(&map), Some((0, MAX_RUNS as u32 * 10 + 5)));
    }
}
