use super::*;

#[test]
fn packets_of_every_size_arrive_in_order_through_a_socket_that_fills() {
    let (mut a, mut b) = pair();
    assert_eq!(b.seen.accepted, [Path::Ip(a.place())]);
    let sizes = [0, 1, 100, 5000, 40_000, stream::MAX_PACKET];
    let packet = |number: usize| &mebibyte()[number..][..sizes[number % sizes.len()]];
    let mut sent = 0;
    run([&mut a, &mut b], |[a, b]| {
        while sent < 900 && a.tcp.send(FIRST, &[], packet(sent).into(), sent % 4 == 0).is_ok() {
            sent += 1;
        }
        b.seen.packets.len() == 900
    });
    assert!(b.seen.packets.iter().enumerate().all(|(number, got)| got.1 == packet(number)));
}

#[test]
fn ipv6_and_an_advertised_address_work() {
    let mut b = Node::with(|config| {
        config.bind = "[::]:0".parse().unwrap();
        config.advertise = Some("127.0.0.2:0".parse().unwrap());
        config.traffic_class = 0x20;
    });
    assert_eq!(b.place().ip().to_string(), "127.0.0.2");
    for place in [b.place(), (std::net::Ipv6Addr::LOCALHOST, b.place().port()).into()] {
        let mut a = Node::new();
        a.call(&b.tcp.address().by(Path::Ip(place)));
        run([&mut a, &mut b], |[_, b]| b.seen.packets.pop().is_some());
    }
}

#[test]
fn an_idle_link_sends_at_once_and_a_loaded_one_batches_until_a_flush() {
    let (mut a, mut b) = pair();
    a.poll();
    (0..10).for_each(|_| a.say(FIRST, b"x"));
    run([&mut b], |[b]| b.seen.packets.len() >= 3);
    assert_eq!(b.seen.packets.len(), 3);
    a.tcp.flush();
    run([&mut b], |[b]| b.seen.packets.len() == 10);
}

#[test]
fn a_recalled_payload_is_let_go_although_the_peer_is_not_reading() {
    let (mut a, mut b) = pair();
    let count = lend_until_stuck(&mut a, mebibyte());
    a.say(FIRST, b"behind");
    a.tcp.recall(FIRST, Token(5));
    assert_eq!(a.tcp.prepare_wait(), Wait::Ready);
    a.poll();
    assert_eq!(a.seen.done, [(Token(5), Ok(()))]);
    assert!(!a.tcp.is_settled(FIRST));
    run([&mut a, &mut b], |[a, b]| !b.seen.packets.is_empty() && a.tcp.is_settled(FIRST));
    assert_eq!((b.seen.bulk.len(), a.seen.done.len()), (count, 1));
    assert!(b.seen.bulk.iter().all(|(header, payload)| header == b"h" && payload == mebibyte()));
}

#[test]
fn closing_reports_the_held_token() {
    let (mut a, _b) = pair();
    lend_until_stuck(&mut a, mebibyte());
    a.tcp.close(FIRST);
    a.poll();
    assert_eq!((a.seen.done, a.seen.down), (vec![(Token(5), Err(Error::Cancelled))], vec![]));
}

#[test]
fn what_was_settled_survives_a_close_with_unread_input() {
    let (mut a, mut b) = pair();
    b.say(ACCEPTED, b"never read");
    a.say(FIRST, b"last");
    while !a.tcp.is_settled(FIRST) {
        thread::sleep(SETTLE_INTERVAL);
    }
    a.tcp.close(FIRST);
    run([&mut b], |[b]| !b.seen.down.is_empty());
    assert_eq!(b.seen.packets, [(ACCEPTED.0, b"last".into())]);
    assert_eq!(b.seen.down, [(ACCEPTED.0, PeerFault::Closed.into())]);
}

