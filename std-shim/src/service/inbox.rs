//! Receives that wait for a message.
//!
//! Receives with the same [`Match`] stand in one line, for which one operation of the engine
//! watches. A message wakes the first of them, which takes it when it runs, and not before: so a
//! receive that is dropped has taken nothing.

use std::collections::hash_map::Entry;
use std::task::{Poll, Waker};

use cambric_core::{Completion, Error, Match, Operation, Options, Peeked, Peer, PeerFault};
use foldhash::{HashMap, HashSet};

use super::backlog::{Backlog, Whole, has_tag_for};
use super::driver::{Client, Driver};
use super::memory::Room;
use super::wait_list::{Ticket, WaitList};

#[derive(Default)]
struct Line {
    receives: WaitList,
    /// It ends when a message comes, or the peer that the line names fails.
    watch: Option<Operation>,
    /// Such a failure is for the receives before this ticket.
    failure: Option<(Ticket, Error)>,
}

#[derive(Default)]
pub(super) struct Inbox {
    lines: HashMap<Match, Line>,
    /// The line that emptied last. It is kept, since it is the likeliest to be used next.
    emptied: Option<Match>,
    pub(super) backlog: Backlog,
    /// Senders that have reported a loss, of which no receive has told yet.
    lossy: HashSet<Peer>,
}

impl Inbox {
    /// Takes the first whole message that `wanted` accepts. If there is none, and a `waker`, the
    /// caller stands in line with `ticket`, until this is ready or it [leaves](Self::leave).
    #[inline]
    pub(super) fn poll(
        &mut self,
        wanted: Match,
        ticket: &mut Option<Ticket>,
        room: &mut impl Room,
        waker: Option<&Waker>,
        driver: &mut Driver,
    ) -> Poll<Result<Whole, Error>> {
        let is_whole = driver.check_open().and_then(|()| self.check_no_loss(wanted));
        let taken = is_whole.and_then(|()| self.backlog.take(wanted, room, driver));
        let result = match taken {
            Ok(Some(whole)) => Ok(whole),
            Err(Error::Busy(_)) => {
                self.free_a_receive(driver);
                return driver.retry_later(waker);
            }
            Err(error) => Err(error),
            Ok(None) => match self.wait(wanted, ticket, waker, driver) {
                Ok(()) => return Poll::Pending,
                Err(error) => Err(error),
            },
        };
        if let Some(ticket) = ticket.take() {
            self.leave(wanted, ticket, driver);
        }
        Poll::Ready(result)
    }

    /// Has the next receive that names `sender` fail, so that none crosses the gap unawares.
    pub(super) fn note_loss(&mut self, sender: Peer, driver: &Driver) {
        if self.lossy.len() == self.lossy.capacity() {
            self.lossy.retain(|&peer| driver.domain.address_of(peer).is_ok());
        }
        self.lossy.insert(sender);
    }

    #[inline]
    fn check_no_loss(&mut self, wanted: Match) -> Result<(), Error> {
        match !self.lossy.is_empty() && wanted.source().is_some_and(|it| self.lossy.remove(&it)) {
            true => Err(PeerFault::Lost.into()),
            false => Ok(()),
        }
    }

    fn wait(
        &mut self,
        wanted: Match,
        ticket: &mut Option<Ticket>,
        waker: Option<&Waker>,
        driver: &mut Driver,
    ) -> Result<(), Error> {
        let Some(waker) = waker else { return Ok(()) };
        let line = self.lines.entry(wanted).or_default();
        line.check(*ticket)?;
        line.receives.wait(ticket, waker, &mut driver.deferred);
        line.watch(wanted, driver);
        line.check(*ticket)
    }

    /// Watches count against the limit on receives, and must not keep a message from being taken.
    #[cold]
    fn free_a_receive(&mut self, driver: &mut Driver) {
        if let Some(watch) = self.lines.values_mut().find_map(|line| line.watch.take()) {
            driver.give_up(watch);
            driver.want_review();
        }
    }

    pub(super) fn leave(&mut self, wanted: Match, ticket: Ticket, driver: &mut Driver) {
        let Some(line) = self.lines.get_mut(&wanted) else { return };
        line.receives.leave(ticket, &mut driver.deferred);
        if !line.receives.is_empty() {
            return line.tend(wanted, &self.backlog, driver);
        }
        if let Some(watch) = line.watch.take() {
            driver.give_up(watch);
        }
        if let Some(older) = self.emptied.replace(wanted).filter(|&older| older != wanted)
            && let Entry::Occupied(entry) = self.lines.entry(older)
            && entry.get().receives.is_empty()
        {
            entry.remove();
        }
    }

    pub(super) fn on_watch_ended(&mut self, wanted: Match, end: &Completion, driver: &mut Driver) {
        let is_its = |line: &&mut Line| line.watch == Some(end.operation);
        let Some(line) = self.lines.get_mut(&wanted).filter(is_its) else { return };
        line.watch = None;
        match end.result {
            Ok(()) => line.wake_one(driver),
            Err(error) => line.fail(error, driver),
        }
    }

    /// Tells the lines that accept it of a message in the backlog.
    pub(super) fn announce(&mut self, envelope: &Peeked, driver: &mut Driver) {
        for (&wanted, line) in &mut self.lines {
            if has_tag_for(envelope, wanted) && driver.listens_to(wanted, envelope.peer) {
                line.wake_one(driver);
            }
        }
    }

    /// Moves on the lines that were held up by a limit, or by a future that nobody polls.
    pub(super) fn review(&mut self, driver: &mut Driver) {
        self.backlog.review(driver);
        for (&wanted, line) in &mut self.lines {
            line.tend(wanted, &self.backlog, driver);
        }
    }

    pub(super) fn wake_all(&mut self, driver: &mut Driver) {
        for line in self.lines.values_mut() {
            line.receives.wake_all(&mut driver.deferred);
        }
    }

    /// How many receives wait with this match.
    pub(super) fn waiting_for(&self, wanted: Match) -> usize {
        self.lines.get(&wanted).map_or(0, |line| line.receives.len())
    }
}

impl Line {
    fn check(&self, ticket: Option<Ticket>) -> Result<(), Error> {
        match (ticket, self.failure) {
            (Some(ticket), Some((before, error))) if ticket < before => Err(error),
            _ => Ok(()),
        }
    }

    /// Sees to it that the next message wakes somebody.
    fn tend(&mut self, wanted: Match, backlog: &Backlog, driver: &mut Driver) {
        if !self.receives.has_sleepers() {
            return;
        }
        if backlog.has_work_for(wanted, driver) {
            self.wake_one(driver);
        }
        self.watch(wanted, driver);
    }

    fn watch(&mut self, wanted: Match, driver: &mut Driver) {
        if self.watch.is_some() {
            return;
        }
        let (domain, endpoint) = driver.engine();
        match domain.await_message(endpoint, wanted, Options::new()) {
            Ok(watch) => driver.keep_for(Client::Receives(wanted), *self.watch.insert(watch)),
            Err(Error::Busy(_)) => driver.want_review(),
            Err(error) => self.fail(error, driver),
        }
    }

    fn wake_one(&mut self, driver: &mut Driver) {
        self.receives.wake_one(&mut driver.deferred);
        // The one that was woken passes the turn on, unless it is never polled again.
        if self.receives.has_sleepers() {
            driver.want_review();
        }
    }

    fn fail(&mut self, error: Error, driver: &mut Driver) {
        self.failure = Some((self.receives.next_ticket(), error));
        self.receives.wake_all(&mut driver.deferred);
    }
}
