//! Posts sends, and sends their requests: one packet, a few, or only the envelope.

use cambric_hal::{Capabilities, Device, Error, Full, PeerSlot, View};

use super::credit::Allowance;
use super::eager::NEEDS_RECORD;
use super::ordering::MESSAGES;

use super::transmit::Progress;
use super::{EndpointKind, Engine};
use crate::events::{Lane, Op, OpFlags, OperationKind, Options, Quota};
use crate::features::FAST_PATHS;
use crate::handles::{Operation, Peer};
use crate::matching::chunks_for;
use crate::memory::{Buffer, Refused};

use crate::wire::{Envelope, Header, Iov, Protocol, Receipt};

/// How much of a long payload goes in a packet of this size. Whole cache lines, or whole pages
/// where little is lost by that, keep every piece as aligned as the buffer is.
#[inline]
pub(super) fn whole_lines(packet: usize) -> usize {
    let room = packet - Envelope::MAX_LEN;
    if room > 4096 && room % 4096 < 256 { room & !4095 } else { room & !63 }
}

/// Cuts `len` bytes into as few pieces as `room` allows, all about as long. The receiver then
/// copies one while the sender copies the next.
#[inline]
fn even_piece(len: usize, room: usize) -> usize {
    len.div_ceil(len.div_ceil(room).max(1)).next_multiple_of(64)
}

/// What becomes of an inject that cannot leave at once.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Patience {
    Hold,
    Refuse,
}

impl Engine {
    #[inline(never)]
    pub(crate) fn post_send<D: Device>(
        &mut self,
        device: &mut D,
        to: (u32, Peer),
        tag: Option<u64>,
        buffer: Buffer,
        options: Options,
    ) -> Result<Operation, Refused> {
        if FAST_PATHS
            && self.can_complete_send(&buffer, &options)
            && self.send_directly(device, to, tag, buffer.view(0), &options).is_some()
        {
            return Ok(self.complete_send(to, tag, buffer, &options));
        }
        let posted =
            buffer.check(false).and_then(|()| self.new_send(to, tag, buffer.len(), &[], &options));
        self.launch_with(device, posted, buffer, &options)
    }

    #[inline(never)]
    pub(crate) fn inject<D: Device>(
        &mut self,
        device: &mut D,
        to: (u32, Peer),
        tag: Option<u64>,
        bytes: &[u8],
        options: Options,
        patience: Patience,
    ) -> Result<(), Error> {
        let fits = bytes.len() <= self.limits.inject_bytes as usize;
        if fits && self.send_directly(device, to, tag, bytes.into(), &options).is_some() {
            return Ok(());
        }
        if patience == Patience::Refuse && fits && !options.flags.has(NEEDS_RECORD) {
            self.check_not_held(to, bytes.len())?;
        }
        self.queue_inject(device, to, tag, bytes, &options.quiet())
    }

    #[inline(never)]
    fn queue_inject<D: Device>(
        &mut self,
        device: &mut D,
        to: (u32, Peer),
        tag: Option<u64>,
        bytes: &[u8],
        options: &Options,
    ) -> Result<(), Error> {
        let posted = self.new_send(to, tag, bytes.len(), &[bytes], options);
        Ok(self.launch_with(device, posted, Buffer::empty(), options).map(drop)?)
    }

    /// Refuses a message that has not gone directly, unless that was only for its length.
    #[cold]
    fn check_not_held(&mut self, (endpoint, peer): (u32, Peer), len: usize) -> Result<(), Error> {
        let session = self.session_to(endpoint, peer)?;
        let state = &self.sessions[session];
        let is_behind = !state.is_ready() || !state.lane(Lane::Messages).is_empty();
        let is_device_full = state.epoch.direct_chunks(len).is_some();
        if is_behind
            || is_device_full
            || self.allowance(session, chunks_for(len as u64)) == Allowance::Wait
        {
            return Err(Error::Busy("room to send at once"));
        }
        Ok(())
    }

    fn new_send(
        &mut self,
        to: (u32, Peer),
        tag: Option<u64>,
        len: usize,
        copied: &[&[u8]],
        options: &Options,
    ) -> Result<Posted, Error> {
        if self.endpoints[to.0].kind == EndpointKind::Datagram
            && len > self.limits.eager_bytes as usize
        {
            return Err(Error::Limit("a datagram is at most the eager limit"));
        }
        let posted = self.new_outgoing(to, OperationKind::Send, len, copied, options)?;
        let record = &mut self.ops[posted.operation.0.index()];
        record.tag = tag.unwrap_or(0);
        record.flags.insert(OpFlags::of_tag(tag));
        Ok(posted)
    }

