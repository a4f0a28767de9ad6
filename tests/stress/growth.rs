//! Ten times a load may take at most 13 times the instructions. Each runs under callgrind, in a
//! process of its own, which counts only what it passes to [`counted_load`].

use std::process::{Command, ExitCode};
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};
use std::time::Duration;
use std::{env, fs, mem};

use cambric::{Address, Buffer, Config, Error, Limits, Match, Options, Peer, Transport};
use cambric_core::AddressVectorKind;
use cambric_hal::Path;
use cambric_tests::{Link, Node, Rig, Simulated, assert_pattern, pattern};

use crate::station::PATIENCE;

const MOST: f64 = 13.0;

/// A name, the smaller size, and the load.
type Load = (&'static str, u64, fn(u64));

macro_rules! loads {
    ($($name:ident $size:expr,)*) => { &[$((stringify!($name), $size, $name)),*] };
}

const LOADS: &[Load] = loads! {
    posts_with_two_mixed_deadlines 2000,
    posts_with_two_mixed_thresholds 2000,
    parts_of_a_gather 2000,
    parts_of_a_gather_that_is_written 2000,
    peers_removed 2000,
    peers_removed_beside_deferred_work 1000,
    names_removed_while_they_are_dialled 500,
    names_resolved_while_receives_wait 100,
    table_entries_replaced 1000,
    first_and_last_table_entries_replaced 1000,
    tasks_waiting_in_receive 200,
};

#[inline(never)]
fn counted_load(work: &mut dyn FnMut()) {
    work();
    // A tail call would leave this function before its work.
    std::hint::black_box(());
}

fn pair() -> (Rig, Node, Node) {
    let rig = Rig::new(Simulated::clean(Link::ORDERED));
    let [a, b] = [(); 2].map(|()| rig.node(&Limits::DEFAULT));
    a.deliver(&b, 8);
    (rig, a, b)
}

#[track_caller]
fn expect_failures(node: &Node, count: u64, error: Error) {
    (0..count).for_each(|_| assert_eq!(node.failure(), error));
}

fn posts_with_two_mixed_deadlines(count: u64) {
    let (rig, a, _b) = pair();
    counted_load(&mut || {
        for tag in 0..count {
            let wait =
                Duration::from_millis([1, 100][tag as usize % 2]) + Duration::from_nanos(tag);
            a.receive_with(
                Match::tag(tag),
                Buffer::empty(),
                Options::new().deadline(rig.now() + wait),
            );
        }
        rig.run_for(Duration::from_millis(200));
        expect_failures(&a, count, Error::TimedOut);
    });
}

fn posts_with_two_mixed_thresholds(count: u64) {
    let (_rig, a, _b) = pair();
    let trigger = a.domain().open_counter().unwrap();
    counted_load(&mut || {
        let post = |tag| {
            let options = Options::new().after(trigger, 1 + tag + tag % 2 * count);
            a.receive_with(Match::tag(tag), Buffer::empty(), options)
        };
        let posted = Vec::from_iter((0..count).map(post));
        posted.into_iter().for_each(|operation| assert!(a.domain().cancel(operation)));
        expect_failures(&a, count, Error::Cancelled);
    });
}

fn list(bytes: &[u8]) -> Buffer {
    Vec::from_iter(bytes.chunks(64).map(|part| Buffer::from(part.to_vec()))).into()
}

fn parts_of_a_gather(count: u64) {
    let ((_rig, a, b), len) = (pair(), 64 * count as usize);
    let (mut out, mut room) = (list(&pattern(1, len)), list(&vec![0; len]));
    counted_load(&mut || {
        b.receive_with(Match::tag(1), mem::take(&mut room), Options::new());
        a.send(&b, 1, mem::take(&mut out));
        room = b.success().buffer;
        out = a.success().buffer;
    });
    assert_pattern(&room.into_vec(), 1, len);
}

fn parts_of_a_gather_that_is_written(count: u64) {
    let ((_rig, a, b), len) = (pair(), 64 * count as usize);
    let ((_, remote), plain) = (b.expose(vec![0; len]), Options::new());
    let (mut out, mut room) = (list(&pattern(1, len)), list(&vec![0; len]));
    counted_load(&mut || {
        out = a.outcome(a.write(&b, (&remote, 0), mem::take(&mut out), plain)).unwrap().buffer;
        room = a.outcome(a.read(&b, (&remote, 0), mem::take(&mut room), plain)).unwrap().buffer;
    });
    assert_pattern(&room.into_vec(), 1, len);
}

fn absent(number: u64) -> Address {
    Address::new(Path::Node(1000 + number))
}

/// Removes `count` peers, each of which a receive waits for.
fn remove(node: &Node, count: u64, address: impl Fn(u64) -> Address) {
    let insert = |number| {
        let peer = node.domain().insert(node.addresses, &address(number)).unwrap();
        node.receive(Match::tag(1).from(peer), 0);
        peer
    };
    let peers: Vec<Peer> = (0..count).map(insert).collect();
    counted_load(&mut || {
        peers.iter().for_each(|&peer| node.domain().remove(peer).unwrap());
        expect_failures(node, count, cambric::PeerFault::Removed.into());
    });
}

fn process(number: u64) -> Address {
    absent(number).with_incarnation(cambric_hal::Incarnation::from_seed(number))
}

fn peers_removed(count: u64) {
    remove(&pair().1, count, process);
}

fn peers_removed_beside_deferred_work(count: u64) {
    let (_rig, a, _b) = pair();
    let trigger = a.domain().open_counter().unwrap();
    a.receive_with(Match::tag(2), Buffer::empty(), Options::new().after(trigger, 1));
    remove(&a, count, process);
}

fn names_removed_while_they_are_dialled(count: u64) {
    remove(&pair().1, count, absent);
}

/// Each name has a receive, which moves to its process when that answers.
fn names_resolved_while_receives_wait(count: u64) {
    let rig = Rig::new(Simulated::clean(Link::ORDERED));
    let mut limits = Limits::SMALL;
    limits.peers = 1;
    let (a, others) = (rig.node(&Limits::DEFAULT), (0..count).map(|_| rig.node(&limits)));
    let others = Vec::from_iter(others);
    counted_load(&mut || {
        let names = Vec::from_iter(others.iter().map(|other| {
            let name = Address::new(other.address.identity());
            let peer = a.domain().insert(a.addresses, &name).unwrap();
            a.receive(Match::tag(1).from(peer), 0);
            peer
        }));
        let is_reached = |&peer: &Peer| a.domain().reach(a.endpoint, peer).unwrap().is_some();
        let mut left = names.iter().peekable();
        // The rig polls all its nodes at each step, so they must all answer in a few.
        while left.peek().is_some() {
            a.domain().poll(rig.now(), usize::MAX);
            rig.step();
            while left.next_if(|peer| is_reached(peer)).is_some() {}
        }
    });
}

fn first_and_last_table_entries_replaced(count: u64) {
    let (_rig, a, _b) = pair();
    let mut domain = a.domain();
    let table = domain.open_address_vector(AddressVectorKind::Table).unwrap();
    (0..count).for_each(|number| _ = domain.insert(table, &absent(number)).unwrap());
    counted_load(&mut || {
        for _ in 0..count {
            for number in [0, count - 1] {
                let peer = domain.peer_at(table, number as u32).unwrap();
                domain.remove(peer).unwrap();
            }
            for number in [0, count - 1] {
                let peer = domain.insert(table, &absent(number)).unwrap();
                assert_eq!(domain.number_of(peer), Some(number as u32));
            }
        }
    });
}

/// Each round frees the lowest number, takes it again, and adds one at the end.
fn table_entries_replaced(count: u64) {
    let (_rig, a, _b) = pair();
    let mut domain = a.domain();
    let table = domain.open_address_vector(AddressVectorKind::Table).unwrap();
    counted_load(&mut || {
        domain.insert(table, &absent(0)).unwrap();
        for number in 1..count {
            let first = domain.peer_at(table, 0).unwrap();
            domain.remove(first).unwrap();
            let peers = [0, number].map(|it| domain.insert(table, &absent(it)).unwrap());
            assert_eq!(peers.map(|it| domain.number_of(it)), [Some(0), Some(number as u32)]);
        }
    });
}

/// Queues its task's number when it is woken.
struct Task(usize, Arc<Mutex<Vec<usize>>>);

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.1.lock().unwrap().push(self.0);
    }
}

