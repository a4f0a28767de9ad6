//! No silent hole: what was reported sent arrives, or both ends are told.

use std::time::Duration;

use cambric_core::{
    Buffer, EndpointKind, Error, Event, Instant, Level, Match, Options, Peer, PeerFault,
};
use cambric_hal_sim::{Conditions, Interface, Network};
use cambric_tests::{Link, Node, Rig, Simulated, assert_pattern, pattern};

use super::{HANDLES, events, insert, name, outage, timeout};
use crate::{limits, on, on_each_link};

const LOST: Error = Error::Peer(PeerFault::Lost);

/// Sends an empty message whose tag is its number, and waits for the outcome.
fn send(node: &Node, to: Peer, number: u64) -> Result<(), Error> {
    node.outcome(node.try_send(to, Some(number), Buffer::empty(), Options::new())).map(drop)
}

/// Takes the messages that wait at a node, and returns their numbers.
fn arrived(node: &Node) -> Vec<u64> {
    let mut domain = node.domain();
    let take = || {
        let (claim, seen) = domain.claim(node.endpoint, Match::any_tag()).unwrap()?;
        domain.discard(claim).map(|()| seen.tag).unwrap()
    };
    std::iter::from_fn(take).collect()
}

fn drain(rig: &Rig, node: &Node, deadline: Instant) -> Result<(), Error> {
    node.domain().shut_down(node.endpoint, deadline).unwrap();
    let ended = || Some(node.domain().is_drained(node.endpoint)).filter(|it| *it != Ok(false));
    rig.until("a drain", ended).map(drop)
}

/// Sends a message every 0.4 s, with `trouble` on for `seconds` of them, and judges both ends.
/// It says whether any was lost.
fn stream(rig: &Rig, seconds: u64, trouble: impl Fn(&Node, &Node, bool)) -> bool {
    let [a, b] = rig.nodes();
    let (peer, end) = (a.peer(&b), 5 + seconds * 5 / 2);
    let mut results = Vec::new();
    for number in 0..end + 20 {
        if number == 5 || number == end {
            trouble(&a, &b, number == 5);
        }
        let posted =
            a.try_send(peer, Some(number), Buffer::empty(), Options::new().context(number));
        results.push(posted.map(drop));
        rig.run_for(Duration::from_millis(400));
        while let Some(done) = a.try_next() {
            results[done.context as usize] = done.result;
        }
    }
    let arrived = arrived(&b);
    assert!(arrived.is_sorted_by(|a, b| a < b), "{arrived:?}");
    assert_eq!(arrived.last(), Some(&(end + 19)), "the stream never resumed: {results:?}");
    let is_missing = |number: &u64| !arrived.contains(number);
    let Some(hole) = (0..end).filter(is_missing).find(|&it| results[it as usize].is_ok()) else {
        return false;
    };
    let resumed = *arrived.iter().find(|&&it| it > hole).unwrap();
    assert!(results[hole as usize..resumed as usize].contains(&Err(LOST)), "{results:?}");
    let is_lost = |event: &Event| matches!(event, Event::PeerDown { cause: LOST, .. });
    assert!(events(&b).iter().any(is_lost), "the receiver was not told");
    true
}

fn partition(network: &Network) -> impl Fn(&Node, &Node, bool) {
    |a, b, is_on| match is_on {
        true => network.partition(a.number, b.number),
        false => network.heal(a.number, b.number),
    }
}

#[test]
fn an_outage_within_the_timeout_loses_nothing() {
    on_each_link(|rig, network| assert!(!stream(rig, 8, partition(network))));
}

#[test]
fn a_stream_never_resumes_after_a_hole_before_both_ends_are_told() {
    on_each_link(|rig, network| {
        let losses = (9..=14).filter(|&seconds| stream(rig, seconds, partition(network))).count();
        assert!(losses > 0, "no outage was long enough to show anything");
    });
}

#[test]
fn nor_does_it_after_its_receiver_was_stopped_or_one_way_was_cut() {
    on_each_link(|rig, network| {
        stream(rig, 14, |_, b, is_on| b.pause(is_on));
        for is_forward in [true, false] {
            stream(rig, 14, |a, b, is_on| match (is_on, is_forward) {
                (true, true) => network.cut(a.number, b.number),
                (true, false) => network.cut(b.number, a.number),
                _ => network.heal(a.number, b.number),
            });
        }
    });
}

