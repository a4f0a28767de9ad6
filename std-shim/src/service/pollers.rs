//! Who does a node's work: threads that block on it, a thread of its own, or a task.
//!
//! Each takes turns at polling while packets flow. The last thread to go to sleep prepares the
//! device, and one sleeper watches its descriptor. Any later use of the domain undoes that, so
//! whoever uses it rouses a thread, unless one is awake. A task is always roused and never relied
//! on, because its runtime may not be running.

use std::mem;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use cambric_core::{Error, Instant};

use super::driver::Deferred;
use super::hub::{Hub, Locked};
use super::state::State;
use crate::{Interrupter, Pause, Waiter, thread};

/// What a thread needs to wait. It is kept for the next, since it has a descriptor.
struct Seat {
    waiter: Waiter,
    interrupter: Interrupter,
    /// It interrupts.
    waker: Waker,
}

impl Seat {
    fn is_woken_by(&self, waker: &Waker) -> bool {
        waker.data() == self.waker.data()
    }
}

#[derive(Default)]
pub(super) struct Pollers {
    awake: usize,
    /// The sleeper that the device wakes.
    watcher: Option<Waker>,
    /// The other sleepers.
    asleep: Vec<Waker>,
    #[expect(clippy::vec_box, reason = "seats move in and out for every wait")]
    spare_seats: Vec<Box<Seat>>,
    /// Somebody has used the domain since the last round, so packets may follow soon.
    pub(super) is_stirred: bool,
    /// A thread or a task of the node's own exists.
    pub(super) has_background: bool,
    /// The task, while it sleeps.
    pub(super) task: Option<Waker>,
}

impl Pollers {
    pub(super) fn is_empty(&self) -> bool {
        !self.has_background && self.awake == 0 && self.watcher.is_none() && self.asleep.is_empty()
    }

    #[inline]
    pub(super) fn spin_if_stirred(&mut self, waiter: &mut Waiter) {
        if mem::take(&mut self.is_stirred) {
            waiter.keep_spinning();
        }
    }

    #[inline]
    pub(super) fn has_sleepers_to_rouse(&self) -> bool {
        self.task.is_some()
            || (self.awake == 0 && (self.watcher.is_some() || !self.asleep.is_empty()))
    }

    #[inline]
    pub(super) fn rouse(&mut self, deferred: &mut Deferred) {
        self.is_stirred = true;
        if let Some(task) = self.task.take() {
            deferred.wakers.push(task);
        }
        self.rouse_thread(deferred);
    }

    #[inline]
    pub(super) fn rouse_thread(&mut self, deferred: &mut Deferred) {
        if self.awake == 0
            && let Some(sleeper) = self.watcher.take().or_else(|| self.asleep.pop())
        {
            self.awake = 1;
            deferred.wakers.push(sleeper);
        }
    }

    pub(super) fn wake_all(&mut self, deferred: &mut Deferred) {
        deferred.wakers.extend(self.watcher.iter().chain(&self.asleep).chain(&self.task).cloned());
    }

    /// Makes sure that the next thread to join cannot fail to.
    #[inline]
    pub(super) fn reserve_seat(&mut self) -> Result<(), Error> {
        if self.spare_seats.is_empty() { self.add_seat() } else { Ok(()) }
    }

    #[cold]
    fn add_seat(&mut self) -> Result<(), Error> {
        let interrupter = Interrupter::new()?;
        let waker = interrupter.clone().into();
        self.spare_seats.push(Box::new(Seat { waiter: Waiter::new(), interrupter, waker }));
        Ok(())
    }

    fn take_seat(&mut self) -> Result<Box<Seat>, Error> {
        self.reserve_seat()?;
        self.awake += 1;
        Ok(self.spare_seats.pop().expect("one was reserved"))
    }

    fn fall_asleep(&mut self, seat: &mut Seat, until: Instant) {
        self.awake -= 1;
        if self.awake == 0 && self.watcher.is_none() {
            self.watcher = Some(seat.waker.clone());
        } else {
            seat.waiter.sleep_until(until);
            self.asleep.push(seat.waker.clone());
        }
    }

    /// A sleeper that was roused is counted as awake already.
    fn wake_up(&mut self, seat: &Seat) {
        if self.watcher.take_if(|watcher| seat.is_woken_by(watcher)).is_some() {
            self.awake += 1;
        } else if let Some(place) = self.asleep.iter().position(|waker| seat.is_woken_by(waker)) {
            self.asleep.swap_remove(place);
            self.awake += 1;
        }
    }
}

impl State {
    /// The first half of a poller's round.
    #[inline]
    pub(super) fn poll(&mut self, waiter: &mut Waiter) {
        self.pollers.spin_if_stirred(waiter);
        waiter.poll(&mut self.driver.domain);
        self.collect();
        if waiter.now() >= self.driver.next_review {
            self.review();
        }
    }

    /// The second half, which has the waiter plan a sleep if there is nothing to do.
    #[inline]
    pub(super) fn prepare(&mut self, waiter: &mut Waiter) {
        if self.driver.is_used || !waiter.is_spinning() {
            self.prepare_in_full(waiter);
        }
    }

