use std::pin::pin;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use cambric::{Config, Domain, Error, Event, Limits, Match, Node, PeerFault, Transport};

use crate::{LONG, TRANSPORTS, acquainted, open, pair, pattern, poll_once, run, runtime, until};

async fn echo(node: Node, rounds: u64) {
    for _ in 0..rounds {
        let message = node.receive(Match::any_tag()).await.unwrap();
        node.send(message.from, message.tag, message.bytes).await.unwrap();
    }
    node.shut_down(LONG).await.unwrap();
}

#[test]
fn any_executor_will_do_whether_the_peer_is_prompt_or_late() {
    for transport in TRANSPORTS {
        let (a, b, peer) = pair(transport);
        let server = thread::spawn(|| run(echo(b, 200)));
        let mut spare = Vec::with_capacity(200_000);
        let memory = spare.as_ptr();
        for round in 0..200 {
            thread::sleep(Duration::from_micros(round));
            let sent = run(a.send(peer, round, pattern(round as usize * 1000, round))).unwrap();
            spare = run(a.receive_into(Match::tag(round), spare)).unwrap().bytes;
            assert!(*spare == *sent && spare.as_ptr() == memory);
        }
        server.join().unwrap();
    }
}

#[test]
fn tasks_of_one_tokio_thread_talk_to_each_other() {
    for transport in TRANSPORTS {
        let (a, b, peer) = pair(transport);
        runtime().block_on(async {
            a.progress_on_tokio().and(b.progress_on_tokio()).unwrap();
            let server = tokio::spawn(echo(b, 1000));
            let calls = (0..1000).map(|tag| {
                let a = a.clone();
                tokio::spawn(async move {
                    tokio::time::sleep(Duration::from_millis(tag % 20)).await;
                    a.send(peer, tag, pattern(100, tag)).await.unwrap();
                    a.receive(Match::tag(tag)).await.unwrap().bytes == pattern(100, tag)
                })
            });
            for call in calls.collect::<Vec<_>>() {
                assert!(tokio::time::timeout(LONG, call).await.unwrap().unwrap());
            }
            server.await.unwrap();
        });
    }
}

#[test]
fn a_node_outlives_its_runtime_and_works_while_that_stands_still() {
    let ((a, b, peer), runtime) = (pair(Transport::Shm), runtime());
    assert_eq!(a.progress_on_tokio(), Err(Error::Invalid("this is not a tokio runtime")));
    runtime.block_on(async { a.progress_on_tokio() }).unwrap();
    b.progress_in_thread().unwrap();
    a.send_blocking(peer, 1, &[], LONG).unwrap();
    let from = run(b.receive(Match::tag(1))).unwrap().from;
    thread::scope(|scope| {
        let waiter = scope.spawn(|| run(a.receive(Match::tag(2))).unwrap());
        until(|| !a.pending().is_empty());
        drop(runtime);
        run(b.send(from, 2, "after")).unwrap();
        assert_eq!(waiter.join().unwrap().bytes, b"after");
    });
}

#[test]
fn futures_wait_their_turn_at_a_limit() {
    let mut limits = Limits::DEFAULT;
    (limits.sends, limits.receives) = (2, 1);
    let open = || Node::open_in(Domain::with_limits(&limits)?, &Config::new(Transport::Shm));
    let (a, b) = (open().unwrap(), open().unwrap());
    let peer = a.peer(&b.address()).unwrap();
    runtime().block_on(async {
        a.progress_on_tokio().and(b.progress_on_tokio()).unwrap();
        let (mut sends, mut receives) = (Vec::new(), Vec::new());
        for tag in 0..30 {
            let (a, b) = (a.clone(), b.clone());
            sends.push(tokio::spawn(async move { a.send(peer, tag, pattern(99_000, tag)).await }));
            receives.push(tokio::spawn(async move { b.receive(Match::any_tag()).await }));
        }
        let mut tags = Vec::new();
        for receive in receives {
            let message = tokio::time::timeout(LONG, receive).await.unwrap().unwrap().unwrap();
            assert!(message.bytes == pattern(99_000, message.tag));
            tags.push(message.tag);
        }
        tags.sort();
        assert!(tags.into_iter().eq(0..30));
    });
    assert_eq!(a.stats().sends.high_water, 2);
}

#[test]
fn sends_that_a_limit_holds_up_keep_the_order_of_their_first_polls() {
    for transport in TRANSPORTS {
        let mut limits = Limits::DEFAULT;
        limits.sends = 2;
        let a = Node::open_in(Domain::with_limits(&limits).unwrap(), &Config::loopback(transport));
        let (a, b) = (a.unwrap(), open(transport));
        let peer = a.peer(&b.address()).unwrap();
        let len_of = |tag| [1_100_000, 300_000, 10, 5000][tag as usize % 4];
        let mut sends = Vec::from_iter(
            (0..20).map(|tag| Box::pin(a.send(peer, tag, pattern(len_of(tag), tag)))),
        );
        // The receiver does no work yet, so none can end.
        assert!(sends.iter_mut().all(|send| poll_once(send.as_mut()).is_pending()));
        drop(sends.remove(9));
        let mut shown = Vec::from_iter(a.pending().iter().filter_map(|it| it.tag));
        shown.sort();
        assert!(shown.into_iter().eq((0..20).filter(|&tag| tag != 9)));
        std::mem::forget(sends.remove(5));
        assert_eq!(
            a.send_blocking(peer, 99, b"late", Duration::from_millis(1)),
            Err(Error::TimedOut)
        );
        thread::scope(|scope| {
            scope.spawn(|| a.send_blocking(peer, 20, &pattern(len_of(20), 20), LONG).unwrap());
            // Each waits for all the others, of which none is polled meanwhile.
            scope.spawn(|| sends.drain(..).rev().for_each(|send| drop(run(send).unwrap())));
            for tag in (0..=20).filter(|&tag| tag != 9) {
                let message = run(b.receive(Match::any_tag())).unwrap();
                assert_eq!(message.tag, tag, "{transport}");
                assert!(message.bytes == pattern(len_of(tag), tag));
            }
        });
    }
}

