//! A bounded queue that hands values between threads without a lock.
#![allow(unsafe_code)]

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use cambric_hal::{Error, MemorySource};

use super::Table;
use super::sync::{AtomicUsize, UnsafeCell};

#[derive(Debug)]
struct Slot<T> {
    /// The position that may be written here next, or one more while that value waits to be read.
    turn: AtomicUsize,
    value: UnsafeCell<Option<T>>,
}

// SAFETY: `turn` gives the value to one thread at a time.
unsafe impl<T: Send> Sync for Slot<T> {}

/// A position in a cache line of its own.
#[derive(Debug)]
#[repr(align(128))]
struct Cursor(AtomicUsize);

/// A first-in, first-out queue with one consumer, and one producer or many.
///
/// No call waits. A producer that is suspended in the middle of a push holds back the values
/// behind its own until it runs again.
///
/// ```
/// # use cambric_core::storage::Ring;
/// # let source = cambric_hal_sim::Heap::leak();
/// let mut ring = Ring::new(source, 4)?;
/// let (producer, mut consumer) = ring.split_shared();
/// std::thread::scope(|scope| {
///     scope.spawn(move || producer.push(1));
///     scope.spawn(move || producer.push(1));
/// });
/// assert_eq!([(); 3].map(|()| consumer.pop()), [Some(1), Some(1), None]);
/// # Ok::<(), cambric_hal::Error>(())
/// ```
#[derive(Debug)]
pub struct Ring<T> {
    slots: Table<Slot<T>>,
    head: Cursor,
    tail: Cursor,
}

/// The only producer of a [`Ring`]. It needs no atomic read-modify-write.
#[derive(Debug)]
pub struct Producer<'a, T>(&'a Ring<T>);

/// One of any number of producers of a [`Ring`].
#[derive(Debug)]
pub struct SharedProducer<'a, T>(&'a Ring<T>);

/// The consumer of a [`Ring`].
#[derive(Debug)]
pub struct Consumer<'a, T>(&'a Ring<T>);

impl<T> Ring<T> {
    /// The most bytes that a ring takes from an arena.
    pub const fn footprint(capacity: usize) -> usize {
        Table::<Slot<T>>::footprint(capacity)
    }

    /// An empty ring. The capacity is a power of two, and at least 2.
    pub fn new(source: &'static dyn MemorySource, capacity: usize) -> Result<Self, Error> {
        if capacity < 2 || !capacity.is_power_of_two() {
            return Err(Error::Invalid("a ring's capacity must be a power of two, and at least 2"));
        }
        let mut slots = Table::new(source, capacity)?;
        let vacant = |turn| Slot { turn: AtomicUsize::new(turn), value: UnsafeCell::new(None) };
        while slots.push(vacant(slots.len())).is_ok() {}
        Ok(Self { slots, head: Cursor(AtomicUsize::new(0)), tail: Cursor(AtomicUsize::new(0)) })
    }

    /// The two ends, for one producer.
    pub fn split(&mut self) -> (Producer<'_, T>, Consumer<'_, T>) {
        (Producer(self), Consumer(self))
    }

    /// The two ends, with a producer that can be copied.
    pub fn split_shared(&mut self) -> (SharedProducer<'_, T>, Consumer<'_, T>) {
        (SharedProducer(self), Consumer(self))
    }

    #[inline]
    fn slot(&self, position: usize) -> &Slot<T> {
        &self.slots[position & (self.slots.len() - 1)]
    }
}

impl<T> Slot<T> {
    /// Exchanges the value, and passes the slot on to whoever waits for `next_turn`.
    ///
    /// # Safety
    /// The caller has acquired the current turn, and no other thread can claim it.
    #[inline]
    unsafe fn exchange(&self, value: Option<T>, next_turn: usize) -> Option<T> {
        // SAFETY: it is this thread's turn.
        let old = self.value.with_mut(|place| unsafe { place.replace(value) });
        self.turn.store(next_turn, Release);
        old
    }
}

impl<T> Producer<'_, T> {
    /// Appends a value, or hands it back if the ring is full.
    #[inline]
    pub fn push(&mut self, value: T) -> Result<(), T> {
        let tail = self.0.tail.0.load(Relaxed);
        let (slot, next) = (self.0.slot(tail), tail.wrapping_add(1));
        if slot.turn.load(Acquire) != tail {
            return Err(value);
        }
        self.0.tail.0.store(next, Relaxed);
        // SAFETY: it is a producer's turn, and there is no other.
        unsafe { slot.exchange(Some(value), next) };
        Ok(())
    }
}

impl<T> SharedProducer<'_, T> {
    /// Appends a value, or hands it back if the ring is full.
    #[inline]
    pub fn push(&self, value: T) -> Result<(), T> {
        let cursor = &self.0.tail.0;
        let mut tail = cursor.load(Relaxed);
        loop {
            let (slot, next) = (self.0.slot(tail), tail.wrapping_add(1));
            if (slot.turn.load(Acquire).wrapping_sub(tail) as isize) < 0 {
                return Err(value);
            }
            // A turn past `tail` means that another producer has moved the cursor on.
            match cursor.compare_exchange(tail, next, Relaxed, Relaxed) {
                Ok(_) => {
                    // SAFETY: it is a producer's turn, and the exchange claimed it.
                    unsafe { slot.exchange(Some(value), next) };
                    return Ok(());
                }
                Err(moved) => tail = moved,
            }
        }
    }
}

impl<T> Clone for SharedProducer<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for SharedProducer<'_, T> {}

impl<T> Consumer<'_, T> {
    /// Takes the oldest value.
    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        let head = self.0.head.0.load(Relaxed);
        let (slot, next) = (self.0.slot(head), head.wrapping_add(1));
        if slot.turn.load(Acquire) != next {
            return None;
        }
        self.0.head.0.store(next, Relaxed);
        // SAFETY: it is the consumer's turn, and there is no other.
        unsafe { slot.exchange(None, head.wrapping_add(self.0.slots.len())) }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::rc::Rc;

    use cambric_hal_sim::Heap;

    use super::*;

    #[test]
    fn a_ring_agrees_with_a_deque_however_it_is_split() {
        let (mut rng, token) = (fastrand::Rng::with_seed(1), Rc::new(()));
        let (mut ring, mut model) = (Ring::new(Heap::leak(), 4).unwrap(), VecDeque::new());
        for number in 0..2000 {
            let value = (number, token.clone());
            let pushed = match rng.u8(..4) {
                0 => ring.split().0.push(value.clone()),
                1 => ring.split_shared().0.push(value.clone()),
                _ => {
                    assert_eq!(ring.split().1.pop(), model.pop_front());
                    continue;
                }
            };
            assert_eq!(pushed.is_ok(), model.len() < 4);
            model.extend(pushed.is_ok().then_some(value));
        }
        drop((ring.split().0.push((0, token.clone())), model, ring));
        assert_eq!(Rc::strong_count(&token), 1);
        assert!([0, 1, 3].iter().all(|&size| Ring::<u8>::new(Heap::leak(), size).is_err()));
    }
}
