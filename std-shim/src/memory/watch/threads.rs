//! Tells, without a system call, whether the program has only one thread.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{LazyLock, Once};

static HELPERS: AtomicU32 = AtomicU32::new(0);

/// Held by a thread of the library's that never frees the program's memory, and so is not counted.
pub(crate) struct Helper(());

impl Helper {
    pub(crate) fn enter() -> Self {
        extern "C" fn in_child() {
            HELPERS.store(0, SeqCst);
        }
        static HOOK: Once = Once::new();
        // SAFETY: the handler only changes an atomic.
        HOOK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        HELPERS.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        HELPERS.fetch_sub(1, SeqCst);
    }
}

/// Whether every other thread is known to be a [`Helper`]. glibc counts threads for debuggers,
/// and lets programs see that from 2.34 on. With any other C library the answer is no.
pub(super) fn is_alone() -> bool {
    // SAFETY: the symbol is null or an integer that glibc changes atomically.
    static THREADS: LazyLock<Option<&AtomicU32>> = LazyLock::new(|| unsafe {
        libc::dlsym(libc::RTLD_DEFAULT, c"__nptl_nthreads".as_ptr()).cast::<AtomicU32>().as_ref()
    });
    THREADS.is_some_and(|threads| {
        let helpers = HELPERS.load(SeqCst);
        threads.load(SeqCst) == helpers + 1 && HELPERS.load(SeqCst) == helpers
    })
}