    #[inline(never)]
    fn prepare_in_full(&mut self, waiter: &mut Waiter) {
        self.collect();
        self.driver.is_used = false;
        if waiter.is_spinning() {
            return;
        }
        waiter.prepare(&mut self.driver.domain);
        self.collect();
        waiter.wake_by(if self.driver.is_used { Instant::ZERO } else { self.driver.next_review });
    }

    /// A poller has left. If it was the last, futures that still wait start a thread.
    pub(super) fn hand_over(&mut self) {
        self.driver.is_used = true;
        if self.pollers.is_empty() {
            self.wake_all();
        }
    }
}

/// A thread's place among a node's pollers, in which it counts as awake.
pub(super) struct Poller<'a> {
    hub: &'a Hub,
    seat: Option<Box<Seat>>,
}

impl<'a> Poller<'a> {
    pub(super) fn join(hub: &'a Hub, state: &mut State) -> Result<Self, Error> {
        Ok(Self { hub, seat: Some(state.pollers.take_seat()?) })
    }

    fn seat(&mut self) -> &mut Seat {
        self.seat.as_mut().expect("it is held until the poller leaves")
    }

    /// A waker that ends this thread's [`wait`](Self::wait).
    pub(super) fn waker(&mut self) -> Waker {
        self.seat().waker.clone()
    }

    pub(super) fn begin(&mut self, timeout: Duration) {
        let waiter = &mut self.seat().waiter;
        waiter.begin(timeout);
        // The last wait may have ended with a sleep planned.
        waiter.wake_by(Instant::ZERO);
    }

    /// Works until `step` is ready, and leaves. It begins with a step, and no poll.
    #[inline(never)]
    pub(super) fn run<T>(
        mut self,
        mut state: Locked<'a>,
        timeout: Duration,
        step: &mut impl FnMut(&mut State, Option<&Waker>) -> Poll<Result<T, Error>>,
    ) -> Result<T, Error> {
        self.begin(timeout);
        loop {
            let seat = self.seat();
            if let Poll::Ready(result) =
                step(&mut state, seat.waiter.is_idle().then_some(&seat.waker))
            {
                // Its own wake-up would only cut the seat's next sleep short.
                state.driver.deferred.wakers.retain(|waker| !seat.is_woken_by(waker));
                self.leave(&mut state);
                return result;
            }
            self.pause(state)?;
            state = self.hub.lock()?;
            state.poll(&mut self.seat().waiter);
        }
    }

    /// Works until the [`waker`](Self::waker) is woken, or the time is up.
    pub(super) fn wait(&mut self) -> Result<(), Error> {
        loop {
            let mut state = self.hub.lock()?;
            state.poll(&mut self.seat().waiter);
            if self.pause(state)? == Pause::Interrupted {
                return Ok(());
            }
        }
    }

    /// Spins or sleeps, without the lock.
    fn pause(&mut self, mut state: Locked<'a>) -> Result<Pause, Error> {
        let hub = self.hub;
        let seat = self.seat();
        if state.driver.deferred.wakers.iter().any(|waker| seat.is_woken_by(waker)) {
            // What it waits for has come, so a sleep would end at once.
        } else if state.pollers.awake == 1 || seat.waiter.is_spinning() {
            state.prepare(&mut seat.waiter);
        } else {
            // The one that is awake may be in a future that waits for this thread, or is this thread.
            seat.waiter.sleep_as_long_again();
        }
        let sleep = seat.waiter.planned_sleep();
        if let Some(until) = sleep {
            state.pollers.fall_asleep(seat, until);
        }
        drop(state);
        let paused = seat.waiter.pause(Some(&seat.interrupter));
        if sleep.is_some() {
            hub.lock()?.pollers.wake_up(seat);
        }
        paused
    }

    fn leave(&mut self, state: &mut State) {
        state.pollers.awake -= 1;
        state.pollers.spare_seats.extend(self.seat.take());
        state.hand_over();
    }
}

impl Drop for Poller<'_> {
    fn drop(&mut self) {
        if let Some(seat) = &self.seat
            && let Ok(mut state) = self.hub.lock()
        {
            // A waker or a destructor may have panicked as this thread was falling asleep.
            state.pollers.wake_up(seat);
            self.leave(&mut state);
        }
    }
}

pub(super) fn start_thread(hub: &Arc<Hub>, state: &mut State) -> Result<(), Error> {
    if state.pollers.has_background || state.is_closed() {
        return Ok(());
    }
    let (hub, seat) = (hub.clone(), state.pollers.take_seat()?);
    let work = move || {
        let poller = Poller { hub: &hub, seat: Some(seat) };
        let mut until_closed = |state: &mut State, _: Option<&Waker>| match state.is_closed() {
            true => Poll::Ready(Ok(())),
            false => Poll::Pending,
        };
        // If a user's waker or destructor panics here, the next future to wait starts another.
        let mut background = hub.holding(|state, ()| {
            state.pollers.has_background = false;
            state.hand_over();
        });
        background.held = Some(());
        let _ = hub.lock().and_then(|state| poller.run(state, Duration::MAX, &mut until_closed));
    };
    if let Err(error) = thread::spawn("cambric-node", Box::new(work)) {
        state.pollers.awake -= 1;
        let code = error.raw_os_error().unwrap_or(0);
        return Err(Error::Device { what: "cannot start a thread to do a node's work", code });
    }
    state.pollers.has_background = true;
    Ok(())
}
