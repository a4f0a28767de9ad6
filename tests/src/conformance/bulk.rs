//! Paged writes, scatters, tallies of immediates, and the list of what is pending.

use std::time::Duration;

use cambric_core::{
    AccessFault, Awaited, Binding, Counted, Error, Match, Operation, OperationKind, Options,
    PageMap, Peer, RemoteRegion, Scatter,
};

use crate::{LIMITS, Node, Rig, assert_pattern, pattern};

fn write_pages(
    (from, to): (&Node, &Node),
    region: &RemoteRegion,
    pages: PageMap<'_>,
    bytes: Vec<u8>,
    options: Options,
) -> Result<Operation, Error> {
    let peer = from.peer(to);
    Ok(from.domain().write_pages(from.endpoint, peer, (region, 0), pages, bytes, options)?)
}

fn expect(node: &Node, data: u32, count: u32, from: Option<Peer>, options: Options) -> Operation {
    node.domain().expect_immediates(node.endpoint, data, count, from, options).unwrap()
}

fn tallying(rig: &Rig) -> Node {
    let node = rig.node(&LIMITS);
    node.configure(|options| options.tally_immediates = true);
    node
}

pub(super) fn pages_land_where_they_are_mapped_with_one_completion(rig: &Rig) {
    let [a, b] = rig.nodes();
    let (from, to) = ([3, 4, 5, 0, 7, 7], [0, 1, 2, 6, 4, 5]);
    for size in [1, 100, 4096, 65_536] {
        let ((region, remote), source) = (b.expose(vec![0; 8 * size]), pattern(1, 8 * size));
        let pages = PageMap::new(size, &from, &to);
        let posted = write_pages((&a, &b), &remote, pages, source.clone(), Options::new());
        let done = a.outcome(posted).unwrap();
        assert_eq!(
            (done.kind, done.len, done.peer),
            (OperationKind::Write, 6 * size, Some(a.peer(&b)))
        );
        assert_eq!(*done.buffer, source);

        let mut expected = vec![0; 8 * size];
        for (from, to) in from.into_iter().zip(to) {
            let page = &source[from as usize * size..][..size];
            expected[to as usize * size..][..size].copy_from_slice(page);
        }
        assert!(b.contents(region) == expected, "pages of {size} bytes");
    }
    a.await_empty_pools();
}

pub(super) fn many_shuffled_parts_go_there_and_back_and_each_is_counted(rig: &Rig) {
    let [a, b] = rig.nodes();
    let counter = b.domain().open_counter().unwrap();
    let kinds = Counted::REMOTE_WRITES | Counted::REMOTE_READS;
    let mut rng = fastrand::Rng::with_seed(1);
    for (longest, is_counted) in [(3, false), (5000, false), (90_000, false), (5000, true)] {
        if is_counted {
            b.domain().bind(b.endpoint, Binding::Counter(counter, kinds)).unwrap();
        }
        let (room, mut places) = (50 * longest, Vec::from_iter(0..50));
        let ((region, remote), source) = (b.expose(vec![0; room]), pattern(1, room));
        rng.shuffle(&mut places);
        let (mut parts, mut there, mut back) = (Vec::new(), vec![0; room], vec![0; room]);
        for (index, place) in places.into_iter().enumerate() {
            let bytes = index * longest..index * longest + rng.usize(..=longest);
            there[place * longest..][..bytes.len()].copy_from_slice(&source[bytes.clone()]);
            back[bytes.clone()].copy_from_slice(&source[bytes.clone()]);
            parts.push(Scatter::new(bytes, a.peer(&b), (&remote, (place * longest) as u64)));
        }
        let written = a.domain().scatter(a.endpoint, &parts, source, Options::new());
        a.outcome(written.map_err(Error::from)).unwrap();
        assert!(b.contents(region) == there, "parts of up to {longest} bytes");
        let read = a.domain().gather(a.endpoint, &parts, vec![0; room], Options::new());
        let done = a.outcome(read.map_err(Error::from)).unwrap();
        assert!(done.kind == OperationKind::Read && *done.buffer == back, "{longest} bytes");

        b.domain().revoke(region).unwrap();
        let late = a.domain().gather(a.endpoint, &parts, vec![0; room], Options::new());
        assert_eq!(a.outcome(late.map_err(Error::from)).err(), Some(AccessFault::Key.into()));
    }
    assert_eq!(b.domain().count(counter).unwrap().successes, 100);
    a.await_empty_pools();
}

