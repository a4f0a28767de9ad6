//! Two cards as the rails of each endpoint.

use cambric::{Access, Buffer, KeyChoice, Options, RegionOptions};
use cambric_tests::{Fabric, Rig, assert_pattern, linux, pattern};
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

/// The first card gives the new region the old one's key, and the second does not.
#[test]
fn a_region_can_be_written_before_its_predecessor_is_known_to_have_ended() {
    if let Some(mut child) = this_test_again() {
        child.env("SOFT_EFA_FABRIC", format!("{}-successor", std::process::id()));
        let output = child.env("SOFT_EFA_CARDS", "2").output().unwrap();
        return assert!(output.status.success(), "{output:?}");
    }
    let rig = Rig::new(|node: u64| {
        let mut config = crate::efa(true);
        config.set("rails", if node == 2 { "efa_1" } else { "efa_0,efa_1" }).unwrap();
        linux(config).open(node)
    });
    let [a, b, neighbour] = rig.nodes();
    a.deliver(&b, 8);
    let mut pages = Buffer::from(vec![0; LONG]);
    // The second card takes a while to join.
    for seed in 1..24 {
        // With the device's key the address is the same too, so only a refusal tells of the change.
        let key = if seed < 12 { KeyChoice::Random } else { KeyChoice::Device(b.endpoint) };
        let region =
            b.domain().register(pages, RegionOptions::new(Access::all()).key(key)).unwrap();
        let remote = b.describe(region);
        let write = || {
            a.outcome(a.write(&b, (&remote, 0), pattern(seed, LONG).into(), Options::new()))
                .unwrap()
        };
        b.pause(key == KeyChoice::Random);
        write();
        assert_pattern(&b.contents(region), seed, LONG);
        b.pause(false);
        a.deliver(&b, 8);
        write();
        rig.settle();
        pages = b.domain().revoke(region).unwrap();
        neighbour.expose(vec![0; 8]);
    }
}
