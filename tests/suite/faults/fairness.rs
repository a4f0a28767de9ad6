//! Nobody waits behind a stranger: a peer that is idle, stopped, greedy or dead holds up no other.

use std::sync::Arc;
use std::time::Duration;

use cambric_core::{Atomic, AtomicOp, Buffer, Error, Limits, Match, Options, Scatter};
use cambric_hal_sim::Network;
use cambric_tests::{LIMITS, Link, Node, Rig, Simulated, assert_pattern, pattern};

use crate::{limits, on, on_each_link};

/// Runs `work`, which must need no timeout to pass.
#[track_caller]
fn promptly(rig: &Rig, work: impl FnOnce()) {
    let start = rig.now();
    work();
    assert!(
        rig.now().since(start) < Duration::from_millis(100),
        "it took {:?}",
        rig.now().since(start)
    );
}

/// Every kind of operation from one node to another.
#[track_caller]
fn use_everything(a: &Node, b: &Node) {
    let (plain, (region, remote)) = (Options::new(), b.expose(vec![0; 100_000]));
    for len in [100, 20_000, 100_000] {
        a.deliver(b, len);
        a.outcome(a.write(b, (&remote, 0), pattern(1, len).into(), plain)).unwrap();
        let read = a.outcome(a.read(b, (&remote, 0), vec![0; len].into(), plain));
        assert_pattern(read.unwrap().bytes(), 1, len);
    }
    let add = Atomic::fetch(AtomicOp::Sum, &[1_u64; 16]);
    a.outcome(a.atomic(b, (&remote, 0), add, 128, plain)).unwrap();
    b.receive(Match::tag(2), 1000);
    a.try_inject(a.peer(b), Some(2), &[0; 1000], plain).unwrap();
    b.success();
    b.domain().revoke(region).unwrap();
}

/// The ways in which a peer stops, short of its death being known.
const STOPS: [fn(&Node, &Network); 2] =
    [|node, _| node.pause(true), |node, network| network.power_off(node.number)];

/// Posts until the domain has been busy for a while, and returns how many were taken.
fn flood(rig: &Rig, mut post: impl FnMut() -> Result<(), Error>) -> usize {
    let mut burst = || {
        rig.settle();
        std::iter::from_fn(|| {
            post().map_err(|it| assert!(matches!(it, Error::Busy(_)), "{it}")).ok()
        })
        .count()
    };
    std::iter::from_fn(|| Some(burst()).filter(|&count| count > 0)).sum()
}

#[test]
fn seventy_thousand_sends_to_a_stopped_peer_block_no_other() {
    let usual = limits(|limits| limits.sends = Limits::DEFAULT.sends);
    for (stop, len) in STOPS.into_iter().flat_map(|it| [(it, 8), (it, 1 << 20)]) {
        on_each_link(|rig, network| {
            let (a, [stopped, known, new]) = (rig.node(&usual), rig.nodes());
            a.deliver(&stopped, 8);
            a.deliver(&known, 8);
            stop(&stopped, network);
            let (peer, bytes) = (a.peer(&stopped), Arc::<[u8]>::from(vec![0; len]));
            let send = || a.try_send(peer, Some(1), bytes.clone().into(), Options::new().quiet());
            let accepted = flood(rig, || send().map(drop));
            assert!((65_536..70_000).contains(&accepted), "{accepted}");
            promptly(rig, || [&known, &new].into_iter().for_each(|it| use_everything(&a, it)));
        });
    }
}

#[test]
fn nor_do_injects_or_writes() {
    for (stop, writes) in STOPS.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        on_each_link(|rig, network| {
            let [a, stopped, healthy] = rig.nodes();
            let (peer, (_, remote)) = (a.peer(&stopped), stopped.expose(vec![0; 100_000]));
            a.deliver(&stopped, 8);
            stop(&stopped, network);
            let (bytes, quiet) = (Arc::<[u8]>::from(vec![0; 100_000]), Options::new().quiet());
            let mut left = 10_000..;
            flood(rig, || match writes {
                // A card goes on serving a process that has stopped, so this may never be busy.
                true if left.next() > Some(13_000) => Err(Error::Busy("")),
                true => a.write(&stopped, (&remote, 0), bytes.clone().into(), quiet).map(drop),
                false => a.try_inject(peer, Some(1), &[0; 1000], quiet),
            });
            promptly(rig, || use_everything(&a, &healthy));
        });
    }
}

