//! The device on loopback. Time runs only as far ahead of the clock as a test pushes it.

mod faults;
mod recorder;
mod traffic;

use std::os::fd::BorrowedFd;
use std::thread;

pub(super) use recorder::Recorder;
use rustix::event::{PollFd, PollFlags, Timespec};

use super::*;

const FIRST: PeerSlot = PeerSlot(0);
const ACCEPTED: PeerSlot = PeerSlot(Recorder::FIRST_SLOT);

struct Node {
    tcp: Tcp,
    seen: Recorder,
    born: std::time::Instant,
    ahead: Duration,
}

impl Node {
    fn new() -> Self {
        Self::with(|_| {})
    }

    fn with(change: impl FnOnce(&mut TcpConfig)) -> Self {
        let seed = clock::seed().unwrap() as u64;
        let mut config = TcpConfig::new(Incarnation::from_seed(seed));
        change(&mut config);
        let (tcp, born) = (Tcp::new(config).unwrap(), std::time::Instant::now());
        Self { tcp, seen: Recorder::default(), born, ahead: Duration::ZERO }
    }

    fn place(&self) -> SocketAddr {
        ip_path(&self.tcp.address()).unwrap()
    }

    fn poll(&mut self) {
        self.tcp.poll(Instant::ZERO + self.born.elapsed() + self.ahead, 64, &mut self.seen);
    }

    fn call(&mut self, other: &Address) {
        self.tcp.open(FIRST, other).unwrap();
        self.say(FIRST, b"hello");
    }

    fn say(&mut self, peer: PeerSlot, packet: &[u8]) {
        self.tcp.send(peer, &[], packet.into(), false).unwrap();
    }

    fn is_signalled(&self, within: Duration) -> bool {
        // SAFETY: the descriptor lives as long as the device.
        let descriptor = unsafe { BorrowedFd::borrow_raw(self.tcp.wait_descriptor().unwrap()) };
        let mut set = [PollFd::new(&descriptor, PollFlags::IN)];
        rustix::event::poll(&mut set, Some(&Timespec::try_from(within).unwrap())) == Ok(1)
    }
}

/// Polls the nodes until `is_done`.
#[track_caller]
fn run<const N: usize>(
    mut nodes: [&mut Node; N],
    mut is_done: impl FnMut(&mut [&mut Node; N]) -> bool,
) {
    let start = std::time::Instant::now();
    while !is_done(&mut nodes) {
        assert!(
            start.elapsed() < Duration::from_secs(30),
            "{:?}",
            nodes.map(|node| &node.seen.down)
        );
        nodes.iter_mut().for_each(|node| node.poll());
        thread::sleep(Duration::from_micros(50));
    }
}

/// A caller and an answerer that has received its first packet.
fn pair() -> (Node, Node) {
    let (mut a, mut b) = (Node::new(), Node::new());
    a.call(&b.tcp.address());
    run([&mut a, &mut b], |[_, b]| b.seen.packets.pop().is_some());
    (a, b)
}

/// Lends `payload` until the device holds it and the socket has stopped taking bytes. Returns how
/// often that was.
fn lend_until_stuck(node: &mut Node, payload: &'static [u8]) -> usize {
    let (mut count, mut refusals) = (0, 0);
    while refusals < 20 {
        // SAFETY: the payload is static.
        match unsafe { node.tcp.lend(FIRST, b"h", payload.into(), None, Token(5)) } {
            Ok(_) => (count, refusals) = (count + 1, 0),
            Err(Full) => {
                refusals += 1;
                thread::sleep(Duration::from_millis(5));
                node.tcp.try_write(FIRST.0);
                node.poll();
            }
        }
    }
    node.seen.done.clear();
    count
}

fn mebibyte() -> &'static [u8] {
    static BYTES: std::sync::LazyLock<Vec<u8>> =
        std::sync::LazyLock::new(|| (0..1 << 20).map(|at: u32| (at % 251) as u8).collect());
    &BYTES
}
