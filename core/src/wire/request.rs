//! Packets that start an exchange: messages, writes, reads and atomics.

use cambric_hal::View;

use super::codec::{Header, Iov, Iovs, Reader, Stamp, Targets, first_word, flag, flag_if};
use super::handshake::HANDSHAKE;
use super::{Body, Label, Packet};
use crate::features::{FAST_PATHS, RDMA};
use crate::hint::likely;

// Each message type is followed by its tagged twin.
const EAGER: u8 = 64;
const MEDIUM: u8 = 66;
const LONG: u8 = 68;
const LONG_READ: u8 = 128;
const EAGER_RECEIPT: u8 = 133;
const MEDIUM_RECEIPT: u8 = 135;
const LONG_RECEIPT: u8 = 137;
const RUNT_READ: u8 = 145;

const EAGER_WRITE: u8 = 70;
const LONG_WRITE: u8 = 71;
const LONG_READ_WRITE: u8 = 130;
const EAGER_WRITE_RECEIPT: u8 = 139;
const LONG_WRITE_RECEIPT: u8 = 140;
const SHORT_READ: u8 = 72;
const WINDOWED_READ: u8 = 73;
const ATOMIC: u8 = 74;
const FETCH_ATOMIC: u8 = 75;
const COMPARE_ATOMIC: u8 = 76;
const ATOMIC_RECEIPT: u8 = 141;

/// The window, in packets, that a long request asks for. Receivers ignore it.
const CREDIT_REQUEST: u32 = 32;

/// How the bytes of a message or write travel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Protocol {
    /// In the request.
    #[default]
    Eager,
    /// In several requests, each with the whole envelope.
    Medium,
    /// In data packets, once the receiver says that it is clear to send.
    Rendezvous,
    /// As `Rendezvous`, after the receiver declined to read them.
    Resumed,
    /// The receiver reads them.
    Read,
}

/// When the sender wants to hear that its bytes are in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Receipt {
    #[default]
    Never,
    /// Once the receiving endpoint holds them.
    OnArrival,
    /// Once they are in the user's buffer.
    OnDelivery,
}

/// All that is said of a message besides its bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Envelope {
    pub(crate) id: u32,
    /// The sender's name for its operation, if it expects an answer.
    pub(crate) send_id: u32,
    pub(crate) label: Label,
    pub(crate) len: u64,
    /// How many bytes, from the start, come without being asked for.
    pub(crate) eager_len: u64,
    pub(crate) protocol: Protocol,
    pub(crate) receipt: Receipt,
}

impl Envelope {
    /// The longest header of a message that carries bytes.
    pub(crate) const MAX_LEN: usize = 52;

    /// The envelope of a message that is one packet and asks for no receipt.
    #[inline]
    pub(crate) fn eager(id: u32, label: Label, len: usize) -> Self {
        Self { id, label, len: len as u64, eager_len: len as u64, ..Self::default() }
    }

    /// The label and the payload, if the packet is such a message, with this id and this stamp,
    /// which has a connid.
    #[inline]
    pub(crate) fn parse_expected(
        packet: View<'_>,
        stamp: Stamp,
        id: u32,
    ) -> Option<(Label, View<'_>)> {
        const TAGGED: u32 = 1 | (flag::TAGGED as u32) << 16;
        const DATA: u32 = (flag::DATA as u32) << 16;
        let mut reader = likely(packet.len() >= 12).then_some(Reader(packet))?;
        let extras =
            reader.u32()? ^ u32::from(stamp.flags) << 16 ^ first_word(EAGER, flag::MESSAGE);
        likely(reader.u32()? == id).then_some(())?;
        let label = match extras {
            TAGGED if likely(packet.len() >= 20) => Label::new(Some(reader.u64()?), None),
            _ if matches!(extras & !DATA, 0 | TAGGED) => {
                Label::new(reader.u64_if(extras & TAGGED != 0)?, reader.u64_if(extras & DATA != 0)?)
            }
            _ => return None,
        };
        (reader.u32()? == stamp.connid).then_some((label, reader.0))
    }

