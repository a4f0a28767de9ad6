//! Prints a capture.

use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read, Write};

use cambric_core::describe_packet;

use super::{FILE_HEADER, NO_PEER, NOTE, PREFIX_LEN, RECEIVED, SENT, SNAP_LEN, VERSION};

/// No device carries a longer packet.
const MAX_PACKET: usize = 1 << 28;

/// Prints a capture, a line for each record: the seconds since the first, the endpoint's `id`,
/// `>` for sent or `<` for received, its number for the peer, and the packet.
///
/// Any bytes are safe to give. What can be read is printed, and the error, of kind
/// [`InvalidData`](ErrorKind::InvalidData), says where and why the rest cannot.
pub fn decode(capture: impl Read, out: impl Write) -> io::Result<()> {
    let (mut capture, mut out) = (BufReader::new(capture), BufWriter::new(out));
    let mut header = [0; FILE_HEADER.len()];
    fill(&mut capture, &mut header, "it is too short to be a capture")?;
    if header != FILE_HEADER {
        return Err(invalid("it is not a capture that Cambric wrote"));
    }
    let mut printer = Printer { start_nanos: None, packet: vec![0; SNAP_LEN] };
    let mut number = 0u64;
    while !capture.fill_buf()?.is_empty() {
        number += 1;
        printer.record(&mut capture, &mut out).map_err(|error| match error.kind() {
            ErrorKind::InvalidData => invalid(&format!("record {number} {error}")),
            _ => error,
        })?;
    }
    out.flush()
}

struct Printer {
    start_nanos: Option<i64>,
    /// Zeros past the bytes that were kept, since the parser takes lengths from the packet's.
    packet: Vec<u8>,
}

impl Printer {
    fn record(&mut self, capture: &mut impl Read, out: &mut impl Write) -> io::Result<()> {
        let mut words = [[0; 4]; 7];
        fill(capture, words.as_flattened_mut(), "is cut short")?;
        let [seconds, nanos, kept, whole, first, endpoint, peer] = words.map(u32::from_le_bytes);
        let [version, kind, ..] = first.to_le_bytes();
        let [kept, whole] = [kept, whole].map(|len| (len as usize).wrapping_sub(PREFIX_LEN));
        if version != VERSION {
            return Err(invalid("has an unknown version"));
        } else if kept > SNAP_LEN.min(whole) || whole > MAX_PACKET {
            return Err(invalid("has an impossible length"));
        } else if whole > self.packet.len() {
            self.packet = vec![0; whole.next_power_of_two()];
        }
        self.packet[..SNAP_LEN].fill(0);
        fill(capture, &mut self.packet[..kept], "is cut short")?;

        let time = i64::from(seconds) * 1_000_000_000 + i64::from(nanos);
        let elapsed = (time - *self.start_nanos.get_or_insert(time)) as f64 / 1e9;
        let peer = if peer == NO_PEER { "-".into() } else { peer.to_string() };
        write!(out, "{elapsed:10.6} {endpoint:08x} ")?;
        match kind {
            SENT => writeln!(out, "> {peer} {}", describe_packet(&self.packet[..whole])),
            RECEIVED => writeln!(out, "< {peer} {}", describe_packet(&self.packet[..whole])),
            NOTE => {
                let text = String::from_utf8_lossy(&self.packet[..kept]);
                writeln!(out, "  {peer} {}", text.replace(char::is_control, "?"))
            }
            _ => writeln!(out, "  {peer} a record of the unknown kind {kind}"),
        }
    }
}

fn fill(capture: &mut impl Read, bytes: &mut [u8], complaint: &str) -> io::Result<()> {
    capture.read_exact(bytes).map_err(|error| match error.kind() {
        ErrorKind::UnexpectedEof => invalid(complaint),
        _ => error,
    })
}

fn invalid(why: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, why)
}
