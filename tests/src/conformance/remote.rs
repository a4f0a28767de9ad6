//! Regions, and reads and writes of them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use cambric_core::{
    Access, AccessFault, Buffer, Error, KeyChoice, OperationKind, Options, RegionOptions,
    RemoteRegion,
};

use super::messages::in_parts;
use super::{CLASSES, SIZES};
use crate::{LIMITS, Node, Rig, assert_pattern, pattern};

const OPEN: RegionOptions = RegionOptions::new(Access::all());

fn put(node: &Node, at: &Node, place: (&RemoteRegion, u64), bytes: &[u8]) -> Result<(), Error> {
    node.outcome(node.write(at, place, bytes.to_vec().into(), Options::new())).map(drop)
}

fn get(node: &Node, at: &Node, place: (&RemoteRegion, u64), len: usize) -> Result<Vec<u8>, Error> {
    let done = node.outcome(node.read(at, place, vec![0; len].into(), Options::new()))?;
    Ok(done.bytes().to_vec())
}

/// The descriptor, which a device may serve, and one by which the target's engine checks and serves.
fn both_ways(remote: RemoteRegion) -> [RemoteRegion; 2] {
    [remote, RemoteRegion::from_key(remote.key(), remote.address())]
}

pub(super) fn writes_of_every_size_change_only_their_range(rig: &Rig) {
    let [a, b] = rig.nodes();
    for len in SIZES {
        let (region, remote) = b.expose(vec![0xee; len + 6]);
        for (seed, remote) in (1..).zip(both_ways(remote)) {
            let posted = a.write(&b, (&remote, 3), pattern(seed, len).into(), Options::new());
            let done = a.outcome(posted).unwrap();
            assert_eq!(
                (done.kind, done.len, done.peer),
                (OperationKind::Write, len, Some(a.peer(&b)))
            );
            let contents = b.contents(region);
            assert_pattern(&contents[3..][..len], seed, len);
            assert_eq!([&contents[..3], &contents[len + 3..]], [[0xee; 3]; 2]);
        }
        b.domain().revoke(region).unwrap();
    }
    b.await_empty_pools();
}

pub(super) fn reads_of_every_size_fetch_their_range(rig: &Rig) {
    let [a, b] = rig.nodes();
    let bytes = pattern(1, SIZES[SIZES.len() - 1] + 5);
    let (_, remote) = b.expose(bytes.clone());
    let pasted = remote.to_string().parse().unwrap();
    for (len, remote) in SIZES.into_iter().flat_map(|len| both_ways(pasted).map(|way| (len, way))) {
        assert!(get(&a, &b, (&remote, 5), len).unwrap() == bytes[5..][..len], "{len} bytes");
    }
    b.await_empty_pools();
}

pub(super) fn lists_and_injects_are_written_and_read(rig: &Rig) {
    let [a, b] = rig.nodes();
    let (_, remote) = b.expose(vec![0; 300_000]);
    let read_back = |len: usize| {
        let parts = in_parts(&vec![0; len], 3);
        let done = a.outcome(a.read(&b, (&remote, 0), parts, Options::new().fence()));
        done.unwrap().buffer.into_vec()
    };
    for len in CLASSES {
        let parts = in_parts(&pattern(1, len), 7);
        a.outcome(a.write(&b, (&remote, 0), parts, Options::new())).unwrap();
        assert_pattern(&read_back(len), 1, len);
    }
    for len in [1, 33, LIMITS.inject_bytes as usize] {
        a.inject_write(&b, (&remote, 0), &pattern(2, len), Options::new()).unwrap();
        assert_pattern(&read_back(len), 2, len);
    }
}

pub(super) fn an_immediate_is_reported_once_its_bytes_are_there(rig: &Rig) {
    let [a, b] = rig.nodes();
    let from_a = b.peer(&a);
    let (region, remote) = b.expose(vec![0; 300_000]);
    for len in [0].into_iter().chain(CLASSES) {
        for data in [7, u64::MAX - 1] {
            a.write(&b, (&remote, 0), pattern(data, len).into(), Options::new().data(data))
                .unwrap();
            let got = b.success();
            assert_pattern(&b.contents(region)[..len], data, len);
            assert_eq!((got.kind, got.peer), (OperationKind::Immediate, Some(from_a)));
            assert_eq!((got.data, got.len), (Some(data), len));
            a.success();
        }
    }
}

