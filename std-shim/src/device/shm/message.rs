//! What two endpoints say on the socket between them. Packets never go this way.

use cambric_hal::{Access, PeerFault};

use super::layout::VERSION;

/// The first message each way. It comes with the sender's memory file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Greeting {
    /// The sender's name.
    pub(super) name: u64,
    /// A hash of that name under the job key.
    pub(super) proof: u64,
    /// Where the sender's mailbox for the receiver lies in the file.
    pub(super) mailbox: u64,
    /// The number with which to ring the sender's bell.
    pub(super) number: u32,
    /// The sender has no other link to the receiver, so a dial the other way may be merged.
    pub(super) mergeable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Message {
    Greeting(Greeting),
    /// The answer to a greeting that is turned away.
    Refusal(PeerFault),
    /// The dialler has taken the receiver's own dial in place of this one.
    Withdrawal,
    /// The sender has rung the bell of a sleeper.
    Wake,
    /// Asks to map the region with this key. An unknown key gets no answer.
    Fetch {
        key: u64,
    },
    /// The region, as a range of the file that comes with it.
    Grant {
        key: u64,
        offset: u64,
        len: u64,
        access: Access,
    },
    /// The region is gone, and its mapping only wastes memory.
    Revocation {
        key: u64,
    },
}

const REFUSALS: [PeerFault; 4] =
    [PeerFault::Misbehaved, PeerFault::Full, PeerFault::WrongKey, PeerFault::WrongVersion];

impl Message {
    /// A version (2 bytes), a kind, a flag, a number (4) and three words (8), little-endian.
    pub(super) const LEN: usize = 32;

    pub(super) fn to_bytes(self) -> [u8; Self::LEN] {
        let (kind, flag, number, words) = match self {
            Self::Greeting(Greeting { name, proof, mailbox, number, mergeable }) => {
                (1, mergeable.into(), number, [name, proof, mailbox])
            }
            Self::Refusal(fault) => {
                (2, REFUSALS.iter().position(|&known| known == fault).unwrap_or(0) as u8, 0, [0; 3])
            }
            Self::Withdrawal => (3, 0, 0, [0; 3]),
            Self::Wake => (4, 0, 0, [0; 3]),
            Self::Fetch { key } => (5, 0, 0, [key, 0, 0]),
            Self::Grant { key, offset, len, access } => (6, access.bits(), 0, [key, offset, len]),
            Self::Revocation { key } => (7, 0, 0, [key, 0, 0]),
        };
        let first =
            u64::from(VERSION) | kind << 16 | u64::from(flag) << 24 | u64::from(number) << 32;
        let words = [first, words[0], words[1], words[2]].map(u64::to_le_bytes);
        std::array::from_fn(|i| words[i / 8][i % 8])
    }

    pub(super) fn from_bytes(bytes: &[u8]) -> Result<Self, PeerFault> {
        if bytes.first_chunk().is_some_and(|&version| u16::from_le_bytes(version) != VERSION) {
            return Err(PeerFault::WrongVersion);
        }
        let (&[first, a, b, c], []) = bytes.as_chunks::<8>() else {
            return Err(PeerFault::Misbehaved);
        };
        let [_, _, kind, flag, number @ ..] = first;
        let ([a, b, c], number) = ([a, b, c].map(u64::from_le_bytes), u32::from_le_bytes(number));
        Ok(match kind {
            1 => Self::Greeting(Greeting {
                name: a,
                proof: b,
                mailbox: c,
                number,
                mergeable: flag != 0,
            }),
            2 => Self::Refusal(*REFUSALS.get(usize::from(flag)).ok_or(PeerFault::Misbehaved)?),
            3 => Self::Withdrawal,
            4 => Self::Wake,
            5 => Self::Fetch { key: a },
            6 => {
                Self::Grant { key: a, offset: b, len: c, access: Access::from_bits_truncate(flag) }
            }
            7 => Self::Revocation { key: a },
            _ => return Err(PeerFault::Misbehaved),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_messages_are_fixed() {
        let greeting = Greeting { name: 7, proof: 8, mailbox: 9, number: 6, mergeable: true };
        for (message, [kind, flag, number, a, b, c]) in [
            (Message::Greeting(greeting), [1, 1, 6, 7, 8, 9]),
            (Message::Refusal(PeerFault::WrongKey), [2, 2, 0, 0, 0, 0]),
            (Message::Withdrawal, [3, 0, 0, 0, 0, 0]),
            (Message::Wake, [4, 0, 0, 0, 0, 0]),
            (Message::Fetch { key: 7 }, [5, 0, 0, 7, 0, 0]),
            (
                Message::Grant { key: 7, offset: 8, len: 9, access: Access::WRITE },
                [6, 2, 0, 7, 8, 9],
            ),
            (Message::Revocation { key: 7 }, [7, 0, 0, 7, 0, 0]),
        ] {
            let mut bytes = [0; Message::LEN];
            bytes[..5].copy_from_slice(&[1, 0, kind, flag, number]);
            [bytes[8], bytes[16], bytes[24]] = [a, b, c];
            assert_eq!((message.to_bytes(), Message::from_bytes(&bytes)), (bytes, Ok(message)));
            assert_eq!(Message::from_bytes(&bytes[..31]), Err(PeerFault::Misbehaved));
        }
        assert_eq!(Message::from_bytes(&[2, 0, 1]), Err(PeerFault::WrongVersion));
    }
}
