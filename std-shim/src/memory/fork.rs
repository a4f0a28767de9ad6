//! Keeps a forked child away from its parent's endpoints.
//!
//! A child that kept an inherited socket would hide its parent's death and hold its name, and one
//! that kept a shared mapping could write into live rings. So `fork` replaces, in the child, each
//! guarded descriptor with an inert one and each guarded mapping with private zeros. Numbers and
//! addresses stay valid, so the child can still drop what it inherited.
#![allow(unsafe_code)]

use std::any::Any;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::mem::{self, ManuallyDrop};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::{Arc, Once, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, Weak};

pub(crate) use cambric_hal_verbs::Origin;

struct Guarded {
    /// By number.
    descriptors: Vec<bool>,
    /// By address.
    mappings: BTreeMap<usize, Mapped>,
}

#[derive(Default)]
struct Mapped {
    len: usize,
    /// What can lend it to peers.
    owner: Option<Weak<dyn Any + Send + Sync>>,
}

/// Held from the making of a descriptor or mapping until it is listed, and across every fork.
static GUARDED: RwLock<Guarded> =
    RwLock::new(Guarded { descriptors: Vec::new(), mappings: BTreeMap::new() });

thread_local! {
    static FORKING: Cell<Option<ManuallyDrop<RwLockWriteGuard<'static, Guarded>>>> =
        const { Cell::new(None) };
}

fn lock() -> &'static RwLock<Guarded> {
    static HANDLERS: Once = Once::new();
    // SAFETY: the handlers only take and release one lock, and make system calls.
    HANDLERS.call_once(|| unsafe {
        libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
    });
    &GUARDED
}

fn guarded() -> RwLockWriteGuard<'static, Guarded> {
    lock().write().unwrap_or_else(PoisonError::into_inner)
}

fn read() -> RwLockReadGuard<'static, Guarded> {
    lock().read().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `work` while no thread can fork, so that no child finds a lock that it takes stuck. It must
/// not use this module.
pub(crate) fn held_off<T>(work: impl FnOnce() -> T) -> T {
    let _guarded = read();
    work()
}

extern "C" fn before_fork() {
    let guarded = GUARDED.write().unwrap_or_else(PoisonError::into_inner);
    FORKING.set(Some(ManuallyDrop::new(guarded)));
}

extern "C" fn in_parent() {
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    let Some(mut guarded) = FORKING.take().map(ManuallyDrop::into_inner) else { return };
    for (&address, Mapped { len, owner }) in &mut guarded.mappings {
        // Dropping it could call the allocator, which may not be ready yet.
        mem::forget(owner.take());
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        let (start, rights) =
            (ptr::without_provenance_mut(address), libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: the range stays mapped, and its owner expects its bytes to change at any time.
        unsafe { libc::mmap(start, *len, rights, flags, -1, 0) };
    }
    let descriptors =
        (0..).zip(&guarded.descriptors).filter_map(|(number, &it)| it.then_some(number));
    let Some(first) = descriptors.clone().next() else { return };
    // SAFETY: the child has one thread, and each of these numbers is open again before it goes on.
    unsafe {
        // Closing one first leaves room for the stand-in, even at the descriptor limit.
        libc::close(first);
        let inert = libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK);
        for descriptor in descriptors {
            libc::dup3(inert, descriptor, libc::O_CLOEXEC);
        }
        if inert != first {
            libc::close(inert);
        }
    }
}

/// A descriptor on which every call fails in a forked child.
#[derive(Debug)]
pub(crate) struct Descriptor(ManuallyDrop<OwnedFd>);

impl Descriptor {
    /// Guards what `open` returns. It must not block, nor make or drop another `Descriptor`.
    pub(crate) fn open<E>(open: impl FnOnce() -> Result<OwnedFd, E>) -> Result<Self, E> {
        let mut guarded = guarded();
        let descriptor = open()?;
        let number = descriptor.as_raw_fd() as usize;
        if guarded.descriptors.len() <= number {
            guarded.descriptors.resize(number + 1, false);
        }
        guarded.descriptors[number] = true;
        Ok(Self(ManuallyDrop::new(descriptor)))
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        let mut guarded = guarded();
        guarded.descriptors[self.0.as_raw_fd() as usize] = false;
        // SAFETY: it is never used again.
        unsafe { ManuallyDrop::drop(&mut self.0) }
    }
}

