//! Accesses that finish while their target is not polled, so that only its NIC can have served them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cambric::{
    Access, Buffer, Config, Error, KeyChoice, Match, Options, RegionOptions, RemoteRegion,
};
use cambric_tests::{Rig, assert_pattern, linux, pattern};

use crate::choice::{await_route, remote_auto};

/// The rig's domains watch no memory, so short accesses go through bounce buffers.
pub fn a_window_is_served_by_the_nic_and_its_pages_can_be_used_again(rdma: &Config) {
    const LEN: usize = 300_000;
    let rig = Rig::new(linux(remote_auto(rdma)));
    let [a, b] = rig.nodes();
    let memory: Arc<[AtomicU64]> = (0..LEN / 8 + 1).map(|_| 0.into()).collect();
    let (options, plain) = (RegionOptions::new(Access::all()), Options::new());
    let region = b.domain().register(memory.clone(), options).unwrap();
    let exchange = || {
        a.deliver(&b, 8);
        b.deliver(&a, 8);
    };
    await_route(&rig, [(&a, a.peer(&b)), (&b, b.peer(&a))], rdma.transport.name(), exchange);
    for round in 1..=3_u64 {
        b.pause(false);
        // What lets `a` connect to the card is ahead of the answer.
        exchange();
        rig.settle();
        b.pause(true);
        let window = b.domain().window(region, 8..8 + LEN, options).unwrap();
        let remote = b.describe(window);
        for len in [8, 60_000, LEN] {
            a.outcome(a.write(&b, (&remote, 0), pattern(round, len).into(), plain)).unwrap();
            let read = a.outcome(a.read(&b, (&remote, 0), vec![0; len].into(), plain));
            assert_pattern(read.unwrap().bytes(), round, len);
        }
        a.inject_write(&b, (&remote, 0), &round.to_ne_bytes(), plain).unwrap();
        rig.until_true("the injected write", || memory[1].load(Relaxed) == round);

        b.domain().revoke(window).unwrap();
        let late = a.outcome(a.write(&b, (&remote, 0), Buffer::from(vec![9; 8]), plain));
        assert!(matches!(late, Err(Error::Access(_))), "{late:?}");
        assert_eq!([0, 1].map(|word| memory[word].load(Relaxed)), [0, round]);
    }
}

/// A card may give the second window the key of the first.
pub fn a_revoked_window_does_not_reach_the_next_one_on_its_pages(rdma: &Config) {
    let rig = Rig::new(linux(rdma.clone()));
    let [a, b] = rig.nodes();
    let (region, _) = b.expose(vec![0; 8]);
    let open = || {
        let window = b.domain().window(region, 0..8, RegionOptions::new(Access::all())).unwrap();
        (window, b.describe(window))
    };
    let write =
        |remote, byte| a.outcome(a.write(&b, (remote, 0), vec![byte; 8].into(), Options::new()));
    let (window, first) = open();
    write(&first, 1).unwrap();
    b.domain().revoke(window).unwrap();
    let (_, second) = open();
    write(&second, 2).unwrap();

    let late = write(&first, 3);
    assert!(matches!(late, Err(Error::Access(_))), "{late:?}");
    assert_eq!(b.contents(region), [2; 8]);
}

/// As in libfabric, the peer has only a key and the virtual address. Under `auto` that key passes
/// through a `NearFar`.
pub fn a_revoked_key_of_the_devices_does_not_reach_the_next_region_on_its_pages(rdma: &Config) {
    // On EFA, either of these rules out stock peers.
    let (mut keyed, mut auto) = (rdma.clone(), remote_auto(rdma));
    keyed.set("key", "sesame").unwrap();
    auto.efa.stock_peers = false;
    for config in [keyed, auto] {
        let rig = Rig::new(linux(config));
        let [a, b] = rig.nodes();
        let ends = [(&a, a.peer(&b)), (&b, b.peer(&a))];
        await_route(&rig, ends, rdma.transport.name(), || a.deliver(&b, 8));
        let pages = vec![0_u8; 8];
        let address = pages.as_ptr().addr() as u64;
        let open = |pages: Buffer| {
            let options = RegionOptions::new(Access::all()).key(KeyChoice::Device(b.endpoint));
            let region = b.domain().register(pages, options).unwrap();
            (region, RemoteRegion::from_device_key(b.describe(region).key(), address))
        };
        let write = |remote, byte| {
            a.outcome(a.write(&b, (remote, 0), vec![byte; 8].into(), Options::new()))
        };
        b.pause(true);
        let (region, first) = open(pages.into());
        write(&first, 1).unwrap();
        let pages = b.domain().revoke(region).unwrap();
        let (region, second) = open(pages);
        write(&second, 2).unwrap();

        let late = write(&first, 3);
        assert!(matches!(late, Err(Error::Access(_))), "{late:?}");
        assert_eq!(b.contents(region), [2; 8]);
    }
}

/// A card may give the second send the key of the first.
pub fn the_receiver_of_a_cancelled_send_cannot_read_the_next_from_its_buffer(rdma: &Config) {
    const LEN: usize = 2 << 20;
    let rig = Rig::new(linux(rdma.clone()));
    let [sender, late, other] = rig.nodes();
    [&late, &other].into_iter().for_each(|receiver| sender.deliver(receiver, LEN));
    let send = sender.send(&late, 1, vec![1; LEN]);
    late.await_unexpected(Match::tag(1));
    late.pause(true);
    assert!(sender.domain().cancel(send));
    let mut buffer = sender.next().buffer;
    buffer.as_mut_slice().unwrap().fill(2);
    sender.send(&other, 2, buffer);
    other.await_unexpected(Match::tag(2));

    late.receive(Match::tag(1), LEN);
    // With no budget for packets, its read leaves before it hears of the cancel.
    late.domain().poll(rig.now(), 0);
    late.pause(false);
    // The notice of the cancel may also leave the receive unmatched.
    sender.inject(&late, 1, b"next");
    assert!(!late.next().buffer.contains(&2), "it has read another receiver's message");
}
