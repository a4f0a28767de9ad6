//! The TCP device's greeting and its stream of frames. How the bytes are cut must not matter.
#![no_main]

// These know nothing of sockets, and are private, so they are compiled in.
#[allow(dead_code, unused_imports)]
#[path = "../../../std-shim/src/device/tcp/greeting.rs"]
mod greeting;
#[allow(dead_code, unused_imports)]
#[path = "../../../std-shim/src/device/tcp/stream/mod.rs"]
mod stream;
#[allow(dead_code)]
#[path = "../../../std-shim/src/memory/zeroed.rs"]
mod zeroed;

/// What those files take from the library's module of this name.
mod memory {
    pub(crate) use crate::zeroed::Zeroed;
}

use std::cell::Cell;

use cambric::memory::System;
use cambric_core::link::handshake::{Answer, Dialler, Listener, Progress, Record};
use cambric_fuzz::{Auditor, Script};
use cambric_hal::{Address, Incarnation, Path, PeerFault, View, ViewMut};
use greeting::{FrameReader, Speaker};
use stream::{Ended, Inbox, Stream};

/// Yields its bytes at most `step` at a time, and then ends.
struct Trickle<'a> {
    left: Cell<&'a [u8]>,
    step: usize,
}

impl Stream for Trickle<'_> {
    fn read(&self, mut first: ViewMut<'_>, mut second: ViewMut<'_>) -> Result<usize, Ended> {
        let ready = View::from(self.left.get()).take(self.step);
        let count = first.copy_from(ready) + second.copy_from(ready.skip(first.len()));
        self.left.set(&self.left.get()[count..]);
        if count == 0 { Err(Ended) } else { Ok(count) }
    }

    fn write(&self, _: &[View<'_>]) -> Result<usize, Ended> {
        Err(Ended)
    }
}

/// All the bytes that a stream delivers, and how it ends.
fn delivered(bytes: &[u8], step: usize) -> (Vec<u8>, PeerFault) {
    let (mut inbox, mut sink) = (Inbox::new(PeerFault::Reset).unwrap(), Auditor::default());
    let (stream, slot) = (Trickle { left: bytes.into(), step }, sink.open_slot().unwrap());
    loop {
        if let Err(fault) = inbox.receive(&stream, slot, &mut step.min(8), &mut sink) {
            return (sink.heard.into_iter().flat_map(|(_, bytes)| bytes).collect(), fault);
        }
    }
}

/// The records of the handshake at the front of a stream.
fn records(speaker: Speaker, stream: Trickle<'_>) -> Vec<Record> {
    let (mut reader, mut records) = (FrameReader::new(speaker), Vec::new());
    while let Ok(count) = stream.read(reader.room().into(), (&mut [][..]).into())
        && let Ok(record) = reader.advance(count)
    {
        records.extend(record);
    }
    records
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut script = Script(input);
    let (step, padding) = (script.size() + 1, script.size());
    let trickle = || Trickle { left: script.0.into(), step };
    let (job_key, incarnation) = (*b"the key of a job", Incarnation::from_seed(1));
    let listener = Listener { incarnation, secret: None, job_key, admit_anyone: false };
    for hello in records(Speaker::Dialler, trickle()) {
        let answer = listener.hear(&hello, |_| true);
        assert!(matches!(answer, Answer::Refuse(_)), "a stranger was admitted");
    }
    let mut dialler = Dialler::new(&Address::new(Path::Node(1)), &job_key, 1);
    for answer in records(Speaker::Listener, trickle()) {
        let is_doubted = matches!(dialler.hear(&answer), Progress::Refused(_) | Progress::Unproven);
        assert!(is_doubted, "a stranger was believed");
    }
    // Padding and repeating make long frames, and fill the buffer, from a short input.
    let bytes = [script.0, &vec![1; padding]].concat().repeat(3);
    assert_eq!(delivered(&bytes, step + padding / 64), delivered(&bytes, usize::MAX));
});
