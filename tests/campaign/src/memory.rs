//! Buffers that show any touch after their release.
//!
//! All are cut from one arena that is otherwise poison, with gaps between them. A buffer is
//! poisoned as it is released, so a late read delivers wrong bytes, and a late or stray write is
//! found when the run ends.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::LazyLock;

use cambric_core::{Buffer, BufferClass, BufferTraits, Error, MemoryKind};
use cambric_hal::{Dmabuf, View, ViewMut};

/// What a receive's buffer holds before anything is written to it.
pub(crate) const BLANK: u8 = 0xbb;
const POISON: u8 = 0xdd;
const ARENA: usize = 32 << 20;
const GAP: usize = 16;

static CLASSES: [BufferClass; 2] = [
    BufferClass::new(BufferTraits::WRITABLE, Some(release)),
    BufferClass::new(BufferTraits::WRITABLE.union(BufferTraits::PERMANENT), Some(release)),
];

static OPAQUE: BufferClass =
    BufferClass::of_kind(&Accelerator, BufferTraits::WRITABLE, Some(release));

/// Has part of the arena pass for memory that only hooks and, in places, devices can reach.
struct Accelerator;

impl MemoryKind for Accelerator {
    unsafe fn copy_to_host(&self, from: NonNull<u8>, to: &mut [u8]) -> Result<(), Error> {
        // SAFETY: the caller names that many bytes of a buffer.
        unsafe { View::from_raw(from, to.len()) }.copy_to(to);
        Ok(())
    }

    unsafe fn copy_from_host(&self, to: NonNull<u8>, from: &[u8]) -> Result<(), Error> {
        // SAFETY: the caller names that many bytes of a buffer.
        unsafe { ViewMut::from_raw(to, from.len()) }.copy_from(from.into());
        Ok(())
    }

    fn dmabuf(&self, _: NonNull<u8>, len: usize) -> Option<Dmabuf> {
        (!len.is_multiple_of(3)).then_some(Dmabuf { descriptor: -1, offset: 0 })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shape {
    Flat,
    /// Two parts, of which the first has this length.
    List(usize),
    Opaque,
}

thread_local! {
    /// The thread's arena, which is never freed, and how much of it the last run used.
    static SPARE: RefCell<(NonNull<u8>, usize)> = {
        let words = vec![u64::from_ne_bytes([POISON; 8]); ARENA / 8].leak();
        RefCell::new((NonNull::from(words).cast(), 0))
    };
    static RELEASED: RefCell<VecDeque<usize>> = const { RefCell::new(VecDeque::new()) };
}

/// # Safety
/// The bytes are in the arena.
unsafe fn release(start: NonNull<u8>, len: usize, owner: usize) {
    // SAFETY: the arena is never freed, and no reference to it is kept.
    unsafe { start.write_bytes(POISON, len) };
    RELEASED.with_borrow_mut(|released| released.push_back(owner));
}

/// The owner of the next buffer that has been dropped.
pub(crate) fn next_released() -> Option<usize> {
    RELEASED.with_borrow_mut(VecDeque::pop_front)
}

pub(crate) fn forget_released() {
    RELEASED.with_borrow_mut(VecDeque::clear);
}

/// The bytes that the operation with this number carries.
pub(crate) fn pattern(number: usize, len: usize) -> &'static [u8] {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut rng = fastrand::Rng::with_seed(1);
        (0..1 << 19).map(|_| rng.u8(..BLANK)).collect()
    });
    &NOISE[number * 13 % 65_521..][..len]
}

/// Where a buffer's parts lie in the arena.
#[derive(Clone, Debug, Default)]
pub(crate) struct Block(Vec<Range<usize>>);

pub(crate) struct Arena(NonNull<u8>);

impl Arena {
    /// Takes over the thread's arena, whose earlier buffers must be gone.
    pub(crate) fn new() -> Self {
        let (start, used) = SPARE.with_borrow_mut(|(start, used)| (*start, std::mem::take(used)));
        // SAFETY: that much of the arena was used.
        unsafe { release(start, used, 0) };
        forget_released();
        Self(start)
    }

    fn view(&self, part: &Range<usize>) -> ViewMut<'_> {
        // SAFETY: the arena is initialised and never freed, and no reference to it is kept.
        unsafe { ViewMut::from_raw(self.0, ARENA) }.take(part.end).skip(part.start)
    }

    /// A buffer that holds `bytes`.
    pub(crate) fn lend(&self, owner: usize, bytes: &[u8], shape: Shape) -> (Block, Buffer) {
        let cut = if let Shape::List(cut) = shape { Some(cut) } else { None };
        let (mut block, mut buffers) = (Block::default(), Vec::new());
        let (first, second) = bytes.split_at(cut.unwrap_or(bytes.len()));
        for bytes in [Some(first), cut.map(|_| second)].into_iter().flatten() {
            let start = SPARE.with_borrow_mut(|(_, used)| {
                std::mem::replace(used, *used + bytes.len().next_multiple_of(8) + GAP)
            });
            assert!(start + bytes.len() + 2 * GAP < ARENA, "the arena is used up");
            block.0.push(start..start + bytes.len());
            let mut view = self.view(&(start..start + bytes.len()));
            view.copy_from(View::from(bytes));
            let class = if shape == Shape::Opaque { &OPAQUE } else { &CLASSES[owner % 2] };
            // SAFETY: the bytes are the buffer's alone, but for copies made between its uses.
            buffers.push(unsafe { Buffer::from_raw(view.start(), bytes.len(), owner, class) });
        }
        (block, if cut.is_some() { buffers.into() } else { buffers.remove(0) })
    }

    /// A copy of a range of a block's bytes.
    pub(crate) fn read(&self, block: &Block, range: Range<usize>) -> Vec<u8> {
        let (mut bytes, mut skipped, mut filled) = (vec![0; range.len()], range.start, 0);
        for part in &block.0 {
            filled += self.view(part).as_view().skip(skipped).copy_to(&mut bytes[filled..]);
            skipped = skipped.saturating_sub(part.len());
        }
        assert_eq!(filled, range.len(), "{range:?} is not inside its buffer");
        bytes
    }

    /// Checks, once every buffer is released, that nothing has been written since or in between.
    pub(crate) fn check_untouched(&self) {
        let (used, mut page) = (SPARE.with_borrow(|&(_, used)| used), [0; 4096]);
        for start in (0..used).step_by(page.len()) {
            self.view(&(start..ARENA)).as_view().copy_to(&mut page);
            assert!(
                page == [POISON; 4096],
                "a buffer was leaked, overrun or written after its end"
            );
        }
    }
}
