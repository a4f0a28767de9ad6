//! Bare EFA devices, and a record of what each reports.

use std::collections::HashMap;
use std::os::fd::BorrowedFd;

use std::ptr::NonNull;
use std::sync::LazyLock;
use std::time::Duration;
use std::{thread, time};

use cambric::memory::System;
use cambric_hal::*;
use cambric_hal_verbs::efa::{Efa, EfaConfig};
use cambric_tests_verbs::processes::this_test_again;
use rustix::event::{PollFd, PollFlags, poll};

pub(crate) const PEER: PeerSlot = PeerSlot(3);

/// Runs `test` through the rings and through verbs calls, in a process of its own whose card has
/// these `SOFT_EFA_` settings.
pub(crate) fn on_card(settings: &[(&str, u32)], test: impl Fn(&EfaConfig)) {
    let Some(mut child) = this_test_again() else {
        let mut config = EfaConfig::new(Incarnation::from_seed(0));
        (config.send_depth, config.receive_depth) = (32, 16);
        for rings in [true, false] {
            config.rings = rings;
            test(&config);
        }
        return;
    };
    child.env("SOFT_EFA_FABRIC", format!("{}-{}", std::process::id(), fastrand::u32(..)));
    child.envs(settings.iter().map(|(name, to)| (format!("SOFT_EFA_{name}"), to.to_string())));
    let output = child.output().unwrap();
    let printed = [output.stdout, output.stderr].concat();
    let printed = String::from_utf8_lossy(&printed);
    assert!(output.status.success() && printed.contains("1 passed"), "{printed}");
}

#[derive(Default)]
pub(crate) struct Record {
    /// With the slot, unless the sender was unknown.
    pub(crate) packets: Vec<(Option<PeerSlot>, Vec<u8>)>,
    pub(crate) immediates: Vec<(PeerSlot, u32, usize)>,
    pub(crate) done: HashMap<u32, Result<(), Error>>,
    pub(crate) down: Vec<(PeerSlot, Error)>,
    pub(crate) not_ready: usize,
    /// Whether to answer `Verdict::Later`.
    pub(crate) is_full: bool,
}

impl Record {
    fn take(&mut self, from: Option<PeerSlot>, packet: View<'_>) -> Verdict {
        if self.is_full {
            return Verdict::Later;
        }
        self.packets.push((from, bytes(packet)));
        Verdict::Taken
    }
}

impl Sink for Record {
    fn accept(&mut self, _: &Path) -> Option<PeerSlot> {
        unreachable!("EFA has no connections")
    }

    fn packet(&mut self, from: PeerSlot, packet: View<'_>) -> Verdict {
        self.take(Some(from), packet)
    }

    fn unidentified(&mut self, packet: View<'_>) -> Verdict {
        self.take(None, packet)
    }

    fn place(
        &mut self,
        _: PeerSlot,
        _: &[u8],
        _: usize,
        _: usize,
        _: impl FnOnce(ViewMut<'_>) -> usize,
    ) {
        unreachable!("EFA's packets arrive whole")
    }

    fn immediate(&mut self, from: PeerSlot, data: u32, len: usize) -> Verdict {
        self.immediates.push((from, data, len));
        Verdict::Taken
    }

    fn done(&mut self, token: Token, result: Result<(), Error>) {
        assert_eq!(self.done.insert(token.0, result), None, "{token:?} was reported twice");
    }

    fn down(&mut self, peer: PeerSlot, cause: Error) {
        self.down.push((peer, cause));
    }

    fn count(&mut self, incident: Incident) {
        assert_eq!(incident, Incident::NotReady);
        self.not_ready += 1;
    }
}

pub(crate) struct End {
    pub(crate) device: Efa,
    pub(crate) seen: Record,
}

pub(crate) fn open(config: &EfaConfig) -> Result<Efa, Error> {
    Efa::new(&System, config)
}

impl End {
    pub(crate) fn new(config: &EfaConfig) -> Self {
        let mut config = config.clone();
        config.incarnation = Incarnation::from_seed(fastrand::u64(..));
        Self { device: open(&config).unwrap(), seen: Record::default() }
    }

    /// Two ends, each with the other in the slot [`PEER`].
    pub(crate) fn pair(config: &EfaConfig) -> [Self; 2] {
        let [mut a, mut b] = [Self::new(config), Self::new(config)];
        a.device.open(PEER, &b.device.address()).unwrap();
        b.device.open(PEER, &a.device.address()).unwrap();
        [a, b]
    }

    pub(crate) fn poll(&mut self) -> &Record {
        static START: LazyLock<time::Instant> = LazyLock::new(time::Instant::now);
        self.device.poll(Instant::ZERO + START.elapsed(), 8, &mut self.seen);
        &self.seen
    }

    pub(crate) fn send(&mut self, packet: &[u8]) -> bool {
        let (header, payload) = packet.split_at(packet.len().min(20));
        self.device.send(PEER, header, payload.into(), false).is_ok()
    }

    pub(crate) fn settle(&mut self) {
        until(|| self.poll().down.is_empty() && self.device.is_settled(PEER));
    }

    /// Registers bytes that are never freed.
    pub(crate) fn register(
        &mut self,
        bytes: Vec<u8>,
        remote: Access,
    ) -> (View<'static>, Registration) {
        let (len, start) = (bytes.len(), NonNull::from(bytes.leak()).cast());
        // SAFETY: the bytes live for ever, and are used only through the view.
        unsafe {
            let memory = Memory::new(start, len, true, remote);
            (View::from_raw(start, len), self.device.register(memory).unwrap())
        }
    }

    /// Whether the device signals within `patience`.
    pub(crate) fn signals(&self, patience: Duration) -> bool {
        // SAFETY: the descriptor lives as long as the device.
        let descriptor = unsafe { BorrowedFd::borrow_raw(self.device.wait_descriptor().unwrap()) };
        let mut watched = [PollFd::new(&descriptor, PollFlags::IN)];
        poll(&mut watched, Some(&patience.try_into().unwrap())).unwrap() == 1
    }
}

#[track_caller]
pub(crate) fn until(mut holds: impl FnMut() -> bool) {
    let deadline = time::Instant::now() + Duration::from_secs(20);
    while !holds() {
        assert!(time::Instant::now() < deadline, "it never came true");
        thread::sleep(Duration::from_micros(50));
    }
}

pub(crate) fn bytes(view: View<'_>) -> Vec<u8> {
    let mut bytes = vec![0; view.len()];
    view.copy_to(&mut bytes);
    bytes
}
