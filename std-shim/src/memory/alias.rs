//! Buffers of bytes that something else owns.
#![allow(unsafe_code)]

use std::ptr::{self, NonNull};
use std::sync::Arc;

use cambric_core::{Buffer, BufferClass, BufferTraits};

/// A buffer that holds `keeper` instead of its bytes, and shows no slice of them.
///
/// # Safety
/// `keeper` keeps the bytes allocated, and what the engine does with them clashes with no slice.
pub(crate) unsafe fn alias<T: Send + Sync>(
    keeper: Arc<T>,
    start: NonNull<u8>,
    len: usize,
) -> Buffer {
    let class = const {
        &BufferClass::new(
            BufferTraits::WRITABLE.union(BufferTraits::ALIASED),
            // SAFETY: this is the reference that the buffer owned.
            Some(|_, _, it| drop(unsafe { Arc::<T>::from_raw(ptr::with_exposed_provenance(it)) })),
        )
    };
    // SAFETY: as the caller promises.
    unsafe { Buffer::from_raw(start, len, Arc::into_raw(keeper).expose_provenance(), class) }
}
