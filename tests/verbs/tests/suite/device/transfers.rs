//! Remote reads and writes over reliable connections.

use std::cell::Cell;
use std::time::Duration;

use cambric_hal::{
    Access, AccessFault, Device, Direction, Error, PeerFault, Policy, Rdma as _, Token, Wait,
};

use super::node::{ACCEPTED, DIALLED, Node, WRITE, is_readable, noise, now, run, until};

#[test]
fn every_size_is_moved_in_both_directions() {
    const LEN: usize = 1 << 20;
    let (mut a, mut b) = Node::pair(|_| {});
    let source = a.register(noise(1, LEN), Access::READ);
    let [written, read] = [Access::WRITE, Access::empty()].map(|may| b.register(vec![0; LEN], may));
    let cuts = [0, 1, 9, 73, 138, 4234, 8331, 100_000, LEN];
    for (token, cut) in (0..).zip(cuts.windows(2)) {
        let (at, len) = (cut[0], cut[1] - cut[0]);
        a.start(DIALLED, source.transfer(WRITE, written.keys, at, len), token).unwrap();
        b.start(ACCEPTED, read.transfer(Direction::Read, source.keys, at, len), token).unwrap();
    }
    run(&mut a, &mut b, |a, b| a.done.len() == 8 && b.done.len() == 8);
    let expected: Vec<_> = (0..8).map(|token| (token, Ok(()))).collect();
    assert_eq!((&a.heard.done, &b.heard.done), (&expected, &expected));
    assert!(written.contents() == noise(1, LEN) && read.contents() == noise(1, LEN));
    assert_eq!((a.heard.packets.len(), b.heard.packets.len()), (0, 1), "set-up stays private");
}

#[test]
fn immediates_beyond_the_shared_queue_wait_and_none_is_lost() {
    let (mut a, mut b) = Node::pair(|config| {
        (config.connections.immediates, config.connections.transfers_per_peer) = (7, 50);
    });
    let (source, target) =
        (a.register(noise(2, 800), Access::empty()), b.register(vec![0; 800], Access::WRITE));
    let (mut next, mut refusals) = (0, 0);
    until(|| {
        while next < 200 {
            let direction = Direction::Write { immediate: Some(0x0102_0300 + next) };
            match a.start(
                DIALLED,
                source.transfer(direction, target.keys, next as usize * 4, 4),
                next,
            ) {
                Ok(()) => next += 1,
                Err(error) => {
                    assert!(matches!(error, Error::Busy(_)), "{error}");
                    refusals += 1;
                    break;
                }
            }
        }
        (a.poll().heard.done.len(), b.poll().heard.immediates.len()) == (200, 200)
    });
    assert!(refusals > 0 && a.heard.done.iter().all(|(_, result)| result.is_ok()));
    assert!(b.heard.immediates.into_iter().eq((0..200).map(|n| (ACCEPTED, 0x0102_0300 + n, 4))));
    assert_eq!(target.contents(), noise(2, 800));
}

#[test]
fn a_refused_access_fails_alone_and_what_was_flushed_behind_it_arrives_once() {
    let (mut a, mut b) = Node::pair(|_| {});
    let source = a.register(vec![7; 4096], Access::empty());
    let [open, read_only, revoked] =
        [Access::WRITE, Access::READ, Access::WRITE].map(|may| b.register(vec![0; 500], may));
    b.device.deregister(revoked.keys.local_key);
    let writes = [(open, 0), (revoked, 0), (open, 100), (open, 401), (read_only, 0), (open, 200)];
    for (token, (target, at)) in (0..).zip(writes) {
        let direction = Direction::Write { immediate: Some(token) };
        a.start(DIALLED, source.transfer(direction, target.keys, at, 100), token).unwrap();
    }
    run(&mut a, &mut b, |a, b| a.done.len() == 6 && b.immediates.len() >= 3);
    let (good, bad) = (Ok(()), Err(Error::Access(AccessFault::Key)));
    assert_eq!(a.heard.done, (0..).zip([good, bad, good, bad, bad, good]).collect::<Vec<_>>());
    assert_eq!(b.heard.immediates, [0, 2, 5].map(|data| (ACCEPTED, data, 100)));
    assert_eq!(open.contents(), [&[7; 300][..], &[0; 200]].concat());
    assert_eq!([read_only.contents(), revoked.contents()], [[0; 500]; 2]);
    assert_eq!((a.heard.down, b.heard.down), (vec![], vec![]));
}

