//! Every packet arrives once, whole and in order, at little cost.

use std::time::Duration;

use cambric_core::link::{Reliable, ReliableConfig};
use cambric_hal::{Device, Error, Incident, PeerFault, PeerSlot, Token};
use cambric_hal_sim::{Conditions, Fate, Heap, Interface, Lossy, Network};

use crate::rig::{CHECKED, MS, Mood, Rig, SECOND, header, payload};

fn small(config: &mut ReliableConfig) {
    *config = ReliableConfig::small(config.incarnation, config.seed);
    config.admit_anyone = true;
}

/// Sends packets of every kind of size both ways on slot 0.
fn exchange(rig: &mut Rig, count: u32) {
    let mut random = fastrand::Rng::with_seed(rig.network.seed());
    for node in &mut rig.nodes {
        let mut len =
            || [8, 100, 3000, 9000, 60_000].map(|most| random.usize(..most))[random.usize(..5)];
        node.queue(0, (0..count).map(|_| len()));
    }
    (0..2).for_each(|node| rig.settle(node, 0));
    for (from, to) in [(0, 1), (1, 0)] {
        let log = &rig.nodes[from].log;
        assert_eq!(rig.talk(to, 0).received, log.talks[0].sent);
        assert!(log.held == 0 && log.returns.iter().all(Result::is_ok));
    }
}

#[test]
fn packets_survive_loss_duplication_reordering_and_damage() {
    for seed in 0..24 {
        let loss = [0.02, 0.1, 0.3][seed as usize % 3];
        let mut rig =
            Rig::pair(seed, Conditions { loss, ..Conditions::ROUGH }, Interface::ETHERNET);
        exchange(&mut rig, 80);
        assert!(rig.nodes[0].log.count_of(Incident::Retransmit) > 0);
    }
}

#[test]
fn bytes_are_handed_over_in_trains_or_read_in_place_on_a_rough_path() {
    let rough = Conditions { loss: 0.005, duplicate: 0.005, reorder: 0.005, ..Conditions::CLEAN };
    let (mut longest_piece, mut most_parts, mut read_in_place) = (0, 0, 0);
    for seed in 0..12 {
        let mut rig = Rig::pair(seed, rough, CHECKED);
        exchange(&mut rig, 100);
        longest_piece = longest_piece.max(rig.nodes[0].log.longest_piece);
        most_parts = most_parts.max(rig.nodes[0].log.most_parts);
        read_in_place += rig.nodes[0].link.datagram().read_in_place;
    }
    assert!(longest_piece > CHECKED.max_datagram && read_in_place > 100, "{read_in_place}");
    assert!(most_parts > 4, "{most_parts}");
}

#[test]
fn more_gaps_than_an_acknowledgement_lists_are_mended() {
    for seed in 0..4 {
        let far = Conditions { latency: MS, ..Conditions::CLEAN };
        let mut rig = Rig::pair(seed, far, CHECKED);
        exchange(&mut rig, 400);
        rig.network.set_conditions(Conditions { loss: 0.3, reorder: 0.3, ..far });
        exchange(&mut rig, 400);
    }
}

#[test]
fn a_microcontroller_talks_to_a_host_over_a_rough_path() {
    for seed in 0..8 {
        let mut rig = Rig::new(seed, Conditions::ROUGH);
        rig.start(0, CHECKED, |_| ());
        rig.start(1, Interface { receive_depth: 4, send_depth: 2, ..Interface::ETHERNET }, small);
        rig.connect(0, 1);
        exchange(&mut rig, 300);
        assert!(rig.nodes[1].heap.bytes_out() < 24 << 10);
    }
}

#[test]
fn a_ping_pong_is_one_datagram_each_way() {
    let mut rig = Rig::pair(1, Conditions::CLEAN, CHECKED);
    exchange(&mut rig, 1);
    rig.pass(MS);
    let (sent, received) = (rig.network.totals().sent, rig.talk(0, 0).received);
    rig.nodes.iter_mut().for_each(|node| node.log.echoes = true);
    rig.nodes[0].queue(0, [8]);
    let time = rig.until(SECOND, |rig| rig.talk(0, 0).received == received + 1000);
    assert_eq!(rig.network.totals().sent - sent, 2001);
    assert_eq!(time, 2000 * Conditions::CLEAN.latency);
}

