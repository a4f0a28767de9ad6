//! Reports operations whose queue or counter the engine cannot know.
//!
//! The engine has one queue and one counter for each side of an endpoint. A scalable endpoint has
//! them for each context, and deferred work for each operation. Such an endpoint completes into a
//! queue of the router's, and each of its operations has a ticket that says where it goes from there.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use cambric::{Completion, CompletionQueue, Count, Counter, Error, Operation, OperationKind, Peer};

use super::entry::Entry;
use super::post::Pattern;
use super::queue::Queue;
use crate::abi::*;
use crate::status::{Errno, Result};

/// The bits of a tag that are left to the caller of a scalable endpoint.
pub(crate) const TAG_BITS: u32 = 56;
pub(crate) const MAX_LANES: usize = 1 << (u64::BITS - TAG_BITS - 1);
const TAG_MASK: u64 = (1 << TAG_BITS) - 1;
const UNTAGGED: u64 = 1 << TAG_BITS;

/// One of a scalable endpoint's receive contexts. Its number travels in the top byte of a message's
/// tag, and in the top half of a write's data. The first is addressed as any endpoint is.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Lane(pub(crate) u8);

impl Lane {
    pub(crate) fn tag(self, tag: Option<u64>) -> Result<Option<u64>> {
        if tag.is_some_and(|tag| tag > TAG_MASK) {
            return Err(Errno::INVALID.because("a tag has bits outside mem_tag_format"));
        }
        let lane = u64::from(self.0) << (TAG_BITS + 1);
        Ok(if lane == 0 { tag } else { Some(lane | tag.unwrap_or(UNTAGGED)) })
    }

    pub(crate) fn pattern(self, pattern: Pattern) -> Result<Pattern> {
        let tag = self.tag(pattern.tag.map(|tag| tag & (TAG_MASK | !pattern.ignore)))?;
        Ok(Pattern { tag, ignore: pattern.ignore & TAG_MASK, ..pattern })
    }

    pub(crate) fn write_data(self, data: u64) -> u64 {
        u64::from(self.0) << u32::BITS | u64::from(data as u32)
    }

    /// Takes the lane back out of an entry.
    pub(crate) fn strip(fields: &mut fi_cq_tagged_entry) -> Self {
        if fields.flags & FI_REMOTE_WRITE != 0 {
            let lane = Self((fields.data >> u32::BITS) as u8);
            fields.data &= u64::from(u32::MAX);
            return lane;
        }
        if fields.flags & FI_TAGGED != 0 && fields.tag & UNTAGGED != 0 {
            fields.flags ^= FI_TAGGED | FI_MSG;
        }
        let lane = Self((fields.tag >> (TAG_BITS + 1)) as u8);
        fields.tag &= TAG_MASK;
        lane
    }
}

/// Where an operation is reported.
#[derive(Clone, Default)]
pub(crate) struct Ticket {
    /// The endpoint or context that posted it.
    pub(crate) owner: u64,
    pub(crate) queue: Option<Arc<Queue>>,
    /// Whether success brings an entry.
    pub(crate) wants_entry: bool,
    pub(crate) counters: [Option<Counter>; 2],
    /// The peer to which nothing else may be posted until it has finished.
    pub(crate) blocks: Option<Peer>,
    /// It is a shared context's, which wants its buffer back even if the endpoint closes.
    pub(crate) is_shared: bool,
}

impl Ticket {
    pub(crate) fn report(&self, core: &mut cambric::Domain, entry: Entry) {
        let is_release = entry.fields.flags == FI_MULTI_RECV;
        let has_failed = entry.failure.is_some();
        if !is_release {
            self.count(core, has_failed);
        }
        if let Some(queue) = &self.queue
            && (self.wants_entry || has_failed || is_release)
        {
            queue.keep(entry);
        }
    }

    pub(crate) fn count(&self, core: &mut cambric::Domain, has_failed: bool) {
        let more = Count { successes: (!has_failed).into(), errors: has_failed.into() };
        for &counter in self.counters.iter().flatten() {
            // One that has been closed has nobody to tell.
            let _ = core.add_count(counter, more);
        }
    }
}

/// The operations of one of the engine's endpoints.
#[derive(Default)]
pub(crate) struct Route {
    has_lanes: bool,
    /// The size of its messages' prefix, which a receive's length includes.
    prefix: usize,
    tickets: HashMap<Operation, Ticket>,
    blocked: HashSet<Peer>,
    /// For peers' immediates, with the owner of each.
    receive_queues: HashMap<Lane, (u64, Arc<Queue>)>,
    /// Immediates for receive contexts that are not enabled.
    early: Vec<(Lane, Entry)>,
    /// By owner. The first takes the failures of injects, which have no ticket.
    send_queues: BTreeMap<u64, Arc<Queue>>,
}