#[test]
fn a_pair_that_fails_is_given_back_at_both_ends() {
    let (mut a, mut b) =
        Node::linked(|config| config.connections.idle_timeout = Duration::from_secs(999));
    let (source, target) =
        (a.register(vec![7; 999], Access::empty()), b.register(vec![0; 999], Access::WRITE));
    let [mut refused, mut unregistered] = [source.transfer(WRITE, target.keys, 0, 999); 2];
    refused.remote_address += 1;
    unregistered.local_key ^= 0x10_0000;
    for transfer in [refused, unregistered] {
        a.connect(DIALLED, &mut b).unwrap();
        a.start(DIALLED, transfer, 0).unwrap();
        until(|| (a.poll().device.pairs(), b.poll().device.pairs()) == (0, 0));
        assert!(a.heard.done.pop().unwrap().1.is_err());
    }
}

#[test]
fn a_wrong_local_key_fails_its_transfer_and_the_next_one_reconnects() {
    let (mut a, mut b) = Node::pair(|_| {});
    let (source, target) =
        (a.register(noise(3, 999), Access::empty()), b.register(vec![0; 999], Access::WRITE));
    let good = source.transfer(WRITE, target.keys, 0, 999);
    let mut bad = good;
    bad.local_key ^= 0x10_0000;
    for (token, transfer) in [(0, bad), (1, good)] {
        a.connect(DIALLED, &mut b).unwrap();
        a.start(DIALLED, transfer, token).unwrap();
        run(&mut a, &mut b, |a, _| a.done.len() > token as usize);
    }
    assert!(a.heard.done[0].1.unwrap_err().to_string().contains("not registered"));
    assert_eq!((a.heard.done[1], target.contents()), ((1, Ok(())), noise(3, 999)));
}

#[test]
fn a_transfer_waits_outside_for_its_connection_and_both_sides_may_dial_at_once() {
    let (mut a, mut b) = Node::linked(|_| {});
    let (source, target) =
        (a.register(vec![7; 30], Access::READ), b.register(vec![0; 30], Access::WRITE));
    let (write, read) = (WRITE, Direction::Read);
    let refusals = [
        a.start(DIALLED, source.transfer(write, target.keys, 0, 30), 0),
        b.start(ACCEPTED, target.transfer(read, source.keys, 0, 30), 0),
    ];
    assert!(refusals.iter().all(|refusal| matches!(refusal, Err(Error::Busy(_)))));
    a.connect(DIALLED, &mut b).unwrap();
    b.connect(ACCEPTED, &mut a).unwrap();
    assert_eq!((a.device.pairs(), b.device.pairs(), target.contents()), (2, 2, vec![0; 30]));
}

#[test]
fn the_first_transfer_needs_no_poll_by_its_target() {
    let (mut a, mut b) = Node::linked(|_| {});
    let (source, target) =
        (a.register(vec![7; 30], Access::empty()), b.register(vec![0; 30], Access::WRITE));
    let write = source.transfer(Direction::Write { immediate: Some(5) }, target.keys, 0, 30);
    until(|| a.poll().start(DIALLED, write, 0).is_ok());
    until(|| a.poll().heard.done == [(0, Ok(()))]);
    assert_eq!(target.contents(), [7; 30]);
    until(|| b.poll().heard.immediates == [(ACCEPTED, 5, 30)]);
}

