//! Arenas, windows, and paged reads and writes.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use cambric::{
    Access, AccessFault, Arena, Awaited, Error, Lease, Level, Match, Node, PageFault, RemotePages,
    Transfer, Transport,
};

use crate::{
    LONG, TRANSPORTS, acquainted, open, pattern, poll_once, reopen, run, until, well_known,
};

const PAGE: usize = 4096;

/// An arena whose pages are leased in a random order.
fn shuffled(node: &Node, page_len: usize, pages: usize) -> Arena {
    let arena = node.arena(page_len, pages).unwrap();
    let mut singles: Vec<_> = (0..pages).map(|_| arena.lease(1).unwrap()).collect();
    fastrand::Rng::with_seed(pages as u64).shuffle(&mut singles[pages / 4..]);
    arena
}

pub(crate) fn filled(mut lease: Lease, seed: u64) -> Lease {
    for (page, number) in lease.pages_mut().zip(seed..) {
        fastrand::Rng::with_seed(number).fill(page);
    }
    lease
}

pub(crate) fn holds(lease: &Lease, seed: u64) -> bool {
    lease.pages().zip(seed..).all(|(page, number)| page == pattern(page.len(), number))
}

#[test]
fn shuffled_pages_are_written_and_read_and_the_notification_comes_last() {
    for transport in TRANSPORTS {
        let (a, b, peer) = acquainted(transport);
        let (here, there) = (shuffled(&a, PAGE, 2000), shuffled(&b, PAGE, 1001));
        let window = there.lease(1000).unwrap().open_for_writes().unwrap();
        let remote = RemotePages::from_bytes(&window.remote().to_bytes()).unwrap();
        let source = filled(here.lease(1000).unwrap(), 1);
        let landed = std::thread::scope(|scope| {
            let notified = Transfer::new().notify(5, "done");
            scope.spawn(|| run(a.write_lease(peer, source, &remote, notified)).unwrap());
            assert_eq!(run(b.receive(Match::tag(5))).unwrap().bytes, b"done");
            window.close().unwrap()
        });
        assert!(holds(&landed, 1));
        assert!(b.stats().packets_sent < 400, "{transport}: each page was answered");

        let window = Arc::new(landed).open_for_reads().unwrap();
        let read = a.read_lease(peer, here.lease(1000).unwrap(), window.remote(), Transfer::new());
        assert!(holds(&run(read).unwrap(), 1));
        drop(window);
        assert_eq!((here.free_pages(), there.free_pages()), (2000, 1001));
    }
}

#[test]
fn a_notification_never_goes_to_the_successor_of_the_process_that_has_the_pages() {
    for (transport, has_moved) in TRANSPORTS.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let ((config, name), sender) = (well_known(transport, 9), open(transport));
        let (first, peer) = (reopen(&config), sender.peer(&name).unwrap());
        let window = first.arena(PAGE, 1).unwrap().lease(1).unwrap().open_for_writes().unwrap();
        let (source, remote) = (sender.arena(PAGE, 1).unwrap().lease(1), window.remote().clone());
        let notified = Transfer::new().notify(5, "done");
        let mut write = pin!(sender.write_lease(peer, source.unwrap(), &remote, notified));
        until(|| poll_once(write.as_mut()).is_pending() && !sender.pending().is_empty());
        first.progress_in_thread().unwrap();
        until(|| sender.pending().is_empty());
        first.with_domain(|domain, endpoint| domain.close_endpoint(endpoint)).unwrap();
        assert!(run(sender.receive(Match::tag(1).from(peer))).is_err());

        let successor = reopen(&config);
        successor.progress_in_thread().unwrap();
        let reach = || until(|| run(sender.send_to_level(peer, 1, "", Level::Arrival)).is_ok());
        if has_moved {
            reach();
        }
        let ended = run(write);
        assert!(matches!(ended, Err(Error::Peer(_))), "{transport}: {ended:?}");
        reach();
        assert!(successor.unexpected().iter().all(|it| it.tag == Some(1)));
    }
}

