#![allow(unsafe_code)]

use std::ffi::c_void;
use std::io::Read;
use std::ptr;

use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};
use rustix::param::page_size;

use super::*;
use crate::memory::alone::has_run_alone;

const ANONYMOUS: MapFlags = MapFlags::from_bits_retain(libc::MAP_ANONYMOUS as u32);

/// Anonymous pages, which nothing refers to.
struct Pages {
    start: *mut c_void,
    len: usize,
}

impl Pages {
    fn map(at: usize, count: usize, flags: MapFlags) -> Option<Self> {
        let (at, len) = (ptr::without_provenance_mut(at), count * page_size());
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: callers replace only pages of their own.
        let start = unsafe { mm::mmap_anonymous(at, len, protection, MapFlags::PRIVATE | flags) };
        Some(Self { start: start.ok()?, len })
    }

    fn watched(watcher: &dyn Watcher, count: usize) -> Self {
        let pages = Self::map(0, count, MapFlags::empty()).unwrap();
        assert!(watcher.watch(pages.start.addr() + 1, pages.len - 2));
        pages
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the pages are ours.
        unsafe { std::slice::from_raw_parts_mut(self.start.cast(), self.len) }
    }

    fn discard(&self) {
        // SAFETY: the pages are ours.
        unsafe { mm::madvise(self.start, self.len, Advice::LinuxDontNeed) }.unwrap();
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the pages are ours.
        unsafe { mm::munmap(self.start, self.len) }.unwrap();
    }
}

