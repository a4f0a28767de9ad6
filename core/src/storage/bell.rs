//! How a reader of many rings stops watching the idle ones, and sleeps, without missing a record.
//!
//! The reader leaves a [`Request`] with the writer of a ring. After each record the writer's
//! [`Duty`] looks for a new request, and answers it once by ringing the reader's [`Bell`].
//!
//! That look has no fence before it, since a fence on every record would cost more than the rest
//! of a send. So a record that is still on its way out of the writer's core when the request is
//! made may go unannounced, and the reader must look at the ring once more after such a store has
//! had time to arrive. From the bell on, everything is fenced.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::compiler_fence;

use super::sync::{AtomicU32, fence};

/// The bit of a request that asks to hear of room as well as of records.
const ROOM: u32 = 1;

/// The side that asks to be rung.
#[derive(Debug, Default)]
pub struct Request(u32);

impl Request {
    /// Asks, through a word that starts as zero, for one ring at the next record or, with `room`,
    /// also when the other side next consumes one.
    pub fn make(&mut self, word: &AtomicU32, room: bool) {
        self.0 = (self.0 | ROOM).wrapping_add(1) | u32::from(room);
        word.store(self.0, Relaxed);
    }
}

/// The side that rings.
#[derive(Debug, Default)]
pub struct Duty {
    answered: u32,
}

impl Duty {
    /// A duty that is owed after the next record, although the word is still zero.
    pub const OWED: Self = Self { answered: u32::MAX };

    /// Whether to ring, after publishing a record.
    #[inline]
    pub fn after_writing(&mut self, word: &AtomicU32) -> bool {
        self.answer(word, 0)
    }

    /// Whether to ring, after reporting records as consumed.
    #[inline]
    pub fn after_reading(&mut self, word: &AtomicU32) -> bool {
        self.answer(word, ROOM)
    }

    #[inline]
    fn answer(&mut self, word: &AtomicU32, needed: u32) -> bool {
        compiler_fence(SeqCst);
        let request = word.load(Relaxed);
        if request == self.answered {
            return false;
        }
        core::hint::cold_path();
        let owed = request & needed == needed;
        if owed {
            self.answered = request;
        }
        owed
    }
}

/// A set of numbers that many ring and one takes, over words that start as zeros.
///
/// Ringing is two atomic steps and holds nothing, so a ringer that dies or stops delays nobody.
#[derive(Clone, Copy, Debug)]
pub struct Bell<'a> {
    /// Bit `i` is set if any word whose index is `i` modulo 32 may be set.
    pub summary: &'a AtomicU32,
    /// Whether the owner is asleep.
    pub asleep: &'a AtomicU32,
    /// A bit for each number.
    pub words: &'a [AtomicU32],
}

impl Bell<'_> {
    /// Adds a number, if the bell has it. True if the owner sleeps and must be woken.
    pub fn ring(self, number: u32) -> bool {
        let index = number / u32::BITS;
        let Some(word) = self.words.get(index as usize) else { return false };
        word.fetch_or(1 << (number % u32::BITS), Release);
        self.summary.fetch_or(1 << (index % u32::BITS), Release);
        fence(SeqCst);
        self.asleep.load(Relaxed) != 0
    }

    /// Whether there may be something to take.
    #[inline]
    pub fn is_rung(self) -> bool {
        self.summary.load(Relaxed) != 0
    }

    /// Removes the numbers that were rung, looking no further than the word that holds `highest`.
    pub fn take(self, highest: u32, mut each: impl FnMut(u32)) {
        for first in bits(self.summary.swap(0, Acquire)) {
            let indices = (first..=highest / u32::BITS).step_by(u32::BITS as usize);
            for (index, word) in indices.map_while(|i| Some((i, self.words.get(i as usize)?))) {
                bits(word.swap(0, Acquire)).for_each(|bit| each(index * u32::BITS + bit));
            }
        }
    }

    /// Tells ringers to wake the owner. False if one has rung already, so it must not sleep.
    pub fn fall_asleep(self) -> bool {
        self.asleep.store(1, Relaxed);
        fence(SeqCst);
        !self.is_rung()
    }

    /// Tells ringers that the owner is polling again.
    pub fn wake_up(self) {
        self.asleep.store(0, Relaxed);
    }
}

fn bits(mut word: u32) -> impl Iterator<Item = u32> {
    core::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros())?;
        word &= word - 1;
        Some(bit)
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_bell_agrees_with_a_set() {
        let (words, mut rng) = ([0; 100].map(AtomicU32::new), fastrand::Rng::with_seed(1));
        let bell = Bell { summary: &0.into(), asleep: &0.into(), words: &words };
        for count in 0..50 {
            let mut model: BTreeSet<_> = (0..count).map(|_| rng.u32(..3200)).collect();
            assert!(model.iter().chain(&[3200]).all(|&number| !bell.ring(number)));
            assert_eq!(bell.is_rung(), count > 0);
            bell.take(u32::MAX, |number| assert!(model.remove(&number)));
            assert!(model.is_empty() && !bell.is_rung());
        }
    }

    #[test]
    fn a_request_is_answered_once_and_for_room_only_if_it_asks() {
        let (word, mut request, mut duty) = (&0.into(), Request::default(), Duty::default());
        assert!(!duty.after_writing(word));
        request.make(word, false);
        assert!(!duty.after_reading(word) && duty.after_writing(word) && !duty.after_writing(word));
        request.make(word, true);
        assert!(duty.after_reading(word) && !duty.after_writing(word));
    }
}
