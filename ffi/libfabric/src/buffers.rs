//! The caller's memory, as buffers that an operation can hold.
#![allow(unsafe_code)]

use cambric::{Buffer, BufferClass, BufferTraits};

use crate::abi::*;
use crate::info::inject_size;
use crate::status::{Errno, Required, Result};

/// The most parts in one operation's list.
pub(crate) const MAX_PARTS: usize = 16;

/// Memory to send from. C may read it meanwhile.
pub(crate) static SOURCE: BufferClass = BufferClass::new(BufferTraits::ALIASED, None);
/// Memory to receive into, or a region.
pub(crate) static TARGET: BufferClass =
    BufferClass::new(BufferTraits::ALIASED.union(BufferTraits::WRITABLE), None);

#[inline(always)]
pub(crate) fn whole(start: Ptr<u8>, len: usize, class: &'static BufferClass) -> Result<Buffer> {
    let start = start.start(len).required()?;
    // SAFETY: libfabric's caller keeps the memory until the operation completes or the region is
    // closed. Both classes are aliased, so no slice of it is made, and they release nothing.
    Ok(unsafe { Buffer::from_raw(start, len, 0, class) })
}

pub(crate) fn one(start: Ptr<u8>, len: usize) -> [iovec; 1] {
    [iovec { iov_base: start, iov_len: len }]
}

#[inline]
pub(crate) fn parts<'a, T>(list: Ptr<T>, count: usize) -> Result<&'a [T]> {
    if count > MAX_PARTS {
        return Err(Errno::INVALID.because("an operation has more parts than iov_limit"));
    }
    list.slice(count).required()
}

#[inline]
pub(crate) fn list(parts: &[iovec], class: &'static BufferClass) -> Result<Buffer> {
    let wrap = |part: &iovec| whole(part.iov_base, part.iov_len, class);
    match parts {
        [] => Ok(Buffer::empty()),
        [only] => wrap(only),
        _ => parts.iter().map(wrap).collect::<Result<Vec<_>>>().map(Buffer::from),
    }
}

#[inline(always)]
fn check_inject(len: usize) -> Result {
    let too_long = || Errno(libc::EMSGSIZE).because("an inject is longer than inject_size");
    (len <= inject_size()).then_some(()).ok_or_else(too_long)
}

#[inline(always)]
pub(crate) fn injected<'a>(start: Ptr<u8>, len: usize) -> Result<&'a [u8]> {
    check_inject(len)?;
    start.slice(len).required()
}

/// The bytes to send or write. With `FI_INJECT` the caller may reuse its own at once.
#[inline]
pub(crate) fn outgoing(parts: &[iovec], flags: u64) -> Result<Buffer> {
    let buffer = list(parts, &SOURCE)?;
    if flags & FI_INJECT == 0 {
        return Ok(buffer);
    }
    check_inject(buffer.len())?;
    let mut copy = vec![0; buffer.len()];
    buffer.copy_to(0, &mut copy);
    Ok(copy.into())
}