#[test]
fn a_batch_for_a_healthy_peer_goes_while_a_stopped_one_holds_the_sends() {
    on_each_link(|rig, _| {
        let [a, stopped, healthy] = rig.nodes();
        a.deliver(&stopped, 8);
        stopped.pause(true);
        let quiet = Options::new().quiet();
        flood(rig, || a.try_send(a.peer(&stopped), Some(1), Buffer::empty(), quiet).map(drop));
        let (peer, (region, remote)) = (a.peer(&healthy), healthy.expose(vec![0; 32]));
        let part = |at| Scatter::new(at..at + 1, peer, (&remote, at as u64));
        let parts = Vec::from_iter((0..32).map(part));
        let posted = a.domain().scatter(a.endpoint, &parts, pattern(1, 32), Options::new());
        a.outcome(posted.map_err(Error::from)).unwrap();
        assert_pattern(&healthy.contents(region), 1, 32);
    });
}

#[test]
fn cancelling_a_batch_leaves_its_neighbours_whole() {
    on_each_link(|rig, _| {
        let [a, b] = rig.nodes();
        let (peer, (region, remote)) = (a.peer(&b), b.expose(vec![0; 24]));
        let batches = [0, 8, 16].map(|start| {
            let part = |at| Scatter::new(at..at + 1, peer, (&remote, (start + at) as u64));
            let parts = Vec::from_iter((0..8).map(part));
            a.domain().scatter(a.endpoint, &parts, vec![1; 8], Options::new()).unwrap()
        });
        assert!(a.domain().cancel(batches[1]));
        assert_eq!([(); 3].map(|()| a.next().result), [Err(Error::Cancelled), Ok(()), Ok(())]);
        assert_eq!(b.contents(region), [[1; 8], [0; 8], [1; 8]].concat());
    });
}

#[test]
fn a_reader_that_stops_holds_up_no_other_at_its_target() {
    for stop in STOPS {
        on_each_link(|rig, network| {
            let [target, stopped, healthy] = rig.nodes();
            let (_, remote) = target.expose(vec![0; 1 << 20]);
            stopped.deliver(&target, 8);
            for _ in 0..100 {
                stopped
                    .read(&target, (&remote, 0), vec![0; 1 << 20].into(), Options::new())
                    .unwrap();
            }
            rig.step();
            stop(&stopped, network);
            stopped.pause(true);
            rig.settle();
            promptly(rig, || use_everything(&healthy, &target));
            promptly(rig, || use_everything(&target, &healthy));
            stopped.kill();
        });
    }
}

#[test]
fn the_messages_that_a_dead_peer_left_block_no_other_and_can_still_be_received() {
    for len in [8, 4000] {
        on_each_link(|rig, _| {
            let [server, greedy, known, new] = rig.nodes();
            known.deliver(&server, 8);
            let peer = greedy.peer(&server);
            flood(rig, || greedy.try_inject(peer, Some(1), &pattern(1, len), Options::new()));
            greedy.kill();
            rig.settle();
            let left = server.stats().unexpected_messages.in_use;
            assert!(left >= 1000, "{left}");
            promptly(rig, || [&known, &new].into_iter().for_each(|it| use_everything(it, &server)));
            // The last may be envelopes, whose bytes were to follow.
            for number in 0..left {
                server.receive(Match::tag(1), len);
                let done = server.next();
                match done.result {
                    Ok(()) => assert_pattern(done.bytes(), 1, len),
                    Err(error) => {
                        assert!(number >= 1000 && matches!(error, Error::Peer(_)), "{error}");
                        break;
                    }
                }
            }
            server.await_empty_pools();
        });
    }
}

/// 120 peers each send a lot, all of which is received, and then go idle.
fn after_a_crowd(rig: &Rig, server: Limits, each: usize, stops: bool) -> (Node, Vec<Node>) {
    let (server, bytes) = (rig.node(&server), Arc::<[u8]>::from(vec![0; 64 << 10]));
    let visit = |_| {
        let client = rig.node(&Limits::SMALL);
        let mut room = Buffer::from(vec![0; bytes.len()]);
        for _ in 0..each / bytes.len() {
            server.receive_with(Match::tag(1), room, Options::new());
            client.send(&server, 1, bytes.clone());
            room = server.success().buffer;
            client.success();
        }
        client.pause(true);
        client
    };
    let crowd = Vec::from_iter((0..120).map(visit));
    crowd.iter().for_each(|client| client.pause(stops));
    (server, crowd)
}

