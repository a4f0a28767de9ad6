//! Counters, and the operations that they trigger.

use cambric_core::{
    Access, Atomic, AtomicOp, Buffer, Count, Counted, EndpointKind, Error, Match, Options,
    RegionOptions,
};

use super::CLASSES;
use crate::{LIMITS, Rig, assert_pattern, pattern};

const ONE: Count = Count { successes: 1, errors: 0 };

pub(super) fn each_kind_of_operation_reaches_its_own_counter(rig: &Rig) {
    let [a, b] = [(); 2].map(|()| rig.disabled(&LIMITS, EndpointKind::Reliable));
    let [sends, writes, reads] =
        [Counted::SENDS, Counted::WRITES, Counted::READS].map(|k| a.counter(k));
    let [receives, written, read] =
        [Counted::RECEIVES, Counted::REMOTE_WRITES, Counted::REMOTE_READS].map(|k| b.counter(k));
    let (a, b, quiet) = (a.enabled(), b.enabled(), Options::new().quiet());
    let (_, remote) = b.expose(vec![0; 300_000]);
    for len in CLASSES {
        a.deliver(&b, len);
        a.write(&b, (&remote, 0), vec![0; len].into(), quiet).unwrap();
        a.read(&b, (&remote, 0), vec![0; len].into(), quiet).unwrap();
    }
    a.atomic(&b, (&remote, 0), Atomic::apply(AtomicOp::Sum, &[1_u32]), 0, quiet).unwrap();
    a.atomic(&b, (&remote, 0), Atomic::fetch(AtomicOp::Sum, &[1_u32]), 0, quiet).unwrap();
    a.inject_write(&b, (&remote, 300_000), b"past the end", quiet).unwrap();
    a.failure();
    b.receive(Match::tag(1), 1);
    a.inject(&b, 1, b"too long");
    b.failure();

    a.await_empty_pools();
    assert_eq!([sends, writes, reads].map(|counter| a.count(counter)), [(5, 0), (5, 1), (5, 0)]);
    assert_eq!([receives, written, read].map(|counter| b.count(counter)), [(4, 1), (5, 0), (5, 0)]);
    assert_eq!(a.domain().close_counter(sends), Err(Error::InUse("counter")));
}

pub(super) fn a_regions_counter_moves_once_the_bytes_are_there(rig: &Rig) {
    let [a, b] = rig.nodes();
    let counter = b.domain().open_counter().unwrap();
    let region = b.domain().register(vec![0; 300_000], RegionOptions::new(Access::all())).unwrap();
    b.domain().count_writes(region, counter).unwrap();
    let (remote, (_, uncounted)) = (b.describe(region), b.expose(vec![0; 8]));
    for (total, len) in (1..).zip(CLASSES) {
        a.write(&b, (&uncounted, 0), vec![0; 8].into(), Options::new()).unwrap();
        a.read(&b, (&remote, 0), vec![0; 8].into(), Options::new()).unwrap();
        a.successes(2);
        a.write(&b, (&remote, 0), pattern(total, len).into(), Options::new()).unwrap();
        assert_eq!(b.wait_count(counter, total), (total, 0));
        assert_pattern(&b.contents(region)[..len], total, len);
        a.success();
    }
    b.domain().revoke(region).unwrap();
    b.domain().close_counter(counter).unwrap();
}

pub(super) fn triggered_operations_start_in_threshold_order(rig: &Rig) {
    let [a, b] = rig.nodes();
    let trigger = a.domain().open_counter().unwrap();
    let post =
        |tag, threshold| a.send_with(&b, tag, vec![], Options::new().after(trigger, threshold));
    let posted =
        [(4, 9), (2, 3), (1, 2), (3, 3), (0, 3)].map(|(tag, threshold)| post(tag, threshold));
    assert!(a.domain().cancel(posted[4]));
    assert_eq!(a.failure(), Error::Cancelled);
    (0..4).for_each(|_| _ = b.receive(Match::any_tag(), 0));
    a.domain().add_count(trigger, ONE).unwrap();
    b.assert_quiet();

    a.domain().add_count(trigger, Count { successes: 4, errors: 3 }).unwrap();
    assert!(b.successes(3).iter().map(|got| got.tag).eq([1, 2, 3].map(Some)));
    b.assert_quiet();
    assert_eq!(a.domain().close_counter(trigger), Err(Error::InUse("counter")));
    a.domain().set_count(trigger, Count { successes: 9, errors: 0 }).unwrap();
    assert_eq!(b.success().tag, Some(4));
    a.successes(4);
}

pub(super) fn an_arrival_sets_off_a_chain_of_deferred_work(rig: &Rig) {
    let (a, b) = (rig.node(&LIMITS), rig.disabled(&LIMITS, EndpointKind::Reliable));
    let received = b.counter(Counted::RECEIVES);
    let (b, stage) = (b.enabled(), Options::new().quiet());
    let second = b.domain().open_counter().unwrap();
    let (region, remote) = a.expose(vec![0; 4]);
    b.receive_with(Match::tag(1), Buffer::empty(), stage);
    b.receive_with(Match::tag(2), Buffer::empty(), stage.after(received, 1));
    b.domain().add_count_after(second, ONE, received, 2).unwrap();
    b.write(&a, (&remote, 0), b"done".into(), stage.after(second, 1).data(5)).unwrap();
    b.domain().set_count_after(received, ONE, second, 1).unwrap();

    a.inject(&b, 2, &[]);
    a.assert_quiet();
    a.inject(&b, 1, &[]);
    assert_eq!((a.success().data, a.contents(region)), (Some(5), b"done".to_vec()));
    assert_eq!(b.domain().count(received), Ok(ONE));
    b.await_empty_pools();
}
