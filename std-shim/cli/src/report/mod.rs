//! Ways to show what a benchmark measured.

pub(crate) mod json;
pub(crate) mod plot;
pub(crate) mod progress;
pub(crate) mod table;

#[cfg(test)]
fn sample(test: crate::bench::Test, size: usize, value: f64) -> crate::bench::Outcome {
    let workload = crate::bench::Workload::new(test, size);
    let percentiles = Some([value, 2.0 * value, 4.0 * value]);
    crate::bench::Outcome { workload, route: "shm", value, percentiles, operations: 1000 }
}
