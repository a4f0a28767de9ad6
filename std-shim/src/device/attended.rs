//! A reliable link with a thread that minds it while its owner computes.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{mem, process};

use cambric_core::link::Reliable;
use cambric_hal::{
    Address, Capabilities, Datagram, Device, Error, Full, Instant, Lent, PeerSlot, Policy, Route,
    Sink, Token, View, Wait,
};
use rustix::event::{EventfdFlags, eventfd};
use spin::mutex::{SpinMutex as Mutex, SpinMutexGuard as MutexGuard};

use super::signals::{self, Signals};
use crate::clock;
use crate::memory::fork::Descriptor;
use crate::wait::alarm::{Alarm, readable};

/// The thread steps in when a whole tick passes without a poll.
const TICK: Duration = Duration::from_millis(20);
/// The most datagrams that it takes in one tick.
const BUDGET: usize = 4096;

/// A [`Reliable`] link that stays alive while nobody polls it.
///
/// A thread wakes every 20 ms. If there has been no poll since it last did, it
/// [tends](Reliable::tend) the link: it answers probes, sends what is batched, resends what is
/// lost and stores what arrives. It never calls the engine. While the link has nothing to do, the
/// thread rests until a datagram comes or the owner returns.
pub struct Attended<D> {
    shared: Arc<Mutex<Shared<D>>>,
    keeper: Option<JoinHandle<()>>,
    /// Ends the thread's rest.
    alarm: Arc<Alarm>,
    process: u32,
    address: Address,
    name: &'static str,
    signals: Signals,
    /// The link's own descriptor, until the first wait. Being watched slows every datagram.
    unwatched: Option<i32>,
}

struct Shared<D> {
    link: Reliable<D>,
    /// The time of the last poll, until the thread has noticed it.
    polled: Option<Instant>,
    /// Wakes an owner whose datagrams the thread has taken.
    bell: Descriptor,
    has_rung: bool,
    is_resting: bool,
    is_dropped: bool,
}

impl<D: Datagram + Send + 'static> Attended<D> {
    /// Starts the thread, which ends when the link is dropped.
    pub fn new(link: Reliable<D>) -> Result<Self, Error> {
        let bell = Descriptor::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK));
        let (bell, signals) = (bell.map_err(signals::failure)?, Signals::new()?);
        signals.add(Some(bell.as_fd().as_raw_fd()))?;
        let (address, unwatched) = (link.address(), link.wait_descriptor());
        let name = link.datagram().limits().name;
        let shared = Shared {
            link,
            polled: None,
            bell,
            has_rung: false,
            is_resting: false,
            is_dropped: false,
        };
        let shared = Arc::new(Mutex::new(shared));
        let alarm = Alarm::new()?;
        let (kept, heard) = (Arc::clone(&shared), Arc::clone(&alarm));
        let work = Box::new(move || keep(&kept, &heard));
        let keeper = crate::thread::spawn("cambric-link", work).map_err(|error| {
            let code = error.raw_os_error().unwrap_or(0);
            Error::Device { what: "cannot start the thread that keeps the link alive", code }
        })?;
        let (keeper, process) = (Some(keeper), process::id());
        Ok(Self { shared, keeper, alarm, process, address, name, signals, unwatched })
    }
}

fn keep(guarded: &Mutex<Shared<impl Datagram>>, alarm: &Alarm) {
    // The owner's clock is not ours to read, so time is counted on from its last poll.
    let mut last_poll = (Instant::ZERO, clock::precise());
    loop {
        if alarm.sleep(&mut [alarm.entry()], clock::precise() + TICK).is_err() {
            thread::sleep(TICK);
        }
        alarm.take();
        let Some(mut shared) = guarded.try_lock() else { continue };
        if shared.is_dropped {
            return;
        } else if let Some(polled) = shared.polled.take() {
            last_poll = (polled, clock::precise());
            continue;
        }
        let now = last_poll.0 + clock::precise().since(last_poll.1);
        if shared.link.tend(now, BUDGET) {
            shared.has_rung =
                shared.has_rung || rustix::io::write(&shared.bell, &1_u64.to_ne_bytes()).is_ok();
        }
        if let Wait::Until(due) = shared.link.prepare_rest()
            && let Some(descriptor) = shared.link.wait_descriptor()
            && due > now + TICK
        {
            shared.is_resting = true;
            drop(shared);
            let until = clock::precise() + due.since(now + TICK);
            // If it cannot sleep, it keeps ticking.
            let _ = alarm.sleep(&mut [alarm.entry(), readable(descriptor)], until);
            // An owner that has returned gets a whole tick, unless it came to drop the link.
            alarm.take();
            if let Some(mut shared) = guarded.try_lock() {
                shared.is_resting = false;
                if shared.is_dropped {
                    return;
                }
            }
        }
    }
}