    /// Writes the header that [`emit`](Self::emit) would for an [eager](Self::eager) envelope.
    #[inline]
    pub(crate) fn emit_eager(label: Label, stamp: Stamp, id: u32) -> Header<28> {
        let (tag, data, mut header) = (label.tag(), label.data(), Header::new());
        let flags = flag_if(tag.is_some(), flag::TAGGED) | flag_if(data.is_some(), flag::DATA);
        header.start(EAGER + u8::from(tag.is_some()), flag::MESSAGE | flags | stamp.flags);
        header.u32(id).u64_if(tag).u64_if(data).u32(stamp.connid);
        header
    }

    /// Whether all of its bytes come without being asked for.
    #[inline]
    pub(crate) fn is_pushed(&self) -> bool {
        matches!(self.protocol, Protocol::Eager | Protocol::Medium)
    }

    /// Whether its sender waits to hear of it.
    #[inline]
    pub(crate) fn is_answered(&self) -> bool {
        self.receipt != Receipt::Never || !self.is_pushed()
    }

    /// Writes the header of the packet whose bytes start at `offset`, or that lends `source`.
    #[inline]
    pub(crate) fn emit<const N: usize>(
        &self,
        stamp: Stamp,
        offset: u64,
        source: Iov,
        header: &mut Header<N>,
    ) {
        let receipt = self.receipt != Receipt::Never;
        let kind = match (self.protocol, receipt) {
            (Protocol::Eager, false) => EAGER,
            (Protocol::Eager, true) => EAGER_RECEIPT,
            (Protocol::Medium, false) => MEDIUM,
            (Protocol::Medium, true) => MEDIUM_RECEIPT,
            (Protocol::Rendezvous | Protocol::Resumed, false) => LONG,
            (Protocol::Rendezvous | Protocol::Resumed, true) => LONG_RECEIPT,
            (Protocol::Read, _) => LONG_READ,
        };
        let flags = flag::MESSAGE
            | flag_if(self.label.tag().is_some(), flag::TAGGED)
            | flag_if(self.label.data().is_some(), flag::DATA)
            | flag_if(self.receipt == Receipt::OnArrival, flag::RECEIPT_ON_ARRIVAL)
            | flag_if(self.protocol == Protocol::Resumed, flag::RESUMED);
        header.start(kind + u8::from(self.label.tag().is_some()), flags | stamp.flags).u32(self.id);
        match kind {
            EAGER => &mut *header,
            EAGER_RECEIPT => header.u32(self.send_id).u32(0),
            MEDIUM => header.u64(self.len).u64(offset),
            MEDIUM_RECEIPT => header.u32(self.send_id).u32(0).u64(self.len).u64(offset),
            LONG_READ => header.u64(self.len).u32(self.send_id).u32(1),
            _ => header.u64(self.len).u32(self.send_id).u32(CREDIT_REQUEST),
        };
        header.u64_if(self.label.tag()).u64_if(self.label.data()).u32(stamp.connid);
        if self.protocol == Protocol::Read {
            header.iov(source);
        }
    }
}

/// Asks a peer to take bytes into its memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct WriteRequest {
    pub(crate) send_id: u32,
    pub(crate) len: u64,
    pub(crate) data: Option<u64>,
    pub(crate) protocol: Protocol,
    pub(crate) receipt: bool,
}

impl WriteRequest {
    /// The longest header that [`emit`](Self::emit) writes for an eager write.
    pub(crate) const MAX_EAGER_LEN: usize = 52;
    /// The longest header of a write, read or atomic that has one range.
    pub(crate) const MAX_LEN: usize = 60;

