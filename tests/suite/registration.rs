//! Memory that a NIC reaches: in regions, through windows, and through bounce buffers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use cambric_core::{
    Access, Buffer, BufferClass, BufferTraits, Error, Match, Options, RegionOptions, RemoteRegion,
    Watcher,
};
use cambric_hal_sim::Charge;
use cambric_tests::{LIMITS, Link, Node, Simulated, assert_pattern, pattern};

use crate::on;

const LONG: usize = 200_000;

/// Half of memory that is never freed, as a program with a pool of its own would post it.
#[allow(unsafe_code)]
fn half(words: &'static [AtomicU64], index: usize) -> Buffer {
    static CLASS: BufferClass =
        BufferClass::new(BufferTraits::WRITABLE.union(BufferTraits::ALIASED), None);
    let start = std::ptr::NonNull::from(&words[index * LONG / 8..]).cast();
    // SAFETY: the words are static, and aliased.
    unsafe { Buffer::from_raw(start, LONG, 0, &CLASS) }
}

fn words(bytes: &[u8]) -> &'static [AtomicU64] {
    Vec::leak(bytes.as_chunks().0.iter().map(|&it| u64::from_ne_bytes(it).into()).collect())
}

/// Uses one half of `words`, which hold the first pattern, in every kind of transfer.
fn write_read_and_send_half(
    a: &Node,
    (b, remote): (&Node, &RemoteRegion),
    words: &'static [AtomicU64],
    index: usize,
) {
    a.outcome(a.write(b, (remote, 0), half(words, index), Options::new())).unwrap();
    a.outcome(a.read(b, (remote, 0), half(words, index), Options::new())).unwrap();
    b.receive(Match::tag(1), LONG);
    a.send(b, 1, half(words, index));
    assert!(b.success().bytes() == &pattern(1, 2 * LONG)[index * LONG..][..LONG]);
    a.success();
}

#[test]
fn a_region_is_registered_once_for_any_part_and_until_it_is_revoked() {
    on(Simulated::clean(Link::EFA), |rig, network| {
        let ([a, b], words) = (rig.nodes(), words(&pattern(1, 2 * LONG)));
        let region = a.domain().register(words, RegionOptions::new(Access::empty())).unwrap();
        let (_, remote) = b.expose(vec![0; LONG]);
        for index in [0, 1, 0, 1] {
            write_read_and_send_half(&a, (&b, &remote), words, index);
            assert_eq!(network.registrations(a.number), 2, "one for us, and one for receivers");
        }
        a.domain().revoke(region).unwrap();
        assert_eq!(network.registrations(a.number), 0);
    });
}

#[test]
fn with_no_cache_a_region_is_still_registered_once_and_gives_receivers_no_key() {
    on(Simulated::clean(Link::EFA), |rig, network| {
        let mut limits = LIMITS;
        limits.cached_registrations = 0;
        let (a, [b], words) = (rig.node(&limits), rig.nodes(), words(&pattern(1, 2 * LONG)));
        a.domain().register(words, RegionOptions::new(Access::empty())).unwrap();
        let (_, remote) = b.expose(vec![0; LONG]);
        for index in [0, 1, 0, 1] {
            write_read_and_send_half(&a, (&b, &remote), words, index);
            assert_eq!(network.charged(a.number, Charge::Registrations), 1);
        }
    });
}

#[test]
fn regions_keep_their_registrations_however_small_the_cache() {
    on(Simulated::clean(Link::EFA), |rig, network| {
        let mut limits = LIMITS;
        limits.cached_registrations = 1;
        let (a, [b]) = (rig.node(&limits), rig.nodes());
        let (_, remote) = b.expose(vec![0; LONG]);
        let all = [1, 2, 3].map(|seed| words(&pattern(seed, LONG)));
        for words in all {
            a.domain().register(words, RegionOptions::new(Access::empty())).unwrap();
        }
        for words in all.repeat(3) {
            a.outcome(a.write(&b, (&remote, 0), half(words, 0), Options::new())).unwrap();
        }
        assert_eq!(network.charged(a.number, Charge::Registrations), 3);
    });
}

