//! Futures that are dropped or forgotten at awkward moments.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;
use std::{mem, thread};

use cambric::{Access, Awaited, Error, Match, Node, PageMap, Peer, Transport};

use crate::{LONG, TRANSPORTS, acquainted, pair, pattern, poll_once, post_and_stall, run, until};

const BIG: usize = 16 << 20;

fn is_moving_bytes(node: &Node) -> bool {
    node.pending().iter().any(|it| matches!(it.waits_for, Awaited::Bytes(_)))
}

/// Leaves `a` with a long send that `b` knows of. `a` then does no work until it is told to.
fn offer(a: &Node, b: &Node, peer: Peer, tag: u64) -> cambric::Operation {
    b.progress_in_thread().unwrap();
    a.send_blocking(peer, 0, &[], LONG).unwrap();
    run(b.receive(Match::tag(0))).unwrap();
    let send = post_and_stall(a, peer, tag, pattern(BIG, tag));
    until(|| b.stats().unexpected_messages.in_use == 1);
    send
}

#[test]
fn receives_dropped_at_random_lose_no_message_and_keep_the_order() {
    let len_of = |tag: u64| [0, 100, 200_000, 1_100_000][tag as usize % 4];
    for transport in TRANSPORTS {
        let (a, b, peer) = pair(transport);
        let sender = thread::spawn(move || {
            for tag in 0..200 {
                a.send_blocking(peer, tag, &pattern(len_of(tag), tag), LONG).unwrap();
            }
        });
        let (mut random, mut dropped) = (fastrand::Rng::with_seed(1), 0);
        for tag in 0..200 {
            let message = loop {
                let patience = Duration::from_micros(random.u64(..40));
                match b.block_on(b.receive(Match::any_tag()), patience) {
                    Err(Error::TimedOut) => dropped += 1,
                    message => break message.unwrap(),
                }
            };
            assert!(message.tag == tag && message.bytes == pattern(len_of(tag), tag), "{tag}");
        }
        b.progress_in_thread().unwrap();
        sender.join().unwrap();
        assert!(dropped > 0 && b.pending().is_empty());
    }
}

#[test]
fn a_receive_that_is_already_waiting_takes_over_from_one_that_is_dropped() {
    let (a, b, peer) = pair(Transport::Shm);
    offer(&a, &b, peer, 5);
    let mut first = Box::pin(b.receive(Match::any_tag()));
    assert!(poll_once(first.as_mut()).is_pending() && is_moving_bytes(&b));
    thread::scope(|scope| {
        let second = scope.spawn(|| run(b.receive(Match::tag(5))).unwrap());
        // The two receives, and the message that is arriving.
        until(|| b.pending().len() == 3);
        drop(first);
        assert!(poll_once(pin!(b.receive(Match::tag(6)))).is_pending());
        a.progress_in_thread().unwrap();
        assert!(second.join().unwrap().bytes == pattern(BIG, 5));
    });
}

#[test]
fn a_message_that_came_for_a_dropped_receive_keeps_its_place_among_its_senders() {
    // The receive wants tag 1, whose message is the first in one case and not in the other.
    for (transport, tags) in
        TRANSPORTS.into_iter().flat_map(|it| [(it, [1, 2, 3]), (it, [2, 1, 3])])
    {
        let (a, b, peer) = acquainted(transport);
        let mut dropped = Box::pin(b.receive(Match::tag(1)));
        assert!(poll_once(dropped.as_mut()).is_pending());
        tags.iter().for_each(|&tag| a.send_blocking(peer, tag, &[tag as u8], LONG).unwrap());
        until(|| b.unexpected().iter().map(|it| it.tag).eq(tags.map(Some)));
        let mut bytes = [0; 8];
        let first = b.receive_blocking(Match::any_tag(), &mut bytes, LONG).unwrap();
        assert_eq!((first.tag, &bytes[..first.len]), (tags[0], &[tags[0] as u8][..]));
        drop(dropped);
        for tag in &tags[1..] {
            assert_eq!(run(b.receive(Match::any_tag())).unwrap().bytes, [*tag as u8]);
        }
    }
}

#[test]
fn a_wider_receive_gets_the_message_of_one_that_is_dropped_or_forgotten() {
    for is_dropped in [true, false] {
        let (a, b, peer) = acquainted(Transport::Shm);
        let mut narrow = Box::pin(b.receive(Match::tag(1)));
        assert!(poll_once(narrow.as_mut()).is_pending());
        thread::scope(|scope| {
            let wide = scope.spawn(|| run(b.receive(Match::any_tag())).unwrap());
            until(|| b.pending().len() == 2);
            a.send_blocking(peer, 1, b"for either", LONG).unwrap();
            until(|| wide.is_finished() || !b.unexpected().is_empty());
            if is_dropped {
                drop(narrow)
            } else {
                mem::forget(narrow)
            }
            assert_eq!(wide.join().unwrap().bytes, b"for either");
        });
    }
}

