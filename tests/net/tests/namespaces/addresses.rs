//! Hosts with several addresses, odd ones, or none, and default settings.
#![allow(unsafe_code)]

use std::process::Command;

use cambric::{Address, Config, Path, PeerFault, Transport};
use cambric_tests_net::{Server, Station};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::hosts::{Host, Site};
use crate::routers::{FORWARD, TRANSPORTS, assert_echoes, pair};

fn first_ip(server: &Server) -> String {
    let Path::Ip(socket) = server.address.identity() else { panic!("{:?}", server.address) };
    socket.ip().to_string()
}

/// Dials from a new endpoint on this thread's host.
#[track_caller]
fn assert_reaches(transport: Transport, address: Address) {
    let mut client = Station::open(&Config::new(transport));
    let peer = client.insert(address);
    assert_echoes(&mut client, peer);
}

#[test]
fn another_host_that_finds_the_port_of_a_private_endpoint_is_refused() {
    let site = Site::new();
    site.hosts[1].enter();
    let mut private = Station::open(&Config::default().at("shm:private").unwrap());
    let address = private.domain.address(private.own.endpoint).unwrap();
    site.hosts[0].enter();
    let mut stranger = Station::open(&Config::default());
    for known in [Address::new(address.identity()), address.public()] {
        let peer = stranger.insert(known);
        assert_eq!(stranger.echo(peer, 8), Err(PeerFault::Uninvited.into()));
    }
    private.domain.poll();
    assert_eq!(private.stats().peers.high_water, 0);
}

#[test]
fn a_bridge_beside_a_default_route_of_ipv6_alone_is_not_put_first() {
    for transport in TRANSPORTS {
        let site = Site::new();
        for (h, host) in site.hosts.iter().enumerate() {
            host.ip(&format!(
                "address del 10.0.{h}.1/24 dev rail0
                 link del rail1
                 route add default via fd00:{h}::2
                 link add docker0 up type bridge
                 link add port up master docker0 type veth peer name container
                 link set container addrgenmode none
                 link set container up
                 address add 172.17.0.1/16 dev docker0"
            ));
        }
        let (server, mut client, peer) = pair(&site, transport, [&[]; 2]);
        assert_eq!(first_ip(&server), "fd00:1::1");
        assert_echoes(&mut client, peer);
    }
}

#[test]
fn any_one_of_a_hosts_addresses_gets_a_peer_through() {
    for (transport, passed) in TRANSPORTS.into_iter().flat_map(|transport| {
        ["ip daddr 10.0.1.1", "ip daddr 10.1.1.1", "ip6 daddr fd00:1::1"].map(|it| (transport, it))
    }) {
        let site = Site::new();
        site.hosts[1].ip("route del default
            route add default via 10.0.1.2 metric 200
            route add default via 10.1.1.2 metric 100");
        site.router.filter(FORWARD, &format!("{passed} accept; iifname {{ to00, to01 }} drop"));
        let (server, ..) = pair(&site, transport, [&[]; 2]);
        assert_eq!(first_ip(&server), "10.1.1.1", "the route with the lower metric");
        assert_reaches(transport, Address::from_bytes(&server.address.to_short_bytes()).unwrap());
    }
}

#[test]
fn a_cable_with_only_link_local_addresses_will_do() {
    for transport in TRANSPORTS {
        let (elsewhere, far, near) = (Host::new(), Host::new(), Host::new());
        for (name, end, host) in [("decoy", 3, &elsewhere), ("wire", 2, &far)] {
            let set_up = |end| {
                format!(
                    "link set {name} addrgenmode none
                     link set {name} up
                     address add fe80::{end}/64 dev {name} nodad"
                )
            };
            near.ip(&format!("link add {name} type veth peer name {name} netns {}", host.path()));
            near.ip(&set_up(end + 10));
            host.ip(&set_up(end));
        }
        let settings = [("TRANSPORT", transport.name()), ("ADMIT", "anyone"), ("PORT", "7000")];
        let bound = [settings[0], settings[1], ("BIND", "[fe80::2%wire]:7001")];
        let servers =
            [settings, bound].map(|it| Server::start(env!("CARGO_BIN_EXE_cambric-net-peer"), &it));
        near.enter();
        for (server, port) in servers.iter().zip(7000..) {
            assert_reaches(transport, server.address);
            assert_reaches(transport, format!("[fe80::2%wire]:{port}").parse().unwrap());
        }
    }
}

#[test]
fn each_address_of_a_name_is_tried() {
    let hosts = format!("{}/hosts-{}", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    std::fs::write(&hosts, "10.0.1.77 server\nfd00:1::1 server\n").unwrap();
    // SAFETY: a new mount namespace changes nothing about descriptors.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.unwrap();
    for arguments in [&["--make-rprivate", "/"][..], &["--bind", &hosts, "/etc/hosts"]] {
        assert!(Command::new("mount").args(arguments).status().unwrap().success());
    }
    std::fs::remove_file(hosts).unwrap();
    for transport in TRANSPORTS {
        let site = Site::new();
        let _server =
            pair(&site, transport, [&[], &[("ADMIT", "anyone"), ("BIND", "server:7000")]]);
        assert_reaches(transport, "server:7000".parse().unwrap());
    }
}