    /// Checks a send, write, read or atomic and takes its record, with a copy of `copied` in it.
    #[inline]
    pub(super) fn new_outgoing(
        &mut self,
        (endpoint, peer): (u32, Peer),
        kind: OperationKind,
        len: usize,
        copied: &[&[u8]],
        options: &Options,
    ) -> Result<Posted, Error> {
        self.check_options(options)?;
        self.check_connected(endpoint)?;
        let copied_len: usize = copied.iter().map(|part| part.len()).sum();
        if copied_len > self.limits.inject_bytes as usize {
            return Err(Error::Limit("bytes that one inject or atomic may copy"));
        }
        if !self.ops.has_room(Quota::Sends) {
            return Err(Error::Busy("sends"));
        }
        let session = match options.flags.has(OpFlags::DEFERRED) {
            true => self.check_peer(endpoint, peer).map(|()| None)?,
            false => Some(self.session_to(endpoint, peer)?),
        };
        let staged = if copied_len > Op::INLINE {
            Some(self.staging.acquire().map_err(|error| {
                if let Error::Busy(_) = error { Error::Busy("injects") } else { error }
            })?)
        } else {
            None
        };
        let (operation, record) =
            self.ops.acquire(Quota::Sends, kind, options.flags).expect("there was room");
        (record.endpoint, record.peer, record.context) = (endpoint, peer, options.context);
        (record.len, record.data, record.copied) = (len as u64, options.data, copied_len as u32);
        if !copied.is_empty() {
            record.flags.insert(if staged.is_some() { OpFlags::STAGED } else { OpFlags::INLINE });
            record.staged = staged.unwrap_or(0);
            let room = staged
                .and_then(|staged| self.staging.get_mut(staged))
                .unwrap_or(&mut record.inline);
            copied.iter().fold(0, |at, &part| at + View::from(part).copy_to(&mut room[at..]));
        }
        Ok(Posted { operation, session })
    }

    /// Gives a new operation its buffer and starts it, or hands the buffer back.
    #[inline]
    pub(super) fn launch_with<D: Device>(
        &mut self,
        device: &mut D,
        posted: Result<Posted, Error>,
        buffer: Buffer,
        options: &Options,
    ) -> Result<Operation, Refused> {
        let Posted { operation, session } = match posted {
            Ok(posted) => posted,
            Err(error) => return Err(Refused { error, buffer }),
        };
        let op = operation.0.index();
        self.ops[op].flags.insert(OpFlags::of_buffer(&buffer));
        self.ops[op].buffer.fill(buffer);
        if let (true, Some(session)) = (self.arm(op, options), session) {
            self.enqueue(op, session);
            self.kick(device, session, op, options.flags.has(OpFlags::MORE));
        }
        Ok(operation)
    }

    /// Sends the next request packet of the first message in a session's lane.
    pub(super) fn send_message<D: Device>(
        &mut self,
        device: &mut D,
        session: u32,
        op: u32,
    ) -> Result<Progress, Full> {
        if let Some(queue) = self.sessions[session].landing() {
            return self.send_headerless(device, (session, queue), op);
        }
        if FAST_PATHS && self.send_overdue(device, session, op)? {
            return Ok(Progress::Made);
        }
        let is_first = !self.ops[op].has(OpFlags::STARTED);
        if is_first && self.plan_message(device, session, op) == Progress::Waiting {
            return Ok(Progress::Waiting);
        }
        if self.ops[op].exchange.protocol != Protocol::Read && !self.load_source(op) {
            return Ok(Progress::Made);
        }
        let sent = self.send_envelope(device, session, op)?;
        let record = &mut self.ops[op];
        record.exchange.sent += sent;
        let exchange = &record.exchange;
        let (is_whole, is_answered) = (
            exchange.sent == exchange.unasked,
            exchange.receipt != Receipt::Never || exchange.unasked < record.len,
        );
        if is_first {
            let epoch = &mut self.sessions[session].epoch;
            epoch.next_id[MESSAGES] = epoch.next_id[MESSAGES].wrapping_add(1);
            epoch.credits -= 1;
            epoch.chunk_credits -= chunks_for(exchange.unasked);
            record.flags.insert(OpFlags::STARTED);
            if is_answered {
                self.name_anew(op, session);
            }
        }
        match (is_whole, is_answered) {
            (false, _) => {}
            (true, true) => self.move_to(op, Lane::Waiting),
            (true, false) => self.finish(op, Ok(())),
        }
        Ok(Progress::Made)
    }

