//! A set of free indices that yields the lowest first.

use super::{Supply, Table};

#[derive(Debug)]
pub(super) struct Bitmap {
    words: Table<u32>,
    /// Every word before this one is empty.
    first_word: usize,
}

impl Bitmap {
    pub(super) const fn footprint(capacity: u32) -> usize {
        Table::<u32>::footprint(capacity.div_ceil(u32::BITS) as usize)
    }

    pub(super) fn reserve(supply: &mut Supply, capacity: u32) -> Self {
        let words = Table::reserve(supply, capacity.div_ceil(u32::BITS) as usize);
        Self { words, first_word: 0 }
    }

    /// Adds an index below the capacity. False if it was there already.
    pub(super) fn insert(&mut self, index: u32) -> bool {
        let (at, bit) = ((index / u32::BITS) as usize, 1 << (index % u32::BITS));
        self.first_word = self.first_word.min(at);
        let word = self.words.reach(at).expect("the index is within capacity");
        let absent = *word & bit == 0;
        *word |= bit;
        absent
    }

    pub(super) fn take_lowest(&mut self) -> Option<u32> {
        loop {
            let word = self.words.get_mut(self.first_word)?;
            if *word != 0 {
                let bit = word.trailing_zeros();
                *word &= *word - 1;
                return Some(self.first_word as u32 * u32::BITS + bit);
            }
            self.first_word += 1;
        }
    }
}
