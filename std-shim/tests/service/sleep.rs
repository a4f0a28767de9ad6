//! Every way of waiting sleeps when it is idle, and wakes when it is not.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, fs, hint, thread};

use cambric::{Address, Config, Domain, Match, Node, Options, Peer, ReadyEndpoint, Transport};
use tokio::runtime::Runtime;

use crate::{LONG, open, run, runtime};

const GO_ON: u64 = 0;
const STOP: u64 = 1;

#[derive(Clone, Copy, Debug)]
enum Way {
    Domain,
    Blocking,
    AnyExecutor,
    Tokio,
}

enum Waiter {
    Domain(Box<Domain>, ReadyEndpoint),
    Blocking(Node),
    AnyExecutor(Node),
    Tokio(Node, Runtime),
}

impl Waiter {
    fn new(way: Way, transport: Transport, mut domain: Domain) -> (Self, Address) {
        let config = Config::loopback(transport);
        if let Way::Domain = way {
            let own = domain.open(&config).unwrap();
            let address = domain.address(own.endpoint).unwrap();
            return (Self::Domain(Box::new(domain), own), address);
        }
        let node = Node::open_in(domain, &config).unwrap();
        let address = node.address();
        let waiter = match way {
            Way::AnyExecutor => Self::AnyExecutor(node),
            Way::Tokio => {
                let runtime = runtime();
                runtime.block_on(async { node.progress_on_tokio() }).unwrap();
                Self::Tokio(node, runtime)
            }
            _ => Self::Blocking(node),
        };
        (waiter, address)
    }

    fn peer(&mut self, address: &Address) -> Peer {
        match self {
            Self::Domain(domain, own) => domain.insert(own.addresses, address).unwrap(),
            Self::Blocking(node) | Self::AnyExecutor(node) | Self::Tokio(node, _) => {
                node.peer(address).unwrap()
            }
        }
    }

    fn send(&mut self, to: Peer, tag: u64) {
        match self {
            Self::Domain(domain, own) => {
                domain.inject(own.endpoint, to, tag, &[], Options::new()).unwrap();
            }
            Self::Blocking(node) => node.send_blocking(to, tag, &[], LONG).unwrap(),
            Self::AnyExecutor(node) => drop(run(node.send(to, tag, "")).unwrap()),
            Self::Tokio(node, runtime) => drop(on_tokio(runtime, node.send(to, tag, "")).unwrap()),
        }
    }

    /// It names no peer, so no probe's timer can make up for a lost wake-up.
    fn receive(&mut self) -> (Peer, u64) {
        let any = Match::any_tag();
        let message = match self {
            Self::Domain(domain, own) => {
                domain.receive(own.endpoint, any, Vec::<u8>::new(), Options::new()).unwrap();
                let done = domain.wait_completion(own.completions, LONG).unwrap();
                return done.result.map(|()| done.peer.zip(done.tag)).unwrap().unwrap();
            }
            Self::Blocking(node) => node.block_on(node.receive(any), LONG),
            Self::AnyExecutor(node) => run(node.receive(any)),
            Self::Tokio(node, runtime) => on_tokio(runtime, node.receive(any)),
        };
        message.map(|message| (message.from, message.tag)).unwrap()
    }

    fn echo(&mut self) {
        let mut rng = fastrand::Rng::with_seed(1);
        while let (peer, GO_ON) = self.receive() {
            dawdle(&mut rng);
            self.send(peer, GO_ON);
        }
    }
}

fn on_tokio<T>(runtime: &Runtime, future: impl Future<Output = T>) -> T {
    runtime.block_on(async { tokio::time::timeout(LONG, future).await.unwrap() })
}

/// Spreads sends over the moments at which the other end is falling asleep.
fn dawdle(rng: &mut fastrand::Rng) {
    let until = Instant::now() + Duration::from_nanos(rng.u64(..3000));
    while Instant::now() < until {
        hint::spin_loop();
    }
}

fn this_thread() -> PathBuf {
    fs::canonicalize("/proc/thread-self").unwrap()
}

/// How often the kernel has put a thread to sleep, and whether it is asleep now.
fn sleeps_of(thread: &Path) -> (u64, bool) {
    let status = fs::read_to_string(thread.join("status")).unwrap();
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim();
    (field("voluntary_ctxt_switches:").parse().unwrap(), field("State:").starts_with('S'))
}

/// Plays ping-pong without spinning, until the two ends have slept this often.
fn sleep_and_wake(way: Way, transport: Transport, sleeps: u64) {
    let open = || {
        let mut domain = Domain::new().unwrap();
        domain.set_spin(Duration::ZERO);
        Waiter::new(way, transport, domain)
    };
    let ((mut near, _), (mut far, address)) = (open(), open());
    let (tell, told) = mpsc::channel();
    let echo = thread::spawn(move || {
        tell.send(this_thread()).unwrap();
        far.echo();
    });
    let threads = [this_thread(), told.recv().unwrap()];
    let slept = || threads.iter().map(|thread| sleeps_of(thread).0).sum::<u64>();
    let (peer, mut rng) = (near.peer(&address), fastrand::Rng::with_seed(2));
    let (start, goal) = (Instant::now(), slept() + sleeps);
    while slept() < goal {
        let batch = Instant::now();
        for _ in 0..500 {
            dawdle(&mut rng);
            near.send(peer, GO_ON);
            assert_eq!(near.receive(), (peer, GO_ON));
        }
        // A wait that times out looks once more, and may then succeed.
        assert!(batch.elapsed() < LONG / 2, "{transport}: a wake-up was lost");
        assert!(start.elapsed() < LONG * 5, "{transport}: only timers wake it, or it never sleeps");
    }
    near.send(peer, STOP);
    drop(near);
    echo.join().unwrap();
}

