//! A client on one host and a server process on the other, and what a router does between them.

use std::sync::Mutex;
use std::time::Duration;

use cambric::device::ip;
use cambric::{Config, Error, Peer, PeerFault, Transport};
use cambric_tests_net::{LONGEST, Server, Station};

use crate::hosts::Site;

const SECOND: Duration = Duration::from_secs(1);
pub(crate) const FORWARD: &str = "filter hook forward";
pub(crate) const TRANSPORTS: [Transport; 2] = [Transport::Auto, Transport::Tcp];
type Settings<'a> = &'a [(&'a str, &'a str)];

/// A server on host 1, and a client on host 0 that knows its address. The thread stays on host 0.
pub(crate) fn pair(
    site: &Site,
    transport: Transport,
    settings: [Settings<'_>; 2],
) -> (Server, Station, Peer) {
    site.hosts[1].enter();
    let variables = [&[("TRANSPORT", transport.name())], settings[1]].concat();
    let server = Server::start(env!("CARGO_BIN_EXE_cambric-net-peer"), &variables);
    site.hosts[0].enter();
    let mut config = Config::new(transport);
    settings[0].iter().for_each(|(name, value)| config.set(name, value).unwrap());
    let mut client = Station::open(&config);
    let peer = client.insert(server.address);
    (server, client, peer)
}

#[track_caller]
pub(crate) fn assert_echoes(client: &mut Station, peer: Peer) {
    for len in [0, 8, 1500, 20_000, 1 << 20] {
        assert_eq!(client.echo(peer, len), Ok(()), "{len} bytes");
    }
}

#[test]
fn the_lossy_router_does_lose_single_frames() {
    let site = Site::losing(10);
    let (_server, mut client, peer) = pair(&site, Transport::Udp, [&[]; 2]);
    client.echo(peer, 4 << 20).unwrap();
    let (frames, again) = ((4 << 20) / 1440, client.stats().retransmits);
    assert!((frames / 20..frames).contains(&again), "{again} of {frames} were sent again");
}

#[test]
fn tcp_gets_through_ten_percent_loss() {
    let site = Site::losing(10);
    let (_server, mut client, peer) = pair(&site, Transport::Tcp, [&[]; 2]);
    client.set_silence_timeout(None);
    [8, 20_000, 100_000].into_iter().for_each(|len| client.echo(peer, len).unwrap());
}

#[test]
fn a_partition_delays_until_the_timeout_then_fails_and_heals() {
    for transport in TRANSPORTS {
        let site = Site::new();
        let (_server, mut client, peer) = pair(&site, transport, [&[]; 2]);
        assert_echoes(&mut client, peer);
        site.set_partitioned(true);
        client.request(peer, 1 << 20, Duration::ZERO).unwrap();
        client.assert_no_reply_for(SECOND);
        site.set_partitioned(false);
        assert_eq!(client.reply(), Ok(()), "{transport}");

        site.set_partitioned(true);
        client.set_silence_timeout(Some(SECOND));
        assert_eq!(client.echo(peer, 1 << 20), Err(PeerFault::Silent.into()), "{transport}");
        site.set_partitioned(false);
        client.set_silence_timeout(None);
        assert_eq!(client.echo(peer, 0), Err(PeerFault::Lost.into()), "{transport}");
        assert_echoes(&mut client, peer);
    }
}

#[test]
#[ignore = "it takes a minute: make test-net FILTER='--ignored outage'"]
fn traffic_resumes_soon_after_an_outage_of_a_minute() {
    let resumes = |transport, timeout| {
        let site = Site::new();
        let (_server, mut client, peer) = pair(&site, transport, [&[]; 2]);
        client.set_silence_timeout(timeout);
        client.echo(peer, 8).unwrap();
        // The server would give up a client that owes it an acknowledgement.
        std::thread::sleep(SECOND);
        site.set_partitioned(true);
        client.request(peer, 8, Duration::ZERO).unwrap();
        client.assert_no_reply_for(60 * SECOND);
        site.set_partitioned(false);
        let healed = std::time::Instant::now();
        assert_eq!(client.reply(), Ok(()), "{transport}");
        assert!(healed.elapsed() < 5 * SECOND, "{transport}: {:?}", healed.elapsed());
    };
    std::thread::scope(|scope| {
        for transport in TRANSPORTS {
            for timeout in [None, Some(300 * SECOND)] {
                scope.spawn(move || resumes(transport, timeout));
            }
        }
    });
}

/// TCP's retransmissions come at doubling intervals, so for one of these timeouts or another, none
/// falls between the healing and the timeout.
#[test]
fn a_partition_that_heals_just_before_the_timeout_only_delays() {
    let survives = |timeout: Duration| {
        let site = Site::new();
        let (_server, mut client, peer) = pair(&site, Transport::Tcp, [&[]; 2]);
        client.echo(peer, 8).unwrap();
        client.set_silence_timeout(Some(timeout));
        site.set_partitioned(true);
        client.request(peer, 8, Duration::ZERO).unwrap();
        client.assert_no_reply_for(timeout * 7 / 10);
        site.set_partitioned(false);
        assert_eq!(client.reply(), Ok(()), "{timeout:?}");
    };
    std::thread::scope(|scope| {
        for millis in [2000, 2500, 3200] {
            scope.spawn(move || survives(Duration::from_millis(millis)));
        }
    });
}

#[test]
fn a_killed_process_is_reported_across_the_router_with_no_timeout_set() {
    for transport in TRANSPORTS {
        let site = Site::new();
        let (server, mut client, peer) = pair(&site, transport, [&[]; 2]);
        client.set_silence_timeout(None);
        client.echo(peer, 8).unwrap();
        client.request(peer, 8, 3600 * SECOND).unwrap();
        client.assert_no_reply_for(SECOND / 10);
        drop(server);
        assert_eq!(client.reply(), Err(PeerFault::Dead.into()), "{transport}");
    }
}

#[test]
fn clients_behind_a_nat_reach_a_server_by_its_host_and_port() {
    for transport in TRANSPORTS {
        let site = Site::new();
        site.router.filter("nat hook postrouting", "oifname to10 masquerade random");
        site.hosts[1].ip("route del default");
        let (server, ..) =
            pair(&site, transport, [&[], &[("INTERFACE", "rail0"), ("ADMIT", "anyone")]]);
        // Behind different NATs, two clients may well advertise the same address.
        let mut config = Config::new(transport);
        config.set("advertise", "192.168.0.2:7000").unwrap();
        let mut clients = [0, 1].map(|_| Station::open(&config));
        let peers = clients.each_mut().map(|client| client.insert(server.well_known()));
        for which in [0, 1, 0, 1] {
            assert_echoes(&mut clients[which], peers[which]);
        }
    }
}

#[test]
fn a_server_behind_a_forwarded_port_is_reached_at_the_address_it_advertises() {
    for transport in TRANSPORTS {
        let site = Site::new();
        let rule = "meta l4proto { tcp, udp } th dport 8000 dnat ip to 10.0.1.1:7000";
        site.router.filter("nat hook prerouting", rule);
        let behind = [("PORT", "7000"), ("ADVERTISE", "10.0.0.2:8000")];
        let (server, mut client, peer) = pair(&site, transport, [&[], &behind]);
        assert_eq!(Ok(server.well_known()), "10.0.0.2:8000".parse());
        assert_echoes(&mut client, peer);
    }
}

#[test]
fn a_firewall_need_pass_only_one_port_and_one_traffic_class() {
    for (transport, protocol) in TRANSPORTS.into_iter().zip(["udp", "tcp"]) {
        let site = Site::new();
        let rules =
            ["sport", "dport"].map(|end| format!("ip dscp 46 {protocol} {end} 7000 accept"));
        site.router.filter(FORWARD, &format!("policy drop; {}", rules.join("; ")));
        let server = [("PORT", "7000"), ("TRAFFIC_CLASS", "0xb8")];
        let (_server, mut client, peer) =
            pair(&site, transport, [&[("traffic-class", "184")], &server]);
        (0..100).for_each(|_| client.echo(peer, 8).unwrap());
        assert_echoes(&mut client, peer);
    }
}

#[test]
fn a_narrow_path_works_without_fragments_whether_or_not_the_router_says_so() {
    let fragments = "ip frag-off & 0x3fff != 0 drop; exthdr frag exists drop";
    for (bind, hook, rules) in [
        ("10.0.1.1", "filter hook postrouting", fragments),
        ("fd00:1::1", "filter hook postrouting", fragments),
        ("10.0.1.1", FORWARD, "meta length > 1000 drop"),
    ] {
        let site = Site::new();
        site.router.ip("route replace 10.0.1.0/24 dev to10 mtu lock 1300 metric 0
            route add fd00:1::1/128 dev to10 mtu lock 1300");
        site.router.filter(hook, rules);
        let (_server, mut client, peer) = pair(&site, Transport::Udp, [&[], &[("BIND", bind)]]);
        assert_echoes(&mut client, peer);
    }
}

#[test]
fn bursts_that_the_kernel_keeps_whole_arrive_and_their_loss_is_mended() {
    let site = Site::losing(5);
    site.hosts.iter().for_each(|host| host.ip("link set rail0 gso_max_segs 64"));
    site.router.ip("link set to00 gso_max_segs 64\nlink set to10 gso_max_segs 64");
    let (_server, mut client, peer) = pair(&site, Transport::Udp, [&[]; 2]);
    assert_echoes(&mut client, peer);
    assert_eq!(client.echo(peer, LONGEST), Ok(()));
    assert!(client.stats().retransmits > 0);
}

#[test]
fn a_host_lists_its_interfaces_best_first() {
    let site = Site::new();
    site.hosts[0].ip("link set rail1 mtu 1400
    route del default
    route add default nexthop via 10.1.0.2 nexthop via 10.1.0.3
    address add 10.2.0.1 peer 10.2.0.2 dev rail0");
    let line = |it: ip::Interface| format!("{} {} {}", it.name, it.ip, it.mtu);
    let expected = [
        "rail1 10.1.0.1 1400",
        "rail0 10.0.0.1 1500",
        "rail0 10.2.0.1 1500",
        "rail0 fd00::1 1500",
        "lo 127.0.0.1 65536",
        "lo ::1 65536",
    ];
    assert_eq!(ip::interfaces().into_iter().map(line).collect::<Vec<_>>(), expected);
}

#[test]
fn tcp_works_over_ipv6() {
    let site = Site::new();
    let (_server, mut client, peer) = pair(&site, Transport::Tcp, [&[], &[("BIND", "fd00:1::1")]]);
    assert_echoes(&mut client, peer);
}

struct Journal(Mutex<Vec<String>>);

impl log::Log for Journal {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        self.0.lock().unwrap().push(record.args().to_string());
    }

    fn flush(&self) {}
}

#[test]
fn containers_on_one_host_fall_back_to_udp_and_say_so() {
    static JOURNAL: Journal = Journal(Mutex::new(Vec::new()));
    log::set_logger(&JOURNAL).unwrap();
    log::set_max_level(log::LevelFilter::Info);
    let site = Site::new();
    let (server, mut client, peer) = pair(&site, Transport::Auto, [&[]; 2]);
    assert_echoes(&mut client, peer);
    assert_eq!(client.route(peer), "udp");
    let line = format!("{} is not reached by shared memory", server.address.public());
    let journal = JOURNAL.0.lock().unwrap();
    assert!(journal.iter().any(|logged| logged.starts_with(&line)));
    assert!(journal.iter().all(|logged| !logged.contains("secret=")), "{journal:?}");
}

#[test]
fn either_of_two_rails_may_be_cut() {
    for cut in ["to00", "to01"] {
        let site = Site::new();
        let rails = [("RAILS", "rail0,rail1")];
        let (_server, mut client, peer) = pair(&site, Transport::Auto, [&rails; 2]);
        assert_echoes(&mut client, peer);
        site.router.filter(FORWARD, &format!("iifname {cut} drop"));
        site.hosts[0].enter();
        client.set_silence_timeout(Some(2 * SECOND));
        assert_eq!(client.echo(peer, LONGEST), Err(Error::Peer(PeerFault::Silent)), "{cut}");
        client.set_silence_timeout(None);
        // The server may have to lose a reply before it knows.
        let _ = client.echo(peer, 1 << 20);
        assert_echoes(&mut client, peer);
    }
}
