//! Runs the contenders of one workload in alternation.

use crate::contender::Contender;
use crate::judge::{Comparison, Placement, Sample, compare};
use crate::probe::crossing_nanos;
use crate::rows::Row;
use crate::run::{Conditions, run};
use crate::workload::Workload;

/// A heat with a contender that is slow to start runs only once in this many rounds.
const SLOW_STRIDE: usize = 2;

/// A contender's run in each round, or why it could not run.
pub(crate) type Record = Result<Vec<Sample>, String>;

pub(crate) struct Heat {
    pub(crate) workload: Workload,
    pub(crate) entries: Vec<(Contender, Record)>,
}

impl Heat {
    /// One heat for each workload among `rows`, with everyone who is compared on it.
    pub(crate) fn for_rows(rows: &[Row]) -> Vec<Self> {
        let mut heats: Vec<Self> = Vec::new();
        for row in rows {
            let known = heats.iter().position(|heat| heat.workload == row.workload);
            let index = known.unwrap_or_else(|| {
                heats.push(Self { workload: row.workload, entries: Vec::new() });
                heats.len() - 1
            });
            for &contender in [row.subject].iter().chain(row.rivals) {
                if heats[index].record(contender).is_none() {
                    heats[index].entries.push((contender, Ok(Vec::new())));
                }
            }
        }
        heats
    }

    pub(crate) fn of<'a>(row: &Row, heats: &'a [Self]) -> &'a Self {
        heats.iter().find(|heat| heat.workload == row.workload).expect("every row has a heat")
    }

    /// The comparison with the rival against which the row's subject does worst. There is none
    /// unless each rival has a pair.
    pub(crate) fn hardest(
        &self,
        row: &Row,
        placement: Placement,
    ) -> Option<(Contender, Comparison)> {
        let samples = |contender| self.record(contender)?.as_deref().ok();
        let more_is_better = self.workload.test.more_is_better();
        let against = |&rival| {
            Some((
                rival,
                compare([samples(row.subject)?, samples(rival)?], placement, more_is_better)?,
            ))
        };
        let comparisons: Option<Vec<_>> = row.rivals.iter().map(against).collect();
        comparisons?.into_iter().min_by(|a, b| a.1.lead.median.total_cmp(&b.1.lead.median))
    }

    fn record(&self, contender: Contender) -> Option<&Record> {
        self.entries.iter().find(|entry| entry.0 == contender).map(|entry| &entry.1)
    }

    /// Runs everyone once. Each round starts with another contender.
    pub(crate) fn run_round(&mut self, round: usize, conditions: Conditions) {
        let counted = self.workload.is_counted();
        let is_slow = self.entries.iter().any(|entry| entry.0.starts_slowly());
        if (counted && round > 0) || (is_slow && !round.is_multiple_of(SLOW_STRIDE)) {
            return;
        }
        let probe = || if counted { 0.0 } else { crossing_nanos(conditions.cpus) };
        let (mut before, count) = (probe(), self.entries.len());
        let first = if is_slow { round / SLOW_STRIDE } else { round };
        for turn in first..first + count {
            let (contender, record) = &mut self.entries[turn % count];
            let Ok(samples) = record else { continue };
            let outcome = run(*contender, self.workload, conditions);
            let after = probe();
            match outcome {
                Ok(figure) => samples.push(Sample { figure, crossing_nanos: [before, after] }),
                Err(why) => *record = Err(why),
            }
            before = after;
        }
    }
}
