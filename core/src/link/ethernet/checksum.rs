//! The ones' complement sum of 16-bit words. It comes out right in either byte order, so it is
//! taken in the CPU's own, a whole word at a time.

use cambric_hal::View;

#[derive(Clone, Copy)]
pub(super) struct Sum(u64);

impl Sum {
    pub(super) const ZERO: Self = Self(0);

    /// Adds bytes that start at an even offset.
    #[cfg_attr(feature = "fast-paths", inline)]
    #[cfg_attr(not(feature = "fast-paths"), inline(never))]
    pub(super) fn add(self, bytes: &[u8]) -> Self {
        let (words, tail) = bytes.as_chunks::<4>();
        let last = core::array::from_fn(|at| tail.get(at).copied().unwrap_or(0));
        let widen = |word: &[u8; 4]| u64::from(u32::from_ne_bytes(*word));
        Self(self.0 + words.iter().map(widen).sum::<u64>() + widen(&last))
    }

    /// Adds `bytes` in the pass that copies them to `target`, which is as long.
    pub(super) fn add_copy(self, mut bytes: View<'_>, target: &mut [u8]) -> Self {
        let (lines, tail) = target.as_chunks_mut::<64>();
        let mut sum = u128::from(self.0);
        for line in lines {
            let words: [u64; 8] = zerocopy::transmute!(bytes.read().unwrap_or([0; 64]));
            *line = zerocopy::transmute!(words);
            sum += words.into_iter().map(u128::from).sum::<u128>();
        }
        bytes.copy_to(tail);
        Self(u64::from(sum as u32) + u64::from((sum >> 32) as u32) + (sum >> 64) as u64).add(tail)
    }

    #[inline]
    pub(super) fn add_word(self, word: u16) -> Self {
        Self(self.0 + u64::from(word.to_be()))
    }

    #[inline]
    pub(super) fn fold(self) -> Folded {
        let (low, carry) = (self.0 as u32).overflowing_add((self.0 >> 32) as u32);
        let half = low + u32::from(carry);
        Folded((half.wrapping_add(half.rotate_left(16)) >> 16) as u16)
    }

    /// Whether what was summed includes its right checksum.
    #[inline]
    pub(super) fn is_right(self) -> bool {
        self.fold().0 == !0
    }
}

/// A sum in the 16 bits that a header has for it.
#[derive(Clone, Copy, Default)]
pub(super) struct Folded(u16);

impl Folded {
    #[inline]
    pub(super) fn add_word(self, word: u16) -> Self {
        let (sum, carry) = self.0.overflowing_add(word.to_be());
        Self(sum.wrapping_add(carry.into()))
    }

    /// What a card starts from, to finish a checksum.
    #[inline]
    pub(super) fn partial(self) -> [u8; 2] {
        self.0.to_ne_bytes()
    }

    /// The checksum for what was summed with zeros in its place.
    #[inline]
    pub(super) fn checksum(self) -> [u8; 2] {
        (!self.0).to_ne_bytes()
    }
}
