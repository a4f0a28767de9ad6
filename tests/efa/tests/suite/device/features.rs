//! What only some cards offer, and statuses that concern a whole peer.

use std::{env, fs};

use cambric_hal::*;
use cambric_hal_verbs::efa::{EfaConfig, cards};
use cambric_tests_verbs::processes::this_test_again;

use super::bench::{End, PEER, on_card, open, until};
use super::flood;

fn with(config: &EfaConfig, change: impl FnOnce(&mut EfaConfig)) -> EfaConfig {
    let mut config = config.clone();
    change(&mut config);
    config
}

/// Two ends with different settings, and a write from the first to the second.
fn writer_and_target(writer: &EfaConfig, target: &EfaConfig) -> (End, End, Transfer) {
    let [mut a, mut b] = [End::new(writer), End::new(target)];
    a.device.open(PEER, &b.device.address()).unwrap();
    b.device.open(PEER, &a.device.address()).unwrap();
    let (local, ours) = a.register(vec![7; 8], Access::empty());
    let (_, theirs) = b.register(vec![0; 8], Access::WRITE);
    let (direction, local) = (Direction::Write { immediate: Some(5) }, local.start());
    let remote = (theirs.remote_key, theirs.remote_address);
    (a, b, Transfer::new(direction, (local, 8, ours.local_key), remote))
}

fn run(end: &mut End, transfer: Transfer) -> Result<(), Error> {
    // SAFETY: the memory lives for ever.
    unsafe { end.device.transfer(PEER, transfer, Token(0)) }?;
    until(|| end.poll().done.contains_key(&0));
    end.seen.done.remove(&0).unwrap()
}

#[test]
fn unsolicited_immediates_use_up_no_receive_and_need_both_ends() {
    on_card(&[("UNSOLICITED", 1)], |plain| {
        let config = with(plain, |config| config.unsolicited = true);
        let (mut a, mut b, write) = writer_and_target(&config, &config);
        assert!(a.device.route(PEER).capabilities.contains(Capabilities::UNSOLICITED_IMMEDIATES));
        let count = 10 * config.receive_depth as usize;
        (0..count).for_each(|_| run(&mut a, write).unwrap());
        assert!(a.send(b"after"));
        until(|| b.poll().packets.len() == 1);
        assert_eq!((&b.seen.immediates, a.seen.not_ready), (&vec![(PEER, 5, 8); count], 0));

        let (mut a, _b, write) = writer_and_target(plain, &config);
        assert!(run(&mut a, write).unwrap_err().to_string().contains("efa-unsolicited"));
    });
}

#[test]
fn wide_entries_carry_packets_of_80_bytes_and_halve_the_depth() {
    on_card(&[("WIDE", 1), ("NOT_READY", 30)], |config| {
        let config = with(config, |config| {
            config.wide_entries = true;
            config.send_depth = 4096;
        });
        let [a, _] = flood(&config);
        assert_eq!((a.device.max_inline(), a.device.has_rings()), (80, config.rings));
    });
}

#[test]
fn a_card_without_a_feature_does_without_unless_order_is_at_stake() {
    on_card(&[], |config| {
        let [a, _] = flood(&with(config, |config| {
            config.wide_entries = true;
            config.unsolicited = true;
        }));
        assert_eq!(a.device.max_inline(), 32);
        assert!(!a.device.route(PEER).capabilities.contains(Capabilities::UNSOLICITED_IMMEDIATES));
        let refusal = open(&with(config, |config| config.in_order_writes = true)).err();
        assert!(matches!(refusal, Some(Error::Unsupported(_))));
    });
}

#[test]
fn in_order_writes_need_device_rdma_which_can_be_switched_off() {
    on_card(&[("IN_ORDER", 1)], |config| {
        assert!(open(&with(config, |config| config.in_order_writes = true)).is_ok());
        let off = with(config, |config| config.device_rdma = false);
        assert!(open(&with(&off, |config| config.in_order_writes = true)).is_err());
        let (mut a, _b, write) = writer_and_target(&off, config);
        let offered = a.device.route(PEER).capabilities;
        assert!(!offered.intersects(Capabilities::READ | Capabilities::WRITE));
        assert!(matches!(run(&mut a, write), Err(Error::Unsupported(_))));
    });
}

#[test]
fn a_target_that_has_dropped_our_handle_is_reported_so_that_hands_are_shaken_again() {
    on_card(&[("CARDS", 2)], |config| {
        let elsewhere = with(config, |config| config.card = Some("efa_1".into()));
        let (mut a, mut b, write) = writer_and_target(config, &elsewhere);
        b.device.close(PEER);
        assert_eq!(run(&mut a, write), Err(PeerFault::Reset.into()));
        until(|| a.poll().down == [(PEER, PeerFault::Reset.into())]);
        a.device.open(PEER, &b.device.address()).unwrap();
        b.device.open(PEER, &a.device.address()).unwrap();
        assert_eq!(run(&mut a, write), Ok(()));
    });
}

#[test]
fn a_card_that_refuses_the_low_latency_class_uses_its_default_one() {
    on_card(&[("FAST_PAIRS_LIMIT", 0)], |config| {
        flood(&with(config, |it| it.low_latency = true));
    });
}

#[test]
fn the_default_card_is_the_fastest_and_then_the_nearest() {
    let Some(mut child) = this_test_again() else {
        let names: Vec<_> = cards().unwrap().into_iter().map(|card| card.name).collect();
        assert_eq!(names, ["efa_2", "efa_1", "efa_3", "efa_0"]);
        let efa = open(&EfaConfig::new(Incarnation::from_seed(0))).unwrap();
        return assert_eq!(efa.card_name(), "efa_2");
    };
    let mut node = 0_u32;
    // SAFETY: `node` is writable, and the child inherits this thread's place on one CPU.
    unsafe {
        let mut here = std::mem::zeroed();
        libc::CPU_SET(libc::sched_getcpu() as usize, &mut here);
        assert_eq!(libc::sched_setaffinity(0, size_of_val(&here), &here), 0);
        assert_eq!(libc::syscall(libc::SYS_getcpu, 0_usize, &raw mut node, 0_usize), 0);
    }
    let sysfs = format!("{}/ranked", env::var("SYSFS_PATH").unwrap());
    for (card, speed, distance) in [(0, 25, 1), (1, 100, 1), (2, 100, 0), (3, 25, 0)] {
        let write = |folder, name, text: String| {
            let folder = format!("{sysfs}/class/infiniband/efa_{card}/{folder}");
            fs::create_dir_all(&folder).and_then(|()| fs::write(format!("{folder}/{name}"), text))
        };
        write("ports/1", "rate", format!("{speed} Gb/sec (4X EDR)\n")).unwrap();
        write("device", "numa_node", format!("{}\n", node + distance)).unwrap();
    }
    let output = child.envs([("SYSFS_PATH", &*sysfs), ("SOFT_EFA_CARDS", "4")]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
