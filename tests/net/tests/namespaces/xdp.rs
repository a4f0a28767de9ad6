//! The `xdp` transport on veths.

use std::fs::{self, DirEntry};
use std::net::UdpSocket;
use std::os::fd::OwnedFd;
use std::thread;
use std::time::Duration;

use cambric::device::xdp::Xdp;
use cambric::memory::System;
use cambric::{Config, Domain, PeerFault, Transport};
use cambric_core::link::Ethernet;
use cambric_hal::{Datagram, Frames, Owner, Path, Wait};
use cambric_tests::{Erased, Fabric, LIMITS};
use cambric_tests_net::{PATIENCE, Server, Station};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::conformance::Hosted;
use crate::hosts::{Host, Site};

fn config(transport: Transport, interface: &str) -> Config {
    let mut config = Config::new(transport);
    config.ip.interface = Some(interface.into());
    config.shared_memory = false;
    config
}

/// Each node has a host of its own, on one bridge. Every third uses the kernel's UDP.
fn on_a_bridge() -> impl Fabric {
    let (switch, mut opener) = (Host::new(), Domain::with_limits(&LIMITS).unwrap());
    switch.ip("link add hub up type bridge");
    let mut count = 0;
    move |node| {
        let host = Host::new();
        count += 1;
        let there = host.path();
        switch
            .ip(&format!("link add to{count} up master hub type veth peer name eth netns {there}"));
        host.ip(&format!("link set eth up\naddress add 10.0.0.{count}/24 dev eth"));
        let transport = if node % 3 == 2 { Transport::Udp } else { Transport::Xdp };
        Erased::new(Hosted(opener.open_device(&config(transport, "eth")).unwrap(), host))
    }
}

mod conformance {
    cambric_tests::conformance_tests!(super::on_a_bridge());
}

#[test]
fn it_reaches_udp_through_a_router_hears_of_its_death_and_leaves_other_ports_alone() {
    let site = Site::new();
    site.hosts[1].enter();
    let server = Server::start(env!("CARGO_BIN_EXE_cambric-net-peer"), &[("TRANSPORT", "udp")]);
    let stranger = UdpSocket::bind("10.0.1.1:0").unwrap();
    site.hosts[0].enter();
    let mut with_shm = config(Transport::Xdp, "rail0");
    with_shm.shared_memory = true;
    let mut client = Station::open(&with_shm);
    client.set_silence_timeout(None);
    let peer = client.insert(server.address);
    [0, 8, 1500, 1 << 20].into_iter().for_each(|len| client.echo(peer, len).unwrap());
    assert_eq!(client.route(peer), "xdp");

    let neighbour = UdpSocket::bind("10.0.0.1:0").unwrap();
    neighbour.set_read_timeout(Some(PATIENCE)).unwrap();
    stranger.send_to(b"for the kernel", neighbour.local_addr().unwrap()).unwrap();
    assert_eq!(neighbour.recv(&mut [0; 64]).unwrap(), 14);

    client.request(peer, 8, PATIENCE).unwrap();
    client.assert_no_reply_for(Duration::from_millis(100));
    drop(server);
    assert_eq!(client.reply(), Err(PeerFault::Dead.into()));
}

#[test]
fn it_finds_a_router_that_is_no_default_or_lies_outside_its_prefix() {
    let alone = "address add 10.0.0.1/32 dev rail0\naddress del 10.0.0.1/24 dev rail0";
    for (address, route) in [("", "10.0.1.0/24"), (alone, "default")] {
        let site = Site::new();
        site.hosts[1].enter();
        let server = Server::start(env!("CARGO_BIN_EXE_cambric-net-peer"), &[("TRANSPORT", "udp")]);
        site.hosts[0].ip(&format!(
            "route del default\n{address}\nroute add {route} via 10.0.0.2 dev rail0 onlink"
        ));
        site.hosts[0].enter();
        let mut client = Station::open(&config(Transport::Xdp, "rail0"));
        let peer = client.insert(server.address);
        client.echo(peer, 8).unwrap();
    }
}

