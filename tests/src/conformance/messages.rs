//! Sending and receiving.

use cambric_core::{Buffer, Error, Match, OperationKind, Options};

use super::{CLASSES, SIZES};
use crate::{LIMITS, Rig, assert_pattern, pattern};

pub(super) fn every_size_arrives_when_expected(rig: &Rig) {
    let [a, b] = rig.nodes();
    for len in SIZES {
        a.deliver(&b, len);
        b.deliver(&a, len);
    }
    a.await_empty_pools();
}

pub(super) fn every_size_arrives_when_unexpected(rig: &Rig) {
    let [a, b] = rig.nodes();
    for len in SIZES {
        a.send(&b, 1, pattern(1, len));
        assert_eq!(b.await_unexpected(Match::tag(1)).len, len as u64);
        b.receive(Match::tag(1), len + 100);
        assert_pattern(b.success().bytes(), 1, len);
        a.success();
    }
    b.await_empty_pools();
}

pub(super) fn lengths_around_the_packet_size_arrive(rig: &Rig) {
    let [a, b] = rig.nodes();
    let route = a.reach(&b);
    for len in route.max_packet - 80..route.max_packet + 8 {
        a.deliver(&b, len);
    }
}

pub(super) fn completions_describe_their_operations(rig: &Rig) {
    let [a, b] = rig.nodes();
    let (to_b, from_a) = (a.peer(&b), b.peer(&a));
    for (len, tag, data) in CLASSES.into_iter().flat_map(|len| {
        [(None, None), (None, Some(0)), (Some(u64::MAX), None), (Some(0), Some(u64::MAX))]
            .map(|(tag, data)| (len, tag, data))
    }) {
        let wanted = tag.map_or(Match::untagged(), |_| Match::any_tag());
        let receive = b.receive_with(wanted, vec![0; len + 1].into(), Options::new().context(1));
        let options = data.map_or(Options::new(), |data| Options::new().data(data)).context(2);
        let bytes = pattern(3, len);
        let start = bytes.as_ptr();
        let send = a.try_send(to_b, tag, bytes.into(), options).unwrap();

        let got = b.success();
        assert_eq!((got.kind, got.operation, got.context), (OperationKind::Receive, receive, 1));
        assert_eq!((got.peer, got.tag, got.data, got.offset), (Some(from_a), tag, data, None));
        assert_eq!(got.buffer.len(), len + 1);
        assert_pattern(got.bytes(), 3, len);
        let sent = a.success();
        assert_eq!((sent.kind, sent.operation, sent.context), (OperationKind::Send, send, 2));
        assert_eq!((sent.peer, sent.len, sent.buffer.as_ptr()), (Some(to_b), len, start));
    }
}

pub(super) fn an_inject_is_copied_and_brings_no_completion(rig: &Rig) {
    let [a, b] = rig.nodes();
    let (peer, most) = (a.peer(&b), LIMITS.inject_bytes as usize);
    // The first round is posted before the handshake, so it has to be held.
    for _ in 0..2 {
        let lengths = [0, 1, 32, 33, 1000, most];
        for len in lengths {
            a.try_inject(peer, Some(1), &pattern(2, len), Options::new().data(3)).unwrap();
        }
        for len in lengths {
            b.receive(Match::tag(1), most);
            let got = b.success();
            assert_pattern(got.bytes(), 2, len);
            assert_eq!(got.data, Some(3));
        }
    }
    let too_long = a.try_inject(peer, None, &vec![0; most + 1], Options::new());
    assert!(matches!(too_long, Err(Error::Limit(_))), "{too_long:?}");
    a.await_empty_pools();
}

/// `bytes` as a list, cut unevenly and with an empty part.
pub(super) fn in_parts(bytes: &[u8], first: usize) -> Buffer {
    let (head, rest) = bytes.split_at(first.min(bytes.len()));
    let (middle, tail) = rest.split_at(rest.len() / 3);
    Vec::from([head, &[], middle, tail].map(|part| Buffer::from(part.to_vec()))).into()
}

pub(super) fn lists_are_gathered_and_scattered(rig: &Rig) {
    let [a, b] = rig.nodes();
    for (len, is_expected) in SIZES.into_iter().flat_map(|len| [(len, true), (len, false)]) {
        a.send(&b, 1, in_parts(&pattern(1, len), 5));
        if !is_expected {
            b.await_unexpected(Match::tag(1));
        }
        b.receive_with(Match::tag(1), in_parts(&vec![0; len], 11), Options::new());
        let got = b.success();
        assert_eq!((got.len, got.buffer.parts().len()), (len, 4));
        assert_pattern(&got.buffer.into_vec(), 1, len);
        a.success();
    }
}

