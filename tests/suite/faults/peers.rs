//! Peers that die, restart, leave and are removed.

use std::time::Duration;

use cambric_core::{Buffer, Count, EndpointKind, Error, Event, Limits, Match, Options, PeerFault};
use cambric_hal::Wait;
use cambric_hal_sim::{Conditions, Network};
use cambric_tests::{LIMITS, Link, Node, Rig, Simulated, assert_pattern, pattern};

use super::timeout;
use crate::{LINKS, limits, on, on_each_link};

fn writes_to_a_dying_peer(rig: &Rig, network: &Network, end: fn(&Network, u64)) {
    let (a, [b, c]) = (rig.node(&limits(|limits| limits.sends = 16)), rig.nodes());
    let bytes: std::sync::Arc<[u8]> = pattern(1, 1 << 20).into();
    let (_, remote) = b.expose(vec![0; bytes.len()]);
    let write = || a.write(&b, (&remote, 0), bytes.clone().into(), Options::new());
    a.deliver(&c, 8);
    let mut accepted = std::iter::from_fn(|| write().ok()).count();
    assert_eq!((accepted, write()), (16, Err(Error::Busy("sends"))));
    let mut ended = a.successes(4).len();
    end(network, b.number);
    b.pause(true);

    let (start, mut failed) = (rig.now(), 0);
    let refusal = loop {
        match write() {
            Ok(_) => accepted += 1,
            Err(Error::Busy(_)) => {
                c.receive(Match::tag(1), 8);
                let sent_at = rig.now();
                a.try_inject(a.peer(&c), Some(1), b"ping", Options::new()).unwrap();
                c.success();
                assert!(rig.now().since(sent_at) < Duration::from_millis(1), "C was delayed");
                rig.run_for(Duration::from_millis(100));
            }
            Err(refusal) => break refusal,
        }
        while let Some(done) = a.try_next() {
            assert!(matches!(done.result, Ok(()) | Err(Error::Peer(_))), "{done:?}");
            (ended, failed) = (ended + 1, failed + usize::from(done.result.is_err()));
        }
        assert!(rig.now().since(start) < timeout(), "the death went unnoticed");
    };
    assert!(matches!(refusal, Error::Peer(_)), "{refusal}");
    (ended..accepted).for_each(|_| assert!(matches!(a.failure(), Error::Peer(_))));
    assert!(failed + accepted - ended >= 4, "the peer died too late to show anything");
    a.await_empty_pools();
}

#[test]
fn a_killed_peer_does_not_look_like_a_full_queue() {
    on_each_link(|rig, network| writes_to_a_dying_peer(rig, network, Network::kill));
}

#[test]
fn a_host_that_falls_silent_does_not_look_like_a_full_queue() {
    on_each_link(|rig, network| writes_to_a_dying_peer(rig, network, Network::power_off));
}

#[test]
fn a_peer_that_computes_for_minutes_is_not_dead() {
    // A lossy link needs a thread to answer for it, which the Linux devices have.
    for link in [Link::ORDERED, Link::EFA] {
        on(Simulated::clean(link), |rig, _| {
            let [a, b] = rig.nodes();
            a.deliver(&b, 8);
            b.pause(true);
            a.send(&b, 1, pattern(1, 300_000));
            rig.run_for(Duration::from_secs(300));
            b.pause(false);
            b.receive(Match::tag(1), 300_000);
            assert_pattern(b.success().bytes(), 1, 300_000);
            assert_eq!((a.success().len, a.try_event()), (300_000, None));
        });
    }
}

fn expect_numbers(node: &Node, numbers: std::ops::Range<u8>) {
    for number in numbers {
        node.receive(Match::tag(1), 64);
        assert_eq!(node.success().bytes(), [number; 64]);
    }
}

