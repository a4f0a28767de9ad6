//! A peer scribbles on all the shared memory that it can write. An honest one must not notice.
#![no_main]

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use cambric::device::shm::{Shm, ShmConfig};
use cambric_fuzz::{Auditor, Script};
use cambric_hal::{Device, Incarnation, Instant, PeerSlot};

const FIRST: PeerSlot = PeerSlot(0);
/// The size of the bell, which starts a memory file, and of the ring that starts a mailbox.
const BELL: u64 = 64 << 10;
const RING: u32 = 32 << 10;

struct End {
    shm: Shm,
    sink: Auditor,
    now: Instant,
    file: File,
    /// Where its first mailbox starts in the file.
    mailbox: u64,
}

/// This process's descriptors of Cambric's memory files.
fn memory_files() -> Vec<PathBuf> {
    let is_ours = |path: &PathBuf| {
        fs::read_link(path).is_ok_and(|to| to.to_string_lossy().starts_with("/memfd:cambric "))
    };
    let descriptors = fs::read_dir("/proc/self/fd").unwrap().flatten();
    descriptors.map(|entry| entry.path()).filter(is_ours).collect()
}

impl End {
    fn new(known: &mut Vec<PathBuf>) -> Self {
        let mut config = ShmConfig::new(Incarnation::from_seed(1));
        (config.max_peers, config.host) = (Auditor::SLOTS, Some(1));
        let shm = Shm::new(config).unwrap();
        let path = memory_files().into_iter().find(|path| !known.contains(path)).unwrap();
        let file = File::options().write(true).open(path).unwrap();
        *known = memory_files();
        let mailbox = file.metadata().unwrap().len();
        Self { shm, sink: Auditor::default(), now: Instant::ZERO, file, mailbox }
    }

    fn poll(&mut self) {
        self.now += Duration::from_millis(3);
        self.shm.poll(self.now, 16, &mut self.sink);
    }

    fn dial(&mut self, other: &mut Self) {
        self.shm.open(self.sink.open_slot().unwrap(), &other.shm.address()).unwrap();
        while !self.shm.is_settled(FIRST) {
            other.poll();
            self.poll();
        }
    }

    fn send(&mut self, bytes: &[u8]) -> bool {
        self.sink.open.contains(&FIRST) && self.shm.send(FIRST, &[], bytes.into(), false).is_ok()
    }

    fn scribble(&self, at: u64, bytes: &[u8]) {
        self.file.write_all_at(bytes, at).unwrap();
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (mut script, mut known) = (Script(input), Vec::new());
    let [mut ours, mut rogue, mut honest] = [(); 3].map(|()| End::new(&mut known));
    rogue.dial(&mut ours);
    honest.dial(&mut ours);
    let longest = ours.shm.route(FIRST).max_packet;
    while let Some(step) = script.step(10) {
        match step {
            0 => rogue.scribble(rogue.mailbox + u64::from(script.word()), script.bytes()),
            // A line's stamp counts only if it is close to the line's position.
            1 => {
                let position = RING + u32::from(script.word() % 2048) * 64;
                let stamp = (position + u32::from(script.byte() % 64)).to_le_bytes();
                let line = [&stamp, script.bytes()].concat();
                rogue.scribble(rogue.mailbox + u64::from(position % RING), &line);
            }
            2 => {
                let word = u64::from(RING) + 128 * u64::from(script.byte() % 3);
                rogue.scribble(rogue.mailbox + word, script.bytes());
            }
            3 => ours.scribble(script.size() as u64 % (BELL - 256), script.bytes()),
            4 => rogue.scribble(script.size() as u64, script.bytes()),
            5 => drop(rogue.send(&vec![1; script.size() % longest])),
            6 => drop(ours.send(&vec![2; script.size() % longest])),
            7 => drop(ours.shm.prepare_wait()),
            8 => rogue.poll(),
            _ => ours.poll(),
        }
    }
    assert!(honest.send(b"honest"));
    let expected = (PeerSlot(1), b"honest".to_vec());
    let arrives = (0..100).any(|_| {
        ours.shm.probe(expected.0);
        ours.poll();
        ours.sink.heard.contains(&expected)
    });
    assert!(arrives, "the honest peer was shut out");
});