pub(super) fn static_bytes_are_sent_but_never_received_into(rig: &Rig) {
    static BYTES: [u8; 200_000] = [7; 200_000];
    let [a, b] = rig.nodes();
    for _ in 0..2 {
        b.receive(Match::tag(1), BYTES.len());
        a.send(&b, 1, &BYTES);
    }
    assert!(b.successes(2).iter().all(|got| got.bytes() == BYTES));
    a.successes(2);
    let refused = b.try_receive(Match::tag(1), (&BYTES).into(), Options::new());
    assert_eq!(refused, Err(Error::Invalid("the buffer is read-only")));
}

pub(super) fn an_endpoint_sends_to_itself(rig: &Rig) {
    let [a] = rig.nodes();
    for len in CLASSES {
        a.send(&a, 1, pattern(1, len));
        a.receive(Match::tag(1).from(a.peer(&a)), len);
        let both = a.successes(2);
        let got = both.iter().find(|done| done.kind == OperationKind::Receive).unwrap();
        assert_pattern(got.bytes(), 1, len);
    }
    a.close();
}

pub(super) fn messages_of_mixed_sizes_match_in_the_order_sent(rig: &Rig) {
    let [a, b] = rig.nodes();
    let len_of = |number: u64| [8, 0, 300, 20_000, 8, 70_000, 3000][number as usize % 7];
    let receive = |number| {
        let buffer = vec![0; len_of(number)].into();
        b.receive_with(Match::any_tag(), buffer, Options::new().context(number));
    };
    (0..50).for_each(receive);
    for number in 0..100 {
        a.send(&b, number, pattern(number, len_of(number)));
    }
    rig.settle();
    (50..100).for_each(receive);
    for got in b.successes(100) {
        assert_eq!(got.tag, Some(got.context));
        assert_pattern(got.bytes(), got.context, len_of(got.context));
    }
    a.successes(100);
}

pub(super) fn a_burst_longer_than_every_queue_arrives_in_order(rig: &Rig) {
    let [a, b] = rig.nodes();
    let (peer, total) = (a.peer(&b), 10_000_u64);
    let (mut sent, mut received) = (0_u64, 0);
    for _ in 0..64 {
        b.receive(Match::tag(1), 8);
    }
    rig.until_true("the burst", || {
        let options = Options::new().more();
        while sent < total && a.try_inject(peer, Some(1), &sent.to_le_bytes(), options).is_ok() {
            sent += 1;
            // Posts made since the last poll are flushed only by the next.
            if sent == total {
                a.domain().prepare_wait();
            }
        }
        while let Some(got) = b.try_next() {
            assert_eq!(got.bytes(), u64::to_le_bytes(received));
            received += 1;
            b.receive_with(Match::tag(1), got.buffer, Options::new());
        }
        received == total
    });
}

pub(super) fn four_nodes_exchange_all_to_all(rig: &Rig) {
    let nodes = rig.nodes::<4>();
    let pairs = || nodes.iter().flat_map(|a| nodes.iter().map(move |b| (a, b)));
    for len in CLASSES {
        for (a, b) in pairs().filter(|(a, b)| a.number != b.number) {
            a.send(b, 1, pattern(a.number, len));
            let options = Options::new().context(a.number);
            b.receive_with(Match::tag(1).from(b.peer(a)), vec![0; len].into(), options);
        }
        for done in nodes.iter().flat_map(|node| node.successes(6)) {
            if done.kind == OperationKind::Receive {
                assert_pattern(done.bytes(), done.context, len);
            }
        }
    }
}

pub(super) fn truncation_stores_the_prefix_and_gives_both_lengths(rig: &Rig) {
    const GUARD: u8 = 0xee;
    let [a, b] = rig.nodes();
    let cuts = [(8, 4), (8, 0), (20_000, 9000), (1 << 20, 1000), (1 << 20, 300_001), (1 << 20, 0)];
    for (len, room) in cuts {
        // The receive is posted before the message, part of the way through it, and after it.
        for steps in [Some(0), Some(1), Some(2), None] {
            a.send(&b, 1, pattern(1, len));
            match steps {
                Some(steps) => (0..steps).for_each(|_| rig.step()),
                None => drop(b.await_unexpected(Match::tag(1))),
            }
            let buffer = Buffer::from(vec![GUARD; room + 64]).with_len(room);
            b.receive_with(Match::tag(1), buffer, Options::new());
            let got = b.next();
            let (message_len, buffer_len) = (len as u64, room as u64);
            assert_eq!(got.result, Err(Error::Truncated { message_len, buffer_len }));
            assert_pattern(got.bytes(), 1, room);
            assert_eq!(got.buffer.with_len(room + 64)[room..], [GUARD; 64]);
            a.success();
            a.deliver(&b, 100);
        }
    }
    b.await_empty_pools();
}
