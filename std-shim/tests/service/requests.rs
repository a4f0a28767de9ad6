//! Calls, and the server's side of them.

use std::pin::pin;
use std::thread;
use std::time::Duration;

use cambric::{
    Awaited, Config, Domain, Error, Level, Limits, Match, Node, Options, PeerFault, Request,
    RequestFault, Transport,
};

use crate::process::{Process, role, say};
use crate::{
    LONG, TRANSPORTS, acquainted, free_place, listening_at, open, pair, pattern, poll_once, reopen,
    run, runtime, until, well_known,
};

pub(crate) const POSTED_AHEAD: u32 = 16;

fn next(server: &Node) -> Request {
    run(server.next_request()).unwrap().unwrap()
}

fn is_clean(node: &Node) -> bool {
    let stats = node.stats();
    let in_use = [stats.unexpected_messages, stats.sends, stats.receives].map(|it| it.in_use);
    node.pending().is_empty() && node.unexpected().is_empty() && in_use == [0, 0, POSTED_AHEAD]
}

#[test]
fn calls_get_their_own_replies_whatever_their_length_and_order() {
    let len_of = |index: u64| [0, 16, 5000, 200_000, 1_100_000][index as usize % 5];
    for transport in TRANSPORTS {
        let (client, server, peer) = pair(transport);
        runtime().block_on(async {
            client.progress_on_tokio().and(server.progress_on_tokio()).unwrap();
            let serving = server.clone();
            tokio::spawn(async move {
                while let Some(mut request) = serving.next_request().await.unwrap() {
                    tokio::spawn(async move {
                        tokio::time::sleep(Duration::from_millis(request.tag().into())).await;
                        let mut body = request.body().await.unwrap();
                        body.reverse();
                        request.reply(body).await.unwrap();
                    });
                }
            });
            let calls = (0..300).map(|index| {
                let (client, mut body) = (client.clone(), pattern(len_of(index), index));
                tokio::spawn(async move {
                    let reply = client.call(peer, (index % 7) as u16, body.clone()).await.unwrap();
                    body.reverse();
                    reply == body
                })
            });
            for call in calls.collect::<Vec<_>>() {
                assert!(tokio::time::timeout(LONG, call).await.unwrap().unwrap());
            }
        });
    }
}

#[test]
fn a_server_sees_a_request_before_its_body_and_may_refuse_it() {
    let (client, server, peer) = acquainted(Transport::Shm);
    let mut call = pin!(client.call(peer, 9, vec![1; 2 << 20]));
    assert!(poll_once(call.as_mut()).is_pending());
    let request = next(&server);
    assert_eq!((request.tag(), request.len()), (9, 2 << 20));
    assert_eq!(Ok(request.from()), server.peer(&client.address()));
    assert!(server.stats().bytes_received < 4096);
    request.refuse();
    assert_eq!(run(call), Err(Error::Request(RequestFault::Refused)));

    let too_long = run(client.call(peer, 9, vec![1; (4 << 20) + 1]));
    let (len, limit) = ((4 << 20) + 1, Node::DEFAULT_REQUEST_LIMIT);
    assert_eq!(too_long, Err(Error::Request(RequestFault::TooLong { len, limit })));
    server.set_request_limit(3);

    let mut call = pin!(client.call(peer, 9, "two"));
    assert!(poll_once(call.as_mut()).is_pending());
    let mut request = next(&server);
    assert_eq!(run(request.body()).unwrap(), b"two");
    assert!(matches!(run(request.body()), Err(Error::Invalid(_))));
    drop(request);
    assert_eq!(run(call), Err(Error::Request(RequestFault::Unanswered)));
    until(|| is_clean(&client) && is_clean(&server));
}

#[test]
fn a_refused_body_never_travels_even_if_nothing_awaits_a_request() {
    for transport in TRANSPORTS {
        let (client, server, peer) = acquainted(transport);
        server.set_request_limit(2 << 20);
        let too_long = run(client.call(peer, 9, vec![1; 3 << 20]));
        assert!(matches!(too_long, Err(Error::Request(RequestFault::TooLong { .. }))));
        let mut call = pin!(client.call(peer, 9, vec![1; 2 << 20]));
        assert!(poll_once(call.as_mut()).is_pending());
        run(next(&server).reply("unread")).unwrap();
        assert_eq!(run(call).unwrap(), b"unread");
        until(|| is_clean(&client) && is_clean(&server));
        assert_eq!(server.stats().bytes_received, 0, "{transport}");
    }
}

