//! The card: one thread that serves every queue pair of the process.

mod completions;
mod handles;
mod initiator;
mod memory;
mod target;
mod wire;

use std::collections::{BTreeMap, HashSet};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixListener;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};
use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, epoll, eventfd, poll};

pub(crate) use completions::CompletionQueue;
pub(crate) use memory::{LOCAL_WRITE, REMOTE_READ, REMOTE_WRITE};

use crate::entries::{ReceiveEntry, SendEntry};
use crate::ring::Ring;
use crate::{Gid, violation};

/// Names a protection domain, completion queue or queue pair, and is never reused.
pub(crate) type Id = u64;

/// A queue pair, as the driver sets it up.
pub(crate) struct Pair {
    pub(crate) gid: Gid,
    pub(crate) domain: Id,
    pub(crate) sends: Arc<Ring<SendEntry>>,
    pub(crate) receives: Arc<Ring<ReceiveEntry>>,
    pub(crate) send_queue: Id,
    pub(crate) receive_queue: Id,
    pub(crate) max_inline: usize,
    pub(crate) unsolicited: bool,
    pub(crate) qkey: u32,
    pub(crate) not_ready_retries: u8,
    pub(crate) can_receive: bool,
    pub(crate) can_send: bool,
    /// The program has the rings, so its doorbells come without a call.
    pub(crate) driven_directly: bool,
}

/// A queue pair and the card's progress on it.
struct Port {
    pair: Pair,
    qpn: u16,
    listener: UnixListener,
    callers: Vec<wire::Stream>,
    sends_taken: u32,
    sends_unfinished: u32,
    receives_taken: u32,
}

#[derive(Default)]
pub(crate) struct Nic {
    last_id: Id,
    ports: BTreeMap<Id, Port>,
    pub(crate) queues: BTreeMap<Id, CompletionQueue>,
    pub(crate) handles: handles::Handles,
    pub(crate) memory: memory::Memory,
    initiator: initiator::Initiator,
}

/// What the thread sleeps on.
struct Alarm {
    sockets: OwnedFd,
    bell: OwnedFd,
    rung: AtomicBool,
}

static ALARM: LazyLock<Alarm> = LazyLock::new(|| {
    let create = || -> io::Result<_> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Alarm { sockets: epoll::create(epoll::CreateFlags::CLOEXEC)?, bell, rung: false.into() })
    };
    create().unwrap_or_else(|error| violation(error))
});

static NIC: LazyLock<Mutex<Nic>> = LazyLock::new(|| {
    thread::Builder::new().name("soft-efa".into()).spawn(run).unwrap_or_else(|e| violation(e));
    Mutex::default()
});

/// The card, which stands still while the guard lives.
pub(crate) fn lock() -> MutexGuard<'static, Nic> {
    NIC.lock().unwrap_or_else(|_| violation("the card has failed"))
}

/// Makes the thread look at the doorbells now.
pub(crate) fn wake() {
    if !ALARM.rung.swap(true, Ordering::SeqCst) {
        _ = rustix::io::write(&ALARM.bell, &1u64.to_ne_bytes());
    }
}

/// Makes the thread wake whenever a socket becomes readable or writable.
fn watch(socket: impl AsFd) -> io::Result<()> {
    let data = epoll::EventData::new_u64(socket.as_fd().as_raw_fd() as u64);
    let events = epoll::EventFlags::IN | epoll::EventFlags::OUT | epoll::EventFlags::ET;
    Ok(epoll::add(&ALARM.sockets, socket, data, events)?)
}

/// Does the card's work on this thread, until every send that was posted has completed.
pub(crate) fn settle() {
    let mut nic = lock();
    while nic.step(Instant::now()) || nic.ports.values().any(|port| port.sends_unfinished > 0) {}
}

fn ready_sockets() -> HashSet<RawFd> {
    let mut room = [const { MaybeUninit::uninit() }; 256];
    let events = epoll::wait(&ALARM.sockets, &mut room, Some(&Timespec::default()));
    events.iter().flat_map(|(ready, _)| ready.iter()).map(|it| it.data.u64() as RawFd).collect()
}

/// A card is not one of the program's threads, so this one leaves glibc's count of them.
#[allow(unsafe_code)]
fn pass_for_hardware() {
    // SAFETY: the symbol is null or an integer that glibc changes atomically. This thread never
    // exits, so it is not taken off again.
    unsafe {
        let count = libc::dlsym(libc::RTLD_DEFAULT, c"__nptl_nthreads".as_ptr());
        count.cast::<AtomicU32>().as_ref().map(|count| count.fetch_sub(1, Ordering::SeqCst));
    }
}

fn run() {
    pass_for_hardware();
    let mut last_busy = Instant::now();
    loop {
        ALARM.rung.store(false, Ordering::SeqCst);
        let (mut nic, now) = (lock(), Instant::now());
        if nic.step(now) {
            last_busy = now;
        }
        // A store to a doorbell wakes nobody. Look again soon while there is traffic, and ever
        // more rarely after it.
        let glance = ((now - last_busy) / 8).clamp(SHORTEST_GLANCE, LONGEST_GLANCE);
        let watching = nic.ports.values().any(|port| port.pair.driven_directly);
        let timer = nic.initiator.deadline().map(|due| due.saturating_duration_since(now));
        drop(nic);
        sleep(timer.into_iter().chain(watching.then_some(glance)).min());
    }
}

const SHORTEST_GLANCE: Duration = Duration::from_micros(10);
const LONGEST_GLANCE: Duration = Duration::from_millis(4);

fn sleep(limit: Option<Duration>) {
    let mut alarms = [&ALARM.bell, &ALARM.sockets].map(|fd| PollFd::new(fd, PollFlags::IN));
    _ = poll(&mut alarms, limit.and_then(|limit| limit.try_into().ok()).as_ref());
    if !alarms[0].revents().is_empty() {
        _ = rustix::io::read(&ALARM.bell, &mut [0; 8]);
    }
}

impl Nic {
    pub(crate) fn new_id(&mut self) -> Id {
        self.last_id += 1;
        self.last_id
    }

    /// Gives a queue pair the lowest number that is free on its card, in any process.
    pub(crate) fn attach(&mut self, pair: Pair) -> io::Result<(Id, u16)> {
        let (listener, qpn) = wire::listen(&pair.gid)?;
        let (id, callers) = (self.new_id(), Vec::new());
        let (sends_taken, sends_unfinished, receives_taken) = (0, 0, 0);
        let port =
            Port { pair, qpn, listener, callers, sends_taken, sends_unfinished, receives_taken };
        self.ports.insert(id, port);
        Ok((id, qpn))
    }

    /// Destroys a queue pair. Its unfinished work never completes.
    pub(crate) fn detach(&mut self, pair: Id) {
        self.ports.remove(&pair);
    }

    pub(crate) fn pair(&mut self, id: Id) -> &mut Pair {
        &mut self.ports.get_mut(&id).unwrap_or_else(|| violation("no such queue pair")).pair
    }

    pub(crate) fn pairs(&self) -> impl Iterator<Item = &Pair> {
        self.ports.values().map(|port| &port.pair)
    }

    /// Does all that can be done now, and says whether that was anything.
    fn step(&mut self, now: Instant) -> bool {
        let (ready, fetched) = (&ready_sockets(), self.fetch_sends(now));
        self.serve_callers(ready);
        self.collect_replies(ready, now);
        self.transmit(now);
        // Completions come last. A program may exit as soon as it sees one, and by then the
        // sender's reply must have left.
        self.queues.values_mut().for_each(CompletionQueue::publish);
        fetched || !ready.is_empty()
    }
}
