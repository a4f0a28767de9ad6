//! Dead peers are reported, and busy, late or returning ones are not lost.

use std::time::Duration;

use cambric_hal::{Device, Error, Incident, Path, PeerFault, PeerSlot, Policy};
use cambric_hal_sim::Conditions;

use crate::rig::{CHECKED, MS, Mood, Rig, SECOND};

fn pair() -> Rig {
    Rig::pair(1, Conditions::CLEAN, CHECKED)
}

fn set_timeout(rig: &mut Rig, silence_timeout: Option<Duration>) {
    let mut policy = Policy::DEFAULT;
    policy.silence_timeout = silence_timeout;
    rig.nodes[0].link.set_policy(policy);
}

/// Probes as the engine does until node 0 loses `slot`, for at most `limit`.
fn watch(rig: &mut Rig, slot: usize, limit: Duration) -> Option<(Error, Duration)> {
    let start = rig.network.now();
    while rig.talk(0, slot).down.is_none() && rig.network.now() < start + limit {
        rig.nodes[0].link.probe(PeerSlot(slot as u32));
        rig.pass(100 * MS);
    }
    Some((rig.talk(0, slot).down?, rig.network.now().since(start)))
}

#[test]
fn a_killed_peer_is_reported_at_the_next_probe() {
    let mut rig = pair();
    rig.network.kill(1);
    assert_eq!(watch(&mut rig, 0, SECOND), Some((PeerFault::Dead.into(), 100 * MS)));
}

#[test]
fn a_late_report_of_a_peers_death_spares_its_successor() {
    let mut rig = pair();
    rig.start(1, CHECKED, |_| ());
    let slot = rig.connect(0, 1);
    rig.nodes[0].queue(slot, [8]);
    rig.pass(Duration::ZERO);
    rig.nodes[0].link.datagram_mut().late_report = Some(Path::Node(1));
    rig.settle(0, slot);
}

#[test]
fn silence_is_reported_after_the_timeout_and_fails_the_loans() {
    for timeout in [200 * MS, 10 * SECOND] {
        let mut rig = pair();
        set_timeout(&mut rig, Some(timeout));
        rig.network.power_off(1);
        rig.nodes[0].queue(0, [100_000; 2]);
        let took = rig.until(2 * timeout, |rig| rig.talk(0, 0).down.is_some());
        assert!(timeout <= took && took <= timeout + timeout / 8, "{took:?}");
        assert_eq!(rig.nodes[0].log.returns, [Err(PeerFault::Silent.into()); 2]);
    }
}

#[test]
fn a_peer_that_talks_but_cannot_hear_is_silent() {
    let mut rig = pair();
    set_timeout(&mut rig, Some(SECOND));
    rig.network.cut(0, 1);
    rig.nodes.iter_mut().for_each(|node| node.queue(0, [8]));
    assert_eq!(watch(&mut rig, 0, 2 * SECOND).unwrap().0, PeerFault::Silent.into());
}

#[test]
fn without_a_timeout_a_long_partition_only_delays() {
    let mut rig = pair();
    set_timeout(&mut rig, None);
    rig.network.partition(0, 1);
    rig.nodes[0].queue(0, [100_000; 10]);
    assert_eq!(watch(&mut rig, 0, 100 * SECOND), None);
    rig.network.heal(0, 1);
    rig.until(250 * MS, |rig| rig.talk(1, 0).received == 11);
}

#[test]
fn a_restart_is_told_from_a_forgotten_session() {
    let mut rig = pair();
    rig.start(1, CHECKED, |_| ());
    assert_eq!(watch(&mut rig, 0, SECOND).unwrap().0, PeerFault::Restarted.into());

    let slot = rig.connect(0, 1);
    rig.network.partition(0, 1);
    rig.nodes[1].link.close(PeerSlot(0));
    rig.pass(MS);
    rig.network.heal(0, 1);
    assert_eq!(watch(&mut rig, slot, SECOND).unwrap().0, PeerFault::Reset.into());
}

