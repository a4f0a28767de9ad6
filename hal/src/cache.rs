//! Hints to the processor's caches, and copies that go past them. Only x86-64 acts on them.
#![allow(unsafe_code)]

use crate::{View, ViewMut};

const LINE: usize = 64;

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
        let room = self.len();
        for (index, &part) in parts.iter().enumerate() {
            // From there on the processor sees a stream by itself.
            let next = parts.get(index + 1).map(|next| next.take(4096));
            if streams {
                self.reborrow().stream(part, next.unwrap_or(View::EMPTY));
            } else {
                next.into_iter().for_each(View::prefetch);
                self.copy_from(part);
            }
            self = self.skip(part.len());
        }
        #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
        if streams {
            // SAFETY: the processor has the instruction.
            unsafe { core::arch::x86_64::_mm_sfence() };
        }
        room - self.len()
    }

    /// A store fence must follow. It fetches a line of `next` beside each of its last.
    #[inline(never)]
    #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
    fn stream(self, source: View<'_>, next: View<'_>) {
        use core::arch::x86_64::{_mm_loadu_si128, _mm_stream_si128};
        let mut room = self.take(source.len());
        let head = room.start().addr().get().wrapping_neg() % LINE;
        let mut at = room.copy_from(source.take(head));
        let last = room.len().saturating_sub(next.len());
        while at + LINE <= room.len() {
            if at >= last {
                next.skip(at - last).prefetch_line();
            }
            for at in (at..at + LINE).step_by(16) {
                // SAFETY: both views have these 16 bytes, and the room's are aligned.
                unsafe {
                    let bytes = _mm_loadu_si128(source.start().add(at).as_ptr().cast());
                    _mm_stream_si128(room.start().add(at).as_ptr().cast(), bytes);
                }
            }
            at += LINE;
        }
        room.skip(at).copy_from(source.skip(at));
    }

    #[cfg(not(all(target_arch = "x86_64", target_feature = "sse2")))]
    fn stream(mut self, source: View<'_>, _next: View<'_>) {
        self.copy_from(source);
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use std::vec::Vec;

    use super::*;

    #[test]
    fn both_kinds_of_store_gather_exactly_at_any_alignment() {
        let source: Vec<u8> = (0..700).map(|at| (at % 251) as u8 + 1).collect();
        for case in 0..4000 {
            let (at, cut, room) = (case % 67, case % 331, 600 + case % 199);
            let (mut target, (front, back)) = (std::vec![0; 900], source.split_at(cut));
            let view = ViewMut::from(&mut target[at..][..room]);
            let copied = view.gather(&[front.into(), back.into()], case % 2 == 0);
            assert_eq!(copied, room.min(source.len()));
            assert_eq!(target[at..][..copied], source[..copied]);
            assert_eq!(target.iter().filter(|&&byte| byte != 0).count(), copied);
        }
    }
}
