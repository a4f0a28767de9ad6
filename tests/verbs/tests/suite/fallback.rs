//! Without a queue pair for transfers, packets carry them.

use cambric::{Access, Config, Error, Options, RegionOptions, Transport};
use cambric_tests::{Fabric, Rig, assert_pattern, linux, pattern};

/// The shortest message that its receiver reads.
const LEN: usize = 128 << 10;

/// Sends, writes and reads between two nodes that may each make so many pairs.
fn finishes_in_packets(pairs: [&'static str; 2]) {
    let rig = Rig::new(move |node: u64| {
        let mut config = Config::new(Transport::Verbs);
        config.set("verbs-pairs", pairs[node as usize]).unwrap();
        linux(config).open(node)
    });
    let [a, b] = rig.nodes();
    a.deliver(&b, LEN);

    let ((region, remote), plain) = (b.expose(vec![0; LEN]), Options::new());
    let before = b.stats().bytes_received;
    a.outcome(a.write(&b, (&remote, 0), pattern(7, LEN).into(), plain)).unwrap();
    rig.until_true("the write", || b.contents(region) == pattern(7, LEN));
    let read = a.outcome(a.read(&b, (&remote, 0), vec![0; LEN].into(), plain));
    assert_pattern(read.unwrap().bytes(), 7, LEN);
    // A target counts nothing that its card serves.
    assert!(b.stats().bytes_received - before >= LEN as u64 && b.stats().bytes_sent >= LEN as u64);
}

#[test]
fn an_initiator_that_can_make_no_pair_uses_packets() {
    finishes_in_packets(["0", "8"]);
}

#[test]
fn so_does_one_whose_target_can_make_none() {
    finishes_in_packets(["8", "0"]);
}

/// The target has room for one pair, and still holds the first when it is asked for the second.
#[test]
fn transfers_behind_a_refused_one_use_packets_if_no_second_pair_can_be_made() {
    let rig = Rig::new(|node: u64| {
        let mut config = Config::new(Transport::Verbs);
        config.set("verbs-pairs", "1").unwrap();
        linux(config).open(node)
    });
    let [a, b] = rig.nodes();
    let ((region, remote), plain) = (b.expose(vec![0; 2 * LEN]), Options::new());
    let window = b.domain().window(region, 0..8, RegionOptions::new(Access::all())).unwrap();
    let revoked = b.describe(window);
    a.outcome(a.write(&b, (&remote, 0), pattern(1, LEN).into(), plain)).unwrap();
    b.domain().revoke(window).unwrap();

    b.pause(true);
    a.write(&b, (&revoked, 0), vec![9; 8].into(), plain).unwrap();
    a.write(&b, (&remote, LEN as u64), pattern(2, LEN).into(), plain.data(5)).unwrap();
    a.read(&b, (&remote, 0), vec![0; LEN].into(), plain.context(1)).unwrap();
    assert!(matches!(a.failure(), Error::Access(_)));
    rig.settle();
    b.pause(false);
    let read = a.successes(2).into_iter().find(|done| done.context == 1).unwrap();
    assert_pattern(read.bytes(), 1, LEN);
    assert_eq!(b.success().data, Some(5));
    assert_eq!(b.contents(region), [pattern(1, LEN), pattern(2, LEN)].concat());
}
