//! Two hosts and a router between them, each a network namespace that lasts as long as its handle.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::process::{self, Command, Stdio};
use std::sync::Arc;

use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};

thread_local! {
    /// The inode of the namespace that this thread is in, once it has moved.
    static CURRENT: Cell<u64> = const { Cell::new(0) };
}

/// A network namespace.
#[derive(Clone)]
pub(crate) struct Host {
    namespace: Arc<File>,
    inode: u64,
}

impl Host {
    /// Makes a host with no network, and moves this thread there.
    pub(crate) fn new() -> Self {
        // SAFETY: a new network namespace changes nothing about descriptors.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.expect("privileges: run `make test-net`");
        let namespace = File::open("/proc/thread-self/ns/net").unwrap();
        CURRENT.set(namespace.metadata().unwrap().ino());
        Self { namespace: namespace.into(), inode: CURRENT.get() }
    }

    /// Moves this thread, and the processes that it starts from now on, to the host.
    pub(crate) fn enter(&self) -> &Self {
        if CURRENT.replace(self.inode) != self.inode {
            move_into_link_name_space(self.namespace.as_fd(), None).unwrap();
        }
        self
    }

    /// What `ip` calls the host, after `netns`.
    pub(crate) fn path(&self) -> String {
        format!("/proc/{}/fd/{}", process::id(), self.namespace.as_raw_fd())
    }

    fn run(&self, program: &str, arguments: [&str; 2], script: &str) {
        self.enter();
        let mut child =
            Command::new(program).args(arguments).stdin(Stdio::piped()).spawn().unwrap();
        writeln!(child.stdin.take().unwrap(), "{script}").unwrap();
        assert!(child.wait().unwrap().success(), "{program} failed on:\n{script}");
    }

    /// Runs `ip` commands, one a line.
    pub(crate) fn ip(&self, commands: &str) {
        self.run("ip", ["-batch", "-"], commands);
    }

    /// Replaces the host's packet filter with rules on one hook, such as `filter hook input`.
    pub(crate) fn filter(&self, hook: &str, rules: &str) {
        let table = format!("table inet t {{ chain c {{ type {hook} priority 0; {rules}; }}; }}");
        self.run("nft", ["-f", "-"], &format!("flush ruleset\n{table}"));
    }

    fn setting(&self, name: &str) -> File {
        self.enter();
        File::options().write(true).open(format!("/proc/sys/net/{name}")).unwrap()
    }
}

/// Host `h` (0 or 1) has a cable to the router for each rail `r` (0 or 1). Its end is `rail{r}`,
/// at `10.{r}.{h}.1`, and the router's is `to{h}{r}`. Rail 0 also has `fd00:{h}::1`.
pub(crate) struct Site {
    pub(crate) hosts: [Host; 2],
    pub(crate) router: Host,
    forwarding: File,
}

impl Site {
    pub(crate) fn new() -> Self {
        let (router, hosts) = (Host::new(), [Host::new(), Host::new()]);
        for (h, host) in hosts.iter().enumerate() {
            // Otherwise a veth would carry 64 KiB at a time, and loss would take as much.
            let frames = "mtu 1500 gso_max_segs 1";
            let there = host.path();
            let cables = [0, 1].map(|r| {
                format!(
                    "link add to{h}{r} up {frames} type veth peer name rail{r} {frames} netns {there}
                     address add 10.{r}.{h}.2/24 dev to{h}{r}\n"
                )
            });
            router.ip(&format!("{}address add fd00:{h}::2/64 dev to{h}0 nodad", cables.concat()));
            // The kernel's 200 ms would make TCP's tests slow, and no stricter.
            host.ip(&format!(
                "link set lo up
                 link set rail0 up
                 link set rail1 up
                 address add 10.0.{h}.1/24 dev rail0
                 address add 10.1.{h}.1/24 dev rail1
                 address add fd00:{h}::1/64 dev rail0 nodad
                 route add default via 10.0.{h}.2 rto_min 5ms
                 route add 10.1.0.0/16 via 10.1.{h}.2
                 route add fd00::/16 via fd00:{h}::2"
            ));
        }
        router.setting("ipv6/conf/all/forwarding").write_all(b"1").unwrap();
        let site = Self { forwarding: router.setting("ipv4/ip_forward"), hosts, router };
        site.set_partitioned(false);
        site
    }

    /// Has the router drop this share of its packets, at random.
    pub(crate) fn losing(percent: u32) -> Self {
        let site = Self::new();
        if percent > 0 {
            site.router
                .filter("filter hook forward", &format!("numgen random mod 100 < {percent} drop"));
        }
        site
    }

    /// Has the router drop every IPv4 packet without a word, or forward them again.
    pub(crate) fn set_partitioned(&self, is_partitioned: bool) {
        self.forwarding.write_all_at(if is_partitioned { b"0" } else { b"1" }, 0).unwrap();
    }
}
