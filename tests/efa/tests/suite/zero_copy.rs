//! Zero-copy receive: what works, and what is refused.

use cambric::{Buffer, Config, Domain, Error, Event, Instant, Match, Options, Transport};
use cambric_tests::{Fabric, Node, Rig, assert_pattern, linux, pattern};
use cambric_tests_efa::order::{self, Order, WITH_DATA, digest};
use cambric_tests_efa::peer::Software::*;
use cambric_tests_efa::peer::{Peer, Rdma};

const PACKET: usize = 8928;

fn zero_copy(rings: bool) -> Config {
    let mut config = crate::efa(rings);
    config.set("efa-zero-copy", "on").unwrap();
    config
}

/// A plain sender, and a receiver with zero-copy receive.
fn pair(sender: Config, rings: bool) -> (Rig, [Node; 2]) {
    let configs = [sender, zero_copy(rings)];
    let rig = Rig::new(move |node: u64| linux(configs[node as usize].clone()).open(node));
    let nodes = rig.nodes();
    (rig, nodes)
}

fn send(from: &Node, to: &Node, bytes: Vec<u8>, options: Options) {
    from.try_send(from.peer(to), None, bytes.into(), options).unwrap();
}

#[track_caller]
fn assert_names(error: Error, cause: &str) {
    assert!(error.to_string().contains(cause), "`{error}` does not name `{cause}`");
}

#[test]
fn the_card_fills_the_posted_buffer_while_its_owner_does_not_poll() {
    for rings in [true, false] {
        let (_rig, [a, b]) = pair(crate::efa(rings), rings);
        a.reach(&b);
        for (len, data) in [(0, None), (8, Some(0x0102_0304)), (PACKET, None)] {
            let room = vec![0; PACKET];
            let start = room.as_ptr();
            b.receive_with(Match::untagged(), room.into(), Options::new());
            b.pause(true);
            let options = data.map_or(Options::new(), |data| Options::new().data(data));
            send(&a, &b, pattern(7, len), options);
            a.success();
            // SAFETY: the receive keeps the bytes, and the card has finished with them.
            assert_pattern(unsafe { std::slice::from_raw_parts(start, len) }, 7, len);
            b.pause(false);
            let done = b.success();
            assert_eq!((done.len, done.data, done.peer), (len, data, Some(b.peer(&a))));
        }
    }
}

#[test]
fn a_flood_waits_for_buffers_and_holds_up_no_read() {
    const COUNT: u64 = 300;
    let mut auto = Config::loopback(Transport::Auto);
    auto.efa = crate::efa(true).efa;
    for (sender, rings) in [(crate::efa(false), false), (auto, true)] {
        let (_rig, [a, b]) = pair(sender, rings);
        (0..COUNT).for_each(|seed| send(&a, &b, pattern(seed, 100), Options::new().data(seed)));
        a.assert_quiet();
        let by_packets = cambric::RegionOptions::new(cambric::Access::all());
        let (_, remote) = a.expose_with(pattern(1, 50_000).into(), by_packets);
        let read = b.outcome(b.read(&a, (&remote, 0), vec![0; 50_000].into(), Options::new()));
        assert_pattern(read.unwrap().bytes(), 1, 50_000);

        let mut seeds = Vec::new();
        for _ in 0..COUNT / 50 {
            (0..50).for_each(|_| _ = b.receive(Match::untagged(), 100));
            for done in b.successes(50) {
                assert_pattern(done.bytes(), done.data.unwrap(), 100);
                seeds.extend(done.data);
            }
        }
        seeds.sort_unstable();
        assert_eq!(seeds, Vec::from_iter(0..COUNT));
        a.successes(COUNT as usize);
    }
}