#[test]
fn one_lease_feeds_several_writes_at_once_and_a_notification_keeps_its_level() {
    let (a, b, peer) = acquainted(Transport::Shm);
    let source = Arc::new(filled(shuffled(&a, PAGE, 300).lease(300).unwrap(), 1));
    let there = shuffled(&b, PAGE, 600);
    let windows = [(); 2].map(|()| there.lease(300).unwrap().open_for_writes().unwrap());
    let write = |at: usize, level| {
        let transfer = Transfer::new().notify(at as u64, "").level(level);
        Box::pin(a.write_lease(peer, source.clone(), windows[at].remote(), transfer))
    };
    let (mut delivered, arrived) = (write(0, Level::Delivery), write(1, Level::Arrival));
    assert!(poll_once(delivered.as_mut()).is_pending());
    run(arrived).unwrap();
    until(|| poll_once(delivered.as_mut()).is_pending() && b.unexpected().len() == 2);
    assert!(matches!(a.pending()[..], [it] if it.waits_for == Awaited::Receive));
    run(b.receive(Match::tag(0))).unwrap();
    run(delivered).unwrap();
    assert!(windows.into_iter().all(|window| holds(&window.close().unwrap(), 1)));
}

#[test]
fn parts_of_pages_go_between_strides_and_each_carries_the_immediate() {
    let (a, b, peer) = acquainted(Transport::Shm);
    let (region, remote) = b.share(vec![b'.'; 12], Access::all()).unwrap();
    let remote = RemotePages::new(remote, 3, &[3, 0, 1]);
    let arena = a.arena_in(b"aAAabBBbcCCc".to_vec(), 4).unwrap();
    let lease = Arc::new(arena.lease(3).unwrap());
    let middles = Transfer::new().part(1, 1, 2).immediate(9);
    run(a.write_lease(peer, lease.clone(), &remote, middles)).unwrap();
    assert_eq!(run(b.expect_immediates(9, 2, None)), Ok(4));
    assert_eq!([b.forget_immediates(9), b.forget_immediates(9)], [Ok(1), Ok(0)]);

    let lease = Arc::into_inner(lease).unwrap();
    let lease = run(a.read_lease(peer, lease, &remote, Transfer::new().part(2, 0, 2))).unwrap();
    assert_eq!(lease.pages().collect::<Vec<_>>().concat(), b"aA.AbB.BcC.C");
    assert_eq!(*b.revoke(region).unwrap(), *b".BB.CC....AA");
}

#[test]
fn a_window_opens_only_its_own_pages_and_only_until_it_is_dropped() {
    let (a, b, peer) = acquainted(Transport::Shm);
    let (here, there) = (a.arena(PAGE, 4).unwrap(), b.arena(PAGE, 3).unwrap());
    let mut lease = filled(there.lease(3).unwrap(), 7);
    let neighbour = lease.split_off(2);
    let window = lease.open_for_writes().unwrap();
    let write = |remote: &RemotePages| {
        let source = here.lease(remote.len()).unwrap();
        run(a.write_lease(peer, source, remote, Transfer::new().notify(1, "done")))
    };
    let refused = |first, last, fault| Error::Pages(PageFault::Refused { first, last, fault });
    // The last four bytes are the count of pages.
    let mut stretched = window.remote().to_bytes();
    let count = stretched.len() - 4;
    stretched[count] += 1;
    let stretched = RemotePages::from_bytes(&stretched).unwrap();
    assert_eq!(write(&stretched), Err(refused(2, 2, AccessFault::Range)));
    let read = a.read_lease(peer, here.lease(2).unwrap(), window.remote(), Transfer::new());
    assert_eq!(run(read).err(), Some(refused(0, 1, AccessFault::Rights)));

    let remote = window.remote().clone();
    drop(window);
    let reused = there.lease(2).unwrap();
    assert_eq!(write(&remote), Err(refused(0, 1, AccessFault::Key)));
    assert!(holds(&reused, 7) && holds(&neighbour, 9));
    run(a.send(peer, 2, "no notification came before this")).unwrap();
    assert_eq!(run(b.receive(Match::any_tag())).unwrap().tag, 2);
}

