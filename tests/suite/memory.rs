//! Running out of memory, and messages that are longer than 32 bits can count.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use cambric_core::link::{Reliable, ReliableConfig};
use cambric_core::{AddressVectorKind, Buffer, Error, Match, Options};
use cambric_hal::{Incarnation, PeerFault};
use cambric_hal_sim::{Heap, Interface, Network, Profile};
use cambric_tests::{Domain, Erased, LIMITS, Rig, assert_pattern, pattern};

use crate::shared_memory;

/// Opens an endpoint and uses everything that takes memory late: a table, injects and the cache.
fn open_and_run(heap: &'static Heap, is_lossy: bool) -> Result<(), Error> {
    static BYTES: [u8; 50_000] = [7; 50_000];
    let network = Network::new(1);
    let mut domain = Domain::new(heap, &LIMITS, 1)?;
    let own = domain.open_ready(if is_lossy {
        let mut config = ReliableConfig::small(Incarnation::from_seed(1), 1);
        config.max_peers = LIMITS.peers;
        Erased::new(Reliable::new(heap, network.lossy(0, Interface::ETHERNET), &config)?)
    } else {
        Erased::new(network.reliable(0, Profile::EFA))
    })?;
    domain.open_address_vector(AddressVectorKind::Table)?;
    let myself = domain.insert(own.addresses, &domain.address(own.endpoint)?)?;
    let quiet = Options::new().quiet();
    let access = cambric_core::RegionOptions::new(cambric_core::Access::WRITE);
    let region = domain.register(vec![0; BYTES.len()], access)?;
    let remote = domain.describe(region, own.endpoint)?;
    for _ in 0..40 {
        domain.inject(own.endpoint, myself, 1, &BYTES[..1000], quiet)?;
        domain.receive(own.endpoint, Match::tag(1), vec![0; 1000], quiet)?;
    }
    domain.write(own.endpoint, myself, (&remote, 0), &BYTES, Options::new().fence())?;
    for _ in 0..100_000 {
        domain.poll(network.now(), 64);
        if let Some(done) = domain.next_completion(own.completions)? {
            done.result?;
            assert!(*domain.revoke(region)? == BYTES);
            return Ok(());
        }
        network.advance(Duration::from_micros(5));
    }
    panic!("the write never ended");
}

#[test]
fn each_allocation_that_fails_gives_an_error_and_leaks_nothing() {
    for is_lossy in [false, true] {
        let ample = Heap::leak();
        open_and_run(ample, is_lossy).unwrap();
        let mut survived = 0;
        for allocation in 0..ample.allocations() {
            let heap = Heap::leak();
            heap.fail_at(allocation);
            match open_and_run(heap, is_lossy) {
                Ok(()) => survived += 1,
                // The endpoint is its own peer, and the end that receives may be the one to run out.
                Err(Error::Peer(PeerFault::Reset)) if is_lossy => {}
                Err(error) => assert!(matches!(error, Error::NoMemory { .. }), "{error}"),
            }
            assert_eq!(heap.bytes_out(), 0, "after allocation {allocation} failed");
        }
        // Only the registration cache, and a link's further buffers, can be done without.
        assert!(survived * 4 < ample.allocations(), "{survived} of {}", ample.allocations());
    }
}

/// The middle is one block many times over. The ends are distinct, so an offset that wraps shows.
#[test]
fn a_message_beyond_four_gibibytes_arrives() {
    const BLOCK: usize = 16 << 20;
    let list = |head: Vec<u8>, block: &dyn Fn() -> Buffer, tail: Vec<u8>| {
        let middle = std::iter::repeat_with(block).take((4 << 30) / BLOCK);
        Buffer::from(Vec::from_iter([head.into()].into_iter().chain(middle).chain([tail.into()])))
    };
    let source: Arc<[u8]> = pattern(2, BLOCK).into();
    let sink: Arc<[AtomicU64]> = (0..BLOCK / 8).map(|_| 0.into()).collect();
    let rig = Rig::new(shared_memory());
    let [a, b] = rig.nodes();
    a.send(&b, 1, list(pattern(1, 70_001), &|| source.clone().into(), pattern(3, 70_003)));
    let len = b.await_unexpected(Match::tag(1)).len;
    let room = list(vec![0; 70_001], &|| sink.clone().into(), vec![0; 70_003]);
    b.receive_with(Match::tag(1), room, Options::new());

    // A slow host gets a wait's patience for each part, rather than for the whole.
    for part in 1..=64 {
        rig.until_true("more of the message", || b.stats().bytes_received >= part << 26);
    }
    let got = b.success();
    assert_eq!([len, got.len as u64, a.success().len as u64], [(4 << 30) + 140_004; 3]);
    let parts = got.buffer.parts();
    assert_pattern(&parts[0], 1, 70_001);
    assert_pattern(&parts[parts.len() - 1], 3, 70_003);
    assert_pattern(&Buffer::from(sink).into_vec(), 2, BLOCK);
}
