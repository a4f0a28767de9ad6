//! Receives that wait for a message.
//!
//! Receives with the same [`Match`] stand in one line, for which one operation of the engine
//! watches, with a vector that one of them brought. A message that fits, or that the engine
//! lengthens it for, goes straight into that, and so into the backlog; any other stays in the
//! engine. Either wakes the first in line, which takes it when it runs, and not before: so a
//! receive that is dropped has taken nothing.

use std::mem;
use std::task::{Poll, Waker};

use cambric_core::{
    Buffer, Completion, Error, Match, Operation, OperationKind, Options, Peeked, Peer, PeerFault,
    Refused,
};
use foldhash::{HashMap, HashSet};
use slab::Slab;

use super::backlog::{Backlog, Whole, accepts};
use super::driver::{Client, Driver};
use super::memory::Room;
use super::pending::Intent;
use super::wait_list::{Ticket, WaitList};

/// The top of the context of each watch. The rest numbers its line.
const WATCH_CONTEXT: u64 = 0x6c69_6e65 << 32;

struct Line {
    wanted: Match,
    number: usize,
    receives: WaitList,
    /// The vectors that they brought, but for one that the watch has.
    spares: Vec<Vec<u8>>,
    /// It ends when a message comes, or the peer that the line names fails.
    watch: Option<Operation>,
    /// Such a failure is for the receives before this ticket.
    failure: Option<(Ticket, Error)>,
}

/// Where a receive stands.
#[derive(Clone, Copy)]
pub(super) struct Place {
    line: usize,
    ticket: Ticket,
}

#[derive(Default)]
pub(super) struct Inbox {
    lines: Slab<Line>,
    by_match: HashMap<Match, usize>,
    /// The line that was left last. It is kept even if empty, as the likeliest to be joined next.
    latest: usize,
    /// The receives in all lines.
    waiting: usize,
    pub(super) backlog: Backlog,
    /// The watch of the one blocking receive that waits outside the lines. With two, the second
    /// could take a message from behind one that the first then gives back.
    pub(super) slice_watch: Option<Operation>,
    /// Senders that have reported a loss, of which no receive has told yet.
    lossy: HashSet<Peer>,
}

/// Untagged messages may be requests or replies, so each is looked at before it is received.
#[inline]
fn is_tagged(wanted: Match) -> bool {
    !wanted.matches(None, wanted.source().unwrap_or_default())
}

impl Inbox {
    /// Takes the first whole message that `wanted` accepts. If there is none, and a `waker`, the
    /// caller stands in line at `place`, until this is ready or it [leaves](Self::leave).
    #[inline]
    pub(super) fn poll(
        &mut self,
        wanted: Match,
        place: &mut Option<Place>,
        room: &mut impl Room,
        waker: Option<&Waker>,
        driver: &mut Driver,
    ) -> Poll<Result<Whole, Error>> {
        let result = match (self.take(wanted, *place, room, driver), waker) {
            (Ok(Some(whole)), _) => Ok(whole),
            (Ok(None), None) => return Poll::Pending,
            (Ok(None), Some(waker)) => {
                match self.wait(wanted, place, room.spare(), waker, driver) {
                    Ok(()) => return Poll::Pending,
                    Err(error) => Err(error),
                }
            }
            (Err(Error::Busy(_)), _) => {
                self.free_a_receive(driver);
                return driver.retry_later(waker);
            }
            (Err(error), _) => Err(error),
        };
        if let Some(place) = place.take() {
            self.leave(place, driver);
        }
        Poll::Ready(result)
    }

    #[inline]
    fn take(
        &mut self,
        wanted: Match,
        place: Option<Place>,
        room: &mut impl Room,
        driver: &mut Driver,
    ) -> Result<Option<Whole>, Error> {
        driver.check_open()?;
        self.check_no_loss(wanted)?;
        if let Some(whole) = self.backlog.take_early(wanted, room, driver) {
            return Ok(Some(whole));
        }
        if let Some(place) = place
            && let Some(spare) = room.spare().filter(|spare| spare.capacity() == 0)
        {
            *spare = self.lines[place.line].spares.pop().unwrap_or_default();
        }
        self.backlog.take(wanted, room, driver)
    }

    /// Whether a new receive may have the engine's next message for it, outside any line, and
    /// overtake nothing that is here.
    #[inline]
    pub(super) fn is_clear_for(&self, wanted: Match) -> bool {
        self.waiting == 0
            && self.slice_watch.is_none()
            && self.backlog.is_empty()
            && is_tagged(wanted)
            && !wanted.source().is_some_and(|it| !self.lossy.is_empty() && self.lossy.contains(&it))
    }

