//! Sends, reads and writes, from their posting to their end.
//!
//! Requests are made a region of the pool at a time, and each keeps its registered buffer. One
//! that meets receiver-not-ready is posted again after a pause.
#![allow(unsafe_code)]

use core::hint::cold_path;
use core::mem;
use core::time::Duration;
use std::sync::Arc;

use cambric_hal::{
    Error, Full, Incident, Instant, LandingQueue, MemorySource, PeerSlot, Sink, Token, View,
    ViewMut,
};

use super::card::{Card, Handle};
use super::peers::{Peer, Peers, State};
use super::queues::Driver;
use super::setup::Shape;
use super::{span_of, start_of};
use crate::efa::Status;
use crate::efa::ring::{Span, Work};
use crate::object::SendBuffers;

const FIRST_PAUSE: Duration = Duration::from_micros(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// Protocol v4's write to nowhere. A stock peer asks for a handshake with it, and takes it quietly.
const PROBE: [u8; 8] = [70, 4, 0, 0, 0, 0, 0, 0];

/// The slot of a request that is free, or whose slot has closed.
const NOBODY: PeerSlot = PeerSlot(u32::MAX);

pub(super) struct Outbox {
    pub(super) buffers: SendBuffers,
    /// By id.
    requests: Vec<Request>,
    /// The first free request, or no id if there is none so far.
    first_free: u32,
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

struct Request {
    /// As long as what was last copied in.
    buffer: Span,
    slot: PeerSlot,
    /// The peer's when it was posted.
    qkey: u32,
    next_free: u32,
    /// A free request's is `Packet`.
    purpose: Purpose,
    /// What it does, if it has a token. Otherwise it sends its buffer.
    held: Work,
    /// Once its slot has closed, the handle that the card may still need.
    orphaned: Option<Arc<Handle>>,
}

impl Request {
    /// Makes its buffer this long.
    #[inline]
    fn resize(&mut self, len: usize, sizes: &Sizes) -> Span {
        assert!(len <= sizes.buffer, "the packet is too long");
        // Reading the span after its length was stored would stall.
        let resized = Span { len: len as u32, ..self.buffer };
        self.buffer.len = resized.len;
        resized
    }

    /// Copies bytes into the buffer, in place of all but its first `kept`.
    fn stage(&mut self, kept: usize, bytes: View<'_>, sizes: &Sizes) -> Span {
        let buffer = self.resize(kept + bytes.len(), sizes);
        // SAFETY: the bytes fit the buffer, which the card does not have.
        unsafe { fill(buffer, kept, bytes) };
        buffer
    }

    /// The work that sends its buffer.
    #[inline]
    fn packet(&self, sizes: &Sizes) -> Work {
        match self.buffer.len as usize {
            len if len > sizes.inline => Work::Send(self.buffer),
            len if len > Work::MAX_INLINE => Work::Wide(self.buffer),
            // SAFETY: every buffer is longer than this, and is initialised.
            len => Work::Inline(len as u8, unsafe { start_of(self.buffer).cast().read() }),
        }
    }
}

/// # Safety
/// The bytes fit the buffer from `at` on, and the card does not have it.
#[inline]
unsafe fn fill(buffer: Span, at: usize, bytes: View<'_>) {
    // SAFETY: the caller's promise.
    unsafe { ViewMut::from_raw(start_of(buffer).add(at), bytes.len()) }.copy_from(bytes);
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
    sizes: &'a Sizes,
    peer: &'a mut Peer,
    id: u16,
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
            first_free: u32::MAX,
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

    /// Takes a free request. If there is none, it makes more for the next poll, as one of its chores.
    #[inline]
    pub(super) fn admit<'a>(
        &'a mut self,
        peers: &'a mut Peers,
        slot: PeerSlot,
        share: Share,
        has_chores: &mut bool,
    ) -> Result<Ticket<'a>, Full> {
        let peer = peers.get(slot).ok_or(Full)?;
        if peer.state != State::Ready || peer.unfinished * share as u32 >= self.available {
            return Err(Full);
        }
        if self.first_free as usize >= self.requests.len() {
            self.add_requests();
            (self.due, *has_chores) = (Instant::ZERO, true);
            return Err(Full);
        }
        let id = self.first_free;
        let request = &mut self.requests[id as usize];
        self.first_free = request.next_free;
        self.available -= 1;
        peer.unfinished += 1;
        request.slot = slot;
        request.qkey = peer.to.qkey();
        Ok(Ticket { request, sizes: &self.sizes, peer, id: id as u16 })
    }

    #[cold]
    #[inline(never)]
    fn add_requests(&mut self) {
        let wanted = self.buffers.per_region().min(self.buffers.available());
        for made in 0..wanted {
            let Some(index) = self.buffers.acquire() else { return self.available = made };
            let buffer = span_of(self.buffers.stage(index, &[]));
            let next_free = mem::replace(&mut self.first_free, self.requests.len() as u32);
            self.requests.push(Request {
                buffer,
                slot: NOBODY,
                qkey: 0,
                next_free,
                purpose: Purpose::Packet,
                held: Work::Send(buffer),
                orphaned: None,
            });
        }
    }

    /// Ends a request that the card has carried out.
    #[inline]
    pub(super) fn complete(&mut self, id: u16, peers: &mut Peers, sink: &mut impl Sink) {
        if let Some(peer) = self.finish(id, &Ok(()), peers, sink) {
            peer.has_answered = true;
            peer.pauses = 0;
        }
    }

    #[inline]
    fn finish<'a>(
        &mut self,
        id: u16,
        result: &Result<(), Error>,
        peers: &'a mut Peers,
        sink: &mut impl Sink,
    ) -> Option<&'a mut Peer> {
        let request = &mut self.requests[usize::from(id)];
        request.next_free = mem::replace(&mut self.first_free, id.into());
        self.available += 1;
        let slot = mem::replace(&mut request.slot, NOBODY);
        if request.purpose != Purpose::Packet {
            cold_path();
            let token = mem::replace(&mut request.purpose, Purpose::Packet).token();
            token.inspect(|&token| sink.done(token, *result));
        }
        let Some(peer) = peers.get(slot) else {
            cold_path();
            assert!(request.orphaned.take().is_some(), "the card ended a request twice");
            return None;
        };
        peer.unfinished -= 1;
        Some(peer)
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
        let Request { slot, qkey, held, purpose, .. } = self.requests[usize::from(id)];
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
            _ if qkey != peer.to.qkey() => true,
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
            let slot = self.requests[usize::from(id)].slot;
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
            let request = &self.requests[usize::from(id)];
            let work =
                request.purpose.token().map_or(request.packet(&self.sizes), |_| request.held);
            // SAFETY: the request still has its place, its memory and its peer's handle.
            unsafe {
                driver.write(id, &peer.handle, &peer.destination(&work, request.qkey), &work)
            };
            driver.commit(true);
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
        request.stage(header.len as usize, payload, &self.sizes);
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
            if self.requests[id].slot != NOBODY || self.requests[id].orphaned.is_some() {
                self.finish(id as u16, &Err(cause), peers, sink);
            }
        }
    }

    /// Parts a slot from its requests, which end by themselves.
    pub(super) fn orphan(&mut self, slot: PeerSlot, peer: Peer) {
        let its = self.requests.iter_mut().filter(|request| request.slot == slot);
        for request in its.take(peer.unfinished as usize) {
            request.slot = NOBODY;
            request.orphaned = Some(peer.handle.clone());
            self.due = Instant::ZERO;
        }
    }
}

