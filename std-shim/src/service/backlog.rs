//! Messages that have left the engine's queue, but that no receive has finished with.
//!
//! A long message is fetched when a receive finds it, and its sender may stall half-way. So it
//! belongs to no receive until it is whole, and receives look past it to other senders' messages.
//! To get at those they claim its sender's later ones too, which wait behind it, in order and
//! still under the sender's credit.

use std::collections::VecDeque;
use std::mem;

use cambric_core::{
    Awaited, Buffer, Claim, Completion, Error, Match, Operation, Options, Peeked, Peer, Refused,
};

use super::driver::Driver;
use super::memory::Room;

/// A receive from anyone fetches no further message while this many bytes are on their way. It
/// counts only messages up to twice as long, so a slow giant holds up nothing much shorter.
const MOVING_BYTES: u64 = 256 << 20;
/// A message that has not advanced in this many reviews is not counted either.
const STALL_REVIEWS: u32 = 10;

/// A message whose bytes are in its receive's [`Room`], as far as they fit.
#[derive(Clone, Copy)]
pub(super) struct Whole {
    pub(super) from: Peer,
    pub(super) tag: u64,
    pub(super) len: u64,
}

/// A message that has been set aside in the engine.
#[derive(Clone, Copy)]
pub(super) struct Claimed {
    pub(super) claim: Claim,
    pub(super) envelope: Peeked,
}

struct Fetch {
    operation: Operation,
    /// The bytes that were still to come at the last review, and for how many that has been so.
    left: u64,
    idle_reviews: u32,
}

enum Stage {
    Claimed(Claim),
    Arriving(Fetch),
    Arrived(Buffer, Ending),
}

impl Stage {
    fn arriving(operation: Operation) -> Self {
        Self::Arriving(Fetch { operation, left: u64::MAX, idle_reviews: 0 })
    }
}

/// How the receive of a message ended.
type Ending = Result<(), Error>;

enum Fetched {
    /// The buffer is back in its room.
    Ended(Ending),
    Begun(Operation),
}

struct Held {
    envelope: Peeked,
    stage: Stage,
}

struct Sender {
    peer: Peer,
    messages: VecDeque<Held>,
    /// The lengths of those that are arriving, unless they have stalled.
    moving: Vec<u64>,
}

#[derive(Clone, Copy)]
struct Place {
    sender: usize,
    message: usize,
}

#[derive(Default)]
pub(super) struct Backlog {
    /// Messages that came straight into a line's vector, when no other awaited a receive.
    early: VecDeque<(Peeked, Buffer)>,
    /// The first of those was there at the last review.
    is_first_old: bool,
    /// Each has a message.
    senders: Vec<Sender>,
}

impl Whole {
    #[inline]
    pub(super) fn of(&Peeked { peer, tag, len, .. }: &Peeked) -> Self {
        Self { from: peer, tag: tag.unwrap_or(0), len }
    }
}