/// Two nodes, of which the first has lost a message to the second and has posted nothing since.
fn after_a_loss(
    rig: &Rig,
    network: &Network,
    handle: fn(&Node, &Node) -> Peer,
) -> (Node, Node, Peer) {
    let [a, b] = rig.nodes();
    let peer = handle(&a, &b);
    send(&a, peer, 0).unwrap();
    rig.settle();
    network.partition(a.number, b.number);
    send(&a, peer, 1).unwrap();
    outage(rig, network, &a, &b);
    rig.settle();
    assert_eq!(arrived(&b), [0]);
    (a, b, peer)
}

#[test]
fn a_loss_fails_the_next_post_of_any_kind_and_only_that() {
    on_each_link(|rig, network| {
        for (kind, handle) in (0..3).flat_map(|kind| HANDLES.map(|it| (kind, it))) {
            let (a, b, peer) = after_a_loss(rig, network, handle);
            let (_, remote) = b.expose(vec![0; 8]);
            let plain = Options::new();
            let first = match kind {
                0 => send(&a, peer, 2),
                1 => a.try_inject(peer, Some(2), &[], plain),
                _ => a.domain().inject_write(a.endpoint, peer, (&remote, 0), &[1], plain.data(2)),
            };
            assert_eq!([first, send(&a, peer, 3)], [Err(LOST), Ok(())]);
            b.assert_quiet();
            assert_eq!(arrived(&b), [3]);
        }
    });
}

#[test]
fn a_loss_is_not_hidden_by_another_handle_or_by_the_receiver_dialling() {
    type Detour = fn(&Node, &Node, Peer) -> Peer;
    let detours: [Detour; 5] = [
        |a, b, _| insert(a, &b.address),
        |a, b, _| name(a, b),
        |a, b, old| {
            a.domain().remove(old).unwrap();
            insert(a, &b.address)
        },
        |a, b, old| {
            a.domain().remove(old).unwrap();
            name(a, b)
        },
        |a, b, _| {
            a.receive(Match::tag(9), 0);
            // The first may go by a connection that the other end has forgotten.
            let (options, to) = (Options::new().level(Level::Transmit), b.peer(a));
            let attempt = || b.outcome(b.try_send(to, Some(9), Buffer::empty(), options)).is_ok();
            assert!((0..3).any(|_| attempt()));
            a.success().peer.unwrap()
        },
    ];
    on_each_link(|rig, network| {
        for (detour, handle) in detours.iter().flat_map(|way| HANDLES.map(|it| (way, it))) {
            let (a, b, old) = after_a_loss(rig, network, handle);
            let peer = detour(&a, &b, old);
            assert_eq!(send(&a, peer, 2), Err(LOST));
            send(&a, peer, 3).or_else(|_| send(&a, peer, 3)).unwrap();
            rig.settle();
            assert_eq!(arrived(&b), [3]);
        }
    });
}

#[test]
fn a_receive_for_a_lost_message_fails_unless_it_was_posted_after_news_of_the_failure() {
    on_each_link(|rig, network| {
        let (a, b, peer) = after_a_loss(rig, network, Node::peer);
        let had_news = !events(&b).is_empty();
        b.receive(Match::tag(1).from(b.peer(&a)), 0);
        assert_eq!([send(&a, peer, 2), send(&a, peer, 3)], [Err(LOST), Ok(())]);
        if had_news {
            send(&a, peer, 1).unwrap();
        }
        assert_eq!(b.next().result.is_ok(), had_news);
    });
}

#[test]
fn news_of_a_loss_is_repeated_if_the_connection_that_took_it_fails_too() {
    on_each_link(|rig, network| {
        // Dials that cross may leave two connections, of which the second outlives the first.
        let [a, b] = rig.nodes();
        a.inject(&b, 0, &[]);
        b.inject(&a, 0, &[]);
        rig.settle();
        network.partition(a.number, b.number);
        a.inject(&b, 1, &[]);
        rig.run_for(timeout());
        // This end never sees the outage.
        b.pause(true);
        outage(rig, network, &a, &b);
        let results =
            [2, 3].map(|number| a.try_inject(a.peer(&b), Some(number), &[], Options::new()));
        b.pause(false);
        b.await_unexpected(Match::tag(3));
        assert_eq!((results, arrived(&b)), ([Err(LOST), Ok(())], vec![0, 3]));
        assert!(events(&b).iter().any(|it| matches!(it, Event::PeerDown { cause: LOST, .. })));
    });
}

#[test]
fn a_receiver_that_holds_messages_behind_a_gap_learns_that_their_sender_has_gone() {
    on(Simulated::clean(Link::EFA), |rig, network| {
        let [a, b] = rig.nodes();
        a.deliver(&b, 8);
        rig.run_for(timeout());
        network.hold(a.number, b.number, 1);
        (0..3).for_each(|number| a.inject(&b, number, &[]));
        rig.settle();
        assert_eq!(b.stats().unexpected_messages.in_use, 2);
        a.kill();
        assert!(matches!(b.event(), Event::PeerDown { .. }));
        b.await_empty_pools();
    });
}

