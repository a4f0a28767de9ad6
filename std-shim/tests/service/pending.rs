//! What a node shows of its unfinished operations.

use std::pin::pin;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use cambric::{
    Access, Awaited, Config, Domain, Limits, Match, Node, RemotePages, Transfer, Transport,
};

use crate::{acquainted, greet, open, poll_once, run, until};

fn lines(node: &Node) -> Vec<String> {
    let mut lines = Vec::from_iter(node.pending().iter().map(ToString::to_string));
    lines.sort();
    lines
}

#[track_caller]
fn assert_shows(node: &Node, starts: &[&str]) {
    let lines = lines(node);
    let is_right = lines.iter().zip(starts).all(|(line, start)| line.starts_with(start));
    assert!(is_right && lines.len() == starts.len(), "{lines:#?}");
}

#[test]
fn a_call_its_body_and_its_reply_show_as_such_at_every_step() {
    const LEN: usize = 8 << 20;
    const PAUSE: Duration = Duration::from_millis(100);
    // Over TCP no end can fetch bytes by itself, and these two work only while `turn` lets them.
    let (client, server) = (open(Transport::Tcp), open(Transport::Tcp));
    let runtime = crate::runtime();
    let _entered = runtime.enter();
    client.progress_on_tokio().and(server.progress_on_tokio()).unwrap();
    let turn = |node: &Node| node.with_domain(|domain, _| domain.poll());
    server.set_request_limit(LEN as u32);

    let mut call = pin!(client.call(client.peer(&server.address()).unwrap(), 7, vec![1; LEN]));
    assert!(poll_once(call.as_mut()).is_pending());
    assert_shows(&client, &["Call (tag 0x7) waits for the peer to answer a hello"]);
    thread::sleep(PAUSE);

    let mut request = runtime.block_on(server.next_request()).unwrap().unwrap();
    {
        let mut body = pin!(request.body());
        assert!(poll_once(body.as_mut()).is_pending());
        assert_shows(&server, &["Body of a request (tag 0x7) waits for 8388608 more bytes"]);
        runtime.block_on(body).unwrap();
    }
    until(|| {
        turn(&client);
        client.pending()[0].waits_for == Awaited::Answer
    });
    assert_shows(&client, &["Call (tag 0x7) waits for the peer's answer"]);

    let mut reply = pin!(request.reply(vec![2; LEN]));
    assert!(poll_once(reply.as_mut()).is_pending());
    assert_shows(&server, &["Reply (tag 0x7) waits for the peer to post a matching receive"]);
    until(|| {
        turn(&client);
        poll_once(call.as_mut()).is_pending() && client.pending()[0].waits_for != Awaited::Answer
    });
    assert_shows(&client, &["Call (tag 0x7) waits for 8388608 more bytes"]);
    assert!(client.pending()[0].age >= PAUSE, "its age runs from the call's start");
    assert_eq!(runtime.block_on(call).unwrap().len(), LEN);
}

#[test]
fn a_stuck_paged_read_counts_all_that_is_still_to_come() {
    const PAGES: usize = 3000;
    let (stalled, node, _) = acquainted(Transport::Shm);
    let peer = node.peer(&stalled.address()).unwrap();
    let (_, region) = stalled.share(vec![0; PAGES * 1000], Access::READ).unwrap();
    let backwards = RemotePages::new(region, 1000, &Vec::from_iter((0..PAGES as u32).rev()));
    let lease = node.arena(1000, PAGES).unwrap().lease(PAGES).unwrap();
    let mut read = pin!(node.read_lease(peer, lease, &backwards, Transfer::new()));
    assert!(poll_once(read.as_mut()).is_pending());
    assert_shows(&node, &["Read of 3000 pages waits for 3000000 more bytes"]);

    stalled.with_domain(|domain, _| domain.poll());
    let received = |node: &Node| node.stats().bytes_received;
    let sent = stalled.stats().bytes_sent;
    until(|| received(&node) == sent);
    assert!(sent > 0 && node.pending()[0].waits_for == Awaited::Bytes(3_000_000 - sent));
}

