#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr;

use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};
use rustix::param::page_size;

use super::*;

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

/// A watcher that no other test disturbs.
fn start() -> &'static PageWatcher {
    PageWatcher::start().expect("this test needs userfaultfd, which some containers forbid")
}

/// The changes since `cursor`, once the threads that made them have finished.
fn changes(watcher: &PageWatcher, cursor: &mut u64) -> Vec<(usize, usize)> {
    let mut all = Vec::new();
    watcher.changes(cursor, &mut |start, len| all.push((start, len)));
    all
}

#[test]
fn every_way_to_lose_a_page_is_reported_to_every_reader() {
    let (watcher, cursor, page) = (start(), &mut 0, page_size());
    let (pages, other) = (Pages::watched(watcher, 3), Pages::map(0, 1, MapFlags::empty()).unwrap());
    let start = pages.start.addr();
    // SAFETY: the page is ours. Touching it must not wait for the watcher.
    unsafe { pages.start.cast::<u8>().write_volatile(1) };
    other.discard();
    assert_eq!(changes(watcher, cursor), []);

    pages.discard();
    assert_eq!(changes(watcher, cursor), [(start, 3 * page)]);
    std::mem::forget(Pages::map(start + page, 1, MapFlags::FIXED));
    assert_eq!(changes(watcher, cursor), [(start + page, page)]);
    let flags = MremapFlags::MAYMOVE | MremapFlags::DONTUNMAP;
    // SAFETY: both pages are ours.
    unsafe { mm::mremap_fixed(pages.start, page, page, flags, other.start) }.unwrap();
    assert_eq!(changes(watcher, cursor), [(start, page)]);
    drop(pages);
    assert!(changes(watcher, cursor).contains(&(start, 3 * page)));
    assert_eq!(changes(watcher, &mut 0).len() as u64, *cursor);
    assert!(!watcher.watch(0, page) && !watcher.watch(usize::MAX, 2));
}

#[test]
fn a_reader_that_falls_behind_is_told_that_everything_changed() {
    let (watcher, cursor) = (start(), &mut 0);
    let pages = Pages::watched(watcher, 1);
    (0..=HISTORY).for_each(|_| pages.discard());
    assert_eq!(changes(watcher, cursor), [(0, usize::MAX)]);
    assert_eq!(changes(watcher, cursor), []);
}

#[test]
fn whoever_maps_an_address_again_hears_of_its_unmapping_first() {
    // Far from where the kernel puts other mappings, so that the address is ours to take again.
    const ADDRESS: usize = 0x7000_0000;
    let (watcher, cursor) = (start(), &mut 0);
    let take = || loop {
        match Pages::map(ADDRESS, 1, MapFlags::FIXED_NOREPLACE) {
            Some(pages) => break std::mem::forget(pages),
            None => thread::yield_now(),
        }
    };
    take();
    for round in 0..200 {
        changes(watcher, cursor);
        assert!(watcher.watch(ADDRESS, 1));
        thread::scope(|scope| {
            let start = || ptr::without_provenance_mut(ADDRESS);
            scope.spawn(move || drop(Pages { start: start(), len: page_size() }));
            take();
            assert!(!changes(watcher, cursor).is_empty(), "round {round}");
        });
    }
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