pub(super) fn a_wrong_key_range_or_right_fails_alone_and_changes_nothing(rig: &Rig) {
    let [a, b] = rig.nodes();
    for len in [8, 100_000] {
        let with = |access| b.expose_with(vec![1; len].into(), RegionOptions::new(access));
        let ((readable, to_read), (writable, to_write)) = (with(Access::READ), with(Access::WRITE));
        let (bytes, wrong) = (vec![2; len], RemoteRegion::from_key(to_read.key() ^ 1, 0));
        assert_eq!(put(&a, &b, (&wrong, 0), &bytes), Err(AccessFault::Key.into()));
        assert_eq!(get(&a, &b, (&wrong, 0), len), Err(AccessFault::Key.into()));
        for (to_read, to_write) in both_ways(to_read).iter().zip(&both_ways(to_write)) {
            for offset in [1, u64::MAX - 3] {
                assert_eq!(put(&a, &b, (to_write, offset), &bytes), Err(AccessFault::Range.into()));
                assert_eq!(get(&a, &b, (to_read, offset), len), Err(AccessFault::Range.into()));
            }
            assert_eq!(put(&a, &b, (to_read, 0), &bytes), Err(AccessFault::Rights.into()));
            assert_eq!(get(&a, &b, (to_write, 0), len), Err(AccessFault::Rights.into()));
            assert_eq!(get(&a, &b, (to_read, 0), len), Ok(vec![1; len]));
        }
        assert!([readable, writable].iter().all(|&region| b.contents(region) == vec![1; len]));
    }
    assert!(a.try_event().is_none());
}

pub(super) fn keys_are_chosen_or_random_and_addresses_offsets_or_virtual(rig: &Rig) {
    let [a, b] = rig.nodes();
    let chosen = OPEN.key(KeyChoice::Chosen(42));
    b.expose_with(vec![1, 2, 3].into(), chosen);
    assert_eq!(get(&a, &b, (&RemoteRegion::from_key(42, 0), 1), 2), Ok(vec![2, 3]));
    let twice = b.domain().register(vec![4], chosen).unwrap_err();
    assert_eq!(*twice.buffer, [4]);

    let bytes = vec![5, 6, 7];
    let start = bytes.as_ptr().addr() as u64;
    let (_, remote) = b.expose_with(bytes.into(), OPEN.virtual_addresses());
    let at = |address| RemoteRegion::from_key(remote.key(), address);
    assert_eq!(get(&a, &b, (&remote, 1), 2), Ok(vec![6, 7]));
    assert_eq!(get(&a, &b, (&at(start + 2), 0), 1), Ok(vec![7]));
    assert_eq!(get(&a, &b, (&at(start - 1), 0), 1), Err(AccessFault::Range.into()));
    assert!(remote.key().abs_diff(b.expose(vec![0]).1.key()) > 1 << 32);
}

pub(super) fn a_revoked_region_comes_back_and_its_key_fails(rig: &Rig) {
    let [a, b] = rig.nodes();
    let (region, remote) = b.expose(vec![0; 4]);
    put(&a, &b, (&remote, 0), b"last").unwrap();
    let buffer = b.domain().revoke(region).unwrap();
    assert_eq!(*buffer, *b"last");
    let (again, _) = b.expose_with(buffer, OPEN);
    let [by_device, by_engine] = both_ways(remote);
    assert_eq!(put(&a, &b, (&by_engine, 0), b"late"), Err(AccessFault::Key.into()));
    assert!(matches!(put(&a, &b, (&by_device, 0), b"late"), Err(Error::Access(_))));
    assert_eq!(b.contents(again), b"last");
    assert_eq!(b.domain().revoke(region).unwrap_err(), Error::Stale("region"));
}

