//! Lets one thread at a time into a domain.
//!
//! With `FI_THREAD_SAFE` that is a mutex. With `FI_THREAD_DOMAIN` the caller takes turns by itself,
//! except that an event queue may be read from any thread. There the owner only marks that it is
//! inside and checks for a visitor, with no lock and no fence. The visitor pays for both, by having
//! the kernel put a barrier into every running thread.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::mem;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering, compiler_fence};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::thread::{MembarrierCommand, membarrier};

use crate::abi::FI_EOTHER;
use crate::status::{Errno, Result};
use crate::wait::{Interest, Nap, Sleepers};

/// Why the owner must take the mutex: always, for now, or because a call has panicked.
const SHARED: u8 = 1;
const VISITED: u8 = 2;
const BROKEN: u8 = 4;

pub(crate) struct Gate {
    owner_is_inside: AtomicBool,
    detours: AtomicU8,
    mutex: Mutex<Sleepers>,
    core: UnsafeCell<cambric::Domain>,
}

// SAFETY: the domain is reached only by the owner while no visitor is in, or with the mutex held.
unsafe impl Sync for Gate where cambric::Domain: Send {}

/// Locks a mutex whose data a panic cannot leave unsafe to use.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Gate {
    /// Where the kernel has no barrier to offer, every gate is shared.
    pub(crate) fn new(core: cambric::Domain, is_shared: bool) -> Self {
        let is_owned =
            !is_shared && membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok();
        Self {
            owner_is_inside: false.into(),
            detours: if is_owned { 0 } else { SHARED }.into(),
            mutex: Mutex::default(),
            core: core.into(),
        }
    }

    /// Runs a call that the threading model covers.
    #[inline(always)]
    pub(crate) fn enter<T>(
        &self,
        call: impl FnOnce(&mut cambric::Domain) -> Result<T>,
    ) -> Result<T> {
        self.owner_is_inside.store(true, Ordering::Relaxed);
        compiler_fence(Ordering::SeqCst);
        let turn = match self.detours.load(Ordering::Acquire) {
            0 => None,
            _ => Some(self.begin_turn()?),
        };
        let result = self.run(call);
        match turn {
            None => self.owner_is_inside.store(false, Ordering::Release),
            Some(turn) => self.end_turn(turn),
        }
        result
    }

    #[cold]
    #[inline(never)]
    fn end_turn(&self, mut sleepers: MutexGuard<'_, Sleepers>) {
        self.run(|core| sleepers.review(core));
    }

    #[cold]
    #[inline(never)]
    fn begin_turn(&self) -> Result<MutexGuard<'_, Sleepers>> {
        self.owner_is_inside.store(false, Ordering::Release);
        let turn = lock(&self.mutex);
        self.check().map(|()| turn)
    }

    /// Runs a call from any thread.
    pub(crate) fn visit<T>(
        &self,
        call: impl FnOnce(&mut cambric::Domain, &mut Sleepers) -> Result<T>,
    ) -> Result<T> {
        let mut sleepers = lock(&self.mutex);
        if self.detours.fetch_or(VISITED, Ordering::SeqCst) & SHARED == 0 {
            membarrier(MembarrierCommand::PrivateExpedited)?;
            while self.owner_is_inside.load(Ordering::Acquire) {
                std::thread::yield_now();
            }
        }
        let result = self.check().and_then(|()| {
            self.run(|core| {
                let result = call(core, &mut sleepers);
                sleepers.review(core);
                result
            })
        });
        self.detours.fetch_and(!VISITED, Ordering::Release);
        result
    }

    /// Prepares the owner to sleep, unless what it waits for has come, and says whether it may.
    pub(crate) fn arm(&self, interest: Interest, nap: &mut Nap) -> Result<bool> {
        let mut sleepers = self.begin_turn()?;
        Ok(self.run(|core| sleepers.arm(core, interest, nap)))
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

    #[inline(always)]
    fn run<T>(&self, call: impl FnOnce(&mut cambric::Domain) -> T) -> T {
        let alarm = BreaksOnPanic(self);
        // SAFETY: the caller is the only thread inside, and no call enters twice.
        let result = call(unsafe { &mut *self.core.get() });
        mem::forget(alarm);
        result
    }
}

/// A panic may leave the domain half changed, so nothing enters after one.
struct BreaksOnPanic<'a>(&'a Gate);

impl Drop for BreaksOnPanic<'_> {
    fn drop(&mut self) {
        self.0.detours.fetch_or(BROKEN, Ordering::SeqCst);
        self.0.owner_is_inside.store(false, Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::status::status;

    #[test]
    fn a_panic_is_an_error_and_shuts_every_thread_out() {
        type Call = fn(&Gate, fn()) -> Result;
        let enter: Call = |gate, call| {
            gate.enter(|_| {
                call();
                Ok(())
            })
        };
        let visit: Call = |gate, call| {
            gate.visit(|_, _| {
                call();
                Ok(())
            })
        };
        for (is_shared, fatal) in [(false, enter), (true, enter), (false, visit), (true, visit)] {
            let gate = Gate::new(cambric::Domain::new().unwrap(), is_shared);
            assert_eq!(status(|| fatal(&gate, || ())), 0);
            assert_eq!(status(|| fatal(&gate, || panic!("on purpose"))), -FI_EOTHER);
            let is_refused = |call: Call| call(&gate, || unreachable!()) == Err(Errno(FI_EOTHER));
            assert!(is_refused(enter));
            assert!(std::thread::scope(|scope| scope.spawn(|| is_refused(visit)).join().unwrap()));
        }
    }
}