    /// Has the next receive that names `sender` fail, so that none crosses the gap unawares.
    pub(super) fn note_loss(&mut self, sender: Peer, driver: &Driver) {
        if self.lossy.len() == self.lossy.capacity() {
            self.lossy.retain(|&peer| driver.domain.address_of(peer).is_ok());
        }
        self.lossy.insert(sender);
    }

    #[inline]
    pub(super) fn check_no_loss(&mut self, wanted: Match) -> Result<(), Error> {
        match !self.lossy.is_empty() && wanted.source().is_some_and(|it| self.lossy.remove(&it)) {
            true => Err(PeerFault::Lost.into()),
            false => Ok(()),
        }
    }

    fn wait(
        &mut self,
        wanted: Match,
        place: &mut Option<Place>,
        spare: Option<&mut Vec<u8>>,
        waker: &Waker,
        driver: &mut Driver,
    ) -> Result<(), Error> {
        let number = place.map_or_else(|| self.line_for(wanted), |place| place.line);
        let (line, mut ticket) = (&mut self.lines[number], place.map(|place| place.ticket));
        line.check(ticket)?;
        self.waiting += usize::from(ticket.is_none());
        line.receives.wait(&mut ticket, waker, &mut driver.deferred);
        *place = ticket.map(|ticket| Place { line: number, ticket });
        if let Some(spare) = spare.filter(|spare| spare.capacity() > 0) {
            line.spares.push(mem::take(spare));
        }
        line.watch(driver);
        line.check(ticket)
    }

    fn line_for(&mut self, wanted: Match) -> usize {
        if self.lines.get(self.latest).is_some_and(|line| line.wanted == wanted) {
            return self.latest;
        }
        *self.by_match.entry(wanted).or_insert_with(|| {
            self.lines.insert(Line {
                wanted,
                number: self.lines.vacant_key(),
                receives: WaitList::default(),
                spares: Vec::new(),
                watch: None,
                failure: None,
            })
        })
    }

    /// Watches count against the limit on receives, and must not keep a message from being taken.
    #[cold]
    fn free_a_receive(&mut self, driver: &mut Driver) {
        if let Some(watch) = self.lines.iter().find_map(|(_, line)| line.watch).or(self.slice_watch)
        {
            driver.engine().0.cancel(watch);
        }
    }

    fn leave(&mut self, place: Place, driver: &mut Driver) {
        let line = &mut self.lines[place.line];
        self.waiting -= 1;
        line.receives.leave(place.ticket, &mut driver.deferred);
        line.spares.truncate(line.receives.len());
        match line.watch {
            _ if !line.receives.is_empty() => line.tend(&self.backlog, driver),
            Some(watch) => _ = driver.engine().0.cancel(watch),
            None => {}
        }
        if place.line != self.latest {
            let older = mem::replace(&mut self.latest, place.line);
            self.remove_if_idle(older);
        }
    }

    /// A receive gives up. A message that had come for it is now any other's.
    pub(super) fn give_up(&mut self, place: Place, driver: &mut Driver) {
        self.leave(place, driver);
        if self.backlog.has_early() {
            self.tend_all(driver);
        }
    }

    /// Takes out the message that an operation has fetched for its poster, and so frees later ones.
    pub(super) fn take_fetched(&mut self, fetch: Operation, driver: &mut Driver) -> Option<Peeked> {
        let envelope = self.backlog.take_fetched(fetch)?;
        if !self.backlog.is_empty() {
            self.tend_all(driver);
        }
        Some(envelope)
    }

    /// Keeps whatever came for an operation whose poster does not want it.
    pub(super) fn keep_unwanted(&mut self, end: Completion, driver: &mut Driver) {
        if self.backlog.arriving_by(end.operation).is_some() {
            self.on_fetched(end, driver);
        } else if end.kind == OperationKind::Receive && end.result.is_ok() {
            let envelope = Peeked::from(&end);
            self.backlog.keep_early(envelope, end.buffer.with_len(end.len), driver);
            self.announce(&envelope, driver);
        }
    }

    /// A message has ended in a buffer of the node's own.
    pub(super) fn on_fetched(&mut self, end: Completion, driver: &mut Driver) {
        if let Some(envelope) = self.backlog.on_fetched(end) {
            self.announce(&envelope, driver);
        }
    }

    fn remove_if_idle(&mut self, number: usize) {
        if self.lines.get(number).is_some_and(|it| it.receives.is_empty() && it.watch.is_none()) {
            self.by_match.remove(&self.lines.remove(number).wanted);
        }
    }

    /// The line whose watch this is, if it is one.
    #[inline]
    pub(super) fn line_of(&self, operation: Operation, context: u64) -> Option<usize> {
        let number = (context ^ WATCH_CONTEXT) as usize;
        (self.lines.get(number)?.watch == Some(operation)).then_some(number)
    }

