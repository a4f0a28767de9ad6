//! Two ways to copy a payload into the pool, and the choice between them.
//!
//! Between cores that share a cache, ordinary stores are fastest. Between dies or sockets each of
//! them must first take its line back from the reader, and streaming stores, which go straight to
//! memory, are nearly twice as fast. Threads move, and a virtual machine hides where its cores
//! are, so each link times both now and then.
#![allow(unsafe_code)]

use std::time::Instant;

use cambric_hal::{View, ViewMut};

/// How far ahead lines are fetched from the other core, so that many are on their way at once.
#[cfg(target_arch = "x86_64")]
const AHEAD: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stores {
    Cached,
    Streaming,
}

/// Copies as much of `source` as fits. The bytes are visible before any later store.
#[inline(always)]
pub(super) fn copy(mut target: ViewMut<'_>, source: View<'_>, stores: Stores) {
    let streamed =
        if stores == Stores::Streaming { stream_lines(target.reborrow(), source) } else { 0 };
    target.skip(streamed).copy_from(source.skip(streamed));
}

/// Streams whole lines from the front, where the processor can, and returns how many bytes.
#[cfg(target_arch = "x86_64")]
#[inline(never)]
fn stream_lines(target: ViewMut<'_>, source: View<'_>) -> usize {
    let (to, from) = (target.start().as_ptr(), source.start().as_ptr());
    if !is_x86_feature_detected!("avx") || !to.addr().is_multiple_of(64) {
        return 0;
    }
    let len = target.len().min(source.len()) / 64 * 64;
    // SAFETY: both views hold `len` bytes, and the other conditions were just checked.
    unsafe { stream_avx(to, from, len) };
    len
}

#[cfg(not(target_arch = "x86_64"))]
fn stream_lines(_: ViewMut<'_>, _: View<'_>) -> usize {
    0
}

/// # Safety
/// The processor has AVX, both ranges hold `len` bytes, and `to` and `len` are multiples of 64.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn stream_avx(to: *mut u8, from: *const u8, len: usize) {
    use std::arch::x86_64::{_mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};
    // SAFETY: every access is below `len`, and the fence follows the streaming stores.
    unsafe {
        for at in (0..len).step_by(32) {
            _mm256_stream_si256(to.add(at).cast(), _mm256_loadu_si256(from.add(at).cast()));
        }
        _mm_sfence();
    }
}

/// Starts to fetch the front of a packet, so that its header and payload arrive together.
#[cfg(target_arch = "x86_64")]
#[inline]
pub(super) fn prefetch(packet: View<'_>) {
    for at in (0..packet.len().min(AHEAD) + 63).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 processor has the instruction, and it never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(packet.skip(at).start().as_ptr().cast()) };
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub(super) fn prefetch(_: View<'_>) {}

/// Starts to take a line from the other core, to write it.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(super) fn claim(line: ViewMut<'_>) {
    // SAFETY: the instruction never faults, and an x86-64 processor that lacks it ignores it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) line.start().as_ptr(), options(nostack, readonly, preserves_flags));
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub(super) fn claim(_: ViewMut<'_>) {}

/// Packets are timed this many bytes at once: enough to go round a peer's share of the pool.
const LAP: usize = 1 << 20;
/// A method is judged by the better of the last two laps of a run, which ignores one interruption
/// and the cost of changing over. A trial is this many laps.
const TRIAL_LAPS: u32 = 3;
/// The laps between trials, once the answer has stopped changing.
const LONGEST_RUN: u32 = 384;

/// Chooses the stores for one link, by the time that passes for each byte sent.
///
/// That time includes the reader's part. Where something else sets the pace the two look alike,
/// and ordinary stores are kept.
#[derive(Debug)]
pub(super) struct Tuner {
    pub(super) stores: Stores,
    bytes: usize,
    lap_started: Instant,
    /// The last lap's nanoseconds a byte.
    last_cost: f32,
    laps_left: u32,
    run_laps: u32,
    /// During a trial, what the other method cost.
    to_beat: Option<f32>,
}

impl Tuner {
    pub(super) fn new() -> Self {
        Self {
            stores: Stores::Cached,
            bytes: 0,
            lap_started: Instant::now(),
            last_cost: f32::INFINITY,
            laps_left: TRIAL_LAPS,
            run_laps: TRIAL_LAPS,
            to_beat: None,
        }
    }

    #[inline]
    pub(super) fn count(&mut self, len: usize) {
        self.bytes += len;
        if self.bytes >= LAP {
            let now = Instant::now();
            let cost = (now - self.lap_started).as_nanos() as f32 / self.bytes as f32;
            (self.bytes, self.lap_started) = (0, now);
            self.end_lap(cost);
        }
    }

    #[cold]
    fn end_lap(&mut self, cost: f32) {
        let best = cost.min(std::mem::replace(&mut self.last_cost, cost));
        self.laps_left -= 1;
        if self.laps_left > 0 {
            return;
        }
        // Streaming must be clearly better, since it also costs memory bandwidth.
        let (cost, other) = match self.stores {
            Stores::Cached => (best, Stores::Streaming),
            Stores::Streaming => (best * 1.15, Stores::Cached),
        };
        match self.to_beat.take() {
            None => (self.stores, self.to_beat, self.laps_left) = (other, Some(cost), TRIAL_LAPS),
            Some(rival) if cost < rival => self.start_run(4 * TRIAL_LAPS),
            Some(_) => {
                self.stores = other;
                self.start_run(LONGEST_RUN.min(4 * self.run_laps));
            }
        }
    }

    fn start_run(&mut self, laps: u32) {
        (self.run_laps, self.laps_left) = (laps, laps);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_kinds_of_store_copy_exactly_at_any_alignment() {
        let mut rng = fastrand::Rng::with_seed(1);
        let source: Vec<u8> = (0..4000).map(|_| rng.u8(1..)).collect();
        for stores in [Stores::Cached, Stores::Streaming].repeat(300) {
            let (mut target, source) =
                (vec![0; 4200], &source[rng.usize(..64)..rng.usize(64..4000)]);
            let at = if rng.bool() { target.as_ptr().align_offset(64) } else { rng.usize(..64) };
            copy(target[at..].as_mut().into(), source.into(), stores);
            assert_eq!(target[at..][..source.len()], *source);
            assert_eq!(target.iter().filter(|&&byte| byte != 0).count(), source.len());
        }
    }

    #[test]
    fn the_tuner_follows_the_faster_stores_and_prefers_cached_ones_in_a_tie() {
        let mut tuner = Tuner::new();
        for (streaming_cost, expected) in [
            (0.6, Stores::Streaming),
            (0.95, Stores::Cached),
            (0.6, Stores::Streaming),
            (2.0, Stores::Cached),
        ] {
            let laps = (0..4000).filter(|lap| {
                let cost = if tuner.stores == Stores::Streaming { streaming_cost } else { 1.0 };
                tuner.end_lap(if lap % 7 == 0 { 50.0 } else { cost });
                tuner.stores == expected
            });
            assert!(laps.count() > 3500);
        }
    }
}
