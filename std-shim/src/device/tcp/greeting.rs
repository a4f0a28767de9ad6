//! Carries the [handshake](cambric_core::link::handshake) on a stream. Nothing here knows of sockets.
//!
//! Each record travels in a frame of 88 bytes: `Cam>` from the dialler or `Cam<` from the listener,
//! the oldest and newest versions, zeros, and at byte 24 the record. Every version keeps the size of
//! the first frame and the first six bytes of each, so that any two can refuse each other by name.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use cambric_core::link::handshake::{Parameters, Record, VERSION};
use cambric_hal::PeerFault;

const RECORD_AT: usize = 24;
const FRAME_LEN: usize = RECORD_AT + Record::LEN;
const OLDEST: usize = 4;
const NEWEST: usize = 5;

/// Which end speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Speaker {
    Dialler,
    Listener,
}

impl Speaker {
    fn mark(self) -> &'static [u8; 4] {
        match self {
            Self::Dialler => b"Cam>",
            Self::Listener => b"Cam<",
        }
    }

    pub(super) fn frame(self, record: &Record) -> [u8; FRAME_LEN] {
        let mut frame = [0; FRAME_LEN];
        frame[..OLDEST].copy_from_slice(self.mark());
        frame[OLDEST..=NEWEST].fill(VERSION);
        frame[RECORD_AT..][..record.bytes().len()].copy_from_slice(record.bytes());
        frame
    }
}

/// Gathers the other end's frames, and reads nothing past them.
#[derive(Clone, Debug)]
pub(super) struct FrameReader {
    speaker: Speaker,
    frame: [u8; FRAME_LEN],
    len: usize,
}

impl FrameReader {
    pub(super) fn new(speaker: Speaker) -> Self {
        Self { speaker, frame: [0; FRAME_LEN], len: 0 }
    }

    /// Room for the rest of the frame.
    pub(super) fn room(&mut self) -> &mut [u8] {
        &mut self.frame[self.len..]
    }

    /// Takes `count` bytes that were read into the room. What is not Cambric at all is
    /// [`Unreachable`](PeerFault::Unreachable).
    pub(super) fn advance(&mut self, count: usize) -> Result<Option<Record>, PeerFault> {
        self.len += count;
        let is_whole = self.len == FRAME_LEN;
        // Version 1 refuses in a shorter frame. A hello is read whole, or hanging up would reset
        // the connection and lose our refusal.
        let has_versions = is_whole || self.speaker == Speaker::Listener && self.len > NEWEST;
        if !self.speaker.mark().starts_with(&self.frame[..self.len.min(OLDEST)]) {
            Err(PeerFault::Unreachable)
        } else if has_versions && !(self.frame[OLDEST]..=self.frame[NEWEST]).contains(&VERSION) {
            Err(PeerFault::WrongVersion)
        } else if is_whole {
            self.len = 0;
            Record::parse(&self.frame[RECORD_AT..]).map(Some).ok_or(PeerFault::Unreachable)
        } else {
            Ok(None)
        }
    }
}

/// Who is dialling. Of two that dial each other at once, the call of the lesser stays.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Origin {
    /// Where it listens.
    pub(super) place: SocketAddr,
    pub(super) incarnation: u32,
}

/// The parameters of a hello.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Hello {
    pub(super) origin: Origin,
    /// It has called before in vain, so it is not to be told that the calls crossed.
    pub(super) insists: bool,
}

impl Hello {
    pub(super) fn emit(self) -> Parameters {
        let Origin { place, incarnation } = self.origin;
        let ip = match place.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        let mut bytes = Parameters::default();
        bytes[..16].copy_from_slice(&ip.octets());
        bytes[16..20].copy_from_slice(&incarnation.to_le_bytes());
        bytes[20..22].copy_from_slice(&place.port().to_le_bytes());
        bytes[22] = self.insists.into();
        bytes
    }

    pub(super) fn parse(bytes: Parameters) -> Self {
        let [ip @ .., a, b, c, d, low, high, insists, _] = bytes;
        let place = (Ipv6Addr::from(ip).to_canonical(), u16::from_le_bytes([low, high])).into();
        let origin = Origin { place, incarnation: u32::from_le_bytes([a, b, c, d]) };
        Self { origin, insists: insists != 0 }
    }
}

/// The parameters of a welcome that is kept.
pub(super) const KEPT: Parameters = [0; _];
/// Those of one from a listener that is dialling the caller too, and keeps its own call.
pub(super) const CROSSED: Parameters = [1; _];

#[cfg(test)]
mod tests {
    use super::*;

    /// Feeds the bytes one at a time, up to the first outcome.
    fn read(speaker: Speaker, bytes: &[u8]) -> Option<Result<Record, PeerFault>> {
        let mut reader = FrameReader::new(speaker);
        bytes.iter().find_map(|&byte| {
            reader.room()[0] = byte;
            reader.advance(1).transpose()
        })
    }

    #[test]
    fn version_1_is_refused_by_name_in_bytes_that_it_reads() {
        let hello = [&b"Cam>\x01\x01"[..], &[0; 82]].concat();
        let refusal = [&b"Cam<"[..], &[0; 20]].concat();
        assert_eq!(read(Speaker::Dialler, &hello), Some(Err(PeerFault::WrongVersion)));
        assert_eq!(read(Speaker::Listener, &refusal), Some(Err(PeerFault::WrongVersion)));

        let record = Record::refusal(0, 0, PeerFault::WrongVersion);
        let ours = Speaker::Listener.frame(&record);
        assert_eq!((&ours[..6], ours.len()), (&b"Cam<\x02\x02"[..], hello.len()));
        assert_eq!(read(Speaker::Listener, &ours), Some(Ok(record)));
        assert_eq!(read(Speaker::Dialler, &ours), Some(Err(PeerFault::Unreachable)));
    }

    #[test]
    fn a_hello_gives_its_origin_in_either_family() {
        for place in ["192.0.2.1:7000", "[2001:db8::1]:7000"] {
            let origin = Origin { place: place.parse().unwrap(), incarnation: 42 };
            let hello = Hello { origin, insists: true };
            assert_eq!(hello.emit()[16..], [42, 0, 0, 0, 0x58, 0x1b, 1, 0]);
            assert_eq!(Hello::parse(hello.emit()), hello);
        }
    }
}