#[test]
fn a_restart_is_reported_once_and_the_old_packets_are_dropped() {
    on_each_link(|rig, network| {
        let [a, old] = rig.nodes();
        let (peer, number) = (a.peer(&old), old.number);
        let (_, stale) = old.expose(vec![0; 8]);
        (0..95).for_each(|message| old.inject(&a, 1, &[message; 64]));
        expect_numbers(&a, 0..95);
        a.send(&old, 2, pattern(2, 300_000));
        old.await_unexpected(Match::tag(2));
        rig.settle();
        network.hold(number, a.number, usize::MAX);
        (95..100).for_each(|message| old.inject(&a, 1, &[message; 64]));
        rig.run_for(Duration::from_micros(50));
        network.hold(number, a.number, 0);
        network.power_off(number);
        old.kill();

        let new = rig.restart(number, &LIMITS);
        (100..110).for_each(|message| new.inject(&a, 1, &[message; 64]));
        assert!(matches!(a.failure(), Error::Peer(_)));
        expect_numbers(&a, 100..110);
        assert!(network.release(number, a.number) > 0);
        rig.run_for(timeout());
        assert_eq!(a.domain().peek(a.endpoint, Match::any_tag()), Ok(None));
        let events = Vec::from_iter(std::iter::from_fn(|| a.try_event()));
        assert!(
            matches!(events[..], [Event::PeerDown { peer: down, .. }] if down == peer),
            "{events:?}"
        );
        assert_ne!(a.peer(&new), peer);
        assert_eq!(new.try_event(), None);
        a.deliver(&new, 300_000);

        new.expose(vec![0; 8]);
        let late = a.outcome(a.write(&new, (&stale, 0), b"late".into(), Options::new()));
        assert!(matches!(late, Err(Error::Access(_))), "{late:?}");
    });
}

/// Four ranks greet each other on one tick. The seed decides the order in which packets arrive.
fn first_contact(fabric: Simulated, restart_after: Option<u64>) {
    fabric
        .network
        .set_conditions(Conditions { jitter: Duration::from_micros(40), ..Conditions::CLEAN });
    on(fabric, |rig, _| {
        let mut ranks = Vec::from(rig.nodes::<4>());
        let greet = |rank: &Node, ranks: &[Node], tag| {
            let others = ranks.iter().filter(|other| other.number != rank.number);
            others.for_each(|other| rank.inject(other, tag, &rank.number.to_le_bytes()));
        };
        ranks.iter().for_each(|rank| greet(rank, &ranks, 1));
        let first = Vec::from_iter(ranks[..3].iter().map(|rank| rank.peer(&ranks[3])));
        if let Some(steps) = restart_after {
            (0..steps).for_each(|_| rig.step());
            ranks.pop().unwrap().kill();
            ranks.push(rig.restart(3, &LIMITS));
            greet(&ranks[3], &ranks, 1 << 1);
        }
        rig.run_for(timeout());
        for rank in &ranks {
            let heard = |tag, from: &Node| {
                let wanted = Match::tag(tag).from(rank.peer(from));
                std::iter::from_fn(|| rank.domain().claim(rank.endpoint, wanted).unwrap()).count()
            };
            for from in ranks.iter().filter(|from| from.number != rank.number) {
                match (restart_after, from.number, rank.number) {
                    (Some(_), 3, _) => assert_eq!((heard(1, from), heard(2, from)), (0, 1)),
                    // What was meant for its predecessor must not reach it.
                    (Some(_), _, 3) => assert_eq!(heard(1, from), 0),
                    _ => assert_eq!(heard(1, from), 1),
                }
            }
            let restarted = restart_after.and(first.get(rank.number as usize).copied());
            while let Some(event) = rank.try_event() {
                let (Event::PeerRestarted { peer, .. } | Event::PeerDown { peer, .. }) = event
                else {
                    panic!("{event:?}")
                };
                assert_eq!(Some(peer), restarted, "{event:?}");
            }
            while let Some(failed) = rank.try_next() {
                assert_eq!(failed.peer, restarted, "{failed:?}");
            }
        }
    });
}

