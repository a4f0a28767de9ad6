//! Owned memory that an operation can keep for as long as a device needs it.
#![allow(unsafe_code)]

use core::cell::Cell;
use core::ops::Deref;
use core::ptr::{self, NonNull};
use core::sync::atomic::AtomicU32;
#[cfg(target_has_atomic = "64")]
use core::sync::atomic::AtomicU64;
use core::{fmt, mem, slice};

use cambric_hal::{Error, View, ViewMut};

use super::{Extent, MemoryKind, Watcher};
use crate::features::{FAST_PATHS, HOSTED, NEED_RDMA, RDMA};

bitflags::bitflags! {
    /// What is true of the memory behind a [`Buffer`].
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct BufferTraits: u8 {
        /// It may be written, so it can receive.
        const WRITABLE = 1;
        /// Others may change it at any time, so it is copied but never seen as a slice.
        const ALIASED = 1 << 1;
        /// Its pages are never freed, so a device registration of it may be kept.
        const PERMANENT = 1 << 2;
        /// It is not to be taken for part of a region, even of one that has its address.
        const UNDESCRIBED = 1 << 3;
    }
}

/// A way of owning memory, shared by all buffers that own theirs that way.
#[derive(Debug)]
pub struct BufferClass {
    traits: BufferTraits,
    /// The buffer points at other buffers, not at bytes.
    is_list: bool,
    /// What can reach the bytes, if the CPU cannot.
    kind: Option<&'static dyn MemoryKind>,
    /// One test for the send path: neither a list nor opaque.
    is_flat: bool,
    /// One test for the receive path.
    is_flat_and_writable: bool,
    release: Option<unsafe fn(start: NonNull<u8>, capacity: usize, owner: usize)>,
    /// It may allocate up to `limit` bytes, and leaves the buffer as it is if it cannot.
    lengthen: Option<fn(buffer: &mut Buffer, len: usize, limit: usize)>,
}

impl BufferClass {
    /// A class whose buffers, when dropped, call `release` with what they were made from.
    pub const fn new(
        traits: BufferTraits,
        release: Option<unsafe fn(NonNull<u8>, usize, usize)>,
    ) -> Self {
        let is_flat_and_writable = traits.contains(BufferTraits::WRITABLE);
        Self {
            traits,
            is_list: false,
            kind: None,
            is_flat: true,
            is_flat_and_writable,
            ..Self::list(release)
        }
    }

    #[cfg(feature = "alloc")]
    pub(super) const fn lengthened_by(self, lengthen: fn(&mut Buffer, usize, usize)) -> Self {
        Self { lengthen: Some(lengthen), ..self }
    }

    /// As [`new`](Self::new), for memory that only `kind` or a device can reach.
    pub const fn of_kind(
        kind: &'static dyn MemoryKind,
        traits: BufferTraits,
        release: Option<unsafe fn(NonNull<u8>, usize, usize)>,
    ) -> Self {
        let traits = traits.union(BufferTraits::ALIASED);
        Self { traits, is_list: false, kind: Some(kind), ..Self::list(release) }
    }

    /// For a list, `owner` is the number of parts.
    pub(super) const fn list(release: Option<unsafe fn(NonNull<u8>, usize, usize)>) -> Self {
        let traits = BufferTraits::ALIASED;
        Self {
            traits,
            is_list: true,
            kind: None,
            is_flat: false,
            is_flat_and_writable: false,
            release,
            lengthen: None,
        }
    }
}

const STATIC_MUT: BufferTraits = BufferTraits::WRITABLE.union(BufferTraits::PERMANENT);
static STATIC_BYTES: BufferClass = BufferClass::new(BufferTraits::PERMANENT, None);
static STATIC_MUT_BYTES: BufferClass = BufferClass::new(STATIC_MUT, None);
static STATIC_ATOMICS: BufferClass =
    BufferClass::new(STATIC_MUT.union(BufferTraits::ALIASED), None);
static STATIC_LIST: BufferClass = BufferClass::list(None);