#[test]
fn a_call_whose_reply_is_given_up_is_not_said_to_be_refused() {
    let (client, server, peer) = acquainted(Transport::Tcp);
    for has_seen_it_start in [false, true] {
        let mut call = pin!(client.call(peer, 9, "question"));
        assert!(poll_once(call.as_mut()).is_pending());
        let request = next(&server);
        let received = client.stats().packets_received;
        let mut reply = Box::pin(request.reply(vec![0; 3 << 20]));
        assert!(poll_once(reply.as_mut()).is_pending());
        until(|| !has_seen_it_start || client.stats().packets_received > received);
        drop(reply);
        let error = run(call).unwrap_err();
        assert_eq!(error, Error::Request(RequestFault::Unanswered));
        assert_eq!(std::io::Error::from(error).kind(), std::io::ErrorKind::ConnectionAborted);
    }
}

#[test]
fn a_call_reaches_the_successor_of_a_killed_server_however_many_failed_meanwhile() {
    if let Some([transport, place]) = role().as_deref() {
        let server = reopen(&listening_at(transport.parse().unwrap(), place));
        say("up");
        loop {
            run(next(&server).reply("answer")).unwrap();
        }
    }
    for transport in TRANSPORTS {
        let (client, place) = (open(transport), free_place(transport, 21));
        let peer = client.peer(&place.parse().unwrap()).unwrap();
        let call = || client.block_on(client.call(peer, 1, "question"), LONG);
        for _ in 0..2 {
            let mut server = Process::start(&format!("{transport} {place}"));
            server.hear();
            assert_eq!(call(), Ok(b"answer".to_vec()), "{transport}");
            drop(server);
            for _ in 0..4 {
                let is_down = matches!(call(), Err(Error::Peer(it)) if it != PeerFault::Lost);
                assert!(is_down, "{transport}");
            }
        }
    }
}

#[test]
fn a_dropped_call_leaves_nothing_behind_and_its_reply_goes_to_nobody() {
    for (len, is_dropped_early) in [(5, true), (5, false), (2 << 20, true), (2 << 20, false)] {
        let (client, server, peer) = acquainted(Transport::Shm);
        let mut call = Some(Box::pin(client.call(peer, 1, "first")));
        assert!(poll_once(call.as_mut().unwrap().as_mut()).is_pending());
        let mut reply = pin!(next(&server).reply(vec![1; len]));
        call.take_if(|_| is_dropped_early);
        let received = client.stats().packets_received;
        let is_sent = poll_once(reply.as_mut()).is_ready();
        until(|| is_dropped_early || client.stats().packets_received > received);
        drop(call);
        assert!(is_sent || run(reply).is_ok());

        let mut call = pin!(client.call(peer, 1, "second"));
        assert!(poll_once(call.as_mut()).is_pending());
        run(next(&server).reply("right")).unwrap();
        assert_eq!(run(call).unwrap(), b"right");
        until(|| is_clean(&client) && is_clean(&server));
    }
}

#[test]
fn a_call_says_what_it_waits_for_and_fails_when_its_server_is_replaced() {
    for transport in TRANSPORTS {
        let ((config, name), client) = (well_known(transport, 3), open(transport));
        let (server, peer) = (reopen(&config), client.peer(&name).unwrap());
        let mut call = pin!(client.call(peer, 7, "question"));
        assert!(poll_once(call.as_mut()).is_pending());
        let request = next(&server);
        until(|| matches!(client.pending()[..], [it] if it.waits_for == Awaited::Answer));
        let line = client.pending()[0].to_string();
        let address = client.address_of(peer).unwrap();
        assert!(line.contains("tag 0x7") && line.ends_with(&format!("{address:?}")), "{line}");

        server.with_domain(|domain, endpoint| domain.close_endpoint(endpoint)).unwrap();
        let successor = reopen(&config);
        successor.progress_in_thread().unwrap();
        assert!(matches!(run(call), Err(Error::Peer(_))), "{transport}");
        assert!(run(request.reply("late")).is_err());
    }
}

#[test]
fn a_reply_fails_rather_than_go_to_the_successor_of_a_client_that_is_known_by_name() {
    for (transport, has_moved) in TRANSPORTS.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let ((config, name), server) = (well_known(transport, 6), open(transport));
        let (client, by_name) = (reopen(&config), server.peer(&name).unwrap());
        let mut call = pin!(client.call(client.peer(&server.address()).unwrap(), 1, "question"));
        assert!(poll_once(call.as_mut()).is_pending());
        let request = next(&server);
        run(server.send(by_name, 1, "")).unwrap();
        client.with_domain(|domain, endpoint| domain.close_endpoint(endpoint)).unwrap();
        assert!(run(server.receive(Match::tag(1).from(by_name))).is_err());

        let successor = reopen(&config);
        successor.progress_in_thread().unwrap();
        if has_moved {
            until(|| run(server.send(by_name, 1, "")).is_ok());
        }
        let replied = run(request.reply("answer")).map(drop).map_err(Error::from);
        assert!(matches!(replied, Err(Error::Peer(_))), "{transport}: {replied:?}");
    }
}

