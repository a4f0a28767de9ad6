//! The datagrams that make a connection. They bypass the reliable link, whose packets only a poll
//! takes, so that whoever tends the datagram queue pair can answer them.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::pair::Terminal;

/// No datagram of the link's starts with 0xff. The last byte is the version.
const MARK: [u8; 8] = *b"\xffcambRC\x01";

const CONNECT: u8 = 1;
const ACCEPT: u8 = 2;
const REFUSE: u8 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// The sender wants to make transfers. This replaces its earlier connection.
    Connect(Terminal),
    /// The sender is ready to serve them.
    Accept(Terminal),
    /// The sender could not make its end, for this `errno`.
    Refuse(i32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Call {
    /// The ticket that the receiver gave to the sender.
    pub(super) ticket: u64,
    /// The one that the sender gave to the receiver.
    pub(super) reply_ticket: u64,
    /// Counts the dialler's connections to this peer, so that a repeat or a straggler is known.
    pub(super) serial: u32,
    pub(super) step: Step,
}

#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Wire {
    mark: [u8; 8],
    ticket: U64,
    reply_ticket: U64,
    serial: U32,
    /// Or a refusal's `errno`.
    qpn: U32,
    psn: U32,
    mtu: u8,
    reads: u8,
    kind: u8,
}

pub(in crate::infiniband) type CallBytes = [u8; size_of::<Wire>()];

/// Whether a datagram is meant as a call.
#[inline]
pub(in crate::infiniband) fn is_call(datagram: &[u8]) -> bool {
    datagram.starts_with(&MARK)
}

impl Call {
    pub(super) fn emit(self) -> CallBytes {
        let (kind, Terminal { qpn, psn, mtu, reads }) = match self.step {
            Step::Connect(terminal) => (CONNECT, terminal),
            Step::Accept(terminal) => (ACCEPT, terminal),
            Step::Refuse(code) => (REFUSE, Terminal { qpn: code as u32, psn: 0, mtu: 0, reads: 0 }),
        };
        zerocopy::transmute!(Wire {
            mark: MARK,
            ticket: self.ticket.into(),
            reply_ticket: self.reply_ticket.into(),
            serial: self.serial.into(),
            qpn: qpn.into(),
            psn: psn.into(),
            mtu,
            reads,
            kind,
        })
    }

    pub(super) fn parse(datagram: &[u8]) -> Option<Self> {
        let Wire { ticket, reply_ticket, serial, qpn, psn, mtu, reads, kind, .. } =
            Wire::read_from_bytes(datagram).ok()?;
        let terminal = Terminal { qpn: qpn.get(), psn: psn.get(), mtu, reads };
        let step = match kind {
            CONNECT => Step::Connect(terminal),
            ACCEPT => Step::Accept(terminal),
            REFUSE => Step::Refuse(terminal.qpn as i32),
            _ => return None,
        };
        Some(Self {
            ticket: ticket.get(),
            reply_ticket: reply_ticket.get(),
            serial: serial.get(),
            step,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_step_round_trips_and_a_damaged_one_is_refused() {
        let terminal = Terminal { qpn: 0x01_0203, psn: 0x04_0506, mtu: 5, reads: 16 };
        for step in [Step::Connect(terminal), Step::Accept(terminal), Step::Refuse(12)] {
            let call = Call { ticket: !1, reply_ticket: 2, serial: 3, step };
            let mut bytes = call.emit();
            assert!(is_call(&bytes) && !is_call(&bytes[1..]));
            assert_eq!(Call::parse(&bytes), Some(call));
            assert_eq!(Call::parse(&bytes[..38]), None);
            bytes[38] = 9;
            assert_eq!(Call::parse(&bytes), None);
        }
    }
}
