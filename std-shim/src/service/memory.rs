//! The memory that messages are received into, and slices that blocking calls lend to the engine.
#![allow(unsafe_code)]

use std::alloc::{Layout, alloc_zeroed};
use std::mem;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, Ordering};

use cambric_core::{Buffer, BufferClass, BufferTraits, Error};

use super::Node;

/// Where a receive gets the buffer for a message, and finds the message afterwards.
pub(super) trait Room {
    /// One of this length, or a shorter one if the message is to be cut.
    fn buffer_for(&mut self, message_len: u64) -> Buffer;

    /// Takes a buffer that this or another room gave out.
    fn put_back(&mut self, buffer: Buffer);
}

/// A caller's spare vector. A message that is too long to allocate for is received as nothing,
/// which frees its sender and reports both lengths.
impl Room for Vec<u8> {
    #[inline]
    fn buffer_for(&mut self, message_len: u64) -> Buffer {
        let len = usize::try_from(message_len).unwrap_or(usize::MAX);
        if len <= self.capacity() {
            self.resize(len, 0);
            return mem::take(self).into();
        }
        let allowed = if len <= Node::MAX_ALLOCATION { len } else { 0 };
        zeroed(allowed).unwrap_or_default().into()
    }

    #[inline]
    fn put_back(&mut self, buffer: Buffer) {
        *self = buffer.into_vec();
    }
}

/// The node's own buffer, from which a blocking receive copies. The caller's slice is never lent
/// to a receive, because a sender that stalled would keep it past the timeout.
pub(super) struct Staging<'a> {
    pub(super) buffer: &'a mut Buffer,
    /// The length of the caller's slice.
    pub(super) limit: usize,
}

impl Room for Staging<'_> {
    #[inline]
    fn buffer_for(&mut self, message_len: u64) -> Buffer {
        let len = message_len.min(self.limit as u64) as usize;
        if len <= self.buffer.capacity() {
            return mem::take(self.buffer).with_len(len);
        }
        zeroed(len).unwrap_or_default().into()
    }

    #[inline]
    fn put_back(&mut self, buffer: Buffer) {
        *self.buffer = buffer;
    }
}

/// As `vec![0; len]`, which touches no page of a long one, but without aborting.
pub(super) fn zeroed(len: usize) -> Result<Vec<u8>, Error> {
    if len == 0 {
        return Ok(Vec::new());
    }
    // SAFETY: the layout's size is not zero.
    let start = Layout::array::<u8>(len).map(|layout| unsafe { alloc_zeroed(layout) });
    let start = start.ok().and_then(NonNull::new).ok_or(Error::NoMemory { needed: len })?;
    // SAFETY: the global allocator gave this many zeroed bytes.
    Ok(unsafe { Vec::from_raw_parts(start.as_ptr(), len, len) })
}

/// Runs `use_up`, which must not end, by returning or by panicking, before it has dropped the buffer.
pub(super) fn lend<T>(bytes: &[u8], use_up: impl FnOnce(Buffer) -> T) -> T {
    static CLASS: BufferClass = BufferClass::new(BufferTraits::empty(), Some(Loan::end));
    // SAFETY: the bytes are borrowed for as long as this call lasts.
    unsafe { Loan::run(NonNull::from(bytes), &CLASS, use_up) }
}

/// As [`lend`], for bytes to read into.
pub(super) fn lend_mut<T>(bytes: &mut [u8], use_up: impl FnOnce(Buffer) -> T) -> T {
    static CLASS: BufferClass = BufferClass::new(BufferTraits::WRITABLE, Some(Loan::end));
    // SAFETY: the bytes are borrowed uniquely for as long as this call lasts.
    unsafe { Loan::run(NonNull::from(bytes), &CLASS, use_up) }
}

/// Aborts the process rather than let a borrow end while the engine has its bytes.
struct Loan {
    is_over: AtomicBool,
}

impl Loan {
    /// # Safety
    /// `bytes` are as `class` says until this returns, and `class` is released by [`end`](Self::end).
    unsafe fn run<T>(
        bytes: NonNull<[u8]>,
        class: &'static BufferClass,
        use_up: impl FnOnce(Buffer) -> T,
    ) -> T {
        let loan = Self { is_over: false.into() };
        let owner = ptr::from_ref(&loan).expose_provenance();
        // SAFETY: dropping `loan` ends the process unless the buffer has been dropped.
        use_up(unsafe { Buffer::from_raw(bytes.cast(), bytes.len(), owner, class) })
    }

    unsafe fn end(_: NonNull<u8>, _: usize, owner: usize) {
        // SAFETY: the loan outlives its buffer.
        let loan = unsafe { &*ptr::with_exposed_provenance::<Self>(owner) };
        loan.is_over.store(true, Ordering::Release);
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if !self.is_over.load(Ordering::Acquire) {
            eprintln!("cambric: a blocking call ended while the engine had its slice");
            std::process::abort();
        }
    }
}
