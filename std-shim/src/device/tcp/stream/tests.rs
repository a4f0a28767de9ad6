#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

use cambric_hal::{PeerFault, PeerSlot, Token};
use fastrand::Rng;

use super::super::tests::Recorder;
use super::*;

/// A stream that moves only as many bytes as it has been allowed.
#[derive(Default)]
struct Pipe {
    bytes: RefCell<VecDeque<u8>>,
    allowance: Cell<usize>,
    has_ended: bool,
}

impl Pipe {
    fn allow(&self, count: usize) -> &Self {
        self.allowance.set(count);
        self
    }

    fn spend(&self, wanted: usize) -> usize {
        let count = wanted.min(self.allowance.get());
        self.allowance.set(self.allowance.get() - count);
        count
    }
}

impl Stream for Pipe {
    fn read(&self, first: ViewMut<'_>, second: ViewMut<'_>) -> Result<usize, Ended> {
        let mut bytes = self.bytes.borrow_mut();
        assert!(!first.is_empty());
        if bytes.is_empty() && self.has_ended {
            return Err(Ended);
        }
        let fill = |mut part: ViewMut<'_>| {
            let count = self.spend(part.len().min(bytes.len()));
            part.copy_from(bytes.drain(..count).collect::<Vec<_>>().as_slice().into())
        };
        Ok([first, second].map(fill).iter().sum())
    }

    fn write(&self, parts: &[View<'_>]) -> Result<usize, Ended> {
        let take = |part: &View<'_>| {
            let mut copy = vec![0; self.spend(part.len())];
            part.copy_to(&mut copy);
            self.bytes.borrow_mut().extend(&copy);
            copy.len()
        };
        Ok(parts.iter().map(take).sum())
    }
}

fn random_bytes(rng: &mut Rng, most: usize) -> Vec<u8> {
    let mut bytes = vec![0; rng.usize(..=most)];
    rng.fill(&mut bytes);
    bytes
}

/// Reads to the end of a stream that holds `bytes`.
fn read_all(bytes: &[u8]) -> (Recorder, PeerFault) {
    let pipe =
        Pipe { bytes: RefCell::new(bytes.to_vec().into()), has_ended: true, ..Pipe::default() };
    let (mut inbox, mut sink) = (Inbox::new(PeerFault::Closed).unwrap(), Recorder::default());
    for _ in 0..=bytes.len() {
        if let Err(fault) = inbox.receive(pipe.allow(usize::MAX), PeerSlot(0), &mut 9, &mut sink) {
            return (sink, fault);
        }
    }
    panic!("the inbox never reached the end")
}

const GOLDEN: &[u8] = b"\x03\0\0\0abc\0\0\0\x01\x02\0\0\x81hpq\0\0\0\x02";

#[test]
fn version_1_frames_are_fixed() {
    let (mut outbox, pipe) = (Outbox::new().unwrap(), Pipe::default());
    outbox.push(Frame::Packet { len: 3 }, b"a", &[b"bc"[..].into()]).unwrap();
    outbox.push(Frame::Ping, &[], &[]).unwrap();
    // SAFETY: the payload is static.
    unsafe { outbox.lend(b"h", &[b"pq"[..].into()], Token(1)) }.unwrap();
    outbox.push(Frame::Goodbye, &[], &[]).unwrap();
    assert_eq!(outbox.write(pipe.allow(99)), Ok(Writing::Done));
    assert_eq!(pipe.bytes.into_inner(), GOLDEN);

    let (sink, fault) = read_all(GOLDEN);
    assert_eq!((sink.packets, fault), (vec![(0, b"abc".into())], PeerFault::Closed));
    assert_eq!(sink.bulk, [(b"h".into(), b"pq".into())]);
}

#[test]
fn a_stream_cut_at_any_byte_yields_whole_packets_and_a_death() {
    for cut in 7..GOLDEN.len() {
        let (sink, fault) = read_all(&GOLDEN[..cut]);
        assert_eq!((sink.packets.len(), fault), (1, PeerFault::Dead), "cut at {cut}");
    }
    assert!((0..7).all(|cut| read_all(&GOLDEN[..cut]).0.packets.is_empty()));
}

