//! Memory that the CPU cannot touch, such as a GPU's.
#![allow(unsafe_code)]

use core::fmt;
use core::marker::PhantomData;
use core::ops::Range;
use core::ptr::NonNull;

use crate::features::RDMA;
use cambric_hal::{Access, Dmabuf, Error, Memory};

/// A kind of memory that only its own copy routines, or a device, can reach.
///
/// Make its buffers with [`BufferClass::of_kind`](crate::BufferClass::of_kind). They can be sent,
/// received into, written from, read into and registered. They cannot take part in an atomic, a
/// list or a multi-receive.
pub trait MemoryKind: Sync {
    /// Fills `to` from `from`, and returns when that is done.
    ///
    /// # Safety
    /// `to.len()` bytes at `from` lie within a live buffer of this kind.
    unsafe fn copy_to_host(&self, from: NonNull<u8>, to: &mut [u8]) -> Result<(), Error>;

    /// Copies `from` to `to`, and returns when that is done.
    ///
    /// # Safety
    /// `from.len()` bytes at `to` lie within a live, writable buffer of this kind.
    unsafe fn copy_from_host(&self, to: NonNull<u8>, from: &[u8]) -> Result<(), Error>;

    /// The dmabuf that holds a range, if a device may reach it that way.
    fn dmabuf(&self, _start: NonNull<u8>, _len: usize) -> Option<Dmabuf> {
        None
    }
}

impl fmt::Debug for dyn MemoryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("MemoryKind")
    }
}

/// Whether an endpoint's device reaches memory of a [`MemoryKind`] by itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PeerToPeer {
    /// It must: an operation that it cannot carry fails. Bytes that a peer has already sent in
    /// packets are still copied in, since they would otherwise be lost.
    Required,
    /// Where it can. Elsewhere the bytes pass through the bounce pool.
    #[default]
    Preferred,
    /// Never.
    Disabled,
}

/// Where some of a buffer's bytes are, whether or not the CPU can touch them.
#[derive(Clone, Copy)]
pub(crate) struct Extent<'a> {
    start: NonNull<u8>,
    len: usize,
    kind: Option<&'static dyn MemoryKind>,
    is_writable: bool,
    borrow: PhantomData<&'a [u8]>,
}

impl Extent<'_> {
    pub(crate) const EMPTY: Self = Self {
        start: NonNull::dangling(),
        len: 0,
        kind: None,
        is_writable: false,
        borrow: PhantomData,
    };

    /// # Safety
    /// The range is as described, and stays so while the extent lives.
    pub(crate) unsafe fn new(
        start: NonNull<u8>,
        len: usize,
        kind: Option<&'static dyn MemoryKind>,
        is_writable: bool,
    ) -> Self {
        Self { start, len, kind, is_writable, borrow: PhantomData }
    }

    pub(crate) fn start(self) -> NonNull<u8> {
        self.start
    }

    pub(crate) fn len(self) -> usize {
        self.len
    }

    pub(crate) fn addresses(self) -> Range<usize> {
        self.start.addr().get()..self.start.addr().get().saturating_add(self.len)
    }

    pub(crate) fn is_writable(self) -> bool {
        self.is_writable
    }

    /// Describes the range for a device to register. No peer may map it.
    pub(crate) fn describe(self, writable: bool, remote: Access) -> Result<Memory, Error> {
        let mut memory = Memory::new(self.start, self.len, writable, remote);
        memory.is_mappable = false;
        memory.is_for_peers_only = !remote.is_empty();
        if let Some(kind) = self.kind() {
            let dmabuf = kind.dmabuf(self.start, self.len);
            memory.dmabuf = Some(dmabuf.ok_or(Error::Unsupported("a dmabuf for this memory"))?);
        }
        Ok(memory)
    }

    pub(crate) fn kind(self) -> Option<&'static dyn MemoryKind> {
        self.kind.filter(|_| RDMA)
    }

    pub(crate) fn skip(self, count: usize) -> Self {
        let count = count.min(self.len);
        let start = self.start.map_addr(|address| address.saturating_add(count));
        Self { start, len: self.len - count, ..self }
    }

    pub(crate) fn take(self, count: usize) -> Self {
        Self { len: count.min(self.len), ..self }
    }

    /// Copies opaque bytes out, as many as fit, and returns how many that was.
    pub(crate) fn copy_to(self, target: &mut [u8]) -> Result<usize, Error> {
        let count = self.len.min(target.len());
        let Some(kind) = self.kind.filter(|_| count > 0) else { return Ok(0) };
        // SAFETY: `count` bytes lie within the extent.
        unsafe { kind.copy_to_host(self.start, &mut target[..count]) }.map(|()| count)
    }

    /// Copies in as much of `source` as fits, if the bytes are opaque and writable.
    pub(crate) fn copy_from(self, source: &[u8]) -> Result<usize, Error> {
        let count = self.len.min(source.len());
        let Some(kind) = self.kind.filter(|_| count > 0 && self.is_writable) else { return Ok(0) };
        // SAFETY: `count` bytes lie within the extent, and no reference to them can exist.
        unsafe { kind.copy_from_host(self.start, &source[..count]) }.map(|()| count)
    }
}
