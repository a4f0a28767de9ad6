//! What a node's handles share: its state behind a lock, and the ways to wait on it.

use std::future::poll_fn;
use std::mem;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, Waker};
use std::time::Duration;

use cambric_core::Error;

use super::driver::Deferred;
use super::pollers::{self, Poller};
use super::state::State;
use crate::memory::fork;

/// Operations that may start before one lets the executor run other tasks.
const STREAK: u32 = 128;

pub(super) struct Hub {
    state: Mutex<State>,
    started: AtomicU32,
    origin: fork::Origin,
}

impl Hub {
    pub(super) fn new(state: State) -> Self {
        Self { state: state.into(), started: 1.into(), origin: fork::Origin::here() }
    }

    /// Whether a panic has come from under the lock.
    pub(super) fn is_poisoned(&self) -> bool {
        self.state.is_poisoned()
    }

    #[inline]
    pub(super) fn lock(&self) -> Result<Locked<'_>, Error> {
        // In a forked child, the lock may be held by a thread that is not there.
        if self.origin.is_inherited() {
            return Err(Error::Unsupported("a node of the parent process"));
        }
        // A caller's closure that panics does so between the engine's calls.
        Ok(Locked(Some(self.state.lock().unwrap_or_else(PoisonError::into_inner))))
    }

    /// Polls `step` under the lock, and sees to it that somebody does the node's work meanwhile.
    pub(super) fn wait<T>(
        self: &Arc<Self>,
        mut step: impl FnMut(&mut State, &Waker) -> Poll<Result<T, Error>>,
    ) -> impl Future<Output = Result<T, Error>> {
        poll_fn(move |context| {
            let mut state = self.lock()?;
            let result = step(&mut state, context.waker());
            if result.is_pending() {
                self.see_to_progress(&mut state)?;
            }
            result
        })
    }

    /// A future has to wait, so somebody must do the node's work.
    #[inline]
    pub(super) fn see_to_progress(self: &Arc<Self>, state: &mut State) -> Result<(), Error> {
        if state.pollers.is_empty() { pollers::start_thread(self, state) } else { Ok(()) }
    }

    /// Repeats `step` under the lock, doing the node's work on this thread in between. It is given
    /// a waker once the wait is no longer a short one.
    #[inline]
    pub(super) fn block<T>(
        &self,
        mut state: Locked<'_>,
        timeout: Duration,
        mut step: impl FnMut(&mut State, Option<&Waker>) -> Poll<Result<T, Error>>,
    ) -> Result<T, Error> {
        match step(&mut state, None) {
            Poll::Ready(result) => result,
            Poll::Pending => Poller::join(self, &mut state)?.run(state, timeout, &mut step),
        }
    }

    /// Whether to let other tasks run, which a task whose operations end at once never would.
    #[inline]
    pub(super) fn is_turn_over(&self) -> bool {
        // A count that is lost in a race does no harm.
        let started = self.started.load(Ordering::Relaxed);
        self.started.store(started.wrapping_add(1), Ordering::Relaxed);
        started.is_multiple_of(STREAK)
    }

    /// Yields if [the turn is over](Self::is_turn_over).
    pub(super) fn take_turns(&self) -> impl Future<Output = ()> {
        let mut yields = self.is_turn_over();
        poll_fn(move |context| {
            if !mem::take(&mut yields) {
                return Poll::Ready(());
            }
            context.waker().wake_by_ref();
            Poll::Pending
        })
    }

    /// A place for something that `undo` must be told of if its holder is dropped.
    pub(super) fn holding<T, F: FnMut(&mut State, T)>(&self, undo: F) -> Holding<'_, T, F> {
        Holding { hub: self, held: None, undo }
    }
}

pub(super) struct Holding<'a, T, F: FnMut(&mut State, T)> {
    hub: &'a Hub,
    pub(super) held: Option<T>,
    undo: F,
}

impl<T, F: FnMut(&mut State, T)> Drop for Holding<'_, T, F> {
    #[inline]
    fn drop(&mut self) {
        if let Some(held) = self.held.take()
            && let Ok(mut state) = self.hub.lock()
        {
            (self.undo)(&mut state, held);
        }
    }
}

/// The state, locked. Releasing it passes on what any use of the domain has brought about.
pub(super) struct Locked<'a>(Option<MutexGuard<'a, State>>);

impl Deref for Locked<'_> {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        self.0.as_ref().expect("it is held until dropped")
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut State {
        self.0.as_mut().expect("it is held until dropped")
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(state) = self.0.take() {
            release(state);
        }
    }
}

#[inline(never)]
fn release(mut state: MutexGuard<'_, State>) {
    if state.driver.is_used {
        if state.has_news() || state.pollers.has_sleepers_to_rouse() {
            return pass_on_and_release(state);
        }
        state.driver.is_used = false;
        state.pollers.is_stirred = true;
    }
    if !state.driver.deferred.is_empty() {
        release_and_wake(state);
    }
}

#[inline(never)]
fn pass_on_and_release(mut guard: MutexGuard<'_, State>) {
    let state = &mut *guard;
    state.collect();
    state.driver.is_used = false;
    state.pollers.rouse(&mut state.driver.deferred);
    release(guard);
}

#[inline(never)]
fn release_and_wake(mut state: MutexGuard<'_, State>) {
    let deferred = &mut state.driver.deferred;
    let last = deferred.wakers.pop();
    if deferred.is_empty() {
        drop(state)
    } else {
        release_and_wake_all(state)
    }
    if let Some(waker) = last {
        waker.wake();
    }
}

#[inline(never)]
fn release_and_wake_all(mut state: MutexGuard<'_, State>) {
    let deferred = &mut state.driver.deferred;
    // The lists are taken only when they are long, so that a few wakes allocate nothing.
    let (buffer, waker) = (deferred.buffers.pop(), deferred.wakers.pop());
    let Deferred { wakers, buffers } =
        if deferred.is_empty() { <_>::default() } else { mem::take(deferred) };
    drop(state);
    drop((buffers, buffer));
    wakers.into_iter().chain(waker).for_each(Waker::wake);
}