#[test]
fn a_hoard_reaches_a_live_socket_behind_more_ended_ones_than_one_look_shows() {
    const ENDED: usize = 2 * poller::EVENTS_PER_LOOK + 1;
    let (mut a, mut b) = pair();
    let connections = Vec::from_iter((0..ENDED).map(|_| {
        let mut caller = Node::new();
        caller.call(&b.tcp.address());
        run([&mut caller, &mut b], |[_, b]| b.seen.packets.pop().is_some());
        caller.tcp.remove(FIRST.0, Error::Cancelled)
    }));
    drop(connections);
    run([], |[]| {
        b.tcp.hoard();
        b.tcp.peers.iter().flatten().filter(|peer| peer.inbox.has_ended).count() == ENDED
    });
    assert!(!b.tcp.hoard());

    a.say(FIRST, b"last");
    run([&mut a], |[a]| a.tcp.is_settled(FIRST));
    assert!(b.tcp.hoard() && b.tcp.backlogged.contains(ACCEPTED.0));
    run([&mut b], |[b]| b.seen.down.len() == ENDED && !b.seen.packets.is_empty());
    assert_eq!(b.seen.packets, [(ACCEPTED.0, b"last".to_vec())]);
}

#[test]
fn simultaneous_calls_end_in_one_connection_whatever_the_order() {
    for seed in 0..60 {
        let (mut rng, mut a, mut b) = (fastrand::Rng::with_seed(seed), Node::new(), Node::new());
        a.call(&b.tcp.address());
        b.call(&a.tcp.address());
        (0..12).for_each(|_| if rng.bool() { a.poll() } else { b.poll() });
        run([&mut a, &mut b], |nodes| nodes.iter().all(|node| !node.seen.packets.is_empty()));
        for node in [&mut a, &mut b] {
            node.poll();
            assert_eq!(node.seen.packets, [(FIRST.0, b"hello".into())], "seed {seed}");
            assert_eq!(node.tcp.peers.iter().flatten().count(), 1, "seed {seed}");
            assert_eq!(node.seen.strangers, 0, "seed {seed}");
        }
    }
}

#[test]
fn a_device_can_call_itself() {
    let mut a = Node::new();
    a.call(&a.tcp.address());
    run([&mut a], |[a]| !a.seen.packets.is_empty());
    assert_eq!(a.seen.packets, [(ACCEPTED.0, b"hello".into())]);
}

#[test]
fn a_sleeper_is_woken_by_its_favourite_peer_and_then_rests() {
    let (mut a, mut b) = pair();
    for _ in 0..20 {
        a.say(FIRST, b"x");
        run([&mut a, &mut b], |[_, b]| b.seen.packets.pop().is_some());
    }
    run([&mut b], |[b]| b.tcp.prepare_wait() == Wait::FOREVER);
    assert!(!b.is_signalled(Duration::from_millis(20)));
    a.say(FIRST, b"wake up");
    assert!(b.is_signalled(Duration::from_secs(10)));
    b.poll();
    assert_eq!(b.seen.packets.len(), 1);
}

#[test]
fn a_talkative_peer_does_not_starve_a_new_one() {
    let ((mut a, mut b), mut c) = (pair(), Node::new());
    c.call(&b.tcp.address());
    run([&mut a, &mut b, &mut c], |[a, b, _]| {
        while a.tcp.send(FIRST, &[], mebibyte()[..9000].into(), true).is_ok() {}
        b.seen.packets.drain(..).any(|(slot, _)| slot == ACCEPTED.0 + 1)
    });
}

#[test]
fn a_near_peer_is_not_paced() {
    use rustix::net::sockopt::{set_tcp_congestion, tcp_congestion};

    let (listener, place) = Socket::listen((Ipv4Addr::LOCALHOST, 0).into(), 0).unwrap();
    // A kernel without BBR keeps what it has.
    let has_bbr = set_tcp_congestion(&listener, "bbr").is_ok();
    let expected = if has_bbr { "reno".into() } else { tcp_congestion(&listener).unwrap() };
    // A busy host can make any one handshake slow.
    let is_as_expected = |_| {
        let _caller = std::net::TcpStream::connect(place).unwrap();
        listener.accept().is_ok_and(|(socket, _)| {
            socket.tune_if_near();
            tcp_congestion(&socket).unwrap() == expected
        })
    };
    assert!((0..100).any(is_as_expected));
}
