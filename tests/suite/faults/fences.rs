//! A message that says "done" never follows a write that failed.

use std::time::Duration;

use cambric_core::{AccessFault, Error, Match, Options, PeerFault, RemoteRegion, Scatter};
use cambric_tests::{Node, Rig};

use super::{HANDLES, outage};
use crate::on_each_link;

const DONE: u64 = 7;

fn write(a: &Node, b: &Node, place: (&RemoteRegion, u64), len: usize, options: Options) {
    a.write(b, place, vec![1; len].into(), options).unwrap();
}

/// Posts the fenced message, which must fail and never arrive. Returns the failure before it.
#[track_caller]
fn expect_fenced(rig: &Rig, a: &Node, b: &Node) -> Error {
    let posted = a.try_send(a.peer(b), Some(DONE), "done".into(), Options::new().fence());
    let mut ends = [a.next(), a.next()];
    ends.sort_by_key(|done| Ok(done.operation) == posted);
    assert_eq!(ends[1].result, Err(Error::Fenced), "{ends:?}");
    rig.settle();
    assert_eq!(b.domain().peek(b.endpoint, Match::tag(DONE)), Ok(None));
    ends[0].result.unwrap_err()
}

#[test]
fn a_fence_fails_after_a_refused_write_whether_that_has_ended_or_not() {
    on_each_link(|rig, _| {
        let [a, b] = rig.nodes();
        let (region, remote) = b.expose(vec![0; 100_000]);
        b.domain().revoke(region).unwrap();
        for (len, has_ended) in [8, 100_000].into_iter().flat_map(|it| [(it, false), (it, true)]) {
            write(&a, &b, (&remote, 0), len, Options::new());
            if has_ended {
                rig.settle();
            }
            assert_eq!(expect_fenced(rig, &a, &b), AccessFault::Key.into());
        }
        // Once the failures have been taken, a fence is an ordinary one.
        a.send_with(&b, DONE, Vec::new(), Options::new().fence());
        b.await_unexpected(Match::tag(DONE));
        a.success();
    });
}

#[test]
fn so_it_does_after_an_inject_a_batch_a_deadline_or_a_range_that_is_plainly_wrong() {
    on_each_link(|rig, network| {
        let [a, b] = rig.nodes();
        let [(_, open), (region, revoked)] = [(); 2].map(|()| b.expose(vec![0; 8]));
        b.domain().revoke(region).unwrap();

        write(&a, &b, (&open, 1), 8, Options::new());
        assert_eq!(expect_fenced(rig, &a, &b), AccessFault::Range.into());

        a.inject_write(&b, (&revoked, 0), &[1], Options::new()).unwrap();
        assert_eq!(expect_fenced(rig, &a, &b), AccessFault::Key.into());

        let peer = a.peer(&b);
        let parts = [&revoked, &open].map(|region| Scatter::new(0..8, peer, (region, 0)));
        a.domain().scatter(a.endpoint, &parts, vec![1; 8], Options::new()).unwrap();
        assert_eq!(expect_fenced(rig, &a, &b), AccessFault::Key.into());

        network.partition(a.number, b.number);
        write(&a, &b, (&open, 0), 8, Options::new().deadline(rig.now() + Duration::from_millis(1)));
        rig.settle();
        network.heal(a.number, b.number);
        assert_eq!(expect_fenced(rig, &a, &b), Error::TimedOut);
    });
}

#[test]
fn so_it_does_after_a_write_that_was_aborted() {
    on_each_link(|rig, network| {
        let [a, b] = rig.nodes();
        let (_, remote) = b.expose(vec![0; 100_000]);
        a.reach(&b);
        network.partition(a.number, b.number);
        let write = a.write(&b, (&remote, 0), vec![1; 100_000].into(), Options::new()).unwrap();
        assert!(a.domain().abort(write));
        network.heal(a.number, b.number);
        assert_eq!(expect_fenced(rig, &a, &b), Error::Cancelled);
    });
}

