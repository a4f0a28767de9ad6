//! What only some cards offer, and statuses that concern a whole peer.

use cambric_hal::*;
use cambric_hal_verbs::efa::EfaConfig;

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
