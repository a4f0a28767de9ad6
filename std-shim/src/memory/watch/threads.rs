//! Tells whether the program has only one thread.
#![allow(unsafe_code)]

use std::fs;
use std::os::unix::fs::MetadataExt;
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

/// Whether every other thread is known to be a [`Helper`], without a system call. glibc counts
/// threads for debuggers, and lets programs see that from 2.34 on.
pub(super) fn is_alone() -> Option<bool> {
    // SAFETY: the symbol is null or an integer that glibc changes atomically.
    static THREADS: LazyLock<Option<&AtomicU32>> = LazyLock::new(|| unsafe {
        libc::dlsym(libc::RTLD_DEFAULT, c"__nptl_nthreads".as_ptr()).cast::<AtomicU32>().as_ref()
    });
    THREADS.map(|threads| has_only_helpers(|| threads.load(SeqCst).into()))
}

/// The same with any C library. The folder has a link for each thread, beside its own two.
pub(super) fn is_alone_to_kernel() -> bool {
    has_only_helpers(|| fs::metadata("/proc/self/task").map_or(0, |it| it.nlink().wrapping_sub(2)))
}

fn has_only_helpers(threads: impl FnOnce() -> u64) -> bool {
    let helpers = HELPERS.load(SeqCst);
    threads() == u64::from(helpers) + 1 && HELPERS.load(SeqCst) == helpers
}
