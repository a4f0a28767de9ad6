//! One endpoint's posted receives and unexpected messages. It knows no connection.

use super::posted::{Posted, PostedIndex};
use super::unexpected::{Unexpected, UnexpectedIndex};
use super::{Arrival, Class, Filter, Standing};
use crate::features::FAST_PATHS;
use crate::handles::{ArrivalId, ContactId, OpId};
use crate::hint::likely;
use crate::limits::Limits;
use crate::operation::{Op, Place};
use crate::storage::{List, Slab, Supply, mix};

/// The indices that a domain's matchers share.
pub(crate) struct MatchIndex {
    posted: PostedIndex,
    unexpected: UnexpectedIndex,
}

impl MatchIndex {
    pub(crate) const fn footprint(limits: &Limits) -> usize {
        let unexpected = UnexpectedIndex::footprint(limits.arrivals());
        PostedIndex::footprint(limits.operations()).saturating_add(unexpected)
    }

    pub(crate) fn reserve(supply: &mut Supply, limits: &Limits) -> Self {
        Self {
            posted: PostedIndex::reserve(supply, limits.operations()),
            unexpected: UnexpectedIndex::reserve(supply, limits.arrivals()),
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Matcher {
    posted: [Posted; Class::COUNT],
    unexpected: [Unexpected; Class::COUNT],
    claimed: List,
    /// Immediates that wait for room for their completions.
    backlogged: List,
}

impl Matcher {
    pub(crate) fn seed(&mut self, seed: u64) {
        for class in (0..Class::COUNT).filter(|_| FAST_PATHS) {
            self.posted[class].seed = mix(seed, class as u64);
            self.unexpected[class].seed = mix(seed, class as u64);
        }
    }

    pub(crate) fn comparisons(&self) -> u64 {
        let posted = self.posted.iter().map(|queue| queue.comparisons);
        posted.chain(self.unexpected.iter().map(|queue| queue.comparisons)).sum()
    }

    pub(crate) fn post(&mut self, ops: &mut Slab<Op>, class: Class, op: OpId) {
        self.prepare(&mut ops[op], class);
        self.append(ops, class, op);
    }

    /// The first half of a post, for a caller that has the record at hand.
    #[inline]
    pub(crate) fn prepare(&self, record: &mut Op, class: Class) {
        record.place = Place::Posted;
        record.link = self.posted[class as usize].list.back_link();
    }

    #[inline]
    pub(crate) fn append(&mut self, ops: &mut Slab<Op>, class: Class, op: OpId) {
        self.posted[class as usize].list.append(ops, op.0);
    }

    /// The oldest receive of a class, or none.
    #[inline]
    pub(crate) fn first_posted(&self, class: Class) -> OpId {
        OpId(self.posted[class as usize].list.front_or_none())
    }

    /// Takes out the receives before this one, which are in no index.
    #[inline]
    pub(crate) fn pass_to(&mut self, class: Class, op: OpId) {
        self.posted[class as usize].list.advance(op.0);
    }

    #[inline]
    pub(crate) fn has_unexpected(&self, class: Class) -> bool {
        !self.unexpected[class as usize].list.is_empty()
    }

    /// The oldest receive that accepts a message, which follows this many `packets`.
    #[inline]
    pub(crate) fn find_posted(
        &mut self,
        ops: &mut Slab<Op>,
        index: &mut MatchIndex,
        class: Class,
        tag: u64,
        source: ContactId,
        packets: u64,
    ) -> Option<OpId> {
        self.posted[class as usize].find(ops, &mut index.posted, tag, source, packets).map(OpId)
    }

    #[inline]
    pub(crate) fn unpost(
        &mut self,
        ops: &mut Slab<Op>,
        index: &mut MatchIndex,
        class: Class,
        op: OpId,
    ) {
        ops[op].place = Place::Active;
        self.posted[class as usize].remove(ops, &mut index.posted, op);
    }

    /// A receive that is directed at `source`, and for which `wanted` holds.
    pub(crate) fn find_directed(
        &mut self,
        ops: &mut Slab<Op>,
        index: &mut MatchIndex,
        source: ContactId,
        wanted: impl Fn(&Op) -> bool,
    ) -> Option<OpId> {
        let mut queues = self.posted.iter_mut();
        queues.find_map(|queue| queue.find_directed(ops, &mut index.posted, source, &wanted))
    }

    /// The receive after this one, or with `None` the first. It serves loops that finish them.
    pub(crate) fn next_posted(&self, ops: &Slab<Op>, after: Option<OpId>) -> Option<OpId> {
        let beside = after.and_then(|op| ops[op].link.next());
        let later = &self.posted[after.map_or(0, |op| Class::of(&ops[op]) as usize + 1)..];
        beside.or_else(|| later.iter().find_map(|queue| queue.list.front())).map(OpId)
    }

    /// Directs at the second source the receives for which `wanted` holds, all from the first.
    pub(crate) fn redirect(
        &mut self,
        ops: &mut Slab<Op>,
        index: &mut MatchIndex,
        sources: [ContactId; 2],
        wanted: impl Fn(&Op) -> bool,
    ) {
        for queue in &mut self.posted {
            queue.redirect(ops, &mut index.posted, sources, &wanted);
        }
    }

    /// The oldest unexpected message that `wanted` accepts.
    #[inline]
    pub(crate) fn find_unexpected(
        &mut self,
        arrivals: &mut Slab<Arrival>,
        index: &mut MatchIndex,
        class: Class,
        wanted: Filter,
    ) -> Option<ArrivalId> {
        self.unexpected[class as usize].find(arrivals, &mut index.unexpected, wanted)
    }

    pub(crate) fn newest_unexpected(&self, class: Class) -> Option<ArrivalId> {
        self.unexpected[class as usize].list.back().map(ArrivalId)
    }

    #[inline]
    fn list(&mut self, standing: Standing, class: Class) -> Option<&mut List> {
        match standing {
            Standing::Unlisted => None,
            Standing::Unexpected => Some(&mut self.unexpected[class as usize].list),
            Standing::Claimed => Some(&mut self.claimed),
            Standing::Backlogged => Some(&mut self.backlogged),
        }
    }

    /// Lists an arrival that is on no list.
    #[inline]
    pub(crate) fn keep(
        &mut self,
        arrivals: &mut Slab<Arrival>,
        arrival: ArrivalId,
        standing: Standing,
    ) {
        let record = &mut arrivals[arrival];
        record.standing = standing;
        if let Some(list) = self.list(standing, record.class) {
            record.link = list.back_link();
            list.append(arrivals, arrival.0);
        }
    }

    /// Takes an arrival off whichever list it is on.
    #[inline]
    pub(crate) fn unlist(
        &mut self,
        arrivals: &mut Slab<Arrival>,
        index: &mut MatchIndex,
        arrival: ArrivalId,
    ) {
        let record = &mut arrivals[arrival];
        let (class, standing) = (record.class, core::mem::take(&mut record.standing));
        if likely(standing == Standing::Unexpected) {
            self.unexpected[class as usize].remove(arrivals, &mut index.unexpected, arrival);
        } else if let Some(list) = self.list(standing, class) {
            list.unlink(arrivals, arrival.0);
        }
    }

    pub(crate) fn first_backlogged(&self) -> Option<ArrivalId> {
        self.backlogged.front().map(ArrivalId)
    }

    /// The first arrival on each list.
    pub(crate) fn fronts(&self) -> impl Iterator<Item = ArrivalId> {
        let lists = self.unexpected.iter().map(|queue| &queue.list);
        lists.chain([&self.claimed, &self.backlogged]).filter_map(List::front).map(ArrivalId)
    }
}
