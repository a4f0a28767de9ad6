//! Seeing what is stuck.

use std::fmt;
use std::ops::Deref;

use cambric_core::{
    Address, Awaited, EarlyImmediates, Instant, Match, Operation, OperationKind, Peeked, Peer,
    Pending,
};
use foldhash::HashMap;

use super::Node;
use super::driver::Client;
use super::state::State;
use crate::clock;

/// An operation of a node that has not finished. It dereferences to its [`Pending`], and prints as
/// a line that says what it waits for, and how long it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unfinished {
    /// The operation or, if it has a purpose, its step that is under way.
    pub pending: Pending,
    /// What it was posted as, if a domain has no such operation.
    pub purpose: Option<Purpose>,
    /// Its peer's address.
    pub address: Option<Address>,
}

/// An operation that a node builds from those of its domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Purpose {
    /// [`Node::call`].
    Call,
    /// [`Request::body`](super::Request::body).
    Body,
    /// [`Request::reply`](super::Request::reply).
    Reply,
    /// [`Node::read_lease`], of this many pages.
    ReadLease(usize),
    /// [`Node::write_lease`], of this many pages.
    WriteLease(usize),
}

/// An operation as its user asked for it. The engine may know it otherwise, or not yet.
#[derive(Clone, Copy)]
pub(super) struct Intent {
    pub(super) kind: OperationKind,
    pub(super) peer: Option<Peer>,
    pub(super) tag: Option<u64>,
    pub(super) ignored_bits: u64,
    pub(super) purpose: Option<Purpose>,
    pub(super) since: Instant,
}

impl Intent {
    pub(super) fn new(kind: OperationKind, peer: impl Into<Option<Peer>>) -> Self {
        Self {
            kind,
            peer: peer.into(),
            tag: None,
            ignored_bits: 0,
            purpose: None,
            since: clock::coarse(),
        }
    }

    pub(super) fn receive(wanted: Match, since: Instant) -> Self {
        let (peer, tag, ignored_bits) =
            (wanted.source(), wanted.tag_value(), wanted.ignored_bits());
        Self { kind: OperationKind::Receive, peer, tag, ignored_bits, purpose: None, since }
    }

    pub(super) fn tagged(self, tag: impl Into<u64>) -> Self {
        Self { tag: Some(tag.into()), ..self }
    }

    pub(super) fn serving(self, purpose: Purpose) -> Self {
        Self { purpose: Some(purpose), ..self }
    }
}

impl Node {
    /// The unfinished operations: one for each receive that waits, each message that is arriving,
    /// each send, each call and each transfer. One that a limit holds up waits for what an
    /// operation ahead of it does, unless it came by [`post`](Self::post) and so is not known yet.
    pub fn pending(&self) -> Vec<Unfinished> {
        self.hub().lock().map(|state| state.unfinished()).unwrap_or_default()
    }

    /// The messages that await a receive, and then the requests that await a server, each
    /// with the tag of its call.
    pub fn unexpected(&self) -> Vec<Peeked> {
        let Ok(state) = self.hub().lock() else { return Vec::new() };
        let unclaimed = state.driver.domain.unexpected(state.driver.own.endpoint);
        let requests = state.requests.queue.items.iter().map(|it| {
            let mut request = it.letter.envelope;
            (request.tag, request.data) = (Some(it.letter.header.tag.into()), None);
            request
        });
        let messages = state.inbox.backlog.waiting().chain(unclaimed.into_iter().flatten());
        messages.chain(requests).collect()
    }

    /// The immediates that nothing has [expected](Self::expect_immediates) yet.
    pub fn early_immediates(&self) -> Vec<EarlyImmediates> {
        let Ok(state) = self.hub().lock() else { return Vec::new() };
        let early = state.driver.domain.early_immediates(state.driver.own.endpoint);
        early.into_iter().flatten().collect()
    }
}

impl State {
    fn unfinished(&self) -> Vec<Unfinished> {
        let domain = &self.driver.domain;
        let posted = Vec::from_iter(domain.pending(self.driver.own.endpoint).into_iter().flatten());
        let mut listing = Listing { state: self, now: domain.now(), list: Vec::new() };
        for &pending in &posted {
            listing.add_posted(pending);
        }
        let by_operation = posted.iter().map(|it| (it.operation, *it)).collect();
        for (pending, intent) in self.flights.under_way(&by_operation) {
            listing.add_as(intent, pending);
        }
        listing.add_held_up(&posted);
        listing.list
    }
}