#[test]
fn a_message_that_its_sender_withdraws_is_passed_over() {
    let (a, b, peer) = pair(Transport::Shm);
    let send = offer(&a, &b, peer, 5);
    let mut receive = pin!(b.receive(Match::any_tag()));
    assert!(poll_once(receive.as_mut()).is_pending() && is_moving_bytes(&b));
    a.with_domain(|domain, _| {
        assert!(domain.cancel(send));
        domain.poll();
    });
    a.send_blocking(peer, 6, b"instead", LONG).unwrap();
    assert_eq!(run(receive).unwrap().bytes, b"instead");
}

#[test]
fn a_dropped_send_holds_up_no_later_one_though_its_node_works_no_more() {
    for transport in TRANSPORTS {
        let (a, b, peer) = acquainted(transport);
        let long = a.send(peer, 1, vec![0; BIG]);
        assert_eq!(a.block_on(long, Duration::from_millis(5)).err(), Some(Error::TimedOut));
        a.send_blocking(peer, 2, b"later", LONG).unwrap();
        let message = b.block_on(b.receive(Match::any_tag()), LONG / 6).unwrap();
        assert_eq!(message.tag, 2, "{transport}");
    }
}

#[test]
fn a_dropped_send_that_nobody_had_asked_for_is_withdrawn() {
    let (a, b, peer) = pair(Transport::Shm);
    b.progress_in_thread().unwrap();
    let bytes: Arc<[u8]> = pattern(BIG, 1).into();
    let mut send = Box::pin(a.send(peer, 1, bytes.clone()));
    assert!(poll_once(send.as_mut()).is_pending());
    until(|| b.stats().unexpected_messages.in_use == 1);
    drop(send);
    until(|| Arc::strong_count(&bytes) == 1 && b.stats().unexpected_messages.in_use == 0);
}

#[test]
fn a_read_that_is_dropped_stops_and_one_that_is_forgotten_keeps_its_buffer() {
    #[derive(PartialEq)]
    enum End {
        Dropped,
        Forgotten,
        NodeForgotten,
    }
    for end in [End::Dropped, End::Forgotten, End::NodeForgotten] {
        let (a, b, peer) = pair(Transport::Shm);
        let (_, remote) = b.share(vec![0xff; BIG], Access::READ).unwrap();
        // The count of references shows who holds the buffer, and the words how far the read is.
        let words: Arc<[AtomicU32]> = (0..BIG / 4).map(|_| AtomicU32::new(0)).collect();
        let filled = || words.iter().filter(|word| word.load(Ordering::Relaxed) != 0).count();
        let mut read = Box::pin(a.read(peer, (&remote, 0), words.clone()));
        assert!(poll_once(read.as_mut()).is_pending());
        // The target works only while the reader cannot, so that it cannot finish at one go.
        until(|| {
            a.with_domain(|_, _| b.with_domain(|target, _| target.poll()));
            filled() > 0
        });
        if end == End::Dropped {
            drop(read)
        } else {
            mem::forget(read)
        }
        let filled_before = filled();
        assert!(filled_before < words.len());
        if end == End::NodeForgotten {
            mem::forget(a.clone());
        }

        b.progress_in_thread().unwrap();
        // This comes behind whatever the first read had asked for.
        a.read_blocking(peer, (&remote, 0), &mut vec![0; BIG], LONG).unwrap();
        until(|| a.pending().is_empty());
        let expected = if end == End::Dropped { (filled_before, 1) } else { (words.len(), 2) };
        assert_eq!((filled(), Arc::strong_count(&words)), expected);
        drop(a);
        until(|| Arc::strong_count(&words) == if end == End::NodeForgotten { 2 } else { 1 });
    }
}

#[test]
fn a_paged_write_that_is_dropped_sends_nothing_that_is_put_in_its_pages_afterwards() {
    const PAGE: usize = 256 << 10;
    for transport in TRANSPORTS {
        // The target works only once it is given a thread.
        let (target, node, _) = acquainted(transport);
        let peer = node.peer(&target.address()).unwrap();
        let (region, remote) = target.share(vec![0; BIG], Access::all()).unwrap();
        let words: Arc<[AtomicU32]> = (0..BIG / 4).map(|_| AtomicU32::new(1)).collect();
        let from = Vec::from_iter(0..(BIG / PAGE) as u32);
        let to = Vec::from_iter(from.iter().copied().rev());
        let pages = PageMap::new(PAGE, &from, &to);
        let write = node.write_pages(peer, (&remote, 0), pages, None, words.clone());
        assert_eq!(node.block_on(write, Duration::from_millis(10)).err(), Some(Error::TimedOut));

        words.iter().for_each(|word| word.store(2, Ordering::Relaxed));
        node.progress_in_thread().and(target.progress_in_thread()).unwrap();
        node.read_blocking(peer, (&remote, 0), &mut [0], LONG).unwrap();
        until(|| Arc::strong_count(&words) == 1);
        assert!(!target.revoke(region).unwrap().contains(&2), "{transport}");
    }
}
