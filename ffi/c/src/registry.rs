//! Turns a domain's handle into the domain, so that a closed one is an error and not a bad pointer.

use core::cell::{Cell, UnsafeCell};
use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicUsize};

use cambric_core::{Error, Instant, ReadyEndpoint};

use crate::status::{PANICKED, cambric_status};
use crate::{Backend, guarded};

/// How many domains can be open at once.
const CAPACITY: usize = if cfg!(target_pointer_width = "64") { 1024 } else { 16 };

/// One endpoint, with its peers, its regions and its queues. Zero is never a valid handle.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct cambric_domain {
    /// Opaque.
    pub bits: u64,
}

pub(crate) struct State {
    pub(crate) backend: Backend,
    pub(crate) own: ReadyEndpoint,
    pub(crate) last_error: Option<Error>,
    /// The deadline, once draining has begun.
    pub(crate) drain_by: Option<Instant>,
    /// The process that opened it.
    #[cfg(feature = "hosted")]
    pub(crate) process: u32,
}

impl State {
    /// Keeps an error for `cambric_last_error`.
    #[cold]
    pub(crate) fn fail(&mut self, error: Error) -> cambric_status {
        self.last_error = Some(error);
        error.into()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Free,
    /// A call has the state, so another can only come from one of its callbacks.
    Lent,
    /// A call has panicked.
    Broken,
}

pub(crate) struct Entry {
    access: Cell<Access>,
    state: UnsafeCell<State>,
}

impl Entry {
    pub(crate) fn new(backend: Backend, own: ReadyEndpoint) -> Self {
        let state = State {
            backend,
            own,
            last_error: None,
            drain_by: None,
            #[cfg(feature = "hosted")]
            process: std::process::id(),
        };
        Self { access: Access::Free.into(), state: state.into() }
    }

    /// The state, unless a panic has broken it.
    pub(crate) fn get_mut(&mut self) -> Result<&mut State, Error> {
        (self.access.get() != Access::Broken).then(|| self.state.get_mut()).ok_or(PANICKED)
    }

    /// Ends a call that has failed.
    ///
    /// # Safety
    /// That call no longer uses the state.
    #[cold]
    #[inline(never)]
    unsafe fn fail(&self, error: Error) -> cambric_status {
        self.access.set(if error == PANICKED { Access::Broken } else { Access::Free });
        // SAFETY: as the caller promises.
        unsafe { &mut *self.state.get() }.fail(error)
    }
}

/// The handle of each place's entry: a generation times [`CAPACITY`], plus the place's index. A free
/// place has the complement of its next handle, which no handle with that index equals.
static HANDLES: [AtomicUsize; CAPACITY] = {
    let (mut handles, mut index) = ([const { AtomicUsize::new(0) }; _], 0);
    while index < CAPACITY {
        handles[index] = AtomicUsize::new(!(CAPACITY + index));
        index += 1;
    }
    handles
};
static ENTRIES: [AtomicPtr<Entry>; CAPACITY] = [const { AtomicPtr::new(ptr::null_mut()) }; _];

impl cambric_domain {
    fn index(self) -> usize {
        self.bits as usize % CAPACITY
    }
}

/// # Safety
/// The entry stays valid until [`remove`] returns it, or this fails.
pub(crate) unsafe fn insert(entry: NonNull<Entry>) -> Result<cambric_domain, Error> {
    let claim = |place: &AtomicPtr<Entry>| {
        place.compare_exchange(ptr::null_mut(), entry.as_ptr(), AcqRel, Relaxed).is_ok()
    };
    let index = ENTRIES.iter().position(claim).ok_or(Error::Limit("open domains"))?;
    // A generation that has wrapped skips zero.
    let handle = (!HANDLES[index].load(Acquire)).max(CAPACITY) | index;
    HANDLES[index].store(handle, Release);
    Ok(cambric_domain { bits: handle as u64 })
}

/// # Safety
/// No other thread is using the domain, and it is not removed while the result is used.
#[inline]
unsafe fn find<'a>(domain: cambric_domain) -> Option<&'a Entry> {
    if HANDLES[domain.index()].load(Acquire) as u64 != domain.bits {
        return None;
    }
    // SAFETY: the entry is there and valid while its handle is.
    Some(unsafe { ENTRIES[domain.index()].load(Relaxed).as_ref().unwrap_unchecked() })
}

/// As [`find`], for a domain that no call has. It may be broken.
///
/// # Safety
/// As for [`find`].
unsafe fn find_idle<'a>(domain: cambric_domain) -> Result<&'a Entry, Error> {
    // SAFETY: as the caller promises.
    let entry = unsafe { find(domain) }.ok_or(Error::Stale("domain"))?;
    (entry.access.get() != Access::Lent).then_some(entry).ok_or(Error::InUse("domain"))
}

/// Makes the handle stale, and gives its entry up.
///
/// # Safety
/// No other thread is using the domain.
pub(crate) unsafe fn remove(domain: cambric_domain) -> Result<NonNull<Entry>, Error> {
    // SAFETY: as the caller promises.
    unsafe { find_idle(domain) }?;
    HANDLES[domain.index()].store(!(domain.bits as usize).wrapping_add(CAPACITY), Release);
    NonNull::new(ENTRIES[domain.index()].swap(ptr::null_mut(), AcqRel))
        .ok_or(Error::Stale("domain"))
}

/// The error that a domain has kept, even if it is broken.
///
/// # Safety
/// No other thread is using the domain.
pub(crate) unsafe fn last_error(domain: cambric_domain) -> Result<Option<Error>, Error> {
    // SAFETY: as the caller promises, and no call has the state.
    unsafe { Ok((*find_idle(domain)?.state.get()).last_error) }
}

/// Why a domain takes no call.
///
/// # Safety
/// No other thread is using the domain.
#[cold]
#[inline(never)]
unsafe fn refusal(domain: cambric_domain) -> cambric_status {
    // SAFETY: as the caller promises.
    unsafe { find_idle(domain) }.err().unwrap_or(PANICKED).into()
}

/// What a call may yield.
pub(crate) trait Success {
    fn status(self) -> cambric_status;
}

impl Success for () {
    fn status(self) -> cambric_status {
        cambric_status::CAMBRIC_OK
    }
}

/// Whether what was asked for is there.
impl Success for bool {
    fn status(self) -> cambric_status {
        if self { cambric_status::CAMBRIC_OK } else { cambric_status::CAMBRIC_NOT_YET }
    }
}

/// Runs a call on a domain, and keeps its error.
///
/// # Safety
/// No other thread is using the domain.
#[inline]
pub(crate) unsafe fn with<T: Success>(
    domain: cambric_domain,
    call: impl FnOnce(&mut State) -> Result<T, Error>,
) -> cambric_status {
    // SAFETY: as the caller promises. While the state is lent, no other call gets or removes it.
    unsafe {
        let Some(entry) = find(domain).filter(|entry| entry.access.get() == Access::Free) else {
            return refusal(domain);
        };
        entry.access.set(Access::Lent);
        match guarded(|| call(&mut *entry.state.get())) {
            Ok(yielded) => {
                entry.access.set(Access::Free);
                yielded.status()
            }
            Err(error) => entry.fail(error),
        }
    }
}
