//! What a call says of an operation, other than its memory and its peer.

use std::collections::BTreeSet;
use std::sync::Mutex;

use cambric::{Error, Level, Match, Options};

use crate::abi::*;
use crate::buffers::{HOST, Memory};
use crate::status::Errno;
use crate::sync::lock;

// libfabric leaves the top four flags to providers. An endpoint adds these to its callers'.
/// The router reports the operation, not the engine.
pub(crate) const ROUTED: u64 = 1 << 63;
/// A receive goes to a shared context.
pub(crate) const SHARED: u64 = 1 << 62;
/// Descriptors say what kind of memory a buffer is. Otherwise they may be anything.
pub(crate) const USES_DESCRIPTORS: u64 = 1 << 61;

#[derive(Clone, Copy)]
pub(crate) struct Post {
    pub(crate) flags: u64,
    pub(crate) context: Void,
    pub(crate) data: Option<u64>,
    /// That of its only part.
    pub(crate) descriptor: Void,
    /// The deferred work that it is, or null.
    pub(crate) work: Ptr<fi_deferred_work>,
}

impl Post {
    pub(crate) fn new(flags: u64, context: Void) -> Self {
        Self { flags, context, data: None, descriptor: Ptr::NULL, work: Ptr::NULL }
    }

    /// One that asks for nothing but its completion.
    pub(crate) fn plain(context: Void) -> Self {
        Self::new(FI_COMPLETION, context)
    }

    pub(crate) fn with_data(self, data: Option<u64>) -> Self {
        Self { data, ..self }
    }

    pub(crate) fn with_descriptor(self, descriptor: Void) -> Self {
        Self { descriptor, ..self }
    }

    #[inline]
    pub(crate) fn with_descriptors(self, list: Ptr<Void>, count: usize) -> Self {
        let first = (count == 1).then(|| list.get().copied());
        self.with_descriptor(first.flatten().unwrap_or(Ptr::NULL))
    }

    /// Whether it has any of these flags.
    pub(crate) fn has(self, flags: u64) -> bool {
        self.flags & flags != 0
    }

    pub(crate) fn memory(self) -> &'static Memory {
        if self.has(USES_DESCRIPTORS) {
            self.descriptor.cast().get().unwrap_or(&HOST)
        } else {
            Memory::described_by(self.descriptor)
        }
    }

    #[inline]
    pub(crate) fn options(self) -> Options {
        let options = Options::new().context(self.context.address() as u64);
        let mut options = self.data.map_or(options, |data| options.data(data));
        options = options.level(self.level());
        options = if self.has(FI_COMPLETION | ROUTED) { options } else { options.quiet() };
        options = if self.has(FI_FENCE) { options.fence() } else { options };
        if self.has(FI_MORE) { options.more() } else { options }
    }

    /// libfabric's delivery is to the peer's endpoint. Its match is into a receive.
    fn level(self) -> Level {
        match () {
            _ if self.has(FI_COMMIT_COMPLETE) => Level::Commit,
            _ if self.has(FI_MATCH_COMPLETE) => Level::Delivery,
            _ if self.has(FI_DELIVERY_COMPLETE) => Level::Arrival,
            _ if self.has(FI_TRANSMIT_COMPLETE) => Level::Transmit,
            _ => Level::Inject,
        }
    }
}

/// The messages that a receive takes.
#[derive(Clone, Copy)]
pub(crate) struct Pattern {
    /// An `fi_addr_t`, or `FI_ADDR_UNSPEC`.
    pub(crate) from: u64,
    pub(crate) tag: Option<u64>,
    pub(crate) ignore: u64,
}

impl Pattern {
    /// The engine's form of it, for any sender.
    pub(crate) fn of_anyone(self) -> Match {
        self.tag.map_or(Match::untagged(), |tag| Match::tag(tag).ignoring(self.ignore))
    }

    pub(super) fn accepts_tag(self, tag: Option<u64>) -> bool {
        let heeded = |tag: Option<u64>| tag.map(|tag| tag | self.ignore);
        heeded(self.tag) == heeded(tag)
    }
}

/// How the engine refuses an inject in the ordinary course of things. Its other names are limits.
pub(crate) const NOT_AT_ONCE: Error = Error::Busy("room to send at once");

/// Answers a post that the engine has refused.
#[cold]
pub(crate) fn refusal(core: &mut cambric::Domain, error: Error) -> Errno {
    static REPORTED: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    // This flushes what came with FI_MORE, and some callers try again without polling.
    core.poll();
    if let Error::Busy(what) = error
        && error != NOT_AT_ONCE
        && lock(&REPORTED).insert(what)
    {
        log::warn!(
            "the limit on {what} is reached: `fi_info -e` lists the FI_CAMBRIC_MAX_ settings"
        );
    }
    error.into()
}
