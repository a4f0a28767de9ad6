//! Once a buffer has been used, using it again costs no registration and no system call.

use cambric::{Config, OperationKind, Transport};
use cambric_tests_efa::meter::meter;
use cambric_tests_verbs::cache::{Ends, KINDS, SIZES, Source, heap, region};

use crate::device::bench::on_card;

const PASSED: i32 = 42;

/// From now on, this thread's system calls kill the process, except to read the clock or exit.
fn forbid_system_calls() {
    let step = |code: u32, jt, k| libc::sock_filter { code: code as u16, jt, jf: 0, k };
    let (equals, give) = (libc::BPF_JMP | libc::BPF_JEQ, libc::BPF_RET);
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(equals, 2, libc::SYS_exit_group as u32),
        step(equals, 1, libc::SYS_clock_gettime as u32),
        step(give, 0, libc::SECCOMP_RET_KILL_PROCESS),
        step(give, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the filter is readable.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter), 0);
    }
}

/// Counts what the buffers of `source` cost, in a process of its own that has this many rails.
fn costs_nothing(rails: u32, source: Source) {
    on_card(&[("CARDS", rails), ("MOVED", 16 << 10)], |config| {
        // Verbs calls make system calls on the software card, though not on a real one.
        if config.rings {
            let mut status = -1;
            // SAFETY: the only other thread waits for this test, and holds no lock.
            unsafe {
                match libc::fork() {
                    0 => libc::_exit(if registrations(rails, source) == 0 { PASSED } else { 1 }),
                    child => libc::waitpid(child, &mut status, 0),
                }
            };
            assert_eq!((libc::WTERMSIG(status), libc::WEXITSTATUS(status)), (0, PASSED));
        }
    });
}

/// How many 100 operations of each kind and size make. Afterwards the process can only exit.
fn registrations(rails: u32, source: Source) -> u64 {
    let mut config = Config::new(Transport::Efa);
    config.rails = (0..rails).map(|card| format!("efa_{card}")).collect();
    let ends = Box::leak(Box::new(Ends::new(&config, SIZES[SIZES.len() - 1])));
    let buffers = ends.supply(source).leak();
    let mut repeat = |kinds: &[OperationKind], times| {
        for buffer in &mut *buffers {
            for &kind in kinds.iter().flat_map(|kind| std::iter::repeat_n(kind, times)) {
                *buffer = ends.run(kind, std::mem::take(buffer));
            }
        }
    };
    repeat(&KINDS.repeat(2), 5);
    let count = meter(c"registrations");
    let before = count();
    forbid_system_calls();
    repeat(&KINDS, 100);
    count() - before
}

#[test]
fn from_a_region() {
    costs_nothing(1, region);
}

#[test]
fn from_a_region_on_four_rails() {
    costs_nothing(4, region);
}

#[test]
fn from_the_heap() {
    costs_nothing(1, heap);
}

#[test]
fn from_the_heap_on_four_rails() {
    costs_nothing(4, heap);
}