#[test]
fn the_first_call_after_a_loss_gets_its_reply_or_its_refusal() {
    if let Some([server]) = role().as_deref() {
        let client = open(Transport::Udp);
        let server = client.peer(&server.parse().unwrap()).unwrap();
        let call = || client.block_on(client.call(server, 1, ""), LONG).map(|it| it.len());
        call().unwrap();
        say("served");
        std::io::stdin().read_line(&mut String::new()).unwrap();
        // The client has yet to learn that the server gave it up.
        let outcome = std::iter::repeat_with(call).find(|it| !matches!(it, Err(Error::Peer(_))));
        return say(format!("{:?}", outcome.unwrap()));
    }
    for (replies, outcome) in [(true, "Ok(6)"), (false, "Err(Request(Refused))")] {
        let server = open(Transport::Udp);
        let mut client = Process::start(&server.address().to_string());
        let request = next(&server);
        let peer = request.from();
        run(request.reply("")).unwrap();
        assert_eq!(client.hear(), "served");
        let set_timeout = |it| server.configure(|options| options.policy.silence_timeout = it);
        set_timeout(Some(Duration::from_millis(500))).unwrap();
        client.signal(libc::SIGSTOP);
        until(|| run(server.send_to_level(peer, 1, "", Level::Arrival)).is_err());
        set_timeout(Some(LONG)).unwrap();
        client.signal(libc::SIGCONT);
        client.prompt();
        thread::scope(|scope| {
            scope.spawn(|| {
                while let Some(request) = run(server.next_request()).unwrap() {
                    if replies {
                        _ = run(request.reply("answer"));
                    }
                }
            });
            let heard = client.hear();
            server.stop_admitting();
            assert_eq!(heard, outcome);
        });
    }
}

#[test]
fn a_server_stops_admitting_goes_on_replying_and_then_frees_its_port() {
    // Another test's child would hold the port for a moment.
    if role().is_none() {
        return assert_eq!(Process::start("alone").hear(), "free");
    }
    for transport in TRANSPORTS {
        let ((config, name), client) = (well_known(transport, 4), open(transport));
        let (server, peer) = (reopen(&config), client.peer(&name).unwrap());
        server.progress_in_thread().unwrap();
        let mut admitted = pin!(client.call(peer, 1, "in time"));
        assert!(poll_once(admitted.as_mut()).is_pending());
        until(|| server.stats().unexpected_messages.in_use == 1);
        server.stop_admitting();
        let late = run(client.call(peer, 1, "too late"));
        assert_eq!(late, Err(Error::Request(RequestFault::NotAdmitting)));
        run(next(&server).reply("served")).unwrap();
        assert!(run(server.next_request()).unwrap().is_none());
        run(server.shut_down(LONG)).unwrap();
        assert_eq!(run(admitted).unwrap(), b"served");
        assert_eq!(run(server.next_request()).err(), Some(Error::ShutDown));
        Node::open(&config).unwrap();
    }
    say("free");
}

#[test]
fn messages_and_calls_never_take_each_others_place() {
    let (client, server, peer) = acquainted(Transport::Shm);
    let (mut tagged, mut untagged) =
        (pin!(server.receive(Match::any_tag())), pin!(server.receive(Match::untagged())));
    let mut request = pin!(server.next_request());
    assert!(poll_once(request.as_mut()).is_pending() && poll_once(untagged.as_mut()).is_pending());
    let mut call = pin!(client.call(peer, 1, "call"));
    assert!(poll_once(call.as_mut()).is_pending());
    let request = run(request).unwrap().unwrap();
    assert!(poll_once(tagged.as_mut()).is_pending() && poll_once(untagged.as_mut()).is_pending());
    let plain = client.post("plain", |domain, endpoint, buffer| {
        domain.send(endpoint, peer, None, buffer, Options::new().data(5))
    });
    run(plain).unwrap();
    assert_eq!(run(untagged).unwrap().bytes, b"plain");
    run(request.reply("reply")).unwrap();
    assert_eq!(run(call).unwrap(), b"reply");
}

