//! The memory that messages are received into, and slices that blocking calls lend to the engine.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::mem;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, Ordering};

use cambric_core::{Buffer, BufferClass, BufferTraits, Error, Operation, Peeked};
use rustix::mm::{Advice, madvise};
use zerocopy::FromZeros;

use super::Node;
use super::driver::{Caller, Client, Driver};
use crate::memory::Zeroed;

/// Where a receive gets the buffer for a message, and finds the message afterwards.
pub(super) trait Room {
    /// One that the message fits, unless the message is to be cut. `is_alone` if no other is
    /// arriving, which might be whole first.
    fn buffer_for(
        &mut self,
        message: &Peeked,
        is_alone: bool,
        driver: &mut Driver,
    ) -> Result<Buffer, Error>;

    /// That buffer stays with an operation until the rest of its message has come.
    fn leave_with(&mut self, operation: Operation, driver: &mut Driver) {
        driver.keep_for(Client::Backlog, operation);
    }

    /// Takes a buffer that this or another room gave out.
    fn put_back(&mut self, buffer: Buffer);

    /// A vector that the node may have while the receive waits.
    fn spare(&mut self) -> Option<&mut Vec<u8>>;
}

/// A caller's spare vector.
pub(super) struct Spare {
    pub(super) bytes: Vec<u8>,
    /// The capacity that it came with. Another message may have it when one comes that needs it.
    offered: usize,
}

impl From<Vec<u8>> for Spare {
    fn from(bytes: Vec<u8>) -> Self {
        Self { offered: bytes.capacity(), bytes }
    }
}

impl Room for Spare {
    #[inline]
    fn buffer_for(&mut self, message: &Peeked, _: bool, _: &mut Driver) -> Result<Buffer, Error> {
        let len = usize::try_from(message.len).unwrap_or(usize::MAX);
        if len > self.bytes.capacity() {
            return allocate_for(message, self.offered);
        }
        self.bytes.resize(len, 0);
        Ok(mem::take(&mut self.bytes).into())
    }

    #[inline]
    fn put_back(&mut self, buffer: Buffer) {
        self.bytes = buffer.into_vec();
    }

    #[inline]
    fn spare(&mut self) -> Option<&mut Vec<u8>> {
        Some(&mut self.bytes)
    }
}

/// A message that is too long to allocate for, and for the room that the caller has `offered`, is
/// received as nothing, which frees its sender and reports both lengths.
pub(super) fn allocate_for(message: &Peeked, offered: usize) -> Result<Buffer, Error> {
    let most = Node::MAX_ALLOCATION.max(offered);
    let len = usize::try_from(message.len).ok().filter(|&len| len <= most);
    zeroed(len.unwrap_or(0)).map(Buffer::from)
}

/// A blocking receive's slice. While one message is arriving in it, any other gets a buffer of its
/// own, to be copied from if it is whole first.
///
/// A message that is arriving when the receive ends must move out, even if memory has run short by
/// then. So none begins without a *reserve*: zeroed pages that are touched only in that case.
pub(super) struct Slice<'a> {
    bytes: NonNull<[u8]>,
    borrow: PhantomData<&'a mut [u8]>,
    /// It is in a buffer that is about to be put back, or left with an operation.
    is_lent: bool,
    /// Of the operation that it was left with. Whoever clears this has dropped that one's buffer.
    pub(super) caller: Option<Caller>,
    /// The buffer that has the message, unless that is in the slice.
    pub(super) staged: Option<Buffer>,
    /// It has one for as long as it has a caller.
    reserve: Vec<u8>,
}

impl<'a> Slice<'a> {
    pub(super) fn new(bytes: &'a mut [u8]) -> Self {
        let bytes = bytes.into();
        Self {
            bytes,
            borrow: PhantomData,
            is_lent: false,
            caller: None,
            staged: None,
            reserve: Vec::new(),
        }
    }

    /// It must be [put back](Room::put_back) or [left](Room::leave_with) before the slice is dropped.
    #[inline]
    pub(super) fn lend(&mut self) -> Buffer {
        static CLASS: BufferClass = BufferClass::new(BufferTraits::WRITABLE, None);
        assert!(!mem::replace(&mut self.is_lent, true) && self.caller.is_none());
        // SAFETY: the borrow is unique, and does not end while `is_lent` or `caller` is set.
        unsafe { Buffer::from_raw(self.bytes.cast(), self.bytes.len(), 0, &CLASS) }
    }

