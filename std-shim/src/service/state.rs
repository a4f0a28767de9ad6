//! The parts of a node, and the flow of news between them.

use std::mem;
use std::time::Duration;

use cambric_core::{Error, Event, Instant, OperationKind, PeerFault, ReadyEndpoint, Stats};

use super::backlog::Backlog;
use super::calls::Calls;
use super::driver::{Aside, Client, Driver, Stage};
use super::flight::Flights;
use super::inbox::Inbox;
use super::pollers::Pollers;
use super::queue::Queue;
use super::requests::Requests;
use super::wait_list::WaitList;
use crate::Domain;

const MAX_EVENTS: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Life {
    Open,
    /// Its sends may go on until this time.
    Draining(Instant),
    /// With whether all that was sent had arrived.
    Closed(Result<(), Error>),
}

pub(super) struct State {
    pub(super) driver: Driver,
    pub(super) inbox: Inbox,
    pub(super) calls: Calls,
    pub(super) flights: Flights,
    pub(super) requests: Requests,
    pub(super) events: Queue<Event>,
    pub(super) pollers: Pollers,
    pub(super) life: Life,
    /// Those who wait for the node to close.
    pub(super) closers: WaitList,
    /// Whether untagged messages are searched for requests and replies.
    pub(super) speaks_requests: bool,
    /// The receives that are posted for them.
    pub(super) posted_ahead: usize,
    pub(super) stats_at_close: Stats,
}

impl State {
    pub(super) fn new(domain: Domain, own: ReadyEndpoint, calls: Calls) -> Self {
        Self {
            driver: Driver::new(domain, own),
            inbox: Inbox::default(),
            calls,
            flights: Flights::default(),
            requests: Requests::default(),
            events: Queue::default(),
            pollers: Pollers::default(),
            life: Life::Open,
            closers: WaitList::default(),
            speaks_requests: false,
            posted_ahead: 0,
            stats_at_close: Stats::default(),
        }
    }

    /// Whether [`collect`](Self::collect) may have something to do.
    #[inline]
    pub(super) fn has_news(&self) -> bool {
        self.driver.has_completions()
            || self.driver.domain.has_event(self.driver.own.events) == Ok(true)
            || self.speaks_requests
            || matches!(self.life, Life::Draining(_))
    }

    /// Hands out all that the engine has to report.
    #[inline]
    pub(super) fn collect(&mut self) {
        if self.driver.has_completions() {
            self.collect_completions();
        }
        if self.speaks_requests {
            self.sort_untagged();
        }
        if self.driver.domain.has_event(self.driver.own.events) == Ok(true) {
            self.collect_events();
        }
        if let Life::Draining(deadline) = self.life {
            self.close_if_drained(deadline);
        }
    }

    #[inline(never)]
    fn collect_completions(&mut self) {
        let mut count = 0;
        while let Some(completion) = self.driver.take_set_aside() {
            self.route(Aside(completion));
            count += 1;
        }
        loop {
            let queue = self.driver.own.completions;
            while let Ok(Some(completion)) = self.driver.domain.next_completion(queue) {
                match self.inbox.line_of(completion.operation, completion.context) {
                    Some(line) if completion.kind == OperationKind::Receive => {
                        self.inbox.on_message(line, completion, &mut self.driver);
                    }
                    _ => self.route(Aside(completion)),
                }
                count += 1;
            }
            // What is posted in that room may end at once.
            if !self.driver.share_room(mem::take(&mut count)) {
                return;
            }
        }
    }

