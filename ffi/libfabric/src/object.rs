//! The objects that C holds: how they are handed out, recognised and closed.
//!
//! Each lives in an `Arc`, of which C has one count and every object that depends on it another.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::ops::Deref;
use std::sync::Arc;

use crate::abi::*;
use crate::status::{Errno, Required, Result, count, status};

/// A table whose calls take an object of this type. The calls left out return `-FI_ENOSYS`.
macro_rules! table {
    ($table:ident for $object:ty { $($slot:ident: $function:expr),* $(,)? }) => {{
        #[allow(clippy::needless_update)]
        let table: &'static $table<&'static Held<$object>> =
            &const { $table { $($slot: $function,)* ..$table::NOT_OFFERED } };
        Ptr::to_static(table).cast::<$table>()
    }};
}
pub(crate) use table;

pub(crate) trait Object: Send + Sync + Sized + 'static {
    /// What C sees: a struct that starts with a `fid`.
    type Face: Copy + Default;
    /// The classes that objects of this type have, and no others.
    const CLASSES: &[usize];

    fn class(&self) -> usize {
        Self::CLASSES[0]
    }

    fn bind(_this: &Held<Self>, _other: Ptr<fid>, _flags: u64) -> Result {
        Err(Errno::NOT_OFFERED)
    }

    fn control(_this: &Held<Self>, _command: c_int, _argument: Void) -> Result {
        Err(Errno::NOT_OFFERED)
    }

    /// Takes a table of the caller's functions, for `fi_set_ops`.
    fn set_calls(&self, _name: &str, _calls: Void) -> Result {
        Err(Errno::NOT_OFFERED)
    }

    /// The text for `fi_tostr`.
    fn describe(&self) -> Result<String> {
        Err(Errno::NOT_OFFERED)
    }

    /// Runs before it is dropped. `-FI_EBUSY` leaves it open, and any other error does not.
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
    const CALLS: &'static fi_ops = &fi_ops {
        size: size_of::<fi_ops>(),
        close: close::<T>,
        bind: bind::<T>,
        control: control::<T>,
        ops_open: open_calls,
        tostr: describe::<T>,
        ops_set: set_calls::<T>,
    };

    /// Makes an object C's, until it closes it. This fills in the face's `fid`.
    pub(crate) fn publish(object: T, face: T::Face, context: Void, out: Out<T::Face>) -> Result {
        let out = out.get_mut().required()?;
        *out = Self::give_away(object, face, context);
        Ok(())
    }

    pub(crate) fn give_away(object: T, face: T::Face, context: Void) -> Ptr<T::Face> {
        let head = fid { fclass: object.class(), context, ops: Ptr::to_static(Self::CALLS).cast() };
        let held = Arc::into_raw(Arc::new(Self { face: face.into(), object }));
        // SAFETY: it lasts until it is closed, and starts with its face.
        let face: Ptr<T::Face> = unsafe { Ptr::new(held.cast()) };
        face.cast().put(head);
        face
    }

    /// The object, if `fid` is one of this type and of this provider.
    pub(crate) fn recognise<'a>(fid: Ptr<fid>) -> Option<&'a Self> {
        let head = fid.get()?;
        let calls = head.ops.cast::<fi_ops>().get()?;
        let is_ours = std::ptr::fn_addr_eq(calls.ops_open, Self::CALLS.ops_open);
        fid.cast().get().filter(|_| is_ours && T::CLASSES.contains(&head.fclass))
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

    pub(crate) fn face(&self) -> Ptr<T::Face> {
        // SAFETY: the face lasts as long as the object.
        unsafe { Ptr::new(self.face.get()) }
    }

    pub(crate) fn identity(&self) -> Identity {
        let fid = self.face().cast::<fid>();
        Identity { fid: fid.address(), context: fid.get().map_or(Ptr::NULL, |fid| fid.context) }
    }
}

/// What events name an object by.
#[derive(Clone, Copy)]
pub(crate) struct Identity {
    pub(crate) fid: usize,
    pub(crate) context: Void,
}

impl<T: Object> Deref for Held<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.object
    }
}

fn held<'a, T: Object>(this: Ptr<fid>) -> Result<&'a Held<T>> {
    this.cast().get().required()
}

extern "C" fn close<T: Object>(this: Ptr<fid>) -> c_int {
    status(|| {
        let held = held::<T>(this)?.share();
        if Arc::strong_count(&held) > 2 {
            return Err(Errno::BUSY.because("an object cannot close while another uses it"));
        }
        let outcome = held.close();
        if outcome != Err(Errno::BUSY) {
            // SAFETY: C closes an object once.
            unsafe { Held::take_back(&held) };
        }
        outcome
    })
}

extern "C" fn bind<T: Object>(this: Ptr<fid>, other: Ptr<fid>, flags: u64) -> c_int {
    status(|| T::bind(held(this)?, other, flags))
}

extern "C" fn control<T: Object>(this: Ptr<fid>, command: c_int, argument: Void) -> c_int {
    status(|| T::control(held(this)?, command, argument))
}

/// No object has calls beyond libfabric's. Its address marks an object as this provider's.
#[inline(never)]
extern "C" fn open_calls(_: Ptr<fid>, _: Text, _: u64, _: Ptr<Void>, _: Void) -> c_int {
    -libc::ENOSYS
}

extern "C" fn set_calls<T: Object>(
    this: Ptr<fid>,
    name: Text,
    _flags: u64,
    calls: Void,
    _context: Void,
) -> c_int {
    status(|| held::<T>(this)?.set_calls(&name.text().required()?, calls))
}

extern "C" fn describe<T: Object>(this: Ptr<fid>, buffer: Text, room: usize) -> c_int {
    count(|| Ok(buffer.fill_text(room, &held::<T>(this)?.describe()?))) as c_int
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
