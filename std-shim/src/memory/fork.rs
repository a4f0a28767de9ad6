//! Keeps a forked child away from its parent's endpoints.
//!
//! A child that kept an inherited socket would hide its parent's death and hold its name, and one
//! that kept a shared mapping could write into live rings. So `fork` replaces, in the child, each
//! guarded descriptor with an inert one and each guarded mapping with private zeros. Numbers and
//! addresses stay valid, so the child can still drop what it inherited.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

pub(crate) use cambric_hal_verbs::Origin;

struct Guarded {
    /// By number.
    descriptors: Vec<bool>,
    /// Addresses and lengths.
    mappings: Vec<(usize, usize)>,
}

/// Held from the making of a descriptor or mapping until it is listed, and across every fork.
static GUARDED: Mutex<Guarded> =
    Mutex::new(Guarded { descriptors: Vec::new(), mappings: Vec::new() });

thread_local! {
    static FORKING: Cell<Option<ManuallyDrop<MutexGuard<'static, Guarded>>>> =
        const { Cell::new(None) };
}

fn guarded() -> MutexGuard<'static, Guarded> {
    static HANDLERS: Once = Once::new();
    // SAFETY: the handlers only take and release one lock, and make system calls.
    HANDLERS.call_once(|| unsafe {
        libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
    });
    GUARDED.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    let guarded = GUARDED.lock().unwrap_or_else(PoisonError::into_inner);
    FORKING.set(Some(ManuallyDrop::new(guarded)));
}

extern "C" fn in_parent() {
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    let Some(guarded) = FORKING.take().map(ManuallyDrop::into_inner) else { return };
    for &(address, len) in &guarded.mappings {
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        let (start, rights) =
            (ptr::without_provenance_mut(address), libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: the range stays mapped, and its owner expects its bytes to change at any time.
        unsafe { libc::mmap(start, len, rights, flags, -1, 0) };
    }
    let descriptors =
        (0..).zip(&guarded.descriptors).filter_map(|(number, &it)| it.then_some(number));
    let Some(first) = descriptors.clone().next() else { return };
    // SAFETY: the child has one thread, and each of these numbers is open again before it goes on.
    unsafe {
        // Closing one first leaves room for the stand-in, even at the descriptor limit.
        libc::close(first);
        let inert = libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK);
        for descriptor in descriptors {
            libc::dup3(inert, descriptor, libc::O_CLOEXEC);
        }
        if inert != first {
            libc::close(inert);
        }
    }
}

/// A descriptor on which every call fails in a forked child.
#[derive(Debug)]
pub(crate) struct Descriptor(ManuallyDrop<OwnedFd>);

impl Descriptor {
    /// Guards what `open` returns. It must not block, nor make or drop another `Descriptor`.
    pub(crate) fn open<E>(open: impl FnOnce() -> Result<OwnedFd, E>) -> Result<Self, E> {
        let mut guarded = guarded();
        let descriptor = open()?;
        let number = descriptor.as_raw_fd() as usize;
        if guarded.descriptors.len() <= number {
            guarded.descriptors.resize(number + 1, false);
        }
        guarded.descriptors[number] = true;
        Ok(Self(ManuallyDrop::new(descriptor)))
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        let mut guarded = guarded();
        guarded.descriptors[self.0.as_raw_fd() as usize] = false;
        // SAFETY: it is never used again.
        unsafe { ManuallyDrop::drop(&mut self.0) }
    }
}

/// Guards the `len` bytes that `map` returns.
///
/// # Safety
/// They are whole pages that nothing relies on to keep their contents, and [`unguard_mapping`] is
/// called before they are unmapped.
pub(super) unsafe fn guard_mapping<E>(
    len: usize,
    map: impl FnOnce() -> Result<NonNull<u8>, E>,
) -> Result<NonNull<u8>, E> {
    let mut guarded = guarded();
    let start = map()?;
    let entry = (start.addr().get(), len);
    if !guarded.mappings.contains(&entry) {
        guarded.mappings.push(entry);
    }
    Ok(start)
}

/// Stops guarding the mapping at `start`, which is about to be unmapped.
pub(crate) fn unguard_mapping(start: NonNull<u8>) {
    guarded().mappings.retain(|&(address, _)| address != start.addr().get());
}
