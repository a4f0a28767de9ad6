//! `campaign [FIRST_SEED [RUNS]]`

use std::process::ExitCode;
use std::time::Instant;

fn main() -> ExitCode {
    let numbers: Result<Vec<u64>, _> = std::env::args().skip(1).map(|text| text.parse()).collect();
    let (first, runs) = match numbers.as_deref() {
        Ok([]) => (0, 1000),
        Ok(&[first]) => (first, 1),
        Ok(&[first, runs]) => (first, runs),
        _ => {
            eprintln!("usage: campaign [FIRST_SEED [RUNS]], in whole numbers");
            return ExitCode::from(2);
        }
    };
    let start = Instant::now();
    let report = cambric_tests_campaign::run(first..first.saturating_add(runs));
    println!("{report}in {:.1} s", start.elapsed().as_secs_f64());
    if report.failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