#[test]
fn simultaneous_first_contact_is_not_mistaken_for_a_restart() {
    for (link, seed) in LINKS.into_iter().flat_map(|link| (0..100).map(move |seed| (link, seed))) {
        first_contact(Simulated::seeded(link, seed), None);
    }
}

#[test]
fn a_restart_during_first_contact_disturbs_no_other_pair() {
    for (link, seed) in LINKS.into_iter().flat_map(|link| (0..100).map(move |seed| (link, seed))) {
        first_contact(Simulated::seeded(link, seed), Some(seed));
    }
}

#[test]
fn a_peer_that_closes_as_soon_as_it_has_the_bytes_does_not_fail_their_sender() {
    for (link, seed) in LINKS.into_iter().flat_map(|link| (0..40).map(move |seed| (link, seed))) {
        let fabric = Simulated::seeded(link, seed);
        let conditions = Conditions { reorder: 0.5, ..Conditions::ROUGH };
        fabric.network.set_conditions(conditions);
        on(fabric, |rig, _| {
            let ([a, b], bytes) = (rig.nodes(), pattern(1, 100_000));
            if seed % 2 == 0 {
                b.receive(Match::tag(1), bytes.len());
                a.send(&b, 1, bytes);
            } else {
                let (_, remote) = b.expose(vec![0; bytes.len()]);
                a.write(&b, (&remote, 0), bytes.into(), Options::new().data(1)).unwrap();
            }
            b.success();
            b.close();
            assert_eq!(a.success().len, 100_000);
        });
    }
}

#[test]
fn a_read_that_succeeds_while_its_target_closes_has_the_bytes() {
    let mut successes = 0;
    for seed in 0..200 {
        let fabric = Simulated::seeded(cambric_tests::Link::EFA, seed);
        fabric.network.set_conditions(Conditions { reorder: 0.5, ..Conditions::ROUGH });
        on(fabric, |rig, _| {
            let [a, b] = rig.nodes();
            let (_, remote) = b.expose(pattern(1, 100));
            a.deliver(&b, 8);
            a.read(&b, (&remote, 0), vec![0; 100].into(), Options::new()).unwrap();
            (0..seed % 8).for_each(|_| rig.step());
            b.close();
            let done = a.next();
            successes += u32::from(done.result.is_ok());
            assert!(done.result.is_err() || done.bytes() == pattern(1, 100), "seed {seed}");
        });
    }
    assert!(successes > 0);
}

#[test]
fn eight_peer_slots_serve_ten_thousand_clients_that_close_or_vanish() {
    on_each_link(|rig, network| {
        let server = rig.node(&limits(|limits| limits.peers = 8));
        let mut memory_when_warm = 0;
        for number in 0..10_000 {
            let client = rig.node(&Limits::SMALL);
            server.receive(Match::tag(1), 64);
            client.receive(Match::tag(2), 64);
            client.inject(&server, 1, &pattern(number, 64));
            let request = server.success();
            server
                .try_inject(request.peer.unwrap(), Some(2), request.bytes(), Options::new())
                .unwrap();
            assert_pattern(client.success().bytes(), number, 64);
            match number % 4 {
                0 | 2 => client.close(),
                1 => network.kill(client.number),
                _ => network.power_off(client.number),
            }
            drop(client);
            while server.try_event().is_some() {}
            memory_when_warm =
                if number == 100 { rig.heap().bytes_out() } else { memory_when_warm };
        }
        server.await_empty_pools();
        assert_eq!(rig.heap().bytes_out(), memory_when_warm);
    });
}

