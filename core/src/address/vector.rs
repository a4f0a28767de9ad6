//! An address vector, and the numbers that a table gives its entries.

use super::contact::EndpointSet;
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
    /// How many numbers are free below the highest that has been given.
    pub(super) gaps: u32,
    pub(crate) endpoints: u32,
    pub(crate) seats: EndpointSet,
}

impl Vector {
    /// Gives a contact the lowest free number or, in a map, one that no table has.
    pub(super) fn number(&mut self, contact: ContactId) -> Option<u32> {
        let Some(numbers) = &mut self.numbers else { return Some(u32::MAX) };
        let first = if self.gaps == 0 { numbers.len() } else { self.lowest_free as usize };
        let mut candidates = first..numbers.len();
        let number = candidates.find(|&it| numbers[it] == ContactId::NONE).unwrap_or(numbers.len());
        *numbers.reach(number)? = contact;
        self.gaps = self.gaps.saturating_sub(1);
        self.lowest_free = number as u32 + 1;
        Some(number as u32)
    }

    pub(super) fn free_number(&mut self, number: u32) {
        if let Some(numbers) = &mut self.numbers {
            numbers[number as usize] = ContactId::NONE;
            self.gaps += 1;
            self.lowest_free = self.lowest_free.min(number);
        }
    }
}
