//! What can be asked of any operation when it is posted.

use cambric_hal::Instant;

use super::OpFlags;
use crate::handles::Counter;
use crate::storage::Handle;

/// How far a send must get before it completes. Writes and atomics always complete on delivery.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Level {
    /// Its buffer is free again. It still arrives unless a peer fails.
    #[default]
    Inject,
    /// The peer's endpoint has it, so it arrives whatever happens here.
    Transmit,
    /// It is in the buffer of a matching receive.
    Delivery,
    /// It is on persistent storage. Not offered: such a post is refused.
    Commit,
}

/// The options of one operation.
///
/// ```
/// # use cambric_core::{Level, Options};
/// let options = Options::new().context(7).level(Level::Delivery).fence();
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Options {
    pub(crate) context: u64,
    pub(crate) data: u64,
    pub(crate) deadline: Instant,
    pub(crate) counter: Counter,
    pub(crate) threshold: u64,
    pub(crate) flags: OpFlags,
}

impl Options {
    /// No options.
    #[inline]
    pub const fn new() -> Self {
        let (deadline, counter) = (Instant::NEVER, Counter(Handle::NONE));
        Self { context: 0, data: 0, deadline, counter, threshold: 0, flags: OpFlags::empty() }
    }

    #[inline]
    const fn with(self, flags: OpFlags) -> Self {
        Self { flags: self.flags.union(flags), ..self }
    }

    /// A number that the completion hands back.
    #[inline]
    pub const fn context(self, context: u64) -> Self {
        Self { context, ..self }
    }

    /// Immediate data, which the peer finds in its completion of a message or write.
    #[inline]
    pub const fn data(self, data: u64) -> Self {
        Self { data, ..self.with(OpFlags::DATA) }
    }

    /// How far a send must get before it completes.
    #[inline]
    pub const fn level(self, level: Level) -> Self {
        Self { flags: self.flags.difference(OpFlags::LEVELS), ..self }.with(match level {
            Level::Inject => OpFlags::empty(),
            Level::Transmit => OpFlags::TRANSMIT,
            Level::Delivery => OpFlags::DELIVERY,
            Level::Commit => OpFlags::COMMIT,
        })
    }

    /// Success brings no completion, and the buffer is dropped. Errors and counters still report.
    #[inline]
    pub const fn quiet(self) -> Self {
        self.with(OpFlags::QUIET)
    }

    /// Holds this operation, and all after it, until earlier ones to the same peer have finished.
    #[inline]
    pub const fn fence(self) -> Self {
        self.with(OpFlags::FENCE)
    }

    /// Another post follows, so the device may batch them. The next poll or wait flushes.
    #[inline]
    pub const fn more(self) -> Self {
        self.with(OpFlags::MORE)
    }

    /// Ends the operation with [`TimedOut`](cambric_hal::Error::TimedOut) if it has not finished
    /// by then. A write or atomic that times out may still take effect.
    #[inline]
    pub const fn deadline(self, deadline: Instant) -> Self {
        Self { deadline, ..self.with(OpFlags::DEADLINE) }
    }

    /// Defers the operation until `counter`'s successes and errors together reach `threshold`.
    /// Deferred operations start in the order of their thresholds, then of their posts.
    #[inline]
    pub const fn after(self, counter: Counter, threshold: u64) -> Self {
        Self { counter, threshold, ..self.with(OpFlags::DEFERRED) }
    }

    #[inline]
    pub(crate) fn immediate(&self) -> Option<u64> {
        self.flags.contains(OpFlags::DATA).then_some(self.data)
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}
