//! Once a buffer has been used, using it again asks nothing of the kernel's RDMA layer.
//!
//! Soft-RoCE's doorbell is a `write`. Every command, a registration among them, is one `ioctl`.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use cambric::device::rdma::RdmaConfig;
use cambric::{Buffer, Config, OperationKind, Transport};
use cambric_tests_verbs::cache::{Ends, KINDS, Source, heap, region};
use cambric_tests_verbs::processes::this_test_again;

const RDMA_VERBS_IOCTL: u32 = 0xc018_1b01;
const LONGEST: usize = 1 << 20;

static COMMANDS: AtomicUsize = AtomicUsize::new(0);

/// From now on, this thread's commands are counted instead of being carried out.
fn trap_commands() {
    extern "C" fn count(_: i32) {
        COMMANDS.fetch_add(1, SeqCst);
    }
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let (load, equals) =
        (libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, libc::BPF_JMP | libc::BPF_JEQ);
    let mut steps = [
        step(load, 0, 0),
        step(equals, 3, libc::SYS_ioctl as u32),
        step(load, 0, std::mem::offset_of!(libc::seccomp_data, args) as u32 + 8),
        step(equals, 1, RDMA_VERBS_IOCTL),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_TRAP),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the handler touches only an atomic, and the filter is readable.
    unsafe {
        libc::signal(libc::SIGSYS, count as *const () as usize);
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter), 0);
    }
}

fn costs_no_command(rails: usize, source: Source) {
    if let Some(mut command) = this_test_again() {
        let output = command.output().unwrap();
        return assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
    let (mut config, start) = (Config::new(Transport::Verbs), Instant::now());
    config.rails = vec![std::env::var(RdmaConfig::PORT_VARIABLE).unwrap_or_default(); rails];
    let ends = Box::leak(Box::new(Ends::new(&config, LONGEST)));
    let mut buffers = ends.supply(source);
    let mut repeat = |times: usize| {
        for buffer in &mut buffers {
            // Emulation is slow.
            let times = times.min(5 * LONGEST / buffer.len());
            for &kind in KINDS.iter().flat_map(|kind| std::iter::repeat_n(kind, times)) {
                *buffer = ends.run(kind, std::mem::take(buffer));
            }
        }
    };
    repeat(2);
    repeat(2);
    trap_commands();
    repeat(100);
    // Every 30 s, each end of each rail replaces an address handle. One that was made before
    // the first poll goes sooner.
    let renewals = (1 + start.elapsed().as_secs() as usize / 30) * 2 * rails;
    let commands = COMMANDS.swap(0, SeqCst);
    assert!(commands <= 2 * renewals, "{commands} commands");
    ends.run(OperationKind::Write, Buffer::from(vec![1; LONGEST]));
    assert_ne!(COMMANDS.load(SeqCst), 0, "a new buffer's registration is seen");
}

#[test]
fn from_a_region() {
    costs_no_command(1, region);
}

#[test]
fn from_a_region_on_four_rails() {
    costs_no_command(4, region);
}

#[test]
fn from_the_heap() {
    costs_no_command(1, heap);
}

#[test]
fn from_the_heap_on_four_rails() {
    costs_no_command(4, heap);
}
