//! An address vector, and the numbers that a table gives its entries.

use crate::handles::ContactId;
use crate::storage::Table;

/// How an address vector's entries are named.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AddressVectorKind {
    /// By handle only.
    Map,
    /// Also by a small number: each new entry takes the lowest that is free.
    Table,
}

#[derive(Debug, Default)]
pub(crate) struct Vector {
    /// In a table, the contact with each number.
    pub(super) numbers: Option<Table<ContactId>>,
    /// No number below this is free.
    pub(super) lowest_free: u32,
    pub(crate) endpoints: u32,
}

impl Vector {
    /// Gives a contact the lowest free number or, in a map, one that no table has.
    pub(super) fn number(&mut self, contact: ContactId) -> Option<u32> {
        let Some(numbers) = &mut self.numbers else { return Some(u32::MAX) };
        let mut candidates = self.lowest_free as usize..numbers.len();
        let number = candidates.find(|&it| numbers[it] == ContactId::NONE).unwrap_or(numbers.len());
        *numbers.reach(number)? = contact;
        self.lowest_free = number as u32 + 1;
        Some(number as u32)
    }

    pub(super) fn free_number(&mut self, number: u32) {
        if let Some(numbers) = &mut self.numbers {
            numbers[number as usize] = ContactId::NONE;
            self.lowest_free = self.lowest_free.min(number);
        }
    }
}