#[test]
fn so_it_does_after_a_write_that_failed_with_its_connection() {
    on_each_link(|rig, network| {
        let [a, b] = rig.nodes();
        let (_, remote) = b.expose(vec![0; 8]);
        a.reach(&b);
        network.partition(a.number, b.number);
        write(&a, &b, (&remote, 0), 8, Options::new());
        outage(rig, network, &a, &b);
        assert!(matches!(expect_fenced(rig, &a, &b), Error::Peer(_)));
    });
}

#[test]
fn so_it_does_after_a_triggered_write_that_could_not_start() {
    on_each_link(|rig, network| {
        let [a, b] = rig.nodes();
        let ((_, remote), trigger) = (b.expose(vec![0; 8]), a.domain().open_counter().unwrap());
        a.reach(&b);
        network.partition(a.number, b.number);
        a.inject(&b, 1, &[]);
        outage(rig, network, &a, &b);
        write(&a, &b, (&remote, 0), 8, Options::new().after(trigger, 0));
        rig.settle();
        assert_eq!(expect_fenced(rig, &a, &b), PeerFault::Lost.into());
    });
}

#[test]
fn a_failure_at_one_peer_does_not_fail_a_fence_to_another() {
    on_each_link(|rig, _| {
        let [a, b, c] = rig.nodes();
        write(&a, &b, (&b.expose(vec![0; 8]).1, 1), 8, Options::new());
        a.send_with(&c, DONE, Vec::new(), Options::new().fence());
        c.await_unexpected(Match::tag(DONE));
        assert_eq!([a.next().result, a.next().result], [Err(AccessFault::Range.into()), Ok(())]);
    });
}

#[test]
fn so_it_does_after_a_triggered_write_that_was_cancelled_or_out_of_range() {
    on_each_link(|rig, _| {
        let [a, b] = rig.nodes();
        let ((_, remote), trigger) = (b.expose(vec![0; 8]), a.domain().open_counter().unwrap());
        let later = Options::new().after(trigger, 1);
        let cancelled = a.write(&b, (&remote, 0), vec![1; 8].into(), later).unwrap();
        assert!(a.domain().cancel(cancelled));
        assert_eq!(expect_fenced(rig, &a, &b), Error::Cancelled);
        a.send_with(&b, 1, Vec::new(), Options::new().fence());
        a.success();
        write(&a, &b, (&remote, 1), 8, later);
        assert_eq!(expect_fenced(rig, &a, &b), AccessFault::Range.into());
    });
}

#[test]
fn so_it_does_when_the_peer_dials_first_and_its_connection_takes_the_backlog() {
    on_each_link(|rig, network| {
        for handle in HANDLES {
            let [a, b] = rig.nodes();
            let peer = handle(&a, &b);
            a.pause(true);
            network.partition(a.number, b.number);
            let first = a.try_send(peer, Some(1), "first".into(), Options::new()).unwrap();
            a.try_send(peer, Some(DONE), "done".into(), Options::new().fence()).unwrap();
            assert!(a.domain().cancel(first));
            assert_eq!(a.try_next().unwrap().result, Err(Error::Cancelled));
            a.pause(false);
            rig.settle();
            network.heal(a.number, b.number);
            b.reach(&a);
            assert_eq!(a.failure(), Error::Fenced);
        }
    });
}

#[test]
fn an_inject_that_must_leave_at_once_is_refused_behind_a_fence() {
    on_each_link(|rig, _| {
        let [a, b] = rig.nodes();
        let ((_, remote), peer) = (b.expose(vec![0; 8]), a.peer(&b));
        a.deliver(&b, 8);
        write(&a, &b, (&remote, 0), 8, Options::new());
        a.send_with(&b, DONE, Vec::new(), Options::new().fence());
        let injected = a.domain().inject_now(a.endpoint, peer, 1, &[], Options::new());
        assert!(matches!(injected, Err(Error::Busy(_))), "{injected:?}");
        a.successes(2);
    });
}
