//! Extension: a write, read or atomic of a few bytes, and its answer. Each fits one cache line.

use cambric_hal::View;

use super::codec::{Header, Iov, Reader, Stamp, VERSION, flag};
use super::{AtomicRequest, Body, Packet, Protocol, ReadRequest, WriteRequest};

pub(super) const BRIEF: u8 = 54;
pub(super) const ANSWER: u8 = 55;

/// What a brief request asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Write,
    Read,
    Atomic,
    Fetch,
    Compare,
}

/// The header of a brief request. The payload is that of the v4 request that it stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Brief {
    pub(crate) action: Action,
    /// The initiator's name for its operation.
    pub(crate) name: u32,
    /// An atomic's place in the order, its type and its operation. Otherwise zeros.
    pub(crate) id: u32,
    pub(crate) datatype: u8,
    pub(crate) op: u8,
    pub(crate) target: Iov,
}

/// Reads the start that both packets share, and returns the stamp and all the flags.
#[inline(always)]
fn parse_start(kind: u8, reader: &mut Reader<'_>) -> Option<(Stamp, u16)> {
    let [found, version, low, high] = reader.u32()?.to_le_bytes();
    let flags = u16::from_le_bytes([low, high]);
    let is_right = [found, version] == [kind, VERSION] && flags & flag::SESSION != 0;
    Some((Stamp::new(flags, is_right.then(|| reader.u32())??), flags))
}

impl Brief {
    /// Whether a packet is a brief request or an answer.
    #[inline(always)]
    pub(crate) fn is_either(mut packet: View<'_>) -> bool {
        matches!(packet.read(), Some([BRIEF | ANSWER]))
    }

    /// The most bytes that a request or its answer carries.
    pub(crate) const MAX_BYTES: usize = 16;
    const LEN: usize = 16 + Iov::LEN;

    #[inline(always)]
    pub(crate) fn emit(self, stamp: Stamp) -> [u8; Self::LEN] {
        let details = self.action as u16 | u16::from(self.datatype) << 3 | u16::from(self.op) << 7;
        let mut header = Header::new();
        header.start(BRIEF, stamp.flags | details).u32(stamp.connid).u32(self.name).u32(self.id);
        header.iov(self.target);
        header.into_array()
    }

    #[inline(always)]
    pub(crate) fn parse(packet: View<'_>) -> Option<(Stamp, Self, View<'_>)> {
        if packet.len() < Self::LEN {
            return None;
        }
        let mut reader = Reader(packet);
        let (stamp, flags) = parse_start(BRIEF, &mut reader)?;
        let actions = [Action::Write, Action::Read, Action::Atomic, Action::Fetch, Action::Compare];
        let brief = Self {
            action: *actions.get(usize::from(flags & 7))?,
            name: reader.u32()?,
            id: reader.u32()?,
            datatype: (flags >> 3) as u8 & 15,
            op: (flags >> 7) as u8 & 31,
            target: Iov { address: reader.u64()?, len: reader.u64()?, key: reader.u64()? },
        };
        Some((stamp, brief, reader.0))
    }

    /// The atomic that it stands for, if it is one.
    #[inline(always)]
    pub(crate) fn as_atomic(&self) -> AtomicRequest {
        AtomicRequest {
            id: self.id,
            answer_id: Some(self.name),
            datatype: self.datatype.into(),
            op: self.op.into(),
            fetches: self.action != Action::Atomic,
            compares: self.action == Action::Compare,
        }
    }
}

/// Reads a brief request as the v4 request that it stands for.
#[cold]
pub(super) fn expand(packet: View<'_>) -> Option<Packet<'_>> {
    let (stamp, brief, payload) = Brief::parse(packet)?;
    let targets = packet.take(Brief::LEN).skip(Brief::LEN - Iov::LEN);
    let body = match brief.action {
        Action::Write => {
            let (send_id, len, protocol) = (brief.name, payload.len() as u64, Protocol::Eager);
            let request = WriteRequest { send_id, len, data: None, protocol, receipt: true };
            Body::Write { request, targets, sources: View::EMPTY }
        }
        Action::Read => {
            let request = ReadRequest { recv_id: brief.name, len: brief.target.len, window: None };
            Body::Read { request, targets }
        }
        _ => Body::Atomic { request: brief.as_atomic(), targets },
    };
    Some(Packet { stamp, sender: View::EMPTY, body, payload })
}

/// Says that a brief request has been served, with what was read or fetched.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Answer {
    pub(crate) name: u32,
    pub(crate) len: u8,
    pub(crate) bytes: [u8; Brief::MAX_BYTES],
}

impl Answer {
    #[inline(always)]
    pub(crate) fn emit(&self, stamp: Stamp) -> ([u8; 12], View<'_>) {
        let mut header = Header::new();
        header.start(ANSWER, stamp.flags).u32(stamp.connid).u32(self.name);
        (header.into_array(), View::from(&self.bytes[..]).take(self.len.into()))
    }

    /// The stamp, the name and the bytes.
    #[inline(always)]
    pub(crate) fn parse(packet: View<'_>) -> Option<(Stamp, u32, View<'_>)> {
        let mut reader = Reader(packet);
        Some((parse_start(ANSWER, &mut reader)?.0, reader.u32()?, reader.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_layouts_are_fixed_and_a_request_expands_to_its_v4_form() {
        let (stamp, target) = (Stamp::session(9), Iov { address: 3, len: 8, key: 4 });
        let brief = Brief { action: Action::Compare, name: 1, id: 2, datatype: 7, op: 17, target };
        let words = [0xc8bc_0436_u32, 9, 1, 2, 3, 0, 8, 0, 4, 0].map(u32::to_le_bytes);
        let golden = words.as_flattened();
        assert_eq!(brief.emit(stamp), golden);
        assert_eq!(Brief::parse(golden.into()).map(|it| (it.0, it.1)), Some((stamp, brief)));
        assert!((0..golden.len()).all(|len| Packet::parse(golden[..len].into()).is_none()));
        let Body::Atomic { request, targets } = Packet::parse(golden.into()).unwrap().body else {
            panic!("it is an atomic");
        };
        assert!(request.compares && request.fetches && request.answer_id == Some(1));
        assert_eq!(crate::wire::Iovs::parse(targets).as_slice(), [target]);

        let golden = [55, 4, 0, 0xc0, 9, 0, 0, 0, 1, 0, 0, 0];
        assert_eq!(Answer { name: 1, ..Answer::default() }.emit(stamp).0, golden);
        assert!(matches!(Packet::parse(golden[..].into()).unwrap().body, Body::Answer { name: 1 }));
    }
}
