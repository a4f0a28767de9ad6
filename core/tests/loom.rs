//! The lock-free structures under the interleavings that the memory model allows. Run it with
//! `make test-loom`.
#![cfg(loom)]

use cambric_core::storage::Ring;
use cambric_core::storage::bell::{Bell, Duty, Request};
use cambric_core::storage::record_ring::{Lines, Reader, UNIT, Writer};
use cambric_hal_sim::Heap;
use loom::cell::Cell;
use loom::sync::atomic::AtomicU32;
use loom::sync::{Arc, Notify};
use loom::thread;

fn leaked_ring(capacity: usize) -> &'static mut Ring<u32> {
    Box::leak(Box::new(Ring::new(Heap::leak(), capacity).unwrap()))
}

/// For models too large to exhaust: every interleaving with up to three preemptions.
fn bounded(model: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(model);
}

fn retry<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    loop {
        match attempt() {
            Some(value) => return value,
            None => thread::yield_now(),
        }
    }
}

#[test]
fn one_producer_is_read_in_order_around_the_ring() {
    loom::model(|| {
        let (mut producer, mut consumer) = leaked_ring(2).split();
        thread::spawn(move || (0..4).for_each(|value| retry(|| producer.push(value).ok())));
        assert_eq!([(); 4].map(|()| retry(|| consumer.pop())), [0, 1, 2, 3]);
    });
}

#[test]
fn many_producers_lose_and_repeat_nothing() {
    bounded(|| {
        let (producer, mut consumer) = leaked_ring(2).split_shared();
        let threads = [&[1, 2][..], &[3]].map(|values| {
            let accepted = values.iter().filter(move |&&value| producer.push(value).is_ok());
            thread::spawn(move || accepted.copied().collect::<Vec<_>>())
        });
        let mut popped = Vec::from_iter(consumer.pop());
        let pushed: Vec<_> = threads.into_iter().flat_map(|t| t.join().unwrap()).collect();
        popped.extend(std::iter::from_fn(|| consumer.pop()));
        // A stable sort by producer keeps each one's order.
        popped.sort_by_key(|&value| value == 3);
        assert!(pushed.len() >= 2);
        assert_eq!(popped, pushed);
    });
}

/// What two processes would share: a ring of two units, and the reader's bell.
#[derive(Default)]
struct Shared {
    stamps: [AtomicU32; 2],
    bodies: [Cell<usize>; 2],
    reported: AtomicU32,
    request: AtomicU32,
    bell: [AtomicU32; 3],
    socket: Notify,
}

impl Lines for Shared {
    fn size(&self) -> u32 {
        2 * UNIT as u32
    }

    fn stamp(&self, offset: u32) -> &AtomicU32 {
        &self.stamps[offset as usize / UNIT]
    }
}

impl Shared {
    fn bell(&self) -> Bell<'_> {
        Bell { summary: &self.bell[0], asleep: &self.bell[1], words: &self.bell[2..] }
    }

    fn write(&self, writer: &mut Writer, len: usize) -> Option<()> {
        writer.refresh(self, &self.reported);
        let room = writer.reserve(self, len)?;
        self.bodies[room.offset as usize / UNIT].set(len);
        writer.publish(self, room, false);
        Some(())
    }

    fn read(&self, reader: &mut Reader) -> Option<usize> {
        let record = reader.front(self)?;
        let body = self.bodies[record.offset as usize / UNIT].get();
        *reader = reader.past(record.len);
        reader.report(&self.reported);
        Some(body)
    }

    /// Writes a record, and answers a request if there is one. True if there was.
    fn announce(&self, number: u32) -> bool {
        self.write(&mut Writer::new(self), 7).unwrap();
        let owed = Duty::default().after_writing(&self.request);
        if owed && self.bell().ring(number) {
            self.socket.notify();
        }
        owed
    }
}

#[test]
fn records_are_whole_and_their_lines_are_reused_only_when_read() {
    bounded(|| {
        const LENGTHS: [usize; 3] = [1, 2, UNIT];
        let shared = Arc::new(Shared::default());
        let mut reader = Reader::new(&*shared);
        let (theirs, mut writer) = (shared.clone(), Writer::new(&*shared));
        thread::spawn(move || LENGTHS.map(|len| retry(|| theirs.write(&mut writer, len))));
        assert_eq!(LENGTHS.map(|_| retry(|| shared.read(&mut reader))), LENGTHS);
    });
}

#[test]
fn a_sleeper_is_woken_by_a_writer_that_was_asked_to_ring() {
    loom::model(|| {
        let shared = Arc::new(Shared::default());
        Request::default().make(&shared.request, false);
        let theirs = shared.clone();
        thread::spawn(move || assert!(theirs.announce(5)));
        // A lost wake-up shows as a deadlock.
        let mut rung = Vec::new();
        while rung.is_empty() {
            if shared.bell().fall_asleep() {
                shared.socket.wait();
            }
            shared.bell().wake_up();
            shared.bell().take(31, |number| rung.push(number));
        }
        assert_eq!((rung, shared.read(&mut Reader::new(&*shared))), (vec![5], Some(7)));
    });
}

#[test]
fn ringers_that_race_with_the_owner_are_all_heard() {
    loom::model(|| {
        let (shared, mut rung) = (Arc::new(Shared::default()), Vec::new());
        let threads = [1, 2].map(|number| {
            let theirs = shared.clone();
            thread::spawn(move || theirs.bell().ring(number))
        });
        shared.bell().take(31, |number| rung.push(number));
        let quiet = shared.bell().fall_asleep();
        let woken = threads.map(|thread| thread.join().unwrap()).contains(&true);
        if woken || !quiet {
            shared.bell().take(31, |number| rung.push(number));
        }
        rung.sort_unstable();
        assert_eq!(rung, [1, 2]);
    });
}

#[test]
fn a_record_that_races_with_the_request_is_announced_or_found_by_the_last_look() {
    loom::model(|| {
        let shared = Arc::new(Shared::default());
        let reader = Reader::new(&*shared);
        let theirs = shared.clone();
        let writer = thread::spawn(move || theirs.announce(5));
        Request::default().make(&shared.request, false);
        let slept = shared.bell().fall_asleep() && reader.front(&*shared).is_none();
        // Loom has no clock. The join stands for the time that a store takes to arrive.
        match writer.join().unwrap() {
            true if slept => shared.socket.wait(),
            true => assert!(shared.bell().is_rung()),
            false => assert!(reader.front(&*shared).is_some()),
        }
    });
}
