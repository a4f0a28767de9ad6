//! What the scenarios ask of the kernel and the allocator.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, io, mem, ptr};

pub(crate) const MIB: u64 = 1 << 20;

/// Calls to the global allocator, on any thread.
pub(crate) static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);
/// Signals that [`interrupt_every`] has brought.
pub(crate) static INTERRUPTS: AtomicU64 = AtomicU64::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is passed on.
        unsafe { System.dealloc(start, layout) }
    }
}

#[track_caller]
fn check(result: impl Into<i64>) {
    assert!(result.into() >= 0, "{}", io::Error::last_os_error());
}

/// What a process holds. Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Footprint {
    pub(crate) descriptors: u64,
    /// The memfds that it maps: its own and its peers'.
    pub(crate) shared_files: u64,
    pub(crate) address_space: u64,
    /// Resident, and not backed by a file on disk.
    pub(crate) resident: u64,
}

impl Footprint {
    pub(crate) fn own() -> Self {
        Self::of(std::process::id())
    }

    pub(crate) fn of(process: u32) -> Self {
        let read = |name| fs::read_to_string(format!("/proc/{process}/{name}")).unwrap();
        let (status, maps) = (read("status"), read("maps"));
        let size = |field: &str| {
            let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
            1024 * line.split_whitespace().next().unwrap().parse::<u64>().unwrap()
        };
        let memfds = maps.lines().filter(|mapping| mapping.contains("/memfd:"));
        let inode = |mapping| str::split_whitespace(mapping).nth(4);
        Self {
            descriptors: descriptors(process).count() as u64,
            shared_files: BTreeSet::from_iter(memfds.map(inode)).len() as u64,
            address_space: size("VmSize:"),
            resident: size("RssAnon:") + size("RssShmem:"),
        }
    }

    /// Whether it holds no more than `earlier` did, but for `slack` bytes of memory.
    pub(crate) fn is_within(&self, earlier: &Self, slack: u64) -> bool {
        self.descriptors <= earlier.descriptors
            && self.shared_files <= earlier.shared_files
            && self.resident <= earlier.resident + slack
    }

    pub(crate) fn kib_since(&self, earlier: &Self) -> i64 {
        (self.resident as i64 - earlier.resident as i64) / 1024
    }
}

fn descriptors(process: u32) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(format!("/proc/{process}/fd")).unwrap().map(|entry| entry.unwrap().path())
}

/// The bytes in the memfds that this process has open: the shared memory that it owns.
pub(crate) fn shared_memory() -> u64 {
    let is_memfd = |path: &PathBuf| {
        fs::read_link(path).is_ok_and(|target| target.to_string_lossy().starts_with("/memfd:"))
    };
    let memfds = descriptors(std::process::id()).filter(is_memfd);
    memfds.map(|path| fs::metadata(path).unwrap().blocks() * 512).sum()
}

/// The bytes of touched anonymous mappings that transparent huge pages could fill.
pub(crate) fn open_to_huge_pages() -> u64 {
    const HUGE: u64 = 2 * MIB;
    let (mut total, mut room, mut is_touched) = (0, 0, false);
    for line in fs::read_to_string("/proc/self/smaps").unwrap().lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["Anonymous:", kib, _] => is_touched = kib != "0",
            ["VmFlags:", ref flags @ ..] if is_touched && !flags.contains(&"nh") => total += room,
            [range, _, _, _, inode, ..] if !range.ends_with(':') => {
                let (start, end) = range.split_once('-').unwrap();
                let [start, end] = [start, end].map(|it| u64::from_str_radix(it, 16).unwrap());
                let whole = (end / HUGE).saturating_sub(start.div_ceil(HUGE));
                room = if inode == "0" { whole * HUGE } else { 0 };
            }
            _ => {}
        }
    }
    total
}

/// The CPU time of all of this process's threads.
pub(crate) fn cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the place is valid.
    check(unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) });
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Sets a soft limit of this process, and returns what it was.
pub(crate) fn set_limit(resource: libc::__rlimit_resource_t, most: u64) -> u64 {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the place is valid.
    check(unsafe { libc::getrlimit(resource, &mut limit) });
    let before = mem::replace(&mut limit.rlim_cur, most.min(limit.rlim_max));
    // SAFETY: likewise.
    check(unsafe { libc::setrlimit(resource, &limit) });
    before
}

/// Makes every new mapping count against the limit on locked memory, even for root, or ends that.
pub(crate) fn lock_new_memory(is_locked: bool) {
    const CAPABILITIES_VERSION_3: u32 = 0x2008_0522;
    let (header, none) = ([CAPABILITIES_VERSION_3, 0], [0_u32; 6]);
    // SAFETY: the arrays have the layouts that the call reads, and locking changes no bytes.
    unsafe {
        check(libc::syscall(libc::SYS_capset, &header, &none));
        check(match is_locked {
            true => libc::mlockall(libc::MCL_FUTURE | libc::MCL_ONFAULT),
            false => libc::munlockall(),
        });
    }
}

/// Signals a child that has not been waited for.
pub(crate) fn signal(child: u32, signal: i32) {
    // SAFETY: no memory is involved.
    check(unsafe { libc::kill(child as i32, signal) });
}

pub(crate) fn end_with_parent(command: &mut Command) {
    // SAFETY: the hook makes one system call.
    unsafe {
        command.pre_exec(|| match libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        });
    }
}

/// Brings a signal every `period`, whose handler does not restart system calls.
pub(crate) fn interrupt_every(period: Duration) {
    extern "C" fn count(_: i32) {
        INTERRUPTS.fetch_add(1, Relaxed);
    }
    let period = libc::timeval { tv_sec: 0, tv_usec: period.subsec_micros().into() };
    let timer = libc::itimerval { it_interval: period, it_value: period };
    // SAFETY: zeros are a valid action, and the handler touches only an atomic.
    unsafe {
        let action = libc::sigaction { sa_sigaction: count as *const () as usize, ..mem::zeroed() };
        check(libc::sigaction(libc::SIGALRM, &action, ptr::null_mut()));
        check(libc::syscall(libc::SYS_setitimer, libc::ITIMER_REAL, &timer, ptr::null::<()>()));
    }
}

/// Makes `process_vm_readv` and `process_vm_writev` fail here, as a container's filter does, and
/// closes this process to others' calls.
pub(crate) fn forbid_cross_process_copy() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET};
    let step = |code: u32, jt, k| libc::sock_filter { code: code as u16, jt, jf: 0, k };
    let mut steps = [
        step(BPF_LD | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, 2, libc::SYS_process_vm_readv as u32),
        step(BPF_JMP | BPF_JEQ, 1, libc::SYS_process_vm_writev as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        step(BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the filter outlives its call, and a copy of no ranges touches nothing.
    unsafe {
        check(libc::prctl(libc::PR_SET_DUMPABLE, 0_u64));
        check(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_u64, 0_u64, 0_u64, 0_u64));
        check(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter));
        assert_eq!(libc::process_vm_readv(libc::getpid(), ptr::null(), 0, ptr::null(), 0, 0), -1);
    }
}

/// Runs `work` in a forked child, and says whether that ended well.
pub(crate) fn in_fork(work: impl FnOnce()) -> bool {
    let mut status = 0;
    // SAFETY: the child leaves by `_exit`. That it can use the library is what is being tested.
    unsafe {
        match libc::fork() {
            0 => libc::_exit(
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).is_err().into(),
            ),
            child => check(libc::waitpid(child, &mut status, 0)),
        }
    }
    status == 0
}