#[test]
fn the_first_packets_leave_at_once_and_the_rest_share_datagrams() {
    let mut rig = Rig::pair(1, Conditions::CLEAN, CHECKED);
    let before = rig.network.totals().sent;
    for number in 1..=64 {
        let (header, payload) = (header(number, 8), payload(number, 8).into());
        rig.nodes[0].link.send(PeerSlot(0), &header, payload, false).unwrap();
        assert_eq!(rig.network.totals().sent, before + u64::from(number.min(3)));
    }
    rig.until(MS, |rig| rig.talk(1, 0).received == 65);
    assert_eq!(rig.network.totals().sent, before + 4);
}

#[test]
fn a_path_with_a_smaller_mtu_works_whether_or_not_routers_say_so() {
    for (path_mtu, reports_errors) in [(1300, true), (1300, false), (548, true), (548, false)] {
        let narrow = Conditions { path_mtu, reports_errors, ..Conditions::CLEAN };
        let jumbo = Interface { max_datagram: 8972, ..CHECKED };
        exchange(&mut Rig::pair(1, narrow, jumbo), 100);

        let mut rig = Rig::pair(1, Conditions::CLEAN, jumbo);
        exchange(&mut rig, 100);
        rig.network.set_conditions(narrow);
        exchange(&mut rig, 100);
        assert!(rig.network.now().as_nanos() < 100_000_000);
    }
}

#[test]
fn a_smaller_mtu_is_found_though_the_receiver_has_no_room_for_what_comes_early() {
    let narrow = Conditions { path_mtu: 700, reports_errors: false, ..Conditions::CLEAN };
    // Each packet fills some datagrams, which are too big, and the rest of it may get through.
    for len in (1500..4000).step_by(100) {
        let mut rig = Rig::new(1, narrow);
        (0..2).for_each(|node| rig.start(node, CHECKED, |config| config.receive_buffers = 0));
        rig.connect(0, 1);
        rig.nodes[0].queue(0, [len]);
        rig.until(SECOND, |rig| rig.talk(1, 0).received == 2);
    }
}

#[test]
fn looking_for_a_paths_size_holds_no_packet_up_for_long() {
    let round_trip = 40 * MS;
    for (seed, path_mtu) in (0..).zip([700, 1300, 1400, 5000].repeat(3)) {
        let (latency, loss) = (round_trip / 2, [0.0, 0.02, 0.1][seed as usize / 4]);
        let narrow =
            Conditions { path_mtu, reports_errors: false, latency, loss, ..Conditions::CLEAN };
        let mut rig = Rig::pair(seed, narrow, Interface { max_datagram: 8972, ..CHECKED });
        let mut total = Duration::ZERO;
        for count in 2..102 {
            rig.nodes[0].queue(0, [8000]);
            total += rig.until(40 * round_trip, |rig| rig.talk(1, 0).received == count);
        }
        assert!(total < 600 * round_trip, "{total:?}");
    }
}

#[test]
fn the_largest_size_that_a_path_carries_is_found_and_found_again_when_it_grows() {
    let mut rig = Rig::pair(1, Conditions::CLEAN, Interface { max_datagram: 8972, ..CHECKED });
    for (path_mtu, size) in [(1400, 1352), (600, 512), (4100, 4048), (9000, 8972)] {
        rig.network.set_conditions(Conditions {
            path_mtu,
            reports_errors: false,
            ..Conditions::CLEAN
        });
        let mut sizes = (0..60).map(|_| {
            rig.pass(20 * SECOND);
            rig.network.keep_trace(100);
            rig.nodes[0].queue(0, [20_000]);
            rig.settle(0, 0);
            let arrived = rig.network.trace().into_iter().filter(|it| it.fate == Fate::Arrived);
            arrived.rev().take(20).map(|record| record.len).max()
        });
        assert!(sizes.any(|longest| longest == Some(size)), "{path_mtu}");
    }
}

#[test]
fn a_link_sleeps_while_its_device_refuses_an_acknowledgement() {
    let mut rig = Rig::pair(1, Conditions::CLEAN, CHECKED);
    rig.network.jam(1, true);
    rig.nodes[0].queue(0, [8]);
    rig.pass(10 * MS);
    let (node, now) = (&mut rig.nodes[1], rig.network.now());
    node.link.poll(now, 64, &mut node.log);
    assert!(node.link.prepare_wait() > cambric_hal::Wait::Until(now));
}

