//! Takes messages and atomics in the order in which they were sent, and keeps those that are early.

use cambric_hal::{Error, View};

use super::arrivals::release_arrival;
use super::numbering::Run;
use super::receive::{Piece, adopt};
use super::{Connection, Handled, Reject};
use crate::features::{FAST_PATHS, RDMA};
use crate::handles::{ArrivalId, ContactId, Peer};
use crate::matching::{Content, chunks_for};
use crate::protocol::context::{Context, Source};
use crate::protocol::control::MAX_PAYLOAD;
use crate::wire::{AtomicRequest, Envelope, Iovs, Label, Protocol};

impl Source for Connection {
    #[inline]
    fn process(&self) -> ContactId {
        self.contact
    }

    #[inline]
    fn peer(&self) -> &Peer {
        &self.sender
    }

    #[inline]
    fn may_send(&self, len: usize) -> bool {
        self.has_ample_credit(chunks_for((len as u32).into()))
    }

    #[inline]
    fn note_delivered(&mut self, len: usize) {
        self.spend_credit(chunks_for((len as u32).into()));
        self.numbering.pass(Run::Messages);
    }
}

impl Connection {
    /// The label and payload of a packet that is the whole message whose turn it is.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub(in crate::protocol) fn parse_whole<'a>(
        &self,
        packet: View<'a>,
    ) -> Option<(Label, View<'a>)> {
        if !RDMA || self.path.is_stream {
            return Label::parse_compact(packet);
        }
        let is_in_order = FAST_PATHS && self.is_open() && self.open_arrivals.is_empty();
        let stamp = self.remote.inbound.filter(|_| is_in_order)?;
        Envelope::parse_expected(packet, stamp, self.numbering.expected(Run::Messages))
    }

    /// Takes the whole message whose turn it is, whatever its credit and its receive.
    #[inline]
    pub(in crate::protocol) fn on_whole(
        &mut self,
        cx: &mut Context<'_>,
        label: Label,
        payload: View<'_>,
    ) -> Handled {
        self.charge(cx, chunks_for(payload.len() as u64))?;
        let envelope = Envelope::eager(0, label, payload.len());
        self.match_or_store(cx, Piece { envelope, sources: View::EMPTY, offset: 0, payload })?;
        self.numbering.pass(Run::Messages);
        Ok(())
    }

    /// Takes the first piece of the message whose turn it is.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    fn match_or_store(&mut self, cx: &mut Context<'_>, piece: Piece<'_>) -> Handled {
        if let Some(op) = cx.take_receive(self.contact, &piece.envelope) {
            if piece.is_whole() {
                let is_copied = cx.deliver(op, self.sender, piece.envelope.label, piece.payload);
                self.answer(cx, &piece.envelope, is_copied);
            } else {
                self.receive_first(cx.reborrow(), op, &{ piece });
            }
            return Ok(());
        }
        self.check_room(cx, chunks_for(piece.stored_len()))?;
        let arrival = self.store(cx, piece)?;
        if !piece.is_whole() || piece.envelope.is_answered() {
            self.open_arrival(cx, arrival, Run::Messages.sequence(piece.envelope.id))?;
            self.secure_if_whole(cx, arrival);
        }
        self.keep_unexpected(cx, arrival);
        Ok(())
    }

    #[inline]
    pub(super) fn on_message(&mut self, cx: &mut Context<'_>, piece: Piece<'_>) -> Handled {
        let id = piece.envelope.id;
        match (self.find_open(cx, Run::Messages, id), self.numbering.ahead(Run::Messages, id)) {
            (Some(arrival), _) => self.store_more(cx, arrival, piece),
            (None, None) => self.on_later_piece(cx, piece),
            (None, Some(_)) if piece.envelope.protocol == Protocol::Resumed => Err(Reject::Drop),
            (None, Some(0)) => {
                self.charge(cx, chunks_for(piece.stored_len()))?;
                self.match_or_store(cx, piece)?;
                self.pass_turn(cx, Run::Messages);
                Ok(())
            }
            (None, Some(_)) if !RDMA => Err(Reject::Misbehaved),
            (None, Some(_)) => {
                let chunks = chunks_for(piece.stored_len());
                self.charge(cx, chunks)?;
                self.check_room(cx, chunks)?;
                let arrival = self.store(cx, piece)?;
                self.keep_early(cx, arrival, Run::Messages, id)
            }
        }
    }

    #[inline]
    fn find_open(&self, cx: &Context<'_>, run: Run, number: u32) -> Option<ArrivalId> {
        self.open_arrivals
            .front()
            .and_then(|_| cx.pools.arrivals.find(self.id, run.sequence(number)))
    }

    fn keep_early(
        &mut self,
        cx: &mut Context<'_>,
        arrival: ArrivalId,
        run: Run,
        number: u32,
    ) -> Handled {
        self.open_arrival(cx, arrival, run.sequence(number))?;
        self.numbering.early[run as usize] += 1;
        cx.pools.agenda.wants_tick = true;
        Ok(())
    }

    /// The number whose turn it was has been dealt with.
    #[inline]
    fn pass_turn(&mut self, cx: &mut Context<'_>, run: Run) {
        self.numbering.pass(run);
        if RDMA && self.numbering.early[run as usize] > 0 {
            self.take_early(&mut cx.reborrow(), run);
        }
    }

    /// Deals with those that came early, and whose turn it now is.
    #[cold]
    #[inline(never)]
    fn take_early(&mut self, cx: &mut Context<'_>, run: Run) {
        while let Some(arrival) = self.find_open(cx, run, self.numbering.expected(run)) {
            self.numbering.early[run as usize] -= 1;
            match cx.pools.arrivals[arrival].content {
                Content::Message { envelope, .. } => match cx.take_receive(self.contact, &envelope)
                {
                    Some(op) => adopt(Some(self), cx, op, arrival),
                    None => {
                        self.secure_if_whole(cx, arrival);
                        self.keep_unexpected(cx, arrival);
                    }
                },
                Content::Atomic { request, prefix, len } => {
                    self.serve_stored_atomic(cx, arrival, &request, prefix.into(), len as usize)
                }
                _ => release_arrival(Some(self), cx, arrival),
            }
            self.numbering.pass(run);
        }
    }

    /// The sender has given up a message. The news may come before any of it, or after all of it.
    pub(super) fn on_tombstone(&mut self, cx: &mut Context<'_>, id: u32, chunks: u32) -> Handled {
        match (self.find_open(cx, Run::Messages, id), self.numbering.ahead(Run::Messages, id)) {
            (Some(arrival), Some(_)) => cx.pools.arrivals[arrival].content = Content::Tombstone,
            (Some(arrival), None) => self.void_arrival(cx, arrival),
            (None, None) => {
                if let Some(transfer) = self.receive_of(cx, id) {
                    self.finish(cx, transfer, Err(Error::Abandoned));
                }
            }
            (None, Some(0)) => {
                self.charge(cx, chunks)?;
                self.pass_turn(cx, Run::Messages);
            }
            (None, Some(_)) if !RDMA => return Err(Reject::Misbehaved),
            (None, Some(_)) => {
                self.charge(cx, chunks)?;
                let arrival = self.new_arrival(cx, Content::Tombstone, 0)?;
                self.keep_early(cx, arrival, Run::Messages, id)?;
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn on_atomic(
        &mut self,
        cx: &mut Context<'_>,
        request: AtomicRequest,
        targets: View<'_>,
        inputs: View<'_>,
    ) -> Handled {
        let run = self.atomic_run();
        match (self.find_open(cx, run, request.id), self.numbering.ahead(run, request.id)) {
            (None, Some(0)) => {
                self.serve_atomic(cx, &request, targets, inputs);
                self.pass_turn(cx, run);
                Ok(())
            }
            (None, Some(_)) if RDMA => self.keep_early_atomic(cx, request, targets, inputs),
            _ => Err(Reject::Drop),
        }
    }

    #[cold]
    fn keep_early_atomic(
        &mut self,
        cx: &mut Context<'_>,
        request: AtomicRequest,
        targets: View<'_>,
        inputs: View<'_>,
    ) -> Handled {
        let run = self.atomic_run();
        // Twice the window, since a peer stops counting an atomic that has timed out.
        if !self.is_foreign()
            && self.numbering.early[run as usize] / 2 >= cx.pools.limits.accesses_per_peer
        {
            return Err(Reject::Misbehaved);
        }
        let inputs = inputs.take(MAX_PAYLOAD);
        let content =
            Content::Atomic { request, prefix: targets.len() as u8, len: inputs.len() as u32 };
        let arrival = match self.new_arrival(cx, content, (targets.len() + inputs.len()) as u64) {
            Ok(arrival) => {
                let stored = &mut cx.pools.arrivals[arrival].stored;
                cx.pools.scratch.write(stored, 0, targets);
                cx.pools.scratch.write(stored, targets.len(), inputs);
                arrival
            }
            Err(_) if self.is_foreign() => return Err(Reject::Later),
            Err(_) => {
                self.refuse(cx, request.answer_id, Error::Busy("scratch"));
                self.new_arrival(cx, Content::RefusedAtomic, 0)?
            }
        };
        self.keep_early(cx, arrival, run, request.id)
    }

    #[inline(never)]
    fn serve_stored_atomic(
        &mut self,
        cx: &mut Context<'_>,
        arrival: ArrivalId,
        request: &AtomicRequest,
        prefix: usize,
        len: usize,
    ) {
        let bytes = &mut [0; Iovs::MAX_LEN + MAX_PAYLOAD][..prefix + len];
        cx.pools.scratch.read(&cx.pools.arrivals[arrival].stored, 0, bytes);
        release_arrival(Some(self), cx, arrival);
        let (targets, inputs) = bytes.split_at(prefix);
        self.serve_atomic(cx, request, targets.into(), inputs.into());
    }
}
