//! Nodes and captures, used as a program would use them.

mod blocking;
mod capture;
mod dropping;
mod futures;
mod sleep;
mod values;

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use cambric::{Config, Node, Peer, Transport};

const LONG: Duration = Duration::from_secs(60);
const TRANSPORTS: [Transport; 3] = [Transport::Shm, Transport::Udp, Transport::Tcp];

fn open(transport: Transport) -> Node {
    Node::open(&Config::loopback(transport)).unwrap()
}

/// Two nodes, and the first one's handle for the second.
fn pair(transport: Transport) -> (Node, Node, Peer) {
    let (a, b) = (open(transport), open(transport));
    let peer = a.peer(&b.address()).unwrap();
    (a, b, peer)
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