#[test]
fn datagrams_from_before_a_restart_are_dropped() {
    let mut rig = pair();
    rig.network.hold(0, 1, usize::MAX);
    rig.nodes[0].queue(0, [1000; 5]);
    rig.pass(Duration::from_micros(50));
    rig.network.hold(0, 1, 0);
    (0..2).for_each(|node| rig.start(node, CHECKED, |_| ()));
    rig.connect(0, 1);
    let stale = rig.network.release(0, 1);
    rig.pass(MS);
    assert!(stale >= 4 && rig.nodes[1].log.count_of(Incident::Dropped) == stale);
    assert_eq!(
        (rig.talk(1, 0).received, rig.talk(1, 0).down, rig.talk(0, 0).down),
        (1, None, None)
    );
}

#[test]
fn a_dial_fails_by_name_or_waits_for_a_late_peer() {
    let mut rig = Rig::new(1, Conditions::CLEAN);
    rig.start(0, CHECKED, |_| ());
    let slot = rig.nodes[0].dial(1);
    assert_eq!(watch(&mut rig, slot, 100 * MS).unwrap().0, PeerFault::Unreachable.into());

    rig.network.power_off(1);
    let slot = rig.nodes[0].dial(1);
    rig.nodes[0].queue(slot, [8]);
    assert_eq!(watch(&mut rig, slot, 5 * SECOND), None);
    rig.start(1, CHECKED, |_| ());
    rig.settle(0, slot);

    rig.nodes[1].log.refuses = true;
    let slot = rig.nodes[0].dial(1);
    assert_eq!(watch(&mut rig, slot, 100 * MS).unwrap().0, PeerFault::Full.into());
}

#[test]
fn a_dial_timeout_cuts_short_only_the_dial() {
    let mut rig = Rig::new(1, Conditions::CLEAN);
    (0..2).for_each(|node| rig.start(node, CHECKED, |config| config.dial_timeout = Some(450 * MS)));
    let open = rig.connect(0, 1);
    rig.network.power_off(1);
    let slot = rig.nodes[0].dial(1);
    assert_eq!(watch(&mut rig, slot, SECOND), Some((PeerFault::Unreachable.into(), 500 * MS)));
    assert_eq!(watch(&mut rig, open, 5 * SECOND), None);
}

#[test]
fn a_tended_peer_may_compute_for_minutes() {
    let mut rig = pair();
    rig.nodes[1].mood = Mood::Computing;
    rig.nodes[0].queue(0, [500_000; 20]);
    let late = rig.nodes[0].dial(1);
    rig.nodes[0].queue(late, [8]);
    assert_eq!(watch(&mut rig, 0, 120 * SECOND), None);
    assert_eq!((rig.talk(1, 0).received, rig.talk(0, late).down), (1, None));

    rig.nodes[1].mood = Mood::Polling;
    rig.network.keep_trace(256);
    rig.until(20 * MS, |rig| rig.talk(1, 0).received == 21 && rig.talk(1, 1).received == 1);
    assert!(
        rig.network.trace().iter().any(|record| record.len == CHECKED.max_datagram),
        "the datagrams have shrunk"
    );
}

#[test]
fn a_tended_sender_mends_its_losses() {
    let mut rig = pair();
    rig.network.partition(0, 1);
    rig.nodes[0].queue(0, [8000; 3]);
    rig.pass(MS);
    rig.nodes[0].mood = Mood::Computing;
    rig.network.heal(0, 1);
    rig.until(SECOND, |rig| rig.talk(1, 0).received == 4);
}

#[test]
fn our_own_absence_is_not_the_peers_silence() {
    let mut rig = pair();
    rig.network.partition(0, 1);
    rig.nodes[0].queue(0, [8]);
    rig.pass(MS);
    rig.network.advance(600 * SECOND);
    rig.network.heal(0, 1);
    rig.settle(0, 0);
}

#[test]
fn what_arrived_before_a_close_is_delivered_first() {
    let mut rig = pair();
    rig.nodes[1].mood = Mood::Computing;
    rig.nodes[0].queue(0, [5000; 10]);
    rig.settle(0, 0);
    rig.nodes[0].link.close(PeerSlot(0));
    rig.pass(100 * MS);
    rig.nodes[1].mood = Mood::Polling;
    rig.pass(MS);
    assert_eq!(
        (rig.talk(1, 0).received, rig.talk(1, 0).down),
        (11, Some(PeerFault::Closed.into()))
    );
}
