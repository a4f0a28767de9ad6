//! Event queues, and the deaths that they report.

use cambric_core::{Buffer, Error, Event, Level, Match, Options, PeerFault, PrivateData, Stall};

use crate::{LIMITS, Rig, pattern};

pub(super) fn user_events_are_peeked_and_taken_in_order(rig: &Rig) {
    let mut limits = LIMITS;
    limits.events = 2;
    let a = rig.node(&limits);
    let mut domain = a.domain();
    let user = |code, data: &[u8]| Event::User { code, data: PrivateData::new(data).unwrap() };
    assert!(matches!(domain.post_event(a.events, 0, &[0; 257]), Err(Error::Limit(_))));
    domain.post_event(a.events, 1, &[1; 256]).unwrap();
    domain.post_event(a.events, 2, &[]).unwrap();
    assert_eq!(domain.post_event(a.events, 3, &[]), Err(Error::Limit("events not yet taken")));
    assert_eq!(domain.peek_event(a.events), Ok(Some(&user(1, &[1; 256]))));
    assert_eq!(domain.next_event_error(a.events), Ok(None));
    let taken = [(); 3].map(|()| domain.next_event(a.events).unwrap());
    assert_eq!(taken, [Some(user(1, &[1; 256])), Some(user(2, &[])), None]);
}

pub(super) fn a_dead_peer_fails_all_that_waits_for_it_and_nothing_else(rig: &Rig) {
    let [a, b, c] = rig.nodes();
    let (peer, (_, remote)) = (a.peer(&b), b.expose(vec![0; 8]));
    let remote = cambric_core::RemoteRegion::from_key(remote.key(), 0);
    a.send(&b, 1, pattern(1, 300_000));
    a.send_with(&b, 2, pattern(2, 8), Options::new().level(Level::Delivery));
    a.receive(Match::tag(3).from(peer), 8);
    let from_anyone = a.receive(Match::tag(3), 8);
    b.await_unexpected(Match::tag(2));
    a.read(&b, (&remote, 0), vec![0; 8].into(), Options::new()).unwrap();
    b.kill();

    for _ in 0..4 {
        let done = a.next();
        assert!(matches!(done.result, Err(Error::Peer(_))) && done.peer == Some(peer), "{done:?}");
    }
    assert!(matches!(a.event(), Event::PeerDown { peer: down, .. } if down == peer));
    let refused = a.outcome(a.try_send(peer, None, Buffer::empty(), Options::new()));
    assert!(matches!(refused, Err(Error::Peer(_))), "{refused:?}");
    c.inject(&a, 3, &[]);
    assert_eq!((a.success().operation, a.try_event()), (from_anyone, None));
    a.await_empty_pools();
}

pub(super) fn a_watched_peers_death_is_reported_with_nothing_posted(rig: &Rig) {
    let [a, b] = rig.nodes();
    let peer = a.peer(&b);
    a.domain().watch(peer, true).unwrap();
    a.deliver(&b, 8);
    b.kill();
    assert!(matches!(a.event(), Event::PeerDown { peer: down, .. } if down == peer));
}

pub(super) fn a_peer_that_closes_is_reported_as_closed(rig: &Rig) {
    let [a, b] = rig.nodes();
    let (peer, cause) = (a.peer(&b), Error::Peer(PeerFault::Closed));
    a.deliver(&b, 8);
    a.receive(Match::tag(1).from(peer), 8);
    b.close();
    assert_eq!(a.failure(), cause);
    assert_eq!(a.event(), Event::PeerDown { endpoint: a.endpoint, peer, cause });
}

pub(super) fn a_stall_is_reported_at_both_ends_and_loses_nothing(rig: &Rig) {
    let mut limits = LIMITS;
    limits.unexpected_messages = 8;
    let (a, b) = (rig.node(&LIMITS), rig.node(&limits));
    for number in 0..20 {
        a.inject(&b, 1, &[number]);
    }
    assert!(matches!(a.event(), Event::Stalled { stall: Stall::NoCredit, .. }));
    assert!(matches!(b.event(), Event::Stalled { stall: Stall::UnexpectedFull, .. }));
    assert_eq!((b.stats().stalls, b.stats().unexpected_messages.in_use), (1, 8));
    for number in 0..20 {
        b.receive(Match::tag(1), 1);
        assert_eq!(b.success().bytes(), [number]);
    }
}
