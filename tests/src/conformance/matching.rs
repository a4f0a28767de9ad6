//! Which receive gets which message.

use cambric_core::{Buffer, Counted, Error, Match, Options};

use super::CLASSES;
use crate::{LIMITS, Rig, assert_pattern, pattern};

pub(super) fn tagged_and_untagged_messages_never_meet(rig: &Rig) {
    let [a, b] = rig.nodes();
    b.receive(Match::any_tag(), 8);
    a.try_inject(a.peer(&b), None, b"plain", Options::new()).unwrap();
    b.await_unexpected(Match::untagged());
    b.assert_quiet();
    b.receive(Match::untagged(), 8);
    assert_eq!(b.success().bytes(), b"plain");
    a.inject(&b, 0, b"tagged");
    assert_eq!(b.success().bytes(), b"tagged");
}

pub(super) fn a_burst_meets_receives_of_every_sort_in_order(rig: &Rig) {
    let ([a, b], mut rng) = (rig.nodes(), fastrand::Rng::with_seed(1));
    let counter = b.counter(Counted::RECEIVES);
    a.deliver(&b, 8);
    let (to, from, mut cut) = (a.peer(&b), b.peer(&a), 0);
    for round in 1..=40 {
        // Most are alike, so that there are runs to break.
        let sorts: [u8; 32] = std::array::from_fn(|_| rng.u8(..16));
        let tag_of = |index: usize| (sorts[index] != 0).then_some(index as u64);
        let data_of = |index: usize| (sorts[index] == 1).then_some(round);
        let len_of = |index: usize| if sorts[index] == 2 { 100 } else { 8 };
        let posted: [_; 32] = std::array::from_fn(|index| {
            let wanted = tag_of(index).map_or(Match::untagged(), Match::tag);
            match sorts[index] {
                3 => b.receive(wanted, 5),
                4 => b.receive(wanted.from(from), 8),
                5 => {
                    let halves = Vec::from([(); 2].map(|()| Buffer::from(vec![0; 4])));
                    b.receive_with(wanted, halves.into(), Options::new())
                }
                _ => b.receive(wanted, 100),
            }
        });
        for index in 0..32 {
            let options = data_of(index).map_or(Options::new(), |it| Options::new().data(it));
            let bytes = pattern(round + index as u64, len_of(index));
            a.insist(|| a.try_inject(to, tag_of(index), &bytes, options));
        }
        for (index, operation) in posted.into_iter().enumerate() {
            let (done, is_cut) = (b.next(), sorts[index] == 3);
            assert_eq!((done.operation, done.peer), (operation, Some(from)));
            assert_eq!((done.tag, done.data), (tag_of(index), data_of(index)));
            assert_eq!(
                (done.result.is_err(), done.len),
                (is_cut, if is_cut { 5 } else { len_of(index) })
            );
            let sent = pattern(round + index as u64, len_of(index));
            assert_eq!(done.buffer.into_vec()[..done.len], sent[..done.len]);
            cut += u64::from(is_cut);
        }
        assert_eq!(b.count(counter), (1 + 32 * round - cut, cut));
    }
    b.assert_quiet();
}

pub(super) fn the_oldest_eligible_receive_wins(rig: &Rig) {
    let [a, b] = rig.nodes();
    let (low_byte, high_bytes) =
        (Match::tag(0x07).ignoring(!0xff), Match::tag(0x1ff).ignoring(0xff));
    let wanted = [Match::tag(0x207), high_bytes, low_byte, Match::tag(0x107), Match::any_tag()];
    let posted = wanted.map(|wanted| b.receive(wanted, 8));
    for (tag, winner) in [(0x107, 1), (0x107, 2), (0x108, 4), (0x107, 3), (0x207, 0)] {
        a.inject(&b, tag, &[]);
        let got = b.success();
        assert_eq!((got.operation, got.tag), (posted[winner], Some(tag)));
    }
}

