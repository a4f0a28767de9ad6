//! Cookies show that a dialler receives at its address, and cost the listener no state.
//!
//! One is a keyed hash of the dialler's path and nonce and of the time. Its low bits count the
//! admissions so far, by which a second use shows.

use cambric_hal::{Address, Instant, Keyed, Path};
use zerocopy::IntoBytes;

/// A cookie is good for one or two periods of 2³³ ns, which is 8.6 s.
const PERIOD_BITS: u32 = 33;
const COUNT_MASK: u64 = (1 << 24) - 1;
/// How many admissions are remembered.
const REMEMBERED: usize = 32;

/// Whether a cookie has admitted its dialler before.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Use {
    First,
    Again,
    /// Too many were admitted since it was issued.
    Unknown,
}

pub(super) struct Cookies {
    hasher: Keyed,
    admissions: u64,
    /// The high halves of the nonces that were admitted last.
    recent: [u32; REMEMBERED],
}

impl Cookies {
    pub(super) fn new(hasher: Keyed) -> Self {
        Self { hasher, admissions: 0, recent: [0; REMEMBERED] }
    }

    fn make(&self, from: &Path, nonce: u64, period: u64, count: u64) -> u64 {
        let mut hasher = self.hasher;
        hasher.write(Address::new(*from).as_bytes());
        hasher.hash([nonce, period, count & COUNT_MASK].as_bytes()) & !COUNT_MASK
            | 1 << 63
            | count & COUNT_MASK
    }

    pub(super) fn issue(&self, from: &Path, nonce: u64, now: Instant) -> u64 {
        self.make(from, nonce, now.as_nanos() >> PERIOD_BITS, self.admissions)
    }

    pub(super) fn is_fresh(&self, cookie: u64, from: &Path, nonce: u64, now: Instant) -> bool {
        let period = now.as_nanos() >> PERIOD_BITS;
        (0..2).any(|age| self.make(from, nonce, period.wrapping_sub(age), cookie) == cookie)
    }

    pub(super) fn use_of(&self, cookie: u64, nonce: u64) -> Use {
        if self.recent.contains(&mark(nonce)) {
            Use::Again
        } else if self.admissions.wrapping_sub(cookie) & COUNT_MASK <= REMEMBERED as u64 {
            Use::First
        } else {
            Use::Unknown
        }
    }

    pub(super) fn note_admission(&mut self, nonce: u64) {
        self.recent[self.admissions as usize % REMEMBERED] = mark(nonce);
        self.admissions += 1;
    }
}

fn mark(nonce: u64) -> u32 {
    ((nonce >> 32) as u32).max(1)
}
