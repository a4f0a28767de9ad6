//! Buffers that own memory on the caller's heap.
#![allow(unsafe_code)]

#[cfg(feature = "std")]
extern crate std;

use alloc::boxed::Box;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::any::{Any, TypeId};
use core::mem::ManuallyDrop;
use core::ptr::{self, NonNull};
use core::sync::atomic::AtomicU32;
#[cfg(target_has_atomic = "64")]
use core::sync::atomic::AtomicU64;

use super::{Buffer, BufferClass, BufferTraits};

/// `owner` is the vector's capacity.
static VEC: BufferClass = BufferClass::new(
    BufferTraits::WRITABLE,
    // SAFETY: these are the raw parts of a vector that the buffer owned.
    Some(|start, _, owner| drop(unsafe { Vec::from_raw_parts(start.as_ptr(), 0, owner) })),
)
.lengthened_by(lengthen_vector);

/// Gives a vector `len` bytes, if it has the capacity, or `len` is at most `limit` and can be had.
fn lengthen_vector(buffer: &mut Buffer, len: usize, limit: usize) {
    let (mut bytes, mut longer) = (buffer.take().into_vec(), Vec::new());
    if (bytes.capacity() + 1..=limit).contains(&len) && longer.try_reserve_exact(len).is_ok() {
        bytes = longer;
    }
    if len <= bytes.capacity() {
        bytes.resize(len, 0);
    }
    *buffer = bytes.into();
}

static BOXED_LIST: BufferClass = BufferClass::list(Some(|start, _, count| {
    // SAFETY: this is the boxed slice that the buffer owned.
    drop(unsafe { boxed_parts(start, count) })
}));

/// # Safety
/// The arguments describe a leaked `Box<[Buffer]>`, which the caller gives up.
unsafe fn boxed_parts(start: NonNull<u8>, count: usize) -> Box<[Buffer]> {
    // SAFETY: as the caller promises.
    unsafe { Box::from_raw(ptr::slice_from_raw_parts_mut(start.cast().as_ptr(), count)) }
}

impl From<Vec<u8>> for Buffer {
    #[inline]
    fn from(bytes: Vec<u8>) -> Self {
        let mut bytes = ManuallyDrop::new(bytes);
        // SAFETY: a vector's pointer is not null, and its bytes are now the buffer's alone.
        unsafe {
            let start = NonNull::new_unchecked(bytes.as_mut_ptr());
            Self::from_raw(start, bytes.len(), bytes.capacity(), &VEC)
        }
    }
}

impl From<Box<[u8]>> for Buffer {
    fn from(bytes: Box<[u8]>) -> Self {
        bytes.into_vec().into()
    }
}

impl From<Vec<Buffer>> for Buffer {
    fn from(parts: Vec<Buffer>) -> Self {
        // SAFETY: the class frees the box, and nothing else does.
        unsafe { Self::from_parts(Box::leak(parts.into_boxed_slice()).into(), &BOXED_LIST) }
    }
}

impl From<String> for Buffer {
    fn from(text: String) -> Self {
        text.into_bytes().into()
    }
}

impl From<Arc<Vec<u8>>> for Buffer {
    fn from(bytes: Arc<Vec<u8>>) -> Self {
        Self::from_owner_by(bytes, |bytes| NonNull::from(&bytes[..]), &OWNER)
    }
}

#[cfg(feature = "bytes")]
impl From<bytes::Bytes> for Buffer {
    fn from(bytes: bytes::Bytes) -> Self {
        Self::from_owner(bytes)
    }
}

#[cfg(feature = "bytes")]
impl From<bytes::BytesMut> for Buffer {
    fn from(bytes: bytes::BytesMut) -> Self {
        Self::from_owner_mut(bytes)
    }
}

/// A leaked box. No reference to it is made while a buffer has its bytes, which may be inside it.
struct Owner {
    value: *mut (dyn Any + Send),
    kind: TypeId,
}

