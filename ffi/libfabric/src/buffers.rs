//! The caller's memory, as buffers that an operation can hold.
#![allow(unsafe_code)]

use std::borrow::Cow;
use std::ptr::{self, NonNull};

use cambric::{Buffer, BufferClass, BufferTraits, MemoryKind};

use crate::abi::*;
use crate::status::{Errno, Required, Result};

/// The most parts in one operation's list.
pub(crate) const MAX_PARTS: usize = 16;

/// The classes of one kind of the caller's memory. C may use it meanwhile, so both are aliased.
pub(crate) struct Memory {
    source: BufferClass,
    target: BufferClass,
}

const READABLE: BufferTraits = BufferTraits::ALIASED;
const WRITABLE: BufferTraits = READABLE.union(BufferTraits::WRITABLE);

/// What comes without a descriptor. A region at its address may be of memory that has been freed.
pub(crate) static HOST: Memory = Memory::in_host(BufferTraits::UNDESCRIBED);
/// What a region of the host's memory describes, if a card has registered it.
pub(crate) static REGISTERED: Memory = Memory::in_host(BufferTraits::empty());

impl Memory {
    const fn in_host(traits: BufferTraits) -> Self {
        Self {
            source: BufferClass::new(READABLE.union(traits), None),
            target: BufferClass::new(WRITABLE.union(traits), None),
        }
    }

    /// The host's memory that comes with this descriptor, which may be anything.
    #[inline]
    pub(crate) fn described_by(descriptor: Void) -> &'static Self {
        if ptr::addr_eq(descriptor.raw(), &REGISTERED) { &REGISTERED } else { &HOST }
    }

    pub(crate) fn of_kind(kind: &'static dyn MemoryKind) -> Self {
        Self {
            source: BufferClass::of_kind(kind, READABLE, None),
            target: BufferClass::of_kind(kind, WRITABLE, None),
        }
    }

    pub(crate) fn is_host(&self) -> bool {
        ptr::eq(self, &HOST) || ptr::eq(self, &REGISTERED)
    }

    /// Bytes to send or write.
    pub(crate) fn source(&'static self, parts: &[iovec]) -> Result<Buffer> {
        list(parts, &self.source)
    }

    /// As [`source`](Self::source), for one part that is not null.
    #[inline]
    pub(crate) fn one_source(&'static self, part: iovec) -> Option<Buffer> {
        NonNull::new(part.iov_base.raw()).map(|start| lent(start, part.iov_len, &self.source))
    }

    /// As [`target`](Self::target), for one part that is not null.
    #[inline]
    pub(crate) fn one_target(&'static self, part: iovec) -> Option<Buffer> {
        NonNull::new(part.iov_base.raw()).map(|start| lent(start, part.iov_len, &self.target))
    }

    /// Room for a message. Callers who expect an empty one post null with any length, which is none.
    pub(crate) fn room(&'static self, parts: &[iovec]) -> Result<Buffer> {
        match parts {
            [only] if only.iov_base.is_null() => Ok(Buffer::empty()),
            _ => self.target(parts),
        }
    }

    /// Room to read into, or a region.
    pub(crate) fn target(&'static self, parts: &[iovec]) -> Result<Buffer> {
        list(parts, &self.target)
    }
}

#[inline]
fn list(parts: &[iovec], class: &'static BufferClass) -> Result<Buffer> {
    match parts {
        [only] => whole(only, class),
        _ => several(parts, class),
    }
}

#[inline(never)]
fn several(parts: &[iovec], class: &'static BufferClass) -> Result<Buffer> {
    if parts.is_empty() {
        return Ok(Buffer::empty());
    }
    parts.iter().map(|part| whole(part, class)).collect::<Result<Vec<_>>>().map(Buffer::from)
}

fn whole(part: &iovec, class: &'static BufferClass) -> Result<Buffer> {
    Ok(lent(part.iov_base.start(part.iov_len).required()?, part.iov_len, class))
}

fn lent(start: NonNull<u8>, len: usize, class: &'static BufferClass) -> Buffer {
    // SAFETY: libfabric's caller keeps the memory until the operation completes or the region is
    // closed. Every class is aliased, so no slice of it is made, and releases nothing.
    unsafe { Buffer::from_raw(start, len, 0, class) }
}

/// A range that may start at null and end past the last address, cut to what can hold an object.
pub(crate) fn addressable(range: iovec) -> iovec {
    let start = range.iov_base.address().max(NonNull::<u8>::dangling().addr().get());
    let end = range.iov_base.address().saturating_add(range.iov_len).min(isize::MAX as usize);
    // SAFETY: fi_mr(3) has the caller see to it that whatever is accessed is mapped.
    let iov_base = unsafe { Ptr::new(ptr::with_exposed_provenance(start)) };
    iovec { iov_base, iov_len: end.saturating_sub(start) }
}

pub(crate) fn one(start: Void, len: usize) -> [iovec; 1] {
    [iovec { iov_base: start, iov_len: len }]
}

#[inline]
pub(crate) fn parts<'a, T>(list: Ptr<T>, count: usize) -> Result<&'a [T]> {
    if count > MAX_PARTS {
        return Err(Errno::INVALID.because("an operation has more parts than iov_limit"));
    }
    list.slice(count).required()
}

/// A message's parts without its prefix, which lies in the first of them.
pub(crate) fn past_prefix(parts: &[iovec], prefix: usize) -> Result<Cow<'_, [iovec]>> {
    let Some((first, rest)) = parts.split_first().filter(|_| prefix > 0) else {
        return Ok(parts.into());
    };
    let short = || Errno::INVALID.because("a message's first part is shorter than msg_prefix_size");
    let iov_len = first.iov_len.checked_sub(prefix).ok_or_else(short)?;
    let first = iovec { iov_base: first.iov_base.at(prefix), iov_len };
    Ok((iov_len > 0 || rest.is_empty()).then_some(first).iter().chain(rest).copied().collect())
}

pub(crate) fn total_len(parts: &[iovec]) -> usize {
    parts.iter().fold(0, |sum, part| sum.saturating_add(part.iov_len))
}

/// A copy of the bytes, which are in the host's memory.
pub(crate) fn gathered(parts: &[iovec]) -> Result<Vec<u8>> {
    let mut copy = Vec::with_capacity(total_len(parts));
    for part in parts {
        copy.extend_from_slice(part.iov_base.slice(part.iov_len).required()?);
    }
    Ok(copy)
}
