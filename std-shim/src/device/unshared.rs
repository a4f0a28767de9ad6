//! Descriptors that a forked child does not keep.
//!
//! A child's copy of a socket would hide its parent's death from peers, and hold on to its port.
//! So in the child each one is replaced by a dud, which the child may use or close harmlessly.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

/// A bit for each descriptor up to the kernel's default ceiling, `fs.nr_open`.
static MARKS: [AtomicU64; (1 << 20) / 64] = [const { AtomicU64::new(0) }; _];
static WORDS_USED: AtomicUsize = AtomicUsize::new(0);

#[derive(Debug)]
pub(crate) struct Unshared(OwnedFd);

impl Unshared {
    pub(crate) fn new(descriptor: OwnedFd) -> Self {
        static HOOK: Once = Once::new();
        // SAFETY: the hook makes only calls that are allowed after a fork.
        HOOK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(replace_in_child)) });
        let unshared = Self(descriptor);
        if let Some((word, bit)) = unshared.mark() {
            WORDS_USED.fetch_max(unshared.0.as_raw_fd() as usize / 64 + 1, Ordering::SeqCst);
            word.fetch_or(bit, Ordering::SeqCst);
        }
        unshared
    }

    fn mark(&self) -> Option<(&'static AtomicU64, u64)> {
        let number = self.0.as_raw_fd() as usize;
        Some((MARKS.get(number / 64)?, 1 << (number % 64)))
    }
}

impl AsFd for Unshared {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Unshared {
    fn drop(&mut self) {
        if let Some((word, bit)) = self.mark() {
            word.fetch_and(!bit, Ordering::SeqCst);
        }
    }
}

extern "C" fn replace_in_child() {
    for (index, word) in MARKS[..WORDS_USED.load(Ordering::SeqCst)].iter().enumerate() {
        let bits = word.swap(0, Ordering::SeqCst);
        for bit in (0..64).filter(|bit| bits >> bit & 1 == 1) {
            let number = (index * 64 + bit) as i32;
            // SAFETY: this is the only thread, and the number stays open for its owner. Closing
            // it first makes room for the dud in a process that has no descriptor to spare.
            unsafe {
                libc::close(number);
                let dud = libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK);
                if dud != number {
                    libc::dup3(dud, number, libc::O_CLOEXEC);
                    libc::close(dud);
                }
            }
        }
    }
}
