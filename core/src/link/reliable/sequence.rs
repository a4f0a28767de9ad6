//! Counters that wrap.

use core::cmp::Ordering;
use core::ops::{Add, AddAssign, Sub};

/// A position in a count of bytes or datagrams. Positions less than 2³¹ apart compare correctly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Seq(pub(super) u32);

impl Seq {
    pub(super) fn later(self, other: Self) -> Self {
        if self < other { other } else { self }
    }

    pub(super) fn earlier(self, other: Self) -> Self {
        if self < other { self } else { other }
    }

    /// Whether it lies from `first` to `last`, however far from them a forger put it.
    pub(super) fn is_within(self, first: Self, last: Self) -> bool {
        self - first <= last - first
    }
}

/// Every count starts just short of the wrap, so that wrapping is never a rare event.
impl Default for Seq {
    fn default() -> Self {
        Self(u32::MAX - 7)
    }
}

impl PartialOrd for Seq {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some((*self - *other).cast_signed().cmp(&0))
    }
}

impl Add<u32> for Seq {
    type Output = Self;

    #[inline]
    fn add(self, count: u32) -> Self {
        Self(self.0.wrapping_add(count))
    }
}

impl AddAssign<u32> for Seq {
    #[inline]
    fn add_assign(&mut self, count: u32) {
        *self = *self + count;
    }
}

/// The distance from an earlier position.
impl Sub for Seq {
    type Output = u32;

    #[inline]
    fn sub(self, earlier: Self) -> u32 {
        self.0.wrapping_sub(earlier.0)
    }
}

/// The bytes of a stream from `start` up to `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Range {
    pub(super) start: Seq,
    pub(super) end: Seq,
}

/// How many ranges a SACK lists.
pub(super) const MAX_RANGES: usize = 32;

/// The bytes that were sent before `stamp`, and lie before `offset` in the stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Horizon {
    pub(super) stamp: Seq,
    pub(super) offset: Seq,
}
