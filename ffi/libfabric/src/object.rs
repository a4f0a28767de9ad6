//! The objects that C holds: how they are handed out, recognised and closed.
//!
//! Each lives in an `Arc`, of which C has one count and every object that depends on it another.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ffi::{c_char, c_int};
use std::ops::Deref;
use std::sync::Arc;

use crate::abi::*;
use crate::status::{Errno, Required, Result, count, status};

/// A table with these calls. The rest return `-FI_ENOSYS`.
macro_rules! table {
    ($table:ident { $($place:ident: $function:expr),* $(,)? }) => {
        const {
            #[allow(clippy::needless_update)]
            Ptr::to_static(&$table { $($place: Call($function as *const ()),)* ..$table::NOT_OFFERED })
        }
    };
}
pub(crate) use table;

pub(crate) trait Object: Send + Sync + Sized + 'static {
    /// What C sees: one of the `fid` structs.
    type Face: Copy;
    const CLASS: usize;

    /// The face, with the tables of this kind of object.
    fn face(&self, fid: fid) -> Self::Face;

    fn bind(_this: &Held<Self>, _other: Ptr<fid>, _flags: u64) -> Result {
        Err(Errno::NOT_OFFERED)
    }

    fn control(_this: &Held<Self>, _command: c_int, _argument: Ptr<u8>) -> Result {
        Err(Errno::NOT_OFFERED)
    }

    /// The text for `fi_tostr`.
    fn describe(&self) -> Result<String> {
        Err(Errno::NOT_OFFERED)
    }

    /// Runs before it is dropped. An error leaves it open.
    fn close(&self) -> Result {
        Ok(())
    }
}

/// An object behind its face.
#[repr(C)]
pub(crate) struct Held<T: Object> {
    /// C writes to it too.
    face: UnsafeCell<T::Face>,
    object: T,
}

// SAFETY: a face is numbers and pointers to tables. It changes only while its object is set up.
unsafe impl<T: Object> Send for Held<T> {}
// SAFETY: as above.
unsafe impl<T: Object> Sync for Held<T> {}

impl<T: Object> Held<T> {
    const CALLS: Ptr<fi_ops> = table!(fi_ops {
        close: close::<T>,
        bind: bind::<T>,
        control: control::<T>,
        tostr: describe::<T>,
    });

    /// Makes an object C's, until it closes it.
    pub(crate) fn publish(object: T, context: usize, out: Ptr<Ptr<fid>>) -> Result {
        let out = out.get_mut().required()?;
        *out = Self::give_away(object, context);
        Ok(())
    }

    pub(crate) fn give_away(object: T, context: usize) -> Ptr<fid> {
        let face = object.face(fid { fclass: T::CLASS, context, ops: Self::CALLS }).into();
        // SAFETY: it lasts until it is closed, and every face starts with its `fid`.
        unsafe { Ptr::new(Arc::into_raw(Arc::new(Self { face, object })).cast()) }
    }

    /// The object, if `fid` is one of this kind and of this provider.
    pub(crate) fn recognise<'a>(fid: Ptr<fid>) -> Option<&'a Self> {
        let head = fid.get()?;
        let is_ours = head.ops.get()?.ops_set.0 == fi_ops::NOT_OFFERED.ops_set.0;
        fid.cast().get().filter(|_| is_ours && head.fclass == T::CLASS)
    }

    /// A count that keeps it from being closed.
    pub(crate) fn share(&self) -> Arc<Self> {
        // SAFETY: every `Held` is made in an `Arc`, which `self` shows to be alive.
        unsafe {
            Arc::increment_strong_count(self);
            Arc::from_raw(self)
        }
    }

    /// Ends C's hold on it.
    ///
    /// # Safety
    /// C still has its count, and `this` is another.
    pub(crate) unsafe fn take_back(this: &Arc<Self>) {
        // SAFETY: the caller vouches for the count.
        unsafe { Arc::decrement_strong_count(Arc::as_ptr(this)) }
    }

    pub(crate) fn seen(&self) -> Ptr<T::Face> {
        // SAFETY: the face lasts as long as the object.
        unsafe { Ptr::new(self.face.get()) }
    }

    /// Its address and its context, by which events name it.
    pub(crate) fn identity(&self) -> (usize, usize) {
        let fid = self.seen().cast::<fid>();
        (fid.raw().expose_provenance(), fid.get().map_or(0, |fid| fid.context))
    }
}

impl<T: Object> Deref for Held<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.object
    }
}

extern "C" fn close<T: Object>(this: Ptr<Held<T>>) -> c_int {
    status(|| {
        let held = this.get().required()?.share();
        if Arc::strong_count(&held) > 2 {
            return Err(Errno(libc::EBUSY).because("an object cannot close while another uses it"));
        }
        held.close()?;
        // SAFETY: C closes an object once.
        unsafe { Held::take_back(&held) };
        Ok(())
    })
}

extern "C" fn bind<T: Object>(this: &Held<T>, other: Ptr<fid>, flags: u64) -> c_int {
    status(|| T::bind(this, other, flags))
}

extern "C" fn control<T: Object>(this: &Held<T>, command: c_int, argument: Ptr<u8>) -> c_int {
    status(|| T::control(this, command, argument))
}

extern "C" fn describe<T: Object>(this: &Held<T>, buffer: Ptr<c_char>, room: usize) -> c_int {
    count(|| Ok(buffer.fill_text(room, &this.describe()?))) as c_int
}

/// Lends C the bytes, which must stay in place for as long as libfabric says that it may use them.
pub(crate) fn lend<T>(items: &[T]) -> Ptr<T> {
    // SAFETY: the provider only stores the result for C.
    unsafe { Ptr::new(items.as_ptr()) }
}

/// As [`lend`], for bytes that are written through the result.
pub(crate) fn lend_mut<T>(items: &mut [T]) -> Ptr<T> {
    // SAFETY: the provider uses the result only while it has the items.
    unsafe { Ptr::new(items.as_mut_ptr()) }
}