    /// Chooses a message's protocol, unless it must wait for credit.
    fn plan_message<D: Device>(&mut self, device: &mut D, session: u32, op: u32) -> Progress {
        let (state, len) = (&self.sessions[session], self.ops[op].len);
        let is_short = len <= state.epoch.terms.eager_bytes.into() && !self.needs_device(op);
        let goes_whole = match self.allowance(session, if is_short { chunks_for(len) } else { 0 }) {
            Allowance::Wait => return Progress::Waiting,
            allowance => is_short && allowance == Allowance::Whole,
        };
        let name = self.next_name(session);
        let is_read = !goes_whole && self.expose(device, session, op);
        let state = &self.sessions[session];
        let fits =
            self.source(op, 0).take(state.max_packet() - Envelope::MAX_LEN).len() as u64 == len;
        let record = &mut self.ops[op];
        let is_durable = state.offers(Capabilities::DURABLE) && goes_whole;
        record.exchange.receipt = match record.flags {
            flags if flags.has(OpFlags::DELIVERY) => Receipt::OnDelivery,
            flags if !flags.has(OpFlags::TRANSMIT) || is_durable => Receipt::Never,
            _ if state.is_foreign() => Receipt::OnDelivery,
            _ => Receipt::OnArrival,
        };
        record.exchange.protocol = match (goes_whole, fits) {
            (true, true) => Protocol::Eager,
            (true, false) => Protocol::Medium,
            (false, _) if is_read => Protocol::Read,
            (false, _) => Protocol::Long,
        };
        record.exchange.unasked = if goes_whole { len } else { 0 };
        (record.exchange.message_id, record.exchange.name) = (state.epoch.next_id[MESSAGES], name);
        Progress::Made
    }

    /// Sends one request packet of a planned message, and returns how many of its bytes went.
    pub(super) fn send_envelope<D: Device>(
        &mut self,
        device: &mut D,
        session: u32,
        op: u32,
    ) -> Result<u64, Full> {
        let (state, record) = (&self.sessions[session], &self.ops[op]);
        let exchange = &record.exchange;
        let envelope = Envelope {
            id: exchange.message_id,
            send_id: exchange.name,
            tag: record.tag(),
            data: record.data(),
            len: record.len,
            unasked: exchange.unasked,
            protocol: exchange.protocol,
            receipt: exchange.receipt,
        };
        let exposed = record.device.map_or(Iov::default(), |at| Iov {
            address: at.address,
            len: record.len,
            key: at.key,
        });
        let mut header = Header::new();
        envelope.emit(state.epoch.outbound, exchange.sent, exposed, &mut header);
        let room = if exchange.protocol == Protocol::Medium {
            even_piece(exchange.unasked as usize, whole_lines(state.max_packet()))
        } else {
            usize::MAX
        };
        let payload = self
            .source(op, exchange.sent)
            .take(room.min((exchange.unasked - exchange.sent) as usize));
        device.send(PeerSlot(session), header.as_bytes(), payload, true)?;
        let sent = payload.len();
        self.count_sent(state.endpoint, sent);
        Ok(sent as u64)
    }

    pub(super) fn on_receipt(&mut self, session: u32, send_id: u32) {
        let is_due =
            |record: &Op| record.quota == Quota::Sends && record.exchange.receipt != Receipt::Never;
        let Some(op) = self.named(session, send_id).filter(|&op| is_due(&self.ops[op])) else {
            return self.drop_packet(session);
        };
        self.ops[op].exchange.receipt = Receipt::Never;
        self.finish_if_sent(op);
    }

    /// Finishes an operation whose bytes have all gone, unless it awaits the peer or the device.
    pub(super) fn finish_if_sent(&mut self, op: u32) {
        let record = &self.ops[op];
        let exchange = &record.exchange;
        if exchange.sent == record.len && exchange.holds == 0 && exchange.receipt == Receipt::Never
        {
            self.finish(op, Ok(()));
        }
    }
}

/// An operation that has a record, and a session unless it is deferred.
#[derive(Clone, Copy)]
pub(super) struct Posted {
    pub(super) operation: Operation,
    pub(super) session: Option<u32>,
}

#[cfg(test)]
mod tests {
    use super::{even_piece, whole_lines};

    #[test]
    fn even_pieces_fit_a_packet_and_take_no_more_packets() {
        for room in [512, 1400, 8928, 16_500].map(whole_lines) {
            for len in 1..=70_000 {
                let piece = even_piece(len, room);
                assert!(piece <= room, "{len} bytes, with room for {room}");
                assert_eq!(len.div_ceil(piece), len.div_ceil(room), "{len} bytes in {room}");
            }
        }
        assert_eq!(even_piece(17_000, 16_384), 8512);
    }
}