#[test]
fn a_caller_that_never_waits_hears_the_answer_to_its_arp_request() {
    let site = Site::new();
    site.hosts[0].enter();
    let (xdp, place) = Xdp::open(&config(Transport::Xdp, "rail0").ip).unwrap();
    let mut link = Ethernet::new(&System, xdp, &place).unwrap();
    let hears_a_frame = |link: &mut Ethernet<Xdp>| {
        let mut count = 0;
        link.frames_mut().receive(64, |_, _| {
            count += 1;
            Owner::Application
        });
        count > 0
    };
    hears_a_frame(&mut link);
    link.send(&Path::Ip("10.0.1.1:9".parse().unwrap()), &[b"anyone?"[..].into()]).unwrap();
    link.flush();
    let mut polls = (0..1000).inspect(|_| thread::sleep(Duration::from_millis(10)));
    assert!(polls.any(|_| hears_a_frame(&mut link)));
}

#[test]
fn it_serves_on_every_queue_of_a_card() {
    let [near, far] = [Host::new(), Host::new()];
    let (queues, there) = ("numrxqueues 4 numtxqueues 4", far.path());
    near.ip(&format!(
        "link add eth up {queues} type veth peer name eth {queues} netns {there}
         address add 10.0.0.1/24 dev eth"
    ));
    far.ip("link set eth up\naddress add 10.0.0.2/24 dev eth");
    let server = Server::start(
        env!("CARGO_BIN_EXE_cambric-net-peer"),
        &[("TRANSPORT", "xdp"), ("INTERFACE", "eth")],
    );
    near.enter();
    // Each port is hashed to a queue.
    for _ in 0..16 {
        let mut client = Station::open(&config(Transport::Udp, "eth"));
        let peer = client.insert(server.address);
        client.echo(peer, 100_000).unwrap();
    }
}

#[test]
fn a_frame_wakes_a_driver_that_had_long_been_spinning() {
    let site = Site::new();
    site.hosts[1].enter();
    let sender = UdpSocket::bind("10.0.1.1:0").unwrap();
    site.hosts[0].enter();
    let (mut xdp, place) = Xdp::open(&config(Transport::Xdp, "rail0").ip).unwrap();
    let signal = copy_of(xdp.wait_descriptor().unwrap()).unwrap();
    let is_signalled = |time: Duration| {
        let (list, time) = (&mut [PollFd::new(&signal, PollFlags::IN)], time.try_into().unwrap());
        poll(list, Some(&time)).unwrap() == 1
    };
    // The first frame is preceded by ARP, which signals too.
    for _ in 0..3 {
        (0..100_000).for_each(|_| xdp.receive(64, |_, _| Owner::Endpoint));
        assert_eq!(xdp.prepare_wait(), Wait::FOREVER);
        sender.send_to(b"wake up", place.address).unwrap();
        assert!(is_signalled(PATIENCE));
    }
}

fn copy_of(descriptor: i32) -> Option<OwnedFd> {
    let process = pidfd_open(getpid(), PidfdFlags::empty()).unwrap();
    pidfd_getfd(&process, descriptor, PidfdGetfdFlags::empty()).ok()
}

/// What a child holds until it has started its program.
fn copies_of_bpf_links() -> Vec<OwnedFd> {
    let copy = |entry: DirEntry| {
        fs::read_link(entry.path()).ok().filter(|it| it.to_string_lossy().contains("bpf_link"))?;
        copy_of(entry.file_name().to_str()?.parse().ok()?)
    };
    fs::read_dir("/proc/self/fd").unwrap().flatten().filter_map(copy).collect()
}

#[test]
fn it_names_what_keeps_it_from_opening() {
    let site = Site::new();
    site.hosts[0].enter();
    let refusal =
        || Domain::new().unwrap().open(&config(Transport::Xdp, "rail0")).unwrap_err().to_string();
    let first = Station::open(&config(Transport::Xdp, "rail0"));
    assert!(refusal().contains("XDP program already"), "{}", refusal());
    let copies = copies_of_bpf_links();
    assert!(!copies.is_empty());
    drop(first);
    drop(Station::open(&config(Transport::Xdp, "rail0")));
    let admin = CapabilitySet::SYS_ADMIN | CapabilitySet::BPF;
    for (lost, name) in [(admin, "CAP_BPF"), (CapabilitySet::NET_RAW, "CAP_NET_RAW")] {
        let mut own = capabilities(None).unwrap();
        own.effective.remove(lost);
        set_capabilities(None, own).unwrap();
        assert!(refusal().contains(name), "{}", refusal());
    }
}
