//! Sends messages: as one packet, as a few, or as an envelope whose bytes follow once it is matched.

use cambric_hal::{Capabilities, Device, Effort, Error, Full, LandingQueue, Token, View, WithRdma};

use super::Connection;
use super::bulk::{MIN_PIECE, piece_len};
use super::credit::Allowance;
use super::lanes::{OWN_ID, Progress};
use super::numbering::Run;
use crate::features::RDMA;
use crate::handles::TransferId;
use crate::hint::likely;
use crate::matching::chunks_for;
use crate::memory::DeviceKey;
use crate::operation::OpFlags;
use crate::protocol::context::Context;
use crate::protocol::transfer::{Lane, Pin, Role, Stage, Transfer};
use crate::stats::Stats;
use crate::wire::{Envelope, Header, Iov, Label, Protocol, Receipt};

/// Below this, registering a message's memory costs more than copying it.
const MIN_READ_MESSAGE: u64 = 128 << 10;

/// Cuts `len` bytes into as few pieces as `room` allows, all about as long.
fn even_piece(len: usize, room: usize) -> usize {
    len.div_ceil(len.div_ceil(room).max(1)).next_multiple_of(64)
}

impl Connection {
    /// Whether a new message has nothing ahead of it, and needs only one packet.
    #[inline]
    pub(in crate::protocol) fn can_send_now(&self, len: usize, flags: OpFlags) -> bool {
        likely(self.is_clear(Lane::Messages) && self.is_eager(len, flags))
    }

    /// Whether a message may go now as one packet that needs no answer.
    #[inline]
    fn is_eager(&self, len: usize, flags: OpFlags) -> bool {
        len < self.path.eager_bound as usize
            && self.is_open()
            && self.credit.covers(chunks_for(len as u64))
            && self.receipt_for(flags, true) == Receipt::Never
    }

    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub(in crate::protocol) fn send_eager(
        &mut self,
        stats: &mut Stats,
        link: &mut impl Device,
        label: Label,
        payload: View<'_>,
        more: bool,
    ) -> Result<(), Full> {
        if !RDMA || self.path.is_stream {
            let (header, len) = label.emit_compact();
            link.send(self.peer_slot(), &header[..len], payload, more)?;
        } else {
            let id = self.next_number(Run::Messages);
            let header = Envelope::emit_eager(label, self.remote.outbound, id);
            link.send(self.peer_slot(), header.as_bytes(), payload, more)?;
        }
        self.count_message(chunks_for(payload.len() as u64));
        stats.count_sent(payload.len());
        Ok(())
    }

    #[inline]
    fn count_message(&mut self, chunks: u32) {
        self.credit.spend(chunks);
        self.take_number(Run::Messages);
    }

    /// When the sender of a message must hear of it, for its completion level.
    #[inline]
    fn receipt_for(&self, flags: OpFlags, goes_whole: bool) -> Receipt {
        let is_durable =
            goes_whole && self.offers(Capabilities::DURABLE) && !flags.has(OpFlags::ARRIVAL);
        match flags {
            _ if !flags.has(OpFlags::LEVELS) => Receipt::Never,
            _ if flags.has(OpFlags::DELIVERY) || self.is_foreign() => Receipt::OnDelivery,
            _ if is_durable => Receipt::Never,
            _ => Receipt::OnArrival,
        }
    }

    /// Whether a message of `len` bytes that has not gone at once would wait for a later poll.
    pub(in crate::protocol) fn would_hold(&mut self, cx: &mut Context<'_>, len: usize) -> bool {
        !self.is_ready()
            || !self.is_clear(Lane::Messages)
            || self.can_send_now(len, OpFlags::empty())
            || self.allowance(cx, chunks_for(len as u64)) == Allowance::Wait
    }

    /// Whether messages wait for the peer to give credit.
    pub(in crate::protocol) fn lacks_credit(&self) -> bool {
        self.is_open() && !self.has_credit() && self.first_in(Lane::Messages).is_some()
    }

