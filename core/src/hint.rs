//! Tells the compiler which way a test goes. Without that it takes each of a row of checks for an
//! even chance, and lays out what follows them as rare.

use core::hint::cold_path;

#[inline]
pub(crate) fn likely(condition: bool) -> bool {
    if !condition {
        cold_path();
    }
    condition
}

/// Marks the branch that gives this value as seldom taken.
#[inline]
pub(crate) fn rarely<T>(value: T) -> T {
    cold_path();
    value
}
