//! The checks. Each compares every byte, and may add a remark to its line.

use std::time::Instant;

use cambric::{Atomic, AtomicOp, Buffer, Error, Level, Match, Options, PageMap, RemoteRegion};

use super::far::{IMMEDIATE_TAG, LEN, NAP, NAP_TAG};
use super::session::{Session, Ticket};

type Outcome = Result<&'static str, Error>;
type Check = fn(&mut Session<'_>) -> Outcome;

const TAG: Option<u64> = Some(0x0123_4567_89ab_cdef);
const DATA: u64 = 0xa1b2_c3d4;
const PLAIN: Options = Options::new();

pub(super) const CHECKS: &[(&str, Check)] = &[
    ("messages of 0 to 256 bytes", |session| echo(session, TAG, 0..=256, PLAIN)),
    ("messages of 1 to 64 KiB", |session| echo(session, TAG, (10..=16).map(|n| 1 << n), PLAIN)),
    ("a message of 4 MiB", |session| echo(session, TAG, [LEN], PLAIN)),
    ("untagged messages", |session| echo(session, None, [8, 300_000], PLAIN)),
    ("delivery completions", |session| {
        echo(session, TAG, [8, 300_000], PLAIN.level(Level::Delivery))
    }),
    ("the order of mixed sizes", |session| {
        echo(session, TAG, [8, 20_000, 100, 200_000].into_iter().cycle().take(100), PLAIN)
    }),
    ("immediate data", immediate_data),
    ("unexpected messages", unexpected),
    ("truncation", truncation),
    ("injects", injects),
    ("lists of buffers", lists),
    ("peek and claim", peek_and_claim),
    ("a multi-receive", multi_receive),
    ("cancelling a receive", cancel),
    ("write and read 8 bytes", |session| write_and_read(session, 8)),
    ("write and read 64 KiB", |session| write_and_read(session, 64 << 10)),
    ("write and read 4 MiB", |session| write_and_read(session, LEN)),
    ("a write with an immediate", write_with_immediate),
    ("a paged write", paged_write),
    ("a fence after an inject write", fence),
    ("atomics", atomics),
    ("a wrong key", wrong_key),
    ("a target that does not poll", absent_target),
];

/// Bytes that differ from one seed, and one place, to the next.
fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let byte =
        |at: usize| ((at + (seed << 24) + 1) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56;
    (0..len).map(|at| byte(at) as u8).collect()
}

fn require(holds: bool, otherwise: &'static str) -> Outcome {
    holds.then_some("").ok_or(Error::Invalid(otherwise))
}

fn expect_bytes(session: &mut Session<'_>, ticket: Ticket, expected: &[u8]) -> Outcome {
    require(session.finish(ticket)?.bytes() == expected, "other bytes came than were sent")
}

/// Has all the messages under way at once.
fn echo(
    session: &mut Session<'_>,
    tag: Option<u64>,
    sizes: impl IntoIterator<Item = usize>,
    options: Options,
) -> Outcome {
    let mut posted = Vec::new();
    for (seed, len) in sizes.into_iter().enumerate() {
        let (bytes, receive) = (pattern(seed, len), session.receive(tag, len)?);
        posted.push((session.send(tag, bytes.clone(), options)?, receive, bytes));
    }
    for (send, receive, bytes) in posted {
        session.finish(send)?;
        expect_bytes(session, receive, &bytes)?;
    }
    Ok("")
}

fn immediate_data(session: &mut Session<'_>) -> Outcome {
    let send = session.send(TAG, vec![1], PLAIN.data(DATA))?;
    let receive = session.receive(TAG, 1)?;
    session.finish(send)?;
    require(session.finish(receive)?.data == Some(DATA), "the immediate data was changed")
}

/// Has a message of `pattern(1, len)` come, with no receive for it.
fn leave_waiting(session: &mut Session<'_>, len: usize) -> Result<(), Error> {
    let send = session.send(TAG, pattern(1, len), PLAIN)?;
    session.finish(send)?;
    // Echoes keep their order, so after this one the first has come.
    session.exchange(0, &[], 0).map(drop)
}

fn unexpected(session: &mut Session<'_>) -> Outcome {
    for len in [8, 300_000] {
        leave_waiting(session, len)?;
        let receive = session.receive(TAG, len)?;
        expect_bytes(session, receive, &pattern(1, len))?;
    }
    Ok("")
}

fn truncation(session: &mut Session<'_>) -> Outcome {
    let receive = session.receive(TAG, 10)?;
    let send = session.send(TAG, pattern(1, 100), PLAIN)?;
    session.finish(send)?;
    match session.finish(receive) {
        Err(Error::Truncated { message_len: 100, buffer_len: 10 }) => Ok(""),
        other => other.and_then(|_| require(false, "100 bytes were received into 10")),
    }
}

fn injects(session: &mut Session<'_>) -> Outcome {
    let (domain, own, peer) = session.parts();
    (0..100).try_for_each(|len| domain.inject(own, peer, TAG, &pattern(len, len), PLAIN))?;
    for len in 0..100 {
        let receive = session.receive(TAG, len)?;
        expect_bytes(session, receive, &pattern(len, len))?;
    }
    Ok("")
}

fn lists(session: &mut Session<'_>) -> Outcome {
    for len in [90, 300_000] {
        let list =
            |bytes: &[u8], each| bytes.chunks(each).map(|part| part.to_vec().into()).collect();
        let [source, room]: [Vec<Buffer>; 2] =
            [list(&pattern(3, len), len / 3), list(&vec![0; len], len / 2)];
        let send = session.send(TAG, source, PLAIN)?;
        let (receive, _) = session.start_with(PLAIN, |domain, own, _, options| {
            domain.receive(own, Match::any_tag(), room, options)
        })?;
        session.finish(send)?;
        let mut came = vec![0; len];
        session.finish(receive)?.buffer.copy_to(0, &mut came);
        require(came == pattern(3, len), "other bytes came than were sent")?;
    }
    Ok("")
}

fn peek_and_claim(session: &mut Session<'_>) -> Outcome {
    const LONG: usize = 300_000;
    leave_waiting(session, LONG)?;
    let (domain, own, _) = session.parts();
    let seen = domain.peek(own, Match::any_tag())?.map(|message| message.len);
    require(seen == Some(LONG as u64), "a peek did not see the message")?;
    let (claim, _) =
        domain.claim(own, Match::any_tag())?.ok_or(Error::Invalid("nothing to claim"))?;
    require(domain.peek(own, Match::any_tag())?.is_none(), "a claimed message was seen")?;
    let (receive, _) = session.start_with(PLAIN, |domain, _, _, options| {
        domain.receive_claimed(claim, vec![0; LONG], options)
    })?;
    expect_bytes(session, receive, &pattern(1, LONG))
}

fn multi_receive(session: &mut Session<'_>) -> Outcome {
    const EACH: usize = 20_000;
    let bytes = pattern(4, 3 * EACH);
    for message in bytes.chunks(EACH) {
        let send = session.send(None, message.to_vec(), PLAIN)?;
        session.finish(send)?;
    }
    let (receive, _) = session.start_with(PLAIN, |domain, own, _, options| {
        domain.receive_many(own, Match::untagged(), vec![0; bytes.len()], 1, options)
    })?;
    // The buffer comes back after its messages.
    (0..3).try_for_each(|_| session.finish(receive).map(drop))?;
    require(session.finish(receive)?.buffer[..] == bytes, "other bytes came than were sent")
}

fn cancel(session: &mut Session<'_>) -> Outcome {
    let (receive, operation) = session.start_with(PLAIN, |domain, own, _, options| {
        domain.receive(own, Match::any_tag(), vec![0; 8], options)
    })?;
    session.parts().0.cancel(operation);
    require(session.finish(receive).err() == Some(Error::Cancelled), "it was not cancelled")
}

fn paged_write(session: &mut Session<'_>) -> Outcome {
    const PAGE: usize = 16 << 10;
    let (from, to): (Vec<u32>, Vec<u32>) = (0..32).zip((0..32).rev()).unzip();
    let (bytes, region) = (pattern(5, from.len() * PAGE), session.region);
    let (write, _) = session.start_with(PLAIN, |domain, own, peer, options| {
        let pages = PageMap::new(PAGE, &from, &to);
        domain.write_pages(own, peer, (&region, 0), pages, bytes.clone(), options)
    })?;
    session.finish(write)?;
    let read = session.read(region, bytes.len(), PLAIN)?;
    expect_bytes(session, read, &bytes.rchunks(PAGE).collect::<Vec<_>>().concat())
}

fn fence(session: &mut Session<'_>) -> Outcome {
    let (bytes, region) = (pattern(6, 32), session.region);
    let (domain, own, peer) = session.parts();
    domain.inject_write(own, peer, (&region, 0), &bytes, PLAIN)?;
    let read = session.read(region, bytes.len(), PLAIN.fence())?;
    expect_bytes(session, read, &bytes)
}

fn write_and_read(session: &mut Session<'_>, len: usize) -> Outcome {
    let write = session.write(pattern(len, len), PLAIN)?;
    session.finish(write)?;
    let read = session.read(session.region, len, PLAIN)?;
    expect_bytes(session, read, &pattern(len, len))
}

fn write_with_immediate(session: &mut Session<'_>) -> Outcome {
    let receive = session.receive(Some(IMMEDIATE_TAG), 0)?;
    let write = session.write(pattern(2, 4096), PLAIN.data(DATA))?;
    session.finish(write)?;
    require(session.finish(receive)?.data == Some(DATA), "the immediate was changed")
}

fn atomics(session: &mut Session<'_>) -> Outcome {
    session.atomic(Atomic::fetch(AtomicOp::Write, &[40_u64]))?;
    let found = [
        session.atomic(Atomic::fetch(AtomicOp::Sum, &[2_u64]))?,
        session.atomic(Atomic::compare(AtomicOp::SwapIfEqual, &[1_u64], &[41]))?,
        session.atomic(Atomic::compare(AtomicOp::SwapIfEqual, &[7_u64], &[42]))?,
        session.atomic(Atomic::fetch(AtomicOp::Max, &[0_u64]))?,
    ];
    require(found == [40, 42, 42, 7].map(Some), "an atomic fetched a wrong value")
}

fn wrong_key(session: &mut Session<'_>) -> Outcome {
    let read = session.read(RemoteRegion::from_key(u64::MAX, 0), 8, PLAIN)?;
    match session.finish(read) {
        Err(Error::Access(_)) => write_and_read(session, 100),
        other => other.and_then(|_| require(false, "a region that does not exist was read")),
    }
}

/// Shows who moves the bytes of a write and a read. A busy host can make any attempt slow, but
/// only the device can make one end during the nap.
fn absent_target(session: &mut Session<'_>) -> Outcome {
    let attempts = if matches!(session.route(), "verbs" | "efa") { 10 } else { 1 };
    for _ in 0..attempts {
        let start = Instant::now();
        session.exchange(NAP_TAG, &[], NAP_TAG)?;
        write_and_read(session, 64 << 10)?;
        if start.elapsed() < NAP {
            return Ok("the device moved the bytes");
        }
    }
    Ok("the bytes waited for the target's CPU")
}