#[test]
fn traffic_to_a_removed_address_never_reaches_the_next_in_its_slot() {
    on_each_link(|rig, network| {
        let (a, [b, c]) = (rig.node(&limits(|limits| limits.addresses = 1)), rig.nodes());
        let old = a.peer(&b);
        a.deliver(&b, 8);
        for _ in 0..32 {
            b.receive_with(Match::tag(1), vec![0; 1 << 16].into(), Options::new().quiet());
            a.send(&b, 1, pattern(1, 1 << 16));
        }
        (0..3).for_each(|_| rig.step());
        network.hold(b.number, a.number, usize::MAX);
        rig.settle();
        a.domain().remove(old).unwrap();
        a.reach(&c);
        network.release(b.number, a.number);

        let results = [(); 32].map(|()| a.next().result);
        assert!(results.contains(&Err(PeerFault::Removed.into())), "nothing was in flight");
        assert!(
            results
                .iter()
                .all(|&result| result.is_ok() || result == Err(PeerFault::Removed.into()))
        );
        let stale = a.try_send(old, Some(1), Buffer::empty(), Options::new());
        assert!(matches!(stale, Err(Error::Stale(_))), "{stale:?}");
        rig.run_for(timeout());
        assert_eq!(c.stats().unexpected_messages.high_water, 0);
        assert!(c.stats().bytes_received < 1024);

        while b.try_next().is_some() {}
        let next = a.peer(&c);
        a.domain().remove(next).unwrap();
        a.deliver(&b, 1 << 16);
    });
}

#[test]
fn peers_whose_dials_could_fill_all_their_slots_still_reach_each_other() {
    const RANKS: usize = 6;
    on_each_link(|rig, _| {
        let ranks = [(); RANKS].map(|()| rig.node(&limits(|limits| limits.peers = 2)));
        let others = |me: usize| (1..RANKS).map(move |step| (me + step) % RANKS);
        let mut unsent = Vec::new();
        for (me, rank) in ranks.iter().enumerate() {
            others(me).for_each(|_| _ = rank.receive(Match::tag(1), 8));
            unsent.extend(others(me).map(|other| (rank, rank.peer(&ranks[other]))));
        }
        let start = rig.now();
        rig.until_true("room for every send", || {
            unsent.retain(|&(rank, peer)| {
                let posted = rank.try_inject(peer, Some(1), &[], Options::new());
                posted.inspect_err(|error| assert!(matches!(error, Error::Busy(_)))).is_err()
            });
            unsent.is_empty()
        });
        ranks.iter().for_each(|rank| _ = rank.successes(RANKS - 1));
        assert!(rig.now().since(start) < timeout());
    });
}

#[test]
fn triggered_sends_wait_in_order_for_a_slot_and_hold_up_no_others() {
    on_each_link(|rig, _| {
        let (a, [busy, late]) = (rig.node(&limits(|limits| limits.peers = 1)), rig.nodes());
        let counter = a.domain().open_counter().unwrap();
        a.send(&busy, 1, vec![0; 1 << 20]);
        busy.await_unexpected(Match::tag(1));
        for (to, tag) in [(&late, 1), (&busy, 2), (&late, 2)] {
            a.send_with(to, tag, vec![], Options::new().after(counter, tag));
            to.receive(Match::tag(tag), 8);
        }
        a.domain().add_count(counter, Count { successes: 2, errors: 0 }).unwrap();
        assert_eq!([busy.success().tag, a.success().tag], [Some(2); 2]);
        a.assert_quiet();
        assert_ne!(a.domain().prepare_wait(), Wait::Ready, "it spins meanwhile");

        busy.receive(Match::tag(1), 1 << 20);
        assert_eq!(Vec::from_iter(a.successes(3).iter().map(|it| it.tag)), [1, 1, 2].map(Some));
        assert_eq!((busy.success().len, late.successes(2).len()), (1 << 20, 2));
    });
}

#[test]
fn a_send_to_a_listener_is_rejected() {
    on_each_link(|rig, _| {
        let listener = rig.disabled(&LIMITS, EndpointKind::Listener).enabled();
        let sender = rig.node(&LIMITS);
        sender.send(&listener, 1, vec![0; 8]);
        assert_eq!(sender.failure(), PeerFault::Rejected.into());
    });
}
