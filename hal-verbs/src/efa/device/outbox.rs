//! Sends, reads and writes, from their posting to their end.
//!
//! Each has a registered buffer, whose number is its request id. A request that meets
//! receiver-not-ready keeps it, and is posted again after a pause.
#![allow(unsafe_code)]

use core::mem;
use core::ptr::NonNull;
use core::time::Duration;
use std::sync::Arc;

use cambric_hal::{
    Error, Full, Incident, Instant, LandingQueue, MemorySource, PeerSlot, Sink, Token, View,
    ViewMut,
};

use super::card::{Card, Handle};
use super::landing;
use super::peers::{Peer, Peers, State};
use super::queues::Queues;
use super::setup::Shape;
use super::span_of;
use crate::efa::Status;
use crate::efa::ring::{Span, Work};
use crate::object::SendBuffers;

pub(super) const FIRST_PAUSE: Duration = Duration::from_micros(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// Protocol v4's write to nowhere. A stock peer asks for a handshake with it, and takes it quietly.
const PROBE: [u8; 8] = [70, 4, 0, 0, 0, 0, 0, 0];

pub(super) struct Outbox {
    pub(super) buffers: SendBuffers,
    requests: Box<[Request]>,
    max_inline: usize,
    /// Requests that met receiver-not-ready, and are not with the card.
    refused: Vec<u16>,
    /// When `refused` next needs a look.
    pub(super) due: Instant,
    pub(super) retry_not_ready: bool,
}

struct Request {
    owner: Owner,
    /// The peer's when it was posted.
    qkey: u32,
    work: Work,
    purpose: Purpose,
}

enum Owner {
    Nobody,
    Slot(PeerSlot),
    /// Its slot has closed. The card may still need the handle.
    Orphan(#[expect(dead_code, reason = "it is only kept alive")] Arc<Handle>),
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
    outbox: &'a mut Outbox,
    queues: &'a mut Queues,
    peer: &'a mut Peer,
    slot: PeerSlot,
    id: u32,
}

impl Outbox {
    pub(super) fn new(
        card: &Card,
        source: &'static dyn MemorySource,
        shape: Shape,
    ) -> Result<Self, Error> {
        let work = Work::Send(Span::default());
        let unused = |_| Request { owner: Owner::Nobody, qkey: 0, work, purpose: Purpose::Packet };
        Ok(Self {
            buffers: SendBuffers::new(&card.domain, source, shape.sends, card.route.max_packet)?,
            requests: (0..shape.sends).map(unused).collect(),
            max_inline: shape.inline as usize,
            refused: Vec::with_capacity(shape.sends as usize),
            due: Instant::NEVER,
            retry_not_ready: true,
        })
    }

    /// Takes a free request. A peer gets at most a third of those that others have left, so that
    /// peers which have stalled cannot hold up the rest.
    #[inline(always)]
    pub(super) fn admit<'a>(
        &'a mut self,
        queues: &'a mut Queues,
        peers: &'a mut Peers,
        slot: PeerSlot,
    ) -> Result<Ticket<'a>, Full> {
        let peer = peers.get(slot).ok_or(Full)?;
        if peer.state != State::Ready || u32::from(peer.unfinished) * 2 >= self.buffers.available()
        {
            return Err(Full);
        }
        let id = self.buffers.acquire().ok_or(Full)?;
        Ok(Ticket { outbox: self, queues, peer, slot, id })
    }

    /// Copies `parts` into a request's buffer, from `offset` on.
    #[inline(always)]
    fn stage(&mut self, id: u32, offset: usize, parts: &[View<'_>]) -> Span {
        span_of(self.buffers.stage(id, offset, parts))
    }

    /// Ends a request that the card has completed. Returns a peer that is down because of it.
    #[inline(always)]
    pub(super) fn complete(
        &mut self,
        id: u16,
        status: Status,
        peers: &mut Peers,
        now: Instant,
        sink: &mut impl Sink,
    ) -> Option<(PeerSlot, Error)> {
        if status != Status::OK {
            return self.fail(id, status, peers, now, sink);
        }
        if let Some(peer) = self.finish(id, Ok(()), peers, sink) {
            peer.has_answered = true;
            peer.pause = FIRST_PAUSE;
        }
        None
    }

    #[inline(always)]
    fn finish<'a>(
        &mut self,
        id: u16,
        result: Result<(), Error>,
        peers: &'a mut Peers,
        sink: &mut impl Sink,
    ) -> Option<&'a mut Peer> {
        let request = &mut self.requests[usize::from(id)];
        if let Some(token) = request.purpose.token() {
            sink.done(token, result);
        }
        self.buffers.release(id.into());
        let Owner::Slot(slot) = mem::replace(&mut request.owner, Owner::Nobody) else {
            return None;
        };
        let peer = peers.get(slot)?;
        peer.unfinished -= 1;
        Some(peer)
    }

    #[cold]
    #[inline(never)]
    fn fail(
        &mut self,
        id: u16,
        status: Status,
        peers: &mut Peers,
        now: Instant,
        sink: &mut impl Sink,
    ) -> Option<(PeerSlot, Error)> {
        let Request { ref owner, qkey, work, purpose } = self.requests[usize::from(id)];
        let slot = if let Owner::Slot(slot) = *owner { Some(slot) } else { None };
        let Some((slot, peer)) = slot.and_then(|slot| Some((slot, peers.get(slot)?))) else {
            self.finish(id, Err(status.error(true)), peers, sink);
            return None;
        };
        let is_refusal = status == Status::NOT_READY;
        peer.has_answered |= is_refusal;
        if is_refusal && purpose != Purpose::Probe {
            sink.count(Incident::NotReady);
            if self.retry_not_ready && peer.state != State::Failed {
                self.hold_back(id, peer, now);
                return None;
            }
        }
        let error = status.error(peer.has_answered);
        let is_harmless = match work {
            // It was meant for another incarnation.
            _ if qkey != peer.to.qkey => true,
            Work::Read { .. } | Work::Write { .. } | Work::Message(..) => status.spares_peer(),
            _ => is_refusal && purpose == Purpose::Probe,
        };
        let is_news = !is_harmless && mem::replace(&mut peer.state, State::Failed) != State::Failed;
        self.finish(id, Err(error), peers, sink);
        is_news.then_some((slot, error))
    }

    fn hold_back(&mut self, id: u16, peer: &mut Peer, now: Instant) {
        if peer.state == State::Ready {
            // Senders that were refused together should not come back together.
            let jitter = peer.pause * (now.as_nanos() % 61) as u32 / 128;
            peer.state = State::Paused(now + peer.pause + jitter);
            peer.pause = (peer.pause * 2).min(LONGEST_PAUSE);
        }
        self.refused.push(id);
        self.due = Instant::ZERO;
    }

    /// Posts refused requests whose pause is over, and ends those that are no longer wanted.
    #[cold]
    #[inline(never)]
    pub(super) fn retry(
        &mut self,
        queues: &mut Queues,
        peers: &mut Peers,
        now: Instant,
        sink: &mut impl Sink,
    ) {
        self.due = Instant::NEVER;
        let mut refused = mem::take(&mut self.refused);
        refused.retain(|&id| {
            let peer = match self.requests[usize::from(id)].owner {
                Owner::Slot(slot) => peers.get(slot).filter(|peer| peer.state != State::Failed),
                _ => None,
            };
            let Some(peer) = peer else {
                self.finish(id, Err(Error::Cancelled), peers, sink);
                return false;
            };
            if !self.return_recalled(id, sink) {
                // With nothing else refused, nothing would end the pause.
                peer.state = State::Ready;
                self.finish(id, Err(Error::Cancelled), peers, sink);
                return false;
            }
            match peer.state {
                State::Paused(until) if now < until => {
                    self.due = self.due.min(until);
                    return true;
                }
                _ => peer.state = State::Ready,
            }
            let Request { qkey, work, .. } = self.requests[usize::from(id)];
            let to = peer.destination(&work, qkey);
            // SAFETY: the request still has its place, its memory and its peer's handle.
            unsafe { queues.post(id, &peer.handle, to, work) };
            false
        });
        self.refused = refused;
        queues.flush_sends();
    }

    /// Lets go of a refused packet's payload, if it was recalled, by copying it. Answers `false`
    /// for a recalled write or zero-copy message, which is given up.
    fn return_recalled(&mut self, id: u16, sink: &mut impl Sink) -> bool {
        let Request { work, purpose, .. } = self.requests[usize::from(id)];
        let (Purpose::Recalled(token), Work::Gather(header, payload)) = (purpose, work) else {
            return !matches!(purpose, Purpose::Recalled(_));
        };
        let start = NonNull::new(core::ptr::with_exposed_provenance_mut(payload.address as usize));
        // SAFETY: the payload is lent until its token is reported.
        let payload = start.map(|start| unsafe { View::from_raw(start, payload.len as usize) });
        let whole = self.stage(id.into(), header.len as usize, payload.as_slice());
        let request = &mut self.requests[usize::from(id)];
        request.work = Work::Send(whole);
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
            if !matches!(self.requests[id].owner, Owner::Nobody) {
                self.finish(id as u16, Err(cause), peers, sink);
            }
        }
    }

    /// Parts a slot from its requests, which end by themselves.
    pub(super) fn orphan(&mut self, slot: PeerSlot, peer: Peer) {
        let is_its = |request: &&mut Request| matches!(request.owner, Owner::Slot(s) if s == slot);
        for request in self.requests.iter_mut().filter(is_its).take(peer.unfinished.into()) {
            request.owner = Owner::Orphan(peer.handle.clone());
            self.due = Instant::ZERO;
        }
    }
}

