//! The pointers that C passes in.
//!
//! Rust cannot check them. What makes these methods sound is libfabric's contract with its caller:
//! a pointer is null or valid, for the count that came with it, for as long as the call or the
//! operation lasts. So a `Ptr` is used only with that count, and only for that long.

use std::ffi::{CStr, c_char};
use std::ptr::{self, NonNull};
use std::slice;

/// A pointer that C vouches for. It may be null.
#[repr(transparent)]
pub struct Ptr<T>(*mut T);

// SAFETY: what it points to is C's to synchronise, by the threading model that it asked for.
unsafe impl<T> Send for Ptr<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Ptr<T> {}

impl<T> Clone for Ptr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ptr<T> {}

impl<T> Ptr<T> {
    pub const NULL: Self = Self(ptr::null_mut());

    /// # Safety
    /// `pointer` is null or valid for as long as the result is used, as a caller's would be.
    pub const unsafe fn new(pointer: *const T) -> Self {
        Self(pointer.cast_mut())
    }

    pub const fn to_static(value: &'static T) -> Self {
        Self(ptr::from_ref(value).cast_mut())
    }

    #[inline]
    pub fn raw(self) -> *mut T {
        self.0
    }

    /// The pointer as a number, which C may turn back into it.
    #[inline]
    pub fn address(self) -> usize {
        self.0.expose_provenance()
    }

    #[inline]
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    /// For a `void *` whose type another argument tells.
    #[inline]
    pub const fn cast<U>(self) -> Ptr<U> {
        Ptr(self.0.cast())
    }

    /// The element at `index` of an array. Null stays null.
    #[inline]
    pub fn at(self, index: usize) -> Self {
        if self.is_null() { self } else { Self(self.0.wrapping_add(index)) }
    }

    #[inline]
    pub fn get<'a>(self) -> Option<&'a T> {
        // SAFETY: see the module's note.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    pub fn get_mut<'a>(self) -> Option<&'a mut T> {
        // SAFETY: see the module's note.
        unsafe { self.0.as_mut() }
    }

    /// Where `count` elements start. It may be null only if there are none.
    #[inline]
    pub fn start(self, count: usize) -> Option<NonNull<T>> {
        NonNull::new(self.0).or((count == 0).then(NonNull::dangling))
    }

    #[inline]
    pub fn slice<'a>(self, count: usize) -> Option<&'a [T]> {
        // SAFETY: see the module's note.
        self.start(count).map(|start| unsafe { slice::from_raw_parts(start.as_ptr(), count) })
    }

    /// As [`slice`](Self::slice), but nothing if it is null, whatever the count.
    #[inline]
    pub fn present<'a>(self, count: usize) -> Option<&'a [T]> {
        if self.is_null() { None } else { self.slice(count) }
    }

    /// Stores a result, unless the caller wants none.
    #[inline]
    pub fn put(self, value: T) {
        self.put_at(0, value);
    }

    /// As [`put`](Self::put), at `index` of an array.
    #[inline]
    pub fn put_at(self, index: usize, value: T) {
        if !self.is_null() {
            // SAFETY: see the module's note.
            unsafe { self.0.add(index).write_unaligned(value) }
        }
    }

    /// Stores as many of `values` as there is room for, and returns that number.
    pub fn fill(self, room: usize, values: &[T]) -> usize
    where
        T: Copy,
    {
        let count = if self.is_null() { 0 } else { room.min(values.len()) };
        (0..count).for_each(|index| self.put_at(index, values[index]));
        count
    }
}

impl Ptr<c_char> {
    pub const fn to_text(text: &'static CStr) -> Self {
        Self(text.as_ptr().cast_mut())
    }

    /// Bytes that are not UTF-8 are replaced, so such a text names nothing.
    pub fn text(self) -> Option<String> {
        // SAFETY: see the module's note. A C string ends in a zero.
        (!self.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into_owned())
    }

    /// Stores as much of `text` as fits with a zero after it, and returns that length.
    pub fn fill_text(self, room: usize, text: &str) -> usize {
        let Some(room) = room.checked_sub(1) else { return 0 };
        let len = self.cast().fill(room, text.as_bytes());
        self.put_at(len, 0);
        len
    }
}
