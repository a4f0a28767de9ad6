//! Address vectors, and senders that are not in them.

use cambric_core::{Address, AddressVectorKind, EndpointKind, Error, Match, Options, PeerFault};

use crate::{LIMITS, Rig, pattern};

pub(super) fn an_address_survives_its_text_and_binary_forms(rig: &Rig) {
    let [a, b] = rig.nodes();
    let pasted: Address = b.address.to_string().parse().unwrap();
    assert_eq!((pasted, Address::from_bytes(b.address.as_bytes())), (b.address, Ok(b.address)));
    let peer = a.domain().insert(a.addresses, &pasted).unwrap();
    assert_eq!(a.domain().address_of(peer), Ok(b.address));
    assert_eq!(a.domain().find(a.addresses, &b.address), Some(peer));
    assert_eq!(a.domain().find(a.addresses, &a.address), None);
    a.try_inject(peer, Some(1), b"hello", Options::new()).unwrap();
    b.await_unexpected(Match::tag(1));
}

pub(super) fn a_table_numbers_its_peers_and_a_bad_address_fails_alone(rig: &Rig) {
    let [a, b, c] = rig.nodes();
    let mut domain = a.domain();
    let table = domain.open_address_vector(AddressVectorKind::Table).unwrap();
    let batch = [&b.address.as_bytes()[..], &[0xff; 64], c.address.as_bytes()];
    let inserted: Vec<_> = domain.insert_all(table, batch).collect();
    let [Ok(first), Err(Error::Invalid(_)), Ok(second)] = inserted[..] else {
        panic!("{inserted:?}")
    };
    assert_eq!((domain.number_of(first), domain.number_of(second)), (Some(0), Some(1)));
    domain.remove(first).unwrap();
    assert_eq!((domain.peer_at(table, 0), domain.peer_at(table, 1)), (None, Some(second)));
    let elsewhere = domain.inject(a.endpoint, second, 1, &[], Options::new());
    assert_eq!(elsewhere, Err(Error::Invalid("the peer is not in the endpoint's address vector")));
}

pub(super) fn a_stranger_can_be_answered_looked_up_and_inserted(rig: &Rig) {
    let [client, server] = rig.nodes();
    server.receive(Match::tag(1), 8);
    client.inject(&server, 1, b"request");
    let stranger = server.success().peer.unwrap();
    assert!(!server.domain().is_inserted(stranger));
    assert_eq!(server.domain().address_of(stranger), Ok(client.address));

    client.receive(Match::tag(2).from(client.peer(&server)), 8);
    server.try_inject(stranger, Some(2), b"reply", Options::new()).unwrap();
    assert_eq!(client.success().bytes(), b"reply");
    assert_eq!(server.peer(&client), stranger);
    assert!(server.domain().is_inserted(stranger));
}

pub(super) fn removing_a_peer_ends_its_operations_and_its_handle(rig: &Rig) {
    let [a, b] = rig.nodes();
    let old = a.peer(&b);
    a.send(&b, 1, pattern(1, 300_000));
    a.receive(Match::tag(2).from(old), 8);
    b.await_unexpected(Match::tag(1));
    a.domain().remove(old).unwrap();
    assert_eq!([a.failure(), a.failure()], [Error::Peer(PeerFault::Removed); 2]);
    assert!(matches!(a.try_inject(old, None, &[], Options::new()), Err(Error::Stale(_))));
    b.await_empty_pools();

    assert_ne!(a.peer(&b), old);
    a.deliver(&b, 300_000);
}

pub(super) fn idle_peers_make_room_for_new_ones_and_come_back(rig: &Rig) {
    let mut limits = LIMITS;
    limits.peers = 2;
    let (server, clients) = (rig.node(&limits), rig.nodes::<4>());
    for client in clients.iter().chain(&clients) {
        client.deliver(&server, 100);
    }
    for client in &clients {
        let peer = server.peer(client);
        server.insist(|| server.try_inject(peer, Some(1), b"hello", Options::new()));
        client.await_unexpected(Match::tag(1));
    }
    assert!(clients.iter().all(|client| client.try_event().is_none()));
}

pub(super) fn a_datagram_is_dropped_unless_a_receive_is_posted(rig: &Rig) {
    let [a, b] = [(); 2].map(|()| rig.disabled(&LIMITS, EndpointKind::Datagram).enabled());
    a.inject(&b, 1, b"lost");
    a.send(&b, 1, pattern(1, 20_000));
    a.success();
    rig.until_true("the drops", || b.stats().bytes_received >= 20_004);
    b.await_empty_pools();
    for len in [0, 8, 20_000] {
        a.deliver(&b, len);
    }
    let too_long = vec![0; LIMITS.eager_bytes as usize + 1].into();
    let refused = a.try_send(a.peer(&b), None, too_long, Options::new());
    assert_eq!(refused, Err(Error::Limit("a datagram is at most the eager limit")));
}
