//! Sends, reads and writes, from their posting to their end.
//!
//! Requests are made a region of the pool at a time, and each keeps its registered buffer. One
//! that meets receiver-not-ready is posted again after a pause.
#![allow(unsafe_code)]

use core::mem;
use core::time::Duration;
use std::sync::Arc;

use cambric_hal::{
    Error, Incident, Instant, LandingQueue, MemorySource, PeerSlot, Sink, Token, View, ViewMut,
};

use super::card::{Card, Handle};
use super::peers::{Peer, Peers, State};
use super::queues::{AnyDriver, Driver, Queues};
use super::setup::Shape;
use super::{span_of, start_of};
use crate::efa::Status;
use crate::efa::ring::{Span, Work};
use crate::object::SendBuffers;

const FIRST_PAUSE: Duration = Duration::from_micros(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// Protocol v4's write to nowhere. A stock peer asks for a handshake with it, and takes it quietly.
const PROBE: [u8; 8] = [70, 4, 0, 0, 0, 0, 0, 0];

/// Added to the slot of a request that ends with more to do than a plain packet. No lookup finds
/// such a slot, so plain packets need no other test.
pub(super) const MARK: u32 = 1 << 31;
/// The slot of a request that is free, or whose slot has closed.
const NOBODY: PeerSlot = PeerSlot(MARK - 1);

pub(super) struct Outbox {
    pub(super) buffers: SendBuffers,
    /// By id.
    requests: Vec<Request>,
    /// The first free request, or no id if there is none so far.
    first_free: u16,
    /// How many are free or may yet be made.
    available: u32,
    sizes: Sizes,
    /// Requests that met receiver-not-ready, and are not with the card.
    refused: Vec<u16>,
    /// When `refused` next needs a look.
    pub(super) due: Instant,
    pub(super) retry_not_ready: bool,
    /// What pauses are timed by, if not by the time of a poll.
    pub(super) clock: Option<fn() -> Instant>,
}

/// The most bytes in a buffer, and in a send entry.
#[derive(Clone, Copy)]
struct Sizes {
    buffer: usize,
    inline: usize,
}

/// How many of the requests that others have left a peer may take, so that peers which have
/// stalled cannot hold up the rest. The value is how many must stay free for each of its own.
#[derive(Clone, Copy)]
pub(super) enum Share {
    Third = 2,
    /// For zero-copy messages. They wait for the peer's user, so they leave room for its packets.
    Fifth = 4,
}

/// What a plain packet needs comes first, to share a cache line.
#[repr(C)]
struct Request {
    /// As long as what was last copied in.
    buffer: Span,
    sizes: Sizes,
    marked_slot: u32,
    id: u16,
    next_free: u16,
    /// The peer's when it was posted, if that has changed since.
    old_qkey: Option<u32>,
    /// A free request's is `Packet`.
    purpose: Purpose,
    /// What it does, if it has a token. Otherwise it sends its buffer.
    held: Work,
    /// Once its slot has closed, the handle that the card may still need.
    orphaned: Option<Arc<Handle>>,
}

impl Request {
    fn slot(&self) -> PeerSlot {
        PeerSlot(self.marked_slot & !MARK)
    }

    fn set_purpose(&mut self, purpose: Purpose) {
        self.purpose = purpose;
        self.marked_slot |= MARK;
    }

    /// Copies a header and a payload into the buffer, in place of all but its first `kept` bytes.
    #[inline]
    fn stage(&mut self, kept: usize, header: View<'_>, payload: View<'_>) -> Span {
        let len = kept + header.len() + payload.len();
        assert!(len <= self.sizes.buffer, "the packet is too long");
        self.buffer.len = len as u32;
        // SAFETY: the bytes fit the buffer, which the card does not have.
        unsafe {
            let start = start_of(self.buffer).add(kept);
            ViewMut::from_raw(start, header.len()).copy_from(header);
            start.add(header.len()).copy_from_nonoverlapping(payload.start(), payload.len());
        }
        self.buffer
    }

    /// Posts its work, whatever that is.
    ///
    /// # Safety
    /// It is not with the card, and still has its memory.
    #[inline(never)]
    unsafe fn post(&self, driver: &mut dyn Driver, peer: &Peer, more: bool) {
        let work = self.purpose.token().map_or_else(|| self.packet(), |_| self.held);
        let to = peer.destination(&work, self.old_qkey.unwrap_or(peer.to.qkey()));
        // SAFETY: there are as many ids as the depth, and the peer or its orphans keep the handle.
        unsafe { driver.post(self.id, peer, to, work, more) };
    }

    #[cold]
    #[inline(never)]
    fn stage_apart(&mut self, header: View<'_>, payload: View<'_>) {
        self.stage(0, header, payload);
    }

    /// The work that sends its buffer.
    #[inline]
    fn packet(&self) -> Work {
        match self.buffer.len as usize {
            len if len > self.sizes.inline => Work::Send(self.buffer),
            len if len > Work::MAX_INLINE => Work::Wide(self.buffer),
            _ => self.inline(),
        }
    }

    #[inline]
    fn inline(&self) -> Work {
        // SAFETY: every buffer is longer than this, and is initialised.
        Work::Inline(self.buffer.len as u8, unsafe { start_of(self.buffer).cast().read() })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Packet,
    Probe,
    /// It uses the engine's memory.
    Held(Token),
    /// It does, and the engine wants that back.
    Recalled(Token),
}

impl Purpose {
    fn token(self) -> Option<Token> {
        match self {
            Self::Held(token) | Self::Recalled(token) => Some(token),
            Self::Packet | Self::Probe => None,
        }
    }
}

/// Leave to post one request to a peer.
pub(super) struct Ticket<'a> {
    request: &'a mut Request,
    peer: &'a mut Peer,
}

impl Outbox {
    pub(super) fn new(
        card: &Card,
        source: &'static dyn MemorySource,
        shape: Shape,
    ) -> Result<Self, Error> {
        let sizes = Sizes { buffer: card.route.max_packet, inline: shape.inline as usize };
        let mut outbox = Self {
            buffers: SendBuffers::new(&card.domain, source, shape.sends, sizes.buffer)?,
            requests: Vec::with_capacity(shape.sends as usize),
            first_free: u16::MAX,
            available: shape.sends,
            sizes,
            refused: Vec::with_capacity(shape.sends as usize),
            due: Instant::NEVER,
            retry_not_ready: true,
            clock: None,
        };
        outbox.add_requests();
        Ok(outbox)
    }

    /// The free request that a peer may take, if any.
    #[inline]
    pub(super) fn vacancy(&self, peer: &Peer, share: Share) -> Option<usize> {
        let may = peer.state == State::Ready && peer.unfinished * (share as u32) < self.available;
        let id = usize::from(self.first_free);
        (may && id < self.requests.len()).then_some(id)
    }

    /// Takes the [`vacancy`](Self::vacancy).
    #[inline]
    pub(super) fn take<'a>(
        &'a mut self,
        id: usize,
        slot: PeerSlot,
        peer: &'a mut Peer,
    ) -> Ticket<'a> {
        let request = &mut self.requests[id];
        self.first_free = request.next_free;
        self.available -= 1;
        peer.unfinished += 1;
        request.marked_slot = slot.0;
        Ticket { request, peer }
    }

    /// Makes more requests, if none is free and more may be. Says whether it had to.
    pub(super) fn grow(&mut self) -> bool {
        let is_short = self.available > 0 && usize::from(self.first_free) >= self.requests.len();
        if is_short {
            self.add_requests();
        }
        is_short
    }

    fn add_requests(&mut self) {
        let wanted = self.buffers.per_region().min(self.buffers.available());
        for made in 0..wanted {
            let Some(index) = self.buffers.acquire() else { return self.available = made };
            let buffer = span_of(self.buffers.stage(index, &[]));
            let next_free = mem::replace(&mut self.first_free, self.requests.len() as u16);
            self.requests.push(Request {
                id: self.requests.len() as u16,
                buffer,
                sizes: self.sizes,
                marked_slot: NOBODY.0,
                old_qkey: None,
                next_free,
                purpose: Purpose::Packet,
                held: Work::Send(buffer),
                orphaned: None,
            });
        }
    }

    /// Ends a request that went well, if it is a plain packet. Says whether it did.
    #[inline]
    pub(super) fn finish_packet(&mut self, id: u16, peers: &mut Peers) -> bool {
        let Some(request) = self.requests.get_mut(usize::from(id)) else { return false };
        let Some(peer) = peers.record(PeerSlot(request.marked_slot)) else { return false };
        peer.end_request(true);
        self.free(id);
        true
    }

    /// Ends any request.
    pub(super) fn finish(
        &mut self,
        id: u16,
        result: &Result<(), Error>,
        peers: &mut Peers,
        sink: &mut impl Sink,
    ) {
        let request = &mut self.requests[usize::from(id)];
        request.old_qkey = None;
        match peers.get(request.slot()) {
            Some(peer) => peer.end_request(result.is_ok()),
            None => assert!(request.orphaned.take().is_some(), "the card ended a request twice"),
        }
        if let Some(token) = mem::replace(&mut request.purpose, Purpose::Packet).token() {
            sink.done(token, *result);
        }
        self.free(id);
    }

    #[inline]
    fn free(&mut self, id: u16) {
        let request = &mut self.requests[usize::from(id)];
        request.marked_slot = NOBODY.0;
        request.next_free = mem::replace(&mut self.first_free, id);
        self.available += 1;
    }

    /// Ends a request that has failed, or holds it back. Returns a peer that is down because of it.
    pub(super) fn fail(
        &mut self,
        id: u16,
        status: Status,
        peers: &mut Peers,
        now: Instant,
        sink: &mut impl Sink,
    ) -> Option<(PeerSlot, Error)> {
        let request = &self.requests[usize::from(id)];
        let (slot, &Request { old_qkey, held, purpose, .. }) = (request.slot(), request);
        let Some(peer) = peers.get(slot) else {
            self.finish(id, &Err(status.error(true)), peers, sink);
            return None;
        };
        let is_refusal = status == Status::NOT_READY;
        peer.has_answered |= is_refusal;
        if is_refusal && purpose != Purpose::Probe {
            sink.count(Incident::NotReady);
            if self.retry_not_ready && peer.state != State::Failed {
                self.hold_back(id, peer, self.time(now));
                return None;
            }
        }
        let error = status.error(peer.has_answered);
        let is_harmless = match purpose.token().map(|_| held) {
            // It was meant for another incarnation.
            _ if old_qkey.is_some_and(|old| old != peer.to.qkey()) => true,
            Some(Work::Read { .. } | Work::Write { .. } | Work::Message(..)) => {
                status.spares_peer()
            }
            _ => is_refusal && purpose == Purpose::Probe,
        };
        let is_news = !is_harmless && mem::replace(&mut peer.state, State::Failed) != State::Failed;
        self.finish(id, &Err(error), peers, sink);
        is_news.then_some((slot, error))
    }

    pub(super) fn time(&self, polled_at: Instant) -> Instant {
        self.clock.map_or(polled_at, |clock| clock())
    }

    fn hold_back(&mut self, id: u16, peer: &mut Peer, now: Instant) {
        if peer.state == State::Ready {
            // Senders that were refused together should not come back together.
            let pause = (FIRST_PAUSE * (1 << peer.pauses)).min(LONGEST_PAUSE);
            let jitter = pause * (now.as_nanos() % 61) as u32 / 128;
            peer.state = State::Paused(now + pause + jitter);
            peer.pauses += u8::from(pause < LONGEST_PAUSE);
        }
        self.refused.push(id);
        self.due = Instant::ZERO;
    }

    /// Posts refused requests whose pause is over, and ends those that are no longer wanted.
    pub(super) fn retry(
        &mut self,
        driver: &mut dyn Driver,
        peers: &mut Peers,
        now: Instant,
        sink: &mut impl Sink,
    ) {
        let now = self.time(now);
        if now < self.due {
            return;
        }
        self.due = Instant::NEVER;
        let mut refused = mem::take(&mut self.refused);
        refused.retain(|&id| {
            let slot = self.requests[usize::from(id)].slot();
            let Some(peer) = peers.get(slot).filter(|peer| peer.state != State::Failed) else {
                self.finish(id, &Err(Error::Cancelled), peers, sink);
                return false;
            };
            if !self.return_recalled(id, sink) {
                // With nothing else refused, nothing would end the pause.
                peer.state = State::Ready;
                self.finish(id, &Err(Error::Cancelled), peers, sink);
                return false;
            }
            match peer.state {
                State::Paused(until) if now < until => {
                    self.due = self.due.min(until);
                    return true;
                }
                _ => peer.state = State::Ready,
            }
            // SAFETY: the card has refused it, and it has not ended.
            unsafe { self.requests[usize::from(id)].post(driver, peer, true) };
            false
        });
        self.refused = refused;
        driver.flush_sends();
    }

    /// Lets go of a refused packet's payload, if it was recalled, by copying it. Answers `false`
    /// for a recalled write or zero-copy message, which is given up.
    fn return_recalled(&mut self, id: u16, sink: &mut impl Sink) -> bool {
        let request = &mut self.requests[usize::from(id)];
        let (Purpose::Recalled(token), Work::Gather(header, payload)) =
            (request.purpose, request.held)
        else {
            return !matches!(request.purpose, Purpose::Recalled(_));
        };
        // SAFETY: the payload is lent until its token is reported.
        let payload = unsafe { View::from_raw(start_of(payload), payload.len as usize) };
        request.stage(header.len as usize, View::EMPTY, payload);
        request.purpose = Purpose::Packet;
        sink.done(token, Ok(()));
        true
    }

    /// Has every request under `token` let go of the engine's memory when it is next refused.
    /// Those that the card has end soon by themselves.
    pub(super) fn recall(&mut self, token: Token) {
        for request in &mut self.requests {
            if request.purpose == Purpose::Held(token) {
                request.purpose = Purpose::Recalled(token);
                self.due = Instant::ZERO;
            }
        }
    }

    /// Ends every request, in a process whose memory the card does not reach.
    pub(super) fn abandon(&mut self, cause: Error, peers: &mut Peers, sink: &mut impl Sink) {
        for id in 0..self.requests.len() {
            if self.requests[id].slot() != NOBODY || self.requests[id].orphaned.is_some() {
                self.finish(id as u16, &Err(cause), peers, sink);
            }
        }
    }

    /// Has a slot's requests keep the Q_Key that its peer is about to change from.
    pub(super) fn keep_qkey(&mut self, slot: PeerSlot, qkey: u32) {
        for request in self.requests.iter_mut().filter(|request| request.slot() == slot) {
            request.old_qkey.get_or_insert(qkey);
            request.marked_slot |= MARK;
        }
    }

    /// Parts a slot from its requests, which end by themselves.
    pub(super) fn orphan(&mut self, slot: PeerSlot, peer: Peer) {
        let its = self.requests.iter_mut().filter(|request| request.slot() == slot);
        for request in its.take(peer.unfinished as usize) {
            request.marked_slot = NOBODY.0;
            request.orphaned = Some(peer.handle().clone());
            self.due = Instant::ZERO;
        }
    }
}

