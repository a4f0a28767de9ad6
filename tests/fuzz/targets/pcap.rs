//! The capture decoder, and through it the line that describes a packet. Whatever the file holds,
//! the output is safe for a terminal, and a failure says that the data is at fault.
#![no_main]

use std::io::ErrorKind;

use cambric::capture::decode;
use cambric_fuzz::Script;

const FILE_HEADER: [u32; 6] = [0xa1b2_3c4d, 0x4_0002, 0, 0, 268, 147];
const PREFIX_LEN: usize = 12;

/// The number of lines printed, and whether the whole capture was read.
fn lines(capture: &[u8]) -> (usize, bool) {
    let mut out = Vec::new();
    let outcome = decode(capture, &mut out);
    assert!(outcome.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::InvalidData));
    let text = String::from_utf8(out).expect("the output is text");
    assert!(!text.contains(|letter: char| letter.is_control() && letter != '\n'), "{text:?}");
    (text.lines().count(), outcome.is_ok())
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut capture: Vec<u8> = FILE_HEADER.into_iter().flat_map(u32::to_le_bytes).collect();
    lines(input);
    lines(&[&capture, input].concat());

    // Records that are well framed get past the checks, to the packets in them.
    let (mut script, mut records) = (Script(input), 0);
    while let Some(kind) = script.step(4) {
        let (unseen, packet) = (script.size(), script.bytes());
        let [kept, whole] = [0, unseen].map(|more| (PREFIX_LEN + packet.len() + more) as u32);
        let words = [records, 0, kept, whole, u32::from_le_bytes([1, kind, 0, 0]), 7, 0];
        capture.extend(words.into_iter().flat_map(u32::to_le_bytes).chain(packet.iter().copied()));
        records += 1;
    }
    assert_eq!(lines(&capture), (records as usize, true));
});
