//! Reads another process's memory through the kernel.
#![allow(unsafe_code)]

use std::{io, ptr};

use cambric_hal::ViewMut;

/// Fills each room in turn from its address in another process.
pub(super) fn read_from_process(pid: i32, parts: [(u64, ViewMut<'_>); 2]) -> io::Result<()> {
    let range = |start: usize, len| libc::iovec {
        iov_base: ptr::without_provenance_mut(start),
        iov_len: len,
    };
    let remote = parts.each_ref().map(|(address, room)| range(*address as usize, room.len()));
    let local = parts.each_ref().map(|(_, room)| libc::iovec {
        iov_base: room.start().as_ptr().cast(),
        iov_len: room.len(),
    });
    // SAFETY: the kernel writes only to the rooms, and checks the other process's ranges.
    let read = unsafe { libc::process_vm_readv(pid, local.as_ptr(), 2, remote.as_ptr(), 2, 0) };
    match usize::try_from(read) {
        Ok(read) if read == parts[0].1.len() + parts[1].1.len() => Ok(()),
        Ok(_) => Err(io::Error::from_raw_os_error(libc::EFAULT)),
        Err(_) => Err(io::Error::last_os_error()),
    }
}
