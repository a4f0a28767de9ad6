//! The EFA device by itself, with no engine above it.

pub(crate) mod bench;
mod features;

use std::time::Duration;

use bench::{End, PEER, bytes, on_card, open, until};
use cambric_hal::*;
use cambric_hal_verbs::efa::EfaConfig;
use cambric_tests_efa::order::pattern;

const OTHER: PeerSlot = PeerSlot(0);

pub(crate) fn somewhere(host: u8, qpn: u16) -> Address {
    let gid = [0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, host, 0];
    Address::new(Path::Efa { gid, qpn }).with_incarnation(Incarnation::new(1))
}

/// Sends packets of many sizes through small queues, and checks that each arrives once.
pub(crate) fn flood(config: &EfaConfig) -> [End; 2] {
    let [mut a, mut b] = End::pair(config);
    let len = |seed| [8, 19, 32, 33, 80, 81, 8928][seed as usize % 7];
    let mut sent: Vec<_> = (1..=700).map(|seed| (Some(PEER), pattern(seed, len(seed)))).collect();
    let mut unsent = sent.iter().peekable();
    until(|| {
        while unsent.next_if(|(_, packet)| a.send(packet)).is_some() {}
        a.poll();
        b.poll().packets.len() >= sent.len()
    });
    a.settle();
    assert_ne!(b.poll().packets, sent, "the card is meant to reorder");
    sent.sort();
    b.seen.packets.sort();
    assert_eq!(b.seen.packets, sent);
    [a, b]
}

#[test]
fn packets_arrive_once_despite_reordering_and_refusals() {
    on_card(&[("NOT_READY", 50)], |config| {
        let [a, _] = flood(config);
        assert!(a.seen.not_ready > 0);
        assert_eq!(a.device.has_rings(), config.rings);
    });
}

#[test]
fn an_older_rdma_core_gets_verbs_calls() {
    on_card(&[("RINGS", 0)], |config| assert!(!flood(config)[0].device.has_rings()));
}

#[test]
fn the_first_generation_gets_verbs_calls_and_naps() {
    on_card(&[("GENERATION", 0), ("INTERRUPTS", 0), ("READ", 0), ("WRITE", 0)], |config| {
        let [mut a, _] = flood(config);
        assert_eq!((a.device.has_rings(), a.device.wait_descriptor()), (false, None));
        assert!(matches!(a.device.prepare_wait(), Wait::Until(time) if time < Instant::NEVER));
        let route = a.device.route(PEER);
        assert_eq!(
            route.capabilities,
            Capabilities::FOREIGN_PEERS | Capabilities::LENDS_REGISTERED
        );
        assert_eq!((route.max_packet, route.device_version), (8928, 0xefa0));
        a.register(vec![0; 8], Access::all());
    });
}

#[test]
fn an_endpoint_reaches_itself() {
    on_card(&[], |config| {
        let mut end = End::new(config);
        end.device.open(PEER, &end.device.address()).unwrap();
        assert!(end.send(b"me"));
        until(|| end.poll().packets == [(Some(PEER), b"me".to_vec())]);
    });
}

#[test]
fn a_sender_is_unidentified_until_it_has_a_slot() {
    on_card(&[("CARDS", 2)], |config| {
        let mut elsewhere = config.clone();
        elsewhere.card = Some("efa_1".into());
        let [mut a, mut b] = [End::new(config), End::new(&elsewhere)];
        assert_eq!([a.device.card_name(), b.device.card_name()], ["efa_0", "efa_1"]);
        a.device.open(PEER, &b.device.address()).unwrap();
        assert!(a.send(b"1"));
        until(|| b.poll().packets == [(None, b"1".to_vec())]);
        // This one arrives before the address handle is made, and is polled after.
        assert!(a.send(b"2"));
        a.settle();
        b.device.open(OTHER, &a.device.address()).unwrap();
        until(|| b.poll().packets[1..] == [(Some(OTHER), b"2".to_vec())]);
        assert!(matches!(b.device.open(PEER, &a.device.address()), Err(Error::Busy(_))));
    });
}

