//! What every post shares, and tagged messages.

use core::ffi::c_void;
use core::time::Duration;

use cambric_core::{Endpoint, Error, Level, Match, Operation, Options};

use crate::Backend;
use crate::domain::cambric_peer;
use crate::pointers::{Growable, Out, SOURCE, TARGET, buffer, bytes, read};
use crate::registry::{cambric_domain, with};
use crate::status::cambric_status;

/// In options: send `data`. In a completion: `data` is set.
pub const CAMBRIC_WITH_DATA: u32 = 1;
/// In options: another post follows, so they may be batched. The next poll flushes.
pub const CAMBRIC_MORE: u32 = 2;
/// In options: wait until earlier operations to the peer have finished.
pub const CAMBRIC_FENCE: u32 = 4;
/// In options: success brings no completion.
pub const CAMBRIC_QUIET: u32 = 8;
/// In options: a send completes only once it is in the buffer of a matching receive.
pub const CAMBRIC_DELIVERED: u32 = 16;

/// A posted operation, until its completion is taken.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct cambric_operation {
    /// Opaque.
    pub bits: u64,
}

/// The options of one operation. Every post takes null for none, and null for its `operation` too.
#[derive(Debug)]
#[repr(C)]
pub struct cambric_options {
    /// The size of this structure.
    pub size: u32,
    /// Any of `CAMBRIC_WITH_DATA`, `MORE`, `FENCE`, `QUIET` and `DELIVERED`.
    pub flags: u32,
    /// A number that the completion hands back.
    pub context: u64,
    /// Immediate data, which the peer finds in its completion of a message or a write.
    pub data: u64,
    /// After this long the operation ends with `CAMBRIC_TIMED_OUT`. 0 means never.
    pub timeout_ns: u64,
}

// SAFETY: it is `repr(C)`, starts with its size, and holds only numbers.
unsafe impl Growable for cambric_options {}

impl cambric_options {
    #[inline]
    fn convert(&self, backend: &Backend) -> Result<Options, Error> {
        let mut options = Options::new().context(self.context);
        let mut flags = self.flags;
        while flags != 0 {
            let flag = 1 << flags.trailing_zeros();
            options = match flag {
                CAMBRIC_WITH_DATA => options.data(self.data),
                CAMBRIC_MORE => options.more(),
                CAMBRIC_FENCE => options.fence(),
                CAMBRIC_QUIET => options.quiet(),
                CAMBRIC_DELIVERED => options.level(Level::Delivery),
                _ => return Err(Error::Unsupported("one of the options' flags")),
            };
            flags &= !flag;
        }
        Ok(match self.timeout_ns {
            0 => options,
            timeout => options.deadline(backend.now() + Duration::from_nanos(timeout)),
        })
    }
}

/// Runs a post, which yields its operation if it has one.
///
/// # Safety
/// The arguments are as the crate's contract says.
#[inline(always)]
pub(crate) unsafe fn post(
    domain: cambric_domain,
    options: *const cambric_options,
    operation: *mut cambric_operation,
    call: impl FnOnce(&mut Backend, Endpoint, Options) -> Result<Option<Operation>, Error>,
) -> cambric_status {
    // SAFETY: as the caller promises.
    unsafe {
        with(domain, |state| {
            let options = match options.is_null() {
                true => Options::new(),
                false => read(options)?.convert(&state.backend)?,
            };
            let posted = call(&mut state.backend, state.own.endpoint, options)?;
            if let (Some(posted), Ok(out)) = (posted, Out::new(operation)) {
                out.set(cambric_operation { bits: posted.to_bits() });
            }
            Ok(())
        })
    }
}

/// Sends a message. Those to one peer are matched in the order posted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_send(
    domain: cambric_domain,
    to: cambric_peer,
    tag: u64,
    message: *const c_void,
    len: usize,
    options: *const cambric_options,
    operation: *mut cambric_operation,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        post(domain, options, operation, |backend, endpoint, options| {
            let message = buffer(message, len, &SOURCE)?;
            Ok(Some(backend.send(endpoint, to.get(), tag, message, options)?))
        })
    }
}

/// Sends a copy of a short message: up to 4,096 bytes, or 128 in the small profile. Only failure
/// brings a completion.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_inject(
    domain: cambric_domain,
    to: cambric_peer,
    tag: u64,
    message: *const c_void,
    len: usize,
    options: *const cambric_options,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        post(domain, options, core::ptr::null_mut(), |backend, endpoint, options| {
            backend.inject(endpoint, to.get(), tag, bytes(message, len)?, options).map(|()| None)
        })
    }
}

/// Receives the oldest message whose tag equals `tag` outside the bits of `ignore`. A zero `from`
/// stands for anyone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_receive(
    domain: cambric_domain,
    from: cambric_peer,
    tag: u64,
    ignore: u64,
    room: *mut c_void,
    len: usize,
    options: *const cambric_options,
    operation: *mut cambric_operation,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        post(domain, options, operation, |backend, endpoint, options| {
            let wanted = Match::tag(tag).ignoring(ignore);
            let wanted = if from.bits == 0 { wanted } else { wanted.from(from.get()) };
            // To the core, one number that is no peer's stands for anyone.
            if from.bits != 0 && wanted.source().is_none() {
                return Err(Error::Stale("peer"));
            }
            Ok(Some(backend.receive(endpoint, wanted, buffer(room, len, &TARGET)?, options)?))
        })
    }
}

/// Asks for an operation to end as `CAMBRIC_CANCELLED`. It is `CAMBRIC_STALE` if it is too late for
/// that. Either way the operation has exactly one completion.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cambric_cancel(
    domain: cambric_domain,
    operation: cambric_operation,
) -> cambric_status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        with(domain, |state| {
            let is_cancelled = state.backend.cancel(Operation::from_bits(operation.bits));
            is_cancelled.then_some(()).ok_or(Error::Stale("pending operation"))
        })
    }
}
