//! The packets that reliable connections exchange. They share the link with the engine's.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0..8 | [`MARK`] |
//! | 8 | version |
//! | 9 | kind |
//! | 10..18 | ticket or serial number; little-endian |

use cambric_hal::View;
use cambric_hal_verbs::infiniband::Setup;

const LEN: usize = 18;
/// No packet of the engine's has type 0xff.
const MARK: [u8; 8] = *b"\xffcambrRC";
const VERSION: u8 = 2;
const TICKET: u8 = 1;
const DISCONNECT: u8 = 2;

pub(super) fn emit(setup: Setup) -> [u8; LEN] {
    let (kind, number) = match setup {
        Setup::Ticket(ticket) => (TICKET, ticket),
        Setup::Disconnect(serial) => (DISCONNECT, serial.into()),
    };
    let mut packet = [0; LEN];
    packet[..8].copy_from_slice(&MARK);
    packet[8..10].copy_from_slice(&[VERSION, kind]);
    packet[10..].copy_from_slice(&number.to_le_bytes());
    packet
}

/// Whether a packet is the device's own.
#[inline]
pub(super) fn is_setup(mut packet: View<'_>) -> bool {
    packet.read() == Some(MARK)
}

/// Whether it may be, given a first part of any length.
#[inline]
pub(super) fn may_be_setup(mut first: View<'_>) -> bool {
    first.read().is_none_or(|[kind]| kind == MARK[0])
}

/// Reads a packet of the device's own. `None` if its version or kind is unknown.
pub(super) fn parse(packet: View<'_>) -> Option<Setup> {
    let mut fields = packet.skip(MARK.len());
    match (fields.read()?, u64::from_le_bytes(fields.read()?)) {
        ([VERSION, TICKET], ticket) => Some(Setup::Ticket(ticket)),
        ([VERSION, DISCONNECT], serial) => serial.try_into().ok().map(Setup::Disconnect),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_2_bytes_are_fixed() {
        assert_eq!(&emit(Setup::Ticket(0x0102)), b"\xffcambrRC\x02\x01\x02\x01\0\0\0\0\0\0");
    }

    #[test]
    fn each_kind_round_trips_and_a_damaged_one_is_refused() {
        for setup in [Setup::Ticket(!7), Setup::Disconnect(12)] {
            let packet = emit(setup);
            assert!(is_setup(packet[..].into()) && !is_setup(packet[1..].into()));
            assert_eq!(parse(packet[..].into()), Some(setup));
            assert_eq!(parse(packet[..LEN - 1].into()), None);
            for at in [8, 9] {
                let mut damaged = packet;
                damaged[at] = 9;
                assert_eq!(parse(damaged[..].into()), None);
            }
        }
    }
}
