//! What the link makes of a busy, lossy or tiny network, in virtual time.

use std::iter;
use std::time::Duration;

use cambric_hal_sim::{Conditions, Interface};

use crate::rig::{CHECKED, MS, Rig, SECOND};

fn cable(gigabits: u64, switch_buffer: usize) -> Interface {
    Interface { bits_per_second: Some(gigabits * 1_000_000_000), switch_buffer, ..CHECKED }
}

/// Has `senders` nodes flood node 0. Returns the share of its cable that each one's payload took.
fn flood(rig: &mut Rig, senders: usize, interface: Interface, time: Duration) -> Vec<f64> {
    (0..=senders).for_each(|node| rig.start(node, interface, |_| ()));
    for node in &mut rig.nodes[1..] {
        let slot = node.dial(0);
        node.queue(slot, iter::repeat_n(1 << 16, 10_000));
    }
    rig.until(SECOND, |rig| rig.nodes[0].log.talks.len() == senders);
    rig.pass(time / 10);
    rig.nodes[0].log.talks.iter_mut().for_each(|talk| talk.received_bytes = 0);
    rig.pass(time);
    let capacity = interface.bits_per_second.unwrap() as f64 / 8.0 * time.as_secs_f64();
    rig.nodes[0].log.talks.iter().map(|talk| talk.received_bytes as f64 / capacity).collect()
}

#[test]
fn a_hundred_senders_fill_one_switch_port_and_share_it_fairly() {
    for (seed, switch_buffer) in [(1, 64 << 10), (2, 256 << 10), (3, 1 << 20)] {
        let mut rig = Rig::new(seed, Conditions::CLEAN);
        let shares = flood(&mut rig, 100, cable(10, switch_buffer), 100 * MS);
        let total: f64 = shares.iter().sum();
        let jain = total * total / 100.0 / shares.iter().map(|share| share * share).sum::<f64>();
        let totals = rig.network.totals();
        let dropped = totals.overflowed as f64 / totals.sent as f64;
        println!("{switch_buffer} B: {total:.3} of the link, Jain {jain:.3}, {dropped:.3} dropped");
        assert!(total >= 0.85 && jain >= 0.9 && dropped > 0.0);
    }
}

#[test]
fn one_percent_loss_keeps_most_of_the_link() {
    for (gigabits, micros, time) in [(10, 5, 20 * MS), (100, 5, 3 * MS), (1, 500, 400 * MS)] {
        let latency = Duration::from_micros(micros);
        let mut rig = Rig::new(1, Conditions { loss: 0.01, latency, ..Conditions::CLEAN });
        let share = flood(&mut rig, 1, cable(gigabits, 256 << 10), time)[0];
        println!("{gigabits} Gb/s, {latency:?} each way: {share:.3} of the link");
        assert!(share >= 0.7);
    }
}

#[test]
fn a_peer_with_four_receive_frames_is_never_overrun() {
    for len in [8, 400, 50_000] {
        let mut rig = Rig::new(1, Conditions::CLEAN);
        rig.start(0, CHECKED, |_| ());
        rig.start(1, Interface { receive_depth: 4, ..CHECKED }, |_| ());
        rig.connect(0, 1);
        rig.nodes[1].log.echoes = true;
        for _ in 0..100 {
            rig.nodes[0].queue(0, [len]);
            rig.pass(Duration::ZERO);
        }
        rig.until(SECOND, |rig| rig.talk(0, 0).received == 100);
        assert_eq!(rig.network.totals().overran, 0);
    }
}

#[test]
fn twelve_thousand_active_peers_are_served_in_fixed_memory() {
    const PEERS: usize = 12_288;
    let mut rig = Rig::new(1, Conditions { loss: 0.01, ..Conditions::CLEAN });
    rig.start(0, CHECKED, |config| (config.max_peers, config.max_packet) = (PEERS as u32, 1024));
    rig.nodes[0].log.echoes = true;
    let allocations = rig.nodes[0].heap.allocations();
    // A node may hold many sessions with the server, which tells them apart as it does hosts.
    for node in 1..=PEERS / 128 {
        rig.start(node, CHECKED, |_| ());
        for _ in 0..128 {
            let slot = rig.nodes[node].dial(0);
            rig.nodes[node].queue(slot, [64, 400]);
        }
    }
    let mut waiting = 1..rig.nodes.len();
    rig.until(10 * SECOND, |rig| {
        let served =
            |node: &usize| rig.nodes[*node].log.talks.iter().all(|talk| talk.received == 2);
        waiting.start += waiting.clone().take_while(served).count();
        waiting.is_empty()
    });
    let server = &rig.nodes[0];
    assert_eq!(server.log.talks.iter().filter(|talk| talk.down.is_none()).count(), PEERS);
    assert_eq!(server.heap.allocations(), allocations);
}