impl Backlog {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.early.is_empty() && self.senders.is_empty()
    }

    pub(super) fn has_early(&self) -> bool {
        !self.early.is_empty()
    }

    /// Keeps a message that came when the engine had none, behind any that are here.
    #[inline]
    pub(super) fn keep_early(&mut self, envelope: Peeked, bytes: Buffer, driver: &mut Driver) {
        if self.senders.is_empty() {
            self.early.push_back((envelope, bytes));
        } else {
            self.push(Held { envelope, stage: Stage::Arrived(bytes, Ok(())) }, driver);
        }
    }

    /// This comes before [`take`](Self::take), which sees only later messages.
    #[inline]
    pub(super) fn take_early(
        &mut self,
        wanted: Match,
        room: &mut impl Room,
        driver: &Driver,
    ) -> Option<Whole> {
        let (envelope, bytes) = match accepts(wanted, &self.early.front()?.0, driver) {
            true => self.early.pop_front().inspect(|_| self.is_first_old = false),
            false => self.early.remove(self.find_early(wanted, driver)?),
        }?;
        room.put_back(bytes);
        Some(Whole::of(&envelope))
    }

    #[cold]
    fn find_early(&self, wanted: Match, driver: &Driver) -> Option<usize> {
        self.early.iter().position(|(envelope, _)| accepts(wanted, envelope, driver))
    }

    /// Takes the first whole message that `wanted` accepts, here or in the engine, and starts to
    /// fetch those that it passes. `None` means that there is none yet.
    #[inline]
    pub(super) fn take(
        &mut self,
        wanted: Match,
        room: &mut impl Room,
        driver: &mut Driver,
    ) -> Result<Option<Whole>, Error> {
        loop {
            let ended = if !self.senders.is_empty()
                && let Some(place) = self.find(wanted, driver)
            {
                self.advance(place, room, driver)?
            } else if driver.has_unexpected()
                && let Some(message) = claim(wanted, driver)?
            {
                self.admit(message, wanted, room, driver).map(|result| (message.envelope, result))
            } else {
                return Ok(None);
            };
            if let Some((envelope, ending)) = ended
                && is_received(ending, wanted)?
            {
                return Ok(Some(Whole::of(&envelope)));
            }
        }
    }

    /// Whether [`take`](Self::take) would find something to do here.
    pub(super) fn has_work_for(&self, wanted: Match, driver: &Driver) -> bool {
        self.find_early(wanted, driver).is_some() || self.find(wanted, driver).is_some()
    }

    /// Of each sender's first message that `wanted` accepts: one that is whole, or else one that
    /// may be fetched.
    fn find(&self, wanted: Match, driver: &Driver) -> Option<Place> {
        let mut claimed = None;
        for (index, sender) in self.senders.iter().enumerate() {
            let Some(message) = sender.first_for(wanted, driver) else { continue };
            let (held, place) = (&sender.messages[message], Place { sender: index, message });
            match held.stage {
                Stage::Arrived(..) => return Some(place),
                Stage::Claimed(_)
                    if claimed.is_none() && self.may_fetch(&held.envelope, wanted) =>
                {
                    claimed = Some(place);
                }
                _ => {}
            }
        }
        claimed
    }

    /// Whether no message is on its way, but for those that have stalled.
    fn is_still(&self) -> bool {
        self.senders.iter().all(|sender| sender.moving.is_empty())
    }

    fn may_fetch(&self, envelope: &Peeked, wanted: Match) -> bool {
        let moving = self.senders.iter().flat_map(|sender| &sender.moving);
        wanted.source().is_some()
            || moving.filter(|&&len| len / 2 <= envelope.len).sum::<u64>() < MOVING_BYTES
    }

    /// Receives a message that has just been claimed, if it is its turn, or else holds it.
    #[inline(never)]
    fn admit(
        &mut self,
        message: Claimed,
        wanted: Match,
        room: &mut impl Room,
        driver: &mut Driver,
    ) -> Option<Ending> {
        let Claimed { claim, envelope } = message;
        let is_next = self.senders.is_empty() || self.is_next(&envelope, wanted, driver);
        let stage = match is_next.then(|| fetch(message, self.is_still(), room, driver)) {
            Some(Ok(Fetched::Ended(ending))) => return Some(ending),
            Some(Ok(Fetched::Begun(operation))) => Stage::arriving(operation),
            _ => Stage::Claimed(claim),
        };
        self.push(Held { envelope, stage }, driver);
        None
    }

    #[cold]
    fn is_next(&self, envelope: &Peeked, wanted: Match, driver: &Driver) -> bool {
        let is_ahead =
            |it: &Sender| it.peer == envelope.peer && it.first_for(wanted, driver).is_some();
        !self.senders.iter().any(is_ahead) && self.may_fetch(envelope, wanted)
    }

    /// Keeps a message that was claimed by mistake, for the receive that wants it.
    pub(super) fn hold(&mut self, message: Claimed, driver: &mut Driver) {
        self.push(
            Held { envelope: message.envelope, stage: Stage::Claimed(message.claim) },
            driver,
        );
    }

    /// Keeps a message that has begun to arrive in a watch's buffer.
    pub(super) fn keep_arriving(&mut self, start: &Completion, driver: &mut Driver) {
        let mut envelope = Peeked::from(start);
        envelope.is_whole = false;
        self.push(Held { envelope, stage: Stage::arriving(start.operation) }, driver);
    }

    #[cold]
    fn push(&mut self, held: Held, driver: &mut Driver) {
        let peer = held.envelope.peer;
        let index =
            self.senders.iter().position(|sender| sender.peer == peer).unwrap_or_else(|| {
                self.senders.push(Sender { peer, messages: VecDeque::new(), moving: Vec::new() });
                self.senders.len() - 1
            });
        if let Stage::Arriving(_) = held.stage {
            self.senders[index].moving.push(held.envelope.len);
            driver.want_review();
        }
        self.senders[index].messages.push_back(held);
    }

    /// Fetches a held message, and takes it out if it is whole.
    #[cold]
    fn advance(
        &mut self,
        place: Place,
        room: &mut impl Room,
        driver: &mut Driver,
    ) -> Result<Option<(Peeked, Ending)>, Error> {
        let is_still = self.is_still();
        let sender = &mut self.senders[place.sender];
        let held = &mut sender.messages[place.message];
        let envelope = held.envelope;
        let ending = match &mut held.stage {
            Stage::Claimed(claim) => {
                match fetch(Claimed { claim: *claim, envelope }, is_still, room, driver)? {
                    Fetched::Ended(ending) => ending,
                    Fetched::Begun(operation) => {
                        held.stage = Stage::arriving(operation);
                        sender.moving.push(envelope.len);
                        driver.want_review();
                        return Ok(None);
                    }
                }
            }
            Stage::Arriving(_) => return Ok(None),
            Stage::Arrived(buffer, ending) => {
                room.put_back(mem::take(buffer));
                *ending
            }
        };
        self.remove(place);
        Ok(Some((envelope, ending)))
    }

    fn remove(&mut self, place: Place) {
        // The sender goes to the back, so that all take turns.
        let mut sender = self.senders.remove(place.sender);
        sender.messages.remove(place.message);
        if !sender.messages.is_empty() {
            self.senders.push(sender);
        }
    }

    fn place_of(&self, fetch: Operation) -> Option<Place> {
        let is_its = |it: &Held| matches!(&it.stage, Stage::Arriving(it) if it.operation == fetch);
        self.senders.iter().enumerate().find_map(|(index, sender)| {
            Some(Place { sender: index, message: sender.messages.iter().position(is_its)? })
        })
    }

    /// The message that is arriving by this operation, if one is.
    pub(super) fn arriving_by(&self, fetch: Operation) -> Option<Peeked> {
        self.place_of(fetch).map(|it| self.senders[it.sender].messages[it.message].envelope)
    }

    /// A fetch has ended. It says of which message.
    pub(super) fn on_fetched(&mut self, end: Completion) -> Option<Peeked> {
        let place = self.place_of(end.operation)?;
        let held = self.senders[place.sender].stop_counting(place.message);
        held.stage = Stage::Arrived(end.buffer.with_len(end.len), end.result);
        Some(held.envelope)
    }

    /// Takes out a message whose fetch has ended, and which no other receive may have.
    pub(super) fn take_fetched(&mut self, fetch: Operation) -> Option<Peeked> {
        let place = self.place_of(fetch)?;
        let envelope = self.senders[place.sender].stop_counting(place.message).envelope;
        self.remove(place);
        Some(envelope)
    }

    /// Says whether a message may be waiting for a receive that sleeps.
    pub(super) fn review(&mut self, driver: &mut Driver) -> bool {
        self.find_stalls(driver);
        let is_stuck = mem::replace(&mut self.is_first_old, !self.early.is_empty());
        if self.has_early() && !is_stuck {
            driver.want_review();
        }
        is_stuck || !self.senders.is_empty()
    }

    fn find_stalls(&mut self, driver: &mut Driver) {
        if self.is_still() {
            return;
        }
        let pending = driver.domain.pending(driver.own.endpoint).into_iter().flatten();
        let left: foldhash::HashMap<_, _> = pending
            .filter_map(|it| match it.waits_for {
                Awaited::Bytes(left) => Some((it.operation, left)),
                _ => None,
            })
            .collect();
        for sender in &mut self.senders {
            sender.moving.clear();
            for held in &mut sender.messages {
                let Stage::Arriving(fetch) = &mut held.stage else { continue };
                let left = left.get(&fetch.operation).copied().unwrap_or(0);
                fetch.idle_reviews = if left == fetch.left { fetch.idle_reviews + 1 } else { 0 };
                fetch.left = left;
                if fetch.idle_reviews < STALL_REVIEWS {
                    sender.moving.push(held.envelope.len);
                }
            }
        }
        driver.want_review();
    }

    /// The messages that await a receive. One that is arriving is an operation of the engine's.
    pub(super) fn waiting(&self) -> impl Iterator<Item = Peeked> {
        let held = self.senders.iter().flat_map(|sender| &sender.messages);
        let held = held.filter(|held| !matches!(held.stage, Stage::Arriving(_)));
        self.early.iter().map(|(envelope, _)| *envelope).chain(held.map(|held| held.envelope))
    }
}