    /// Writes the header of an eager or long write. Ours always ask for a receipt.
    #[inline]
    pub(crate) fn emit<const N: usize>(
        &self,
        stamp: Stamp,
        targets: &[Iov],
        header: &mut Header<N>,
    ) {
        let count = targets.len() as u32;
        let flags = flag_if(self.data.is_some(), flag::DATA) | stamp.flags;
        if self.protocol == Protocol::Eager {
            header.start(EAGER_WRITE_RECEIPT, flags).u32(count).u32(self.send_id).u32(0);
        } else {
            header.start(LONG_WRITE_RECEIPT, flags).u32(count).u64(self.len);
            header.u32(self.send_id).u32(CREDIT_REQUEST);
        }
        targets
            .iter()
            .fold(header, |header, &it| header.iov(it))
            .u64_if(self.data)
            .u32(stamp.connid);
    }
}

/// Asks a peer for bytes of its memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ReadRequest {
    pub(crate) recv_id: u32,
    pub(crate) len: u64,
    /// How much may be sent before a further grant, unless it all fits one packet.
    pub(crate) window: Option<u32>,
}

impl ReadRequest {
    #[inline]
    pub(crate) fn emit<const N: usize>(
        &self,
        stamp: Stamp,
        targets: &[Iov],
        header: &mut Header<N>,
    ) {
        header.start(if self.window.is_some() { WINDOWED_READ } else { SHORT_READ }, stamp.flags);
        header
            .u32(targets.len() as u32)
            .u64(self.len)
            .u32(self.recv_id)
            .u32(self.window.unwrap_or(self.len as u32));
        targets.iter().fold(header, |header, &it| header.iov(it)).u32(stamp.connid);
    }
}

/// Asks a peer to change its memory atomically. The payload is the operands, then any compare
/// values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct AtomicRequest {
    pub(crate) id: u32,
    /// The initiator's name for its operation, if it expects an answer.
    pub(crate) answer_id: Option<u32>,
    pub(crate) datatype: u32,
    pub(crate) op: u32,
    pub(crate) fetches: bool,
    pub(crate) compares: bool,
}

impl AtomicRequest {
    pub(crate) const LEN: usize = 52;

    #[inline]
    pub(crate) fn emit<const N: usize>(&self, stamp: Stamp, target: Iov, header: &mut Header<N>) {
        let kind = match self {
            Self { compares: true, .. } => COMPARE_ATOMIC,
            Self { fetches: true, .. } => FETCH_ATOMIC,
            Self { answer_id: Some(_), .. } => ATOMIC_RECEIPT,
            Self { answer_id: None, .. } => ATOMIC,
        };
        header.start(kind, flag::ATOMIC | stamp.flags).u32(self.id).u32(1).u32(self.datatype);
        header.u32(self.op).u32(self.answer_id.unwrap_or(0)).iov(target).u32(stamp.connid);
    }
}

/// The packet that makes libfabric, which ignores a handshake from a stranger, send its own.
///
/// If the sender `has_other_name`, as under `auto`, the packet is marked so that a Cambric peer
/// does not take the EFA address for a stranger's. The hello that follows has the whole address.
pub(crate) fn handshake_trigger(sender: &[u8; 32], has_other_name: bool, header: &mut Header) {
    let flags = flag::ADDRESS | flag_if(has_other_name, flag::TOKEN);
    // libfabric declares four bytes more than the address, and so do we.
    header.start(EAGER_WRITE, flags).u32(0).u32(36).put(sender).u32(0);
}

/// The optional headers that follow a request's own fields.
struct Trailer<'a> {
    sender: View<'a>,
    data: Option<u64>,
    stamp: Stamp,
}

impl<'a> Trailer<'a> {
    #[cfg_attr(feature = "fast-paths", inline(always))]
    fn parse(flags: u16, reader: &mut Reader<'a>) -> Option<Self> {
        let size = if flags & flag::ADDRESS != 0 { reader.u32()? } else { 0 };
        let sender = reader.bytes(usize::try_from(size).ok()?)?;
        let data = reader.u64_if(flags & flag::DATA != 0)?;
        let connid = if flags & flag::CONNID != 0 { reader.u32()? } else { 0 };
        Some(Self { sender, data, stamp: Stamp::new(flags, connid) })
    }

