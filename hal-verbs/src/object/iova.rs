//! The addresses by which a card knows the memory that peers may reach.
//!
//! A card may give a revoked key to the very next registration. Were that of the same pages, under
//! the same address, a peer's late access would reach it. So each gets an address of its own.
//!
//! Where peers must go by virtual addresses, they get a *wide key*. Its high half says how far the
//! card's address lies from the virtual one.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

/// A range keeps its place within this many bytes, so that a card can map it by huge pages.
const SLOT: u64 = 1 << 30;
/// Above every virtual address. As many bytes again are given out before any is a second time.
const FIRST: u64 = 1 << 60;
/// The slots that a wide key can count. It leaves the top bit alone.
const MOST_SLOTS: u64 = (1 << 31) - 1;

/// An address for a range that overlaps none given before.
pub(super) fn fresh(start: usize, len: usize) -> u64 {
    // A successor of this process starts elsewhere.
    static NEXT_SLOT: LazyLock<AtomicU64> = LazyLock::new(|| RandomState::new().hash_one(0).into());
    let offset = start as u64 % SLOT;
    let slot = NEXT_SLOT.fetch_add(offset.saturating_add(len as u64).div_ceil(SLOT), Relaxed);
    FIRST + slot % (FIRST / SLOT) * SLOT + offset
}

/// The high half of the keys that lead from `start` to its fresh `address`. There is none for a
/// pointer with a tag.
pub(super) fn high_half(start: u64, address: u64) -> Option<u64> {
    address.checked_sub(start).map(|distance| (distance / SLOT) << 32)
}

/// The key and the address that a card is given, for a key that may be wide.
#[inline]
pub(crate) fn narrow(key: u64, address: u64) -> (u32, u64) {
    (key as u32, address.wrapping_add((key >> 32 & MOST_SLOTS) * SLOT))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_never_overlap_and_keep_their_place_in_a_huge_page() {
        let (start, len) = (0x7fff_f123, 3 << 30);
        let [first, second] = [(); 2].map(|()| fresh(start, len));
        assert!(first.abs_diff(second) >= len as u64);
        assert_eq!([first % SLOT, second % SLOT], [0x3fff_f123; 2]);
    }

    #[test]
    fn a_wide_key_leads_from_any_virtual_address_to_any_fresh_one() {
        for start in [5, (1 << 57) - SLOT + 5] {
            for address in [FIRST + 5, 2 * FIRST - SLOT + 5] {
                let key = high_half(start, address).unwrap() | 0xffff_fff7;
                assert_eq!((key >> 63, narrow(key, start + 9)), (0, (0xffff_fff7, address + 9)));
            }
        }
        assert_eq!((narrow(7, 5), high_half(0xb4 << 56, FIRST)), ((7, 5), None));
    }
}
