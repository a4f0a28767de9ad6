//! The caller's buffers: in the host's memory, or in a kind that the CPU cannot touch.

use core::ffi::{c_int, c_void};
use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use cambric_core::{Buffer, BufferClass, BufferTraits, Dmabuf, Error, MemoryKind};
use spin::Once;

use crate::pointers::{Growable, Out, read, start_of};
use crate::status::{cambric_error, cambric_status, report_to};

/// How many kinds a process can define.
const CAPACITY: usize = if cfg!(target_pointer_width = "64") { 64 } else { 4 };

/// A kind of memory that the CPU cannot touch, such as a GPU's. Zero stands for the host's memory.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct cambric_memory_kind {
    /// Opaque.
    pub bits: u64,
}

/// How the library reaches a kind of memory. A hook runs inside a call on a domain, on that call's
/// thread, and may not use that domain.
#[derive(Debug)]
#[repr(C)]
pub struct cambric_memory_hooks {
    /// The size of this structure.
    pub size: u32,
    /// The first argument of each hook.
    pub context: *mut c_void,
    /// Copies from this kind to the host, and returns 0 once that is done. Any other result fails
    /// the operation with `CAMBRIC_DEVICE_FAILED`, and is the error's `code`.
    pub copy_to_host: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            to: *mut c_void,
            from: *const c_void,
            len: usize,
        ) -> c_int,
    >,
    /// Copies from the host to this kind, likewise.
    pub copy_from_host: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            to: *mut c_void,
            from: *const c_void,
            len: usize,
        ) -> c_int,
    >,
    /// Optional: lets an RDMA card reach a range. It sets `offset` to where the range starts in a
    /// dmabuf and returns the descriptor, which stays the caller's, or returns -1 if there is none.
    pub dmabuf: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            start: *const c_void,
            len: usize,
            offset: *mut u64,
        ) -> c_int,
    >,
}

// SAFETY: it is `repr(C)`, starts with its size, and holds only pointers, which may be null.
unsafe impl Growable for cambric_memory_hooks {}

type CopyHook = unsafe extern "C" fn(*mut c_void, *mut c_void, *const c_void, usize) -> c_int;

/// Hooks that the caller has vouched for.
struct Hooks(cambric_memory_hooks);

// SAFETY: the header says that hooks run on the thread of any domain that uses their kind.
unsafe impl Send for Hooks {}
// SAFETY: as above.
unsafe impl Sync for Hooks {}

impl Hooks {
    const NO_COPY: Error = Error::Invalid("the hooks lack copy_to_host or copy_from_host");

    /// # Safety
    /// Both ranges are valid for the hook.
    unsafe fn copy(
        &self,
        hook: Option<CopyHook>,
        to: *mut u8,
        from: *const u8,
        len: usize,
    ) -> Result<(), Error> {
        // SAFETY: as the caller promises.
        match unsafe { hook.ok_or(Self::NO_COPY)?(self.0.context, to.cast(), from.cast(), len) } {
            0 => Ok(()),
            code => Err(Error::Device { what: "a memory kind's copy hook failed", code }),
        }
    }
}

impl MemoryKind for Hooks {
    unsafe fn copy_to_host(&self, from: NonNull<u8>, to: &mut [u8]) -> Result<(), Error> {
        // SAFETY: the trait's caller vouches for `from`.
        unsafe { self.copy(self.0.copy_to_host, to.as_mut_ptr(), from.as_ptr(), to.len()) }
    }

    unsafe fn copy_from_host(&self, to: NonNull<u8>, from: &[u8]) -> Result<(), Error> {
        // SAFETY: the trait's caller vouches for `to`.
        unsafe { self.copy(self.0.copy_from_host, to.as_ptr(), from.as_ptr(), from.len()) }
    }

    fn dmabuf(&self, start: NonNull<u8>, len: usize) -> Option<Dmabuf> {
        let (start, mut offset) = (start.as_ptr().cast(), 0);
        // SAFETY: the hook only looks the range up.
        let descriptor = unsafe { self.0.dmabuf?(self.0.context, start, len, &mut offset) };
        (descriptor >= 0).then_some(Dmabuf { descriptor, offset })
    }
}

/// Makes the buffers of one kind of memory.
pub(crate) struct Memory {
    source: BufferClass,
    target: BufferClass,
}

/// Nothing keeps C from posting the same bytes twice, so they are never seen as a slice.
const SOURCE: BufferTraits = BufferTraits::ALIASED;
const TARGET: BufferTraits = SOURCE.union(BufferTraits::WRITABLE);

pub(crate) static HOST: Memory =
    Memory { source: BufferClass::new(SOURCE, None), target: BufferClass::new(TARGET, None) };

// A buffer names its class for ever, so a kind is never taken back.
static DEFINED: AtomicUsize = AtomicUsize::new(0);
static KINDS: [(Once<Hooks>, Once<Memory>); CAPACITY] = [const { (Once::new(), Once::new()) }; _];

impl Memory {
    /// # Safety
    /// `start` is null, or has `len` bytes of this kind until the buffer is dropped.
    #[inline]
    pub(crate) unsafe fn source(
        &'static self,
        start: *const c_void,
        len: usize,
    ) -> Result<Buffer, Error> {
        // SAFETY: as the caller promises.
        Ok(unsafe { Buffer::from_raw(start_of(start, len)?, len, 0, &self.source) })
    }

    /// # Safety
    /// As for [`source`](Self::source), and they can be written.
    #[inline]
    pub(crate) unsafe fn target(
        &'static self,
        start: *mut c_void,
        len: usize,
    ) -> Result<Buffer, Error> {
        // SAFETY: as the caller promises.
        Ok(unsafe { Buffer::from_raw(start_of(start, len)?, len, 0, &self.target) })
    }

    #[inline]
    pub(crate) fn require_host(&self) -> Result<(), Error> {
        let refusal = Error::Invalid("an inject or an atomic takes only the host's memory");
        ptr::eq(self, &HOST).then_some(()).ok_or(refusal)
    }
}

impl cambric_memory_kind {
    #[inline]
    pub(crate) fn get(self) -> Result<&'static Memory, Error> {
        let Some(index) = self.bits.checked_sub(1) else { return Ok(&HOST) };
        let kind = usize::try_from(index).ok().and_then(|index| KINDS.get(index));
        kind.and_then(|(_, memory)| memory.get()).ok_or(Error::Stale("memory kind"))
    }
}

/// Defines a kind of memory, for all domains and for as long as the process runs. The hooks are
/// copied, and `error` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_define_memory(
    hooks: *const cambric_memory_hooks,
    kind: *mut cambric_memory_kind,
    error: *mut cambric_error,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        report_to(error, || {
            let (out, given) = (Out::new(kind)?, read(hooks)?);
            given.copy_to_host.and(given.copy_from_host).ok_or(Hooks::NO_COPY)?;
            let next = |count| (count < CAPACITY).then_some(count + 1);
            let index = DEFINED.fetch_update(Relaxed, Relaxed, next);
            let index = index.map_err(|_| Error::Limit("memory kinds"))?;
            let (hooks, memory) = &KINDS[index];
            let hooks = hooks.call_once(|| Hooks(given));
            memory.call_once(|| Memory {
                source: BufferClass::of_kind(hooks, SOURCE, None),
                target: BufferClass::of_kind(hooks, TARGET, None),
            });
            out.set(cambric_memory_kind { bits: index as u64 + 1 });
            Ok(())
        })
    }
}
