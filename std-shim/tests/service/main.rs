//! Nodes and captures, used as a program would use them.

mod blocking;
mod capture;
mod dropping;
mod faults;
mod futures;
mod pending;
mod process;
mod requests;
mod sleep;
mod soak;
mod transfers;
mod values;

use std::net::{Ipv4Addr, TcpListener};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use cambric::{Address, Config, Match, Node, Peer, Transport};

const LONG: Duration = Duration::from_secs(60);
const TRANSPORTS: [Transport; 3] = [Transport::Shm, Transport::Udp, Transport::Tcp];

fn open(transport: Transport) -> Node {
    Node::open(&Config::loopback(transport)).unwrap()
}

/// Opens a node at a place that was in use. Another test's child may hold its sockets for a moment.
fn reopen(config: &Config) -> Node {
    let mut opened = None;
    until(|| Node::open(config).map(|node| opened = Some(node)).is_ok());
    opened.unwrap()
}

/// Posts a send, after which the node does no more work until it is used again. The buffer is a
/// list, which a receiver on shared memory cannot fetch by itself.
fn post_and_stall(node: &Node, to: Peer, tag: u64, mut bytes: Vec<u8>) -> cambric::Operation {
    let last = bytes.split_off(bytes.len() - 1);
    let (list, options) =
        (Vec::from([bytes, last].map(cambric::Buffer::from)), cambric::Options::new());
    node.with_domain(|domain, endpoint| domain.send(endpoint, to, tag, list, options)).unwrap()
}

/// Two nodes, and the first one's handle for the second.
fn pair(transport: Transport) -> (Node, Node, Peer) {
    let (a, b) = (open(transport), open(transport));
    let peer = a.peer(&b.address()).unwrap();
    (a, b, peer)
}

/// As [`pair`], but they have met, and the second has a thread. The first works only when used.
fn acquainted(transport: Transport) -> (Node, Node, Peer) {
    let (a, b, peer) = pair(transport);
    b.progress_in_thread().unwrap();
    greet(&a, &b);
    (a, b, peer)
}

/// Exchanges a message, and returns the sender's handle for the receiver, which must have a thread.
fn greet(sender: &Node, receiver: &Node) -> Peer {
    let peer = sender.peer(&receiver.address()).unwrap();
    sender.send_blocking(peer, u64::MAX, &[], LONG).unwrap();
    receiver.receive_blocking(Match::tag(u64::MAX), &mut [], LONG).unwrap();
    peer
}

/// The settings of a server that clients find by a bare name, and that name.
fn well_known(transport: Transport, number: u8) -> (Config, Address) {
    let place = free_place(transport, number);
    (listening_at(transport, &place), place.parse().unwrap())
}

fn free_place(transport: Transport, number: u8) -> String {
    let [low, high, ..] = std::process::id().to_le_bytes();
    match transport {
        Transport::Shm => format!("shm:service-{}-{number}", std::process::id()),
        // A free port of a loopback address that no other test uses.
        _ => {
            let reserved = TcpListener::bind((Ipv4Addr::new(127, number, high, low.max(2)), 0));
            reserved.unwrap().local_addr().unwrap().to_string()
        }
    }
}

fn listening_at(transport: Transport, place: &str) -> Config {
    let mut config = Config::loopback(transport).at(place).unwrap();
    config.admit_anyone = true;
    config
}

fn pattern(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// An executor that knows nothing of nodes, and polls only when it is woken.
fn run<T>(future: impl Future<Output = T>) -> T {
    let (mut future, waker) = (pin!(future), Waker::from(Arc::new(Unpark(thread::current()))));
    loop {
        if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return value;
        }
        let parked = Instant::now();
        thread::park_timeout(LONG);
        assert!(parked.elapsed() < LONG, "a wake-up was lost");
    }
}

fn poll_once<F: Future>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

#[track_caller]
fn until(mut is_so: impl FnMut() -> bool) {
    let deadline = Instant::now() + LONG;
    while !is_so() {
        assert!(Instant::now() < deadline, "it never happened");
        thread::sleep(Duration::from_millis(1));
    }
}
