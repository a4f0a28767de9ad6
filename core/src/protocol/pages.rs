//! The parts of a paged write, a scatter or a gather.

use core::iter;
use core::ops::Range;

use cambric_hal::Error;

use crate::features::LISTS;
use crate::handles::Peer;
use crate::memory::RemoteRegion;
use crate::wire::{Iov, Targets};

/// Which pages of a buffer go to which pages of a region.
///
/// ```
/// # use cambric_core::PageMap;
/// // Page 0 goes to page 7, and page 5 to page 2.
/// let pages = PageMap::new(64 << 10, &[0, 5], &[7, 2]);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct PageMap<'a> {
    size: usize,
    from: &'a [u32],
    to: &'a [u32],
}

impl<'a> PageMap<'a> {
    /// Page `from[i]` goes to page `to[i]`, each of `size` bytes.
    pub const fn new(size: usize, from: &'a [u32], to: &'a [u32]) -> Self {
        Self { size, from, to }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        match (self.size, self.from.len() == self.to.len()) {
            (0, _) => Err(Error::Invalid("a page has at least one byte")),
            (_, false) => Err(Error::Invalid("the two lists of pages differ in length")),
            _ => Ok(()),
        }
    }

    /// The writes that it comes to. With `merge`, pages that follow one another on both sides
    /// are one. A page that no address can reach is left at the end of its space, to be refused.
    pub(crate) fn parts(
        self,
        peer: Peer,
        (region, offset): (&'a RemoteRegion, u64),
        merge: bool,
    ) -> impl Iterator<Item = Scatter<'a>> + Clone {
        let mut pairs = self.from.iter().zip(self.to).peekable();
        iter::from_fn(move || {
            let (&from, &to) = pairs.next()?;
            let follows = |count: u32, (&next_from, &next_to): (&u32, &u32)| {
                from.checked_add(count) == Some(next_from) && to.checked_add(count) == Some(next_to)
            };
            let mut count = 1;
            while pairs.next_if(|&next| merge && follows(count, next)).is_some() {
                count += 1;
            }
            let start = self.size.saturating_mul(from as usize);
            let bytes = start..start.saturating_add(self.size.saturating_mul(count as usize));
            let offset = offset.saturating_add((self.size as u64).saturating_mul(to.into()));
            Some(Scatter::new(bytes, peer, (region, offset)))
        })
    }
}

/// One write of a [scatter](crate::Domain::scatter), or one read of a
/// [gather](crate::Domain::gather).
#[derive(Clone, Debug)]
pub struct Scatter<'a> {
    pub(crate) bytes: Range<usize>,
    pub(crate) peer: Peer,
    pub(crate) region: &'a RemoteRegion,
    pub(crate) offset: u64,
}

impl<'a> Scatter<'a> {
    /// These `bytes` of the buffer go to, or come from, `offset` of a peer's region.
    pub const fn new(
        bytes: Range<usize>,
        peer: Peer,
        (region, offset): (&'a RemoteRegion, u64),
    ) -> Self {
        Self { bytes, peer, region, offset }
    }
}

/// Bytes of a batch's buffer, and their place in the peer's region with this key. The offset counts
/// from the start of the list's first region.
#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    pub(super) start: usize,
    pub(super) len: usize,
    pub(super) offset: u64,
    pub(super) key: u64,
}

impl Span {
    /// Its range, if the first region starts as `first` does.
    pub(super) fn within(self, first: Iov) -> Iov {
        Iov { address: first.address.wrapping_add(self.offset), len: self.len as u64, ..first }
    }
}

/// The parts of a batch that go as one access, with one request and one answer. Sixteen pages of
/// 4 KiB and their header would not fit in the longest IP packet, so it has one fewer.
#[derive(Debug, Default)]
pub(super) struct Spans(heapless::Vec<Span, { if LISTS { Targets::MAX - 1 } else { 0 } }>);

impl Spans {
    /// Adds a part, if there is room. It may lie in another region of the same process than the
    /// `first` does, as the pages of a window do, unless a device has its own keys to them.
    #[inline]
    pub(super) fn push(&mut self, part: &Scatter<'_>, first: &RemoteRegion) -> bool {
        let (Scatter { bytes, region, .. }, key) = (part, part.region.key);
        let is_alike =
            region.incarnation == first.incarnation && region.device.or(first.device).is_none();
        let offset = region.address.wrapping_sub(first.address).wrapping_add(part.offset);
        (is_alike || *region == first)
            && self.0.push(Span { start: bytes.start, len: bytes.len(), offset, key }).is_ok()
    }

    pub(super) fn as_slice(&self) -> &[Span] {
        &self.0
    }

    /// What is left, from `skipped` bytes of them all on, of the span that holds that byte.
    pub(super) fn at(&self, skipped: u64) -> Option<Span> {
        let mut skipped = usize::try_from(skipped).ok()?;
        for &Span { start, len, offset, key } in &self.0 {
            if skipped < len {
                let offset = offset.wrapping_add(skipped as u64);
                return Some(Span { start: start + skipped, len: len - skipped, offset, key });
            }
            skipped -= len;
        }
        None
    }
}
