//! Which transport `auto` takes to each peer. Each check is given the settings of an RDMA one.

use std::time::Duration;

use cambric::{Address, Config, Match, Options, Path, Peer, Transport};
use cambric_tests::{Fabric, Node, Rig, assert_pattern, linux, pattern};

/// Nodes with these settings.
fn nodes<const N: usize>(configs: [Config; N]) -> (Rig, [Node; N]) {
    let rig = Rig::new(move |node: u64| linux(configs[node as usize].clone()).open(node));
    let nodes = rig.nodes();
    (rig, nodes)
}

/// `auto`, as if the peers were on other hosts.
pub(crate) fn remote_auto(rdma: &Config) -> Config {
    let mut config = rdma.clone();
    config.transport = Transport::Auto;
    config.shared_memory = false;
    config.ip = Config::loopback(Transport::Auto).ip;
    config
}

fn without_rdma(rdma: &Config) -> Config {
    let mut config = remote_auto(rdma);
    config.rdma = false;
    config
}

/// Exchanges messages until both ends are on the `expected` route. A slow first contact falls back
/// to UDP, and moves later.
#[track_caller]
pub(crate) fn await_route(
    rig: &Rig,
    ends: [(&Node, Peer); 2],
    expected: &str,
    mut exchange: impl FnMut(),
) {
    let deadline = rig.now() + Duration::from_secs(60);
    loop {
        exchange();
        let routes = ends.map(|(node, peer)| node.domain().reach(node.endpoint, peer).unwrap());
        let names = routes.map(|route| route.map(|route| route.name));
        if names == [Some(expected); 2] {
            return;
        }
        assert!(rig.now() < deadline, "the routes are {names:?}, and not {expected}");
    }
}

/// Has `client` dial `address`, and `server` answer. Both must end up on the `expected` route.
#[track_caller]
fn converse(rig: &Rig, client: &Node, (server, address): (&Node, Address), expected: &str) {
    let carry = |from: &Node, to: &Node, peer: Peer, len| {
        to.receive(Match::tag(1), len);
        from.try_send(peer, Some(1), pattern(1, len).into(), Options::new()).unwrap();
        let (arrival, _) = (to.success(), from.success());
        assert_pattern(arrival.bytes(), 1, len);
        arrival.peer.expect("a message has a sender")
    };
    let known = server.peer(client);
    let dialled = client.domain().insert(client.addresses, &address).unwrap();
    for len in [8, 300_000] {
        await_route(rig, [(client, dialled), (server, known)], expected, || {
            assert_eq!(carry(client, server, dialled, len), known, "the server knows who it was");
            assert_eq!(carry(server, client, known, len), dialled, "the client knows who it was");
        });
    }
}

/// With shared memory on, it wins. With it off, RDMA does.
pub fn auto_prefers_rdma_to_udp_and_shared_memory_to_both(rdma: &Config) {
    let mut local = remote_auto(rdma);
    local.shared_memory = true;
    let (rig, [a, b, far]) = nodes([local.clone(), local, remote_auto(rdma)]);
    converse(&rig, &a, (&b, b.address), "shm");
    converse(&rig, &a, (&far, far.address), rdma.transport.name());
    converse(&rig, &far, (&b, b.address), rdma.transport.name());
}

/// Both under `auto` and when the transport is named.
pub fn an_ip_address_and_port_lead_to_rdma(rdma: &Config) {
    for transport in [Transport::Auto, rdma.transport] {
        let mut config = remote_auto(rdma);
        config.transport = transport;
        config.set("key", "a bare address needs one").unwrap();
        let (rig, [client, server]) = nodes([config.clone(), config]);
        let Path::Ip(place) = server.address.identity() else { panic!("{}", server.address) };
        let typed = place.to_string().parse().unwrap();
        converse(&rig, &client, (&server, typed), rdma.transport.name());
    }
}

/// Whichever of the two dials.
pub fn a_peer_without_rdma_is_reached_by_udp(rdma: &Config) {
    let (rig, [with, a, b]) = nodes([remote_auto(rdma), without_rdma(rdma), without_rdma(rdma)]);
    converse(&rig, &with, (&a, a.address), "udp");
    converse(&rig, &b, (&with, with.address), "udp");
}

/// The peer's address names a queue pair that does not answer, like one on another fabric.
pub fn a_peer_that_rdma_does_not_reach_is_reached_by_udp(rdma: &Config) {
    let (rig, [client, server, gone]) =
        nodes([remote_auto(rdma), without_rdma(rdma), rdma.clone()]);
    let address = server.address.with_path(gone.address.identity()).unwrap();
    gone.kill();
    converse(&rig, &client, (&server, address), "udp");
}

/// Waiting for a listener could not help.
pub fn without_udp_an_ip_address_and_port_are_refused_at_once(rdma: &Config) {
    let (_rig, [client]) = nodes([rdma.clone()]);
    client.configure(|options| options.connect_timeout = Duration::from_secs(3600));
    let place = "127.0.0.1:7000".parse().unwrap();
    let peer = client.domain().insert(client.addresses, &place).unwrap();
    client.try_send(peer, None, vec![1].into(), Options::new()).unwrap();
    let error = client.failure().to_string();
    assert!(error.contains("HOST:PORT") && error.contains("UDP"), "{error}");
}
