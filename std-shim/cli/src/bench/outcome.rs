//! The statistics of one measurement.

use super::workload::Workload;

const MAX_SAMPLES: usize = 1 << 20;

/// Times in seconds. Those past the first million are dropped.
pub(crate) struct Samples(Vec<f64>);

impl Samples {
    pub(crate) fn new() -> Self {
        Self(Vec::with_capacity(MAX_SAMPLES))
    }

    #[inline]
    pub(crate) fn record(&mut self, seconds: f64) {
        if self.0.len() < MAX_SAMPLES {
            self.0.push(seconds);
        }
    }

    /// The values, in the test's unit, that these fractions of the samples are no slower than.
    pub(crate) fn quantiles<const N: usize>(
        mut self,
        workload: &Workload,
        fractions: [f64; N],
    ) -> Option<[f64; N]> {
        self.0.sort_unstable_by(f64::total_cmp);
        let last = self.0.len().checked_sub(1)? as f64;
        Some(fractions.map(|fraction| workload.value(self.0[(fraction * last).round() as usize])))
    }
}

/// The percentiles that are reported, by name.
pub(crate) const PERCENTILES: [(&str, f64); 3] = [("p50", 0.5), ("p90", 0.9), ("p99", 0.99)];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Outcome {
    pub(crate) workload: Workload,
    /// The name of the route that carried the data.
    pub(crate) route: &'static str,
    /// The median over batches, each of which is timed as a whole.
    pub(crate) value: f64,
    /// Over rounds that were timed one by one, so each includes a reading of the clock.
    pub(crate) percentiles: Option<[f64; PERCENTILES.len()]>,
    /// The messages or accesses in all the batches.
    pub(crate) operations: u64,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::Test;

    #[test]
    fn the_99th_percentile_is_the_slow_end_whatever_the_unit() {
        let quantiles = |test| {
            let mut samples = Samples::new();
            (1..=101).rev().for_each(|micros| samples.record(f64::from(micros) * 1e-6));
            let workload = Workload::new(test, 8);
            samples.quantiles(&workload, [0.5, 0.99]).unwrap().map(|value| format!("{value:.2}"))
        };
        assert_eq!(quantiles(Test::Latency), ["25.50", "50.00"]);
        assert_eq!(quantiles(Test::Rate), ["1.25", "0.64"]);
    }
}