#[test]
fn address_handles_are_shared_and_counted() {
    on_card(&[("MAX_HANDLES", 2)], |config| {
        let [mut a, mut b] = [End::new(config), End::new(config)];
        for slot in 0..50 {
            a.device.open(PeerSlot(slot), &somewhere(7, slot as u16)).unwrap();
        }
        b.device.open(PEER, &somewhere(7, 0)).unwrap();
        b.device.open(OTHER, &somewhere(8, 0)).unwrap();
        (0..50).for_each(|slot| a.device.close(PeerSlot(slot)));
        assert!(matches!(a.device.open(PEER, &somewhere(9, 0)), Err(Error::Limit(_))));
        b.device.close(PEER);
        a.device.open(PEER, &somewhere(9, 0)).unwrap();
    });
}

#[test]
fn a_closed_slot_keeps_its_handle_until_its_packets_have_left() {
    on_card(&[], |config| {
        let [mut a, mut b] = [End::new(config), End::new(config)];
        a.device.open(PEER, &b.device.address()).unwrap();
        a.device.send(PEER, b"last", View::EMPTY, true).unwrap();
        a.device.close(PEER);
        a.device.open(PEER, &somewhere(7, 0)).unwrap();
        until(|| a.poll().down.is_empty() && b.poll().packets.len() == 1);
        assert!(a.device.is_settled(PEER));
    });
}

#[test]
fn bad_settings_and_addresses_are_named() {
    on_card(&[], |config| {
        let refusal = |change: fn(&mut EfaConfig)| {
            let mut config = config.clone();
            change(&mut config);
            open(&config).err().expect("it is refused").to_string()
        };
        assert!(refusal(|config| config.card = Some("efa_9".into())).contains("no EFA card has"));
        assert!(refusal(|config| config.send_depth = 0).contains("depth"));
        assert!(
            refusal(|config| config.incarnation = Incarnation::new(!0).unwrap())
                .contains("top bit")
        );

        let mut end = End::new(config);
        let foreign = Address::new(Path::Efa { gid: [1; 16], qpn: 0 });
        let mut dial = |slot, address| end.device.open(PeerSlot(slot), &address).unwrap_err();
        assert!(dial(0, foreign).to_string().contains("incarnation"));
        assert_eq!(
            dial(0, foreign.with_incarnation(Incarnation::new(1))),
            PeerFault::Unreachable.into()
        );
        assert_eq!(dial(0, Address::new(Path::Node(1))), PeerFault::Unreachable.into());
        assert!(matches!(dial(config.max_peers, somewhere(7, 0)), Error::Limit(_)));
    });
}

#[test]
fn depths_are_cut_to_the_cards_and_the_low_latency_class_works() {
    on_card(&[], |config| {
        let mut config = config.clone();
        (config.send_depth, config.receive_depth, config.low_latency) = (5000, 3, true);
        flood(&config);
    });
}

#[test]
fn a_probe_finds_a_dead_peer_after_its_last_packets() {
    on_card(&[], |config| {
        let [mut a, mut b] = End::pair(config);
        a.device.probe(PEER);
        a.settle();
        assert!(b.send(b"bye"));
        b.settle();
        drop(b);
        a.seen.is_full = true;
        a.device.probe(PEER);
        until(|| {
            a.poll().down.is_empty() && !a.send(b"?") && a.device.prepare_wait() == Wait::FOREVER
        });
        a.seen.is_full = false;
        until(|| a.poll().down == [(PEER, PeerFault::Dead.into())]);
        assert_eq!(a.seen.packets, [(Some(PEER), b"bye".to_vec())]);
    });
}

#[test]
fn nobody_an_absent_host_and_another_job_are_unreachable() {
    on_card(&[], |config| {
        let mut keyed = config.clone();
        keyed.key = [1; 16];
        let [mut a, other_job] = [End::new(config), flood(&keyed).into_iter().next().unwrap()];
        for address in [somewhere(7, 0), somewhere(255, 0), other_job.device.address()] {
            a.device.open(PEER, &address).unwrap();
            assert!(a.send(b"1") && a.send(b"2"));
            until(|| !a.poll().down.is_empty());
            assert_eq!(std::mem::take(&mut a.seen.down), [(PEER, PeerFault::Unreachable.into())]);
        }
    });
}

