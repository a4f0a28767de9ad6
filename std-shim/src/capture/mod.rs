//! Packet captures: any endpoint can write one, and [`decode`] prints it.
//!
//! An endpoint captures if [`Config::pcap`](crate::Config::pcap) or `CAMBRIC_PCAP` names a file.
//! It appends, so endpoints and processes can share one. The file is a pcap with nanosecond times
//! and link type 147. Each record is a 12-byte prefix and up to 256 bytes of a packet or a note.
//!
//! | Bytes | Field, little-endian |
//! |---|---|
//! | 0 | The version, 1 |
//! | 1 | 0 for a packet sent, 1 for one received, 2 for a note in UTF-8 |
//! | 2 to 3 | Zero |
//! | 4 to 7 | The capturing endpoint's incarnation: the `id=` of its address |
//! | 8 to 11 | Its number for the peer, or all ones |

mod decode;
mod tap;
mod write;

pub use decode::decode;
pub(crate) use tap::Tap;
pub(crate) use write::Capture;

const VERSION: u8 = 1;
const PREFIX_LEN: usize = 12;
/// The most bytes kept of a packet. Every header fits.
const SNAP_LEN: usize = 256;
const NO_PEER: u32 = u32::MAX;

const SENT: u8 = 0;
const RECEIVED: u8 = 1;
const NOTE: u8 = 2;

/// The magic number for nanoseconds, version 2.4, two unused words, the longest record and the
/// link type `USER0`.
const FILE_HEADER: [u8; 24] = {
    let [low, high] = ((PREFIX_LEN + SNAP_LEN) as u16).to_le_bytes();
    [0x4d, 0x3c, 0xb2, 0xa1, 2, 0, 4, 0, 0, 0, 0, 0, 0, 0, 0, 0, low, high, 0, 0, 147, 0, 0, 0]
};
