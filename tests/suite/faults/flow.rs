//! Queues that fill, counters, batches and sequence numbers.

use std::time::Duration;

use cambric_core::{
    Buffer, Counted, EndpointKind, Error, Event, Level, Match, OperationKind, Options, PeerFault,
    Stall,
};
use cambric_hal_sim::{Conditions, Profile};
use cambric_tests::{LIMITS, Link, Rig, Simulated, assert_pattern, pattern};

use crate::{LINKS, limits, on, on_each_link, shared_memory};

#[test]
fn unexpected_messages_stall_only_their_sender_and_say_so() {
    on_each_link(|rig, _| {
        let (b, [a, c]) =
            (rig.node(&limits(|limits| limits.unexpected_messages = 64)), rig.nodes());
        let (_, remote) = b.expose(pattern(7, 100_000));
        b.receive(Match::tag(999), 1024);
        (0..1000).for_each(|tag| _ = a.send(&b, tag, pattern(tag, 1024)));
        let memory = rig.heap().bytes_out();
        let (endpoint, peer) = (b.endpoint, b.peer(&a));
        assert_eq!(b.event(), Event::Stalled { endpoint, peer, stall: Stall::UnexpectedFull });
        assert!(rig.heap().bytes_out() - memory < 200 << 10, "it keeps only what the limit allows");

        c.deliver(&b, 1024);
        let read = c.outcome(c.read(&b, (&remote, 0), vec![0; 100_000].into(), Options::new()));
        assert_pattern(read.unwrap().bytes(), 7, 100_000);
        (0..999).for_each(|_| _ = b.receive(Match::any_tag(), 1024));
        let all = b.successes(1000);
        all.iter().for_each(|got| assert_pattern(got.bytes(), got.tag.unwrap(), 1024));
        assert_eq!(all.iter().map(|got| got.tag.unwrap()).sum::<u64>(), (0..1000).sum());
        assert!(b.stats().unexpected_messages.high_water <= 64 + 2);
        a.successes(1000);
    });
}

#[test]
fn the_default_limits_hold_a_million_small_unexpected_messages() {
    const COUNT: u64 = 1_000_000;
    let rig = Rig::new(shared_memory());
    let defaults = limits(|limits| {
        let usual = cambric_core::Limits::DEFAULT;
        (limits.unexpected_messages, limits.unexpected_bytes) =
            (usual.unexpected_messages, usual.unexpected_bytes);
    });
    let (a, b) = (rig.node(&LIMITS), rig.node(&defaults));
    let (peer, mut sent) = (a.peer(&b), 0_u64);
    rig.until_true("the flood", || {
        let inject = |tag: u64| a.try_inject(peer, Some(tag), &tag.to_le_bytes(), Options::new());
        while sent < COUNT && inject(sent).is_ok() {
            sent += 1;
        }
        u64::from(b.stats().unexpected_messages.in_use) == COUNT
    });
    for tag in (0..COUNT).rev() {
        b.receive(Match::tag(tag), 8);
        assert_eq!(b.try_next().unwrap().bytes(), tag.to_le_bytes());
    }
    assert_eq!(b.stats().stalls, 0);
}

#[test]
fn a_counter_does_not_run_ahead_of_the_work() {
    for survives in [true, false] {
        on_each_link(|rig, network| {
            let (a, [b]) = (rig.disabled(&LIMITS, EndpointKind::Reliable), rig.nodes());
            let (counter, (region, remote)) = (a.counter(Counted::WRITES), b.expose(vec![0; 80]));
            let a = a.enabled();
            a.deliver(&b, 8);
            network.partition(a.number, b.number);
            for offset in (0..80).step_by(8) {
                a.inject_write(&b, (&remote, offset), &[1; 8], Options::new()).unwrap();
            }
            rig.run_for(Duration::from_secs(1));
            assert_eq!(a.count(counter), (0, 0));
            if !survives {
                network.kill(b.number);
                b.pause(true);
            }
            network.heal(a.number, b.number);
            assert_eq!(a.wait_count(counter, 10), if survives { (10, 0) } else { (0, 10) });
            assert_eq!(b.contents(region), [u8::from(survives); 80]);
            assert_eq!(std::iter::from_fn(|| a.try_next()).count(), if survives { 0 } else { 10 });
        });
    }
}

