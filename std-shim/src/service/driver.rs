//! A node's domain, and who owns each of its operations.

use std::collections::VecDeque;
use std::mem;
use std::task::{Poll, Waker};
use std::time::Duration;

use cambric_core::{
    Buffer, Completion, Endpoint, Error, Instant, Match, Operation, OperationKind, Peeked, Peer,
    ReadyEndpoint, Refused,
};
use foldhash::HashMap;
use slab::Slab;

use super::outbox::{Outbox, Turn};
use super::pending::Intent;
use crate::{Domain, clock};

/// How soon the node looks again at what no completion will announce.
const REVIEW: Duration = Duration::from_millis(10);
/// With more, a device's queue would fill, and stop its senders, while stored messages are received.
const MOST_SKIPPED_POLLS: u32 = 7;

/// A part of the node that is told when its operation ends. Receives and paged transfers have too
/// many operations for a map, and know theirs by their contexts.
#[derive(Clone, Copy)]
pub(super) enum Client {
    Caller(Caller),
    /// The backlog, in which its message is arriving.
    Backlog,
    /// It was posted ahead, for a request or an answer.
    Ahead,
    /// This call, which watches its server.
    Call(u64),
}

/// A future or a thread that waits for one operation.
#[derive(Clone, Copy)]
pub(super) struct Caller(usize);

pub(super) type Outcome = Result<Completion, Refused>;

pub(super) enum Stage {
    /// It is a send in the outbox.
    Held(Turn),
    /// Its post was refused as busy, and will be made again.
    Busy,
    Posted(Operation),
    Ended(Outcome),
}

struct Waiting {
    stage: Stage,
    waker: Option<Waker>,
    since: Instant,
    intent: Option<Intent>,
}

/// A completion on its way to a function that is out of line. The copy that this takes lets the
/// original stay in registers.
pub(super) struct Aside(pub(super) Completion);

/// Work that may run a user's code, and so waits until the lock is released.
#[derive(Default)]
pub(super) struct Deferred {
    pub(super) wakers: Vec<Waker>,
    pub(super) buffers: Vec<Buffer>,
}

pub(super) struct Driver {
    /// To look at. Anything that may give a poll work to do goes through [`engine`](Self::engine).
    pub(super) domain: Domain,
    pub(super) own: ReadyEndpoint,
    pub(super) deferred: Deferred,
    /// The domain has been used, so it may have completions, and is not prepared for a sleep.
    pub(super) is_used: bool,
    pub(super) is_shut_down: bool,
    pub(super) next_review: Instant,
    /// Some line of receives sleeps with no watch, and the next review must see to it.
    pub(super) lacks_watch: bool,
    pub(super) outbox: Outbox,
    /// What the next slice that is left with an operation takes as its [reserve](super::memory::Slice).
    pub(super) reserve: Vec<u8>,
    callers: Slab<Waiting>,
    clients: HashMap<Operation, Client>,
    /// Completions that were taken on the way to another.
    set_aside: VecDeque<Completion>,
    /// Callers whose posts were refused as busy, oldest first.
    held_up: VecDeque<Waker>,
    /// Whether they had the last room that was made, rather than the outbox.
    had_last_room: bool,
    /// The receives that have done without a poll since the last that made one.
    skipped_polls: u32,
}

impl Driver {
    pub(super) fn new(domain: Domain, own: ReadyEndpoint) -> Self {
        Self {
            domain,
            own,
            deferred: Deferred::default(),
            is_used: false,
            is_shut_down: false,
            next_review: Instant::NEVER,
            lacks_watch: false,
            outbox: Outbox::default(),
            reserve: Vec::new(),
            callers: Slab::new(),
            clients: HashMap::default(),
            set_aside: VecDeque::new(),
            held_up: VecDeque::new(),
            had_last_room: false,
            skipped_polls: 0,
        }
    }

    #[inline]
    pub(super) fn engine(&mut self) -> (&mut Domain, Endpoint) {
        self.is_used = true;
        (&mut self.domain, self.own.endpoint)
    }

    #[inline]
    pub(super) fn check_open(&self) -> Result<(), Error> {
        if self.is_shut_down { Err(Error::ShutDown) } else { Ok(()) }
    }

    /// The engine, with any news of its peers taken in, for a caller's new operation.
    #[inline]
    pub(super) fn posting(&mut self) -> Result<(&mut Domain, Endpoint), Error> {
        self.check_open()?;
        self.domain.poll_if_due();
        Ok(self.engine())
    }

