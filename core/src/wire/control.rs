//! Packets that continue or end an exchange, and those that run a connection.

use cambric_hal::{AccessFault, Error};

use super::codec::{Header, Reader, Stamp, VERSION, flag, flag_if};
use super::{Body, Packet};

const CTS: u8 = 3;
const DATA: u8 = 4;
const READ_RESPONSE: u8 = 5;
const END_OF_READ: u8 = 7;
const ATOMIC_RESPONSE: u8 = 8;
const RECEIPT: u8 = 10;
const READ_DECLINED: u8 = 11;

// Extensions. Each starts with the connection token.
const CREDIT: u8 = 48;
const CREDIT_WANTED: u8 = 49;
const TOMBSTONE: u8 = 50;
const REFUSED: u8 = 51;
const DISCONNECT: u8 = 52;
const CONNECT: u8 = 53;
const CREDIT_RECALL: u8 = 56;
const CREDIT_RETURN: u8 = 57;
const ECHO: u8 = 58;
const LOSS: u8 = 59;

/// A packet other than a request or a handshake. A `send_id` names the operation that has the
/// bytes, and a `recv_id` the one that takes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Control {
    Cts {
        send_id: u32,
        recv_id: u32,
        window: u64,
        for_read: bool,
    },
    Data {
        recv_id: u32,
        len: u64,
        offset: u64,
    },
    /// The first bytes of an emulated read.
    ReadResponse {
        recv_id: u32,
        send_id: u32,
        len: u64,
    },
    EndOfRead {
        send_id: u32,
        recv_id: u32,
    },
    ReadDeclined {
        send_id: u32,
        recv_id: u32,
    },
    AtomicResponse {
        recv_id: u32,
        len: u64,
    },
    Receipt {
        send_id: u32,
        message_id: u32,
    },
    /// More credit. With `scarce`, the receiver has no more chunks to give.
    Credit {
        messages: u32,
        chunks: u32,
        scarce: bool,
    },
    /// The next message needs this many chunks.
    CreditWanted {
        chunks: u32,
    },
    /// Credit is short here: give back what is not being used.
    CreditRecall,
    CreditReturn {
        messages: u32,
        chunks: u32,
    },
    /// Asks for a receipt, as proof that the receiver still has this connection.
    Echo {
        send_id: u32,
    },
    /// An earlier connection broke, and messages on it may be lost.
    Loss,
    /// The rest of this message will never come. It was charged `chunks`.
    Tombstone {
        message_id: u32,
        chunks: u32,
    },
    /// The operation that the receiver calls `id` will not be served.
    Refused {
        id: u32,
        refusal: Refusal,
    },
    /// The payload is the number of the message that its sender expects next.
    Disconnect(Disconnect),
    /// A step in making a connection. The payload is the private data.
    Connect {
        step: Connect,
        nonce: u64,
    },
}