/// Bytes that an operation owns from its post to its completion.
///
/// Posting moves the buffer in and the completion hands it back, so safe code cannot touch memory
/// that a device is using, and forgetting anything only leaks. Make one with `into()`:
///
/// | From | Receives | Use |
/// |---|---|---|
/// | `&'static mut [u8]`, `Vec<u8>`, `Box<[u8]>` | yes | most things |
/// | `&'static [u8]`, `&'static str`, `Arc<[u8]>` | no | many sends from the same bytes |
/// | `&'static [AtomicU32]`, `Arc<[AtomicU64]>`, ... | yes | a region that you keep using, or that serves several domains |
/// | `&'static mut [Buffer]`, `Vec<Buffer>` | if all parts do | scatter and gather |
///
/// It dereferences to its bytes. A list, or aliased or opaque memory, is no slice, and panics if
/// it is used as one: use [`parts`](Self::parts) or [`copy_to`](Self::copy_to) for those.
pub struct Buffer {
    start: NonNull<u8>,
    len: usize,
    /// With [`SETTLED`].
    capacity: usize,
    owner: usize,
    class: &'static BufferClass,
}

/// Marks a buffer that has been [settled](Buffer::settle), in a bit that no length has.
const SETTLED: usize = if RDMA && HOSTED { 1 << (usize::BITS - 1) } else { 0 };

/// The part of a list that was used last, and where it starts. The next is then found at once.
#[derive(Debug, Default)]
pub(crate) struct Cursor(Cell<(usize, usize)>);

