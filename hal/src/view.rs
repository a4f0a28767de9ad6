//! Bytes that may be copied but never referenced.
//!
//! A packet in shared memory, or a region open to remote writes, can change while we look at it.
//! A `&[u8]` would let the compiler read a length twice; a view makes each reader take a copy.
#![allow(unsafe_code)]

use core::array;
use core::marker::PhantomData;
use core::ptr::{self, NonNull};
use core::sync::atomic::{Ordering, compiler_fence};

/// Readable bytes that someone else may be changing.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    start: NonNull<u8>,
    len: usize,
    borrow: PhantomData<&'a [u8]>,
}

/// Writable bytes that someone else may be reading or changing.
#[derive(Debug)]
pub struct ViewMut<'a> {
    start: NonNull<u8>,
    len: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> View<'a> {
    /// No bytes.
    pub const EMPTY: Self = Self { start: NonNull::dangling(), len: 0, borrow: PhantomData };

    /// Views raw memory.
    ///
    /// # Safety
    /// The range is initialised and stays readable for `'a`.
    #[inline]
    pub unsafe fn from_raw(start: NonNull<u8>, len: usize) -> Self {
        Self { start, len, borrow: PhantomData }
    }

    /// The first byte, for a system call or a descriptor.
    #[inline]
    pub fn start(self) -> NonNull<u8> {
        self.start
    }

    /// The number of bytes.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// The number of bytes in all of `parts`.
    #[inline]
    pub fn len_of(parts: &[Self]) -> usize {
        parts.iter().map(|part| part.len).sum()
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The first `count` bytes, or all of them if there are fewer.
    #[inline]
    pub fn take(self, count: usize) -> Self {
        Self { len: count.min(self.len), ..self }
    }

    /// What follows the first `count` bytes, which may be nothing.
    #[inline]
    pub fn skip(self, count: usize) -> Self {
        let count = count.min(self.len);
        // SAFETY: `count` is within the range.
        unsafe { Self::from_raw(self.start.add(count), self.len - count) }
    }

    /// Copies out the first `N` bytes and moves past them, if there are that many.
    #[inline]
    pub fn read<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (start, rest) = (self.start, self.len.checked_sub(N)?);
        // SAFETY: `N` bytes are readable, and a byte array needs no alignment.
        let bytes = unsafe {
            *self = Self::from_raw(start.add(N), rest);
            start.cast::<[u8; N]>().read()
        };
        // Keeps the compiler from fetching a field again after it has been checked.
        compiler_fence(Ordering::SeqCst);
        Some(bytes)
    }

    /// Copies as much as fits into `target`, and returns how much that was.
    #[inline]
    pub fn copy_to(self, target: &mut [u8]) -> usize {
        ViewMut::from(target).copy_from(self)
    }
}

impl<'a> ViewMut<'a> {
    /// Views raw memory.
    ///
    /// # Safety
    /// The range stays writable for `'a`, and no Rust reference to it is used meanwhile. It must
    /// be initialised before it is read through [`as_view`](Self::as_view).
    #[inline]
    pub unsafe fn from_raw(start: NonNull<u8>, len: usize) -> Self {
        Self { start, len, borrow: PhantomData }
    }

    /// The first byte, for a system call or a descriptor.
    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The same bytes, for reading.
    #[inline]
    pub fn as_view(&self) -> View<'_> {
        View { start: self.start, len: self.len, borrow: PhantomData }
    }

    /// The same bytes, for a shorter time.
    #[inline]
    pub fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut { start: self.start, len: self.len, borrow: PhantomData }
    }

    /// The first `count` bytes, or all of them if there are fewer.
    #[inline]
    pub fn take(self, count: usize) -> Self {
        Self { len: count.min(self.len), ..self }
    }

    /// What follows the first `count` bytes, which may be nothing.
    #[inline]
    pub fn skip(self, count: usize) -> Self {
        let rest = self.as_view().skip(count);
        Self { start: rest.start, len: rest.len, borrow: PhantomData }
    }

    /// Writes the first `N` bytes and moves past them, if there are that many.
    #[inline]
    pub fn write<const N: usize>(&mut self, bytes: [u8; N]) {
        if let Some(rest) = self.len.checked_sub(N) {
            // SAFETY: `N` bytes are writable, and a byte array needs no alignment.
            unsafe {
                self.start.cast().write(bytes);
                (self.start, self.len) = (self.start.add(N), rest);
            }
        }
    }

    /// Copies as much of `source` as fits, and returns how much that was.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub fn copy_from(&mut self, source: View<'_>) -> usize {
        let count = self.len.min(source.len);
        let (from, to) = (source.start.as_ptr(), self.start.as_ptr());
        // SAFETY: both ranges hold `count` bytes, and each way of copying allows overlap.
        unsafe {
            if cfg!(target_pointer_width = "32") {
                copy_compactly(from, to, count);
                return count;
            }
            if let 8..=16 = count {
                copy_ends::<u64, 1>(from, to, count);
                return count;
            }
            match count {
                65.. => ptr::copy(from, to, count),
                33.. => copy_ends::<u128, 2>(from, to, count),
                17.. => copy_ends::<u128, 1>(from, to, count),
                4.. => copy_ends::<u32, 1>(from, to, count),
                2.. => copy_ends::<u16, 1>(from, to, count),
                1 => copy_ends::<u8, 1>(from, to, count),
                0 => {}
            }
        }
        count
    }
}

