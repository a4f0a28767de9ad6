//! Prints the outcome as Markdown.

use crate::heat::Heat;
use crate::judge::{Comparison, Placement, Sample, Spread};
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

fn is_met(row: &Row, comparison: &Comparison) -> bool {
    if row.is_absolute {
        comparison.subject.value <= row.target
    } else {
        comparison.lead.median >= least_lead(row)
    }
}

fn least_lead(row: &Row) -> f64 {
    if row.workload.test.more_is_better() { row.target } else { row.target.recip() }
}

fn line(row: &Row, heat: &Heat, placement: Placement) -> Option<String> {
    let unit = row.workload.unit();
    let target = match row.is_absolute {
        true => format!("≤ {} {unit}", row.target),
        false => format!("≥ {}", short(least_lead(row))),
    };
    let (rival, comparison) = heat.hardest(row, placement)?;
    let Spread { low, median, high } = comparison.lead;
    let cells = [
        row.name.clone(),
        format!("{placement:?}"),
        cell(comparison.subject, unit),
        format!("{}, {}", cell(comparison.rival, unit), rival.name),
        short(median),
        match comparison.pairs {
            1 => "one pair".into(),
            pairs => format!("{}-{} ({pairs})", short(low), short(high)),
        },
        target,
        if is_met(row, &comparison) { "met" } else { "**missed**" }.into(),
    ];
    Some(format!("| {} |", cells.join(" | ")))
}

pub(crate) fn print_ratios(rows: &[Row], heats: &[Heat]) {
    println!(
        "| Row | CPUs | Cambric | Best rival | Times better | Quartiles (pairs) | Target | Outcome |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    for row in rows {
        match Placement::BOTH.map(|placement| line(row, Heat::of(row, heats), placement)) {
            [None, None] => println!("| {} | | | | | | | **no like pair** |", row.name),
            lines => lines.iter().flatten().for_each(|line| println!("{line}")),
        }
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
        println!("| {} | {} | {entries} |", row.name, heat.workload.unit());
    }
    heats.iter().flat_map(|heat| &heat.entries).all(|entry| entry.1.is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rows::select;

    fn outcome(name: &str, values: &[f64]) -> Option<String> {
        let rows = select(&[name]).unwrap();
        let mut heat = Heat::for_rows(&rows).remove(0);
        for (entry, &value) in heat.entries.iter_mut().zip(values) {
            let figure = Figure { value, p99: None };
            entry.1 = Ok(vec![Sample { figure, crossing_nanos: [50.0; 2] }]);
        }
        line(&rows[0], &heat, Placement::Near)
    }

    #[test]
    fn the_subject_is_judged_against_the_best_rival_whichever_way_is_better() {
        assert_eq!(
            outcome("tcp-lo-latency", &[5.0, 8.0, 4.0, 9.0]).unwrap(),
            "| tcp-lo-latency | Near | 5.00 us | 4.00 us, UCX tcp, 256K segments | 0.800 | \
             one pair | ≥ 1.00 | **missed** |"
        );
        assert_eq!(
            outcome("tcp-lo-rate", &[99.0, 8.0, 4.0, 9.0]).unwrap(),
            "| tcp-lo-rate | Near | 99.0 Mmsg/s | 9.00 Mmsg/s, libfabric tcp | 11.0 | one pair | \
             ≥ 10.0 | met |"
        );
    }

    #[test]
    fn no_ratio_is_given_when_a_rival_is_missing() {
        assert_eq!(outcome("tcp-lo-rate", &[18.0, 8.0, 4.0]), None);
    }
}
