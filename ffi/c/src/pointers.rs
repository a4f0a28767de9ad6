//! The caller's pointers, checked as far as they can be.

use core::ffi::{CStr, c_char, c_void};
use core::fmt::{self, Write};
use core::hint::cold_path;
use core::mem::MaybeUninit;
use core::ptr::{self, NonNull};
use core::slice;

use cambric_core::Error;

pub(crate) const NULL: Error = Error::Invalid("a pointer that is needed is null");

/// A structure that starts with its size as a `u32`, and to which later versions may append.
///
/// # Safety
/// It is `repr(C)` with no padding at its end. If it is read, any bytes are a valid value.
pub(crate) unsafe trait Growable: Sized {
    /// Its size in the first version. Set this when the structure first grows.
    const FIRST_SIZE: usize = size_of::<Self>();
}

/// A place for a result, checked before the work that yields it.
pub(crate) struct Out<T> {
    place: NonNull<T>,
    size: usize,
}

impl<T> Out<T> {
    /// # Safety
    /// `place` is null, or can be written until this is dropped.
    #[inline]
    pub(crate) unsafe fn new(place: *mut T) -> Result<Self, Error> {
        Ok(Self { place: NonNull::new(place).ok_or(NULL)?, size: size_of::<T>() })
    }

    #[inline]
    pub(crate) fn set(self, value: T) {
        // SAFETY: the constructor's caller vouched for the place.
        unsafe { self.place.write_unaligned(value) }
    }
}

impl<T: Growable> Out<T> {
    /// # Safety
    /// As for [`new`](Self::new), for as many bytes as the structure says it has.
    #[inline]
    pub(crate) unsafe fn growable(place: *mut T) -> Result<Self, Error> {
        let place = NonNull::new(place).ok_or(NULL)?;
        // SAFETY: it starts with its size.
        match unsafe { place.cast::<u32>().read_unaligned() } as usize {
            size if size >= T::FIRST_SIZE => Ok(Self { place, size }),
            _ => {
                cold_path();
                Err(Error::Invalid("a structure's size is not set"))
            }
        }
    }

    /// The structure `index` places on, in an array that starts with this one.
    ///
    /// # Safety
    /// The array has such a structure, which can be written.
    pub(crate) unsafe fn nth(&self, index: usize) -> Self {
        // SAFETY: as the caller promises.
        Self { place: unsafe { self.place.byte_add(index * self.size) }, size: self.size }
    }

    /// Whether it has every field of this version.
    #[inline]
    pub(crate) fn is_current(&self) -> bool {
        self.size >= size_of::<T>()
    }

    /// Writes the fields that both versions have, and leaves `size` and any others alone.
    #[inline]
    pub(crate) fn fill(self, value: T) {
        // SAFETY: the structure has as many bytes as its size, which is written back.
        unsafe {
            match self.is_current() {
                true => self.place.write_unaligned(value),
                false => self.fill_older(value),
            }
            self.place.cast::<u32>().write_unaligned(self.size as u32);
        }
    }

    /// # Safety
    /// The place's structure is shorter than ours.
    #[cold]
    #[inline(never)]
    unsafe fn fill_older(&self, value: T) {
        let (from, to) = (ptr::from_ref(&value).cast::<u8>(), self.place.cast::<u8>().as_ptr());
        // SAFETY: both have that many bytes.
        unsafe { ptr::copy_nonoverlapping(from, to, self.size) }
    }
}

/// Reads a structure if it is of this version.
///
/// # Safety
/// `source` has as many bytes as it says.
#[inline]
pub(crate) unsafe fn read_current<T: Growable>(source: *const T) -> Option<T> {
    // SAFETY: it starts with its size, and any bytes are a valid value.
    unsafe {
        let size = source.cast::<u32>().read_unaligned() as usize;
        (size == size_of::<T>()).then(|| source.read_unaligned())
    }
}