/// Copies without `memmove`, which takes 1.5 KB of a microcontroller's flash.
///
/// # Safety
/// Both ranges hold `count` bytes.
unsafe fn copy_compactly(from: *const u8, to: *mut u8, count: usize) {
    // SAFETY: every byte lies within `count`, and the quick copy runs only on disjoint ranges.
    unsafe {
        if from.addr().abs_diff(to.addr()) >= count {
            return ptr::copy_nonoverlapping(from, to, count);
        }
        for step in 0..count {
            let at = if to.addr() < from.addr() { step } else { count - 1 - step };
            to.add(at).write_volatile(from.add(at).read_volatile());
        }
    }
}

/// Copies `N` `T`s from each end, which beats a call to `memmove`.
///
/// # Safety
/// Both ranges hold `count` bytes, and `count` is from `N` to `2 * N` times the size of `T`.
#[inline]
unsafe fn copy_ends<T: Copy, const N: usize>(from: *const u8, to: *mut u8, count: usize) {
    let places = [0, count - N * size_of::<T>()];
    // SAFETY: every `T` lies within `count` bytes.
    unsafe {
        let load = |at| array::from_fn(|it| from.add(at).cast::<T>().add(it).read_unaligned());
        let ends: [[T; N]; 2] = [load(places[0]), load(places[1])];
        for (at, end) in places.into_iter().zip(ends) {
            (0..N).for_each(|it| to.add(at).cast::<T>().add(it).write_unaligned(end[it]));
        }
    }
}

impl Default for ViewMut<'_> {
    #[inline]
    fn default() -> Self {
        Self::from(&mut [][..])
    }
}

impl<'a> From<&'a [u8]> for View<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self { len: bytes.len(), start: NonNull::from(bytes).cast(), borrow: PhantomData }
    }
}

impl<'a> From<&'a mut [u8]> for ViewMut<'a> {
    #[inline]
    fn from(bytes: &'a mut [u8]) -> Self {
        Self { len: bytes.len(), start: NonNull::from(bytes).cast(), borrow: PhantomData }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_copies_exactly_what_fits() {
        let source: [u8; 80] = core::array::from_fn(|i| i as u8 + 1);
        for len in 0..=80 {
            let mut target = [0; 72];
            let copied = View::from(&source[..len]).copy_to(&mut target);
            assert_eq!(copied, len.min(72));
            assert_eq!(target[..copied], source[..copied]);
            assert!(target[copied..].iter().all(|&byte| byte == 0));
        }
    }

    #[test]
    fn the_compact_copy_allows_overlap() {
        for (from, to) in [(0, 3), (3, 0), (0, 8), (2, 2)] {
            let mut bytes: [u8; 16] = core::array::from_fn(|i| i as u8);
            let (mut expected, start) = (bytes, bytes.as_mut_ptr());
            // SAFETY: both ranges lie within the array.
            unsafe { copy_compactly(start.add(from), start.add(to), 8) };
            expected.copy_within(from..from + 8, to);
            assert_eq!(bytes, expected);
        }
    }

    #[test]
    fn reading_past_the_end_yields_nothing() {
        let mut view = View::from(&[1, 2, 3][..]);
        assert_eq!(view.read(), Some([1, 2]));
        assert_eq!(view.read::<2>(), None);
        assert_eq!((view.len(), view.skip(9).len(), view.take(9).len()), (1, 0, 1));
    }
}
