//! The packets that set up reliable connections. They share the link with the engine's.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0..8 | [`MARK`] |
//! | 8 | version |
//! | 9 | kind |
//! | 10, 11 | MTU code, reads |
//! | 12..16 | queue-pair number, or a refusal's `errno`; little-endian |
//! | 16..20 | first sequence number; little-endian |

use cambric_hal::View;
use cambric_hal_verbs::infiniband::{Setup, Terminal};

const LEN: usize = 20;
/// No packet of the engine's has type 0xff.
const MARK: [u8; 8] = *b"\xffcambrRC";
const VERSION: u8 = 1;
const CONNECT: u8 = 1;
const ACCEPT: u8 = 2;
const REFUSE: u8 = 3;
const DISCONNECT: u8 = 4;
const NOTHING: Terminal = Terminal { qpn: 0, psn: 0, mtu: 0, reads: 0 };

pub(super) fn emit(setup: Setup) -> [u8; LEN] {
    let (kind, Terminal { qpn, psn, mtu, reads }) = match setup {
        Setup::Connect(terminal) => (CONNECT, terminal),
        Setup::Accept(terminal) => (ACCEPT, terminal),
        Setup::Refuse(code) => (REFUSE, Terminal { qpn: code as u32, ..NOTHING }),
        Setup::Disconnect => (DISCONNECT, NOTHING),
    };
    let mut packet = [0; LEN];
    packet[..8].copy_from_slice(&MARK);
    packet[8..12].copy_from_slice(&[VERSION, kind, mtu, reads]);
    packet[12..16].copy_from_slice(&qpn.to_le_bytes());
    packet[16..].copy_from_slice(&psn.to_le_bytes());
    packet
}

/// Whether a packet is the device's own.
#[inline]
pub(super) fn is_setup(mut packet: View<'_>) -> bool {
    packet.read() == Some(MARK)
}

/// Reads a packet of the device's own. `None` if its version or kind is unknown.
pub(super) fn parse(packet: View<'_>) -> Option<Setup> {
    let mut fields = packet.skip(MARK.len());
    let [VERSION, kind, mtu, reads] = fields.read()? else { return None };
    let (qpn, psn) = (u32::from_le_bytes(fields.read()?), u32::from_le_bytes(fields.read()?));
    match kind {
        CONNECT => Some(Setup::Connect(Terminal { qpn, psn, mtu, reads })),
        ACCEPT => Some(Setup::Accept(Terminal { qpn, psn, mtu, reads })),
        REFUSE => Some(Setup::Refuse(qpn as i32)),
        DISCONNECT => Some(Setup::Disconnect),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TERMINAL: Terminal = Terminal { qpn: 0x01_0203, psn: 0x04_0506, mtu: 5, reads: 16 };

    #[test]
    fn version_1_bytes_are_fixed() {
        let golden = b"\xffcambrRC\x01\x01\x05\x10\x03\x02\x01\x00\x06\x05\x04\x00";
        assert_eq!(&emit(Setup::Connect(TERMINAL)), golden);
    }

    #[test]
    fn each_step_round_trips_and_a_damaged_one_is_refused() {
        for setup in [
            Setup::Connect(TERMINAL),
            Setup::Accept(TERMINAL),
            Setup::Refuse(12),
            Setup::Disconnect,
        ] {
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
