//! The time-stamp counter as a clock, and the local APIC's timer as an alarm.

use core::arch::x86_64::_rdtsc;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cambric_core::Instant;

use crate::machine::{self, TIMER_COUNT, TIMER_DIVIDER, TIMER_START, TIMER_VECTOR};

/// Undivided, the timer of QEMU and KVM counts nanoseconds.
const UNDIVIDED: u32 = 0b1011;
const CALIBRATION_NANOS: u32 = 10_000_000;

static START: AtomicU64 = AtomicU64::new(0);
/// In units of 2⁻³².
static NANOS_PER_CYCLE: AtomicU64 = AtomicU64::new(0);

fn cycles() -> u64 {
    // SAFETY: every x86-64 processor has the instruction.
    unsafe { _rdtsc() }
}

/// Both counters at one moment: the tightest of a few tries, as the host may pause us in any.
fn sample() -> (u64, u32) {
    let tries = (0..16).map(|_| (cycles(), TIMER_COUNT.read(), cycles()));
    let tightest = tries.min_by_key(|(before, _, after)| after - before);
    tightest.map(|(before, count, _)| (before, count)).unwrap_or_default()
}

pub fn calibrate() {
    TIMER_DIVIDER.write(UNDIVIDED);
    TIMER_VECTOR.write(machine::WAKE);
    loop {
        TIMER_START.write(u32::MAX);
        let (start, first) = sample();
        while TIMER_COUNT.read() > first.saturating_sub(CALIBRATION_NANOS) {}
        // The timer stops at zero, if the host has paused us for that long.
        if let (end, last @ 1..) = sample() {
            START.store(start, Relaxed);
            return NANOS_PER_CYCLE.store((u64::from(first - last) << 32) / (end - start), Relaxed);
        }
    }
}

pub fn now() -> Instant {
    let cycles = u128::from(cycles() - START.load(Relaxed));
    Instant::from_nanos(((cycles * u128::from(NANOS_PER_CYCLE.load(Relaxed))) >> 32) as u64)
}

/// Halts until an interrupt or `deadline`, and for 4 seconds at most.
pub fn sleep(deadline: Instant) {
    TIMER_START.write(deadline.since(now()).as_nanos().clamp(1, u32::MAX.into()) as u32);
    machine::halt();
}
