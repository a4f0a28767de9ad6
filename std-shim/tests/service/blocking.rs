use std::os::unix::process::ExitStatusExt;
use std::thread;
use std::time::{Duration, Instant};

use cambric::{
    Access, AccessFault, Awaited, Buffer, Config, Domain, Error, Level, Limits, Match, Node,
    Received, Transport,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::process::{Process, role, say};
use crate::{
    LONG, TRANSPORTS, acquainted, greet, open, pair, pattern, poll_once, post_and_stall, run, until,
};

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
fn a_receive_of_a_stored_message_tells_the_sender_before_it_returns() {
    for transport in TRANSPORTS {
        let (receiver, sender, _) = acquainted(transport);
        let peer = sender.peer(&receiver.address()).unwrap();
        let send = |tag| Box::pin(sender.send_to_level(peer, tag, "stored", Level::Delivery));
        let mut sends = Vec::from_iter((0..20).map(send));
        assert!(sends.iter_mut().all(|send| poll_once(send.as_mut()).is_pending()));
        until(|| {
            receiver.with_domain(|domain, _| domain.poll());
            receiver.unexpected().len() == sends.len()
        });
        for send in sends {
            receiver.receive_blocking(Match::any_tag(), &mut [0; 8], LONG).unwrap();
            run(send).unwrap();
        }
    }
}

/// Lets a sender that has stalled work until its receiver has some of its message, but not all,
/// or its receive `is_over`.
fn deliver_a_part(sender: &Node, receiver: &Node, is_over: impl Fn() -> bool) {
    let before = receiver.stats().bytes_received;
    until(|| {
        // The receiver's thread stands still meanwhile, so that it cannot all pass at one go.
        receiver.with_domain(|_, _| sender.with_domain(|domain, _| domain.poll()));
        receiver.stats().bytes_received > before + 4096 || is_over()
    });
}

#[test]
fn a_message_that_stalls_in_a_slice_moves_out_whole_for_another_or_at_the_timeout() {
    const LEN: usize = 24 << 20;
    let message = pattern(LEN, 3);
    let cases = [(false, false), (false, true), (true, false), (true, true)];
    for (transport, (is_early, is_overtaken)) in
        TRANSPORTS.into_iter().flat_map(|it| cases.map(|case| (it, case)))
    {
        let (stalled, server, peer) = acquainted(transport);
        let (healthy, mut slice) = (open(transport), vec![0; LEN + 1]);
        let healthys_peer = greet(&healthy, &server);
        let post = || post_and_stall(&stalled, peer, 1, message.clone());
        if is_early {
            post();
            until(|| !server.unexpected().is_empty());
        }
        let timeout = if is_overtaken { LONG } else { Duration::from_millis(500) };
        let first = thread::scope(|scope| {
            let first =
                scope.spawn(|| server.receive_blocking(Match::any_tag(), &mut slice, timeout));
            until(|| !server.pending().is_empty() || first.is_finished());
            if !is_early {
                post();
            }
            deliver_a_part(&stalled, &server, || first.is_finished());
            if is_overtaken {
                healthy.send_blocking(healthys_peer, 2, b"quick", LONG).unwrap();
            }
            first.join().unwrap()
        });
        if is_overtaken {
            assert_eq!(
                (first.map(|it| (it.tag, it.len)), &slice[..5]),
                (Ok((2, 5)), &b"quick"[..])
            );
            assert!(
                slice[5..1000] == message[5..1000],
                "{transport}: it was not received in place"
            );
        } else {
            assert_eq!(first, Err(Error::TimedOut));
        }

        slice.fill(0);
        stalled.progress_in_thread().unwrap();
        assert!(run(server.receive(Match::any_tag())).unwrap().bytes == message, "{transport}");
        assert!(slice.iter().all(|&byte| byte == 0), "{transport}: the slice was kept");
    }
}

/// The bytes that the process has mapped, and those of them that are resident.
fn memory() -> [u64; 2] {
    let statm = std::fs::read_to_string("/proc/self/statm").unwrap();
    let mut pages = statm.split(' ').map(|it| it.parse::<u64>().unwrap());
    [(); 2].map(|()| pages.next().unwrap() * rustix::param::page_size() as u64)
}

/// Lets the process map only a little more than it has, for as long as `work` runs.
fn short_of_memory<T>(work: impl FnOnce() -> T) -> T {
    let (usual, [mapped, _]) = (getrlimit(Resource::As), memory());
    setrlimit(Resource::As, Rlimit { current: Some(mapped + (8 << 20)), ..usual }).unwrap();
    let result = work();
    setrlimit(Resource::As, usual).unwrap();
    result
}

#[test]
fn a_receive_that_is_short_of_memory_neither_hangs_nor_loses_its_message() {
    if role().is_none() {
        return assert_eq!(Process::start("alone").hear(), "whole");
    }
    // It is longer than the room that the C library keeps for a thread's heap.
    const LEN: usize = 80 << 20;
    let (stalled, server, peer) = acquainted(Transport::Shm);
    let (mut slice, moment) = (vec![0; LEN], Duration::from_millis(500));
    post_and_stall(&stalled, peer, 1, vec![7; LEN]);
    until(|| !server.unexpected().is_empty());
    let refused = short_of_memory(|| server.receive_blocking(Match::tag(1), &mut slice, LONG));
    assert_eq!(refused, Err(Error::NoMemory { needed: LEN }));
    let refused = short_of_memory(|| run(server.receive(Match::tag(1))).map(drop));
    assert_eq!(refused, Err(Error::NoMemory { needed: LEN }));
    assert_eq!(server.unexpected().len(), 1);

    // Memory runs short only once the message has begun in the slice.
    let [_, resident] = memory();
    thread::scope(|scope| {
        let receive = scope.spawn(|| server.receive_blocking(Match::tag(1), &mut slice, moment));
        until(|| server.unexpected().is_empty());
        let ended = short_of_memory(|| {
            deliver_a_part(&stalled, &server, || receive.is_finished());
            receive.join().unwrap()
        });
        assert_eq!(ended, Err(Error::TimedOut));
    });
    assert!(memory()[1] < resident + LEN as u64 / 2, "more was moved than had come");
    stalled.progress_in_thread().unwrap();
    assert!(run(server.receive(Match::tag(1))).unwrap().bytes == vec![7; LEN]);
    say("whole");
}

#[test]
fn a_long_vector_serves_its_message_though_a_stalled_one_took_it_first() {
    const LEN: usize = Node::MAX_ALLOCATION + 1;
    let (stalled, server, peer) = acquainted(Transport::Shm);
    let giant = open(Transport::Shm);
    let giants_peer = greet(&giant, &server);
    post_and_stall(&stalled, peer, 1, vec![7; 2 << 20]);
    until(|| server.unexpected().len() == 1);
    thread::scope(|scope| {
        scope.spawn(|| giant.send_blocking(giants_peer, 2, &vec![0; LEN], LONG).unwrap());
        until(|| server.unexpected().len() == 2);
        let got = run(server.receive_into(Match::any_tag(), Vec::with_capacity(LEN)));
        assert_eq!(got.map(|it| (it.tag, it.bytes.len())), Ok((2, LEN)));
    });
    stalled.progress_in_thread().unwrap();
}

#[test]
fn a_slice_that_is_swapped_out_of_its_receive_ends_the_process() {
    if role().is_none() {
        let status = Process::start("alone").child.wait().unwrap();
        return assert_eq!(status.signal(), Some(libc::SIGABRT));
    }
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
    const LEN: usize = 8 << 20;
    let (stalled, server, peer) = acquainted(Transport::Shm);
    let mut stolen = Buffer::from(vec![0; LEN]);
    post_and_stall(&stalled, peer, 1, vec![7; LEN]);
    thread::scope(|scope| {
        scope.spawn(|| server.receive_blocking(Match::tag(1), &mut vec![0; LEN], LONG));
        let mut swap = |it| server.with_domain(|domain, _| domain.replace_buffer(it, &mut stolen));
        until(|| server.pending().iter().any(|it| swap(it.operation)));
        stalled.progress_in_thread().unwrap();
    });
}

#[test]
fn blocking_calls_work_inside_block_on() {
    for transport in TRANSPORTS {
        let (a, b, peer) = acquainted(transport);
        let (bytes, short) = (vec![7; 2 << 20], Duration::from_millis(20));
        let inside = async {
            assert_eq!(a.send_blocking(peer, 1, &bytes, short), Err(Error::TimedOut));
            a.send_blocking(peer, 2, b"question", LONG)?;
            a.receive_blocking(Match::tag(3), &mut [], 2 * LONG)
        };
        let start = Instant::now();
        thread::scope(|scope| {
            scope.spawn(|| {
                let from = run(b.receive(Match::tag(2))).unwrap().from;
                thread::sleep(short);
                b.send_blocking(from, 3, &[], LONG).unwrap();
            });
            assert_eq!(a.block_on(inside, LONG).map(|it| it.tag), Ok(3));
        });
        assert!(start.elapsed() < LONG, "the answer waited for the timeout");
    }
}

#[test]
fn a_second_thread_takes_nothing_from_behind_a_message_that_stalls_in_a_slice() {
    let (stalled, server, peer) = acquainted(Transport::Shm);
    let receive =
        || server.receive_blocking(Match::any_tag(), &mut vec![0; 2 << 20], LONG).unwrap().tag;
    let (healthy, waiting) = (open(Transport::Shm), |count| server.pending().len() == count);
    let healthys_peer = greet(&healthy, &server);
    thread::scope(|scope| {
        let first = scope.spawn(receive);
        until(|| waiting(1));
        let second = scope.spawn(receive);
        until(|| waiting(2));
        post_and_stall(&stalled, peer, 1, vec![1; 2 << 20]);
        post_and_stall(&stalled, peer, 2, b"behind".to_vec());
        for _ in 0..2 {
            healthy.send_blocking(healthys_peer, 3, &[], LONG).unwrap();
        }
        assert_eq!([first, second].map(|it| it.join().unwrap()), [3, 3]);
    });
    stalled.progress_in_thread().unwrap();
    assert_eq!([receive(), receive()], [1, 2]);
}

#[test]
fn a_message_of_many_packets_goes_straight_to_a_receive_that_waits() {
    for (transport, len) in TRANSPORTS.into_iter().flat_map(|it| [(it, 60_000), (it, 2 << 20)]) {
        let (a, b, peer) = acquainted(transport);
        let (message, mut slice) = (pattern(len, 4), vec![0; 2 * len]);
        let stored = b.stats().unexpected_chunks.high_water;
        thread::scope(|scope| {
            let future = scope.spawn(|| run(b.receive_into(Match::tag(1), vec![0; 2 * len])));
            until(|| b.pending().len() == 1);
            a.send_blocking(peer, 1, &message, LONG).unwrap();
            assert!(future.join().unwrap().unwrap().bytes == message);

            let blocking = scope.spawn(|| b.receive_blocking(Match::tag(2), &mut slice, LONG));
            until(|| matches!(b.pending()[..], [it] if it.age > Duration::from_millis(20)));
            a.send_blocking(peer, 2, &message, LONG).unwrap();
            assert_eq!(blocking.join().unwrap().unwrap().len, len);
        });
        assert!(slice[..len] == message);
        assert_eq!(b.stats().unexpected_chunks.high_water, stored, "{transport}, {len}");
    }
}

#[test]
fn blocking_receives_that_time_out_at_random_lose_no_message_and_keep_each_senders_order() {
    const COUNT: u64 = 150;
    let len_of = |tag: u64| [0, 100, 40_000, 700_000, 9000, 1_100_000][tag as usize % 6];
    for transport in TRANSPORTS {
        let server = open(transport);
        let (address, mut random) = (server.address(), fastrand::Rng::with_seed(1));
        let senders = [0, 1000].map(|first| {
            thread::spawn(move || {
                let node = open(transport);
                let peer = node.peer(&address).unwrap();
                for tag in first..first + COUNT {
                    node.send_blocking(peer, tag, &pattern(len_of(tag), tag), LONG).unwrap();
                }
            })
        });
        let (mut next, mut slice, start) = ([0, 1000], vec![0; 2 << 20], Instant::now());
        while next != [COUNT, 1000 + COUNT] {
            let patience = Duration::from_micros(random.u64(..80));
            match server.receive_blocking(Match::any_tag(), &mut slice, patience) {
                Err(Error::TimedOut) => assert!(start.elapsed() < LONG, "{transport}: {next:?}"),
                got => {
                    let Received { tag, len, .. } = got.unwrap();
                    assert_eq!(tag, next[tag as usize / 1000], "{transport}");
                    assert!(slice[..len] == pattern(len_of(tag), tag), "{transport}: {tag}");
                    next[tag as usize / 1000] += 1;
                }
            }
        }
        server.progress_in_thread().unwrap();
        senders.into_iter().for_each(|sender| sender.join().unwrap());
    }
}

#[test]
fn a_blocking_receive_that_has_the_last_of_the_limit_holds_up_no_message_that_has_come() {
    let mut limits = Limits::DEFAULT;
    limits.receives = 1;
    let b = Node::open_in(Domain::with_limits(&limits).unwrap(), &Config::new(Transport::Shm));
    let (a, b) = (open(Transport::Shm), b.unwrap());
    let peer = a.peer(&b.address()).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| b.receive_blocking(Match::tag(1), &mut [0; 8], LONG).unwrap());
        until(|| b.pending().len() == 1);
        a.send_blocking(peer, 2, b"other", LONG).unwrap();
        until(|| b.unexpected().len() == 1);
        assert_eq!(b.receive_blocking(Match::tag(2), &mut [0; 8], LONG / 2).unwrap().len, 5);
        a.send_blocking(peer, 1, b"own", LONG).unwrap();
    });
}

#[test]
fn a_background_thread_serves_reads_and_writes() {
    for transport in TRANSPORTS {
        let (a, b, peer) = pair(transport);
        b.progress_in_thread().unwrap();
        let (region, remote) = b.share(vec![0; 2 << 20], Access::all()).unwrap();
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
    // Another test's child would hold the name for a moment.
    if role().is_none() {
        return assert_eq!(Process::start("alone").hear(), "free");
    }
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
    say("free");
}
