//! A link with a thread that minds it while its owner computes.

mod keeper;

use std::mem;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use cambric_core::link::Reliable;
use cambric_hal::{
    Address, Capabilities, Datagram, Device, Error, Full, Instant, Lent, PeerSlot, Policy, Route,
    Sink, Token, View, Wait,
};
use spin::mutex::SpinMutexGuard;

use self::keeper::{Keeper, State};
use super::exit;
use super::signals::Signals;
use crate::memory::fork::Origin;

/// The most datagrams that the thread takes while it keeps the owner out.
const BUDGET: usize = 256;

/// A link that can work without the engine.
pub trait Tend: Device {
    /// Whether a packet that was accepted for `peer` has yet to leave.
    fn has_unsent(&self, peer: PeerSlot) -> bool;

    /// Does what it can of a poll, and returns whether the next poll has something to report.
    fn tend(&mut self, now: Instant) -> bool;

    /// When to tend it again, and a descriptor that turns readable if that should be sooner.
    fn prepare_rest(&mut self) -> (Wait, Option<i32>);

    /// Whether every connected peer has all that was accepted for it.
    fn is_drained(&mut self) -> bool;
}

impl<D: Datagram> Tend for Reliable<D> {
    #[inline]
    fn has_unsent(&self, peer: PeerSlot) -> bool {
        self.has_unsent(peer)
    }

    fn tend(&mut self, now: Instant) -> bool {
        self.tend(now, BUDGET)
    }

    fn prepare_rest(&mut self) -> (Wait, Option<i32>) {
        // With nothing to sleep on, a caller gets `Ready` and looks again at its next tick.
        let descriptor = self.wait_descriptor();
        (descriptor.map_or(Wait::Ready, |_| self.prepare_rest()), descriptor)
    }

    fn is_drained(&mut self) -> bool {
        Self::is_drained(self)
    }
}

/// A link that goes on while nobody polls it.
///
/// Packets that the link holds back to share a datagram or segment leave within 200 µs, sent by a
/// thread if the owner has not come back. Once the owner has been away for 20 ms, the thread also
/// [tends](Tend::tend) the link, and never calls the engine. If the process exits without dropping
/// it, the exit waits up to [`LINGER`](crate::Domain::LINGER) for what was accepted to arrive.
pub struct Attended<L> {
    keeper: Arc<Keeper<L>>,
    thread: Option<JoinHandle<()>>,
    origin: Origin,
    address: Address,
    name: &'static str,
    signals: Signals,
    /// The link's own descriptor, until the first wait. Being watched slows every datagram.
    unwatched: Option<i32>,
}

impl<L: Tend + Send + 'static> Attended<L> {
    /// Starts the thread, which ends when the link is dropped.
    pub fn new(link: L) -> Result<Self, Error> {
        let (address, unwatched) = (link.address(), link.wait_descriptor());
        let name = link.route(PeerSlot(0)).name;
        let (keeper, signals) = (Arc::new(Keeper::new(link)?), Signals::new()?);
        signals.add(Some(keeper.bell()))?;
        let kept = Arc::clone(&keeper);
        let work = Box::new(move || kept.run());
        let thread = crate::thread::spawn("cambric-link", work).map_err(|error| {
            let code = error.raw_os_error().unwrap_or(0);
            Error::Device { what: "cannot start the thread that keeps the link alive", code }
        })?;
        exit::drain_at_exit(Arc::<Keeper<L>>::downgrade(&keeper));
        let (thread, origin) = (Some(thread), Origin::here());
        Ok(Self { keeper, thread, origin, address, name, signals, unwatched })
    }
}

impl<L> Attended<L> {
    /// `None` in a forked child, if the fork caught the thread at work.
    #[inline]
    fn lock(&self) -> Option<SpinMutexGuard<'_, State<L>>> {
        self.keeper.state.try_lock().or_else(|| self.wait_for_lock())
    }

    /// Yields and then sleeps, since the thread may need this core to finish.
    #[cold]
    fn wait_for_lock(&self) -> Option<SpinMutexGuard<'_, State<L>>> {
        (0..).take_while(|_| !self.origin.is_inherited()).find_map(|tries: u64| {
            match tries {
                ..32 => thread::yield_now(),
                _ => thread::sleep(Duration::from_micros(10)),
            }
            self.keeper.state.try_lock()
        })
    }

    /// What the wait descriptor watches, so that a device built on this one can add to it.
    pub(crate) fn signals(&self) -> &Signals {
        &self.signals
    }

    /// Runs `work` on the link, while the thread is kept out. It may not run in a forked child.
    ///
    /// It is not public: a caller could swap the link out, and with it the buffers that it holds.
    #[inline]
    pub(crate) fn with<T>(&self, work: impl FnOnce(&mut L) -> T) -> Option<T> {
        let mut state = self.lock()?;
        let result = work(&mut state.link);
        self.keeper.note_use(&mut state);
        Some(result)
    }
}

impl<L: Tend> Device for Attended<L> {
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
        let mut state = self.lock().ok_or(Full)?;
        let sent = state.link.send(peer, header, payload, more);
        self.keeper.note_use(&mut state);
        if !more && state.link.has_unsent(peer) {
            self.keeper.note_hold(&mut state);
        }
        sent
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

    #[allow(unsafe_code)]
    unsafe fn send_parts(
        &mut self,
        peer: PeerSlot,
        header: &[u8],
        parts: &[View<'_>],
        token: Option<Token>,
    ) -> Option<Result<Lent, Full>> {
        // SAFETY: as for `lend`.
        self.with(|link| unsafe { link.send_parts(peer, header, parts, token) })?
    }

    fn recall(&mut self, peer: PeerSlot, token: Token) {
        self.with(|link| link.recall(peer, token));
    }

    #[inline]
    fn flush(&mut self) {
        self.with(L::flush);
        self.keeper.note_flush();
    }

    #[inline]
    fn poll(&mut self, now: Instant, budget: usize, sink: &mut impl Sink) {
        let Some(mut state) = self.lock() else { return };
        self.keeper.note_poll(&mut state, now);
        state.link.poll(now, budget, sink);
        self.keeper.note_use(&mut state);
    }

    fn probe(&mut self, peer: PeerSlot) {
        self.with(|link| link.probe(peer));
    }

    fn is_settled(&mut self, peer: PeerSlot) -> bool {
        // A child has nothing of its own to wait for.
        self.origin.is_inherited() || self.with(|link| link.is_settled(peer)).unwrap_or(true)
    }

    fn prepare_wait(&mut self) -> Wait {
        // If the kernel refuses, the bell still rings within two ticks.
        self.unwatched.take_if(|descriptor| self.signals.add(Some(*descriptor)).is_ok());
        let Some(mut state) = self.lock() else { return Wait::FOREVER };
        self.keeper.note_wait(&mut state);
        self.keeper.note_use(&mut state);
        state.link.prepare_wait()
    }

    fn wait_descriptor(&self) -> Option<i32> {
        Some(self.signals.descriptor())
    }
}

impl<L> Drop for Attended<L> {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.origin.is_inherited() {
            // The thread was not copied. Its share of the link keeps that from being dropped.
            return mem::forget(thread);
        }
        self.keeper.dismiss();
        let _ = thread.map(JoinHandle::join);
    }
}
