//! What two endpoints say on the socket between them. Packets never go this way.

use cambric_core::link::handshake::{self, Parameters, Record};
use cambric_hal::{Access, PeerFault};

use super::layout;

/// Starts every message: the layout's version, then the handshake's.
const VERSIONS: [u8; 2] = [layout::VERSION as u8, handshake::VERSION];

/// The parameters of a hello or a welcome, which comes with the sender's memory file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Greeting {
    /// The sender's name.
    pub(super) name: u64,
    /// Where the sender's mailbox for the receiver lies in the file.
    pub(super) mailbox: u64,
    /// The number with which to ring the sender's bell.
    pub(super) number: u32,
    /// The sender has no other link to the receiver, so a dial the other way may be merged.
    pub(super) mergeable: bool,
}

impl Greeting {
    pub(super) fn emit(self) -> Parameters {
        to_bytes([
            self.name,
            self.mailbox,
            u64::from(self.number) | u64::from(self.mergeable) << 32,
        ])
    }

    pub(super) fn parse(bytes: Parameters) -> Self {
        let [name, mailbox, last] = to_words(bytes);
        Self { name, mailbox, number: last as u32, mergeable: last >> 32 != 0 }
    }
}

fn to_bytes(words: [u64; 3]) -> [u8; 24] {
    std::array::from_fn(|at| words[at / 8].to_le_bytes()[at % 8])
}

fn to_words(bytes: [u8; 24]) -> [u64; 3] {
    std::array::from_fn(|at| u64::from_le_bytes(bytes.as_chunks().0[at]))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Message {
    /// A hello, a welcome or a refusal. Nothing can be replayed here, so there is no challenge.
    Handshake(Record),
    /// The dialler has taken the receiver's own dial in place of this one.
    Withdrawal,
    /// The sender has rung the bell of a sleeper.
    Wake,
    /// Asks to map the region with this key. An unknown key gets no answer.
    Fetch { key: u64 },
    /// The region, as a range of the file that comes with it.
    Grant { key: u64, offset: u64, len: u64, access: Access },
    /// The region is gone, and its mapping only wastes memory.
    Revocation { key: u64 },
    /// The file that comes with it is a buffer that the sender has at this address.
    Buffer { address: u64, len: u64 },
}

impl Message {
    /// The versions, a kind and a flag. Then a record, or three words (8), little-endian.
    pub(super) const LEN: usize = 4 + Record::LEN;

    pub(super) fn refusal(fault: PeerFault) -> Self {
        Self::Handshake(Record::refusal(0, 0, fault))
    }

    pub(super) fn to_bytes(self) -> [u8; Self::LEN] {
        let framed = |kind, flag, body: &[u8]| {
            let mut bytes = [0; Self::LEN];
            bytes[..4].copy_from_slice(&[VERSIONS[0], VERSIONS[1], kind, flag]);
            bytes[4..][..body.len()].copy_from_slice(body);
            bytes
        };
        match self {
            Self::Handshake(record) => framed(1, 0, record.bytes()),
            Self::Withdrawal => framed(3, 0, &[]),
            Self::Wake => framed(4, 0, &[]),
            Self::Fetch { key } => framed(5, 0, &key.to_le_bytes()),
            Self::Grant { key, offset, len, access } => {
                framed(6, access.bits(), &to_bytes([key, offset, len]))
            }
            Self::Revocation { key } => framed(7, 0, &key.to_le_bytes()),
            Self::Buffer { address, len } => framed(8, 0, &to_bytes([address, 0, len])),
        }
    }

    pub(super) fn from_bytes(bytes: &[u8]) -> Result<Self, PeerFault> {
        if bytes.first_chunk().is_some_and(|&versions| versions != VERSIONS) {
            return Err(PeerFault::WrongVersion);
        }
        let whole: [u8; Self::LEN] = bytes.try_into().or(Err(PeerFault::Misbehaved))?;
        let [_, _, kind, flag, body @ ..] = whole;
        let [key, offset, len] = to_words(std::array::from_fn(|at| body[at]));
        Ok(match kind {
            1 => Self::Handshake(Record::parse(&body).ok_or(PeerFault::Misbehaved)?),
            3 => Self::Withdrawal,
            4 => Self::Wake,
            5 => Self::Fetch { key },
            6 => Self::Grant { key, offset, len, access: Access::from_bits_truncate(flag) },
            7 => Self::Revocation { key },
            8 => Self::Buffer { address: key, len },
            _ => return Err(PeerFault::Misbehaved),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_are_fixed() {
        let grant = Message::Grant { key: 7, offset: 8, len: 9, access: Access::WRITE };
        for (message, front) in [
            (Message::refusal(PeerFault::WrongKey), &[1, 0, 0xc4, 3, 2, 2][..]),
            (Message::Withdrawal, &[3]),
            (Message::Wake, &[4]),
            (Message::Fetch { key: 7 }, &[5, 0, 7]),
            (grant, &[6, 2, 7, 0, 0, 0, 0, 0, 0, 0, 8, 0, 0, 0, 0, 0, 0, 0, 9]),
            (Message::Revocation { key: 7 }, &[7, 0, 7]),
            (Message::Buffer { address: 7, len: 0 }, &[8, 0, 7]),
        ] {
            let mut bytes = [&VERSIONS, front].concat();
            bytes.resize(Message::LEN, 0);
            assert_eq!(message.to_bytes()[..], bytes);
            assert_eq!(Message::from_bytes(&bytes), Ok(message));
            assert_eq!(Message::from_bytes(&bytes[..31]), Err(PeerFault::Misbehaved));
        }
    }

    #[test]
    fn version_1_is_refused_by_name() {
        let greeting = [&[1, 0, 1][..], &[0; 29]].concat();
        assert_eq!(Message::from_bytes(&greeting), Err(PeerFault::WrongVersion));
    }
}