pub(super) fn a_bad_page_refuses_the_whole_write(rig: &Rig) {
    let mut limits = LIMITS;
    limits.sends = 4;
    let (a, b) = (rig.node(&limits), rig.node(&LIMITS));
    let (region, remote) = b.expose(vec![0; 64]);
    let post = |size, from: &[u32], to: &[u32]| {
        write_pages((&a, &b), &remote, PageMap::new(size, from, to), vec![1; 64], Options::new())
    };
    assert!(matches!(post(8, &[0, 8], &[0, 2]), Err(Error::Invalid(_))));
    assert!(matches!(post(usize::MAX, &[u32::MAX], &[0]), Err(Error::Invalid(_))));
    assert!(matches!(post(8, &[0, 1], &[0]), Err(Error::Invalid(_))));
    assert!(matches!(post(0, &[0], &[0]), Err(Error::Invalid(_))));
    assert!(matches!(post(8, &[0; 4], &[0; 4]), Err(Error::Limit(_))));
    assert_eq!(post(8, &[0, 2], &[0, 8]), Err(AccessFault::Range.into()));
    assert_eq!(a.outcome(post(8, &[], &[])).unwrap().len, 0);
    a.assert_quiet();
    assert_eq!(b.contents(region), [0; 64]);
}

pub(super) fn a_scatter_reaches_many_peers_and_names_the_one_that_failed(rig: &Rig) {
    let [a, b, c] = rig.nodes();
    let ((at_b, remote_b), (at_c, remote_c)) = (b.expose(vec![0; 70_000]), c.expose(vec![0; 16]));
    let parts = [
        Scatter::new(0..70_000, a.peer(&b), (&remote_b, 0)),
        Scatter::new(0..8, a.peer(&c), (&remote_c, 8)),
    ];
    let scatter =
        |seed| a.domain().scatter(a.endpoint, &parts, pattern(seed, 70_000), Options::new());
    scatter(1).unwrap();
    assert_eq!(a.success().len, 70_008);
    assert_pattern(&b.contents(at_b), 1, 70_000);
    assert_pattern(&c.contents(at_c)[8..], 1, 8);

    c.domain().revoke(at_c).unwrap();
    scatter(2).unwrap();
    let done = a.next();
    assert_eq!((done.result, done.peer), (Err(AccessFault::Key.into()), Some(a.peer(&c))));
    assert_pattern(&done.buffer, 2, 70_000);
    assert_pattern(&b.contents(at_b), 2, 70_000);
    a.await_empty_pools();
}

pub(super) fn a_paged_write_ends_once_when_cancelled_or_closed(rig: &Rig) {
    let [a, b] = rig.nodes();
    let (_, remote) = b.expose(vec![0; 4 << 16]);
    let post = || {
        let pages = PageMap::new(1 << 16, &[0, 1, 2, 3], &[3, 2, 1, 0]);
        write_pages((&a, &b), &remote, pages, pattern(1, 4 << 16), Options::new()).unwrap()
    };
    let unstarted = post();
    assert!(a.domain().cancel(unstarted));
    assert_eq!(a.failure(), Error::Cancelled);

    a.deliver(&b, 8);
    post();
    a.domain().close_endpoint(a.endpoint).unwrap();
    let done = a.next();
    assert_eq!(done.result, Err(Error::Cancelled));
    assert_pattern(&done.buffer, 1, 4 << 16);
}