#[test]
fn pages_of_a_dropped_transfer_are_reused_only_once_nothing_touches_them() {
    const PAGES: usize = 600;
    for (transport, turns) in TRANSPORTS.into_iter().flat_map(|it| [(it, 0), (it, 2)]) {
        // The target works only once it is given a thread.
        let (target, node, _) = acquainted(transport);
        let peer = node.peer(&target.address()).unwrap();
        let (here, there) =
            (shuffled(&node, 16 << 10, 2 * PAGES), shuffled(&target, 16 << 10, 1300));
        let readable = Arc::new(filled(there.lease(PAGES).unwrap(), 1)).open_for_reads().unwrap();
        let writable = filled(there.lease(PAGES).unwrap(), 2).open_for_writes().unwrap();
        {
            let (source, room) =
                (filled(here.lease(PAGES).unwrap(), 2), here.lease(PAGES).unwrap());
            let mut write =
                pin!(node.write_lease(peer, source, writable.remote(), Transfer::new()));
            let mut read = pin!(node.read_lease(peer, room, readable.remote(), Transfer::new()));
            assert!(
                poll_once(write.as_mut()).is_pending() && poll_once(read.as_mut()).is_pending()
            );
            assert_eq!(node.pending().len(), 2, "each transfer is one line");
            // With the target's answers, the source fills its device, which then holds pages.
            for turn in [&target, &node].repeat(turns) {
                let idle = std::future::pending::<Result<(), Error>>();
                assert_eq!(turn.block_on(idle, Duration::from_micros(300)), Err(Error::TimedOut));
            }
        }
        target.progress_in_thread().unwrap();
        let mut reused = Vec::new();
        while reused.len() < 2 {
            until(|| here.lease(PAGES).map(|lease| reused.push(filled(lease, 9000))).is_ok());
        }
        until(|| node.pending().is_empty());
        assert!(reused.iter().all(|lease| holds(lease, 9000)), "{transport}: a late read landed");
        assert!(holds(&writable.close().unwrap(), 2), "{transport}: reused pages were sent");
    }
}

#[test]
fn a_transfer_ends_at_its_deadline_and_its_pages_come_back() {
    let (stalled, node, _) = acquainted(Transport::Shm);
    let peer = node.peer(&stalled.address()).unwrap();
    let (here, there) = (shuffled(&node, PAGE, 1000), stalled.arena(PAGE, 1000).unwrap());
    let window = Arc::new(there.lease(1000).unwrap()).open_for_reads().unwrap();
    let soon = Transfer::new().timeout(Duration::from_millis(10));
    let read = node.read_lease(peer, here.lease(1000).unwrap(), window.remote(), soon);
    assert_eq!(run(read).err(), Some(Error::TimedOut));
    until(|| here.free_pages() == 1000);
}

#[test]
fn bad_shapes_are_refused_by_name() {
    let (a, b, peer) = acquainted(Transport::Shm);
    let (arena, (_, region)) =
        (a.arena(8, 2).unwrap(), b.share(vec![0; 16], Access::all()).unwrap());
    let write = |page_len, pages: &[u32], transfer| {
        let remote = RemotePages::new(region, page_len, pages);
        let written = a.write_lease(peer, arena.lease(2).unwrap(), &remote, transfer);
        a.block_on(written, LONG).unwrap_err().to_string()
    };
    let (whole, part) = (Transfer::new, |here, there, len| Transfer::new().part(here, there, len));
    for (error, start) in [
        (write(8, &[0], whole()), "the lease has 2 pages, but the peer's list has 1"),
        (write(4, &[0, 1], whole()), "the peer's pages have 4 bytes, unlike the lease's"),
        (write(4, &[0, 1], part(0, 1, 4)), "the part ends outside the peer's pages of 4 bytes"),
        (write(8, &[0, 1], part(usize::MAX, 0, 2)), "the part ends outside the lease's pages of 8"),
        (write(8, &[1, 2], whole()), "page 1 of the list is refused: the range is outside"),
        (write(usize::MAX, &[0, u32::MAX], part(0, 0, 1)), "page 1 of the list is refused"),
    ] {
        assert!(error.starts_with(start), "{error}");
    }

    assert!(matches!(arena.lease(3), Err(Error::Limit(_))));
    assert!(matches!((arena.lease(2), arena.lease(1)), (Ok(_), Err(Error::Busy(_)))));
    for refused in [a.arena(0, 4), a.arena(4, 0), a.arena_in("read-only", 1)] {
        assert!(matches!(refused, Err(Error::Invalid(_))));
    }
    assert!(matches!(a.arena(usize::MAX, 2), Err(Error::NoMemory { .. })));
    let bytes = RemotePages::new(region, 8, &[0]).to_bytes();
    for len in (0..bytes.len()).filter(|&len| len != 9) {
        assert!(matches!(RemotePages::from_bytes(&bytes[..len]), Err(Error::Invalid(_))), "{len}");
    }
}