pub(super) fn the_oldest_eligible_message_wins(rig: &Rig) {
    let [a, b] = rig.nodes();
    for (number, tag) in (0..).zip([0x11, 0x21, 0x12, 0x21, 0x22, 0x33]) {
        a.inject(&b, tag, &[number]);
    }
    b.await_unexpected(Match::tag(0x33));
    let (ends_in_2, starts_with_2) = (Match::tag(2).ignoring(0xf0), Match::tag(0x20).ignoring(0xf));
    let any = Match::any_tag();
    let wanted = [ends_in_2, Match::tag(0x21), starts_with_2, any, ends_in_2, any];
    for (wanted, number) in wanted.into_iter().zip([2, 1, 3, 0, 4, 5]) {
        b.receive(wanted, 1);
        assert_eq!(b.success().bytes(), [number]);
    }
}

pub(super) fn a_directed_receive_takes_only_its_peers_message(rig: &Rig) {
    let [a, b, c] = rig.nodes();
    let (from_a, from_b) = (c.peer(&a), c.peer(&b));
    c.receive(Match::tag(1).from(from_b), 1);
    a.inject(&c, 1, b"a");
    c.await_unexpected(Match::tag(1).from(from_a));
    c.receive(Match::tag(1).from(from_b), 1);
    c.assert_quiet();
    for _ in 0..2 {
        b.inject(&c, 1, b"b");
        assert_eq!(c.success().peer, Some(from_b));
    }
    c.receive(Match::tag(1), 1);
    assert_eq!(c.success().peer, Some(from_a));
}

pub(super) fn a_peek_describes_a_message_and_leaves_it(rig: &Rig) {
    let [a, b] = rig.nodes();
    let from_a = b.peer(&a);
    for len in CLASSES {
        assert_eq!(b.domain().peek(b.endpoint, Match::any_tag()), Ok(None));
        a.send_with(&b, 5, pattern(5, len), Options::new().data(6));
        let seen = b.await_unexpected(Match::any_tag());
        assert_eq!((seen.peer, seen.len), (from_a, len as u64));
        assert_eq!((seen.tag, seen.data), (Some(5), Some(6)));
        assert_eq!(b.domain().peek(b.endpoint, Match::tag(4)), Ok(None));
        b.receive(Match::tag(5), len);
        assert_pattern(b.success().bytes(), 5, len);
        a.success();
    }
}

pub(super) fn a_claimed_message_goes_only_to_its_claimant(rig: &Rig) {
    let [a, b] = rig.nodes();
    for len in CLASSES {
        a.send(&b, 1, pattern(1, len));
        let (claim, _) =
            rig.until("a claim", || b.domain().claim(b.endpoint, Match::tag(1)).unwrap());
        b.receive(Match::tag(1), len);
        a.inject(&b, 1, b"later");
        assert_eq!(b.success().bytes(), b"later");

        b.domain().receive_claimed(claim, vec![0; len], Options::new()).unwrap();
        assert_pattern(b.success().bytes(), 1, len);
        a.success();
        assert_eq!(b.domain().discard(claim), Err(Error::Stale("claim")));
    }
}

pub(super) fn a_discarded_message_completes_only_at_its_sender(rig: &Rig) {
    let [a, b] = rig.nodes();
    for len in CLASSES {
        a.send_with(&b, 1, pattern(1, len), Options::new().level(cambric_core::Level::Delivery));
        let (claim, _) =
            rig.until("a claim", || b.domain().claim(b.endpoint, Match::tag(1)).unwrap());
        b.domain().discard(claim).unwrap();
        a.success();
        b.await_empty_pools();
        a.deliver(&b, 8);
    }
}

pub(super) fn short_of_room_payloads_wait_at_their_sender(rig: &Rig) {
    let mut limits = LIMITS;
    limits.unexpected_bytes = 4096;
    let (a, b) = (rig.node(&LIMITS), rig.node(&limits));
    for tag in 0..100 {
        a.send(&b, tag, pattern(tag, 1024));
    }
    for tag in (0..100).rev() {
        b.receive(Match::tag(tag), 1024);
        assert_pattern(b.success().bytes(), tag, 1024);
    }
    a.successes(100);
    assert!(b.stats().unexpected_chunks.high_water <= 8);
    b.await_empty_pools();
}
