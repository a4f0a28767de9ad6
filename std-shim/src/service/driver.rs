//! A node's domain, and who owns each of its operations.

use std::collections::VecDeque;
use std::mem;
use std::task::{Poll, Waker};
use std::time::Duration;

use cambric_core::{
    Buffer, Completion, Endpoint, Error, Instant, Match, Operation, Peer, ReadyEndpoint,
};
use foldhash::HashMap;

use crate::{Domain, clock};

/// How soon the node looks again at what no completion will announce.
const REVIEW: Duration = Duration::from_millis(10);

/// A part of the node that is told when its operation ends.
#[derive(Clone, Copy)]
pub(super) enum Client {
    /// The receives that wait for a message like this.
    Receives(Match),
    /// The backlog, which is fetching a message of this sender's.
    Backlog(Peer),
    /// This call, which watches its server.
    Call(u64),
}

enum Caller {
    Waiting(Option<Waker>),
    Done(Completion),
}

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
    callers: HashMap<Operation, Caller>,
    clients: HashMap<Operation, Client>,
    /// Completions that were taken on the way to another.
    for_clients: VecDeque<(Client, Completion)>,
    /// Callers whose posts were refused as busy, oldest first.
    held_up: VecDeque<Waker>,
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
            callers: HashMap::default(),
            clients: HashMap::default(),
            for_clients: VecDeque::new(),
            held_up: VecDeque::new(),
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

    /// Whether `wanted` takes any messages of this sender's.
    pub(super) fn listens_to(&self, wanted: Match, sender: Peer) -> bool {
        wanted.source().is_none_or(|source| self.domain.is_same_peer(source, sender))
    }

    /// The completion of an operation that has just been posted, if that is over already.
    // Inlined, the fields that its caller does not use are never copied.
    #[inline]
    pub(super) fn finished_at_once(&mut self, operation: Operation) -> Option<Completion> {
        loop {
            let completion = self.domain.next_completion(self.own.completions).ok()??;
            if completion.operation == operation {
                return Some(completion);
            }
            self.set_aside(completion);
        }
    }

    #[cold]
    fn set_aside(&mut self, completion: Completion) {
        let for_client = self.route(completion);
        self.for_clients.extend(for_client);
    }

    /// Keeps an operation's completion for [`poll_operation`](Self::poll_operation).
    pub(super) fn keep_for_caller(&mut self, operation: Operation) {
        self.callers.insert(operation, Caller::Waiting(None));
    }

    /// Keeps an operation's completion for [`next_for_client`](Self::next_for_client).
    pub(super) fn keep_for(&mut self, client: Client, operation: Operation) {
        self.clients.insert(operation, client);
    }

    pub(super) fn client_of(&self, operation: Operation) -> Option<Client> {
        self.clients.get(&operation).copied()
    }

    pub(super) fn poll_operation(
        &mut self,
        operation: Operation,
        waker: Option<&Waker>,
    ) -> Poll<Completion> {
        if let Some(Caller::Waiting(known)) = self.callers.get_mut(&operation) {
            self.deferred.update(known, waker);
            return Poll::Pending;
        }
        let Some(Caller::Done(completion)) = self.callers.remove(&operation) else {
            unreachable!("an operation is kept until its caller has taken the completion")
        };
        Poll::Ready(completion)
    }

    /// Stops waiting for an operation, and ends it unless it is a receive that has matched.
    pub(super) fn give_up(&mut self, operation: Operation) {
        match self.callers.remove(&operation) {
            Some(Caller::Done(completion)) => return self.deferred.discard(completion.buffer),
            Some(Caller::Waiting(waker)) => self.deferred.wakers.extend(waker),
            None => _ = self.clients.remove(&operation),
        }
        self.engine().0.abort(operation);
    }

    #[inline]
    pub(super) fn has_completions(&self) -> bool {
        !self.for_clients.is_empty() || self.domain.has_completion(self.own.completions) == Ok(true)
    }

    /// Hands callers their completions, up to the next that is a client's.
    #[inline]
    pub(super) fn next_for_client(&mut self) -> Option<(Client, Completion)> {
        if !self.for_clients.is_empty() {
            return self.for_clients.pop_front();
        }
        loop {
            let completion = self.domain.next_completion(self.own.completions).ok()??;
            if let Some(for_client) = self.route(completion) {
                return Some(for_client);
            }
        }
    }

    #[inline]
    fn route(&mut self, completion: Completion) -> Option<(Client, Completion)> {
        // Each completion makes room for one post.
        if let Some(held_up) = self.held_up.pop_front() {
            self.deferred.wakers.push(held_up);
        }
        if let Some(client) = self.clients.remove(&completion.operation) {
            return Some((client, completion));
        }
        let Some(caller) = self.callers.get_mut(&completion.operation) else {
            self.deferred.discard(completion.buffer);
            return None;
        };
        if let Caller::Waiting(Some(waker)) = mem::replace(caller, Caller::Done(completion)) {
            self.deferred.wakers.push(waker);
        }
        None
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

    pub(super) fn want_review(&mut self) {
        if self.next_review == Instant::NEVER {
            self.next_review = clock::precise() + REVIEW;
            // A poller that sleeps must learn of the time.
            self.is_used = true;
        }
    }

    pub(super) fn review(&mut self) {
        self.next_review = Instant::NEVER;
        self.deferred.wakers.extend(self.held_up.drain(..));
    }

    pub(super) fn wake_all(&mut self) {
        for caller in self.callers.values_mut() {
            if let Caller::Waiting(waker) = caller {
                self.deferred.wakers.extend(waker.take());
            }
        }
        if !self.held_up.is_empty() {
            self.deferred.wakers.extend(self.held_up.drain(..));
        }
    }
}

impl Deferred {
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
