//! A device with a stand-in for the engine, which records what it is told.

use std::ptr::NonNull;
use std::sync::LazyLock;
use std::time::Duration;

use cambric::device::rdma::{Rdma, RdmaConfig};
use cambric_core::link::ReliableConfig;
use cambric_hal::{
    Access, Device, Direction, Error, Incarnation, Incident, Instant, Memory, Path, PeerSlot,
    Rdma as _, Registration, Sink, Token, Transfer, Verdict, View, ViewMut,
};
use cambric_tests::LIMITS;

/// The slot that a node dials with, and the first that it gives to a caller.
pub(crate) const DIALLED: PeerSlot = PeerSlot(0);
pub(crate) const ACCEPTED: PeerSlot = PeerSlot(1);
pub(crate) const WRITE: Direction = Direction::Write { immediate: None };

pub(crate) fn now() -> Instant {
    static START: LazyLock<std::time::Instant> = LazyLock::new(std::time::Instant::now);
    Instant::ZERO + START.elapsed()
}

/// Repeats `step` until it says that it is done.
#[track_caller]
pub(crate) fn until(mut step: impl FnMut() -> bool) {
    let deadline = now() + Duration::from_secs(40);
    while !step() {
        assert!(now() < deadline, "timed out");
        std::thread::sleep(Duration::from_micros(200));
    }
}

pub(crate) fn is_readable(descriptor: i32, within: Duration) -> bool {
    let mut wanted = libc::pollfd { fd: descriptor, events: libc::POLLIN, revents: 0 };
    // SAFETY: `wanted` is one writable entry.
    unsafe { libc::poll(&mut wanted, 1, within.as_millis() as i32) == 1 }
}

pub(crate) fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// The queues are short, because filling their buffers is slow under emulation.
pub(crate) fn config() -> RdmaConfig {
    let link = ReliableConfig::new(Incarnation::from_seed(fastrand::u64(..)), fastrand::u128(..));
    let mut config = RdmaConfig::new(link).unwrap();
    config.datagrams.send_depth = 64;
    config.datagrams.receive_depth = 128;
    config.link.max_peers = LIMITS.peers;
    config
}

#[derive(Default)]
pub(crate) struct Heard {
    callers: u32,
    pub(crate) packets: Vec<Vec<u8>>,
    /// How many of them came in more parts than a joined front and one datagram make.
    pub(crate) in_parts: usize,
    pub(crate) immediates: Vec<(PeerSlot, u32, usize)>,
    pub(crate) done: Vec<(u32, Result<(), Error>)>,
    pub(crate) down: Vec<(PeerSlot, Error)>,
}

impl Sink for Heard {
    fn accept(&mut self, _: &Path) -> Option<PeerSlot> {
        self.callers += 1;
        Some(PeerSlot(self.callers))
    }

    fn packet(&mut self, _: PeerSlot, packet: View<'_>) -> Verdict {
        let mut bytes = vec![0; packet.len()];
        packet.copy_to(&mut bytes);
        self.packets.push(bytes);
        Verdict::Taken
    }