/// Each task takes one message, and half of them want the same tag.
fn tasks_waiting_in_receive(count: u64) {
    let [a, b] = [(); 2].map(|()| cambric::Node::open(&Config::new(Transport::Shm)).unwrap());
    let (peer, tag) = (a.peer(&b.address()).unwrap(), |number: u64| number * (number % 2));
    std::thread::scope(|scope| {
        scope.spawn(|| a.send_blocking(peer, 0, &[], PATIENCE).unwrap());
        b.receive_blocking(Match::tag(0), &mut [], PATIENCE).unwrap();
    });
    let woken = Arc::new(Mutex::new(Vec::from_iter(0..count as usize)));
    let mut tasks =
        Vec::from_iter((0..count).map(|it| Some(Box::pin(b.receive(Match::tag(tag(it)))))));
    // Polls the tasks that have been woken, and returns how many have finished.
    let mut run_woken = || {
        let due = mem::take(&mut *woken.lock().unwrap());
        let finishes = |&number: &usize| {
            let waker = Waker::from(Arc::new(Task(number, woken.clone())));
            let mut context = Context::from_waker(&waker);
            let task = &mut tasks[number];
            task.take_if(|it| it.as_mut().poll(&mut context).map(Result::unwrap).is_ready())
                .is_some()
        };
        due.into_iter().filter(finishes).count()
    };
    assert_eq!(run_woken() + run_woken(), 0);
    counted_load(&mut || {
        for number in 0..count {
            a.send_blocking(peer, tag(number), &[], PATIENCE).unwrap();
            while run_woken() == 0 {
                // Spinning would be counted.
                std::thread::sleep(Duration::from_micros(200));
            }
        }
    });
}

