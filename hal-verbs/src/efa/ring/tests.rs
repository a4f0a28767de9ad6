//! The rings over ordinary memory: golden entries, laps and doorbells.

use core::cell::Cell;

use super::*;
use crate::efa::Status;

const LOCAL: Span = Span { address: 0x7f00_0000_1000, len: 0x20, key: 0xff12_3456 };

fn to() -> Destination {
    Destination::new(0x0a0b, 0x0c0d, 0x1122_3344)
}

#[derive(Default)]
struct Card {
    words: [Cell<u64>; 32],
    doorbell: Cell<u32>,
}

impl Card {
    fn geometry(&self, entry_size: u32) -> Geometry {
        let start = self.words.as_ptr().cast_mut().cast();
        Geometry { start, entry_size, entries: 4, doorbell: self.doorbell.as_ptr() }
    }

    fn send_ring(&self, max_batch: u32) -> impl FnMut(Option<Work>) {
        // SAFETY: the card outlives the ring.
        let mut ring = unsafe { SendRing::new(self.geometry(64), max_batch) }.unwrap();
        move |work| match work {
            // SAFETY: nothing carries the work out.
            Some(work) => unsafe { ring.post(7, to(), &work, true) },
            None => ring.flush(),
        }
    }

    fn completion_ring(&self) -> CompletionRing {
        // SAFETY: each test drops the ring first.
        unsafe { CompletionRing::new(self.geometry(32), 2) }.unwrap()
    }

    fn bytes<const N: usize>(&self, at: usize) -> [u8; N] {
        core::array::from_fn(|i| self.words[(at + i) / 8].get().to_ne_bytes()[(at + i) % 8])
    }

    fn put(&self, at: usize, bytes: &[u8]) {
        for (word, bytes) in self.words[at / 8..].iter().zip(bytes.as_chunks().0) {
            word.set(u64::from_ne_bytes(*bytes));
        }
    }
}

#[test]
fn send_entries_have_the_cards_layout() {
    let card = Card::default();
    let mut post = card.send_ring(8);
    let remote = Span { address: 0x99, len: 0x20, key: 0xaabb_ccdd };
    post(Some(Work::Write { local: LOCAL, remote, immediate: Some(0x0102_0304) }));
    assert_eq!(card.bytes(0), [7, 0, 0x92, 0x1c, 0x0d, 0x0c, 1, 0, 4, 3, 2, 1, 0x0b, 0x0a, 0, 0]);
    assert_eq!(card.bytes(16), [0x44, 0x33, 0x22, 0x11, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]);
    assert_eq!(card.bytes(32), [0x20, 0, 0, 0, 0xdd, 0xcc, 0xbb, 0xaa, 0x99, 0, 0, 0, 0, 0, 0, 0]);
    assert_eq!(card.bytes(48), [0x20, 0, 0, 0, 0x56, 0x34, 0x12, 0, 0, 0x10, 0, 0, 0, 0x7f, 0, 0]);

    let bytes = core::array::from_fn(|i| i as u8);
    post(Some(Work::Inline(19, bytes)));
    assert_eq!(card.bytes(64), [7, 0, 0xa0, 0x1c, 0x0d, 0x0c, 19, 0]);
    assert_eq!(card.bytes(96), bytes);
}

#[test]
fn a_wide_entry_carries_80_bytes_and_any_other_work() {
    let card = Card::default();
    card.words.iter().for_each(|word| word.set(!0));
    let bytes: [u8; 80] = core::array::from_fn(|i| i as u8);
    let span = Span { address: bytes.as_ptr().expose_provenance() as u64, len: 75, key: 0 };
    // SAFETY: the card and the bytes outlive the ring, and nothing carries the work out.
    unsafe {
        let mut ring = SendRing::new(Geometry { entries: 2, ..card.geometry(128) }, 8).unwrap();
        ring.post(7, to(), &Work::Wide(span), true);
        ring.post(8, to(), &Work::Send(LOCAL), true);
    }
    assert_eq!(card.bytes(0), [7, 0, 0xa0, 0x1c, 0x0d, 0x0c, 75, 0]);
    assert_eq!(card.bytes::<75>(32), bytes[..75]);
    assert_eq!(card.bytes(107), [0; 21]);
    assert_eq!(card.bytes(128), [8, 0, 0x80, 0x1c, 0x0d, 0x0c, 1, 0]);
    assert_eq!(card.bytes(192), [0; 64]);
}

#[test]
fn the_doorbell_rings_at_each_full_batch_and_never_for_a_whole_ring() {
    for (max_batch, expected) in [(2, [0, 2, 2, 4, 4]), (99, [0, 0, 3, 3, 3])] {
        let card = Card::default();
        let mut post = card.send_ring(max_batch);
        let rung = [(); 5].map(|()| (post(Some(Work::Send(LOCAL))), card.doorbell.get()).1);
        assert_eq!(rung, expected);
        post(None);
        assert_eq!(card.doorbell.get(), 5);
    }
}

