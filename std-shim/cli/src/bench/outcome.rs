//! The statistics of one measurement.

use super::workload::Workload;

const MAX_SAMPLES: usize = 1 << 20;
/// With fewer there is no 99th percentile.
const ENOUGH_SAMPLES: usize = 100;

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

    /// How many more the percentiles need.
    pub(crate) fn lacking(&self) -> u32 {
        ENOUGH_SAMPLES.saturating_sub(self.0.len()) as u32
    }

    /// In the test's unit, if there are enough samples.
    pub(crate) fn percentiles(self, workload: &Workload) -> Option<[f64; PERCENTILES.len()]> {
        if self.lacking() > 0 {
            return None;
        }
        let times = self.quantiles(PERCENTILES.map(|(_, fraction)| fraction))?;
        Some(times.map(|seconds| workload.value(seconds)))
    }

    /// The times that these fractions of the samples are no slower than.
    pub(crate) fn quantiles<const N: usize>(mut self, fractions: [f64; N]) -> Option<[f64; N]> {
        self.0.sort_unstable_by(f64::total_cmp);
        let last = self.0.len().checked_sub(1)? as f64;
        Some(fractions.map(|fraction| self.0[(fraction * last).round() as usize]))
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

    fn percentiles(test: Test, count: u32) -> Option<[String; 3]> {
        let mut samples = Samples::new();
        (1..=count).rev().for_each(|micros| samples.record(f64::from(micros) * 1e-6));
        Some(samples.percentiles(&Workload::new(test, 8))?.map(|value| format!("{value:.2}")))
    }

    #[test]
    fn the_99th_percentile_is_the_slow_end_whatever_the_unit() {
        assert_eq!(percentiles(Test::Latency, 101).unwrap(), ["25.50", "45.50", "50.00"]);
        assert_eq!(percentiles(Test::Rate, 101).unwrap(), ["1.25", "0.70", "0.64"]);
    }

    #[test]
    fn percentiles_rest_on_a_hundred_samples() {
        assert_eq!(percentiles(Test::Latency, 99), None);
        assert!(percentiles(Test::Latency, 100).is_some());
    }
}
