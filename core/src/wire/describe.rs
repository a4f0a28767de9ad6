//! A packet in one line, for people.

use core::fmt::{self, Display, Formatter};

use cambric_hal::View;

use super::codec::{Reader, VERSION};
use super::handshake::OtherVersion;
use super::{AtomicRequest, Body, Envelope, Handshake, Iov, Label, Packet, Receipt};

/// Says in one line what a packet holds, as the engine's own parser reads it. Any bytes will do.
///
/// ```
/// let packet = [65, 4, 12, 0, 9, 0, 0, 0, 7, 0, 0, 0, 0, 0, 0, 0, b'h', b'i'];
/// let line = cambric_core::describe_packet(&packet).to_string();
/// assert_eq!(line, "Message { id: 9, protocol: Eager, len: 2, tag: 0x7 } + 2 bytes");
/// ```
pub fn describe_packet(packet: &[u8]) -> impl Display {
    fmt::from_fn(move |f| {
        if let Some((label, payload)) = Label::parse_compact(packet.into()) {
            write!(f, "Message {{ protocol: Eager, len: {}", payload.len())?;
            close_with_label(f, label)?;
            return bytes(f, payload);
        }
        if let Some(described) = short_rma(f, Reader(packet.into())) {
            return described;
        }
        let Some(Packet { body, payload, .. }) = Packet::parse(packet.into()) else {
            return write!(f, "malformed, starting {:02x?}", &packet[..packet.len().min(8)]);
        };
        match body {
            Body::Handshake(bytes) => return handshake(f, bytes),
            Body::Trigger => f.write_str("Trigger"),
            Body::Message { envelope, offset, .. } => message(f, &envelope, offset),
            Body::Write { request, targets, .. } => {
                write!(f, "Write {{ send_id: {}, ", request.send_id)?;
                write!(f, "protocol: {:?}, {}", request.protocol, ranges(targets))?;
                close_with_data(f, request.data)
            }
            Body::Read { request, targets } => {
                write!(f, "Read {{ recv_id: {}, {} }}", request.recv_id, ranges(targets))
            }
            Body::Atomic { request: AtomicRequest { id, op, datatype, fetches, .. }, targets } => {
                write!(f, "Atomic {{ id: {id}, op: {op}, datatype: {datatype}, ")?;
                write!(f, "fetches: {fetches}, {} }}", ranges(targets))
            }
            Body::Control(control) => write!(f, "{control:?}"),
        }?;
        bytes(f, payload)
    })
}

fn bytes(f: &mut Formatter<'_>, payload: View<'_>) -> fmt::Result {
    if payload.is_empty() { Ok(()) } else { write!(f, " + {} bytes", payload.len()) }
}

/// Types 54 and 55 are no longer sent, but stored captures have them.
fn short_rma(f: &mut Formatter<'_>, mut reader: Reader<'_>) -> Option<fmt::Result> {
    let ([kind @ (54 | 55), VERSION, low, high], _, name) =
        (reader.0.read()?, reader.u32()?, reader.u32()?)
    else {
        return None;
    };
    let described = if kind == 55 {
        write!(f, "Answer {{ name: {name} }}")
    } else {
        let (flags, id, at) = (u16::from_le_bytes([low, high]), reader.u32()?, reader.iovs(1, 1)?);
        let (at, datatype, op) = (ranges(at), flags >> 3 & 0xf, flags >> 7 & 0x1f);
        match flags & 7 {
            0 => write!(f, "Write {{ send_id: {name}, protocol: Eager, {at} }}"),
            1 => write!(f, "Read {{ recv_id: {name}, {at} }}"),
            action => write!(
                f,
                "Atomic {{ id: {id}, op: {op}, datatype: {datatype}, fetches: {}, {at} }}",
                action > 2
            ),
        }
    };
    Some(described.and_then(|()| bytes(f, reader.0)))
}

fn handshake(f: &mut Formatter<'_>, bytes: View<'_>) -> fmt::Result {
    let Some(Handshake { features, hello, .. }) = Handshake::parse(bytes) else {
        return f.write_str("malformed handshake");
    };
    match hello {
        Some(Ok(hello) | Err(OtherVersion(Some(hello)))) => {
            write!(f, "Hello {{ kind: {:?}, address: {:?} }}", hello.kind, hello.address)
        }
        Some(Err(_)) => f.write_str("Hello of another version"),
        None => write!(f, "Handshake {{ features: {:#x} }}", features.bits()),
    }
}

fn message(f: &mut Formatter<'_>, envelope: &Envelope, offset: u64) -> fmt::Result {
    let Envelope { id, protocol, len, receipt, .. } = envelope;
    write!(f, "Message {{ id: {id}, protocol: {protocol:?}, len: {len}")?;
    if offset != 0 {
        write!(f, ", offset: {offset}")?;
    }
    if *receipt != Receipt::Never {
        write!(f, ", receipt: {receipt:?}")?;
    }
    if *receipt != Receipt::Never || envelope.eager_len < *len {
        write!(f, ", send_id: {}", envelope.send_id)?;
    }
    close_with_label(f, envelope.label)
}

fn close_with_label(f: &mut Formatter<'_>, label: Label) -> fmt::Result {
    label.tag().map_or(Ok(()), |tag| write!(f, ", tag: {tag:#x}"))?;
    close_with_data(f, label.data())
}

fn close_with_data(f: &mut Formatter<'_>, data: Option<u64>) -> fmt::Result {
    data.map_or(Ok(()), |data| write!(f, ", data: {data:#x}"))?;
    f.write_str(" }")
}

/// Keys are left out, since whoever has one can reach the region.
fn ranges(bytes: View<'_>) -> impl Display {
    fmt::from_fn(move |f| {
        f.write_str("at:")?;
        Iov::all(bytes).try_for_each(|iov| write!(f, " {:#x}+{}", iov.address, iov.len))
    })
}
