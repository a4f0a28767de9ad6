//! Ways to copy a payload, and hints that move lines between cores early.
//!
//! Between cores that share a cache, ordinary stores are fastest. Between dies or sockets each of
//! them must first take its line back from the reader, and streaming stores, which go straight to
//! memory, are up to twice as fast.
#![allow(unsafe_code)]

use std::{io, ptr};

use cambric_hal::{View, ViewMut};

/// How much of the next part is fetched while one is copied. From there on the processor sees a stream.
const NEXT_FRONT: usize = 4096;

/// Copies as much of `parts` as fits, end to end. The bytes are visible before any later store.
#[inline]
pub(super) fn gather(mut target: ViewMut<'_>, parts: &[View<'_>], streams: bool) {
    for (index, &part) in parts.iter().enumerate() {
        let next = parts.get(index + 1).map_or(View::EMPTY, |next| next.take(NEXT_FRONT));
        let streamed = if streams { stream_lines(target.reborrow(), part, next) } else { 0 };
        if !next.is_empty() && streamed == 0 {
            prefetch(next);
        }
        target.reborrow().skip(streamed).copy_from(part.skip(streamed));
        target = target.skip(part.len());
    }
    #[cfg(target_arch = "x86_64")]
    if streams {
        // SAFETY: every x86-64 processor has the instruction.
        unsafe { std::arch::x86_64::_mm_sfence() };
    }
}

/// Streams whole lines from the front, where the processor can, and returns how many bytes. A fence
/// must follow. It fetches a line of `next` for each of the last.
#[cfg(target_arch = "x86_64")]
#[inline(never)]
fn stream_lines(target: ViewMut<'_>, source: View<'_>, next: View<'_>) -> usize {
    let (to, from) = (target.start().as_ptr(), source.start().as_ptr());
    if !is_x86_feature_detected!("avx") || !to.addr().is_multiple_of(64) {
        return 0;
    }
    let len = target.len().min(source.len()) / 64 * 64;
    // SAFETY: both views hold `len` bytes, and the other conditions were just checked.
    unsafe { stream_avx(to, from, len, next) };
    len
}

#[cfg(not(target_arch = "x86_64"))]
fn stream_lines(_: ViewMut<'_>, _: View<'_>, _: View<'_>) -> usize {
    0
}

/// # Safety
/// The processor has AVX, both ranges hold `len` bytes, and `to` and `len` are multiples of 64.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn stream_avx(to: *mut u8, from: *const u8, len: usize, next: View<'_>) {
    use std::arch::x86_64::{_mm256_loadu_si256, _mm256_stream_si256};
    let last = len.saturating_sub(next.len());
    for line in (0..len).step_by(64) {
        if line >= last {
            prefetch_line(next.skip(line - last));
        }
        for at in [line, line + 32] {
            // SAFETY: both accesses are below `len`.
            unsafe {
                _mm256_stream_si256(to.add(at).cast(), _mm256_loadu_si256(from.add(at).cast()))
            };
        }
    }
}

/// Fills each room in turn from its address in another process.
pub(super) fn read_from_process(pid: i32, parts: [(u64, ViewMut<'_>); 2]) -> io::Result<()> {
    let range = |start: usize, len| libc::iovec {
        iov_base: ptr::without_provenance_mut(start),
        iov_len: len,
    };
    let remote = parts.each_ref().map(|(address, room)| range(*address as usize, room.len()));
    let local = parts.each_ref().map(|(_, room)| libc::iovec {
        iov_base: room.start().as_ptr().cast(),
        iov_len: room.len(),
    });
    // SAFETY: the kernel writes only to the rooms, and checks the other process's ranges.
    let read = unsafe { libc::process_vm_readv(pid, local.as_ptr(), 2, remote.as_ptr(), 2, 0) };
    match usize::try_from(read) {
        Ok(read) if read == parts[0].1.len() + parts[1].1.len() => Ok(()),
        Ok(_) => Err(io::Error::from_raw_os_error(libc::EFAULT)),
        Err(_) => Err(io::Error::last_os_error()),
    }
}

/// Starts to fetch bytes from the other core, so that many lines are on their way at once.
#[inline]
pub(super) fn prefetch(bytes: View<'_>) {
    (0..bytes.len()).step_by(64).for_each(|at| prefetch_line(bytes.skip(at)));
    prefetch_line(bytes.skip(bytes.len().saturating_sub(1)));
}

#[cfg(target_arch = "x86_64")]
#[inline]
pub(super) fn prefetch_line(line: View<'_>) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    // SAFETY: every x86-64 processor has the instruction, and it never faults.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(line.start().as_ptr().cast()) };
}

#[cfg(not(target_arch = "x86_64"))]
pub(super) fn prefetch_line(_: View<'_>) {}

/// Starts to take a line from the other core, to write it.
#[cfg(target_arch = "x86_64")]
#[inline]
pub(super) fn claim(line: ViewMut<'_>) {
    // SAFETY: the instruction never faults, and an x86-64 processor that lacks it ignores it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) line.start().as_ptr(), options(nostack, readonly, preserves_flags));
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub(super) fn claim(_: ViewMut<'_>) {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_kinds_of_store_copy_exactly_at_any_alignment() {
        let mut rng = fastrand::Rng::with_seed(1);
        let source: Vec<u8> = (0..4000).map(|_| rng.u8(1..)).collect();
        for streams in [false, true].repeat(300) {
            let (mut target, source) =
                (vec![0; 4200], &source[rng.usize(..64)..rng.usize(64..4000)]);
            let at = if rng.bool() { target.as_ptr().align_offset(64) } else { rng.usize(..64) };
            let (front, back) =
                source.split_at(rng.usize(..source.len()) & !rng.choice([0, 63]).unwrap());
            gather(target[at..].as_mut().into(), &[front.into(), back.into()], streams);
            assert_eq!(target[at..][..source.len()], *source);
            assert_eq!(target.iter().filter(|&&byte| byte != 0).count(), source.len());
        }
    }
}