pub(super) fn nothing_is_written_after_a_revoke(rig: &Rig) {
    const LEN: usize = 4 << 20;
    let [a, b] = rig.nodes();
    a.reach(&b);
    for steps in [0, 1, 2, 4] {
        let (region, remote) = b.expose(vec![0; LEN]);
        a.write(&b, (&both_ways(remote)[1], 0), vec![1; LEN].into(), Options::new()).unwrap();
        (0..steps).for_each(|_| rig.step());
        let buffer = b.domain().revoke(region).unwrap();
        let when_revoked = buffer.to_vec();
        let is_whole = !when_revoked.contains(&0);
        assert_eq!(a.next().result, if is_whole { Ok(()) } else { Err(AccessFault::Key.into()) });
        a.deliver(&b, 8);
        assert!(*buffer == when_revoked);
    }
    b.await_empty_pools();
}

pub(super) fn a_window_lends_part_of_a_region_under_its_own_key(rig: &Rig) {
    let [a, b] = rig.nodes();
    let (region, whole) = b.expose(vec![0; 8]);
    let window = b.domain().window(region, 2..6, RegionOptions::new(Access::WRITE)).unwrap();
    let part = b.describe(window);
    put(&a, &b, (&part, 1), b"abc").unwrap();
    let unchecked = both_ways(part)[1];
    assert_eq!(put(&a, &b, (&unchecked, 2), b"xyz"), Err(AccessFault::Range.into()));
    assert_eq!(get(&a, &b, (&unchecked, 0), 1), Err(AccessFault::Rights.into()));
    assert!(b.domain().window(region, 4..9, OPEN).is_err());

    assert_eq!(b.domain().revoke(region).unwrap_err(), Error::InUse("region"));
    let inner = b.domain().window(window, 0..2, OPEN).unwrap();
    assert_eq!(b.domain().revoke(window).unwrap_err(), Error::InUse("region"));
    b.domain().revoke(inner).unwrap();
    b.domain().revoke(window).unwrap();
    assert_eq!(put(&a, &b, (&part, 0), b"x"), Err(AccessFault::Key.into()));
    assert_eq!(get(&a, &b, (&whole, 0), 8).unwrap(), b"\0\0\0abc\0\0");
}

pub(super) fn one_region_serves_several_domains(rig: &Rig) {
    let [a, b, c] = rig.nodes();
    let words: Arc<[AtomicU64]> = Arc::new([0.into(), 0.into()]);
    let [(_, at_b), (_, at_c)] = [&b, &c].map(|n| n.expose_with(Buffer::from(words.clone()), OPEN));
    put(&a, &b, (&at_b, 8), &7_u64.to_ne_bytes()).unwrap();
    assert_eq!(get(&a, &c, (&at_c, 8), 8).unwrap(), 7_u64.to_ne_bytes());
    assert_eq!(words[1].load(SeqCst), 7);
}

pub(super) fn an_endpoint_reaches_its_own_region(rig: &Rig) {
    let [a] = rig.nodes();
    let (_, remote) = a.expose(vec![0; 100_000]);
    for remote in both_ways(remote) {
        put(&a, &a, (&remote, 0), &pattern(remote.size(), 100_000)).unwrap();
        assert_pattern(&get(&a, &a, (&remote, 0), 100_000).unwrap(), remote.size(), 100_000);
    }
}

pub(super) fn accesses_beyond_the_targets_limits_wait_their_turn(rig: &Rig) {
    const LEN: usize = 20_000;
    let mut limits = LIMITS;
    (limits.responses, limits.accesses_per_peer) = (1, 4);
    let (a, b) = (rig.node(&LIMITS), rig.node(&limits));
    let remote = both_ways(b.expose(vec![0; 32 * LEN]).1)[1];
    let place = |number| (&remote, number * LEN as u64);
    for number in 0..32 {
        a.write(&b, place(number), pattern(number, LEN).into(), Options::new()).unwrap();
    }
    a.successes(32);
    for number in 0..32 {
        a.read(&b, place(number), vec![0; LEN].into(), Options::new().context(number)).unwrap();
    }
    a.successes(32).iter().for_each(|done| assert_pattern(done.bytes(), done.context, LEN));
}
