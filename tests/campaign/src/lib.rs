//! The simulation campaign. A seed picks a cluster, a workload and faults; a model that sees only
//! the public interface judges all that happens. `docs/contributing.md` says how to run it.

mod accesses;
mod atomics;
mod connections;
mod endings;
mod faults;
mod hosts;
mod journal;
mod medium;
mod memory;
mod messages;
mod nic;
mod operations;
mod order;
mod outages;
mod plan;
mod regions;
mod rounds;
mod site;
mod stalls;
mod world;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

/// A campaign stops once this many seeds have failed.
const MAX_FAILURES: usize = 40;

/// What a campaign found.
#[derive(Debug, Default)]
pub struct Report {
    /// How many seeds passed.
    pub passed: u64,
    /// The seeds that failed, and why.
    pub failures: Vec<(u64, String)>,
    /// The calls, completions and packets that led to the first failure.
    pub trace: String,
    /// How many seeds reached each rare branch.
    pub reached: BTreeMap<&'static str, u64>,
}

/// Runs each seed.
pub fn run(seeds: Range<u64>) -> Report {
    let mut report = Report::default();
    for seed in seeds {
        let outcome = journal::record(seed, false);
        outcome.reached.into_iter().for_each(|name| *report.reached.entry(name).or_default() += 1);
        match outcome.failure {
            None => report.passed += 1,
            Some(why) => report.failures.push((seed, why)),
        }
        if report.failures.len() == MAX_FAILURES {
            break;
        }
    }
    // Runs repeat exactly, so only one that has failed need pay for a trace.
    if let Some(&(seed, _)) = report.failures.first() {
        report.trace = journal::record(seed, true).trace;
    }
    report
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.trace)?;
        if self.failures.is_empty() {
            writeln!(f, "   seeds  rare branch")?;
            self.reached.iter().try_for_each(|(name, seeds)| writeln!(f, "{seeds:>8}  {name}"))?;
        }
        for (seed, why) in &self.failures {
            writeln!(f, "FAILED: make sim SEED={seed}: {why}")?;
        }
        write!(f, "{} seeds passed and {} failed ", self.passed, self.failures.len())
    }
}
