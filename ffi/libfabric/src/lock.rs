//! Lets one thread at a time into a domain, and wakes those that sleep on it.
//!
//! With `FI_THREAD_SAFE` that is a mutex. With `FI_THREAD_DOMAIN` the caller takes turns by itself,
//! except that an event queue may be read from any thread. There the owner only marks that it is
//! inside and checks for a visitor, with no lock and no fence. The visitor pays for both, by having
//! the kernel put a barrier into every running thread.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::hint::cold_path;
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering, compiler_fence};
use std::sync::{Arc, Mutex, MutexGuard};

use cambric::{Count, Counter, EventQueue, Wait};
use rustix::thread::{MembarrierCommand, membarrier};

use crate::abi::FI_EOTHER;
use crate::state::{Queue, State};
use crate::status::{Errno, Result};
use crate::sync::lock;
use crate::wait::{WaitSet, Waker};

/// Why the owner must take the mutex: always, for now, or because a call has panicked.
const SHARED: u8 = 1;
const VISITED: u8 = 2;
const BROKEN: u8 = 4;

pub(crate) struct DomainLock {
    owner_is_inside: AtomicBool,
    detours: AtomicU8,
    mutex: Mutex<Sleepers>,
    state: UnsafeCell<State>,
}

// SAFETY: the domain is reached only by the owner while no visitor is in, or with the mutex held.
unsafe impl Sync for DomainLock where State: Send {}

impl DomainLock {
    /// Where the kernel has no barrier to offer, every lock is shared.
    pub(crate) fn new(state: State, is_shared: bool) -> Self {
        let is_owned =
            !is_shared && membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok();
        Self {
            owner_is_inside: false.into(),
            detours: if is_owned { 0 } else { SHARED }.into(),
            mutex: Mutex::default(),
            state: state.into(),
        }
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.detours.load(Ordering::Relaxed) & SHARED != 0
    }

    /// Runs a call that the threading model covers.
    pub(crate) fn enter<T>(&self, call: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        let turn = if self.step_in() { None } else { Some(self.begin_turn()?) };
        let result = self.run(call);
        match turn {
            None => self.step_out(),
            Some(turn) => self.end_turn(turn),
        }
        result
    }

    /// As [`enter`](Self::enter), for a whole call from C on a lock that is shared or is not. It
    /// gives nothing if the caller must enter in that way after all.
    #[inline]
    pub(crate) fn try_enter<const IS_SHARED: bool>(
        &self,
        call: impl FnOnce(&mut State) -> Option<isize>,
    ) -> Option<isize> {
        let answer = catch_unwind(AssertUnwindSafe(|| {
            if IS_SHARED {
                let turn = self.is_shared().then(|| self.begin_turn())?.ok()?;
                let answer = self.run(call);
                self.end_turn(turn);
                return answer;
            }
            self.step_in().then_some(())?;
            // SAFETY: the owner is the only thread inside, and no call enters twice.
            let answer = call(unsafe { &mut *self.state.get() });
            self.step_out();
            answer
        }));
        answer.unwrap_or_else(|_| {
            drop(BreaksOnPanic(self));
            Some(Errno(FI_EOTHER).negated())
        })
    }

    /// Says whether the owner is inside, which it is not if it has to take the mutex.
    #[inline]
    fn step_in(&self) -> bool {
        self.owner_is_inside.store(true, Ordering::Relaxed);
        compiler_fence(Ordering::SeqCst);
        self.detours.load(Ordering::Acquire) == 0 || {
            cold_path();
            self.step_out();
            false
        }
    }

    #[inline]
    fn step_out(&self) {
        self.owner_is_inside.store(false, Ordering::Release);
    }

    #[inline(never)]
    fn end_turn(&self, mut sleepers: MutexGuard<'_, Sleepers>) {
        self.run(|state| sleepers.review(state));
    }

    #[inline(never)]
    fn begin_turn(&self) -> Result<MutexGuard<'_, Sleepers>> {
        let turn = lock(&self.mutex);
        self.check().map(|()| turn)
    }

    /// Runs a call from any thread.
    pub(crate) fn visit<T>(
        &self,
        call: impl FnOnce(&mut State, &mut Sleepers) -> Result<T>,
    ) -> Result<T> {
        let mut sleepers = lock(&self.mutex);
        if self.detours.fetch_or(VISITED, Ordering::SeqCst) & SHARED == 0 {
            membarrier(MembarrierCommand::PrivateExpedited)?;
            while self.owner_is_inside.load(Ordering::Acquire) {
                std::thread::yield_now();
            }
        }
        let result = self.check().and_then(|()| {
            self.run(|state| {
                let result = call(state, &mut sleepers);
                sleepers.review(state);
                result
            })
        });
        self.detours.fetch_and(!VISITED, Ordering::Release);
        result
    }

    /// Prepares the owner to sleep, unless what it waits for has come, and says whether it may.
    pub(crate) fn arm(&self, interest: Interest, set: &mut WaitSet) -> Result<bool> {
        let mut sleepers = self.begin_turn()?;
        Ok(self.run(|state| sleepers.arm(state, interest, set)))
    }

    /// Has every sleeper look again, for what the domain knows nothing of.
    pub(crate) fn wake_sleepers(&self) {
        lock(&self.mutex).wake_all();
    }

    fn check(&self) -> Result {
        match self.detours.load(Ordering::Relaxed) & BROKEN {
            0 => Ok(()),
            _ => Err(Errno(FI_EOTHER).because("an earlier call on this domain panicked")),
        }
    }

    #[inline]
    fn run<T>(&self, call: impl FnOnce(&mut State) -> T) -> T {
        let alarm = BreaksOnPanic(self);
        // SAFETY: the caller is the only thread inside, and no call enters twice.
        let result = call(unsafe { &mut *self.state.get() });
        mem::forget(alarm);
        result
    }
}

