//! A peer is one process, whatever its place and its names, and a handle belongs to one domain.

use std::time::Duration;

use cambric_core::{Buffer, Error, Event, Match, Options, Peer};
use cambric_hal_sim::{Naming, Network, Profile};
use cambric_tests::{LIMITS, Link, Node, Rig, Simulated, pattern};

use super::{HANDLES, events, insert, name, timeout};
use crate::{on, on_each_link};

fn send(node: &Node, to: Peer, tag: u64) -> Result<(), Error> {
    node.outcome(node.try_send(to, Some(tag), Buffer::empty(), Options::new())).map(drop)
}

/// The ways in which a process leaves its place.
const ENDS: [fn(&Node, &Network); 3] = [
    |node, _| node.close(),
    |node, network| network.kill(node.number),
    |node, network| network.power_off(node.number),
];

fn succeed(rig: &Rig, network: &Network, node: Node, end: fn(&Node, &Network)) -> Node {
    let number = node.number;
    end(&node, network);
    drop(node);
    rig.restart(number, &LIMITS)
}

/// The handle that a message from `client` comes with.
fn ask(client: &Node, server: &Node) -> Peer {
    server.receive(Match::tag(1), 0);
    client.inject(server, 1, &[]);
    server.success().peer.unwrap()
}

#[test]
fn the_answer_for_a_client_never_reaches_the_next_at_its_port() {
    on_each_link(|rig, network| {
        for end in ENDS {
            let [server, first] = rig.nodes();
            let asker = ask(&first, &server);
            let second = succeed(rig, network, first, end);
            let next = ask(&second, &server);
            assert!(asker != next && !server.domain().is_same_peer(asker, next));
            rig.run_for(timeout());
            assert!(matches!(send(&server, asker, 2), Err(Error::Peer(_))));
            send(&server, next, 3).unwrap();
            assert_eq!(second.await_unexpected(Match::any_tag()).tag, Some(3));
        }
    });
}

#[test]
fn nor_does_one_that_is_sent_before_the_death_is_known() {
    on_each_link(|rig, network| {
        for (end, has_asked) in ENDS.into_iter().flat_map(|it| [(it, false), (it, true)]) {
            let [server, first] = rig.nodes();
            let (asker, (_, remote)) = (ask(&first, &server), first.expose(vec![0; 8]));
            let second = succeed(rig, network, first, end);
            let (region, _) = second.expose(vec![0; 8]);
            if has_asked {
                ask(&second, &server);
            }
            // Whether these are refused or fail later depends on what has been heard by now.
            _ = server.try_inject(asker, Some(2), &[], Options::new());
            _ = server.domain().inject_write(
                server.endpoint,
                asker,
                (&remote, 0),
                &[1],
                Options::new(),
            );
            rig.run_for(4 * timeout());
            assert_eq!(second.domain().peek(second.endpoint, Match::any_tag()), Ok(None));
            assert_eq!(second.contents(region), [0; 8]);
            while server.try_next().is_some() {}
        }
    });
}

#[test]
fn a_receive_from_one_process_never_takes_its_successors_message() {
    on_each_link(|rig, network| {
        for end in ENDS {
            let [server, first] = rig.nodes();
            server.receive(Match::tag(2).from(ask(&first, &server)), 0);
            let second = succeed(rig, network, first, end);
            second.inject(&server, 2, &[]);
            assert!(matches!(server.failure(), Error::Peer(_)));
            server.await_unexpected(Match::tag(2).from(server.peer(&second)));
        }
    });
}

#[test]
fn five_hundred_clients_at_one_port_have_five_hundred_handles() {
    on_each_link(|rig, network| {
        let [server, mut client] = rig.nodes();
        let mut handles = std::collections::HashSet::new();
        for number in 0..500 {
            assert!(handles.insert(ask(&client, &server)), "client {number}");
            client = succeed(rig, network, client, ENDS[number % ENDS.len()]);
            events(&server);
        }
    });
}

#[test]
fn a_name_follows_a_restart_but_its_user_is_told_first() {
    on_each_link(|rig, network| {
        for end in ENDS {
            let [client, first] = rig.nodes();
            let peer = name(&client, &first);
            send(&client, peer, 1).unwrap();
            first.await_unexpected(Match::tag(1));
            let second = succeed(rig, network, first, end);
            // Even a successor that speaks first does not take the name over unannounced.
            ask(&second, &client);
            let results = [2, 3, 4].map(|tag| {
                let result = send(&client, peer, tag);
                rig.run_for(timeout());
                result
            });
            let told = results.iter().position(Result::is_err).expect("no operation failed");
            let first_heard = second.await_unexpected(Match::any_tag()).tag.unwrap();
            assert!(first_heard > 2 + told as u64, "{first_heard} came after {results:?}");
            let restarted = Event::PeerRestarted { endpoint: client.endpoint, peer };
            assert!(events(&client).contains(&restarted));
        }
    });
}

#[test]
fn a_sender_that_is_named_afterwards_matches_under_every_handle() {
    on_each_link(|rig, _| {
        let [a, b] = rig.nodes();
        let stranger = ask(&b, &a);
        (0..3).for_each(|_| b.inject(&a, 2, &[]));
        rig.settle();
        for peer in [name(&a, &b), insert(&a, &b.address), stranger] {
            assert!(a.domain().is_same_peer(peer, stranger));
            a.receive(Match::tag(2).from(peer), 0);
            a.success();
            a.receive(Match::tag(3).from(peer), 0);
            b.inject(&a, 3, &[]);
            a.success();
        }
    });
}