/// Defines an enum that travels as a 32-bit code.
macro_rules! codes {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $code:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum $name {
            $($(#[$variant_doc])* $variant = $code,)*
        }

        impl $name {
            fn from_code(code: u32) -> Option<Self> {
                match code {
                    $($code => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }
    };
}

codes! {
    /// Why an operation is not served.
    Refusal {
        Key = 1,
        Range = 2,
        Rights = 3,
        Alignment = 4,
        Abandoned = 5,
        /// Nothing was done, and the request should be sent again.
        Retry = 6,
        NoScratch = 7,
        Unsupported = 8,
    }
}

codes! {
    /// The ways to end a connection, and to decline to.
    Disconnect {
        /// I have nothing under way and would like my slot back. It is also the consent.
        Idle = 1,
        /// I still need the connection.
        Stay = 2,
        /// My endpoint is closing.
        Closing = 3,
        /// You did not answer when I wanted my slot back, so I have taken it.
        Evicted = 4,
    }
}

codes! {
    /// The steps in making a connection.
    Connect {
        Request = 1,
        Accept = 2,
        Ready = 3,
        Reject = 4,
        /// The listener's backlog is full.
        Overflow = 5,
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error {
            Error::Access(AccessFault::Range) => Self::Range,
            Error::Access(AccessFault::Rights) => Self::Rights,
            Error::Access(AccessFault::Alignment) => Self::Alignment,
            Error::Access(_) => Self::Key,
            Error::Busy(_) => Self::NoScratch,
            Error::Unsupported(_) => Self::Unsupported,
            _ => Self::Abandoned,
        }
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Key => AccessFault::Key.into(),
            Refusal::Range => AccessFault::Range.into(),
            Refusal::Rights => AccessFault::Rights.into(),
            Refusal::Alignment => AccessFault::Alignment.into(),
            Refusal::Abandoned | Refusal::Retry => Self::Abandoned,
            Refusal::NoScratch => Self::Busy("scratch memory at the target"),
            Refusal::Unsupported => Self::Unsupported("this operation, at the target"),
        }
    }
}

impl Control {
    /// The longest header, which is that of [`Control::Data`].
    pub(crate) const MAX_LEN: usize = 32;

    #[inline]
    pub(crate) fn emit(self, stamp: Stamp) -> Header<{ Self::MAX_LEN }> {
        let (Stamp { connid, flags }, mut header) = (stamp, Header::new());
        match self {
            Self::Cts { send_id, recv_id, window, for_read } => {
                header.start(CTS, flags | flag_if(for_read, flag::READ_WINDOW));
                header.u32(connid).u32(send_id).u32(recv_id).u64(window)
            }
            Self::Data { recv_id, len, offset } => {
                header.start(DATA, flags).u32(recv_id).u64(len).u64(offset).u32(connid).u32(0)
            }
            Self::ReadResponse { recv_id, send_id, len } => {
                header.start(READ_RESPONSE, flags).u32(connid).u32(recv_id).u32(send_id).u64(len)
            }
            Self::EndOfRead { send_id, recv_id } => {
                header.start(END_OF_READ, flags).u32(send_id).u32(recv_id).u32(connid)
            }
            Self::ReadDeclined { send_id, recv_id } => {
                header.start(READ_DECLINED, flags).u32(send_id).u32(recv_id).u32(connid)
            }
            Self::AtomicResponse { recv_id, len } => {
                header.start(ATOMIC_RESPONSE, flags).u32(connid).u32(0).u32(recv_id).u64(len)
            }
            Self::Receipt { send_id, message_id } => {
                header.start(RECEIPT, flags).u32(send_id).u32(message_id).u32(connid)
            }
            Self::Credit { messages, chunks, scarce } => {
                header.start(CREDIT, flags).u32(connid).u32(messages).u32(chunks).u32(scarce.into())
            }
            Self::CreditWanted { chunks } => {
                header.start(CREDIT_WANTED, flags).u32(connid).u32(chunks)
            }
            Self::CreditRecall => header.start(CREDIT_RECALL, flags).u32(connid).u32(0),
            Self::CreditReturn { messages, chunks } => {
                header.start(CREDIT_RETURN, flags).u32(connid).u32(messages).u32(chunks)
            }
            Self::Echo { send_id } => header.start(ECHO, flags).u32(connid).u32(send_id),
            Self::Loss => header.start(LOSS, flags).u32(connid).u32(0),
            Self::Tombstone { message_id, chunks } => {
                header.start(TOMBSTONE, flags).u32(connid).u32(message_id).u32(chunks)
            }
            Self::Refused { id, refusal } => {
                header.start(REFUSED, flags).u32(connid).u32(id).u32(refusal as u32)
            }
            Self::Disconnect(reason) => {
                header.start(DISCONNECT, flags).u32(connid).u32(reason as u32)
            }
            Self::Connect { step, nonce } => {
                header.start(CONNECT, flags).u32(connid).u32(step as u32).u64(nonce)
            }
        };
        header
    }
}

#[cfg_attr(feature = "fast-paths", inline(always))]
pub(super) fn parse(kind: u8, flags: u16, mut reader: Reader<'_>) -> Option<Packet<'_>> {
    let r = &mut reader;
    let first = r.u32()?;
    let (connid, control) = match kind {
        CTS => {
            let (send_id, recv_id, window) = (r.u32()?, r.u32()?, r.u64()?);
            let for_read = flags & flag::READ_WINDOW != 0;
            (first, Control::Cts { send_id, recv_id, window, for_read })
        }
        DATA => {
            let (connid, offset, len) = parse_data(flags, r)?;
            (connid, Control::Data { recv_id: first, len, offset })
        }
        READ_RESPONSE => {
            (first, Control::ReadResponse { recv_id: r.u32()?, send_id: r.u32()?, len: r.u64()? })
        }
        END_OF_READ | READ_DECLINED | RECEIPT => {
            let control = match (kind, r.u32()?) {
                (END_OF_READ, recv_id) => Control::EndOfRead { send_id: first, recv_id },
                (READ_DECLINED, recv_id) => Control::ReadDeclined { send_id: first, recv_id },
                (_, message_id) => Control::Receipt { send_id: first, message_id },
            };
            (r.u32()?, control)
        }
        ATOMIC_RESPONSE => {
            let (_, recv_id, len) = (r.u32()?, r.u32()?, r.u64()?);
            (first, Control::AtomicResponse { recv_id, len })
        }
        _ if flags & flag::TOKEN != 0 => {
            // A copy, so that the other kinds can keep the reader in registers.
            let mut rest = Reader(r.0);
            let control = parse_extension(kind, &mut rest)?;
            *r = rest;
            (first, control)
        }
        _ => return None,
    };
    Some(Packet::of(Stamp::new(flags, connid), Body::Control(control), reader.0))
}

/// The connid, offset and length that follow a data packet's `recv_id`.
#[inline]
fn parse_data(flags: u16, r: &mut Reader<'_>) -> Option<(u32, u64, u64)> {
    let (len, offset) = (r.u64()?, r.u64()?);
    Some((r.u64_if(flags & flag::CONNID != 0)?.unwrap_or(0) as u32, offset, len))
}

/// Parses the header of a data packet, whose payload comes apart from it. It returns the stamp,
/// the `recv_id` and the offset.
#[inline]
pub(crate) fn parse_data_header(header: &[u8]) -> Option<(Stamp, u32, u64)> {
    let reader = &mut Reader(header.into());
    let [DATA, VERSION, low, high] = reader.u32()?.to_le_bytes() else { return None };
    let (flags, recv_id) = (u16::from_le_bytes([low, high]), reader.u32()?);
    let (connid, offset, _) = parse_data(flags, reader)?;
    Some((Stamp::new(flags, connid), recv_id, offset))
}

fn parse_extension(kind: u8, r: &mut Reader<'_>) -> Option<Control> {
    let first = r.u32()?;
    Some(match kind {
        CREDIT => Control::Credit { messages: first, chunks: r.u32()?, scarce: r.u32()? & 1 != 0 },
        CREDIT_WANTED => Control::CreditWanted { chunks: first },
        CREDIT_RECALL => Control::CreditRecall,
        CREDIT_RETURN => Control::CreditReturn { messages: first, chunks: r.u32()? },
        ECHO => Control::Echo { send_id: first },
        LOSS => Control::Loss,
        TOMBSTONE => Control::Tombstone { message_id: first, chunks: r.u32()? },
        // A reason added later must still end the operation.
        REFUSED => {
            let refusal = Refusal::from_code(r.u32()?).unwrap_or(Refusal::Abandoned);
            Control::Refused { id: first, refusal }
        }
        DISCONNECT => Control::Disconnect(Disconnect::from_code(first)?),
        CONNECT => Control::Connect { step: Connect::from_code(first)?, nonce: r.u64()? },
        _ => return None,
    })
}
