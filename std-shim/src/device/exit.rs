//! Delivers what links have accepted when the process exits without dropping them.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, Once, PoisonError, Weak};
use std::time::Duration;
use std::{process, thread};

use crate::{Domain, clock};

pub(super) trait Drain: Send + Sync {
    /// Moves the link on, and returns whether its peers have all that it has accepted.
    fn drain(&self) -> bool;
}

/// Each link, with the process that opened it.
static LINKS: Mutex<Vec<(u32, Weak<dyn Drain>)>> = Mutex::new(Vec::new());
/// The last process to open one. Any other is a forked child, in which the lock may be stuck.
static OPENER: AtomicU32 = AtomicU32::new(0);

#[allow(unsafe_code)]
pub(super) fn drain_at_exit(link: Weak<dyn Drain>) {
    static HANDLER: Once = Once::new();
    // SAFETY: the handler uses only statics, and the C library forgets it if we are unloaded.
    HANDLER.call_once(|| _ = unsafe { libc::atexit(drain_all) });
    let mut links = LINKS.lock().unwrap_or_else(PoisonError::into_inner);
    if links.len() == links.capacity() {
        links.retain(|(_, link)| link.strong_count() > 0);
    }
    links.push((process::id(), link));
    OPENER.store(process::id(), Ordering::Relaxed);
}

extern "C" fn drain_all() {
    let own = process::id();
    if OPENER.load(Ordering::Relaxed) != own {
        return;
    }
    let mut links = LINKS.lock().unwrap_or_else(PoisonError::into_inner);
    let deadline = clock::precise() + Domain::LINGER;
    loop {
        links.retain(|(opener, link)| {
            *opener == own && link.upgrade().is_some_and(|it| !it.drain())
        });
        if links.is_empty() {
            return;
        } else if clock::precise() >= deadline {
            return log::error!(
                "completed sends may be lost: a peer did not take them before the exit"
            );
        }
        thread::sleep(Duration::from_micros(100));
    }
}
