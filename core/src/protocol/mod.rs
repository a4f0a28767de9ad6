//! The protocol engine: one file for each exchange or duty, all extending [`Engine`].
//!
//! A device's poll calls into `inbound`, where nothing can be sent because the device is busy.
//! Handlers only change state and schedule their session; `transmit` then does all the sending.
//! Small messages (`eager`) and small remote accesses (`brief`) have shortcuts past all that.

mod access;
mod atomic;
mod atomic_target;
mod batch;
mod brief;
mod bytes;
mod close;
mod connect;
mod credit;
mod diagnosis;
mod eager;
mod endpoint;
mod failure;
mod handshake;
mod inbound;
mod long_cts;
mod long_read;
mod multi;
mod names;
mod operation;
mod ordering;
mod pin;
mod read;
mod receive;
mod report;
mod roster;
mod send;
mod session;
mod tally;
mod timers;
mod transmit;
mod trigger;
mod write;
mod zero_copy;

use cambric_hal::{Instant, MemorySource};
use siphasher::sip::SipHasher24;

pub(crate) use access::Target;
pub use atomic::Atomic;
pub use batch::{PageMap, Scatter};
pub use diagnosis::{Awaited, Pending};
pub(crate) use eager::Reach;
pub use endpoint::{EndpointKind, EndpointOptions};
pub(crate) use endpoint::{EndpointState, Life, NO_QUEUE, RECEIVE_QUEUE, SEND_QUEUE};
pub use receive::Peeked;
pub(crate) use send::Patience;

use crate::address::AddressBook;
use crate::events::{ByDeadline, CounterState, EventQueues, Op, Ops, QueueState};
use crate::limits::Limits;
use crate::matching::{Arrivals, PostedIndex, Store, UnexpectedIndex};
use crate::memory::{Bounce, Cache, Regions, Watcher};
use crate::storage::{HashIndex, List, Pool, PoolConfig, Slab, Supply};
use brief::FirstAnswer;
use credit::Budgets;
use session::Session;
use transmit::Note;

/// All of a domain's state except its devices.
pub(crate) struct Engine {
    pub(crate) ops: Ops,
    pub(crate) sessions: Slab<Session>,
    pub(crate) book: AddressBook,
    pub(crate) endpoints: Slab<EndpointState>,
    pub(crate) queues: Slab<QueueState>,
    pub(crate) counters: Slab<CounterState>,
    pub(crate) events: EventQueues,
    pub(crate) regions: Regions,

    /// Finds an operation by its session and name.
    names: HashIndex,
    posted_index: PostedIndex,
    pub(crate) arrivals: Arrivals,
    unexpected_index: UnexpectedIndex,
    /// Payloads of arrivals, under credit.
    pub(crate) payloads: Store,
    /// Payloads that no credit covers.
    scratch: Store,
    /// Copies of injects that could not leave at once.
    pub(crate) staging: Pool,
    bounce: Bounce,
    notes: Slab<Note>,
    first_answer: Option<FirstAnswer>,
    budgets: Budgets,
    /// Immediates that wait for room for their completions.
    backlog: List,
    /// Something waits for such room, so nothing newer may take it.
    pieces_wanted: bool,

    pub(crate) now: Instant,
    /// When `run_timers` next has anything to do.
    pub(crate) next_timer: Instant,
    next_tick: Instant,
    /// Whether anything may be waiting on a peer.
    tick_wanted: bool,
    /// Until then some peer is refused, and only a poll can show that its time is up.
    refuses_until: Instant,
    deadlines: List<ByDeadline>,
    /// Deferred operations whose threshold has been reached.
    due: List,

    /// Whether a session has joined a schedule since this was last cleared.
    newly_scheduled: bool,
    /// Whether any endpoint may have something to transmit.
    pub(crate) has_work: bool,
    /// Whether this poll has brought a packet.
    pub(crate) has_packets: bool,
    pub(crate) session_count: u32,
    /// Whether a peer or a post has found no free slot since the last tick.
    lacks_slots: bool,
    /// Where the search for an idle session goes on.
    eviction_hand: u32,
    pub(crate) limits: Limits,
    pub(crate) source: &'static dyn MemorySource,
    pub(crate) watcher: Option<&'static dyn Watcher>,
    secret: SipHasher24,
    draws: u64,
    hash_seed: u64,
}

