//! Who may touch a buffer, and when.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cambric_core::{
    Access, AccessFault, Buffer, Error, KeyChoice, Match, Options, RegionOptions, RemoteRegion,
    Watcher,
};
use cambric_tests::{Link, Simulated, assert_pattern, pattern};

use crate::{on, on_each_link};

/// Memory that the test can look at while an operation has it.
fn watched(len: usize) -> Arc<[AtomicU64]> {
    (0..len / 8).map(|_| AtomicU64::new(0)).collect()
}

fn sum(words: &[AtomicU64]) -> u64 {
    words.iter().fold(0, |sum, word| sum.wrapping_add(word.load(Relaxed)))
}

#[test]
fn a_cancel_after_a_later_message_has_landed_finds_the_receive_whole() {
    const LEN: usize = 10_000_000;
    on_each_link(|rig, _| {
        let [a, b] = rig.nodes();
        let large = [(&a, &b), (&b, &a)].map(|(node, other)| {
            node.send_with(other, 1, pattern(1, LEN), Options::new().quiet());
            node.inject(other, 2, b"x");
            node.receive(Match::tag(2), 1);
            node.receive(Match::tag(1), LEN)
        });
        for (node, large) in [&a, &b].into_iter().zip(large) {
            assert_eq!(node.success().len, 1);
            assert!(!node.domain().cancel(large));
        }
        [&a, &b].iter().for_each(|node| assert_pattern(node.success().bytes(), 1, LEN));
        [a, b].iter().for_each(|node| node.await_empty_pools());
    });
}

#[test]
fn a_cancel_or_deadline_at_any_step_ends_once_and_the_buffer_is_left_alone() {
    let races = [(true, true), (true, false), (false, true), (false, false)];
    for (len, (at_receiver, by_cancel)) in
        [40_000, 600_000].into_iter().flat_map(|len| races.map(|race| (len, race)))
    {
        on_each_link(|rig, _| {
            let [a, b] = rig.nodes();
            a.deliver(&b, 8);
            for delay in (0..24).map(|step| Duration::from_micros(step * step / 4)) {
                let (words, patient) = (watched(len), Options::new());
                let hasty = if by_cancel { patient } else { patient.deadline(rig.now() + delay) };
                let (receiving, sending) =
                    if at_receiver { (hasty, patient) } else { (patient, hasty) };
                let receive = b.receive_with(Match::tag(1), words.clone().into(), receiving);
                let send = a.send_with(&b, 1, pattern(1, len), sending);
                rig.run_for(delay);
                let (node, operation) = if at_receiver { (&b, receive) } else { (&a, send) };
                let is_cancelled = by_cancel && node.domain().cancel(operation);
                let first = node.next();
                assert_eq!(is_cancelled, first.result == Err(Error::Cancelled));
                assert!(
                    first.result.is_ok() || is_cancelled || first.result == Err(Error::TimedOut)
                );
                let when_ended = sum(&words);

                // Whichever half is left has finished, or finishes with a new partner.
                rig.settle();
                let got = if at_receiver {
                    assert_eq!(sum(&words), when_ended, "written after its completion");
                    if b.domain().peek(b.endpoint, Match::tag(1)).unwrap().is_some() {
                        b.receive(Match::tag(1), len);
                        assert_pattern(b.success().bytes(), 1, len);
                    }
                    assert!(matches!(a.next().result, Ok(()) | Err(Error::Abandoned)));
                    first
                } else {
                    b.domain().cancel(receive);
                    let got = b.next();
                    assert!(got.result.is_ok() || first.result.is_err(), "a sent message was lost");
                    got
                };
                if got.result.is_ok() {
                    assert_pattern(&got.buffer.into_vec(), 1, len);
                }
                b.receive(Match::tag(2), 0);
                assert!(!node.domain().cancel(operation), "a stale handle cancelled something");
                a.inject(&b, 2, &[]);
                b.success();
            }
            [a, b].iter().for_each(|node| node.await_empty_pools());
        });
    }
}

#[test]
fn each_failed_write_says_which_it_was_and_spares_its_neighbours() {
    on_each_link(|rig, _| {
        let [a, b] = rig.nodes();
        let (open, remote) = b.expose(vec![0; 3 * 4096]);
        let (closed, read_only) =
            b.expose_with(vec![0; 4096].into(), RegionOptions::new(Access::READ));
        let wrong = RemoteRegion::from_key(remote.key() + 1, 0);
        let places = [(&remote, 0), (&wrong, 0), (&remote, 8193), (&read_only, 0), (&remote, 4096)];
        for (number, place) in (1..).zip(places) {
            a.write(&b, place, vec![number; 4096].into(), Options::new().context(number.into()))
                .unwrap();
        }
        let mut done = places.map(|_| a.next());
        done.sort_by_key(|done| done.context);
        assert!(done.iter().all(|done| done.peer == Some(a.peer(&b))));
        let faults = [AccessFault::Key, AccessFault::Range, AccessFault::Rights];
        let [key, range, rights] = faults.map(|fault| Err(Error::Access(fault)));
        assert_eq!(done.map(|done| done.result), [Ok(()), key, range, rights, Ok(())]);
        assert!(b.contents(open) == [[1; 4096], [5; 4096], [0; 4096]].concat());
        assert!(b.contents(closed) == [0; 4096]);
    });
}

/// Is told by the test what the kernel would report.
#[derive(Default)]
struct Unmappings(Mutex<Vec<Range<usize>>>);

