//! Memory that receivers on this host map, and copy messages straight out of.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut, Range};
use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use cambric_core::Buffer;
use cambric_hal::{Error, View};

use super::file::{HEADER, Mapping, MemoryFile, allocation_error};
use super::fork;

/// Zeroed bytes for messages that are copied once, and not twice, on their way to this host's
/// other processes. To any other peer they are sent as usual.
///
/// ```
/// # use cambric::{Buffer, memory::SendBuffer};
/// let mut bytes = SendBuffer::new(1 << 20)?;
/// bytes[..5].copy_from_slice(b"hello");
/// let buffer = Buffer::from(bytes);
/// # assert!(buffer.starts_with(b"hello"));
/// # Ok::<_, cambric::Error>(())
/// ```
///
/// That holds for any [`Buffer`] of 32 KiB or more that lies in it, and such a send completes only
/// once it is received. Its receiver can from then on read all of these bytes, but never change
/// them. Keep a buffer and reuse it: it takes a file descriptor, and its first send to each peer is
/// slow. A forked child sees zeros.
#[derive(Debug)]
pub struct SendBuffer(Arc<Lendable>);

/// What a device needs to let a peer map a [`SendBuffer`].
#[derive(Debug)]
pub(crate) struct Lendable {
    pub(crate) file: MemoryFile,
    pub(crate) memory: Lent,
}

/// A buffer's header and bytes, as its owner or a peer maps them.
#[derive(Debug)]
pub(crate) struct Lent(Mapping);

impl SendBuffer {
    /// Allocates `len` bytes, which take memory only once they are touched.
    pub fn new(len: usize) -> Result<Self, Error> {
        let size = len.checked_add(HEADER).filter(|&size| size <= isize::MAX as usize);
        let (file, mapping) = MemoryFile::with_sole_writer(
            c"cambric-send",
            size.ok_or(Error::NoMemory { needed: len })?,
        )
        .map_err(|errno| allocation_error(len, errno))?;
        let lendable = Arc::new(Lendable { file, memory: Lent(mapping) });
        fork::set_owner(lendable.memory.0.start(), &lendable);
        Ok(Self(lendable))
    }
}

impl Drop for SendBuffer {
    fn drop(&mut self) {
        self.0.memory.0.flag().store(1, Ordering::SeqCst);
    }
}

impl Deref for SendBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let bytes = self.0.memory.bytes();
        // SAFETY: the file is sealed against every writer but this buffer.
        unsafe { slice::from_raw_parts(bytes.start().as_ptr(), bytes.len()) }
    }
}

impl DerefMut for SendBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        let bytes = self.0.memory.bytes();
        // SAFETY: the owner's mapping is writable, and nothing else in this process refers to it.
        unsafe { slice::from_raw_parts_mut(bytes.start().as_ptr(), bytes.len()) }
    }
}

impl AsRef<[u8]> for SendBuffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for SendBuffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

/// [`Buffer::into_owner`] gives it back.
impl From<SendBuffer> for Buffer {
    fn from(bytes: SendBuffer) -> Self {
        Self::from_owner_mut(bytes)
    }
}

impl Lendable {
    /// The buffer that these bytes lie in.
    pub(crate) fn holding(bytes: View<'_>) -> Option<Arc<Self>> {
        let start = bytes.start().addr().get();
        Self::around(start..start + bytes.len())
    }

    /// The buffer that these addresses lie in.
    pub(crate) fn around(range: Range<usize>) -> Option<Arc<Self>> {
        fork::owner_of(range)
    }

    pub(crate) fn address(&self) -> usize {
        self.memory.bytes().start().addr().get()
    }
}

impl Lent {
    /// Maps a peer's buffer of `len` bytes, to be read.
    pub(crate) fn map(file: &MemoryFile, len: u64) -> Option<Self> {
        file.map(0, HEADER.checked_add(len.try_into().ok()?)?, false).ok().map(Self)
    }

    pub(crate) fn is_gone(&self) -> bool {
        self.0.flag().load(Ordering::Relaxed) != 0
    }

    pub(crate) fn bytes(&self) -> View<'_> {
        // SAFETY: they are the rest of the mapping.
        unsafe { View::from_raw(self.0.start(), self.0.len()) }.skip(HEADER)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_can_read_but_never_write_and_sees_the_end() {
        let mut buffer = SendBuffer::new(5000).unwrap();
        buffer[4999] = 7;
        let lendable = Lendable::holding(buffer[10..].into()).unwrap();
        assert!(lendable.file.map(0, HEADER, true).is_err());
        assert!(rustix::io::pwrite(&lendable.file, &[1], 0).is_err());
        let lent = Lent::map(&lendable.file, 5000).unwrap();
        assert_eq!((lent.bytes().skip(4999).read(), lent.is_gone()), (Some([7]), false));
        assert!(Lent::map(&lendable.file, 5001).is_none());
        drop(buffer);
        assert!(lent.is_gone());
    }

    #[test]
    fn other_memory_and_impossible_sizes_are_refused() {
        assert!(Lendable::holding([0; 8].as_slice().into()).is_none());
        for needed in [isize::MAX as usize / 2, usize::MAX] {
            assert_eq!(SendBuffer::new(needed).unwrap_err(), Error::NoMemory { needed });
        }
    }
}
