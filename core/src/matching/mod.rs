//! Pairs receives with messages, the oldest eligible always winning.
//!
//! Both queues are lists in age order. Traffic that comes roughly in the order posted is found by a
//! scan, and never hashes. Only when scans grow long is the list indexed, each entry once, so exact
//! and masked matches take constant time.

mod arrival;
mod matcher;
mod posted;
mod store;
mod unexpected;

pub(crate) use arrival::{Arrival, Arrivals, ByConnection, Content, Origin, Standing};
pub(crate) use matcher::{MatchIndex, Matcher};
pub(crate) use store::{FREE_BYTES, Store, Stored, chunks_for};

use crate::features::BULK;
use crate::handles::{ContactId, Peer};
use crate::operation::{Op, OpFlags, OperationKind};
use crate::storage::mix;

/// What is matched only with its own sort, in queues of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Class {
    #[default]
    Untagged,
    Tagged,
    Immediates,
}

impl Class {
    /// How many have queues. Nothing counts immediates without the `bulk` feature.
    pub(crate) const COUNT: usize = if BULK { 3 } else { 2 };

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
        Self { tag, ignore: 0, source: Peer::NONE, class: Class::Tagged }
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
        let source = source.unwrap_or(Peer::NONE);
        Self { source, class: Class::Immediates, ..Self::tag(data.into()) }
    }

    /// The flags of a receive that asks for this.
    #[inline]
    pub(crate) fn flags(&self) -> OpFlags {
        if self.class == Class::Tagged { OpFlags::TAGGED } else { OpFlags::empty() }
    }

    /// Whether it takes a message with this tag whose sender has this handle.
    pub fn matches(&self, tag: Option<u64>, from: Peer) -> bool {
        self.class == Class::of_message(tag)
            && (self.tag ^ tag.unwrap_or(0)) & !self.ignore == 0
            && self.source().is_none_or(|source| source == from)
    }

    /// The tag that it was made with, unless it takes untagged messages.
    pub fn tag_value(&self) -> Option<u64> {
        (self.class == Class::Tagged).then_some(self.tag)
    }

    /// The bits of the tag that it leaves out of the comparison.
    pub fn ignored_bits(&self) -> u64 {
        self.ignore
    }

    /// The one peer that it takes messages from, if it names one.
    #[inline]
    pub fn source(&self) -> Option<Peer> {
        self.source.some()
    }
}

/// A [`Match`] whose source, if it has one, is a process rather than one of its names.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Filter {
    pub(crate) tag: u64,
    pub(crate) ignore: u64,
    pub(crate) source: ContactId,
}

impl Filter {
    /// What a receive asks for.
    #[inline]
    pub(crate) fn of(op: &Op) -> Self {
        Self { tag: op.tag, ignore: op.ignore, source: op.source }
    }

    /// An untagged message counts as having tag 0.
    #[inline]
    pub(crate) fn accepts(self, tag: u64, source: ContactId) -> bool {
        (self.tag ^ tag) & !self.ignore == 0
            && (self.source == ContactId::NONE || self.source == source)
    }

    fn mask(self) -> Mask {
        Mask { ignore: self.ignore, directed: self.source != ContactId::NONE }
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
    fn hash(self, seed: u64, tag: u64, source: ContactId) -> u64 {
        let source = if self.directed { source.0.into() } else { 0 };
        mix(mix(seed ^ self.ignore, tag & !self.ignore), source)
    }
}
