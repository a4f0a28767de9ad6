//! A packet in one line, for people.

use core::fmt::{self, Display, Formatter};

use cambric_hal::View;

use super::{AtomicRequest, Body, Envelope, Handshake, Iovs, Packet, Receipt};

/// Says in one line what a packet holds, as the engine's own parser reads it. Any bytes will do.
///
/// ```
/// let packet = [65, 4, 12, 0, 9, 0, 0, 0, 7, 0, 0, 0, 0, 0, 0, 0, b'h', b'i'];
/// let line = cambric_core::describe_packet(&packet).to_string();
/// assert_eq!(line, "Message { id: 9, protocol: Eager, len: 2, tag: 0x7 } + 2 bytes");
/// ```
pub fn describe_packet(packet: &[u8]) -> impl Display {
    fmt::from_fn(move |f| {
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
            Body::Answer { name } => write!(f, "Answer {{ name: {name} }}"),
        }?;
        if payload.is_empty() { Ok(()) } else { write!(f, " + {} bytes", payload.len()) }
    })
}

fn handshake(f: &mut Formatter<'_>, bytes: View<'_>) -> fmt::Result {
    let Some(Handshake { features, hello, .. }) = Handshake::parse(bytes) else {
        return f.write_str("malformed handshake");
    };
    match hello {
        Some(Ok(hello)) => {
            write!(f, "Hello {{ greeting: {:?}, address: {:?} }}", hello.greeting, hello.address)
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
    if *receipt != Receipt::Never || envelope.unasked < *len {
        write!(f, ", send_id: {}", envelope.send_id)?;
    }
    envelope.tag.map_or(Ok(()), |tag| write!(f, ", tag: {tag:#x}"))?;
    close_with_data(f, envelope.data)
}

fn close_with_data(f: &mut Formatter<'_>, data: Option<u64>) -> fmt::Result {
    data.map_or(Ok(()), |data| write!(f, ", data: {data:#x}"))?;
    f.write_str(" }")
}

/// Keys are left out, since whoever has one can reach the region.
fn ranges(bytes: View<'_>) -> impl Display {
    fmt::from_fn(move |f| {
        f.write_str("at:")?;
        let ranges = Iovs::parse(bytes);
        ranges.as_slice().iter().try_for_each(|iov| write!(f, " {:#x}+{}", iov.address, iov.len))
    })
}