    fn packet_in_parts(&mut self, _: PeerSlot, parts: &[View<'_>]) -> bool {
        let mut bytes = vec![0; parts.iter().map(|part| part.len()).sum()];
        parts.iter().fold(0, |at, part| at + part.copy_to(&mut bytes[at..]));
        self.packets.push(bytes);
        self.in_parts += usize::from(parts.len() > 2);
        true
    }

    fn unidentified(&mut self, _: View<'_>) -> Verdict {
        unreachable!("the device has connections")
    }

    fn place(
        &mut self,
        _: PeerSlot,
        _: &[u8],
        _: usize,
        _: usize,
        _: impl FnOnce(ViewMut<'_>) -> usize,
    ) {
        unreachable!("nothing is lent")
    }

    fn immediate(&mut self, from: PeerSlot, data: u32, len: usize) -> Verdict {
        self.immediates.push((from, data, len));
        Verdict::Taken
    }

    fn done(&mut self, token: Token, result: Result<(), Error>) {
        self.done.push((token.0, result));
    }

    fn down(&mut self, peer: PeerSlot, cause: Error) {
        self.down.push((peer, cause));
    }

    fn count(&mut self, _: Incident) {}
}

/// Registered bytes that are never freed, so no device can outlive them.
#[derive(Clone, Copy)]
pub(crate) struct Region {
    bytes: NonNull<[u8]>,
    pub(crate) keys: Registration,
}

impl Region {
    pub(crate) fn contents(&self) -> Vec<u8> {
        // SAFETY: tests look only while no transfer is in progress.
        unsafe { self.bytes.as_ref().to_vec() }
    }

    /// A transfer of `len` bytes at offset `at`, both here and in `remote`.
    pub(crate) fn transfer(
        &self,
        direction: Direction,
        remote: Registration,
        at: usize,
        len: usize,
    ) -> Transfer {
        assert!(at + len <= self.bytes.len());
        // SAFETY: `at` is within the bytes.
        let start = unsafe { self.bytes.cast().add(at) };
        let (local_key, remote_key) = (self.keys.local_key, remote.remote_key);
        let remote_address = remote.remote_address + at as u64;
        Transfer::new(direction, (start, len, local_key), (remote_key, remote_address))
    }
}

pub(crate) struct Node {
    pub(crate) device: Rdma,
    pub(crate) heard: Heard,
}

impl Node {
    pub(crate) fn new(config: &RdmaConfig) -> Self {
        Self {
            device: Rdma::new(config).unwrap_or_else(|e| panic!("{e}")),
            heard: Heard::default(),
        }
    }

    /// Two nodes that have a connection for transfers in each direction.
    pub(crate) fn pair(adjust: impl Fn(&mut RdmaConfig)) -> (Self, Self) {
        let (mut a, mut b) = Self::linked(adjust);
        a.connect(DIALLED, &mut b).unwrap();
        b.connect(ACCEPTED, &mut a).unwrap();
        (a, b)
    }

    /// Reads a byte of `other`'s, as soon as there is a connection.
    pub(crate) fn connect(&mut self, peer: PeerSlot, other: &mut Self) -> Result<(), Error> {
        let source = other.register(vec![0], Access::READ).keys;
        let read = self.register(vec![0], Access::empty()).transfer(Direction::Read, source, 0, 1);
        let (before, mut outcome) = (self.heard.done.len(), Ok(()));
        until(|| {
            other.poll();
            outcome = self.poll().start(peer, read, 0);
            !matches!(outcome, Err(Error::Busy(_)))
        });
        outcome?;
        run(self, other, |ours, _| ours.done.len() > before);
        self.heard.done.remove(before).1
    }

    /// Two nodes, the first of which has dialled the second.
    pub(crate) fn linked(adjust: impl Fn(&mut RdmaConfig)) -> (Self, Self) {
        let [mut a, mut b] = [config(), config()].map(|mut config| {
            adjust(&mut config);
            Self::new(&config)
        });
        a.device.open(DIALLED, &b.device.address()).unwrap();
        until(|| a.poll().device.send(DIALLED, b"hello", View::EMPTY, false).is_ok());
        run(&mut a, &mut b, |_, b| b.packets == [b"hello"]);
        // Then each has sent the other its ticket.
        until(|| a.poll().device.is_settled(DIALLED) & b.poll().device.is_settled(ACCEPTED));
        (a, b)
    }

    pub(crate) fn poll(&mut self) -> &mut Self {
        self.device.poll(now(), 64, &mut self.heard);
        self
    }

    pub(crate) fn try_register(&mut self, bytes: Vec<u8>, remote: Access) -> Result<Region, Error> {
        let bytes = NonNull::from(bytes.leak());
        // SAFETY: the bytes are leaked.
        let keys =
            unsafe { self.device.register(Memory::new(bytes.cast(), bytes.len(), true, remote)) }?;
        Ok(Region { bytes, keys })
    }

    pub(crate) fn register(&mut self, bytes: Vec<u8>, remote: Access) -> Region {
        self.try_register(bytes, remote).unwrap()
    }

    pub(crate) fn start(
        &mut self,
        peer: PeerSlot,
        transfer: Transfer,
        token: u32,
    ) -> Result<(), Error> {
        // SAFETY: every transfer is of a region, whose bytes are leaked.
        unsafe { self.device.transfer(peer, transfer, Token(token)) }
    }
}

/// Polls both nodes until they have heard enough.
#[track_caller]
pub(crate) fn run(a: &mut Node, b: &mut Node, enough: impl Fn(&Heard, &Heard) -> bool) {
    until(|| enough(&a.poll().heard, &b.poll().heard));
}
