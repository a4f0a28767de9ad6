//! Tells the compiler which way a test goes. Without that it takes each of a row of checks for an
//! even chance, and lays out what follows them as rare.

use core::hint::cold_path;

#[inline(always)]
pub(crate) fn likely(condition: bool) -> bool {
    if !condition {
        cold_path();
    }
    condition
}

/// Marks the branch that gives this value as seldom taken.
#[inline(always)]
pub(crate) fn rarely<T>(value: T) -> T {
    cold_path();
    value
}

/// Starts to fetch bytes into the cache, where the processor cannot foresee that they are wanted.
#[inline]
#[allow(unsafe_code)]
pub(crate) fn prefetch(_lines: cambric_hal::View<'_>) {
    #[cfg(all(target_arch = "x86_64", target_feature = "sse"))]
    for eight_lines in 0.._lines.len().div_ceil(512) {
        use core::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        for at in (0..512).step_by(64) {
            let line = _lines.start().as_ptr().wrapping_add(512 * eight_lines + at);
            // SAFETY: a prefetch reads nothing.
            unsafe { _mm_prefetch::<_MM_HINT_T0>(line.cast()) };
        }
    }
}
