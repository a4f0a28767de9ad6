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

    /// Copies as much of `parts` as fits, end to end, and returns how much that was.
    #[inline]
    pub fn gather(mut self, mut parts: &[View<'_>], mut copier: Copier) -> usize {
        let room = self.len();
        while let [part, next @ ..] = parts {
            match copier.way {
                #[cfg(target_arch = "x86_64")]
                Way::Plain if STRING_MOVES.contains(&part.len()) => {
                    move_string(self.reborrow(), *part)
                }
                _ => copier.copy(self.reborrow(), *part, next),
            };
            (self, parts) = (self.skip(part.len()), next);
        }
        room - self.len()
    }
}

/// Copies in the way that suits what the caches hold. Other cores are sure to see the bytes only
/// once it is dropped.
#[derive(Debug)]
pub struct Copier {
    way: Way,
    thread: PhantomData<*const ()>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Way {
    Plain,
    Fetching,
    Streaming,
}

impl Copier {
    /// A source or a target is cold if this core's caches do not hold it. Whole lines of a cold
    /// target go straight to memory, which spares fetching them first.
    #[inline]
    pub fn new(is_source_cold: bool, is_target_cold: bool) -> Self {
        let way = match (is_source_cold, is_target_cold) {
            (_, true) => Way::Streaming,
            (true, false) => Way::Fetching,
            (false, false) => Way::Plain,
        };
        Self { way, thread: PhantomData }
    }

    /// Copies as much of `source` as fits, and returns how much that was. The sources of the `next`
    /// copies may be fetched meanwhile.
    #[inline]
    pub fn copy(&mut self, mut room: ViewMut<'_>, source: View<'_>, next: &[View<'_>]) -> usize {
        match self.way {
            Way::Plain => room.copy_from(source),
            Way::Fetching => copy_fetching::<false>(room, source, next),
            Way::Streaming => copy_fetching::<true>(room, source, next),
        }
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
    next: &[View<'_>],
) -> usize {
    #[cfg(all(target_arch = "x86_64", feature = "std"))]
    if std::is_x86_feature_detected!("avx") {
        // SAFETY: the processor has the instructions.
        return unsafe { copy_lines::<STREAMS>(room, source, next) };
    }
    next.first().inspect(|it| it.take(AHEAD).prefetch());
    room.copy_from(source)
}

#[cfg(all(target_arch = "x86_64", feature = "std"))]
#[target_feature(enable = "avx")]
fn copy_lines<const STREAMS: bool>(
    room: ViewMut<'_>,
    source: View<'_>,
    next: &[View<'_>],
) -> usize {
    use core::arch::x86_64::*;
    let mut room = room.take(source.len());
    let head = room.start().addr().get().wrapping_neg() % LINE;
    let mut at = room.copy_from(source.take(head));
    let (from, to) = (source.start().as_ptr(), room.start().as_ptr());
    let (mut parts, mut lead) = (core::iter::once(&source).chain(next), AHEAD + at);
    while at + LINE <= room.len() {
        // With nothing to come, it fetches lines that it has already.
        let (part, skipped) = parts.next().map_or((source, at), |&part| (part, lead));
        lead = lead.saturating_sub(part.len());
        let ahead = part.skip(skipped);
        let lines = ahead.len().div_ceil(LINE).min((room.len() - at) / LINE);
        for line in 0..lines {
            // SAFETY: both views have this line, the room's is aligned, and a fetch never faults.
            unsafe {
                _mm_prefetch::<_MM_HINT_T0>(ahead.start().as_ptr().add(line * LINE).cast());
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

impl Drop for Copier {
    #[inline]
    fn drop(&mut self) {
        #[cfg(all(target_arch = "x86_64", feature = "std"))]
        if self.way == Way::Streaming {
            // SAFETY: the processor has the instruction.
            unsafe { core::arch::x86_64::_mm_sfence() };
        }
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use std::vec::Vec;

    use super::*;

    #[test]
    fn every_way_gathers_exactly_at_any_alignment() {
        let source: Vec<u8> = (0..9700).map(|at| (at % 251) as u8 + 1).collect();
        for case in 0..1400 {
            let (at, cut, room) = (case % 67, case * 7 % 9700, 9600 + case % 199);
            let (mut target, (front, back)) = (std::vec![0; 9900], source.split_at(cut));
            let view = ViewMut::from(&mut target[at..][..room]);
            let copier = Copier::new(case % 3 > 0, case % 3 > 1);
            let copied = view.gather(&[front.into(), back.into()], copier);
            assert_eq!(copied, room.min(source.len()));
            assert_eq!(target[at..][..copied], source[..copied]);
            assert_eq!(target.iter().filter(|&&byte| byte != 0).count(), copied);
        }
    }
}