#[test]
fn short_bodies_and_their_replies_pass_through_no_store() {
    for transport in TRANSPORTS {
        let (client, server, peer) = acquainted(transport);
        for len in [0, 16, 5000, 40_000, 64 << 10] {
            let (mut request, body) = (pin!(server.next_request()), pattern(len, 1));
            let mut call = pin!(client.call(peer, 1, body.clone()));
            assert!(
                poll_once(request.as_mut()).is_pending() && poll_once(call.as_mut()).is_pending()
            );
            let mut request = run(request).unwrap().unwrap();
            let taken = run(request.body()).unwrap();
            assert!(taken == body && taken.capacity() <= len.max(1), "{transport}, {len}");
            run(request.reply(taken)).unwrap();
            assert!(run(call).unwrap() == body, "{transport}, {len}");
        }
        let stored = [&client, &server].map(|it| it.stats().unexpected_chunks.high_water);
        assert_eq!(stored, [0, 0], "{transport}");
    }
}

#[test]
fn a_server_that_takes_nothing_holds_only_a_few_bodies_and_keeps_their_order() {
    let (client, server, peer) = acquainted(Transport::Shm);
    assert!(poll_once(pin!(server.next_request())).is_pending());
    let mut calls = Vec::from_iter((0..40).map(|tag| Box::pin(client.call(peer, tag, "body"))));
    assert!(calls.iter_mut().all(|call| poll_once(call.as_mut()).is_pending()));
    until(|| server.unexpected().len() == 40);
    assert_eq!(server.stats().unexpected_messages.in_use, 40 - POSTED_AHEAD);
    assert!((0..40).all(|tag| next(&server).tag() == tag));
}

#[test]
fn other_untagged_messages_keep_their_order_on_a_server() {
    let len_of = |index: u64| [5, 0, 60_000, 1_100_000, 300_000, 7][index as usize % 6];
    for transport in TRANSPORTS {
        let (client, server, peer) = acquainted(transport);
        assert!(poll_once(pin!(server.next_request())).is_pending());
        client.progress_in_thread().unwrap();
        for index in 0..60 {
            let bytes = pattern(len_of(index), index);
            client.with_domain(|it, own| it.send(own, peer, None, bytes, Options::new())).unwrap();
        }
        for index in 0..60 {
            let message = run(server.receive(Match::untagged())).unwrap();
            assert!(message.bytes == pattern(len_of(index), index), "{transport}: {index}");
        }
    }
}

#[test]
fn a_message_is_not_delivered_until_a_receive_has_it() {
    for (transport, len) in TRANSPORTS.into_iter().flat_map(|it| [(it, 5), (it, 40_000)]) {
        for (tag, wanted) in [(None, Match::untagged()), (Some(1), Match::tag(1))] {
            let (client, server, peer) = acquainted(transport);
            assert!(poll_once(pin!(server.next_request())).is_pending());
            let mut dropped = Box::pin(server.receive(Match::tag(1)));
            assert!(poll_once(dropped.as_mut()).is_pending());
            let mut send = pin!(client.post(vec![1; len], |domain, endpoint, buffer| {
                domain.send(endpoint, peer, tag, buffer, Options::new().level(Level::Delivery))
            }));
            let is_pending = poll_once(send.as_mut()).is_pending();
            // The receipt of a later message comes after any of this one.
            run(client.send_to_level(peer, 2, "", Level::Arrival)).unwrap();
            drop(dropped);
            assert!(is_pending && poll_once(send.as_mut()).is_pending(), "{transport}, {tag:?}");
            assert_eq!(run(server.receive(wanted)).unwrap().bytes.len(), len);
            run(send).unwrap();
        }
    }
}

#[test]
fn a_request_that_is_too_long_is_told_its_length_and_the_limit() {
    // With so few receives, none is posted ahead for the refusal.
    for receives in [Limits::DEFAULT.receives, 4] {
        let (mut limits, config) = (Limits::DEFAULT, Config::new(Transport::Shm));
        limits.receives = receives;
        let client = Node::open_in(Domain::with_limits(&limits).unwrap(), &config).unwrap();
        let server = open(Transport::Shm);
        server.set_request_limit(300);
        assert!(poll_once(pin!(server.next_request())).is_pending());
        let call = client.call(client.peer(&server.address()).unwrap(), 1, vec![0; 1234]);
        let error = run(call).unwrap_err();
        assert_eq!(error.to_string(), "the request has 1234 bytes, and the server's limit is 300");
    }
}