    #[inline]
    fn packet(self, body: Body<'a>, payload: View<'a>) -> Option<Packet<'a>> {
        Some(Packet { stamp: self.stamp, sender: self.sender, body, payload })
    }
}

/// The kinds of packet that are parsed alike.
#[derive(Clone, Copy)]
pub(super) enum Family {
    Message,
    Write,
    Read,
    Atomic,
    Control,
    /// A handshake, or nothing that we know.
    Other,
}

impl Family {
    #[inline]
    pub(super) fn of(kind: u8) -> Self {
        static ALL: [Family; 256] = {
            let (mut all, mut kind) = ([Family::Other; 256], 0);
            while kind < all.len() {
                all[kind] = Family::find(kind as u8);
                kind += 1;
            }
            all
        };
        if FAST_PATHS { ALL[usize::from(kind)] } else { Self::find(kind) }
    }

    const fn find(kind: u8) -> Self {
        match kind {
            HANDSHAKE => Self::Other,
            ..EAGER => Self::Control,
            LONG_READ..=LONG_READ_WRITE | RUNT_READ.. if !RDMA => Self::Other,
            EAGER..EAGER_WRITE | LONG_READ..LONG_READ_WRITE => Self::Message,
            EAGER_RECEIPT..EAGER_WRITE_RECEIPT | RUNT_READ..=146 => Self::Message,
            EAGER_WRITE | LONG_WRITE | LONG_READ_WRITE | EAGER_WRITE_RECEIPT
            | LONG_WRITE_RECEIPT => Self::Write,
            SHORT_READ | WINDOWED_READ => Self::Read,
            ATOMIC | FETCH_ATOMIC | COMPARE_ATOMIC | ATOMIC_RECEIPT => Self::Atomic,
            _ => Self::Other,
        }
    }
}