pub(crate) fn run(name: &str, size: u64) -> ExitCode {
    LOADS.iter().find(|load| load.0 == name).expect("there is such a load").2(size);
    ExitCode::SUCCESS
}

fn instructions(name: &str, size: u64) -> u64 {
    let file = format!("{}/{name}-{size}.callgrind", env!("CARGO_TARGET_TMPDIR"));
    let status = Command::new("valgrind")
        .args(["--quiet", "--tool=callgrind", "--collect-atstart=no"])
        .args(["--toggle-collect=*counted_load*", &format!("--callgrind-out-file={file}")])
        .arg(env::current_exe().unwrap())
        .args(["--load", name, &size.to_string()])
        .status();
    assert!(status.expect("valgrind is installed").success(), "{name} failed at {size}");
    let counts = fs::read_to_string(file).unwrap();
    let total = counts.lines().find_map(|line| line.strip_prefix("totals: ")?.parse().ok());
    total.filter(|&total| total > size).expect("the load was counted")
}

pub(crate) fn compare_all(filters: &[&str]) -> ExitCode {
    let mut outcome = ExitCode::SUCCESS;
    for &(name, size, _) in LOADS {
        if !filters.is_empty() && !filters.iter().any(|filter| name.contains(filter)) {
            continue;
        }
        let [small, large] = [size, 10 * size].map(|size| instructions(name, size));
        let ratio = large as f64 / small as f64;
        let verdict = if ratio <= MOST { "ok" } else { "FAILED" };
        println!(
            "{name} ... {verdict}: {small} instructions at {size}, and {ratio:.1} times that at ten times"
        );
        if ratio > MOST {
            outcome = ExitCode::FAILURE;
        }
    }
    outcome
}