#[test]
fn shutting_down_in_a_partition_is_an_error_unless_it_heals_in_time() {
    on_each_link(|rig, network| {
        for (patience, heals) in [(1, false), (50, false), (50, true)] {
            let [a, b] = rig.nodes();
            for number in 0..30 {
                if number == 20 {
                    rig.settle();
                    network.partition(a.number, b.number);
                }
                send(&a, a.peer(&b), number).unwrap();
            }
            if heals {
                a.domain().shut_down(a.endpoint, Instant::NEVER).unwrap();
                rig.run_for(Duration::from_secs(5));
                network.heal(a.number, b.number);
            }
            let drained = drain(rig, &a, rig.now() + Duration::from_secs(patience));
            rig.settle();
            assert_eq!((drained.is_ok(), arrived(&b).len()), (heals, if heals { 30 } else { 20 }));
            assert_eq!(drained == Err(Error::TimedOut), patience == 1);
            assert_eq!(send(&a, a.peer(&b), 30), Err(Error::ShutDown));
        }
    });
}

#[test]
fn a_probe_of_a_peer_that_has_left_does_not_make_a_loss_of_what_it_took() {
    on(Simulated::clean(Link::EFA), |rig, _| {
        let [a, b] = rig.nodes();
        a.deliver(&b, 8);
        rig.settle();
        // It computes for longer than a tick, so one falls into its drain.
        a.pause(true);
        b.kill();
        rig.run_for(Duration::from_secs(1));
        a.pause(false);
        assert_eq!(drain(rig, &a, Instant::NEVER), Ok(()));
    });
}

#[test]
fn shutting_down_reports_an_earlier_loss_that_no_post_has() {
    on_each_link(|rig, network| {
        for is_told in [false, true] {
            let (a, _b, peer) = after_a_loss(rig, network, Node::peer);
            if is_told {
                assert_eq!(send(&a, peer, 2), Err(LOST));
            }
            assert_eq!(drain(rig, &a, Instant::NEVER).is_ok(), is_told);
        }
    });
}

/// Messages take longer to arrive than their receives may wait.
fn outrun_deadlines(rig: &Rig, len: usize) {
    const COUNT: u64 = 30;
    let [a, b] = rig.nodes();
    (0..COUNT).for_each(|tag| _ = a.send(&b, tag, pattern(tag, len)));
    let (start, mut next, mut timeouts) = (rig.now(), 0, 0);
    while next < COUNT || timeouts == 0 {
        let soon = Options::new().deadline(rig.now() + Duration::from_millis(5));
        b.receive_with(Match::any_tag(), vec![0; len].into(), soon);
        let done = b.next();
        if done.result == Err(Error::TimedOut) {
            timeouts += 1;
        } else {
            assert_eq!((done.result, done.tag), (Ok(()), Some(next)));
            assert_pattern(done.bytes(), next, len);
            next += 1;
        }
        assert!(rig.now().since(start) < timeout(), "only {next} arrived");
    }
    a.successes(COUNT as usize);
}

#[test]
fn a_deadline_never_consumes_a_message() {
    for len in [60_000, 200_000] {
        let slow = Interface { bits_per_second: Some(50_000_000), ..Interface::ETHERNET };
        on(Simulated::clean(Link::Lossy(slow)), |rig, _| outrun_deadlines(rig, len));
        on_each_link(|rig, network| {
            let (latency, jitter) = (Duration::from_millis(4), Duration::from_millis(8));
            network.set_conditions(Conditions { latency, jitter, ..Conditions::CLEAN });
            outrun_deadlines(rig, len);
        });
    }
}

#[test]
fn a_receiver_that_removes_a_sender_in_mid_traffic_loses_none_of_its_messages() {
    let len = |tag: u64| [8, 20_000, 200_000][tag as usize % 3];
    on_each_link(|rig, _| {
        let [a, b] = rig.nodes();
        (0..60).for_each(|tag| _ = a.send(&b, tag, pattern(tag, len(tag))));
        for tag in 0..60 {
            b.receive(Match::any_tag(), 200_000);
            let known = if tag % 2 == 0 { b.peer(&a) } else { name(&b, &a) };
            (0..tag % 5).for_each(|_| rig.step());
            b.domain().remove(known).unwrap();
            assert_pattern(b.success().bytes(), tag, len(tag));
        }
        a.successes(60);
        assert_eq!(events(&a), []);
    });
}

