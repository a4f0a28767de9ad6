//! Memory that a NIC reaches: in regions, through windows, and through bounce buffers.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cambric_core::{
    Access, Buffer, BufferClass, BufferTraits, Error, Match, Options, RegionOptions,
};
use cambric_tests::{Link, Simulated, assert_pattern, pattern};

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

#[test]
fn a_region_is_registered_once_for_any_part_and_until_it_is_revoked() {
    on(Simulated::clean(Link::EFA), |rig, network| {
        let ([a, b], words) = (rig.nodes(), words(&pattern(1, 2 * LONG)));
        let region = a.domain().register(words, RegionOptions::new(Access::empty())).unwrap();
        let (_, remote) = b.expose(vec![0; LONG]);
        for index in [0, 1, 0, 1] {
            a.outcome(a.write(&b, (&remote, 0), half(words, index), Options::new())).unwrap();
            a.outcome(a.read(&b, (&remote, 0), half(words, index), Options::new())).unwrap();
            b.receive(Match::tag(1), LONG);
            a.send(&b, 1, half(words, index));
            assert!(b.success().bytes() == &pattern(1, 2 * LONG)[index * LONG..][..LONG]);
            a.success();
            assert_eq!(network.registrations(a.number), 2, "one for us, and one for receivers");
        }
        a.domain().revoke(region).unwrap();
        assert_eq!(network.registrations(a.number), 0);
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