#[test]
fn packets_to_an_earlier_incarnation_do_not_take_the_next_down() {
    on_card(&[], |config| {
        let [mut a, b] = End::pair(config);
        let old = b.device.address();
        drop(b);
        let mut b = End::new(config);
        assert_eq!(b.device.address().identity(), old.identity());
        assert!(a.send(b"old"));
        a.device.open(PEER, &b.device.address()).unwrap();
        assert!(a.send(b"new"));
        a.settle();
        until(|| b.poll().packets == [(None, b"new".to_vec())]);
    });
}

/// Sends to a peer that takes nothing until the sender is refused. Returns how many it sent.
fn stall(a: &mut End, b: &mut End) -> usize {
    let mut sent = 0;
    b.seen.is_full = true;
    until(|| {
        sent += usize::from(a.send(b"more"));
        b.poll();
        a.poll().not_ready > 0
    });
    sent
}

#[test]
fn a_full_receiver_holds_back_its_sender_and_nobody_else() {
    on_card(&[], |config| {
        let ([mut a, mut b], mut c) = (End::pair(config), End::new(config));
        let mut sent = stall(&mut a, &mut b);
        sent += (0..99).filter(|_| a.send(b"more")).count();
        a.device.open(OTHER, &c.device.address()).unwrap();
        a.device.send(OTHER, b"through", View::EMPTY, false).unwrap();
        until(|| c.poll().packets.len() == 1);
        until(|| b.poll().packets.is_empty() && b.device.prepare_wait() == Wait::FOREVER);
        b.seen.is_full = false;
        until(|| a.poll().down.is_empty() && b.poll().packets.len() == sent);
        a.settle();
    });
}

#[test]
fn a_sender_that_never_polls_goes_on_and_is_told_of_the_room() {
    on_card(&[], |config| {
        let mut config = config.clone();
        // A refusal would need a poll.
        config.receive_depth = 256;
        let [mut a, mut b] = End::pair(&config);
        let count = 4 * config.send_depth as usize;
        (0..count).for_each(|_| until(|| a.send(b"packet")));
        assert_eq!(a.device.prepare_wait(), Wait::Ready);
        until(|| b.poll().packets.len() == count);
        a.settle();
    });
}

#[test]
fn refused_packets_survive_a_word_to_another_incarnation() {
    on_card(&[], |config| {
        let [mut a, mut b] = End::pair(config);
        let sent = stall(&mut a, &mut b);
        let address = b.device.address();
        a.device.open(PEER, &address.with_incarnation(Incarnation::new(1))).unwrap();
        a.send(b"stale");
        a.device.open(PEER, &address).unwrap();
        b.seen.is_full = false;
        until(|| a.poll().down.is_empty() && b.poll().packets.len() == sent);
        a.settle();
    });
}

#[test]
fn without_retries_a_refusal_takes_the_peer_down() {
    on_card(&[], |config| {
        let [mut a, mut b] = End::pair(config);
        let mut policy = Policy::DEFAULT;
        policy.retry_not_ready = false;
        a.device.set_policy(policy);
        stall(&mut a, &mut b);
        until(|| a.poll().down == [(PEER, PeerFault::NotReady.into())]);
    });
}

#[test]
fn a_recalled_payload_is_let_go_and_still_arrives() {
    on_card(&[], |config| {
        let [mut a, mut b] = End::pair(config);
        let (payload, keys) = a.register(pattern(1, 5000), Access::empty());
        (0..config.receive_depth)
            .for_each(|_| until(|| a.poll().down.is_empty() && a.send(b"fill")));
        a.settle();
        // SAFETY: the payload lives for ever.
        let lent = unsafe { a.device.lend(PEER, b"head", payload, Some(keys.local_key), Token(1)) };
        assert_eq!(lent, Ok(Lent::Held));
        until(|| a.poll().not_ready > 2);
        assert!(a.seen.done.is_empty());
        a.device.recall(PEER, Token(1));
        until(|| a.poll().done.contains_key(&1));
        a.device.deregister(keys.local_key);
        let whole = (Some(PEER), [b"head", &pattern(1, 5000)[..]].concat());
        until(|| a.poll().down.is_empty() && b.poll().packets.contains(&whole));
    });
}

