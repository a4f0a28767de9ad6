//! A domain in the caller's memory, on the caller's frames.

mod config;
mod driver;
mod drops;

use core::ffi::{c_char, c_void};
use core::mem::{self, MaybeUninit};
use core::net::{Ipv4Addr, SocketAddrV4};
use core::ops::{Deref, DerefMut};
use core::ptr::{self, NonNull};
use core::slice;
use core::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use cambric_core::{BareConfig, BareDomain, Error, Instant};

pub use self::config::*;
pub use self::driver::*;
pub use self::drops::*;
use crate::pointers::{NULL, Out, print, read, start_of};
use crate::registry::{self, Entry, cambric_domain, with};
use crate::status::{cambric_error, cambric_status, report_to};

/// A block of this size is enough for the small profile with no limit raised, on any target.
pub const CAMBRIC_SMALL_BLOCK_SIZE: usize = 65536;

const _: () = {
    let small = BareConfig::small(SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, 0), 0);
    assert!(block_size(&small) <= CAMBRIC_SMALL_BLOCK_SIZE);
};

const BUDGET: usize = 32;
/// The front of the block, which holds the entry.
const FRONT: usize = size_of::<Entry>() + align_of::<Entry>();

pub(crate) struct Backend {
    core: &'static mut BareDomain<Callbacks>,
    clock: Clock,
}

impl Backend {
    pub(crate) fn now(&self) -> Instant {
        self.clock.read()
    }

    #[inline]
    pub(crate) fn poll(&mut self) {
        self.core.poll(self.now(), BUDGET);
    }
}

impl Deref for Backend {
    type Target = BareDomain<Callbacks>;

    fn deref(&self) -> &Self::Target {
        self.core
    }
}

impl DerefMut for Backend {
    fn deref_mut(&mut self) -> &mut Self::Target {
        self.core
    }
}

/// Nothing unwinds here: a panic ends in the handler below.
#[inline]
pub(crate) fn guarded<T>(call: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    call()
}

type Fatal = unsafe extern "C" fn(*const c_char);
static FATAL: AtomicPtr<()> = AtomicPtr::new(ptr::null_mut());

#[panic_handler]
fn panic(panic: &core::panic::PanicInfo<'_>) -> ! {
    let mut text = [MaybeUninit::uninit(); 160];
    print(&mut text, panic);
    // SAFETY: it holds null or a `Fatal`, and the text is a string.
    unsafe {
        if let Some(fatal) = mem::transmute::<*mut (), Option<Fatal>>(FATAL.load(Relaxed)) {
            fatal(text.as_ptr().cast());
        }
    }
    loop {
        core::hint::spin_loop();
    }
}

/// A hosted target's `core` is built to unwind, and names this unless LTO strips that out. Nothing
/// calls it.
///
/// cbindgen:ignore
#[unsafe(no_mangle)]
extern "C" fn rust_eh_personality() {}

/// Says whether a domain had drained. It owns nothing outside its block, so there is nothing to free.
///
/// # Safety
/// The entry is from [`cambric_open_frames`], and is not used again.
pub(crate) unsafe fn release(mut entry: NonNull<Entry>) -> Result<(), Error> {
    // SAFETY: it is in the block, which is ours until this returns.
    let state = unsafe { entry.as_mut() }.get_mut()?;
    state.backend.is_drained(state.own.endpoint)?.then_some(()).ok_or(Error::TimedOut)
}

const fn block_size(config: &BareConfig) -> usize {
    config.footprint::<Callbacks>().saturating_add(FRONT)
}

/// Freestanding only: how large a block a configuration needs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_block_size(
    config: *const cambric_frames_config,
    size: *mut usize,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        report_to(ptr::null_mut(), || {
            Out::new(size)?.set(block_size(&read(config)?.convert()?.0));
            Ok(())
        })
    }
}

/// Freestanding only: opens a domain in `block`, which needs no alignment and is the library's
/// until the domain is closed. One that is too small is `CAMBRIC_NO_MEMORY`, with the size needed
/// in `error`, which may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_open_frames(
    config: *const cambric_frames_config,
    driver: *const cambric_driver,
    block: *mut c_void,
    size: usize,
    domain: *mut cambric_domain,
    error: *mut cambric_error,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract, so the block is ours until the entry in its
    // front is released. Nothing that refers to it outlives the entry.
    unsafe {
        report_to(error, || {
            let (out, given, driver) = (Out::new(domain)?, read(config)?, read(driver)?);
            let ((config, card), seed) = (given.convert()?, u128::from_le_bytes(given.seed));
            let (clock, callbacks) = driver.split(card)?;
            if seed == 0 {
                return Err(Error::Invalid("the seed is zero: it must differ on every boot"));
            } else if size < block_size(&config) {
                return Err(Error::NoMemory { needed: block_size(&config) });
            }
            if let Some(fatal) = driver.fatal {
                FATAL.store(fatal as *mut (), Relaxed);
            }
            let start = start_of(block, size)?;
            let rest = slice::from_raw_parts_mut(start.add(FRONT).cast().as_ptr(), size - FRONT);
            let (core, own) = config.open(rest, callbacks, seed)?;
            core.poll(clock.read(), 0);
            let entry = start.add(start.align_offset(align_of::<Entry>())).cast();
            entry.write(Entry::new(Backend { core, clock }, own));
            registry::insert(entry).map(|handle| out.set(handle))
        })
    }
}

/// Freestanding only: supplies the 6-byte `mac` of the neighbour at the 4-byte `ip`. It is then never
/// asked for or changed. A null `mac` leaves it to ARP again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_set_neighbour(
    domain: cambric_domain,
    ip: *const u8,
    mac: *const u8,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        with(domain, |state| {
            let ip = *ip.cast::<[u8; 4]>().as_ref().ok_or(NULL)?;
            let mac = mac.cast::<[u8; 6]>().as_ref().copied();
            state.backend.ethernet(state.own.endpoint)?.set_neighbour(ip.into(), mac)
        })
    }
}