impl Ticket<'_> {
    /// Sends a copy of a packet.
    #[inline]
    pub(super) fn send(self, queues: &mut Queues, header: &[u8], payload: View<'_>, more: bool) {
        let Self { request, peer } = self;
        match header.len() {
            // These are copied without a call, across which the payload would have to be kept.
            8..=32 => _ = request.stage(0, header.into(), payload),
            _ => request.stage_apart(header.into(), payload),
        }
        // SAFETY: the request is new, and its buffer is its own.
        unsafe {
            let len = request.buffer.len as usize;
            match &mut queues.driver {
                AnyDriver::Rings(rings) if len > request.sizes.inline => {
                    rings.sends.post(request.id, peer.to, &Work::Send(request.buffer), more)
                }
                AnyDriver::Rings(rings) if len <= Work::MAX_INLINE => {
                    rings.sends.post(request.id, peer.to, &request.inline(), more)
                }
                _ => request.post(queues.any(), peer, more),
            }
        }
    }

    /// Sends a copy of a message to the peer's second queue pair.
    pub(super) fn land(
        self,
        driver: &mut dyn Driver,
        to: LandingQueue,
        (message, data): (View<'_>, Option<u32>),
        token: Token,
    ) {
        self.peer.landing = Some(to);
        let message = self.request.stage(0, View::EMPTY, message);
        // SAFETY: the buffer is the request's own.
        unsafe { self.hold(driver, Work::Message(message, data), token, true) };
    }

    /// Sends a packet that the peer's card must answer, and the peer ignores.
    pub(super) fn probe(self, queues: &mut Queues) {
        self.request.set_purpose(Purpose::Probe);
        self.send(queues, &PROBE, View::EMPTY, false);
    }

    /// Sends a copy of the header, and the payload from where it is.
    ///
    /// # Safety
    /// The payload stays readable and registered until `token` is reported.
    pub(super) unsafe fn lend(
        self,
        driver: &mut dyn Driver,
        header: &[u8],
        payload: Span,
        token: Token,
    ) {
        let header = self.request.stage(0, header.into(), View::EMPTY);
        // SAFETY: the caller's promise.
        unsafe { self.hold(driver, Work::Gather(header, payload), token, true) }
    }

    /// Posts work that ends by reporting `token`.
    ///
    /// # Safety
    /// Its memory stays valid and registered until then.
    pub(super) unsafe fn hold(self, driver: &mut dyn Driver, work: Work, token: Token, more: bool) {
        self.request.held = work;
        self.request.set_purpose(Purpose::Held(token));
        // SAFETY: it is new, and the caller promises the rest.
        unsafe { self.request.post(driver, self.peer, more) };
    }
}
