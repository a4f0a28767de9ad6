//! The outcomes as a table, a line at a time.

use crate::bench::{Outcome, PERCENTILES};
use crate::quantity::{number_text, size_text};

fn columns(
    [test, route, size, median, unit]: [&str; 5],
    tail: impl Iterator<Item = String>,
) -> String {
    let tail: String = tail.map(|text| format!(" {text:>8}")).collect();
    format!("{test:<10} {route:<5} {size:>9} {median:>9} {unit:<6}{tail}").trim_end().into()
}

pub(crate) fn heading() -> String {
    let names = PERCENTILES.iter().map(|&(name, _)| name.into());
    columns(["test", "route", "size", "median", ""], names)
}

pub(crate) fn line(outcome: &Outcome) -> String {
    let (test, size) = (outcome.workload.test, size_text(outcome.workload.size as u64));
    let cells = [test.name(), outcome.route, &size, &number_text(outcome.value), test.unit()];
    columns(cells, outcome.percentiles.into_iter().flatten().map(number_text))
}
