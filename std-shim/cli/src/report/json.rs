//! The outcomes as one line of JSON. Within a version, fields are only ever added.
//!
//! docs/debugging.md says what the fields mean.

use crate::bench::{Outcome, PERCENTILES};

/// Every string here is one of our own names, so none needs escaping.
pub(crate) fn render(transport: &str, outcomes: &[Outcome]) -> String {
    let result = |outcome: &Outcome| {
        let Outcome { workload, route, value, percentiles, operations } = *outcome;
        let (test, size, unit) = (workload.test.name(), workload.size, workload.test.unit());
        let named = PERCENTILES.iter().zip(percentiles.into_iter().flatten());
        let percentiles: String =
            named.map(|((name, _), value)| format!(r#","{name}":{}"#, value as f32)).collect();
        format!(
            r#"{{"test":"{test}","transport":"{transport}","size":{size},"value":{},"unit":"{unit}"{percentiles},"route":"{route}","mapped":{},"masked":{},"both_ways":{},"cold":{},"operations":{operations}}}"#,
            value as f32,
            workload.is_mapped,
            workload.is_masked,
            workload.is_both_ways,
            workload.is_cold,
        )
    };
    let results: Vec<_> = outcomes.iter().map(result).collect();
    format!(r#"{{"version":1,"results":[{}]}}"#, results.join(","))
}

#[cfg(test)]
mod tests {
    use crate::bench::Test;
    use crate::report::sample;

    #[test]
    fn version_1_is_fixed() {
        let golden = concat!(
            r#"{"version":1,"results":[{"test":"latency","transport":"auto","size":8,"value":0.09,"#,
            r#""unit":"us","p50":0.09,"p90":0.18,"p99":0.36,"route":"shm","mapped":false,"#,
            r#""masked":false,"both_ways":false,"cold":false,"operations":1000}]}"#,
        );
        assert_eq!(super::render("auto", &[sample(Test::Latency, 8, 0.09)]), golden);
    }
}
