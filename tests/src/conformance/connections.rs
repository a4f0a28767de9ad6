//! Listening, connecting, accepting and rejecting.

use std::time::Duration;

use cambric_core::{
    ConnectionRequest, EndpointKind, Error, ErrorEvent, Event, Match, Options, PeerFault,
};

use crate::{LIMITS, Node, Rig, pattern};

fn open(rig: &Rig, kind: EndpointKind) -> Node {
    rig.disabled(&LIMITS, kind).enabled()
}

fn dial(rig: &Rig, listener: &Node, data: &[u8]) -> Node {
    let client = open(rig, EndpointKind::Connected);
    client.domain().connect(client.endpoint, &listener.address, data).unwrap();
    client
}

fn request_at(listener: &Node) -> ConnectionRequest {
    match listener.event() {
        Event::ConnectionRequest { request, .. } => request,
        other => panic!("{other:?}"),
    }
}

/// Accepts in a domain of its own, and waits until this end is connected.
fn accept(rig: &Rig, request: &ConnectionRequest, data: &[u8]) -> Node {
    let server = open(rig, EndpointKind::Connected);
    server.domain().accept(server.endpoint, request, data).unwrap();
    assert!(matches!(server.event(), Event::Connected { .. }));
    server
}

fn error_at(rig: &Rig, node: &Node) -> ErrorEvent {
    rig.until("an error event", || node.domain().next_event_error(node.events).unwrap())
}

pub(super) fn a_connection_carries_private_data_then_messages_and_accesses(rig: &Rig) {
    let listener = open(rig, EndpointKind::Listener);
    let client = dial(rig, &listener, &pattern(1, 256));
    client.receive(Match::untagged(), 8);
    let early = client.domain().connected_peer(client.endpoint);
    assert_eq!(early, Err(Error::Invalid("the endpoint is not connected")));
    let request = request_at(&listener);
    assert_eq!((request.address, request.data.to_vec()), (client.address, pattern(1, 256)));

    let server = accept(rig, &request, &pattern(2, 256));
    assert!(matches!(client.event(), Event::Connected { data, .. } if *data == pattern(2, 256)));
    listener.close();
    server.try_inject(server.peer(&client), None, b"welcome", Options::new()).unwrap();
    assert_eq!(client.success().bytes(), b"welcome");
    client.deliver(&server, 300_000);
    let (region, remote) = server.expose(vec![0; 2]);
    client.outcome(client.write(&server, (&remote, 0), b"hi".into(), Options::new())).unwrap();
    assert_eq!((server.contents(region), client.try_event()), (b"hi".to_vec(), None));
}

pub(super) fn a_rejection_carries_private_data_and_fails_receives(rig: &Rig) {
    let listener = open(rig, EndpointKind::Listener);
    let client = dial(rig, &listener, &[]);
    client.receive(Match::untagged(), 8);
    let request = request_at(&listener);
    assert!(listener.domain().reject(listener.endpoint, &request, &[0; 257]).is_err());
    listener.domain().reject(listener.endpoint, &request, b"no").unwrap();
    let failure = error_at(rig, &client);
    assert_eq!((failure.error, &*failure.data), (PeerFault::Rejected.into(), &b"no"[..]));
    assert_eq!((client.failure(), client.try_event()), (PeerFault::Rejected.into(), None));
}

pub(super) fn a_close_or_a_death_is_a_shutdown_at_the_other_end(rig: &Rig) {
    let listener = open(rig, EndpointKind::Listener);
    for is_polite in [true, false] {
        let client = dial(rig, &listener, &[]);
        let server = accept(rig, &request_at(&listener), &[]);
        server.receive(Match::any_tag(), 8);
        if is_polite {
            client.close()
        } else {
            client.kill()
        }
        let Event::Shutdown { cause, .. } = server.event() else { panic!("not a shutdown") };
        assert!(!is_polite || cause == PeerFault::Closed.into(), "{cause}");
        assert_eq!(server.failure(), cause);
        assert_eq!(server.domain().connected_peer(server.endpoint), Err(cause));
        rig.run_for(Duration::from_millis(300));
        server.receive(Match::any_tag(), 8);
        assert_eq!(server.failure(), cause);
    }
}

pub(super) fn requests_beyond_the_backlog_are_turned_away(rig: &Rig) {
    let listener = open(rig, EndpointKind::Listener);
    listener.configure(|options| options.backlog = 1);
    let first = dial(rig, &listener, b"1");
    rig.until_true("a request", || listener.domain().has_event(listener.events).unwrap());
    let second = dial(rig, &listener, b"2");
    assert_eq!(error_at(rig, &second).error, PeerFault::Full.into());
    assert_eq!(request_at(&listener).address, first.address);
    let third = dial(rig, &listener, b"3");
    assert_eq!(request_at(&listener).address, third.address);
}

pub(super) fn clients_that_were_accepted_or_rejected_leave_the_listener_its_slots(rig: &Rig) {
    let mut limits = LIMITS;
    limits.peers = 2;
    let listener = rig.disabled(&limits, EndpointKind::Listener).enabled();
    let mut ends = Vec::new();
    for _ in 0..3 {
        let client = dial(rig, &listener, &[]);
        let server = accept(rig, &request_at(&listener), &[]);
        assert!(matches!(client.event(), Event::Connected { .. }));
        let slots = |end: &Node| end.stats().peers.in_use;
        rig.until_true("the slots", || (slots(&listener), slots(&client)) == (0, 1));
        client.deliver(&server, 8);
        ends.extend([client, server]);
    }
    for _ in 0..3 {
        let client = dial(rig, &listener, &[]);
        let request = request_at(&listener);
        listener.domain().reject(listener.endpoint, &request, &[]).unwrap();
        assert_eq!(error_at(rig, &client).error, PeerFault::Rejected.into());
        ends.push(client);
    }
    assert!(ends.iter().all(|end| end.try_event().is_none()));
}

pub(super) fn simultaneous_attempts_make_separate_connections(rig: &Rig) {
    let listeners = [(); 2].map(|()| open(rig, EndpointKind::Listener));
    let clients = [0, 1].map(|side| listeners[side].sibling(EndpointKind::Connected));
    for (client, listener) in clients.iter().zip(listeners.iter().rev()) {
        client.domain().connect(client.endpoint, &listener.address, &[]).unwrap();
    }
    for (client, listener) in clients.iter().zip(listeners.iter().rev()) {
        let (request, server) = (request_at(listener), listener.sibling(EndpointKind::Connected));
        server.domain().accept(server.endpoint, &request, &[]).unwrap();
        assert!([client, &server].iter().all(|end| matches!(end.event(), Event::Connected { .. })));
        client.deliver(&server, 8);
    }
}

pub(super) fn a_half_open_connection_ends_in_an_error(rig: &Rig) {
    let listener = open(rig, EndpointKind::Listener);
    let ignored = dial(rig, &listener, &[]);
    let request = request_at(&listener);
    ignored.configure(|options| options.connect_timeout = Duration::ZERO);
    assert_eq!(error_at(rig, &ignored).error, Error::TimedOut);
    let too_late = open(rig, EndpointKind::Connected);
    too_late.domain().accept(too_late.endpoint, &request, &[]).unwrap();
    assert_eq!(error_at(rig, &too_late).error, PeerFault::Rejected.into());

    let [not_listening] = rig.nodes();
    let mistaken = dial(rig, &not_listening, &[]);
    assert_eq!(error_at(rig, &mistaken).error, PeerFault::Rejected.into());
}
