//! When operations complete: levels, fences, cancels and deadlines.

use std::time::Duration;

use cambric_core::{Error, Level, Match, Options};

use super::CLASSES;
use crate::{LIMITS, Rig, assert_pattern, pattern};

const SOON: Duration = Duration::from_millis(5);

pub(super) fn a_send_at_the_inject_level_needs_nothing_of_its_peer(rig: &Rig) {
    let [a, b] = rig.nodes();
    a.deliver(&b, 8);
    b.pause(true);
    a.send(&b, 1, pattern(1, 8));
    a.success();
    b.pause(false);
    b.await_unexpected(Match::tag(1));
}

pub(super) fn a_send_at_the_transmit_level_outlives_its_sender(rig: &Rig) {
    let [b] = rig.nodes();
    for len in [8, 20_000] {
        let [a] = rig.nodes();
        a.send_with(&b, 1, pattern(1, len), Options::new().level(Level::Transmit));
        a.success();
        a.kill();
        rig.settle();
        b.receive(Match::tag(1), len);
        assert_pattern(b.success().bytes(), 1, len);
    }
}

pub(super) fn a_send_at_the_delivery_level_waits_for_its_receive(rig: &Rig) {
    let [a, b] = rig.nodes();
    for len in CLASSES {
        a.send_with(&b, 1, pattern(1, len), Options::new().level(Level::Delivery));
        b.await_unexpected(Match::tag(1));
        a.assert_quiet();
        b.receive(Match::tag(1), len);
        a.success();
        assert_pattern(b.success().bytes(), 1, len);
    }
}

pub(super) fn the_commit_level_is_refused_by_name(rig: &Rig) {
    let [a, b] = rig.nodes();
    let (peer, options) = (a.peer(&b), Options::new().level(Level::Commit));
    let refused = a.domain().send(a.endpoint, peer, 1, vec![7], options).unwrap_err();
    assert_eq!(refused.error, Error::Unsupported("the commit completion level"));
    assert_eq!(*refused.buffer, [7]);
}

pub(super) fn a_quiet_operation_reports_only_failure(rig: &Rig) {
    let [a, b] = rig.nodes();
    let quiet = Options::new().quiet();
    for len in CLASSES {
        b.receive_with(Match::tag(1), vec![0; len].into(), quiet);
        b.receive_with(Match::tag(1), vec![0; len - 1].into(), quiet.context(2));
        a.send_with(&b, 1, pattern(1, len), quiet);
        a.send_with(&b, 1, pattern(1, len), quiet);
        let failed = b.next();
        assert!(matches!((failed.context, failed.result), (2, Err(Error::Truncated { .. }))));
    }
    a.await_empty_pools();
    b.await_empty_pools();
}

pub(super) fn a_fence_holds_later_operations_behind_earlier_ones(rig: &Rig) {
    const LEN: usize = 1 << 20;
    let [a, b] = rig.nodes();
    let (region, remote) = b.expose(vec![0; LEN]);
    for seed in 0..3 {
        b.receive(Match::any_tag(), 0);
        b.receive(Match::any_tag(), 0);
        a.write(&b, (&remote, 0), pattern(seed, LEN).into(), Options::new()).unwrap();
        a.send_with(&b, 1, vec![], Options::new().fence());
        a.inject(&b, 2, &[]);
        assert_eq!(b.success().tag, Some(1));
        assert_pattern(&b.contents(region), seed, LEN);
        assert_eq!(b.success().tag, Some(2));
        a.successes(2);
    }
}

pub(super) fn a_cancelled_receive_completes_once_and_matches_nothing(rig: &Rig) {
    let [a, b] = rig.nodes();
    let first = b.receive_with(Match::tag(1), vec![7; 8].into(), Options::new().context(3));
    assert!(b.domain().cancel(first));
    assert!(!b.domain().cancel(first));
    let done = b.next();
    assert_eq!((done.result, done.context, done.len), (Err(Error::Cancelled), 3, 0));
    assert_eq!(*done.buffer, [7; 8]);

    let second = b.receive(Match::tag(1), 8);
    assert!(!b.domain().cancel(first), "a stale handle cancels nothing");
    a.inject(&b, 1, b"hello");
    assert_eq!(b.success().operation, second);
}

