//! The library's own threads.
#![allow(unsafe_code)]

use std::thread::{Builder, JoinHandle};
use std::{io, mem, ptr};

/// Starts a thread that takes none of the program's signals. The work is boxed so that the
/// standard library's code for this, which is large, is there only once.
pub(crate) fn spawn(name: &str, work: Box<dyn FnOnce() + Send>) -> io::Result<JoinHandle<()>> {
    // SAFETY: a signal set is plain bits.
    let (mut all, mut before) = unsafe { mem::zeroed() };
    // SAFETY: both sets are valid.
    unsafe {
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
    }
    let spawned = Builder::new().name(name.into()).spawn(work);
    // SAFETY: the set is valid.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut()) };
    spawned
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    fn blocks_interrupts() -> bool {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
        let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:")).unwrap();
        u64::from_str_radix(mask.trim(), 16).unwrap() >> (libc::SIGINT - 1) & 1 == 1
    }

    #[test]
    fn only_the_new_thread_blocks_signals() {
        let ((tell, told), before) = (mpsc::channel(), blocks_interrupts());
        super::spawn("test", Box::new(move || tell.send(blocks_interrupts()).unwrap())).unwrap();
        assert_eq!((told.recv(), blocks_interrupts()), (Ok(true), before));
    }
}
