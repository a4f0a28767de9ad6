//! Polling that the caller leaves to the provider.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::lock::{DomainLock, Interest};
use crate::status::{Errno, Result, status};
use crate::wait::{WaitSet, Waitable, block};

/// How long the thread leaves a domain to a caller who has polled it.
const REST: Duration = Duration::from_millis(1);

/// Does a domain's work whenever its caller does not, for `FI_PROGRESS_AUTO`.
pub(crate) struct ProgressThread {
    task: Arc<Task>,
    thread: Option<JoinHandle<()>>,
    process: u32,
}

struct Task {
    lock: Arc<DomainLock>,
    is_stopped: AtomicBool,
}

impl Waitable for Task {
    const ENDS_AT_SIGNAL: bool = false;

    fn arm(&self, set: &mut WaitSet) -> Result<bool> {
        Ok(self.lock.arm(Interest::Work, set)? && !self.is_stopped.load(SeqCst))
    }
}

impl Task {
    fn run(&self) -> Result {
        let attempt = || {
            let is_needed = self.lock.enter(|state| Ok(state.poll_unless_polled()))?;
            if is_needed && !self.is_stopped.load(SeqCst) { Err(Errno::AGAIN) } else { Ok(()) }
        };
        while !self.is_stopped.load(SeqCst) {
            block(self, -1, attempt)?;
            // While devices are armed, peers pay a system call to wake a sleeper.
            thread::park_timeout(REST);
        }
        Ok(())
    }
}

impl ProgressThread {
    pub(crate) fn start(lock: Arc<DomainLock>) -> Result<Self> {
        let task = Arc::new(Task { lock, is_stopped: false.into() });
        let own = task.clone();
        let run = move || {
            if status(|| own.run()) != 0 {
                log::warn!("a domain's progress thread has stopped");
            }
        };
        let thread = cambric::spawn_thread("cambric-progress", Box::new(run));
        let refused = |error| Errno(libc::ENOMEM).because(format_args!("progress thread: {error}"));
        Ok(Self { task, thread: Some(thread.map_err(refused)?), process: std::process::id() })
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        match self.thread.take() {
            Some(thread) if self.process == std::process::id() => {
                self.task.is_stopped.store(true, SeqCst);
                self.task.lock.wake_sleepers();
                thread.thread().unpark();
                let _ = thread.join();
            }
            // A forked child has no such thread.
            thread => std::mem::forget(thread),
        }
    }
}