#[test]
fn a_message_that_cannot_land_fails_by_name_and_alone() {
    let (_rig, [a, b]) = pair(crate::efa(true), true);
    let (peer, plain) = (a.peer(&b), Options::new());
    for (tag, len, options, cause) in [
        (Some(1), 8, plain, "a tag"),
        (None, PACKET + 1, plain, "more than one packet"),
        (None, 8, plain.data(1 << 32), "32 bits"),
    ] {
        a.try_send(peer, tag, pattern(1, len).into(), options).unwrap();
        assert_names(a.failure(), cause);
    }
    b.receive(Match::untagged(), 8);
    send(&a, &b, pattern(1, 9), plain);
    assert_names(a.failure(), "buffer is too small");
    assert_names(b.failure(), "longer than its zero-copy buffer");

    send(&a, &b, pattern(2, 8), plain.deadline(Instant::ZERO));
    assert_eq!(a.failure(), Error::TimedOut);
    b.receive(Match::untagged(), 8);
    send(&a, &b, pattern(3, 8), plain);
    assert_pattern(b.success().bytes(), 3, 8);
    assert_eq!((a.success().len, a.try_event(), b.try_event()), (8, None, None));
}

#[test]
fn a_receive_that_the_card_cannot_serve_is_refused_by_name() {
    let (_rig, [a, b]) = pair(crate::efa(true), true);
    let (any, plain, room) = (Match::untagged(), Options::new(), || Buffer::from(vec![0; 8]));
    for (wanted, buffer, options, cause) in [
        (Match::tag(1), room(), plain, "a tag"),
        (any.from(b.peer(&a)), room(), plain, "choosing the sender"),
        (any, room(), plain.deadline(Instant::NEVER), "a deadline"),
        (any, Buffer::empty(), plain, "an empty buffer"),
    ] {
        assert_names(b.try_receive(wanted, buffer, options).unwrap_err(), cause);
    }
    let many = b.domain().receive_many(b.endpoint, any, room(), 1, plain);
    assert_names(many.unwrap_err().error, "a multi-receive");

    let posted: Vec<_> = (0..64).map(|_| b.receive(any, 8)).collect();
    let refused = b.domain().receive(b.endpoint, any, room(), plain).unwrap_err();
    assert_eq!((refused.error, refused.buffer.len()), (Error::Busy("zero-copy receives"), 8));
    assert!(!b.domain().cancel(posted[0]));
    b.close();
    assert!(posted.iter().all(|_| b.failure() == Error::Cancelled));
}

#[test]
fn settings_that_rule_it_out_are_named() {
    for (setting, value, cause) in [
        ("transport", "auto", "any transport but efa"),
        ("port", "7000", "a port"),
        ("interface", "lo", "an interface"),
        ("rails", "efa_0,efa_1", "several rails"),
    ] {
        let mut config = zero_copy(true);
        config.set(setting, value).unwrap();
        assert_names(Domain::new().unwrap().open(&config).unwrap_err(), cause);
    }
}

#[test]
fn libfabric_sends_without_a_header_and_is_answered_with_one() {
    for cambric in [CambricRings, CambricVerbs] {
        let [mut stock, mut cambric] =
            Peer::pair_with(Libfabric2, cambric, Rdma::On, |_, command| {
                command.arg("--zero-copy");
            });
        for (len, flags, data) in [(1, 0, 0), (64, WITH_DATA, 0x0102_0304), (8192, 0, 0)] {
            let arrival = [len, digest(&order::pattern(len, len)), 0, data];
            let send = Order { seed: len, flags, data, ..Order::new("send", len) };
            for _ in ["there", "back"] {
                let (receive, sent) = (cambric.post(Order::new("receive", 8192)), stock.post(send));
                assert_eq!(cambric.finish(receive), arrival);
                stock.finish(sent);
                std::mem::swap(&mut stock, &mut cambric);
            }
        }
    }
}

#[test]
fn a_peer_that_ignores_it_is_reported() {
    let [node] = Rig::new(linux(zero_copy(true))).nodes();
    let mut command = Libfabric1.command(2, Rdma::Off);
    command.env("SOFT_EFA_FABRIC", std::env::var_os("SOFT_EFA_FABRIC").unwrap());
    let mut stock = Peer::start(Libfabric1, command);
    let address = node.address.to_efa_bytes().unwrap();
    let [len, seed, tag, data] =
        [0, 1, 2, 3].map(|at| u64::from_le_bytes(address.as_chunks().0[at]));
    stock.run(Order { seed, tag, data, ..Order::new("insert", len) });
    stock.run(Order::new("send", 8));
    let Event::PeerDown { cause, .. } = node.event() else { panic!("another event came") };
    assert_names(cause, "ignores zero-copy receive");
}
