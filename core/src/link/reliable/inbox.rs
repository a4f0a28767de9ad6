//! The stream from one peer: how far it has arrived, and bytes that cannot be delivered yet.

use core::iter;

use cambric_hal::View;

use super::buffers::Buffers;
use super::sequence::{Horizon, Range, Seq};
use super::wire::Sack;
use crate::storage::{Link, Linked, List};

/// A reassembly buffer, which holds the stream from `start` up to `end`.
#[derive(Clone, Copy, Default)]
pub(super) struct Stored {
    link: Link,
    start: Seq,
    end: Seq,
}

impl Linked for Stored {
    fn link(&mut self) -> &mut Link {
        &mut self.link
    }
}

#[derive(Default)]
pub(super) struct Inbox {
    delivered: Seq,
    /// The start of the first gap.
    pub(super) received: Seq,
    /// In ascending order. None overlap.
    stored: List,
    held: u32,
}

impl Inbox {
    /// Whether bytes at `offset` are the next to be delivered, and have not been stored.
    #[inline]
    pub(super) fn is_next(&self, offset: Seq) -> bool {
        offset == self.delivered && offset == self.received
    }

    #[inline]
    pub(super) fn has_stored(&self) -> bool {
        !self.stored.is_empty()
    }

    /// Notes that the next `len` bytes were delivered straight from their datagram. What is stored
    /// must then be [drained](Self::drain).
    #[inline]
    pub(super) fn pass(&mut self, len: u32) {
        self.delivered += len;
        self.received = self.delivered;
    }

    /// Keeps bytes that start at or after the first gap. Returns whether all of them fitted.
    pub(super) fn store(
        &mut self,
        pool: &mut Buffers<Stored>,
        window: u32,
        start: Seq,
        bytes: View<'_>,
    ) -> bool {
        let (mut at, end) = (start, start + bytes.len() as u32);
        let mut last = self.stored.back();
        while let Some(later) = last.map(|it| pool[it]).filter(|it| it.start > start) {
            last = later.link.previous();
        }
        let first = last;
        while at < end && end - self.delivered <= window {
            let before = last.map(|index| pool[index]);
            let next = before.map_or(self.stored.front(), |before| before.link.next());
            let until = next.map_or(end, |next| pool[next].start.earlier(end));
            match last.zip(before) {
                Some((_, before)) if at < before.end => at = before.end,
                _ if at == until => last = next,
                Some((index, it)) if at == it.end && ((at - it.start) as usize) < pool.size() => {
                    let room = &mut pool.bytes_mut(index)[(at - it.start) as usize..];
                    let rest = bytes.take((until - start) as usize).skip((at - start) as usize);
                    at += rest.copy_to(room) as u32;
                    pool[index].end = at;
                }
                // A peer never takes more than half of what is left.
                _ if self.held > pool.left() => break,
                _ => {
                    let Some(index) = pool.take() else { break };
                    pool[index].start = at;
                    pool[index].end = at;
                    self.stored.insert_after(pool, last, index);
                    self.held += 1;
                    last = Some(index);
                }
            }
        }
        for stored in walk(pool, first.or(self.stored.front())) {
            if stored.start > self.received {
                break;
            }
            self.received = self.received.later(stored.end);
        }
        at >= end
    }

    /// What has arrived beyond the first gap and before `horizon`. Ranges that do not fit will
    /// be sent again, which is quicker than learning of their gaps a few at a time.
    #[cold]
    pub(super) fn sack(&self, pool: &Buffers<Stored>, horizon: Horizon) -> Sack {
        let mut sack = Sack::from_iter([horizon.into()]);
        let mut last_end = None;
        for Stored { start, end, .. } in walk(pool, self.stored.front()) {
            if let Some(last) = sack.last_mut().filter(|_| last_end == Some(start)) {
                last[1] = end.0.into();
            } else if end <= self.received {
                continue;
            } else if start >= horizon.offset || sack.push(Range { start, end }.into()).is_err() {
                break;
            }
            last_end = Some(end);
        }
        sack
    }

    /// Hands over the stored bytes that no gap precedes, and frees their buffers.
    pub(super) fn drain(&mut self, pool: &mut Buffers<Stored>, mut deliver: impl FnMut(&[u8])) {
        while let Some(index) = self.stored.front()
            && let Stored { start, end, .. } = pool[index]
            && start <= self.delivered
        {
            if self.delivered < end {
                let range = (self.delivered - start) as usize..(end - start) as usize;
                deliver(&pool.bytes(index)[range]);
                self.delivered = end;
            }
            self.stored.pop_front(pool);
            self.held -= 1;
            pool.release(index);
        }
        self.received = self.delivered;
    }

    pub(super) fn clear(&mut self, pool: &mut Buffers<Stored>) {
        while let Some(index) = self.stored.pop_front(pool) {
            pool.release(index);
        }
    }
}

fn walk(pool: &Buffers<Stored>, first: Option<u32>) -> impl Iterator<Item = Stored> {
    let at = |index: Option<u32>| index.map(|index| pool[index]);
    iter::successors(at(first), move |stored| at(stored.link.next()))
}