#[test]
fn a_server_may_insert_answer_and_remove_for_each_call() {
    on_each_link(|rig, _| {
        let [client, server] = rig.nodes();
        for call in 0..200 {
            server.receive(Match::tag(call), 0);
            client.receive(Match::tag(call).from(client.peer(&server)), 8);
            client.inject(&server, call, &[]);
            server.success();
            let caller = server.peer(&client);
            server.try_inject(caller, Some(call), &pattern(call, 8), Options::new()).unwrap();
            server.domain().remove(caller).unwrap();
            assert_pattern(client.success().bytes(), call, 8);
        }
    });
}

#[test]
fn an_inject_to_an_address_that_is_removed_before_it_answers_still_arrives() {
    on_each_link(|rig, _| {
        for handle in HANDLES {
            let [a, b] = rig.nodes();
            let peer = handle(&a, &b);
            a.try_inject(peer, Some(1), &[], Options::new()).unwrap();
            a.domain().remove(peer).unwrap();
            b.await_unexpected(Match::tag(1));
        }
    });
}

#[test]
fn an_immediate_for_a_target_that_has_forgotten_its_writer_arrives_or_its_write_fails() {
    on_each_link(|rig, network| {
        for len in [8, 100_000] {
            let [a, b] = rig.nodes();
            let (_, remote) = b.expose(vec![0; len]);
            let write = |data| {
                a.outcome(a.write(&b, (&remote, 0), vec![1; len].into(), Options::new().data(data)))
            };
            write(0).unwrap();
            b.success();
            // Only the target has something to wait for, so only it gives up.
            b.receive(Match::tag(1).from(b.peer(&a)), 0);
            a.pause(true);
            outage(rig, network, &a, &b);
            a.pause(false);
            assert!(matches!(b.failure(), Error::Peer(_)));
            let mut written = Vec::new();
            for data in 1..5 {
                written.extend(write(data).map(|_| data));
                rig.run_for(Duration::from_secs(1));
            }
            let seen = Vec::from_iter(std::iter::from_fn(|| b.try_next()?.data));
            assert!(written.ends_with(&[4]), "{written:?}");
            assert!(written.iter().all(|data| seen.contains(data)), "{written:?}, {seen:?}");
        }
    });
}

#[test]
fn the_fortieth_endpoint_of_a_domain_is_told_of_a_loss_only_once() {
    on_each_link(|rig, network| {
        let first = rig.node(&limits(|l| (l.endpoints, l.queues) = (40, 40)));
        let others = Vec::from_iter((1..40).map(|_| first.sibling(EndpointKind::Reliable)));
        let (a, [b]) = (&others[38], rig.nodes());
        let peer = a.peer(&b);
        a.deliver(&b, 8);
        a.domain().watch(peer, true).unwrap();
        outage(rig, network, a, &b);
        assert_eq!([1, 2].map(|number| send(a, peer, number)), [Err(LOST), Ok(())]);
    });
}

#[test]
fn an_injected_write_that_has_left_does_not_fail_when_its_address_is_removed() {
    on_each_link(|rig, _| {
        let [a, b] = rig.nodes();
        let ((region, remote), peer) = (b.expose(vec![0; 2]), a.peer(&b));
        a.deliver(&b, 8);
        a.inject_write(&b, (&remote, 0), &[1, 2], Options::new()).unwrap();
        a.domain().remove(peer).unwrap();
        a.assert_quiet();
        assert_eq!(b.contents(region), [1, 2]);
    });
}

#[test]
fn each_endpoint_of_an_address_vector_hears_of_a_death() {
    on_each_link(|rig, _| {
        let [first, b] = rig.nodes();
        let second = first.partner();
        first.reach(&b);
        second.reach(&b);
        let peer = first.peer(&b);
        first.domain().watch(peer, true).unwrap();
        b.kill();
        rig.run_for(timeout());
        for node in [first, second] {
            assert!(matches!(events(&node)[..], [Event::PeerDown { .. }]));
        }
    });
}

#[test]
fn a_new_endpoint_does_not_inherit_the_loss_of_a_closed_one() {
    on_each_link(|rig, network| {
        let [owner, b] = rig.nodes();
        let (closed, peer) = (owner.partner(), owner.peer(&b));
        closed.deliver(&b, 8);
        closed.domain().watch(peer, true).unwrap();
        outage(rig, network, &closed, &b);
        closed.domain().shut_down(closed.endpoint, Instant::NEVER).unwrap();
        rig.settle();
        closed.domain().close_endpoint(closed.endpoint).unwrap();
        assert_eq!(send(&owner.partner(), peer, 1), Ok(()));
        b.await_unexpected(Match::tag(1));
    });
}