pub(super) fn a_tally_counts_its_own_immediates_early_and_late(rig: &Rig) {
    let (a, b) = (rig.node(&LIMITS), tallying(rig));
    let (region, remote) = b.expose(vec![0; 4 * 20_000]);
    let write = |pages: &[u32], data| {
        let (pages, options) = (PageMap::new(20_000, pages, pages), Options::new().data(data));
        a.outcome(write_pages((&a, &b), &remote, pages, pattern(1, 4 * 20_000), options)).unwrap();
    };
    write(&[0, 1], 7);
    write(&[0], 8);
    let tally = expect(&b, 7, 4, None, Options::new().context(5));
    b.assert_quiet();
    write(&[3, 2, 2], 7);
    let done = b.outcome(Ok(tally)).unwrap();
    assert_eq!((done.kind, done.context, done.data), (OperationKind::Tally, 5, Some(7)));
    assert_eq!(done.len, 4 * 20_000);
    assert_pattern(&b.contents(region), 1, 4 * 20_000);
    for (data, count) in [(8, 1), (7, 1), (9, 0)] {
        b.outcome(Ok(expect(&b, data, count, Some(b.peer(&a)), Options::new()))).unwrap();
    }
    write(&[0], 1 << 32);
    assert_eq!(b.success().kind, OperationKind::Immediate);
    b.await_empty_pools();
}

pub(super) fn a_tally_fails_on_its_deadline_or_its_senders_death(rig: &Rig) {
    let (a, b) = (rig.node(&LIMITS), tallying(rig));
    let untallied = a.domain().expect_immediates(a.endpoint, 1, 1, None, Options::new());
    assert!(matches!(untallied, Err(Error::Invalid(_))));
    expect(&b, 1, 1, None, Options::new().deadline(rig.now() + Duration::from_millis(5)));
    assert_eq!(b.failure(), Error::TimedOut);

    let (_, remote) = b.expose(vec![0; 8]);
    expect(&b, 1, 2, Some(b.peer(&a)), Options::new());
    a.outcome(a.write(&b, (&remote, 0), vec![1; 8].into(), Options::new().data(1))).unwrap();
    b.configure(|options| options.policy.silence_timeout = Some(Duration::from_secs(1)));
    a.kill();
    assert!(matches!(b.failure(), Error::Peer(_)));
}

pub(super) fn a_batch_is_one_pending_line_whichever_way_it_goes(rig: &Rig) {
    let [a, b] = rig.nodes();
    let (_, remote) = b.expose(vec![0; 24]);
    let parts = [0, 8, 16].map(|at| Scatter::new(at..at + 8, a.peer(&b), (&remote, at as u64)));
    let write = a.domain().scatter(a.endpoint, &parts, vec![1; 24], Options::new()).unwrap();
    let read = a.domain().gather(a.endpoint, &parts, vec![0; 24], Options::new()).unwrap();
    let listed = Vec::from_iter(a.domain().pending(a.endpoint).unwrap().map(|it| it.operation));
    assert_eq!(listed, [write, read]);
    a.successes(2);
}

pub(super) fn a_stuck_endpoint_says_what_each_operation_waits_for(rig: &Rig) {
    let [a, b] = rig.nodes();
    let pending = || a.domain().pending(a.endpoint).unwrap().collect::<Vec<_>>();
    let awaited = || pending().iter().map(|pending| pending.waits_for).collect::<Vec<_>>();
    let receive = a.receive(Match::tag(16), 8);
    a.send(&b, 1, pattern(1, 300_000));
    a.send_with(&b, 2, vec![2], Options::new().fence());
    assert_eq!(awaited(), [Awaited::Message, Awaited::Handshake, Awaited::Fence]);
    b.await_unexpected(Match::tag(1));
    assert_eq!(awaited(), [Awaited::Message, Awaited::Receive, Awaited::Fence]);
    let line = "Receive (context 0, tag 0x10) waits for a matching message";
    assert_eq!(pending()[0].to_string(), line);

    b.receive(Match::tag(1), 300_000);
    b.success();
    a.successes(2);
    assert!(a.domain().cancel(receive));
    assert_eq!((a.failure(), awaited()), (Error::Cancelled, vec![]));
}