/// Reads a structure of any version. Fields that it lacks are zero, as must be those that we lack.
///
/// # Safety
/// `source` is null, or has as many bytes as it says.
pub(crate) unsafe fn read<T: Growable>(source: *const T) -> Result<T, Error> {
    let mut value = MaybeUninit::<T>::zeroed();
    // SAFETY: only the source's own bytes are read, and any bytes are a valid value.
    unsafe {
        let size = Out::growable(source.cast_mut())?.size;
        if let Some(current) = read_current(source) {
            return Ok(current);
        }
        let (source, shared) = (source.cast::<u8>(), size.min(size_of::<T>()));
        if (shared..size).any(|at| source.add(at).read() != 0) {
            return Err(Error::Unsupported("a field that this version of the library lacks"));
        }
        ptr::copy_nonoverlapping(source, value.as_mut_ptr().cast(), shared);
        Ok(value.assume_init())
    }
}

#[inline]
pub(crate) fn start_of(start: *const c_void, len: usize) -> Result<NonNull<u8>, Error> {
    // The negated address is the room up to the end of memory, which for null is none.
    if len < start.addr().wrapping_neg() && isize::try_from(len).is_ok() {
        // SAFETY: as that shows, it is not null.
        return Ok(unsafe { NonNull::new_unchecked(start.cast_mut().cast()) });
    }
    cold_path();
    if len == 0 { Ok(NonNull::dangling()) } else { Err(bad_range(start)) }
}

#[cold]
#[inline(never)]
fn bad_range(start: *const c_void) -> Error {
    if start.is_null() { NULL } else { Error::Invalid("a length goes past the end of memory") }
}

/// # Safety
/// `start` is null, or has `len` bytes that last for `'a`.
#[inline]
pub(crate) unsafe fn bytes<'a>(start: *const c_void, len: usize) -> Result<&'a [u8], Error> {
    // SAFETY: as the caller promises.
    Ok(unsafe { slice::from_raw_parts(start_of(start, len)?.as_ptr(), len) })
}

/// # Safety
/// `start` is null, or has `count` numbers that last for `'a`.
pub(crate) unsafe fn numbers<'a>(start: *const u32, count: usize) -> Result<&'a [u32], Error> {
    // SAFETY: as the caller promises, and any bytes are a number.
    match unsafe { bytes(start.cast(), count.saturating_mul(size_of::<u32>()))?.align_to() } {
        ([], numbers, _) => Ok(numbers),
        _ => Err(Error::Invalid("a list of numbers is not aligned")),
    }
}

/// # Safety
/// `start` is null, or a string that lasts for `'a`.
pub(crate) unsafe fn text<'a>(start: *const c_char) -> Result<&'a str, Error> {
    let start = NonNull::new(start.cast_mut()).ok_or(NULL)?;
    // SAFETY: it is a string. Volatile reads keep the loop from becoming a call to libc's `strlen`.
    let bytes = unsafe {
        let len = (0..).take_while(|&at| start.add(at).read_volatile() != 0).count();
        slice::from_raw_parts(start.cast().as_ptr(), len + 1)
    };
    let text = CStr::from_bytes_with_nul(bytes).ok().and_then(|text| text.to_str().ok());
    text.ok_or(Error::Invalid("a string is not UTF-8"))
}

/// Prints as much as fits into a C string, and says whether that was all.
pub(crate) fn print(target: &mut [MaybeUninit<c_char>], value: &dyn fmt::Display) -> bool {
    struct Cursor<'a>(slice::IterMut<'a, MaybeUninit<c_char>>);

    impl Write for Cursor<'_> {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            text.bytes().try_for_each(|byte| {
                self.0.next().ok_or(fmt::Error)?.write(byte as c_char);
                Ok(())
            })
        }
    }

    let Some((last, room)) = target.split_last_mut() else { return false };
    let mut cursor = Cursor(room.iter_mut());
    let is_whole = write!(cursor, "{value}").is_ok();
    cursor.0.next().unwrap_or(last).write(0);
    is_whole
}
