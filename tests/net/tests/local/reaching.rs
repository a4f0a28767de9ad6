//! Which path a peer is reached by, and who is kept out.

use std::net::UdpSocket;

use cambric::device::JobKey;
use cambric::{Config, Domain, Error, Path, PeerFault, Transport};
use cambric_tests_net::{PATIENCE, Station};

use crate::{IP_TRANSPORTS, client, server};

#[test]
fn a_hosts_name_and_a_port_lead_to_the_best_path_that_both_ends_have() {
    use Transport::{Auto, Tcp, Udp};
    for (ours, theirs, shm, route) in [
        (Auto, Auto, "on", "shm"),
        (Auto, Auto, "off", "udp"),
        (Auto, Udp, "on", "udp"),
        (Udp, Auto, "on", "udp"),
        (Tcp, Tcp, "on", "tcp"),
    ] {
        let (server, mut client) =
            (server(theirs, &[("SHM", shm), ("ADMIT", "anyone")]), client(ours));
        let Path::Ip(socket) = server.address.identity() else { panic!("{}", server.address) };
        let peer = client.insert(format!("localhost:{}", socket.port()).parse().unwrap());
        assert_eq!(client.echo(peer, 1 << 20), Ok(()));
        assert_eq!(client.route(peer), route, "{ours} to {theirs} with shm {shm}");
    }
}

#[test]
fn a_name_that_an_endpoint_could_never_reach_is_refused_at_once() {
    for (transport, name, named) in [
        (Transport::Shm, "127.0.0.1:7000", "HOST:PORT"),
        (Transport::Udp, "[::1]:7000", "version of IP"),
        (Transport::Udp, "shm:nobody", "shared memory"),
        (Transport::Tcp, "shm:nobody", "no IP path"),
    ] {
        let mut client = Station::open(&Config::loopback(transport));
        let peer = client.insert(name.parse().unwrap());
        let error = client.echo(peer, 8).unwrap_err().to_string();
        assert!(error.contains(named), "{name} on {transport}: {error}");
    }
}

#[test]
fn one_endpoint_talks_near_and_far_at_once() {
    let servers = [server(Transport::Auto, &[]), server(Transport::Udp, &[])];
    let mut client = client(Transport::Auto);
    let peers = [0, 1].map(|which| client.insert(servers[which].address));
    for len in [0, 8, 20_000, 1 << 20] {
        peers.iter().for_each(|&peer| client.echo(peer, len).unwrap());
    }
    assert_eq!(peers.map(|peer| client.route(peer)), ["shm", "udp"]);
}

#[test]
fn only_the_key_in_the_servers_variable_gets_in() {
    for transport in IP_TRANSPORTS.into_iter().chain([Transport::Auto]) {
        let server = server(transport, &[("KEY", "sesame")]);
        for key in [None, Some("barley"), Some("sesame")] {
            let mut config = Config::loopback(transport);
            config.key = key.map(JobKey::new);
            let mut client = Station::open(&config);
            let peer = client.insert(server.address);
            let wanted =
                if key == Some("sesame") { Ok(()) } else { Err(PeerFault::WrongKey.into()) };
            assert_eq!(client.echo(peer, 8), wanted, "{transport} with {key:?}");
        }
    }
}

#[test]
fn a_host_and_port_alone_get_in_only_with_a_key_or_where_anyone_may() {
    for transport in IP_TRANSPORTS.into_iter().chain([Transport::Auto]) {
        for (setting, wanted) in [
            (("admit", "invited"), Err(PeerFault::Uninvited.into())),
            (("admit", "anyone"), Ok(())),
            (("key", "sesame"), Ok(())),
        ] {
            let server = server(transport, &[(&setting.0.to_uppercase(), setting.1)]);
            let mut config = Config::loopback(transport);
            config.key = (setting.0 == "key").then(|| JobKey::new("sesame\n"));
            let mut client = Station::open(&config);
            let peer = client.insert(server.well_known());
            assert_eq!(client.echo(peer, 8), wanted, "{transport} with {setting:?}");
        }
    }
}

#[test]
fn noise_is_counted_takes_no_slot_and_draws_no_larger_reply() {
    let mut station = client(Transport::Udp);
    let endpoint = station.own.endpoint;
    let Path::Ip(target) = station.domain.address(endpoint).unwrap().identity() else { panic!() };
    let stranger = UdpSocket::bind("127.0.0.1:0").unwrap();
    stranger.set_nonblocking(true).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    let mut replies = 0;
    for count in 1..=600 {
        let mut noise: Vec<_> = (0..random.usize(1..80)).map(|_| random.u8(..)).collect();
        noise[0] = random.u8(0xc0..0xc8);
        stranger.send_to(&noise, target).unwrap();
        let is_counted = station.domain.wait_for(PATIENCE, |domain| {
            domain.stats(endpoint).map(|it| (it.dropped + it.strangers == count).then_some(()))
        });
        assert_eq!(is_counted, Ok(()));
        // A reply that is late is held against a later datagram, so none may exceed the shortest.
        while let Ok(len) = stranger.recv(&mut [0; 2048]) {
            assert!(len <= 32, "a reply of {len} bytes");
            replies += 1;
        }
    }
    assert!(replies > 0);
    assert_eq!(station.stats().peers.high_water, 0);
}

#[test]
fn settings_that_cannot_work_are_refused_by_name() {
    let taken = client(Transport::Udp);
    let Path::Ip(taken) = taken.domain.address(taken.own.endpoint).unwrap().identity() else {
        panic!()
    };
    let nine = ["127.0.0.1"; 9].join(",");
    for (transport, setting, value, named) in [
        (Transport::Auto, "interface", "nosuch0", "interface"),
        (Transport::Auto, "bind", &taken.to_string(), "port is in use"),
        (Transport::Tcp, "rails", "lo,lo", "rails on TCP"),
        (Transport::Udp, "rails", "lo,nosuch0", "interface"),
        (Transport::Udp, "rails", &nine, "1 to 8 rails"),
    ] {
        let mut config = Config::new(transport);
        config.set(setting, value).unwrap();
        let error = Domain::new().unwrap().open(&config).unwrap_err().to_string();
        assert!(error.contains(named), "{setting}={value}: {error}");
    }
    let named = Config::loopback(Transport::Udp).at("shm:name").unwrap();
    let mut with_port = Config::default().at("127.0.0.1:7000").unwrap();
    with_port.transport = Transport::Shm;
    for config in [named, with_port] {
        assert!(matches!(Domain::new().unwrap().open(&config), Err(Error::Invalid(_))));
    }
    assert!(matches!(Config::new(Transport::Shm).at("127.0.0.1:7000"), Err(Error::Invalid(_))));
}
