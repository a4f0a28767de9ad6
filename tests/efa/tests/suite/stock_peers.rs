//! What goes wrong between Cambric and stock libfabric, and what is left of each promise.

use cambric_tests_efa::order::{DELIVERED, FETCH, Order, TAGGED, digest, pattern};
use cambric_tests_efa::peer::Software::*;
use cambric_tests_efa::peer::{Peer, Rdma, Software};
use cambric_tests_efa::scenarios::{self, Target};

const MIB: u64 = 1 << 20;

fn with_each_version(check: impl Fn(Software)) {
    [Libfabric2, Libfabric1].into_iter().for_each(check);
}

fn start(software: Software, host: u8) -> Peer {
    Peer::start(software, software.command(host, Rdma::Read))
}

#[test]
fn a_sender_that_was_never_inserted_is_heard() {
    with_each_version(|stock| {
        for (sender, receiver) in [(stock, CambricRings), (CambricRings, stock)] {
            let [mut from, mut to] = [start(sender, 1), start(receiver, 2)];
            from.meet(&mut to);
            scenarios::messages_from_a_stranger(&mut from, &mut to);
        }
    });
}

#[test]
fn a_card_without_rdma_talks_to_one_that_has_it() {
    for (cambric_has, stock_has) in [(Rdma::Off, Rdma::On), (Rdma::On, Rdma::Off)] {
        let mut cambric = Peer::start(CambricRings, CambricRings.command(1, cambric_has));
        let mut stock = Peer::start(Libfabric2, Libfabric2.command(2, stock_has));
        cambric.meet(&mut stock);
        stock.meet(&mut cambric);
        scenarios::unexpected_messages(&mut cambric, &mut stock);
        scenarios::unexpected_messages(&mut stock, &mut cambric);
    }
}

#[test]
fn a_sender_that_fills_the_receiver_is_held_back_and_loses_nothing() {
    with_each_version(|stock| {
        let [mut from, mut to] = Peer::pair_with(stock, CambricRings, Rdma::Off, |_, command| {
            command.arg("--cramped");
        });
        let send = |seed| Order { seed, ..Order::new("send", 100) };
        (0..64).for_each(|seed| _ = from.run(send(seed)));
        let waiting: Vec<_> = (64..104).map(|seed| from.post(send(seed))).collect();
        std::thread::sleep(std::time::Duration::from_millis(200));
        assert!(from.unclaimed_replies() <= 8, "nothing held the sender back");
        for seed in 0..104 {
            assert_eq!(to.run(Order::new("receive", 100))[1], digest(&pattern(seed, 100)));
        }
        waiting.into_iter().for_each(|send| _ = from.finish(send));
    });
}

#[test]
fn a_truncated_message_fails_its_receive_alone() {
    with_each_version(|stock| {
        let [mut from, mut to] = Peer::pair(stock, CambricRings, Rdma::Read);
        for len in [100, 20_000, 600_000, 2 * MIB] {
            let send = from.post(Order::new("send", len));
            let receive = to.post(Order::new("receive", 50));
            let complaint = to.outcome(receive).unwrap_err();
            assert!(complaint.contains(&len.to_string()), "{complaint}");
            from.finish(send);
        }
        scenarios::messages_from_a_stranger(&mut from, &mut to);
    });
}

#[test]
fn a_write_with_a_wrong_key_changes_nothing() {
    let [mut stock, mut cambric] = Peer::pair(Libfabric2, CambricRings, Rdma::Off);
    let target = Target::new(&mut cambric, 100);
    let write = target.order("write", 0, 100);
    stock.run(Order { key: write.key ^ 1, ..write });
    stock.run(Order { address: write.address + 1, ..write });
    assert_eq!(stock.run(target.order("read", 0, 100)), target.contents(0, 100));
    scenarios::messages_from_a_stranger(&mut stock, &mut cambric);
    assert_eq!(cambric.run(target.order("peek", 0, 100)), target.contents(0, 100));
}

#[test]
fn operations_on_a_killed_peer_fail_and_its_successor_is_served() {
    let [mut cambric, mut stock] = Peer::pair(CambricRings, Libfabric2, Rdma::Read);
    let target = Target::new(&mut stock, MIB);
    scenarios::messages_from_a_stranger(&mut stock, &mut cambric);
    let unreceived = [(8, DELIVERED), (600_000, 0), (2 * MIB, 0)]
        .map(|(len, flags)| cambric.post(Order { flags, ..Order::new("send", len) }));
    cambric.run(target.order("read", 0, 8));
    stock.kill();
    let atomic = Order { flags: FETCH, ..target.order("atomic", 0, 8) };
    let later = [target.order("read", 0, MIB), target.order("write", 0, MIB), atomic];
    for order in unreceived.into_iter().chain(later.map(|order| cambric.post(order))) {
        let complaint = cambric.outcome(order).unwrap_err();
        assert!(complaint.contains("peer"), "{complaint}");
    }

    // It has the same queue-pair number, and another connid.
    let mut successor = start(Libfabric2, 2);
    cambric.meet(&mut successor);
    successor.meet(&mut cambric);
    scenarios::messages_from_a_stranger(&mut cambric, &mut successor);
    scenarios::messages_from_a_stranger(&mut successor, &mut cambric);
}

#[test]
fn a_peer_that_restarts_unnoticed_starts_its_messages_afresh() {
    for (steady, restarting) in [(CambricRings, Libfabric2), (Libfabric2, CambricRings)] {
        let [mut steady, mut first] = Peer::pair(steady, restarting, Rdma::Read);
        scenarios::messages_from_a_stranger(&mut first, &mut steady);
        first.kill();
        let mut second = start(restarting, 2);
        second.meet(&mut steady);
        scenarios::messages_from_a_stranger(&mut second, &mut steady);
    }
}

#[test]
fn sends_that_completed_survive_their_senders_close() {
    with_each_version(|stock| {
        let [mut cambric, mut stock] = Peer::pair(CambricRings, stock, Rdma::Off);
        let order =
            |verb, seed| Order { seed, tag: seed, flags: TAGGED, ..Order::new(verb, 20_000) };
        (1..50).for_each(|seed| _ = cambric.post(order("send", seed)));
        assert!(cambric.stop());
        for seed in 1..50 {
            let arrival = [20_000, digest(&pattern(seed, 20_000)), seed, 0];
            assert_eq!(stock.run(Order { seed: 0, ..order("receive", seed) }), arrival);
        }
    });
}
