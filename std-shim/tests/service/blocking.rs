use std::thread;
use std::time::{Duration, Instant};

use cambric::{Access, AccessFault, Awaited, Config, Error, Match, Node, Transport};

use crate::{LONG, TRANSPORTS, open, pair, pattern, run, until};

#[test]
fn messages_of_every_size_are_echoed() {
    const SIZES: [usize; 6] = [0, 1, 4097, 65_536, 65_537, 3 << 20];
    for transport in TRANSPORTS {
        let (a, b, peer) = pair(transport);
        let echo = thread::spawn(move || {
            let mut buffer = vec![0; 4 << 20];
            for _ in SIZES {
                let got = b.receive_blocking(Match::any_tag(), &mut buffer, LONG).unwrap();
                b.send_blocking(got.from, got.tag + 1, &buffer[..got.len], LONG).unwrap();
            }
        });
        for len in SIZES {
            let (sent, mut back) = (pattern(len, 1), vec![0; len]);
            a.send_blocking(peer, 7, &sent, LONG).unwrap();
            let got = a.receive_blocking(Match::tag(8).from(peer), &mut back, LONG).unwrap();
            assert!((got.from, got.tag, got.len) == (peer, 8, len) && back == sent, "{len}");
        }
        thread::spawn(move || drop(a)).join().and(echo.join()).unwrap();
    }
}

#[test]
fn a_timeout_takes_its_time_and_loses_nothing_and_a_short_buffer_gets_the_start() {
    let (a, b, peer) = pair(Transport::Shm);
    let (start, mut buffer) = (Instant::now(), [0; 3]);
    for timeout in [Duration::ZERO, Duration::from_millis(30)] {
        assert_eq!(b.receive_blocking(Match::tag(1), &mut buffer, timeout), Err(Error::TimedOut));
    }
    assert!(start.elapsed() >= Duration::from_millis(30) && b.pending().is_empty());
    // Nobody does the receiver's work, so the send is withdrawn before it has begun.
    assert_eq!(a.send_blocking(peer, 1, b"lost", Duration::ZERO), Err(Error::TimedOut));
    b.progress_in_thread().unwrap();
    a.send_blocking(peer, 1, b"hello", Duration::MAX).unwrap();
    let cut = Error::Truncated { message_len: 5, buffer_len: 3 };
    assert_eq!((b.receive_blocking(Match::tag(1), &mut buffer, LONG), &buffer), (Err(cut), b"hel"));
}

#[test]
fn a_background_thread_serves_reads_and_writes() {
    for transport in TRANSPORTS {
        let (a, b, peer) = pair(transport);
        b.progress_in_thread().unwrap();
        let (region, remote) = b.share(vec![0; 1 << 20], Access::all()).unwrap();
        let (bytes, mut back) = (pattern(300_000, 2), vec![1; 300_000]);
        a.write_blocking(peer, (&remote, 5), &bytes, LONG).unwrap();
        a.read_blocking(peer, (&remote, 5), &mut back, LONG).unwrap();
        assert!(back == bytes);
        b.with_domain(|domain, _| domain.revoke(region)).unwrap();
        let refused = a.read_blocking(peer, (&remote, 0), &mut back, LONG);
        assert!(refused == Err(AccessFault::Key.into()) && back == bytes);
    }
}

#[test]
fn threads_that_share_a_node_each_get_their_own_replies() {
    const CALLS: u64 = 300;
    let (client, server, peer) = pair(Transport::Shm);
    thread::scope(|scope| {
        for thread in 0..4 {
            let (client, server) = (&client, &server);
            scope.spawn(move || {
                for _ in 0..CALLS {
                    let mut bytes = [0; 8];
                    let got = server.receive_blocking(Match::any_tag(), &mut bytes, LONG).unwrap();
                    server.send_blocking(got.from, got.tag, &bytes, LONG).unwrap();
                }
            });
            scope.spawn(move || {
                for call in 0..CALLS {
                    let (sent, mut back) = ((thread * CALLS + call).to_le_bytes(), [0; 8]);
                    client.send_blocking(peer, thread, &sent, LONG).unwrap();
                    client.receive_blocking(Match::tag(thread), &mut back, LONG).unwrap();
                    assert_eq!(back, sent);
                }
            });
        }
    });
}

#[test]
fn a_future_is_not_stranded_when_the_thread_that_did_its_work_leaves() {
    let (a, b, peer) = pair(Transport::Shm);
    let waiting =
        |count| b.pending().iter().filter(|it| it.waits_for == Awaited::Message).count() == count;
    thread::scope(|scope| {
        let blocked = scope.spawn(|| b.receive_blocking(Match::tag(1), &mut [], LONG).unwrap());
        until(|| waiting(1));
        let future = scope.spawn(|| run(b.receive(Match::tag(2))).unwrap());
        until(|| waiting(2));
        a.send_blocking(peer, 1, &[], LONG).unwrap();
        blocked.join().unwrap();
        a.send_blocking(peer, 2, b"late", LONG).unwrap();
        assert_eq!(future.join().unwrap().bytes, b"late");
    });
}

#[test]
fn a_name_is_free_once_its_node_is_dropped_and_what_was_sent_arrives() {
    let config =
        Config::new(Transport::Shm).at(&format!("shm:node-{}", std::process::id())).unwrap();
    let receiver = open(Transport::Shm);
    receiver.progress_in_thread().unwrap();
    for round in 0..20 {
        let node = Node::open(&config).unwrap();
        node.progress_in_thread().unwrap();
        node.send_blocking(node.peer(&receiver.address()).unwrap(), round, &[], LONG).unwrap();
    }
    for round in 0..20 {
        assert_eq!(receiver.receive_blocking(Match::any_tag(), &mut [], LONG).unwrap().tag, round);
    }
}