// SAFETY: the test frees no buffer that has been registered until it is done with its domain.
#[allow(unsafe_code)]
unsafe impl Watcher for Unmappings {
    fn watch(&self, _: usize, _: usize) -> bool {
        true
    }

    fn changes(&self, cursor: &mut u64, changed: &mut dyn FnMut(usize, usize)) {
        let all = self.0.lock().unwrap();
        all[*cursor as usize..].iter().for_each(|range| changed(range.start, range.len()));
        *cursor = all.len() as u64;
    }
}

#[test]
fn a_registration_never_outlives_the_pages_that_it_pinned() {
    // The first and last pages stay, since other allocations share them.
    const LEN: usize = 96 << 10;
    for (replaced, is_watched) in [4096..LEN - 4096, LEN / 2..LEN / 2 + 1]
        .into_iter()
        .flat_map(|range| [(range.clone(), true), (range, false)])
    {
        on(Simulated::clean(Link::EFA), |rig, network| {
            let ([a, b], watcher) = (rig.nodes(), &*Box::leak(Box::<Unmappings>::default()));
            if is_watched {
                a.domain().watch_memory(watcher);
            }
            let remap = |mut buffer: Buffer, byte| {
                let start = buffer.as_ptr().addr() + replaced.start;
                network.unmap(start, replaced.len());
                watcher.0.lock().unwrap().push(start..start + replaced.len());
                buffer.as_mut_slice().unwrap().fill(byte);
                buffer
            };
            let (target, remote) = b.expose(vec![0; LEN]);
            let write =
                |buffer| a.outcome(a.write(&b, (&remote, 0), buffer, Options::new())).unwrap();
            let buffer = write(vec![0xaa; LEN].into()).buffer;
            assert_eq!(network.registrations(a.number), usize::from(is_watched), "the cache");
            write(remap(buffer, 0xbb));
            assert!(b.contents(target) == [0xbb; LEN]);

            let read =
                |remote| a.outcome(a.read(&b, (remote, 0), vec![0; LEN].into(), Options::new()));
            let buffer = b.domain().revoke(target).unwrap();
            let (_, fresh) = b.expose_with(remap(buffer, 0xcc), RegionOptions::new(Access::READ));
            assert!(read(&fresh).unwrap().bytes() == [0xcc; LEN]);
            assert!(matches!(read(&remote), Err(Error::Access(_))));
        });
    }
}

#[test]
fn without_room_to_register_bytes_are_copied_instead() {
    on(Simulated::clean(Link::EFA), |rig, network| {
        for (sender_has, receiver_has) in [(0, 0), (0, 8), (8, 0)] {
            let [a, b] = rig.nodes();
            network.limit_registrations(a.number, Some(sender_has));
            network.limit_registrations(b.number, Some(receiver_has));
            a.deliver(&b, 3 << 20);
            let (region, remote) = b.expose(vec![0; 1 << 20]);
            a.outcome(a.write(&b, (&remote, 0), pattern(1, 1 << 20).into(), Options::new()))
                .unwrap();
            assert_pattern(&b.contents(region), 1, 1 << 20);
        }
    });
}

/// Under AddressSanitizer, a write into freed memory fails this too.
#[test]
fn a_domain_that_is_dropped_or_forgotten_mid_read_frees_nothing_in_use() {
    for is_forgotten in [true, false] {
        on_each_link(|rig, _| {
            let [a, b] = rig.nodes();
            let ((_, remote), words) = (b.expose(vec![1; 4 << 20]), watched(4 << 20));
            a.reach(&b);
            a.read(&b, (&remote, 0), words.clone().into(), Options::new()).unwrap();
            (0..2).for_each(|_| rig.step());
            a.pause(true);
            assert!(a.try_next().is_none(), "the read was over too soon to show anything");
            if is_forgotten {
                std::mem::forget(a)
            } else {
                drop(a)
            }
            let when_abandoned = sum(&words);
            rig.settle();
            assert_eq!(Arc::strong_count(&words), if is_forgotten { 2 } else { 1 });
            assert!(is_forgotten || sum(&words) == when_abandoned);
        });
    }
}

#[test]
fn a_short_receive_whose_sender_gives_up_does_not_claim_to_hold_the_start() {
    on_each_link(|rig, network| {
        let [a, b] = rig.nodes();
        let send = a.send(&b, 1, pattern(1, 100_000));
        b.await_unexpected(Match::tag(1));
        network.partition(a.number, b.number);
        assert!(a.domain().cancel(send));
        b.receive(Match::tag(1), 64);
        network.heal(a.number, b.number);
        assert_eq!([a.failure(), b.failure()], [Error::Cancelled, Error::Abandoned]);
    });
}

#[test]
fn a_write_does_not_go_on_into_the_next_region_with_its_key() {
    const LEN: usize = 16 << 20;
    on_each_link(|rig, _| {
        let [a, b] = rig.nodes();
        let options = RegionOptions::new(Access::all()).key(KeyChoice::Chosen(7));
        let (region, remote) = b.expose_with(vec![0; LEN].into(), options);
        a.write(&b, (&remote, 0), vec![1; LEN].into(), Options::new()).unwrap();
        rig.until_true("the first bytes", || b.stats().bytes_received > 10_000);
        assert!(b.domain().revoke(region).unwrap().contains(&0), "it was under way");
        let (next, _) = b.expose_with(vec![0; LEN].into(), options);
        assert_eq!(a.next().result, Err(AccessFault::Key.into()));
        assert!(!b.contents(next).contains(&1));
    });
}