/// The four tests that call this sleep a million times in all.
fn no_wake_up_is_lost(way: Way) {
    sleep_and_wake(way, Transport::Shm, 1_100_000);
    sleep_and_wake(way, Transport::Udp, 25_000);
    sleep_and_wake(way, Transport::Tcp, 25_000);
}

#[test]
fn a_domains_wait_loses_no_wake_up() {
    no_wake_up_is_lost(Way::Domain);
}

#[test]
fn blocking_calls_lose_no_wake_up() {
    no_wake_up_is_lost(Way::Blocking);
}

#[test]
fn futures_on_any_executor_lose_no_wake_up() {
    no_wake_up_is_lost(Way::AnyExecutor);
}

#[test]
fn futures_on_tokio_lose_no_wake_up() {
    no_wake_up_is_lost(Way::Tokio);
}

/// Every other thread of this process, by name, with its [`sleeps_of`].
fn other_threads() -> Vec<(String, (u64, bool))> {
    let tasks = fs::read_dir(fs::canonicalize("/proc/self/task").unwrap()).unwrap();
    let others = tasks.map(|task| task.unwrap().path()).filter(|task| *task != this_thread());
    others.map(|task| (fs::read_to_string(task.join("comm")).unwrap(), sleeps_of(&task))).collect()
}

/// Waits for a second in which no other thread runs at all.
fn await_stillness() {
    let start = Instant::now();
    loop {
        let before = other_threads();
        thread::sleep(Duration::from_secs(1));
        let mut restless = other_threads();
        restless.retain(|thread @ (_, (_, is_asleep))| !is_asleep || !before.contains(thread));
        if restless.is_empty() {
            return;
        }
        assert!(start.elapsed() < LONG / 2, "these keep running: {restless:?}");
    }
}

#[test]
fn idle_endpoints_use_no_cpu() {
    // Other tests' threads are not idle, so it runs again in a process of its own.
    if env::var_os("ALONE").is_none() {
        let mut alone = Command::new(env::current_exe().unwrap());
        alone.args(["--exact", thread::current().name().unwrap()]).env("ALONE", "1");
        let report = String::from_utf8(alone.output().unwrap().stdout).unwrap();
        return assert!(report.contains("ok. 1 passed"), "{report}");
    }
    let mut sleepers = Vec::new();
    for transport in [Transport::Auto, Transport::Shm, Transport::Udp, Transport::Tcp] {
        let caller = open(transport);
        caller.progress_in_thread().unwrap();
        for way in [Way::Domain, Way::Blocking, Way::AnyExecutor, Way::Tokio] {
            let (mut waiter, address) = Waiter::new(way, transport, Domain::new().unwrap());
            let named = thread::Builder::new().name(format!("{transport} {way:?}"));
            let echo = named.spawn(move || waiter.echo()).unwrap();
            let peer = caller.peer(&address).unwrap();
            caller.send_blocking(peer, GO_ON, &[], LONG).unwrap();
            caller.receive_blocking(Match::tag(GO_ON), &mut [], LONG).unwrap();
            sleepers.push((caller.clone(), peer, echo));
        }
    }
    // Nobody polls this one, so its link's thread has news that it cannot hand over.
    let (sender, unpolled, peer) = crate::pair(Transport::Udp);
    unpolled.block_on(sender.send(peer, GO_ON, ""), LONG).unwrap();
    sender.send_blocking(peer, GO_ON, &[], LONG).unwrap();
    await_stillness();
    for (caller, peer, echo) in sleepers {
        caller.send_blocking(peer, STOP, &[], LONG).unwrap();
        echo.join().unwrap();
    }
}

#[test]
fn a_udp_node_that_nobody_polls_still_answers_after_a_rest() {
    let (a, b, peer) = crate::pair(Transport::Udp);
    a.with_domain(|domain, endpoint| {
        let mut options = domain.options(endpoint)?;
        options.policy.silence_timeout = Some(Duration::from_secs(2));
        domain.set_options(endpoint, options)
    })
    .unwrap();
    thread::scope(|scope| {
        scope.spawn(|| b.receive_blocking(Match::tag(GO_ON), &mut [], LONG).unwrap());
        a.send_blocking(peer, GO_ON, &[], LONG).unwrap();
    });
    thread::sleep(Duration::from_millis(500));
    let probed = a.receive_blocking(Match::any_tag().from(peer), &mut [], Duration::from_secs(3));
    assert_eq!(probed, Err(cambric::Error::TimedOut));
}