#[test]
fn queued_transfers_can_be_recalled_or_closed() {
    let (mut a, mut b) = Node::pair(|_| {});
    let (source, target) =
        (a.register(vec![7; 30], Access::READ), b.register(vec![0; 30], Access::WRITE));
    let write = |at| source.transfer(WRITE, target.keys, at, 10);
    (0..3).for_each(|token| a.start(DIALLED, write(token as usize * 10), token).unwrap());
    a.device.recall(DIALLED, Token(1));
    run(&mut a, &mut b, |a, _| a.done.len() == 3);
    assert_eq!(a.heard.done, [(1, Err(Error::Cancelled)), (0, Ok(())), (2, Ok(()))]);
    assert_eq!(target.contents(), [[7; 10], [0; 10], [7; 10]].concat());

    b.start(ACCEPTED, target.transfer(Direction::Read, source.keys, 0, 1), 9).unwrap();
    assert!(!b.device.is_settled(ACCEPTED));
    b.device.close(ACCEPTED);
    run(&mut a, &mut b, |a, _| !a.down.is_empty());
    assert_eq!(b.heard.done, [(9, Err(Error::Cancelled))]);
    assert_eq!(a.heard.down, [(DIALLED, PeerFault::Closed.into())]);
    assert_eq!(a.start(DIALLED, write(0), 3), Err(Error::Stale("peer slot")));
}

#[test]
fn a_pair_that_either_end_cannot_make_leaves_the_transfer_to_packets_for_a_while() {
    let is_first = Cell::new(true);
    let (mut a, mut b) = Node::linked(|config| config.connections.pairs = is_first.take().into());
    assert!(matches!(b.connect(ACCEPTED, &mut a), Err(Error::Unsupported(_))));
    assert!(matches!(a.connect(DIALLED, &mut b), Err(Error::Unsupported(_))));
    assert_eq!((a.device.pairs(), &a.heard.done, &a.heard.down), (0, &vec![], &vec![]));

    let (region, mut patient) = (a.register(vec![0], Access::WRITE), Policy::DEFAULT);
    patient.silence_timeout = None;
    a.device.set_policy(patient);
    a.device.poll(now() + Duration::from_secs(11), 64, &mut a.heard);
    let retried = a.start(DIALLED, region.transfer(WRITE, region.keys, 0, 1), 0);
    assert!(matches!(retried, Err(Error::Busy(_))));
}

#[test]
fn an_idle_pair_is_given_back_at_both_ends_and_made_again() {
    let (mut a, mut b) =
        Node::linked(|config| config.connections.idle_timeout = Duration::from_millis(500));
    for _ in 0..2 {
        a.connect(DIALLED, &mut b).unwrap();
        until(|| (a.poll().device.pairs(), b.poll().device.pairs()) == (0, 0));
    }
}

#[test]
fn completions_and_immediates_wake_sleepers() {
    let (mut a, mut b) = Node::pair(|_| {});
    let (source, target) = (
        a.register(vec![7; 1 << 16], Access::empty()),
        b.register(vec![0; 1 << 16], Access::WRITE),
    );
    let write = source.transfer(Direction::Write { immediate: Some(1) }, target.keys, 0, 1 << 16);
    a.start(DIALLED, write, 0).unwrap();
    run(&mut a, &mut b, |a, b| a.done.len() == 1 && b.immediates.len() == 1);
    let signal = |node: &Node, millis| {
        is_readable(node.device.wait_descriptor().unwrap(), Duration::from_millis(millis))
    };
    until(|| {
        [&mut a, &mut b].map(|n| n.poll().device.prepare_wait() != Wait::Ready && !signal(n, 50))
            == [true; 2]
    });

    a.start(DIALLED, write, 1).unwrap();
    assert!(a.device.prepare_wait() == Wait::Ready || signal(&a, 20_000));
    assert!(signal(&b, 20_000));
    assert_eq!((a.poll().heard.done.len(), b.poll().heard.immediates.len()), (2, 2));
}
