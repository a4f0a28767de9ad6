//! Buffers that own memory on the caller's heap.
#![allow(unsafe_code)]

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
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
);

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

#[cfg(feature = "bytes")]
impl From<bytes::Bytes> for Buffer {
    fn from(bytes: bytes::Bytes) -> Self {
        static CLASS: BufferClass = BufferClass::new(
            BufferTraits::empty(),
            Some(|_, _, owner| {
                let boxed = ptr::with_exposed_provenance_mut::<bytes::Bytes>(owner);
                // SAFETY: this is the box that the buffer owned.
                drop(unsafe { Box::from_raw(boxed) })
            }),
        );
        let (start, len) = (NonNull::from(&bytes[..]).cast(), bytes.len());
        let owner = Box::into_raw(Box::new(bytes)).expose_provenance();
        // SAFETY: the boxed handle keeps the bytes alive and unchanged, and moving it left them.
        unsafe { Self::from_raw(start, len, owner, &CLASS) }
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
}