// SAFETY: every constructor requires memory, and an owner, that any thread may use and release.
unsafe impl Send for Buffer {}
// SAFETY: a shared buffer only reads.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// No bytes.
    #[inline]
    pub const fn empty() -> Self {
        Self { start: NonNull::dangling(), len: 0, capacity: 0, owner: 0, class: &STATIC_MUT_BYTES }
    }

    /// Wraps raw memory.
    ///
    /// # Safety
    /// Until the buffer is dropped, the `len` bytes at `start` are initialised, are as `class`
    /// describes, and may be used from any thread. Unless they are `ALIASED`, nothing else writes
    /// them, and if they are `WRITABLE` nothing else reads them. `class`'s release function may
    /// then be called once, on any thread, with `start`, `len` and `owner`.
    #[inline]
    pub unsafe fn from_raw(
        start: NonNull<u8>,
        len: usize,
        owner: usize,
        class: &'static BufferClass,
    ) -> Self {
        Self { start, len, capacity: len, owner, class }
    }

    /// Makes a list of `parts`, leaving out any that is itself a list.
    ///
    /// # Safety
    /// The buffer owns `parts` until `class`, which is a list class, releases them.
    pub(super) unsafe fn from_parts(parts: NonNull<[Self]>, class: &'static BufferClass) -> Self {
        let mut list = Self { start: parts.cast(), len: 0, capacity: 0, owner: parts.len(), class };
        list.capacity = list
            .flat_parts()
            .fold(0, |total: usize, part| total.saturating_add(part.len))
            .min(isize::MAX as usize);
        list.len = list.capacity;
        list
    }

    /// Has the buffer's class make it `len` bytes long, if it is shorter and the class can.
    #[inline]
    pub(crate) fn lengthen(&mut self, len: u64, limit: u32) {
        if let (Some(lengthen), Ok(len)) = (self.class.lengthen, usize::try_from(len))
            && len > self.len
        {
            lengthen(self, len, limit as usize);
        }
    }

    /// What the buffer was made from, if it is of `class`. The memory is then the caller's.
    #[cfg(feature = "alloc")]
    pub(super) fn into_raw(self, class: &BufferClass) -> Result<(NonNull<u8>, usize, usize), Self> {
        if !ptr::eq(self.class, class) {
            return Err(self);
        }
        let buffer = mem::ManuallyDrop::new(self);
        Ok((buffer.start, buffer.len, buffer.owner))
    }

    /// How many bytes an operation sends, or has room to receive.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is zero.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The length that it was made with.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity & !SETTLED
    }

    /// Uses only the first `len` bytes, or all of them if `len` is past the capacity.
    #[inline]
    #[must_use]
    pub fn with_len(mut self, len: usize) -> Self {
        self.len = len.min(self.capacity());
        self
    }

    /// The bytes, unless they are read-only, aliased or a list.
    #[inline]
    pub fn as_mut_slice(&mut self) -> Option<&mut [u8]> {
        let traits = self.class.traits & (BufferTraits::WRITABLE | BufferTraits::ALIASED);
        // SAFETY: writable bytes that are not aliased belong to this buffer alone.
        (traits == BufferTraits::WRITABLE)
            .then(|| unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.len) })
    }

    /// The parts of a list. Any other buffer is its own only part.
    pub fn parts(&self) -> &[Self] {
        if !self.class.is_list {
            return slice::from_ref(self);
        }
        // SAFETY: a list points at `owner` buffers that it owns.
        unsafe { slice::from_raw_parts(self.start.cast().as_ptr(), self.owner) }
    }

    /// Copies bytes from `offset` on into `target`, and returns how many there were.
    pub fn copy_to(&self, offset: usize, target: &mut [u8]) -> usize {
        if self.is_opaque() {
            return self.extent().skip(offset).copy_to(target).unwrap_or(0);
        }
        self.gather(offset, target.into())
    }

    fn flat_parts(&self) -> impl Iterator<Item = &Self> {
        self.parts().iter().filter(|part| part.class.is_flat)
    }

    /// Refuses a buffer that an operation could not use in full.
    #[inline]
    pub(crate) fn check(&self, to_write: bool) -> Result<(), Error> {
        if self.class.is_flat_and_writable || (self.class.is_flat && !to_write) {
            return Ok(());
        }
        // A copy, so that the original can stay in registers.
        mem::ManuallyDrop::new(Self { ..*self }).check_parts(to_write)
    }

    #[cfg_attr(feature = "fast-paths", inline(never))]
    fn check_parts(&self, to_write: bool) -> Result<(), Error> {
        self.parts().iter().try_for_each(|part| match part.class {
            class if self.is_list() && !class.is_flat => {
                Err(Error::Invalid("a list of buffers holds a list or opaque memory"))
            }
            BufferClass { kind: Some(_), .. } if !RDMA => NEED_RDMA,
            class if to_write && !class.traits.contains(BufferTraits::WRITABLE) => {
                Err(Error::Invalid("the buffer is read-only"))
            }
            _ => Ok(()),
        })
    }

    /// Whether `watcher` can report the unmapping of whatever had these addresses before. It is
    /// asked only once, since nobody unmaps a buffer while it lives.
    pub(crate) fn settle(&mut self, watcher: &dyn Watcher) -> bool {
        let is_settled = self.capacity != self.capacity() || watcher.settle();
        self.capacity |= if is_settled { SETTLED } else { 0 };
        is_settled
    }

    /// Whether dropping it frees anything.
    #[inline]
    pub(crate) fn is_owned(&self) -> bool {
        self.class.release.is_some()
    }

    #[inline]
    pub(crate) fn is_flat(&self) -> bool {
        self.class.is_flat
    }

    #[inline]
    pub(crate) fn is_opaque(&self) -> bool {
        RDMA && self.class.kind.is_some()
    }

    /// Where the bytes are, unless it is a list.
    #[inline]
    pub(crate) fn extent(&self) -> Extent<'_> {
        let BufferClass { traits, is_list, kind, .. } = *self.class;
        let len = if is_list { 0 } else { self.len };
        // SAFETY: the buffer's bytes are as its class says, and outlive the borrow.
        unsafe { Extent::new(self.start, len, kind, traits.contains(BufferTraits::WRITABLE)) }
    }

    #[inline]
    pub(crate) fn traits(&self) -> BufferTraits {
        self.class.traits
    }

    #[inline]
    pub(crate) fn is_list(&self) -> bool {
        self.class.is_list
    }

    #[inline]
    pub(crate) fn is_flat_and_writable(&self) -> bool {
        self.class.is_flat_and_writable
    }

    /// The bytes, if they are one range that the CPU can touch. Otherwise none.
    #[inline]
    pub(crate) fn flat(&self) -> View<'_> {
        let len = if self.class.is_flat { self.len } else { 0 };
        // SAFETY: a flat buffer's bytes are initialised and outlive the borrow.
        unsafe { View::from_raw(self.start, len) }
    }

    /// The bytes, if they are flat and writable. Otherwise none.
    #[inline]
    pub(crate) fn flat_mut(&mut self) -> ViewMut<'_> {
        self.room_for(self.len).unwrap_or_default()
    }

    /// Whether it has `len` bytes that are flat and writable.
    #[inline]
    pub(crate) fn can_hold(&self, len: usize) -> bool {
        len <= self.len && self.class.is_flat_and_writable
    }

    /// The first `len` bytes, if they are flat and writable.
    #[inline]
    pub(crate) fn room_for(&mut self, len: usize) -> Option<ViewMut<'_>> {
        // SAFETY: the bytes are writable, and the unique borrow keeps any slice of them away.
        self.can_hold(len).then(|| unsafe { ViewMut::from_raw(self.start, len) })
    }

    /// The bytes from `offset` to the end of the part that holds it. Opaque memory shows none.
    #[inline]
    pub(crate) fn view(&self, offset: usize, cursor: &Cursor) -> View<'_> {
        self.part_at(offset, cursor).map_or(View::EMPTY, |(_, view)| view)
    }

    /// As [`view`](Self::view), but empty where the bytes are read-only.
    #[inline]
    pub(crate) fn view_mut(&mut self, offset: usize, cursor: &Cursor) -> ViewMut<'_> {
        let view = match self.part_at(offset, cursor) {
            Some((part, view)) if part.class.is_flat_and_writable => view,
            _ => View::EMPTY,
        };
        // SAFETY: the bytes are writable, and the unique borrow keeps any slice of them away.
        unsafe { ViewMut::from_raw(view.start(), view.len()) }
    }

    #[inline]
    fn part_at(&self, offset: usize, cursor: &Cursor) -> Option<(&Self, View<'_>)> {
        if self.class.is_flat {
            return Some((self, self.flat().skip(offset)));
        }
        self.seek(offset, cursor)
    }

    #[cold]
    fn seek(&self, offset: usize, cursor: &Cursor) -> Option<(&Self, View<'_>)> {
        let (left, parts) = (self.len.checked_sub(offset)?, self.parts());
        let (mut index, mut start) = cursor.0.get();
        while start > offset {
            index -= 1;
            start -= parts.get(index)?.flat().len();
        }
        while offset - start >= parts.get(index)?.flat().len() {
            start += parts[index].flat().len();
            index += 1;
        }
        cursor.0.set((index, start));
        Some((&parts[index], parts[index].flat().skip(offset - start).take(left)))
    }

    /// Copies bytes from `offset` on into `target`, and returns how many there were.
    #[inline]
    pub(crate) fn gather(&self, offset: usize, mut target: ViewMut<'_>) -> usize {
        if self.class.is_flat {
            return target.copy_from(self.flat().skip(offset));
        }
        self.gather_parts(offset, target)
    }

    #[inline(never)]
    fn gather_parts(&self, offset: usize, mut target: ViewMut<'_>) -> usize {
        let (cursor, mut copied) = (Cursor::default(), 0);
        loop {
            let part = self.view(offset.saturating_add(copied), &cursor);
            match target.reborrow().skip(copied).copy_from(part) {
                0 => return copied,
                count => copied += count,
            }
        }
    }

    /// Copies in as much of `bytes` as fits from `offset` on, and returns how much that was.
    #[inline]
    pub(crate) fn scatter(&mut self, offset: usize, bytes: View<'_>, cursor: &Cursor) -> usize {
        if FAST_PATHS && self.class.is_flat {
            return self.flat_mut().skip(offset).copy_from(bytes);
        }
        self.scatter_parts(offset, bytes, cursor)
    }

    #[cfg_attr(feature = "fast-paths", inline(never))]
    fn scatter_parts(&mut self, offset: usize, bytes: View<'_>, cursor: &Cursor) -> usize {
        let mut copied = 0;
        loop {
            let count =
                self.view_mut(offset.saturating_add(copied), cursor).copy_from(bytes.skip(copied));
            copied += count;
            if count == 0 || copied == bytes.len() {
                return copied;
            }
        }
    }

    /// Stores `buffer` in a place that holds an empty one, without the check that a drop needs.
    #[inline]
    pub(crate) fn fill(&mut self, buffer: Self) {
        debug_assert!(self.class.release.is_none());
        mem::forget(mem::replace(self, buffer));
    }

    /// Moves the buffer out, leaving an empty one.
    #[inline]
    pub(crate) fn take(&mut self) -> Self {
        // Word by word. One load of two words that were just stored would wait until those, and all
        // earlier stores to a peer's lines, had left the core.
        fn word<T: Copy>(field: &T) -> T {
            // SAFETY: it is a reference.
            if FAST_PATHS { unsafe { ptr::read_volatile(field) } } else { *field }
        }
        let Self { start, len, capacity, owner, class } = self;
        let (start, len, capacity) = (word(start), word(len), word(capacity));
        let taken = Self { start, len, capacity, owner: word(owner), class: word(class) };
        (self.len, self.capacity, self.class) = (0, 0, &STATIC_MUT_BYTES);
        taken
    }

    fn from_static<T>(items: *const [T], class: &'static BufferClass) -> Self {
        let (start, len) = (NonNull::new(items.cast_mut()), items.len() * size_of::<T>());
        start.map_or(Self::empty(), |start| Self {
            start: start.cast(),
            len,
            capacity: len,
            owner: 0,
            class,
        })
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        if let Some(release) = self.class.release {
            // SAFETY: this is the one call that the constructor's caller allowed.
            unsafe { release(self.start, self.capacity(), self.owner) }
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // An empty slice would pass for the bytes, and they would be lost without a sign.
        assert!(
            self.len == 0 || !self.class.traits.contains(BufferTraits::ALIASED),
            "a list, or aliased or opaque memory, is no slice: use `parts` or `copy_to`"
        );
        // SAFETY: the bytes are initialised, and nothing writes them during the borrow.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl Default for Buffer {
    #[inline]
    fn default() -> Self {
        Self::empty()
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len)
    }
}