#[test]
fn a_completion_queue_that_is_not_read_holds_posts_and_peers_back() {
    on_each_link(|rig, _| {
        let shallow = limits(|l| (l.sends, l.pieces, l.unexpected_messages) = (8, 8, 8));
        let (a, b) = (rig.node(&shallow), rig.node(&LIMITS));
        let (peer, (_, remote)) = (a.peer(&b), a.expose(vec![0; 8]));
        let send = |n| a.try_send(peer, Some(1), vec![0; 8].into(), Options::new().context(n));
        for number in 0..100 {
            b.write(&a, (&remote, 0), vec![0; 8].into(), Options::new().data(number)).unwrap();
        }
        let accepted = (0..100).take_while(|&number| (rig.step(), send(number).is_ok()).1).count();
        rig.run_for(Duration::from_secs(1));
        assert_eq!((accepted, send(8)), (8, Err(Error::Busy("sends"))));
        assert_eq!((a.stats().pieces.in_use, b.stats().sends.in_use), (8, 100));

        let (sends, writes): (Vec<_>, Vec<_>) =
            a.successes(108).into_iter().partition(|done| done.kind == OperationKind::Send);
        let mut immediates: Vec<_> = writes.iter().map(|done| done.data.unwrap()).collect();
        immediates.sort_unstable();
        assert!(
            sends.iter().map(|done| done.context).eq(0..8) && immediates.into_iter().eq(0..100)
        );
        b.successes(100);
    });
}

/// Comparisons for each match, when `count` tags are matched in reverse with a wildcard among them.
fn comparisons(rig: &Rig, count: u64, is_expected: bool) -> u64 {
    let deep = limits(|limits| (limits.receives, limits.unexpected_messages) = (20_000, 20_000));
    let (a, b, middle) = (rig.node(&LIMITS), rig.node(&deep), count / 2);
    let receive = |tag| {
        let wanted = if tag == middle { Match::any_tag() } else { Match::tag(tag) };
        b.receive_with(wanted, vec![0; 0].into(), Options::new().context(tag));
    };
    // The wildcard takes the first message, whose own receive takes one more with that tag.
    let tags = (0..count).rev().map(|tag| if tag == middle { count - 1 } else { tag });
    if is_expected {
        (0..count).for_each(receive);
    }
    tags.for_each(|tag| a.inject(&b, tag, &[]));
    if !is_expected {
        b.await_unexpected(Match::tag(0));
        (0..count).for_each(receive);
    }
    for got in b.successes(count as usize) {
        assert_eq!(got.tag, Some(if got.context == middle { count - 1 } else { got.context }));
    }
    b.stats().comparisons.div_ceil(count)
}

#[test]
fn comparisons_for_a_match_stay_flat_as_queues_grow() {
    for is_expected in [true, false] {
        let rig = Rig::new(Simulated::clean(Link::ORDERED));
        let [short, long] = [128, 16_384].map(|count| comparisons(&rig, count, is_expected));
        assert!(long <= short + 1 && long <= 10, "{short} at 128, and {long} at 16,384");
    }
}

#[test]
fn comparisons_stay_flat_under_a_few_masks_too() {
    let rig = Rig::new(Simulated::clean(Link::ORDERED));
    let per_match = |count: u64, is_expected: bool| {
        let deep = limits(|l| (l.receives, l.unexpected_messages) = (20_000, 20_000));
        let (a, b) = (rig.node(&LIMITS), rig.node(&deep));
        let noise = |tag: u64| [0, 0xff << 32, 0xf << 48][tag as usize % 3];
        let receive = |tag| {
            let wanted = Match::tag(tag).ignoring(noise(tag));
            b.receive_with(wanted, Buffer::empty(), Options::new().context(tag));
        };
        (0..count).filter(|_| is_expected).for_each(receive);
        (0..count).rev().for_each(|tag| a.inject(&b, tag | noise(tag), &[]));
        if !is_expected {
            b.await_unexpected(Match::tag(0));
            (0..count).for_each(receive);
        }
        for got in b.successes(count as usize) {
            assert_eq!(got.tag, Some(got.context | noise(got.context)));
        }
        b.stats().comparisons.div_ceil(count)
    };
    for is_expected in [true, false] {
        let [short, long] = [128, 16_384].map(|count| per_match(count, is_expected));
        assert!(long <= short + 1 && long <= 20, "{short} at 128, and {long} at 16,384");
    }
}