const fn staging_config(limits: &Limits) -> PoolConfig {
    let per_region = if limits.injects < 16 { limits.injects } else { 16 };
    PoolConfig::new(limits.inject_bytes as usize, per_region, limits.injects)
}

impl Engine {
    /// The most bytes taken from the memory source, with every endpoint open and one table of
    /// addresses.
    pub(crate) const fn footprint(limits: &Limits) -> usize {
        let parts = [
            Slab::<Op>::footprint(limits.operations()),
            HashIndex::footprint(limits.operations()).saturating_mul(2),
            Slab::<Session>::footprint(limits.peers),
            AddressBook::footprint(limits),
            Slab::<EndpointState>::footprint(limits.endpoints),
            Cache::footprint(limits.cached_registrations).saturating_mul(limits.endpoints as usize),
            Slab::<QueueState>::footprint(limits.queues),
            Slab::<CounterState>::footprint(limits.queues),
            EventQueues::footprint(limits),
            Regions::footprint(limits.regions),
            Arrivals::footprint(limits.arrivals()),
            UnexpectedIndex::footprint(limits.arrivals()),
            Store::footprint(limits.unexpected_bytes),
            Store::footprint(limits.scratch_bytes),
            staging_config(limits).footprint(),
            Bounce::footprint(limits.bounce_bytes),
            Slab::<Note>::footprint(limits.notes()),
        ];
        let (mut total, mut rest) = (0usize, parts.as_slice());
        while let [part, others @ ..] = rest {
            (total, rest) = (total.saturating_add(*part), others);
        }
        total
    }

    /// The limits have been checked.
    pub(crate) fn reserve(supply: &mut Supply, limits: &Limits, seed: u128) -> Self {
        let secret = SipHasher24::new_with_key(&seed.to_le_bytes());
        let hash_seed = secret.hash(b"tables");
        let key_secret = SipHasher24::new_with_keys(secret.hash(b"keys 0"), secret.hash(b"keys 1"));
        Self {
            ops: Ops::reserve(supply, limits),
            sessions: Slab::reserve(supply, limits.peers),
            book: AddressBook::reserve(supply, limits, hash_seed),
            endpoints: Slab::reserve(supply, limits.endpoints),
            queues: Slab::reserve(supply, limits.queues),
            counters: Slab::reserve(supply, limits.queues),
            events: EventQueues::reserve(supply, limits),
            regions: Regions::reserve(supply, limits.regions, key_secret),
            names: HashIndex::reserve(supply, limits.operations()),
            posted_index: PostedIndex::reserve(supply, limits.operations()),
            arrivals: Arrivals::reserve(supply, limits.arrivals(), hash_seed),
            unexpected_index: UnexpectedIndex::reserve(supply, limits.arrivals()),
            payloads: Store::reserve(supply, limits.unexpected_bytes),
            scratch: Store::reserve(supply, limits.scratch_bytes),
            staging: Pool::reserve(supply, staging_config(limits), ()),
            bounce: Bounce::reserve(supply, limits.bounce_bytes),
            notes: Slab::reserve(supply, limits.notes()),
            first_answer: None,
            budgets: Budgets::new(limits),
            backlog: List::new(),
            pieces_wanted: false,
            now: Instant::ZERO,
            next_timer: Instant::ZERO,
            next_tick: Instant::ZERO,
            tick_wanted: false,
            refuses_until: Instant::ZERO,
            deadlines: List::new(),
            due: List::new(),
            newly_scheduled: false,
            has_work: false,
            has_packets: false,
            session_count: 0,
            lacks_slots: false,
            eviction_hand: 0,
            limits: *limits,
            source: supply.source,
            watcher: None,
            secret,
            draws: 0,
            hash_seed,
        }
    }

    /// A number that peers cannot predict.
    fn draw(&mut self) -> u64 {
        self.draws += 1;
        self.secret.hash(&self.draws.to_le_bytes())
    }
}