impl From<&'static [u8]> for Buffer {
    #[inline]
    fn from(bytes: &'static [u8]) -> Self {
        Self::from_static(bytes, &STATIC_BYTES)
    }
}

impl<const N: usize> From<&'static [u8; N]> for Buffer {
    fn from(bytes: &'static [u8; N]) -> Self {
        bytes.as_slice().into()
    }
}

impl From<&'static str> for Buffer {
    fn from(text: &'static str) -> Self {
        text.as_bytes().into()
    }
}

impl From<&'static mut [u8]> for Buffer {
    #[inline]
    fn from(bytes: &'static mut [u8]) -> Self {
        Self::from_static(ptr::from_mut(bytes), &STATIC_MUT_BYTES)
    }
}

impl From<&'static [AtomicU32]> for Buffer {
    fn from(words: &'static [AtomicU32]) -> Self {
        Self::from_static(words, &STATIC_ATOMICS)
    }
}

#[cfg(target_has_atomic = "64")]
impl From<&'static [AtomicU64]> for Buffer {
    fn from(words: &'static [AtomicU64]) -> Self {
        Self::from_static(words, &STATIC_ATOMICS)
    }
}

impl From<&'static mut [Buffer]> for Buffer {
    fn from(parts: &'static mut [Buffer]) -> Self {
        // SAFETY: the parts are ours for ever.
        unsafe { Self::from_parts(parts.into(), &STATIC_LIST) }
    }
}