/// Runs a test on a watcher of each mode, which no other test disturbs.
fn in_each_mode(test: impl Fn(&'static PageWatcher)) {
    let modes = [Mode::WriteProtect, Mode::Missing].map(Userfault::open);
    // A machine may lack either: the first through its age, and the second for a plain user.
    let is_privileged = rustix::process::geteuid().is_root();
    assert!(modes[1].is_ok() || !is_privileged && modes[0].is_ok(), "this needs userfaultfd");
    modes.into_iter().flatten().for_each(|kernel| test(PageWatcher::start(kernel, true).unwrap()));
}

/// The changes since `cursor`, once the threads that made them have finished.
fn changes(watcher: &PageWatcher, cursor: &mut u64) -> Vec<(usize, usize)> {
    let mut all = Vec::new();
    while !watcher.settle() || watcher.is_reading.load(SeqCst) {}
    watcher.changes(cursor, &mut |start, len| all.push((start, len)));
    all
}

#[test]
fn every_way_to_lose_a_page_is_reported_to_every_reader() {
    in_each_mode(|watcher| {
        let (cursor, page) = (&mut 0, page_size());
        let pages = Pages::watched(watcher, 3);
        let other = Pages::map(0, 1, MapFlags::empty()).unwrap();
        let start = pages.start.addr();
        // SAFETY: the page is ours.
        unsafe { pages.start.cast::<u8>().write_volatile(1) };
        other.discard();
        assert_eq!(changes(watcher, cursor), []);

        pages.discard();
        assert_eq!(changes(watcher, cursor), [(start, 3 * page)]);
        assert!(watcher.watch(start, 3 * page));
        std::mem::forget(Pages::map(start + page, 1, MapFlags::FIXED));
        assert_eq!(changes(watcher, cursor), [(start + page, page)]);
        // Where the old range can stay, only the move itself tells of it.
        let mut flags = MremapFlags::MAYMOVE;
        flags.set(MremapFlags::DONTUNMAP, userfault::is_at_least((5, 7)));
        // SAFETY: both pages are ours.
        unsafe { mm::mremap_fixed(pages.start, page, page, flags, other.start) }.unwrap();
        let mut moved = changes(watcher, cursor);
        moved.dedup();
        assert_eq!(moved, [(start, page)]);
        drop(pages);
        assert!(changes(watcher, cursor).contains(&(start, 3 * page)));
        assert_eq!(changes(watcher, &mut 0).len() as u64, *cursor);
        assert!(!watcher.watch(0, page) && !watcher.watch(usize::MAX, 2));
    });
}

#[test]
fn no_mapping_of_a_file_is_watched_unless_it_is_sealed_as_ours_are() {
    in_each_mode(|watcher| {
        let (page, rights) = (page_size(), ProtFlags::READ | ProtFlags::WRITE);
        let file = rustix::fs::memfd_create(c"test", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
        rustix::fs::ftruncate(&file, page as u64).unwrap();
        for flags in [MapFlags::SHARED, MapFlags::PRIVATE, MapFlags::SHARED | ANONYMOUS] {
            let pages = Pages::map(0, 3, MapFlags::empty()).unwrap();
            let (start, middle) = (pages.start.addr(), pages.start.wrapping_byte_add(page));
            // SAFETY: the page is ours.
            unsafe { mm::mmap(middle, page, rights, flags | MapFlags::FIXED, &file, 0) }.unwrap();
            assert!(!watcher.watch(start, 3 * page) && !watcher.watch(middle.addr() + 9, 1));
            // What was at these addresses before is soon forgotten.
            thread::sleep(mappings::MEMORY * 2);
            assert!(watcher.watch(start, page) && watcher.watch(start + 2 * page, page));
        }
        let sealed = crate::memory::SendBuffer::new(page).unwrap();
        // Before Linux 5.19, only anonymous pages could be protected.
        let can_watch = watcher.kernel.watch(sealed.as_ptr().addr(), page);
        assert_eq!(watcher.watch(sealed.as_ptr().addr(), page), can_watch);
    });
}

#[test]
fn pages_that_were_discarded_or_added_serve_the_program_and_the_kernel() {
    in_each_mode(|watcher| {
        let mut source = std::fs::File::open("/dev/urandom").unwrap();
        let mut pages = Pages::watched(watcher, 4);
        pages.discard();
        assert!(pages.bytes().iter().all(|&byte| byte == 0));
        pages.discard();
        source.read_exact(pages.bytes()).unwrap();

        let before = pages.bytes().to_vec();
        assert!(watcher.watch(pages.start.addr(), pages.len));
        // SAFETY: the pages are ours.
        let grown =
            unsafe { mm::mremap(pages.start, pages.len, 9 * pages.len, MremapFlags::MAYMOVE) };
        pages.start = grown.unwrap();
        pages.len *= 9;
        let (old, new) = pages.bytes().split_at_mut(before.len());
        assert!(*old == before && new[0] == 0);
        source.read_exact(new).unwrap();
    });
}

/// Each mapping that is split off counts against `vm.max_map_count`, which is usually 65,530.
#[test]
fn scattered_buffers_leave_the_program_its_mappings() {
    // Other tests' watchers and counts are not to meet these mappings.
    if has_run_alone() {
        return;
    }
    const BUFFERS: usize = 1000;
    const MOST: usize = 1000;
    in_each_mode(|watcher| {
        *watcher.mappings.lock().unwrap() = Mappings::at_most(MOST);
        let pages = Pages::map(0, 2 * BUFFERS, MapFlags::NORESERVE).unwrap();
        let starts = (pages.start.addr()..).step_by(2 * page_size()).take(BUFFERS);
        let watched = starts.filter(|&start| watcher.watch(start, 1)).count();
        let count = std::io::read_to_string(Mappings::list().unwrap()).unwrap().lines().count();
        assert!(count <= MOST + 2 * mappings::RECOUNT, "{count} mappings");
        assert_eq!(watched == BUFFERS, watcher.kernel.can_watch_more(), "{watched} watched");

        let (last, cursor) = (pages.start.addr() + 2 * (watched - 1) * page_size(), &mut 0);
        pages.discard();
        let holds_last = |&(start, len): &(usize, usize)| (start..start + len).contains(&last);
        assert!(changes(watcher, cursor).iter().any(holds_last));
        drop(pages);
        let other = Pages::map(0, 1, MapFlags::empty()).unwrap();
        assert!((0..=mappings::RECOUNT).any(|_| watcher.watch(other.start.addr(), 1)));
    });
}

#[test]
fn a_reader_that_falls_behind_is_told_that_everything_changed() {
    in_each_mode(|watcher| {
        let cursor = &mut 0;
        (0..=HISTORY).for_each(|_| drop(Pages::watched(watcher, 1)));
        assert_eq!(changes(watcher, cursor).last(), Some(&(0, usize::MAX)));
        assert_eq!(changes(watcher, cursor), []);
        drop(Pages::watched(watcher, 1));
        assert_eq!(changes(watcher, &mut 0).last(), Some(&(0, usize::MAX)));
    });
}

#[test]
fn whoever_maps_an_address_again_hears_of_its_unmapping_first() {
    // Far from where the kernel puts other mappings, so that the address is ours to take again.
    const ADDRESS: usize = 0x7000_0000;
    let take = || loop {
        match Pages::map(ADDRESS, 1, MapFlags::FIXED_NOREPLACE) {
            Some(pages) => break std::mem::forget(pages),
            None => thread::yield_now(),
        }
    };
    take();
    in_each_mode(|watcher| {
        let cursor = &mut 0;
        for round in 0..200 {
            changes(watcher, cursor);
            assert!(watcher.watch(ADDRESS, 1));
            thread::scope(|scope| {
                let start = || ptr::without_provenance_mut(ADDRESS);
                scope.spawn(move || drop(Pages { start: start(), len: page_size() }));
                take();
                let mut has_heard = !watcher.settle();
                watcher.changes(cursor, &mut |_, _| has_heard = true);
                assert!(has_heard, "round {round}");
            });
        }
    });
}

#[test]
fn a_forked_child_caches_nothing() {
    let parent = watcher().expect("this test needs userfaultfd, which some containers forbid");
    let pages = Pages::map(0, 1, MapFlags::empty()).unwrap();
    let mut status = -1;
    // SAFETY: the child takes no lock and allocates nothing before it exits.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let mut lost = 0;
            parent.changes(&mut 0, &mut |_, len| lost = len);
            let caches = watcher().is_some() || parent.watch(pages.start.addr(), 1);
            libc::_exit((caches || lost != usize::MAX).into());
        }
        libc::waitpid(child, &mut status, 0);
    }
    assert_eq!(status, 0);
}

