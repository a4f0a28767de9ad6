//! Tells a forked child from the process that made an object, without a system call.
//!
//! A process id would not do: ids repeat, at once in a new PID namespace.

use core::mem::ManuallyDrop;
use core::ops::{Deref, DerefMut};
use core::ptr;
use core::sync::atomic::{AtomicPtr, AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

/// How many forks lie between the first process and this one.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// The process that something was made in.
#[derive(Clone, Copy, Debug)]
pub struct Origin(u32);

impl Origin {
    /// This process.
    pub fn here() -> Self {
        extern "C" fn in_child() {
            GENERATION.fetch_add(1, Ordering::Relaxed);
        }
        static HOOK: Once = Once::new();
        // SAFETY: the handler only changes an atomic.
        HOOK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        Self(GENERATION.load(Ordering::Relaxed))
    }

    /// The count of forks itself, for code that cannot name this type.
    pub fn forks(self) -> &'static AtomicU32 {
        &GENERATION
    }

    /// Whether this is a child of that process. It must then leave alone what it inherited.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != GENERATION.load(Ordering::Relaxed)
    }
}

/// A static that starts empty in each process. A child could find its parent's locked for ever.
pub(crate) struct PerProcess<T>(AtomicPtr<(Origin, Mutex<T>)>);

impl<T: Default + Send + 'static> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'static, T> {
        loop {
            let latest = self.0.load(Ordering::Acquire);
            // SAFETY: it is null, or was leaked below.
            if let Some((origin, value)) = unsafe { latest.as_ref() }
                && !origin.is_inherited()
            {
                return value.lock().unwrap_or_else(PoisonError::into_inner);
            }
            let fresh = Box::into_raw(Box::new((Origin::here(), Mutex::default())));
            if self.0.compare_exchange(latest, fresh, Ordering::Release, Ordering::Relaxed).is_err()
            {
                // SAFETY: no other thread has seen it.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}

/// A value that only the process which made it drops. In a child, its addresses may be another's.
pub(super) struct Local<T> {
    value: ManuallyDrop<T>,
    origin: Origin,
}

impl<T> Local<T> {
    pub(super) fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), origin: Origin::here() }
    }
}

impl<T> Deref for Local<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for Local<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T> Drop for Local<T> {
    fn drop(&mut self) {
        if !self.origin.is_inherited() {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_finds_a_static_empty_and_unlocked() {
        static COUNT: PerProcess<i32> = PerProcess::new();
        let mut held = COUNT.lock();
        *held = 7;
        let mut status = -1;
        // SAFETY: the child only takes the lock, and ends within its alarm.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::alarm(10);
                libc::_exit(*COUNT.lock());
            }
            libc::waitpid(child, &mut status, 0);
        }
        drop(held);
        assert_eq!((status, *COUNT.lock()), (0, 7));
    }
}