impl Sender {
    /// A message is no longer on its way.
    fn stop_counting(&mut self, message: usize) -> &mut Held {
        let held = &mut self.messages[message];
        if let Some(index) = self.moving.iter().position(|&len| len == held.envelope.len) {
            self.moving.swap_remove(index);
        }
        held
    }

    fn first_for(&self, wanted: Match, driver: &Driver) -> Option<usize> {
        if !driver.listens_to(wanted, self.peer) {
            return None;
        }
        self.messages.iter().position(|held| has_tag_for(&held.envelope, wanted))
    }
}

/// Whether a receive has its message, or must look for another.
#[inline]
pub(super) fn is_received(ending: Ending, wanted: Match) -> Result<bool, Error> {
    match ending {
        Ok(()) | Err(Error::Truncated { .. }) => Ok(true),
        // It will never be whole, through no fault of a peer that `wanted` names.
        Err(Error::Abandoned | Error::Stale(_) | Error::Cancelled) => Ok(false),
        Err(Error::Peer(_)) if wanted.source().is_none() => Ok(false),
        Err(error) => Err(error),
    }
}

#[inline]
pub(super) fn accepts(wanted: Match, envelope: &Peeked, driver: &Driver) -> bool {
    has_tag_for(envelope, wanted) && driver.listens_to(wanted, envelope.peer)
}

