//! Prints the outcome as Markdown.

use std::collections::BTreeSet;

use crate::contender::Contender;
use crate::heat::Heat;
use crate::judge::{Comparison, Sample, Spread, compare};
use crate::rows::{Row, SWEEP};
use crate::run::Figure;

/// Three significant digits.
fn short(value: f64) -> String {
    let decimals = if value > 0.0 { 2.0 - value.log10().floor() } else { 0.0 };
    format!("{value:.*}", decimals.clamp(0.0, 5.0) as usize)
}

fn cell(figure: Figure, unit: &str) -> String {
    let tail = figure.p99.map(|p99| format!(" (p99 {})", short(p99))).unwrap_or_default();
    format!("{} {unit}{tail}", short(figure.value))
}

/// The comparison with the rival against which the subject does worst.
fn hardest(row: &Row, heat: &Heat) -> Option<(Contender, Comparison)> {
    let samples = |contender| heat.record(contender)?.as_deref().ok();
    let against = |&rival| Some((rival, compare(samples(row.subject)?, samples(rival)?)?));
    let sign = if row.workload.test.more_is_better() { 1.0 } else { -1.0 };
    let lead = |entry: &(Contender, Comparison)| sign * entry.1.ratio.median;
    let comparisons: Option<Vec<_>> = row.rivals.iter().map(against).collect();
    comparisons?.into_iter().min_by(|a, b| lead(a).total_cmp(&lead(b)))
}

fn is_met(row: &Row, comparison: &Comparison) -> bool {
    let figure = if row.is_absolute { comparison.subject.value } else { comparison.ratio.median };
    if row.workload.test.more_is_better() { figure >= row.target } else { figure <= row.target }
}

fn heat_of<'a>(row: &Row, heats: &'a [Heat]) -> &'a Heat {
    heats.iter().find(|heat| heat.workload == row.workload).expect("every row has a heat")
}

/// The sweep's ratios: a line for each size and a column for each series, with losses in bold.
fn print_sweep(rows: &[&Row], heats: &[Heat]) {
    let series_of =
        |row: &Row| row.name.rsplit_once('-').map(|name| name.0[SWEEP.len() + 1..].to_owned());
    let mut series: Vec<_> = rows.iter().filter_map(|row| series_of(row)).collect();
    series.dedup();
    println!("\n| Bytes | {} |\n|--:|{}", series.join(" | "), "---|".repeat(series.len()));
    for size in rows.iter().map(|row| row.workload.size).collect::<BTreeSet<_>>() {
        let cell = |name| {
            let row = rows
                .iter()
                .find(|row| row.workload.size == size && series_of(row).as_ref() == Some(name))?;
            let (_, comparison) = hardest(row, heat_of(row, heats))?;
            let stress = if is_met(row, &comparison) { "" } else { "**" };
            Some(format!("{stress}{:.2}{stress}", comparison.ratio.median))
        };
        let cells: Vec<_> = series.iter().map(|name| cell(name).unwrap_or_default()).collect();
        println!("| {size} | {} |", cells.join(" | "));
    }
}

fn line(row: &Row, heat: &Heat) -> String {
    let test = row.workload.test;
    let mut target = format!("{} {}", if test.more_is_better() { "≥" } else { "≤" }, row.target);
    if row.is_absolute {
        target = format!("{target} {}", test.unit());
    }
    let Some((rival, comparison)) = hardest(row, heat) else {
        return format!("| {} | | | | | {target} | **did not run** |", row.name);
    };
    let Spread { low, median, high } = comparison.ratio;
    let cells = [
        row.name.clone(),
        cell(comparison.subject, test.unit()),
        format!("{}, {}", cell(comparison.rival, test.unit()), rival.name),
        short(median),
        match comparison.alike {
            0 => "no like pair".into(),
            1 => "one pair".into(),
            pairs => format!("{}-{} ({pairs})", short(low), short(high)),
        },
        target,
        if is_met(row, &comparison) { "met" } else { "**missed**" }.into(),
    ];
    format!("| {} |", cells.join(" | "))
}

pub(crate) fn print_ratios(rows: &[Row], heats: &[Heat]) {
    println!("| Row | Cambric | Best rival | Ratio | Quartiles (pairs) | Target | Outcome |");
    println!("|---|---|---|---|---|---|---|");
    for row in rows {
        println!("{}", line(row, heat_of(row, heats)));
    }
    let sweep: Vec<_> = rows.iter().filter(|row| row.name.starts_with(SWEEP)).collect();
    if !sweep.is_empty() {
        print_sweep(&sweep, heats);
    }
    let samples = heats.iter().flat_map(|heat| &heat.entries).flat_map(|entry| &entry.1).flatten();
    let probes = samples.map(|sample| sample.crossing_nanos[0]).filter(|&nanos| nanos > 0.0);
    if let Some(Spread { low, median, high }) = Spread::of(probes) {
        println!("\nA cache line crossed in {median:.0} ns (quartiles {low:.0}-{high:.0}).");
    }
}

/// Prints each contender's median, or why it has none. Returns whether everyone ran.
pub(crate) fn print_contenders(rows: &[Row], heats: &[Heat]) -> bool {
    println!("\n| Workload | Unit | Each contender's median |\n|---|---|---|");
    let median = |samples: &[Sample]| Spread::of(samples.iter().map(|run| run.figure.value));
    for heat in heats {
        let entries = heat.entries.iter().map(|(contender, record)| match record {
            Ok(samples) => {
                let value = median(samples).map(|spread| short(spread.median));
                format!("{} {}", contender.name, value.unwrap_or_default())
            }
            Err(why) => format!("{} **failed: {why}**", contender.name),
        });
        let row = rows.iter().find(|row| row.workload == heat.workload).expect("a heat has a row");
        let entries = entries.collect::<Vec<_>>().join("; ");
        println!("| {} | {} | {entries} |", row.name, heat.workload.test.unit());
    }
    heats.iter().flat_map(|heat| &heat.entries).all(|entry| entry.1.is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rows::select;

    fn outcome(name: &str, values: &[f64]) -> String {
        let rows = select(&[name]).unwrap();
        let mut heat = Heat::for_rows(&rows).remove(0);
        for (entry, &value) in heat.entries.iter_mut().zip(values) {
            let figure = Figure { value, p99: None };
            entry.1 = Ok(vec![Sample { figure, crossing_nanos: [50.0; 2] }]);
        }
        line(&rows[0], &heat)
    }

    #[test]
    fn the_subject_is_judged_against_the_best_rival_whichever_way_is_better() {
        assert_eq!(
            outcome("tcp-lo-latency", &[5.0, 8.0, 4.0, 9.0]),
            "| tcp-lo-latency | 5.00 µs | 4.00 µs, UCX tcp, 256K segments | 1.25 | one pair | ≤ 1 \
             | **missed** |"
        );
        assert_eq!(
            outcome("tcp-lo-rate", &[99.0, 8.0, 4.0, 9.0]),
            "| tcp-lo-rate | 99.0 M/s | 9.00 M/s, libfabric tcp | 11.0 | one pair | ≥ 10 | met |"
        );
    }

    #[test]
    fn no_ratio_is_given_when_a_rival_is_missing() {
        assert!(outcome("tcp-lo-rate", &[18.0, 8.0, 4.0]).contains("did not run"));
    }
}
