//! The file in which a user's processes on one host share a named address vector.
//!
//! It lasts for as long as any of them has it open. What the last one left by dying is cleared.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_short};
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};

use cambric::Address;
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::abi::*;
use crate::status::{Errno, Result};

const CAPACITY: usize = 1 << 18;
/// Bytes of the file that are locked: by all who have it open, and by one who reads or changes it.
const PRESENCE: i64 = 0;
const TURN: i64 = 1;

#[repr(C)]
struct Contents {
    /// The `fi_addr_t` of each record, which callers look for at `map_addr`.
    numbers: [AtomicU64; CAPACITY],
    /// Counts changes.
    version: AtomicU64,
    len: AtomicU64,
    records: [Record; CAPACITY],
}

#[repr(C)]
struct Record {
    insertions: AtomicU64,
    address: [AtomicU8; Address::LEN],
}

pub(crate) struct NamedTable {
    file: File,
    path: String,
    contents: Ptr<Contents>,
    pub(super) is_read_only: bool,
}

/// Keeps other processes out while it lives.
pub(super) struct Turn<'a>(&'a File);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let _ = lock_byte(self.0, TURN, libc::F_UNLCK, libc::F_OFD_SETLK);
    }
}

fn lock_byte(file: &File, byte: i64, kind: c_int, command: c_int) -> io::Result<()> {
    let (l_type, l_whence) = (kind as c_short, libc::SEEK_SET as c_short);
    let range = libc::flock { l_type, l_whence, l_start: byte, l_len: 1, l_pid: 0 };
    // SAFETY: these commands only read the range.
    while unsafe { libc::fcntl(file.as_raw_fd(), command, &range) } != 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok(())
}

fn take_turn(file: &File) -> io::Result<Turn<'_>> {
    lock_byte(file, TURN, libc::F_WRLCK, libc::F_OFD_SETLKW).map(|()| Turn(file))
}

fn is_alone(file: &File) -> bool {
    lock_byte(file, PRESENCE, libc::F_WRLCK, libc::F_OFD_SETLK).is_ok()
}

/// Opens the file and joins its users. It is `None` if the last of them removed it meanwhile.
fn join(path: &str, user: u32, may_create: bool) -> io::Result<Option<File>> {
    let mut options = File::options();
    options.read(true).write(true).create(may_create).mode(0o600).custom_flags(libc::O_NOFOLLOW);
    let file = options.open(path)?;
    // Addresses carry secrets.
    if file.metadata().is_ok_and(|it| it.uid() != user || it.mode() & 0o077 != 0) {
        return Err(io::Error::from_raw_os_error(libc::EACCES));
    }
    let turn = take_turn(&file)?;
    if file.metadata()?.nlink() == 0 {
        return Ok(None);
    }
    if is_alone(&file) {
        if !may_create {
            return Err(io::Error::from_raw_os_error(libc::ENOENT));
        }
        file.set_len(0)?;
        file.set_len(size_of::<Contents>() as u64)?;
    } else if file.metadata()?.len() != size_of::<Contents>() as u64 {
        return Err(io::Error::other("another release of Cambric has it open"));
    }
    lock_byte(&file, PRESENCE, libc::F_RDLCK, libc::F_OFD_SETLK)?;
    drop(turn);
    Ok(Some(file))
}

impl NamedTable {
    pub(crate) fn open(name: &str, is_read_only: bool) -> Result<Self> {
        let user = rustix::process::geteuid().as_raw();
        let path =
            format!("/dev/shm/cambric-av-{user}-{}", name.replace('%', "%25").replace('/', "%2f"));
        let failed = |error: io::Error| {
            let errno = Errno(error.raw_os_error().unwrap_or(libc::EINVAL));
            errno.because(format_args!("the address vector {name}: {error}"))
        };
        let file = loop {
            if let Some(file) = join(&path, user, !is_read_only).map_err(failed)? {
                break file;
            }
        };
        let (len, rights) = (size_of::<Contents>(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the file has this length while anyone has it open, and any bytes are valid atomics.
        let contents = unsafe {
            Ptr::new(
                mm::mmap(std::ptr::null_mut(), len, rights, MapFlags::SHARED, &file, 0)?.cast(),
            )
        };
        Ok(Self { file, path, contents, is_read_only })
    }

    pub(crate) fn start(&self) -> Void {
        self.contents.cast()
    }

    fn contents(&self) -> &Contents {
        self.contents.get().expect("a mapping is not null")
    }

    pub(super) fn version(&self) -> u64 {
        self.contents().version.load(Acquire)
    }

    pub(super) fn take_turn(&self) -> Result<Turn<'_>> {
        take_turn(&self.file).map_err(|error| Errno(libc::EIO).because(error))
    }

    /// The address at each number.
    pub(super) fn addresses(&self, _: &Turn<'_>) -> impl Iterator<Item = Option<Address>> {
        let Contents { records, len, .. } = self.contents();
        records.iter().take(len.load(Relaxed) as usize).map(|record| {
            let bytes = record.address.each_ref().map(|byte| byte.load(Relaxed));
            Address::from_bytes(&bytes).ok().filter(|_| record.insertions.load(Relaxed) > 0)
        })
    }

    /// Counts an insertion at this number.
    pub(super) fn insert(&self, _: &Turn<'_>, number: usize, address: &Address) -> Result {
        let contents = self.contents();
        let full = || Errno(libc::ENOSPC).because("a named address vector holds 262,144 addresses");
        let record = contents.records.get(number).ok_or_else(full)?;
        if record.insertions.load(Relaxed) == 0 {
            let bytes = record.address.iter().zip(address.as_bytes());
            bytes.for_each(|(place, &byte)| place.store(byte, Relaxed));
            contents.numbers[number].store(number as u64, Relaxed);
            contents.len.fetch_max(number as u64 + 1, Relaxed);
            contents.version.fetch_add(1, Release);
        }
        record.insertions.fetch_add(1, Relaxed);
        Ok(())
    }

    /// Undoes an insertion, and says whether that was the last.
    pub(super) fn remove(&self, _: &Turn<'_>, number: usize) -> bool {
        let contents = self.contents();
        let was_last = contents.records[number].insertions.fetch_sub(1, Relaxed) == 1;
        if was_last {
            contents.numbers[number].store(FI_ADDR_NOTAVAIL, Relaxed);
            contents.version.fetch_add(1, Release);
        }
        was_last
    }
}

impl Drop for NamedTable {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing borrows it now.
        let _ = unsafe { mm::munmap(self.contents.raw().cast(), size_of::<Contents>()) };
        if let Ok(_turn) = take_turn(&self.file) {
            if is_alone(&self.file) {
                let _ = fs::remove_file(&self.path);
            }
            let _ = lock_byte(&self.file, PRESENCE, libc::F_UNLCK, libc::F_OFD_SETLK);
        }
    }
}