#[test]
fn idle_peers_leave_a_new_one_its_credit_even_if_they_never_poll() {
    let mut usual = Limits::DEFAULT;
    usual.addresses = 256;
    on(Simulated::clean(Link::ORDERED), |rig, _| {
        let (server, _crowd) = after_a_crowd(rig, usual, 24 << 20, true);
        let new = rig.node(&LIMITS);
        promptly(rig, || {
            // Their payloads must be welcome too, or these would wait for their receives.
            (0..100).for_each(|tag| _ = new.send(&server, tag, vec![0; 10_000]));
            new.successes(100);
        });
    });
}

#[test]
fn credit_that_idle_peers_hold_comes_back_when_it_is_short() {
    on(Simulated::clean(Link::ORDERED), |rig, _| {
        let few = limits(|l| (l.peers, l.unexpected_bytes) = (128, 32 << 20));
        let (server, _crowd) = after_a_crowd(rig, few, 1 << 20, false);
        rig.run_for(Duration::from_secs(2));
        let new = rig.node(&LIMITS);
        (0..1500).for_each(|tag| _ = new.send(&server, tag, vec![0; 16 << 10]));
        new.successes(1500);
    });
}

/// A server whose every slot a client has taken.
fn full_server(rig: &Rig) -> (Node, [Node; 4]) {
    let (server, clients) = (rig.node(&limits(|limits| limits.peers = 4)), rig.nodes());
    clients.iter().for_each(|client| client.deliver(&server, 8));
    rig.settle();
    (server, clients)
}

#[test]
fn idle_clients_in_every_slot_make_room_and_lose_nothing() {
    on_each_link(|rig, _| {
        let ((server, clients), new) = (full_server(rig), rig.nodes::<2>());
        let start = rig.now();
        new[0].deliver(&server, 8);
        server.receive(Match::tag(1), 0);
        server.inject(&new[1], 2, &[]);
        new[1].await_unexpected(Match::tag(2));
        new[1].inject(&server, 1, &[]);
        server.success();
        assert!(rig.now().since(start) < Duration::from_secs(3));
        for client in &clients {
            client.deliver(&server, 8);
            assert_eq!(client.try_event(), None);
        }
    });
}

#[test]
fn dead_clients_in_every_slot_make_room() {
    for end in [Network::kill, Network::power_off] {
        on_each_link(|rig, network| {
            let ((server, clients), [new]) = (full_server(rig), rig.nodes());
            clients.into_iter().for_each(|client| end(network, client.number));
            new.deliver(&server, 8);
        });
    }
}

#[test]
fn one_client_that_polls_is_enough_to_make_room_among_stopped_ones() {
    on_each_link(|rig, _| {
        for polling in 0..4 {
            let ((server, clients), [new]) = (full_server(rig), rig.nodes());
            (0..4).for_each(|index| clients[index].pause(index != polling));
            new.deliver(&server, 8);
        }
    });
}

#[test]
fn clients_in_every_slot_that_never_poll_make_room_and_lose_nothing() {
    on(Simulated::clean(Link::ORDERED), |rig, _| evicted_clients_lose_nothing(rig));
}

#[test]
fn clients_that_never_poll_make_room_on_the_linux_devices() {
    use cambric::{Config, Transport};
    for transport in [Transport::Shm, Transport::Udp, Transport::Tcp] {
        println!("{transport}");
        evicted_clients_lose_nothing(&Rig::new(cambric_tests::linux(Config::loopback(transport))));
    }
}

fn evicted_clients_lose_nothing(rig: &Rig) {
    let ((server, clients), [new]) = (full_server(rig), rig.nodes());
    server.configure(|options| options.policy.silence_timeout = Some(Duration::from_secs(2)));
    for client in &clients {
        (0..200).for_each(|number| server.inject(client, 2, &[number]));
        rig.until_true("all to leave", || server.stats().sends.in_use == 0);
        client.pause(true);
    }
    let start = rig.now();
    new.deliver(&server, 8);
    assert!(rig.now().since(start) < Duration::from_secs(10));
    rig.run_for(Duration::from_millis(100));
    // Each sends before it has heard of its eviction.
    clients.iter().for_each(|client| client.inject(&server, 3, b"still here"));
    for client in &clients {
        client.pause(false);
        server.inject(client, 2, &[200]);
        server.receive(Match::tag(3).from(server.peer(client)), 10);
        assert_eq!(server.success().bytes(), b"still here");
        for number in 0..=200 {
            client.receive(Match::tag(2), 1);
            assert_eq!(client.success().bytes(), [number]);
        }
        client.deliver(&server, 8);
        assert_eq!((client.try_event(), server.try_event()), (None, None));
    }
}
