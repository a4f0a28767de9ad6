//! The socket on loopback. The conformance suite covers the reliable device above it.

use std::net::UdpSocket;
use std::os::fd::BorrowedFd;
use std::sync::LazyLock;
use std::time::{self, Duration};
use std::{iter, thread};

use rustix::net::sockopt;

use super::*;

#[derive(Debug, Default)]
struct Seen {
    datagrams: Vec<(Path, Vec<u8>)>,
    unreachable: Vec<Path>,
    marked: usize,
}

impl DatagramSink for Seen {
    fn datagram(&mut self, from: &Path, datagram: &[u8]) {
        self.datagrams.push((*from, datagram.into()));
    }

    fn unreachable(&mut self, to: &Path) {
        self.unreachable.push(*to);
    }

    fn marked(&mut self, _: &[u8]) {
        self.marked += 1;
    }

    fn too_big(&mut self, _: &Path, _: usize) {
        panic!("loopback takes every size");
    }
}

fn config(bind: &str, advertise: &str) -> IpConfig {
    let advertise = Some(SocketAddr::new(advertise.parse().unwrap(), 0));
    IpConfig { bind: bind.parse().ok(), advertise, ..IpConfig::default() }
}

fn port(ip: &str) -> UdpPort {
    UdpPort::bind(&config(ip, ip)).unwrap()
}

fn poll_until(port: &mut UdpPort, is_done: impl Fn(&Seen) -> bool) -> Seen {
    static EPOCH: LazyLock<time::Instant> = LazyLock::new(time::Instant::now);
    let (mut seen, start) = (Seen::default(), time::Instant::now());
    while !is_done(&seen) {
        assert!(start.elapsed() < Duration::from_secs(10), "{} datagrams", seen.datagrams.len());
        port.poll(Instant::ZERO + EPOCH.elapsed(), 64, &mut seen);
        thread::yield_now();
    }
    seen
}

/// Sends bursts, odd sizes and a datagram too large to batch, and checks that each arrives.
fn exchange(from: &mut UdpPort, to: &mut UdpPort) {
    let lens = iter::repeat_n(1000, 70).chain([300, 1000, 1, 40_000]).chain(2..40);
    let sent: Vec<_> = lens.zip(0..).map(|(len, byte)| (from.path(), vec![byte; len])).collect();
    for (_, datagram) in &sent {
        let (front, back) = datagram.split_at(1);
        from.send(&to.path(), &[front.into(), back.into()]).unwrap();
    }
    from.flush();
    assert!(poll_until(to, |seen| seen.datagrams.len() == sent.len()).datagrams == sent);
}

#[test]
fn datagrams_keep_their_bounds_and_their_sender_in_each_family() {
    for ip in ["127.0.0.1", "::1"] {
        let mut dual = UdpPort::bind(&config("::", ip)).unwrap();
        exchange(&mut dual, &mut port(ip));
        exchange(&mut port(ip), &mut dual);
    }
    assert!(!port("127.0.0.1").reaches(&port("::1").path()));
}

#[test]
fn a_port_with_ecn_reports_marks_and_still_hears_errors() {
    for ip in ["127.0.0.1", "::1"] {
        // No router is needed where the sender sets both bits itself.
        let with = |traffic_class| UdpPort::bind(&IpConfig { traffic_class, ..config(ip, ip) });
        let mut to = with(2).unwrap();
        for (class, marks) in [(2, 0), (3, 5)] {
            let mut from = with(class).unwrap();
            (0..5).for_each(|_| from.send(&to.path(), &[View::from(&[7; 100][..])]).unwrap());
            from.flush();
            assert_eq!(poll_until(&mut to, |seen| seen.datagrams.len() == 5).marked, marks, "{ip}");
        }
        let (_deaf, closed) = closed_port(ip);
        to.send(&closed, &[View::from(&[7][..])]).unwrap();
        assert_eq!(poll_until(&mut to, |seen| !seen.unreachable.is_empty()).unreachable, [closed]);
    }
}

/// A socket that is connected elsewhere keeps the port ours, and refuses our datagrams.
fn closed_port(ip: &str) -> (UdpSocket, Path) {
    let deaf = UdpSocket::bind((ip, 0)).unwrap();
    let place = deaf.local_addr().unwrap();
    deaf.connect(place).unwrap();
    (deaf, Path::Ip(place))
}

#[allow(unsafe_code)]
fn descriptor(port: &UdpPort) -> BorrowedFd<'_> {
    // SAFETY: the port keeps it open.
    unsafe { BorrowedFd::borrow_raw(port.socket.raw()) }
}

#[test]
fn a_kernel_that_refuses_to_segment_gets_single_datagrams() {
    let mut sender = port("127.0.0.1");
    // Segmentation needs checksums, so this makes the kernel refuse it.
    sender.socket.set(libc::SOL_SOCKET, libc::SO_NO_CHECK, 1).unwrap();
    exchange(&mut sender, &mut port("127.0.0.1"));
    assert!(!sender.batch.may_segment);
}