/// In both, `owner` is the address of a leaked `Box<Owner>`.
static OWNER: BufferClass = BufferClass::new(BufferTraits::empty(), Some(release_owner));
static WRITABLE_OWNER: BufferClass = BufferClass::new(BufferTraits::WRITABLE, Some(release_owner));

/// # Safety
/// `owner` is that of a buffer of one of the two classes, which the caller gives up.
unsafe fn unbox_owner(owner: usize) -> Box<dyn Any + Send> {
    // SAFETY: as the caller promises.
    unsafe { Box::from_raw(Box::from_raw(ptr::with_exposed_provenance_mut::<Owner>(owner)).value) }
}

unsafe fn release_owner(_: NonNull<u8>, _: usize, owner: usize) {
    // SAFETY: the buffer is being dropped.
    drop(unsafe { unbox_owner(owner) });
}

impl Buffer {
    /// The bytes of any owner, such as a memory map, to send or write from. The owner is dropped
    /// with the buffer, unless it is [taken back](Self::into_owner).
    pub fn from_owner(owner: impl AsRef<[u8]> + Send + 'static) -> Self {
        Self::from_owner_by(owner, |owner| NonNull::from((*owner).as_ref()), &OWNER)
    }

    /// As [`from_owner`](Self::from_owner), for bytes that can also be received or read into.
    pub fn from_owner_mut(owner: impl AsMut<[u8]> + Send + 'static) -> Self {
        Self::from_owner_by(owner, |owner| NonNull::from(owner.as_mut()), &WRITABLE_OWNER)
    }

    /// `bytes_of` borrows from the owner as `class` needs: uniquely, if that is writable.
    fn from_owner_by<T: Send + 'static>(
        owner: T,
        bytes_of: fn(&mut T) -> NonNull<[u8]>,
        class: &'static BufferClass,
    ) -> Self {
        let value = Box::into_raw(Box::new(owner));
        // SAFETY: the box was just made.
        let bytes = bytes_of(unsafe { &mut *value });
        let owner = Box::new(Owner { value, kind: TypeId::of::<T>() });
        let owner = Box::into_raw(owner).expose_provenance();
        // SAFETY: nothing moves or uses the owner while the buffer lives, so the borrow lasts.
        unsafe { Self::from_raw(bytes.cast(), bytes.len(), owner, class) }
    }

    /// The owner that the buffer was made from, if it is a `T`: a `Bytes`, a `BytesMut`, an
    /// `Arc<Vec<u8>>`, or whatever was given to [`from_owner`](Self::from_owner).
    pub fn into_owner<T: 'static>(self) -> Result<T, Self> {
        let capacity = self.capacity();
        let ((start, len, owner), class) = match self.into_raw(&OWNER) {
            Ok(parts) => (parts, &OWNER),
            Err(buffer) => (buffer.into_raw(&WRITABLE_OWNER)?, &WRITABLE_OWNER),
        };
        // SAFETY: the box is alive.
        if unsafe { (*ptr::with_exposed_provenance::<Owner>(owner)).kind } != TypeId::of::<T>() {
            // SAFETY: this is the buffer that was just taken apart.
            return Err(unsafe { Self::from_raw(start, capacity, owner, class) }.with_len(len));
        }
        // SAFETY: the buffer is gone.
        let owner = unsafe { unbox_owner(owner) };
        Ok(*owner.downcast().unwrap_or_else(|_| unreachable!("it is a `T`")))
    }
}

#[cfg(feature = "std")]
impl From<super::Refused> for std::io::Error {
    fn from(refused: super::Refused) -> Self {
        refused.error.into()
    }
}

macro_rules! from_arc {
    ($item:ty, $traits:expr) => {
        impl From<Arc<[$item]>> for Buffer {
            fn from(items: Arc<[$item]>) -> Self {
                static CLASS: BufferClass = BufferClass::new(
                    $traits,
                    Some(|start, _, count| {
                        let items =
                            ptr::slice_from_raw_parts(start.cast::<$item>().as_ptr(), count);
                        // SAFETY: this is the reference that the buffer owned.
                        drop(unsafe { Arc::from_raw(items) })
                    }),
                );
                let (len, count) = (size_of_val(&*items), items.len());
                let start = Arc::into_raw(items).cast::<u8>().cast_mut();
                // SAFETY: the reference keeps the items alive, and they are as the traits say.
                unsafe { Self::from_raw(NonNull::new_unchecked(start), len, count, &CLASS) }
            }
        }
    };
}

