//! The stream from one peer: what has arrived, and bytes that cannot be delivered yet.

use cambric_hal::View;

use super::buffers::Buffers;
use super::sequence::{Seq, Span, Spans};
use super::shuffle;
use crate::storage::{Link, Linked, List};

/// A buffer for the stream's bytes from `start` on, of which only received ones mean anything.
#[derive(Default)]
pub(super) struct Shelf {
    link: Link,
    start: Seq,
}

impl Linked for Shelf {
    fn link(&mut self) -> &mut Link {
        &mut self.link
    }
}

#[derive(Default)]
pub(super) struct Inbox {
    delivered: Seq,
    /// The start of the first gap.
    pub(super) received: Seq,
    /// What has arrived beyond it.
    pub(super) spans: Spans,
    /// In ascending order, a whole number of buffers apart.
    shelves: List,
}

impl Inbox {
    /// Whether bytes at `offset` are the next to be delivered.
    #[inline]
    pub(super) fn is_next(&self, offset: Seq) -> bool {
        offset == self.delivered && offset == self.received
    }

    #[inline]
    pub(super) fn has_shelves(&self) -> bool {
        !self.shelves.is_empty()
    }

    /// Notes that the next `len` bytes were delivered straight from their datagram.
    #[inline]
    pub(super) fn pass(&mut self, len: u32) {
        self.delivered += len;
        self.extend(self.delivered);
    }

    #[inline]
    fn extend(&mut self, received: Seq) {
        self.received = received;
        while let Some(&span) = self.spans.first().filter(|span| span.start <= self.received) {
            self.received = self.received.later(span.end);
            shuffle::remove(&mut self.spans, 0);
        }
    }

    /// Keeps bytes that start at or after the first gap. Returns whether all of them fitted.
    pub(super) fn store(
        &mut self,
        pool: &mut Buffers<Shelf>,
        window: u32,
        start: Seq,
        bytes: View<'_>,
    ) -> bool {
        let end = start + bytes.len() as u32;
        let touches = |span: &Span| span.start <= end && start <= span.end;
        let listable =
            start == self.received || !self.spans.is_full() || self.spans.iter().any(touches);
        if start - self.delivered > window || end - self.delivered > window || !listable {
            return false;
        }
        let mut at = start;
        while let Some(shelf) = (at != end).then(|| self.shelf_for(pool, at)).flatten() {
            let skip = (at - pool.records[shelf].start) as usize;
            let room = &mut pool.bytes_mut(shelf)[skip..];
            at += bytes.skip((at - start) as usize).copy_to(room) as u32;
        }
        if start == self.received {
            self.extend(at);
        } else if at != start {
            return self.list(Span { start, end: at }) && at == end;
        }
        at == end
    }

    fn list(&mut self, mut new: Span) -> bool {
        let place = self.spans.iter().take_while(|span| span.end < new.start).count();
        while let Some(&old) = self.spans.get(place).filter(|span| span.start <= new.end) {
            shuffle::remove(&mut self.spans, place);
            new = Span { start: new.start.earlier(old.start), end: new.end.later(old.end) };
        }
        shuffle::insert(&mut self.spans, place, new).is_ok()
    }

    fn shelf_for(&mut self, pool: &mut Buffers<Shelf>, at: Seq) -> Option<u32> {
        let size = pool.size() as i32;
        let anchor = self.shelves.back().map_or(at, |last| pool.records[last].start);
        let start = anchor + ((at - anchor).cast_signed().div_euclid(size) * size).cast_unsigned();
        let mut before = self.shelves.back();
        while let Some(shelf) = before.filter(|&shelf| pool.records[shelf].start > start) {
            before = pool.records[shelf].link.previous();
        }
        if before.is_some_and(|shelf| pool.records[shelf].start == start) {
            return before;
        }
        let shelf = pool.take(Shelf { link: Link::default(), start })?;
        self.shelves.insert_after(&mut pool.records, before, shelf);
        Some(shelf)
    }

    /// Hands over the stored bytes that no gap precedes, and frees their buffers.
    pub(super) fn drain(&mut self, pool: &mut Buffers<Shelf>, mut deliver: impl FnMut(View<'_>)) {
        while let Some(shelf) = self.shelves.front() {
            let start = pool.records[shelf].start;
            let end = start + pool.size() as u32;
            let until = end.earlier(self.received);
            if start <= self.delivered && self.delivered < until {
                let range = (self.delivered - start) as usize..(until - start) as usize;
                deliver(pool.bytes(shelf)[range].into());
                self.delivered = until;
            }
            if end > self.delivered && !self.spans.is_empty() {
                break;
            }
            self.shelves.pop_front(&mut pool.records);
            pool.release(shelf);
        }
    }

    pub(super) fn clear(&mut self, pool: &mut Buffers<Shelf>) {
        while let Some(shelf) = self.shelves.pop_front(&mut pool.records) {
            pool.release(shelf);
        }
    }
}