    /// Sends the next request packet of the first message in the backlog.
    pub(super) fn send_message(
        &mut self,
        cx: &mut Context<'_>,
        link: &mut impl Device,
        transfer: TransferId,
    ) -> Result<Progress, Full> {
        if let Some(queue) = self.remote.landing() {
            return self.send_headerless(cx, link, queue, transfer);
        }
        let record = &cx.pools.transfers[transfer];
        let is_first = !record.is_started();
        if is_first {
            let op = &cx.pools.ops[record.op];
            if self.is_eager(record.len as usize, op.flags)
                && let whole = cx.pools.source(transfer, 0)
                && whole.len() as u64 == record.len
            {
                let label = Label::new(op.tag(), op.data());
                self.send_eager(&mut cx.endpoint.stats, link, label, whole, true)?;
                self.finish(cx, transfer, Ok(()));
                return Ok(Progress::Made);
            }
            match self.plan_message(cx, link, transfer) {
                Ok(Progress::Made | Progress::Long) => {}
                Ok(Progress::Waiting) => return Ok(Progress::Waiting),
                Err(error) => return Ok(self.give_up(cx, transfer, error)),
            }
        } else if let Err(error) = cx.load_source(transfer) {
            return Ok(self.give_up(cx, transfer, error));
        }
        let envelope = self.send_envelope(cx, link, transfer)?;
        let is_lent = self.lends_pieces(&cx.pools.transfers[transfer]);
        if is_first {
            self.count_message(chunks_for(envelope.eager_len));
            if envelope.is_answered() {
                self.assign_id(cx, transfer);
            }
        }
        let record = &mut cx.pools.transfers[transfer];
        record.stage = match envelope.protocol {
            _ if is_lent => Stage::Sending { granted: record.len, responds: false },
            _ if record.sent < envelope.eager_len => Stage::Pushing,
            Protocol::Eager | Protocol::Medium => Stage::AwaitingAnswer,
            Protocol::Read => Stage::Exposed,
            Protocol::Rendezvous | Protocol::Resumed => Stage::AwaitingCts,
        };
        match record.stage {
            Stage::Pushing => {}
            Stage::Sending { .. } => {
                record.peer_id = Some(envelope.id & !OWN_ID);
                self.move_to(cx, transfer, Lane::Bulk);
            }
            _ if envelope.is_answered() => self.move_to(cx, transfer, Lane::Waiting),
            _ => self.finish(cx, transfer, Ok(())),
        }
        Ok(Progress::Made)
    }

    /// Chooses a message's protocol, unless it must wait for credit.
    fn plan_message(
        &mut self,
        cx: &mut Context<'_>,
        link: &mut impl Device,
        transfer: TransferId,
    ) -> Result<Progress, Error> {
        let len = cx.pools.transfers[transfer].len;
        let eager_bytes = self.remote.parameters.map_or(0, |it| it.eager_bytes);
        let is_short = len <= eager_bytes.into() && !cx.needs_device(transfer);
        let goes_whole = match self.allowance(cx, if is_short { chunks_for(len) } else { 0 }) {
            Allowance::Wait => return Ok(Progress::Waiting),
            allowance => is_short && allowance == Allowance::Whole,
        };
        let effort = if goes_whole { Effort::Cheap } else { Effort::Any };
        let source = match cx.pools.transfers[transfer].role {
            // The device was full when it was planned before.
            Role::Send { source: Some(source), .. } => Some(source),
            _ if self.offers(Capabilities::FETCH) => self.offer(cx, link, transfer, effort),
            _ if goes_whole => None,
            _ => self.expose(cx, link, transfer),
        };
        let goes_whole = goes_whole && source.is_none();
        if source.is_none() {
            cx.load_source(transfer)?;
        }
        let record = &mut cx.pools.transfers[transfer];
        record.is_in_stream = self.numbering.note_plan();
        let piece = piece_len(record, self.path.max_packet);
        let room = (self.path.max_packet - Envelope::MAX_LEN).min(piece.max(MIN_PIECE));
        let protocol = match goes_whole {
            true if cx.pools.source(transfer, 0).take(room).len() as u64 == len => Protocol::Eager,
            true => Protocol::Medium,
            false if source.is_some() => Protocol::Read,
            false => Protocol::Rendezvous,
        };
        let record = &mut cx.pools.transfers[transfer];
        record.role = Role::Send { id: self.next_number(Run::Messages), protocol, source };
        record.receipt = self.receipt_for(cx.pools.ops[record.op].flags, goes_whole);
        if record.receipt != Receipt::Never && matches!(record.loan.pin, Pin::Offered { .. }) {
            // The only kind that such a request can ask for. With no eager bytes, it means delivery.
            record.receipt = Receipt::OnArrival;
        }
        record.eager_len = if goes_whole { len } else { 0 };
        Ok(Progress::Made)
    }

    /// Opens a long message's buffer to the peer's device, if that is the better way.
    fn expose(
        &self,
        cx: &mut Context<'_>,
        link: &mut impl Device,
        transfer: TransferId,
    ) -> Option<DeviceKey> {
        if cx.pools.transfers[transfer].len < MIN_READ_MESSAGE && !cx.needs_device(transfer) {
            return None;
        }
        cx.expose(link.rdma().filter(|_| self.can_read())?, transfer)
    }