#[inline]
fn has_tag_for(envelope: &Peeked, wanted: Match) -> bool {
    wanted.matches(envelope.tag, wanted.source().unwrap_or(envelope.peer))
}

#[inline]
pub(super) fn claim(wanted: Match, driver: &mut Driver) -> Result<Option<Claimed>, Error> {
    let claimed = driver.domain.claim(driver.own.endpoint, wanted)?;
    Ok(claimed.map(|(claim, envelope)| Claimed { claim, envelope }))
}

/// Starts to receive a message. An error, for lack of a receive or of memory, leaves the claim.
#[inline]
fn fetch(
    message: Claimed,
    is_alone: bool,
    room: &mut impl Room,
    driver: &mut Driver,
) -> Result<Fetched, Error> {
    let buffer = room.buffer_for(&message.envelope, is_alone, driver)?;
    let operation = match driver.engine().0.receive_claimed(message.claim, buffer, Options::new()) {
        Ok(operation) => operation,
        Err(Refused { error, buffer }) => {
            room.put_back(buffer);
            return if let Error::Busy(_) = error {
                Err(error)
            } else {
                Ok(Fetched::Ended(Err(error)))
            };
        }
    };
    let Some((buffer, result)) =
        driver.finished_among_others(operation).map(|it| (it.buffer, it.result))
    else {
        room.leave_with(operation, driver);
        return Ok(Fetched::Begun(operation));
    };
    room.put_back(buffer);
    Ok(Fetched::Ended(result))
}