#[test]
fn forged_lengths_and_kinds_end_the_connection() {
    let too_long = [MAX_PACKET as u32 + 1, 128 << 24 | (MAX_BULK as u32 + 1), 161 << 24 | 1];
    for word in too_long.into_iter().chain([1 << 24 | 1, 2 << 24 | 1, 3 << 24, 128 << 24]) {
        assert_eq!(read_all(&word.to_le_bytes()).1, PeerFault::Misbehaved, "{word:#x}");
    }
}

#[test]
fn damaged_streams_never_yield_more_than_was_sent() {
    for seed in 0..2000 {
        let (mut rng, mut bytes) = (Rng::with_seed(seed), GOLDEN[..18].repeat(8));
        for _ in 0..3 {
            bytes[rng.usize(..144)] = rng.choice([rng.clone().u8(..), 0, 1, 128]).unwrap();
        }
        let sink = read_all(&bytes).0;
        let packets = sink.packets.iter().map(|packet| PREFIX + packet.1.len());
        let bulk = sink.bulk.iter().map(|bulk| PREFIX + bulk.0.len() + bulk.1.len());
        assert!(packets.chain(bulk).sum::<usize>() <= bytes.len(), "seed {seed}");
    }
}

/// Mixes every way of sending, over a stream that moves up to `most_step` bytes at a time.
fn survives_partial_transfers(seed: u64, most_payload: usize, most_step: usize) {
    let mut rng = Rng::with_seed(seed);
    let (mut outbox, mut inbox) = (Outbox::new().unwrap(), Inbox::new(PeerFault::Dead).unwrap());
    let (pipe, mut expected, mut lent) = (Pipe::default(), Recorder::default(), None::<Vec<u8>>);
    let mut sink =
        Recorder { most_room: Some(rng.usize(1..=2 * most_payload)), ..Default::default() };
    let mut steps = 0..150;
    while steps.next().is_some() || sink.packets != expected.packets || sink.bulk != expected.bulk {
        let (header, payload) = (random_bytes(&mut rng, 32), random_bytes(&mut rng, most_payload));
        let part_len = payload.len().div_ceil(rng.usize(1..=MAX_PARTS)).max(1);
        let parts = Vec::from_iter(payload.chunks(part_len).map(View::from));
        let (packet, view) = ([&header[..], &payload].concat(), &parts[..]);
        let frame = Frame::around(&header, view);
        pipe.allow(rng.usize(..=most_step));
        match if steps.is_empty() { 9 } else { rng.u8(..8) } {
            0 if outbox.push(frame, &header, view).is_ok() => {
                expected.packets.push((0, packet));
            }
            1 if outbox.write_through(&pipe, frame, &header, view, rng.bool()).is_ok() => {
                expected.packets.push((0, packet))
            }
            // SAFETY: `lent` keeps the payload until its token is released.
            2 if !view.is_empty() && unsafe { outbox.lend(&header, view, Token(7)) }.is_ok() => {
                expected.bulk.push((header, payload.clone()));
                lent = Some(payload);
            }
            3 => outbox.recall().unwrap(),
            _ => _ = outbox.write(&pipe).unwrap(),
        }
        if outbox.take_released().is_some() {
            lent.take().expect("a token is released once").fill(0xee);
        }
        let (stream, mut budget) = (pipe.allow(rng.usize(..=most_step)), rng.usize(..4));
        inbox.receive(stream, PeerSlot(0), &mut budget, &mut sink).unwrap();
        assert!(sink.packets.len() <= expected.packets.len(), "seed {seed}");
        let is_over = outbox.is_empty() && pipe.bytes.borrow().is_empty() && steps.is_empty();
        if is_over && inbox.receive(stream, PeerSlot(0), &mut 999, &mut sink) == Ok(Reading::Idle) {
            break;
        }
    }
    assert!(sink.packets == expected.packets && sink.bulk == expected.bulk, "seed {seed}");
    assert_eq!(lent, None, "seed {seed}");
}

#[test]
fn packets_survive_partial_reads_and_writes_at_every_byte() {
    (0..20).for_each(|seed| survives_partial_transfers(seed, 40, 1));
    (0..200).for_each(|seed| survives_partial_transfers(seed, 600, 300));
}

#[test]
fn packets_survive_buffers_that_fill() {
    (0..4).for_each(|seed| survives_partial_transfers(seed, 64 << 10, 20 << 10));
}
