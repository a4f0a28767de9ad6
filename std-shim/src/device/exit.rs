//! Delivers what links have accepted when the process exits without dropping them.
//!
//! An exit that loses something all the same fails, as one of coreutils does that cannot flush its
//! output: nothing else is left to tell.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError, Weak};
use std::time::Duration;
use std::{mem, process, ptr, thread};

use crate::memory::fork;
use crate::{Domain, clock};

pub(super) trait Drain: Send + Sync {
    /// Moves the link on, and returns whether its peers have all that it has accepted.
    fn drain(&self) -> bool;
}

/// What one process has under way.
struct Sends {
    links: Vec<Weak<dyn Drain>>,
    held_injects: &'static AtomicU32,
}

static SENDS: Mutex<Option<Sends>> = Mutex::new(None);
/// The process that they belong to. Any other is a forked child.
static OWNER: AtomicU32 = AtomicU32::new(0);

fn lock() -> MutexGuard<'static, Option<Sends>> {
    SENDS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn with_own<T>(work: impl FnOnce(&mut Sends) -> T) -> T {
    static HANDLER: Once = Once::new();
    fork::held_off(|| {
        // SAFETY: the handler uses only statics, and the C library forgets it if we are unloaded.
        HANDLER.call_once(|| _ = unsafe { libc::atexit(drain_all) });
        let mut sends = lock();
        sends.take_if(|_| OWNER.load(Ordering::Relaxed) != process::id());
        OWNER.store(process::id(), Ordering::Relaxed);
        work(sends.get_or_insert_with(|| Sends {
            links: Vec::new(),
            held_injects: Box::leak(Box::default()),
        }))
    })
}

pub(super) fn drain_at_exit(link: Weak<dyn Drain>) {
    with_own(|Sends { links, .. }| {
        if links.len() == links.capacity() {
            links.retain(|link| link.strong_count() > 0);
        }
        links.push(link);
    });
}

/// Counts the domains with injects that only their next poll could send.
pub(crate) fn held_injects() -> &'static AtomicU32 {
    with_own(|sends| sends.held_injects)
}

extern "C" fn drain_all() {
    if OWNER.load(Ordering::Relaxed) != process::id() {
        return;
    }
    // A link that closes a socket waits for `with_own`, which must not wait for this in turn.
    let taken = lock().as_mut().map(|sends| (mem::take(&mut sends.links), sends.held_injects));
    let Some((mut links, held_injects)) = taken else { return };
    let deadline = clock::precise() + Domain::LINGER;
    loop {
        links.retain(|link| link.upgrade().is_some_and(|it| !it.drain()));
        if links.is_empty() {
            break;
        } else if clock::precise() >= deadline {
            fail("a peer did not take them in time");
        }
        thread::sleep(Duration::from_micros(100));
    }
    if held_injects.load(Ordering::Relaxed) > 0 {
        fail("injects had yet to leave: close or drop their domain first");
    }
}

fn fail(why: &str) -> ! {
    let line = format!("cambric: messages are lost at this exit, because {why}\n");
    // SAFETY: the line is readable, and a null stream means every one.
    unsafe {
        libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len());
        libc::fflush(ptr::null_mut());
        libc::_exit(libc::EXIT_FAILURE)
    }
}