    /// Polls for a receive that has just been posted. One that has found its message stored usually
    /// does without, which on a network saves a system call.
    #[inline]
    pub(super) fn poll_for_receive(&mut self, is_stored: bool) {
        let now = clock::coarse();
        let is_served = is_stored && !self.domain.has_work();
        if is_served && self.skipped_polls < MOST_SKIPPED_POLLS && now <= self.domain.polled_at() {
            self.skipped_polls += 1;
        } else {
            self.skipped_polls = 0;
            self.engine().0.poll_at(now);
        }
    }

    #[inline]
    pub(super) fn has_unexpected(&self) -> bool {
        self.domain.has_unexpected(self.own.endpoint) != Ok(false)
    }

    /// Whether `wanted` takes any messages of this sender's.
    #[inline]
    pub(super) fn listens_to(&self, wanted: Match, sender: Peer) -> bool {
        wanted.source().is_none_or(|source| self.domain.is_same_peer(source, sender))
    }

    /// What `keep` makes of the completion of an operation that has just been posted, if that is
    /// the first in the queue. Inlined, the fields that it does not use are never copied.
    #[inline]
    pub(super) fn finished_at_once<T>(
        &mut self,
        operation: Operation,
        keep: impl FnOnce(Completion) -> T,
    ) -> Option<T> {
        let completion = self.domain.next_completion(self.own.completions).ok()??;
        if completion.operation == operation && completion.kind != OperationKind::Arriving {
            return Some(keep(completion));
        }
        self.set_aside(Aside(completion));
        None
    }

    /// As [`finished_at_once`](Self::finished_at_once), for a watch that has taken a message.
    #[inline]
    pub(super) fn received_at_once(&mut self, watch: Operation) -> Option<Peeked> {
        let end = self.domain.next_completion(self.own.completions).ok()??;
        if end.operation == watch && end.kind == OperationKind::Receive && end.result.is_ok() {
            return Some(Peeked::from(&end));
        }
        self.set_aside(Aside(end));
        None
    }

    /// The completion of an operation that has just been posted, if that is over already.
    pub(super) fn finished_among_others(&mut self, operation: Operation) -> Option<Completion> {
        while self.domain.has_completion(self.own.completions) == Ok(true) {
            if let Some(completion) = self.finished_at_once(operation, |it| it) {
                return Some(completion);
            }
        }
        None
    }

    #[cold]
    fn set_aside(&mut self, Aside(completion): Aside) {
        self.set_aside.push_back(completion);
    }

    #[inline]
    pub(super) fn has_completions(&self) -> bool {
        !self.set_aside.is_empty() || self.domain.has_completion(self.own.completions) == Ok(true)
    }

    #[inline]
    pub(super) fn take_set_aside(&mut self) -> Option<Completion> {
        self.set_aside.pop_front()
    }

    /// Completions have made room for as many posts. Callers that were held up and the outbox
    /// take turns at it, so that neither starves the other. It says whether the outbox had a turn.
    #[inline]
    pub(super) fn share_room(&mut self, posts: usize) -> bool {
        if posts == 0
            || (!self.held_up.is_empty() && self.wake_held_up(posts))
            || self.outbox.is_empty()
        {
            return false;
        }
        self.resume_sends();
        true
    }

    #[cold]
    fn wake_held_up(&mut self, count: usize) -> bool {
        self.deferred.wakers.extend(self.held_up.drain(..count.min(self.held_up.len())));
        self.had_last_room = !self.had_last_room;
        self.had_last_room
    }

    /// Has an operation's completion go to `client`.
    pub(super) fn keep_for(&mut self, client: Client, operation: Operation) {
        self.clients.insert(operation, client);
    }

    pub(super) fn client_of(&self, operation: Operation) -> Option<Client> {
        self.clients.get(&operation).copied()
    }

    pub(super) fn take_client(&mut self, operation: Operation) -> Option<Client> {
        self.clients.remove(&operation)
    }

    /// Stops waiting for an operation, and ends it unless it is a receive that has matched.
    pub(super) fn give_up(&mut self, operation: Operation) {
        self.clients.remove(&operation);
        self.engine().0.abort(operation);
    }

    /// As [`give_up`](Self::give_up), and the peer is told now. The next poll may be far off, and
    /// until then a message that will never be whole would hold up those behind it.
    pub(super) fn withdraw(&mut self, operation: Operation) {
        self.give_up(operation);
        self.domain.poll();
    }

    /// A caller for an operation that has just been posted, and may be over.
    pub(super) fn await_operation(&mut self, operation: Operation) -> Caller {
        let ended = self.finished_among_others(operation);
        self.add_caller(ended.map_or(Stage::Posted(operation), |it| Stage::Ended(Ok(it))))
    }

    pub(super) fn add_caller(&mut self, stage: Stage) -> Caller {
        let since = clock::coarse();
        let waiting = Waiting { stage: Stage::Busy, waker: None, since, intent: None };
        let caller = Caller(self.callers.insert(waiting));
        self.advance(caller, stage);
        caller
    }

