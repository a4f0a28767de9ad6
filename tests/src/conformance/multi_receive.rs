//! Many messages into one buffer.

use cambric_core::{Completion, Error, Match, Operation, OperationKind, Options};

use crate::{LIMITS, Node, Rig, assert_pattern, pattern};

fn post(node: &Node, len: usize, min_free: usize) -> Operation {
    // Being quiet must not cost it the buffer in which its messages lie.
    let (wanted, options) = (Match::any_tag(), Options::new().context(9).quiet());
    node.domain().receive_many(node.endpoint, wanted, vec![0; len], min_free, options).unwrap()
}

fn bytes_of(node: &Node, message: &Completion) -> Vec<u8> {
    let mut bytes = vec![0; message.len];
    node.domain().piece(message).expect("the buffer is still here").copy_to(&mut bytes);
    bytes
}

pub(super) fn messages_lie_end_to_end_until_too_little_is_free(rig: &Rig) {
    let [a, b] = rig.nodes();
    let lengths = [8, 300_000, 0, 20_000, 300];
    let total: usize = lengths.iter().sum();
    for is_expected in [true, false] {
        for (tag, len) in (0..).zip(lengths) {
            a.send(&b, tag, pattern(tag, len));
        }
        if !is_expected {
            b.await_unexpected(Match::tag(4));
        }
        let buffer = post(&b, total + 99, 100);
        for got in b.successes(lengths.len()) {
            let tag = got.tag.unwrap();
            assert_eq!((got.kind, got.operation, got.context), (OperationKind::Receive, buffer, 9));
            assert_eq!(got.offset, Some(lengths[..tag as usize].iter().sum()));
            assert_pattern(&bytes_of(&b, &got), tag, lengths[tag as usize]);
        }
        let released = b.success();
        assert_eq!((released.kind, released.operation), (OperationKind::MultiReceive, buffer));
        assert_eq!((released.len, released.buffer.len()), (total, total + 99));
        a.successes(lengths.len());
    }
    b.await_empty_pools();
}

pub(super) fn a_message_that_does_not_fit_goes_to_the_next_buffer(rig: &Rig) {
    let [a, b] = rig.nodes();
    let buffers = [post(&b, 100, 1), post(&b, 100, 1)];
    a.inject(&b, 1, &[1; 60]);
    a.inject(&b, 2, &[2; 100]);
    let order: Vec<_> = b.successes(4).iter().map(|done| (done.kind, done.operation)).collect();
    let each = buffers
        .map(|buffer| [(OperationKind::Receive, buffer), (OperationKind::MultiReceive, buffer)]);
    assert_eq!(order, each.concat());
}

pub(super) fn only_a_message_longer_than_the_whole_buffer_is_truncated(rig: &Rig) {
    let [a, b] = rig.nodes();
    for len in [200, 300_000] {
        post(&b, 100, 1);
        a.send(&b, 1, pattern(1, len));
        let got = b.next();
        assert_eq!(got.result, Err(Error::Truncated { message_len: len as u64, buffer_len: 100 }));
        assert_pattern(&bytes_of(&b, &got), 1, 100);
        assert_eq!(b.success().kind, OperationKind::MultiReceive);
        a.success();
    }
}

pub(super) fn a_cancelled_buffer_is_released_once_after_its_messages(rig: &Rig) {
    let [a, b] = rig.nodes();
    let buffer = post(&b, 4 << 20, 1);
    a.send(&b, 1, pattern(1, 2 << 20));
    rig.until_true("a match", || b.stats().pieces.in_use > 0);
    assert!(b.domain().cancel(buffer));
    assert_pattern(&bytes_of(&b, &b.success()), 1, 2 << 20);
    assert_eq!(b.failure(), Error::Cancelled);
    assert!(!b.domain().cancel(buffer));
    a.success();
}

pub(super) fn messages_wait_in_order_for_room_for_their_completions(rig: &Rig) {
    let mut limits = LIMITS;
    limits.pieces = 2;
    let (a, b) = (rig.node(&LIMITS), rig.node(&limits));
    post(&b, 20, 1);
    post(&b, 30, 1);
    for number in 0..50 {
        a.inject(&b, 1, &[number]);
    }
    rig.settle();
    let done = b.successes(52);
    let released = done.iter().filter(|done| done.kind == OperationKind::MultiReceive);
    let bytes: Vec<u8> = released.flat_map(|done| done.bytes().to_vec()).collect();
    assert_eq!(bytes, Vec::from_iter(0..50));
}
