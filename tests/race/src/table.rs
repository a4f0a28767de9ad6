//! Prints the outcome as Markdown.

use crate::contender::Contender;
use crate::heat::Heat;
use crate::judge::{Comparison, Sample, Spread, compare};
use crate::rows::Row;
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

fn line(row: &Row, heat: &Heat) -> String {
    let test = row.workload.test;
    let target = format!("{} {}", if test.more_is_better() { "≥" } else { "≤" }, row.target);
    let Some((rival, comparison)) = hardest(row, heat) else {
        return format!("| {} | | | | | {target} | **did not run** |", row.name);
    };
    let Spread { low, median, high } = comparison.ratio;
    let met = if test.more_is_better() { median >= row.target } else { median <= row.target };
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
        if met { "met" } else { "**missed**" }.into(),
    ];
    format!("| {} |", cells.join(" | "))
}

pub(crate) fn print_ratios(rows: &[Row], heats: &[Heat]) {
    println!("| Row | Cambric | Best rival | Ratio | Quartiles (pairs) | Target | Outcome |");
    println!("|---|---|---|---|---|---|---|");
    for row in rows {
        let heat = heats.iter().find(|heat| heat.workload == row.workload);
        println!("{}", line(row, heat.expect("every row has a heat")));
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
            outcome("tcp-lo-rate", &[18.0, 8.0, 4.0, 9.0]),
            "| tcp-lo-rate | 18.0 M/s | 9.00 M/s, libfabric tcp | 2.00 | one pair | ≥ 1 | met |"
        );
    }

    #[test]
    fn no_ratio_is_given_when_a_rival_is_missing() {
        assert!(outcome("tcp-lo-rate", &[18.0, 8.0, 4.0]).contains("did not run"));
    }
}
