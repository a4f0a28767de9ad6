//! Which receive gets which message.

use cambric_core::{Error, Match, Options};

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