    pub(super) fn stage_of(&self, caller: Caller) -> &Stage {
        &self.callers[caller.0].stage
    }

    pub(super) fn waiting_since(&self, caller: Caller) -> Instant {
        self.callers[caller.0].since
    }

    pub(super) fn set_intent(&mut self, caller: Caller, intent: Option<Intent>) {
        self.callers[caller.0].intent = intent;
    }

    pub(super) fn intent_of(&self, caller: Caller) -> Option<Intent> {
        self.callers[caller.0].intent
    }

    /// Whether a limit has kept its operation from being posted.
    pub(super) fn is_held_up(&self, caller: Caller) -> bool {
        matches!(self.stage_of(caller), Stage::Held(_) | Stage::Busy)
    }

    pub(super) fn held_up(&self) -> impl Iterator<Item = Intent> {
        let callers = self.callers.iter().filter(|(index, _)| self.is_held_up(Caller(*index)));
        callers.filter_map(|(_, waiting)| waiting.intent)
    }

    pub(super) fn advance(&mut self, caller: Caller, stage: Stage) {
        match stage {
            Stage::Held(_) | Stage::Busy => {}
            Stage::Posted(operation) => self.keep_for(Client::Caller(caller), operation),
            Stage::Ended(_) => self.wake_caller(caller),
        }
        self.callers[caller.0].stage = stage;
    }

    pub(super) fn wake_caller(&mut self, caller: Caller) {
        self.deferred.wakers.extend(self.callers[caller.0].waker.take());
    }

    /// Once this is ready, the caller is gone.
    pub(super) fn poll_caller(&mut self, caller: Caller, waker: Option<&Waker>) -> Poll<Outcome> {
        let waiting = &mut self.callers[caller.0];
        if !matches!(waiting.stage, Stage::Ended(_)) {
            self.deferred.update(&mut waiting.waker, waker);
            return Poll::Pending;
        }
        let Stage::Ended(outcome) = self.callers.remove(caller.0).stage else { unreachable!() };
        Poll::Ready(outcome)
    }

    /// Forgets a caller, and leaves its operation as it is.
    pub(super) fn take_caller(&mut self, caller: Caller) -> Stage {
        let Waiting { stage, waker, .. } = self.callers.remove(caller.0);
        self.deferred.wakers.extend(waker);
        stage
    }

    /// Ends a caller's operation, and drops its buffer once that is free.
    pub(super) fn remove_caller(&mut self, caller: Caller) {
        match self.take_caller(caller) {
            Stage::Held(turn) => self.deferred.buffers.extend(self.outbox.withdraw(turn)),
            Stage::Busy => {}
            Stage::Posted(operation) => self.withdraw(operation),
            Stage::Ended(Ok(Completion { buffer, .. }) | Err(Refused { buffer, .. })) => {
                self.deferred.discard(buffer);
            }
        }
    }

    /// Has a caller whose post was refused as busy woken when there may be room.
    pub(super) fn retry_later<T>(&mut self, waker: Option<&Waker>) -> Poll<T> {
        if let Some(waker) = waker
            && !self.held_up.back().is_some_and(|last| last.will_wake(waker))
        {
            self.held_up.push_back(waker.clone());
            self.want_review();
        }
        Poll::Pending
    }

    #[inline]
    pub(super) fn want_review(&mut self) {
        if self.next_review == Instant::NEVER {
            self.next_review = clock::precise() + REVIEW;
            // A poller that sleeps must learn of the time.
            self.is_used = true;
        }
    }

    #[cold]
    pub(super) fn want_watch(&mut self) {
        self.lacks_watch = true;
        self.want_review();
    }

    pub(super) fn review(&mut self) {
        self.next_review = Instant::NEVER;
        self.deferred.wakers.extend(self.held_up.drain(..));
        self.resume_sends();
    }

    pub(super) fn wake_all(&mut self) {
        let waiting = self.callers.iter_mut().filter_map(|(_, it)| it.waker.take());
        self.deferred.wakers.extend(waiting.chain(mem::take(&mut self.held_up)));
    }
}

impl Deferred {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.wakers.is_empty() && self.buffers.is_empty()
    }

    /// Drops a buffer, whose destructor may use the node.
    pub(super) fn discard(&mut self, buffer: Buffer) {
        self.buffers.push(buffer);
    }

    /// Keeps `waker` in `place`. Dropping the one that it replaces could run any code.
    pub(super) fn update(&mut self, place: &mut Option<Waker>, waker: Option<&Waker>) {
        if let Some(waker) = waker
            && !place.as_ref().is_some_and(|known| known.will_wake(waker))
        {
            self.wakers.extend(place.replace(waker.clone()));
        }
    }
}