#[test]
fn a_recalled_payload_returns_at_once_and_still_arrives() {
    let mut rig = Rig::pair(1, Conditions::CLEAN, CHECKED);
    rig.nodes[1].mood = Mood::Stopped;
    rig.nodes[0].queue(0, [100_000, 8, 200_000, 100_000]);
    rig.pass(MS);
    [1, 3].into_iter().for_each(|token| rig.nodes[0].link.recall(PeerSlot(0), Token(token)));
    rig.pass(MS);
    assert_eq!(rig.nodes[0].log.returns, [Err(Error::Cancelled); 2]);
    rig.nodes[1].mood = Mood::Polling;
    rig.settle(0, 0);
    assert_eq!((rig.talk(1, 0).received, rig.nodes[0].log.returns[2]), (5, Ok(())));
}

#[test]
fn closing_returns_loans_tells_the_peer_and_frees_the_slot() {
    let mut rig = Rig::pair(1, Conditions::CLEAN, CHECKED);
    rig.nodes[0].queue(0, [500_000]);
    rig.until(MS, |rig| rig.talk(1, 0).received_bytes > 8);
    let node = &mut rig.nodes[0];
    node.link.close(PeerSlot(0));
    node.log.talks.clear();
    assert_eq!(rig.connect(0, 1), 0);
    assert_eq!(rig.nodes[0].log.returns, [Err(Error::Cancelled)]);
    assert_eq!((rig.talk(1, 0).down, rig.talk(1, 1).received), (Some(PeerFault::Closed.into()), 1));
}

#[test]
fn stalled_peers_leave_buffers_for_a_healthy_one() {
    let mut rig = Rig::new(1, Conditions::CLEAN);
    (0..10).for_each(|node| rig.start(node, CHECKED, |config| config.send_buffers = 32));
    for stalled in 2..10 {
        let slot = rig.connect(0, stalled);
        rig.nodes[stalled].mood = Mood::Stopped;
        rig.nodes[0].queue(slot, [8000; 100]);
    }
    let slot = rig.connect(0, 1);
    rig.nodes[0].queue(slot, [8000; 100]);
    rig.until(2 * MS, |rig| rig.talk(1, 0).received == 101);
}

#[test]
fn a_stopped_peer_takes_only_a_small_share_of_the_buffers() {
    let mut rig = Rig::pair(1, Conditions::CLEAN, CHECKED);
    rig.nodes[1].mood = Mood::Stopped;
    rig.nodes[0].queue(0, [8000; 1000]);
    rig.pass(MS);
    assert!(rig.talk(0, 0).sent < 40, "it holds {} of 1,024", rig.talk(0, 0).sent);
}

#[test]
fn a_peer_that_computes_with_its_buffers_full_is_not_sent_to_over_and_over() {
    let mut rig = Rig::pair(1, Conditions::CLEAN, CHECKED);
    rig.nodes[1].mood = Mood::Computing;
    rig.nodes[0].queue(0, [500_000; 30]);
    rig.pass(2 * SECOND);
    let before = rig.network.totals().sent;
    rig.pass(SECOND);
    assert!(rig.network.totals().sent - before <= 20);
    rig.nodes[1].mood = Mood::Polling;
    rig.until(50 * MS, |rig| rig.talk(1, 0).received == 31);
    let log = &rig.nodes[1].log;
    assert!(log.count_of(Incident::NotReady) > 0 && log.count_of(Incident::Dropped) == 0);
}

#[test]
fn wrong_settings_are_refused_by_name() {
    let refusal = |interface, adjust: fn(&mut ReliableConfig)| {
        let device = Network::new(1).lossy(0, interface);
        let mut config = ReliableConfig::small(device.incarnation(), 1);
        adjust(&mut config);
        Reliable::<Lossy>::new(Heap::leak(), device, &config).err().unwrap().to_string()
    };
    assert!(refusal(CHECKED, |config| config.max_peers = 0).contains("max_peers"));
    assert!(refusal(CHECKED, |config| config.max_packet = 100).contains("max_packet"));
    assert!(refusal(CHECKED, |config| config.window = u32::MAX).contains("window"));
    assert!(refusal(Interface { max_datagram: 511, ..CHECKED }, |_| ()).contains("512"));
}
