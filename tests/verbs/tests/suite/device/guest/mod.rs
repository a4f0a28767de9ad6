//! What can be shown only by changing the machine. Each test makes its own Soft-RoCE device, on
//! an interface that leads nowhere.

mod huge_pages;

use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::process::Command;
use std::time::Duration;

use cambric::device::rdma::{Fabric, PortConfig, Rdma, RelaxedOrdering, ports};
use cambric_hal::{Access, Address, Datagram, Device, Dmabuf, Memory, Path, Rdma as _, Wait};
use cambric_tests_verbs::processes::this_test_again;

use super::datagrams::{Inbox, assert_carries, small};
use super::node::{DIALLED, Node, config, is_readable, now, until};

fn shell(script: &str) {
    assert!(std::path::Path::new("/run/job/script").exists(), "this is not the QEMU guest");
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

/// The kernel changes a GID table some time after the interface's addresses.
fn gid_index(device: &str, ip: &str) -> Option<u8> {
    let mut all = ports().unwrap().into_iter();
    let found = all.find(|info| info.device == device && info.gid.to_string().ends_with(ip));
    found.map(|info| info.gid_index)
}

/// Makes the device `name`, and chooses its GID for `address`.
fn new_device(name: &str, address: &str) -> PortConfig {
    shell(&format!(
        "ip link add {name} type dummy; ip address add {address} dev {name}
         ip link set {name} up; rdma link add {name} type rxe netdev {name}"
    ));
    let (ip, mut port) = (address.split('/').next().unwrap(), PortConfig::default());
    port.choice.device = Some(name.to_owned());
    until(|| {
        port.choice.gid_index = gid_index(name, ip);
        port.choice.gid_index.is_some()
    });
    port
}

fn ipv4_path(ip: [u8; 4]) -> Path {
    Path::Verbs { gid: Ipv4Addr::from(ip).to_ipv6_mapped().octets(), lid: 0, qpn: 99 }
}

#[test]
fn the_ipv4_gid_is_found_and_preferred() {
    let all = ports().unwrap();
    let best = "rxe0".parse::<cambric::device::rdma::PortChoice>().unwrap().pick(&all).unwrap();
    assert_eq!(best.to_string(), "rxe0/1/1 RoceV2 ::ffff:192.0.2.1 mtu 4096 active");
    assert_eq!((best.fabric, best.lid, &best.pci_address), (Fabric::RoceV2, 0, &None));
}

#[test]
fn roce_gets_its_usual_traffic_class_and_relaxed_ordering_is_only_a_hint() {
    let (mut a, mut b) = Node::pair(|config| config.port.relaxed_ordering = RelaxedOrdering::On);
    let chosen = a.device.port_config();
    assert_eq!((chosen.traffic_class, chosen.partition_index), (106, 0));
    assert!(a.device.port().speed > 0);
    a.connect(DIALLED, &mut b).unwrap();

    let mut marked = config();
    marked.port.default_dscp = Some(46);
    assert_eq!(Node::new(&marked).device.port_config().traffic_class, 186);
}

#[test]
fn an_ipv6_gid_carries_datagrams() {
    let port = new_device("six", "2001:db8::1/64");
    let (mut a, mut b) = (small(&port), small(&port));
    assert_eq!(a.limits().max_datagram, 1024);
    assert_carries(&mut a, &mut b, 1024);
    assert!(!a.reaches(&ipv4_path([192, 0, 2, 1])));
}

#[test]
fn more_ports_than_address_handles_are_reached_and_a_missing_route_is_reported() {
    let port = new_device("many", "198.51.100.1/24");
    let (mut a, mut b, mut inbox) = (small(&port), small(&port), Inbox::default());
    for host in 2..120 {
        until(|| a.send(&ipv4_path([198, 51, 100, host]), &[b"lost"[..].into()]).is_ok());
        if host % 40 == 0 {
            assert_carries(&mut a, &mut b, 100);
        }
    }
    shell("ip link set many arp on");
    let nowhere = ipv4_path([198, 51, 100, 200]);
    until(|| a.send(&nowhere, &[b"lost"[..].into()]).is_ok());
    a.poll(now(), 8, &mut inbox);
    assert_eq!(inbox.unreachable, [nowhere]);
}

#[test]
fn a_queue_pair_recovers_when_its_address_goes_and_returns_elsewhere() {
    let port = new_device("flap", "203.0.113.129/25");
    let (mut a, mut b, mut inbox) = (small(&port), small(&port), Inbox::default());
    assert_carries(&mut a, &mut b, 10);
    shell("ip address flush dev flap");
    until(|| gid_index("flap", "203.0.113.129").is_none());
    // Without a route this send fails, which stops the queue pair.
    a.send(&b.path(), &[b"lost"[..].into()]).unwrap();
    a.flush();
    shell("sleep 0.3; ip address add 203.0.113.129/25 dev flap");
    until(|| gid_index("flap", "203.0.113.129").is_some());
    assert_eq!(a.prepare_wait(), Wait::Ready);
    [&mut a, &mut b].iter_mut().for_each(|pair| pair.poll(now(), 8, &mut inbox));
    assert_carries(&mut a, &mut b, 11);
    assert_carries(&mut b, &mut a, 12);
}

#[test]
fn a_replaced_address_fails_the_device_which_then_lets_sleepers_sleep() {
    let mut settings = config();
    settings.port = new_device("moved", "203.0.113.1/25");
    let mut node = Node::new(&settings);
    let address = Address::new(ipv4_path([203, 0, 113, 9]));
    assert_ne!(node.poll().device.prepare_wait(), Wait::Ready);
    shell("ip -4 address flush dev moved");
    until(|| gid_index("moved", "203.0.113.1").is_none());
    // A poll looks for events only if it has not for a while.
    shell("ip address add 203.0.113.2/25 dev moved; sleep 0.3");
    until(|| gid_index("moved", "203.0.113.2").is_some());
    let cause = node.poll().device.open(DIALLED, &address).unwrap_err();
    assert!(cause.to_string().contains("address changed"), "{cause}");

    assert_eq!(node.poll().device.prepare_wait(), Wait::FOREVER);
    shell("ip address add 203.0.113.3/25 dev moved");
    assert!(!is_readable(node.device.wait_descriptor().unwrap(), Duration::from_millis(200)));
}

#[test]
fn missing_permission_and_locked_memory_are_named() {
    if let Some(mut child) = this_test_again() {
        let status = child.status().unwrap();
        return assert!(status.success());
    }
    let complaint = || Rdma::new(&config()).err().unwrap().to_string();
    shell("chmod 600 /dev/infiniband/uverbs*");
    // That another device can be opened does not hide the cause.
    new_device("public", "2001:db8:1::1/64");
    let mut node = Node::new(&config());
    let limit = libc::rlimit { rlim_cur: 1 << 16, rlim_max: 1 << 16 };
    // SAFETY: `limit` is readable, and this process runs only this test.
    unsafe {
        assert_eq!((libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit), libc::setuid(65534)), (0, 0))
    };
    assert!(complaint().contains("/dev/infiniband/uverbs"), "{}", complaint());
    let refusal = node.try_register(vec![0; 1 << 20], Access::empty()).err().unwrap();
    assert!(refusal.to_string().contains("ulimit -l"), "{refusal}");
}

#[test]
fn a_device_without_dmabufs_says_so() {
    let file = std::fs::File::open("/dev/zero").unwrap();
    let start = std::ptr::NonNull::without_provenance(0x10_0000.try_into().unwrap());
    let (mut node, mut memory) =
        (Node::new(&config()), Memory::new(start, 4096, true, Access::all()));
    for (offset, complaint) in [(0, "cannot register a dmabuf"), (1, "in its page")] {
        memory.dmabuf = Some(Dmabuf { descriptor: file.as_raw_fd(), offset });
        // SAFETY: no work names the range.
        let refusal = unsafe { node.device.register(memory) }.unwrap_err();
        assert!(refusal.to_string().contains(complaint), "{refusal}");
    }
}
