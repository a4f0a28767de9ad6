//! The part of the campaign that every test run has time for, and the faults that it has found.

mod findings;

#[test]
fn a_thousand_seeds_pass() {
    let report = cambric_tests_campaign::run(0..1000);
    assert!(report.failures.is_empty(), "{report}");
}