pub(super) fn a_cancelled_send_never_arrives_and_holds_nothing_up(rig: &Rig) {
    let [a, b] = rig.nodes();
    let before_the_handshake = a.send(&b, 1, pattern(1, 8));
    assert!(a.domain().cancel(before_the_handshake));
    assert_eq!(a.failure(), Error::Cancelled);

    let announced = a.send(&b, 1, pattern(1, 300_000));
    assert_eq!(b.await_unexpected(Match::tag(1)).len, 300_000);
    assert!(a.domain().cancel(announced));
    assert_eq!(a.failure(), Error::Cancelled);
    b.await_empty_pools();
    b.receive(Match::tag(1), 8);
    a.inject(&b, 1, b"next");
    assert_eq!(b.success().bytes(), b"next");
}

pub(super) fn a_deadline_ends_only_what_is_unfinished(rig: &Rig) {
    let [a, b] = rig.nodes();
    let within = |time| Options::new().deadline(rig.now() + time);
    let start = rig.now();
    let by = |time| Options::new().deadline(start + time);
    b.receive_with(Match::tag(1), vec![0; 8].into(), by(Duration::from_secs(3600)));
    b.receive_with(Match::tag(2), vec![0; 8].into(), by(2 * SOON).context(2));
    b.receive_with(Match::tag(3), vec![0; 8].into(), by(Duration::ZERO).context(3));
    for context in [3, 2] {
        let done = b.next();
        assert_eq!((done.context, done.result), (context, Err(Error::TimedOut)));
    }
    assert!(rig.now().since(start) >= 2 * SOON);
    a.inject(&b, 1, b"in time");
    b.success();

    a.send_with(&b, 4, pattern(4, 300_000), within(SOON));
    assert_eq!(a.failure(), Error::TimedOut);
    a.deliver(&b, 8);
    b.await_empty_pools();
}

pub(super) fn an_access_to_a_peer_that_does_not_poll_times_out(rig: &Rig) {
    let [a, b] = rig.nodes();
    let remote = cambric_core::RemoteRegion::from_key(b.expose(vec![1; 300_000]).1.key(), 0);
    a.deliver(&b, 8);
    b.pause(true);
    let soon = Options::new().deadline(rig.now() + SOON);
    a.read(&b, (&remote, 0), vec![0; 300_000].into(), soon).unwrap();
    a.write(&b, (&remote, 0), vec![1; 300_000].into(), soon).unwrap();
    let (read, write) = (a.next(), a.next());
    assert_eq!([read.result, write.result], [Err(Error::TimedOut); 2]);
    b.pause(false);
    a.deliver(&b, 8);
    b.await_empty_pools();
    assert!(!read.buffer.contains(&1), "a buffer was written after its completion");
}

pub(super) fn posts_are_busy_until_completions_are_taken(rig: &Rig) {
    let mut limits = LIMITS;
    (limits.sends, limits.receives) = (4, 4);
    let (a, b) = (rig.node(&limits), rig.node(&LIMITS));
    let peer = a.peer(&b);
    let send = || a.try_send(peer, Some(1), vec![0; 8].into(), Options::new()).map(drop);
    let receive = || a.try_receive(Match::tag(1), vec![0; 8].into(), Options::new()).map(drop);
    for _ in 0..4 {
        assert_eq!((receive(), send()), (Ok(()), Ok(())));
    }
    rig.settle();
    assert_eq!((receive(), send()), (Err(Error::Busy("receives")), Err(Error::Busy("sends"))));
    a.successes(4);
    send().unwrap();
    a.success();
}
