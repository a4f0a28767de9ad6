//! What every post shares.

use core::hint::cold_path;
use core::mem::offset_of;
use core::time::Duration;

use cambric_core::{Endpoint, Error, Level, Operation, Options};

use crate::Backend;
use crate::counters::cambric_counter;
use crate::memory::{HOST, Memory, cambric_memory_kind};
use crate::pointers::{Growable, Out, read, read_current};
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
/// In options: a send completes only once the peer's domain has it, so that it arrives whatever
/// happens here. With neither of these, it completes once its buffer is free.
pub const CAMBRIC_TRANSMITTED: u32 = 32;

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
    /// Any of `CAMBRIC_WITH_DATA`, `MORE`, `FENCE`, `QUIET`, `DELIVERED` and `TRANSMITTED`.
    pub flags: u32,
    /// A number that the completion hands back.
    pub context: u64,
    /// Immediate data, which the peer finds in its completion of a message or a write.
    pub data: u64,
    /// After this long the operation ends with `CAMBRIC_TIMED_OUT`. 0 means never.
    pub timeout_ns: u64,
    /// Optional: the operation starts once this counter's successes and errors together reach
    /// `threshold`.
    pub after: cambric_counter,
    /// See `after`.
    pub threshold: u64,
    /// The kind of memory that the posted buffer is in, or zero for the host's.
    pub memory: cambric_memory_kind,
}

// SAFETY: it is `repr(C)`, starts with its size, and holds only numbers.
unsafe impl Growable for cambric_options {
    const FIRST_SIZE: usize = offset_of!(Self, after);
}

impl cambric_options {
    /// What it asks for, if that is no more than a context and `CAMBRIC_MORE`.
    #[inline]
    fn as_common(&self) -> Option<Options> {
        let others = u64::from(self.flags & !CAMBRIC_MORE) | self.timeout_ns;
        let options = Options::new().context(self.context);
        (others | self.after.bits | self.memory.bits == 0)
            .then(|| if self.flags != 0 { options.more() } else { options })
    }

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
                CAMBRIC_TRANSMITTED if self.flags & CAMBRIC_DELIVERED != 0 => options,
                CAMBRIC_TRANSMITTED => options.level(Level::Transmit),
                _ => return Err(Error::Unsupported("one of the options' flags")),
            };
            flags &= !flag;
        }
        if self.after.bits != 0 {
            options = options.after(self.after.get(), self.threshold);
        }
        Ok(match self.timeout_ns {
            0 => options,
            timeout => options.deadline(backend.now() + Duration::from_nanos(timeout)),
        })
    }
}

/// Makes a post by `call`, which yields its operation if it has one.
///
/// # Safety
/// The arguments are as the crate's contract says.
#[inline]
pub(crate) unsafe fn post(
    domain: cambric_domain,
    options: *const cambric_options,
    operation: *mut cambric_operation,
    call: impl FnOnce(
        &mut Backend,
        Endpoint,
        Options,
        &'static Memory,
    ) -> Result<Option<Operation>, Error>,
) -> cambric_status {
    // SAFETY: as the caller promises.
    unsafe {
        with(domain, move |state| {
            let common = match options.is_null() {
                true => Some(Options::new()),
                false => read_current(options).and_then(|given| given.as_common()),
            };
            let (backend, endpoint) = (&mut state.backend, state.own.endpoint);
            let posted = match common {
                // All else that options could ask for is compiled away here.
                Some(options) => call(backend, endpoint, options, &HOST)?,
                None => {
                    cold_path();
                    let given = read(options)?;
                    let options = given.convert(backend)?;
                    call(backend, endpoint, options, given.memory.get()?)?
                }
            };
            if let (Some(posted), Ok(out)) = (posted, Out::new(operation)) {
                out.set(cambric_operation { bits: posted.to_bits() });
            }
            Ok(())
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
