//! Turns a domain's handle into the domain, so that a closed one is an error and not a bad pointer.

use core::cell::RefCell;
use core::hint::cold_path;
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
    pub(crate) is_broken: bool,
    /// The process that opened it.
    #[cfg(feature = "hosted")]
    pub(crate) process: u32,
}

/// The cell catches a callback that calls back in.
pub(crate) type Entry = RefCell<State>;

pub(crate) fn entry(backend: Backend, own: ReadyEndpoint) -> Entry {
    RefCell::new(State {
        backend,
        own,
        last_error: None,
        drain_by: None,
        is_broken: false,
        #[cfg(feature = "hosted")]
        process: std::process::id(),
    })
}

struct Slot {
    /// The handle of its entry: a generation times [`CAPACITY`], plus the slot's index. It moves
    /// on when the entry goes, and then has no holder until the next comes.
    handle: AtomicUsize,
    entry: AtomicPtr<Entry>,
}

static SLOTS: [Slot; CAPACITY] =
    [const { Slot { handle: AtomicUsize::new(0), entry: AtomicPtr::new(ptr::null_mut()) } }; _];

const REENTERED: Error = Error::InUse("domain");

/// # Safety
/// The entry stays valid until [`remove`] returns it, or this fails.
pub(crate) unsafe fn insert(entry: NonNull<Entry>) -> Result<cambric_domain, Error> {
    let claim = |slot: &Slot| {
        slot.entry.compare_exchange(ptr::null_mut(), entry.as_ptr(), AcqRel, Relaxed).is_ok()
    };
    let index = SLOTS.iter().position(claim).ok_or(Error::Limit("open domains"))?;
    let handle = SLOTS[index].handle.load(Acquire).max(CAPACITY) | index;
    SLOTS[index].handle.store(handle, Release);
    Ok(cambric_domain { bits: handle as u64 })
}

#[inline]
fn find(domain: cambric_domain) -> Result<(&'static Slot, NonNull<Entry>), Error> {
    let slot = &SLOTS[domain.bits as usize % CAPACITY];
    if slot.handle.load(Acquire) as u64 == domain.bits
        && let Some(entry) = NonNull::new(slot.entry.load(Acquire))
    {
        return Ok((slot, entry));
    }
    cold_path();
    Err(Error::Stale("domain"))
}

/// Makes the handle stale, and gives its entry up.
///
/// # Safety
/// No other thread is using the domain.
pub(crate) unsafe fn remove(domain: cambric_domain) -> Result<NonNull<Entry>, Error> {
    let (slot, entry) = find(domain)?;
    // SAFETY: the entry is valid while its handle is.
    unsafe { entry.as_ref() }.try_borrow_mut().map_err(|_| REENTERED)?;
    slot.handle.fetch_add(CAPACITY, Release);
    slot.entry.store(ptr::null_mut(), Release);
    Ok(entry)
}

/// Lends a domain's state, even if it is broken.
///
/// # Safety
/// No other thread is using the domain.
#[inline]
pub(crate) unsafe fn borrow(
    domain: cambric_domain,
    call: impl FnOnce(&mut State) -> cambric_status,
) -> cambric_status {
    // SAFETY: the entry is valid while its handle is, and cannot be removed while it is borrowed.
    let entry = find(domain).map(|(_, entry)| unsafe { entry.as_ref() });
    match entry.and_then(|entry| entry.try_borrow_mut().map_err(|_| REENTERED)) {
        Ok(mut state) => call(&mut state),
        Err(error) => {
            cold_path();
            error.into()
        }
    }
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
    let run = |state: &mut State| {
        let is_broken = cfg!(feature = "hosted") && state.is_broken;
        let result = if is_broken { Err(PANICKED) } else { guarded(|| call(state)) };
        result.map(T::status).unwrap_or_else(|error| state.fail(error))
    };
    // SAFETY: as the caller promises.
    unsafe { borrow(domain, run) }
}

impl State {
    #[cold]
    pub(crate) fn fail(&mut self, error: Error) -> cambric_status {
        self.last_error = Some(error);
        self.is_broken = error == PANICKED;
        error.into()
    }
}