/// A value that the same lock guards as its domain's state.
pub(crate) struct Guarded<T> {
    lock: Arc<DomainLock>,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only from inside the lock.
unsafe impl<T: Send> Sync for Guarded<T> {}

impl<T> Guarded<T> {
    pub(crate) fn new(lock: Arc<DomainLock>, value: T) -> Self {
        Self { lock, value: value.into() }
    }

    /// Replaces the value with one that is made inside the lock.
    pub(crate) fn renew(&self, make: impl FnOnce() -> T) -> Result {
        self.lock.enter(|_| {
            // SAFETY: the caller is the only thread inside.
            unsafe { *self.value.get() = make() };
            Ok(())
        })
    }

    /// As [`DomainLock::try_enter`].
    #[inline]
    pub(crate) fn try_enter<const IS_SHARED: bool>(
        &self,
        call: impl FnOnce(&T, &mut State) -> Option<isize>,
    ) -> Option<isize> {
        self.lock.try_enter::<IS_SHARED>(
            // SAFETY: the caller is the only thread inside.
            |state| call(unsafe { &*self.value.get() }, state),
        )
    }
}

/// A panic may leave the domain half changed, so nothing enters after one.
struct BreaksOnPanic<'a>(&'a DomainLock);

impl Drop for BreaksOnPanic<'_> {
    fn drop(&mut self) {
        self.0.detours.fetch_or(BROKEN, Ordering::SeqCst);
        self.0.step_out();
    }
}

/// What a sleeper waits for.
pub(crate) enum Interest {
    Completion(Arc<Queue>),
    Change(Counter, Count),
    Event(EventQueue),
    /// Only that the domain needs a poll.
    Work,
}

impl Interest {
    fn has_come(&self, core: &cambric::Domain) -> bool {
        match *self {
            Self::Completion(ref queue) => !queue.is_empty(core),
            Self::Change(counter, seen) => core.count(counter) != Ok(seen),
            Self::Event(queue) => core.has_event(queue) != Ok(false),
            Self::Work => false,
        }
    }
}

struct Sleeper {
    waker: Waker,
    interest: Interest,
    until: Wait,
}

/// The threads that sleep on one domain.
#[derive(Default)]
pub(crate) struct Sleepers(Vec<Sleeper>);

impl Sleepers {
    /// Says whether the caller may sleep.
    pub(crate) fn arm(&mut self, state: &mut State, interest: Interest, set: &mut WaitSet) -> bool {
        state.core.poll();
        let (wait, waker, core) = (state.prepare_wait(), set.waker(), &state.core);
        self.0.retain(|sleeper| !sleeper.waker.is_same(&waker));
        self.wake_those_due(core, wait);
        let (Wait::Until(time), false) = (wait, interest.has_come(core)) else { return false };
        set.watch(core.wait_descriptors());
        set.shorten(time.since(core.now()));
        self.0.push(Sleeper { waker, interest, until: wait });
        true
    }

    /// Another thread's call may have finished a sleeper's work, or disarmed the devices.
    #[inline]
    fn review(&mut self, state: &mut State) {
        if !self.0.is_empty() {
            self.0.retain(|sleeper| sleeper.waker.is_awaited());
            let wait = if self.0.is_empty() { Wait::Ready } else { state.prepare_wait() };
            self.wake_those_due(&state.core, wait);
        }
    }

    fn wake_those_due(&mut self, core: &cambric::Domain, wait: Wait) {
        let is_due = |sleeper: &mut Sleeper| {
            wait < sleeper.until || sleeper.interest.has_come(core) || !sleeper.waker.is_awaited()
        };
        self.0.extract_if(.., is_due).for_each(|sleeper| sleeper.waker.wake());
    }

    fn wake_all(&mut self) {
        self.0.drain(..).for_each(|sleeper| sleeper.waker.wake());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::status::status;

    #[test]
    fn a_panic_is_an_error_and_shuts_every_thread_out() {
        type Call = fn(&DomainLock, fn()) -> Result;
        let enter: Call = |lock, call| {
            lock.enter(|_| {
                call();
                Ok(())
            })
        };
        let visit: Call = |lock, call| {
            lock.visit(|_, _| {
                call();
                Ok(())
            })
        };
        let try_enter: Call = |lock, call| {
            let call = |_: &mut State| {
                call();
                Some(0)
            };
            let answer = match lock.is_shared() {
                true => lock.try_enter::<true>(call),
                false => lock.try_enter::<false>(call),
            };
            answer.filter(|&it| it == 0).map(drop).ok_or(Errno(FI_EOTHER))
        };
        let ways = [enter, visit, try_enter].into_iter();
        for (is_shared, fatal) in ways.flat_map(|way| [(false, way), (true, way)]) {
            let lock = DomainLock::new(State::new(&cambric::Limits::SMALL).unwrap(), is_shared);
            assert_eq!(status(|| fatal(&lock, || ())), 0);
            assert_eq!(status(|| fatal(&lock, || panic!("on purpose"))), -FI_EOTHER);
            let is_refused = |call: Call| call(&lock, || unreachable!()) == Err(Errno(FI_EOTHER));
            assert!(is_refused(enter) && is_refused(try_enter));
            assert!(std::thread::scope(|scope| scope.spawn(|| is_refused(visit)).join().unwrap()));
        }
    }
}
