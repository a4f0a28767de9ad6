//! What can be asked of any operation when it is posted.

use cambric_hal::Instant;

use crate::features::{COUNTERS, FAST_PATHS};
use crate::handles::Counter;
use crate::storage::Handle;

bitflags::bitflags! {
    /// An operation's options, and which side tables have an entry for it.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct OpFlags: u16 {
        const TAGGED = 1;
        const DATA = 1 << 1;
        const MORE = 1 << 2;
        const QUIET = 1 << 3;
        const FENCE = 1 << 4;
        const TRANSMIT = 1 << 5;
        const DELIVERY = 1 << 6;
        const COMMIT = 1 << 7;
        const DEADLINE = 1 << 8;
        const DEFERRED = 1 << 9;
        /// Not even an error brings a completion.
        const SILENT = 1 << 10;
        /// The index of posted receives knows it.
        const INDEXED = 1 << 11;
        /// It has an error or a detail.
        const INTRICATE = 1 << 12;
        const ARRIVAL = 1 << 13;
        /// It keeps its source's contact from being forgotten.
        const HOLDS_SOURCE = 1 << 14;

        const LEVELS = Self::TRANSMIT.bits() | Self::ARRIVAL.bits() | Self::DELIVERY.bits() | Self::COMMIT.bits();
        /// The options that a receive has to look into.
        const TIMED = Self::DEADLINE.bits() | Self::DEFERRED.bits() | Self::COMMIT.bits();
        /// What makes more of a success than a completion on a queue.
        const NOT_PLAIN = Self::QUIET.bits() | Self::SILENT.bits() | Self::DEADLINE.bits() | Self::INDEXED.bits() | Self::INTRICATE.bits() | Self::HOLDS_SOURCE.bits();
        /// The options that keep an operation from starting at its post.
        const HELD_BACK = Self::FENCE.bits() | Self::DEFERRED.bits() | Self::COMMIT.bits();
    }
}

impl OpFlags {
    /// The flags that no operation has, because their feature is not built.
    const UNBUILT: u16 = if COUNTERS { 0 } else { Self::DEFERRED.bits() }
        | if FAST_PATHS { 0 } else { Self::INDEXED.bits() };

    /// Whether any of `flags` is set.
    #[inline]
    pub(crate) fn has(self, flags: Self) -> bool {
        self.bits() & flags.bits() & !Self::UNBUILT != 0
    }

    #[inline]
    pub(crate) fn of_tag(tag: Option<u64>) -> Self {
        if tag.is_some() { Self::TAGGED } else { Self::empty() }
    }
}

/// How far a send must get before it completes. Writes and atomics always complete on delivery.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Level {
    /// Its buffer is free again. It still arrives unless a peer fails.
    #[default]
    Inject,
    /// The peer's endpoint has it, so it arrives whatever happens here.
    Transmit,
    /// The peer has taken it in: to a receive if one was posted, or else as an unexpected message.
    /// It differs from `Transmit` only on shared memory, where that needs no poll by the peer.
    Arrival,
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
            Level::Arrival => OpFlags::ARRIVAL,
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
    /// It fails as [`Fenced`](cambric_hal::Error::Fenced) if one of those does, or has failed and
    /// its completion has not been taken. A deferred one counts from when it is triggered.
    #[inline]
    pub const fn fence(self) -> Self {
        self.with(OpFlags::FENCE)
    }

    /// Another post follows, so the device may batch them. The next poll flushes, as does a wait
    /// that finds nothing ready.
    #[inline]
    pub const fn more(self) -> Self {
        self.with(OpFlags::MORE)
    }

    /// Ends the operation with [`TimedOut`](cambric_hal::Error::TimedOut) if it has not finished
    /// by then. A write or atomic that times out may still take effect. A receive that has
    /// matched a message goes on, so that the message is not lost.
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

    /// The flags that a record starts with. [`arm`](super::Operations::arm) adds the others.
    #[inline]
    pub(crate) fn record_flags(&self) -> OpFlags {
        self.flags.difference(OpFlags::DEADLINE | OpFlags::DEFERRED)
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