/// A post that was refused, with the buffer that it did not take.
#[derive(Debug)]
pub struct Refused {
    /// Why it was refused.
    pub error: Error,
    /// The caller's buffer, untouched.
    pub buffer: Buffer,
}

impl From<Refused> for Error {
    fn from(refused: Refused) -> Self {
        refused.error
    }
}

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl core::error::Error for Refused {}

#[cfg(test)]
mod tests {
    use std::vec;
    use std::vec::Vec;

    use super::*;

    fn leaked(bytes: &[u8]) -> Buffer {
        bytes.to_vec().leak().into()
    }

    #[test]
    fn a_list_reads_as_its_parts_end_to_end_up_to_its_length() {
        let parts = vec![leaked(b"ab"), Buffer::empty(), leaked(b"cdefg").with_len(3)];
        let list = Buffer::from(Vec::leak(parts)).with_len(4);
        let mut copy = [0; 8];
        assert_eq!(list.copy_to(1, &mut copy), 3);
        assert_eq!((&copy[..3], list.capacity()), (&b"bcd"[..], 5));
    }

    #[test]
    fn read_only_bytes_are_never_written() {
        let mut list = Buffer::from(Vec::leak(vec![leaked(b"ab"), "cd".into()]));
        let cursor = Cursor::default();
        assert_eq!((list.view_mut(0, &cursor).len(), list.view_mut(2, &cursor).len()), (2, 0));
        assert_eq!(list.check(false), Ok(()));
        assert_eq!(list.check(true), Err(Error::Invalid("the buffer is read-only")));
        assert!(Buffer::from("cd").as_mut_slice().is_none() && list.as_mut_slice().is_none());
        assert!(Buffer::from(Vec::leak(vec![list])).check(false).is_err());
    }
}