struct Listing<'a> {
    state: &'a State,
    now: Instant,
    list: Vec<Unfinished>,
}

impl Listing<'_> {
    fn add(&mut self, pending: Pending, purpose: Option<Purpose>) {
        let address = pending.peer.and_then(|peer| self.state.driver.domain.address_of(peer).ok());
        self.list.push(Unfinished { pending, purpose, address });
    }

    fn add_as(&mut self, intent: Intent, mut step: Pending) {
        (step.kind, step.peer, step.tag) = (intent.kind, intent.peer, intent.tag);
        step.ignored_bits = intent.ignored_bits;
        (step.context, step.age) = (0, self.now.since(intent.since));
        self.add(step, intent.purpose);
    }

    /// Adds whatever one operation of the engine's stands for, unless that is a paged transfer.
    fn add_posted(&mut self, mut pending: Pending) {
        let State { driver, inbox, calls, flights, .. } = self.state;
        // The engine's time stands still while the node sleeps.
        pending.age += self.now.since(driver.domain.polled_at());
        if let Some(line) = inbox.line_of(pending.operation, pending.context) {
            inbox.waiting_in(line).for_each(|intent| self.add_as(intent, pending));
            return;
        }
        match driver.client_of(pending.operation) {
            Some(Client::Caller(caller)) => {
                if let Some(intent) = driver.intent_of(caller) {
                    return self.add_as(intent, pending);
                }
                pending.age = self.now.since(driver.waiting_since(caller));
                if inbox.slice_watch == Some(pending.operation) {
                    pending.kind = OperationKind::Receive;
                }
            }
            Some(Client::Call(id)) => {
                let Some(intent) = calls.intent_if_next(id, pending.operation) else { return };
                if pending.kind == OperationKind::Peek {
                    pending.waits_for = Awaited::Answer;
                }
                return self.add_as(intent, pending);
            }
            Some(Client::Ahead) if pending.kind == OperationKind::Peek => return,
            Some(Client::Backlog | Client::Ahead) => pending.context = 0,
            None if flights.has(pending.context) => return,
            None => {}
        }
        self.add(pending, None);
    }

    /// Each waits for whatever an operation that fills the limit does, if possible one to its peer.
    fn add_held_up(&mut self, posted: &[Pending]) {
        let State { driver, inbox, calls, flights, .. } = self.state;
        let is_incoming = |kind| {
            matches!(kind, OperationKind::Receive | OperationKind::Peek | OperationKind::Tally)
        };
        let mut blockers = HashMap::default();
        for pending in posted {
            for peer in [pending.peer, None] {
                blockers.entry((is_incoming(pending.kind), peer)).or_insert(*pending);
            }
        }
        let others = driver.held_up().chain(calls.held_up()).chain(flights.held_up());
        for intent in others.chain(inbox.held_up()) {
            let found = [intent.peer, None].map(|it| blockers.get(&(is_incoming(intent.kind), it)));
            if let Some(&(mut blocker)) = found[0].or(found[1]).or(posted.first()) {
                (blocker.operation, blocker.immediate) = (Operation::from_bits(0), None);
                self.add_as(intent, blocker);
            }
        }
    }
}

impl Deref for Unfinished {
    type Target = Pending;

    fn deref(&self) -> &Pending {
        &self.pending
    }
}

impl fmt::Display for Unfinished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.purpose, self.tag) {
            (None, _) => write!(f, "{}", self.pending),
            (Some(Purpose::Call), Some(tag)) if self.waits_for == Awaited::Receive => {
                write!(f, "Call (tag {tag:#x}) waits for the server to take its body")
            }
            (Some(it), None) => write!(f, "{it} waits for {}", self.waits_for),
            (Some(it), Some(tag)) => write!(f, "{it} (tag {tag:#x}) waits for {}", self.waits_for),
        }?;
        write!(f, ", after {:.3} s", self.age.as_secs_f64())?;
        self.address.map_or(Ok(()), |address| write!(f, "; the peer is at {address:?}"))
    }
}

impl fmt::Display for Purpose {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (verb, pages) = match *self {
            Self::Call => return f.write_str("Call"),
            Self::Body => return f.write_str("Body of a request"),
            Self::Reply => return f.write_str("Reply"),
            Self::ReadLease(pages) => ("Read", pages),
            Self::WriteLease(pages) => ("Write", pages),
        };
        write!(f, "{verb} of {pages} page{}", if pages == 1 { "" } else { "s" })
    }
}