#[test]
fn a_forked_child_counts_only_its_own_helpers() {
    watcher().expect("this test needs userfaultfd, which some containers forbid");
    assert!(!threads::is_alone_to_kernel(), "the harness has a thread too");
    let mut status = -1;
    // SAFETY: the child only starts a thread before it exits.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            extern "C" fn idle(_: *mut c_void) -> *mut c_void {
                loop {
                    thread::sleep(Duration::from_secs(1));
                }
            }
            let both_say = |is_alone| {
                threads::is_alone_to_kernel() == is_alone && threads::is_alone() != Some(!is_alone)
            };
            let was_alone = both_say(true);
            libc::pthread_create(&mut 0, ptr::null(), idle, ptr::null_mut());
            libc::_exit((!was_alone || !both_say(false)).into());
        }
        libc::waitpid(child, &mut status, 0);
    }
    assert_eq!(status, 0);
}

#[test]
fn an_old_kernel_is_not_trusted_with_several_threads() {
    for old in ["4.19.0", "5.4.0-150-generic", "5.14.0-427.el9.x86_64", "unknown"] {
        assert!(userfault::version_of(old) < Some((5, 15)), "{old}");
    }
    for new in ["5.15.0", "5.15-rc1", "6.1.0-13-amd64", "10.0"] {
        assert!(userfault::version_of(new) >= Some((5, 15)), "{new}");
    }
}

#[test]
fn on_an_old_kernel_a_second_thread_ends_all_keeping() {
    let kernel = Userfault::open(Mode::WriteProtect).or_else(|_| Userfault::open(Mode::Missing));
    let watcher = PageWatcher::start(kernel.unwrap(), false).unwrap();
    let pages = Pages::map(0, 1, MapFlags::empty()).unwrap();
    assert!(!threads::is_alone_to_kernel(), "the harness has a thread too");
    assert!(!watcher.watch(pages.start.addr(), pages.len) && !watcher.settle());
}
