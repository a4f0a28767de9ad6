//! Huge pages, which only the guest may reserve.

use std::net::Ipv4Addr;
use std::sync::Mutex;
use std::time::Duration;

use cambric::device::rdma::UdConfig;
use cambric::device::{ip::IpConfig, udp::UdpPort};
use cambric::memory::System;
use cambric::{Config, Domain, Match, Options, Transport};
use cambric_core::link::Reliable;
use cambric_hal::{Device, Pages, PeerSlot, View};
use cambric_hal_verbs::infiniband::{Port, Ud};
use cambric_tests_verbs::processes::this_test_again;

use super::super::datagrams::assert_carries;
use super::super::node::{Heard, config, noise, now, until};
use super::shell;

/// Held by a test that changes how many huge pages are reserved.
static RESERVE: Mutex<()> = Mutex::new(());

/// By how many huge pages `work` grows this process, while what it returns lives.
fn huge_pages_for<T>(work: impl FnOnce() -> T) -> usize {
    let kibibytes = || {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let mut words = status.split_whitespace().skip_while(|&word| word != "HugetlbPages:");
        words.nth(1).unwrap().parse::<usize>().unwrap()
    };
    let (before, _kept) = (kibibytes(), work());
    (kibibytes() - before) / 2048
}

/// Has a domain store this many bytes of messages, and finds them whole afterwards.
fn fill_store(bytes: usize) -> Domain {
    let (mut domain, message) = (Domain::new().unwrap(), noise(1, 4000));
    let own = domain.open(&Config::new(Transport::Shm)).unwrap();
    let address = domain.address(own.endpoint).unwrap();
    let peer = domain.insert(own.addresses, &address).unwrap();
    for tag in 0..(bytes / message.len()) as u64 {
        domain.inject(own.endpoint, peer, tag, &message, Options::new()).unwrap();
        let has_come =
            |core: &mut cambric_core::Domain<_>| core.peek(own.endpoint, Match::tag(tag));
        domain.wait_for(Duration::from_secs(40), has_come).unwrap();
    }
    for tag in 0..(bytes / message.len()) as u64 {
        domain.receive(own.endpoint, Match::tag(tag), vec![0; 4000], Options::new()).unwrap();
        assert!(
            domain.wait_completion(own.completions, Duration::ZERO).unwrap().bytes() == message
        );
    }
    domain
}

/// Has a reliable link hold this many bytes for peers that have stopped, and then deliver them.
fn fill_link(bytes: usize) -> Reliable<UdpPort> {
    let open = || {
        let mut ip = IpConfig::default();
        ip.bind = Some(Ipv4Addr::LOCALHOST.into());
        (
            Reliable::new(&System, UdpPort::bind(&ip).unwrap(), &config().link).unwrap(),
            Heard::default(),
        )
    };
    let ((mut link, mut heard), packet) = (open(), noise(2, 8000));
    let (mut peers, mut sent) = (Vec::new(), 0);
    while sent * packet.len() < bytes {
        let (slot, (mut peer, mut peer_heard)) = (PeerSlot(peers.len() as u32), open());
        link.open(slot, &peer.address()).unwrap();
        until(|| {
            link.send(slot, &packet, View::EMPTY, false).is_ok() || {
                link.poll(now(), 64, &mut heard);
                peer.poll(now(), 64, &mut peer_heard);
                false
            }
        });
        sent += 1;
        while sent * packet.len() < bytes && link.send(slot, &packet, View::EMPTY, true).is_ok() {
            sent += 1;
        }
        peers.push((peer, peer_heard));
    }
    until(|| {
        link.poll(now(), 64, &mut heard);
        peers.iter_mut().for_each(|(peer, heard)| peer.poll(now(), 64, heard));
        peers.iter().flat_map(|it| &it.1.packets).filter(|it| **it == packet).count() == sent
    });
    link
}

#[test]
fn the_store_and_the_link_grow_onto_huge_pages_once_large_or_else_onto_base_pages() {
    if let Some(mut command) = this_test_again() {
        let (_turn, output) = (RESERVE.lock(), command.output().unwrap());
        return assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
    let pages = |bytes| [huge_pages_for(|| fill_store(bytes)), huge_pages_for(|| fill_link(bytes))];
    assert_eq!(pages(1_500_000), [0; 2]);
    shell("echo 32 >/proc/sys/vm/nr_hugepages");
    let (small, large) = (pages(200_000), pages(1_500_000));
    shell("echo 0 >/proc/sys/vm/nr_hugepages");
    assert_eq!((small, large), ([0; 2], [1; 2]));
}

#[test]
fn buffers_are_on_huge_pages_once_there_are_some_and_a_fork_needs_no_more() {
    let _turn = RESERVE.lock();
    let port = Port::open(&config().port).unwrap();
    let open = || Ud::new(&port, &UdConfig::default(), &System).unwrap();
    assert_eq!(open().pages(), [Pages::Base; 2]);
    // Tests that run beside this one may take some.
    shell("echo 32 >/proc/sys/vm/nr_hugepages");
    let (mut a, mut b) = (open(), open());
    shell("echo 0 >/proc/sys/vm/nr_hugepages");
    assert_eq!(a.pages(), [Pages::Huge(2 << 20); 2]);
    // SAFETY: the child leaves at once.
    unsafe {
        match libc::fork() {
            0 => libc::_exit(0),
            child => assert!(child > 0 && libc::waitpid(child, &mut 0, 0) == child),
        }
    }
    assert_carries(&mut a, &mut b, 4000);
}
