//! Hints to the processor's caches, and copies that go past them. Only x86-64 acts on them.
#![allow(unsafe_code)]

use core::marker::PhantomData;

use crate::{View, ViewMut};

const LINE: usize = 64;
/// How far ahead of a copy its source is fetched. The processor's own fetching stops at a page.
const AHEAD: usize = 4096;
/// Shorter copies would not make up for the start of a string move, and `memmove` judges longer ones.
#[cfg(target_arch = "x86_64")]
const STRING_MOVES: core::ops::Range<usize> = 1024..2112;

impl View<'_> {
    /// Starts to fetch the line that the view starts in.
    #[inline]
    pub fn prefetch_line(self) {
        #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
        // SAFETY: the instruction never faults.
        unsafe {
            use core::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T0>(self.start().as_ptr().cast());
        }
    }

    /// Starts to fetch all of its lines, where the processor cannot foresee that they are wanted.
    #[inline]
    pub fn prefetch(self) {
        (0..self.len().div_ceil(LINE)).for_each(|line| self.skip(line * LINE).prefetch_line());
        self.skip(self.len().saturating_sub(1)).prefetch_line();
    }
}

impl ViewMut<'_> {
    /// Starts to take the line that the view starts in from other cores, to write it.
    #[inline]
    pub fn claim_line(self) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the instruction never faults, and a processor that lacks it ignores it.
        unsafe {
            let line = self.start().as_ptr();
            core::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        }
    }

    /// Copies as much of `parts` as fits, end to end, and returns how much that was. If it `streams`,
    /// whole lines go straight to memory, which spares fetching them first.
    #[inline]
    pub fn gather(mut self, parts: &[View<'_>], streams: bool) -> usize {
        let (room, mut streaming) = (self.len(), streams.then(Streaming::default));
        for (index, &part) in parts.iter().enumerate() {
            let (room, next) = (self.reborrow(), parts.get(index + 1).copied());
            match (&mut streaming, next) {
                (Some(streaming), _) => streaming.copy(room, part, next.unwrap_or(View::EMPTY)),
                (None, Some(next)) => copy_fetching::<false>(room, part, next),
                #[cfg(target_arch = "x86_64")]
                (None, None) if STRING_MOVES.contains(&part.len()) => move_string(room, part),
                (None, None) => self.copy_from(part),
            };
            self = self.skip(part.len());
        }
        room - self.len()
    }
}

/// Copies whose whole lines go straight to memory, which spares fetching them first. Other cores
/// are sure to see them only once this is dropped.
#[derive(Debug, Default)]
pub struct Streaming(PhantomData<*const ()>);

impl Streaming {
    /// Copies as much of `source` as fits, and returns how much that was. Meanwhile it fetches what
    /// lies ahead, in `source` and then in `next`.
    #[inline]
    pub fn copy(&mut self, room: ViewMut<'_>, source: View<'_>, next: View<'_>) -> usize {
        copy_fetching::<true>(room, source, next)
    }
}

/// Takes the room's lines from another core together, and without their old bytes.
#[cfg(target_arch = "x86_64")]
fn move_string(room: ViewMut<'_>, source: View<'_>) -> usize {
    // Left to the move, a source that no cache holds would come a line at a time.
    source.prefetch();
    let count = source.len().min(room.len());
    // SAFETY: both views have that many bytes.
    unsafe {
        core::arch::asm!(
            "rep movsb",
            inout("rdi") room.start().as_ptr() => _,
            inout("rsi") source.start().as_ptr() => _,
            inout("rcx") count => _,
            options(nostack, preserves_flags),
        );
    }
    count
}

#[inline]
fn copy_fetching<const STREAMS: bool>(
    mut room: ViewMut<'_>,
    source: View<'_>,
    next: View<'_>,
) -> usize {
    #[cfg(all(target_arch = "x86_64", feature = "std"))]
    if std::is_x86_feature_detected!("avx") {
        // SAFETY: the processor has the instructions.
        return unsafe { copy_lines::<STREAMS>(room, source, next) };
    }
    next.take(AHEAD).prefetch();
    room.copy_from(source)
}

#[cfg(all(target_arch = "x86_64", feature = "std"))]
#[target_feature(enable = "avx")]
fn copy_lines<const STREAMS: bool>(room: ViewMut<'_>, source: View<'_>, next: View<'_>) -> usize {
    use core::arch::x86_64::*;
    let mut room = room.take(source.len());
    let head = room.start().addr().get().wrapping_neg() % LINE;
    let mut at = room.copy_from(source.take(head));
    let (from, to) = (source.start().as_ptr(), room.start().as_ptr());
    let turn = source.len().saturating_sub(AHEAD);
    // With nothing to come, it fetches lines that it has already.
    let next = if next.is_empty() { source.skip(turn) } else { next };
    let stretches =
        [(turn, from.wrapping_add(AHEAD)), (room.len(), next.start().as_ptr().wrapping_sub(turn))];
    for (end, ahead) in stretches {
        while at + LINE <= end.min(room.len()) {
            // SAFETY: both views have this line, the room's is aligned, and a fetch never faults.
            unsafe {
                _mm_prefetch::<_MM_HINT_T0>(ahead.wrapping_add(at).cast());
                for at in [at, at + LINE / 2] {
                    let (to, bytes) = (to.add(at).cast(), _mm256_loadu_si256(from.add(at).cast()));
                    if STREAMS {
                        _mm256_stream_si256(to, bytes)
                    } else {
                        _mm256_store_si256(to, bytes)
                    }
                }
            }
            at += LINE;
        }
    }
    at + room.skip(at).copy_from(source.skip(at))
}

impl Drop for Streaming {
    #[inline]
    fn drop(&mut self) {
        #[cfg(all(target_arch = "x86_64", feature = "std"))]
        // SAFETY: the processor has the instruction.
        unsafe {
            core::arch::x86_64::_mm_sfence()
        };
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use std::vec::Vec;

    use super::*;

    #[test]
    fn both_kinds_of_store_gather_exactly_at_any_alignment() {
        let source: Vec<u8> = (0..9700).map(|at| (at % 251) as u8 + 1).collect();
        for case in 0..1400 {
            let (at, cut, room) = (case % 67, case * 7 % 9700, 9600 + case % 199);
            let (mut target, (front, back)) = (std::vec![0; 9900], source.split_at(cut));
            let view = ViewMut::from(&mut target[at..][..room]);
            let copied = view.gather(&[front.into(), back.into()], case % 2 == 0);
            assert_eq!(copied, room.min(source.len()));
            assert_eq!(target[at..][..copied], source[..copied]);
            assert_eq!(target.iter().filter(|&&byte| byte != 0).count(), copied);
        }
    }
}