from_arc!(u8, BufferTraits::empty());
from_arc!(AtomicU32, BufferTraits::WRITABLE.union(BufferTraits::ALIASED));
#[cfg(target_has_atomic = "64")]
from_arc!(AtomicU64, BufferTraits::WRITABLE.union(BufferTraits::ALIASED));

impl Buffer {
    /// The bytes as a vector: the one that the buffer was made from, or else a copy.
    pub fn into_vec(self) -> Vec<u8> {
        match self.into_raw(&VEC) {
            // SAFETY: these are the vector's raw parts, and `len` bytes are initialised.
            Ok((start, len, capacity)) => unsafe {
                Vec::from_raw_parts(start.as_ptr(), len, capacity)
            },
            Err(buffer) => {
                let mut copy = alloc::vec![0; buffer.len()];
                buffer.copy_to(0, &mut copy);
                copy
            }
        }
    }

    /// The parts of a list that was made from a vector. Any other buffer is its own only part.
    pub fn into_parts(self) -> Vec<Self> {
        match self.into_raw(&BOXED_LIST) {
            // SAFETY: this is the boxed slice, and the buffer no longer owns it.
            Ok((start, _, count)) => unsafe { boxed_parts(start, count) }.into_vec(),
            Err(buffer) => alloc::vec![buffer],
        }
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec;

    use super::*;

    #[test]
    fn heap_memory_comes_back_and_is_released_once() {
        let bytes = vec![1, 2, 3];
        let start = bytes.as_ptr();
        let back = Buffer::from(bytes).with_len(2).into_vec();
        assert_eq!((back.as_ptr(), &back[..]), (start, &[1, 2][..]));

        let shared: Arc<[u8]> = Arc::from(&[4, 5][..]);
        let list = || Buffer::from(vec![shared.clone().into(), Buffer::from(vec![6])]);
        assert_eq!(list().into_vec(), [4, 5, 6]);
        assert_eq!(*list().into_parts()[1], [6]);
        assert_eq!(Arc::strong_count(&shared), 1);
    }

    #[test]
    fn only_a_vector_is_lengthened_within_its_capacity_or_the_limit() {
        let after = |mut buffer: Buffer, len, limit| {
            buffer.lengthen(len, limit);
            buffer.into_vec()
        };
        let vector = || Buffer::from(vec![7; 4]).with_len(1);
        assert_eq!(after(vector(), 3, 0), [7, 0, 0]);
        assert_eq!(after(vector(), 5, 5), [0; 5]);
        assert_eq!([after(vector(), 6, 5), after(vector(), 0, 5)], [[7], [7]]);
        assert_eq!(after(Buffer::from_owner_mut([7]), 3, 5), [7]);
    }

    #[test]
    fn any_owner_lends_its_bytes_and_comes_back_only_as_what_it_is() {
        let mut buffer = Buffer::from_owner_mut([1_u8, 2, 3]).with_len(2);
        buffer.as_mut_slice().unwrap()[1] = 7;
        let buffer = buffer.into_owner::<Vec<u8>>().unwrap_err();
        assert_eq!((&*buffer, buffer.capacity()), (&[1, 7][..], 3));
        assert_eq!(buffer.into_owner::<[u8; 3]>().unwrap(), [1, 7, 3]);

        let shared = Arc::new(vec![4, 5]);
        let mut buffer = Buffer::from(shared.clone());
        assert!(buffer.as_ptr() == shared.as_ptr() && buffer.as_mut_slice().is_none());
        drop(buffer);
        assert_eq!(Arc::strong_count(&shared), 1);
        assert_eq!(Buffer::from(String::from("text")).into_vec(), b"text");
    }
}