#[test]
fn the_phase_flips_each_lap_and_the_doorbell_wraps_at_16_bits() {
    let card = Card::default();
    let mut post = card.send_ring(1);
    for count in 0..0x1_0009 {
        post(Some(Work::Send(LOCAL)));
        assert_eq!(card.bytes(count % 4 * 64 + 3), [0x1c | (count / 4 % 2) as u8]);
    }
    assert_eq!(card.doorbell.get(), 9);
}

#[test]
fn a_receive_entry_has_the_cards_layout() {
    let card = Card::default();
    // SAFETY: the card outlives the ring, and nothing carries the work out.
    unsafe {
        let mut ring = ReceiveRing::new(card.geometry(16), 2).unwrap();
        ring.post(Receive::new(0x0102, Span { len: 70_000, ..LOCAL }));
        assert_eq!(card.doorbell.get(), 0);
        ring.flush();
    }
    assert_eq!(
        card.bytes(0),
        [0, 0x10, 0, 0, 0, 0x7f, 0, 0, 2, 1, 0xff, 0xff, 0x56, 0x34, 0x12, 0xc0]
    );
    assert_eq!(card.doorbell.get(), 1);
}

#[test]
fn receives_are_announced_a_batch_at_a_time() {
    let (card, receive) = (Card::default(), Receive::new(9, LOCAL));
    assert_eq!((receive.id(), receive.buffer()), (9, Span { key: 0x12_3456, ..LOCAL }));
    // SAFETY: the card outlives the ring, and nothing carries the work out.
    unsafe {
        let mut ring = ReceiveRing::new(card.geometry(16), 3).unwrap();
        for count in 1..=0x1_0009 {
            ring.post(receive);
            assert_eq!(card.doorbell.get(), count & 0xfffe);
        }
        ring.flush();
    }
    assert_eq!(card.doorbell.get(), 9);
}

fn fields(done: Completion) -> (u16, Status, Option<Arrival>) {
    (done.id(), done.status(), done.is_receive().then(|| done.arrival()))
}

/// Also checks that an entry which is made from the fields has them too.
fn pop(ring: &mut CompletionRing) -> Option<(u16, Status, Option<Arrival>)> {
    let found @ (id, status, arrival) = fields(*ring.peek()?);
    ring.advance();
    assert_eq!(fields(Completion::new(id, status, arrival)), found);
    Some(found)
}

#[test]
fn completions_are_decoded_once_a_lap() {
    let card = Card::default();
    let mut ring = card.completion_ring();
    assert_eq!(pop(&mut ring), None);
    card.put(0, &[1, 0, 10, 0x03, 0, 0, 0, 0]);
    card.put(32, &[2, 0, 0, 0x05, 0, 0, 64, 0, 0xff, 0xff, 9, 0, 0, 0, 0, 0]);
    card.put(48, &[0xfe; 16]);
    card.put(
        64,
        &[3, 0, 0, 0xad, 0, 0, 1, 0, 5, 0, 9, 0, 4, 3, 2, 1, 2, 0, 0xa5, 0xa5, 0, 0, 0, 0],
    );
    card.put(96, &[4, 0, 0, 0x13, 0, 0, 0, 0]);

    assert_eq!(pop(&mut ring), Some((1, Status::NOT_READY, None)));
    let stranger = Arrival {
        origin: Origin::Gid([0xfe; 16]),
        qpn: 9,
        len: 64,
        immediate: None,
        is_unsolicited: false,
    };
    assert_eq!(pop(&mut ring), Some((2, Status::OK, Some(stranger))));
    let immediate = Some(0x0102_0304);
    let write = Arrival {
        origin: Origin::Handle(5),
        qpn: 9,
        len: 0x2_0001,
        immediate,
        is_unsolicited: true,
    };
    assert_eq!(pop(&mut ring), Some((3, Status::OK, Some(write))));
    assert_eq!(pop(&mut ring), Some((4, Status::OK, None)));
    assert!(ring.peek().is_none());
    card.put(0, &[5, 0, 0, 0x02, 0, 0, 0, 0]);
    assert_eq!(pop(&mut ring), Some((5, Status::OK, None)));

    assert_eq!(card.doorbell.get(), 4);
    ring.count_interrupt();
    ring.arm();
    assert_eq!(card.doorbell.get(), 0xa000_0005);
}

#[test]
fn an_unknown_shape_is_refused() {
    let card = Card::default();
    let good = card.geometry(64);
    for bad in [
        Geometry { entry_size: 256, ..good },
        Geometry { entries: 3, ..good },
        Geometry { entries: 1 << 16, ..good },
        Geometry { doorbell: core::ptr::null_mut(), ..good },
        Geometry { start: good.start.wrapping_add(1), ..good },
    ] {
        // SAFETY: the result is not used.
        assert!(unsafe { SendRing::new(bad, 1) }.is_err(), "{bad:?}");
    }
}
