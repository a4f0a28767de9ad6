//! The ones' complement sum of 16-bit words. It comes out right in either byte order, so it is
//! taken in the CPU's own, 32 bits at a time.

#[derive(Clone, Copy)]
pub(super) struct Sum(u64);

impl Sum {
    pub(super) const ZERO: Self = Self(0);

    /// Adds bytes that start at an even offset.
    #[inline]
    pub(super) fn add(self, bytes: &[u8]) -> Self {
        let (words, tail) = bytes.as_chunks::<4>();
        let last = core::array::from_fn(|at| tail.get(at).copied().unwrap_or(0));
        let widen = |word: &[u8; 4]| u64::from(u32::from_ne_bytes(*word));
        Self(self.0 + words.iter().map(widen).sum::<u64>() + widen(&last))
    }

    #[inline]
    pub(super) fn add_word(self, word: u16) -> Self {
        Self(self.0 + u64::from(word.to_be()))
    }

    #[inline]
    pub(super) fn fold(self) -> u16 {
        let (low, carry) = (self.0 as u32).overflowing_add((self.0 >> 32) as u32);
        let half = low + u32::from(carry);
        (half.wrapping_add(half.rotate_left(16)) >> 16) as u16
    }

    /// Whether what was summed includes its right checksum.
    #[inline]
    pub(super) fn is_right(self) -> bool {
        self.fold() == !0
    }

    /// The checksum for what was summed with zeros in its place.
    #[inline]
    pub(super) fn checksum(self) -> [u8; 2] {
        (!self.fold()).to_ne_bytes()
    }
}