#[test]
fn a_cancelled_send_is_never_read_and_others_with_its_key_still_arrive() {
    on(Simulated::clean(Link::EFA), |rig, network| {
        let ([a, b, c], words) = (rig.nodes(), words(&pattern(1, 2 * LONG)));
        a.domain().register(words, RegionOptions::new(Access::empty())).unwrap();
        let cancelled = a.send(&b, 1, half(words, 1));
        a.send(&c, 1, half(words, 0));
        b.await_unexpected(Match::tag(1));
        c.await_unexpected(Match::tag(1));
        // The news of the cancellation comes too late.
        network.hold(a.number, b.number, 1);
        assert!(a.domain().cancel(cancelled));
        assert_eq!(a.failure(), Error::Cancelled);
        words[LONG / 8..].iter().for_each(|word| word.store(0, Relaxed));

        b.receive(Match::tag(1), LONG);
        c.receive(Match::tag(1), LONG);
        assert_pattern(c.success().bytes(), 1, LONG);
        a.success();
        network.release(a.number, b.number);
        assert_eq!(b.failure(), Error::Abandoned);
    });
}

#[test]
fn short_accesses_to_a_window_need_no_registration_and_no_poll_by_their_target() {
    on(Simulated::clean(Link::EFA), |rig, network| {
        let [a, b] = rig.nodes();
        let memory: Arc<[AtomicU64]> = (0..LONG / 8).map(|_| 0.into()).collect();
        let options = RegionOptions::new(Access::all());
        let region = b.domain().register(memory.clone(), options).unwrap();
        let window = b.domain().window(region, 8..60_008, options).unwrap();
        let remote = b.describe(window);
        a.deliver(&b, 8);
        rig.settle();
        b.pause(true);
        for len in [8, 5000, 60_000, 8, 5000] {
            let list = Vec::from(
                [pattern(2, len)[..3].to_vec(), pattern(2, len)[3..].to_vec()].map(Buffer::from),
            );
            a.outcome(a.write(&b, (&remote, 0), list.into(), Options::new())).unwrap();
            let read = a.outcome(a.read(&b, (&remote, 0), vec![0; len].into(), Options::new()));
            assert_pattern(read.unwrap().bytes(), 2, len);
        }
        a.inject_write(&b, (&remote, 0), &7_u64.to_ne_bytes(), Options::new()).unwrap();
        rig.until_true("the injected write", || memory[1].load(Relaxed) == 7);
        assert_eq!(network.registrations(a.number), 2, "one for each size of bounce buffer");

        b.domain().revoke(window).unwrap();
        let late = a.outcome(a.write(&b, (&remote, 0), b"late".into(), Options::new()));
        assert!(matches!(late, Err(Error::Access(_))), "{late:?}");
    });
}

/// Reports another thread's unmapping of everything only once it has settled, if it can.
#[derive(Default)]
struct Racing {
    is_unmapping: AtomicBool,
    is_stuck: AtomicBool,
    reported: AtomicU64,
    settled: AtomicU64,
}

// SAFETY: the test frees no buffer that has been registered until it is done with its domain.
#[allow(unsafe_code)]
unsafe impl Watcher for Racing {
    fn watch(&self, _: usize, _: usize) -> bool {
        true
    }

    fn settle(&self) -> bool {
        self.settled.fetch_add(1, Relaxed);
        let can_settle = !self.is_stuck.load(Relaxed);
        self.reported
            .fetch_add((can_settle && self.is_unmapping.swap(false, Relaxed)).into(), Relaxed);
        can_settle
    }

    fn changes(&self, cursor: &mut u64, changed: &mut dyn FnMut(usize, usize)) {
        if std::mem::replace(cursor, self.reported.load(Relaxed)) != *cursor {
            changed(0, usize::MAX);
        }
    }
}

#[test]
fn only_a_new_buffer_waits_for_an_unmapping_that_is_under_way() {
    for is_stuck in [false, true] {
        on(Simulated::clean(Link::EFA), |rig, network| {
            let ([a, b], watcher) = (rig.nodes(), &*Box::leak(Box::<Racing>::default()));
            a.domain().watch_memory(watcher);
            let (target, remote) = b.expose(vec![0; LONG]);
            let write = |buffer| {
                a.outcome(a.write(&b, (&remote, 0), buffer, Options::new())).unwrap().buffer
            };
            let buffer = write(write(write(vec![1; LONG].into())));
            assert_eq!((watcher.settled.load(Relaxed), buffer.capacity()), (1, LONG));

            let mut bytes = buffer.into_vec();
            network.unmap(bytes.as_ptr().addr() + LONG / 2, 1);
            watcher.is_unmapping.store(true, Relaxed);
            watcher.is_stuck.store(is_stuck, Relaxed);
            bytes.fill(2);
            let _kept = write(write(bytes.into()));
            assert!(b.contents(target) == [2; LONG]);
            assert_eq!(watcher.settled.load(Relaxed), 2 + u64::from(is_stuck));
        });
    }
}
