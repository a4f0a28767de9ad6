//! Which stream bytes are on their way, and which are lost.
//!
//! Every byte sent, for the first time or again, takes the next *stamp*. A receiver echoes the
//! newest stamp that it saw, so a byte that it lacks and whose stamp is older than the echo is
//! lost, or at least overtaken. That finds a lost retransmission as quickly as any other loss, and
//! while nothing is lost the whole ledger is one entry.

use super::sequence::{MAX_SPANS, Seq, Span};
use super::shuffle;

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

    /// Forgets the bytes before `offset`, and returns how many they were.
    #[inline]
    fn trim(&mut self, offset: Seq) -> u32 {
        let count = offset.later(self.offset).earlier(self.end()) - self.offset;
        *self =
            Self { stamp: self.stamp + count, offset: self.offset + count, len: self.len - count };
        count
    }
}

const MAX_RUNS: usize = 2 * MAX_SPANS;
/// Entries that only retransmissions may use.
const RESERVED_RUNS: usize = 4;

#[derive(Default)]
pub(super) struct Ledger {
    /// In the order sent.
    runs: heapless::Vec<Run, MAX_RUNS>,
    /// The stamp of the next byte to be sent.
    pub(super) stamp: Seq,
    pub(super) echoed: Seq,
    /// Bytes with an earlier stamp are to be sent again.
    lost_before: Seq,
}

impl Ledger {
    #[inline]
    pub(super) fn in_flight(&self) -> u32 {
        self.stamp - self.echoed
    }

    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.runs.len() + RESERVED_RUNS < MAX_RUNS
    }

    /// Notes that bytes were sent: new ones, or the first of [`next_lost`](Self::next_lost).
    #[inline]
    pub(super) fn record(&mut self, offset: Seq, len: u32, again: bool) {
        if again {
            self.runs[0].trim(offset + len);
            if self.runs[0].len == 0 {
                shuffle::remove(&mut self.runs, 0);
            }
        }
        let run = Run { stamp: self.stamp, offset, len };
        self.stamp += len;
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
        let len = self.runs.iter().fold(run.end(), |last, run| last.later(run.end())) - offset;
        self.runs.clear();
        self.runs.extend([Run { stamp: self.stamp + len.wrapping_neg(), offset, len }]);
        self.lost_before = self.stamp;
    }

    /// Forgets the bytes before `acked` and in `spans`, and returns how many they were.
    #[inline]
    pub(super) fn acknowledge(&mut self, acked: Seq, spans: impl IntoIterator<Item = Span>) -> u32 {
        let mut forgotten = 0;
        self.runs.retain_mut(|run| {
            forgotten += run.trim(acked);
            run.len != 0
        });
        forgotten += spans.into_iter().map(|span| self.forget(span)).sum::<u32>();
        // Keeps the mark from falling so far behind that it wraps.
        self.lost_before = match self.runs.first() {
            Some(oldest) => self.lost_before.later(oldest.stamp),
            None => self.stamp,
        };
        forgotten
    }

    #[cold]
    fn forget(&mut self, span: Span) -> u32 {
        let total = |ledger: &Self| ledger.runs.iter().map(|run| run.len).sum::<u32>();
        let total_before = total(self);
        let mut index = 0;
        while let Some(&run) = self.runs.get(index) {
            let mut after = run;
            after.trim(span.end);
            let before = Run { len: span.start.later(run.offset) - run.offset, ..run };
            if before.len >= run.len || after.len == run.len {
                // The span lies outside the run.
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
        total_before - total(self)
    }

    /// Whether `echo` is the first to have passed the missing bytes that start at `offset`.
    #[cold]
    pub(super) fn is_newly_passed(&self, offset: Seq, echo: Seq) -> bool {
        let run = self.runs.iter().find(|run| run.offset == offset);
        run.is_some_and(|run| self.echoed <= run.stamp && run.stamp < echo)
    }

    /// Whether bytes were overtaken that have not been called lost.
    #[inline]
    pub(super) fn has_doubts(&self) -> bool {
        let doubted = |run: &Run| run.stamp + run.len > self.lost_before;
        self.lost_before < self.echoed
            && self.runs.iter().take_while(|run| run.stamp < self.echoed).any(doubted)
    }

    /// Calls lost whatever is still missing from before `stamp`.
    #[inline]
    pub(super) fn give_up_before(&mut self, stamp: Seq) {
        self.lost_before = self.lost_before.later(stamp);
    }

    #[inline]
    pub(super) fn next_lost(&self) -> Option<Run> {
        let run = self.runs.first().filter(|run| run.stamp < self.lost_before)?;
        Some(Run { len: run.len.min(self.lost_before - run.stamp), ..*run })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(offset: u32) -> Seq {
        Seq::default() + offset
    }

    fn lost(ledger: &Ledger) -> Option<(u32, u32)> {
        ledger.next_lost().map(|run| (run.offset - at(0), run.len))
    }

    #[test]
    fn only_overtaken_gaps_are_lost_and_so_is_a_lost_retransmission() {
        let mut ledger = Ledger::default();
        (0..5).for_each(|index| ledger.record(at(index * 100), 100, false));
        ledger.acknowledge(at(100), [Span { start: at(200), end: at(300) }]);
        ledger.give_up_before(at(300));
        assert_eq!(lost(&ledger), Some((100, 100)));
        ledger.record(at(100), 100, true);
        ledger.record(at(500), 100, false);
        assert_eq!(lost(&ledger), None);
        ledger.acknowledge(at(100), [Span { start: at(200), end: at(600) }]);
        ledger.give_up_before(at(700));
        assert_eq!(lost(&ledger), Some((100, 100)));
    }

    #[test]
    fn a_full_ledger_forgets_no_missing_byte() {
        let mut ledger = Ledger::default();
        (0..MAX_RUNS as u32 + 1).for_each(|index| ledger.record(at(index * 10), 5, false));
        assert_eq!(lost(&ledger), Some((0, MAX_RUNS as u32 * 10 + 5)));
    }
}
