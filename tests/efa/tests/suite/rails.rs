//! Two cards as the rails of each endpoint.

use cambric::Options;
use cambric_tests::{Rig, assert_pattern, linux, pattern};
use cambric_tests_verbs::processes::this_test_again;

const LONG: usize = 2 << 20;

/// Whether a line of the card's trace is of a read or a write.
fn is_stripe_to(line: &str, card: u8) -> bool {
    line.contains(&format!("/{card}.")) && (line.contains(" 0x81 ") || line.contains(" 0x82 "))
}

#[test]
fn long_transfers_take_both_cards() {
    if let Some(mut child) = this_test_again() {
        child.env("SOFT_EFA_FABRIC", format!("{}-rails", std::process::id()));
        let output =
            child.envs([("SOFT_EFA_CARDS", "2"), ("SOFT_EFA_TRACE", "1")]).output().unwrap();
        let trace = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{trace}");
        for card in 0..2 {
            let transfers = trace.lines().filter(|line| is_stripe_to(line, card)).count();
            assert!(transfers >= 8, "{transfers} on card {card}:\n{trace}");
        }
        return;
    }
    let mut config = crate::efa(true);
    config.set("rails", "efa_0,efa_1").unwrap();
    let rig = Rig::new(linux(config));
    let [a, b] = rig.nodes();
    let (region, remote) = b.expose(vec![0; LONG]);
    // The first card carries all until the second has joined, which on a busy host takes a while.
    for seed in 1..16 {
        a.deliver(&b, LONG);
        a.outcome(a.write(&b, (&remote, 0), pattern(seed, LONG).into(), Options::new())).unwrap();
        assert_pattern(&b.contents(region), seed, LONG);
        rig.settle();
    }
}