/// Guards the `len` bytes that `map` returns.
///
/// # Safety
/// They are whole pages that nothing relies on to keep their contents, and [`unguard_mapping`] is
/// called before they are unmapped.
pub(super) unsafe fn guard_mapping<E>(
    len: usize,
    map: impl FnOnce() -> Result<NonNull<u8>, E>,
) -> Result<NonNull<u8>, E> {
    let mut guarded = guarded();
    let start = map()?;
    guarded.mappings.entry(start.addr().get()).or_default().len = len;
    Ok(start)
}

/// Stops guarding the mapping at `start`, which is about to be unmapped.
pub(crate) fn unguard_mapping(start: NonNull<u8>) {
    guarded().mappings.remove(&start.addr().get());
}

/// Lets [`owner_of`] find what has the guarded mapping at `start`.
pub(super) fn set_owner(start: NonNull<u8>, owner: &Arc<impl Any + Send + Sync>) {
    if let Some(mapped) = guarded().mappings.get_mut(&start.addr().get()) {
        mapped.owner = Some(Arc::downgrade(owner) as _);
    }
}

/// The owner of the mapping that these addresses lie in, if it is a `T`. What a child has inherited
/// has none.
pub(super) fn owner_of<T: Any + Send + Sync>(range: Range<usize>) -> Option<Arc<T>> {
    let guarded = read();
    let (start, mapped) = guarded.mappings.range(..=range.start).next_back()?;
    let owner = mapped.owner.as_ref().filter(|_| range.end <= start + mapped.len)?.upgrade()?;
    // This may be the last reference by now, and dropping that takes the lock.
    drop(guarded);
    owner.downcast().ok()
}

/// Each runs alone, since a fork keeps other tests' sockets open for a moment.
#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
    use std::thread;

    use crate::device::exit;
    use crate::memory::alone::has_run_alone;
    use crate::memory::send_buffer::Lendable;
    use crate::memory::shared::Export;
    use crate::memory::{SendBuffer, Shared};

    /// Whether a forked child gets through `work`, with no panic and no hang.
    fn child_finishes(work: impl FnOnce()) -> bool {
        let mut status = -1;
        // SAFETY: the child never returns.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::alarm(10);
                libc::_exit(catch_unwind(AssertUnwindSafe(work)).is_err().into());
            }
            libc::waitpid(child, &mut status, 0);
        }
        status == 0
    }

    #[test]
    fn a_child_finds_no_lock_held_by_a_thread_that_it_lacks() {
        if has_run_alone() {
            return;
        }
        let (buffer, shared) = (SendBuffer::new(8).unwrap(), Shared::new(8).unwrap());
        let pairs: [[&(dyn Fn() + Sync); 2]; 3] = [
            [&|| drop(Lendable::holding(buffer[..].into())), &|| drop(SendBuffer::new(8))],
            [&|| drop(Export::new(shared.start(), 8)), &|| drop(Shared::new(8))],
            [&|| _ = exit::held_injects(), &|| _ = exit::held_injects()],
        ];
        let outcomes = pairs.map(|[in_thread, in_child]| {
            let is_over = AtomicBool::new(false);
            thread::scope(|scope| {
                scope.spawn(|| {
                    while !is_over.load(Relaxed) {
                        in_thread();
                    }
                });
                let all_finish = (0..50).all(|_| child_finishes(in_child));
                is_over.store(true, Relaxed);
                all_finish
            })
        });
        assert_eq!(outcomes, [true; 3]);
    }

    #[test]
    fn a_child_drops_what_its_parent_has_lent_and_lends_none_of_it() {
        if has_run_alone() {
            return;
        }
        let (buffer, shared) = (SendBuffer::new(8).unwrap(), Shared::new(8).unwrap());
        let mut export = Export::new(shared.start(), 8).unwrap();
        export.hand_out();
        assert!(child_finishes(|| {
            drop(export);
            assert!(Export::new(shared.start(), 8).is_err());
            assert!(Lendable::holding(buffer[..].into()).is_none());
        }));
    }
}
