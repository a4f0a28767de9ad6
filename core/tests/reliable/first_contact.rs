//! Whom a dial reaches, and how soon.

use std::time::Duration;

use cambric_hal::{Address, Device, Path, PeerFault, PeerSlot};
use cambric_hal_sim::{Conditions, Fate};

use crate::rig::{CHECKED, MS, Rig, SECOND, Talk};

const ONE_WAY: Duration = Duration::from_micros(100);

/// Closed nodes, of which the first dials.
fn rig(nodes: usize) -> Rig {
    let mut rig = Rig::new(1, Conditions { latency: ONE_WAY, ..Conditions::CLEAN });
    rig.network.keep_trace(256);
    (0..nodes).for_each(|node| rig.start(node, CHECKED, |config| config.admit_anyone = false));
    rig
}

fn dial(rig: &mut Rig, address: &Address, lens: &[usize]) {
    let dialler = &mut rig.nodes[0];
    dialler.log.talks.push(Talk::default());
    dialler.link.open(PeerSlot(0), address).unwrap();
    dialler.queue(0, lens.iter().copied());
}

/// The full address of node 1, with these nodes for its paths.
fn by_way_of(rig: &Rig, nodes: &[u64]) -> Address {
    let first = rig.nodes[1].link.address().by(Path::Node(nodes[0]));
    nodes[1..].iter().fold(first, |address, &node| address.with_path(Path::Node(node)).unwrap())
}

#[test]
fn the_first_packet_is_answered_in_two_round_trips() {
    let mut rig = rig(2);
    rig.nodes[1].log.echoes = true;
    let address = by_way_of(&rig, &[1]);
    dial(&mut rig, &address, &[200]);
    let took = rig.until(SECOND, |rig| rig.talk(0, 0).received == 1);
    assert!(took < 5 * ONE_WAY, "{took:?}");
    assert_eq!(rig.nodes[1].log.incidents, []);
}

#[test]
fn answers_to_hellos_that_a_long_path_had_repeated_do_not_count_as_dropped() {
    let mut rig = Rig::pair(1, Conditions { latency: 20 * MS, ..Conditions::CLEAN }, CHECKED);
    rig.pass(SECOND);
    assert!(rig.nodes.iter().all(|node| node.log.incidents.is_empty()));
}

#[test]
fn packets_that_straddle_the_hello_arrive_once_whatever_is_lost() {
    for seed in 0..50 {
        let conditions = Conditions { loss: 0.3, duplicate: 0.3, ..Conditions::CLEAN };
        let mut rig = Rig::new(seed, conditions);
        (0..2).for_each(|node| rig.start(node, CHECKED, |_| ()));
        let address = by_way_of(&rig, &[1]);
        dial(&mut rig, &address, &[100, 200, 8]);
        rig.settle(0, 0);
        assert_eq!((rig.nodes[1].log.talks.len(), rig.talk(1, 0).received), (1, 3));
    }
}

#[test]
fn a_late_copy_of_a_hello_delivers_nothing_again() {
    let mut rig = rig(2);
    let address = by_way_of(&rig, &[1]);
    dial(&mut rig, &address, &[8]);
    rig.settle(0, 0);
    rig.nodes[1].link.close(PeerSlot(0));
    let is_hello = |fate, head: &[u8]| fate == Fate::Sent && head[0] == 0xc1;
    let hello = rig.network.trace().into_iter().rfind(|it| is_hello(it.fate, it.head())).unwrap();
    rig.network.inject(0, 1, hello.head());
    rig.pass(MS);
    assert_eq!(rig.nodes[1].log.talks.len(), 1);
}

#[test]
fn a_dialler_that_knows_only_the_place_is_told_the_cure_and_shows_no_packet() {
    let mut rig = rig(2);
    dial(&mut rig, &Address::new(Path::Node(1)), &[8]);
    rig.pass(MS);
    assert_eq!(rig.talk(0, 0).down, Some(PeerFault::Uninvited.into()));
    assert!(rig.nodes[1].log.talks.is_empty());
    assert!(rig.network.trace().iter().all(|record| record.len <= 68));
}

#[test]
fn any_one_way_that_reaches_the_peer_will_do() {
    // Node 2 is another process, node 3 is cut off, and nothing listens at 9.
    for ways in [&[2, 1][..], &[9, 1], &[3, 1], &[3, 9, 2, 1], &[1, 2, 9]] {
        let mut rig = rig(4);
        rig.network.cut(0, 3);
        let address = by_way_of(&rig, ways);
        dial(&mut rig, &address, &[8]);
        rig.settle(0, 0);
        let talks: Vec<_> = rig.nodes.iter().map(|node| node.log.talks.len()).collect();
        assert_eq!(talks, [1, 1, 0, 0], "{ways:?}");
    }
}

#[test]
fn a_way_that_says_nothing_does_not_long_hide_that_the_peer_is_gone() {
    let mut rig = rig(4);
    rig.network.cut(0, 3);
    let address = by_way_of(&rig, &[2, 3]);
    dial(&mut rig, &address, &[]);
    rig.until(2 * SECOND, |rig| rig.talk(0, 0).down.is_some());
    assert_eq!(rig.talk(0, 0).down, Some(PeerFault::Restarted.into()));
}
