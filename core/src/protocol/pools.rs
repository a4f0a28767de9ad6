//! The tables that a domain's endpoints and connections share.

use cambric_hal::{Instant, Keyed, MemorySource};

use super::control::ControlPacket;
use super::flow::Budgets;
use super::transfer::Transfers;
use crate::address::AddressBook;
use crate::event::EventQueues;
use crate::features::FAST_PATHS;
use crate::hint::likely;
use crate::limits::{Limits, chunks_in, spare};
use crate::matching::{Arrivals, MatchIndex, Store};
use crate::memory::{Bounce, Regions, Watcher};
use crate::operation::Operations;
use crate::storage::{Link, List, Pool, PoolConfig, Slab, Supply, Table};

/// What a poll has to do besides reading its devices.
#[derive(Debug, Default)]
pub(crate) struct Agenda {
    /// When there next is anything.
    pub(crate) due: Instant,
    /// Whether this poll has brought a packet.
    pub(crate) has_packets: bool,
    /// Whether anything may be waiting on a peer.
    pub(crate) wants_tick: bool,
    /// Something waits for room for a piece, so nothing newer may take it.
    pub(super) wants_pieces: bool,
    /// Whether a connection has joined a schedule since this was last cleared.
    pub(crate) has_scheduled: bool,
}

impl Agenda {
    /// A send stores as little as it can, since its stores queue behind those to its peer's lines.
    #[inline]
    pub(crate) fn want_tick(&mut self) {
        if !(FAST_PATHS && likely(self.wants_tick)) {
            self.wants_tick = true;
        }
    }

    /// Makes this poll, or else the next, look at everything.
    #[inline]
    pub(crate) fn hurry(&mut self) {
        self.due = Instant::ZERO;
    }
}

pub(crate) struct Pools {
    pub(crate) ops: Operations,
    pub(crate) book: AddressBook,
    pub(crate) now: Instant,
    pub(crate) agenda: Agenda,
    pub(crate) limits: Limits,
    pub(crate) transfers: Transfers,
    pub(crate) arrivals: Arrivals,
    pub(super) index: MatchIndex,
    /// Payloads of arrivals, under credit.
    pub(crate) payloads: Store,
    /// Payloads that no credit covers.
    pub(super) scratch: Store,
    /// Copies of injects that could not leave at once.
    pub(crate) staging: Pool,
    pub(super) bounce: Bounce,
    pub(crate) regions: Regions,
    pub(crate) events: EventQueues,
    pub(super) control: Slab<ControlPacket>,
    pub(super) budgets: Budgets,
    /// Each connection's place on its endpoint's schedule.
    pub(super) schedule_links: Table<Link>,
    /// The connections whose peers wait for credit.
    pub(super) starved: List,
    pub(super) starved_links: Table<Link>,
    pub(crate) source: &'static dyn MemorySource,
    pub(crate) watcher: Option<&'static dyn Watcher>,
}

const fn staging_config(limits: &Limits) -> PoolConfig {
    let per_region = if limits.injects < 16 { limits.injects } else { 16 };
    PoolConfig::new(
        limits.inject_bytes as usize,
        per_region,
        limits.injects.saturating_add(spare(limits.injects)),
    )
}

impl Pools {
    pub(super) const fn footprint(limits: &Limits) -> usize {
        Operations::footprint(limits)
            .saturating_add(AddressBook::footprint(limits))
            .saturating_add(Transfers::footprint(limits))
            .saturating_add(Arrivals::footprint(limits.arrivals()))
            .saturating_add(MatchIndex::footprint(limits))
            .saturating_add(Store::footprint(limits.all_chunks()))
            .saturating_add(Store::footprint(chunks_in(limits.scratch_bytes)))
            .saturating_add(staging_config(limits).footprint())
            .saturating_add(Bounce::footprint(limits.bounce_bytes))
            .saturating_add(Regions::footprint(limits.regions))
            .saturating_add(EventQueues::footprint(limits))
            .saturating_add(Slab::<ControlPacket>::footprint(limits.control_packets()))
            .saturating_add(Table::<Link>::footprint(limits.peers as usize).saturating_mul(2))
    }

    /// The limits have been checked.
    pub(super) fn reserve(supply: &mut Supply, limits: &Limits, secret: &Keyed) -> Self {
        let seed = secret.hash(b"tables");
        let keys = Keyed::new(secret.derive(b'k'));
        Self {
            ops: Operations::reserve(supply, limits),
            book: AddressBook::reserve(supply, limits, seed),
            now: Instant::ZERO,
            agenda: Agenda::default(),
            limits: *limits,
            transfers: Transfers::reserve(supply, limits, seed),
            arrivals: Arrivals::reserve(supply, limits.arrivals(), seed),
            index: MatchIndex::reserve(supply, limits),
            payloads: Store::reserve(supply, limits.all_chunks()),
            scratch: Store::reserve(supply, chunks_in(limits.scratch_bytes)),
            staging: Pool::reserve(supply, staging_config(limits), ()),
            bounce: Bounce::reserve(supply, limits.bounce_bytes),
            regions: Regions::reserve(supply, limits.regions, keys),
            events: EventQueues::reserve(supply, limits),
            control: Slab::reserve(supply, limits.control_packets()),
            budgets: Budgets::new(limits),
            schedule_links: Table::reserve(supply, limits.peers as usize),
            starved: List::new(),
            starved_links: Table::reserve(supply, limits.peers as usize),
            source: supply.source,
            watcher: None,
        }
    }
}