    /// Whether a medium message's bytes follow its envelope in data packets, which need no copy.
    fn lends_pieces(&self, transfer: &Transfer) -> bool {
        transfer.can_lend()
            && matches!(transfer.role, Role::Send { protocol: Protocol::Medium, .. })
            && self.path.is_stream
            && self.path.route.capabilities.contains(Capabilities::LENDS_IN_ORDER)
    }

    /// Sends one request packet of a planned message.
    fn send_envelope(
        &self,
        cx: &mut Context<'_>,
        link: &mut impl Device,
        transfer: TransferId,
    ) -> Result<Envelope, Full> {
        let record = &cx.pools.transfers[transfer];
        let Role::Send { id, protocol, source } = record.role else {
            unreachable!("only a send has an envelope")
        };
        let op = &cx.pools.ops[record.op];
        let envelope = Envelope {
            id,
            send_id: record.id().unwrap_or(self.next_id()),
            label: Label::new(op.tag(), op.data()),
            len: record.len,
            eager_len: record.eager_len,
            protocol,
            receipt: record.receipt,
        };
        let source = source.map_or(Iov::default(), |at| Iov {
            address: at.address,
            len: record.len,
            key: at.key,
        });
        let mut header: Header = Header::new();
        envelope.emit(self.remote.outbound, record.sent, source, &mut header);
        let mut room = (record.eager_len - record.sent) as usize;
        if self.lends_pieces(record) {
            room = 0;
        } else if protocol == Protocol::Medium {
            let piece = piece_len(record, self.path.max_packet);
            room = room.min(even_piece(record.eager_len as usize, piece));
        }
        let payload = cx.pools.source(transfer, record.sent).take(room);
        self.send_packet(&mut cx.endpoint.stats, link, header.as_bytes(), payload)?;
        cx.pools.transfers[transfer].sent += payload.len() as u64;
        Ok(envelope)
    }

    /// Repeats the request of a message that the peer declined to read.
    pub(super) fn reannounce(
        &mut self,
        cx: &mut Context<'_>,
        link: &mut impl Device,
        transfer: TransferId,
    ) -> Result<(), Full> {
        self.send_envelope(cx, link, transfer)?;
        cx.pools.transfers[transfer].stage = Stage::AwaitingCts;
        self.move_to(cx, transfer, Lane::Waiting);
        Ok(())
    }

    /// Sends a message to a peer with zero-copy receive. It ends when it has landed.
    #[cold]
    fn send_headerless(
        &mut self,
        cx: &mut Context<'_>,
        link: &mut impl Device,
        queue: LandingQueue,
        transfer: TransferId,
    ) -> Result<Progress, Full> {
        let loaded = cx.load_source(transfer);
        let (record, message) = (&cx.pools.transfers[transfer], cx.pools.source(transfer, 0));
        let op = &cx.pools.ops[record.op];
        let data = op.data().map(u32::try_from).transpose();
        let checked = loaded.and(Error::unsupported_if([
            (op.tag().is_some(), "a tag, to a peer with zero-copy receive"),
            (
                record.len > self.path.max_packet as u64,
                "more than one packet, to a peer with zero-copy receive",
            ),
            (message.len() as u64 != record.len, "a list, to a peer with zero-copy receive"),
            (data.is_err(), "data of more than 32 bits, to a peer with zero-copy receive"),
        ]));
        let unable = Error::Unsupported("reaching a peer with zero-copy receive by this device");
        let sent = checked.and(link.rdma().and_then(|rdma| rdma.zero_copy()).ok_or(unable)).map(
            |device| {
                device.send_to(
                    (self.peer_slot(), queue),
                    message,
                    data.unwrap_or(None),
                    Token(transfer.0),
                )
            },
        );
        match sent {
            Err(error) => return Ok(self.give_up(cx, transfer, error)),
            // That one's end gives the connection another turn. Until then, bulk data may go.
            Ok(Err(Full)) if self.has_message_landing(cx) => return Ok(Progress::Waiting),
            Ok(sent) => sent?,
        }
        cx.endpoint.stats.count_sent(message.len());
        let record = &mut cx.pools.transfers[transfer];
        record.sent = record.len;
        record.loan.holds = 1;
        record.stage = Stage::Landing;
        self.move_to(cx, transfer, Lane::Waiting);
        Ok(Progress::Made)
    }

    fn has_message_landing(&self, cx: &Context<'_>) -> bool {
        let transfers = &cx.pools.transfers;
        self.waiting(transfers).any(|it| transfers[it].stage == Stage::Landing)
    }
}
