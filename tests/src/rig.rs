//! Several domains, polled in turn by one thread.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::time::Duration;

use cambric_core::{EndpointKind, Limits};
use cambric_hal::{Device, Instant, Wait};
use cambric_hal_sim::Heap;

use crate::{Erased, Fabric, Node};

/// The one instantiation of the engine that the suites use.
pub type Domain = cambric_core::Domain<Erased>;

/// The limits of a node, unless a test chooses others.
pub const LIMITS: Limits = {
    let mut limits = Limits::DEFAULT;
    (limits.endpoints, limits.queues, limits.addresses, limits.peers) = (8, 16, 64, 16);
    (limits.sends, limits.receives, limits.pieces, limits.responses) = (2048, 2048, 256, 256);
    (limits.unexpected_messages, limits.unexpected_bytes) = (4096, 8 << 20);
    (limits.injects, limits.scratch_bytes, limits.regions, limits.events) = (256, 1 << 18, 64, 64);
    limits.cached_registrations = 16;
    limits
};

/// How long anything may take before it counts as a hang.
const PATIENCE: Duration = Duration::from_secs(60);
const BUDGET: usize = 64;

/// A domain, as a process would have one.
pub(crate) struct Process {
    pub(crate) domain: RefCell<Domain>,
    pub(crate) is_paused: Cell<bool>,
}

struct Shared {
    fabric: RefCell<Box<dyn Fabric>>,
    heap: &'static Heap,
    processes: RefCell<Vec<Weak<Process>>>,
    devices_opened: Cell<u64>,
    domains_opened: Cell<u64>,
}

/// Opens [`Node`]s on a fabric and runs them all while a test waits.
///
/// It sleeps whenever every node allows that, so a lost wake-up shows as a hang. When it and its
/// nodes are gone, it checks that they gave all their memory back.
#[derive(Clone)]
pub struct Rig(Rc<Shared>);

impl Rig {
    /// A rig with no nodes yet.
    pub fn new(fabric: impl Fabric + 'static) -> Self {
        Self(Rc::new(Shared {
            fabric: RefCell::new(Box::new(fabric)),
            heap: Heap::leak(),
            processes: RefCell::default(),
            devices_opened: Cell::new(0),
            domains_opened: Cell::new(0),
        }))
    }

    /// Enabled reliable endpoints, each in a domain of its own.
    pub fn nodes<const N: usize>(&self) -> [Node; N] {
        std::array::from_fn(|_| self.node(&LIMITS))
    }

    /// An enabled reliable endpoint in a domain with these limits.
    pub fn node(&self, limits: &Limits) -> Node {
        self.disabled(limits, EndpointKind::Reliable).enabled()
    }

    /// An endpoint that has its address vector and queues, and can be bound to more.
    pub fn disabled(&self, limits: &Limits, kind: EndpointKind) -> Node {
        Node::open(self, self.process(limits), self.next_number(), kind)
    }

    /// Starts a new node under an earlier one's number, which on the simulator is its address.
    pub fn restart(&self, number: u64, limits: &Limits) -> Node {
        Node::open(self, self.process(limits), number, EndpointKind::Reliable).enabled()
    }

    /// A device that no endpoint has yet.
    pub fn device(&self) -> Erased {
        self.device_at(self.next_number())
    }

    /// Where the domains' memory comes from.
    pub fn heap(&self) -> &'static Heap {
        self.0.heap
    }

    /// The fabric's time.
    pub fn now(&self) -> Instant {
        self.0.fabric.borrow().now()
    }

    /// Runs every node until `ready` yields something.
    #[track_caller]
    pub fn until<T>(&self, what: &str, mut ready: impl FnMut() -> Option<T>) -> T {
        let mut found = None;
        self.run_until(self.now() + PATIENCE, &mut || {
            found = ready();
            found.is_some()
        });
        found.unwrap_or_else(|| panic!("waited {PATIENCE:?} for {what}"))
    }

    /// Runs every node until `is_so`.
    #[track_caller]
    pub fn until_true(&self, what: &str, mut is_so: impl FnMut() -> bool) {
        self.until(what, || is_so().then_some(()));
    }

    /// Runs every node for this long.
    pub fn run_for(&self, time: Duration) {
        self.run_until(self.now() + time, &mut || false);
    }

    /// Runs long enough for what is under way to arrive, before a check that something has not
    /// happened. Nothing may rely on it, since a real device can be slower.
    pub fn settle(&self) {
        self.run_for(Duration::from_millis(10));
    }

    /// Polls every node once and lets the least time pass: one step of a protocol.
    pub fn step(&self) {
        self.poll();
        let until = self.now() + Duration::from_millis(1);
        self.rest(self.prepare_wait(), until);
    }

    fn run_until(&self, deadline: Instant, is_done: &mut dyn FnMut() -> bool) {
        while !is_done() {
            let is_late = self.now() >= deadline;
            let wait = if self.poll() { Wait::Ready } else { self.prepare_wait() };
            if is_done() || is_late {
                return;
            }
            self.rest(wait, deadline);
        }
    }

    fn running(&self) -> Vec<Rc<Process>> {
        let mut processes = self.0.processes.borrow_mut();
        processes.retain(|process| process.strong_count() > 0);
        let living = processes.iter().filter_map(Weak::upgrade);
        living.filter(|process| !process.is_paused.get()).collect()
    }

    fn poll(&self) -> bool {
        let poll = |process: &Rc<Process>| process.domain.borrow_mut().poll(self.now(), BUDGET);
        self.running().iter().filter(|process| poll(process)).count() > 0
    }

    fn prepare_wait(&self) -> Wait {
        let running = self.running();
        let waits = running.iter().map(|process| process.domain.borrow_mut().prepare_wait());
        waits.min().unwrap_or(Wait::FOREVER)
    }

    fn rest(&self, wait: Wait, deadline: Instant) {
        let Wait::Until(time) = wait else { return self.0.fabric.borrow_mut().spin() };
        let mut descriptors = Vec::new();
        for process in self.running() {
            let domain = process.domain.borrow();
            let devices = domain.endpoints().filter_map(|endpoint| domain.device(endpoint).ok());
            descriptors.extend(devices.map(Device::wait_descriptor));
        }
        self.0.fabric.borrow_mut().sleep(time.min(deadline), &descriptors);
    }

    fn process(&self, limits: &Limits) -> Rc<Process> {
        let seed = self.0.domains_opened.replace(self.0.domains_opened.get() + 1);
        let seed = fastrand::Rng::with_seed(seed).u128(..);
        let mut domain = Domain::new(self.0.heap, limits, seed).expect("a domain opens");
        domain.poll(self.now(), BUDGET);
        let process = Rc::new(Process { domain: domain.into(), is_paused: false.into() });
        self.0.processes.borrow_mut().push(Rc::downgrade(&process));
        process
    }

    pub(crate) fn next_number(&self) -> u64 {
        self.0.devices_opened.replace(self.0.devices_opened.get() + 1)
    }

    pub(crate) fn device_at(&self, number: u64) -> Erased {
        self.0.fabric.borrow_mut().open(number)
    }

    pub(crate) fn kill(&self, number: u64) {
        self.0.fabric.borrow_mut().kill(number);
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.fabric.get_mut().post_mortem());
        } else if self.processes.get_mut().iter().all(|process| process.strong_count() == 0) {
            assert_eq!(self.heap.bytes_out(), 0, "bytes that the domains did not give back");
        }
    }
}
