//! What becomes of operations when a real process dies, stops, computes or comes back.

use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::time::{Duration, Instant};

use cambric::{Error, PeerFault, Transport};
use rustix::process::{Pid, Signal, kill_process};

use crate::{IP_TRANSPORTS, client, server};

const SECOND: Duration = Duration::from_secs(1);
const FOR_EVER: Duration = Duration::from_secs(3600);

#[test]
fn a_killed_process_is_reported_with_no_timeout_set() {
    for transport in [Transport::Udp, Transport::Tcp, Transport::Auto] {
        let (server, mut client) = (server(transport, &[]), client(transport));
        client.set_silence_timeout(None);
        let peer = client.insert(server.address);
        client.echo(peer, 8).unwrap();
        client.request(peer, 8, FOR_EVER).unwrap();
        client.assert_no_reply_for(SECOND / 10);
        let start = Instant::now();
        drop(server);
        assert_eq!(client.reply(), Err(PeerFault::Dead.into()), "{transport}");
        println!("{transport}: reported after {:?}", start.elapsed());
    }
}

fn computes_past_the_timeout(transport: Transport) {
    let (server, mut client) = (server(transport, &[]), client(transport));
    let peer = client.insert(server.address);
    client.echo(peer, 8).unwrap();
    client.set_silence_timeout(Some(2 * SECOND));
    client.request(peer, 100_000, 4 * SECOND).unwrap();
    assert_eq!(client.reply(), Ok(()));
}

#[test]
fn a_process_that_computes_is_not_dead_on_udp() {
    computes_past_the_timeout(Transport::Udp);
}

#[test]
fn a_process_that_computes_is_not_dead_on_tcp() {
    computes_past_the_timeout(Transport::Tcp);
}

#[test]
fn a_stopped_process_is_silent_only_with_a_timeout_and_is_reached_once_it_runs() {
    let (server, mut client) = (server(Transport::Udp, &[]), client(Transport::Udp));
    let signal = |signal| kill_process(Pid::from_child(&server.process), signal).unwrap();
    let peer = client.insert(server.address);
    client.set_silence_timeout(None);
    client.echo(peer, 8).unwrap();
    signal(Signal::STOP);
    client.request(peer, 8, SECOND / 2).unwrap();
    client.assert_no_reply_for(SECOND / 2);
    client.set_silence_timeout(Some(SECOND / 4));
    assert_eq!(client.reply(), Err(PeerFault::Silent.into()));
    signal(Signal::CONT);
    client.set_silence_timeout(None);
    assert_eq!(client.echo(peer, 8), Err(PeerFault::Lost.into()));
    assert_eq!(client.echo(peer, 100_000), Ok(()));
}

/// A port that is free, on a loopback address that no other test binds.
fn free_place(transport: Transport) -> String {
    let [_, a, b, c] = (std::process::id() | 1 << 23).to_be_bytes();
    let any = (Ipv4Addr::new(127, a, b, c), 0);
    let bound = match transport {
        Transport::Tcp => TcpListener::bind(any).and_then(|socket| socket.local_addr()),
        _ => UdpSocket::bind(any).and_then(|socket| socket.local_addr()),
    };
    bound.unwrap().to_string()
}

#[test]
fn a_server_that_starts_late_and_then_restarts_is_reached_by_the_same_handle() {
    for transport in IP_TRANSPORTS.into_iter().chain([Transport::Auto]) {
        let (place, mut client) = (free_place(transport), client(transport));
        client.set_silence_timeout(None);
        let peer = client.insert(place.parse().unwrap());
        client.request(peer, 100_000, Duration::ZERO).unwrap();
        client.assert_no_reply_for(SECOND / 10);
        let first = server(transport, &[("BIND", &place), ("ADMIT", "anyone")]);
        assert_eq!(client.reply(), Ok(()), "{transport}");
        drop(first);
        let _second = server(transport, &[("BIND", &place), ("ADMIT", "anyone")]);
        // What was meant for the first may fail, by name.
        if let Err(error) = client.echo(peer, 8) {
            assert!(
                matches!(error, Error::Peer(PeerFault::Restarted | PeerFault::Dead)),
                "{error}"
            );
        }
        assert_eq!(client.echo(peer, 100_000), Ok(()), "{transport}");
    }
}