impl Ticket<'_> {
    /// Sends a copy of a packet.
    #[inline(always)]
    pub(super) fn send(self, header: &[u8], payload: View<'_>) {
        self.copy(header.into(), payload, Purpose::Packet);
    }

    /// Sends a copy of a message to the peer's second queue pair. Such messages wait there for
    /// the user, so they leave half of the peer's share to its packets.
    pub(super) fn land(
        self,
        to: LandingQueue,
        message: View<'_>,
        data: Option<u32>,
        token: Token,
    ) -> Result<(), Full> {
        if u32::from(self.peer.unfinished) * 4 > self.outbox.buffers.available() {
            self.outbox.buffers.release(self.id);
            return Err(Full);
        }
        self.peer.landing = landing::destination(to, self.peer.to);
        let message = self.outbox.stage(self.id, 0, &[message]);
        // SAFETY: the buffer is the request's own.
        unsafe { self.post(Work::Message(message, data), Purpose::Held(token)) };
        Ok(())
    }

    /// Sends a packet that the peer's card must answer, and the peer ignores.
    pub(super) fn probe(self) {
        self.copy(PROBE[..].into(), View::EMPTY, Purpose::Probe);
    }

    #[inline(always)]
    fn copy(self, header: View<'_>, payload: View<'_>, purpose: Purpose) {
        let len = header.len() + payload.len();
        if len > self.outbox.max_inline {
            let packet = self.outbox.stage(self.id, 0, &[header, payload]);
            // SAFETY: the buffer is the request's own.
            unsafe { self.post(Work::Send(packet), purpose) }
        } else if len <= Work::MAX_INLINE {
            let mut bytes = [0; Work::MAX_INLINE];
            let copied = header.copy_to(&mut bytes);
            ViewMut::from(&mut bytes[..]).skip(copied).copy_from(payload);
            // SAFETY: the work has no memory.
            unsafe { self.post(Work::Inline(len as u8, bytes), purpose) }
        } else {
            let packet = self.outbox.stage(self.id, 0, &[header, payload]);
            // SAFETY: the buffer is the request's own, and only wide entries hold this much.
            unsafe { self.post(Work::Wide(packet), purpose) }
        }
    }

    /// Sends a copy of the header, and the payload from where it is.
    ///
    /// # Safety
    /// The payload stays readable and registered until `token` is reported.
    pub(super) unsafe fn lend(self, header: &[u8], payload: Span, token: Token) {
        let header = self.outbox.stage(self.id, 0, &[header.into()]);
        // SAFETY: the caller's promise.
        unsafe { self.hold(Work::Gather(header, payload), token) }
    }

    /// Posts work on the engine's memory.
    ///
    /// # Safety
    /// That memory stays valid and registered until `token` is reported.
    pub(super) unsafe fn hold(self, work: Work, token: Token) {
        // SAFETY: the caller's promise.
        unsafe { self.post(work, Purpose::Held(token)) }
    }

    /// # Safety
    /// The work's local memory lasts until the request is finished.
    #[inline(always)]
    unsafe fn post(self, work: Work, purpose: Purpose) {
        let request = &mut self.outbox.requests[self.id as usize];
        *request =
            Request { owner: Owner::Slot(self.slot), qkey: self.peer.to.qkey, work, purpose };
        self.peer.unfinished += 1;
        let to = self.peer.destination(&work, self.peer.to.qkey);
        // SAFETY: there are as many ids as the depth, and the peer or its orphans keep the handle.
        unsafe { self.queues.post(self.id as u16, &self.peer.handle, to, work) }
    }
}
