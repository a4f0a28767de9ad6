//! The kernel's monotonic clock, and its entropy.

use cambric_hal::{Error, Instant, Secret};
use rustix::rand::{GetRandomFlags, getrandom};
use rustix::time::{ClockId, clock_gettime};

use crate::memory::file::os_error;

#[inline]
fn read(clock: ClockId) -> Instant {
    let time = clock_gettime(clock);
    Instant::from_nanos(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

#[inline]
pub(crate) fn precise() -> Instant {
    read(ClockId::Monotonic)
}

/// The same clock as of the kernel's last tick, a few milliseconds ago, at a fifth of the cost.
#[inline]
pub(crate) fn coarse() -> Instant {
    read(ClockId::MonotonicCoarse)
}

pub(crate) fn seed() -> Result<u128, Error> {
    let mut bytes = [0; 16];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .map_err(|errno| os_error("the kernel gave no random bytes", errno))?;
    Ok(u128::from_le_bytes(bytes))
}

pub(crate) fn secret() -> Result<Secret, Error> {
    seed().map(|seed| Secret::new((seed as u64).to_le_bytes()))
}