#[test]
fn each_operation_shows_its_own_age_though_its_node_sleeps() {
    const PAUSE: Duration = Duration::from_millis(400);
    let (_stalled, node, _) = crate::acquainted(Transport::Shm);
    let (mut old, mut new) = (pin!(node.receive(Match::tag(1))), pin!(node.receive(Match::tag(1))));
    assert!(poll_once(old.as_mut()).is_pending());
    thread::sleep(PAUSE);
    let start = Instant::now();
    assert!(poll_once(new.as_mut()).is_pending());
    thread::sleep(PAUSE);
    let [old, new] = node.pending()[..] else { panic!("{:?}", node.pending()) };
    assert!(old.age >= 2 * PAUSE && (PAUSE..start.elapsed() + PAUSE / 2).contains(&new.age));
    let line = format!("waits for a matching message, after {:.3} s", old.age.as_secs_f64());
    assert!(old.to_string().ends_with(&line), "{old}");
}

static LOG: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Logger;

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        LOG.lock().unwrap().push(format!("{} {}", record.level(), record.args()));
    }

    fn flush(&self) {}
}

#[test]
fn a_peers_end_fails_what_waits_for_it_and_is_logged() {
    log::set_logger(&Logger).unwrap();
    log::set_max_level(log::LevelFilter::Debug);
    let (a, b, peer) = pair(Transport::Shm);
    b.progress_in_thread().unwrap();
    run(a.send(peer, 1, "hello")).unwrap();
    let (mut directed, mut open) =
        (pin!(a.receive(Match::tag(2).from(peer))), pin!(a.receive(Match::tag(2))));
    assert!(poll_once(directed.as_mut()).is_pending() && poll_once(open.as_mut()).is_pending());
    b.with_domain(|domain, endpoint| domain.close_endpoint(endpoint)).unwrap();
    let Err(Error::Peer(fault)) = run(directed) else { panic!("the receive did not fail") };
    assert!(poll_once(open).is_pending());
    let event = run(a.next_event()).unwrap();
    assert!(matches!(event, Event::PeerDown { peer: down, .. } if down == peer), "{event:?}");
    let refused = run(a.send(peer, 1, "again")).unwrap_err();
    assert!(matches!(refused.error, Error::Peer(_)) && *refused.buffer == *b"again");
    assert_eq!(fault, PeerFault::Closed);
    let line = format!("DEBUG {:?} has closed", b.address());
    assert!(LOG.lock().unwrap().contains(&line), "{:?}", LOG.lock());
}

#[test]
fn shutting_down_cancels_receives_and_gives_up_on_a_send_in_time() {
    let (a, b, peer) = pair(Transport::Shm);
    b.progress_in_thread().unwrap();
    let (mut receive, mut send) =
        (pin!(a.receive(Match::tag(1))), pin!(a.send(peer, 1, vec![0; 2 << 20])));
    assert!(poll_once(receive.as_mut()).is_pending() && poll_once(send.as_mut()).is_pending());
    assert_eq!(run(a.shut_down(Duration::from_millis(50))), Err(Error::TimedOut));
    assert_eq!(run(receive), Err(Error::ShutDown));
    assert_eq!(
        run(send).map_err(|it| (it.error, it.buffer.len())).err(),
        Some((Error::TimedOut, 2 << 20))
    );
    assert_eq!(run(open(Transport::Shm).shut_down(Duration::ZERO)), Ok(()));
}

#[test]
fn a_message_of_a_mebibyte_leaves_before_its_receive_and_a_longer_one_waits() {
    for transport in TRANSPORTS {
        let (a, b, peer) = acquainted(transport);
        let lens = [70_001, 1 << 20, 333_333];
        for len in lens {
            a.block_on(a.send(peer, 1, pattern(len, 3)), LONG).unwrap();
        }
        let mut longer = pin!(a.send(peer, 1, pattern((1 << 20) + 1, 3)));
        assert!(poll_once(longer.as_mut()).is_pending());
        until(|| b.unexpected().iter().map(|it| it.is_whole).eq([true, true, true, false]));
        for len in lens.into_iter().chain([(1 << 20) + 1]) {
            assert!(run(b.receive(Match::tag(1))).unwrap().bytes == pattern(len, 3), "{transport}");
        }
        run(longer).unwrap();
    }
}