#[test]
fn reads_and_writes_obey_keys_and_a_refusal_spares_the_peer() {
    on_card(&[], |config| {
        const LEN: usize = 200_000;
        let [mut a, mut b] = End::pair(config);
        let (local, ours) = a.register(pattern(1, LEN as u64), Access::empty());
        let (source, readable) = b.register(pattern(2, LEN as u64), Access::READ);
        let (target, writable) = b.register(vec![0; LEN], Access::WRITE);
        let mut token = 0;
        let mut run = |direction, Registration { remote_key, remote_address, .. }| {
            let (start, len, local_key) = (local.start(), LEN, ours.local_key);
            let transfer =
                Transfer::new(direction, (start, len, local_key), (remote_key, remote_address));
            token += 1;
            // SAFETY: the memory lives for ever.
            unsafe { a.device.transfer(PEER, transfer, Token(token)) }.unwrap();
            until(|| a.poll().done.contains_key(&token));
            a.seen.done[&token]
        };
        let (write, refused) = (Direction::Write { immediate: None }, Err(AccessFault::Key.into()));
        assert_eq!(run(write, readable), refused);
        assert_eq!(run(Direction::Read, writable), refused);
        let beyond = Registration::new(0, (writable.remote_key, writable.remote_address + 1));
        assert_eq!(run(write, beyond), refused);
        assert_eq!(run(write, writable), Ok(()));
        assert_eq!(bytes(target), pattern(1, LEN as u64));
        assert_eq!(run(Direction::Read, readable), Ok(()));
        assert_eq!(run(Direction::Write { immediate: Some(0x0102_0304) }, writable), Ok(()));
        until(|| b.poll().immediates == [(PEER, 0x0102_0304, LEN)]);
        assert_eq!(bytes(target), bytes(source));
        b.device.deregister(readable.local_key);
        assert_eq!(run(Direction::Read, readable), refused);
        assert!(a.seen.down.is_empty());
    });
}

#[test]
fn a_sleeper_is_woken_every_time_and_only_then() {
    on_card(&[], |config| {
        let [mut a, mut b] = End::pair(config);
        // The doorbell counts interrupts in two bits.
        for round in 1..=9 {
            assert_eq!(b.device.prepare_wait(), Wait::FOREVER);
            assert!(!b.signals(Duration::from_millis(2)));
            assert!(a.send(b"wake"));
            assert!(b.signals(Duration::from_secs(20)));
            assert_eq!(b.poll().packets.len(), round);
            a.settle();
        }
        assert!(a.send(b"early"));
        until(|| b.device.prepare_wait() == Wait::Ready);
    });
}

#[test]
fn a_forked_child_that_uses_and_drops_a_device_leaves_the_rings_alone() {
    on_card(&[], |config| {
        let [mut a, mut b] = End::pair(config);
        a.device.send(PEER, b"batched", View::EMPTY, true).unwrap();
        let mut status = -1;
        // SAFETY: the child uses only the device, and leaves without returning.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                let is_refused =
                    !a.send(b"child") && a.device.open(OTHER, &somewhere(2, 1)).is_err();
                let is_down = matches!(a.poll().down[..], [(PEER, Error::Unsupported(_))]);
                let may_sleep = a.device.prepare_wait() == Wait::FOREVER;
                drop(a);
                libc::_exit(i32::from(!(is_refused && is_down && may_sleep)));
            }
            libc::waitpid(child, &mut status, 0);
        }
        assert_eq!(status, 0);
        a.settle();
        until(|| b.poll().packets == [(Some(PEER), b"batched".to_vec())]);
    });
}
