//! The packets by which two ends set up their rails. They share the rails with the engine's.
//! `docs/protocol.md` has the table.

use cambric_hal::{Address, View};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::MAX_RAILS;

/// No packet of the engine's has type 0xff.
const MARK: [u8; 5] = *b"\xffrail";
const VERSION: u8 = 2;
const BODY_LEN: usize = 16 + 16 * MAX_RAILS;

/// What one rail knows a registration by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct RailKey {
    pub(super) key: u64,
    /// What to add to an address of the first rail's.
    pub(super) shift: u64,
}

/// A registration's keys on the rails whose bits are set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Keys {
    pub(super) rails: u8,
    /// Where it lies on the first rail, which may have given its key to another before.
    pub(super) address: u64,
    pub(super) len: u64,
    pub(super) each: [RailKey; MAX_RAILS],
}

impl Keys {
    /// Whether they are of the registration that has this address on the first rail.
    pub(super) fn cover(&self, address: u64) -> bool {
        address.wrapping_sub(self.address) < self.len
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Message {
    /// Asks for an offer of each other rail.
    Ask,
    /// The sender's bond can be joined at this address of this rail.
    Offer {
        bond: u64,
        rail: u8,
        address: Address,
    },
    /// Sent on an offered rail, from this address and the bond `from`.
    Join {
        bond: u64,
        address: Address,
        from: u64,
    },
    /// Answers the join that came from this bond.
    Joined {
        bond: u64,
    },
    /// Asks what the other rails know the first rail's key by.
    KeysWanted {
        key: u64,
    },
    Keys {
        key: u64,
        keys: Keys,
    },
    /// The registration has ended.
    Forget {
        key: u64,
    },
    /// What was sent on other rails has arrived, and is to be delivered before what follows.
    Barrier,
    /// The endpoint whose first path has this hash leads on this rail, from this address.
    Detour {
        endpoint: u64,
        address: Address,
    },
    /// The engine has no slot for the dialler.
    Full,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Packet {
    mark: [u8; 5],
    version: u8,
    kind: u8,
    rails: u8,
    number: U64,
    body: [u8; BODY_LEN],
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct KeysBody {
    address: U64,
    len: U64,
    each: [[U64; 2]; MAX_RAILS],
}

pub(super) const LEN: usize = size_of::<Packet>();

/// Whether a packet is the rails' own.
#[inline]
pub(super) fn is_own(mut packet: View<'_>) -> bool {
    packet.read() == Some(MARK)
}

impl Message {
    pub(super) fn emit(&self) -> [u8; LEN] {
        let (kind, rails, number) = match *self {
            Self::Ask => (1, 0, 0),
            Self::Offer { bond, rail, .. } => (2, rail, bond),
            Self::Join { bond, .. } => (3, 0, bond),
            Self::Joined { bond } => (4, 0, bond),
            Self::KeysWanted { key } => (5, 0, key),
            Self::Keys { key, keys } => (6, keys.rails, key),
            Self::Forget { key } => (7, 0, key),
            Self::Barrier => (8, 0, 0),
            Self::Detour { endpoint, .. } => (9, 0, endpoint),
            Self::Full => (10, 0, 0),
        };
        let mut body = [0; BODY_LEN];
        match self {
            Self::Offer { address, .. }
            | Self::Join { address, .. }
            | Self::Detour { address, .. } => {
                body[..Address::LEN].copy_from_slice(address.as_bytes());
            }
            Self::Keys { keys, .. } => {
                let each = keys.each.map(|it| [it.key, it.shift].map(U64::new));
                let (address, len) = (keys.address.into(), keys.len.into());
                body = zerocopy::transmute!(KeysBody { address, len, each });
            }
            _ => {}
        }
        if let Self::Join { from, .. } = self {
            body[Address::LEN..][..8].copy_from_slice(&from.to_le_bytes());
        }
        let number = number.into();
        zerocopy::transmute!(Packet { mark: MARK, version: VERSION, kind, rails, number, body })
    }

    /// `None` if it is damaged, or its version or kind is unknown.
    pub(super) fn parse(mut packet: View<'_>) -> Option<Self> {
        let Packet { version, kind, rails, number, body, .. } =
            zerocopy::transmute!(packet.read::<LEN>()?);
        let (number, address) = (number.get(), || Address::from_bytes(&body[..Address::LEN]).ok());
        Some(match (version == VERSION).then_some(kind)? {
            1 => Self::Ask,
            2 => Self::Offer { bond: number, rail: rails, address: address()? },
            3 => {
                let from = u64::from_le_bytes(*body[Address::LEN..].first_chunk()?);
                Self::Join { bond: number, address: address()?, from }
            }
            4 => Self::Joined { bond: number },
            5 => Self::KeysWanted { key: number },
            6 => {
                let KeysBody { address, len, each } = zerocopy::transmute!(body);
                let each = each.map(|[key, shift]| RailKey { key: key.get(), shift: shift.get() });
                let keys = Keys { rails, address: address.get(), len: len.get(), each };
                Self::Keys { key: number, keys }
            }
            7 => Self::Forget { key: number },
            8 => Self::Barrier,
            9 => Self::Detour { endpoint: number, address: address()? },
            10 => Self::Full,
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use cambric_hal::Path;

    use super::*;

    #[test]
    fn version_2_bytes_are_fixed() {
        let offer = Message::Offer { bond: 0x0102, rail: 3, address: Address::new(Path::Node(9)) };
        let (front, bytes) =
            (b"\xffrail\x02\x02\x03\x02\x01\0\0\0\0\0\0\x01\0\0\0\0\x06\x09", offer.emit());
        assert_eq!((&bytes[..front.len()], bytes.len()), (&front[..], 160));
        assert!(bytes[front.len()..].iter().all(|&byte| byte == 0));
    }

    #[test]
    fn each_message_round_trips_and_a_damaged_one_is_refused() {
        let address = Address::new(Path::Node(9));
        let each = core::array::from_fn(|rail| RailKey { key: rail as u64, shift: !0 });
        for message in [
            Message::Ask,
            Message::Offer { bond: 1, rail: 2, address },
            Message::Join { bond: 3, address, from: 9 },
            Message::Joined { bond: 9 },
            Message::KeysWanted { key: 4 },
            Message::Keys { key: 5, keys: Keys { rails: 6, address: 10, len: 11, each } },
            Message::Forget { key: 7 },
            Message::Barrier,
            Message::Full,
            Message::Detour { endpoint: 8, address },
        ] {
            let mut bytes = message.emit();
            assert!(is_own(bytes[..].into()) && !is_own(bytes[1..].into()));
            assert_eq!(Message::parse(bytes[..].into()), Some(message));
            assert_eq!(Message::parse(bytes[..LEN - 1].into()), None);
            bytes[MARK.len()] += 1;
            assert_eq!(Message::parse(bytes[..].into()), None);
        }
    }
}