impl Ticket<'_> {
    /// Sends a copy of a packet.
    #[inline]
    pub(super) fn send(
        self,
        driver: &mut (impl Driver + ?Sized),
        header: &[u8],
        payload: View<'_>,
        more: bool,
    ) {
        let (Self { request, sizes, peer, id }, header) = (self, View::from(header));
        let len = header.len() + payload.len();
        let buffer = request.resize(len, sizes);
        // SAFETY: as in `hold`. Both parts fit the buffer, which is the request's own.
        unsafe {
            if len > sizes.inline {
                // With the entry first, little has to be kept across the copies.
                driver.write(id, &peer.handle, &peer.to, &Work::Send(buffer));
                fill(buffer, 0, header);
                fill(buffer, header.len(), payload);
            } else {
                fill(buffer, 0, header);
                fill(buffer, header.len(), payload);
                driver.write(id, &peer.handle, &peer.to, &request.packet(sizes));
            }
        }
        driver.commit(more);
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
        let message = self.request.stage(0, message, self.sizes);
        // SAFETY: the buffer is the request's own.
        unsafe { self.hold(driver, Work::Message(message, data), token, true) };
    }

    /// Sends a packet that the peer's card must answer, and the peer ignores.
    pub(super) fn probe(self, driver: &mut dyn Driver) {
        self.request.purpose = Purpose::Probe;
        self.send(driver, &PROBE, View::EMPTY, false);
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
        let header = self.request.stage(0, header.into(), self.sizes);
        // SAFETY: the caller's promise.
        unsafe { self.hold(driver, Work::Gather(header, payload), token, true) }
    }

    /// Posts work that ends by reporting `token`.
    ///
    /// # Safety
    /// Its memory stays valid and registered until then.
    pub(super) unsafe fn hold(self, driver: &mut dyn Driver, work: Work, token: Token, more: bool) {
        self.request.held = work;
        self.request.purpose = Purpose::Held(token);
        let to = self.peer.destination(&work, self.peer.to.qkey());
        // SAFETY: there are as many ids as the depth, and the peer or its orphans keep the handle.
        unsafe { driver.write(self.id, &self.peer.handle, &to, &work) };
        driver.commit(more);
    }
}