#[test]
fn two_handles_for_one_process_keep_one_order_and_outlive_each_other() {
    on_each_link(|rig, _| {
        for removed in 0..2 {
            let [a, b] = rig.nodes();
            let handles = [name(&a, &b), insert(&a, &b.address)];
            a.receive(Match::tag(1).from(handles[0]), 0);
            b.inject(&a, 1, &[]);
            a.success();
            for tag in 0..20 {
                let bytes = vec![0; if tag % 3 == 0 { 100_000 } else { 8 }];
                let quiet = Options::new().quiet();
                a.try_send(handles[tag as usize % 2], Some(tag), bytes.into(), quiet).unwrap();
            }
            for tag in 0..20 {
                b.receive(Match::any_tag().from(b.peer(&a)), 100_000);
                assert_eq!(b.success().tag, Some(tag));
            }
            rig.settle();
            a.receive(Match::tag(2).from(handles[1 - removed]), 0);
            a.domain().remove(handles[removed]).unwrap();
            b.inject(&a, 2, &[]);
            a.success();
        }
    });
}

#[test]
fn another_domains_handles_are_stale() {
    fn stale<T>(result: Result<T, impl Into<Error>>) -> bool {
        matches!(result.map_err(Into::into), Err(Error::Stale(_)))
    }
    on_each_link(|rig, _| {
        // Both make the same calls in the same order, so their records have the same places.
        let [a, b, c] = rig.nodes();
        let [(peer, region, receive), _] = [&a, &b].map(|node| {
            let quiet = Options::new().quiet();
            let receive = node.receive_with(Match::tag(1), Buffer::empty(), quiet);
            (node.peer(&c), node.expose(vec![0; 8]).0, receive)
        });
        let (remote, plain) = (c.expose(vec![0; 8]).1, Options::new());
        let (mut domain, from) = (b.domain(), Match::any_tag().from(peer));
        assert!(stale(domain.send(b.endpoint, peer, 1, "", plain)));
        assert!(stale(domain.write(b.endpoint, peer, (&remote, 0), "bytes", plain)));
        assert!(stale(domain.receive(b.endpoint, from, Buffer::empty(), plain)));
        assert!(stale(domain.address_of(peer)) && stale(domain.remove(peer)));
        assert!(stale(domain.describe(region, b.endpoint)) && stale(domain.revoke(region)));
        assert!(
            stale(domain.close_endpoint(a.endpoint))
                && stale(domain.insert(a.addresses, &c.address))
        );
        assert!(stale(domain.next_completion(a.completions)) && stale(domain.next_event(a.events)));
        assert!(!domain.cancel(receive));
    });
}

#[test]
fn a_peek_for_a_stale_handle_is_an_error_and_not_a_wait_for_ever() {
    on_each_link(|rig, _| {
        let [a, b] = rig.nodes();
        let (foreign, removed) = (b.peer(&a), a.peer(&b));
        a.domain().remove(removed).unwrap();
        for wanted in [foreign, removed].map(|peer| Match::any_tag().from(peer)) {
            assert_eq!(a.domain().peek(a.endpoint, wanted), Err(Error::Stale("peer")));
            assert_eq!(a.domain().claim(a.endpoint, wanted).err(), Some(Error::Stale("peer")));
        }
    });
}

fn on_efa(test: fn(&Rig, &Network)) {
    on(Simulated::clean(Link::Reliable(Profile { naming: Naming::Efa, ..Profile::EFA })), test);
}

#[test]
fn an_answer_to_a_dead_process_does_not_condemn_its_successor() {
    on_efa(|rig, network| {
        let [a, old] = rig.nodes();
        let number = old.number;
        network.hold(number, a.number, usize::MAX);
        old.inject(&a, 1, &[]);
        rig.run_for(Duration::from_micros(50));
        network.hold(number, a.number, 0);
        old.kill();

        let new = rig.restart(number, &LIMITS);
        new.pause(true);
        a.send(&new, 2, pattern(2, 8));
        rig.run_for(Duration::from_millis(1));
        assert!(network.release(number, a.number) > 0);
        rig.run_for(Duration::from_millis(100));
        new.pause(false);
        a.success();
        new.await_unexpected(Match::tag(2));
    });
}

#[test]
fn a_name_waits_for_a_computing_peer_as_long_as_its_full_address_does() {
    on_efa(|rig, _| {
        let [a, b] = rig.nodes();
        a.configure(|options| options.connect_timeout = Duration::from_secs(1));
        b.pause(true);
        for peer in HANDLES.map(|handle| handle(&a, &b)) {
            a.domain().send(a.endpoint, peer, 1, pattern(1, 8), Options::new()).unwrap();
        }
        rig.run_for(2 * timeout());
        b.pause(false);
        a.successes(2);
    });
}

#[test]
fn receives_by_a_name_and_by_its_process_match_in_the_order_posted() {
    on_each_link(|rig, _| {
        let [a, b] = rig.nodes();
        let handles = [name(&a, &b), a.peer(&b)];
        let posted = [0, 1, 1, 0, 1, 0].map(|it| a.receive(Match::tag(1).from(handles[it]), 0));
        for receive in posted {
            b.inject(&a, 1, &[]);
            assert_eq!(a.success().operation, receive);
        }
    });
}