#[test]
fn operations_that_a_limit_holds_up_are_shown_with_what_fills_it() {
    let mut limits = Limits::DEFAULT;
    limits.sends = 2;
    let config = Config::new(Transport::Shm);
    let node = Node::open_in(Domain::with_limits(&limits).unwrap(), &config).unwrap();
    let stalled = open(Transport::Shm);
    node.progress_in_thread().unwrap();
    greet(&stalled, &node);
    let peer = node.peer(&stalled.address()).unwrap();
    let (_, region) = stalled.share(vec![0; 8], Access::all()).unwrap();
    let (lease, pages) = (node.arena(8, 1).unwrap().lease(1), RemotePages::new(region, 8, &[0]));
    let lease = Arc::new(lease.unwrap());

    let mut first = [(); 2].map(|()| Box::pin(node.write(peer, (&region, 0), "x")));
    assert!(first.iter_mut().all(|write| poll_once(write.as_mut()).is_pending()));
    let mut call = pin!(node.call(peer, 7, "question"));
    let mut read = Box::pin(node.read(peer, (&region, 0), vec![0; 8]));
    let mut write = pin!(node.write_lease(peer, lease, &pages, Transfer::new()));
    for _ in 0..2 {
        assert!(poll_once(call.as_mut()).is_pending() && poll_once(read.as_mut()).is_pending());
        assert!(poll_once(write.as_mut()).is_pending());
    }
    assert_shows(&node, &["Call (tag 0x7)", "Read (", "Write (", "Write (", "Write of 1 page"]);
    assert!(node.pending().iter().all(|it| it.waits_for == Awaited::Answer));

    drop(read);
    stalled.progress_in_thread().unwrap();
    run(write).unwrap();
    assert_shows(&node, &["Call (tag 0x7)"]);
}

#[test]
fn receives_that_a_limit_holds_up_are_shown() {
    let mut limits = Limits::DEFAULT;
    limits.receives = 1;
    let config = Config::new(Transport::Shm);
    let node = Node::open_in(Domain::with_limits(&limits).unwrap(), &config).unwrap();
    let mut receives = [1, 2, 2].map(|tag| Box::pin(node.receive(Match::tag(tag))));
    for receive in &mut receives {
        // One poll in many only yields.
        (0..2).for_each(|_| assert!(poll_once(receive.as_mut()).is_pending()));
    }
    let mut tags = Vec::from_iter(node.pending().iter().map(|it| it.tag));
    tags.sort();
    assert_eq!(tags, [1, 2, 2].map(Some));
}

#[test]
fn masks_immediates_and_requests_are_shown_as_their_users_named_them() {
    let (client, server, peer) = acquainted(Transport::Shm);
    let masks = [Match::any_tag(), Match::tag(0x100).ignoring(0xff)];
    let mut receives = masks.map(|wanted| Box::pin(server.receive(wanted)));
    let mut tally = pin!(server.expect_immediates(8, 4, None));
    for _ in 0..2 {
        assert!(receives.iter_mut().all(|receive| poll_once(receive.as_mut()).is_pending()));
        assert!(poll_once(tally.as_mut()).is_pending());
    }
    let starts = [
        "Receive (context 0, any tag)",
        "Receive (context 0, tag 0x100 ignoring 0xff)",
        "Tally (context 0, immediate 8) waits for 4 more",
    ];
    assert_shows(&server, &starts);

    let window = server.arena(8, 3).unwrap().lease(3).unwrap().open_for_writes().unwrap();
    let lease = client.arena(8, 3).unwrap().lease(3).unwrap();
    run(client.write_lease(peer, lease, window.remote(), Transfer::new().immediate(7))).unwrap();
    let early = Vec::from_iter(server.early_immediates().iter().map(|it| (it.data, it.count)));
    assert_eq!(early, [(7, 3)]);

    server.set_request_limit(2 << 20);
    let mut call = pin!(client.call(peer, 3, vec![0; 2 << 20]));
    assert!(poll_once(call.as_mut()).is_pending());
    until(|| server.unexpected().iter().map(|it| it.tag).eq([Some(3)]));
    assert_shows(&client, &["Call (tag 0x3) waits for the server to take its body"]);
}
