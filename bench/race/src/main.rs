//! Races Cambric against UCX, libfabric, NIXL and Mooncake. `make race` builds the contenders and runs this inside
//! `isolate`; docs/performance.md gives the method.
//!
//! `cambric-race [--quick] [PREFIX,...]` fails if a contender cannot run, but not for a missed
//! target.

mod contender;
mod heat;
mod judge;
mod plot;
mod probe;
mod rows;
mod run;
mod table;
#[path = "../../../std-shim/cli/src/bench/test.rs"]
mod test;
mod workload;

use std::env;
use std::process::ExitCode;

use heat::Heat;
use run::Conditions;

fn race() -> Result<(), String> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let words = arguments.iter().flat_map(|argument| argument.split(','));
    let (flags, prefixes): (Vec<_>, Vec<_>) = words.partition(|&word| word == "--quick");
    let (rounds, seconds) = match (flags.is_empty(), prefixes.is_empty()) {
        (false, _) => (5, 0.06),
        // All rows together would take too long with more.
        (true, true) => (7, 0.08),
        (true, false) => (11, 0.1),
    };
    let conditions = Conditions { seconds, cpus: probe::two_cpus()? };

    let rows = rows::select(&prefixes)?;
    let mut heats = Heat::for_rows(&rows);
    for round in 0..rounds {
        eprintln!("round {} of {rounds}", round + 1);
        heats.iter_mut().for_each(|heat| heat.run_round(round, conditions));
    }
    table::print_ratios(&rows, &heats);
    plot::draw_sweep(&rows, &heats).map_err(|error| format!("cannot draw the sweep: {error}"))?;
    table::print_contenders(&rows, &heats).then_some(()).ok_or("not every contender ran".into())
}

fn main() -> ExitCode {
    let Err(why) = race() else { return ExitCode::SUCCESS };
    eprintln!("race: {why}");
    ExitCode::FAILURE
}
