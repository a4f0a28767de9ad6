//! A pointer that is destroyed when dropped.

use core::ffi::c_int;
use core::fmt;
use core::ptr::NonNull;

use super::Origin;

/// A libibverbs object and the call that destroys it.
pub(super) struct Owned<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    origin: Origin,
}

// SAFETY: libibverbs objects may be used from any thread, and from several at once.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// # Safety
    /// `object` is live, nothing else destroys it, and `destroy` is the call that does.
    pub(super) unsafe fn new(
        object: NonNull<T>,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> Self {
        Self { object, destroy, origin: Origin::here() }
    }

    #[inline]
    pub(super) fn raw(&self) -> *mut T {
        self.object.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            return;
        }
        // SAFETY: the object is live and is not used again.
        let status = unsafe { (self.destroy)(self.raw()) };
        if status != 0 {
            log::error!("destroying {} failed with code {status}", core::any::type_name::<T>());
        }
    }
}

impl<T> fmt::Debug for Owned<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.object.fmt(f)
    }
}
