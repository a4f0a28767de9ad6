//! The library's own threads.
#![allow(unsafe_code)]

use std::thread::{Builder, JoinHandle};
use std::{io, mem, ptr};

/// Starts a thread that takes none of the program's signals, other than those of its own faults.
// The work is boxed so that the standard library's code for this, which is large, is there only once.
pub fn spawn(name: &str, work: Box<dyn FnOnce() + Send>) -> io::Result<JoinHandle<()>> {
    // SAFETY: a signal set is plain bits.
    let (mut all, mut before) = unsafe { mem::zeroed() };
    // SAFETY: both sets are valid.
    unsafe {
        libc::sigfillset(&mut all);
        // A fault whose signal is blocked ends the process without running the program's handler.
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE] {
            libc::sigdelset(&mut all, fault);
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
    }
    let spawned = Builder::new().name(name.into()).spawn(work);
    // SAFETY: the set is valid.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut()) };
    spawned
}

/// Lets this thread wake on time, even on a core where another computes. From Linux 6.12 the thread
/// with the shortest slice goes first. Neither request needs a privilege.
pub(crate) fn ask_for_short_turns() {
    const SHORTEST_SLICE_NANOS: u64 = 100_000;
    let _ = rustix::thread::set_current_timer_slack(std::num::NonZero::new(1000));
    let size = size_of::<libc::sched_attr>();
    // SAFETY: the structure is all integers, and the kernel is told its size.
    unsafe {
        let mut settings: libc::sched_attr = mem::zeroed();
        if libc::syscall(libc::SYS_sched_getattr, 0, &mut settings, size, 0) == 0
            && settings.sched_policy == libc::SCHED_OTHER as u32
        {
            settings.sched_runtime = SHORTEST_SLICE_NANOS;
            libc::syscall(libc::SYS_sched_setattr, 0, &settings, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    fn blocks(signal: i32) -> bool {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
        let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:")).unwrap();
        u64::from_str_radix(mask.trim(), 16).unwrap() >> (signal - 1) & 1 == 1
    }

    #[test]
    fn only_the_new_thread_blocks_signals_and_not_those_of_faults() {
        let ((tell, told), before) = (mpsc::channel(), blocks(libc::SIGINT));
        let work = move || tell.send([libc::SIGINT, libc::SIGSEGV].map(blocks)).unwrap();
        super::spawn("test", Box::new(work)).unwrap();
        assert_eq!((told.recv(), blocks(libc::SIGINT)), (Ok([true, false]), before));
    }
}