impl<D> Attended<D> {
    /// `None` in a forked child, if the fork caught the thread at work. It ends the thread's rest,
    /// since any use of the link may leave something to tend.
    #[inline(always)]
    fn lock(&self) -> Option<MutexGuard<'_, Shared<D>>> {
        let mut shared = self.shared.try_lock().or_else(|| self.wait_for_lock())?;
        if shared.is_resting {
            std::hint::cold_path();
            shared.is_resting = false;
            self.alarm.ring();
        }
        Some(shared)
    }

    /// Sleeps, since the thread may need this core to finish.
    #[cold]
    fn wait_for_lock(&self) -> Option<MutexGuard<'_, Shared<D>>> {
        while process::id() == self.process {
            thread::sleep(Duration::from_micros(10));
            if let Some(shared) = self.shared.try_lock() {
                return Some(shared);
            }
        }
        None
    }

    /// What the wait descriptor watches, so that a device built on this one can add to it.
    pub(crate) fn signals(&self) -> &Signals {
        &self.signals
    }

    /// Runs `work` on the link, while the thread is kept out. It may not run in a forked child.
    ///
    /// It is not public: a caller could swap the link out, and with it the buffers that it holds.
    #[inline(always)]
    pub(crate) fn with<T>(&self, work: impl FnOnce(&mut Reliable<D>) -> T) -> Option<T> {
        self.lock().map(|mut shared| work(&mut shared.link))
    }
}

impl<D: Datagram> Device for Attended<D> {
    fn address(&self) -> Address {
        self.address
    }

    fn set_policy(&mut self, policy: Policy) {
        self.with(|link| link.set_policy(policy));
    }

    fn open(&mut self, peer: PeerSlot, address: &Address) -> Result<(), Error> {
        let forked = Error::Unsupported("an endpoint of the parent process");
        self.with(|link| link.open(peer, address)).unwrap_or(Err(forked))
    }

    fn close(&mut self, peer: PeerSlot) {
        self.with(|link| link.close(peer));
    }

    fn route(&self, peer: PeerSlot) -> Route {
        let least = Route::new(self.name, Capabilities::ORDERED, Route::MIN_PACKET);
        self.with(|link| link.route(peer)).unwrap_or(least)
    }

    #[inline]
    fn send(
        &mut self,
        peer: PeerSlot,
        header: &[u8],
        payload: View<'_>,
        more: bool,
    ) -> Result<(), Full> {
        self.with(|link| link.send(peer, header, payload, more)).unwrap_or(Err(Full))
    }

    #[allow(unsafe_code)]
    unsafe fn lend(
        &mut self,
        peer: PeerSlot,
        header: &[u8],
        payload: View<'_>,
        local_key: Option<u64>,
        token: Token,
    ) -> Result<Lent, Full> {
        // SAFETY: the caller makes the same promise, and the thread ends before a drop returns.
        self.with(|link| unsafe { link.lend(peer, header, payload, local_key, token) })
            .unwrap_or(Err(Full))
    }

    fn recall(&mut self, peer: PeerSlot, token: Token) {
        self.with(|link| link.recall(peer, token));
    }

    #[inline]
    fn flush(&mut self) {
        self.with(Reliable::flush);
    }

    #[inline]
    fn poll(&mut self, now: Instant, budget: usize, sink: &mut impl Sink) {
        let Some(mut shared) = self.lock() else { return };
        if mem::take(&mut shared.has_rung) {
            let _ = rustix::io::read(&shared.bell, &mut [0; 8]);
        }
        shared.polled = Some(now);
        shared.link.poll(now, budget, sink);
    }

    fn probe(&mut self, peer: PeerSlot) {
        self.with(|link| link.probe(peer));
    }

    fn is_settled(&mut self, peer: PeerSlot) -> bool {
        // A child has nothing of its own to wait for.
        process::id() != self.process || self.with(|link| link.is_settled(peer)).unwrap_or(true)
    }

    fn prepare_wait(&mut self) -> Wait {
        // If the kernel refuses, the bell still rings within two ticks.
        self.unwatched.take_if(|descriptor| self.signals.add(Some(*descriptor)).is_ok());
        self.with(Reliable::prepare_wait).unwrap_or(Wait::FOREVER)
    }

    fn wait_descriptor(&self) -> Option<i32> {
        Some(self.signals.descriptor())
    }
}

impl<D> Drop for Attended<D> {
    fn drop(&mut self) {
        let keeper = self.keeper.take();
        if process::id() != self.process {
            // The thread was not copied. Its share of the link keeps that from being dropped.
            return mem::forget(keeper);
        }
        if let Some((keeper, mut shared)) = keeper.zip(self.lock()) {
            shared.is_dropped = true;
            drop(shared);
            self.alarm.ring();
            let _ = keeper.join();
        }
    }
}
