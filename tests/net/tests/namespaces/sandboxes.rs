//! Containers, and processes that are denied a part of the system. `auto` uses what is left.
#![allow(unsafe_code)]

use std::process::Command;

use cambric::{Config, Transport};
use cambric_tests_net::{Server, Station};
use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};

use crate::hosts::{Host, Site};
use crate::routers::{assert_echoes, pair};

const PEER: &str = env!("CARGO_BIN_EXE_cambric-net-peer");

/// The route from a new endpoint on this thread.
fn route_to(server: &Server, transport: Transport) -> &'static str {
    let mut client = Station::open(&Config::new(transport));
    let peer = client.insert(server.address);
    assert_echoes(&mut client, peer);
    client.route(peer)
}

/// Fails a system call, or only those with this first argument, in this thread and its children.
fn deny(call: libc::c_long, argument: Option<i32>) {
    let step = |code: u32, k: u32, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let load = |offset| step(BPF_LD | BPF_W | BPF_ABS, offset, 0);
    let mut steps = [
        load(0),
        step(BPF_JMP | BPF_JEQ, call as u32, 3),
        load(16),
        step(BPF_JMP | BPF_JEQ, argument.unwrap_or(0) as u32, argument.is_some().into()),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the kernel copies the program.
    let status =
        unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) };
    assert_eq!(status, 0);
}

#[test]
fn containers_with_their_own_process_ids_share_memory() {
    Host::new().ip("link set lo up");
    for transport in [Transport::Shm, Transport::Auto] {
        let mut command = Command::new("/usr/bin/unshare");
        command.args(["--pid", "--kill-child", PEER]);
        let server = Server::start_by(command, &[("TRANSPORT", transport.name())]);
        assert_eq!(route_to(&server, transport), "shm");
    }
}

#[test]
fn a_host_with_not_even_loopback_has_shared_memory() {
    let _host = Host::new();
    assert_eq!(route_to(&Server::start(PEER, &[]), Transport::Auto), "shm");
}

#[test]
fn auto_does_without_what_is_denied() {
    let socket = |family| (libc::SYS_socket, Some(family));
    for (denied, route) in [
        (vec![(libc::SYS_memfd_create, None)], "udp"),
        (vec![socket(libc::AF_UNIX)], "udp"),
        (vec![socket(libc::AF_INET6)], "shm"),
        (vec![socket(libc::AF_INET), socket(libc::AF_INET6)], "shm"),
    ] {
        let sandboxed = std::thread::spawn(move || {
            Host::new().ip("link set lo up");
            let free = Server::start(PEER, &[]);
            denied.into_iter().for_each(|(call, argument)| deny(call, argument));
            [free, Server::start(PEER, &[])].map(|server| route_to(&server, Transport::Auto))
        });
        assert_eq!(sandboxed.join().unwrap(), [route; 2]);
    }
}

#[test]
fn without_netlink_another_host_still_gets_through() {
    let site = Site::new();
    site.router.filter("filter hook forward", "meta nfproto ipv6 drop");
    deny(libc::SYS_socket, Some(libc::AF_NETLINK));
    let (server, mut client, peer) = pair(&site, Transport::Auto, [&[]; 2]);
    assert!(server.address.to_string().contains("[fd00:1::1]"), "{:?}", server.address);
    assert_echoes(&mut client, peer);
}
