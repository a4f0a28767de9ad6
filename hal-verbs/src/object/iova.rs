//! The addresses by which peers name registered memory.
//!
//! A card may give a revoked key to the very next registration. Were that of the same pages, under
//! the same address, a peer's late access would reach it.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

/// A range keeps its place within this many bytes, so that a card can map it by huge pages.
const SLOT: u64 = 1 << 30;
/// Above every virtual address. As many bytes again are given out before any is a second time.
const FIRST: u64 = 1 << 62;

/// An address for a range that overlaps none given before.
pub(super) fn fresh(start: usize, len: usize) -> u64 {
    // A successor of this process starts elsewhere.
    static NEXT_SLOT: LazyLock<AtomicU64> = LazyLock::new(|| RandomState::new().hash_one(0).into());
    let offset = start as u64 % SLOT;
    let slot = NEXT_SLOT.fetch_add(offset.saturating_add(len as u64).div_ceil(SLOT), Relaxed);
    FIRST + slot % (FIRST / SLOT) * SLOT + offset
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
}
