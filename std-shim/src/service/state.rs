//! The parts of a node, and the flow of news between them.

use std::time::Duration;

use cambric_core::{Buffer, Error, Event, Instant, Match, PeerFault, ReadyEndpoint, Stats};

use super::backlog::{self, Backlog};
use super::calls::Calls;
use super::driver::{Client, Driver};
use super::header::{Header, Kind};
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
    pub(super) requests: Requests,
    pub(super) events: Queue<Event>,
    pub(super) pollers: Pollers,
    pub(super) life: Life,
    /// Those who wait for the node to close.
    pub(super) closers: WaitList,
    /// Whether untagged messages are searched for requests and replies.
    pub(super) speaks_requests: bool,
    /// What blocking receives copy from.
    pub(super) staging: Buffer,
    pub(super) stats_at_close: Stats,
}

impl State {
    pub(super) fn new(domain: Domain, own: ReadyEndpoint, calls: Calls) -> Self {
        Self {
            driver: Driver::new(domain, own),
            inbox: Inbox::default(),
            calls,
            requests: Requests::default(),
            events: Queue::default(),
            pollers: Pollers::default(),
            life: Life::Open,
            closers: WaitList::default(),
            speaks_requests: false,
            staging: Buffer::empty(),
            stats_at_close: Stats::default(),
        }
    }

    /// The inbox, which is never shown a request or a reply, with what a receive needs beside it.
    #[inline]
    pub(super) fn receiving(&mut self) -> (&mut Inbox, &mut Driver, &mut Buffer) {
        if self.speaks_requests {
            self.sort_untagged();
        }
        (&mut self.inbox, &mut self.driver, &mut self.staging)
    }

    /// Hands out all that the engine has to report.
    #[inline]
    pub(super) fn collect(&mut self) {
        // First, so that a reply wins against the news that its server has since closed.
        if self.speaks_requests {
            self.sort_untagged();
        }
        if self.driver.has_completions() {
            self.collect_completions();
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
        let driver = &mut self.driver;
        while let Some((client, completion)) = driver.next_for_client() {
            match client {
                Client::Receives(wanted) => self.inbox.on_watch_ended(wanted, &completion, driver),
                Client::Call(id) => self.calls.on_completion(id, completion, driver),
                Client::Backlog(sender) => {
                    if let Some(envelope) = self.inbox.backlog.on_fetched(sender, completion) {
                        self.inbox.announce(&envelope, driver);
                    }
                }
            }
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

    #[inline(never)]
    fn sort_untagged(&mut self) {
        let driver = &mut self.driver;
        while let Ok(Some(message)) = backlog::claim(Match::untagged(), driver) {
            match message.envelope.data.and_then(Header::parse) {
                Some(header @ Header { kind: Kind::Request, .. }) => {
                    self.requests.admit(header, message, driver);
                }
                Some(header) => {
                    if let Some(unused) = self.calls.on_answer(header, message, driver) {
                        self.requests.discard(unused, driver);
                    }
                }
                None => {
                    self.inbox.backlog.hold(message, driver);
                    self.inbox.announce(&message.envelope, driver);
                }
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
    }

    /// Has every future that waits look again.
    pub(super) fn wake_all(&mut self) {
        self.driver.wake_all();
        self.inbox.wake_all(&mut self.driver);
        let deferred = &mut self.driver.deferred;
        self.calls.wake_all(deferred);
        self.requests.queue.takers.wake_all(deferred);
        self.events.takers.wake_all(deferred);
        self.closers.wake_all(deferred);
    }

    pub(super) fn begin_draining(&mut self, timeout: Duration) -> Result<(), Error> {
        let (domain, endpoint) = self.driver.engine();
        let deadline = domain.now() + timeout;
        domain.shut_down(endpoint, deadline)?;
        self.driver.is_shut_down = true;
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
        self.collect_completions();
        self.inbox.backlog = Backlog::default();
        self.staging = Buffer::empty();
        self.wake_all();
        self.pollers.wake_all(&mut self.driver.deferred);
    }

    pub(super) fn is_closed(&self) -> bool {
        matches!(self.life, Life::Closed(_))
    }
}