    #[inline]
    pub(super) fn fits(&self, message: &Peeked) -> bool {
        message.len <= self.bytes.len() as u64
    }

    /// How much of a message it takes.
    fn share_of(&self, message_len: u64) -> usize {
        message_len.min(self.bytes.len() as u64) as usize
    }

    /// Makes sure of a reserve for a message of this length.
    #[inline]
    pub(super) fn reserve(&self, message_len: u64, driver: &mut Driver) -> Result<(), Error> {
        if driver.reserve.len() < self.share_of(message_len) {
            renew(&mut driver.reserve, self.share_of(message_len))?;
        }
        Ok(())
    }

    /// A buffer for the message that has begun in the slice.
    pub(super) fn stand_in(&mut self, message_len: u64) -> Buffer {
        let len = self.share_of(message_len);
        // One that could not be used yet has become the reserve, and is not made again.
        let fresh = (self.reserve.len() != len).then(|| zeroed(len).ok()).flatten();
        Buffer::from(fresh.unwrap_or_else(|| mem::take(&mut self.reserve))).with_len(len)
    }

    /// Takes back a stand-in that could not be used yet, which may be the reserve.
    pub(super) fn keep_stand_in(&mut self, unused: Buffer) {
        self.reserve = unused.into_vec();
    }

    /// Ends the process unless this is its buffer, which a user of the domain could have swapped out.
    pub(super) fn recognise(&self, returned: &Buffer) {
        if !ptr::addr_eq(returned.as_ptr(), self.bytes.as_ptr()) {
            outlived();
        }
    }

    /// The operation that it was left with has it no more.
    pub(super) fn note_return(&mut self, driver: &mut Driver) {
        self.caller = None;
        if self.reserve.len() > driver.reserve.len() {
            driver.reserve = mem::take(&mut self.reserve);
        }
    }
}

#[cold]
fn renew(reserve: &mut Vec<u8>, len: usize) -> Result<(), Error> {
    *reserve = Vec::new();
    zeroed(len).map(|bytes| *reserve = bytes)
}

impl Room for Slice<'_> {
    #[inline]
    fn buffer_for(
        &mut self,
        message: &Peeked,
        is_alone: bool,
        driver: &mut Driver,
    ) -> Result<Buffer, Error> {
        self.staged = None;
        match self.caller {
            None if message.is_whole => Ok(self.lend()),
            None if is_alone => self.reserve(message.len, driver).map(|()| self.lend()),
            _ => zeroed(self.share_of(message.len)).map(Buffer::from),
        }
    }

    fn leave_with(&mut self, operation: Operation, driver: &mut Driver) {
        if !mem::take(&mut self.is_lent) {
            return driver.keep_for(Client::Backlog, operation);
        }
        self.reserve = mem::take(&mut driver.reserve);
        self.caller = Some(driver.await_operation(operation));
    }

    #[inline]
    fn put_back(&mut self, buffer: Buffer) {
        if !mem::take(&mut self.is_lent) {
            self.staged = Some(buffer);
        }
    }

    #[inline]
    fn spare(&mut self) -> Option<&mut Vec<u8>> {
        None
    }
}

impl Drop for Slice<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.is_lent || self.caller.is_some() {
            outlived();
        }
    }
}

/// Zeroed bytes that start on a page, and lie in huge pages where the kernel has them. So a page of
/// an arena costs at most one miss in the TLB, and usually none.
pub(super) fn mapped(len: usize) -> Result<Buffer, Error> {
    let mut bytes = Zeroed::new(len.max(1))?;
    // SAFETY: the advice changes no bytes.
    let _ = unsafe { madvise(bytes.as_mut_ptr().cast(), len, Advice::LinuxHugepage) };
    Ok(Buffer::from_owner_mut(bytes).with_len(len))
}

/// As `vec![0; len]`, which touches no page of a long one, but without aborting.
pub(super) fn zeroed(len: usize) -> Result<Vec<u8>, Error> {
    u8::new_vec_zeroed(len).or(Err(Error::NoMemory { needed: len }))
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
            outlived();
        }
    }
}

#[cold]
fn outlived() -> ! {
    eprintln!("cambric: a blocking call ended while the engine, or a user of it, had its slice");
    std::process::abort()
}