    #[inline(never)]
    fn route(&mut self, Aside(completion): Aside) {
        if let Some(line) = self.inbox.line_of(completion.operation, completion.context) {
            return self.inbox.on_watch_ended(line, completion, &mut self.driver);
        }
        let driver = &mut self.driver;
        if completion.kind == OperationKind::Arriving {
            // The end of a slice's message may have been taken ahead of this news of its start.
            let Some(client) = driver.client_of(completion.operation) else { return };
            self.inbox.backlog.keep_arriving(&completion, driver);
            if let Client::Caller(caller) = client {
                driver.wake_caller(caller);
            }
            return;
        }
        match driver.take_client(completion.operation) {
            Some(Client::Caller(caller)) => driver.advance(caller, Stage::Ended(Ok(completion))),
            Some(Client::Call(id)) => self.calls.on_completion(id, completion, driver),
            Some(Client::Backlog) => self.inbox.on_fetched(completion, driver),
            Some(Client::Ahead) => self.on_ahead_ended(completion),
            None => self.flights.on_completion(completion, &mut driver.deferred),
        }
    }

    #[cold]
    fn collect_events(&mut self) {
        let queue = self.driver.own.events;
        while self.driver.domain.has_event(queue) == Ok(true) {
            if let Ok(Some(event)) = self.driver.domain.next_event(queue) {
                self.driver.domain.log(&event);
                if let Event::PeerDown { peer, cause: Error::Peer(PeerFault::Lost), .. } = event {
                    self.inbox.note_loss(peer, &self.driver);
                }
                if self.events.items.len() == MAX_EVENTS {
                    self.events.items.pop_front();
                }
                self.events.push(event, &mut self.driver);
            } else if let Ok(Some(failure)) = self.driver.domain.next_event_error(queue) {
                log::warn!("a node has missed events: {}", failure.error);
            }
        }
    }

    /// Looks again at what no completion announces.
    #[cold]
    pub(super) fn review(&mut self) {
        self.driver.review();
        if self.life == Life::Open {
            self.inbox.review(&mut self.driver);
            self.requests.review(&mut self.driver);
        }
        self.collect();
    }

    /// Has every future that waits look again.
    pub(super) fn wake_all(&mut self) {
        self.driver.wake_all();
        self.inbox.wake_all(&mut self.driver);
        let deferred = &mut self.driver.deferred;
        self.calls.wake_all(deferred);
        self.flights.wake_all(deferred);
        self.requests.queue.takers.wake_all(deferred);
        self.events.takers.wake_all(deferred);
        self.closers.wake_all(deferred);
    }

    pub(super) fn begin_draining(&mut self, timeout: Duration) -> Result<(), Error> {
        let (domain, endpoint) = self.driver.engine();
        let deadline = domain.now() + timeout;
        domain.shut_down(endpoint, deadline)?;
        self.driver.is_shut_down = true;
        self.driver.resume_sends();
        self.life = Life::Draining(deadline);
        self.wake_all();
        // With nothing to drain, no timeout is too short.
        self.close_if_drained(Instant::NEVER);
        Ok(())
    }

    #[cold]
    fn close_if_drained(&mut self, deadline: Instant) {
        let Driver { domain, own, .. } = &self.driver;
        match domain.is_drained(own.endpoint) {
            Ok(false) => {}
            _ if domain.now() >= deadline => self.close(Err(Error::TimedOut)),
            drained => self.close(drained.map(drop)),
        }
    }

    /// Waits on this thread for the sends, and closes.
    pub(super) fn drain_and_close(&mut self, timeout: Duration) {
        if let Life::Closed(_) = self.life {
            return;
        }
        let (domain, endpoint) = self.driver.engine();
        let drained = domain.drain(&[endpoint], timeout);
        if let Err(error) = drained {
            log::warn!("a node was closed before its sends had drained: {error}");
        }
        self.close(drained);
    }

    /// Frees the name and the port at once, though background work may hold the rest.
    fn close(&mut self, result: Result<(), Error>) {
        let (domain, endpoint) = self.driver.engine();
        self.stats_at_close = domain.stats(endpoint).unwrap_or_default();
        self.life = Life::Closed(domain.close_endpoint(endpoint).and(result));
        self.driver.is_shut_down = true;
        self.driver.resume_sends();
        self.collect_completions();
        self.inbox.backlog = Backlog::default();
        self.wake_all();
        self.pollers.wake_all(&mut self.driver.deferred);
    }

    pub(super) fn is_closed(&self) -> bool {
        matches!(self.life, Life::Closed(_))
    }
}