impl Route {
    pub(crate) fn add_sender(&mut self, owner: u64, queue: Arc<Queue>) {
        self.send_queues.insert(owner, queue);
    }

    pub(crate) fn add_receiver(&mut self, owner: u64, lane: Lane, queue: Arc<Queue>) {
        self.early.extract_if(.., |(to, _)| *to == lane).for_each(|(_, entry)| queue.keep(entry));
        self.receive_queues.insert(lane, (owner, queue));
    }

    pub(crate) fn track(&mut self, operation: Operation, ticket: Ticket) {
        self.blocked.extend(ticket.blocks);
        self.tickets.insert(operation, ticket);
    }

    pub(crate) fn is_blocked(&self, peer: Peer) -> bool {
        self.blocked.contains(&peer)
    }

    /// A context's operations that have not been reported.
    pub(crate) fn unfinished(&self, owner: u64) -> impl Iterator<Item = Operation> {
        self.tickets
            .iter()
            .filter(move |(_, it)| it.owner == owner)
            .map(|(&operation, _)| operation)
    }

    /// Has nothing more reported to a context.
    pub(crate) fn leave(&mut self, owner: u64) {
        self.send_queues.remove(&owner);
        self.receive_queues.retain(|_, (other, _)| *other != owner);
        for ticket in self.tickets.values_mut().filter(|it| it.owner == owner) {
            *ticket = Ticket { owner, blocks: ticket.blocks, ..Ticket::default() };
        }
    }

    fn deliver(&mut self, core: &mut cambric::Domain, done: &Completion) {
        let mut entry = Entry::of(core, done);
        let lane = if self.has_lanes { Lane::strip(&mut entry.fields) } else { Lane::default() };
        if done.kind == OperationKind::Receive {
            entry.fields.len += self.prefix;
        }
        let ticket = match done.kind {
            OperationKind::Immediate => return self.deliver_immediate(core, lane, entry),
            // More may come for a multi-receive buffer, and only an entry says where each lies.
            _ if done.offset.is_some() => {
                let buffer = self.tickets.get(&done.operation);
                buffer.map(|it| Ticket { wants_entry: true, ..it.clone() })
            }
            _ => self.tickets.remove(&done.operation),
        };
        let ticket = ticket.unwrap_or_else(|| {
            let queue = self.send_queues.values().next().cloned();
            Ticket { queue, wants_entry: true, ..Ticket::default() }
        });
        if let Some(peer) = ticket.blocks {
            self.blocked.remove(&peer);
        }
        ticket.report(core, entry);
    }

    fn deliver_immediate(&mut self, core: &cambric::Domain, lane: Lane, entry: Entry) {
        if let Some((_, queue)) = self.receive_queues.get(&lane) {
            queue.keep(entry);
        } else if self.early.len() < core.limits().unexpected_messages as usize {
            self.early.push((lane, entry));
        } else {
            log::warn!("remote CQ data is dropped: receive context {} is not enabled", lane.0);
        }
    }
}

#[derive(Default)]
pub(crate) struct Router(HashMap<CompletionQueue, Route>);

impl Router {
    /// Returns the queue to bind the endpoint to, which also names its route.
    pub(crate) fn open(
        &mut self,
        core: &mut cambric::Domain,
        has_lanes: bool,
        prefix: usize,
    ) -> Result<CompletionQueue> {
        let queue = core.open_completion_queue()?;
        self.0.insert(queue, Route { has_lanes, prefix, ..Route::default() });
        Ok(queue)
    }

    pub(crate) fn get(&mut self, queue: CompletionQueue) -> Result<&mut Route> {
        self.0.get_mut(&queue).ok_or(Errno::BAD_STATE)
    }

    /// Reports what a closed endpoint left behind, except its own operations that were cancelled.
    pub(crate) fn close(&mut self, core: &mut cambric::Domain, queue: CompletionQueue) -> Result {
        let mut route = self.0.remove(&queue).ok_or(Errno::BAD_STATE)?;
        while let Some(done) = core.next_completion(queue)? {
            let is_shared = route.tickets.get(&done.operation).is_some_and(|it| it.is_shared);
            if is_shared || done.result != Err(Error::Cancelled) {
                route.deliver(core, &done);
            }
        }
        Ok(core.close_completion_queue(queue)?)
    }

    /// Says whether there was anything to report.
    pub(crate) fn route(&mut self, core: &mut cambric::Domain) -> bool {
        let mut has_routed = false;
        for (&queue, route) in &mut self.0 {
            while let Ok(Some(done)) = core.next_completion(queue) {
                route.deliver(core, &done);
                has_routed = true;
            }
        }
        has_routed
    }
}