#[test]
fn a_closed_port_is_reported_and_costs_other_peers_nothing() {
    for (bind, ip) in [("127.0.0.1", "127.0.0.1"), ("::", "127.0.0.1"), ("::", "::1")] {
        let (_deaf, closed) = closed_port(ip);
        let mut sender = UdpPort::bind(&config(bind, ip)).unwrap();
        sender.send(&closed, &[b"anyone?"[..].into()]).unwrap();
        exchange(&mut sender, &mut port(ip));
        assert_eq!(
            poll_until(&mut sender, |seen| !seen.unreachable.is_empty()).unreachable,
            [closed]
        );
    }
}

/// Plays ping-pong until `a` has made `b` its favourite.
fn befriend(a: &mut UdpPort, b: &mut UdpPort) {
    let rally = |from: &mut UdpPort, to: &mut UdpPort| {
        from.send(&to.path(), &[b"ball"[..].into()]).unwrap();
        from.poll(Instant::ZERO, 1, &mut Seen::default());
        assert_eq!(poll_until(to, |seen| !seen.datagrams.is_empty()).datagrams[0].0, from.path());
    };
    for _ in 0..favourite::STREAK + 10 {
        rally(a, b);
        rally(b, a);
    }
    assert!(a.favourite.is_chosen());
}

#[test]
fn a_favourite_yields_to_bulk_to_other_peers_and_to_a_wait_and_loses_nothing() {
    for (bind, ip) in [("127.0.0.1", "127.0.0.1"), ("::", "127.0.0.1"), ("::", "::1")] {
        let (mut a, mut b) = (UdpPort::bind(&config(bind, ip)).unwrap(), port(ip));
        befriend(&mut a, &mut b);
        let taken = IpConfig { port: a.advertised.port(), ..config(bind, ip) };
        assert!(UdpPort::bind(&taken).is_err());
        exchange(&mut b, &mut a);
        befriend(&mut a, &mut b);
        exchange(&mut port(ip), &mut a);
        befriend(&mut a, &mut b);
        b.send(&a.path(), &[b"last"[..].into()]).unwrap();
        b.flush();
        assert_eq!(a.prepare_wait(), Wait::Ready);
        poll_until(&mut a, |seen| seen.datagrams.len() == 1);
        assert_eq!((a.prepare_wait(), a.favourite.is_chosen()), (Wait::FOREVER, false));
    }
}

#[test]
fn a_favourite_does_not_keep_another_peer_waiting_for_a_coarse_clock() {
    let (mut a, mut b, mut other) = (port("127.0.0.1"), port("127.0.0.1"), port("127.0.0.1"));
    befriend(&mut a, &mut b);
    other.send(&a.path(), &[b"me too"[..].into()]).unwrap();
    other.flush();
    let mut seen = Seen::default();
    let is_heard = (0..1_000_000).any(|_| {
        a.poll(Instant::ZERO, 64, &mut seen);
        !seen.datagrams.is_empty()
    });
    assert!(is_heard);
}

#[test]
fn a_favourite_outlasts_what_it_sent_before_it_had_a_socket() {
    let (mut a, mut b) = (port("127.0.0.1"), port("127.0.0.1"));
    befriend(&mut a, &mut b);
    let peer = b.advertised;
    a.favourite.observe(&Burst { peer, bytes: b"late", segment: 4, is_marked: false });
    a.poll(Instant::ZERO, 1, &mut Seen::default());
    assert!(a.favourite.is_chosen());
}

#[test]
fn a_favourite_trades_bursts_once_they_are_merged() {
    let (mut a, mut b) = (port("127.0.0.1"), port("127.0.0.1"));
    [&mut a, &mut b].into_iter().for_each(|port| port.socket.allow_merging());
    let trade = |from: &mut UdpPort, to: &mut UdpPort| {
        let sent = [1000, 1000, 7].map(|len| (from.path(), vec![len as u8; len]));
        sent.iter().for_each(|(_, bytes)| from.send(&to.path(), &[bytes[..].into()]).unwrap());
        from.flush();
        assert_eq!(poll_until(to, |seen| seen.datagrams.len() == 3).datagrams, sent);
    };
    for _ in 0..favourite::STREAK + 10 {
        trade(&mut a, &mut b);
        trade(&mut b, &mut a);
        a.poll(Instant::ZERO, 1, &mut Seen::default());
    }
    assert!(a.favourite.is_chosen());
    exchange(&mut a, &mut b);
}

#[test]
fn settings_reach_the_socket_and_a_taken_port_is_named() {
    let mut config = IpConfig { traffic_class: 0x28, ..config("127.0.0.1", "192.0.2.7") };
    let first = UdpPort::bind(&config).unwrap();
    assert_eq!(sockopt::ip_tos(descriptor(&first)), Ok(0x28));
    config.port = first.socket.address().unwrap().port();
    assert_eq!(first.path(), Path::Ip(([192, 0, 2, 7], config.port).into()));
    assert!(UdpPort::bind(&config).unwrap_err().to_string().contains("port is in use"));
}