#[inline]
pub(super) fn parse_message(kind: u8, flags: u16, mut reader: Reader<'_>) -> Option<Packet<'_>> {
    // From the first that has a receipt on, the untagged types are odd.
    let untagged = if kind < EAGER_RECEIPT { kind & !1 } else { (kind - 1) | 1 };
    let mut envelope = Envelope { id: reader.u32()?, ..Envelope::default() };
    let (mut offset, mut source_count) = (0, 0);
    if matches!(untagged, EAGER_RECEIPT | MEDIUM_RECEIPT) {
        envelope.send_id = reader.u64()? as u32;
    }
    match untagged {
        EAGER | EAGER_RECEIPT => {}
        MEDIUM | MEDIUM_RECEIPT => {
            (envelope.protocol, envelope.len) = (Protocol::Medium, reader.u64()?);
            (envelope.eager_len, offset) = (envelope.len, reader.u64()?);
        }
        LONG | LONG_RECEIPT => {
            let resumed = flags & flag::RESUMED != 0;
            envelope.protocol = if resumed { Protocol::Resumed } else { Protocol::Rendezvous };
            (envelope.len, envelope.send_id, _) = (reader.u64()?, reader.u32()?, reader.u32()?);
        }
        _ => {
            (envelope.protocol, envelope.len) = (Protocol::Read, reader.u64()?);
            (envelope.send_id, source_count) = (reader.u32()?, reader.u32()?);
            if untagged == RUNT_READ {
                (offset, envelope.eager_len) = (reader.u64()?, reader.u64()?);
            }
        }
    }
    let on_arrival = flags & flag::RECEIPT_ON_ARRIVAL != 0;
    if matches!(untagged, EAGER_RECEIPT | MEDIUM_RECEIPT | LONG_RECEIPT)
        || (untagged == LONG_READ && on_arrival)
    {
        envelope.receipt = if on_arrival { Receipt::OnArrival } else { Receipt::OnDelivery };
    }
    let tag = reader.u64_if(kind != untagged)?;
    let trailer = Trailer::parse(flags, &mut reader)?;
    envelope.label = Label::new(tag, trailer.data);
    let sources = reader.iovs(source_count, Iovs::MAX)?;
    let carried = reader.0.len() as u64;
    match envelope.protocol {
        Protocol::Eager => (envelope.len, envelope.eager_len) = (carried, carried),
        Protocol::Rendezvous => envelope.eager_len = carried,
        Protocol::Medium | Protocol::Resumed | Protocol::Read => {}
    }
    if offset.checked_add(carried)? > envelope.eager_len || envelope.eager_len > envelope.len {
        return None;
    }
    trailer.packet(Body::Message { envelope, offset, sources }, reader.0)
}

#[cfg_attr(feature = "fast-paths", inline(always))]
pub(super) fn parse_write(kind: u8, flags: u16, mut reader: Reader<'_>) -> Option<Packet<'_>> {
    let receipt = matches!(kind, EAGER_WRITE_RECEIPT | LONG_WRITE_RECEIPT);
    let mut request = WriteRequest { receipt, ..WriteRequest::default() };
    let (count, mut source_count) = (reader.u32()?, 0);
    match kind {
        EAGER_WRITE => {}
        EAGER_WRITE_RECEIPT => request.send_id = reader.u64()? as u32,
        _ => {
            (request.len, request.send_id) = (reader.u64()?, reader.u32()?);
            (request.protocol, source_count) = match (kind, reader.u32()?) {
                (LONG_READ_WRITE, count) => (Protocol::Read, count),
                _ => (Protocol::Rendezvous, 0),
            };
        }
    }
    let targets = reader.iovs(count, Targets::MAX)?;
    let trailer = Trailer::parse(flags, &mut reader)?;
    let sources = reader.iovs(source_count, Iovs::MAX)?;
    request.data = trailer.data;
    let carried = reader.0.len() as u64;
    match request.protocol {
        Protocol::Eager => request.len = carried,
        Protocol::Rendezvous if carried > request.len => return None,
        Protocol::Read if carried > 0 => return None,
        _ => {}
    }
    let is_trigger = kind == EAGER_WRITE && count == 0 && carried == 0 && request.data.is_none();
    let body = if is_trigger { Body::Trigger } else { Body::Write { request, targets, sources } };
    trailer.packet(body, reader.0)
}

#[cfg_attr(feature = "fast-paths", inline)]
pub(super) fn parse_read(kind: u8, flags: u16, mut reader: Reader<'_>) -> Option<Packet<'_>> {
    let (count, len, recv_id) = (reader.u32()?, reader.u64()?, reader.u32()?);
    let window = Some(reader.u32()?).filter(|_| kind == WINDOWED_READ);
    let targets = reader.iovs(count, Targets::MAX)?;
    let body = Body::Read { request: ReadRequest { recv_id, len, window }, targets };
    Trailer::parse(flags, &mut reader)?.packet(body, View::EMPTY)
}

#[cfg_attr(feature = "fast-paths", inline)]
pub(super) fn parse_atomic(kind: u8, flags: u16, mut reader: Reader<'_>) -> Option<Packet<'_>> {
    let (id, count, datatype, op) = (reader.u32()?, reader.u32()?, reader.u32()?, reader.u32()?);
    let answer_id = Some(reader.u32()?).filter(|_| kind != ATOMIC);
    let (fetches, compares) =
        (matches!(kind, FETCH_ATOMIC | COMPARE_ATOMIC), kind == COMPARE_ATOMIC);
    let request = AtomicRequest { id, answer_id, datatype, op, fetches, compares };
    let targets = reader.iovs(count, Iovs::MAX)?;
    Trailer::parse(flags, &mut reader)?.packet(Body::Atomic { request, targets }, reader.0)
}