    /// A message has come straight into a line's vector.
    #[inline(always)]
    pub(super) fn on_message(&mut self, number: usize, end: Completion, driver: &mut Driver) {
        let line = &mut self.lines[number];
        line.watch = None;
        line.wake_one(driver);
        self.backlog.keep_early(Peeked::from(&end), end.buffer.with_len(end.len), driver);
        // If that receive is never polled again, another line may accept the message.
        if self.waiting > 1 {
            driver.want_review();
        }
    }

    pub(super) fn on_watch_ended(&mut self, number: usize, end: Completion, driver: &mut Driver) {
        if end.kind == OperationKind::Receive {
            return self.on_message(number, end, driver);
        }
        let line = &mut self.lines[number];
        line.watch = None;
        if end.kind == OperationKind::Arriving {
            driver.keep_for(Client::Backlog, end.operation);
            self.backlog.keep_arriving(&end, driver);
            // Another sender's may be whole first.
            line.tend(&self.backlog, driver);
        } else if !line.receives.is_empty() {
            if line.spares.len() < line.receives.len() {
                line.spares.push(end.buffer.into_vec());
            }
            match end.result {
                Ok(()) => line.wake_one(driver),
                Err(Error::Cancelled) => driver.want_watch(),
                Err(error) => line.fail(error, driver),
            }
        }
        if number != self.latest {
            self.remove_if_idle(number);
        }
    }

    /// Tells the lines that accept it of a message in the backlog.
    pub(super) fn announce(&mut self, envelope: &Peeked, driver: &mut Driver) {
        for (_, line) in &mut self.lines {
            if accepts(line.wanted, envelope, driver) {
                line.wake_one(driver);
            }
        }
    }

    /// Moves on the lines that were held up by a limit, or by a future that nobody polls.
    pub(super) fn review(&mut self, driver: &mut Driver) {
        if self.backlog.review(driver) | mem::take(&mut driver.lacks_watch) {
            self.tend_all(driver);
        }
    }

    fn tend_all(&mut self, driver: &mut Driver) {
        for (_, line) in &mut self.lines {
            if line.watch.is_none() || !self.backlog.is_empty() {
                line.tend(&self.backlog, driver);
            }
        }
    }

    pub(super) fn wake_all(&mut self, driver: &mut Driver) {
        for (_, line) in &mut self.lines {
            line.receives.wake_all(&mut driver.deferred);
        }
    }

    /// The receives that sleep in a line whose watch the limit on receives holds up.
    pub(super) fn held_up(&self) -> impl Iterator<Item = Intent> {
        let unwatched = self.lines.iter().filter(|(_, line)| line.watch.is_none());
        unwatched.flat_map(|(number, _)| self.waiting_in(number))
    }

    /// The receives that sleep in a line.
    pub(super) fn waiting_in(&self, number: usize) -> impl Iterator<Item = Intent> {
        let Line { wanted, receives, .. } = &self.lines[number];
        receives.sleepers().map(|since| Intent::receive(*wanted, since))
    }
}

impl Line {
    #[inline]
    fn check(&self, ticket: Option<Ticket>) -> Result<(), Error> {
        match (ticket, self.failure) {
            (Some(ticket), Some((before, error))) if ticket < before => Err(error),
            _ => Ok(()),
        }
    }

    /// Sees to it that the next message wakes somebody.
    fn tend(&mut self, backlog: &Backlog, driver: &mut Driver) {
        if !self.receives.has_sleepers() {
            return;
        }
        if !backlog.is_empty() && backlog.has_work_for(self.wanted, driver) {
            self.wake_one(driver);
        }
        self.watch(driver);
    }

    fn watch(&mut self, driver: &mut Driver) {
        if self.watch.is_some() {
            return;
        }
        let room = match is_tagged(self.wanted) {
            true => self.spares.pop().unwrap_or_default().into(),
            false => Buffer::empty(),
        };
        let options = Options::new().context(WATCH_CONTEXT | self.number as u64);
        let (domain, endpoint) = driver.engine();
        match domain.await_message_into(endpoint, self.wanted, room, options) {
            Ok(watch) => self.watch = Some(watch),
            Err(Refused { error: Error::Busy(_), buffer }) => {
                self.spares.push(buffer.into_vec());
                self.spares.truncate(self.receives.len());
                driver.want_watch();
            }
            Err(refused) => self.fail(refused.error, driver),
        }
    }

    #[inline]
    fn wake_one(&mut self, driver: &mut Driver) {
        self.receives.wake_one(&mut driver.deferred);
        // The one that was woken passes the turn on, unless it is never polled again.
        if self.receives.has_sleepers() {
            driver.want_watch();
        }
    }

    #[cold]
    fn fail(&mut self, error: Error, driver: &mut Driver) {
        self.failure = Some((self.receives.next_ticket(), error));
        self.receives.wake_all(&mut driver.deferred);
    }
}