#[test]
fn a_receiver_that_is_not_ready_is_retried_unless_the_sender_asks_for_an_error() {
    for retries in [true, false] {
        let mut shallow = Profile::EFA;
        shallow.receive_depth = 4;
        on(Simulated::clean(Link::Reliable(shallow)), |rig, _| {
            let [a, b] = rig.nodes();
            a.deliver(&b, 8);
            rig.settle();
            a.configure(|options| options.policy.retry_not_ready = retries);
            b.pause(true);
            let options = Options::new().level(Level::Transmit);
            (0..8).for_each(|tag| _ = a.send_with(&b, tag, pattern(tag, 8), options));
            rig.run_for(Duration::from_millis(100));
            assert!(a.stats().not_ready > 0);
            b.pause(false);
            let results = [(); 8].map(|()| a.next().result);
            if retries {
                assert_eq!(results, [Ok(()); 8]);
                (0..8).for_each(|_| _ = b.receive(Match::any_tag(), 8));
                (0..8).for_each(|tag| assert_pattern(b.success().bytes(), tag, 8));
            } else {
                assert_eq!(results[7], Err(PeerFault::NotReady.into()));
            }
        });
    }
}

#[test]
fn a_batch_that_ends_in_more_is_flushed_by_a_poll_or_a_wait() {
    for (count, by_polling) in [10, 15, 16, 17].into_iter().flat_map(|n| [(n, true), (n, false)]) {
        on_each_link(|rig, _| {
            let [a, b] = rig.nodes();
            let (_, remote) = b.expose(vec![0; 4096]);
            a.deliver(&b, 100_000);
            rig.settle();
            a.pause(true);
            // One is enough to show a wait's flush, and needs no acknowledgement to make room.
            let count = if by_polling { count } else { 1 };
            for _ in 0..count {
                a.write(&b, (&remote, 0), vec![0; 4096].into(), Options::new().data(1).more())
                    .unwrap();
            }
            let mut arrived = 0;
            while arrived < count {
                match by_polling {
                    true => _ = a.domain().poll(rig.now(), 64),
                    false => _ = a.domain().prepare_wait(),
                }
                rig.run_for(Duration::from_micros(100));
                arrived += std::iter::from_fn(|| b.try_next()).count();
                assert!(rig.now().as_nanos() < 100_000_000, "{arrived} of {count} arrived");
            }
            a.pause(false);
            a.successes(count);
        });
    }
}

/// Message ids start 8 below their wrap in every session, so this crosses it.
#[test]
fn messages_cross_the_wrap_once_and_in_order_around_a_straggler() {
    for (link, seed) in LINKS.into_iter().flat_map(|link| (0..16).map(move |seed| (link, seed))) {
        let fabric = Simulated::seeded(link, seed);
        let conditions = Conditions { reorder: 0.3, duplicate: 0.3, ..Conditions::ROUGH };
        fabric.network.set_conditions(conditions);
        on(fabric, |rig, network| {
            let (a, b) = (rig.node(&LIMITS), rig.node(&limits(|l| l.unexpected_messages = 16)));
            a.reach(&b);
            for number in 0..64 {
                if number == seed {
                    rig.settle();
                    network.hold(a.number, b.number, 1);
                }
                b.receive(Match::tag(1), 8);
                a.inject(&b, 1, &number.to_le_bytes());
            }
            rig.settle();
            assert_eq!(network.release(a.number, b.number), 1);
            let numbers = b.successes(64).into_iter().map(|got| got.bytes().to_vec());
            assert!(numbers.eq((0..64_u64).map(u64::to_le_bytes)));
            rig.settle();
            assert_eq!(b.stats().unexpected_messages.in_use, 0);
        });
    }
}
