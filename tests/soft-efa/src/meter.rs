//! What hardware charges for. Each is counted, and can be made slow or made to fail.
//!
//! `SOFT_EFA_REGISTRATIONS_DELAY` adds so many microseconds to each registration, and
//! `SOFT_EFA_REGISTRATIONS_LIMIT` lets only so many succeed. The other [`Charge`]s have the same
//! two variables.

use std::ffi::c_int;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use crate::settings::number;

#[derive(Clone, Copy)]
pub(crate) enum Charge {
    /// Memory regions that were ever made.
    Registrations,
    /// Address handles that were ever made.
    Handles,
    /// Rings of a send doorbell. Stores that come between two looks by the card count as one.
    Doorbells,
    /// Bytes in the pages of the regions that exist now.
    Locked,
    /// Queue pairs of the low-latency class that were ever asked for.
    FastPairs,
    /// Immediates that have arrived and used up no receive.
    UnsolicitedWrites,
}

const NAMES: [&str; 6] =
    ["REGISTRATIONS", "HANDLES", "DOORBELLS", "LOCKED", "FAST_PAIRS", "UNSOLICITED_WRITES"];

struct Meter {
    count: AtomicU64,
    delay: Duration,
    limit: u64,
}

static METERS: LazyLock<[Meter; NAMES.len()]> = LazyLock::new(|| {
    NAMES.map(|name| Meter {
        count: AtomicU64::new(0),
        delay: Duration::from_micros(number(&format!("{name}_DELAY"), 0, 0..=10_000_000)),
        limit: number(&format!("{name}_LIMIT"), u64::MAX, 0..=u64::MAX),
    })
});

impl Charge {
    /// Takes the time and counts `amount`, or fails as a card that has run out does.
    pub(crate) fn pay(self, amount: u64) -> Result<(), c_int> {
        let meter = &METERS[self as usize];
        if !meter.delay.is_zero() {
            thread::sleep(meter.delay);
        }
        let add = |count: u64| count.checked_add(amount).filter(|&sum| sum <= meter.limit);
        meter.count.fetch_update(SeqCst, SeqCst, add).map(drop).or(Err(libc::ENOMEM))
    }

    pub(crate) fn refund(self, amount: u64) {
        METERS[self as usize].count.fetch_sub(amount, SeqCst);
    }
}

/// The count of the charge with this name, in any case.
pub(crate) fn count(name: &str) -> Option<u64> {
    let at = NAMES.iter().position(|known| known.eq_ignore_ascii_case(name))?;
    Some(METERS[at].count.load(SeqCst))
}
