//! Counts of immediates belong to one process, and cost little when they are abandoned.

use cambric_core::{Error, Options, PageMap, Peer, RemoteRegion};
use cambric_hal_sim::Network;
use cambric_tests::{LIMITS, Node, Rig};

use super::{name, timeout};
use crate::on_each_link;

fn target(rig: &Rig) -> (Node, RemoteRegion) {
    let node = rig.node(&LIMITS);
    node.configure(|options| options.tally_immediates = true);
    let (_, remote) = node.expose(vec![0; 1024]);
    (node, remote)
}

/// Writes `count` pages, each with the immediate `data`.
fn write(node: &Node, target: &Node, remote: &RemoteRegion, data: u32, count: usize) {
    let options = Options::new().data(data.into());
    for _ in 0..count {
        node.insist(|| node.write(target, (remote, 0), vec![1; 64].into(), options));
    }
    node.successes(count);
}

fn expect(node: &Node, data: u32, count: u32, from: Option<Peer>) -> Result<(), Error> {
    node.domain().expect_immediates(node.endpoint, data, count, from, Options::new()).map(drop)
}

#[test]
fn a_successor_never_makes_up_a_dead_writers_count() {
    type Source = fn(&Node, &Node) -> Option<Peer>;
    let sources: [Source; 3] = [|_, _| None, |a, b| Some(a.peer(b)), |a, b| Some(name(a, b))];
    let cases = sources.into_iter().flat_map(|source| {
        [Network::kill, Network::power_off]
            .into_iter()
            .flat_map(move |end| (0..3).map(move |when| (source, end, when)))
    });
    for (source, end, when) in cases {
        on_each_link(|rig, network| {
            let ((target, remote), first) = (target(rig), rig.node(&LIMITS));
            let (from, number, mut posted) = (source(&target, &first), first.number, Ok(()));
            let mut post_at = |now| {
                if now == when {
                    posted = expect(&target, 3, 16, from);
                }
            };
            post_at(0);
            write(&first, &target, &remote, 3, 8);
            end(network, number);
            drop(first);
            post_at(1);
            let second = rig.restart(number, &LIMITS);
            write(&second, &target, &remote, 3, 8);
            post_at(2);
            rig.run_for(timeout());
            let ended = target.try_next().map(|done| done.result);
            assert_ne!(ended, Some(Ok(())), "{from:?}, posted at step {when}");
            assert!(when > 0 || (posted.is_ok() && ended.is_some()), "it waits for the dead");
        });
    }
}

#[test]
fn living_writers_add_up_and_one_that_was_never_counted_may_die() {
    on_each_link(|rig, _| {
        let ((target, remote), [a, b, bystander]) = (target(rig), rig.nodes());
        write(&a, &target, &remote, 3, 8);
        expect(&target, 3, 16, None).unwrap();
        write(&bystander, &target, &remote, 4, 1);
        bystander.kill();
        rig.run_for(timeout());
        write(&b, &target, &remote, 3, 8);
        assert_eq!(target.success().len, 16 * 64);
    });
}

#[test]
fn abandoned_immediates_take_one_record_for_each_request_and_can_be_forgotten() {
    // Together they are nine times the limit on unexpected messages.
    const REQUESTS: u32 = 152;
    const PAGES: u32 = 256;
    on_each_link(|rig, _| {
        let ((target, remote), writer) = (target(rig), rig.node(&LIMITS));
        let (peer, pages) = (writer.peer(&target), Vec::from_iter(0..PAGES));
        for request in 0..REQUESTS {
            let (map, options) =
                (PageMap::new(4, &pages, &pages), Options::new().data(request.into()));
            let posted = writer.domain().write_pages(
                writer.endpoint,
                peer,
                (&remote, 0),
                map,
                vec![1; 1024],
                options,
            );
            writer.outcome(posted.map_err(Error::from)).unwrap();
        }
        writer.deliver(&target, 100);
        assert_eq!(target.stats().unexpected_messages.in_use, REQUESTS);
        for request in 0..REQUESTS {
            assert_eq!(
                target.domain().forget_immediates(target.endpoint, request),
                Ok(PAGES.into())
            );
        }
        target.await_empty_pools();
        expect(&target, 0, 1, None).unwrap();
        target.assert_quiet();
    });
}

#[test]
fn a_tally_with_several_writers_fails_when_one_falls_silent() {
    on_each_link(|rig, network| {
        let ((target, remote), [a, b]) = (target(rig), rig.nodes());
        expect(&target, 3, 3, None).unwrap();
        [&a, &b].into_iter().for_each(|writer| write(writer, &target, &remote, 3, 1));
        rig.run_for(timeout());
        network.power_off(b.number);
        drop(b);
        assert!(matches!(target.failure(), Error::Peer(_)));
    });
}

#[test]
fn early_immediates_share_a_record_behind_one_of_another_length() {
    on_each_link(|rig, _| {
        let ((target, remote), [writer]) = (target(rig), rig.nodes());
        writer
            .outcome(writer.write(&target, (&remote, 0), "1".into(), Options::new().data(3)))
            .unwrap();
        write(&writer, &target, &remote, 3, 20);
        rig.settle();
        assert_eq!(target.stats().unexpected_messages.in_use, 2);
        expect(&target, 3, 21, None).unwrap();
        assert_eq!(target.success().len, 1 + 20 * 64);
    });
}
