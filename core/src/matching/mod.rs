//! Pairs receives with messages, the oldest eligible always winning.
//!
//! Both queues are lists in age order. Traffic that comes in the order posted matches near the
//! front and never hashes. Only when that fails is the list indexed, each entry once, so exact and
//! masked matches take constant time.

mod arrival;
mod posted;
mod store;
mod unexpected;

pub(crate) use arrival::{Arrival, Arrivals, BySession, Content, Standing};
pub(crate) use posted::{Posted, PostedIndex};
pub(crate) use store::{FREE_BYTES, Store, Stored, chunks_for};
pub(crate) use unexpected::{Unexpected, UnexpectedIndex};

use crate::events::{Op, OpFlags, OperationKind};
use crate::handles::Peer;
use crate::storage::{Handle, mix};

/// How many entries are tried in order before an index is used.
const FRONT: usize = 4;
const ANYONE: Peer = Peer(Handle::NONE);

/// What is matched only with its own sort, in queues of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Class {
    Untagged,
    Tagged,
    Immediates,
}

impl Class {
    pub(crate) const COUNT: usize = 3;

    #[inline]
    pub(crate) fn of_message(tag: Option<u64>) -> Self {
        if tag.is_some() { Self::Tagged } else { Self::Untagged }
    }

    #[inline]
    pub(crate) fn of(op: &Op) -> Self {
        match (op.has(OpFlags::TAGGED), op.kind) {
            (true, _) => Self::Tagged,
            (_, OperationKind::Tally) => Self::Immediates,
            _ => Self::Untagged,
        }
    }
}

/// Which messages a receive takes.
///
/// ```
/// # use cambric_core::Match;
/// let low_byte_is_seven = Match::tag(7).ignoring(!0xff);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Match {
    pub(crate) tag: u64,
    pub(crate) ignore: u64,
    pub(crate) source: Peer,
    pub(crate) class: Class,
}

impl Match {
    /// Untagged messages, from anyone.
    #[inline]
    pub const fn untagged() -> Self {
        Self { class: Class::Untagged, ..Self::tag(0) }
    }

    /// Messages with this tag, from anyone.
    #[inline]
    pub const fn tag(tag: u64) -> Self {
        Self { tag, ignore: 0, source: ANYONE, class: Class::Tagged }
    }

    /// Messages with any tag, from anyone.
    #[inline]
    pub const fn any_tag() -> Self {
        Self::tag(0).ignoring(u64::MAX)
    }

    /// Leaves these bits of the tag out of the comparison.
    #[inline]
    pub const fn ignoring(self, bits: u64) -> Self {
        Self { ignore: bits, ..self }
    }

    /// Only from this peer.
    #[inline]
    pub const fn from(self, peer: Peer) -> Self {
        Self { source: peer, ..self }
    }

    pub(crate) fn immediate(data: u32, source: Option<Peer>) -> Self {
        let source = source.unwrap_or(ANYONE);
        Self { source, class: Class::Immediates, ..Self::tag(data.into()) }
    }

    /// The flags of a receive that asks for this.
    #[inline]
    pub(crate) fn flags(&self) -> OpFlags {
        if self.class == Class::Tagged { OpFlags::TAGGED } else { OpFlags::empty() }
    }

    /// What a posted receive asks for.
    #[inline]
    pub(crate) fn of(op: &Op) -> Self {
        Self { tag: op.tag, ignore: op.ignore, source: op.peer, class: Class::of(op) }
    }

    /// Whether it takes a message with this tag from this peer.
    pub fn matches(&self, tag: Option<u64>, from: Peer) -> bool {
        self.class == Class::of_message(tag) && self.accepts(tag.unwrap_or(0), from)
    }

    /// The one peer that it takes messages from, if it names one.
    #[inline]
    pub fn source(&self) -> Option<Peer> {
        Some(self.source).filter(|&source| source != ANYONE)
    }

    /// An untagged message counts as having tag 0.
    #[inline]
    pub(crate) fn accepts(&self, tag: u64, source: Peer) -> bool {
        (self.tag ^ tag) & !self.ignore == 0 && (self.source == ANYONE || self.source == source)
    }

    fn mask(&self) -> Mask {
        Mask { ignore: self.ignore, directed: self.source != ANYONE }
    }
}

/// The parts of a message that a receive looks at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Mask {
    ignore: u64,
    directed: bool,
}

impl Mask {
    /// Equal for a receive with this mask and every message that it accepts.
    #[inline]
    fn hash(self, seed: u64, tag: u64, source: Peer) -> u64 {
        let source = if self.directed { source.to_bits() } else { 0 };
        mix(mix(seed ^ self.ignore, tag & !self.ignore), source)
    }
}
